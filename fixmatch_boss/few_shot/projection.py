"""Dimensionality reduction: PCA of each backbone's embedding, and whitening."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, eigh

from fixmatch_boss.few_shot.neighbors import EPSILON, normalize_rows

# For each backbone, the widths of its pooled output and then of any intermediate features.
Layout = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Projection:
    """An affine map from embeddings to principal components."""

    mean: np.ndarray  # (width,)
    matrix: np.ndarray  # (width, component_count)
    backbone_indices: np.ndarray  # (component_count,): the backbone of each component

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the principal components of (item_count, width) `embeddings`, at unit length."""
        return normalize_rows(self.compute_components(embeddings))

    def compute_components(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the principal components of (item_count, width) `embeddings`."""
        return embeddings @ self.matrix - self.mean @ self.matrix


def fit_projection(
    embeddings: np.ndarray, layout: Layout, dimensions: int, intermediate_weight: float
) -> Projection:
    """Fit a PCA to each backbone, after scaling each block to a variance of weight²·width.

    Parameters
    ----------
    embeddings : array of shape (item_count, width)
    layout : Layout
    dimensions : int
        The number of components to keep per backbone.
    intermediate_weight : float
        The weight of intermediate features. A pooled output has weight 1.
    """
    mean, matrices = embeddings.mean(axis=0), []
    boundaries = np.cumsum(list(map(sum, layout)))[:-1]
    for widths, centered in zip(layout, np.hsplit(embeddings - mean, boundaries), strict=True):
        weights = np.array([1, *[intermediate_weight] * len(widths[1:])]) * np.sqrt(widths)
        column_variances = np.einsum("ij,ij->j", centered, centered) / len(centered)
        block_variances = np.add.reduceat(column_variances, np.cumsum([0, *widths[:-1]]))
        scales = np.repeat(weights / np.sqrt(block_variances).clip(EPSILON), widths).astype("f")
        matrices.append(scales[:, None] * _fit_pca(centered * scales, dimensions)[1])
    backbone_indices = np.repeat(np.arange(len(layout)), [matrix.shape[1] for matrix in matrices])
    return Projection(mean, block_diag(*matrices), backbone_indices)


def fit_whitening(points: np.ndarray, dimensions: int, power: float, floor: float) -> np.ndarray:
    """Return the matrix that divides each principal component by a power of its deviation.

    Parameters
    ----------
    points : array of shape (point_count, width)
    dimensions : int
        The number of components to keep.
    power : float
        0 is plain PCA, and 1 is full whitening.
    floor : float
        This fraction of the mean variance is added to each variance.
    """
    variances, axes = _fit_pca(points - points.mean(axis=0), dimensions)
    return axes / (variances + floor * variances.mean() + EPSILON) ** (power / 2)


def _fit_pca(centered: np.ndarray, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest variances in ascending order, and their axes as columns."""
    variances, axes = eigh(centered.T @ centered / len(centered), driver="evd")
    kept = slice(-min(dimensions, len(centered)), None)
    return variances[kept].clip(0), axes[:, kept]
