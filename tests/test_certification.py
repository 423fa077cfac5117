"""The guarantee of a certified threshold, on simulated pools."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from fixmatch_boss.analysis.audit_statistics import compute_class_metrics
from fixmatch_boss.analysis.certification import (
    NEVER_ACCEPTED,
    PrecisionAudit,
    RecallAudit,
    compute_lower_bound,
)
from fixmatch_boss.analysis.score_sampling import (
    compute_inclusion_probabilities,
    compute_sampling_rates,
    draw_weighted_order,
)

POOL_SIZE, ANSWER_COUNT, AUDIT_COUNT = 4000, 200, 300
CONFIDENCE = np.linspace(1, 0, POOL_SIZE)


def test_the_bound_is_clopper_pearson():
    for successes, failures in (45, 0), (100, 7), (0, 3):
        test = binomtest(successes, successes + failures, alternative="greater")
        actual = compute_lower_bound(np.array(successes), np.array(failures))
        assert actual == pytest.approx(test.proportion_ci(0.9).low)


@pytest.mark.parametrize(
    ("error_rates", "min_coverage"),
    [
        (np.full(POOL_SIZE, 0.052), 0),  # every threshold just misses
        (0.16 * CONFIDENCE**2, 0),  # the most confident items are the worst
        (0.4 * (1 - CONFIDENCE) ** 5, 0.65),
    ],
)
def test_a_certified_precision_is_missed_in_at_most_a_tenth_of_audits(error_rates, min_coverage):
    is_correct = np.diff(np.ceil(np.cumsum(error_rates)), prepend=0) == 0
    generator, miss_count, coverages = np.random.default_rng(0), 0, []
    for _ in range(AUDIT_COUNT):
        rows = generator.choice(POOL_SIZE, ANSWER_COUNT, replace=False)
        threshold, coverage = PrecisionAudit(CONFIDENCE, rows, is_correct[rows]).certify(0.95)
        miss_count += threshold is not None and is_correct[threshold <= CONFIDENCE].mean() < 0.95
        coverages.append(coverage)
    assert miss_count <= 0.1 * AUDIT_COUNT and np.mean(coverages) >= min_coverage


def test_unfamiliar_items_are_never_accepted():
    confidence = np.where(np.arange(POOL_SIZE) % 4, CONFIDENCE, NEVER_ACCEPTED)
    audit = PrecisionAudit(confidence, np.arange(0, POOL_SIZE, 19), np.ones(211, bool))
    assert audit.certify(0.95) == (0, 0.75)
    audit = PrecisionAudit(np.full(99, NEVER_ACCEPTED), np.arange(60), np.ones(60, bool))
    assert audit.certify(0.95).threshold is None and audit.compute_curve() == []


def test_the_extra_answers_suffice_and_none_are_promised_for_a_poor_model():
    order = np.random.default_rng(0).permutation(POOL_SIZE)

    def create_audit(is_correct):
        return PrecisionAudit(CONFIDENCE, order[: len(is_correct)], is_correct)

    assert create_audit(np.ones(44, bool)).certify(0.95).threshold is None
    extra_count = create_audit(np.ones(20, bool)).estimate_extra_answers(0.95)
    assert 25 <= extra_count <= 30
    assert create_audit(np.ones(20 + extra_count, bool)).certify(0.95).threshold is not None
    assert create_audit(np.arange(200) % 3 > 0).estimate_extra_answers(0.95) is None


@pytest.mark.parametrize(("positive_fraction", "is_weighted"), [(0.3, False), (0.03, True)])
def test_a_certified_recall_is_missed_in_about_a_tenth_at_most(positive_fraction, is_weighted):
    generator = np.random.default_rng(0)
    is_positive = np.arange(POOL_SIZE) < positive_fraction * POOL_SIZE
    scores = expit(generator.normal(size=POOL_SIZE) + 4 * is_positive - 3)
    rates = compute_sampling_rates(scores) if is_weighted else np.ones(POOL_SIZE)
    weights = 1 / compute_inclusion_probabilities(rates, ANSWER_COUNT)
    miss_count, coverages, is_skipped = 0, [], np.zeros(ANSWER_COUNT, bool)
    for seed in range(AUDIT_COUNT):
        rows = draw_weighted_order(rates, seed)[:ANSWER_COUNT]
        audit = RecallAudit(scores, rows, is_positive[rows], is_skipped, weights)
        threshold, coverage = audit.certify(0.9)
        miss_count += threshold is not None and np.mean(scores[is_positive] >= threshold) < 0.9
        coverages.append(coverage)
    assert audit.is_exact != is_weighted
    assert miss_count <= 0.1 * AUDIT_COUNT and np.mean(coverages) > 0.6


def test_a_skipped_item_counts_as_a_missed_one():
    rows = np.arange(30)

    def certify(is_skipped):
        return RecallAudit(CONFIDENCE, rows, rows < 25, is_skipped, np.ones(POOL_SIZE)).certify(0.9)

    assert certify(np.zeros(30, bool)).threshold == CONFIDENCE[24]
    assert certify(rows == 28).threshold == CONFIDENCE[28]


@pytest.mark.parametrize("drawn_count", [100, 300])
def test_inclusion_probabilities_match_the_frequencies_of_two_samples(drawn_count):
    generator, counts = np.random.default_rng(0), np.zeros(1000)
    rates = compute_sampling_rates(np.linspace(0, 0.5, 1000))
    for seed in range(500):
        uniform_rows = generator.choice(1000, 50, replace=False)
        others = np.delete(np.arange(1000), uniform_rows)
        weighted_rows = others[draw_weighted_order(rates[others], seed)[:drawn_count]]
        counts[np.r_[uniform_rows, weighted_rows]] += 1
    expected = compute_inclusion_probabilities(rates, 50 + drawn_count, 50)
    errors = (counts / 500 - expected).reshape(20, 50).mean(axis=1)
    assert np.abs(errors).max() < 0.01


def test_class_metrics_count_an_item_of_no_class_against_precision_alone():
    first, second = compute_class_metrics([[0, 0, 8], [0, 1, 2], [2, 0, 4], [2, 2, 5]], 2)
    assert (first.precision[:2], first.recall[:2]) == ((8, 12), (8, 10))
    assert (second.precision[:2], second.recall[:2]) == ((0, 2), (0, 0))
    assert first.recall[2:] == pytest.approx(binomtest(8, 10).proportion_ci(0.95, "wilson"), 1e-3)
