"""Detecting drift: a group of items in a batch that the training pool has few of.

This is a nearest-neighbor two-sample test (Schilling, 1986), restricted to its most extreme
neighborhoods. If the batch and the pool come from one distribution, which of the two an item
belongs to is exchangeable, so permuting that gives an exact p-value.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from libml.models.ops import NUMPY

MAX_SAMPLE_SIZE = 1000  # of the pool and of the batch; the test is quadratic in it
MIN_SAMPLE_SIZE = 30  # fewer items cannot form a group
_NEIGHBOR_COUNT = 10  # 8 to 20 were equally powerful on the tuning sets
_EXTREME_FRACTION = 0.1  # of the batch: the size of the group that is looked for
_PERMUTATION_COUNT, _SIGNIFICANCE = 499, 0.03
_EXAMPLE_COUNT = 5


@dataclass(frozen=True)
class Drift:
    """A group that is more common in a batch than in the training pool."""

    p_value: float
    example_rows: list[int]  # typical items of the group, as rows of the batch


def detect_drift(pool: np.ndarray, batch: np.ndarray) -> Drift | None:
    """Return the drift of `batch` from `pool`, or None if there is no significant one.

    Parameters
    ----------
    pool, batch : float arrays, shapes (pool_size, width) and (batch_size, width)
        Embeddings of distinct items, none of which is in both.
    """
    if min(len(pool), len(batch)) < MIN_SAMPLE_SIZE:
        return None
    points = np.vstack([pool, batch], dtype=np.float32)
    points = NUMPY.l2_normalize((points - points.mean(axis=0)) / (points.std(axis=0) + 1e-9))
    is_batch = np.arange(len(points)) >= len(pool)
    generator = np.random.default_rng(0)
    permutations = (generator.permutation(is_batch) for _ in range(_PERMUTATION_COUNT))
    assignments = np.array([is_batch, *permutations], np.float32).T
    walk = _build_random_walk(points)
    batch_densities = walk @ assignments
    extreme_count = max(_EXAMPLE_COUNT, round(_EXTREME_FRACTION * len(batch)))
    extremes = np.partition(batch_densities * assignments, -extreme_count, axis=0)[-extreme_count:]
    statistics = extremes.sum(axis=0)
    p_value = float(np.mean(statistics >= statistics[0]))
    if p_value > _SIGNIFICANCE:
        return None
    # A second step averages out the chance neighborhoods that any batch has.
    smoothed = (walk @ batch_densities[:, 0])[is_batch]
    examples = np.argsort(-smoothed, kind="stable")[:_EXAMPLE_COUNT]
    return Drift(p_value, examples.tolist())


def _build_random_walk(points: np.ndarray) -> Any:
    """Return the sparse transition matrix of the symmetrized nearest-neighbor graph."""
    from scipy import sparse  # slow to import, and predicting a few items never needs it

    distances = -points @ points.T
    np.fill_diagonal(distances, np.inf)
    neighbors = np.argpartition(distances, _NEIGHBOR_COUNT, axis=1)[:, :_NEIGHBOR_COUNT]
    row_starts = np.arange(len(points) + 1) * _NEIGHBOR_COUNT
    edges = np.ones(neighbors.size, np.float32), neighbors.ravel(), row_starts
    graph = sparse.csr_array(edges, distances.shape)
    graph = graph + graph.T
    return sparse.diags_array(1 / graph.sum(axis=1)) @ graph
