"""Separating a person's corrections from the model's labels in a table of predictions.

The table does not mark its edited rows, so they are found by comparison with the predictions that
it was written from. Those are recognized by the confidence column, which differs between runs.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fixmatch_boss.inference.predictions import Predictions, Source, read_predictions_table
from fixmatch_boss.runs.label_store import LabelRecord, Selection
from fixmatch_boss.runs.rounds import read_round_predictions
from fixmatch_boss.runs.run import Run
from libml.data.dataset import open_dataset
from libml.data.label_table import TableOptions, read_label_rows
from libml.data.manifest import Manifest
from libml.data.path_resolution import PathResolver
from libml.errors import UserError

log = logging.getLogger(__name__)

_MIN_MATCHED_FRACTION = 0.5  # of a table's confidences, for a run to count as its origin
_MIN_DECIMALS, _MAX_DECIMALS = 2, 5  # compared in a confidence, which a spreadsheet may round
_MAX_LISTED_LINES = 10


class UnknownOriginError(UserError):
    """The predictions table `path` was written by none of the runs that are available."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} holds a run's predictions as well as your corrections. Add --from=RUN, with "
            "the run that wrote it, to take only the corrections, or delete its confidence column "
            "to take every row."
        )


class _TableRow(NamedTuple):
    line: int
    cell: str  # a path, or a text
    text_id: bytes | None  # None for a path
    label: str
    confidence: float | None
    source: str


def read_corrections(
    path: Path, runs: Sequence[Run], options: Mapping[str, Any]
) -> list[LabelRecord]:
    """Return a record for each row of the predictions table `path` that a person changed.

    Parameters
    ----------
    path : Path
    runs : sequence of Run
        The table must have been written by one of these, or by an ancestor.
    options : mapping
        The keyword arguments of `open_dataset`, with a `Modality` as `modality`.
    """
    directories = options.get("search_directories", ())
    table_options = TableOptions(
        directories, options["path_column"], options["label_column"], options["class_names"]
    )
    rows = _read_rows(path, options["modality"], table_options)
    origin = _find_origin(path, rows, runs, options)
    answers: dict[bytes, str] = {}
    for run in runs:
        answers |= run.read_known_answers().held_out_answers
    resolve_path = PathResolver([path.parent, *directories], options["modality"])
    records, unmatched_lines = dict[bytes, LabelRecord](), []
    for row in rows:
        item_id, label = origin.get_item_id(row), origin.match_class(row.label)
        if row.source == Source.AUDIT and item_id in answers:
            if label in (answers[item_id], origin.spell_answer(answers[item_id])):
                continue
        elif label == origin.get_written_label(row):
            continue
        elif row.confidence is not None and not origin.matches_confidence(row):
            unmatched_lines.append(row.line)
            continue
        source: Path | str = row.cell
        if not row.text_id:
            default = (*directories, path.parent)[0] / row.cell
            source = Path(os.path.abspath(next(iter(resolve_path(row.cell)), default)))
            item_id = item_id or bytes(Manifest(options["modality"], [""], [source]).ids[0])
        if not item_id or not any(item_id):
            raise UserError(f"{path}, line {row.line}: {row.cell!r} is labeled but cannot be read.")
        record = LabelRecord(item_id, label, Selection.IMPORTED, source)
        if records.setdefault(item_id, record).label != label:
            raise UserError(
                f"{path}, line {row.line}: {row.cell[:200]} has two labels. Remove one."
            )
    if unmatched_lines:
        log.warning(
            "Skipping %d rows of %s whose item or confidence the run did not write (lines %s). To "
            "take a row's label, empty its confidence.",
            len(unmatched_lines),
            path,
            ", ".join(map(str, unmatched_lines[:_MAX_LISTED_LINES])),
        )
    log.info("Taking the %d labels that you changed in %s.", len(records), path)
    return list(records.values())


