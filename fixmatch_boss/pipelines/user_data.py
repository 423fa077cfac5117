"""Opening a user's pool, labels and test set, and merging the labels with an earlier run's."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fixmatch_boss.config.class_names import parse_descriptions
from fixmatch_boss.config.settings import validate_flag
from fixmatch_boss.inference.predictions import holds_predicted_labels, require_independent_labels
from fixmatch_boss.pipelines.corrections import UnknownOriginError, read_corrections
from fixmatch_boss.pipelines.label_merging import (
    append_records,
    is_label_source,
    merge_parent_labels,
    read_table_with_missing_files,
)
from fixmatch_boss.runs.blank_tables import SELECTION_COLUMN
from fixmatch_boss.runs.directory import RESULT
from fixmatch_boss.runs.label_store import (
    IGNORE,
    LabelRecord,
    LabelStore,
    Selection,
    create_record,
    parse_selection,
)
from fixmatch_boss.runs.run import Run
from libml.data.dataset import open_dataset
from libml.data.label_table import TableOptions, read_label_rows
from libml.data.manifest import Manifest, Modality, RelativePaths
from libml.errors import UserError
from libml.io.files import is_path

log = logging.getLogger(__name__)

SOURCE_FLAGS = ("labeled", "unlabeled", "test")


@dataclass(frozen=True)
class UserData:
    """A user's items, listed but not decoded. `pool` and `labeled` may be empty."""

    pool: Manifest
    labeled: Manifest
    label_store: LabelStore  # for each distinct item of `labeled`, and for items that are gone
    test: Manifest | None


def open_user_data(
    sources: Mapping[str, Any],
    flags: Mapping[str, Any],
    parent: Run | None,
    cache_dir: Path,
    path_column: str | None = None,
    label_column: str | None = None,
    replace_labels: bool = False,
    known_classes: Sequence[str] = (),
) -> UserData:
    """Open each of `sources` once.

    Parameters
    ----------
    sources : mapping from `labeled`, `unlabeled` and `test` to what `open_dataset` takes
        `labeled` may also be a LabelStore.
    flags : mapping
        May hold `modality` and `text_column`; otherwise the first source decides them. The classes
        of `class_names` and of `parent` decide the spelling of labels.
    parent : Run or None
        Its labels are kept where `labeled` has none for the item, unless `replace_labels`.
    cache_dir : Path
    path_column, label_column : str, optional
        Of the tables `labeled` and `test`.
    known_classes : sequence of str
        Further names that are classes, even if they are `-1` or `NA`.
    """
    options: dict[str, Any] = {"cache_dir": cache_dir}
    options |= {
        name: validate_flag(name, flags[name])
        for name in flags.keys() & {"modality", "text_column"}
    }
    pool = None
    if "unlabeled" in sources:
        pool = open_dataset(sources["unlabeled"], **options)
        options["modality"] = pool.modality
        if isinstance(pool.sources, RelativePaths):
            options["search_directories"] = [pool.sources.directory.absolute()]
    options |= {"path_column": path_column, "label_column": label_column}
    options["class_names"] = [*parse_descriptions(flags.get("class_names")), *known_classes]
    if "ignore_class" in flags:
        options["class_names"].append(str(flags["ignore_class"]))
    if parent and not replace_labels:
        options["class_names"] += [*parent.classes, parent.ignore_class or IGNORE]
    if isinstance(sources.get("labeled"), LabelStore):
        options["class_names"] += sorted({x.label for x in sources["labeled"].labels.values()})
    source, path = sources.get("labeled"), None
    if source is not None and is_path(source):
        path = Path(os.path.abspath(os.path.expanduser(source)))
    is_text = pool.modality.modality_name == "text" if pool else options.get("modality") != "image"
    labels: Manifest | list[LabelRecord] = []
    if isinstance(source, LabelStore):
        labels, parent = list(source.labels.values()), None
    elif holds_predicted_labels(source, is_text, label_column):
        labels, parent = _open_corrections(path, parent, options)
        path = None  # its records are identified by id, not by their paths
    elif source is not None:
        labels = _open_labels(source, path, parent, options)
    if isinstance(labels, Manifest):
        options["modality"] = labels.modality
        options["class_names"] += sorted(set(labels.labels or ()))  # for the test set's spelling
    test = None
    if "test" in sources:
        require_independent_labels(sources["test"], is_text, label_column)
        test = open_dataset(sources["test"], "labeled", **options)
        options["modality"] = test.modality
    empty = Manifest(options["modality"], [], [], [], cache_dir=cache_dir)
    pool = pool or empty
    if isinstance(labels, Manifest):
        labeled, store = labels, _create_store(labels, path)
    else:
        labeled, store = append_records(empty, LabelStore(), labels, pool)
    if parent and not replace_labels:
        labeled, store = merge_parent_labels(labeled, store, parent, pool, path)
        stored_classes = {record.label for record in store.records}
        if len(set(labeled.labels or ())) < 2 <= len(stored_classes) and "class_names" not in flags:
            raise UserError(
                f"Fewer than two classes of {parent.directory} have a labeled item left. If the "
                "files have moved, give --labeled and --unlabeled."
            )
    return UserData(pool, labeled, store, test)


