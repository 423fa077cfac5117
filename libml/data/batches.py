"""Batches as a function of (seed, step), so that a resumed run equals an uninterrupted one."""

from typing import NamedTuple

import numpy as np

from libml.data.array_datasets import ArrayDataset, LabeledDataset


class BatchPart(NamedTuple):
    """The labeled or the unlabeled part of one replica's batch. Each field has a row per item."""

    inputs: np.ndarray  # pixels or token ids
    indices: np.ndarray  # into the labeled set or the pool
    batch_indices: np.ndarray  # indices into the global batch
    mask: np.ndarray  # 0 for padding


class Batch(NamedTuple):
    """One replica's input to a training step."""

    labeled: BatchPart
    labels: np.ndarray
    unlabeled: BatchPart


class ShuffledSampler:
    """An infinite stream of batches from `dataset`, reshuffled at every epoch."""

    def __init__(self, dataset: ArrayDataset, batch_size: int, seed: tuple[int, ...]) -> None:
        self._dataset, self._batch_size, self._seed = dataset, batch_size, seed
        self._epoch, self._permutation = -1, np.arange(0)

    def get_part(self, step: int, replica_index: int, replica_count: int) -> BatchPart:
        """Return one replica's shard of the batch, padded to ceil(batch_size / replica_count)."""
        shard_size = -(-self._batch_size // replica_count)
        start = replica_index * shard_size
        batch_indices = np.arange(start, start + shard_size, dtype=np.int32)
        # Padding repeats real items, so that it does not distort batch-norm statistics.
        wrapped_indices = batch_indices.astype(np.int64) % max(self._batch_size, 1)
        stream_indices = step * self._batch_size + wrapped_indices
        epochs, offsets = np.divmod(stream_indices, max(len(self._dataset), 1))
        indices = np.empty(shard_size, np.int32)
        for epoch in np.unique(epochs):
            indices[epochs == epoch] = self._get_permutation(int(epoch))[offsets[epochs == epoch]]
        mask = (batch_indices < self._batch_size).astype(np.float32)
        return BatchPart(self._dataset[indices], indices, batch_indices, mask)

    def _get_permutation(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            generator = np.random.default_rng([*self._seed, epoch])
            self._epoch, self._permutation = epoch, generator.permutation(len(self._dataset))
        return self._permutation


class BatchSampler:
    """Pairs independently shuffled batches of the labeled set and of the pool."""

    def __init__(
        self,
        labeled: LabeledDataset,
        pool: ArrayDataset,
        batch_size: int,
        unlabeled_batch_size: int,
        seed: int,
    ) -> None:
        self._labels = labeled.labels.astype(np.int32)
        self._labeled_sampler = ShuffledSampler(labeled.inputs, batch_size, (seed, 0))
        self._pool_sampler = ShuffledSampler(pool, unlabeled_batch_size, (seed, 1))

    def get_batch(self, step: int, replica_index: int = 0, replica_count: int = 1) -> Batch:
        """Return one replica's batch for `step`."""
        labeled = self._labeled_sampler.get_part(step, replica_index, replica_count)
        unlabeled = self._pool_sampler.get_part(step, replica_index, replica_count)
        return Batch(labeled, self._labels[labeled.indices], unlabeled)
