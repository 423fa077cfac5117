import functools

import numpy as np
import pytest
import tensorflow as tf
from data_fixtures import build_tiny_trainer
from hypothesis import given
from hypothesis import strategies as st

from fixmatch_boss.trainers.interface import PseudoLabels

get_trainer = functools.cache(
    lambda balance: build_tiny_trainer(balance=balance, confidence=0.95, align=0)
)


def compute_weights(balance, labels, confidences, mask=None):
    confidences = np.float32(confidences)[:, None]
    probabilities = np.where(np.eye(3)[labels], confidences, (1 - confidences) / 2)
    mask = np.ones(len(labels)) if mask is None else mask
    guess = PseudoLabels(
        tf.constant(probabilities), tf.range(len(labels)), tf.constant(mask, "float32"), None
    )
    trainer = get_trainer(balance)
    return trainer.weigh(guess, trainer.initial_method_state()).weights.numpy()


@pytest.mark.parametrize(
    "balance, expected",
    [
        (0, [1, 1, 1, 0, 1, 0]),
        (1, [1, 1, 1, 0, 1, 1]),
        (2, [0.8, 0.8, 0.8, 0, 1.6, 0]),
        (3, [2 / 3, 2 / 3, 2 / 3, 0, 2, 0]),
        (4, [5 / 6, 5 / 6, 5 / 6, 0, 1.25, 1.25]),
    ],
)
def test_the_worked_example(balance, expected):
    actual = compute_weights(balance, [0, 0, 0, 0, 1, 1], [0.99, 0.97, 0.96, 0.90, 0.98, 0.85])
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


pseudo_label_lists = st.lists(
    st.tuples(st.integers(0, 2), st.floats(0.4, 1)), min_size=1, max_size=30
)


@given(st.integers(0, 4), pseudo_label_lists)
def test_weights_sum_to_the_number_accepted_and_padding_changes_nothing(balance, pairs):
    labels, confidences = map(list, zip(*pairs, strict=True))
    unpadded = compute_weights(balance, labels, confidences)
    assert unpadded.sum() == pytest.approx((unpadded > 0).sum(), rel=1e-5)
    padded = compute_weights(
        balance, labels + [0, 0], confidences + [1, 1], [1] * len(labels) + [0, 0]
    )
    np.testing.assert_allclose(padded, [*unpadded, 0, 0], rtol=1e-5)


@pytest.mark.parametrize("balance", range(5))
def test_nothing_accepted_gives_zeros_not_nan(balance):
    assert compute_weights(balance, [0, 1], [0.4, 0.5]).tolist() == [0, 0]
