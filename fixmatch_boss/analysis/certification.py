"""Thresholds that an audit certifies, by fixed-sequence testing with Clopper-Pearson bounds.

The thresholds are tested in an order that does not depend on the answers, and testing stops at the
first failure, so no correction for multiple tests is needed (Learn then Test, Angelopoulos et al.).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

CONFIDENCE_LEVEL = 0.9
NEVER_ACCEPTED = -1.0  # the confidence that stands for an unfamiliar item
# The first test uses the geometric mean of all answers and this multiple of the fewest that can
# pass: a test on few answers fails on one error, and a test on all of them fails on a weak model.
_FIRST_TEST_MULTIPLE = 1.5
# An unsampled item of the class is assumed to lie at this multiple of the rank of the lowest
# sampled one. Without it, a model that ranks the class poorly missed in over 40% of audits.
_UNSAMPLED_RANK_MULTIPLE = 1.5
_COVERAGE_STEP = 0.05  # a finer grid has more tests at which to stop early
_CURVE_POINT_COUNT = 40
_SAMPLE_GROWTH_FACTORS = np.geomspace(1.1, 100, 96)


class Certificate(NamedTuple):
    """A certified `threshold`, or None, and the fraction of the pool that it accepts."""

    threshold: float | None
    coverage: float


class CurvePoint(NamedTuple):
    """The precision or recall at one threshold, with its one-sided lower bound."""

    threshold: float
    coverage: float
    estimate: float
    low: float


def compute_lower_bound(successes: np.ndarray, failures: np.ndarray) -> np.ndarray:
    """Return the one-sided Clopper-Pearson bound for each pair of counts. They may be fractions."""
    return np.where(successes > 0, betaincinv(successes, failures + 1, 1 - CONFIDENCE_LEVEL), 0)


def count_required_successes(target: float) -> int:
    """Return the number of successes that certify `target` if there is no failure."""
    return math.ceil(math.log(1 - CONFIDENCE_LEVEL) / math.log(target))


def compute_recall_scores(probabilities: np.ndarray, is_other_class: np.ndarray) -> np.ndarray:
    """Return the scores for `RecallAudit`, which are 1 or more if an item is never accepted.

    Parameters
    ----------
    probabilities : array of shape (item_count,)
        Of the class to be found; NaN if unknown.
    is_other_class : bool array of shape (item_count,)
        Whether the item is familiar, and another class is the most probable.
    """
    return np.nan_to_num(probabilities, nan=1) + ~is_other_class


class PrecisionAudit:
    """A simple random sample of a pool. An item is accepted if its confidence reaches a threshold.

    Parameters
    ----------
    confidence : array of shape (pool_size,)
        `NEVER_ACCEPTED` for an unfamiliar item.
    rows : int array of shape (answer_count,)
        The sampled items.
    is_correct : bool array of shape (answer_count,)
        False for a skipped item.
    """

    def __init__(self, confidence: np.ndarray, rows: np.ndarray, is_correct: np.ndarray) -> None:
        self.answer_count, self.is_exact = len(rows), True
        self._sorted_confidence = np.sort(confidence)
        self._sample_confidence, self._is_correct = confidence[rows], is_correct

    def certify(self, target: float) -> Certificate:
        """Return the lowest threshold whose precision is at least `target`. The bound is exact."""
        return self._test_sequence(target, 1)

    def estimate_extra_answers(self, target: float) -> int | None:
        """Return how many more answers with these error rates would certify `target`, if any."""
        for factor in _SAMPLE_GROWTH_FACTORS:
            if not 0 < factor * self.answer_count <= len(self._sorted_confidence):
                break
            if self._test_sequence(target, factor).threshold is not None:
                return math.ceil((factor - 1) * self.answer_count)
        return None

    def compute_curve(self) -> list[CurvePoint]:
        """Return the precision at evenly spaced coverages, in ascending order of coverage."""
        thresholds = self._get_thresholds(np.linspace(0, 1, _CURVE_POINT_COUNT + 1)[1:])
        coverages = _compute_fraction_at_least(self._sorted_confidence, thresholds)
        return _create_curve(thresholds, coverages, *self._count_outcomes(thresholds))

    def _test_sequence(self, target: float, growth_factor: float) -> Certificate:
        answer_count = max(1, growth_factor * self.answer_count)
        first_coverage = math.sqrt(
            _FIRST_TEST_MULTIPLE * count_required_successes(target) / answer_count
        )
        thresholds = self._get_thresholds(np.r_[np.arange(first_coverage, 1, _COVERAGE_STEP), 1])
        successes, failures = self._count_outcomes(thresholds)
        bounds = compute_lower_bound(growth_factor * successes, growth_factor * failures)
        if not (passed_count := _count_leading_passes(bounds >= target)):
            return Certificate(None, 0.0)
        threshold = thresholds[passed_count - 1]
        coverage = _compute_fraction_at_least(self._sorted_confidence, threshold)
        return Certificate(float(threshold), float(coverage))

    def _get_thresholds(self, coverages: np.ndarray) -> np.ndarray:
        """Return distinct thresholds, in descending order, that accept about `coverages`."""
        values = self._sorted_confidence
        familiar_count = np.count_nonzero(values > NEVER_ACCEPTED)
        counts = np.minimum(np.ceil(coverages * len(values)).astype(int), familiar_count)
        return np.unique(values[-counts[counts > 0]])[::-1]

    def _count_outcomes(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_accepted = self._sample_confidence >= thresholds[:, None]
        successes = np.sum(is_accepted & self._is_correct, axis=1)
        return successes, is_accepted.sum(axis=1) - successes


class RecallAudit:
    """A sample of a pool, for finding one class. An item is accepted, as not of that class, if its
    score is below a threshold. Recall is the fraction of the class that is not accepted.

    The bound is exact if the weights are equal. Otherwise it is approximate: it assumes that the
    class is rare where no sampled item belongs to it and the sample is sparse.

    Parameters
    ----------
    scores : array of shape (pool_size,)
        From `compute_recall_scores`.
    rows : int array of shape (answer_count,)
        The sampled items.
    is_positive, is_skipped : bool arrays of shape (answer_count,)
        Whether the answer is the class, and whether there is none. A skipped item that is accepted
        counts as a missed item of the class.
    weights : array of shape (pool_size,)
        The inverse of each item's inclusion probability.
    """

    def __init__(
        self,
        scores: np.ndarray,
        rows: np.ndarray,
        is_positive: np.ndarray,
        is_skipped: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        is_relevant = is_positive | is_skipped
        self.answer_count, self.is_exact = len(rows), bool(np.all(weights == weights[:1]))
        self._sorted_scores = np.sort(scores)
        self._sample_scores, self._is_positive = scores[rows][is_relevant], is_positive[is_relevant]
        # The counts are in units of the weight that a miss would have had if it had been sampled.
        lowest_rank = np.count_nonzero(scores >= self._sample_scores.min(initial=np.inf))
        unsampled_rank = min(len(scores) - 1, int(_UNSAMPLED_RANK_MULTIPLE * lowest_rank))
        sample_weights = weights[rows][is_relevant]
        unit = sample_weights.max(initial=np.sort(weights)[unsampled_rank])
        self._weights = sample_weights / unit

    def certify(self, target: float) -> Certificate:
        """Return the highest threshold whose recall is at least `target`."""
        thresholds = np.unique(np.minimum(self._sample_scores, 1))
        bounds = compute_lower_bound(*self._count_outcomes(thresholds))
        if not (passed_count := _count_leading_passes(bounds >= target)):
            return Certificate(None, 0.0)
        threshold = thresholds[passed_count - 1]
        coverage = 1 - _compute_fraction_at_least(self._sorted_scores, threshold)
        return Certificate(float(threshold), float(coverage))

    def estimate_extra_answers(self, target: float) -> int | None:
        """Return how many more answers like these would certify `target`, if the pool has them."""
        if not (effective_count := self._weights[self._is_positive].sum()):
            return None
        required_count = self.answer_count * count_required_successes(target) / effective_count
        if required_count > len(self._sorted_scores):
            return None
        return max(1, math.ceil(required_count) - self.answer_count)

    def compute_curve(self) -> list[CurvePoint]:
        """Return the recall at evenly spaced coverages, in ascending order of coverage."""
        indices = np.linspace(0, len(self._sorted_scores) - 1, _CURVE_POINT_COUNT).astype(int)
        thresholds = np.unique(np.minimum(self._sorted_scores[indices], 1))
        coverages = 1 - _compute_fraction_at_least(self._sorted_scores, thresholds)
        return _create_curve(thresholds, coverages, *self._count_outcomes(thresholds))

    def _count_outcomes(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_accepted = self._sample_scores < thresholds[:, None]
        return (~is_accepted & self._is_positive) @ self._weights, is_accepted @ self._weights


def _count_leading_passes(is_passed: np.ndarray) -> int:
    return int(np.logical_and.accumulate(is_passed).sum())


def _compute_fraction_at_least(sorted_values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return 1 - np.searchsorted(sorted_values, thresholds) / len(sorted_values)


def _create_curve(
    thresholds: np.ndarray, coverages: np.ndarray, successes: np.ndarray, failures: np.ndarray
) -> list[CurvePoint]:
    totals = successes + failures
    estimates = successes / np.where(totals > 0, totals, 1)
    points = np.c_[thresholds, coverages, estimates, compute_lower_bound(successes, failures)]
    return [CurvePoint(*point) for point in points[totals > 0].tolist()]
