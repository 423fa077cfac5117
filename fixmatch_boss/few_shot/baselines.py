"""Supervised baselines: what the labels alone achieve on the same embeddings."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from fixmatch_boss.few_shot.neighbors import EPSILON, encode_one_hot, normalize_rows
from fixmatch_boss.inference.head import LinearHead

_BASELINE_PENALTY = 0.01  # for features of about unit length
_MAX_ITERATIONS = 1000


def fit_logistic_regression(
    features: np.ndarray, labels: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fit scikit-learn's logistic regression, and return its softmax kernel and bias.

    Parameters
    ----------
    features : array of shape (label_count, width)
    labels : array of shape (label_count,), which holds every class index
    penalty : float, the weight of ½‖kernel‖² beside the summed cross-entropy

    Returns
    -------
    kernel, bias : float32 arrays of shapes (width, class_count) and (class_count,)
    """
    class_count = labels.max() + 1
    # scikit-learn warns that under two rows per class look like a regression target.
    repeats = 1 if len(labels) >= 2 * class_count else 2
    # With two classes it fits one logit difference, whose penalty is twice that of a softmax.
    is_binary = class_count == 2
    # A weight stands for the parameter C, which scikit-learn 1.10 deprecates.
    weights = np.full(repeats * len(labels), (1 + is_binary) / penalty / repeats)
    model = LogisticRegression(max_iter=_MAX_ITERATIONS)
    model.fit(np.repeat(features, repeats, axis=0), np.repeat(labels, repeats), weights)
    parameters = np.vstack([model.coef_.T, model.intercept_], dtype="f")
    if is_binary:
        parameters = np.hstack([-parameters, parameters]) / 2
    return parameters[:-1], parameters[-1]


def fit_supervised_baselines(
    projection_matrix: np.ndarray, embeddings: np.ndarray, labels: np.ndarray, class_count: int
) -> list[LinearHead]:
    """Fit a nearest-centroid classifier and logistic regression, or none if a class has no label.

    Parameters
    ----------
    projection_matrix : array of shape (width, component_count)
    embeddings : array of shape (label_count, width)
    labels : array of shape (label_count,), of class indices
    class_count : int
    """
    if len(np.unique(labels)) < class_count:
        return []
    mean = embeddings.mean(axis=0)
    points = (embeddings - mean) @ projection_matrix
    scale = max(float(np.linalg.norm(points, axis=1).mean()), EPSILON)
    centroids = normalize_rows(encode_one_hot(labels, class_count).T @ normalize_rows(points))
    logistic = fit_logistic_regression(points / scale, labels, _BASELINE_PENALTY)
    heads = []
    for weights, bias in [(centroids.T, np.zeros(class_count)), logistic]:
        kernel = (projection_matrix @ weights / scale).astype("f")
        heads.append(LinearHead(kernel, (bias - mean @ kernel).astype("f")))
    return heads