class _Origin:
    """The `predictions` that a table may have been written from, to within `tolerance`."""

    def __init__(self, predictions: Predictions, tolerance: float) -> None:
        self._predictions, self._tolerance = predictions, tolerance
        self._labels, self._top_classes = predictions.labels, predictions.top_classes
        self._ids = [] if predictions.item_ids is None else predictions.item_ids.tolist()
        self._index_by_id = {item_id: index for index, item_id in enumerate(self._ids)}
        self._index_by_path = {path: index for index, path in enumerate(predictions.paths)}
        self._names = {*predictions.classes, predictions.ignore_class}
        self._name_by_key = {_create_spelling_key(name): name for name in sorted(self._names)}

    def get_item_id(self, row: _TableRow) -> bytes | None:
        """A path means the file that had it when the table was written."""
        index = self._find_index(row)
        return self._ids[index] if self._ids and index is not None else row.text_id

    def get_written_label(self, row: _TableRow) -> str | None:
        if (index := self._find_index(row)) is None:
            return None
        # Before the source column existed, an ignored item was written with its top class.
        return (self._labels if row.source in tuple(Source) else self._top_classes)[index]

    def matches_confidence(self, row: _TableRow) -> bool:
        if (index := self._find_index(row)) is None or row.confidence is None:
            return False
        return abs(float(self._predictions.confidence[index]) - row.confidence) <= self._tolerance

    def match_class(self, label: str) -> str:
        """Undo a spreadsheet's respelling, such as 7 for 007 or TRUE for true."""
        if label in self._names:
            return label
        return self._name_by_key.get(_create_spelling_key(label), label)

    def spell_answer(self, answer: str) -> str:
        return answer if answer in self._names else self._predictions.ignore_class

    def _find_index(self, row: _TableRow) -> int | None:
        if row.text_id:
            return self._index_by_id.get(row.text_id)
        return self._index_by_path.get(
            row.cell, self._index_by_path.get(row.cell.replace("\\", "/"))
        )


def _read_rows(path: Path, modality: Any, options: TableOptions) -> list[_TableRow]:
    table = read_predictions_table(path, modality.modality_name == "text")
    confidence_index, source_index = (table.find_column([x]) for x in ("confidence", "source"))
    cells_by_line = {row.line: row for row in table.rows}
    rows = [row for row in read_label_rows(path, modality, options) if row.label and row.cell]
    texts = [row.cell for row in rows if row.name]  # the table holds the texts themselves
    text_ids = Manifest(modality, texts, texts).ids.tolist() if texts else [None] * len(rows)
    return [
        _TableRow(
            row.line,
            row.cell,
            text_id,
            row.label,
            _parse_number(cells_by_line[row.line][confidence_index]),
            cells_by_line[row.line][source_index],
        )
        for row, text_id in zip(rows, text_ids, strict=True)
    ]


def _find_origin(
    path: Path, rows: list[_TableRow], runs: Sequence[Run], options: Mapping[str, Any]
) -> _Origin:
    scored = [row for row in rows if row.confidence is not None and row.source != Source.AUDIT]
    decimals = max(
        (len(f"{x.confidence:f}".rstrip("0").partition(".")[2]) for x in scored), default=0
    )
    tolerance = 10.0 ** -min(max(decimals, _MIN_DECIMALS), _MAX_DECIMALS)

    def score_origin(origin: _Origin) -> tuple[int, int]:
        equal_count = sum(
            origin.match_class(x.label) == origin.get_written_label(x) for x in scored
        )
        return sum(map(origin.matches_confidence, scored)), equal_count

    origins = (_Origin(x, tolerance) for run in runs for x in read_round_predictions(run))
    best = max(origins, key=score_origin, default=None)
    for run in runs:  # `predict` may have written the table, for other items than the pool's
        if best and score_origin(best)[0] < len(scored):
            with contextlib.suppress(UserError):
                items = open_dataset(path, "labeled", **options)
                predictions = dataclasses.replace(run.predict(items), item_ids=items.ids)
                best = max(best, _Origin(predictions, tolerance), key=score_origin)
    if not best or score_origin(best)[0] < _MIN_MATCHED_FRACTION * len(scored):
        raise UnknownOriginError(path)
    return best


def _parse_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").rstrip("% ")) / (100 if "%" in cell else 1)
    except ValueError:
        return None


def _create_spelling_key(label: str) -> str:
    number = _parse_number(label)
    return " ".join(label.casefold().split()) if number is None else repr(number)
