"""FreeMatch (Wang et al., 2023): self-adaptive thresholds and a class fairness loss."""

import tensorflow as tf

from fixmatch_boss.trainers.boss import Boss
from fixmatch_boss.trainers.interface import PseudoLabels, State, count_by_class
from libml.distributed import collectives

_FAIRNESS_WEIGHT = 0.001  # as in the USB benchmark


class FreeMatch(Boss):
    """Thresholds that track moving averages of the network's confidence."""

    def initial_method_state(self) -> State:
        uniform = tf.fill([self.classes], 1 / self.classes)
        averages = {"confidence": uniform[0], "probabilities": uniform, "histogram": uniform}
        return super().initial_method_state() | averages

    def thresholds(self, guess: PseudoLabels, state: State) -> tuple[tf.Tensor, State]:
        """Return t·m / max m, for the moving mean confidence t and mean probabilities m."""
        state = self.update_moving_averages(
            state,
            confidence=guess.mean(guess.confidence),
            probabilities=guess.mean(guess.probabilities),
            histogram=guess.mean(guess.one_hot),
        )
        if (self.settings.dataset or "").startswith("svhn"):
            state["confidence"] = tf.minimum(state["confidence"], 0.95)
        relative = state["probabilities"] / tf.reduce_max(state["probabilities"])
        return state["confidence"] * tf.gather(relative, guess.labels), state

    def extra_loss(self, strong_logits: tf.Tensor, weights: tf.Tensor, state: State) -> tf.Tensor:
        """Return λ·Σ norm(m/h)·log norm(m′/h′), with m′ and h′ of the accepted strong views."""
        accepted, labels = tf.cast(weights > 0, tf.float32), tf.argmax(strong_logits, axis=1)
        sums = collectives.all_reduce_sum_with_gradient(
            tf.tensordot(accepted, tf.nn.softmax(strong_logits), 1)
        )
        counts = collectives.all_reduce_sum(count_by_class(labels, accepted, self.classes))
        expected = _normalize_ratio(state["probabilities"], state["histogram"])
        fairness = tf.reduce_sum(expected * tf.math.log(_normalize_ratio(sums, counts) + 1e-12))
        return collectives.divide_among_replicas(
            _FAIRNESS_WEIGHT * fairness * tf.sign(tf.reduce_sum(counts))
        )


def _normalize_ratio(means: tf.Tensor, histogram: tf.Tensor) -> tf.Tensor:
    # The histogram of a class that is never predicted decays toward 0, which could overflow.
    ratio = means * tf.where(histogram > 1e-12, 1 / tf.maximum(histogram, 1e-12), 0.0)
    return tf.math.divide_no_nan(ratio, tf.reduce_sum(ratio))
