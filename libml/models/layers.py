"""Building blocks. A network is described once and built twice: for training, and for inference.

The inference build has Keras's own layers only, so it loads without this package.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

EPSILON = 1e-3
_VECTOR_WIDTH = 16  # channels; oneDNN uses another kernel below this


@contextmanager
def use_mixed_bfloat16(enabled: bool) -> Iterator[None]:
    """Create layers that keep float32 weights, and compute in bfloat16 if `enabled`."""
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16" if enabled else "float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


class BatchStatisticsNorm(keras.layers.BatchNormalization):
    """Batch norm on TensorFlow's fused kernel, which Keras 3 does not use.

    Training overwrites the moving statistics with the batch's own. The trainer averages them.
    """

    def call(self, inputs: tf.Tensor, training: bool = False, mask: Any = None) -> tf.Tensor:
        def normalize_inputs(**options: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            return tf.compat.v1.nn.fused_batch_norm(
                inputs, self.gamma.value, self.beta.value, epsilon=self.epsilon, **options
            )

        if not training:
            mean, variance = self.moving_mean.value, self.moving_variance.value
            return normalize_inputs(mean=mean, variance=variance, is_training=False)[0]
        outputs, mean, variance = normalize_inputs()
        self.moving_mean.assign(mean)
        self.moving_variance.assign(variance)
        return outputs


class Shake(keras.layers.Layer):
    """Mixes two branches by one random number per image, and their gradients by another."""

    def __init__(self, noise_index: int) -> None:
        super().__init__()
        self.noise_index = noise_index

    def call(self, inputs: list[tf.Tensor], training: bool = False) -> tf.Tensor:
        first, second, noise = inputs
        if not training:
            return (first + second) / 2
        forward, backward = (
            noise[:, 2 * self.noise_index + direction, None, None, None] for direction in (0, 1)
        )
        difference = first - second
        return second + backward * difference + tf.stop_gradient((forward - backward) * difference)


class LayerFactory:
    """Creates one network's layers: the training variants if `noise` is an input tensor."""

    def __init__(self, seed: int, noise: keras.KerasTensor | None) -> None:
        self._seeds = keras.random.SeedGenerator(seed)
        self._noise = noise
        self.noise_size = 0

    def apply_conv(self, x: keras.KerasTensor, filters: int, size: int, stride: int = 1) -> Any:
        """Apply a `size` x `size` convolution with same padding and no bias."""
        # On one pixel a stride changes nothing, but oneDNN's bfloat16 gradient is then wrong.
        stride = min(stride, x.shape[1])
        if size == 1 < stride and x.shape[-1] < _VECTOR_WIDTH and self._noise is not None:
            # On AVX2, oneDNN's gradient of such a convolution is wrong, and overruns its memory.
            x, stride = x[:, ::stride, ::stride], 1
        initializer = keras.initializers.RandomNormal(
            0, math.sqrt(2 / (size**2 * filters)), self._seeds
        )
        return keras.layers.Conv2D(
            filters, size, stride, "same", use_bias=False, kernel_initializer=initializer
        )(x)

    def create_dense(self, units: int) -> keras.layers.Dense:
        """Return a dense layer with `units` outputs."""
        initializer = keras.initializers.GlorotNormal(self._seeds)
        return keras.layers.Dense(units, kernel_initializer=initializer)

    def apply_batch_norm(self, x: keras.KerasTensor) -> Any:
        """Apply batch normalization."""
        layer = keras.layers.BatchNormalization if self._noise is None else BatchStatisticsNorm
        return layer(epsilon=EPSILON)(x)

    def apply_shake(self, first: keras.KerasTensor, second: keras.KerasTensor) -> Any:
        """Mix two branches: randomly in training, equally at inference."""
        if self._noise is None:
            return keras.layers.Average()([first, second])
        self.noise_size += 2
        return Shake(self.noise_size // 2 - 1)([first, second, self._noise])
