"""How often a certified threshold misses its target, and how much it accepts, in simulated audits.

Each fit's predictions are repeated to make a pool of 5,000 items, so that an audit of a small set
is not nearly a census. For recall, one class is thinned to 3% of the pool before the fit.
"""

import argparse
from typing import NamedTuple

import numpy as np
from common import describe_hardware
from sets import EmbeddedDataset

from fixmatch_boss.analysis.certification import (
    NEVER_ACCEPTED,
    Certificate,
    PrecisionAudit,
    RecallAudit,
    compute_recall_scores,
)
from fixmatch_boss.analysis.score_sampling import (
    compute_inclusion_probabilities,
    compute_sampling_rates,
    draw_weighted_order,
)

POOL_SIZE, AUDIT_COUNT, LABELS_PER_CLASS = 5000, 1000, 5
TARGET_PRECISION, TARGET_RECALL, RARE_FRACTION = 0.95, 0.9, 0.03


class Measurement(NamedTuple):
    """Fractions, for one fit. The last three are means over the audits."""

    accuracy: float
    best_coverage: float  # of the best threshold in hindsight
    certified: float
    missed: float
    coverage: float


class Fit(NamedTuple):
    """The predictions for the items that have no training label."""

    probabilities: np.ndarray  # (item_count, class_count)
    is_familiar: np.ndarray
    labels: np.ndarray


def fit_pool(data: EmbeddedDataset, seed: int, rare_class: int | None = None) -> Fit:
    """Fit to random labels, and predict the pool's other items and the test set."""
    rows = data.sample_labeled_rows(LABELS_PER_CLASS, seed)
    others = np.setdiff1d(range(len(data.pool)), rows)
    if rare_class is None:
        classifier = data.fit_classifier(rows)
    else:
        is_rare = data.pool_labels[others] == rare_class
        rare_count = round(np.sum(~is_rare) * RARE_FRACTION / (1 - RARE_FRACTION))
        thinned = data.select_pool(np.r_[rows, others[~is_rare], others[is_rare][:rare_count]])
        classifier = thinned.fit_classifier(np.arange(len(rows)))
    probabilities, familiarity = classifier.head_(np.r_[data.pool[others], data.test])
    return Fit(probabilities, familiarity >= 0.5, np.r_[data.pool_labels[others], data.test_labels])


def measure_precision(fit: Fit, seed: int, answer_count: int) -> Measurement:
    generator = np.random.default_rng(seed)
    pool = np.resize(generator.permutation(len(fit.labels)), POOL_SIZE)
    confidence = np.where(fit.is_familiar, fit.probabilities.max(axis=1), NEVER_ACCEPTED)[pool]
    is_correct = (fit.probabilities.argmax(axis=1) == fit.labels)[pool]
    certificates = []
    for _ in range(AUDIT_COUNT):
        rows = generator.choice(POOL_SIZE, answer_count, replace=False)
        audit = PrecisionAudit(confidence, rows, is_correct[rows])
        certificates.append(audit.certify(TARGET_PRECISION))
    valid_coverages = {
        float(threshold): np.mean(confidence >= threshold)
        for threshold in np.unique(confidence[confidence > NEVER_ACCEPTED])
        if is_correct[confidence >= threshold].mean() >= TARGET_PRECISION
    }
    return summarize_audits(is_correct.mean(), certificates, valid_coverages)


def measure_recall(fit: Fit, seed: int, answer_count: int, rare_class: int) -> Measurement:
    generator, rare_count = np.random.default_rng(seed), round(RARE_FRACTION * POOL_SIZE)
    pool = np.r_[
        np.resize(generator.permutation(np.flatnonzero(fit.labels == rare_class)), rare_count),
        np.resize(
            generator.permutation(np.flatnonzero(fit.labels != rare_class)), POOL_SIZE - rare_count
        ),
    ]
    probabilities, labels = fit.probabilities[pool], fit.labels[pool]
    is_positive, predicted = labels == rare_class, probabilities.argmax(axis=1)
    rates = compute_sampling_rates(probabilities[:, rare_class])
    weights = 1 / compute_inclusion_probabilities(rates, answer_count)
    is_other_class = fit.is_familiar[pool] & (predicted != rare_class)
    scores = compute_recall_scores(probabilities[:, rare_class], is_other_class)
    certificates, is_skipped = [], np.zeros(answer_count, bool)
    for audit_seed in generator.integers(2**31, size=AUDIT_COUNT):
        rows = draw_weighted_order(rates, audit_seed)[:answer_count]
        audit = RecallAudit(scores, rows, is_positive[rows], is_skipped, weights)
        certificates.append(audit.certify(TARGET_RECALL))
    valid_coverages = {
        float(threshold): np.mean(scores < threshold)
        for threshold in np.unique(np.minimum(scores[is_positive], 1))
        if np.mean(scores[is_positive] >= threshold) >= TARGET_RECALL
    }
    return summarize_audits(np.mean(predicted == labels), certificates, valid_coverages)


def summarize_audits(
    accuracy: float, certificates: list[Certificate], valid_coverages: dict[float, float]
) -> Measurement:
    """`valid_coverages` has the coverage of each threshold that truly reaches the target."""
    thresholds = [x.threshold for x in certificates if x.threshold is not None]
    return Measurement(
        accuracy,
        max(valid_coverages.values(), default=0),
        len(thresholds) / len(certificates),
        sum(threshold not in valid_coverages for threshold in thresholds) / len(certificates),
        float(np.mean([certificate.coverage for certificate in certificates])),
    )


def report_set(data: EmbeddedDataset, seeds: list[int], answer_count: int) -> None:
    """Print a line for each target: the means over `seeds`, and each seed's miss rate."""
    measurements: dict[str, list[Measurement]] = {"precision": [], "recall": []}
    class_sizes = np.bincount(data.pool_labels)
    large_classes = np.flatnonzero(class_sizes >= np.median(class_sizes))
    for seed in seeds:
        rare_class = int(np.random.default_rng(seed).choice(large_classes))
        measurements["precision"].append(
            measure_precision(fit_pool(data, seed), seed, answer_count)
        )
        rare_fit = fit_pool(data, seed, rare_class)
        measurements["recall"].append(measure_recall(rare_fit, seed, answer_count, rare_class))
    for metric, by_seed in measurements.items():
        means = zip(Measurement._fields, np.mean(by_seed, axis=0), strict=True)
        figures = ", ".join(f"{name} {value:.1%}" for name, value in means)
        miss_rates = " ".join(f"{measurement.missed:.1%}" for measurement in by_seed)
        print(f"{data.name} {metric}: {figures}; missed by seed: {miss_rates}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    EmbeddedDataset.add_arguments(parser)
    parser.add_argument("--answers", type=int, default=200, help="answers per audit")
    parser.set_defaults(seeds=[1, 2, 3])
    options = parser.parse_args()
    print(describe_hardware())
    for path in options.sets:
        report_set(EmbeddedDataset.load(path, options), options.seeds, options.answers)


if __name__ == "__main__":
    main()
