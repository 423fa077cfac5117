"""Locating a table's header among its leading rows."""

import re
import statistics
from collections.abc import Sequence

from libml.io.rows import Row

ColumnNames = Sequence[str]  # a column's accepted names, in order of preference
HEADER_SEARCH_ROWS = 50  # the header must be among this many leading rows
_MAX_TITLE_ROWS = 3  # of those that neither their width nor a blank line marks as titles


def normalize_name(cell: str) -> str:
    """Return a column name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", cell).lower()


def count_matches(row: Row, expected_columns: Sequence[ColumnNames]) -> int:
    """Return how many of `expected_columns` have one of their names in `row`."""
    cells = set(map(normalize_name, row.cells)) - {""}
    return sum(not cells.isdisjoint(map(normalize_name, names)) for names in expected_columns)


def find_header(rows: Sequence[Row], expected_columns: Sequence[ColumnNames]) -> Row | None:
    """Return the row that names most of `expected_columns` and has only titles above it."""
    rows = rows[:HEADER_SEARCH_ROWS]
    candidates = [
        row
        for index, row in enumerate(rows)
        if count_matches(row, expected_columns)
        and (index == 0 or _is_header_below_titles(rows, index, expected_columns))
    ]
    # A one-cell title such as "Review" loses a tie.
    return max(
        candidates,
        key=lambda row: (count_matches(row, expected_columns), row.width > 1),
        default=None,
    )


def count_survey_header_rows(header: Row, rows: Sequence[Row]) -> int:
    """Return how many of `rows` continue `header` in a Qualtrics or SurveyMonkey export."""
    for index, row in enumerate(rows[:2]):
        if any(cell.startswith('{"ImportId":') for cell in row.cells):
            return index + 1
    pairs = zip(header.cells, rows[0].cells if rows else (), strict=False)
    return any(
        cell == "Open-Ended Response" or (name, cell) == ("ResponseId", "Response ID")
        for name, cell in pairs
    )


def _is_header_below_titles(
    rows: Sequence[Row], index: int, expected_columns: Sequence[ColumnNames]
) -> bool:
    """Distinguish a header from a data row that has a value such as "review" or "Question"."""
    row, rows_below = rows[index], rows[index + 1 :]
    name_columns = [
        column
        for column, cell in enumerate(row.cells)
        if count_matches(Row(row.line, [cell]), expected_columns)
    ]
    if row.width > 1 and any(
        other.cells != row.cells and all(other[column] == row[column] for column in name_columns)
        for other in rows_below
    ):
        return False  # a categorical value recurs in its column
    if row.width > 1 and rows_below and statistics.median(len(x.cells) for x in rows_below) == 1:
        return False  # a text that happens to contain the separator
    wide_rows = [other for other in rows[:index] if other.width >= row.width]
    if not wide_rows:
        return True
    if any(map(str.isdigit, row.cells)) or any(
        count_matches(other, expected_columns) >= count_matches(row, expected_columns)
        for other in wide_rows
    ):
        return False
    line_break_count = sum(cell.count("\n") for cell in row.cells)
    follows_blank_line = row.line - line_break_count > rows[index - 1].line + 1
    if follows_blank_line and rows_below and rows_below[0].line == row.line + 1:
        return True
    preferred_names = [names[:1] for names in expected_columns]
    return (
        index <= _MAX_TITLE_ROWS
        and count_matches(row, preferred_names) > 0
        and (
            len(name_columns) == row.width
            or not any(count_matches(x, expected_columns) for x in wide_rows)
        )
    )
