"""The learner on synthetic Gaussian clusters."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from fixmatch_boss import FewLabelClassifier
from fixmatch_boss.analysis.diagnostics import diagnose_classes
from fixmatch_boss.few_shot.duplicates import DuplicateDetector
from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.imbalance import estimate_imbalance
from fixmatch_boss.few_shot.neighbors import find_nearest_neighbors, normalize_rows
from fixmatch_boss.few_shot.zero_shot import ClassNameEmbeddings, are_words, normalize_class_name
from fixmatch_boss.inference.head import Head
from fixmatch_boss.runs.migrations.format_2 import read_head_arrays

WIDTH = 320
CENTERS = np.random.default_rng(99).normal(size=(8, WIDTH)).astype("f")
DEFAULTS = Hyperparameters()


def sample_clusters(sizes, seed=0, deviation=0.8):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(0, deviation, (len(labels), WIDTH))
    return (CENTERS[labels] + noise).astype("f"), labels


def sample_confounded_clusters(size, seed):
    """Four classes, under a nuisance factor that has far more variance than the class."""
    points, labels = sample_clusters([size] * 4, seed, deviation=3)
    return points + 4 * CENTERS[np.random.default_rng(seed).integers(6, 8, len(points))], labels


def fit_classifier(pool, labeled, labels, class_count, name_vectors=None, **parameters):
    classifier = FewLabelClassifier(**parameters)
    index = classifier.build_index(np.concatenate([pool, labeled]), class_count)
    names = None if name_vectors is None else ClassNameEmbeddings(normalize_rows(name_vectors), 0)
    classes = range(class_count)
    return classifier.fit(labeled, labels, index, classes=classes, class_name_embeddings=names)


def fit_one_label_per_class(pool, class_count):
    return fit_classifier(pool, *sample_clusters([1] * class_count, seed=1), class_count)


def score_confounded_clusters(labels_per_class, name_vectors=None):
    pool, expected = sample_confounded_clusters(100, 0)
    labeled, labels = sample_confounded_clusters(labels_per_class, 1)
    classifier = fit_classifier(pool, labeled, labels, 4, name_vectors)
    return classifier.score(pool, expected), classifier


def test_there_are_at_most_40_hyperparameters_and_each_is_a_used_number():
    package = Path(__file__).parents[1] / "fixmatch_boss/few_shot"
    source = "".join(path.read_text(encoding="utf-8") for path in package.glob("*.py"))
    values = dataclasses.asdict(DEFAULTS)
    assert len(values) <= 40
    assert all(isinstance(value, int | float) for value in values.values())
    assert [name for name in values if f"parameters.{name}" not in source] == []


@pytest.mark.parametrize(
    "sizes", [[80] * 4, [400, 100, 25, 6], [300, 10, 10, 10], [150, 150, 0, 0]]
)
def test_every_class_is_recovered_in_balanced_and_imbalanced_pools(sizes):
    pool, expected = sample_clusters(sizes)
    classifier = fit_one_label_per_class(pool, 4)
    is_correct = classifier.predict(pool) == expected
    assert min(is_correct[expected == label].mean() for label in set(expected)) > 0.95
    assert np.mean(classifier.familiarity(pool) >= 0.5) > 0.97


@pytest.mark.parametrize(
    ("sizes", "is_imbalanced"),
    [([50] * 8, False), ([330] + [5] * 7, True), ([100] * 4 + [0] * 4, True)],
)
def test_imbalance_estimate_separates_balanced_from_imbalanced_pools(sizes, is_imbalanced):
    pool, estimates = sample_clusters(sizes)[0], []
    for seed in range(1, 6):
        labeled, labels = sample_clusters([1] * 8, seed)
        index = FewLabelClassifier().build_index(np.vstack([pool, labeled]), 8)
        components = index.project.compute_components(labeled)
        estimates.append(estimate_imbalance(index, components, labels, DEFAULTS))
    assert np.mean(estimates) == pytest.approx(float(is_imbalanced), abs=0.25)


def test_class_prior_sets_the_proportions_where_classes_overlap():
    pool, _ = sample_clusters([240, 60], deviation=9)
    labeled, labels = sample_clusters([1, 1], seed=1, deviation=9)
    proportions = [
        np.mean(fit_classifier(pool, labeled, labels, 2, class_prior=prior).predict(pool) == 0)
        for prior in ([4, 1], [1, 4])
    ]
    assert proportions[0] > 0.7 and proportions[1] < 0.3


def test_unlabeled_classes_are_unfamiliar_with_low_confidence():
    pool, expected = sample_clusters([80] * 6)
    probabilities, familiarity = fit_one_label_per_class(pool, 3).head_(pool)
    assert np.mean((familiarity >= 0.5) == (expected < 3)) > 0.98
    assert (probabilities.argmax(axis=1) == expected)[expected < 3].all()
    assert np.quantile(probabilities[expected >= 3].max(axis=1), 0.95) < 0.6


def test_ignored_item_makes_its_cluster_unfamiliar():
    pool, expected = sample_clusters([100, 100, 100, 20])
    labels = np.where(np.isin(np.arange(320), [0, 100, 200]), expected, -1)
    classifier = FewLabelClassifier().fit(pool, labels, ignored_embeddings=pool[-1:])
    assert np.mean((classifier.familiarity(pool) >= 0.5) == (expected < 3)) > 0.99


@pytest.mark.parametrize("length", [20, 150])
def test_a_burst_counts_once(length):
    pool, _ = sample_clusters([100] * 3)
    frames = pool[:3].repeat(length, 0)
    frames += np.random.default_rng(1).normal(0, 0.05, frames.shape)
    groups = DuplicateDetector(
        normalize_rows(np.vstack([pool, frames])), DEFAULTS
    ).find_representatives()
    assert len(set(groups)) == len(pool) and (groups[300:] == groups[:3].repeat(length)).all()
    detector = DuplicateDetector(normalize_rows(pool), DEFAULTS)
    assert detector.has_duplicate(normalize_rows(frames)).all()
    assert not detector.has_duplicate(normalize_rows(sample_clusters([9], 5)[0])).any()


def test_similar_items_are_not_duplicates():
    points = normalize_rows(sample_clusters([200] * 2, deviation=0.2)[0])
    assert len(set(DuplicateDetector(points, DEFAULTS).find_representatives())) == 400


def test_correct_names_help_and_labels_override_wrong_names():
    no_names, correct_names, rotated_names = (
        score_confounded_clusters(1, vectors)[0]
        for vectors in (None, CENTERS[:4], CENTERS[[1, 2, 3, 0]])
    )
    assert correct_names > max(0.9, no_names + 0.1) and rotated_names > no_names - 0.03
    assert score_confounded_clusters(0, CENTERS[:4])[0] > 0.9


def test_a_name_replaces_a_missing_label_unless_the_labels_refute_the_names():
    pool, expected = sample_clusters([60] * 4)
    labeled, labels = sample_clusters([3, 0, 3, 3], seed=1)
    assert fit_classifier(pool, labeled, labels, 4, CENTERS[:4]).score(pool, expected) > 0.95
    refuted = fit_classifier(pool, labeled, labels, 4, CENTERS[[1, 2, 3, 0]])
    assert refuted.never_predicted_ == (1,) and 1 not in refuted.predict(pool)
    assert refuted.score(pool[expected != 1], expected[expected != 1]) > 0.95


def test_a_label_that_the_names_predict_does_not_lower_the_accuracy():
    names_alone = score_confounded_clusters(0, CENTERS[:4])[0]
    assert score_confounded_clusters(1, CENTERS[:4])[0] >= names_alone - 0.01


def test_one_vague_text_does_not_refute_the_names_but_swapped_names_are_refuted():
    names = ClassNameEmbeddings(normalize_rows(CENTERS[:2]), 0)
    scores = np.array([[1, -1], [1, -1]], "f")
    assert names.estimate_strength(scores, np.array([0, 1]), "text", DEFAULTS) > 1
    assert names.estimate_strength(scores, np.array([1, 1]), "text", DEFAULTS) == 0


def test_more_labels_override_the_clusters_and_are_cross_validated():
    accuracy, classifier = score_confounded_clusters(15)
    assert accuracy > 0.9 and abs(classifier.cross_validated_accuracy_ - accuracy) < 0.12


def test_a_wrong_label_is_a_suspect():
    pool, expected = sample_clusters([60] * 3)
    labels = np.where(np.arange(180) % 12 == 0, expected, -1)
    labels[12] = 2
    assert FewLabelClassifier().fit(pool, labels).suspect_labels_ == {12: 0}


def test_correct_labels_near_a_class_boundary_are_not_suspects():
    pool, expected = sample_clusters([200] * 3, deviation=6)
    scores = pool @ CENTERS[:3].T
    margins = scores[np.arange(600), expected] - np.sort(scores, axis=1)[:, -2]
    rows = np.append(np.arange(0, 600, 40), np.argsort(margins)[:30])
    labels = np.where(np.isin(np.arange(600), rows), expected, -1)
    assert FewLabelClassifier().fit(pool, labels).suspect_labels_ == {}


def test_the_only_label_of_a_class_is_a_suspect_if_the_names_contradict_it():
    pool, _ = sample_clusters([60] * 6)
    labeled, labels = sample_clusters([1] * 6, seed=1)
    assert fit_classifier(pool, labeled, labels, 6, CENTERS[:6]).suspect_labels_ == {}
    labeled[4] = pool[0]
    assert fit_classifier(pool, labeled, labels, 6, CENTERS[:6]).suspect_labels_ == {4: 0}


def test_inseparable_classes_get_low_confidence():
    pool = sample_clusters([150] * 2)[0]
    labels = np.full(300, -1)
    labels[::15] = np.random.default_rng(0).permutation(np.arange(20) % 2)
    classifier = FewLabelClassifier().fit(pool, labels)
    assert classifier.expected_accuracy_ < 0.75
    assert np.mean(classifier.predict_proba(pool).max(axis=1) > 0.9) < 0.1


def test_a_backbone_of_noise_does_not_hide_the_other():
    pool, expected = sample_clusters([60] * 3, deviation=2)
    embeddings = np.hstack([np.random.default_rng(5).normal(size=pool.shape), pool], dtype="f")
    labels = np.where(np.arange(180) % 10 == 0, expected, -1)
    classifier = FewLabelClassifier(layout=[[WIDTH], [WIDTH]]).fit(embeddings, labels)
    assert classifier.score(embeddings, expected) > 0.97


@pytest.mark.parametrize("modality", ["images", "texts"])
def test_a_migrated_head_matches_the_formula_of_format_2(modality):
    path = Path(__file__).parent / "stored/v2" / modality / "head.npz"
    with np.load(path) as arrays:
        old = {key.removeprefix("head/"): arrays[key] for key in arrays}
    embeddings = np.random.default_rng(0).normal(size=(300, len(old["axes"])))
    embeddings[:150, : len(old["origin"])] *= np.linspace(0, 0.5, 150)[:, None]
    embeddings[:150, : len(old["origin"])] += old["origin"] + old["landmarks"][0]
    outputs = normalize_rows(embeddings @ old["axes"] - old["centre"]) @ old["kernel"] + old["bias"]
    similarities = (
        normalize_rows(embeddings[:, : len(old["origin"])] - old["origin"]) @ old["landmarks"].T
    )
    familiarity = expit(12 * (0.5 - outputs[:, -2])) * expit(
        50 * (similarities.max(1) - old["floor"])
    )
    familiarity *= 1 - 0.2 * expit(12 * (outputs[:, -1] - 0.35))
    weights, logits = familiarity.clip(1e-3)[:, None], outputs[:, :-2]
    probabilities = weights * softmax(logits, axis=1) + (1 - weights) / logits.shape[1]
    migrated = {k[5:]: v for k, v in read_head_arrays(path).items() if k.startswith("head/")}
    actual = Head.from_arrays(migrated)(embeddings)
    assert familiarity.min() < 0.5 < familiarity.max()
    np.testing.assert_allclose(actual[0], probabilities, atol=1e-5)
    np.testing.assert_allclose(actual[1], familiarity, atol=1e-5)


def test_codes_are_not_words():
    assert normalize_class_name("Potato___LateBlight") == "Potato Late Blight"
    assert are_words(["猫", "犬"]) and are_words(["early blight", "late blight"])
    assert not are_words(["a", "b"]) and not are_words(["class 1", "class 2", "class 3"])


def test_diagnostics_warn_only_about_a_wrong_prototype():
    (pool, expected), (labeled, labels) = sample_clusters([60] * 6), sample_clusters([1] * 6, 1)

    def run_diagnostics():
        return diagnose_classes(
            normalize_rows(labeled),
            labels,
            normalize_rows(pool),
            expected,
            list("abcdef"),
            np.ones(6) / 6,
        )

    assert not any(finding.warnings for finding in run_diagnostics())
    labeled[4] = sample_clusters([1, 1], seed=2)[0][1]
    worst = run_diagnostics()[0]
    assert worst.class_index == 4 and "closer to class b" in " ".join(worst.warnings)
    assert expected[worst.candidates[0]] == 4


@given(st.integers(2, 40), st.integers(1, 50))
def test_nearest_neighbors_match_a_full_sort(point_count, neighbor_count):
    points = np.random.default_rng(point_count).normal(size=(point_count, 3))
    order = np.linalg.norm(points[:, None] - points, axis=2).argsort()
    np.testing.assert_array_equal(
        find_nearest_neighbors(points, neighbor_count)[0], order[:, 1 : neighbor_count + 1]
    )
