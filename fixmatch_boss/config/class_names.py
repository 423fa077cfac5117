"""Parsing --class_names: class names with optional descriptions."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from libml.data.manifest import normalize_class_name
from libml.errors import UserError
from libml.io.tables import Table, is_dataframe, read_table

log = logging.getLogger(__name__)
_NAME_HEADERS = (
    "name class classname label category categoryname topic intent names classes labels categories"
).split()
_DESCRIPTION_HEADERS = "description definition meaning text".split()


def normalize_class_names(source: Any) -> str:
    """Return a list, mapping, file or comma-separated string as JSON: name to description.

    A run stores this string, so it records the file's contents and not its path.
    """
    descriptions_by_name: dict[str, str] = {}
    for name, description in _parse_pairs(source):
        name, description = normalize_class_name(name), " ".join(str(description or "").split())
        if not name:
            raise UserError("--class_names contains an empty name. Remove it.")
        if descriptions_by_name.setdefault(name, description) != description:
            raise UserError(f"--class_names has two descriptions of {name!r}. Keep one.")
    if not descriptions_by_name:
        raise UserError("--class_names is empty. List at least one class.")
    return json.dumps(dict(sorted(descriptions_by_name.items())), ensure_ascii=False)


def parse_descriptions(text: str | None) -> dict[str, str]:
    """Return the descriptions by class name, from the result of `normalize_class_names`."""
    return json.loads(text) if text else {}


def _parse_pairs(source: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(source, Mapping):
        return source.items()
    if is_dataframe(source):
        return _read_pairs(source)
    if not isinstance(source, str | os.PathLike):
        return ((name, "") for name in source)
    text = os.fspath(source)
    if os.path.isfile(os.path.expanduser(text)):
        path = Path(text).expanduser()
        return _read_json_pairs(path) or _read_pairs(path)
    if re.fullmatch(r"[^,]*\.(csv|tsv|txt|xlsx|jsonl?|parquet)", text, re.IGNORECASE):
        raise UserError(f"--class_names={text} does not exist.")
    try:
        return json.loads(text).items()
    except (ValueError, AttributeError):
        return ((name, "") for name in text.split(","))


def _read_json_pairs(path: Path) -> list[tuple[str, str]]:
    """Read a .json file that lists names or maps them to descriptions. Any other gives []."""
    with suppress(ValueError):
        content = json.loads(path.read_bytes()) if path.suffix.lower() == ".json" else None
        if isinstance(content, dict) and all(isinstance(x, str) for x in content.values()):
            return list(content.items())
        if isinstance(content, list) and all(isinstance(x, str) for x in content):
            return [(name, "") for name in content]
    return []


def _read_pairs(source: Any) -> list[tuple[str, str]]:
    table = read_table(source, [_NAME_HEADERS, _DESCRIPTION_HEADERS])
    name_column = table.find_column(_NAME_HEADERS)
    text_column = table.find_column(_DESCRIPTION_HEADERS)
    if name_column is None and len(table.header) == 2 and text_column == 1:
        name_column = 0
    if name_column is not None:
        _require_unambiguous_header(source, table, text_column)
    elif len(table.header) > 2:
        raise UserError(f"{table.path}: cannot infer the column of class names. Call it name.")
    else:  # a class may be called "text"
        table, name_column, text_column = read_table(source, []), 0, 1
    column_count = max(len(table.header), 2)
    if long_row := next((row for row in table.rows if any(row.cells[column_count:])), None):
        raise UserError(
            f"{table.path}, line {long_row.line}: expected only a name and a description. Put a "
            "description that contains the delimiter in double quotes."
        )
    pairs = [(row[name_column], row[text_column]) for row in table.rows if any(row.cells)]
    if pairs:
        log.info(
            "%s: %d class names, %d with a description, %s. First class: %r.",
            *(table.path, len(pairs), sum(bool(text) for _, text in pairs)),
            f"header on line {table.header_line}" if table.header_line else "no header row",
            pairs[0][0],
        )
    return pairs


def _require_unambiguous_header(source: Any, table: Table, text_column: int | None) -> None:
    """Raise `UserError` if the header row could as well be a class called "name" or "label"."""
    if not table.header_line or text_column is not None:
        return
    lines = {row.line for row in read_table(source, []).rows}
    has_phrase = (
        len(table.header) == 2
        and len(table.header[1].split()) > 1
        and table.find_column(_NAME_HEADERS) == 0
    )
    if has_phrase or (len(table.header) == 1 and table.header_line - 1 in lines):
        raise UserError(
            f"{table.path}, line {table.header_line}: {table.header[0]!r} could be a header or a "
            "class. Start the file with the header row name,description."
        )
