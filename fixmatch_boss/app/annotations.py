"""A project's classes, labels and preferences as one immutable value, and the edits to classes."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fixmatch_boss.runs.label_store import IGNORE, LabelStore
from libml.data.labels import normalize_label
from libml.data.manifest import normalize_class_name
from libml.data.user_data import MAX_CLASSES
from libml.errors import UserError

_MAX_NAME_LENGTH = 200
DEFAULT_TARGET_PRECISION = 0.95


class ClassInfo(NamedTuple):
    """What a person has said about a class."""

    description: str = ""
    weight: float | None = None  # in the class prior
    extra_cells: tuple[str, ...] = ()  # in the columns that the user added to classes.csv
    key_index: int | None = None  # selects the hotkey and the color; other classes never change it


@dataclass(frozen=True)
class Annotations:
    """Immutable, so any thread may read it."""

    classes: Mapping[str, ClassInfo] = field(default_factory=dict)
    store: LabelStore = LabelStore()
    skipped_ids: frozenset[bytes] = frozenset()  # kept out of the queue until the app restarts
    dismissed_warnings: frozenset[str] = frozenset()
    target_precision: float = DEFAULT_TARGET_PRECISION

    def has_same_inputs(self, other: "Annotations") -> bool:
        """Return whether `other` has the same classes, labels and audit answers."""
        return (self.classes, self.store) == (other.classes, other.store)

    @property
    def classes_without_weight(self) -> list[str]:
        """The classes that keep a partly specified class prior from applying."""
        names = [name for name, info in self.classes.items() if info.weight is None]
        return names if len(names) < len(self.classes) else []

    def add_missing_classes(self) -> "Annotations":
        """Give every training label a class, and every class a `key_index` of its own."""
        used_names = {record.label for record in self.store.labels.values()}
        missing = sorted(used_names - self.classes.keys() - {IGNORE})
        classes = {**self.classes, **dict.fromkeys(missing, ClassInfo())}
        owners = {info.key_index: name for name, info in reversed(classes.items())}
        free_indices = (index for index in itertools.count() if index not in owners)
        for name, info in classes.items():
            if info.key_index is None or owners[info.key_index] != name:
                classes[name] = info._replace(key_index=next(free_indices))
        return dataclasses.replace(self, classes=classes)

    def add_class(self, name: str) -> "Annotations":
        """Add the class `name`, unless it exists."""
        name = _validate_class_name(name, self.classes)
        classes = {**self.classes, name: self.classes.get(name, ClassInfo())}
        return dataclasses.replace(self, classes=classes).add_missing_classes()

    def describe_class(self, name: str, description: str) -> "Annotations":
        """Set the `description` of the existing class `name`."""
        info = self._get_class(name)._replace(description=" ".join(description.split()))
        return dataclasses.replace(self, classes={**self.classes, name: info})

    def rename_class(self, old_name: str, new_name: str, merge: bool) -> "Annotations":
        """Rename a class. With `merge`, `new_name` exists, and takes over labels and weight."""
        weight = self._get_class(old_name).weight
        classes = {name: info for name, info in self.classes.items() if name != old_name}
        new_name = _validate_class_name(new_name, classes)
        if merge != (new_name in classes):
            raise UserError(f"{new_name!r} is {'no class' if merge else 'taken: merge instead'}.")
        if not merge:
            classes = {new_name if k == old_name else k: v for k, v in self.classes.items()}
        elif weight:
            total = weight + (classes[new_name].weight or 0)
            classes[new_name] = classes[new_name]._replace(weight=total)
        store = self.store.rename_class(old_name, new_name)
        return dataclasses.replace(self, classes=classes, store=store)

    def remove_class(self, name: str) -> "Annotations":
        """Remove the class `name`, which must have no label and no audit answer."""
        if any(record.label == name for record in self.store.records):
            raise UserError(f"{name!r} has labels or answers. Merge it into another class.")
        classes = {other: info for other, info in self.classes.items() if other != name}
        return dataclasses.replace(self, classes=classes)

    def _get_class(self, name: str) -> ClassInfo:
        if name not in self.classes:
            raise UserError(f"There is no class {name!r} any more.")
        return self.classes[name]


def _validate_class_name(text: str, classes: Mapping[str, ClassInfo]) -> str:
    name = normalize_class_name(text)
    if (
        not 0 < len(name) <= _MAX_NAME_LENGTH
        or not name.isprintable()
        or normalize_label(name) != name
    ):
        raise UserError(f"A name is one line of 1 to {_MAX_NAME_LENGTH} characters, and no list.")
    if name.casefold() == IGNORE:
        raise UserError(f"{IGNORE} is for items of no class, and is always there.")
    for other in classes:
        if other != name and other.casefold() == name.casefold():
            raise UserError(f"There is a class {other!r} already.")
    if name not in classes and len(classes) >= MAX_CLASSES:
        raise UserError(f"{MAX_CLASSES:,} classes are the limit.")
    return name
