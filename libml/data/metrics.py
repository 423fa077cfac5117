"""Accuracy metrics. A ranking lists each item's class indices by descending probability."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def compute_accuracy(labels: np.ndarray, ranking: np.ndarray, top_k: int = 1) -> float:
    """Return the top-k accuracy of `ranking`, shape (n, k), against `labels`, shape (n,)."""
    return float(np.mean((ranking[:, :top_k] == labels[:, None]).any(axis=1)))


def compute_scores(
    labels: np.ndarray, ranking: np.ndarray, class_names: Sequence[str]
) -> dict[str, Any]:
    """Compute the accuracy overall and per class.

    Parameters
    ----------
    labels : ndarray of shape (n,)
        True class indices.
    ranking : ndarray of shape (n, k)
        Predicted class indices, the most probable first.
    class_names : sequence of str

    Returns
    -------
    dict
        `accuracy`, `top5_accuracy`, `class_accuracy` (None for an absent class), and
        `balanced_accuracy`, the mean over the classes present.
    """
    class_sizes = np.bincount(labels, minlength=len(class_names))
    correct_counts = np.bincount(labels[labels == ranking[:, 0]], minlength=len(class_names))
    is_present = class_sizes > 0
    return {
        "accuracy": compute_accuracy(labels, ranking),
        "balanced_accuracy": float(np.mean(correct_counts[is_present] / class_sizes[is_present])),
        "top5_accuracy": compute_accuracy(labels, ranking, 5),
        "class_accuracy": {
            name: float(correct_count / size) if size else None
            for name, correct_count, size in zip(
                class_names, correct_counts, class_sizes, strict=True
            )
        },
    }


def score_held_out(
    split_name: str, labels: np.ndarray, ranking: np.ndarray, class_names: Sequence[str]
) -> dict[str, Any]:
    """Return `compute_scores` for the "test" split, and only `{split_name}_accuracy` otherwise."""
    if split_name == "test":
        return compute_scores(labels, ranking, class_names)
    return {f"{split_name}_accuracy": compute_accuracy(labels, ranking)}
