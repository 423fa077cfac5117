"""Tables whose rows are images: paths, or images embedded in the cells."""

from collections.abc import Sequence
from typing import Any

from libml.data.label_table import PATH_HEADERS, find_embedded_column, format_header
from libml.data.manifest import InferredSchema, Manifest, Modality
from libml.data.path_resolution import PathResolver
from libml.errors import UserError
from libml.io.rows import get_embedded_image
from libml.io.tables import Table, read_table

_SAMPLED_ROW_COUNT = 50


def find_path_columns(table: Table, suffixes: Sequence[str]) -> list[int]:
    """Return the columns in which most nonempty cells end in one of the extensions `suffixes`."""
    endings, columns = tuple(f".{suffix}" for suffix in suffixes), []
    for column in range(len(table.header)):
        cells = [x for row in table.rows[:_SAMPLED_ROW_COUNT] if (x := row[column].strip().lower())]
        if 2 * sum(cell.endswith(endings) for cell in cells) > len(cells):
            columns.append(column)
    return columns


def list_image_table(source: Any, modality: Modality) -> Manifest:
    """List an image for each row of a table. A row whose file is missing is unreadable."""
    table = read_table(source, [PATH_HEADERS], is_text_table=True)
    column, resolve_path = (
        _find_image_column(table, modality),
        PathResolver([table.path.parent], modality),
    )
    sources = []
    for row in table.rows:
        if (image := get_embedded_image(row[column])) is None:
            cell = row[column].strip()
            if len(matches := resolve_path(cell) or [table.path.parent / cell]) > 1:
                raise UserError(
                    f"{table.path}, line {row.line}: {cell!r} matches both {matches[0]} and "
                    f"{matches[1]}. Write its full path."
                )
            image = matches[0]
        sources.append(image)
    names = list(map(str, range(1, len(sources) + 1)))
    inferred = InferredSchema.from_table(table, path_column=[column])
    return Manifest(modality, names, sources, table=table, inferred=inferred)


def _find_image_column(table: Table, modality: Modality) -> int:
    if (column := find_embedded_column(table)) is not None:
        return column
    if len(columns := find_path_columns(table, modality.suffixes)) == 1:
        return columns[0]
    column = table.find_column(PATH_HEADERS)
    if column is None or (columns and column not in columns):
        header = table.header or (table.rows[0].cells if table.rows else [])
        raise UserError(
            f"{table.path} has the columns {format_header(header)}. Cannot infer which contains "
            "the images. Name it path in the header row."
        )
    return column
