"""Write columns as Parquet, JSON lines or .xlsx. Strings are stored exactly, never as formulas."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from libml.errors import UserError
from libml.io.dependencies import require_module
from libml.io.files import write_atomically
from libml.io.rows import TypedCell

Columns = Mapping[str, Sequence[str | float | None]]  # by header name, all of one length
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_CELL_LENGTH = 2**20, 2**14, 2**15 - 1  # Excel's limits
_MAX_SHEET_INTEGER = 10**15 - 1  # Excel keeps 15 digits


def restore_values(cells: Sequence[str]) -> list[Any]:
    """Return a column's numbers or booleans if its source had only those, and else its strings.

    A number that was displayed in another way, such as 00001, stays a string.
    """
    values = [cell.value if isinstance(cell, TypedCell) else cell or None for cell in cells]
    pairs: list[tuple[str, Any]] = [
        (cell, value) for cell, value in zip(cells, values, strict=True) if cell
    ]
    types = {type(value) for _, value in pairs}
    is_numeric = types in ({bool}, {int}, {float}, {int, float})
    max_integer = 2**53 if float in types else 2**63  # exact in the column's Parquet type
    if is_numeric and all(
        cell in (str(value), str(value).removesuffix(".0"))
        and (math.isfinite(value) if isinstance(value, float) else abs(value) < max_integer)
        for cell, value in pairs
    ):
        return values
    return list(map(str, cells))


def write_parquet(path: Path, columns: Columns) -> None:
    """Write `columns` to the Parquet file `path`, atomically."""
    require_module("pyarrow", f"Writing {path}", "write .csv, .jsonl or .xlsx")
    import pyarrow.parquet  # slow to import

    with write_atomically(path) as temporary_path:
        pyarrow.parquet.write_table(pyarrow.table(dict(columns)), temporary_path)


def write_json_lines(path: Path, columns: Columns) -> None:
    """Write one JSON object for each row of `columns` to `path`, atomically."""
    with (
        write_atomically(path) as temporary_path,
        open(temporary_path, "w", encoding="utf-8", newline="\n") as file,
    ):
        for row in zip(*columns.values(), strict=True):
            file.write(json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) + "\n")


def write_workbook(path: Path, columns: Columns) -> None:
    """Write `columns` to the .xlsx file `path`, atomically. Raise UserError if they do not fit."""
    import xlsxwriter

    rows = [tuple(columns), *zip(*columns.values(), strict=True)]
    max_length = max(len(cell) for row in rows for cell in row if isinstance(cell, str))
    for name, count, limit in (
        ("rows", len(rows), _MAX_SHEET_ROWS),
        ("columns", len(columns), _MAX_SHEET_COLUMNS),
        ("characters in a cell", max_length, _MAX_CELL_LENGTH),
    ):
        if count > limit:
            raise UserError(
                f"{path} would have {count:,} {name}, and a workbook allows {limit:,}. Write "
                ".parquet, .jsonl or .csv instead."
            )
    with (
        write_atomically(path) as temporary_path,
        open(temporary_path, "wb") as file,
        xlsxwriter.Workbook(file) as workbook,
    ):
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate(rows):
            for column_index, cell in enumerate(row):
                if isinstance(cell, str) and cell.startswith("<r>") and cell.endswith("</r>"):
                    # `write_string` would copy such a string into the file as rich-text XML.
                    sheet.write_rich_string(row_index, column_index, cell[0], cell[1], cell[2:])
                elif isinstance(cell, str):
                    sheet.write_string(row_index, column_index, cell)
                elif isinstance(cell, bool):
                    sheet.write_boolean(row_index, column_index, cell)
                elif isinstance(cell, int) and abs(cell) > _MAX_SHEET_INTEGER:
                    sheet.write_string(row_index, column_index, str(cell))
                elif cell is not None:
                    sheet.write_number(row_index, column_index, cell)


WRITERS_BY_SUFFIX: dict[str, Callable[[Path, Columns], None]] = {
    ".parquet": write_parquet,
    ".jsonl": write_json_lines,
    ".xlsx": write_workbook,
}
