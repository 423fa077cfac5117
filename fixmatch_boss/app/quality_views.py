"""The live model's quality, overall, by class and by threshold, as plain data.

A fit is scored on the audit answers that it was made with. The current ones may name a class that
has been renamed since.
"""

import dataclasses
from typing import Any

import numpy as np

from fixmatch_boss.analysis.audit_statistics import compute_class_metrics, score_audit
from fixmatch_boss.app.project import Project
from fixmatch_boss.app.snapshots import FitSnapshot, ModelSnapshot
from fixmatch_boss.inference.predictions import DEFAULT_MIN_CONFIDENCE
from fixmatch_boss.reporting.certificate import describe_certificate
from fixmatch_boss.reporting.charts import create_coverage_chart
from fixmatch_boss.reporting.quality import MIN_AUDIT_ANSWERS, summarize_quality
from fixmatch_boss.runs.certification import Target, create_precision_audit, summarize_audit

_EXAMPLE_COUNT = 6
_MIN_CLASS_ANSWERS = 5  # with fewer, a class's interval is over 50 points wide


def describe_quality(project: Project, fit: FitSnapshot) -> dict[str, Any]:
    """Return the quality summary of `fit`, and whether its predictions have converged."""
    summary = summarize_quality(fit.result, _score_fit(project, fit))
    return dataclasses.asdict(summary) | {
        "lines": summary.lines,
        "recentChange": fit.recent_change,
        "isStable": fit.is_stable,
    }


def list_suspect_labels(project: Project, fit: FitSnapshot | None) -> dict[int, str]:
    """Return the items whose current label looks wrong, each with the class that it resembles."""
    current = project.annotations

    def is_current(item: int, name: str) -> bool:
        assert fit
        item_id = bytes(project.item_ids[item])
        is_unchanged = current.store.labels.get(item_id) == fit.annotations.store.labels[item_id]
        is_dismissed = item_id.hex() in current.dismissed_warnings
        return is_unchanged and name in current.classes and not is_dismissed

    return {k: v for k, v in fit.suspects.items() if is_current(k, v)} if fit else {}


def describe_classes(project: Project, fit: FitSnapshot | None) -> dict[str, Any]:
    """Return each class's examples, predicted count and precision, and the suspect labels."""
    store = project.annotations.store
    entries: dict[str, Any] = {name: {"examples": []} for name in project.annotations.classes}
    for item_id, record in store.labels.items():
        if record.label in entries and len(entries[record.label]["examples"]) < _EXAMPLE_COUNT // 2:
            entries[record.label]["examples"].append(min(project.get_items(item_id)))
    if fit:
        predictions, score = fit.predictions, _score_fit(project, fit)
        rows = np.flatnonzero(_get_unlabeled_mask(project, fit) & predictions.is_familiar)
        rows = rows[np.lexsort((-predictions.confidence[rows], predictions.class_indices[rows]))]
        boundaries = np.searchsorted(
            predictions.class_indices[rows], range(1, len(predictions.classes))
        )
        metrics = compute_class_metrics(
            score["confusion"] if score else [], len(predictions.classes)
        )
        for name, members, (precision, _) in zip(
            predictions.classes, np.split(rows, boundaries), metrics, strict=True
        ):
            entry = entries.get(name, {"examples": []})
            entry["examples"] += members[: _EXAMPLE_COUNT - len(entry["examples"])].tolist()
            entry["predictedCount"] = len(members)
            if precision.total >= _MIN_CLASS_ANSWERS:
                entry["precision"] = precision.correct_count / precision.total
                entry["answerCount"] = precision.total
            elif len(members):
                entry["precision"] = float(predictions.confidence[members].mean())
    suspects = [
        {"item": item, "resembles": name, "key": bytes(project.item_ids[item]).hex()}
        for item, name in list_suspect_labels(project, fit).items()
    ]
    return {"classes": list(entries.items()), "suspects": suspects}


def describe_acceptance(project: Project, snapshot: ModelSnapshot) -> dict[str, Any]:
    """Return the certificate for the target precision, its chart, and the accepted count."""
    if not (fit := snapshot.fit):
        return {}
    is_unlabeled, predictions = _get_unlabeled_mask(project, fit), fit.predictions
    answers = fit.annotations.store.held_out_answers
    rows = snapshot.audit_order[is_unlabeled[snapshot.audit_order]]
    audit = summarize_audit(
        create_precision_audit(predictions, rows, project.item_ids, answers),
        Target(project.annotations.target_precision),
    )
    accepted = predictions.with_min_confidence(audit["threshold"]).accepted
    return {
        "lines": describe_certificate(audit),
        "isCertified": audit["threshold"] is not None,
        "threshold": audit["threshold"] or DEFAULT_MIN_CONFIDENCE,
        "acceptedCount": int(np.sum(accepted & is_unlabeled)),
        "unlabeledCount": int(is_unlabeled.sum()),
        # A curve after each early answer would reveal the predictions.
        "chart": create_coverage_chart(audit) if len(answers) >= MIN_AUDIT_ANSWERS else None,
        "minAnswerCount": MIN_AUDIT_ANSWERS,
    }


def _get_unlabeled_mask(project: Project, fit: FitSnapshot) -> np.ndarray:
    """Return whether each item is a readable item of the pool that `fit` has no label for."""
    is_unlabeled = fit.predictions.class_indices >= 0
    is_unlabeled[list(project.get_item_labels(fit.annotations.store.labels))] = False
    is_unlabeled[len(project.pool) :] = False
    return is_unlabeled


def _score_fit(project: Project, fit: FitSnapshot) -> dict[str, Any] | None:
    answers, predicted = fit.annotations.store.held_out_answers, fit.predictions.class_indices
    items = ((min(project.get_items(item_id)), answer) for item_id, answer in answers.items())
    scored = {item: x for item, x in items if item < len(project.pool) and predicted[item] >= 0}
    return score_audit(scored, fit.predictions)
