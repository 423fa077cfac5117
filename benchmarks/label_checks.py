"""False alarms and detections of wrong labels, and of classes that have no name.

Each seed plants wrong labels or withholds classes. Tune on splits and seeds of 100 and up.
"""

import argparse
import dataclasses
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from calibration import is_doubtful, iterate_queue_labels, list_label_counts
from common import describe_hardware, map_on_cores
from sets import EmbeddedDataset

Outcomes = Iterator[tuple[str, Any]]  # a case, and whether each of its trials raised an alarm
LABELS_PER_WRONG_LABEL, MIN_GOOD_ACCURACY = 25, 0.8


def plant_wrong_labels(case: str, data: EmbeddedDataset, rows: np.ndarray, seed: int) -> Outcomes:
    """Replace some labeled items by random items of other classes, and keep their labels."""
    generator, rows, labels = np.random.default_rng(seed), rows.copy(), data.pool_labels.copy()
    is_wrong = generator.permutation(len(rows)) <= len(rows) // LABELS_PER_WRONG_LABEL
    for index in np.flatnonzero(is_wrong):
        label = labels[rows[index]]
        rows[index] = generator.choice(np.setdiff1d(np.flatnonzero(labels != label), rows))
        labels[rows[index]] = label
    classifier = dataclasses.replace(data, pool_labels=labels).fit_classifier(rows)
    is_suspect = np.isin(np.arange(len(rows)), list(classifier.suspect_labels_))
    yield f"{case}: suspects, of wrong labels", is_suspect[is_wrong]
    yield f"{case}: suspects, of correct labels", is_suspect[~is_wrong]


def measure_wrong_labels(data: EmbeddedDataset, seed: int) -> Outcomes:
    for count in list_label_counts(data):
        case = "random, 1 per class" if count == 1 else "random, 2 to 20 per class"
        yield from plant_wrong_labels(case, data, data.sample_labeled_rows(count, seed), seed)
    for count, subset, rows in iterate_queue_labels(data, seed):
        if count > 1:
            yield from plant_wrong_labels("queue, 2 to 20 per class", subset, rows, seed)


def measure_unnamed_classes(data: EmbeddedDataset, seed: int) -> Outcomes:
    order = np.random.default_rng(seed).permutation(len(data.classes))
    pair, half = np.sort(order[:2]), np.sort(order[: len(order) // 2])
    cases = {"all classes named": (data, np.sort(order))}
    if len(half) > 1:
        pair_pool = data.select_pool(np.flatnonzero(np.isin(data.pool_labels, pair)))
        cases["a pool of two classes, both named"] = pair_pool, pair
        cases |= {"two classes named": (data, pair), "half of the classes named": (data, half)}
    for case, (subset, classes) in cases.items():
        for count in 1, 5:
            rows = subset.sample_labeled_rows(count, seed)
            is_named = np.isin(subset.pool_labels, classes)
            classifier = subset.fit_classifier(rows[is_named[rows]], classes)
            accuracy = classifier.score(subset.pool, subset.pool_labels)
            if is_named.all() and accuracy < MIN_GOOD_ACCURACY:
                continue
            yield f"{case}: classes may be missing", classifier.unnamed_fraction_ is not None
            yield f"{case}: doubtful", is_doubtful(subset, classifier)
            classifier.unnamed_fraction_ = None
            yield f"{case}: doubtful for another reason", is_doubtful(subset, classifier)


def measure_set(path: Path, options: argparse.Namespace) -> dict[str, list[bool]]:
    logging.disable(logging.WARNING)
    data, alarms = EmbeddedDataset.load(path, options), defaultdict(list)
    for seed in options.seeds:
        for measure in measure_wrong_labels, measure_unnamed_classes:
            for case, values in measure(data, seed):
                alarms[case] += np.atleast_1d(values).tolist()
    return alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    EmbeddedDataset.add_arguments(parser)
    parser.set_defaults(seeds=[1, 2, 3])
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    results = list(map_on_cores(measure_set, [(path, options) for path in options.sets]))
    print(f"{describe_hardware()}\n| Case | Alarms | Trials | Percentage |")
    for case in dict.fromkeys(case for result in results for case in result):
        alarms = [alarm for result in results for alarm in result.get(case, ())]
        print(f"| {case} | {sum(alarms)} | {len(alarms)} | {100 * np.mean(alarms):.1f} |")


if __name__ == "__main__":
    main()
