"""The k-nearest-neighbor graph of the pool, and its spectral embedding."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import eigsh

from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.neighbors import find_nearest_neighbors, normalize_rows

# The spectrum is truncated at two eigenvectors per cluster, within these bounds, to save time.
_MIN_EIGENVECTORS, MAX_EIGENVECTORS = 60, 400
_EIGENSOLVER_TOLERANCE = 1e-3
_MIN_NODES_PER_SPARSE_EIGENVECTOR = 6  # below this, the dense eigensolver is faster


class NeighborGraph:
    """A symmetric k-NN graph. An edge's weight is the squared number of shared neighbors.

    Parameters
    ----------
    points : array of shape (node_count, width)
    cluster_count : int
        The expected number of clusters. It scales the neighbor and eigenvector counts.
    hyperparameters : Hyperparameters
    """

    def __init__(
        self, points: np.ndarray, cluster_count: int, hyperparameters: Hyperparameters
    ) -> None:
        node_count = len(points)
        # More neighbors than half of a cluster would link the clusters to each other.
        neighbor_count = np.clip(node_count // cluster_count // 2, 2, hyperparameters.max_neighbors)
        self.neighbors = find_nearest_neighbors(points, int(neighbor_count))[0]
        row_starts = np.arange(node_count + 1) * self.neighbors.shape[1]
        shape = node_count, node_count
        directed = sparse.csr_array(
            (np.ones(self.neighbors.size, "f"), self.neighbors.ravel(), row_starts), shape
        )
        adjacency = directed + directed.T
        self._transition_matrix = sparse.diags_array(1 / adjacency.sum(1)) @ adjacency
        neighborhoods = directed + sparse.eye_array(node_count, dtype="f")
        sources, targets = adjacency.nonzero()
        shared_counts = neighborhoods[sources].multiply(neighborhoods[targets]).sum(1)
        self._weights = sparse.csr_array((shared_counts**2, (sources, targets)), shape)
        requested_count = max(2 * cluster_count, _MIN_EIGENVECTORS)
        self._eigenvector_count = min(requested_count, MAX_EIGENVECTORS, max(2, node_count // 2))

    def smooth_values(self, values: np.ndarray) -> np.ndarray:
        """Average `values`, of shape (node_count, width), over two steps of a random walk."""
        return np.asfortranarray(self._transition_matrix @ (self._transition_matrix @ values))

    def embed_nodes(self, regularizer: float) -> np.ndarray:
        """Return unit-length features of the kernel (L + regularizer·I)⁻¹, one row per node.

        L is the normalized Laplacian (Smola and Kondor, 2003). A small `regularizer` keeps only
        well-separated clusters, and a larger one also keeps the structure within them.
        """
        eigenvalues, eigenvectors = self._spectrum
        return normalize_rows(eigenvectors / np.sqrt(eigenvalues + regularizer)).astype("f")

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest eigenpairs of the normalized Laplacian, without the trivial eigenvector."""
        root_degrees, count = np.sqrt(self._weights.sum(1).astype(float)), self._eigenvector_count
        scaling = sparse.diags_array(1 / root_degrees)
        matrix = scaling @ self._weights @ scaling
        if len(root_degrees) <= _MIN_NODES_PER_SPARSE_EIGENVECTOR * count:
            values, vectors = (part[..., -count:] for part in np.linalg.eigh(matrix.toarray()))
        else:
            start = np.random.default_rng(0).normal(size=len(root_degrees))
            values, vectors = eigsh(matrix, count, which="LA", tol=_EIGENSOLVER_TOLERANCE, v0=start)
        # Projected out, not dropped: in a disconnected graph it is no single column.
        trivial = normalize_rows(root_degrees)
        vectors = vectors - np.outer(trivial, trivial @ vectors)
        return (1 - values[::-1]).clip(0), vectors[:, ::-1]
