"""Statistics of a blind audit: a person's answers on a random sample of the pool."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fixmatch_boss.inference.predictions import Predictions

_Z_95 = 1.96  # the normal quantile of a two-sided 95% interval


class Proportion(NamedTuple):
    """`correct_count` of `total` items, with Wilson's 95% interval from `low` to `high`."""

    correct_count: int
    total: int
    low: float
    high: float

    @property
    def error_count(self) -> int:
        """The number of items that were not correct."""
        return self.total - self.correct_count


class ClassMetrics(NamedTuple):
    """Of the items predicted as a class, and of those that belong to it."""

    precision: Proportion
    recall: Proportion


def draw_audit_order(item_ids: np.ndarray, is_eligible: np.ndarray, seed: int) -> np.ndarray:
    """Return the eligible rows in random order, with one row for each distinct item.

    Parameters
    ----------
    item_ids : array of 16-byte ids, shape (rows,)
    is_eligible : bool array, shape (rows,)
        Excluding a row does not change the order of the others.
    seed : int
    """
    is_first = np.zeros(len(item_ids), bool)
    is_first[np.unique(item_ids, return_index=True)[1]] = True
    order = np.random.default_rng(seed).permutation(len(item_ids))
    return order[(is_eligible & is_first)[order]]


def score_audit(answers: Mapping[int, str], predictions: Predictions) -> dict[str, Any] | None:
    """Return the content of `audit/result.json`, or None if every item was skipped.

    Parameters
    ----------
    answers : mapping from a row of `predictions` to its label, or to "" if it was skipped
        An answer that is no class counts as correct if the item is unfamiliar.
    predictions : Predictions
    """
    rows = np.array([row for row, answer in answers.items() if answer], int)
    if not len(rows):
        return None
    classes = predictions.classes
    actual, predicted = encode_outcomes({row: answers[row] for row in rows}, predictions)
    is_correct = actual == predicted
    by_class = {
        classes[index]: estimate_accuracy(is_correct[actual == index])
        for index in np.unique(actual[actual < len(classes)])
    }
    pairs = Counter(zip(actual.tolist(), predicted.tolist(), strict=True))
    return estimate_accuracy(is_correct, len(answers) - len(rows)) | {
        "classes": by_class,
        "no_class": int(np.sum(actual == len(classes))),
        "no_class_errors": int(np.sum((actual == len(classes)) & ~is_correct)),
        "confusion": [[*pair, count] for pair, count in sorted(pairs.items())],
    }


def encode_outcomes(
    answers: Mapping[int, str], predictions: Predictions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and the predicted class index of each of `answers`, a label by row.

    The index `len(predictions.classes)` is an answer of no class, and its prediction if the item is
    unfamiliar. Any other unfamiliar item keeps its most probable class, as in the outputs.
    """
    rows, class_count = np.array(list(answers), int), len(predictions.classes)
    class_indices = {name: index for index, name in enumerate(predictions.classes)}
    actual = np.array([class_indices.get(label, class_count) for label in answers.values()], int)
    is_rejected = (actual == class_count) & ~predictions.is_familiar[rows]
    return actual, np.where(is_rejected, class_count, predictions.class_indices[rows])


def compute_class_metrics(
    confusion: Sequence[Sequence[int]], class_count: int
) -> list[ClassMetrics]:
    """Return each class's precision and recall.

    Parameters
    ----------
    confusion : sequence of (true class index, predicted class index, count)
        The index `class_count` stands for no class.
    class_count : int
    """
    actual, predicted, counts = np.array(confusion, int).reshape(-1, 3).T
    correct_counts, predicted_counts, actual_counts = (
        np.bincount(indices, weights, class_count).astype(int)[:class_count].tolist()
        for indices, weights in (
            (actual, counts * (actual == predicted)),
            (predicted, counts),
            (actual, counts),
        )
    )
    return [
        ClassMetrics(*(estimate_proportion(correct_count, total) for total in totals))
        for correct_count, *totals in zip(
            correct_counts, predicted_counts, actual_counts, strict=True
        )
    ]


def estimate_accuracy(is_correct: np.ndarray, skipped: int = 0) -> dict[str, Any]:
    """Return the accuracy of the bool array `is_correct`, with Wilson's 95% interval.

    The interval allows for each of the `skipped` items to be correct or not.
    """
    correct_count, total = int(is_correct.sum()), len(is_correct) + skipped
    return {
        "images": len(is_correct),
        "skipped": skipped,
        "accuracy": correct_count / len(is_correct),
        "low": _compute_wilson_bound(correct_count, total, -_Z_95),
        "high": _compute_wilson_bound(correct_count + skipped, total, _Z_95),
    }


def estimate_proportion(correct_count: int, total: int) -> Proportion:
    """Return `correct_count` of `total` with its interval, which is 0 to 1 if `total` is 0."""
    if not total:
        return Proportion(0, 0, 0.0, 1.0)
    low, high = (_compute_wilson_bound(correct_count, total, z) for z in (-_Z_95, _Z_95))
    return Proportion(correct_count, total, low, high)


def _compute_wilson_bound(successes: int, total: int, z: float) -> float:
    margin = z * (successes * (total - successes) / total + z**2 / 4) ** 0.5
    return min(1.0, max(0.0, (successes + z**2 / 2 + margin) / (total + z**2)))
