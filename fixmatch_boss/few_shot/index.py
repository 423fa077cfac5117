"""The pool index: everything that needs no labels. It is built once and serves every fit."""

from functools import cached_property

import numpy as np

from fixmatch_boss.few_shot.duplicates import DuplicateDetector
from fixmatch_boss.few_shot.graph import MAX_EIGENVECTORS, NeighborGraph
from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.kmeans import fit_kmeans
from fixmatch_boss.few_shot.neighbors import encode_one_hot, find_nearest_neighbors, normalize_rows
from fixmatch_boss.few_shot.projection import Layout, fit_projection, fit_whitening

# These bound time and memory: a random sample represents a larger pool.
MAX_SAMPLE_SIZE = 20_000
_MAX_NODES, _MAX_NODES_PER_CLASS = 4096, 50  # the larger of the two limits applies
_MAX_DENSITY_QUERIES = 500


def sample_rows(count: int, seed: int) -> np.ndarray:
    """Return the sorted indices of a random sample of at most MAX_SAMPLE_SIZE of `count` rows."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:MAX_SAMPLE_SIZE])


class PoolIndex:
    """The projection, near-duplicate groups and neighbor graph of a pool.

    A node is one representative of a group of near-duplicates. Use
    `FewLabelClassifier.build_index` to create an index.

    Parameters
    ----------
    embeddings : array of shape (item_count, width)
    class_count : int
        Only sets the scale of the graph: fits may have other numbers of classes.
    layout : Layout
    seed : int
    embedding_origin : array of shape (pooled_width,), or 0
        The mean pooled output of the first backbone over unrelated items.
    hyperparameters : Hyperparameters

    Attributes
    ----------
    rows : (node_count,) the row of `embeddings` of each node
    embeddings : (node_count, width)
    project : the `Projection` of embeddings to unit-length points
    components, points : (node_count, component_count), before and after scaling to unit length
    """

    def __init__(
        self,
        embeddings: np.ndarray,
        class_count: int,
        layout: Layout,
        seed: int,
        embedding_origin: np.ndarray | float,
        hyperparameters: Hyperparameters,
    ) -> None:
        self.class_count, self.seed, self.hyperparameters = class_count, seed, hyperparameters
        self.embedding_origin = embedding_origin + np.zeros(layout[0][0], np.float32)
        generator = np.random.default_rng(seed)
        max_nodes = max(_MAX_NODES, _MAX_NODES_PER_CLASS * class_count)
        self.sampled_rows = sample_rows(len(embeddings), seed)
        self.project = fit_projection(
            embeddings[generator.permutation(self.sampled_rows)[:max_nodes]],
            layout,
            max(hyperparameters.pca_dimensions, class_count // 2),
            hyperparameters.intermediate_feature_weight,
        )
        components = self.project.compute_components(embeddings[self.sampled_rows])
        self._duplicates = DuplicateDetector(normalize_rows(components), hyperparameters)
        self.representative_rows = self.sampled_rows[self._duplicates.find_representatives()]
        distinct_rows = np.unique(self.representative_rows)
        if len(distinct_rows) < 2:  # a graph needs two nodes
            distinct_rows = self.sampled_rows
        self.rows = np.sort(generator.permutation(distinct_rows)[:max_nodes])
        self.embeddings = embeddings[self.rows]
        self.components = components[np.searchsorted(self.sampled_rows, self.rows)]
        self.points = normalize_rows(self.components)

    def __len__(self) -> int:
        return len(self.rows)

    def count_near_duplicates(self, pool_size: int) -> int:
        """Count the sampled rows below `pool_size` that are near-duplicates of an earlier row."""
        is_duplicate = self.representative_rows != self.sampled_rows
        return int(np.sum(is_duplicate[self.sampled_rows < pool_size]))

    def has_near_duplicate(self, embeddings: np.ndarray) -> np.ndarray:
        """Return whether each row of (item_count, width) `embeddings` duplicates a pool item."""
        return self._duplicates.has_duplicate(self.project(embeddings))

    def find_nearest_nodes(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest node to each of the (point_count, component_count) `points`."""
        if not len(points):
            return np.arange(0)
        return find_nearest_neighbors(self.points, 1, points)[0][:, 0]

    def whiten_points(self, points: np.ndarray) -> np.ndarray:
        """Map (point_count, component_count) `points` to the space of `whitened_points`."""
        return normalize_rows(points @ self._whitening)

    def normalize_pooled_output(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the first backbone's pooled output at unit length, not centered on the pool."""
        return normalize_rows(embeddings[:, : len(self.embedding_origin)] - self.embedding_origin)

    def compute_density_ranks(self, components: np.ndarray) -> np.ndarray:
        """Return per row of `components` the fraction of nodes with a smaller k-NN distance."""
        distances = self._compute_knn_distances(components)
        return np.searchsorted(self._pool_knn_distances, distances) / len(self._pool_knn_distances)

    @cached_property
    def whitened_points(self) -> np.ndarray:
        """The nodes' unit-length points after partial whitening."""
        return self.whiten_points(self.points)

    @cached_property
    def graph(self) -> NeighborGraph:
        """The neighbor graph of `whitened_points`."""
        return NeighborGraph(self.whitened_points, self.class_count, self.hyperparameters)

    @cached_property
    def spectral_features(self) -> np.ndarray:
        """The graph kernel's features. There are none if it has too few eigenvectors per class."""
        if 2 * self.class_count > min(MAX_EIGENVECTORS, len(self) // 2):
            return self.points[:, :0]
        parameters, backbone_indices = self.hyperparameters, self.project.backbone_indices
        graphs = [self.graph]
        if backbone_indices.any() and parameters.second_graph_weight != 1:
            # A second graph favors the last backbone, so that the two make different errors.
            is_last = backbone_indices == backbone_indices.max()
            points = self.points * np.where(is_last, parameters.second_graph_weight, 1).astype("f")
            whitened = normalize_rows(points @ self._fit_whitening(points))
            graphs.append(NeighborGraph(whitened, self.class_count, parameters))
        return normalize_rows(
            np.hstack([g.embed_nodes(parameters.spectral_regularizer) for g in graphs])
        )

    @cached_property
    def pooled_outputs(self) -> np.ndarray:
        """`normalize_pooled_output` of the nodes."""
        return self.normalize_pooled_output(self.embeddings)

    @cached_property
    def reference_embeddings(self) -> np.ndarray:
        """The unit-length mean pooled outputs of √node_count k-means clusters."""
        clusters = fit_kmeans(self.whitened_points, int(np.sqrt(len(self))), self.seed)
        return normalize_rows(encode_one_hot(clusters, clusters.max() + 1).T @ self.pooled_outputs)

    @cached_property
    def _whitening(self) -> np.ndarray:
        return self._fit_whitening(self.points)

    def _fit_whitening(self, points: np.ndarray) -> np.ndarray:
        """Only the stronger half of a backbone's dimensions is kept: whitening amplifies noise."""
        parameters = self.hyperparameters
        dimensions = max(parameters.pca_dimensions, self.class_count) // 2
        power, floor = parameters.whitening_power, parameters.variance_floor
        return fit_whitening(points, dimensions, power, floor)

    @cached_property
    def _pool_knn_distances(self) -> np.ndarray:
        queries = self.components[:: len(self) // _MAX_DENSITY_QUERIES + 1]
        return np.sort(self._compute_knn_distances(queries))

    def _compute_knn_distances(self, components: np.ndarray) -> np.ndarray:
        class_size = len(self) / self.class_count
        neighbor_count = max(2, int(self.hyperparameters.density_neighbor_fraction * class_size))
        return find_nearest_neighbors(self.components, neighbor_count, components)[1][:, -1]
