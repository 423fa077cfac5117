"""`open_dataset`: the entry point that turns a user's source into a manifest of items."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from libml.data.embedded_images import extract_embedded_images
from libml.data.label_table import TableOptions, format_header
from libml.data.manifest import Manifest, Modality
from libml.data.sources import list_labeled, list_pool
from libml.errors import ParameterError, UserError
from libml.io.headers import normalize_name
from libml.modalities.detection import (
    MODALITY_NAMES,
    contains_texts,
    create_modality,
    infer_modality_name,
    materialize_iterator,
)

log = logging.getLogger(__name__)
_SUBJECT_HEADERS = "subject", "title", "summary", "headline"
_EXCERPT_LENGTH = 60
DatasetKind = Literal["pool", "labeled", "items"]


def open_dataset(
    source: Any,
    kind: DatasetKind = "pool",
    *,
    modality: Modality | str | None = None,
    text_column: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    class_names: Sequence[str] = (),
    search_directories: Sequence[Path] = (),
    cache_dir: Path | None = None,
) -> Manifest:
    """List the items of `source`, without decoding them, and log how a table was read.

    Parameters
    ----------
    source : path, DataFrame, array, iterable, (items, labels) or Manifest
        An iterator is consumed once. A manifest is returned unchanged.
    kind : {"pool", "labeled", "items"}
        "pool" is a collection of unlabeled items. "labeled" is class directories, a label table or
        an (items, labels) pair. "items" is like "pool", but may also be a single file.
    modality : Modality, "image", "text", "embedding" or None
        None infers it from `source`.
    text_column, path_column, label_column : str or None
        Column names of a table. None infers each from the header. `text_column` implies texts,
        and may be several names separated by commas.
    class_names : sequence of str
        Known classes. Labels take their spelling, and one such as `-1` or `NA` is never a marker.
    search_directories : sequence of Path
        Where a label table's relative paths may start, besides the table's own directory.
    cache_dir : Path or None
        Holds the cache of file hashes that `Manifest.ids` uses, and a table's embedded images.

    Raises
    ------
    UserError
        If `source` is missing, malformed or empty.
    """
    if isinstance(source, Manifest):
        return source
    source = materialize_iterator(source)
    if kind == "labeled" and isinstance(source, tuple | list) and len(source) == 2:
        source = tuple(map(materialize_iterator, source))
    modality = _resolve_modality(source, kind, modality, text_column)
    if kind == "labeled":
        options = TableOptions(search_directories, path_column, label_column, class_names)
        manifest = list_labeled(source, modality, options)
    elif kind == "pool":
        manifest = list_pool(source, modality)
    elif kind == "items":
        if not (manifest := modality.list_items(source)):
            raise UserError(
                manifest.unsupported_file_message
                or f"The input contains no {modality.modality_name}. Pass at least one."
            )
    else:
        raise ValueError(f"kind must be 'pool', 'labeled' or 'items', not {kind!r}.")
    if manifest.inferred.table_path:
        _log_inferred_schema(manifest)
        if cache_dir and manifest.inferred.path_column:
            sources = extract_embedded_images(manifest.sources, cache_dir)
            manifest = dataclasses.replace(manifest, sources=sources)
    return dataclasses.replace(manifest, cache_dir=cache_dir)


def _log_inferred_schema(manifest: Manifest) -> None:
    inferred, first_item = manifest.inferred, manifest.sources[0]
    parts = [f"{inferred.row_count:,} rows"]
    if manifest.labels and len(manifest) != inferred.row_count:
        parts.append(f"{len(manifest):,} labeled")
    if inferred.header_line:
        parts.append(f"header on line {inferred.header_line}")
    if inferred.survey_header_count:
        parts.append(f"{inferred.survey_header_count} more header rows skipped")
    item_column = inferred.text_column or inferred.path_column
    parts.append(f"{manifest.modality.modality_name}s from {item_column!r}")
    if inferred.label_column:
        parts.append(f"labels from {inferred.label_column!r}")
    if isinstance(first_item, str):
        excerpt = first_item[:_EXCERPT_LENGTH] + "…" * (len(first_item) > _EXCERPT_LENGTH)
    else:
        excerpt = first_item.name if isinstance(first_item, Path) else "<image>"
    unused = inferred.unused_columns
    suffix = f" Other columns: {format_header(unused)}." if unused else ""
    log.info("%s: %s. First item: %r.%s", inferred.table_path, ", ".join(parts), excerpt, suffix)
    subjects = [name for name in unused if normalize_name(name) in _SUBJECT_HEADERS]
    if subjects and inferred.text_column:
        log.info(
            "The column %r is not classified. To include it, set `text_column` to %r.",
            *(subjects[0], f"{subjects[0]},{inferred.text_column}"),
        )


def _resolve_modality(
    source: Any, kind: DatasetKind, modality: Modality | str | None, text_column: str | None
) -> Modality:
    if modality is None and (text_column or kind == "items"):  # a matrix may be one image
        modality = "text" if text_column or contains_texts(source) else "image"
    elif modality is None:
        modality = infer_modality_name(source, kind == "labeled")
    name = modality if isinstance(modality, str) else modality.modality_name
    if name not in MODALITY_NAMES:
        raise UserError(f"The modality must be image, text or embedding, not {name!r}.")
    if text_column and name != "text":
        raise ParameterError("`text_column` has no effect on %ss.", name)
    if isinstance(modality, str):
        return create_modality(name, text_column)
    return create_modality(name, text_column, modality.fitted_state) if text_column else modality
