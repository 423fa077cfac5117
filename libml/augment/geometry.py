"""Geometric operations. They use gathers, since TensorFlow's own warp has no XLA kernel.

An affine operation returns Pillow's six coefficients (a, b, c, d, e, f): the output pixel at
(x, y) shows the input at (a·x + b·y + c, d·x + e·y + f). A whole batch then needs one warp.
"""

import math

import tensorflow as tf

Affine = tuple[tf.Tensor | float, ...]
IDENTITY: Affine = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)


def rotate(degrees: tf.Tensor, height: int, width: int) -> Affine:
    """Rotate counterclockwise about the center."""
    cos, sin = tf.cos(degrees * math.pi / 180), tf.sin(degrees * math.pi / 180)
    x, y = width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def shear_x(slope: tf.Tensor, height: int, width: int) -> Affine:
    """Shear horizontally about the top edge."""
    return 1.0, slope, 0.0, 0.0, 1.0, 0.0


def shear_y(slope: tf.Tensor, height: int, width: int) -> Affine:
    """Shear vertically about the left edge."""
    return 1.0, 0.0, 0.0, slope, 1.0, 0.0


def translate_x(fraction: tf.Tensor, height: int, width: int) -> Affine:
    """Translate left by a `fraction` of the width."""
    return 1.0, 0.0, fraction * width, 0.0, 1.0, 0.0


def translate_y(fraction: tf.Tensor, height: int, width: int) -> Affine:
    """Translate up by a `fraction` of the height."""
    return 1.0, 0.0, 0.0, 0.0, 1.0, fraction * height


def zoom_center(margin: tf.Tensor, height: int, width: int) -> Affine:
    """Crop the fraction `margin` from each edge, and resize the rest to the full size."""
    return 1 - 2 * margin, 0.0, margin * width, 0.0, 1 - 2 * margin, margin * height


def stretch_x(amount: tf.Tensor, height: int, width: int) -> Affine:
    """Narrow the image about its center, or widen it if `amount` is negative."""
    return 1 + amount, 0.0, -amount * width / 2, 0.0, 1.0, 0.0


def shear_x_centered(slope: tf.Tensor, height: int, width: int) -> Affine:
    """Shear horizontally about the center."""
    return 1.0, slope, -slope * height / 2, 0.0, 1.0, 0.0


def warp_images(
    images: tf.Tensor, source_indices: tf.Tensor, affine: Affine, extend_edges: bool
) -> tf.Tensor:
    """Apply `affine` to `images[source_indices]`, with nearest-neighbor sampling.

    `images` has shape (M, H, W, C), `source_indices` (N,), and each coefficient (N, 1, 1, 1).
    Pixels from outside the image are black, or repeat the edge if `extend_edges`.
    """
    _, height, width, _ = images.shape
    a, b, c, d, e, f = affine
    y, x = (tf.cast(axis, tf.float32) + 0.5 for axis in _create_pixel_grid(images))
    columns = tf.cast(tf.floor(a * x + b * y + c), tf.int32)
    rows = tf.cast(tf.floor(d * x + e * y + f), tf.int32)
    nearest = tf.clip_by_value(rows, 0, height - 1), tf.clip_by_value(columns, 0, width - 1)
    is_inside = (rows == nearest[0]) & (columns == nearest[1])
    pixels = _gather_pixels(images, source_indices, *nearest)
    return pixels if extend_edges else tf.where(is_inside, pixels, 0.0)


def shift_images(
    images: tf.Tensor, down: tf.Tensor, right: tf.Tensor, mirror: tf.Tensor
) -> tf.Tensor:
    """Flip where `mirror` is true, then shift by whole pixels with reflect padding."""
    _, height, width, _ = images.shape
    y, x = _create_pixel_grid(images)
    rows, columns = _reflect_coordinates(y - down, height), _reflect_coordinates(x - right, width)
    return _gather_pixels(
        images, tf.range(images.shape[0]), rows, tf.where(mirror, width - 1 - columns, columns)
    )


def _create_pixel_grid(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    _, height, width, _ = images.shape
    return tf.reshape(tf.range(height), [1, -1, 1, 1]), tf.reshape(tf.range(width), [1, 1, -1, 1])


def _reflect_coordinates(pixels: tf.Tensor, side: int) -> tf.Tensor:
    return side - 1 - tf.abs(side - 1 - tf.abs(pixels))


def _gather_pixels(
    images: tf.Tensor, source_indices: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor
) -> tf.Tensor:
    _, height, width, channels = images.shape
    flat_indices = (tf.reshape(source_indices, [-1, 1, 1, 1]) * height + rows) * width + columns
    return tf.gather(tf.reshape(images, [-1, channels]), flat_indices[..., 0])
