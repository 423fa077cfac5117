"""Certifying a threshold for a run, from the answers of its audits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fixmatch_boss.analysis.certification import (
    NEVER_ACCEPTED,
    PrecisionAudit,
    RecallAudit,
    compute_recall_scores,
)
from fixmatch_boss.analysis.score_sampling import (
    compute_inclusion_probabilities,
    compute_sampling_rates,
    draw_weighted_order,
)
from fixmatch_boss.inference.predictions import Predictions, Source
from fixmatch_boss.runs.class_samples import ClassSample
from fixmatch_boss.runs.label_store import SKIPPED
from fixmatch_boss.runs.run import Run
from libml.errors import UserError


class Target(NamedTuple):
    """The recall `value` of the class `class_name` or, if that is None, the precision `value`."""

    value: float
    class_name: str | None = None


def parse_target(run: Run, precision: float | None, recall: str | None) -> Target | None:
    """Return the target that the flags `precision` and `recall` (CLASS:R) give, if any."""
    if recall is None:
        return None if precision is None else Target(precision)
    if precision is not None:
        raise UserError("A run has one threshold. Give --target_precision or --target_recall.")
    class_name, _, number = recall.rpartition(":")
    try:
        value = float(number)
    except ValueError:
        value = 0
    if not class_name or not 0 < value < 1:
        raise UserError(
            f"--target_recall={recall} is not allowed: it must be CLASS:R, with R above 0 and "
            "below 1, such as spam:0.9."
        )
    if class_name not in run.classes:
        names = ", ".join(run.classes[:20]) + ", ..." * (len(run.classes) > 20)
        raise UserError(f"--target_recall: {class_name!r} is no class. The classes are {names}.")
    return Target(value, class_name)


def open_class_sample(run: Run, class_name: str, unlabeled: str | None = None) -> ClassSample:
    """Return the sample of `class_name`. The first call predicts the pool, at `unlabeled`."""
    sample = ClassSample(run.directory, class_index := run.classes.index(class_name))
    if not sample.has_probabilities:
        pool_rows = run.find_pool_rows(pool := run.open_pool(unlabeled))
        probabilities = run.predictor.predict(pool)[0].probabilities
        assert probabilities is not None
        sample.write_probabilities(
            np.where(pool_rows >= 0, probabilities[pool_rows, class_index], np.nan)
        )
    return sample


def draw_class_order(
    run: Run, sample: ClassSample, is_eligible: np.ndarray, seed: int
) -> np.ndarray:
    """Return the rows in the mask `is_eligible`, in a random order that favors the class."""
    rows, probabilities = _find_scored_population(run, sample)
    rates = compute_sampling_rates(probabilities)[is_eligible[rows]]
    previous_count = len(sample.read_answers().audit_answers)
    return rows[is_eligible[rows]][draw_weighted_order(rates, seed, previous_count)]


def certify_target(run: Run, answers: Mapping[bytes, str], target: Target | None) -> dict[str, Any]:
    """Return the entries of `audit/result.json` on acceptance.

    `answers` are those of the random sample, by item id. With no `target` there is only a curve.
    """
    if target and target.class_name is not None:
        return summarize_audit(_create_recall_audit(run, answers, target.class_name), target)
    audit = create_precision_audit(
        run.model_predictions, _find_population(run), run.item_ids, answers
    )
    return summarize_audit(audit, target)


def summarize_audit(audit: PrecisionAudit | RecallAudit, target: Target | None) -> dict[str, Any]:
    """Return the curve of `audit` and its certificate for `target`, as in `audit/result.json`."""
    entries: dict[str, Any] = {"threshold": None, "coverage": None}
    if target:
        certificate = audit.certify(target.value)
        is_certified = certificate.threshold is not None
        entries = certificate._asdict() | {
            "target": target._asdict(),
            "exact": audit.is_exact,
            "answers_used": audit.answer_count,
            "extra_answers": 0 if is_certified else audit.estimate_extra_answers(target.value),
        }
    return entries | {"curve": [point._asdict() for point in audit.compute_curve()]}


def create_precision_audit(
    predictions: Predictions, rows: np.ndarray, item_ids: np.ndarray, answers: Mapping[bytes, str]
) -> PrecisionAudit:
    """Return the audit of the population `rows` of `predictions`, with ids `item_ids[rows]`."""
    indices, labels = _locate_answers(item_ids[rows], answers)
    confidence = np.where(predictions.is_familiar, predictions.confidence, NEVER_ACCEPTED)[rows]
    predicted = np.array(predictions.classes, object)[predictions.class_indices[rows[indices]]]
    return PrecisionAudit(confidence, indices, predicted == labels)


def _create_recall_audit(run: Run, answers: Mapping[bytes, str], class_name: str) -> RecallAudit:
    sample, predictions = open_class_sample(run, class_name), run.model_predictions
    rows, probabilities = _find_scored_population(run, sample)
    weighted_answers = sample.read_answers().held_out_answers
    # An answer in either sample replaces a skip in the other.
    all_answers = weighted_answers | {
        item_id: answer or weighted_answers.get(item_id, SKIPPED)
        for item_id, answer in answers.items()
    }
    indices, labels = _locate_answers(run.item_ids[rows], all_answers)
    uniform_count = len(_locate_answers(run.item_ids[rows], answers)[0])
    inclusion_probabilities = compute_inclusion_probabilities(
        compute_sampling_rates(probabilities), len(indices), uniform_count
    )
    is_other_class = predictions.class_indices != run.classes.index(class_name)
    scores = compute_recall_scores(probabilities, (is_other_class & predictions.is_familiar)[rows])
    return RecallAudit(
        scores, indices, labels == class_name, labels == SKIPPED, 1 / inclusion_probabilities
    )


def _find_population(run: Run) -> np.ndarray:
    """Return the first row of each distinct, readable item that has no training label."""
    first_rows = np.sort(np.unique(run.item_ids, return_index=True)[1])
    return first_rows[np.array(run.model_predictions.source)[first_rows] == Source.MODEL.value]


def _find_scored_population(run: Run, sample: ClassSample) -> tuple[np.ndarray, np.ndarray]:
    rows, probabilities = _find_population(run), sample.read_probabilities()
    rows = rows[np.isfinite(probabilities[rows])]
    return rows, probabilities[rows]


def _locate_answers(
    item_ids: np.ndarray, answers: Mapping[bytes, str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `item_ids` that are in `answers`, and their answers."""
    labels = np.array(list(map(answers.get, item_ids.tolist())), object)
    indices = np.flatnonzero([label is not None for label in labels])
    return indices, labels[indices]
