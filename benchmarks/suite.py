"""The learner on any sets of images or texts, beside its peers on the same embeddings.

Each set is shuffled by --split into a pool (two thirds, at most 4,000) and a test set (a third, at
most 2,000), and each seed samples labels from the pool. Tune on splits and seeds of 100 and up.
"""

import argparse
import dataclasses
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import describe_hardware, map_on_cores
from PIL import Image, ImageEnhance
from sets import EmbeddedDataset
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading

from fixmatch_boss.few_shot.duplicates import DuplicateDetector
from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.neighbors import find_nearest_neighbors

Metrics = Iterator[tuple[str, float]]
GERMAN_NAMES = {  # model-translated, in the order of the sets' own names
    "trashnet": "Pappe,Glas,Metall,Papier,Plastik,Restmüll",
    "intel-scenes": "Gebäude,Wald,Gletscher,Berg,Meer,Straße",
    "flowers": "Gänseblümchen,Löwenzahn,Rosen,Sonnenblumen,Tulpen",
    "clothing": "Kleid,Hut,Langarmshirt,Jacke,Hose,Hemd,Schuhe,kurze Hose,Rock,T-Shirt",
}
ABLATIONS = {
    "the likelihood": Hyperparameters(concentration=0),
    "graph smoothing": Hyperparameters(smoothing=0),
    "the class size term": Hyperparameters(class_size_weight=0),
    "the imbalance test": Hyperparameters(imbalance_rank_shift=10),
    "logistic regression": Hyperparameters(logistic_weight=0),
    "whitening": Hyperparameters(whitening_power=0),
    "the second graph": Hyperparameters(second_graph_weight=1),
}


def measure_peers(data: EmbeddedDataset, rows: np.ndarray) -> Metrics:
    """The graph methods also receive the test items, unlabeled."""
    import graphlearning

    pool, test = map(data.index.project, (data.pool, data.test))
    labels, points = data.pool_labels[rows], np.concatenate([pool, test])
    partial_labels = np.full(len(points), -1)
    partial_labels[rows] = labels
    spreading = LabelSpreading("knn", n_neighbors=15, alpha=0.9, max_iter=200)
    neighbors, squared_distances = find_nearest_neighbors(points, 11, points)
    knn_data = neighbors, squared_distances**0.5 + 1e-6
    poisson = graphlearning.ssl.poisson(graphlearning.weightmatrix.knn(None, 10, knn_data=knn_data))
    for name, predictions in {
        "logistic regression": LogisticRegression(C=100).fit(pool[rows], labels).predict(test),
        "LabelSpreading": spreading.fit(points, partial_labels).transduction_[len(pool) :],
        "Poisson learning": poisson.fit_predict(rows, labels)[len(pool) :],
    }.items():
        yield name, np.mean(predictions == data.test_labels)


