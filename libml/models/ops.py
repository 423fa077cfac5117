"""The `Ops` interface, in which the transformer and the head are written, and its NumPy backend.

The other `*_ops` modules implement it for Keras, LiteRT, ONNX and TensorFlow, so each formula is
written once for inference, training and every export format.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

# A backend's tensor type. Each supports + - * / and indexing of the second axis, as in x[:, 1:].
Tensor = Any


class InputSignature(NamedTuple):
    """The signature of one model input. A dynamic dimension is None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str

    @classmethod
    def for_images(cls, shape: tuple[int, ...]) -> "InputSignature":
        """Return the signature of a uint8 batch of images of `shape` (height, width, channels)."""
        return cls("images", (None, *shape), "uint8")


class GraphNode(ABC):
    """A symbolic tensor, whose arithmetic appends operators to its graph."""

    __array_ufunc__ = None  # so that `array * node` dispatches to __rmul__

    @abstractmethod
    def emit_arithmetic(self, type_name: str, first: Any, second: Any) -> Self:
        """Append the operator `type_name`: "Add", "Sub", "Mul" or "Div"."""

    def __add__(self, other: Any) -> Self:
        return self.emit_arithmetic("Add", self, other)

    def __sub__(self, other: Any) -> Self:
        return self.emit_arithmetic("Sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.emit_arithmetic("Sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.emit_arithmetic("Mul", self, other)

    def __truediv__(self, other: Any) -> Self:
        return self.emit_arithmetic("Div", self, other)

    __radd__, __rmul__ = __add__, __mul__


class Ops(ABC):
    """Tensor operations. A method without a docstring behaves as NumPy's function of that name."""

    @abstractmethod
    def dense(self, x: Tensor, kernel: Any, bias: Any) -> Tensor:
        """Return x @ kernel + bias.

        Parameters
        ----------
        x : Tensor of shape (..., inputs)
        kernel : array or Int8Kernel of shape (inputs, outputs)
        bias : array of shape (outputs,) or (tokens, outputs)
            The second form includes position embeddings.
        """

    @abstractmethod
    def gather_embeddings(self, table: Any, ids: Tensor) -> Tensor:
        """Return the columns `ids` of `table` (width, vocabulary), with shape (*ids.shape, width).

        The table has a kernel's layout, so that an Int8Kernel has one scale per embedding.
        """

    @abstractmethod
    def gelu(self, x: Tensor, approximate: bool) -> Tensor:
        """Apply GELU, with the tanh approximation if `approximate`."""

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor:
        """Apply softmax over the last axis."""

    @abstractmethod
    def sigmoid(self, x: Tensor) -> Tensor:
        """Return 1 / (1 + exp(-x))."""

    @abstractmethod
    def rsqrt(self, x: Tensor) -> Tensor:
        """Return 1 / sqrt(x)."""

    @abstractmethod
    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """Convert `x` to the dtype with NumPy's name `dtype`."""

    @abstractmethod
    def greater(self, x: Tensor, other: Tensor) -> Tensor:
        """Return float32 ones where x > other, and zeros elsewhere."""

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def log(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def sqrt(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def square(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def maximum(self, x: Tensor, other: Tensor | float) -> Tensor: ...

    @abstractmethod
    def matmul(self, first: Tensor, second: Tensor) -> Tensor: ...

    @abstractmethod
    def mean(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor: ...

    @abstractmethod
    def sum(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor: ...

    @abstractmethod
    def max(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor: ...

    @abstractmethod
    def cumsum(self, x: Tensor, axis: int) -> Tensor: ...

    @abstractmethod
    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def expand_dims(self, x: Tensor, axis: int) -> Tensor: ...

    @abstractmethod
    def pad(self, x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor: ...

    @abstractmethod
    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...

    def dropout(self, x: Tensor) -> Tensor:
        """Return `x` unchanged. A backend that trains overrides this."""
        return x

    def rescale(self, x: Tensor, scale: np.ndarray, shift: np.ndarray) -> Tensor:
        """Return x * scale + shift, for constants `scale` and `shift` of shape (x.shape[-1],)."""
        return x * scale + shift

    def layer_norm(
        self, x: Tensor, scale: np.ndarray, shift: np.ndarray, epsilon: float, is_centered: bool
    ) -> Tensor:
        """Normalize the last axis. With `is_centered`, its mean is known to be 0 already."""
        x = x if is_centered else x - self.mean(x, axis=-1, keepdims=True)
        variance = self.mean(self.square(x), axis=-1, keepdims=True)
        return self.rescale(x * self.rsqrt(variance + epsilon), scale, shift)

    def l2_normalize(self, x: Tensor) -> Tensor:
        """Scale the last axis to an L2 norm of 1. A zero vector stays zero."""
        return x * self.rsqrt(self.sum(self.square(x), axis=-1, keepdims=True) + 1e-18)


class NumPyOps(Ops):
    """`Ops` on NumPy arrays."""

    def dense(self, x: Tensor, kernel: Any, bias: Any) -> Tensor:
        return x @ kernel + bias

    def gather_embeddings(self, table: Any, ids: Tensor) -> Tensor:
        return np.asarray(table).T[ids]

    def gelu(self, x: Tensor, approximate: bool) -> Tensor:
        if approximate:
            return x * (1 + np.tanh((2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x))) / 2
        from scipy.special import ndtr  # slow to import, and `predict` never needs it

        return x * ndtr(x)

    def softmax(self, x: Tensor) -> Tensor:
        exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
        return exponentials / exponentials.sum(axis=-1, keepdims=True)

    def sigmoid(self, x: Tensor) -> Tensor:
        return (1 + np.tanh(x / 2)) / 2  # cannot overflow

    def rsqrt(self, x: Tensor) -> Tensor:
        return x**-0.5

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.astype(dtype)

    def greater(self, x: Tensor, other: Tensor) -> Tensor:
        return np.greater(x, other).astype(np.float32)

    def exp(self, x: Tensor) -> Tensor:
        return np.exp(x)

    def log(self, x: Tensor) -> Tensor:
        return np.log(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return np.sqrt(x)

    def square(self, x: Tensor) -> Tensor:
        return np.square(x)

    def maximum(self, x: Tensor, other: Tensor | float) -> Tensor:
        return np.maximum(x, other)

    def matmul(self, first: Tensor, second: Tensor) -> Tensor:
        return np.matmul(first, second)

    def mean(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return np.mean(x, axis=axis, keepdims=keepdims)

    def sum(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return np.sum(x, axis=axis, keepdims=keepdims)

    def max(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return np.max(x, axis=axis, keepdims=keepdims)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return np.cumsum(x, axis)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return np.reshape(x, shape)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return np.transpose(x, axes)

    def expand_dims(self, x: Tensor, axis: int) -> Tensor:
        return np.expand_dims(x, axis)

    def pad(self, x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
        return np.pad(x, widths)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return np.concatenate(parts, axis)


NUMPY: Ops = NumPyOps()
