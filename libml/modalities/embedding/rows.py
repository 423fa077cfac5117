"""The rows of a matrix of embeddings as the sources of a manifest."""

import hashlib
import re
from dataclasses import replace
from typing import Any

import numpy as np

from libml.backbones.identity import VECTOR_PREFIX, deserialize_vector, serialize_vector
from libml.data.hashing import ID_BYTES
from libml.errors import DecodeError
from libml.io.rows import Row, create_cell
from libml.io.tables import Table

HASH_HEADER, INDEX_HEADER = "embedding_hash", "index"
HASH_PATTERN = re.compile(f"[0-9a-f]{{{2 * ID_BYTES}}}")
_MAX_MAGNITUDE = float(np.finfo(np.float16).max)  # a run stores its drift reference in float16


class EmbeddingSource(str):
    """A serialized vector, with the other `cells` of its row by column name.

    As a string it is self-contained like a text, so a stored label outlives the file it came from.
    """

    __slots__ = ("cells",)
    cells: dict[str, str]


class EmbeddingRows:
    """The sources of `vectors`, of shape (rows, width), created on access.

    `table` gains the columns `index`, which starts at 0, and `embedding_hash`, the item's id.
    """

    def __init__(self, vectors: np.ndarray, table: Table) -> None:
        self.vectors = vectors
        columns = [x for x in range(len(table.header)) if x not in table.find_columns(HASH_HEADER)]
        has_index = bool(table.find_columns(INDEX_HEADER))
        rows = []
        for index, row in enumerate(table.rows):
            cells = [row[x] for x in columns] + ([] if has_index else [create_cell(index)])
            rows.append(Row(row.line, [*cells, _format_hash(self._get_vector(index))]))
        header = [table.header[x] for x in columns] + [INDEX_HEADER] * (not has_index)
        self.table = replace(table, header=[*header, HASH_HEADER], rows=rows)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, index: int) -> EmbeddingSource:
        source = EmbeddingSource(serialize_vector(self._get_vector(index)))
        source.cells = dict(zip(self.table.header[:-1], self.table.rows[index].cells, strict=False))
        return source

    def _get_vector(self, index: int) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.vectors[index].astype("<f4") + 0  # -0.0 becomes 0.0, for one id


def decode_vector(source: Any) -> np.ndarray:
    """Return the vector in `source`. Raises DecodeError if there is none, or an invalid one."""
    if not (isinstance(source, str) and source.startswith(VECTOR_PREFIX)):
        raise DecodeError(f"no row of the pool has its {HASH_HEADER}")
    return _validate_vector(deserialize_vector(source))


def hash_source(source: Any) -> bytes:
    """Return the id of `source`, which is a serialized vector or an id in hexadecimal."""
    if isinstance(source, str) and HASH_PATTERN.fullmatch(source):
        return bytes.fromhex(source)
    return _hash_vector(decode_vector(source))


def _validate_vector(vector: np.ndarray) -> np.ndarray:
    if not np.isfinite(magnitude := np.abs(vector).max()):
        raise DecodeError("it is missing, or contains NaN or infinity")
    if magnitude > _MAX_MAGNITUDE:
        raise DecodeError(f"a value exceeds {_MAX_MAGNITUDE:,.0f}: rescale the embeddings")
    if not magnitude:
        raise DecodeError("all of its values are 0")
    return vector


def _hash_vector(vector: np.ndarray) -> bytes:
    return hashlib.sha256(vector.tobytes()).digest()[:ID_BYTES]


def _format_hash(vector: np.ndarray) -> str:
    try:
        return _hash_vector(_validate_vector(vector)).hex()
    except DecodeError:
        return ""
