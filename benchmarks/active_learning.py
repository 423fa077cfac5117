"""The labeling app's queue, with the true labels as answers, beside scikit-activeml.

The class names have been typed, and each question gets one label. The peers use logistic regression
on the same embeddings. With many classes, each strategy queries a small batch between fits.
"""

import argparse
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import describe_hardware, map_on_cores
from sets import EmbeddedDataset
from skactiveml.classifier import SklearnClassifier
from skactiveml.pool import Badge, Clue, MaxHerding, TypiClust, UncertaintySampling
from sklearn.linear_model import LogisticRegression

from fixmatch_boss.analysis.active_learning import select_next_items

BUDGETS = (1, 2, 4, 5, 10)  # labels per class
Step = Callable[[list[int], int], tuple[float, list[int]]]  # labels, count -> accuracy, questions
PEERS = {
    "margin": lambda seed: UncertaintySampling("margin_sampling", random_state=seed),
    "BADGE": lambda seed: Badge(random_state=seed),
    "CLUE": lambda seed: Clue(random_state=seed),
    "TypiClust": lambda seed: TypiClust(random_state=seed),
    "MaxHerding": lambda seed: MaxHerding(random_state=seed),
}


def build_queue_step(data: EmbeddedDataset, use_names: bool) -> Step:
    def run_step(rows: list[int], count: int) -> tuple[float, list[int]]:
        index, probabilities, accuracy = data.index, None, 0.0
        if use_names or len(set(data.pool_labels[rows])) > 1:
            overrides = {} if use_names else {"class_name_embeddings": None}
            classes = None if use_names else np.unique(data.pool_labels[rows])
            classifier = data.fit_classifier(np.array(rows, int), classes, **overrides)
            accuracy = data.compute_accuracy(classifier)
            probabilities = classifier.predict_proba(index.embeddings)
        class_count = len(data.classes)
        candidates = select_next_items(index, class_count, data.pool[rows], probabilities, count)
        return accuracy, [index.rows[candidate.nodes[0]] for candidate in candidates]

    return run_step


def build_peer_step(data: EmbeddedDataset, name: str, seed: int) -> Step:
    pool, test = map(data.index.project, (data.pool, data.test))
    strategy = PEERS[name](seed)

    def run_step(rows: list[int], count: int) -> tuple[float, list[int]]:
        labels = np.full(len(pool), np.nan)
        labels[rows] = data.pool_labels[rows]
        model = SklearnClassifier(
            LogisticRegression(C=100), classes=range(len(data.classes)), random_state=seed
        )
        model.fit(pool, labels)
        model_arguments = () if name in ("TypiClust", "MaxHerding") else (model, False)
        queried_rows = (
            strategy.query(pool, labels, *model_arguments, batch_size=count) if count else []
        )
        return np.mean(model.predict(test) == data.test_labels), list(queried_rows)

    return run_step


def measure_curve(step: Step, class_count: int, max_batch_size: int) -> list[float]:
    rows, accuracies = list[int](), []
    checkpoints = [budget * class_count for budget in BUDGETS]
    while True:
        next_checkpoint = next((count for count in checkpoints if count > len(rows)), len(rows))
        accuracy, queried_rows = step(rows, min(max_batch_size, next_checkpoint - len(rows)))
        accuracies += [100 * accuracy] * (len(rows) in checkpoints)
        if not queried_rows:
            return accuracies
        rows += queried_rows


def measure_set(path: Path, options: argparse.Namespace) -> dict[str, list[list[float]]]:
    warnings.simplefilter("ignore")
    curves: dict[str, list[list[float]]] = {}
    for seed in options.seeds:
        # Our queue has no randomness of its own, so each seed is another split.
        data = EmbeddedDataset.load(
            path, argparse.Namespace(**vars(options) | {"split": options.split + seed})
        )
        count = len(data.classes)
        steps = {
            "ours": build_queue_step(data, True),
            "ours, no names": build_queue_step(data, False),
        }
        for name, step in (
            steps | {name: build_peer_step(data, name, seed) for name in PEERS}
        ).items():
            batch_size = count if name in ("TypiClust", "MaxHerding") else max(1, count // 4)
            curves.setdefault(name, []).append(measure_curve(step, count, batch_size))
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    EmbeddedDataset.add_arguments(parser)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    results = list(map_on_cores(measure_set, [(path, options) for path in options.sets]))
    print(f"{describe_hardware()}\nLabels per class:", *BUDGETS)
    plt.figure(figsize=(6.4, 3.8), layout="constrained")
    for name in results[0]:
        by_seed = np.mean([curves[name] for curves in results], axis=0)
        print(name, by_seed.mean(axis=0).round(1), "by seed:", *by_seed.round(1))
        width = 3 if name.startswith("ours") else 1.2
        plt.plot(BUDGETS, by_seed.mean(axis=0), "o-", label=name, linewidth=width, markersize=4)
    for path, curves in zip(options.sets, results, strict=True):
        print(path.name, np.mean(curves["ours"], axis=0).round(1))
    plt.gca().set(xlabel="Labels per class", ylabel="Mean test accuracy (%)", xticks=BUDGETS)
    plt.grid(alpha=0.3)
    plt.legend(ncols=2)
    if options.plot:
        plt.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
