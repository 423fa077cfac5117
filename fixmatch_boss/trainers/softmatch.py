"""SoftMatch (Chen et al., 2023): truncated Gaussian weights in place of a threshold."""

import tensorflow as tf

from fixmatch_boss.trainers.alignment import reweight_probabilities
from fixmatch_boss.trainers.boss import Boss
from fixmatch_boss.trainers.interface import PseudoLabels, State


class SoftMatch(Boss):
    """Down-weights a pseudo-label whose aligned confidence is below the moving mean."""

    def initial_method_state(self) -> State:
        uniform = tf.fill([self.classes], 1 / self.classes)
        averages = {"probabilities": uniform, "mean": uniform[0], "variance": tf.ones([])}
        return super().initial_method_state() | averages

    def thresholds(self, guess: PseudoLabels, state: State) -> tuple[tf.Tensor, State]:
        mean_probabilities, item_count = guess.mean(guess.probabilities), tf.reduce_sum(guess.mask)
        previous_mean = tf.where(
            guess.step.state["step"] == 0, mean_probabilities, state["probabilities"]
        )
        state = self.update_moving_averages(
            state | {"probabilities": previous_mean}, probabilities=mean_probabilities
        )
        confidence = self._compute_aligned_confidence(guess, state)
        mean = guess.mean(confidence)
        variance = guess.mean((confidence - mean) ** 2) * item_count / tf.maximum(item_count - 1, 1)
        state = self.update_moving_averages(state, mean=mean, variance=variance)
        return tf.fill(confidence.shape, state["mean"]), state

    def accept(self, guess: PseudoLabels, thresholds: tf.Tensor, state: State) -> tf.Tensor:
        """Return exp(−2·min(p − mean, 0)² / variance)."""
        deficit = tf.minimum(self._compute_aligned_confidence(guess, state) - thresholds, 0)
        return tf.exp(-2 * deficit**2 / (state["variance"] + 1e-12))

    def _compute_aligned_confidence(self, guess: PseudoLabels, state: State) -> tf.Tensor:
        factors = self.prior / (state["probabilities"] + 1e-9)
        return tf.reduce_max(reweight_probabilities(guess.probabilities, factors), axis=1)
