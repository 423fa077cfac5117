"""Reading a label table that contains embeddings, or that names rows of the pool."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from libml.backbones.identity import require_width
from libml.data.label_columns import LABEL_HEADERS, parse_label
from libml.data.label_table import (
    PATH_HEADERS,
    LabelRow,
    LabelTable,
    TableOptions,
    format_header,
)
from libml.data.manifest import InferredSchema
from libml.errors import ParameterError, UserError
from libml.io.tables import Row, Table
from libml.modalities.embedding.reading import VECTOR_HEADERS, read_columns
from libml.modalities.embedding.rows import HASH_HEADER, HASH_PATTERN, INDEX_HEADER, EmbeddingRows

# In order of priority: a content hash or a name survives a reordered pool, and an index does not.
_KEY_HEADERS = HASH_HEADER, "id", *PATH_HEADERS, "text", INDEX_HEADER


def read_labeled_embeddings(
    source: Any, pool: EmbeddingRows | None, width: int | None, options: TableOptions
) -> LabelTable:
    """Read the labels of `source`. Only a row that has a label gets a cell.

    Parameters
    ----------
    source : path or DataFrame
    pool : EmbeddingRows or None
        The rows that a table without embeddings names, by a column that both have. Without a
        pool, such a table must have our column of hashes.
    width : int or None
        The expected number of dimensions.
    options : TableOptions
        `path_column` is the column that names the rows.
    """
    key_headers = [options.path_column] if options.path_column else _KEY_HEADERS
    label_headers = [options.label_column] if options.label_column else LABEL_HEADERS
    vectors, table = read_columns(source, [[*VECTOR_HEADERS, *key_headers], label_headers])
    if (label_column := table.find_column(label_headers)) is None:
        raise ParameterError(
            "%s has no labels: its columns are %s. Add a column or an array named label, or set "
            "`label_column`.",
            *(table.path, format_header(table.header) or "unnamed"),
        )
    labels = [parse_label(table, row, [label_column]) for row in table.rows]
    if vectors is None:
        find_source = _create_row_resolver(table, pool, key_headers)
        cells = [
            find_source(x) if label else "" for x, label in zip(table.rows, labels, strict=True)
        ]
    else:
        require_width(vectors.shape[1], width, table.path)
        sources = EmbeddingRows(vectors, table)
        cells = [sources[index] if label else "" for index, label in enumerate(labels)]
    rows = [
        LabelRow(row.line, cell, label, f"on line {row.line} of {table.path.name}")
        for row, cell, label in zip(table.rows, cells, labels, strict=True)
    ]
    return LabelTable(table, rows, InferredSchema(label_column=table.header[label_column]))


def _create_row_resolver(
    table: Table, pool: EmbeddingRows | None, key_headers: Any
) -> Callable[[Row], str]:
    """Return a function from a row of `table` to its source, or to a hash that `pool` lacks."""
    pool_table = pool.table if pool else Table(table.path, [HASH_HEADER], [])
    key = next((x for x in key_headers if table.find_columns(x) and pool_table.find_columns(x)), "")
    if not key:
        raise ParameterError(
            "%s has the columns %s. It needs a column named embedding, or one that names rows of "
            "the pool (`unlabeled`): index, which starts at 0, or a column of the pool such as id. "
            "`path_column` selects that column.",
            *(table.path, format_header(table.header)),
        )
    column, pool_column = table.find_column([key]), pool_table.find_column([key])
    indices_by_key = defaultdict(list)
    for index, pool_row in enumerate(pool_table.rows):
        indices_by_key[pool_row[pool_column].strip()].append(index)

    def find_source(row: Row) -> str:
        cell, location = row[column].strip(), f"{table.path}, line {row.line}"
        if not (cell and pool and (indices := indices_by_key.get(cell))):
            if key == HASH_HEADER and HASH_PATTERN.fullmatch(cell):
                return cell
            raise UserError(f"{location}: no row of the pool has the {key} {cell[:100]!r}.")
        if len({pool_table.rows[index].cells[-1] for index in indices}) > 1:
            raise UserError(
                f"{location}: {len(indices)} rows of the pool have the {key} {cell[:100]!r}, and "
                "their embeddings differ. Name the row by a column of unique values."
            )
        return pool[indices[0]]

    return find_source
