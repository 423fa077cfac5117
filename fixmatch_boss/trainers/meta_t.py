"""Meta-T (Wei et al., 2024): a meta-learned network predicts each pseudo-label's threshold."""

from functools import partial

import tensorflow as tf

from fixmatch_boss.trainers import threshold_network
from fixmatch_boss.trainers.base import compute_cross_entropy
from fixmatch_boss.trainers.boss import Boss
from fixmatch_boss.trainers.interface import PseudoLabels, State, Step
from fixmatch_boss.trainers.threshold_network import compute_acceptance, compute_meta_gradient
from libml.distributed import collectives


class MetaT(Boss):
    """Trains the threshold network to minimize the labeled loss after a lookahead step."""

    def initial_method_state(self) -> State:
        return super().initial_method_state() | {
            "class_means": tf.fill([self.classes] * 2, 1 / self.classes),
            "network": threshold_network.create_initial_state(
                2 * self.classes, self.settings.seed, self.settings.meta_hidden
            ),
        }

    def phase(self, step: int) -> bool:
        return step % self.settings.meta_period == 0

    def thresholds(self, guess: PseudoLabels, state: State) -> tuple[tf.Tensor, State]:
        counts = guess.count()[:, None]
        sums = tf.matmul(guess.one_hot * guess.mask[:, None], guess.probabilities, transpose_a=True)
        means = tf.where(counts > 0, sums / tf.maximum(counts, 1), state["class_means"])
        state = self.update_moving_averages(state, class_means=means)
        inputs = tf.concat([guess.probabilities, tf.gather(state["class_means"], guess.labels)], 1)
        if guess.step.phase:
            gradient = self._compute_threshold_gradient(
                guess, threshold_network.predict_thresholds(state["network"], inputs)
            )
            state["network"] = threshold_network.update_weights(state["network"], inputs, gradient)
        return threshold_network.predict_thresholds(state["network"], inputs), state

    def accept(self, guess: PseudoLabels, thresholds: tf.Tensor, state: State) -> tf.Tensor:
        return compute_acceptance(guess.confidence, thresholds)

    def compute_lookahead_rate(self, step: Step) -> tf.Tensor:
        """Return the learning rate of the lookahead step."""
        return self.settings.wu * self.compute_learning_rate(step.state["step"])

    def compute_meta_loss(self, step: Step, weights: tf.Tensor) -> tf.Tensor:
        """Return the meta objective at the flat lookahead `weights`."""
        logits, _ = self.forward(step.state | {"weights": weights}, step.labeled)
        return self.compute_labeled_loss(logits, step.batch)

    def _compute_threshold_gradient(self, guess: PseudoLabels, thresholds: tf.Tensor) -> tf.Tensor:
        """Return the gradient of the meta objective with respect to `thresholds`, shape (N,)."""
        step, unlabeled = guess.step, guess.step.batch.unlabeled
        targets = tf.gather(guess.one_hot, unlabeled.batch_indices)

        def compute_item_losses(weights: tf.Tensor) -> tf.Tensor:
            logits, _ = self.forward(step.state | {"weights": weights}, step.strong)
            return (
                compute_cross_entropy(targets, logits)
                * unlabeled.mask
                / self.settings.unlabeled_batch
            )

        accepted = tf.gather(
            compute_acceptance(guess.confidence, thresholds), unlabeled.batch_indices
        )
        learning_rate, meta_loss = (
            self.compute_lookahead_rate(step),
            partial(self.compute_meta_loss, step),
        )
        local_gradient = compute_meta_gradient(
            step.state["weights"], learning_rate, accepted, compute_item_losses, meta_loss
        )
        return collectives.all_gather(local_gradient, unlabeled.batch_indices)
