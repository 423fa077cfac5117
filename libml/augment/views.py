"""The weak and the strong view.

Both are pure functions of the images and of `noise`: uniform numbers in [0, 1), a row per image.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from libml.augment import color, geometry

OPERATIONS_PER_IMAGE = 2
WEAK_NOISE = 3
# A weak view, then a center for each operation that may need one and for the final cutout.
STRONG_NOISE = WEAK_NOISE + 2 * (OPERATIONS_PER_IMAGE + 1)


@dataclass(frozen=True)
class Operation:
    """A function of `color` or `geometry`, and its parameter at magnitudes 0 and 1."""

    function: Callable[..., Any] | None
    low: float = 0.0
    high: float = 1.0
    bins: int = 17

    @property
    def is_geometric(self) -> bool:
        return self.function is not None and self.function.__module__ == geometry.__name__


def create_weak_view(images: tf.Tensor, noise: tf.Tensor, mirror: bool) -> tf.Tensor:
    """Flip half of the images if `mirror`, then shift each by up to an eighth of the side.

    `images` has shape (N, H, W, C) and `noise` (N, WEAK_NOISE). The result is float32.
    """
    _, height, width, _ = images.shape
    down, right, flip_noise = _unstack_noise(noise)

    def compute_offset(uniform: tf.Tensor, side: int) -> tf.Tensor:
        max_offset = side // 8
        return (
            tf.minimum(tf.cast(uniform * (2 * max_offset + 1), tf.int32), 2 * max_offset)
            - max_offset
        )

    shifted = geometry.shift_images(
        images,
        compute_offset(down, height),
        compute_offset(right, width),
        (flip_noise < 0.5) & mirror,
    )
    return tf.cast(shifted, tf.float32)


def create_strong_view(
    images: tf.Tensor,
    operations: Sequence[Operation],
    operation_indices: tf.Tensor,
    magnitudes: tf.Tensor,
    noise: tf.Tensor,
    mirror: bool,
    cutout_size: tf.Tensor | float = 0.5,
    extend_edges: bool = False,
) -> tf.Tensor:
    """Apply a weak view, K operations per image, and a cutout. The result is float32.

    Parameters
    ----------
    images : tensor of shape (N, H, W, C)
    operations : sequence of Operation
    operation_indices, magnitudes : tensors of shape (N, K)
    noise : tensor of shape (N, WEAK_NOISE + 2·(K + 1))
    mirror : bool
        Whether the weak view flips.
    cutout_size : float, or tensor of shape (N, 1, 1, 1)
        As a fraction of the side.
    extend_edges : bool
        Whether a warp repeats the edge pixels, instead of filling with black.
    """
    images = create_weak_view(images, noise[:, :WEAK_NOISE], mirror)
    *centers, last_center = tf.split(noise[:, WEAK_NOISE:], operation_indices.shape[1] + 1, axis=1)
    for operation_number, center in enumerate(centers):
        images = apply_operations(
            images,
            operations,
            operation_indices[:, operation_number],
            magnitudes[:, operation_number],
            center,
            extend_edges,
        )
    return color.apply_cutout(images, cutout_size, *_unstack_noise(last_center))


def apply_operations(
    images: tf.Tensor,
    operations: Sequence[Operation],
    operation_indices: tf.Tensor,
    magnitudes: tf.Tensor,
    center: tf.Tensor,
    extend_edges: bool = False,
) -> tf.Tensor:
    """Apply one operation to each image, with static shapes. The indices must be about uniform.

    Each color operation runs on a fixed number of slots, which overflows with probability 10⁻⁹.
    The affine operations combine into one warp, which also gathers each image from its slot.
    `operation_indices` and `magnitudes` have shape (N,), and the cutout's `center` (N, 2).
    """
    image_count, height, width, _ = images.shape
    expected_count = image_count / len(operations)
    slot_count = min(image_count, math.ceil(expected_count + 6 * expected_count**0.5 + 7))
    magnitudes, affine = tf.reshape(magnitudes, [-1, 1, 1, 1]), geometry.IDENTITY
    versions, source_indices = [images], tf.range(image_count)
    slots = tf.range(slot_count)[:, None]
    for index, operation in enumerate(operations):
        if (function := operation.function) is None:
            continue
        is_selected = tf.equal(operation_indices, index)
        parameter = operation.low + magnitudes * (operation.high - operation.low)
        if operation.is_geometric:
            mask = tf.reshape(is_selected, [-1, 1, 1, 1])
            triples = zip(
                function(parameter, height, width), geometry.IDENTITY, affine, strict=True
            )
            # Where this operation is selected, `affine` still holds the identity's coefficients.
            affine = tuple(
                old if isinstance(new, float) and new == identity else tf.where(mask, new, old)
                for new, identity, old in triples
            )
            continue
        slot = tf.cumsum(tf.cast(is_selected, tf.int32), exclusive=True)
        rows = tf.reduce_sum(tf.cast(slot <= slots, tf.int32), axis=1) - 1
        cutout_center = _unstack_noise(center) if function is color.apply_cutout else []
        start_index = image_count + slot_count * (len(versions) - 1)
        source_indices = tf.where(
            is_selected & (slot < slot_count), start_index + slot, source_indices
        )
        versions.append(
            function(*(tf.gather(x, rows) for x in (images, parameter, *cutout_center)))
        )
    return geometry.warp_images(tf.concat(versions, axis=0), source_indices, affine, extend_edges)


def _unstack_noise(noise: tf.Tensor) -> list[tf.Tensor]:
    return tf.unstack(noise[:, None, None, None, :], axis=-1)
