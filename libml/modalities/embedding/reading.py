"""Reading a matrix of embeddings, with its other columns, from an array or a table."""

import json
import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from libml.backbones.identity import VECTOR_PREFIX, deserialize_vector
from libml.data.label_table import format_header
from libml.errors import UserError
from libml.io.files import is_path
from libml.io.headers import HEADER_SEARCH_ROWS, ColumnNames, normalize_name
from libml.io.rows import Row, create_cell, is_missing_value
from libml.io.tables import Table, is_dataframe, is_table, read_table

VECTOR_HEADERS = "embedding", "embeddings"
_ARRAY_SUFFIXES = ".npy", ".npz"
_PLURAL_KEYS = "ids", "labels", "paths", "texts"  # of an .npz file; a column's name is singular
_ARRAY_PATH = Path("The array")  # for messages


def is_array_file(source: Any) -> bool:
    """Return whether `source` is the path of a .npy or .npz file."""
    return is_path(source) and Path(source).suffix.lower() in _ARRAY_SUFFIXES


def has_vector_column(source: Any) -> bool:
    """Return whether `source` is a table that has a column of embeddings."""
    if is_table(source):
        with suppress(UserError):  # the modality's reader reports it
            if _is_parquet_file(source):
                return _find_vector_header(_open_parquet(source).schema_arrow.names) is not None
            header = read_table(source, [VECTOR_HEADERS], True, HEADER_SEARCH_ROWS).header
            return _find_vector_header(header) is not None
    return False


def read_embeddings(source: Any) -> tuple[np.ndarray, Table]:
    """Return the embeddings of `source`, with shape (rows, width), and its other columns.

    Parameters
    ----------
    source : path of a .npy file, an .npz file or a table; DataFrame; array; sequence of vectors
        A .npy file is memory-mapped. A row that has no vector becomes NaN.
    """
    vectors, table = read_columns(source, [VECTOR_HEADERS])
    if vectors is None:
        header = table.header or (table.rows[0].cells if table.rows else [])
        raise UserError(
            f"{table.path} has no column named embedding, with a list of numbers in each row. Its "
            f"columns are {format_header(header)}."
        )
    return vectors, table


def read_columns(
    source: Any, expected_columns: Sequence[ColumnNames]
) -> tuple[np.ndarray | None, Table]:
    """Like `read_embeddings`, but a table may have none. `expected_columns` identify its header."""
    if is_array_file(source):
        return _read_array_file(Path(source).expanduser())
    if is_path(source) and not os.path.isfile(path := Path(source).expanduser()):
        problem = "is a directory" if os.path.isdir(path) else "is missing"
        raise UserError(f"{path} {problem}. Pass embeddings as .npy, .npz or a table.")
    if not (is_path(source) or is_dataframe(source)):
        vectors = _convert_to_matrix(source, _ARRAY_PATH)
        return vectors, _create_table(_ARRAY_PATH, len(vectors), {})
    values, table = _split_table(source, expected_columns)
    return None if values is None else _stack_vectors(values, table.path), table


def _find_vector_header(names: Iterable[Any]) -> Any:
    return next((name for name in names if normalize_name(str(name)) in VECTOR_HEADERS), None)


def _is_parquet_file(source: Any) -> bool:
    return is_path(source) and Path(source).suffix.lower() == ".parquet"


def _open_parquet(source: Any) -> Any:
    import pyarrow.parquet  # slow to import

    try:
        return pyarrow.parquet.ParquetFile(Path(source).expanduser())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{source} is a corrupt Parquet file ({error}). Export it again.") from None


def _split_table(source: Any, expected_columns: Sequence[ColumnNames]) -> tuple[Any, Table]:
    """Return the values of the vector column, or None, and the table without that column.

    A columnar source loses the column before `read_table`, which would format every number.
    """
    if hasattr(source, "itertuples"):
        if (name := _find_vector_header(source.columns)) is None:
            return None, read_table(source, expected_columns, True)
        values, table = source[name].tolist(), read_table(source.drop(columns=name), [], True)
    elif is_dataframe(source) or _is_parquet_file(source):
        import pyarrow

        frame = _open_parquet(source).read() if is_path(source) else pyarrow.table(source)
        values = None
        if name := _find_vector_header(frame.column_names):
            values, frame = frame[name].to_numpy(), frame.drop_columns(name)
        table = read_table(frame, [], True)
        table = replace(table, path=Path(source)) if is_path(source) else table
    else:
        table = read_table(source, expected_columns, True)
        if (name := _find_vector_header(table.header)) is None:
            return None, table
        column = table.header.index(name)
        values = [getattr(row[column], "value", row[column]) for row in table.rows]
        rows = [Row(x.line, x.cells[:column] + x.cells[column + 1 :]) for x in table.rows]
        table = replace(table, header=table.header[:column] + table.header[column + 1 :], rows=rows)
    if values is not None and not table.header:
        table = _create_table(table.path, len(values), {})
    return values, table


