"""FixMatch (Sohn et al., 2020): pseudo-label a weak view, and train on a strong view.

    q = softmax(model(weak(u)))                                    no gradient
    L = mean CE(y, model(weak(x))) + λu · mean 1[max q ≥ τ] · CE(argmax q, model(strong(u)))

x is the labeled batch, u the unlabeled batch, τ is `--confidence` and λu is `--wu`. Weight decay
is part of the optimizer. The other semi-supervised methods override the hooks of this class.
"""

import math

import tensorflow as tf

from fixmatch_boss.trainers.base import StepLoss, Trainer, compute_cross_entropy
from fixmatch_boss.trainers.interface import Metrics, PseudoLabels, State, Step, Verdict
from libml.augment.interface import concat_views
from libml.distributed import collectives

_MIN_ACCEPTED_WEIGHT = 1e-3  # a soft weight below this counts as a rejected pseudo-label


class FixMatch(Trainer):
    """Pseudo-labeling with a fixed confidence threshold.

    In the hooks, `guess` holds the predictions on the global unlabeled batch of N items and C
    classes, and `state` is the method's state (see `initial_method_state`).
    """

    def thresholds(self, guess: PseudoLabels, state: State) -> tuple[tf.Tensor, State]:
        """Return each item's confidence threshold τ, shape (N,), and the next state."""
        return tf.fill(guess.confidence.shape, self.settings.confidence), state

    def accept(self, guess: PseudoLabels, thresholds: tf.Tensor, state: State) -> tf.Tensor:
        """Return each item's loss weight in [0, 1], shape (N,): 1[max q ≥ τ]."""
        return tf.cast(guess.confidence >= thresholds, tf.float32)

    def targets(self, guess: PseudoLabels, state: State) -> tf.Tensor:
        """Return the target distributions, shape (N, C): one-hot argmax q."""
        return guess.one_hot

    def weigh(self, guess: PseudoLabels, state: State) -> Verdict:
        """Return the targets and loss weights of the global unlabeled batch."""
        thresholds, state = self.thresholds(guess, state)
        weights = self.accept(guess, thresholds, state) * guess.mask
        return Verdict(self.targets(guess, state), weights, state, thresholds)

    def extra_loss(self, strong_logits: tf.Tensor, weights: tf.Tensor, state: State) -> tf.Tensor:
        """Return this replica's part of an additional scalar loss term.

        Parameters
        ----------
        strong_logits : float32 tensor of shape (rows, C)
            The logits of this replica's strong views.
        weights : float32 tensor of shape (rows,)
            Their loss weights.
        state : dict
            The method's state, as `weigh` returned it.
        """
        return tf.zeros([])

    def compute_loss(self, step: Step, tape: tf.GradientTape) -> StepLoss:
        """Return labeled loss + λu · unlabeled loss + `extra_loss`, for this replica."""
        settings, state, unlabeled = self.settings, step.state, step.batch.unlabeled
        is_joint = settings.weak_pass == "joint"

        # Predict on the weak views: in one batch with the other views, or in a forward-only pass.
        if is_joint:
            all_views = concat_views(step.labeled, step.strong, step.weak)
            logits, statistics = self.forward(state, all_views)
            logits, weak_logits = tf.split(logits, [-1, unlabeled.mask.shape[0]])
        with tape.stop_recording():
            if not is_joint:
                weak_logits, statistics = self.forward(state, step.weak)

            # Pseudo-label and threshold the global batch, then select this replica's rows.
            guess = _gather_pseudo_labels(weak_logits, step)
            verdict = self.weigh(guess, state["method"])
            targets = tf.gather(verdict.targets, unlabeled.batch_indices)
            weights = tf.gather(verdict.weights, unlabeled.batch_indices) * unlabeled.mask
        if not is_joint:
            rows = self._select_accepted_rows(weights)
            targets, weights = tf.gather(targets, rows), tf.gather(weights, rows)
            logits, _ = self.forward(state, concat_views(step.labeled, step.strong.take_rows(rows)))

        labeled_logits, strong_logits = tf.split(logits, [step.batch.labels.shape[0], -1])
        labeled_loss = self.compute_labeled_loss(labeled_logits, step.batch)
        item_losses = compute_cross_entropy(targets, strong_logits)
        # Rejected items count in the denominator, as in the paper.
        unlabeled_loss = tf.reduce_sum(weights * item_losses) / settings.unlabeled_batch
        extra_loss = self.extra_loss(strong_logits, weights, verdict.state)
        loss = labeled_loss + settings.wu * unlabeled_loss + extra_loss
        metrics = _compute_metrics(guess, verdict, labeled_loss)
        return StepLoss(loss, statistics, verdict.state, metrics)

    def _select_accepted_rows(self, weights: tf.Tensor) -> tf.Tensor:
        """Return the accepted rows' indices, padded with rejected rows to a bucket size."""
        if self.xla:
            return tf.range(weights.shape[0])
        # Each batch size builds its own convolution kernels, so small batches get fewer buckets.
        bucket_size = math.ceil(weights.shape[0] / (16 if weights.shape[0] > 200 else 8))
        is_accepted = tf.cast(weights > _MIN_ACCEPTED_WEIGHT, tf.int32)
        row_count = tf.maximum(-(-tf.reduce_sum(is_accepted) // bucket_size), 1) * bucket_size
        return tf.argsort(-is_accepted, stable=True)[:row_count]


def _gather_pseudo_labels(weak_logits: tf.Tensor, step: Step) -> PseudoLabels:
    """Return q = softmax(weak_logits) without gradient, all-gathered over the replicas."""
    unlabeled = step.batch.unlabeled
    local_values = tf.nn.softmax(tf.stop_gradient(weak_logits)), unlabeled.indices, unlabeled.mask
    probabilities, indices, mask = (
        collectives.all_gather(value, unlabeled.batch_indices) for value in local_values
    )
    return PseudoLabels(probabilities, indices, mask, step)


def _compute_metrics(guess: PseudoLabels, verdict: Verdict, labeled_loss: tf.Tensor) -> Metrics:
    metrics = {
        "labeled_loss": collectives.all_reduce_sum(labeled_loss),
        "confidence": guess.mean(guess.confidence),
        "pseudo_labels": guess.count(),
        "accepted": guess.count(tf.cast(verdict.weights > _MIN_ACCEPTED_WEIGHT, tf.float32)),
    }
    if verdict.thresholds is not None:
        metrics["thresholds"] = guess.count(verdict.thresholds)
    return metrics
