"""Selecting the labeled subset of a benchmark's training set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from libml.errors import ParameterError, UserError


def compute_class_distribution(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the class counts of `labels` divided by the largest, with shape (class_count,)."""
    counts = np.bincount(labels, minlength=class_count)
    return counts / counts.max()


def draw_random_split(
    labels: np.ndarray, class_count: int, seed: int, label_count: int
) -> list[int]:
    """Draw FixMatch's stratified split.

    Parameters
    ----------
    labels : ndarray of shape (n,)
        The class index of every training item.
    class_count : int
    seed : int
        0 takes the first items of each class, unshuffled.
    label_count : int
        The number of indices to draw.

    Returns
    -------
    list of int
        Sorted indices into `labels` that follow its class distribution.
    """
    indices_by_class = [np.flatnonzero(labels == label) for label in range(class_count)]
    if seed:
        generator = np.random.RandomState(seed)
        for indices in indices_by_class:
            generator.shuffle(indices)
    distribution, counts = (
        compute_class_distribution(labels, class_count),
        np.zeros(class_count, int),
    )
    for _ in range(min(label_count, len(labels) + 1)):
        counts[np.argmax(distribution - counts / max(1, counts.max()))] += 1
    quotas = list(zip(counts, indices_by_class, strict=True))
    if any(count > len(indices) for count, indices in quotas):
        raise UserError(
            f"{label_count} labels cannot be drawn from {len(labels)} images. Request fewer."
        )
    return sorted(int(index) for count, indices in quotas for index in indices[:count])


def check_prototypes(
    indices: Sequence[int], labels: np.ndarray, class_names: Sequence[str]
) -> None:
    """Raise `UserError` unless `indices` into `labels` cycle through the classes in order."""
    # Digits are listed 0 to 9, whatever their class indices in the records.
    order = sorted(class_names) if all(name.isdigit() for name in class_names) else class_names
    if len(set(indices)) < len(indices):
        raise UserError(f"The prototypes {list(indices)} repeat an index. List each once.")
    for list_index, index in enumerate(indices):
        expected = order[list_index % len(order)]
        if not 0 <= index < len(labels):
            raise UserError(
                f"Prototype index {index} (for class {expected}) is out of range: the training "
                f"images have the indices 0 to {len(labels) - 1}."
            )
        if (actual := class_names[labels[index]]) != expected:
            raise UserError(
                f"Prototype index {index} must be of class {expected}, but that image is of class "
                f"{actual}. List the prototypes in the order {', '.join(order)}."
            )


@dataclass(frozen=True)
class LongTailSplit:
    """An imbalanced split: class c of C has head * imbalance ** (-c / (C - 1)) images."""

    imbalance: float  # the ratio of the largest class to the smallest
    head_labeled: int  # the labeled images of class 0
    head_unlabeled: int  # the unlabeled images of class 0
    seed: int

    def draw_indices(
        self, labels: np.ndarray, class_names: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return sorted, disjoint indices into `labels`: the labeled set, and the pool."""
        generator, labeled, unlabeled = np.random.RandomState(self.seed), [], []
        for class_index, name in enumerate(class_names):
            fraction = self.imbalance ** (-class_index / (len(class_names) - 1))
            labeled_count, unlabeled_count = (
                max(1, int(head_count * fraction + 1e-9))
                for head_count in (self.head_labeled, self.head_unlabeled)
            )
            total_count = labeled_count + unlabeled_count
            indices = generator.permutation(np.flatnonzero(labels == class_index))
            if total_count > len(indices):
                raise ParameterError(
                    "Class %s has %d images, and the long-tailed split needs %d. Lower "
                    "`head_labeled` or `head_unlabeled`.",
                    name,
                    len(indices),
                    total_count,
                )
            labeled.append(indices[:labeled_count])
            unlabeled.append(indices[labeled_count:total_count])
        return np.sort(np.concatenate(labeled)), np.sort(np.concatenate(unlabeled))
