"""Out-of-distribution detection: items of no labeled class, atypical items and outliers.

Each class has a core: the members that best match its labels and its name. A node's gap is 0 if its
neighborhood scores like its class's core, and 1 if it scores like the other classes' cores.
"""

from typing import NamedTuple

import numpy as np

from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.neighbors import EPSILON, normalize_rows
from fixmatch_boss.few_shot.posterior import Posterior
from fixmatch_boss.few_shot.ridge import RidgeRegression
from fixmatch_boss.few_shot.supervision import Supervision
from fixmatch_boss.inference.head import OutOfDistributionDetector

_MAX_LABELED_REFERENCES = 1000  # bounds the size of the head


class NodeFlags(NamedTuple):
    """Boolean masks of shape (node_count,), and the cores that they refer to."""

    is_unknown: np.ndarray  # of no labeled class
    is_atypical: np.ndarray  # far from the core of its predicted class
    core_weights: np.ndarray  # (node_count, class_count); a column averages a class's core


def flag_nodes(
    index: PoolIndex,
    supervision: Supervision,
    posterior: Posterior,
    modality: str,
    hyperparameters: Hyperparameters,
) -> NodeFlags:
    """Find the nodes that are atypical of their class, and those that belong to no class.

    An atypical node belongs to no class if its pooled output is also unlike that of every core.
    That spares variation within a class, such as another stain or viewpoint.
    """
    smooth_values, predictions = index.graph.smooth_values, posterior.probabilities.argmax(axis=1)
    prototypes = normalize_rows(posterior.one_hot_labels.T @ posterior.labeled_features)
    matches = _standardize_columns(smooth_values(posterior.node_features @ prototypes.T))
    names, name_scores = supervision.class_names, None
    if names and posterior.name_strength >= hyperparameters.min_name_strength:
        name_scores = smooth_values(names.compute_similarities(index.embeddings))
        matches += posterior.name_strength * _standardize_columns(name_scores)
    cores = _select_cores(predictions, matches)
    if name_scores is not None:
        gaps = _compute_gaps(name_scores, cores, predictions)
    else:
        scores = smooth_values(
            index.whitened_points @ normalize_rows(cores.T @ index.whitened_points).T
        )
        gaps = hyperparameters.feature_gap_scale * _compute_gaps(scores, cores, predictions)
    pooled = index.pooled_outputs
    similarities = smooth_values(pooled @ normalize_rows(cores.T @ pooled).T).max(axis=1)
    similarities /= max(float(similarities[cores.any(axis=1)].mean()), EPSILON)
    max_similarity = {
        "image": hyperparameters.unknown_image_similarity,
        "text": hyperparameters.unknown_text_similarity,
    }[modality]
    is_atypical = gaps > hyperparameters.atypical_gap
    is_unknown = is_atypical & (similarities < np.minimum(gaps, max_similarity))
    # A clean pool has a few such nodes too, so the fewer there are, the stricter the test.
    is_unknown &= (
        similarities < max_similarity * is_unknown.mean() / hyperparameters.open_set_fraction
    )
    if modality == "text":
        # Texts in another language form a cluster that can become a core, but resembles no label.
        label_similarities = smooth_values(pooled @ pooled[posterior.labeled_nodes].T).max(axis=1)
        is_unknown |= label_similarities < max_similarity * np.median(label_similarities)
    if len(posterior.ignored_features):
        # Ignored items need have nothing in common, so each claims the nodes nearest to it.
        nearest_ignored, nearest_labeled = (
            (posterior.node_features @ features.T).max(axis=1, keepdims=True)
            for features in (posterior.ignored_features, posterior.labeled_features)
        )
        margins = nearest_ignored - nearest_labeled
        is_unknown |= (margins + smooth_values(margins))[:, 0] > 0
    is_unknown[posterior.labeled_nodes] = is_atypical[posterior.labeled_nodes] = False
    return NodeFlags(is_unknown, is_atypical, cores)


