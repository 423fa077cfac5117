"""A network as a pure function of two flat vectors: its weights and its batch-norm statistics.

Flat vectors make the optimizer update, the EMA and the all-reduce one operation each.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from libml.models.architectures import FEATURE_EXTRACTORS, Architecture
from libml.models.layers import LayerFactory, use_mixed_bfloat16


class Trainable(Protocol):
    """The interface that a trainer requires of a network."""

    initial_weights: tf.Tensor
    initial_statistics: tf.Tensor

    def forward_train(
        self, weights: tf.Tensor, items: tf.Tensor, noise: tf.Tensor, /
    ) -> tuple[Any, Any]:
        """Return the logits (N, C) in training mode, and this batch's batch-norm statistics."""

    def forward_inference(
        self, weights: tf.Tensor, statistics: tf.Tensor, items: tf.Tensor, /
    ) -> tf.Tensor:
        """Return the logits (N, C) in inference mode."""


class KerasNetwork(NamedTuple):
    """A trained network in built-in Keras layers. The three parts share their variables."""

    classifier: keras.Model  # pixel values, 0 to 255 -> class probabilities
    feature_extractor: keras.Model  # pixel values -> pooled features
    head: keras.layers.Dense  # pooled features -> logits


class Network:
    """A convolutional feature extractor and a linear head, whose weights end the flat vector.

    Parameters
    ----------
    architecture : Architecture
    image_shape : (height, width, channels)
    class_count : int
    seed : int
        Seeds the initial weights.
    bfloat16 : bool
        Whether to compute in bfloat16. Weights and logits are float32 either way.
    hidden_width : int
        If above 0, a hidden layer of this width precedes the head, as in SimCLR's projector.
    """

    def __init__(
        self,
        architecture: Architecture,
        image_shape: Sequence[int],
        class_count: int,
        seed: int,
        bfloat16: bool = False,
        hidden_width: int = 0,
    ) -> None:
        self._architecture, self._class_count = architecture, class_count
        self._image_shape, self._hidden_width = tuple(image_shape), hidden_width
        images, noise = keras.Input(self._image_shape), keras.Input([None])
        factory = LayerFactory(seed, noise)
        with use_mixed_bfloat16(bfloat16):
            features, self._head = self._build_layers(images, factory)
            self._head.build(features.shape)
        self.noise_size = factory.noise_size
        self._extractor = keras.Model([images, noise] if self.noise_size else [images], features)
        extractor_variables = self._extractor.trainable_variables
        self.feature_weight_count = sum(
            math.prod(variable.shape) for variable in extractor_variables
        )
        variables = [*extractor_variables, *self._head.trainable_variables]
        self.weight_shapes = [tuple(variable.shape) for variable in variables]
        self.initial_weights = _flatten_tensors([variable.value for variable in variables])
        self.initial_statistics = _flatten_tensors(
            [variable.value for variable in self._extractor.non_trainable_variables]
        )
        self.is_kernel = _flatten_tensors(
            [np.full(variable.shape, variable.name == "kernel", "f") for variable in variables]
        )

    def forward_features(
        self,
        weights: tf.Tensor,
        statistics: tf.Tensor,
        images: tf.Tensor,
        noise: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the pooled features (N, D), and the flat batch-norm statistics that were used.

        Parameters
        ----------
        weights, statistics : flat float32 tensors
        images : tensor of shape (N, height, width, channels)
            Pixel values from 0 to 255.
        noise : float32 tensor of shape (N, noise_size), optional
            Uniform random numbers for stochastic layers. Passing it selects training mode, which
            normalizes by the batch's own statistics.
        """
        is_training = noise is not None
        if noise is None:
            noise = tf.zeros([tf.shape(images)[0], self.noise_size])
        images = tf.cast(images, tf.float32)
        features, used_statistics = self._extractor.stateless_call(
            _unflatten_vector(
                weights[: self.feature_weight_count], self._extractor.trainable_variables
            ),
            _unflatten_vector(statistics, self._extractor.non_trainable_variables),
            [images, noise] if self.noise_size else [images],
            training=is_training,
        )
        return features, tf.stop_gradient(_flatten_tensors(used_statistics))

    def forward_head(self, weights: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
        """Return the float32 logits (N, C) of `features` (N, D), given all flat `weights`."""
        values = _unflatten_vector(
            weights[self.feature_weight_count :], self._head.trainable_variables
        )
        logits, _ = self._head.stateless_call(values, [], features)
        return tf.cast(logits, tf.float32)

    def forward_train(
        self, weights: tf.Tensor, images: tf.Tensor, noise: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the logits (N, C) in training mode, and this batch's batch-norm statistics."""
        features, statistics = self.forward_features(
            weights, self.initial_statistics, images, noise
        )
        return self.forward_head(weights, features), statistics

    def forward_inference(
        self, weights: tf.Tensor, statistics: tf.Tensor, images: tf.Tensor
    ) -> tf.Tensor:
        """Return the logits (N, C) in inference mode."""
        return self.forward_head(weights, self.forward_features(weights, statistics, images)[0])

    def load_initial_weights(self, weights: tf.Tensor, statistics: tf.Tensor) -> None:
        """Start from the flat vectors of a network with the same feature extractor.

        If that network's head has another size, this network keeps its own initial head.
        """
        if weights.shape != self.initial_weights.shape:
            offset = self.feature_weight_count
            weights = tf.concat([weights[:offset], self.initial_weights[offset:]], axis=0)
        self.initial_statistics = tf.ensure_shape(statistics, self.initial_statistics.shape)
        self.initial_weights = tf.ensure_shape(weights, self.initial_weights.shape)

    def to_keras(self, weights: tf.Tensor, statistics: tf.Tensor) -> KerasNetwork:
        """Return the float32 inference network with these flat `weights` and `statistics`."""
        images = keras.Input(self._image_shape, name="images")
        features, head = self._build_layers(images, LayerFactory(0, None))
        classifier = keras.Model(images, keras.layers.Softmax(name="probabilities")(head(features)))
        for vector, variables in (
            (weights, classifier.trainable_variables),
            (statistics, classifier.non_trainable_variables),
        ):
            values = _unflatten_vector(vector, variables)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
        return KerasNetwork(classifier, keras.Model(images, features), head)

    def _build_layers(
        self, images: keras.KerasTensor, factory: LayerFactory
    ) -> tuple[keras.KerasTensor, keras.layers.Dense]:
        scaled = keras.layers.Rescaling(2 / 255, -1)(images)
        features = FEATURE_EXTRACTORS[self._architecture.name](scaled, self._architecture, factory)
        if self._hidden_width:  # a 1 x 1 convolution, since fused batch norm needs four axes
            hidden = keras.layers.Reshape((1, 1, -1))(features)
            hidden = factory.apply_batch_norm(factory.apply_conv(hidden, self._hidden_width, 1))
            features = keras.layers.Flatten()(keras.layers.ReLU()(hidden))
        return features, factory.create_dense(self._class_count)


def _flatten_tensors(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)


def _unflatten_vector(vector: tf.Tensor, variables: Sequence[keras.Variable]) -> list[tf.Tensor]:
    pieces = tf.split(vector, [math.prod(variable.shape) for variable in variables])
    return [tf.reshape(piece, v.shape) for piece, v in zip(pieces, variables, strict=True)]
