"""Finding the text and label columns of a user's table."""

from collections.abc import Sequence
from typing import Any

from libml.data.label_columns import LABEL_HEADERS, parse_label
from libml.data.label_table import (
    LabelRow,
    LabelTable,
    TableOptions,
    find_label_columns,
    format_header,
    is_project_table,
)
from libml.data.manifest import InferredSchema
from libml.errors import ParameterError, UserError
from libml.io.tables import Row, Table, read_table

DEFAULT_TEXT_HEADER = "text"
OTHER_TEXT_HEADERS = (
    "sentence content body message review description comment question query utterance tweet "
    "document"
).split()
# The columns of the label tables that we write. `text_column` does not apply to those tables.
_GENERATED_HEADERS = {DEFAULT_TEXT_HEADER, "label", "content", "selection"}
_SAMPLED_ROW_COUNT = 50


def read_text_table(
    source: Any,
    text_column: str | None,
    label_column: str | None = None,
    max_rows: int | None = None,
) -> Table:
    """Read a table of texts. The column names, or the default ones, identify its header row."""
    if text_column:
        text_headers = [*text_column.split(","), text_column, DEFAULT_TEXT_HEADER]
    else:
        text_headers = [DEFAULT_TEXT_HEADER, *OTHER_TEXT_HEADERS]
    label_headers = [label_column] if label_column else LABEL_HEADERS
    return read_table(source, [text_headers, label_headers], True, max_rows)


def find_text_columns(table: Table, text_column: str | None) -> list[int]:
    """Return the indices of the text columns, or none if they are absent or ambiguous.

    `text_column` is a name, several names separated by commas, or None to infer one.
    """
    is_generated = DEFAULT_TEXT_HEADER in table.header and set(table.header) <= _GENERATED_HEADERS
    if text_column and not (is_generated or is_project_table(table)):
        names = [text_column] if table.find_columns(text_column) else text_column.split(",")
        columns = [table.find_column([name]) for name in names]
        return [] if None in columns else [column for column in columns if column is not None]
    if (column := table.find_column([DEFAULT_TEXT_HEADER])) is not None:
        return [column]
    candidates = [column for name in OTHER_TEXT_HEADERS for column in table.find_columns(name)]
    return candidates if len(candidates) == 1 else []


def join_cells(row: Row, columns: Sequence[int]) -> str:
    """Return the nonempty cells of `row` in `columns`, one per line."""
    return "\n".join(filter(None, map(row.__getitem__, columns)))


def make_column_error(table: Table, role: str) -> UserError:
    """Return the error for an unidentified column. `role` is "text", "label" or "paraphrase"."""
    if not table.header and not table.rows:
        return UserError(f"{table.path} is empty.")
    return ParameterError(
        f"%s has the columns %s. Cannot infer which contains the {role}. Set `{role}_column`. If "
        "those are not column names, put a header row on the first line.",
        table.path,
        format_header(table.header or table.rows[0].cells),
    )


def read_labeled_texts(
    source: Any, text_column: str | None, options: TableOptions
) -> LabelTable | None:
    """Read a table of texts and labels. Returns None if it contains paths of .txt files instead."""
    table = read_text_table(source, text_column, options.label_column)
    if not (text_columns := find_text_columns(table, text_column)) or options.path_column:
        cells = (cell for row in table.rows[:_SAMPLED_ROW_COUNT] for cell in row.cells)
        if options.path_column or any(".txt" in cell.lower() for cell in cells):
            return None
        raise make_column_error(table, "text")
    if not (label_columns := find_label_columns(table, text_columns, options)):
        raise make_column_error(table, "label")
    # In a predictions table, `path` has the pool's row numbers, which survive sorting the table.
    name_index = (
        table.find_column(["path"]) if table.find_column(["runner_up"]) is not None else None
    )
    rows = [
        LabelRow(
            row.line,
            join_cells(row, text_columns).strip(),
            parse_label(table, row, label_columns),
            row[name_index] or str(row_number),
        )
        for row_number, row in enumerate(table.rows, 1)
    ]
    inferred = InferredSchema.from_table(
        table, text_column=text_columns, label_column=label_columns
    )
    return LabelTable(table, rows, inferred)
