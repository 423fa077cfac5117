"""`Ops` built from Keras's built-in layers, so that a saved model loads without this package."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from libml.models.layers import use_mixed_bfloat16
from libml.models.ops import InputSignature, Ops, Tensor


class KerasOps(Ops):
    """`Ops` on the symbolic tensors of a functional model. Weights are NumPy arrays."""

    def dense(self, x: Tensor, kernel: Any, bias: Any) -> Tensor:
        if bias.ndim == 1:
            layer = layers.Dense(len(bias), kernel_initializer="zeros")
        else:
            layer = layers.EinsumDense("btp,pd->btd", bias.shape, None, "td", "zeros")
        return _apply_layer(layer, x, kernel, bias)

    def gather_embeddings(self, table: Any, ids: Tensor) -> Tensor:
        embeddings = np.asarray(table).T
        layer = layers.Embedding(*embeddings.shape, embeddings_initializer="zeros")
        return _apply_layer(layer, ids, embeddings)

    def rescale(self, x: Tensor, scale: np.ndarray, shift: np.ndarray) -> Tensor:
        return layers.Rescaling(scale.tolist(), shift.tolist())(x)

    def layer_norm(
        self, x: Tensor, scale: np.ndarray, shift: np.ndarray, epsilon: float, is_centered: bool
    ) -> Tensor:
        return _apply_layer(layers.LayerNormalization(epsilon=epsilon), x, scale, shift)

    def gelu(self, x: Tensor, approximate: bool) -> Tensor:
        return keras.ops.gelu(x, approximate)

    def softmax(self, x: Tensor) -> Tensor:
        return keras.ops.softmax(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return keras.ops.sigmoid(x)

    def rsqrt(self, x: Tensor) -> Tensor:
        return keras.ops.rsqrt(x)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return keras.ops.cast(x, dtype)

    def greater(self, x: Tensor, other: Tensor) -> Tensor:
        return keras.ops.cast(keras.ops.greater(x, other), "float32")

    def exp(self, x: Tensor) -> Tensor:
        return keras.ops.exp(x)

    def log(self, x: Tensor) -> Tensor:
        return keras.ops.log(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return keras.ops.sqrt(x)

    def square(self, x: Tensor) -> Tensor:
        return keras.ops.square(x)

    def maximum(self, x: Tensor, other: Tensor | float) -> Tensor:
        return keras.ops.maximum(x, other)

    def matmul(self, first: Tensor, second: Tensor) -> Tensor:
        return keras.ops.matmul(first, second)

    def mean(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return keras.ops.mean(x, axis=axis, keepdims=keepdims)

    def sum(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return keras.ops.sum(x, axis=axis, keepdims=keepdims)

    def max(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return keras.ops.max(x, axis=axis, keepdims=keepdims)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return keras.ops.cumsum(x, axis)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return keras.ops.reshape(x, shape)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return keras.ops.transpose(x, axes)

    def expand_dims(self, x: Tensor, axis: int) -> Tensor:
        return keras.ops.expand_dims(x, axis)

    def pad(self, x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
        return keras.ops.pad(x, widths)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return keras.ops.concatenate(parts, axis)


def build_keras_model(
    function: Callable[..., Any], inputs: Sequence[InputSignature], bfloat16: bool = False
) -> keras.Model:
    """Build a Keras model that computes `function(ops, *input_tensors)`.

    A uint8 input becomes float32, as is usual for pixels in Keras.
    """
    with use_mixed_bfloat16(bfloat16):
        tensors = [
            keras.Input(batch_shape=shape, name=name, dtype=dtype.replace("uint8", "float32"))
            for name, shape, dtype in inputs
        ]
        return keras.Model(tensors if tensors[1:] else tensors[0], function(KerasOps(), *tensors))


def _apply_layer(layer: layers.Layer, x: Tensor, *weights: np.ndarray) -> Tensor:
    output = layer(x)  # builds the layer, which must precede set_weights
    layer.set_weights([np.asarray(array) for array in weights])
    return output
