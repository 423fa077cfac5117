"""The state that every screen of the app shares, as plain data."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from fixmatch_boss.app.annotations import Annotations
from fixmatch_boss.app.item_views import describe_item, list_table_columns
from fixmatch_boss.app.model import LiveModel
from fixmatch_boss.app.project import Project, change_origin
from fixmatch_boss.app.quality_views import describe_quality, list_suspect_labels
from fixmatch_boss.app.snapshots import FitSnapshot
from fixmatch_boss.app.spelling import find_similar_names

_AUDIT_PREFETCH_COUNT = 6
_RECENT_ITEM_COUNT = 16  # fills the history strip of a wide window


def build_overview(project: Project, model: LiveModel) -> dict[str, Any]:
    """Return the shared state, with the history of the current origin."""
    annotations, snapshot = project.annotations, model.snapshot
    store, fit = annotations.store, snapshot.fit
    answered_items = set(project.list_answered_items(annotations))
    queue = [item for item in snapshot.queue if item not in answered_items]
    labels, answers = map(project.get_item_labels, (store.labels, store.audit_answers))
    audit_items = (int(x) for x in snapshot.audit_order if x not in labels and x not in answers)
    return {
        "title": project.title,
        "modality": project.pool.modality.modality_name,
        "columns": list(list_table_columns(project).values()),
        "classes": _describe_classes(annotations),
        "labels": labels,
        "auditAnswers": answers,
        "skippedItems": [x for key in annotations.skipped_ids for x in project.get_items(key)],
        "history": _describe_history(project),
        "similarNames": _list_similar_names(annotations),
        "suspectCount": len(list_suspect_labels(project, fit)),
        "itemCount": len(project),
        "encodedCount": model.processed_count,
        "unreadableCount": int(np.sum(~model.is_encoded)) if model.is_complete else 0,
        "missingNames": project.missing_names,
        "hasTextEncoder": bool(model.backbones and model.backbones.text_tower),
        "error": model.error_message or _explain_unused_prior(annotations),
        "fitVersion": snapshot.version,
        "isFitting": bool(
            fit and not (fit.classifier and fit.annotations.has_same_inputs(annotations))
        ),
        "modelStatus": _explain_missing_fit(annotations, model, fit),
        "groups": [{"items": items, "fraction": fraction} for items, fraction in snapshot.groups],
        "queue": [describe_item(project, fit, item) for item in queue],
        "auditQueue": list(itertools.islice(audit_items, _AUDIT_PREFETCH_COUNT)),
        "auditAnswerCount": len(store.held_out_answers),
        "targetPrecision": annotations.target_precision,
        "quality": fit and describe_quality(project, fit),
    }


def _describe_classes(annotations: Annotations) -> list[dict[str, Any]]:
    label_counts = Counter(record.label for record in annotations.store.labels.values())
    classes = sorted(annotations.classes.items(), key=lambda entry: entry[1].key_index or 0)
    return [
        {
            "name": name,
            "description": info.description,
            "keyIndex": info.key_index,
            "labelCount": label_counts[name],
        }
        for name, info in classes
    ]


def _describe_history(project: Project) -> dict[str, Any]:
    undoable, redoable = (
        project.history.list_changes(direction, change_origin.get())
        for direction in ("undo", "redo")
    )
    changes = undoable[: 4 * _RECENT_ITEM_COUNT]  # an item may have been changed several times
    items = dict.fromkeys(item for x in changes for item in project.list_changed_items(x))
    return {
        "undo": undoable[0].description if undoable else None,
        "redo": redoable[0].description if redoable else None,
        "items": list(items)[:_RECENT_ITEM_COUNT],
    }


def _list_similar_names(annotations: Annotations) -> list[dict[str, Any]]:
    pairs = find_similar_names(tuple(annotations.classes))
    warnings = ({"names": pair, "key": "\n".join(sorted(pair))} for pair in pairs)
    return [x for x in warnings if x["key"] not in annotations.dismissed_warnings]


def _explain_unused_prior(annotations: Annotations) -> str:
    if not (unweighted := annotations.classes_without_weight):
        return ""
    return (
        f"The class prior is not applied, since {unweighted[0]!r} has no weight. Start the app "
        "again with a --class_prior that names every class."
    )


def _explain_missing_fit(
    annotations: Annotations, model: LiveModel, fit: FitSnapshot | None
) -> str:
    if fit or model.error_message:
        return ""
    if len(annotations.classes) < 2:
        return "Training starts once there are two classes."
    labeled_classes = {x.label for x in annotations.store.labels.values()} & {*annotations.classes}
    if model.backbones and not model.uses_names and len(labeled_classes) < 2:
        return "Training starts once two classes have a label, since class names are not used."
    return "Preparing the first predictions…"
