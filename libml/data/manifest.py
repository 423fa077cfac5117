"""The manifest of a dataset's items, and its construction from directories. Nothing is decoded."""

import functools
import logging
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from libml.data.filesystem import EntryType, escape_filename, list_entries, walk_files
from libml.data.hashing import ID_BYTES, compute_ids
from libml.errors import UserError
from libml.io.tables import Table

log = logging.getLogger(__name__)
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_MAX_INSPECTED_FILES = 1000  # of the skipped files, for an unsupported format


class Modality(Protocol):
    """Everything that differs between types of items. A source is a path or an in-memory item."""

    @property
    def modality_name(self) -> str:
        """One of "image", "text" and "embedding"."""

    @property
    def version(self) -> object:
        """Changes whenever the model's input would. It is part of every cache key."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The file extensions of items, in lower case and without the dot."""

    @property
    def validation_shape(self) -> tuple[int, ...]:
        """A cheap shape at which to test whether items can be decoded."""

    @property
    def prompts(self) -> tuple[str, ...]:
        """Zero-shot prompt templates, with {} for the class name."""

    @property
    def media_type(self) -> str:
        """The MIME type of `render_item`'s output."""

    @property
    def column_name(self) -> str:
        """The header of the column that `format_cell` fills."""

    @property
    def fitted_state(self) -> Any:
        """The fitted parameters, JSON-serializable, which a run stores."""

    def format_cell(self, source: Any, table_path: Path) -> str:
        """Return the cell that represents an item in a label table written to `table_path`."""

    def get_context_cells(self, source: Any) -> dict[str, str]:
        """Return further cells, by column name, by which a person recognizes the item."""
        return {}

    def read_inline_table(self, source: Any, options: Any) -> Any:
        """Return a `LabelTable` if the table contains the items, or None if it contains paths."""

    def fit_manifests(self, *manifests: "Manifest") -> "Modality":
        """Return a modality that decodes all items of `manifests` with the same parameters."""

    def is_english(self, manifest: "Manifest") -> bool:
        """Return whether an English-only backbone suits the items."""

    def list_items(self, source: Any) -> "Manifest":
        """List the unlabeled items of a path or an in-memory collection."""

    def is_item_file(self, path: Path) -> bool:
        """Return whether a file in a user's directory is an item of this modality."""

    def explain_unsupported_format(self, path: Path) -> str | None:
        """Return a message if the file is of this modality, but in an unsupported format."""

    def hash_item(self, source: Any) -> bytes:
        """Return a hash of the item's content. Raises `Unreadable` or `OSError`."""

    def decode_item(self, source: Any, shape: tuple[int, ...]) -> Any:
        """Return a uint8 array of `shape`, or a string if `shape` is (). Raises `Unreadable`."""

    def preprocess_item(self, item: Any) -> Any:
        """Return the model's input for a result of `decode_item`. It does not affect the id."""
        return item

    def render_item(self, source: Any, max_size: int) -> bytes:
        """Return the item as the labeling app displays it, in `media_type`."""

    def render_preview(self, source: Any, max_bytes: int) -> str:
        """Return a thumbnail or an excerpt to embed in a report."""


@dataclass(frozen=True)
class RelativePaths:
    """Paths under one directory, stored as strings: 500,000 `Path` objects would take 200 MB."""

    directory: Path
    relative_paths: list[str]

    def __getitem__(self, index: int) -> Path:
        return self.directory / self.relative_paths[index]


@dataclass(frozen=True)
class InferredSchema:
    """How a table was interpreted. A field is None where it does not apply."""

    header_line: int | None = None
    text_column: str | None = None  # several columns are separated by commas
    path_column: str | None = None
    label_column: str | None = None  # several are indicator columns
    table_path: Path | None = None
    row_count: int = 0
    unused_columns: tuple[str, ...] = ()
    survey_header_count: int = 0

    @classmethod
    def from_table(cls, table: Table, **column_indices: Sequence[int]) -> "InferredSchema":
        """Look up the names of each field's columns. Without a header, they are numbered."""
        names: dict[str, Any] = {
            field: ",".join(table.header[x] if table.header else f"column {x + 1}" for x in indices)
            for field, indices in column_indices.items()
        }
        used = {index for indices in column_indices.values() for index in indices}
        return cls(
            table.header_line,
            table_path=table.path,
            row_count=len(table.rows),
            unused_columns=tuple(
                x for index, x in enumerate(table.header) if x and index not in used
            ),
            survey_header_count=table.survey_header_count,
            **names,
        )


