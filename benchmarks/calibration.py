"""How well the accuracy estimate, the confidences and the doubtful flag match the truth.

Every figure is measured on the pool's unlabeled items. Each row gives the mean over the sets, and
the worst set. Tune on splits and seeds of 100 and up.
"""

import argparse
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import describe_hardware, map_on_cores
from sets import EmbeddedDataset
from sklearn.metrics import average_precision_score

from fixmatch_boss.analysis.active_learning import select_next_items
from fixmatch_boss.few_shot.estimator import FewLabelClassifier
from fixmatch_boss.pipelines.few_shot_learner import describe_fit
from fixmatch_boss.reporting.doubt import assess_fit

# A case, a metric, and values. A set's figure is the mean of all its values.
Measurements = Iterator[tuple[str, str, Any]]
Results = dict[tuple[str, str], list[float]]
LABELS_PER_CLASS, POOL_SIZES = (1, 2, 5, 10, 20), (10, 30, 100, 1000)
RARE_FRACTION, MIN_RECALL, HIGH_CONFIDENCE = 0.03, 0.6, 0.9
LOWER_IS_BETTER = {
    "error",
    "bias",
    "doubtful, of runs over 88%",
    "largest 0.01 bin under 0.9",
    "new class at 0.9",
    "the rest unfamiliar",
}


def is_doubtful(data: EmbeddedDataset, classifier: FewLabelClassifier) -> bool:
    unfamiliar_count = int(np.sum(classifier.familiarity(data.pool) < 0.5))
    details = describe_fit(classifier, data.classes)
    return assess_fit(details, unfamiliar_count, len(data.pool))["doubtful"]


def measure_fit(case: str, data: EmbeddedDataset, rows: np.ndarray) -> Measurements:
    classifier = data.fit_classifier(rows)
    probabilities = classifier.predict_proba(np.delete(data.pool, rows, axis=0))
    is_correct = probabilities.argmax(axis=1) == np.delete(data.pool_labels, rows)
    accuracy, confidence = is_correct.mean(), probabilities.max(axis=1)
    yield case, "error", abs(classifier.expected_accuracy_ - accuracy)
    yield case, "bias", classifier.expected_accuracy_ - accuracy
    yield case, "correct at 0.9", is_correct[confidence >= HIGH_CONFIDENCE]
    if accuracy > 0.95:
        yield case, "at 0.9, of runs over 95%", np.mean(confidence >= HIGH_CONFIDENCE)
    if not 0.65 <= accuracy <= 0.88:
        group = "under 65%" if accuracy < 0.65 else "over 88%"
        yield case, f"doubtful, of runs {group}", is_doubtful(data, classifier)
    counts = np.histogram(confidence, np.linspace(0.6, HIGH_CONFIDENCE, 31))[0]
    yield case, "largest 0.01 bin under 0.9", counts.max() / len(confidence)


def list_label_counts(data: EmbeddedDataset) -> list[int]:
    """Return the numbers of labels per class that leave half of the pool unlabeled."""
    return [count for count in LABELS_PER_CLASS if 2 * count * len(data.classes) <= len(data.pool)]


def measure_random_labels(data: EmbeddedDataset, seed: int) -> Measurements:
    for count in list_label_counts(data):
        yield from measure_fit(f"random, {count}", data, data.sample_labeled_rows(count, seed))


