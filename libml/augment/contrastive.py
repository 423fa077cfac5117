"""SimCLR's augmentation (Chen et al., 2020): a random resized crop, then color distortion."""

import math

import tensorflow as tf

from libml.augment import color

CONTRASTIVE_NOISE = 11
_MIN_CROP_AREA = 0.25  # of the image; SimCLR's 0.08 leaves too few pixels of a small image
_MAX_ASPECT_RATIO = 4 / 3
# SimCLR's values for CIFAR-10. The hue shift is a fraction of a full turn.
_JITTER_PROBABILITY, _JITTER_STRENGTH, _MAX_HUE_SHIFT, _GRAYSCALE_PROBABILITY = 0.8, 0.4, 0.1, 0.2


def create_contrastive_view(
    images: tf.Tensor, noise: tf.Tensor, view_size: int, mirror: bool
) -> tf.Tensor:
    """Return float32 views of shape (N, view_size, view_size, C), with values from 0 to 255.

    Parameters
    ----------
    images : tensor of shape (N, H, W, C)
    noise : float32 tensor of shape (N, CONTRASTIVE_NOISE)
        Uniform in [0, 1).
    view_size : int
    mirror : bool
        Whether to flip half of the views horizontally.
    """
    area, aspect, top, left, flip = tf.unstack(noise[:, :5], axis=1)
    side = tf.sqrt(_MIN_CROP_AREA + (1 - _MIN_CROP_AREA) * area)
    stretch = _MAX_ASPECT_RATIO ** (aspect - 0.5)
    height, width = tf.minimum(side / stretch, 1.0), tf.minimum(side * stretch, 1.0)
    top, left, is_flipped = top * (1 - height), left * (1 - width), (flip < 0.5) & mirror
    left, width = tf.where(is_flipped, left + width, left), tf.where(is_flipped, -width, width)
    crops = crop_and_resize(images, top, left, height, width, view_size)
    return _distort_colors(crops, noise[:, 5:])


def crop_and_resize(
    images: tf.Tensor,
    top: tf.Tensor,
    left: tf.Tensor,
    height: tf.Tensor,
    width: tf.Tensor,
    size: int,
) -> tf.Tensor:
    """Resample a box of each image bilinearly. `tf.image.crop_and_resize` has no XLA kernel.

    Parameters
    ----------
    images : tensor of shape (N, H, W, C)
    top, left, height, width : float32 tensors of shape (N,)
        Fractions of the image's sides. A negative `width` flips the box.
    size : int
        The side of the output, in pixels.
    """

    def compute_weights(start: tf.Tensor, extent: tf.Tensor, side: int) -> tf.Tensor:
        centers = start[:, None] + extent[:, None] * (tf.range(size, dtype=tf.float32) + 0.5) / size
        coordinates = tf.clip_by_value(centers * side - 0.5, 0.0, side - 1.0)
        return tf.nn.relu(1 - tf.abs(coordinates[..., None] - tf.range(side, dtype=tf.float32)))

    row_weights = compute_weights(top, height, images.shape[1])
    column_weights = compute_weights(left, width, images.shape[2])
    rows = tf.einsum("nyh,nhwc->nywc", row_weights, tf.cast(images, tf.float32))
    return tf.einsum("nxw,nywc->nyxc", column_weights, rows)


def shift_hue(images: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    """Rotate the colors of `images` (N, H, W, C) about the gray axis, by `turns` (N, 1, 1, 1)."""
    if images.shape[-1] == 1:
        return images
    red, green, blue = tf.split(images, 3, axis=-1)
    gray, angle = (red + green + blue) / 3, 2 * math.pi * turns
    cross_product = tf.concat([blue - green, red - blue, green - red], axis=-1) / math.sqrt(3)
    rotated = gray + (images - gray) * tf.cos(angle) + cross_product * tf.sin(angle)
    return tf.clip_by_value(rotated, 0.0, 255.0)


def _distort_colors(images: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    jitter, grayscale, *uniforms = tf.unstack(noise[:, None, None, None, :], axis=-1)
    brightness, contrast, saturation, hue = (
        tf.where(jitter < _JITTER_PROBABILITY, 2 * uniform - 1, 0.0) for uniform in uniforms
    )
    images = color.adjust_brightness(images, 1 + _JITTER_STRENGTH * brightness)
    images = color.adjust_contrast(images, 1 + _JITTER_STRENGTH * contrast)
    images = shift_hue(images, _MAX_HUE_SHIFT * hue)
    factor = tf.where(grayscale < _GRAYSCALE_PROBABILITY, 0.0, 1 + _JITTER_STRENGTH * saturation)
    return color.adjust_saturation(images, factor)
