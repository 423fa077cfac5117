"""Read a table of any supported format, and write CSV files with formulas escaped."""

import csv
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from libml.errors import ParameterError, UserError
from libml.io import delimited, records
from libml.io.dependencies import require_module
from libml.io.files import is_path, write_atomically
from libml.io.headers import (
    HEADER_SEARCH_ROWS,
    ColumnNames,
    count_matches,
    count_survey_header_rows,
    find_header,
    normalize_name,
)
from libml.io.rows import MAX_TABLE_BYTES, Row, TypedCell

SEPARATORS = ",;\t|"
TABLE_SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx", ".parquet"
_DATAFRAME_PATH = Path("The DataFrame")  # for messages; its parent is the working directory


@dataclass(frozen=True)
class Table:
    """A parsed table. A cell that is not a string in its source is a `TypedCell`."""

    path: Path
    header: list[str]  # empty if no header row contains an expected column name
    rows: list[Row]  # excludes the header, the rows above it and blank rows
    header_line: int | None = None
    survey_header_count: int = 0  # the further header rows that were skipped
    category_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # as in `Records`

    def find_columns(self, name: str) -> list[int]:
        """Return the index of each column called `name`, ignoring case and punctuation."""
        key = normalize_name(name)
        return [index for index, cell in enumerate(self.header) if normalize_name(cell) == key]

    def find_column(self, names: ColumnNames) -> int | None:
        """Return the index of the first of `names` in the header, ignoring case and punctuation."""
        indices = next(filter(None, map(self.find_columns, names)), [])
        if len(indices) > 1:
            name = self.header[indices[0]]
            raise UserError(f"{self.path}: two columns are named {name}. Rename one.")
        return indices[0] if indices else None


def is_dataframe(source: Any) -> bool:
    """Return whether `source` is an in-memory table of pandas, Arrow or Polars."""
    return hasattr(source, "columns")


def is_table(source: Any) -> bool:
    """Return whether `source` is a DataFrame, or a path that has a table's extension."""
    if is_path(source):
        path = Path(source).expanduser()
        return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()
    return is_dataframe(source)


def read_table(
    path: Path | Any,
    expected_columns: Sequence[ColumnNames],
    is_text_table: bool = False,
    max_rows: int | None = None,
) -> Table:
    """Read a CSV, JSON lines, .xlsx or Parquet file, or a DataFrame.

    Parameters
    ----------
    path : Path or DataFrame
    expected_columns : sequence of sequences of str
        Each column's accepted names, which identify the header row.
    is_text_table : bool
        If true, cells keep their whitespace, rows of empty cells are kept, and an unbalanced
        quote never merges two rows.
    max_rows : int or None
        The rows beyond this count may be left out.
    """
    if is_dataframe(path):
        content = records.convert_dataframe(path, max_rows)
        return _convert_records(_DATAFRAME_PATH, content, is_text_table)
    if not (path := Path(path).expanduser()).exists():
        raise UserError(f"{path} is missing.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} exceeds the table size limit of {MAX_TABLE_BYTES >> 20} MB.")
    if path.suffix.lower() == ".parquet":
        return _convert_records(path, records.read_parquet(path, max_rows), is_text_table)
    if zipfile.is_zipfile(path):
        require_module("python_calamine", f"Reading {path}", "save the sheet as a CSV")
        from libml.io.workbooks import read_workbook

        rows = read_workbook(path) if is_text_table else _strip_cells(read_workbook(path))
        return _split_header(path, rows, find_header(rows, expected_columns))
    if re.match(r'\s*(\[\s*)?\{\s*"', text := _read_text(path)):
        return _convert_records(path, records.parse_json(path, text, max_rows), is_text_table)

    def score_separator(separator: str) -> tuple[int, int]:
        rows = list(islice(delimited.parse_rows(path, text, separator), HEADER_SEARCH_ROWS))
        headers[separator] = header = find_header(rows, expected_columns)
        match_count = count_matches(header, expected_columns) if header else 0
        return match_count, sum(len(row.cells) > 1 for row in rows)

    headers: dict[str, Row | None] = {}
    separator = max(SEPARATORS, key=score_separator)
    if (header := headers[separator]) and is_text_table:
        rows = delimited.parse_text_rows(path, text, separator, header, max_rows)
    else:
        max_rows = HEADER_SEARCH_ROWS if is_text_table else max_rows
        rows = list(islice(delimited.parse_rows(path, text, separator), max_rows))
    return _split_header(path, rows, header)


def _split_header(path: Path, rows: list[Row], header: Row | None) -> Table:
    if header is None:
        return Table(path, [], rows)
    # Concatenated files repeat their header. In a single column, that may be an item.
    rows = [
        row
        for row in rows
        if row.line > header.line and (row.cells != header.cells or len(row.cells) == 1)
    ]
    skipped_count = int(count_survey_header_rows(header, rows))
    while rows and not any(rows[-1].cells):  # a spreadsheet's unused rows
        rows.pop()
    return Table(path, header.cells, rows[skipped_count:], header.line, skipped_count)


def _convert_records(path: Path, content: records.Records, is_text_table: bool) -> Table:
    rows = content.rows if is_text_table else _strip_cells(content.rows)
    return Table(path, content.header, rows, category_names=content.category_names)


def _strip_cells(rows: list[Row]) -> list[Row]:
    return [
        Row(row.line, [cell if isinstance(cell, TypedCell) else cell.strip() for cell in row.cells])
        for row in rows
    ]


def _read_text(path: Path) -> str:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if not re.match(r".*\0", text):  # UTF-16 has a NUL in its first line; a text may have one too
        is_fenced = text.startswith("```") and text.rstrip().endswith("\n```")  # Markdown
        return text.rstrip()[text.index("\n") : -3] if is_fenced else text
    if path.suffix.lower() not in (".csv", ".tsv", ".txt", ".json", ".jsonl"):
        raise UserError(f"{path} is not a supported table: use CSV, JSON lines, .xlsx or Parquet.")
    raise UserError(f'{path} is not UTF-8 text. In a spreadsheet, save it as "CSV UTF-8".')


class NumericCell(str):
    """A user's numeric cell. It is not escaped, so a spreadsheet reads -1 as a number."""


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell` as a formula."""
    return "'" + cell if delimited.FORMULA_PATTERN.match(cell) else cell


def write_rows(file: TextIO, rows: Iterable[Sequence[object]], newline: str = "\r\n") -> None:
    """Write `rows` to `file` as CSV, with formulas escaped."""
    writer = csv.writer(file, lineterminator=newline)
    writer.writerows(
        [x if isinstance(x, NumericCell) else escape_formula(str(x)) for x in row] for row in rows
    )


def write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` to the CSV file `path` atomically."""
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    with (
        write_atomically(path) as temporary_path,
        open(temporary_path, "w", encoding="utf-8-sig", newline="") as file,
    ):
        write_rows(file, rows)


def require_new_file(path: Path) -> None:
    """Raise a UserError if `path` has content: it may hold a user's corrections."""
    if path.exists() and (not path.is_file() or path.stat().st_size):
        raise ParameterError(
            "%s exists already and was not overwritten. Choose another `out`.", path
        )
