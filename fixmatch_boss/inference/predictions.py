"""A classifier's output for a sequence of items."""

import dataclasses
import enum
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from libml.errors import UserError
from libml.io.files import is_path, read_arrays, write_atomically
from libml.io.headers import HEADER_SEARCH_ROWS
from libml.io.table_writers import WRITERS_BY_SUFFIX, restore_values
from libml.io.tables import NumericCell, Table, read_table, write_table

Scores = tuple[np.ndarray, np.ndarray]  # class probabilities, and familiarity from 0 to 1
PREDICTION_COLUMNS = ("path", "label", "confidence", "runner_up", "status", "source", "accepted")
IGNORE = "ignore"  # the default label of an item that belongs to no class
DEFAULT_MIN_CONFIDENCE = 0.9  # the level at which the manual measures precision
_RANK_COUNT = 9  # one for each digit key of the labeling app
_NUMBER = re.compile(r"[-+]\d+(\.\d+)?([eE][-+]?\d+)?")


class Source(enum.StrEnum):
    """Who gave an item its label."""

    USER = "user"
    AUDIT = "audit"
    MODEL = "model"


@dataclass(frozen=True)
class Predictions:
    """One entry per item, in the order given. An unreadable item has no label."""

    paths: list[str]
    classes: list[str]
    ranking: np.ndarray  # class indices by descending probability; -1 for an unreadable item
    confidence: np.ndarray
    familiarity: np.ndarray
    probabilities: np.ndarray | None = None  # not kept for a whole pool
    labeled_rows: np.ndarray | None = None  # the rows whose label is the user's own
    item_ids: np.ndarray | None = None  # the content hash of each item of a pool
    table: Table | None = None  # the user's, if the paths are its row numbers
    min_confidence: float = DEFAULT_MIN_CONFIDENCE  # for `accepted`
    audited_rows: np.ndarray | None = None  # the rows whose label is an audit answer
    ignore_class: str = IGNORE  # the label of an item that a person put in no class
    is_candidate: np.ndarray | None = None  # may be of a recall target's class, so not accepted
    has_probability_columns: bool = False  # whether `to_columns` includes `probabilities`
    drift_examples: tuple[int, ...] = ()  # rows typical of a group that the training pool lacked

    @classmethod
    def from_scores(
        cls, paths: Iterable[object], classes: list[str], chunks: Iterable[Scores]
    ) -> "Predictions":
        """Build from `chunks` of scores, in the order of `paths`. NaN marks an unreadable item."""
        parts = [(np.empty((0, len(classes[:_RANK_COUNT])), "i2"), *np.empty((2, 0), "f"))]
        for probabilities, familiarity in chunks:
            ranking = np.argsort(-probabilities, axis=1, kind="stable")[:, :_RANK_COUNT]
            ranking[np.isnan(familiarity)] = -1
            parts.append((ranking.astype("i2"), probabilities.max(axis=1), familiarity))
        ranks, confidence, familiar = map(np.concatenate, zip(*parts, strict=True))
        return cls(list(map(str, paths)), classes, ranks, confidence, familiar)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def class_indices(self) -> np.ndarray:
        """Each label's index in `classes`, or -1."""
        return self.ranking[:, 0]

    @property
    def top_classes(self) -> list[str | None]:
        """The first class of each item's ranking, even if a person put the item in no class."""
        return self._get_class_names(self.class_indices)

    @property
    def labels(self) -> list[str | None]:
        """Each item's label from a person, which may be `ignore_class`, else its top class."""
        pairs = zip(self.top_classes, self.is_ignored.tolist(), strict=True)
        return [self.ignore_class if is_ignored else name for name, is_ignored in pairs]

    @property
    def runner_up(self) -> list[str | None]:
        """The second most probable class of each item. An ignored item has none."""
        return self._get_class_names(np.where(self.is_ignored, -1, self.ranking[:, 1]))

    @property
    def source(self) -> list[str | None]:
        """`user`, `audit` or `model` for each item, or None if it is unreadable."""
        sources = np.full(len(self), Source.MODEL.value, object)
        sources[self._create_mask(self.audited_rows)] = Source.AUDIT.value
        sources[self._create_mask(self.labeled_rows)] = Source.USER.value
        sources[self.class_indices < 0] = None
        return sources.tolist()

    @property
    def is_ignored(self) -> np.ndarray:
        """Whether a person said that each item belongs to no class."""
        return self._is_from_person & ~self.is_familiar

    @property
    def is_familiar(self) -> np.ndarray:
        """Whether each item is in the distribution of some class."""
        return self.familiarity >= 0.5

    @property
    def accepted(self) -> np.ndarray:
        """Whether each item is familiar, and passes the threshold or has a person's label."""
        is_passed = self.confidence >= self.min_confidence
        if self.is_candidate is not None:
            is_passed &= ~self.is_candidate
        return self.is_familiar & (is_passed | self._is_from_person)

    @property
    def status(self) -> list[str]:
        """`ok`, `unfamiliar` or `unreadable` for each item."""
        statuses = ("unfamiliar", "ok", "unreadable")
        return [statuses[index] for index in self.is_familiar + 2 * (self.class_indices < 0)]

    def with_min_confidence(self, min_confidence: float | None) -> "Predictions":
        """Return these predictions with `min_confidence`, unless None, as the only threshold."""
        if min_confidence is None:
            return self
        return dataclasses.replace(self, min_confidence=min_confidence, is_candidate=None)

    def select(self, rows: np.ndarray) -> "Predictions":
        """Return the predictions of the int array `rows`, without their ids."""
        return dataclasses.replace(
            self,
            paths=[self.paths[row] for row in rows],
            ranking=self.ranking[rows],
            confidence=self.confidence[rows],
            familiarity=self.familiarity[rows],
            probabilities=None if self.probabilities is None else self.probabilities[rows],
            is_candidate=None if self.is_candidate is None else self.is_candidate[rows],
            item_ids=None,
            labeled_rows=np.flatnonzero(self._create_mask(self.labeled_rows)[rows]),
            audited_rows=np.flatnonzero(self._create_mask(self.audited_rows)[rows]),
        )

    def to_columns(self, is_typed: bool = True) -> dict[str, list[Any]]:
        """Return the columns by name: `PREDICTION_COLUMNS`, any probabilities, those of `table`.

        All output formats are written from this. A user's table keeps its order of rows. A missing
        value of ours is None. Unless `is_typed`, the cells of `table` are all strings.
        """
        ordered = self.select(np.argsort(np.array(self.paths, int))) if self.table else self
        confidence = [None if math.isnan(x) else round(x, 6) for x in ordered.confidence.tolist()]
        values = (
            ordered.paths,
            ordered.labels,
            confidence,
            ordered.runner_up,
            ordered.status,
            ordered.source,
            ordered.accepted.tolist(),
        )
        columns = dict[str, list[Any]](zip(PREDICTION_COLUMNS, values, strict=True))
        if self.has_probability_columns and ordered.probabilities is not None:
            for name, column in zip(self.classes, ordered.probabilities.T.tolist(), strict=True):
                # Significant digits, since a rare class is ranked by very small probabilities.
                rounded = [None if math.isnan(x) else float(f"{x:.6g}") for x in column]
                columns[f"probability_{name}"] = rounded
        if self.table:
            rows = [self.table.rows[int(path) - 1] for path in ordered.paths]
            for index, name in enumerate(rename_input_columns(self.table.header, columns)):
                cells = [row[index] for row in rows]
                columns[name] = restore_values(cells) if is_typed else cells
        return columns

    def iter_rows(self) -> Iterator[Sequence[object]]:
        """Yield the header and the rows of `to_columns`, as the cells of a CSV."""
        columns = self.to_columns(is_typed=False)
        yield list(columns)
        own_count = len(columns) - (len(self.table.header) if self.table else 0)
        for row in zip(*columns.values(), strict=True):
            cells = [_format_cell(*cell) for cell in zip(columns, row[:own_count], strict=False)]
            yield cells + [NumericCell(x) if _NUMBER.fullmatch(x) else x for x in row[own_count:]]

    def to_csv(self, path: str | Path) -> None:
        """Write the rows of `iter_rows` to `path`, in UTF-8 with a byte-order mark."""
        write_table(Path(path), self.iter_rows())

    def to_file(self, path: str | Path) -> None:
        """Write `path` as .parquet, .jsonl or .xlsx by its suffix, and otherwise as a CSV."""
        if write_columns := WRITERS_BY_SUFFIX.get(Path(path).suffix.lower()):
            write_columns(Path(path), self.to_columns())
        else:
            self.to_csv(path)

    def to_pandas(self) -> Any:
        """Return the columns of `to_columns` as a pandas DataFrame. It needs pandas installed."""
        import pandas

        return pandas.DataFrame(self.to_columns())

    def override_labels(
        self, labels: Mapping[int, int], source: Source = Source.USER
    ) -> "Predictions":
        """Apply `labels` from `source`, as class indices by row. -1 marks an item as ignored."""
        ranking, confidence = self.ranking.copy(), self.confidence.copy()
        familiarity = self.familiarity.copy()
        for row, label in labels.items():
            familiarity[row], confidence[row] = label >= 0, 1
            if label >= 0:
                others = [other for other in ranking[row] if other != label]
                ranking[row] = [label, *others][: ranking.shape[1]]
        field = "labeled_rows" if source == Source.USER else "audited_rows"
        rows: dict[str, Any] = {field: np.array(list(labels), int)}
        return dataclasses.replace(
            self, ranking=ranking, confidence=confidence, familiarity=familiarity, **rows
        )

    def apply_answers(self, answers: Mapping[bytes, str], item_ids: np.ndarray) -> "Predictions":
        """Apply audit `answers`, by item id, to each row of `item_ids` that the model labeled.

        An answer that is neither a class nor the ignored class is left out.
        """
        if not answers:
            return self
        class_indices = dict.fromkeys((IGNORE, self.ignore_class), -1)
        class_indices |= {name: index for index, name in enumerate(self.classes)}
        labels = {
            row: class_indices[answers[item_id]]
            for row, (item_id, source) in enumerate(
                zip(item_ids.tolist(), self.source, strict=True)
            )
            if source == Source.MODEL and answers.get(item_id) in class_indices
        }
        return self.override_labels(labels, Source.AUDIT)

    def append_unreadable(self, paths: Iterable[str]) -> "Predictions":
        """Return these predictions, followed by an empty one for each of `paths`."""
        added_paths = list(paths)
        padding = (0, len(added_paths))
        return dataclasses.replace(
            self,
            paths=self.paths + added_paths,
            ranking=np.pad(self.ranking, [padding, (0, 0)], constant_values=-1),
            confidence=np.pad(self.confidence, padding, constant_values=np.nan),
            familiarity=np.pad(self.familiarity, padding, constant_values=np.nan),
        )

    def save(self, path: Path) -> None:
        """Write the arrays to `path`. Later commands cannot rely on a CSV that users edit."""
        keys: dict[str, Any] = {} if self.item_ids is None else {"keys": self.item_ids}
        with write_atomically(path) as partial:
            np.savez_compressed(
                partial,
                paths=np.frombuffer(json.dumps(self.paths).encode(), np.uint8),
                classes=np.array(self.classes),
                ignore_class=self.ignore_class,
                ranking=self.ranking,
                confidence=self.confidence,
                familiarity=self.familiarity,
                given=np.arange(0) if self.labeled_rows is None else self.labeled_rows,
                **keys,
            )

    @classmethod
    def load(
        cls, path: Path, classes: list[str] | None = None, ignore_class: str = IGNORE
    ) -> "Predictions":
        """Read the file `path` that `save` wrote. Formats 1 and 2 need the other parameters."""
        arrays = read_arrays(path)
        return cls(
            json.loads(arrays["paths"].tobytes()),
            classes or arrays["classes"].tolist(),
            arrays["ranking"],
            arrays["confidence"],
            arrays["familiarity"],
            labeled_rows=arrays.get("given"),
            item_ids=arrays.get("keys"),
            ignore_class=str(arrays.get("ignore_class", ignore_class)),
        )

    @property
    def _is_from_person(self) -> np.ndarray:
        return self._create_mask(self.labeled_rows) | self._create_mask(self.audited_rows)

    def _create_mask(self, rows: np.ndarray | None) -> np.ndarray:
        mask = np.zeros(len(self), bool)
        mask[[] if rows is None else rows] = True
        return mask

    def _get_class_names(self, numbers: np.ndarray) -> list[str | None]:
        return [self.classes[number] if number >= 0 else None for number in numbers.tolist()]


