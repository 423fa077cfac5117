"""The accuracy estimate, the confidences and the doubtful flag, on digits and Gaussian clusters."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fixmatch_boss import FewLabelClassifier
from fixmatch_boss.analysis.active_learning import select_next_items
from fixmatch_boss.few_shot.calibration import fit_class_offsets
from fixmatch_boss.few_shot.neighbors import normalize_rows
from fixmatch_boss.few_shot.zero_shot import ClassNameEmbeddings
from fixmatch_boss.pipelines.few_shot_learner import describe_fit
from fixmatch_boss.reporting.doubt import assess_fit
from fixmatch_boss.reporting.quality import summarize_quality

WIDTH = 96
CENTERS = np.random.default_rng(99).normal(size=(8, WIDTH)).astype("f")


def sample_clusters(sizes, seed=0, deviation=0.8):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(0, deviation, (len(labels), WIDTH))
    return (CENTERS[labels] + noise).astype("f"), labels


def fit_classifier(pool, labeled, labels, **parameters):
    targets = np.append(np.full(len(pool), -1), labels)
    return FewLabelClassifier(**parameters).fit(np.vstack([pool, labeled]), targets)


def list_doubtful_reasons(classifier, pool):
    details = describe_fit(classifier, classifier.classes_.tolist())
    unfamiliar_count = int(np.sum(classifier.familiarity(pool) < 0.5))
    return assess_fit(details, unfamiliar_count, len(pool))["doubtful_reasons"]


def test_labeling_through_the_queue_does_not_lower_the_estimate():
    pixels, digits = load_digits(return_X_y=True)
    pixels, digits = pixels[digits < 5].astype("f"), digits[digits < 5]
    classifier, rows = FewLabelClassifier(), np.arange(5)
    index = classifier.build_index(pixels, 5)
    while len(rows) <= 60:
        classifier.fit(pixels[rows], digits[rows], index)
        if len(rows) >= 40:
            pool, expected = np.delete(pixels, rows, axis=0), np.delete(digits, rows)
            accuracy = classifier.score(pool, expected)
            assert accuracy > 0.95 and abs(classifier.expected_accuracy_ - accuracy) < 0.06
            assert np.mean(classifier.predict_proba(pool).max(axis=1) >= 0.9) > 0.7
            assert not list_doubtful_reasons(classifier, pool)
        probabilities = classifier.predict_proba(index.embeddings)
        candidates = select_next_items(index, 5, pixels[rows], probabilities, 5)
        rows = np.append(rows, index.rows[[candidate.nodes[0] for candidate in candidates]])


@pytest.mark.parametrize("pool_size", [30, 99])
def test_a_small_pool_is_doubtful_only_if_its_classes_overlap(pool_size):
    for seed in range(1, 4):
        for deviation, is_doubtful in (0.8, False), (8, True):
            pool, _ = sample_clusters([pool_size // 3] * 3, seed, deviation)
            classifier = fit_classifier(pool, *sample_clusters([1] * 3, seed + 10, deviation))
            assert bool(list_doubtful_reasons(classifier, pool)) == is_doubtful


def test_a_pool_unrelated_to_the_labels_is_doubtful_with_low_confidence():
    pool, _ = sample_clusters([0, 0, 0, 50, 50, 50])
    classifier = fit_classifier(pool, *sample_clusters([1] * 3, seed=1))
    assert "resembles none of the labeled" in list_doubtful_reasons(classifier, pool)[0]
    assert classifier.predict_proba(pool).max() < 0.5


def test_unrelated_labels_of_one_class_do_not_discredit_the_names_of_all():
    pool, expected = sample_clusters([50] * 5)
    names = ClassNameEmbeddings(normalize_rows(CENTERS[:5]), 0)
    classifier = FewLabelClassifier()
    index = classifier.build_index(pool, 5)
    unrelated = sample_clusters([0] * 7 + [3], seed=1)[0]
    classifier.fit(unrelated, [0] * 3, index, classes=range(5), class_name_embeddings=names)
    assert not classifier.is_pool_unrelated_ and classifier.expected_accuracy_ > 0.5
    assert np.mean((classifier.predict(pool) == expected)[expected > 0]) > 0.9


def fit_digits(pool_digits, labeled_digits):
    """Return the `result.json` entries of a fit with three labels for each of `labeled_digits`."""
    pixels, digits = load_digits(return_X_y=True)
    rows = np.concatenate([np.flatnonzero(digits == digit)[:3] for digit in labeled_digits])
    # Offset, as embeddings are, so that no digit is an outlier.
    pool, labeled = 100 + pixels[np.isin(digits, pool_digits)], 100 + pixels[rows]
    classifier = fit_classifier(pool, labeled, digits[rows])
    unfamiliar_count = int(np.sum(classifier.familiarity(pool) < 0.5))
    return assess_fit(describe_fit(classifier, labeled_digits), unfamiliar_count, len(pool))


def test_a_pool_with_unnamed_classes_gets_no_estimate_until_an_audit():
    complete = fit_digits([0, 6], [0, 6])
    assert "unnamed_fraction" not in complete
    assert "on items of the named classes" in summarize_quality(complete).headline
    result = fit_digits(range(10), [0, 6])
    summary = summarize_quality(result)
    assert result["doubtful"] and result["unnamed_fraction"] > 0.5
    assert summary.accuracy is None and "%" not in summary.headline
    assert "classes may be missing" in summary.doubtful_reasons[-1]
    assert summarize_quality(result | {"accuracy": 0.99}).is_doubtful
    audit = {"images": 50, "accuracy": 0.9, "low": 0.78, "high": 0.97}
    assert not summarize_quality(result, audit).is_doubtful


def test_a_dominant_class_does_not_suggest_unnamed_classes():
    pool, _ = sample_clusters([450, 17, 17, 16], deviation=2)
    classifier = fit_classifier(pool, *sample_clusters([3] * 4, seed=1, deviation=2))
    assert classifier.unnamed_fraction_ is None


def test_repeated_rows_add_no_evidence():
    distinct, _ = sample_clusters([2, 1, 1], deviation=2)
    pool = distinct.repeat(29, axis=0)
    classifier = fit_classifier(pool, *sample_clusters([1] * 3, seed=1, deviation=2))
    assert list_doubtful_reasons(classifier, pool)


def test_a_fully_labeled_pool_is_estimated_by_leave_one_out():
    points, labels = sample_clusters([20] * 3)
    assert FewLabelClassifier().fit(points, labels).expected_accuracy_ > 0.9
    shuffled = np.random.default_rng(0).permutation(labels)
    assert FewLabelClassifier().fit(points, shuffled).expected_accuracy_ < 0.6


@pytest.mark.parametrize("class_prior", [None, [97, 3]])
@pytest.mark.parametrize("labels_per_class", [1, 5])
def test_a_rare_class_is_found_with_and_without_its_prior(labels_per_class, class_prior):
    pool, expected = sample_clusters([485, 15], deviation=2)
    labeled, labels = sample_clusters([labels_per_class] * 2, seed=1, deviation=2)
    classifier = fit_classifier(pool, labeled, labels, class_prior=class_prior)
    assert np.mean(classifier.predict(pool[expected == 1])) >= 0.6


def test_class_offsets_give_each_class_its_proportion():
    logits, proportions = np.random.default_rng(0).normal(size=(1000, 3)), [0.03, 0.27, 0.7]
    predictions = np.argmax(logits + fit_class_offsets(logits, np.array(proportions)), axis=1)
    np.testing.assert_allclose(np.bincount(predictions) / 1000, proportions, atol=0.005)


def test_a_small_cluster_of_texts_that_resembles_no_label_is_unfamiliar():
    pool, expected = sample_clusters([150, 150, 150, 25])
    classifier = fit_classifier(pool, *sample_clusters([1] * 3, seed=1), modality="text")
    assert np.mean((classifier.familiarity(pool) < 0.5) == (expected == 3)) > 0.99
