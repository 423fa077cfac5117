"""FlexMatch (Zhang et al., 2021): per-class thresholds from curriculum pseudo-labeling."""

import tensorflow as tf

from fixmatch_boss.trainers.boss import Boss
from fixmatch_boss.trainers.interface import PseudoLabels, State


class FlexMatch(Boss):
    """Lowers the threshold of a class that has few confident pseudo-labels."""

    def initial_method_state(self) -> State:
        # Each item's latest confident class, or C for none. Rejected items write the last slot.
        latest_labels = tf.fill([self.pool_size + 1], self.classes)
        return super().initial_method_state() | {"latest": latest_labels}

    def thresholds(self, guess: PseudoLabels, state: State) -> tuple[tf.Tensor, State]:
        """Return τ·b / (2 − b), with b = σ / max(max σ, unassigned items)."""
        latest_labels, confidence = state["latest"], self.settings.confidence
        counts = tf.math.unsorted_segment_sum(
            tf.ones(self.pool_size), latest_labels[:-1], self.classes + 1
        )
        learning_effect = tf.gather(counts / tf.reduce_max(counts), guess.labels)
        is_confident = (guess.confidence >= confidence) & (guess.mask > 0)
        update_indices = tf.where(is_confident, guess.indices, self.pool_size)
        latest_labels = tf.tensor_scatter_nd_update(
            latest_labels,
            update_indices[:, None],
            tf.where(is_confident, guess.labels, self.classes),
        )
        return confidence * learning_effect / (2 - learning_effect), state | {
            "latest": latest_labels
        }
