"""The inputs and outputs of a method's hooks. N is the global unlabeled batch size."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from libml.augment.interface import View
from libml.data.batches import Batch

State = dict[str, Any]
Metrics = dict[str, tf.Tensor]


def count_by_class(labels: tf.Tensor, weights: tf.Tensor, class_count: int) -> tf.Tensor:
    """Sum `weights` (N,) by `labels` (N,). A one-hot sum keeps the shape static for XLA."""
    return tf.reduce_sum(
        tf.one_hot(labels, class_count, dtype=weights.dtype) * weights[:, None], axis=0
    )


@dataclass(frozen=True)
class Step:
    """This replica's inputs to a step: the trainer's state, the batch, and its three views."""

    state: State
    batch: Batch
    phase: Hashable
    labeled: View
    weak: View
    strong: View


@dataclass(frozen=True)
class PseudoLabels:
    """The network's predictions on the global unlabeled batch. No gradient flows through it."""

    probabilities: tf.Tensor  # (N, C)
    indices: tf.Tensor  # (N,), into the pool
    mask: tf.Tensor  # (N,); 0 for padding
    step: Step

    @cached_property
    def labels(self) -> tf.Tensor:
        """The pseudo-labels, shape (N,)."""
        return tf.argmax(self.probabilities, axis=1, output_type=tf.int32)

    @cached_property
    def confidence(self) -> tf.Tensor:
        """The maximum probability, shape (N,)."""
        return tf.reduce_max(self.probabilities, axis=1)

    @property
    def one_hot(self) -> tf.Tensor:
        """The one-hot pseudo-labels, shape (N, C)."""
        return tf.one_hot(self.labels, self.probabilities.shape[1], dtype=self.probabilities.dtype)

    def count(self, weights: tf.Tensor | float = 1.0) -> tf.Tensor:
        """Sum `weights` (N,) by pseudo-label, excluding padding. The result has shape (C,)."""
        return count_by_class(self.labels, weights * self.mask, self.probabilities.shape[1])

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """Average `values` (N, ...) over the items, excluding padding."""
        return tf.tensordot(self.mask, values, 1) / tf.reduce_sum(self.mask)


class Verdict(NamedTuple):
    """The targets (N, C) and loss weights (N,) of the unlabeled batch, and the next state."""

    targets: tf.Tensor
    weights: tf.Tensor
    state: State
    thresholds: tf.Tensor | None = None  # (N,); for logging only
