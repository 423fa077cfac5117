"""Combining new labels with stored ones, whose files may have been moved, edited or deleted."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fixmatch_boss.runs.directory import LABELS
from fixmatch_boss.runs.label_store import (
    LabelRecord,
    LabelStore,
    Selection,
    create_record,
    locate_records,
)
from fixmatch_boss.runs.migrations import format_1
from fixmatch_boss.runs.run import Run
from libml.data.label_table import TableOptions, read_label_rows
from libml.data.manifest import Manifest
from libml.data.path_resolution import PathResolver
from libml.io.tables import read_table

log = logging.getLogger(__name__)

_ID_COLUMN = "content"  # of a project's labels.csv
_MAX_NAMED_RECORDS = 20


def append_records(
    labeled: Manifest, store: LabelStore, records: Sequence[LabelRecord], pool: Manifest
) -> tuple[Manifest, LabelStore]:
    """Add `records` to `store`, and those whose item can be found to `labeled` too.

    The others are reported, and apply again in a later round if their item is restored.
    """
    pairs = list(zip(records, locate_records(records, pool), strict=True))
    found = [(record, source) for record, source in pairs if source is not None]
    sources = [source for _, source in found]
    names = [getattr(source, "name", "labeled earlier") for source in sources]
    appended = Manifest(labeled.modality, names, sources, [record.label for record, _ in found])
    labeled = Manifest.concatenate(labeled, appended)
    missing = [record for record, source in pairs if source is None]
    _warn_about_records(missing, "is gone or changed. Its label is kept, but not trained on")
    for name in sorted({record.label for record in missing} - set(labeled.labels or ())):
        log.warning("Class %r has no labeled item left. Restore one, or label another.", name)
    located = (create_record(*record[:3], source) for record, source in found)
    return labeled, store.add_records(records).add_records(located)


def merge_parent_labels(
    labeled: Manifest, store: LabelStore, parent: Run, pool: Manifest, labeled_path: Path | None
) -> tuple[Manifest, LabelStore]:
    """Add the labels of `parent` for the items that `store`, read from `labeled_path`, lacks."""
    if not (parent.directory / LABELS).exists() and format_1.matches_labels(parent.config, labeled):
        return labeled, store
    parent_records = parent.read_labels().labels
    if labeled_path and labeled_path.is_file() and is_label_source(parent, labeled_path):
        labeled, store = _drop_renamed_rows(labeled, store, parent_records, pool)
    kept = [record for key, record in parent_records.items() if key not in store.labels]
    if labeled_path and labeled_path.is_dir():
        # The same class directories again: a file that the user removed loses its label.
        inside = [x for x in kept if _get_path(x).is_relative_to(labeled_path)]
        removed = [record for record in inside if not _get_path(record).exists()]
        _warn_about_records(removed, "has left its class directory, and so loses its label")
        inside_ids = {record.item_id for record in inside}
        kept = [record for record in kept if record.item_id not in inside_ids]
    current_paths = {_get_path(x) for x in store.labels.values() if isinstance(x.source, Path)}
    overwritten = [record for record in kept if _get_path(record) in current_paths]
    sources = locate_records(overwritten, pool)
    edited = {
        x.item_id: x for x, source in zip(overwritten, sources, strict=True) if source is None
    }
    _warn_about_records(list(edited.values()), "has changed. The table labels its new content")
    kept = [record for record in kept if record.item_id not in edited]
    if kept and len(labeled):
        log.info(
            "Keeping %d labels of %s beside these %d.", len(kept), parent.directory, len(labeled)
        )
    store = store.add_records(
        record._replace(selection=parent_records[key].selection)
        for key, record in store.labels.items()
        if key in parent_records and record.selection == Selection.IMPORTED
    )
    return append_records(labeled, store, kept, pool)


def is_label_source(run: Run, path: Path) -> bool:
    """Return whether the absolute `path` is what `run` was given as `labeled`."""
    return str(path) == os.path.abspath(run.config["places"].get("labeled", ""))


def read_table_with_missing_files(
    path: Path, parent: Run | None, options: Mapping[str, Any]
) -> list[LabelRecord] | None:
    """Return the records of a label table that names missing files.

    Returns None unless each such file is known, from the labels of `parent` or from the table's
    column of ids: any other missing file may be a typo. `options` are those of `open_dataset`.
    """
    modality, directories = options["modality"], options.get("search_directories", ())
    table_options = TableOptions(
        directories, options["path_column"], options["label_column"], options["class_names"]
    )
    rows = [row for row in read_label_rows(path, modality, table_options) if row.label]
    if not rows or rows[0].name:  # the table holds the texts themselves
        return None
    stored = parent.read_labels().records if parent and (parent.directory / LABELS).exists() else []
    ids_by_path = {os.path.realpath(_get_path(record)): record.item_id for record in stored}
    table = read_table(path, [[_ID_COLUMN], ["label"]])
    id_index = table.find_column([_ID_COLUMN])
    ids_by_line = {
        row.line: bytes.fromhex(row[id_index])
        for row in table.rows
        if re.fullmatch("[0-9a-f]{32}", row[id_index])
    }
    resolve_path = PathResolver([path.parent, *directories], modality)
    if all(resolve_path(row.cell) for row in rows):
        return None
    records: dict[bytes, LabelRecord] = {}
    for row in rows:
        matches = resolve_path(row.cell)
        paths = matches or [root / row.cell.replace("\\", "/") for root in resolve_path.roots]
        if len(matches) == 1:
            source, item_id = matches[0], bytes(Manifest(modality, [""], matches).ids[0])
        else:
            source = next((x for x in paths if os.path.realpath(x) in ids_by_path), paths[0])
            item_id = ids_by_line.get(row.line) or ids_by_path.get(os.path.realpath(source), b"")
        record = create_record(item_id, row.label, Selection.IMPORTED, source)
        if (
            matches[1:]
            or not any(item_id)
            or records.setdefault(item_id, record).label != row.label
        ):
            return None
    return list(records.values())


def _drop_renamed_rows(
    labeled: Manifest, store: LabelStore, stored: Mapping[bytes, LabelRecord], pool: Manifest
) -> tuple[Manifest, LabelStore]:
    """Drop the unedited rows whose file has been renamed, and whose path another file now has."""
    by_row = {(_get_path(x), x.label): x for x in stored.values() if isinstance(x.source, Path)}
    pairs = [
        (key, old)
        for key, new in store.labels.items()
        if (old := by_row.get((_get_path(new), new.label))) and old.item_id != key
    ]
    if not pairs:
        return labeled, store
    pool_rows = pool.find_rows([old.item_id for _, old in pairs])
    dropped = {key for (key, _), row in zip(pairs, pool_rows, strict=True) if row >= 0}
    rows = [row for row, item_id in enumerate(labeled.ids.tolist()) if item_id not in dropped]
    return labeled.select(rows), store.remove_labels(dropped)


def _get_path(record: LabelRecord) -> Path:
    """Return the record's absolute path, or an empty one if its item is not a file."""
    return Path(os.path.abspath(record.source)) if isinstance(record.source, Path) else Path()


def _warn_about_records(records: Sequence[LabelRecord], problem: str) -> None:
    for record in records[:_MAX_NAMED_RECORDS]:
        log.warning("%s, labeled %r, %s.", record.source or "An array", record.label, problem)
    if len(records) > _MAX_NAMED_RECORDS:
        log.warning("The same holds for %d more items.", len(records) - _MAX_NAMED_RECORDS)
