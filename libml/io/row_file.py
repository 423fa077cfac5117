"""A matrix in an anonymous temporary file, for data that does not fit in memory."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from libml.io.threads import split_range


class RowFile:
    """A thread-safe float32 matrix of `shape`, indexed by rows and stored under `directory`.

    It is not memory-mapped, because mapped pages count toward the process's resident size.
    """

    def __init__(self, directory: Path, shape: tuple[int, int]) -> None:
        self.shape, self._row_bytes, self._lock = shape, 4 * shape[1], threading.Lock()
        directory.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Allocate the whole file now, so that a full disk fails before the computation starts.
        for rows in split_range(shape[0], 1000):
            self._file.write(bytes(self._row_bytes * (rows.stop - rows.start)))
        self._file.flush()

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]

    def __getitem__(self, key: Any) -> np.ndarray:
        rows = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        values = np.empty((rows.size, self.shape[1]), np.float32)
        with self._lock:
            for part in self._seek_ranges(rows.ravel()):
                self._file.readinto(values[part].data)
        return values.reshape(*rows.shape, self.shape[1])

    def __setitem__(self, rows: np.ndarray, values: np.ndarray) -> None:
        with self._lock:
            for part in self._seek_ranges(rows):
                self._file.write(values[part].astype(np.float32).tobytes())

    def _seek_ranges(self, rows: np.ndarray) -> Iterator[slice]:
        """Yield each slice of `rows` that is consecutive, after seeking to its first row."""
        boundaries = [*np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist(), len(rows)]
        for start, stop in zip(boundaries, boundaries[1:], strict=False):
            self._file.seek(int(rows[start]) * self._row_bytes)
            yield slice(start, stop)
