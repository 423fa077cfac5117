"""Operations on pixel values, matching Pillow's.

Images are float32 (N, H, W, C) with integer values from 0 to 255, with C = 1 or 3.
A parameter has one value per image, shaped (N, 1, 1, 1).
"""

import tensorflow as tf


def blend_images(start: tf.Tensor, end: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Return start + factor·(end − start), clipped and truncated. Above 1, it extrapolates."""
    return tf.floor(tf.clip_by_value(start + factor * (end - start), 0.0, 255.0))


def compute_luma(images: tf.Tensor) -> tf.Tensor:
    """Return the ITU-R 601 grayscale images, shape (N, H, W, 1)."""
    if images.shape[-1] == 1:
        return images
    red, green, blue = tf.split(images, 3, axis=-1)
    return tf.floor(0.299 * red + 0.587 * green + 0.114 * blue + 0.5)


def adjust_brightness(images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blend from black (`factor` 0) to the images (1)."""
    return blend_images(0.0, images, factor)


def adjust_saturation(images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blend from grayscale (`factor` 0) to the images (1), as `ImageEnhance.Color` does."""
    return blend_images(compute_luma(images), images, factor)


def adjust_contrast(images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blend from the mean gray level (`factor` 0) to the images (1)."""
    mean = tf.reduce_mean(compute_luma(images), axis=[1, 2, 3], keepdims=True)
    return blend_images(tf.floor(mean + 0.5), images, factor)


def adjust_sharpness(images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blend from the smoothed images (`factor` 0) to the images (1)."""
    return blend_images(_apply_smooth_filter(images), images, factor)


def smooth_images(images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blend from the images (`factor` 0) to `ImageFilter.SMOOTH` (1)."""
    return blend_images(images, _apply_smooth_filter(images), factor)


def blur_images(images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blend from the images (`factor` 0) to `ImageFilter.BLUR` (1)."""
    ring = _compute_box_sum(images, 2) - _compute_box_sum(images, 1)
    return blend_images(images, _restore_border(images, ring / 16, 2), factor)


def invert(images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blend from the images (`factor` 0) to their negatives (1)."""
    return blend_images(images, 255 - images, factor)


def solarize(images: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    """Invert the pixel values at or above `threshold`."""
    return tf.where(images < tf.floor(threshold), images, 255 - images)


def posterize(images: tf.Tensor, bits: tf.Tensor) -> tf.Tensor:
    """Keep the `bits` most significant bits of each value."""
    dropped_bits = 8 - tf.minimum(tf.cast(bits, tf.int32), 8)
    step = tf.cast(tf.bitwise.left_shift(1, dropped_bits), tf.float32)
    return tf.floor(images / step) * step


def autocontrast(images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blend from the images (`factor` 0) to each channel stretched to the full range (1)."""
    low = tf.reduce_min(images, axis=[1, 2], keepdims=True)
    span = tf.reduce_max(images, axis=[1, 2], keepdims=True) - low
    # The small term keeps the brightest pixel from truncating to 254.
    stretched = tf.floor((images - low) * (255 / tf.maximum(span, 1.0)) + 1e-3)
    return blend_images(images, tf.where(span > 0, stretched, images), factor)


def equalize(images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blend from the images (`factor` 0) to each channel with a flat histogram (1)."""
    image_count, height, width, channels = images.shape
    planes = image_count * channels
    bin_indices = tf.cast(images, tf.int32) + 256 * tf.reshape(
        tf.range(planes), [image_count, 1, 1, channels]
    )
    histogram = tf.math.unsorted_segment_sum(tf.ones_like(images), bin_indices, planes * 256)
    histogram = tf.reshape(histogram, [planes, 256])
    cumulative_counts = tf.cumsum(histogram, axis=1, exclusive=True)
    # Pillow excludes the pixels of the highest value present from the count.
    pixel_count = tf.reduce_max(
        tf.where(histogram > 0, cumulative_counts, 0.0), axis=1, keepdims=True
    )
    step = tf.floor((pixel_count + 0.5) / 255)
    lookup_table = tf.floor((cumulative_counts + tf.floor(step / 2) + 0.5) / tf.maximum(step, 1.0))
    lookup_table = tf.where(step > 0, tf.minimum(lookup_table, 255.0), tf.range(256.0))
    return blend_images(images, tf.gather(tf.reshape(lookup_table, [-1]), bin_indices), factor)


def apply_cutout(
    images: tf.Tensor, size: tf.Tensor, row: tf.Tensor, column: tf.Tensor
) -> tf.Tensor:
    """Fill a box with gray. `size` and the center `row`, `column` are fractions of the sides."""

    def compute_axis_mask(side: int, center: tf.Tensor, shape: list[int]) -> tf.Tensor:
        extent = tf.floor(size * side)
        start_pixel = tf.floor(center * side) - tf.floor(extent / 2)
        pixels = tf.reshape(tf.range(side, dtype=tf.float32), shape)
        return (pixels >= start_pixel) & (pixels < start_pixel + extent)

    _, height, width, _ = images.shape
    box = compute_axis_mask(height, row, [1, -1, 1, 1]) & compute_axis_mask(
        width, column, [1, 1, -1, 1]
    )
    return tf.where(box, 127.0, images)


def _apply_smooth_filter(images: tf.Tensor) -> tf.Tensor:
    return _restore_border(images, (_compute_box_sum(images, 1) + 4 * images) / 13, 1)


def _compute_box_sum(images: tf.Tensor, radius: int) -> tf.Tensor:
    _, height, width, _ = images.shape
    padded = tf.pad(images, [[0, 0], [radius, radius], [radius, radius], [0, 0]])
    offsets = range(2 * radius + 1)
    rows = tf.add_n([padded[:, top : top + height] for top in offsets])
    return tf.add_n([rows[:, :, left : left + width] for left in offsets])


def _restore_border(images: tf.Tensor, filtered: tf.Tensor, radius: int) -> tf.Tensor:
    """Round a filter's output. Like Pillow, copy the pixels within `radius` of the border."""
    _, height, width, _ = images.shape
    rows, columns = tf.range(height)[:, None, None], tf.range(width)[:, None]
    is_inside = (rows >= radius) & (rows < height - radius)
    is_inside &= (columns >= radius) & (columns < width - radius)
    return tf.where(is_inside, tf.floor(filtered + 0.5), images)
