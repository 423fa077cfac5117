"""The interface that a trainer requires of a modality's augmentation."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import tensorflow as tf


class View(NamedTuple):
    """Augmented items, with the random numbers that the network needs for each, as for dropout."""

    images: tf.Tensor
    noise: tf.Tensor

    def take_rows(self, rows: tf.Tensor) -> "View":
        """Return the items at the indices `rows`."""
        return View(tf.gather(self.images, rows), tf.gather(self.noise, rows))


def concat_views(*views: View) -> View:
    """Concatenate `views` along the batch axis."""
    return View(*(tf.concat(parts, axis=0) for parts in zip(*views, strict=True)))


class Views(Protocol):
    """Creates the weak and strong views of a batch."""

    # (step, bin_weights, batch) -> the labeled weak view, and the unlabeled weak and strong views
    augment_batch: Callable[..., tuple[View, View, View]]
    # (step, labeled part) -> a strong view at uniform magnitudes, its operations and magnitudes
    augment_probe: Callable[..., tuple[View, Any, Any]]
    has_bin_weights: bool  # whether these are `AdaptiveViews`

    @property
    def create_bin_weights(self) -> Callable[[], tf.Tensor]: ...


class AdaptiveViews(Views, Protocol):
    """Views with CTAugment's bin weights, which are updated from the predictions on a probe.

    Their `augment_probe` also takes `has_cutout`: whether to apply the final cutout.
    """

    update_bin_weights: Callable[..., tf.Tensor]
