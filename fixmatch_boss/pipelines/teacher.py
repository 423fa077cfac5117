"""The teachers of from-scratch training: `FewLabelClassifier` on HOG or on pretrained features.

A teacher steers the network's early pseudo-labels. This module needs no TensorFlow.
"""

import logging
from collections.abc import Callable
from functools import cached_property

import numpy as np

from fixmatch_boss.config.prior import compute_class_prior
from fixmatch_boss.config.settings import TrainerSettings
from fixmatch_boss.few_shot.estimator import FewLabelClassifier
from fixmatch_boss.trainers.teacher_predictions import TeacherPredictions
from libml.data.array_datasets import ArrayDataset, DataSplits, LabeledDataset
from libml.io.threads import map_prefetched
from libml.modalities.image.hog import compute_hog_features

log = logging.getLogger(__name__)
_MAX_SAMPLE_SIZE, _MAX_LABELS_PER_CLASS = 8000, 100
# Chance-corrected accuracy is 0 at chance and 1 with no errors. Where HOG features were of no use,
# the teacher's estimate of it was under 0.35.
_MIN_CORRECTED_ACCURACY = 0.4
# In balanced pools, the teacher's errors seldom moved the median log proportion by more than this
# multiple of its chance-corrected error rate.
_IMBALANCE_THRESHOLD = 2
# Two classifiers share some errors, so chance-corrected accuracy is below their κ. Networks that
# did not agree with the teacher still beat chance. Both were fitted to runs on sixteen datasets.
_KAPPA_POWER, _CORRECTED_ACCURACY_FLOOR = 1.5, 0.15
_KAPPA_EPSILON = 0.001


class Teacher:
    """A classifier that is fitted on first use, to the labels and `sample`, a sample of the pool.

    Parameters
    ----------
    splits : DataSplits
    settings : TrainerSettings
    extract_features : callable
        Maps uint8 images (N, H, W, C) to features (N, D).
    """

    def __init__(
        self,
        splits: DataSplits,
        settings: TrainerSettings,
        extract_features: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._splits, self._settings, self._class_count = splits, settings, len(splits.classes)
        self._has_class_prior = bool(settings.class_prior or settings.dataset)
        self._extract_features = extract_features
        order = np.random.default_rng(settings.seed).permutation(len(splits.pool))
        self.sample = splits.pool.select(np.sort(order[:_MAX_SAMPLE_SIZE]))

    def compute_accuracy(self, dataset: LabeledDataset) -> float:
        """Return the teacher's accuracy on `dataset`, for reporting only."""
        return float(np.mean(self._predict_dataset(dataset.inputs)[0] == dataset.labels))

    def _predict_dataset(self, images: ArrayDataset) -> tuple[np.ndarray, np.ndarray]:
        chunks = map_prefetched(
            lambda chunk: self._predict_classes(self._extract_features(chunk)),
            images.iterate_chunks(),
        )
        labels, confidence = map(np.concatenate, zip(*chunks, strict=True))
        return labels, confidence

    def _predict_classes(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities, _ = self._classifier.head_(features)
        return probabilities.argmax(axis=1), probabilities.max(axis=1)

    @cached_property
    def _sample_features(self) -> np.ndarray:
        return self._compute_features(self.sample)

    @cached_property
    def _classifier(self) -> FewLabelClassifier:
        splits, settings, labels = self._splits, self._settings, self._splits.labeled.labels
        prior = (
            compute_class_prior(settings, splits.classes, labels) if self._has_class_prior else None
        )
        classes = range(self._class_count)
        rows = [np.flatnonzero(labels == index)[:_MAX_LABELS_PER_CLASS] for index in classes]
        labeled = splits.labeled.select(np.concatenate(rows))
        classifier = FewLabelClassifier(prior, random_state=settings.seed)
        index = classifier.build_index(self._sample_features, self._class_count)
        features = self._compute_features(labeled.inputs)
        return classifier.fit(features, labeled.labels, index, classes=classes)

    def _compute_features(self, images: ArrayDataset) -> np.ndarray:
        return np.concatenate(list(map_prefetched(self._extract_features, images.iterate_chunks())))


class HogTeacher(Teacher):
    """The teacher on HOG features. It also estimates the trained network's accuracy."""

    def __init__(self, splits: DataSplits, settings: TrainerSettings) -> None:
        super().__init__(splits, settings, compute_hog_features)

    @cached_property
    def predictions(self) -> TeacherPredictions:
        """The predictions for the pool. If they are unreliable, their confidence is chance."""
        pool, class_count = self._splits.pool, self._class_count
        accuracy = self._classifier.expected_accuracy_
        corrected_accuracy = (accuracy * class_count - 1) / (class_count - 1)
        if corrected_accuracy < _MIN_CORRECTED_ACCURACY:
            log.info("HOG features do not separate the classes, so training uses no teacher.")
            return TeacherPredictions(np.zeros(len(pool), int), np.full(len(pool), 1 / class_count))
        labels, confidence = self._predict_dataset(pool)
        proportions = (np.bincount(labels, minlength=class_count) + 1) / (len(labels) + class_count)
        imbalance = np.median(abs(np.log(proportions * class_count)))
        if self._has_class_prior or imbalance <= _IMBALANCE_THRESHOLD * (1 - corrected_accuracy):
            return TeacherPredictions(labels, confidence)
        log.info("The pool looks imbalanced, so its class prior is estimated.")
        return TeacherPredictions(labels, confidence, proportions)

    def estimate_accuracy(self, predictions: np.ndarray) -> float:
        """Estimate a network's accuracy from Cohen's κ between it and the teacher.

        `predictions`, of shape (len(sample),), are the network's class indices for `sample`.
        """
        class_count = self._class_count
        teacher_predictions = self._predict_classes(self._sample_features)[0]
        teacher_proportions, network_proportions = (
            np.bincount(classes, minlength=class_count) / len(classes)
            for classes in (teacher_predictions, predictions)
        )
        chance = teacher_proportions @ network_proportions
        agreement = np.mean(teacher_predictions == predictions)
        kappa = max(0, agreement - chance) / (1 + _KAPPA_EPSILON - chance)
        corrected_accuracy = max(kappa**_KAPPA_POWER, _CORRECTED_ACCURACY_FLOOR)
        return float(1 + (class_count - 1) * corrected_accuracy) / class_count


class PretrainedTeacher(Teacher):
    """The teacher on the embeddings of the pretraining stage."""

    @cached_property
    def predictions(self) -> TeacherPredictions:
        """The predictions for the pool. They give no class prior, since their errors are unknown.

        Contrastive embeddings form tight clusters whether or not those are the classes, so the
        classifier's estimate of its own accuracy is far too high.
        """
        return TeacherPredictions(*self._predict_dataset(self._splits.pool))