def _format_cell(column_name: str, value: str | float | bool | None) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6f}" if column_name == "confidence" else str(value)
    return value or ""


def rename_input_columns(
    names: Iterable[str], own_names: Iterable[str] = PREDICTION_COLUMNS
) -> list[str]:
    """Return a user's column `names`, with `input_` before any in `own_names` or repeated."""
    renamed, reserved = list[str](), {name.lower() for name in own_names}
    for name in names:
        while name.lower() in reserved or name in renamed:
            name = f"input_{name}"
        renamed.append(name)
    return renamed


def read_predictions_table(path: Path, is_text: bool, max_rows: int | None = None) -> Table:
    """Read the table `path`, whose header is the row that names most of our output columns."""
    return read_table(path, [[name] for name in PREDICTION_COLUMNS], is_text, max_rows)


def holds_predicted_labels(source: Any, is_text: bool, label_column: str | None) -> bool:
    """Return whether `source` is a table of ours whose `label_column` the model filled in."""
    if label_column and label_column.lower() not in PREDICTION_COLUMNS:
        return False
    if is_path(source) and (path := Path(source).expanduser()).is_file():
        try:
            header = read_predictions_table(path, is_text, HEADER_SEARCH_ROWS).header
        except UserError:  # `open_dataset` reports the cause
            return False
    else:
        header = list(getattr(source, "columns", ()))
    return {"confidence", "runner_up"} <= {str(name).strip().lower() for name in header}


def require_independent_labels(test: Any, is_text: bool, label_column: str | None) -> None:
    """Raise UserError if the labels of the test set `test` are a model's predictions."""
    if holds_predicted_labels(test, is_text, label_column):
        raise UserError(
            f"--test={test if is_path(test) else 'DataFrame'} holds a run's predictions, which "
            "cannot test a model. Run audit, name a column of your own with --label_column, or, "
            "if you checked every row, delete the confidence column."
        )
