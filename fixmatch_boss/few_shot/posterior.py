"""The class probabilities of the pool's nodes.

The supervised logits are ridge regression on the labels, with a kernel that sums the embeddings'
and the graph's, plus the zero-shot scores of the class names. They start and anchor the mixture.
"""

from dataclasses import dataclass, replace

import numpy as np

from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.imbalance import estimate_imbalance
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.kmeans import compute_assignments
from fixmatch_boss.few_shot.mixture import ClassSizePrior, fit_mixture
from fixmatch_boss.few_shot.neighbors import EPSILON, encode_one_hot, normalize_rows
from fixmatch_boss.few_shot.ridge import RidgeRegression
from fixmatch_boss.few_shot.supervision import Supervision
from fixmatch_boss.few_shot.zero_shot import standardize_similarities


@dataclass(frozen=True)
class Posterior:
    """The nodes' class probabilities, and the intermediate results that the head is fitted from.

    The labeled arrays hold the labels, and then one typical node for each class that has none.
    """

    probabilities: np.ndarray  # (node_count, class_count)
    supervised_logits: np.ndarray  # (node_count, class_count): labels and names, with no mixture
    feature_mean: np.ndarray  # (component_count,): features are components less this, normalized
    node_features: np.ndarray
    labeled_features: np.ndarray
    ignored_features: np.ndarray
    labeled_nodes: np.ndarray  # the node nearest to each labeled item
    one_hot_labels: np.ndarray
    pool_weight: float  # the weight of the mixture: 1 / labels per class
    imbalance: float  # the probability that the pool is imbalanced
    name_strength: float
    leave_one_out_rows: np.ndarray  # the labels whose class has another label
    # (label_count, class_count): from the other labels and the names, or else from the names alone
    leave_one_out_logits: np.ndarray


def infer_posterior(
    index: PoolIndex, supervision: Supervision, modality: str, hyperparameters: Hyperparameters
) -> Posterior:
    """Infer the class probabilities of the nodes of `index`."""
    class_count, label_count = supervision.class_count, len(supervision.labels)
    embeddings, labels, zero_shot = supervision.embeddings, supervision.labels, None
    if len(unlabeled_classes := np.flatnonzero(supervision.label_counts == 0)):
        zero_shot = _infer_from_names(index, supervision, modality, hyperparameters)
        typicality = zero_shot * (index.points @ normalize_rows(zero_shot.T @ index.points).T)
        typical_nodes = typicality.argmax(axis=0)[unlabeled_classes]
        embeddings = np.vstack([embeddings, index.embeddings[typical_nodes]])
        labels = np.append(labels, unlabeled_classes)
    components = index.project.compute_components(embeddings)
    one_hot_labels = encode_one_hot(labels, class_count)
    labeled_nodes = index.find_nearest_nodes(normalize_rows(components))
    class_averaging = one_hot_labels.T / one_hot_labels.sum(axis=0)[:, None]
    # The mean over the classes, unlike the pool's, does not move into a class that dominates.
    feature_mean = (class_averaging @ components).mean(axis=0)
    node_features, features = (
        normalize_rows(index.components - feature_mean),
        normalize_rows(components - feature_mean),
    )
    imbalance = estimate_imbalance(index, components, labels, hyperparameters)
    pool_weight = class_count / len(labels)

    name_strength, name_logits = 0.0, np.zeros((len(index), class_count), np.float32)
    if names := supervision.class_names:
        pool, labeled = map(names.compute_similarities, (index.embeddings, embeddings))
        node_scores, label_scores = (
            standardize_similarities(similarities, pool, class_averaging @ labeled, imbalance)
            for similarities in (pool, labeled[:label_count])
        )
        name_strength = names.estimate_strength(
            label_scores, supervision.labels, modality, hyperparameters
        )
        name_logits = name_strength * _smooth_name_scores(index, node_scores)

    # With few labels, the regression relies on the graph, and learns only what the names miss.
    prior_weight, uniform = pool_weight**0.5, 1 / class_count
    explained = prior_weight * (compute_assignments(name_logits[labeled_nodes]) - uniform)
    targets = hyperparameters.label_logit_scale * (one_hot_labels - uniform - explained)
    spectral = prior_weight * index.spectral_features
    ridge_inputs = np.hstack([features, spectral[labeled_nodes]])
    ridge = RidgeRegression(ridge_inputs, hyperparameters.ridge_penalty)
    kernel, bias = ridge.fit_targets(targets)
    linear_kernel, graph_kernel = np.split(kernel, [features.shape[1]])
    logits = node_features @ linear_kernel + spectral @ graph_kernel + bias + name_logits
    # Without its only label, nothing represents a class.
    has_other_label = supervision.label_counts[labels, None] > 1
    leave_one_out_logits = np.where(has_other_label, ridge.predict_leave_one_out(targets), 0)
    leave_one_out_logits += name_logits[labeled_nodes]

    if zero_shot is not None and not label_count:
        probabilities = zero_shot
    else:
        if (proportions := supervision.class_prior) is not None:
            # The labeled nodes come on top, or a few labels would fill a rare class's share.
            sizes = proportions * max(0, len(index) - label_count) + supervision.label_counts
            proportions = sizes / sizes.sum()
        size_prior = ClassSizePrior(proportions, supervision.balance, imbalance)
        probabilities = fit_mixture(
            index, logits, labeled_nodes, one_hot_labels, size_prior, pool_weight, hyperparameters
        )
    ignored_components = index.project.compute_components(supervision.ignored_embeddings)
    return Posterior(
        probabilities=probabilities,
        supervised_logits=logits,
        feature_mean=feature_mean,
        node_features=node_features,
        labeled_features=features,
        ignored_features=normalize_rows(ignored_components - feature_mean),
        labeled_nodes=labeled_nodes,
        one_hot_labels=one_hot_labels,
        pool_weight=pool_weight,
        imbalance=imbalance,
        name_strength=name_strength,
        leave_one_out_rows=np.flatnonzero(has_other_label),
        leave_one_out_logits=leave_one_out_logits[:label_count],
    )


def _infer_from_names(
    index: PoolIndex, supervision: Supervision, modality: str, hyperparameters: Hyperparameters
) -> np.ndarray:
    """Fit the mixture to the class names alone, at their prior strength as words."""
    assert supervision.class_names, "a class needs a label or a name"
    names = replace(supervision.class_names, are_words=True)
    similarities = names.compute_similarities(index.embeddings)
    scores = standardize_similarities(similarities, similarities, similarities, imbalance=0)
    no_nodes, no_labels = np.arange(0), scores[:0]
    strength = names.estimate_strength(no_labels, no_nodes, modality, hyperparameters)
    logits = strength * _smooth_name_scores(index, scores)
    size_prior = ClassSizePrior(supervision.class_prior, supervision.balance, imbalance=0)
    return fit_mixture(index, logits, no_nodes, no_labels, size_prior, 1, hyperparameters)


def _smooth_name_scores(index: PoolIndex, scores: np.ndarray) -> np.ndarray:
    """Average the nodes' scores with their neighbors', and restore the deviation."""
    smoothed = scores + index.graph.smooth_values(scores)
    return smoothed * (scores.std() / (smoothed.std() + EPSILON))
