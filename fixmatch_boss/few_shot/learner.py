"""From a pool index and the supervision to a calibrated head that classifies any item."""

from dataclasses import dataclass, replace

import numpy as np

from fixmatch_boss.few_shot.baselines import fit_logistic_regression
from fixmatch_boss.few_shot.calibration import (
    estimate_accuracy,
    fit_class_offsets,
    fit_inverse_temperature,
)
from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.kmeans import compute_assignments
from fixmatch_boss.few_shot.label_checks import estimate_unnamed_fraction, find_suspect_labels
from fixmatch_boss.few_shot.neighbors import encode_one_hot
from fixmatch_boss.few_shot.out_of_distribution import fit_detector, flag_nodes, is_pool_unrelated
from fixmatch_boss.few_shot.posterior import Posterior, infer_posterior
from fixmatch_boss.few_shot.ridge import RidgeRegression
from fixmatch_boss.few_shot.supervision import Supervision
from fixmatch_boss.few_shot.zero_shot import standardize_similarities
from fixmatch_boss.inference.head import Head
from libml.models.cosine_head import CosineHead

_IMPOSSIBLE_LOGIT = -99
_MIN_LABELS_TO_REPORT = 3  # per class: leaving out one label of two says little of a fit to both


@dataclass(frozen=True)
class FitResult:
    """A fitted head and its diagnostics. `FewLabelClassifier` documents each of them."""

    head: Head
    expected_accuracy: float
    cross_validated_accuracy: float | None
    name_strength: float | None
    suspect_labels: dict[int, int]  # by index into the supervision's labels
    is_pool_unrelated: bool
    unnamed_fraction: float | None
    never_predicted: tuple[int, ...] = ()


def fit_head(
    index: PoolIndex, supervision: Supervision, modality: str, hyperparameters: Hyperparameters
) -> FitResult:
    """Fit a head. A class with no label is never predicted if the labels refute the class names."""
    labeled_classes, names = np.flatnonzero(supervision.label_counts), supervision.class_names
    if not names or not 1 < len(labeled_classes) < supervision.class_count:
        return _fit_all_classes(index, supervision, modality, hyperparameters)
    pool, labeled = map(names.compute_similarities, (index.embeddings, supervision.embeddings))
    scores = standardize_similarities(labeled, pool, pool, imbalance=0)
    strength = names.estimate_strength(scores, supervision.labels, modality, hyperparameters)
    if strength >= hyperparameters.min_name_strength:
        return _fit_all_classes(index, supervision, modality, hyperparameters)
    subset = supervision.select_classes(labeled_classes)
    result = _fit_all_classes(index, subset, modality, hyperparameters)
    classifier, selection = (
        result.head.classifier,
        encode_one_hot(labeled_classes, supervision.class_count),
    )
    is_unlabeled = supervision.label_counts == 0
    classifier = classifier._replace(
        kernel=classifier.kernel @ selection,
        bias=np.where(is_unlabeled, _IMPOSSIBLE_LOGIT, classifier.bias @ selection),
    )
    return replace(
        result,
        head=replace(result.head, classifier=classifier),
        suspect_labels={row: int(labeled_classes[c]) for row, c in result.suspect_labels.items()},
        never_predicted=tuple(np.flatnonzero(is_unlabeled).tolist()),
    )


def _fit_all_classes(
    index: PoolIndex, supervision: Supervision, modality: str, hyperparameters: Hyperparameters
) -> FitResult:
    posterior = infer_posterior(index, supervision, modality, hyperparameters)
    flags = flag_nodes(index, supervision, posterior, modality, hyperparameters)
    is_known, labels = ~flags.is_unknown, supervision.labels
    kernel, bias = _distill_posterior(posterior, is_known, len(labels), hyperparameters)
    scores = posterior.node_features @ kernel + bias
    is_unlabeled = is_known.copy()
    is_unlabeled[posterior.labeled_nodes[: len(labels)]] = False
    if supervision.class_prior is not None and is_unlabeled.any():  # ridge shrinks a rare class
        offsets = fit_class_offsets(scores[is_unlabeled], supervision.class_prior)
        scores, bias = scores + offsets, bias + offsets
    accuracy = estimate_accuracy(index, supervision, posterior, scores, is_known, hyperparameters)
    if is_unrelated := is_pool_unrelated(index, supervision, is_unlabeled, hyperparameters):
        accuracy = 1 / supervision.class_count
    scale = fit_inverse_temperature(scores[is_known], accuracy)
    projection = index.project
    projected_mean = projection.mean @ projection.matrix + posterior.feature_mean
    head = Head(
        CosineHead(projection.matrix, projected_mean, scale * kernel, scale * bias),
        fit_detector(index, supervision, posterior, flags, hyperparameters),
    )
    rows, logits = posterior.leave_one_out_rows, posterior.leave_one_out_logits
    cross_validated_accuracy = None
    if len(rows) and np.median(supervision.label_counts) >= _MIN_LABELS_TO_REPORT:
        cross_validated_accuracy = float(np.mean((logits.argmax(axis=1) == labels)[rows]))
    return FitResult(
        head,
        accuracy,
        cross_validated_accuracy,
        posterior.name_strength if supervision.class_names and len(labels) else None,
        find_suspect_labels(index, posterior, labels, hyperparameters),
        is_unrelated,
        estimate_unnamed_fraction(index, posterior, flags, len(labels), modality),
    )


def _distill_posterior(
    posterior: Posterior, is_known: np.ndarray, label_count: int, hyperparameters: Hyperparameters
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a linear classifier to the labels and the posterior of the nodes where `is_known`."""
    one_hot_labels, is_used = posterior.one_hot_labels, is_known.copy()
    is_used[posterior.labeled_nodes[:label_count]] = False
    features = [posterior.node_features[is_used], posterior.labeled_features[:label_count]]
    # The mixture is confident even of a cluster that is far from every label. The supervised
    # logits are not, so they make up to half of the targets as labels accumulate.
    supervised = compute_assignments(posterior.supervised_logits)
    fraction = (1 - posterior.pool_weight) / 2
    probabilities = (1 - fraction) * posterior.probabilities + fraction * supervised
    targets = np.vstack([probabilities[is_used], one_hot_labels[:label_count]])
    ridge = RidgeRegression(np.vstack(features), hyperparameters.distillation_penalty)
    kernel, bias = ridge.fit_targets(targets - 1 / targets.shape[1])
    # Least squares blurs many similar classes, and logistic regression does not.
    if weight := hyperparameters.logistic_weight * (1 - posterior.pool_weight):
        logistic_kernel, logistic_bias = fit_logistic_regression(
            posterior.labeled_features, one_hot_labels.argmax(axis=1), hyperparameters.ridge_penalty
        )
        kernel, bias = kernel + weight * logistic_kernel, bias + weight * logistic_bias
    return kernel, bias
