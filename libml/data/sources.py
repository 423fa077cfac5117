"""Listing a pool or a labeled set whose modality is known. `open_dataset` dispatches to these."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from libml.data.label_table import TableOptions, read_label_table
from libml.data.labels import merge_spellings, normalize_label, resolve_labels
from libml.data.manifest import Manifest, Modality, list_class_directories
from libml.errors import ParameterError, UserError
from libml.io.files import is_path
from libml.io.tables import is_dataframe

log = logging.getLogger(__name__)
_METADATA_FILENAMES = ("metadata.csv", "metadata.jsonl")  # as in Hugging Face's ImageFolder


def list_pool(source: Any, modality: Modality) -> Manifest:
    """List the unlabeled items of `source`. Raises `UserError` for an empty or one-file pool."""
    if isinstance(source, Manifest):
        return source
    pool = modality.list_items(source)
    if is_path(source) and os.path.isfile(source) and not pool.table:
        raise ParameterError(
            "`unlabeled`=%s is a file, and so a single %s. Pass a directory, or for texts a .csv "
            "file whose header row names the column text.",
            source,
            modality.modality_name,
        )
    if not pool:
        name = source if is_path(source) else "The pool"
        raise UserError(
            pool.unsupported_file_message or f"{name} contains no {modality.modality_name}."
        )
    return pool


def list_labeled(source: Any, modality: Modality, options: TableOptions | None = None) -> Manifest:
    """List class directories, a table, a directory with a metadata file, or (items, labels)."""
    if isinstance(source, Manifest):
        return source
    options = options or TableOptions()
    if is_dataframe(source):
        return read_label_table(source, modality, options)
    if not is_path(source):
        return _list_pair(source, modality, options.class_names)
    if not (path := Path(source).expanduser()).exists():
        raise UserError(f"{path} is missing.")
    path = next((path / name for name in _METADATA_FILENAMES if (path / name).is_file()), path)
    if not (path.is_dir() and modality.suffixes):  # embeddings have no file per item
        return read_label_table(path, modality, options)
    if not (manifest := list_class_directories(path, modality)):
        raise UserError(f"{path} has no class directory. Put each class in {path}/CLASS/.")
    labels = merge_spellings(manifest.labels or (), options.class_names)
    return dataclasses.replace(manifest, labels=labels)


def _list_pair(pair: Any, modality: Modality, class_names: Sequence[str]) -> Manifest:
    """List (items, labels). An item whose label is None, NaN or -1 is skipped."""
    if not isinstance(pair, tuple | list) or len(pair) != 2 or isinstance(pair[1], str):
        raise UserError(
            f"Labeled {modality.modality_name}s must be a directory, a table or a pair "
            "(items, labels)."
        )
    items, labels = modality.list_items(pair[0]), pair[1]
    try:
        labels = list(
            map(normalize_label, np.asarray(labels) if hasattr(labels, "columns") else labels)
        )
    except ValueError as error:
        raise UserError(f"The label {error}.") from None
    labels = resolve_labels(labels, class_names, lambda index: f"Index {index} of the labels")
    if len(items) != len(labels) or not any(labels):
        raise UserError(
            f"Got {len(items)} {modality.modality_name}s and {sum(map(bool, labels))} labels."
        )
    manifest = Manifest(modality, items.names, items.sources, labels)
    if all(labels):
        return manifest
    log.info("Skipping %d %ss that have no label.", labels.count(""), modality.modality_name)
    return manifest.select([row for row, label in enumerate(labels) if label])
