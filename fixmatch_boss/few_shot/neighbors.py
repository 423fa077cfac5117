"""Exact nearest-neighbor search, and two helpers for the arrays that the learner works on."""

import numpy as np

from libml.io.threads import map_prefetched, split_range

EPSILON = 1e-9  # guards divisions and logarithms
_MAX_DISTANCES_PER_CHUNK = 8_000_000  # bounds memory


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale the vectors along the last axis of `rows` to unit length. Zero vectors stay zero."""
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(EPSILON)


def encode_one_hot(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the float32 (len(labels), class_count) one-hot encoding of integer `labels`."""
    return (labels[:, None] == np.arange(class_count)).astype(np.float32)


def compute_dot_products(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return `points @ centroids.T` in column-major order: NumPy reduces short rows slowly."""
    return (centroids @ points.T).T


def find_nearest_neighbors(
    points: np.ndarray, neighbor_count: int, queries: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Find the nearest points to each query, nearest first.

    Parameters
    ----------
    points : array of shape (point_count, width)
    neighbor_count : int
        Reduced to the number of points that are available.
    queries : array of shape (query_count, width), optional
        By default each point is a query, and is excluded from its own neighbors.

    Returns
    -------
    indices, squared_distances : arrays of shape (query_count, neighbor_count)
    """
    excludes_self = queries is None
    query_points = points if queries is None else queries
    neighbor_count = min(neighbor_count, len(points) - excludes_self)
    half_squared_norms = np.einsum("ij,ij->i", points, points) / 2

    def search_chunk(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        chunk = query_points[rows]
        sort_keys = chunk @ points.T
        np.subtract(half_squared_norms, sort_keys, out=sort_keys)
        if excludes_self:
            np.fill_diagonal(sort_keys[:, rows], np.inf)
        indices = np.argpartition(sort_keys, neighbor_count - 1, axis=1)[:, :neighbor_count]
        distances = 2 * np.take_along_axis(sort_keys, indices, 1) + (chunk**2).sum(1)[:, None]
        order = np.argsort(distances, axis=1, kind="stable")
        distances = np.take_along_axis(distances, order, 1).clip(0)
        return np.take_along_axis(indices, order, 1), distances

    chunks = split_range(len(query_points), max(1, _MAX_DISTANCES_PER_CHUNK // len(points)))
    indices, distances = zip(*map_prefetched(search_chunk, chunks, max_threads=2), strict=True)
    return np.concatenate(indices), np.concatenate(distances)