def fit_detector(
    index: PoolIndex,
    supervision: Supervision,
    posterior: Posterior,
    flags: NodeFlags,
    hyperparameters: Hyperparameters,
) -> OutOfDistributionDetector:
    """Extend the nodes' `flags` to any item by ridge regression, and set the outlier threshold."""
    labeled, ignored = posterior.labeled_features, posterior.ignored_features
    features = np.vstack([posterior.node_features, labeled, ignored])
    is_ignored = np.repeat([False, True], [len(labeled), len(ignored)])
    masks = flags.is_unknown, flags.is_atypical
    targets = np.stack([np.append(mask, is_ignored) for mask in masks], axis=1)
    kernel, bias = RidgeRegression(features, hyperparameters.ridge_penalty).fit_targets(targets)
    slope = hyperparameters.detector_slope
    kernel, bias = slope * kernel, slope * (bias - 1 / 2)
    labeled_outputs = index.normalize_pooled_output(
        supervision.embeddings[:_MAX_LABELED_REFERENCES]
    )
    min_similarity = _compute_outlier_threshold(index, hyperparameters)
    return OutOfDistributionDetector(
        unknown_class_kernel=kernel[:, :1],
        unknown_class_bias=bias[:1],
        atypical_kernel=kernel[:, 1:],
        atypical_bias=bias[1:],
        atypical_penalty=hyperparameters.atypical_penalty,
        embedding_origin=index.embedding_origin,
        reference_embeddings=np.vstack([index.reference_embeddings, labeled_outputs]),
        min_similarity=min_similarity,
        outlier_slope=slope / max(min_similarity, 1 / slope),
    )


def is_pool_unrelated(
    index: PoolIndex,
    supervision: Supervision,
    is_unlabeled: np.ndarray,
    hyperparameters: Hyperparameters,
) -> bool:
    """Return whether nearly every node of the mask `is_unlabeled` is an outlier to the labels.

    `flag_nodes` cannot detect this, because it selects the classes' cores from the pool. While
    a class has no label, the labels need not resemble the pool.
    """
    if not supervision.label_counts.all() or not is_unlabeled.any():
        return False
    labeled = index.normalize_pooled_output(supervision.embeddings[:_MAX_LABELED_REFERENCES])
    similarities = (index.pooled_outputs[is_unlabeled] @ labeled.T).max(axis=1)
    threshold = _compute_outlier_threshold(index, hyperparameters)
    return bool(similarities.mean() + similarities.std() < threshold)


def _compute_outlier_threshold(index: PoolIndex, hyperparameters: Hyperparameters) -> float:
    """Return the cosine between pooled outputs below which two items are unrelated."""
    pooled = index.pooled_outputs
    neighbor_similarity = np.median(np.sum(pooled * pooled[index.graph.neighbors[:, -1]], axis=1))
    return hyperparameters.outlier_similarity * float(neighbor_similarity)


def _standardize_columns(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.mean(axis=0)) / scores.std(axis=0).clip(EPSILON)


def _select_cores(predictions: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Return (node_count, class_count) weights that average each class's best 2·√size members."""
    cores = np.zeros_like(matches)
    for class_index in np.unique(predictions):
        members = np.flatnonzero(predictions == class_index)
        best = np.argsort(-matches[members, class_index])[: int(2 * np.sqrt(len(members)))]
        cores[members[best], class_index] = 1 / len(best)
    return cores


def _compute_gaps(scores: np.ndarray, cores: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return each node's gap, from its (node_count, class_count) `scores`."""
    core_scores = cores.T @ scores
    own_core = np.diag(core_scores)
    other_cores = (core_scores.sum(axis=0) - own_core) / max(1, cores.any(axis=0).sum() - 1)
    shortfalls = (own_core - scores)[np.arange(len(predictions)), predictions]
    return shortfalls / (own_core - other_cores).clip(EPSILON)[predictions]
