"""Applying the threshold that a run's audit certified to predictions."""

import dataclasses
from pathlib import Path
from typing import Any

from fixmatch_boss.analysis.certification import compute_recall_scores
from fixmatch_boss.inference.predictions import Predictions
from fixmatch_boss.runs.class_samples import ClassSample
from fixmatch_boss.runs.report import read_audit_result


def apply_stored_threshold(predictions: Predictions, run_directory: Path) -> Predictions:
    """Return `predictions` with the run's certified threshold deciding `accepted`, if it has one.

    Predictions that have no probabilities must be those of the run's whole pool.
    """
    return apply_threshold(predictions, read_audit_result(run_directory), run_directory)


def apply_threshold(
    predictions: Predictions, audit: dict[str, Any] | None, run_directory: Path
) -> Predictions:
    """As `apply_stored_threshold`, with the run's audit/result.json already read as `audit`."""
    if not audit or (threshold := audit.get("threshold")) is None:
        return predictions
    if audit["target"]["class_name"] is None:
        return predictions.with_min_confidence(threshold)
    class_index = predictions.classes.index(audit["target"]["class_name"])
    if predictions.probabilities is None:
        probabilities = ClassSample(run_directory, class_index).read_probabilities()
    else:
        probabilities = predictions.probabilities[:, class_index]
    is_other_class = predictions.is_familiar & (predictions.class_indices != class_index)
    is_candidate = compute_recall_scores(probabilities, is_other_class) >= threshold
    return dataclasses.replace(predictions, min_confidence=0, is_candidate=is_candidate)
