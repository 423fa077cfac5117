"""Array-backed datasets. The pool's type has no labels, so a trainer cannot read them."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from libml.data.manifest import Manifest, Modality
from libml.io.tables import Table


@dataclass(frozen=True)
class ArrayDataset:
    """A lazy view of some rows of an array, which is usually memory-mapped."""

    array: Any  # pixels, token ids or embeddings
    rows: np.ndarray  # each item's row in `array`
    names: np.ndarray  # each item's path, or its published index in a benchmark
    sources: Any  # what the modality decodes, indexed like `array`

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray | slice | int) -> np.ndarray:
        return np.asarray(self.array[self.rows[indices]])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one item."""
        return self.array.shape[1:]

    def select(self, indices: np.ndarray | slice) -> "ArrayDataset":
        """Return a view of the items at `indices`: integers, a boolean mask or a slice."""
        return ArrayDataset(self.array, self.rows[indices], self.names[indices], self.sources)

    def iterate_chunks(self) -> Iterator[np.ndarray]:
        """Yield all items in order, as arrays of a few megabytes."""
        chunk_size = min(250, max(8, 2_000_000 // math.prod(self.shape)))
        return (self[start : start + chunk_size] for start in range(0, len(self), chunk_size))

    def get_source(self, index: int) -> Any:
        """Return the path or the in-memory object that item `index` was decoded from."""
        return self.sources[self.rows[index]]

    @classmethod
    def from_array(
        cls, array: np.ndarray, names: Sequence | np.ndarray | None = None
    ) -> "ArrayDataset":
        """Wrap every row of `array`. `names` defaults to the row indices."""
        rows = np.arange(len(array))
        return cls(array, rows, rows if names is None else np.asarray(names), array)

    def compute_digest(self) -> str:
        """Return the hex SHA-256 of the items' values."""
        hasher = hashlib.sha256()
        for chunk in self.iterate_chunks():
            hasher.update(chunk.tobytes())
        return hasher.hexdigest()


@dataclass(frozen=True)
class LabeledDataset:
    """A dataset with a class index for each item."""

    inputs: ArrayDataset
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, indices: np.ndarray | slice) -> "LabeledDataset":
        """Return a view of the items at `indices`: integers, a boolean mask or a slice."""
        return LabeledDataset(self.inputs.select(indices), self.labels[indices])

    def compute_digest(self) -> str:
        """Return the hex SHA-256 of the items' values and labels."""
        label_bytes = self.labels.astype("<i8").tobytes()
        return hashlib.sha256(self.inputs.compute_digest().encode() + label_bytes).hexdigest()


@dataclass(frozen=True)
class DataSplits:
    """A run's training data and held-out sets."""

    modality: Modality
    classes: list[str]
    labeled: LabeledDataset
    pool: ArrayDataset
    held_out: dict[str, LabeledDataset]  # "test" and "valid", where they exist
    fingerprint: dict[str, str]  # a hash of each split, independent of its location on disk
    ignored: ArrayDataset | None = None  # the items labeled as belonging to no class
    # Pool index -> the class index that the user assigned, or -1 for the ignored class.
    labeled_in_pool: dict[int, int] = field(default_factory=dict)
    labeled_manifest_and_ids: tuple[Manifest, np.ndarray] | None = (
        None  # the labeled manifest, and its ids
    )
    pool_ids: np.ndarray | None = None  # the ids of the pool's items, the unreadable ones last
    pool_table: Table | None = None  # the table that the pool was read from, if any
    unreadable_names: list[str] = field(default_factory=list)  # the names of the skipped pool items
    unsupported_rows: list[int] = field(default_factory=list)  # pool texts that cannot be encoded
    result_counts: dict[str, int] = field(
        default_factory=dict
    )  # counts to include in the run's result
