"""The test session imports TensorFlow only on demand, and then with the product's settings."""

import subprocess
import sys

import numpy as np
from conftest import ROOT

import fixmatch_boss

SESSION_SCRIPT = """
import os, sys, pytest
assert pytest.main(["-n0", "-q", "-p", "no:cacheprovider", sys.argv[1]]) == 0
imported = {"tensorflow", "keras", "playwright"} & sys.modules.keys()
assert not imported, imported

import keras
import tensorflow as tf
assert keras.backend.backend() == "tensorflow" and int(tf.add(1, 2)) == 3
assert not tf.config.experimental.tensor_float_32_execution_enabled()
assert tf.get_logger().level == 40 and "TF_ENABLE_ONEDNN_OPTS" in os.environ
"""


def test_classifier_fits_numpy_arrays():
    classes = np.arange(60) % 2
    embeddings = np.random.default_rng(0).normal(size=(60, 8)) + 8 * np.eye(2, 8)[classes]
    labels = np.where(np.arange(60) < 2, classes, -1)
    classifier = fixmatch_boss.FewLabelClassifier().fit(embeddings, labels)
    np.testing.assert_array_equal(classifier.predict(embeddings), classes)


def test_numpy_only_session_imports_tensorflow_on_demand():
    test_id = f"{__file__}::{test_classifier_fits_numpy_arrays.__name__}"
    subprocess.run([sys.executable, "-c", SESSION_SCRIPT, test_id], cwd=ROOT, check=True)
