import numpy as np
import pytest
import tensorflow as tf

from libml.models.architectures import Architecture
from libml.models.layers import Shake
from libml.models.network import Network


def test_wrn_28_2_has_its_published_size():
    network = Network(Architecture("resnet", 32, 4, 3), (32, 32, 3), 10, seed=1)
    assert round(len(network.initial_weights) / 1e6, 2) == 1.47


@pytest.mark.parametrize("name", ["small", "resnet", "shake"])
@pytest.mark.parametrize("shape", [(16, 16, 3), (13, 13, 1)])
def test_the_keras_classifier_matches_the_training_network(name, shape):
    network = Network(Architecture(name, 4, 2, 2), shape, 3, seed=1)
    images = tf.random.stateless_uniform([128, *shape], [0, 0], 0, 255)
    halves = tf.fill([128, network.noise_size], 0.5)
    logits, statistics = network.forward_train(network.initial_weights, images, halves)
    classifier = network.to_keras(network.initial_weights, statistics).classifier
    np.testing.assert_allclose(classifier(images), tf.nn.softmax(logits), atol=2e-3)
    assert all(type(layer).__module__.startswith("keras") for layer in classifier.layers)


def test_the_features_and_the_head_are_separate():
    network = Network(Architecture("resnet", 4, 1, 2), (8, 8, 3), 3, seed=1)
    weights, statistics = network.initial_weights, network.initial_statistics
    images = tf.random.stateless_uniform([5, 8, 8, 3], [0, 0], 0, 255)
    features, _ = network.forward_features(weights, statistics, images)
    exported = network.to_keras(weights, statistics)
    assert features.shape == (5, 8)
    np.testing.assert_allclose(exported.feature_extractor(images), features, atol=1e-5)
    probabilities = tf.nn.softmax(network.forward_head(weights, features))
    np.testing.assert_allclose(exported.classifier(images), probabilities, atol=1e-5)


def test_the_seed_determines_the_initial_weights():
    first, again, other = (
        Network(Architecture("small", 4, 1, 2), (8, 8, 1), 3, seed).initial_weights.numpy()
        for seed in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).any()


def test_shake_uses_independent_noise_in_the_forward_and_backward_pass():
    first, second = tf.ones([1, 1, 1, 1]), tf.zeros([1, 1, 1, 1])
    with tf.GradientTape() as tape:
        tape.watch(first)
        mixed = Shake(0)([first, second, tf.constant([[0.25, 0.875]])], training=True)
    assert mixed.numpy().item() == 0.25
    assert tape.gradient(mixed, first).numpy().item() == 0.875
