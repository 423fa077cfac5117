"""BOSS (Smith and Conovaloff, 2022): FixMatch with class balancing of the pseudo-labels.

cₙ is the number of pseudo-labels of class n in the global unlabeled batch, and ĉₙ the number of
those that pass their threshold. Δ is `--delta`.

    --balance   threshold of class n        weight of an accepted item
    0           τ                           1
    1           τ − Δ·(1 − cₙ / max c)      1
    2           τ                           ∝ 1 / cₙ
    3           τ                           ∝ 1 / ĉₙ
    4           τ − Δ·(1 − cₙ / max c)      ∝ 1 / ĉₙ

Counts are divided by the class prior. With a uniform prior, and `--count_window`, `--align` and
`--guide` at 0, this is exactly the paper's rule.
"""

import tensorflow as tf

from fixmatch_boss.trainers.alignment import align_distribution
from fixmatch_boss.trainers.fixmatch import FixMatch
from fixmatch_boss.trainers.interface import PseudoLabels, State, Verdict
from fixmatch_boss.trainers.teacher_guidance import apply_teacher


class Boss(FixMatch):
    """Class balancing around FixMatch's hooks, so that `--balance` works with any subclass."""

    def initial_method_state(self) -> State:
        """Return the alignment's logit bias, cₙ (`guessed`), ĉₙ (`accepted`), and the teacher."""
        state = dict.fromkeys(("bias", "guessed", "accepted"), tf.zeros([self.classes]))
        teacher_state = self.teacher.to_state(self.prior) if self.teacher else {}
        return state | tf.nest.map_structure(tf.constant, teacher_state)

    def weigh(self, guess: PseudoLabels, state: State) -> Verdict:
        """Return the targets and class-balanced loss weights of the global unlabeled batch."""
        settings = self.settings
        # Two extensions that the papers' recipes turn off.
        if self.teacher:
            guess, state = apply_teacher(guess, state, settings)
        prior = state["prior"] if self.teacher else tf.constant(self.prior)
        if settings.align:
            guess, state = align_distribution(guess, state, prior, settings)

        thresholds, state = self.thresholds(guess, state)
        class_counts = self._accumulate_counts(state["guessed"], guess.count(), prior)
        state = state | {"guessed": class_counts}
        if settings.balance in (1, 4):
            offsets = compute_threshold_offsets(class_counts / prior, settings.delta)
            thresholds -= tf.gather(offsets, guess.labels)

        weights = self.accept(guess, thresholds, state) * guess.mask
        accepted_counts = self._accumulate_counts(state["accepted"], guess.count(weights), prior)
        state = state | {"accepted": accepted_counts}
        if settings.balance in (2, 3, 4):
            counts = class_counts if settings.balance == 2 else accepted_counts
            weights = compute_inverse_count_weights(weights, guess.labels, counts / prior)
        return Verdict(self.targets(guess, state), weights, state, thresholds)

    def _accumulate_counts(
        self, previous_counts: tf.Tensor, batch_counts: tf.Tensor, prior: tf.Tensor
    ) -> tf.Tensor:
        """Return a decayed sum that spans `count_window` expected items of the rarest class."""
        window = float(self.settings.count_window or 0)
        expected_count = self.settings.unlabeled_batch * tf.reduce_min(prior)
        decay = 1 - expected_count / tf.maximum(expected_count, window)
        return batch_counts + decay * previous_counts


def compute_threshold_offsets(class_counts: tf.Tensor, delta: float) -> tf.Tensor:
    """Return Δ·(1 − cₙ / max c) for `class_counts` c of shape (C,)."""
    return delta * (1 - tf.math.divide_no_nan(class_counts, tf.reduce_max(class_counts)))


def compute_inverse_count_weights(
    weights: tf.Tensor, labels: tf.Tensor, class_counts: tf.Tensor
) -> tf.Tensor:
    """Divide each weight by its class's count, and rescale to the same sum (the paper's Z).

    Parameters
    ----------
    weights : float32 tensor of shape (N,)
        The loss weights before balancing; 0 for a rejected item.
    labels : int32 tensor of shape (N,)
        The pseudo-labels.
    class_counts : float32 tensor of shape (C,)
    """
    balanced = tf.math.divide_no_nan(weights, tf.gather(class_counts, labels))
    return balanced * tf.math.divide_no_nan(tf.reduce_sum(weights), tf.reduce_sum(balanced))
