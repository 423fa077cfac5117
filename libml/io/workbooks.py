"""Reading an .xlsx workbook as a spreadsheet displays it."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import python_calamine as calamine

from libml.errors import UserError
from libml.io.rows import MAX_TABLE_BYTES, Row, create_cell

_WORKBOOK, _STYLES = "xl/workbook.xml", "xl/styles.xml"


def read_workbook(path: Path) -> list[Row]:
    """Return the nonempty rows of the only visible sheet that has any."""
    try:
        with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
            if _WORKBOOK not in archive.namelist():
                raise UserError(
                    f"{path} is a zip archive, not an .xlsx workbook. Extract it, or save it as a "
                    "CSV."
                )
            if sum(member.file_size for member in archive.infolist()) > MAX_TABLE_BYTES:
                raise UserError(
                    f"Uncompressed, {path} exceeds the limit of {MAX_TABLE_BYTES >> 20} MB."
                )
            sheet = _select_sheet(path, calamine.CalamineWorkbook.from_filelike(file))
            return _read_sheet(sheet, _read_zero_padding(archive, sheet.name)) if sheet else []
    except (
        calamine.CalamineError,
        ElementTree.ParseError,
        KeyError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise UserError(f"{path} is a corrupt workbook ({error}). Export it again.") from None


def _select_sheet(path: Path, workbook: calamine.CalamineWorkbook) -> Any:
    visible_sheets = (
        workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
        for metadata in workbook.sheets_metadata
        if metadata.visible == calamine.SheetVisibleEnum.Visible
        and metadata.typ == calamine.SheetTypeEnum.WorkSheet
    )
    if len(sheets := [sheet for sheet in visible_sheets if sheet.height]) > 1:
        raise UserError(
            f"{path} has {len(sheets)} sheets: {', '.join(sheet.name for sheet in sheets)}. Hide "
            "all but one, or save that one as a CSV."
        )
    return sheets[0] if sheets else None


def _read_sheet(sheet: Any, digit_counts: dict[str, int]) -> list[Row]:
    from openpyxl.utils import get_column_letter  # slow to import

    def convert_value(value: Any, line: int, column: int) -> str:
        if isinstance(value, calamine.CellError):
            return value.value
        if isinstance(value, float) and value.is_integer():  # a workbook has no integer type
            value = int(value)
        if type(value) is int and (count := digit_counts.get(f"{get_column_letter(column)}{line}")):
            return f"{value:0{count}d}"
        return create_cell(value)

    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    grid = [
        [convert_value(value, line, column) for column, value in enumerate(row, 1)]
        for line, row in enumerate(values, 1)
    ]
    # A merged cell applies to each of its rows. It stays in one column, so a title is one cell.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for cells in grid[top + 1 : bottom + 1]:
            if any(cells) and left < len(cells):
                cells[left] = grid[top][left]
    return [Row(line, cells) for line, cells in enumerate(grid, 1) if any(cells)]


def _read_zero_padding(archive: zipfile.ZipFile, sheet_name: str) -> dict[str, int]:
    """Map the reference of each cell with a number format such as 00000 to its digit count.

    calamine does not expose number formats, and openpyxl rejects styles that Excel accepts.
    """

    def find_elements(member: str, pattern: str) -> list[ElementTree.Element]:
        return ElementTree.fromstring(archive.read(member)).findall(pattern)

    if _STYLES not in archive.namelist():
        return {}
    count_by_format = {
        element.get("numFmtId"): len(code)
        for element in find_elements(_STYLES, "{*}numFmts/{*}numFmt")
        if re.fullmatch("00+", code := element.get("formatCode", ""))
    }
    count_by_style = {
        str(index): count_by_format[element.get("numFmtId")]
        for index, element in enumerate(find_elements(_STYLES, "{*}cellXfs/{*}xf"))
        if element.get("numFmtId") in count_by_format
    }
    if not count_by_style:
        return {}
    sheets = {x.get("name"): x.attrib for x in find_elements(_WORKBOOK, "{*}sheets/{*}sheet")}
    relation_id = next(value for key, value in sheets[sheet_name].items() if key.endswith("}id"))
    targets = {
        x.get("Id"): x.attrib["Target"] for x in find_elements("xl/_rels/workbook.xml.rels", "*")
    }
    target, digit_counts = targets[relation_id], {}
    with archive.open(target[1:] if target.startswith("/") else f"xl/{target}") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag.endswith("}c") and element.get("s") in count_by_style:
                digit_counts[element.get("r", "")] = count_by_style[element.attrib["s"]]
            element.clear()
    return digit_counts
