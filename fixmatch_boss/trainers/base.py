"""The training step that every method shares: augment, compute the loss, update, average.

A method implements `compute_loss`. The semi-supervised loss is in `fixmatch.py`.
"""

import abc
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from fixmatch_boss.config.settings import TrainerSettings
from fixmatch_boss.trainers.interface import Metrics, State, Step
from fixmatch_boss.trainers.teacher_predictions import TeacherPredictions
from libml.augment.interface import AdaptiveViews, View, Views
from libml.data.array_datasets import ArrayDataset, LabeledDataset
from libml.data.batches import Batch, BatchSampler
from libml.distributed import collectives
from libml.models.network import Trainable
from libml.models.optimizers import Optimizer

FULL_LENGTH_STEPS = 50_000  # shorter runs get proportionally shorter averages and periods
_EMA_DECAY, _CTAUGMENT_DECAY = 0.999, 0.99  # FixMatch's values, for a full-length run
_WARM_UP_FRACTION = 0.05  # of the run, for the linear schedule


class StepLoss(NamedTuple):
    """The result of one replica's forward pass."""

    loss: tf.Tensor  # scalar; sums over the replicas to the global loss
    statistics: tf.Tensor  # this batch's flat batch-norm statistics
    method_state: State
    metrics: Metrics


