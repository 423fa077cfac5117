"""`Ops` on TensorFlow tensors. The weights may be tensors too, so they can be trained."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from libml.models.ops import Ops, Tensor


class TensorFlowOps(Ops):
    """`Ops` for one forward pass.

    Parameters
    ----------
    bfloat16 : bool
        Whether dense layers multiply in bfloat16.
    dropout_rate : float
    seed : int32 scalar tensor
        Each dropout mask derives from `seed` and the count of earlier `dropout` calls.
    """

    def __init__(self, bfloat16: bool = False, dropout_rate: float = 0.0, seed: Any = None) -> None:
        self._dense_dtype = tf.bfloat16 if bfloat16 else tf.float32
        self._dropout_rate, self._seed, self._dropout_count = dropout_rate, seed, 0

    def dense(self, x: Tensor, kernel: Any, bias: Any) -> Tensor:
        product = tf.cast(x, self._dense_dtype) @ tf.cast(kernel, self._dense_dtype)
        return tf.cast(product, tf.float32) + bias

    def gather_embeddings(self, table: Any, ids: Tensor) -> Tensor:
        return tf.gather(tf.transpose(table), ids)

    def dropout(self, x: Tensor) -> Tensor:
        if not self._dropout_rate:
            return x
        self._dropout_count += 1
        seed = [self._seed, self._dropout_count]
        is_kept = tf.random.stateless_uniform(tf.shape(x), seed, alg="philox") >= self._dropout_rate
        return x * (tf.cast(is_kept, x.dtype) / (1 - self._dropout_rate))

    def layer_norm(
        self, x: Tensor, scale: Tensor, shift: Tensor, epsilon: float, is_centered: bool
    ) -> Tensor:
        """Always subtract the mean: gradient steps do not keep the weights centered."""
        return super().layer_norm(x, scale, shift, epsilon, is_centered=False)

    def gelu(self, x: Tensor, approximate: bool) -> Tensor:
        return tf.nn.gelu(x, approximate)

    def softmax(self, x: Tensor) -> Tensor:
        return tf.nn.softmax(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return tf.sigmoid(x)

    def rsqrt(self, x: Tensor) -> Tensor:
        return tf.math.rsqrt(x)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return tf.cast(x, dtype)

    def greater(self, x: Tensor, other: Tensor) -> Tensor:
        return tf.cast(x > other, tf.float32)

    def exp(self, x: Tensor) -> Tensor:
        return tf.exp(x)

    def log(self, x: Tensor) -> Tensor:
        return tf.math.log(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return tf.sqrt(x)

    def square(self, x: Tensor) -> Tensor:
        return tf.square(x)

    def maximum(self, x: Tensor, other: Tensor | float) -> Tensor:
        return tf.maximum(x, other)

    def matmul(self, first: Tensor, second: Tensor) -> Tensor:
        return tf.matmul(first, second)

    def mean(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return tf.reduce_mean(x, axis=axis, keepdims=keepdims)

    def sum(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return tf.reduce_sum(x, axis=axis, keepdims=keepdims)

    def max(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return tf.reduce_max(x, axis=axis, keepdims=keepdims)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return tf.cumsum(x, axis)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return tf.reshape(x, shape)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return tf.transpose(x, axes)

    def expand_dims(self, x: Tensor, axis: int) -> Tensor:
        return tf.expand_dims(x, axis)

    def pad(self, x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
        return tf.pad(x, widths)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return tf.concat(parts, axis)
