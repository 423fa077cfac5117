"""Inferring whether a source contains images, texts or embeddings."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from libml.data.filesystem import walk_files
from libml.data.label_table import PATH_HEADERS, find_embedded_column
from libml.data.manifest import Modality
from libml.errors import UserError
from libml.io.files import is_path
from libml.io.tables import is_dataframe, is_table, read_table
from libml.modalities.embedding.modality import EmbeddingModality
from libml.modalities.embedding.reading import has_vector_column, is_array_file
from libml.modalities.image.modality import ImageModality
from libml.modalities.image.tables import find_path_columns
from libml.modalities.text import tables
from libml.modalities.text.modality import TextModality

log = logging.getLogger(__name__)
MODALITY_NAMES = "image", "text", "embedding"
# Each image may have .txt sidecar files, such as a caption or its bounding boxes.
_MAX_SIDECARS_PER_IMAGE = 4
_SAMPLE_SIZE = 50


def create_modality(name: str, text_column: str | None = None, fitted_state: Any = ()) -> Modality:
    """Return the modality `name`, with the `fitted_state` that a run has stored."""
    if name == "embedding":
        return EmbeddingModality.from_state(fitted_state)
    if name == "text":
        return TextModality.from_state(text_column, fitted_state)
    return ImageModality.from_state(fitted_state)


def materialize_iterator(items: Any) -> Any:
    """Return an iterator's items as a list, and anything else unchanged."""
    return list(items) if isinstance(items, Iterator) else items


def infer_modality_name(source: Any, is_labeled: bool) -> str:
    """Return the modality of a pool, or of a labeled set if `is_labeled`.

    A table's texts or images take precedence over its embeddings.
    """
    is_pair = is_labeled and isinstance(source, tuple | list) and len(source) == 2
    items = source[0] if is_pair else source
    if is_array_file(items) or _is_float_matrix(items):
        return "embedding"
    if has_vector_column(items):
        if not _has_raw_items(items):
            return "embedding"
        log.info("The column embedding is not used. To use it, set `modality` to embedding.")
    return "text" if (contains_labeled_texts if is_labeled else contains_texts)(source) else "image"


def _is_float_matrix(items: Any) -> bool:
    if getattr(items, "ndim", 0) == 2 and not is_dataframe(items):
        return np.asarray(items).dtype.kind == "f"
    if is_dataframe(items) or not hasattr(items, "__len__") or is_path(items):
        return False
    first = next(iter(items), None) if isinstance(items, Iterable) else None
    if isinstance(first, list | tuple):
        return bool(first) and isinstance(first[0], float)
    return getattr(first, "ndim", 0) == 1 and np.asarray(first).dtype.kind == "f"


def _has_raw_items(source: Any) -> bool:
    with suppress(UserError):  # too large a table for texts or images
        table = tables.read_text_table(source, None, max_rows=_SAMPLE_SIZE)
        return bool(tables.find_text_columns(table, None)) or _is_image_table(source)
    return False


def contains_texts(source: Any) -> bool:
    """Return whether an unlabeled directory, table or collection contains texts."""
    if is_table(source):
        return not _is_image_table(source)
    if is_path(source):
        if (path := Path(source).expanduser()).is_dir():
            return _are_text_files(walk_files(path))
        return path.suffix.lower() == ".txt"
    sample = list(itertools.islice(source, _SAMPLE_SIZE)) if isinstance(source, Iterable) else []
    if sample and all(isinstance(item, os.PathLike) for item in sample):
        return contains_texts(sample[0])
    # The names of missing files must not be mistaken for texts.
    texts = [
        item
        for item in sample
        if isinstance(item, str) and not _has_image_suffix(item) and not os.path.exists(item)
    ]
    return len(texts) > len(sample) / 2 and any(" " in text or not text.isascii() for text in texts)


def contains_labeled_texts(source: Any) -> bool:
    """Return whether class directories, a label table or (items, labels) contain texts."""
    if isinstance(source, tuple | list) and source:
        return contains_texts(source[0])
    if not is_dataframe(source) and not (is_path(source) and Path(source).expanduser().is_file()):
        return contains_texts(source)
    with suppress(UserError):  # `read_label_table` reports it
        table = tables.read_text_table(source, None, max_rows=_SAMPLE_SIZE)
        if find_embedded_column(table) is not None:
            return False
        cells = [cell for row in table.rows[:_SAMPLE_SIZE] for cell in row.cells]
        has_texts = bool(tables.find_text_columns(table, None))
        return _are_text_files(cells) or (has_texts and not any(map(_has_image_suffix, cells)))
    return False


def _is_image_table(source: Any) -> bool:
    """A table of texts may list attachments, so paths count only if it has no text column."""
    text_headers = [tables.DEFAULT_TEXT_HEADER, *tables.OTHER_TEXT_HEADERS]
    with suppress(UserError):  # `list_items` reports it
        table = read_table(source, [text_headers, PATH_HEADERS], True, _SAMPLE_SIZE)
        has_texts = any(map(table.find_columns, text_headers))
        has_paths = bool(find_path_columns(table, ImageModality.suffixes))
        return find_embedded_column(table) is not None or (has_paths and not has_texts)
    return False


def _has_image_suffix(filename: str) -> bool:
    return "." in filename and filename.rpartition(".")[2].lower() in ImageModality.suffixes


def _are_text_files(filenames: Iterable[str]) -> bool:
    """A third must be .txt, so that a README among files of an unsupported format is not enough."""
    counts = Counter[str]()
    for filename in filenames:
        counts["image" if _has_image_suffix(filename) else filename[-4:].lower()] += 1
        if counts["image"] > _SAMPLE_SIZE and not counts[".txt"]:
            return False  # avoids traversing all of a large directory
    text_count = counts[".txt"]
    return (
        text_count > _MAX_SIDECARS_PER_IMAGE * counts["image"] and 3 * text_count >= counts.total()
    )
