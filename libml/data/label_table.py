"""Reading a table of items and labels, as spreadsheets and labeling tools save it."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from libml.data.label_columns import (
    LABEL_HEADERS,
    find_indicator_columns,
    parse_label,
    reject_membership_column,
)
from libml.data.labels import resolve_labels
from libml.data.manifest import InferredSchema, Manifest, Modality
from libml.data.path_resolution import PathResolver
from libml.errors import ParameterError, UserError
from libml.io.rows import get_embedded_image
from libml.io.tables import SEPARATORS, Row, Table, read_table

log = logging.getLogger(__name__)
# Column names that are recognized by default, in order of priority.
PATH_HEADERS = "path filepath imagepath file filename image imagename img imageid id".split()
_MAX_PREAMBLE_ROWS = 50  # a table with no header must have its first item within these rows


@dataclass(frozen=True)
class TableOptions:
    """Overrides of how a label table is read. A column of None is inferred."""

    search_directories: Sequence[Path] = ()  # for relative paths, after the table's directory
    path_column: str | None = None
    label_column: str | None = None
    class_names: Sequence[str] = ()  # as in `resolve_labels`


class LabelRow(NamedTuple):
    """One data row of a label table."""

    line: int
    cell: str  # a path, or an inline item
    label: str  # "" if unlabeled
    name: str = ""  # set only for an inline item


class LabelTable(NamedTuple):
    """A label table's data rows, and the columns that they were read from."""

    table: Table
    rows: list[LabelRow]
    inferred: InferredSchema


def read_label_table(source: Any, modality: Modality, options: TableOptions) -> Manifest:
    """Return a manifest of the labeled rows of `source`, a table's path or a DataFrame."""
    content = _parse_label_table(source, modality, options)
    path = content.table.path
    resolve_path = PathResolver([path.parent, *options.search_directories], modality)
    names, sources, labels = list[str](), list[Any](), list[str]()
    for row in _resolve_rows(content, options):
        if not row.label:
            continue
        if (image := get_embedded_image(row.cell)) is not None:
            names.append(str(row.line))
            sources.append(image)
        elif not row.name:
            if len(matches := resolve_path(row.cell)) != 1:
                cause = _explain_unresolved_path(row, matches, resolve_path.roots)
                raise ParameterError("%s, line %d: %s", path, row.line, cause)
            names.append(row.cell.replace("\\", "/"))
            sources.append(matches[0])
        elif row.cell:
            names.append(row.name)
            sources.append(row.cell)
        else:
            log.warning("Skipping %s, line %d: its text is empty.", path, row.line)
            continue
        labels.append(row.label)
    if not names:
        raise UserError(f"{path} has no row with a label. Fill in its label column.")
    return Manifest(modality, names, sources, labels, inferred=content.inferred)


def read_label_rows(path: Path, modality: Modality, options: TableOptions) -> list[LabelRow]:
    """Return every data row of the table at `path`, labeled or not, with its path unresolved.

    The labels are resolved against `options.class_names`. If that is empty, they are as written.
    """
    content = _parse_label_table(path, modality, options)
    return _resolve_rows(content, options) if options.class_names else content.rows


def find_label_columns(
    table: Table, item_columns: Sequence[int], options: TableOptions
) -> list[int]:
    """Return the label column, several indicator columns, or none if they cannot be inferred."""
    column = table.find_column([options.label_column] if options.label_column else LABEL_HEADERS)
    if column is not None:
        reject_membership_column(table, column, options.class_names)
        return [column]
    if options.label_column:
        return []
    other_columns = [index for index in range(len(table.header)) if index not in item_columns]
    return other_columns if len(other_columns) == 1 else find_indicator_columns(table, item_columns)


def find_embedded_column(table: Table) -> int | None:
    """Return the index of the first column that contains images and not their paths."""
    cells = (pair for row in table.rows[:_MAX_PREAMBLE_ROWS] for pair in enumerate(row.cells))
    return next((index for index, cell in cells if get_embedded_image(cell) is not None), None)


def is_project_table(table: Table) -> bool:
    """Return whether `table` has the leading columns that the labeling app writes."""
    return table.header[:3] in (["path", "label", "content"], ["text", "label", "content"])


def _resolve_rows(content: LabelTable, options: TableOptions) -> list[LabelRow]:
    table, rows, inferred = content
    labels, class_names = [row.label for row in rows], set(options.class_names)
    if is_project_table(table) and inferred.label_column == "label":
        class_names |= set(labels)  # each was created as a class
    labels = resolve_labels(labels, class_names, lambda x: f"{table.path}, line {rows[x].line}")
    return [row._replace(label=label) for row, label in zip(rows, labels, strict=True)]


