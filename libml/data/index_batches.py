"""Batches without their items, for data that is already on the device."""

import numpy as np

from libml.data.array_datasets import ArrayDataset, LabeledDataset
from libml.data.batches import BatchSampler


def create_index_sampler(
    labels: np.ndarray, pool_size: int, batch_size: int, unlabeled_batch_size: int, seed: int
) -> BatchSampler:
    """Return a sampler that draws the usual `indices`, and whose `inputs` are placeholders.

    `labels` has one class index per labeled item. See `BatchSampler` for the other parameters.
    """
    labeled, pool = (
        ArrayDataset.from_array(np.zeros(item_count, np.uint8))
        for item_count in (len(labels), pool_size)
    )
    return BatchSampler(
        LabeledDataset(labeled, labels), pool, batch_size, unlabeled_batch_size, seed
    )
