"""Batch order and long-tailed splits, which need no TensorFlow."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from libml.data.array_datasets import ArrayDataset
from libml.data.batches import ShuffledSampler
from libml.data.splits import LongTailSplit


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 8))
def test_batches_visit_each_image_once_per_pass_on_any_number_of_replicas(count, batch, replicas):
    shuffler = ShuffledSampler(ArrayDataset.from_array(np.arange(count)), batch, (1,))
    parts = [shuffler.get_part(step, r, replicas) for step in range(count) for r in range(replicas)]
    stream = np.concatenate([part.indices[part.mask > 0] for part in parts])
    assert (np.sort(stream.reshape(batch, count)) == np.arange(count)).all()
    assert (shuffler.get_part(count - 1, 0, 1).indices == stream[-batch:]).all()


def test_a_long_tail_has_the_papers_sizes():
    labels = np.arange(50000) % 10
    labeled, unlabeled = LongTailSplit(100, 1500, 3000, 1).draw_indices(labels, "0123456789")
    assert np.bincount(labels[labeled]).tolist() == [1500, 899, 539, 323, 193, 116, 69, 41, 25, 15]
    assert np.bincount(labels[unlabeled])[[0, 9]].tolist() == [3000, 30]
    assert not set(labeled) & set(unlabeled)
