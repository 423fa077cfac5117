"""Spherical k-means, and soft assignments with constrained cluster sizes."""

import numpy as np

from fixmatch_boss.few_shot.neighbors import EPSILON, encode_one_hot, normalize_rows

# Convergence limits, and bounds that keep float32 clear of subnormal numbers.
_MAX_SINKHORN_ITERATIONS, _SINKHORN_TOLERANCE = 30, 0.01
_KMEANS_ITERATIONS, _KMEANS_SEEDING_TRIALS = 15, 8
_MIN_LOGIT, _MIN_SCALING = -30, 1e-20


def compute_assignments(
    logits: np.ndarray, proportions: np.ndarray | None = None, balancing_strength: float = 1
) -> np.ndarray:
    """Compute a softmax whose column means are scaled toward `proportions` (Cuturi, 2013).

    Parameters
    ----------
    logits : array of shape (item_count, class_count)
    proportions : array of shape (class_count,), optional
        Without it, this is a plain softmax.
    balancing_strength : float
        1 matches `proportions` by Sinkhorn's algorithm, and 0 leaves the softmax unchanged.

    Returns
    -------
    float32 array of shape (item_count, class_count), whose rows sum to 1
    """
    odds = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), _MIN_LOGIT))
    if proportions is not None and balancing_strength:
        scaling, target_sizes = np.ones(len(proportions), odds.dtype), proportions * len(odds)
        for _ in range(_MAX_SINKHORN_ITERATIONS):
            previous, sizes = scaling, (1 / (odds @ scaling)) @ odds
            scaling = ((target_sizes + EPSILON) / sizes.astype(float)) ** balancing_strength
            scaling = (scaling / scaling.max()).astype(odds.dtype).clip(_MIN_SCALING)
            if np.abs(np.log(scaling / previous)).max() < _SINKHORN_TOLERANCE:
                break
        odds *= scaling
    return (odds / odds.sum(axis=1, keepdims=True)).astype(np.float32, copy=False)


def fit_kmeans(points: np.ndarray, cluster_count: int, seed: int, restarts: int = 1) -> np.ndarray:
    """Cluster unit vectors by spherical k-means, from greedy k-means++ seeds.

    Parameters
    ----------
    points : array of shape (point_count, width)
    cluster_count, seed, restarts : int

    Returns
    -------
    array of shape (point_count,): consecutive cluster indices. Empty clusters are dropped.
    """
    generator, results = np.random.default_rng(seed), []
    for _ in range(restarts):
        seed_rows = [generator.integers(len(points))]
        distances = 1 - points @ points[seed_rows[0]]
        for _ in range(min(cluster_count, len(points)) - 1):
            odds = distances.clip(EPSILON).astype(float)
            trials = generator.choice(len(points), _KMEANS_SEEDING_TRIALS, p=odds / odds.sum())
            trial_distances = np.minimum(distances, 1 - points[trials] @ points.T)
            best = trial_distances.sum(axis=1).argmin()
            seed_rows.append(trials[best])
            distances = trial_distances[best]
        centroids = points[seed_rows]
        for _ in range(_KMEANS_ITERATIONS):
            clusters = (points @ centroids.T).argmax(axis=1)
            sums = encode_one_hot(clusters, len(centroids)).T @ points
            centroids = normalize_rows(sums)
        results.append((np.linalg.norm(sums, axis=1).sum(), clusters))
    return np.unique(max(results, key=lambda result: result[0])[1], return_inverse=True)[1]