@dataclass(frozen=True)
class Manifest:
    """A dataset's items before decoding. `names`, `sources` and `labels` have an entry per row."""

    modality: Modality
    names: list[str]  # as shown in outputs: a relative path or a row number
    sources: Any  # what the modality decodes: a path or an in-memory item
    labels: list[str] | None = None  # class names
    unsupported_file_message: str = (
        ""  # names a file that was skipped for its unsupported format, if any
    )
    table: Table | None = None  # the table whose rows are the items, if any
    inferred: InferredSchema = InferredSchema()
    cache_dir: Path | None = None  # holds the cache of file hashes

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """Each item's content hash: shape (len(self),), dtype V16, zeros if it is unreadable."""
        return self.load_ids(self.cache_dir)

    def load_ids(self, default_cache_dir: Path | None) -> np.ndarray:
        """Return `ids`, hashing through `default_cache_dir` if the manifest has no `cache_dir`."""
        if not self._has_ids:
            cache_dir = self.cache_dir or default_cache_dir
            self._set_ids(compute_ids(self.sources, len(self), self.modality.hash_item, cache_dir))
        return self.ids

    @functools.cached_property
    def is_english(self) -> bool:
        """Whether an English-only backbone suits the items. True for images."""
        return self.modality.is_english(self)

    def find_rows(self, ids: Iterable[bytes] | np.ndarray) -> np.ndarray:
        """Return the first row that has each of `ids`, or -1. A zero id matches no row."""
        row_by_id: dict[bytes, int] = {}
        for row, item_id in enumerate(self.ids.tolist()):
            row_by_id.setdefault(item_id, row)
        row_by_id.pop(bytes(ID_BYTES), None)
        return np.array([row_by_id.get(bytes(item_id), -1) for item_id in ids], int)

    def select(self, rows: Sequence[int] | np.ndarray) -> "Manifest":
        """Return the items at `rows`, with their ids if those are already computed."""
        names, sources = ([column[row] for row in rows] for column in (self.names, self.sources))
        labels = self.labels and [self.labels[row] for row in rows]
        subset = replace(
            self,
            names=names,
            sources=sources,
            labels=labels,
            unsupported_file_message="",
            table=None,
        )
        if self._has_ids:
            subset._set_ids(self.ids[np.asarray(rows, int)])
        return subset

    def with_modality(self, modality: Modality) -> "Manifest":
        """Return the same items under a refitted `modality`, which leaves their ids unchanged."""
        manifest = replace(self, modality=modality)
        if self._has_ids:
            manifest._set_ids(self.ids)
        return manifest

    def with_fitted_modality(self) -> "Manifest":
        """Return the same items, with the modality fitted to them."""
        return self.with_modality(self.modality.fit_manifests(self))

    @staticmethod
    def concatenate(first: "Manifest", second: "Manifest") -> "Manifest":
        """Join two manifests under the modality of `first`. A missing label becomes ""."""
        parts = first, second
        sources = [part.sources[row] for part in parts for row in range(len(part))]
        labels = [label for part in parts for label in part.labels or [""] * len(part)]
        joined = Manifest(
            first.modality,
            first.names + second.names,
            sources,
            None if first.labels is None and second.labels is None else labels,
            cache_dir=first.cache_dir or second.cache_dir,
        )
        if first._has_ids or second._has_ids:
            joined._set_ids(np.concatenate([part.load_ids(joined.cache_dir) for part in parts]))
        return joined

    @property
    def _has_ids(self) -> bool:
        return "ids" in vars(self)

    def _set_ids(self, ids: np.ndarray) -> None:
        vars(self)["ids"] = ids  # where `cached_property` stores its value

    def describe_item(self, row: int) -> str:
        """Return the item's path, or for an in-memory item its name, for use in a message."""
        source = self.sources[row]
        return (
            str(source)
            if isinstance(source, Path)
            else f"{self.modality.modality_name} {self.names[row]}"
        )


def normalize_class_name(value: object) -> str:
    """Return `value` as a string in Unicode form NFC, without surrounding whitespace."""
    return unicodedata.normalize("NFC", escape_filename(str(value))).strip()


def list_directory(directory: Path, modality: Modality) -> Manifest:
    """List the items under `directory` recursively. Their names are relative to it."""
    if not directory.is_dir():
        problem = "is not a directory" if directory.exists() else "is missing"
        raise UserError(f"{directory} {problem}.")
    item_paths, skipped_paths = list[str](), list[str]()
    for path in walk_files(directory):
        (item_paths if modality.is_item_file(directory / path) else skipped_paths).append(path)
    message = _report_skipped_files(directory, skipped_paths, modality)
    names = list(map(escape_filename, item_paths))
    return Manifest(
        modality, names, RelativePaths(directory, item_paths), unsupported_file_message=message
    )


def _report_skipped_files(directory: Path, relative_paths: list[str], modality: Modality) -> str:
    """Log the skipped files. Return a message on the first in an unsupported format, or ""."""
    for path in (directory / name for name in relative_paths[:_MAX_INSPECTED_FILES]):
        if reason := modality.explain_unsupported_format(path):
            message = f"{escape_filename(str(path))}: {reason}."
            log.warning("Skipping %d files, such as %s", len(relative_paths), message)
            return message
    if relative_paths:
        log.info(
            "Skipping %d files that are not %ss, such as %s.",
            len(relative_paths),
            modality.modality_name,
            escape_filename(str(directory / relative_paths[0])),
        )
    return ""


def list_class_directories(directory: Path, modality: Modality) -> Manifest:
    """List the items under `directory`, each labeled with its top-level subdirectory's name."""
    entries = list_entries(directory)
    splits = [
        name
        for name, entry_type in entries
        if entry_type != EntryType.FILE and name.lower() in _SPLIT_NAMES
    ]
    if len(splits) > 1:
        example = next((name for name in splits if name.lower().startswith("train")), splits[0])
        raise UserError(
            f"{directory} contains the splits {', '.join(splits)}, not classes. Pass one, such as "
            f"{directory / example}."
        )
    names, sources, labels = [], [], []
    for path in (directory / name for name, _ in entries):
        if path.is_dir():
            if not (items := list_directory(path, modality)):
                raise UserError(
                    items.unsupported_file_message
                    or f"The class directory {path} has no {modality.modality_name}. Add one, or "
                    "remove it."
                )
            names += [f"{escape_filename(path.name)}/{name}" for name in items.names]
            sources += [items.sources[row] for row in range(len(items))]
            labels += [normalize_class_name(path.name)] * len(items)
        elif path.is_file() and modality.is_item_file(path):
            raise UserError(f"{path} is not in a class directory. Move it into {directory}/CLASS/.")
    return Manifest(modality, names, sources, labels)
