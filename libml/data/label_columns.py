"""Reading a table's labels: from one column, or from a 0/1 column for each class."""

from collections.abc import Sequence

from libml.data.labels import get_spelling_key, normalize_label
from libml.data.manifest import normalize_class_name
from libml.errors import ParameterError, UserError
from libml.io.tables import Row, Table

LABEL_HEADERS = "label class classname category choice labels target".split()
_CATEGORY_HEADERS = "categoryname", "category", "classname", "class"
_IS_SET_BY_CELL = {"1": True, "true": True, "0": False, "false": False, "": False}


def find_indicator_columns(table: Table, item_columns: Sequence[int]) -> list[int]:
    """Return the 0/1 columns besides `item_columns`, or none if there are fewer than two."""
    excluded = {*item_columns, *table.find_columns("id"), *table.find_columns("")}
    columns = [
        column
        for column in range(len(table.header))
        if column not in excluded
        and all(get_spelling_key(row[column]) in _IS_SET_BY_CELL for row in table.rows)
        and any(row[column].strip() for row in table.rows)
    ]
    return columns if len(columns) > 1 else []


def parse_label(table: Table, row: Row, label_columns: Sequence[int]) -> str:
    """Return the label of `row`, or "". Several `label_columns` are indicator columns."""
    if len(label_columns) > 1:
        names = [
            table.header[x] for x in label_columns if _IS_SET_BY_CELL[get_spelling_key(row[x])]
        ]
        if len(names) > 1:
            raise ParameterError(
                "%s, line %d: the 0/1 columns %s are several labels, and an item has one class. "
                "Keep one, delete the columns that are not classes, or set `label_column`.",
                *(table.path, row.line, " and ".join(names)),
            )
        return normalize_class_name(names[0]) if names else ""
    (column,) = label_columns
    value = getattr(row[column], "value", row[column])
    category_names = table.category_names.get(table.header[column], ()) if table.header else ()
    if isinstance(value, int) and 0 <= value < len(category_names):
        value = category_names[value]
    try:
        return normalize_label(
            value["choices"] if isinstance(value, dict) and "choices" in value else value
        )
    except ValueError as error:
        raise UserError(f"{table.path}, line {row.line}: {error}.") from None


def reject_membership_column(table: Table, label_column: int, class_names: Sequence[str]) -> None:
    """Raise `UserError` if `label` is True or False for a class that another column names.

    Label Sleuth exports this layout, in which neither column is the item's class.
    """
    flag_columns = table.find_columns("label")
    category_columns = [column for name in _CATEGORY_HEADERS for column in table.find_columns(name)]
    if not (flag_columns and category_columns and label_column in flag_columns + category_columns):
        return
    flags = {get_spelling_key(row[flag_columns[0]]) for row in table.rows} - {""}
    if not flags or not flags <= {"true", "false"}:
        return
    if label_column in flag_columns:
        is_valid = flags <= set(map(get_spelling_key, class_names))
    else:
        is_valid = "false" not in flags
    if not is_valid:
        raise ParameterError(
            "%s: the column label is True or False, for the class in the column %s. Keep the rows "
            "that are True, and set `label_column` to that column. If the classes are True and "
            "False, list them in `class_names`.",
            *(table.path, table.header[category_columns[0]]),
        )
