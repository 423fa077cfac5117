"""Checks of the labels against the pool. They decide what is reported, and change no prediction."""

import numpy as np

from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.neighbors import EPSILON, normalize_rows
from fixmatch_boss.few_shot.out_of_distribution import NodeFlags
from fixmatch_boss.few_shot.posterior import Posterior

_MIN_SUSPECT_MARGIN = 6  # in logits; the queue's hard items often reach half of it
_MIN_RELATIVE_SIMILARITY = 0.4  # of a node to a class, where the class's core has 1
# Pools whose classes are all named stay below these. Texts of one class cover many topics.
_MAX_UNMATCHED_FRACTIONS = {"image": 0.3, "text": 0.6}


def find_suspect_labels(
    index: PoolIndex, posterior: Posterior, labels: np.ndarray, hyperparameters: Hyperparameters
) -> dict[int, int]:
    """Map the index of each label that looks wrong to the class it resembles, most suspect first.

    The evidence is the other labels, the class names and the likelihood under the pool's class
    means. The labels alone also contradict many correct labels near a class boundary.

    Parameters
    ----------
    index, posterior, hyperparameters : those of the fit
    labels : array of shape (label_count,), of class indices
    """
    nodes, probabilities = posterior.labeled_nodes[: len(labels)], posterior.probabilities.copy()
    probabilities[nodes] = 0
    class_means = normalize_rows(probabilities.T @ index.whitened_points)
    cosines = index.whitened_points[nodes] @ class_means.T
    logits = posterior.leave_one_out_logits + hyperparameters.concentration * cosines
    margins = logits.max(axis=1) - logits[np.arange(len(labels)), labels]
    suspects = np.argsort(-margins)[: np.sum(margins > _MIN_SUSPECT_MARGIN)]
    return {int(suspect): int(logits[suspect].argmax()) for suspect in suspects}


def estimate_unnamed_fraction(
    index: PoolIndex, posterior: Posterior, flags: NodeFlags, label_count: int, modality: str
) -> float | None:
    """Return the fraction of the familiar nodes that match no class, or None if it is ordinary.

    A node matches a class if its neighborhood resembles the class's labels or its core. Unlike
    `flag_nodes`, this finds classes that are close to the named ones, but only in aggregate.
    """
    # A dominant class lies at the pool's mean, so an imbalanced pool is centered on the cores.
    imbalance, core_weights = posterior.imbalance, flags.core_weights
    mean_weights = (1 - imbalance) / len(index) + imbalance * core_weights.mean(axis=1)
    points = index.points - mean_weights @ index.points
    is_matched = np.zeros(len(index), bool)
    # The typical node of a class with no label may be of an unnamed class. Texts need it
    # all the same, because a core of texts often covers one topic only.
    rows = slice(label_count if modality == "image" else None)
    for class_means in (
        posterior.one_hot_labels[rows].T @ points[posterior.labeled_nodes[rows]],
        core_weights.T @ points,
    ):
        similarities = index.graph.smooth_values(points @ class_means.T)
        core_similarities = np.sum(core_weights * similarities, axis=0).clip(EPSILON)
        is_matched |= (similarities > _MIN_RELATIVE_SIMILARITY * core_similarities).any(axis=1)
    fraction = float(np.mean(~is_matched[~flags.is_unknown]))
    return fraction if fraction > _MAX_UNMATCHED_FRACTIONS[modality] else None
