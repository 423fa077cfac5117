"""Sampling a pool by one class's probability, so that an audit meets enough of a rare class."""

import numpy as np
from scipy.optimize import brentq

# The sampling rate is constant over the highest probabilities, and then falls as a power of the
# rank. Tuned for a class of 3% and 200 answers, of which over 22 must be of that class.
_MIN_DENSE_FRACTION, _DECAY_EXPONENT = 0.15, 6.0
_DENSE_MULTIPLE = 1.5  # of the class's predicted size, so that a common class is covered whole
# Further items are drawn uniformly. More of the same kind would only narrow a bound that assumes
# the class to be absent from low probabilities, without testing that assumption.
MAX_WEIGHTED_COUNT = 200


def compute_sampling_rates(probabilities: np.ndarray) -> np.ndarray:
    """Return relative sampling rates, above 0, from one class's (pool_size,) `probabilities`."""
    pool_size = len(probabilities)
    predicted_fraction = np.count_nonzero(probabilities > 0.5) / max(1, pool_size)
    dense_fraction = max(_MIN_DENSE_FRACTION, _DENSE_MULTIPLE * predicted_fraction)
    rank_fractions = 1 - np.searchsorted(np.sort(probabilities), probabilities) / pool_size
    return np.minimum(1, dense_fraction / rank_fractions) ** _DECAY_EXPONENT


def draw_weighted_order(rates: np.ndarray, seed: int, previous_count: int = 0) -> np.ndarray:
    """Return the indices of `rates` in the order of successive sampling without replacement.

    Every prefix is such a sample, so a person may stop early. Once `MAX_WEIGHTED_COUNT` items are
    drawn, including `previous_count` in earlier calls, the rest are in uniformly random order.
    """
    generator = np.random.default_rng([seed, 1, previous_count])  # independent of other draws
    order = np.argsort(generator.exponential(size=len(rates)) / rates)
    generator.shuffle(order[max(0, MAX_WEIGHTED_COUNT - previous_count) :])
    return order


def compute_inclusion_probabilities(
    rates: np.ndarray, total_count: int, uniform_count: int = 0
) -> np.ndarray:
    """Return each item's probability of being in either of two samples (Rosén's approximation).

    Parameters
    ----------
    rates : array of shape (pool_size,), from `compute_sampling_rates`
    total_count : int
        The number of distinct items in both samples.
    uniform_count : int
        The size of the simple random sample. The other one is from `draw_weighted_order`.
    """
    if total_count in (uniform_count, len(rates)):
        return np.full(len(rates), max(1, total_count) / len(rates))

    missed_fraction = 1 - uniform_count / len(rates)  # by uniform draws
    if (extra_count := total_count - uniform_count - MAX_WEIGHTED_COUNT) > 0:
        missed_fraction *= 1 - extra_count / (len(rates) - total_count + extra_count)

    def compute_probabilities(time: float) -> np.ndarray:
        return 1 - missed_fraction * np.exp(-rates * time)

    max_time = np.log(2 * len(rates)) / rates.min()  # under half an item is left by then
    time = brentq(lambda time: compute_probabilities(time).sum() - total_count, 0, max_time)
    return compute_probabilities(time)