def _open_labels(
    source: Any, path: Path | None, parent: Run | None, options: Mapping[str, Any]
) -> Manifest | list[LabelRecord]:
    """Open `source`. A table that names deleted files gives records in place of a manifest."""
    try:
        return open_dataset(source, "labeled", **options)
    except UserError:
        has_modality = not isinstance(options.get("modality", ""), str)
        if not (path and path.is_file() and has_modality):
            raise
        if not (records := read_table_with_missing_files(path, parent, options)):
            raise
        return records


def _open_corrections(
    path: Path | None, parent: Run | None, options: dict[str, Any]
) -> tuple[list[LabelRecord], Run]:
    """Return the corrections in the predictions table `path`, and the run whose labels they join.

    If `options` has no `Modality` yet, it gets that run's.
    """
    if not path:
        raise UserError(
            "The labeled DataFrame holds a run's predictions. Save it and pass its path with "
            "from_run to take only your corrections, or drop its confidence column to take "
            "every row."
        )
    runs = [parent] if parent else []
    is_in_run = (path.parent / RESULT).exists()
    if is_in_run and not (parent and parent.directory.samefile(path.parent)):
        runs.append(Run(path.parent, options["cache_dir"]))
    if not runs:
        raise UnknownOriginError(path)
    if isinstance(options.get("modality", ""), str):
        options["modality"] = runs[0].modality
    options["class_names"] += [name for run in runs for name in run.classes]
    try:
        return read_corrections(path, runs, options), runs[0]
    except UnknownOriginError:
        if not (parent and is_label_source(parent, path)):
            raise
    log.warning(
        "The run that wrote %s is unknown, so edits made since %s was trained are not read.",
        path,
        parent.directory,
    )
    return [], parent


def _create_store(labeled: Manifest, path: Path | None) -> LabelStore:
    selections = _read_selections(path, labeled.modality) if path and path.is_file() else {}
    records = []
    for row, label in enumerate(labeled.labels or ()):
        source = labeled.sources[row]
        cell = source if isinstance(source, str) else labeled.names[row]
        selection = selections.get(cell, Selection.IMPORTED)
        records.append(create_record(labeled.ids[row], label, selection, source))
    return LabelStore().add_records(records)


def _read_selections(path: Path, modality: Modality) -> dict[str, Selection]:
    """Return how each item was chosen, by its cell, if the table has that column of ours."""
    try:
        rows = read_label_rows(path, modality, TableOptions(label_column=SELECTION_COLUMN))
    except UserError:  # there is no such column, or it is a user's own
        return {}
    return {row.cell: parse_selection(row.label) for row in rows}
