"""An open project: every change to its annotations. Disk precedes memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fixmatch_boss.app.annotations import Annotations, ClassInfo
from fixmatch_boss.app.history import Change, History
from fixmatch_boss.app.items import ItemRegistry
from fixmatch_boss.app.project_files import ProjectFiles
from fixmatch_boss.runs.label_store import (
    IGNORE,
    SKIPPED,
    LabelRecord,
    LabelStore,
    Selection,
    parse_selection,
)
from libml.data.manifest import Manifest, normalize_class_name
from libml.errors import UserError

# The tab and screen whose request is being handled. Each has its own undo history.
change_origin = ContextVar("change_origin", default="")


class ActionResult(NamedTuple):
    """A sentence on what an action did, and the items that it changed."""

    message: str
    items: Sequence[int] = ()


class Project(ItemRegistry):
    """The project in `directory`, for the items of `pool`.

    Annotations are keyed by content hash, while the page addresses an item by its index.
    """

    def __init__(self, directory: Path, pool: Manifest, title: str = "") -> None:
        super().__init__(pool)
        self.directory, self.title, self.history = directory, title, History()
        self.version, self.on_change = 0, lambda: None
        self._files = ProjectFiles(directory, pool.modality, pool.cache_dir)
        stored = self._files.read_annotations()
        located = self._register_records(stored.store.records)
        self.annotations = replace(stored, store=LabelStore().add_records(located))
        self._files.write_annotations(self.annotations, None)  # updates the paths of moved files

    def list_answered_items(self, annotations: Annotations) -> list[int]:
        """Return the items with a label, an audit answer or a skip, which the queue leaves out."""
        store = annotations.store
        item_ids = {*store.labels, *store.audit_answers, *annotations.skipped_ids}
        return [item for item_id in item_ids for item in self.get_items(item_id)]

    def import_annotations(self, store: LabelStore, classes: Mapping[str, ClassInfo]) -> None:
        """Add labels and classes from outside. The project's own take precedence."""
        current = self.annotations
        new = [record for key, record in store.labels.items() if key not in current.store.labels]
        merged_store = current.store.add_records(self._register_records(new))
        merged = replace(current, classes={**classes, **current.classes}, store=merged_store)
        self._commit_annotations(merged.add_missing_classes())

    def set_class_weights(self, weights: Mapping[str, float]) -> None:
        """Replace the class prior by `weights`. An empty mapping removes it."""
        current = self.annotations
        classes = {k: v._replace(weight=weights.get(k)) for k, v in current.classes.items()}
        self._commit_annotations(replace(current, classes=classes))

    def set_labels(
        self,
        labels: Mapping[int, str | None],
        selection: str,
        new_class: str | None = None,
        keep_answers: bool = False,
    ) -> ActionResult:
        """Label items. Empty and missing ones are left out, unless there is no other.

        Parameters
        ----------
        labels : mapping from an item to its class, or to None to remove its label
        selection : str
            How the items were chosen.
        new_class : str, optional
            A class to add in the same step.
        keep_answers : bool
            Whether to leave out the items that have a label or an audit answer.
        """
        with self._lock:
            current = self.annotations.add_class(new_class) if new_class else self.annotations
            store, notes = current.store, []
            records = self._create_records(current, labels, parse_selection(selection))
            if unreadable := [item for item in labels if item not in records]:
                notes.append(f"Left out as empty or missing: {self._name_items(unreadable)}.")
            audited = [k for k, x in records.items() if x.item_id in store.audit_answers]
            if keep_answers:
                kept = {*audited, *(k for k, x in records.items() if x.item_id in store.labels)}
                records = {item: record for item, record in records.items() if item not in kept}
                notes += [f"Left out as already answered: {self._name_items(kept)}."] * bool(kept)
            elif audited := [item for item in audited if records[item].label]:
                notes.append(f"The audit no longer counts {self._name_items(audited)}.")
            changed = [x for x in records.values() if _get_label(store, x.item_id) != x.label]
            updated = replace(
                current,
                store=store.add_records(x for x in changed if x.label).remove_labels(
                    {x.item_id for x in changed if not x.label}
                ),
                skipped_ids=current.skipped_ids - {x.item_id for x in changed},
                dismissed_warnings=current.dismissed_warnings - {x.item_id.hex() for x in changed},
            )
            result = self._apply_change(self._describe_labels(records, store), lambda _: updated)
            return result._replace(message=" ".join([result.message, *notes]))

    def set_audit_answer(
        self, item: int, answer: str, new_class: str | None = None
    ) -> ActionResult:
        """Record the audit's `answer` for `item`; "" is a skip. `new_class` is added first."""

        def add_answer(current: Annotations) -> Annotations:
            current = current.add_class(new_class) if new_class else current
            records = self._create_records(current, {item: answer}, Selection.AUDIT)
            return replace(current, store=current.store.add_records(records.values()))

        title = self._name_items([item])
        description = f"Skipped {title}" if answer == SKIPPED else f"Answered {answer} for {title}"
        return self._apply_change(description, add_answer)

    def skip_item(self, item: int) -> ActionResult:
        """Keep `item` out of the queue."""
        description, item_id = f"Skipped {self._name_items([item])}", bytes(self.item_ids[item])
        return self._apply_change(
            description, lambda x: replace(x, skipped_ids=x.skipped_ids | {item_id})
        )

    def restore_skipped_items(self) -> ActionResult:
        """Let the queue ask for the skipped items again."""
        description = "Returned the skipped items to the queue"
        return self._apply_change(description, lambda x: replace(x, skipped_ids=frozenset()))

    def add_classes(self, names: Sequence[str]) -> ActionResult:
        """Add those of `names` that are not classes yet, or none if one is invalid."""

        def add_all(current: Annotations) -> Annotations:
            for name in names:
                current = current.add_class(name)
            return current

        subject = f"the class {names[0]}" if len(names) == 1 else f"{len(names)} classes"
        return self._apply_change(f"Added {subject}", add_all)

    def edit_class(self, name: str, new_name: str, description: str | None = None) -> ActionResult:
        """Rename the class `name` to `new_name`, and set its `description` unless that is None."""

        def apply_edit(current: Annotations) -> Annotations:
            current = current if description is None else current.describe_class(name, description)
            return current.rename_class(name, new_name, merge=False)

        summary = f"Described {name}" if name == new_name else f"Renamed {name} to {new_name}"
        return self._apply_change(summary, apply_edit)

    def merge_classes(self, name: str, target: str) -> ActionResult:
        """Move the labels and answers of the class `name` to the class `target`, and remove it."""
        description = f"Merged {name} into {target}"
        return self._apply_change(description, lambda x: x.rename_class(name, target, merge=True))

    def remove_class(self, name: str) -> ActionResult:
        """Remove the unused class `name`."""
        return self._apply_change(f"Removed the class {name}", lambda x: x.remove_class(name))

    def dismiss_warning(self, key: str) -> ActionResult:
        """Hide the warning `key`. One about a label may return if that label changes."""
        return self._apply_change(
            "Dismissed a warning",
            lambda x: replace(x, dismissed_warnings=x.dismissed_warnings | {key}),
        )

    def set_target_precision(self, target: float) -> ActionResult:
        """Set the precision that the audit is to certify."""
        if not 0 < target < 1:
            raise UserError("The target precision must be above 0 and below 1.")
        description = f"Set the target precision to {100 * target:g}%"
        return self._apply_change(description, lambda x: replace(x, target_precision=target))

    def revert_change(self, direction: str) -> ActionResult:
        """Undo or redo, as `direction` says, the last change of the current origin."""
        with self._lock:
            change = self.history.revert_change(
                direction, change_origin.get(), self.annotations, self._commit_annotations
            )
        if not change:
            return ActionResult(f"There is nothing to {direction} on this screen.")
        prefix = "Undone" if direction == "undo" else "Redone"
        return ActionResult(f"{prefix}: {change.description}.", self.list_changed_items(change))

    def list_changed_items(self, change: Change) -> list[int]:
        """Return one item for each content that `change` concerns."""
        return [min(items) for key in change.item_ids if (items := self.get_items(key))]

    def _apply_change(
        self, description: str, update: Callable[[Annotations], Annotations]
    ) -> ActionResult:
        with self._lock:
            updated = update(self.annotations)
            origin = change_origin.get()
            change = Change.from_difference(origin, description, self.annotations, updated)
            if not change.entries:
                return ActionResult("Nothing changed.")
            self._commit_annotations(updated)
            self.history.record_change(change)
            return ActionResult(f"{description}.", self.list_changed_items(change))

    def _commit_annotations(self, annotations: Annotations) -> None:
        self._files.write_annotations(annotations, self.annotations)
        self.annotations, self.version = annotations, self.version + 1
        self.on_change()

    def _create_records(
        self, annotations: Annotations, labels: Mapping[int, str | None], selection: Selection
    ) -> dict[int, LabelRecord]:
        """Return a record for each readable item of `labels`. None becomes the label ""."""
        names = {item: normalize_class_name(label or "") for item, label in labels.items()}
        self._require_items(names)
        if unknown := set(names.values()) - annotations.classes.keys() - {IGNORE, ""}:
            raise UserError(f"There is no class {min(unknown)!r}. Add it first.")
        unhashed = [item for item in names if not any(bytes(self.item_ids[item]))]
        self.register_ids(unhashed, self.build_manifest(unhashed).ids)
        records = {
            item: LabelRecord(key, name, selection, self._get_stored_source(self.get_source(item)))
            for item, name in names.items()
            if any(key := bytes(self.item_ids[item]))
        }
        if names and not records:
            raise UserError(f"Empty, or missing from the disk: {self._name_items(names)}.")
        return records

    def _require_items(self, items: Iterable[int]) -> None:
        if not all(0 <= item < len(self) for item in items):
            raise UserError("This project has no such item.")

    def _name_items(self, items: Iterable[int]) -> str:
        self._require_items(items := list(items))
        if len(items) == 1:
            return self.get_title(items[0])
        return f"{len(items):,} {self.pool.modality.modality_name}s"

    def _describe_labels(self, records: Mapping[int, LabelRecord], store: LabelStore) -> str:
        subject, names = self._name_items(records), {x.label for x in records.values()}
        if names == {""}:
            return f"Cleared the label of {subject}"
        old_names = {_get_label(store, x.item_id) for x in records.values()} - names - {""}
        suffix = f", replacing {', '.join(sorted(old_names))}" if old_names else ""
        return f"Labeled {subject}" + (f" as {min(names)}" if len(names) == 1 else "") + suffix


def _get_label(store: LabelStore, item_id: bytes) -> str:
    return record.label if (record := store.labels.get(item_id)) else ""
