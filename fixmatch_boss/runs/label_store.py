"""The record of what a person said about items, shared by runs and projects."""

import enum
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fixmatch_boss.inference import predictions
from libml.data.manifest import Manifest
from libml.io.files import write_json

IGNORE = predictions.IGNORE
SKIPPED = ""  # the audit answer of an item that the person would not label


class Selection(enum.StrEnum):
    """How an item was chosen for labeling. Only `AUDIT` is a random sample."""

    IMPORTED = "imported"
    ACTIVE_LEARNING = "active_learning"
    BROWSING = "browsing"
    AUDIT = "audit"


def parse_selection(text: str) -> Selection:
    """Return how a training label's item was chosen. Anything unknown counts as imported."""
    is_known = text in (Selection.ACTIVE_LEARNING, Selection.BROWSING)
    return Selection(text) if is_known else Selection.IMPORTED


class LabelRecord(NamedTuple):
    """A person's label for the item whose content hash is `item_id`."""

    item_id: bytes
    label: str
    selection: Selection
    source: Path | str | None  # the file's last known path, or the text; None for an array

    @classmethod
    def from_json(cls, fields: Mapping[str, str]) -> "LabelRecord":
        """The inverse of `to_json`."""
        source = Path(fields["path"]) if "path" in fields else fields.get("text")
        selection = Selection(fields["selection"])
        return cls(bytes.fromhex(fields["id"]), fields["label"], selection, source)

    def to_json(self) -> dict[str, str]:
        """Return `id`, `label`, `selection`, and an absolute `path` or a `text` if there is one."""
        fields = {"id": self.item_id.hex(), "label": self.label, "selection": self.selection.value}
        if isinstance(self.source, Path):
            return fields | {"path": os.path.abspath(self.source)}
        return fields if self.source is None else fields | {"text": self.source}


@dataclass(frozen=True)
class LabelStore:
    """Training labels and audit answers, each by item id, in the order of entry.

    It is immutable, so any thread may read it and an undo history may keep it.
    """

    labels: Mapping[bytes, LabelRecord] = field(default_factory=dict)
    audit_answers: Mapping[bytes, LabelRecord] = field(default_factory=dict)

    def add_records(self, records: Iterable[LabelRecord]) -> "LabelStore":
        """Return a store in which `records` replace those of the same kind for the same items."""
        labels, answers = dict(self.labels), dict(self.audit_answers)
        for record in records:
            (answers if record.selection == Selection.AUDIT else labels)[record.item_id] = record
        return LabelStore(labels, answers)

    def remove_labels(self, item_ids: Collection[bytes]) -> "LabelStore":
        """Return a store without the training labels of `item_ids`."""
        labels = {key: record for key, record in self.labels.items() if key not in item_ids}
        return LabelStore(labels, self.audit_answers)

    def rename_class(self, old_name: str, new_name: str) -> "LabelStore":
        """Return a store in which every record of class `old_name` has `new_name`."""
        matches = (record for record in self.records if record.label == old_name)
        return self.add_records(record._replace(label=new_name) for record in matches)

    @property
    def records(self) -> list[LabelRecord]:
        """The training labels, then the audit answers."""
        return [*self.labels.values(), *self.audit_answers.values()]

    @property
    def held_out_answers(self) -> dict[bytes, str]:
        """Audit answers by item id. An item that has a training label cannot test the model."""
        answers = self.audit_answers.items()
        return {key: record.label for key, record in answers if key not in self.labels}


def create_record(item_id: Any, label: str, selection: Selection, source: Any) -> LabelRecord:
    """Return a record for an item of a manifest. An in-memory image is not kept as `source`."""
    stored_source = source if isinstance(source, Path | str) else None
    return LabelRecord(bytes(item_id), label, selection, stored_source)


def write_records(path: Path, records: Iterable[LabelRecord]) -> None:
    """Write `records` to the JSON file `path`, atomically."""
    write_json(path, {"records": [record.to_json() for record in records]})


def parse_records(content: Mapping[str, Any]) -> list[LabelRecord]:
    """Return the records in `content`, the parsed JSON of a file that `write_records` wrote."""
    return list(map(LabelRecord.from_json, content["records"]))


def locate_records(records: Sequence[LabelRecord], pool: Manifest) -> list[Any]:
    """Return each record's current source, or None if its item cannot be found.

    That is the stored source if it still has the same content, and otherwise the item of `pool`
    with that content. The pool is hashed only if some file has moved.
    """
    sources: list[Any] = [record.source or Path() for record in records]
    stored = Manifest(pool.modality, [""] * len(sources), sources, cache_dir=pool.cache_dir)
    moved = [
        index
        for index, (record, item_id) in enumerate(zip(records, stored.ids, strict=True))
        if not isinstance(record.source, str) and bytes(item_id) != record.item_id
    ]
    if moved:
        rows = pool.find_rows([records[index].item_id for index in moved])
        for index, row in zip(moved, rows, strict=True):
            sources[index] = pool.sources[row] if row >= 0 else None
    return sources
