"""Meta-T's threshold network and its meta-gradient, independent of the modality."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from libml.distributed import collectives
from libml.models.optimizers import Adam

State = dict[str, Any]
_STEEPNESS = 100  # of the sigmoid that replaces the hard threshold; the paper's value
# The meta-gradient is a learning rate times two gradients, often far below Adam's default ε.
_OPTIMIZER, _LEARNING_RATE = Adam(epsilon=1e-15), 1e-3


def create_initial_state(input_size: int, seed: int, hidden_size: int = 100) -> State:
    """Return the flat weights (hidden layer, then output) and Adam's state. τ starts near ½."""
    layer_sizes = [(input_size + 1) * hidden_size, hidden_size + 1]
    scales = tf.repeat([input_size**-0.5, 0.2 * hidden_size**-0.5], layer_sizes)
    weights = scales * tf.random.stateless_uniform(scales.shape, [seed, -1], -1, 1)
    return {"weights": weights} | _OPTIMIZER.create_initial_state(weights)


def predict_thresholds(state: State, inputs: tf.Tensor) -> tf.Tensor:
    """Return the thresholds (N,) for `inputs` of shape (N, input_size)."""
    hidden_size = (state["weights"].shape[0] - 1) // (inputs.shape[1] + 2)
    hidden_layer, output_layer = tf.split(state["weights"], [-1, hidden_size + 1])
    hidden_layer = tf.reshape(hidden_layer, [-1, hidden_size])
    hidden = tf.nn.relu(inputs @ hidden_layer[:-1] + hidden_layer[-1])
    return tf.sigmoid(tf.linalg.matvec(hidden, output_layer[:-1]) + output_layer[-1])


def update_weights(state: State, inputs: tf.Tensor, threshold_gradient: tf.Tensor) -> State:
    """Take one Adam step, given the meta objective's gradient (N,) at the thresholds."""
    with tf.GradientTape() as tape:
        tape.watch(state["weights"])
        thresholds = predict_thresholds(state, inputs)
    gradient = tape.gradient(thresholds, state["weights"], threshold_gradient)
    return _OPTIMIZER.apply_gradient(state, gradient, _LEARNING_RATE)


def compute_acceptance(confidence: tf.Tensor, thresholds: tf.Tensor) -> tf.Tensor:
    """Return the soft acceptance S = sigmoid(100·(max q − τ))."""
    return tf.sigmoid(_STEEPNESS * (confidence - thresholds))


def compute_meta_gradient(
    weights: tf.Tensor,
    learning_rate: tf.Tensor | float,
    accepted: tf.Tensor,
    compute_item_losses: Callable[[tf.Tensor], tf.Tensor],
    compute_labeled_loss: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Return ∂L(ŵ)/∂τⱼ = 100·lr·Sⱼ(1 − Sⱼ)·⟨∇L(ŵ), ∇eⱼ(w)⟩, for ŵ = w − lr·Σ Sⱼ∇eⱼ(w).

    The inner products are one Jacobian-vector product, J·∇L. The lookahead's JᵀS is linear in S,
    so transposing it gives that product without another forward pass.

    Parameters
    ----------
    weights : flat tensor
        The classifier's weights w.
    learning_rate : scalar
    accepted : tensor of shape (N,)
        The soft acceptance S.
    compute_item_losses : callable
        Maps weights to the unlabeled items' losses e, shape (N,).
    compute_labeled_loss : callable
        Maps weights to the scalar meta objective L.
    """
    with tf.GradientTape() as forward_tape:
        forward_tape.watch(weights)
        item_losses = compute_item_losses(weights)
    with tf.GradientTape() as backward_tape:
        backward_tape.watch(accepted)
        unlabeled_gradient = forward_tape.gradient(item_losses, weights, accepted)
    lookahead_weights = weights - learning_rate * collectives.all_reduce_sum(unlabeled_gradient)
    with tf.GradientTape() as tape:
        tape.watch(lookahead_weights)
        loss = compute_labeled_loss(lookahead_weights)
    products = backward_tape.gradient(
        unlabeled_gradient,
        accepted,
        collectives.all_reduce_sum(tape.gradient(loss, lookahead_weights)),
    )
    return _STEEPNESS * learning_rate * accepted * (1 - accepted) * products
