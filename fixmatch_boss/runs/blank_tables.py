"""Tables of items for a person to label."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fixmatch_boss.inference.predictions import rename_input_columns
from fixmatch_boss.runs.label_store import Selection
from libml.data.label_table import TableOptions, read_label_rows
from libml.data.manifest import Modality
from libml.errors import UserError
from libml.io.tables import write_table

SELECTION_COLUMN = "selection"
SourceLabels = Iterable[tuple[Any, str]]  # each item's source, with its label or ""


def has_new_labels(path: Path, modality: Modality, known_labels: SourceLabels = ()) -> bool:
    """Return whether overwriting the table `path` could lose a label not in `known_labels`."""
    known_rows = {(modality.format_cell(source, path), label) for source, label in known_labels}
    try:
        rows = read_label_rows(path, modality, TableOptions()) if path.exists() else []
    except UserError:
        return True
    return any(row.label and (row.cell, row.label) not in known_rows for row in rows)


def write_blank_table(
    path: Path, modality: Modality, labels: SourceLabels, selections: Sequence[Selection] = ()
) -> None:
    """Write a row for each of `labels` to `path`, with a column of `selections` if given."""
    entries = [(source, label, modality.get_context_cells(source)) for source, label in labels]
    context_names = list(dict.fromkeys(name for _, _, cells in entries for name in cells))
    header = [modality.column_name, "label"]
    rows = [header + rename_input_columns(context_names, [*header, SELECTION_COLUMN])]
    rows += [
        [modality.format_cell(source, path), label, *(cells.get(x, "") for x in context_names)]
        for source, label, cells in entries
    ]
    if selections:
        rows = [[*row, x] for row, x in zip(rows, [SELECTION_COLUMN, *selections], strict=True)]
    write_table(path, rows)