class Trainer(abc.ABC):
    """The pure training step, `(state, batch) -> (state, metrics)`. It has no held-out data.

    Parameters
    ----------
    settings : TrainerSettings
    network : Trainable
    views : Views
        The weak and strong augmentation.
    optimizer : Optimizer
    prior : array of shape (C,)
        The class proportions that are expected in the pool.
    labeled, pool
        The labeled and the unlabeled training items.
    xla : bool
        Whether to compile the step with XLA.
    teacher : TeacherPredictions, optional
        A teacher's predictions on the pool, for `--guide`.
    """

    settings: TrainerSettings
    network: Trainable
    views: Views
    optimizer: Optimizer
    batches: BatchSampler
    prior: np.ndarray
    classes: int
    pool_size: int
    xla: bool
    compiled_step: Any

    def __init__(
        self,
        settings: TrainerSettings,
        network: Trainable,
        views: Views,
        optimizer: Optimizer,
        prior: np.ndarray,
        labeled: LabeledDataset,
        pool: ArrayDataset,
        xla: bool = False,
        teacher: TeacherPredictions | None = None,
    ) -> None:
        self.settings, self.pool_size, self.xla = settings, len(pool), xla
        self.prior, self.classes, self.teacher = prior.astype(np.float32), len(prior), teacher
        self.network, self.views, self.optimizer = network, views, optimizer
        self.labeled, self.pool = labeled, pool
        self.batch_sizes = settings.batch, settings.unlabeled_batch
        self.batches = BatchSampler(labeled, pool, *self.batch_sizes, settings.seed)
        self.compiled_step = tf.function(self.step, jit_compile=xla, autograph=False)
        self._infer = tf.function(
            self.predict_probabilities, autograph=False, reduce_retracing=True
        )

    def initial_method_state(self) -> State:
        """Return the tensors that the method keeps between steps. They are checkpointed."""
        return {}

    @abc.abstractmethod
    def compute_loss(self, step: Step, tape: tf.GradientTape) -> StepLoss:
        """Run the forward pass of `step`, while `tape` records the gradient of the weights."""

    def phase(self, step: int) -> Hashable:
        """Return a value that the hooks may branch on in Python. Each value compiles once."""
        return None

    def create_initial_state(self) -> State:
        """Return the state at step 0. Its keys are the checkpoint format.

        `average` is the EMA of `weights`, `statistics` the moving batch-norm statistics, and
        `rates` CTAugment's bin weights.
        """
        return {
            "step": tf.constant(0),
            "weights": self.network.initial_weights,
            **self.optimizer.create_initial_state(self.network.initial_weights),
            "average": self.network.initial_weights,
            "statistics": self.network.initial_statistics,
            "rates": self.views.create_bin_weights(),
            "method": self.initial_method_state(),
        }

    def step(self, state: State, batch: Batch, phase: Hashable = None) -> tuple[State, Metrics]:
        """Take one optimizer step on this replica's `batch`. Return the state and metrics."""
        views = self.views.augment_batch(state["step"], state["rates"], batch)
        step = Step(state, batch, phase, *views)
        with tf.GradientTape() as tape:
            tape.watch(state["weights"])
            loss, statistics, method_state, metrics = self.compute_loss(step, tape)
        gradient = collectives.all_reduce_sum(tape.gradient(loss, state["weights"]))
        updated = self.optimizer.apply_gradient(
            state, gradient, self.compute_learning_rate(state["step"])
        )
        statistics = collectives.all_reduce_sum(statistics) / collectives.count_replicas()
        # The EMA warms up, or a short run would be evaluated near its initial weights.
        warm_up_rate = 10 / (tf.cast(state["step"], tf.float32) + 10)
        rate = tf.maximum(1 - self.scale_decay(_EMA_DECAY), warm_up_rate)
        return {
            "step": state["step"] + 1,
            **updated,
            "average": state["average"] + rate * (updated["weights"] - state["average"]),
            "statistics": state["statistics"] + rate * (statistics - state["statistics"]),
            "rates": self._update_bin_weights(state, batch)
            if self.views.has_bin_weights
            else state["rates"],
            "method": method_state,
        }, {"loss": collectives.all_reduce_sum(loss), **metrics}

    def forward(self, state: State, view: View) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the training-mode logits (N, C) of `view`, and its batch-norm statistics."""
        return self.network.forward_train(state["weights"], *view)

    def compute_labeled_loss(self, logits: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Return this replica's part of the mean cross-entropy, for `logits` of shape (N, C)."""
        one_hot = tf.one_hot(batch.labels, self.classes, dtype=logits.dtype)
        mask = tf.cast(batch.labeled.mask, logits.dtype)
        return tf.reduce_sum(compute_cross_entropy(one_hot, logits) * mask) / self.settings.batch

    def compute_learning_rate(self, step: tf.Tensor) -> tf.Tensor:
        """Return the learning rate at the scalar `step`, according to `--schedule`."""
        progress = tf.cast(step, tf.float32) / self.settings.steps
        if self.settings.schedule == "linear":
            warm_up = (progress + 1 / self.settings.steps) / _WARM_UP_FRACTION
            decay = (1 - progress) / (1 - _WARM_UP_FRACTION)
            return self.settings.lr * tf.minimum(tf.minimum(warm_up, decay), 1.0)
        if self.settings.schedule == "steps":
            return self.settings.lr * 0.1 ** tf.floor(3 * progress)
        if self.settings.schedule == "late_steps":
            return self.settings.lr * 0.1 ** tf.maximum(tf.floor(4 * progress) - 1, 0)
        return self.settings.lr * tf.cos(7 * math.pi / 16 * progress)

    def scale_decay(self, full_length_decay: float) -> float:
        """Scale a moving average's decay from a full-length run to this run's length."""
        horizon = min(1.0, self.settings.steps / FULL_LENGTH_STEPS) / (1 - full_length_decay)
        return 1 - 1 / max(horizon, 10.0)

    def update_moving_averages(self, state: State, **values: tf.Tensor) -> State:
        """Return `state` with the named moving averages moved toward `values`."""
        rate = 1 - self.scale_decay(_EMA_DECAY)
        return state | {key: state[key] + rate * (new - state[key]) for key, new in values.items()}

    def predict_top_classes(self, state: State, images: ArrayDataset) -> np.ndarray:
        """Return each item's five most probable classes under the EMA weights, shape (N, 5)."""
        chunks = (
            self._infer(state["average"], state["statistics"], c) for c in images.iterate_chunks()
        )
        return np.concatenate([np.argsort(-chunk.numpy())[:, :5] for chunk in chunks])

    def predict_probabilities(
        self, weights: tf.Tensor, statistics: tf.Tensor, items: tf.Tensor
    ) -> tf.Tensor:
        """Return the inference-mode class probabilities of a batch, shape (N, C)."""
        return tf.nn.softmax(self.network.forward_inference(weights, statistics, items))

    def _update_bin_weights(self, state: State, batch: Batch) -> tf.Tensor:
        """Raise CTAugment's weights of the magnitudes at which the labels are still predicted."""
        views = cast(AdaptiveViews, self.views)
        view, operation_indices, magnitudes = views.augment_probe(
            state["step"],
            batch.labeled,
            has_cutout=False,  # as in FixMatch's code
        )
        probabilities = self.predict_probabilities(
            state["average"], state["statistics"], view.images
        )
        distance = tf.reduce_sum(tf.abs(probabilities - tf.one_hot(batch.labels, self.classes)), 1)
        local_results = (operation_indices, magnitudes, 1 - distance / 2, batch.labeled.mask)
        probe_results = (
            collectives.all_gather(x, batch.labeled.batch_indices) for x in local_results
        )
        return views.update_bin_weights(
            state["rates"], self.scale_decay(_CTAUGMENT_DECAY), *probe_results
        )


def compute_cross_entropy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Return the cross-entropy (N,) of `logits` (N, C) against the distributions `targets`."""
    return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)
