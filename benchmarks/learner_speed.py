"""The learner's speed on synthetic embeddings, and its neighbor search and k-means beside
scikit-learn's.
"""

import time

import numpy as np
from common import describe_hardware, measure_median_seconds
from sklearn.cluster import KMeans
from sklearn.neighbors import NearestNeighbors

from fixmatch_boss import FewLabelClassifier
from fixmatch_boss.few_shot.kmeans import fit_kmeans
from fixmatch_boss.few_shot.neighbors import find_nearest_neighbors


def make_overlapping_classes(
    count: int, class_count: int, width: int = 1152
) -> tuple[np.ndarray, np.ndarray]:
    generator, truth = np.random.default_rng(0), np.arange(count) % class_count
    latent = generator.normal(size=(class_count, 48))[truth] + generator.normal(0, 1.3, (count, 48))
    noise = generator.normal(0, 4, (count, width))
    return (latent @ generator.normal(size=(48, width)) + noise).astype("f"), truth


def time_fits(class_count: int, refit_count: int) -> FewLabelClassifier:
    embeddings, truth = make_overlapping_classes(10_000, class_count)
    labels, start = np.where(np.arange(len(truth)) < class_count, truth, -1), time.perf_counter()
    model = FewLabelClassifier().fit(embeddings, labels)
    accuracy = np.mean(model.transduction_ == truth)
    print(f"{class_count} classes: {time.perf_counter() - start:.1f} s, accuracy {accuracy:.1%}")

    def refit_with_next_label() -> None:
        row = np.argmax(labels < 0)
        labels[row] = truth[row]
        model.fit(embeddings, labels, model.index_)

    if refit_count:
        seconds = measure_median_seconds(refit_with_next_label, refit_count, 0)
        print(f"  after one more label: {seconds:.2f} s")
    return model


def main() -> None:
    print(describe_hardware())
    points = time_fits(20, 7).index_.whitened_points
    time_fits(1000, 0)
    pairs = {
        "15 neighbors": (
            lambda: find_nearest_neighbors(points, 15),
            lambda: NearestNeighbors(n_neighbors=15, algorithm="brute").fit(points).kneighbors(),
        ),
        "k-means, 60 clusters": (
            lambda: fit_kmeans(points, 60, 0),
            lambda: KMeans(60, max_iter=15, random_state=0).fit(points),
        ),
    }
    for name, pair in pairs.items():
        seconds = [measure_median_seconds(action, 3, 1) for action in pair]
        print(f"{name}: ours {seconds[0]:.2f} s, scikit-learn {seconds[1]:.2f} s")


if __name__ == "__main__":
    main()