def _parse_label_table(source: Any, modality: Modality, options: TableOptions) -> LabelTable:
    if (inline_table := modality.read_inline_table(source, options)) is not None:
        return inline_table
    path_headers = [options.path_column] if options.path_column else PATH_HEADERS
    label_headers = [options.label_column] if options.label_column else LABEL_HEADERS
    has_overrides = options.path_column is not None or options.label_column is not None
    table = read_table(source, [path_headers, label_headers])
    resolve_path = PathResolver([table.path.parent, *options.search_directories], modality)
    if options.path_column or (path_index := find_embedded_column(table)) is None:
        path_index = table.find_column(path_headers)
    if path_index is None and len(table.header) == 2 and not has_overrides:
        # Of two columns, one recognized name determines the other.
        label_index = table.find_column(label_headers)
        path_index = None if label_index is None else 1 - label_index
    if path_index is not None and (
        label_columns := find_label_columns(table, [path_index], options)
    ):
        column_count = len(table.header)
    elif table.header or has_overrides:
        raise _make_column_error(table, table.header or (table.rows[0].cells if table.rows else []))
    else:
        rows, (path_index, label_index), column_count = _infer_headerless_columns(
            table, modality, resolve_path
        )
        table, label_columns = replace(table, rows=rows), [label_index]
    for row in table.rows:
        _validate_row(table, row, (path_index, label_columns[0]), column_count, resolve_path)
    return LabelTable(
        table,
        [LabelRow(x.line, x[path_index], parse_label(table, x, label_columns)) for x in table.rows],
        InferredSchema.from_table(table, path_column=[path_index], label_column=label_columns),
    )


def _infer_headerless_columns(
    table: Table, modality: Modality, resolve_path: PathResolver
) -> tuple[list[Row], tuple[int, int], int]:
    """Return the data rows, the (path, label) column indices and the column count."""

    def is_item_path(cell: str) -> bool:
        # A missing file counts too, so that its row is reported and not skipped as a title.
        return cell.rpartition(".")[2].lower() in modality.suffixes or bool(resolve_path(cell))

    rows = table.rows
    if all(len(row.cells) == 1 for row in rows[:_MAX_PREAMBLE_ROWS]):  # lines of `path label`
        pattern = re.compile(rf"(?i)(.+?\.(?:{'|'.join(modality.suffixes)}))\s+(.+)")
        rows = [
            Row(row.line, list(match.groups())) if (match := pattern.fullmatch(row[0])) else row
            for row in rows
        ]
    for index, row in enumerate(rows[:_MAX_PREAMBLE_ROWS]):
        nonempty_columns = [column for column, cell in enumerate(row.cells) if cell]
        path_columns = [column for column in nonempty_columns if is_item_path(row[column])]
        if len(path_columns) == 1 and len(nonempty_columns) == 2:
            (label_column,) = set(nonempty_columns) - set(path_columns)
            return rows[index:], (path_columns[0], label_column), len(row.cells)
        if path_columns and len(nonempty_columns) > 2:
            if index and len(rows[index - 1].cells) == len(row.cells):
                raise _make_column_error(table, rows[index - 1].cells)
            raise UserError(
                f"{table.path}, line {row.line}: several columns could be the label. Add a header "
                "row that names the columns path and label."
            )
    raise _make_column_error(table, rows[0].cells if rows else [])


def _make_column_error(table: Table, header: list[str]) -> UserError:
    if not header:
        return UserError(f"{table.path} is empty.")
    return ParameterError(
        "%s has the columns %s. Cannot infer which contain the path of an existing file and its "
        "label. Set `path_column` and `label_column`.",
        table.path,
        format_header(header),
    )


def format_header(header: Sequence[str]) -> str:
    """Return the column names, truncated for an error message."""
    return ", ".join(cell[:40] for cell in header[:30])


def _validate_row(
    table: Table, row: Row, columns: tuple[int, int], column_count: int, resolve_path: PathResolver
) -> None:
    path, label, location = row[columns[0]], row[columns[1]], f"{table.path}, line {row.line}"
    if any(row.cells[column_count:]) or "\n" in label or ("\n" in path and not resolve_path(path)):
        raise UserError(
            f"{location}: the row does not split into {column_count} columns. Put a name that "
            "contains the separator in double quotes, and close every quote."
        )
    if (
        not label
        and re.search(rf"\.\w{{3,4}}\s*[{SEPARATORS}]\s*\w", path)
        and not resolve_path(path)
    ):
        raise UserError(f"{location}: this row uses a different separator.")


def _explain_unresolved_path(
    row: LabelRow, matches: list[Path], roots: Sequence[Path]
) -> str | ParameterError:
    if not row.cell:
        return f"the label {row.label!r} has no path."
    if matches:
        return f"{row.cell!r} matches both {matches[0]} and {matches[1]}. Write its full path."
    if PureWindowsPath(row.cell).drive and os.name != "nt":
        return f"{row.cell} is a path on a Windows drive. Write it relative to the table."
    return ParameterError(
        "there is no file %r under %s. If that is not a path, set `path_column` and "
        "`label_column`.",
        row.cell,
        " or ".join(str(root.resolve()) for root in roots),
    )
