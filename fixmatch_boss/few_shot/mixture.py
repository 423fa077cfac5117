"""Semi-supervised EM for a mixture with one von Mises-Fisher component per class.

Each iteration fits the components to the current probabilities, and then sets

    log P(class | node) = supervised logit + pool_weight·log-likelihood + class size term

Labeled nodes are clamped to their labels, and the result is smoothed over the neighbor graph. The
likelihood has two factors: the whitened points and the graph's spectral features, both of unit
length. The second follows clusters that are not convex.
"""

from dataclasses import dataclass

import numpy as np

from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.kmeans import compute_assignments
from fixmatch_boss.few_shot.neighbors import EPSILON, compute_dot_products, normalize_rows


@dataclass(frozen=True)
class ClassSizePrior:
    """What is known about the class proportions of the pool."""

    proportions: np.ndarray | None  # the user's, which are enforced
    balance: bool  # whether the classes may be assumed to be balanced
    imbalance: float  # the probability that they are not


def fit_mixture(
    index: PoolIndex,
    supervised_logits: np.ndarray,
    labeled_nodes: np.ndarray,
    one_hot_labels: np.ndarray,
    size_prior: ClassSizePrior,
    pool_weight: float,
    hyperparameters: Hyperparameters,
) -> np.ndarray:
    """Return the class probabilities of the nodes, of shape (node_count, class_count).

    Parameters
    ----------
    index : PoolIndex
    supervised_logits : array of shape (node_count, class_count)
    labeled_nodes : array of shape (label_count,), of node indices
    one_hot_labels : array of shape (label_count, class_count)
    size_prior : ClassSizePrior
    pool_weight : float from 0 to 1
        The weight of the likelihood, the smoothing and the balancing, beside the labels.
    hyperparameters : Hyperparameters
    """
    supervised_logits = np.asfortranarray(
        hyperparameters.supervision_weight * supervised_logits, np.float32
    )
    uniform = np.full(supervised_logits.shape[1], 1 / supervised_logits.shape[1], np.float32)
    size_weight, imbalance = hyperparameters.class_size_weight, size_prior.imbalance

    # In an imbalanced pool, the clusters are parts of the dominant class.
    concentration = hyperparameters.concentration * (1 - imbalance)

    def assign_nodes(logits: np.ndarray, proportions: np.ndarray) -> np.ndarray:
        if size_prior.proportions is not None:
            return compute_assignments(logits, size_prior.proportions)
        # An imbalanced pool shifts toward its own proportions (Saerens et al., 2002), and a
        # balanced one toward equal proportions.
        prior_shift = size_weight * imbalance * np.log(proportions + EPSILON)
        balancing = size_weight * (1 - imbalance) * pool_weight * size_prior.balance
        return compute_assignments(logits + prior_shift, uniform, balancing)

    probabilities = assign_nodes(supervised_logits, uniform)
    for _ in range(hyperparameters.em_iterations):
        probabilities[labeled_nodes] = one_hot_labels
        cosines = _compute_cosines(index.spectral_features, probabilities)
        cosines += _compute_cosines(index.whitened_points, probabilities)
        logits = supervised_logits + pool_weight * concentration * cosines
        probabilities = assign_nodes(logits, probabilities.mean(axis=0))
        probabilities[labeled_nodes] = one_hot_labels
        smoothed = index.graph.smooth_values(probabilities)
        probabilities += hyperparameters.smoothing * pool_weight * (smoothed - probabilities)
    return probabilities


def _compute_cosines(features: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the (node_count, class_count) cosines of unit `features` with the class means."""
    return compute_dot_products(features, normalize_rows(probabilities.T @ features))
