"""Adding an audit's answers and threshold to predictions.csv, which a person may have edited."""

import csv
import io
import logging
from collections.abc import Mapping

from fixmatch_boss.inference.predictions import (
    PREDICTION_COLUMNS,
    Predictions,
    Source,
    rename_input_columns,
)
from fixmatch_boss.runs.directory import PREDICTIONS
from fixmatch_boss.runs.run import Run
from libml.io.files import write_text
from libml.io.tables import SEPARATORS, escape_formula

log = logging.getLogger(__name__)

_REQUIRED_COLUMNS = {"path", "label", "status"}


def update_predictions_file(run: Run, previous: Predictions) -> None:
    """Write the labels and `accepted` of `run.predictions` to the unedited rows of its CSV.

    `previous` is `run.predictions` before the change. Every other cell stays as it is.
    """
    path = run.directory / PREDICTIONS
    try:
        text = path.read_bytes().decode("utf-8-sig")
        separator, rows = _parse_rows(text)
        if edited_count := _update_rows(rows, run.model_predictions, previous, run.predictions):
            log.info("%d audited rows of %s keep the labels that you wrote.", edited_count, path)
        csv.writer(content := io.StringIO(), delimiter=separator).writerows(rows)
        write_text(path, "\ufeff" + content.getvalue())
    except (OSError, ValueError, csv.Error) as error:
        log.warning(
            "%s was not updated with the audit's answers (%s). sort includes them.", path, error
        )


def _parse_rows(text: str) -> tuple[str, list[list[str]]]:
    """Return the separator and the raw cells: `read_table` would normalize the user's cells."""
    previous_limit = csv.field_size_limit(len(text) + 1)
    try:
        for separator in SEPARATORS:
            header = next(csv.reader(io.StringIO(text, newline=""), delimiter=separator), [])
            if set(header) >= _REQUIRED_COLUMNS:
                lines = io.StringIO(text, newline="")
                return separator, list(csv.reader(lines, delimiter=separator, strict=True))
    finally:
        csv.field_size_limit(previous_limit)
    raise ValueError("its first row does not name the columns path, label and status")


def _update_rows(
    rows: list[list[str]], model: Predictions, previous: Predictions, current: Predictions
) -> int:
    """Update `rows` in place, and return the number of audited rows that a person has edited."""
    header, *data_rows = rows
    source_index = header.index("status") + 1
    for row in data_rows:
        row += [""] * (len(header) - len(row))
    has_source = "source" in header and all(
        row[header.index("source")] in ("", *Source) for row in data_rows
    )
    if not has_source:  # formats 1 and 2 had no such column, and gave ignored items a class
        header[source_index:] = ["source", *rename_input_columns(header[source_index:])]
        for row in data_rows:
            row.insert(source_index, "")
    if "accepted" not in header:
        accepted_index = header.index("source") + 1
        for row in rows:
            row.insert(accepted_index, "accepted" if row is header else "")
    model_labels = model.labels if has_source else model.top_classes
    previous_labels = previous.labels
    _, *current_rows = current.iter_rows()
    index_by_path = {x: n for n, path in enumerate(current.paths) for x in _list_spellings(path)}
    edited_count = 0
    for row in data_rows:
        cells = dict(zip(header, row, strict=False))
        if (index := index_by_path.get(cells["path"])) is None:
            continue
        values = (escape_formula(str(cell)) for cell in current_rows[index])
        expected = dict(zip(PREDICTION_COLUMNS, values, strict=True))
        written_labels = previous_labels if cells["source"] == Source.AUDIT else model_labels
        if cells["label"] not in _list_spellings(written_labels[index] or ""):
            edited_count += expected["source"] == Source.AUDIT
            _set_cells(row, header, {} if has_source else {"source": Source.USER})
            continue
        _set_cells(row, header, {"accepted": expected["accepted"]})
        if expected["source"] == Source.MODEL and cells["source"] != Source.AUDIT:
            _set_cells(row, header, {} if has_source else {"source": Source.MODEL})
        elif (cells["label"], cells["source"]) != (expected["label"], expected["source"]):
            _set_cells(row, header, expected)
    return edited_count


def _list_spellings(cell: str) -> tuple[str, str]:
    """A spreadsheet may save a cell without the apostrophe that escaped it."""
    return cell, escape_formula(cell)


def _set_cells(row: list[str], header: list[str], cells: Mapping[str, str]) -> None:
    for name in cells.keys() & header:
        row[header.index(name)] = cells[name]
