"""Calibration: an accuracy estimate that needs no test set, and a temperature that matches it."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, logit

from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.kmeans import compute_assignments
from fixmatch_boss.few_shot.neighbors import EPSILON, encode_one_hot, normalize_rows
from fixmatch_boss.few_shot.posterior import Posterior
from fixmatch_boss.few_shot.supervision import Supervision

MAX_ACCURACY = 0.985  # certainty has no finite temperature
# The range and resolution of the search for an inverse temperature, and its sample size.
_SCALE_BOUNDS, _BISECTION_STEPS, _MAX_ROWS = (0.01, 100.0), 13, 2000
_OFFSET_ITERATIONS = 10  # each halves the remaining error


def estimate_accuracy(
    index: PoolIndex,
    supervision: Supervision,
    posterior: Posterior,
    head_scores: np.ndarray,
    is_known: np.ndarray,
    hyperparameters: Hyperparameters,
) -> float:
    """Estimate the accuracy on the unlabeled nodes.

    `_predict_accuracy` gives a prior on the temperature of the supervised logits, and predicting
    each label from the others updates it. The estimate is the nodes' mean confidence at the most
    probable temperature. The labels' own mean accuracy is far too low after active learning.

    Parameters
    ----------
    index, supervision, posterior, hyperparameters : those of the fit
    head_scores : array of shape (node_count, class_count), the head's logits before calibration
    is_known : boolean array of shape (node_count,), False for the nodes that belong to no class
    """
    names, rows = supervision.class_names, posterior.leave_one_out_rows
    if names and not names.are_words and not len(supervision.labels):
        return 1 / supervision.class_count
    is_unlabeled = is_known.copy()
    is_unlabeled[posterior.labeled_nodes[: len(supervision.labels)]] = False
    unlabeled_count = int(is_unlabeled.sum())
    # A pool that is nearly all labeled is represented by all of its nodes.
    mask = is_unlabeled if unlabeled_count >= supervision.class_count else is_known
    sample_size = unlabeled_count + len(rows)
    accuracy = _predict_accuracy(index, posterior, head_scores, mask, sample_size, hyperparameters)
    if len(rows):
        logits, labels = posterior.supervised_logits[mask], supervision.labels[rows]
        prior_mean = np.log(fit_inverse_temperature(logits, accuracy))
        # Labeled nodes agree with the fit by construction, so they add no precision to the prior.
        precision = 1 + hyperparameters.accuracy_prior_precision * unlabeled_count / is_known.sum()

        def compute_loss(log_scale: float) -> float:
            scaled = log_softmax(np.exp(log_scale) * posterior.leave_one_out_logits[rows], axis=1)
            log_likelihood = scaled[np.arange(len(rows)), labels].sum()
            return precision * (log_scale - prior_mean) ** 2 / 2 - log_likelihood

        scale = np.exp(minimize_scalar(compute_loss, bounds=np.log(_SCALE_BOUNDS)).x)
        accuracy = _compute_mean_confidence(scale * logits)
    return min(accuracy, MAX_ACCURACY)


def fit_inverse_temperature(logits: np.ndarray, target_accuracy: float) -> float:
    """Find the inverse temperature at which the mean confidence is `target_accuracy`.

    `logits` has shape (item_count, class_count).
    """
    low, high = _SCALE_BOUNDS
    logits = np.asfortranarray(logits[:: len(logits) // _MAX_ROWS + 1])
    for _ in range(_BISECTION_STEPS):
        middle = (low * high) ** 0.5
        is_overconfident = _compute_mean_confidence(middle * logits) > target_accuracy
        low, high = (low, middle) if is_overconfident else (middle, high)
    return low


def fit_class_offsets(logits: np.ndarray, proportions: np.ndarray) -> np.ndarray:
    """Find the offsets at which each class has the highest logit for its proportion of the rows.

    Parameters
    ----------
    logits : array of shape (item_count, class_count)
    proportions : array of shape (class_count,), which sums to 1
    """
    offsets, classes = np.zeros(len(proportions), np.float32), np.arange(len(proportions))
    # Interpolated between rows, so that the rounding of a proportion cannot move a boundary.
    boundaries = np.clip((1 - proportions) * len(logits) - 0.5, 0, len(logits) - 1)
    lower, upper = np.floor(boundaries).astype(int), np.ceil(boundaries).astype(int)
    fraction = boundaries - lower
    for _ in range(_OFFSET_ITERATIONS):
        shifted = logits + offsets
        second, highest = np.hsplit(np.partition(shifted, -2, axis=1)[:, -2:], 2)
        margins = np.sort(shifted - np.where(shifted == highest, second, highest), axis=0)
        # Half a step, because the class on the other side of each boundary moves too.
        offsets -= (
            (1 - fraction) * margins[lower, classes] + fraction * margins[upper, classes]
        ) / 2
    return offsets


def _predict_accuracy(
    index: PoolIndex,
    posterior: Posterior,
    head_scores: np.ndarray,
    mask: np.ndarray,
    sample_size: int,
    hyperparameters: Hyperparameters,
) -> float:
    """Predict the accuracy on the nodes of the boolean `mask`, by a logistic model.

    It starts from the mean log-odds of three chance-corrected agreements of the mixture's
    predictions: with the neighbors', the supervised logits' and the nearest centroid's. Laplace's
    rule of succession shrinks them, as `sample_size` observations allow.
    """
    class_count, predictions = posterior.probabilities.shape[1], posterior.probabilities.argmax(1)
    members = encode_one_hot(predictions, class_count)
    margins, whitened_margins = (
        _compute_centroid_margins(points, members)[mask]
        for points in (index.points, index.whitened_points)
    )
    agreements = [
        (predictions[index.graph.neighbors] == predictions[:, None])[mask].mean(),
        (posterior.supervised_logits.argmax(axis=1) == predictions)[mask].mean(),
        np.mean(margins > 0),
    ]
    chance = np.array([np.sum(members.mean(axis=0) ** 2), 1 / class_count, 1 / class_count])
    kappas = (agreements - chance) / (1 - chance + EPSILON) * sample_size / (sample_size + 2)
    centroids = normalize_rows(members.T @ index.pooled_outputs)
    nearest_similarity = (centroids @ centroids.T - 2 * np.eye(class_count)).max(axis=1).mean()
    head_margin = np.diff(np.partition(head_scores[mask], -2, axis=1)[:, -2:]).mean()
    correction = (
        # Clusters that whitening erases follow a few strong axes, often lighting or background.
        hyperparameters.accuracy_whitening_weight * (whitened_margins - margins).mean()
        + hyperparameters.accuracy_margin_weight * np.log(head_margin + EPSILON)
        + hyperparameters.accuracy_similarity_weight * nearest_similarity
        + hyperparameters.accuracy_intercept
    )
    log_odds = (
        logit(kappas.clip(1 - MAX_ACCURACY, MAX_ACCURACY)).mean()
        + min(correction, 0)  # isotropic noise has dissimilar centroids, and survives whitening
        + hyperparameters.accuracy_name_weight * posterior.name_strength
    )
    return float(1 + (class_count - 1) * expit(log_odds)) / class_count


def _compute_centroid_margins(points: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return each point's cosine with its class's centroid, less the highest with another's.

    `points` have unit length, and `members` is one-hot. A point is left out of its own centroid.
    """
    sums = members.T @ points
    products = points @ sums.T
    squared_norms = np.sum(sums**2, axis=1) - members * (2 * products - 1)
    cosines = ((products - members) / np.sqrt(squared_norms.clip(EPSILON))).clip(-1, 1)
    return cosines[members > 0] - np.where(members, -1, cosines).max(axis=1)


def _compute_mean_confidence(logits: np.ndarray) -> float:
    return float(compute_assignments(logits).max(axis=1).mean())
