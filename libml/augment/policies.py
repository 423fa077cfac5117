"""RandAugment and CTAugment: sampling each image's operations and magnitudes."""

import numpy as np
import tensorflow as tf

from libml.augment import color, geometry
from libml.augment.views import OPERATIONS_PER_IMAGE, Operation

# Three random numbers per operation: its index, its bin, and the offset within the bin.
POLICY_NOISE = 3 * OPERATIONS_PER_IMAGE
_MAX_BINS = 17
_ENHANCERS = (
    color.adjust_brightness,
    color.adjust_saturation,
    color.adjust_contrast,
    color.adjust_sharpness,
)
_BLENDED_OPERATIONS = (
    color.autocontrast,
    color.blur_images,
    color.equalize,
    color.invert,
    color.smooth_images,
)
_SHEARS = (geometry.shear_x, geometry.shear_y)


def list_randaugment_operations() -> list[Operation]:
    """Return RandAugment's operations, with the USB benchmark's ranges."""
    return [
        Operation(None),
        Operation(color.autocontrast, 1, 1),
        Operation(color.equalize, 1, 1),
        *(Operation(function, 0.05, 0.95) for function in _ENHANCERS),
        Operation(color.posterize, 4, 8),
        Operation(color.solarize, 0, 256),
        Operation(geometry.rotate, -30, 30),
        *(Operation(function, -0.3, 0.3) for function in _SHEARS),
        Operation(geometry.translate_x, -0.3, 0.3),
        Operation(geometry.translate_y, -0.3, 0.3),
    ]


def list_warp_operations() -> list[Operation]:
    """Return RandAugment's operations plus more geometric ones, which help with few labels."""
    return [
        *list_randaugment_operations(),
        *[Operation(geometry.stretch_x, -0.4, 0.4)] * 2,
        Operation(geometry.zoom_center, -0.15, 0.15),
        Operation(geometry.rotate, -30, 30),
        Operation(geometry.shear_x_centered, -0.5, 0.5),
    ]


def list_gentle_operations() -> list[Operation]:
    """Return the geometric operations and mild color ones, for classes that differ by color."""
    return [
        Operation(None),
        *(Operation(function, 0.6, 1.4) for function in _ENHANCERS),
        *(operation for operation in list_warp_operations() if operation.is_geometric),
    ]


def have_low_variance(images: np.ndarray) -> bool:
    """Return whether `images` (N, H, W, C) vary more in mean color than within an image."""
    within_variance = np.mean([image.var(axis=(0, 1)) for image in images])
    return bool(images.mean(axis=(1, 2)).var(axis=0).mean() > within_variance)


def list_ctaugment_operations(translation: float = 0.3) -> list[Operation]:
    """Return CTAugment's operations. `translation` is the maximum, as a fraction of the side."""
    return [
        Operation(None, bins=0),
        *(Operation(function) for function in _BLENDED_OPERATIONS),
        *(Operation(function, 0.1, 2.0) for function in _ENHANCERS),
        Operation(color.apply_cutout, 0, 0.5),
        Operation(color.posterize, 1, 9, bins=8),
        Operation(color.solarize, 0, 256),
        Operation(geometry.rotate, -45, 45),
        *(Operation(function, -0.3, 0.3) for function in _SHEARS),
        Operation(geometry.translate_x, -translation, translation),
        Operation(geometry.translate_y, -translation, translation),
        Operation(geometry.zoom_center, 0, 0.25),
    ]


class Policy:
    """Samples operations uniformly, and magnitudes uniformly or by CTAugment's bin weights."""

    def __init__(self, operations: list[Operation]) -> None:
        self.operations = operations
        self._bins = [operation.bins for operation in operations]

    def create_bin_weights(self) -> tf.Tensor:
        """Return the initial bin weights, shape (operations, bins)."""
        return tf.ones([len(self.operations), _MAX_BINS])

    def sample_operations(
        self, noise: tf.Tensor, bin_weights: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return operation indices and magnitudes in [0, 1), each of shape (N, K).

        `noise` is uniform, of shape (N, 3·K). Without `bin_weights`, magnitudes are uniform.
        """
        operation_noise, bin_noise, offset_noise = tf.split(noise, 3, axis=1)
        operation_indices = tf.minimum(
            tf.cast(operation_noise * len(self._bins), tf.int32), len(self._bins) - 1
        )
        if bin_weights is None:
            return operation_indices, offset_noise
        bin_counts = tf.maximum(self._bins, 1)
        probabilities = (bin_weights + 0.01) * tf.sequence_mask(bin_counts, _MAX_BINS, tf.float32)
        probabilities /= tf.reduce_max(probabilities, axis=1, keepdims=True)
        cumulative = tf.gather(
            tf.cumsum(tf.where(probabilities < 0.8, 0.0, probabilities), axis=1), operation_indices
        )
        is_below = cumulative <= bin_noise[..., None] * cumulative[..., -1:]
        bins = tf.reduce_sum(tf.cast(is_below, tf.float32), axis=-1)
        return operation_indices, (bins + offset_noise) / tf.cast(
            tf.gather(bin_counts, operation_indices), tf.float32
        )

    def update_bin_weights(
        self,
        bin_weights: tf.Tensor,
        decay: float,
        operation_indices: tf.Tensor,
        magnitudes: tf.Tensor,
        proximity: tf.Tensor,
        mask: tf.Tensor,
    ) -> tf.Tensor:
        """Return `bin_weights` with each used bin moved toward its images' mean `proximity`.

        Parameters
        ----------
        bin_weights : tensor of shape (operations, bins)
        decay : float
            Applied once per use of a bin.
        operation_indices, magnitudes : tensors of shape (N, K)
            The operations that each probe image received.
        proximity : tensor of shape (N,)
            1 − ½‖p − one-hot label‖₁.
        mask : tensor of shape (N,)
            0 for padding.
        """
        bins = tf.cast(
            magnitudes * tf.cast(tf.gather(self._bins, operation_indices), tf.float32), tf.int32
        )
        uses = tf.one_hot(operation_indices * _MAX_BINS + bins, len(self._bins) * _MAX_BINS)
        uses = tf.reshape(tf.reduce_sum(uses, axis=1) * mask[:, None], [-1, *bin_weights.shape])
        use_counts = tf.reduce_sum(uses, axis=0)
        target = tf.math.divide_no_nan(tf.tensordot(proximity, uses, 1), use_counts)
        return target + decay**use_counts * (bin_weights - target)
