"""The per-class results of the measurement that the headline quotes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fixmatch_boss.analysis.audit_statistics import (
    ClassMetrics,
    compute_class_metrics,
    estimate_proportion,
)
from fixmatch_boss.reporting.quality import describe_missing_classes, summarize_quality

_MIN_ITEMS_TO_CLEAR_WARNING = 5


@dataclass(frozen=True)
class Measurement:
    """An audit or a test set, by class. `confusion` is as for `compute_class_metrics`."""

    source: str  # "audit" or "test"
    confusion: list[list[int]]
    classes: dict[str, ClassMetrics]
    missing_classes_message: str  # empty unless many answers fit no class

    def list_weakest_classes(self) -> list[str]:
        """Return the classes that have missed items, the most certainly low recall first."""
        recalls = {name: x.recall for name, x in self.classes.items() if x.recall.error_count}
        return sorted(recalls, key=lambda name: recalls[name].high)

    def allows_warning(self, class_name: str) -> bool:
        """Return whether the measurement leaves room for a diagnostic warning on `class_name`."""
        precision, recall = self.classes[class_name]
        has_errors = precision.error_count + recall.error_count > 0
        is_suspect = has_errors or recall.total < _MIN_ITEMS_TO_CLEAR_WARNING
        return is_suspect and not self.missing_classes_message


def select_measurement(
    classes: list[str],
    result: Mapping[str, Any],
    review: Mapping[str, Any],
    audit: Mapping[str, Any] | None,
) -> Measurement | None:
    """Return the audit or else the test set, as `summarize_quality` chooses, or None.

    Parameters
    ----------
    classes : list of str
    result, review, audit : mappings
        The contents of result.json, review.json and audit/result.json.
    """
    source = summarize_quality(result, audit).source
    if audit and source == "audit":
        confusion, message = audit.get("confusion", []), describe_missing_classes(audit)
    elif source == "test":
        confusion, message = review["confusion"], ""
    else:
        return None
    metrics = dict(zip(classes, compute_class_metrics(confusion, len(classes)), strict=True))
    if audit and source == "audit" and not confusion:  # format 2 stored each class's recall alone
        for name, scores in audit["classes"].items():
            total = scores["images"]
            recall = estimate_proportion(round(scores["accuracy"] * total), total)
            metrics[name] = metrics[name]._replace(recall=recall)
    return Measurement(source, confusion, metrics, message)
