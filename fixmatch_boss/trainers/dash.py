"""Dash (Xu et al., 2021): accept a pseudo-label if its loss is below a decaying bound."""

import tensorflow as tf

from fixmatch_boss.trainers.boss import Boss
from fixmatch_boss.trainers.interface import PseudoLabels, State
from libml.distributed import collectives

_PAPER_STEPS, _PAPER_WARM_UP, _PAPER_PERIOD = 2**20, 2048, 10240
_MIN_BOUND = 0.05  # the paper's value


class Dash(Boss):
    """A threshold on the pseudo-label's likelihood, with sharpened targets at first."""

    def initial_method_state(self) -> State:
        return super().initial_method_state() | {"rho": tf.zeros([]), "bound": tf.zeros([])}

    @property
    def warm_up_steps(self) -> int:
        """The supervised steps: scaled to the run, but enough to fit the labeled items."""
        steps = self.settings.steps
        return max(1, min(100, steps // 10), steps * _PAPER_WARM_UP // _PAPER_STEPS)

    def phase(self, step: int) -> bool:
        return step < self.warm_up_steps

    def thresholds(self, guess: PseudoLabels, state: State) -> tuple[tf.Tensor, State]:
        """Return exp(−bound), where bound = max(1.0001·1.27^(−k)·ρ, 0.05)."""
        step_index = guess.step.state["step"]
        if guess.step.phase:
            rate = tf.maximum(0.1, 1 / tf.cast(step_index + 1, tf.float32))
            state = state | {
                "rho": state["rho"]
                + rate * (self._compute_strong_labeled_loss(guess) - state["rho"])
            }
        period = self.settings.steps * _PAPER_PERIOD / _PAPER_STEPS
        period_count = tf.floor(
            tf.cast(tf.maximum(step_index - self.warm_up_steps, 0), tf.float32) / period
        )
        bound = tf.maximum(1.0001 * 1.27**-period_count * state["rho"], _MIN_BOUND)
        return tf.fill(guess.confidence.shape, tf.exp(-bound)), state | {"bound": bound}

    def accept(self, guess: PseudoLabels, thresholds: tf.Tensor, state: State) -> tf.Tensor:
        log_probabilities = tf.math.log(guess.probabilities + 1e-12)
        likelihood = tf.exp(tf.reduce_sum(self.targets(guess, state) * log_probabilities, axis=1))
        return tf.cast(likelihood >= thresholds, tf.float32) * (not guess.step.phase)

    def targets(self, guess: PseudoLabels, state: State) -> tf.Tensor:
        squares = guess.probabilities**2
        sharpened = squares / tf.reduce_sum(squares, axis=1, keepdims=True)
        return tf.where(state["bound"] > _MIN_BOUND, sharpened, guess.one_hot)

    def _compute_strong_labeled_loss(self, guess: PseudoLabels) -> tf.Tensor:
        """Return the labeled loss on strong views. On weak views, a few labels soon give 0."""
        step = guess.step
        view = self.views.augment_probe(step.state["step"], step.batch.labeled)[0]
        return collectives.all_reduce_sum(
            self.compute_labeled_loss(self.forward(step.state, view)[0], step.batch)
        )