def sample_label_sets(data: EmbeddedDataset, seed: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each number of labels per class that the pool is large enough for, and their rows."""
    for count in 1, 8 if data.backbones.tokenizers else 5, 20:
        if len(data.pool) / len(data.classes) >= 1.5 * count:
            yield count, data.sample_labeled_rows(count, seed)


def measure_accuracy(data: EmbeddedDataset, seed: int) -> Metrics:
    if data.class_name_embeddings:
        yield "0 labels", data.compute_accuracy(data.fit_classifier(np.arange(0)))
    for count, rows in sample_label_sets(data, seed):
        yield f"{count} labels", data.compute_accuracy(data.fit_classifier(rows))
        if count == 1:
            classifier = data.fit_classifier(rows, class_name_embeddings=None)
            yield "1 labels, --nouse_names", data.compute_accuracy(classifier)


def measure_baselines(data: EmbeddedDataset, seed: int) -> Metrics:
    if names := data.class_name_embeddings:
        predictions = names.compute_similarities(data.test).argmax(axis=1)
        yield "0 labels: the names alone", np.mean(predictions == data.test_labels)
    for count, rows in sample_label_sets(data, seed):
        yield from ((f"{count} labels: {name}", value) for name, value in measure_peers(data, rows))


def measure_misleading_names(data: EmbeddedDataset, seed: int) -> Metrics:
    rows, class_count = data.sample_labeled_rows(1, seed), len(data.classes)
    variants = {
        "a, b, c": [chr(97 + index % 26) * (1 + index // 26) for index in range(class_count)],
        "class 1, class 2": [f"class {index + 1}" for index in range(class_count)],
        "rotated by one": np.roll(data.classes, 1).tolist(),
    } | ({"German": GERMAN_NAMES[data.name].split(",")} if data.name in GERMAN_NAMES else {})
    baseline = data.compute_accuracy(data.fit_classifier(rows, class_name_embeddings=None))
    for title, names in variants.items():
        embeddings = data.backbones.embed_class_names(names)
        classifier = data.fit_classifier(rows, class_name_embeddings=embeddings)
        yield f"gain, {title}", data.compute_accuracy(classifier) - baseline


def measure_imbalanced_pools(data: EmbeddedDataset, seed: int) -> Metrics:
    generator, rows = np.random.default_rng(seed), data.sample_labeled_rows(1, seed)
    unlabeled = np.setdiff1d(range(len(data.pool)), rows)
    order = generator.permutation(len(data.classes))
    members = [generator.permutation(unlabeled[data.pool_labels[unlabeled] == c]) for c in order]
    minority = generator.permutation(np.concatenate(members[1:]))[: len(members[0]) // 9]
    for title, kept in {
        "half of the classes absent": np.concatenate(members[: (len(order) + 1) // 2]),
        "one class at 90%": np.concatenate([members[0], minority]),
    }.items():
        classifier = data.select_pool(np.append(rows, kept)).fit_classifier(np.arange(len(rows)))
        baselines = classifier.fit_baselines(data.pool[rows], data.pool_labels[rows])
        accuracies = [
            np.mean(head(data.pool[kept])[0].argmax(axis=1) == data.pool_labels[kept])
            for head in (classifier.head_, *baselines)
        ]
        yield title, accuracies[0]
        yield f"{title}: labels alone", max(accuracies[1:])


def measure_unlabeled_classes(data: EmbeddedDataset, seed: int) -> Metrics:
    order = np.random.default_rng(seed).permutation(len(data.classes))
    for title, kept in {
        "one left out": order[1:],
        "half left out": order[: len(order) // 2],
    }.items():
        if len(kept) > 1:
            rows = data.sample_labeled_rows(1, seed)[kept]
            classifier = data.fit_classifier(rows, kept)
            probabilities, familiarity = classifier.head_(data.pool)
            is_known = np.isin(data.pool_labels, kept)
            yield f"{title}: theirs at 0.9", np.mean(probabilities[~is_known].max(axis=1) >= 0.9)
            yield f"{title}: theirs unfamiliar", np.mean(familiarity[~is_known] < 0.5)
            yield f"{title}: the rest unfamiliar", np.mean(familiarity[is_known] < 0.5)


def measure_duplicates(data: EmbeddedDataset, seed: int) -> Metrics:
    representatives, labels = data.index.representative_rows, data.pool_labels
    is_duplicate = representatives != data.index.sampled_rows
    yield "of the pool", is_duplicate.mean()
    if is_duplicate.any():
        yield "in their group's class", np.mean((labels[representatives] == labels)[is_duplicate])
    generator, copies = np.random.default_rng(seed), []
    for row in generator.choice(len(data.pool), 4, replace=False):
        image = Image.open(data.pool_sources[row]).convert("RGB")
        margin = max(2, image.width // 32)
        padded = Image.fromarray(np.pad(image, [(margin,) * 2] * 2 + [(0, 0)], "reflect"))
        for left, top in generator.integers(0, 2 * margin + 1, (10, 2)).tolist():
            shifted = padded.crop((left, top, left + image.width, top + image.height))
            copies.append(ImageEnhance.Brightness(shifted).enhance(generator.uniform(0.85, 1.15)))
    embeddings = data.backbones.embedder(data.backbones.modality.list_items(copies))[0].array
    points = data.index.project(np.concatenate([data.pool, embeddings]))
    is_grouped = DuplicateDetector(points, Hyperparameters()).find_representatives() != np.arange(
        len(points)
    )
    yield "shifted copies grouped", np.mean(is_grouped[len(data.pool) :])


def measure_ablations(data: EmbeddedDataset, seed: int) -> Metrics:
    def measure_variant(hyperparameters: Hyperparameters) -> dict[str, float]:
        estimator = clone(data.estimator).set_params(hyperparameters=hyperparameters)
        variant = dataclasses.replace(data, estimator=estimator)
        imbalanced = [x for name, x in measure_imbalanced_pools(variant, seed) if ":" not in name]
        return dict(measure_accuracy(variant, seed)) | {"imbalanced": float(np.mean(imbalanced))}

    full = measure_variant(Hyperparameters())
    for part, hyperparameters in ABLATIONS.items():
        ablated = measure_variant(hyperparameters)
        yield from ((f"{part} earns, {case}", full[case] - ablated[case]) for case in full)


PARTS = {
    "accuracy": measure_accuracy,
    "baselines": measure_baselines,
    "names": measure_misleading_names,
    "imbalanced": measure_imbalanced_pools,
    "unlabeled_classes": measure_unlabeled_classes,
    "duplicates": measure_duplicates,
    "ablations": measure_ablations,
}


def measure_set(path: Path, options: argparse.Namespace) -> dict[tuple[str, str], list[float]]:
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "The number of unique classes")
    data, percentages = EmbeddedDataset.load(path, options), defaultdict(list)
    for part in options.parts:
        for seed in options.seeds:
            for name, value in PARTS[part](data, seed):
                percentages[part, name].append(100 * float(value))
    return percentages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    EmbeddedDataset.add_arguments(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["accuracy"])
    parser.add_argument("--each_seed", action="store_true", help="also print every seed's value")
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    results = list(map_on_cores(measure_set, [(path, options) for path in options.sets]))
    print(
        f"{describe_hardware()}\n| | Mean | All runs |",
        *(f"{path.stem} |" for path in options.sets),
    )
    for key in dict.fromkeys(key for result in results for key in result):
        values = [result[key] for result in results if key in result]
        means = np.mean(list(map(np.mean, values))), np.mean(np.concatenate(values))
        print(f"| {key[1]} | {means[0]:.1f} | {means[1]:.1f} |", end="")
        for result in results:
            seeds = f" ({', '.join(f'{x:.1f}' for x in result.get(key, ()))})" * options.each_seed
            print(f" {np.mean(result[key]):.1f}{seeds} |" if key in result else " |", end="")
        print()


if __name__ == "__main__":
    main()
