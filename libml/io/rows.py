"""A table's rows and cells, whatever its file format."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

MAX_TABLE_BYTES = 500 * 2**20


@dataclass(frozen=True, slots=True)
class Row:
    """A row and its 1-based line number. Indexing with a missing column returns an empty string."""

    line: int
    cells: list[str]

    def __getitem__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    @property
    def width(self) -> int:
        """The number of cells up to the last nonempty one."""
        return max((index for index, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


class TypedCell(str):
    """The text of a cell that is not a string in its source. `value` is the original."""

    __slots__ = ("value",)
    value: Any


def create_cell(value: Any, text: str | None = None) -> str:
    """Return the cell for `value`: "" if it is missing, else a string or a `TypedCell`.

    `text` overrides the default formatting of a value that is not a string.
    """
    if isinstance(value, str):
        return value
    if is_missing_value(value):
        return ""
    if isinstance(value, np.ndarray | np.generic) and value.ndim < 2:
        value = value.tolist()
    cell = TypedCell(text or _format_value(value))
    cell.value = value
    return cell


def is_missing_value(value: Any) -> bool:
    """Return whether `value` is None, NaN, `pandas.NA` or `pandas.NaT`."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_image_struct(value: Any) -> bool:
    """Return whether `value` is an image as Hugging Face's `datasets` stores it."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def get_embedded_image(cell: str) -> Any:
    """Return the encoded bytes, array or Pillow image that `cell` contains, or None."""
    value: Any = getattr(cell, "value", None)
    value = value["bytes"] if is_image_struct(value) else value
    return value if isinstance(value, bytes | np.ndarray | Image.Image) else None


def _format_value(value: Any) -> str:
    if is_image_struct(value):
        return value["path"] or ("<image>" if value["bytes"] else "")
    if isinstance(value, bytes | np.ndarray | Image.Image):
        return "<image>"
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