def iterate_queue_labels(
    data: EmbeddedDataset, seed: int
) -> Iterator[tuple[int, EmbeddedDataset, np.ndarray]]:
    """Yield each number of labels per class, the seed's pool, and the rows that the queue chose."""
    # The queue has no randomness of its own, so each seed takes another 90% of the pool.
    order = np.random.default_rng(seed).permutation(len(data.pool))
    counts, class_count, rows = list_label_counts(data), len(data.classes), np.arange(0)
    data = data.select_pool(np.sort(order[len(order) // 10 :]))
    for count in counts:
        while missing_count := count * class_count - len(rows):
            probabilities = data.fit_classifier(rows).predict_proba(data.index.embeddings)
            batch_size = min(missing_count, max(class_count // 2, len(rows) // 5))
            candidates = select_next_items(
                data.index, class_count, data.pool[rows], probabilities, batch_size
            )
            if not candidates:
                return
            rows = np.append(rows, data.index.rows[[x.nodes[0] for x in candidates]])
        yield count, data, rows


def measure_queue_labels(data: EmbeddedDataset, seed: int) -> Measurements:
    for count, subset, rows in iterate_queue_labels(data, seed):
        yield from measure_fit(f"queue, {count}", subset, rows)


def shuffle_other_rows(data: EmbeddedDataset, rows: np.ndarray, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(np.setdiff1d(range(len(data.pool)), rows))


def measure_small_pools(data: EmbeddedDataset, seed: int) -> Measurements:
    rows = data.sample_labeled_rows(1, seed)
    for size in POOL_SIZES:
        if size <= len(data.pool):
            subset = data.select_pool(np.append(rows, shuffle_other_rows(data, rows, seed)[:size]))
            yield from measure_fit(f"pool of {size}", subset, np.arange(len(rows)))


def measure_rare_class(data: EmbeddedDataset, seed: int) -> Measurements:
    rows = data.sample_labeled_rows(5, seed)
    others = shuffle_other_rows(data, rows, seed)
    sizes = np.bincount(data.pool_labels[others], minlength=len(data.classes))
    rare_sizes = np.ceil((len(others) - sizes) * RARE_FRACTION / (1 - RARE_FRACTION)).astype(int)
    if not len(eligible := np.flatnonzero(sizes >= rare_sizes)):
        return
    rare_class = np.random.default_rng(seed).choice(eligible)
    is_rare = data.pool_labels[others] == rare_class
    kept = np.append(others[~is_rare], others[is_rare][: rare_sizes[rare_class]])
    pool, is_rare = data.pool[kept], data.pool_labels[kept] == rare_class
    true_prior = np.bincount(data.pool_labels[kept], minlength=len(data.classes)).clip(1)
    for count in 1, 5:
        labeled = data.sample_labeled_rows(count, seed)
        subset = data.select_pool(np.append(labeled, kept))
        for title, prior in ("no prior", None), ("the prior", true_prior):
            case = f"3% class, {count}, {title}"
            classifier = subset.fit_classifier(np.arange(len(labeled)), class_prior=prior)
            probabilities = classifier.predict_proba(pool)
            recall = np.mean(probabilities[is_rare].argmax(axis=1) == rare_class)
            yield case, "recall", recall
            is_acceptable = recall >= MIN_RECALL or is_doubtful(subset, classifier)
            yield case, "recall of 60%, or doubtful", is_acceptable
            logistic = classifier.fit_baselines(data.pool[labeled], data.pool_labels[labeled])[1]
            ours, baseline = (
                average_precision_score(is_rare, scores[:, rare_class])
                for scores in (probabilities, logistic(pool)[0])
            )
            yield case, "average precision above logistic regression's", ours - baseline


def measure_new_class(data: EmbeddedDataset, seed: int) -> Measurements:
    """One class is in neither the pool nor the labels, and then appears in the test set."""
    kept = np.sort(np.random.default_rng(seed).permutation(len(data.classes))[1:])
    if len(kept) < 2:
        return
    subset = data.select_pool(np.flatnonzero(np.isin(data.pool_labels, kept)))
    classifier = subset.fit_classifier(subset.sample_labeled_rows(5, seed), kept)
    probabilities, familiarity = classifier.head_(data.test)
    is_new, case = ~np.isin(data.test_labels, kept), "a new class"
    yield case, "new class at 0.9", probabilities[is_new].max(axis=1) >= HIGH_CONFIDENCE
    yield case, "new class unfamiliar", familiarity[is_new] < 0.5
    yield case, "the rest unfamiliar", familiarity[~is_new] < 0.5


PARTS = {
    "random": measure_random_labels,
    "queue": measure_queue_labels,
    "small_pools": measure_small_pools,
    "rare_class": measure_rare_class,
    "new_class": measure_new_class,
}


def measure_set(path: Path, options: argparse.Namespace) -> Results:
    logging.disable(logging.WARNING)
    data = EmbeddedDataset.load(path, options)
    results: Results = defaultdict(list)
    for part in options.parts:
        for seed in options.seeds:
            for case, metric, values in PARTS[part](data, seed):
                results[case, metric] += (100.0 * np.atleast_1d(values)).tolist()
    return results


def print_results(results: dict[str, Results]) -> None:
    print(f"{describe_hardware()}\n| Case | Metric | Mean | Worst set | All values | Values |")
    for case, metric in dict.fromkeys(key for result in results.values() for key in result):
        values = {name: x[case, metric] for name, x in results.items() if x.get((case, metric))}
        if means := {name: float(np.mean(x)) for name, x in values.items()}:
            losses = {
                name: abs(x) if metric in LOWER_IS_BETTER else -x for name, x in means.items()
            }
            worst, pooled = max(losses, key=losses.__getitem__), np.concatenate([*values.values()])
            print(
                f"| {case} | {metric} | {np.mean([*means.values()]):.1f} "
                f"| {worst} {means[worst]:.1f} | {pooled.mean():.1f} | {len(pooled)} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    EmbeddedDataset.add_arguments(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.set_defaults(seeds=[1, 2, 3])
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    results = map_on_cores(measure_set, [(path, options) for path in options.sets])
    print_results({path.stem: x for path, x in zip(options.sets, results, strict=True)})


if __name__ == "__main__":
    main()
