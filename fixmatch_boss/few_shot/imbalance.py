"""A test of whether the pool's classes are balanced, from the labeled items alone."""

import numpy as np
from scipy.special import expit

from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.neighbors import encode_one_hot, normalize_rows

_UNIFORM_MEAN, _UNIFORM_VARIANCE = 1 / 2, 1 / 12


def estimate_imbalance(
    index: PoolIndex, components: np.ndarray, labels: np.ndarray, hyperparameters: Hyperparameters
) -> float:
    """Return the probability that the pool is imbalanced.

    In a balanced pool, a labeled item's density rank is uniform. Items of rare or absent classes
    lie in sparse regions, which shifts the mean rank over the classes upward. So does the skew
    of the class sizes that the nearest labeled centroid predicts: their Rényi divergence from equal
    sizes. The result is the Gaussian likelihood ratio of `imbalance_rank_shift` against no shift.

    Parameters
    ----------
    index : PoolIndex
    components : array of shape (label_count, component_count), of the labeled items
    labels : array of shape (label_count,), of class indices
    hyperparameters : Hyperparameters
    """
    weights = 1 / np.bincount(labels)[labels]
    weights /= weights.sum()
    mean, class_count = (weights @ components).astype("f"), labels.max() + 1
    centroids = encode_one_hot(labels, class_count).T @ normalize_rows(components - mean)
    centroids = normalize_rows(centroids)
    predictions = (index.components @ centroids.T - centroids @ mean).argmax(axis=1)
    skew = np.log(class_count * np.sum((np.bincount(predictions) / len(predictions)) ** 2))
    observed_shift = weights @ index.compute_density_ranks(components) - _UNIFORM_MEAN
    observed_shift += hyperparameters.imbalance_skew_weight * skew
    shift, variance = hyperparameters.imbalance_rank_shift, _UNIFORM_VARIANCE * weights @ weights
    return float(expit(shift * (observed_shift - shift / 2) / variance))
