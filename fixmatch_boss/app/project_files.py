"""Reading and writing the tables and the preferences of a project directory."""

import contextlib
import dataclasses
import functools
import io
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fixmatch_boss.app.annotations import Annotations, ClassInfo
from fixmatch_boss.runs.blank_tables import SELECTION_COLUMN
from fixmatch_boss.runs.label_store import LabelRecord, LabelStore, Selection, parse_selection
from libml.data.manifest import Manifest, Modality, normalize_class_name
from libml.data.path_resolution import PathResolver
from libml.errors import UserError
from libml.io.files import read_json, write_json, write_text
from libml.io.tables import Row, Table, read_table, write_rows

log = logging.getLogger(__name__)

LABELS, CLASSES, ANSWERS = "labels.csv", "classes.csv", "audit.csv"
PREFERENCES = "preferences.json"
_CLASS_COLUMNS = ("name", "description", "weight")
_CONFLICT_COLUMN = "other_label"


class ProjectFiles:
    """The tables in `directory`, for items of `modality`. File hashes are cached in `cache_dir`.

    Columns that the user added to a table are written back with their rows.
    """

    def __init__(self, directory: Path, modality: Modality, cache_dir: Path | None) -> None:
        self._directory, self._modality, self._cache_dir = directory, modality, cache_dir
        self._columns = (modality.column_name, "label", "content", SELECTION_COLUMN)
        self._file_stamps = {name: self._read_stamp(name) for name in (LABELS, CLASSES, ANSWERS)}
        self._extra_columns: dict[str, list[str]] = {LABELS: [], CLASSES: [], ANSWERS: []}
        self._extra_cells: dict[str, dict[bytes, dict[int, str]]] = {LABELS: {}, ANSWERS: {}}
        self._annotated_records: dict[bytes, LabelRecord] = {}  # of labels.csv, with extra cells
        # A table is written whole after every label, so each record's line is formatted once.
        self._format_record = functools.cache(self._format_record_uncached)

    def read_annotations(self) -> Annotations:
        """Return what the tables hold. Missing tables count as empty."""
        labels = (record for record in self._read_records(LABELS) if record.label)
        store = LabelStore().add_records([*labels, *self._read_records(ANSWERS)])
        annotations = Annotations(self._read_classes(), store)
        if (path := self._directory / PREFERENCES).exists():
            try:
                annotations = _apply_preferences(annotations, read_json(path))
            except (LookupError, TypeError, AttributeError, UserError):
                raise UserError(f"{path} is corrupt. Delete it: it holds no label.") from None
        return annotations.add_missing_classes()

    def write_annotations(self, new: Annotations, old: Annotations | None) -> None:
        """Write the tables in which `new` differs from `old`, unless one was edited meanwhile."""
        for name, stamp in self._file_stamps.items():
            if stamp != self._read_stamp(name):
                raise UserError(f"{name} was edited outside the app. Start the app again.")
        # The labels go first: a class that they name exists, whatever is lost after them.
        if not old or new.store.labels != old.store.labels:
            # A row outlives its label if the user has written on it.
            unlabeled = {
                k: v._replace(label="")
                for k, v in self._annotated_records.items()
                if k not in new.store.labels
            }
            self._write_records(LABELS, {**new.store.labels, **unlabeled})
        if not old or new.store.audit_answers != old.store.audit_answers:
            self._write_records(ANSWERS, new.store.audit_answers)
        if not old or new.classes != old.classes:
            rows = [
                (name, x.description, str(x.weight or ""), *x.extra_cells)
                for name, x in new.classes.items()
            ]
            self._write_lines(
                CLASSES,
                map(_format_line, [(*_CLASS_COLUMNS, *self._extra_columns[CLASSES]), *rows]),
            )
        preferences = _collect_preferences(new)
        if not old or preferences != _collect_preferences(old):
            write_json(self._directory / PREFERENCES, preferences)

    def _write_records(self, name: str, records: Mapping[bytes, LabelRecord]) -> None:
        lines = (self._format_record(name, record) for record in records.values())
        self._write_lines(
            name, [_format_line([*self._columns, *self._extra_columns[name]]), *lines]
        )

    def _write_lines(self, name: str, lines: Iterable[str]) -> None:
        write_text(self._directory / name, "\ufeff" + "".join(lines))
        self._file_stamps[name] = self._read_stamp(name)

    def _format_record_uncached(self, name: str, record: LabelRecord) -> str:
        cell = self._modality.format_cell(record.source, self._directory / LABELS)
        cells = self._extra_cells[name].get(record.item_id, {})
        extra_cells = (cells.get(index, "") for index in range(len(self._extra_columns[name])))
        return _format_line(
            (cell, record.label, record.item_id.hex(), record.selection, *extra_cells)
        )

    def _read_stamp(self, name: str) -> tuple[int, int] | None:
        path = self._directory / name
        return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None

    def _read_classes(self) -> dict[str, ClassInfo]:
        if not (path := self._directory / CLASSES).exists():
            return {}
        table, classes = read_table(path, [[name] for name in _CLASS_COLUMNS]), {}
        columns = [table.find_column([column]) for column in _CLASS_COLUMNS]
        if columns[0] is None:
            raise UserError(f"{path} needs its column name. Put it back.")
        extra_indices = self._register_extra_columns(CLASSES, table, columns)
        for row in table.rows:
            name, description, weight = (row[column] for column in columns)  # format 1: no weight
            classes[normalize_class_name(name)] = ClassInfo(
                description,
                _parse_weight(weight, f"{path}, line {row.line}") if weight else None,
                tuple(row[index] for index in extra_indices),
            )
        return classes

    def _register_extra_columns(
        self, name: str, table: Table, own_indices: list[int | None]
    ) -> list[int]:
        width = max(len(cells) for cells in (table.header, *(row.cells for row in table.rows)))
        indices = [index for index in range(width) if index not in own_indices]
        self._extra_columns[name] = [Row(0, table.header)[index] for index in indices]
        return indices

    def _read_records(self, name: str) -> list[LabelRecord]:
        if not (path := self._directory / name).exists():
            return []
        table = read_table(path, [[column] for column in self._columns])
        item, label, content, selection = (table.find_column([column]) for column in self._columns)
        if item is None or label is None:
            raise UserError(
                f"{path} needs its columns {self._columns[0]} and label. Put them back."
            )
        sources: list[Any] = [row[item] for row in table.rows]
        stored_ids = [""] * len(sources)  # a text is its own content
        if self._columns[0] == "path":
            find_files = PathResolver([self._directory], self._modality)
            sources = [next(iter(find_files(cell)), self._directory / cell) for cell in sources]
            stored_ids = [row[content] for row in table.rows]
        current = Manifest(self._modality, [""] * len(sources), sources, cache_dir=self._cache_dir)
        extra_indices = self._register_extra_columns(name, table, [item, label, content, selection])
        records: dict[bytes, LabelRecord] = {}
        for index, row in enumerate(table.rows):
            try:
                item_id = bytes.fromhex(stored_ids[index]) or bytes(current.ids[index])
            except ValueError:
                raise UserError(f"{path} has a corrupt content column. Delete that.") from None
            if not any(item_id):
                raise UserError(
                    f"{path}, line {row.line}: {row[item]!r} is empty or missing. Correct the row, "
                    "or delete it."
                )
            chosen_by = Selection.AUDIT if name == ANSWERS else parse_selection(row[selection])
            record = LabelRecord(
                item_id, normalize_class_name(row[label]), chosen_by, sources[index]
            )
            extra_cells = {k: row[column] for k, column in enumerate(extra_indices) if row[column]}
            earlier = records.get(item_id)
            if earlier and record.label and earlier.label not in ("", record.label):
                extra_cells[self._get_conflict_column(name)] = earlier.label
                log.warning(
                    "%s, line %d: a duplicate of this item is labeled %r. %r applies, and the "
                    "other label moves to the column %s.",
                    *(path, row.line, earlier.label, record.label, _CONFLICT_COLUMN),
                )
            records[item_id] = record if record.label or not earlier else earlier
            self._keep_extra_cells(name, record, extra_cells)
        return list(records.values())

    def _get_conflict_column(self, name: str) -> int:
        if _CONFLICT_COLUMN not in self._extra_columns[name]:
            self._extra_columns[name].append(_CONFLICT_COLUMN)
        return self._extra_columns[name].index(_CONFLICT_COLUMN)

    def _keep_extra_cells(self, name: str, record: LabelRecord, cells: Mapping[int, str]) -> None:
        """Duplicates share a row, so cells that differ between them are joined."""
        for index, cell in cells.items():
            kept = self._extra_cells[name].setdefault(record.item_id, {})
            kept[index] = "; ".join(dict.fromkeys(filter(None, [kept.get(index), cell])))
        if cells and name == LABELS:
            self._annotated_records[record.item_id] = record


def _collect_preferences(annotations: Annotations) -> dict[str, Any]:
    return {
        "key_indices": {name: info.key_index for name, info in annotations.classes.items()},
        "dismissed_warnings": sorted(annotations.dismissed_warnings),
        "target_precision": annotations.target_precision,
    }


def _apply_preferences(annotations: Annotations, preferences: Mapping[str, Any]) -> Annotations:
    key_indices = preferences["key_indices"]
    classes = {k: v._replace(key_index=key_indices.get(k)) for k, v in annotations.classes.items()}
    return dataclasses.replace(
        annotations,
        classes=classes,
        dismissed_warnings=frozenset(preferences["dismissed_warnings"]),
        target_precision=preferences["target_precision"],
    )


def _parse_weight(text: str, location: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (weight := float(text)) < math.inf:
            return weight
    raise UserError(f"{location}: the weight {text!r} must be a number above 0, or empty.")


def _format_line(cells: Iterable[str]) -> str:
    write_rows(text := io.StringIO(), [list(cells)])
    return text.getvalue()
