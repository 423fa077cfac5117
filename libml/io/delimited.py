"""Parsing CSV and TSV text."""

import csv
import functools
import re
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from libml.errors import UserError
from libml.io.rows import MAX_TABLE_BYTES, Row

# Cells that a spreadsheet would evaluate. Writing prefixes an apostrophe, and reading removes it.
FORMULA_PATTERN = re.compile(r"['\s]*[=+\-@\t\r]")
_LINE_PATTERN = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_NO_SEPARATOR = "\ud800"  # a surrogate, which decoded UTF-8 never contains


def parse_rows(
    path: Path, text: str, separator: str, verbatim: bool = False, **dialect: Any
) -> Iterator[Row]:
    """Yield the rows of `text`, which was read from `path`. `dialect` is passed to `csv.reader`.

    Unless `verbatim`, cells are stripped and rows of empty cells are skipped.
    """
    dialect.setdefault("skipinitialspace", True)
    reader = csv.reader(_iterate_lines(text), delimiter=separator, **dialect)
    line = 0
    try:
        for cells in reader:
            line = reader.line_num
            cells = [_unescape_formula(cell if verbatim else cell.strip()) for cell in cells]
            if any(cells) or (verbatim and cells):
                yield Row(line, cells)
    except csv.Error as error:
        raise UserError(f"{path}, line {line + 1}: {error}. Check for an unclosed quote.") from None


def parse_text_rows(
    path: Path, text: str, separator: str, header: Row, max_rows: int | None
) -> list[Row]:
    """Return up to `max_rows` verbatim rows below `header`.

    Single-column and tab-separated files are often unquoted; their quotes are then literal.
    """
    width = len(header.cells)
    separator = separator if width > 1 else _NO_SEPARATOR
    has_spaces = f"{separator} " in next(islice(_iterate_lines(text), header.line - 1, None))
    parse = functools.partial(parse_rows, path, text, separator, True, skipinitialspace=has_spaces)

    def read_rows(**dialect: Any) -> list[Row]:
        return list(islice((row for row in parse(**dialect) if row.line > header.line), max_rows))

    previous_limit = csv.field_size_limit(MAX_TABLE_BYTES)
    try:
        rows = read_rows(strict=True)
        is_unquoted = separator == "\t" and _has_joined_rows(text, header, rows)
    except UserError:
        if separator not in ("\t", _NO_SEPARATOR):
            raise
        is_unquoted = True
    else:
        if not is_unquoted:
            return _require_width(path, rows, width)
    finally:
        csv.field_size_limit(previous_limit)
    return _require_width(path, _split_unquoted(path, text, separator, header, max_rows), width)


def _iterate_lines(text: str) -> Iterator[str]:
    return (match.group() for match in _LINE_PATTERN.finditer(text))


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell) else cell


def _has_joined_rows(text: str, header: Row, rows: list[Row]) -> bool:
    """Return whether a quoted cell spans lines that each have all of the header's columns."""
    spans = [(a.line, b.line) for a, b in pairwise([header, *rows]) if b.line - a.line > 1]
    lines = list(_iterate_lines(text)) if spans else []
    for start, stop in spans:
        tab_counts = [line.count("\t") for line in lines[start:stop] if line.strip()]
        if len(tab_counts) > 1 and min(tab_counts) >= len(header.cells) - 1:
            return True
    return False


def _split_unquoted(
    path: Path, text: str, separator: str, header: Row, max_rows: int | None
) -> list[Row]:
    """Split each line at `separator`. Raises `UserError` for a cell that does need its quotes."""
    rows = []
    stop = max_rows and header.line + max_rows
    for number, line in islice(enumerate(_iterate_lines(text), 1), header.line, stop):
        if line := line.rstrip("\r\n"):
            rows.append(Row(number, list(map(_unescape_formula, line.split(separator)))))
    for previous, row in pairwise(rows):
        if len(row.cells) != len(previous.cells) and previous.cells[-1].count('"') % 2:
            raise UserError(
                f"{path}, line {previous.line}: a quoted text continues on the next line, but the "
                "file also has an unbalanced quote. Double each quote inside a quoted text."
            )
    return rows


def _require_width(path: Path, rows: list[Row], width: int) -> list[Row]:
    if long_row := next((row for row in rows if any(row.cells[width:])), None):
        raise UserError(
            f"{path}, line {long_row.line}: the row does not split into {width} columns. Put a "
            "text that contains the separator in double quotes."
        )
    return rows
