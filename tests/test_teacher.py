import numpy as np
import pytest
import tensorflow as tf
from data_fixtures import TINY_SETTINGS, build_tiny_trainer, make_random_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

import fixmatch_boss
from fixmatch_boss.trainers.interface import PseudoLabels, Step
from fixmatch_boss.trainers.teacher_predictions import TeacherPredictions
from libml.modalities.image.hog import compute_hog_features


@given(st.integers(8, 70), st.sampled_from([1, 3]), st.integers(0, 99))
def test_hog_features_are_invariant_to_brightness_contrast_and_batch(side, channels, seed):
    images = make_random_images(3, side, channels, seed=seed)[0] // 4
    features = compute_hog_features(images)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-3)
    np.testing.assert_allclose(compute_hog_features(2 * images[:1] + 50), features[:1], atol=1e-3)
    assert np.isfinite(compute_hog_features(0 * images)).all()


def test_hog_features_are_invariant_to_slant():
    y, x = np.mgrid[-14:14, -14:14]
    strokes = [abs(x) < 2, abs(x - 0.5 * y) < 2, abs(y) < 2]
    images = np.uint8(255 * np.array(strokes) * (np.maximum(abs(x), abs(y)) < 10))
    upright, slanted, flat = compute_hog_features(images[..., None])
    assert upright @ slanted > 0.85 and upright @ flat < 0.5


@pytest.mark.parametrize("proportions", [None, np.array([0.6, 0.3, 0.1])])
def test_teacher_steers_early_low_confidence_labels_and_updates_estimated_prior(proportions):
    trainer = build_tiny_trainer()
    trainer.teacher = TeacherPredictions(np.full(40, 2), np.full(40, 0.9), proportions)
    probabilities = tf.constant([[0.5, 0.3, 0.2], [0.999, 0.0005, 0.0005]])
    state = trainer.initial_method_state()
    early, late = (
        trainer.weigh(PseudoLabels(probabilities, tf.range(2), tf.ones(2), step), state)
        for step in (Step({"step": number}, *[None] * 5) for number in (0, 10))
    )
    assert np.argmax(early.targets, 1).tolist() == [2, 0] and not np.argmax(late.targets, 1).any()
    np.testing.assert_array_equal(early.state["prior"], state["prior"])
    assert (late.state["prior"][0] > state["prior"][0]) == (proportions is not None)


def test_imbalanced_pool_is_not_balanced(tmp_path):
    digits = load_digits()
    images = np.array([Image.fromarray(np.uint8(15 * x)) for x in digits.images], np.uint8)
    members = [np.flatnonzero(digits.target == digit) for digit in range(4)]
    pool = np.concatenate([m[1:n] for m, n in zip(members, (171, 21, 21, 21), strict=True)])
    labeled = list(images[[m[0] for m in members]]), list("0123")
    settings = {
        "arch": "small",
        "image_size": 16,
        "filters": 8,
        "train_kimg": 1.5,
        "uratio": 5,
        "seed": 100,
    }
    run = fixmatch_boss.train(
        train_dir=tmp_path, labeled=labeled, unlabeled=list(images[pool]), **settings
    )
    assert np.mean(run.predictions.class_indices == digits.target[pool]) > 0.9
    assert not run.result["doubtful"]


def test_network_that_memorized_noise_is_doubtful_with_low_confidence(tmp_path):
    images = list(make_random_images(200, 8, 3)[0])
    settings = TINY_SETTINGS | {"arch": "small", "train_kimg": 2, "lr": 0.1}
    run = fixmatch_boss.train(
        train_dir=tmp_path, labeled=(images[:4], list("abcd")), unlabeled=images[4:], **settings
    )
    assert "disagrees with its teacher" in run.result["doubtful_reasons"][0]
    confidence = run.predict(images[4:]).confidence
    assert confidence.mean() == pytest.approx(run.result["expected_accuracy"], abs=0.01)
    assert confidence.mean() < 0.45 and confidence.max() < 0.9
