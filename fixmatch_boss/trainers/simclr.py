"""SimCLR (Chen et al., 2020): self-supervised pretraining on the pool, for `--pretrain_epochs`.

    zᵢ = normalize(projector(features(view i)))             two views of each of N images
    L = mean over i of −log [exp(zᵢ·zⱼ / T) / Σ over k ≠ i of exp(zᵢ·zₖ / T)]

j is the other view of the image of view i, and T is the temperature.
"""

import numpy as np
import tensorflow as tf

from fixmatch_boss.config.settings import TrainerSettings
from fixmatch_boss.trainers.base import StepLoss, Trainer
from fixmatch_boss.trainers.interface import Step
from libml.augment.interface import Views, concat_views
from libml.data.array_datasets import ArrayDataset, LabeledDataset
from libml.data.batches import BatchSampler
from libml.distributed import collectives
from libml.models.network import Trainable
from libml.models.optimizers import Optimizer

TEMPERATURE = 0.3  # between SimCLR's values for ImageNet (0.1) and for long CIFAR-10 runs (0.5)
_MASKED_LOGIT = -1e4


class SimClr(Trainer):
    """The contrastive step. It receives no labeled item. See `Trainer` for the parameters."""

    def __init__(
        self,
        settings: TrainerSettings,
        network: Trainable,
        views: Views,
        optimizer: Optimizer,
        pool: ArrayDataset,
        xla: bool = False,
    ) -> None:
        no_labels = LabeledDataset(pool.select(slice(0)), np.zeros(0, int))
        super().__init__(settings, network, views, optimizer, np.zeros(0), no_labels, pool, xla)
        self.batch_sizes = 0, settings.unlabeled_batch
        self.batches = BatchSampler(no_labels, pool, *self.batch_sizes, settings.seed)

    def compute_loss(self, step: Step, tape: tf.GradientTape) -> StepLoss:
        """Return this replica's part of the loss. The negatives come from the global batch."""
        outputs, statistics = self.forward(step.state, concat_views(step.weak, step.strong))
        pairs = tf.stack(tf.split(tf.math.l2_normalize(outputs, axis=1), 2), axis=1)
        pairs = collectives.all_gather_with_gradient(pairs, step.batch.unlabeled.batch_indices)
        loss = compute_contrastive_loss(pairs[: self.settings.unlabeled_batch])  # without padding
        return StepLoss(collectives.divide_among_replicas(loss), statistics, {}, {})


def compute_contrastive_loss(pairs: tf.Tensor) -> tf.Tensor:
    """Return the NT-Xent loss of `pairs` (N, 2, D): the unit embeddings of two views per image."""
    embeddings = tf.reshape(pairs, [-1, pairs.shape[-1]])
    logits = tf.matmul(embeddings, embeddings / TEMPERATURE, transpose_b=True)
    logits += _MASKED_LOGIT * tf.eye(embeddings.shape[0], dtype=logits.dtype)
    positive_logits = tf.reduce_sum(pairs[:, 0] * pairs[:, 1], axis=1) / TEMPERATURE
    return tf.reduce_mean(tf.reduce_logsumexp(logits, axis=1)) - tf.reduce_mean(positive_logits)
