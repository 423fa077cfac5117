"""Active learning: which items of the pool to label next."""

import functools
from dataclasses import dataclass

import numpy as np

from fixmatch_boss.few_shot.graph import NeighborGraph
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.kmeans import compute_assignments, fit_kmeans
from fixmatch_boss.few_shot.neighbors import encode_one_hot, find_nearest_neighbors, normalize_rows

NODES_PER_CANDIDATE = 6  # the proposal and its alternatives
_MIN_NODES_TO_CLUSTER = 4
_SPECTRAL_REGULARIZER = 0.003  # small, so that only well-separated clusters count
_TOTAL_KMEANS_CLUSTERS = 100  # over all restarts, which bounds the time
# Soft k-means steps that even out the cluster sizes, so that no cluster spans two common classes.
_BALANCING_ITERATIONS, _BALANCING_STRENGTH, _INVERSE_TEMPERATURE = 10, 0.5, 10
_COVERAGE_NEIGHBOR_COUNT = 40  # the kernel of uncertainty herding is truncated to these


@dataclass(frozen=True)
class Candidate:
    """An item that is proposed for labeling."""

    nodes: np.ndarray  # node indices: the proposal, then its alternatives
    cluster_size: int  # the number of nodes that it represents


def select_typical_items(index: PoolIndex, count: int, seed: int) -> list[Candidate]:
    """Select the most typical nodes of `count` clusters of `index`, the largest cluster first."""
    points = index.whitened_points
    if len(points) <= count or len(points) < _MIN_NODES_TO_CLUSTER:
        return [Candidate(np.array([node]), 1) for node in range(min(count, len(points)))]
    assignments = _cluster_nodes(index, count, seed)
    clusters = [np.flatnonzero(assignments == cluster) for cluster in np.unique(assignments)]
    while len(clusters) < count:  # k-means may leave a cluster empty
        largest = clusters.pop(int(np.argmax(list(map(len, clusters)))))
        clusters += np.array_split(largest, 2)
    candidates = []
    for members in sorted(clusters, key=len, reverse=True):
        order = np.argsort(-points[members] @ points[members].mean(axis=0))
        candidates.append(Candidate(members[order[:NODES_PER_CANDIDATE]], len(members)))
    return candidates


def select_next_items(
    index: PoolIndex,
    class_count: int,
    labeled_embeddings: np.ndarray,
    probabilities: np.ndarray | None,
    count: int,
    excluded: np.ndarray | None = None,
) -> list[Candidate]:
    """Select the next nodes to label.

    Until there are `class_count` labels, these are typical nodes of clusters that have no label.
    The rest are selected by uncertainty herding.

    Parameters
    ----------
    index : PoolIndex
    class_count : int
    labeled_embeddings : array of shape (label_count, width)
    probabilities : array of shape (len(index), class_count), or None before the first fit
    count : int
        The maximum number of candidates.
    excluded : boolean array of shape (len(index),), optional
        Nodes that must not be proposed.
    """
    excluded = np.zeros(len(index), bool) if excluded is None else excluded.copy()
    labeled_points = index.project(labeled_embeddings)
    excluded[index.find_nearest_nodes(labeled_points)] = True
    missing_count = class_count - len(labeled_points)
    typical = _select_initial_items(index, class_count) if missing_count > 0 else []
    typical = [candidate for candidate in typical if not excluded[candidate.nodes].any()]
    typical = typical[: min(count, missing_count)]
    typical_nodes = [candidate.nodes[0] for candidate in typical]
    excluded[typical_nodes] = True
    covered = np.vstack([index.whiten_points(labeled_points), index.whitened_points[typical_nodes]])
    uncertainty = np.ones(len(index))
    if probabilities is not None:
        second_highest, highest = np.partition(probabilities, -2, axis=1)[:, -2:].T
        uncertainty = 1 - highest + second_highest
    return typical + _herd_uncertainty(index, covered, uncertainty, count - len(typical), excluded)


@functools.lru_cache(maxsize=1)
def _select_initial_items(index: PoolIndex, class_count: int) -> list[Candidate]:
    return select_typical_items(index, class_count, index.seed)


@functools.lru_cache(maxsize=1)
def _find_neighborhoods(index: PoolIndex) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's nearest nodes, itself first, and their cosine similarities."""
    points = index.whitened_points
    neighbors, squared_distances = find_nearest_neighbors(points, _COVERAGE_NEIGHBOR_COUNT, points)
    return neighbors, 1 - squared_distances / 2


def _herd_uncertainty(
    index: PoolIndex, covered: np.ndarray, uncertainty: np.ndarray, count: int, excluded: np.ndarray
) -> list[Candidate]:
    """Greedily maximize the uncertainty-weighted coverage of the pool (Bae et al., 2025)."""
    points, (neighbors, similarities) = index.whitened_points, _find_neighborhoods(index)
    coverage, candidates = np.zeros(len(index)), []
    if len(covered):
        coverage = (1 - find_nearest_neighbors(covered, 1, points)[1][:, 0] / 2).clip(0)
    for _ in range(min(count, int(np.sum(~excluded)))):
        improvements = (similarities.clip(0) ** 2 - coverage[neighbors] ** 2).clip(0)
        gains = np.sum(improvements * uncertainty[neighbors], axis=1)
        best = int(np.where(excluded, -1, gains).argmax())
        new_coverage, excluded[best] = points @ points[best], True
        alternatives = neighbors[best][~excluded[neighbors[best]]][: NODES_PER_CANDIDATE - 1]
        cluster_size = int(np.sum(new_coverage > coverage))
        candidates.append(Candidate(np.array([best, *alternatives]), cluster_size))
        coverage = np.maximum(coverage, new_coverage)
    return candidates


def _cluster_nodes(index: PoolIndex, cluster_count: int, seed: int) -> np.ndarray:
    """Return each node's cluster index, by spectral clustering with partly balanced sizes."""
    graph = NeighborGraph(index.whitened_points, cluster_count, index.hyperparameters)
    features = graph.embed_nodes(_SPECTRAL_REGULARIZER)
    restarts = max(1, _TOTAL_KMEANS_CLUSTERS // cluster_count)
    clusters = fit_kmeans(features, cluster_count, seed, restarts)
    assignments = encode_one_hot(clusters, clusters.max() + 1)
    uniform = np.full(assignments.shape[1], 1 / assignments.shape[1])
    for _ in range(_BALANCING_ITERATIONS):
        logits = _INVERSE_TEMPERATURE * features @ normalize_rows(assignments.T @ features).T
        assignments = compute_assignments(logits, uniform, _BALANCING_STRENGTH)
    return assignments.argmax(axis=1)
