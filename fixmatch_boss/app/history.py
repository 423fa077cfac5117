"""Undo and redo. Each tab and screen has its own history, which spares the others' changes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fixmatch_boss.app.annotations import Annotations
from fixmatch_boss.runs.label_store import IGNORE, SKIPPED, LabelStore
from libml.errors import UserError

_MAX_CHANGES = 1000  # of all origins together
_ITEM_TABLES = "labels", "audit_answers", "skipped_ids"


class Change(NamedTuple):
    """The entries of the annotations that one action changed."""

    origin: str
    description: str
    entries: dict[tuple[str, Any], tuple[Any, Any]]  # (table, key) to (old, new); None if absent

    @classmethod
    def from_difference(
        cls, origin: str, description: str, old: Annotations, new: Annotations
    ) -> "Change":
        """Return the change that turns `old` into `new`."""
        entries, old_tables = {}, _split_tables(old)
        for name, new_table in _split_tables(new).items():
            if (old_table := old_tables[name]) != new_table:
                for key in {**old_table, **new_table}:
                    if old_table.get(key) != new_table.get(key):
                        entries[name, key] = old_table.get(key), new_table.get(key)
        return cls(origin, description, entries)

    @property
    def item_ids(self) -> list[bytes]:
        """The items whose label, audit answer or skip changed."""
        return list(dict.fromkeys(key for table, key in self.entries if table in _ITEM_TABLES))

    def revert(self, current: Annotations) -> Annotations | None:
        """Return `current` without this change, or None if a later change depends on it."""
        tables = {name: dict(table) for name, table in _split_tables(current).items()}
        for (name, key), (old, new) in self.entries.items():
            if tables[name].get(key) != new:
                return None
            if old is None:
                del tables[name][key]
            else:
                tables[name][key] = old
        reverted = _join_tables(tables)
        has_lost_class = _find_unknown_classes(reverted) - _find_unknown_classes(current)
        return None if has_lost_class else reverted.add_missing_classes()


class History:
    """The changes that can be undone and redone, oldest first. The caller holds a lock."""

    def __init__(self) -> None:
        self._stacks: dict[str, list[Change]] = {"undo": [], "redo": []}

    def list_changes(self, direction: str, origin: str) -> list[Change]:
        """Return the changes of `origin` for `direction` ("undo" or "redo"), newest first."""
        return [change for change in self._stacks[direction][::-1] if change.origin == origin]

    def record_change(self, change: Change) -> None:
        """Add a new `change`, which ends its origin's redo history."""
        self._stacks = {
            "undo": [*self._stacks["undo"][-_MAX_CHANGES:], change],
            "redo": [other for other in self._stacks["redo"] if other.origin != change.origin],
        }

    def revert_change(
        self, direction: str, origin: str, current: Annotations, save: Callable[[Annotations], None]
    ) -> Change | None:
        """Undo or redo the last change of `origin`, if any. If `save` raises, nothing changes."""
        if not (changes := self.list_changes(direction, origin)):
            return None
        if reverted := (change := changes[0]).revert(current):
            save(reverted)
        self._stacks[direction] = [x for x in self._stacks[direction] if x is not change]
        if not reverted:
            raise UserError(
                f"Cannot {direction} “{change.description}”: another tab or screen has changed "
                "that since."
            )
        inverse = Change.from_difference(origin, change.description, current, reverted)
        self._stacks["redo" if direction == "undo" else "undo"].append(inverse)
        return change


def _split_tables(annotations: Annotations) -> dict[str, Mapping[Any, Any]]:
    return {
        "classes": annotations.classes,
        "labels": annotations.store.labels,
        "audit_answers": annotations.store.audit_answers,
        "skipped_ids": dict.fromkeys(annotations.skipped_ids, True),
        "dismissed_warnings": dict.fromkeys(annotations.dismissed_warnings, True),
        "target": {"precision": annotations.target_precision},
    }


def _join_tables(tables: Mapping[str, dict[Any, Any]]) -> Annotations:
    return Annotations(
        dict(sorted(tables["classes"].items(), key=lambda entry: entry[1].key_index)),
        LabelStore(tables["labels"], tables["audit_answers"]),
        frozenset(tables["skipped_ids"]),
        frozenset(tables["dismissed_warnings"]),
        tables["target"]["precision"],
    )


def _find_unknown_classes(annotations: Annotations) -> set[str]:
    names = {record.label for record in annotations.store.records}
    return names - annotations.classes.keys() - {IGNORE, SKIPPED}
