"""Near-duplicate detection, such as the frames of a burst.

Distinct items of one class agree along a few high-variance axes. Only copies of one item also agree
along the many low-variance axes, so the cosine after whitening separates the two cases (Jégou and
Chum, 2012).
"""

import numpy as np

from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.neighbors import normalize_rows
from fixmatch_boss.few_shot.projection import fit_whitening
from libml.io.threads import split_range

_MAX_WHITENING_ROWS, _CHUNK_SIZE = 3000, 1000  # bound time and memory


class DuplicateDetector:
    """Finds near-duplicates among, and of, unit-length `points` of shape (point_count, width)."""

    def __init__(self, points: np.ndarray, hyperparameters: Hyperparameters) -> None:
        self._max_distance = hyperparameters.duplicate_distance
        # Whitening on every frame would amplify the differences within long bursts.
        sample = points[:: len(points) // _MAX_WHITENING_ROWS + 1]
        distinct = sample[np.unique(self._group_points(sample, sample, self._max_distance))]
        if len(distinct) < hyperparameters.min_duplicate_groups:
            distinct = sample
        self._mean = distinct.mean(axis=0)
        self._whitening = fit_whitening(
            distinct, max(1, len(distinct) - 1), 1, hyperparameters.variance_floor
        )
        self._points, self._whitened_points = points, self._whiten_points(points)
        # In fewer dimensions, distinct items are closer by chance, so the threshold shrinks.
        rank_fraction = min(1, self._whitening.shape[1] / hyperparameters.pca_dimensions)
        self._max_whitened_distance = hyperparameters.duplicate_whitened_distance * rank_fraction**2

    def find_representatives(self) -> np.ndarray:
        """Return for each point the index of the first point that it duplicates, or its own."""
        return self._group_points(self._points, self._whitened_points, self._max_whitened_distance)

    def has_duplicate(self, queries: np.ndarray) -> np.ndarray:
        """Return whether each of the (query_count, width) `queries` duplicates a point."""
        whitened_similarities = self._whiten_points(queries) @ self._whitened_points.T
        similarities = np.sum(queries * self._points[whitened_similarities.argmax(axis=1)], axis=1)
        is_close = whitened_similarities.max(axis=1) >= 1 - self._max_whitened_distance
        return is_close & (similarities >= 1 - self._max_distance)

    def _whiten_points(self, points: np.ndarray) -> np.ndarray:
        return normalize_rows((points - self._mean) @ self._whitening)

    def _group_points(
        self, points: np.ndarray, whitened: np.ndarray, max_whitened_distance: float
    ) -> np.ndarray:
        """Points are compared with representatives only, so that groups do not form by chaining."""
        representatives = np.arange(len(points))
        for rows in split_range(len(points), _CHUNK_SIZE):
            is_close = whitened[rows] @ whitened[: rows.stop].T >= 1 - max_whitened_distance
            for row in rows.start + np.flatnonzero(is_close.sum(axis=1) > 1):
                earlier = np.flatnonzero(is_close[row - rows.start, :row])
                earlier = earlier[representatives[earlier] == earlier]
                matches = earlier[points[earlier] @ points[row] >= 1 - self._max_distance]
                representatives[row] = matches[0] if len(matches) else row
        return representatives
