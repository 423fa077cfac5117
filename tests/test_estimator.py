"""The estimator and each of its parts, on scikit-learn's digits."""

import copy
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

import fixmatch_boss
from fixmatch_boss import FewLabelClassifier
from fixmatch_boss.analysis.active_learning import select_next_items, select_typical_items
from fixmatch_boss.few_shot.baselines import fit_logistic_regression
from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.kmeans import compute_assignments
from fixmatch_boss.few_shot.neighbors import encode_one_hot, normalize_rows
from fixmatch_boss.few_shot.projection import fit_projection
from fixmatch_boss.few_shot.ridge import RidgeRegression

PIXELS, DIGITS = load_digits(return_X_y=True)
PIXELS = PIXELS.astype("f")


@pytest.fixture(scope="module")
def index():
    return FewLabelClassifier().build_index(PIXELS, 10)


def sample_labeled_rows(seed, labels_per_class=1):
    generator = np.random.default_rng(seed)
    rows = [
        generator.choice(np.flatnonzero(digit == DIGITS), labels_per_class, False)
        for digit in range(10)
    ]
    return np.concatenate(rows)


def mask_labels(rows):
    return np.where(np.isin(np.arange(len(DIGITS)), rows), DIGITS, -1)


# scikit-learn exempts its own semi-supervised estimators from this one, by name.
@parametrize_with_checks(
    [FewLabelClassifier()],
    expected_failed_checks=lambda _: {"check_classifiers_classes": "-1 means unlabeled"},
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_one_label_of_each_digit_is_enough(index):
    fits = (
        FewLabelClassifier().fit(PIXELS, mask_labels(sample_labeled_rows(s)), index)
        for s in range(1, 6)
    )
    assert np.mean([fit.transduction_ == DIGITS for fit in fits]) >= 0.8


@pytest.mark.parametrize("width", [5, 100, 512])
def test_every_column_of_any_width_counts(width):
    generator, labels = np.random.default_rng(width), np.arange(300) % 2
    embeddings = generator.normal(0, (0.5 / width) ** 0.5, (300, width))
    embeddings[:, -1] += 2 * labels
    names = np.array(["no", "yes"])[labels]
    fit = FewLabelClassifier().fit(embeddings, [*names[:2], *[-1] * 298])
    assert fit.score(embeddings, names) > 0.95


def test_the_estimator_needs_no_tensorflow_and_importing_changes_nothing():
    program = """
import gc, os, sys, PIL.Image
get_globals = lambda: (PIL.Image.MAX_IMAGE_PIXELS, gc.get_freeze_count(), gc.get_threshold())
before = get_globals()
from fixmatch_boss import FewLabelClassifier, embed, load, train
FewLabelClassifier().fit([[0, 1], [1, 0], [1, 1]], [0, 1, -1])
import warnings
assert get_globals() == before and not any("PIL" in repr(rule) for rule in warnings.filters)
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_the_mixture_beats_the_labels_alone(index):
    labels = mask_labels(sample_labeled_rows(100))
    no_mixture = Hyperparameters(concentration=0, smoothing=0, class_size_weight=0)
    no_graph = copy.copy(index)
    no_graph.spectral_features = index.points[:, :0]
    full = FewLabelClassifier().fit(PIXELS, labels, index)
    ablated = FewLabelClassifier(hyperparameters=no_mixture).fit(PIXELS, labels, no_graph)
    baselines = [head(PIXELS)[0].argmax(axis=1) for head in full.fit_baselines(PIXELS, labels)]
    for predictions in ablated.predict(PIXELS), *baselines:
        assert 0.5 < np.mean(predictions == DIGITS) < full.score(PIXELS, DIGITS) - 0.1


@pytest.mark.parametrize("dtype", [str, object])
def test_minus_one_is_unlabeled_in_fit_and_score_unless_it_is_a_class(index, dtype):
    labels = mask_labels(sample_labeled_rows(100, 3)).astype(str).astype(dtype)
    classifier = FewLabelClassifier().fit(PIXELS, labels, index)
    assert len(classifier.classes_) == 10 and classifier.score(PIXELS, labels) > 0.8
    rows = np.flatnonzero(DIGITS < 2)
    classifier.fit(PIXELS[rows[:6]], DIGITS[rows[:6]] - 1, index, classes=[0, -1])
    assert classifier.score(PIXELS[rows], DIGITS[rows] - 1) > 0.9


def test_classes_must_match_the_labels(index):
    with pytest.raises(ValueError, match=r"Classes \[2\] have no label"):
        FewLabelClassifier().fit(PIXELS[:2], [0, 1], index, classes=[0, 1, 2])
    with pytest.raises(ValueError, match=r"not in classes: \[2\]"):
        FewLabelClassifier().fit(PIXELS[:3], [0, 1, 2], index, classes=[0, 1])


def test_the_projection_is_pca_with_each_block_at_its_weight():
    embeddings = PIXELS * np.repeat(np.float32([1, 1000]), 32)
    blocks = [block / np.sqrt(block.var(axis=0).sum()) for block in np.hsplit(embeddings, 2)]
    expected = normalize_rows(PCA(10).fit_transform(np.hstack([blocks[0], 0.5 * blocks[1]])))
    actual = fit_projection(embeddings, [[32, 32]], 10, 0.5)(embeddings)
    np.testing.assert_allclose(actual[:99] @ actual.T, expected[:99] @ expected.T, atol=2e-3)


@pytest.mark.parametrize("count", [20, 200])
def test_ridge_and_its_leave_one_out_predictions_match_scikit_learn(index, count):
    points, targets = index.points[:count], encode_one_hot(DIGITS[index.rows[:count]], 10)
    inputs = np.column_stack([points, np.ones(count)])
    ridge, reference = RidgeRegression(points, 0.1), Ridge(0.1, fit_intercept=False)
    expected = reference.fit(inputs, targets).coef_.T
    np.testing.assert_allclose(np.vstack(ridge.fit_targets(targets)), expected, atol=2e-3)
    expected = reference.fit(inputs[1:], targets[1:]).predict(inputs[:1])
    np.testing.assert_allclose(ridge.predict_leave_one_out(targets)[:1], expected, atol=2e-3)


@pytest.mark.parametrize("class_count", [2, 10])
def test_logistic_regression_minimizes_the_penalized_softmax_loss(index, class_count):
    points, labels = index.points[:400, -6:], DIGITS[index.rows[:400]] % class_count
    kernel, bias = fit_logistic_regression(points, labels, 0.5)
    residuals = compute_assignments(points @ kernel + bias) - encode_one_hot(labels, class_count)
    np.testing.assert_allclose(points.T @ residuals + 0.5 * kernel, 0, atol=0.05)


@given(st.integers(0, 999), st.integers(2, 8))
def test_sinkhorn_matches_the_proportions(seed, class_count):
    generator = np.random.default_rng(seed)
    proportions = generator.dirichlet(np.full(class_count, 5))
    actual = compute_assignments(
        generator.normal(0, 2, (200, class_count)).astype("f"), proportions
    )
    np.testing.assert_allclose(actual.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(actual.mean(axis=0), proportions, atol=0.01)


def test_selection_covers_the_digits_and_finds_a_missing_class(index):
    node_labels = DIGITS[index.rows]
    first = [candidate.nodes[0] for candidate in select_typical_items(index, 10, 100)]
    assert len(set(node_labels[first])) >= 9
    rows = sample_labeled_rows(100, 3)[3:]
    classifier = FewLabelClassifier().fit(PIXELS, mask_labels(rows), index)
    probabilities = classifier.predict_proba(index.embeddings)
    candidates = select_next_items(index, 9, PIXELS[rows], probabilities, 3)
    assert 0 in [node_labels[candidate.nodes[0]] for candidate in candidates]


def test_embed_gives_the_same_rows_by_command_and_by_function(job, tmp_path, cli):
    arch, pool, out = job.pretrained["arch"], job.images["test"], tmp_path / "rows"
    assert cli("embed", f"--arch={arch}", f"--out={out}", pool).returncode == 0
    assert "exists already" in cli("embed", f"--arch={arch}", f"--out={out}", pool).stderr
    with np.load(out) as saved:
        actual = fixmatch_boss.embed([*(pool / path for path in saved["paths"]), b"broken"], arch)
        np.testing.assert_array_equal(actual[:-1], saved["embeddings"])
    assert actual.shape == (25, 48) and np.isnan(actual[-1]).all()