def _read_array_file(path: Path) -> tuple[np.ndarray, Table]:
    if not path.is_file():
        raise UserError(f"{path} is missing.")
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            vectors = _convert_to_matrix(content, path)
            return vectors, _create_table(path, len(vectors), {})
        with content:
            arrays = {name: np.asarray(array) for name, array in content.items()}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile):
        raise UserError(
            f"{path} is corrupt, or contains pickled objects, which can run code and are not "
            "loaded. Save arrays of numbers or strings, such as np.stack(rows) and ids.astype(str)."
        ) from None
    matrix_names = [name for name, array in arrays.items() if array.ndim == 2]
    if (key := _find_vector_header(arrays)) is None and len(matrix_names) != 1:
        raise UserError(
            f"{path} has the arrays {format_header(list(arrays))}. Name the one of shape "
            "(items, dimensions) embeddings."
        )
    vectors = _convert_to_matrix(arrays.pop(key or matrix_names[0]), path)
    columns = {}
    for name, array in arrays.items():
        if array.shape == (len(vectors),):
            values = [
                x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.tolist()
            ]
            columns[name[:-1] if name in _PLURAL_KEYS else name] = values
        elif name in _PLURAL_KEYS:
            raise UserError(
                f"{path}: the array {name} has shape {array.shape}. It needs one entry for each of "
                f"the {len(vectors)} embeddings."
            )
    return vectors, _create_table(path, len(vectors), columns)


def _create_table(path: Path, row_count: int, columns: Mapping[str, Sequence[Any]]) -> Table:
    rows = [
        Row(index + 1, [create_cell(values[index]) for values in columns.values()])
        for index in range(row_count)
    ]
    return Table(path, list(columns), rows)


def _convert_to_matrix(source: Any, path: Path) -> np.ndarray:
    if hasattr(source, "__array__") and np.asarray(source).dtype.kind != "O":
        array = np.asarray(source)
        if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.size:
            raise UserError(
                f"{path} has shape {array.shape} and dtype {array.dtype}. Embeddings must be "
                "numbers of shape (items, dimensions), with at least one item."
            )
        return array
    if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes):
        raise UserError(f"Embeddings must be an array or a table, not {type(source).__name__}.")
    return _stack_vectors(list(source), path)


def _stack_vectors(values: Sequence[Any], path: Path) -> np.ndarray:
    matrix = None
    for index, value in enumerate(values):
        location = f"{path}, row {index + 1}"
        if (vector := _parse_vector(value, location)) is None:
            continue
        if matrix is None:
            matrix = np.full((len(values), len(vector)), np.nan, np.float32)
        if len(vector) != matrix.shape[1]:
            raise UserError(
                f"{location}: the embedding has {len(vector)} dimensions, and those before it have "
                f"{matrix.shape[1]}. Compute all embeddings with the same model."
            )
        with np.errstate(over="ignore"):  # an infinite value makes the row unreadable
            matrix[index] = vector
    if matrix is None:
        raise UserError(f"{path} contains no embedding.")
    return matrix


def _parse_vector(value: Any, location: str) -> np.ndarray | None:
    """Return `value` as an array of shape (width,), or None if it is missing."""
    if isinstance(value, str) and value.startswith(VECTOR_PREFIX):
        return deserialize_vector(value)
    if is_missing_value(value) or (isinstance(value, str) and not value.strip()):
        return None
    with suppress(ValueError, TypeError):
        vector = np.asarray(json.loads(value) if isinstance(value, str) else value, np.float64)
        if vector.ndim == 1:
            return vector if len(vector) else None
    raise UserError(
        f"{location}: the embedding {str(value)[:40]!r} is not a flat list of numbers, such as "
        "[0.1, -0.2]."
    )
