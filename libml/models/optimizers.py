"""Optimizers as pure functions of a state that contains the flat `weights`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf

State = dict[str, Any]
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5  # Jordan et al.'s


class Optimizer(Protocol):
    """A stateless update rule."""

    def create_initial_state(self, weights: tf.Tensor) -> State:
        """Return the optimizer's state entries for the flat `weights`."""

    def apply_gradient(
        self, state: State, gradient: tf.Tensor, learning_rate: tf.Tensor | float
    ) -> State:
        """Return the next `weights` and the optimizer's entries, given the flat `gradient`."""


@dataclass(frozen=True)
class Nesterov:
    """g += decay·w;  m = momentum·m + g;  w −= lr·(g + momentum·m)."""

    momentum: float
    decay: tf.Tensor | float  # the L2 coefficient: a scalar, or one per weight

    def create_initial_state(self, weights: tf.Tensor) -> State:
        return {"momentum": tf.zeros_like(weights)}

    def apply_gradient(
        self, state: State, gradient: tf.Tensor, learning_rate: tf.Tensor | float
    ) -> State:
        gradient += self.decay * state["weights"]
        momentum = self.momentum * state["momentum"] + gradient
        direction = gradient + self.momentum * momentum
        return {"weights": state["weights"] - learning_rate * direction, "momentum": momentum}


@dataclass(frozen=True)
class Adam:
    """w −= lr·(scale·m̂ / (√v̂ + ε) + decay·w), from moving means of g and g².

    See Kingma and Ba (2015), and for the decay, which makes it AdamW, Loshchilov and Hutter (2019).
    """

    epsilon: float = 1e-8
    decay: tf.Tensor | float = 0.0  # each is a scalar, or has one value per weight
    scale: tf.Tensor | float = 1.0

    def create_initial_state(self, weights: tf.Tensor) -> State:
        zeros = tf.zeros_like(weights)
        return {"mean": zeros, "square": zeros, "updates": tf.zeros([])}

    def apply_gradient(
        self, state: State, gradient: tf.Tensor, learning_rate: tf.Tensor | float
    ) -> State:
        direction, moments = self.compute_direction(state, gradient)
        weights = state["weights"] - learning_rate * (direction + self.decay * state["weights"])
        return {"weights": weights, **moments}

    def compute_direction(self, state: State, gradient: tf.Tensor) -> tuple[tf.Tensor, State]:
        """Return scale·m̂ / (√v̂ + ε) for the flat `gradient`, and the next state entries."""
        updates = state["updates"] + 1
        mean = 0.9 * state["mean"] + 0.1 * gradient
        square = 0.999 * state["square"] + 0.001 * gradient**2
        denominator = tf.sqrt(square / (1 - 0.999**updates)) + self.epsilon
        direction = self.scale * (mean / (1 - 0.9**updates) / denominator)
        return direction, {"mean": mean, "square": square, "updates": updates}


@dataclass(frozen=True)
class Muon:
    """Muon (Jordan et al., 2024): W −= lr·(orthogonalize(Nesterov momentum) + decay·W).

    This applies to every kernel but the head's. Adam updates the other weights, and its moving
    mean of the gradient is also the kernels' momentum.

    Parameters
    ----------
    shapes : sequence of shapes
        Of the variables in the flat weights. The last two are the head's kernel and bias.
    decay : float, or tensor with one value per weight
    adam_scale : float
        Adam's learning rate, relative to the kernels'.
    dtype : tf.DType
        The precision of the orthogonalization.
    """

    shapes: Sequence[Sequence[int]]
    decay: tf.Tensor | float
    adam_scale: float
    dtype: tf.DType = tf.float32

    def create_initial_state(self, weights: tf.Tensor) -> State:
        return Adam().create_initial_state(weights)

    def apply_gradient(
        self, state: State, gradient: tf.Tensor, learning_rate: tf.Tensor | float
    ) -> State:
        adam_direction, moments = Adam(scale=self.adam_scale).compute_direction(state, gradient)
        sizes = [math.prod(shape) for shape in self.shapes]
        directions = tf.split(adam_direction, sizes)
        momenta = tf.split(0.9 * moments["mean"] + 0.1 * gradient, sizes)
        for index, shape in enumerate(self.shapes[:-2]):
            if len(shape) > 1:
                matrix = orthogonalize_matrix(
                    tf.reshape(momenta[index], [-1, shape[-1]]), self.dtype
                )
                directions[index] = tf.reshape(matrix, [-1])
        direction = tf.concat(directions, axis=0) + self.decay * state["weights"]
        return {"weights": state["weights"] - learning_rate * direction, **moments}


def orthogonalize_matrix(matrix: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Move the singular values of a float32 `matrix` near 1, by Newton-Schulz steps in `dtype`."""
    if matrix.shape[0] < matrix.shape[1]:  # the Gram matrix of the shorter side is cheaper
        return tf.transpose(orthogonalize_matrix(tf.transpose(matrix), dtype))
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = tf.cast(tf.math.l2_normalize(matrix, epsilon=1e-20), dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix = linear * matrix + matrix @ (cubic * gram + quintic * (gram @ gram))
    return tf.cast(matrix, tf.float32)
