"""Building `review.json`, the report's input, while a finished run's items are in memory."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fixmatch_boss.analysis.diagnostics import ClassDiagnostics, diagnose_classes
from fixmatch_boss.config.prior import compute_class_prior
from fixmatch_boss.config.settings import Settings
from fixmatch_boss.inference.predictions import DEFAULT_MIN_CONFIDENCE, Predictions
from fixmatch_boss.reporting.rendering import render_thumbnails
from libml.data.array_datasets import ArrayDataset, DataSplits
from libml.data.manifest import Modality
from libml.models.ops import NUMPY

_MAX_DIAGNOSED_ITEMS, _MAX_DIAGNOSED_LABELS = 5000, 1000
_MAX_GALLERIES = 100
_MAX_CLASSES_WITH_CANDIDATES = 6
_GALLERY_SIZE, _MAX_CASES = 4, 24

Thumbnail = dict[str, str]  # name, caption and, once rendered, thumbnail


def review_run(
    settings: Settings,
    splits: DataSplits,
    pool: Predictions,
    embed: Callable[[ArrayDataset], np.ndarray],
    diagnosed_rows: np.ndarray,
    test: Predictions | None,
    previous_labels: Sequence[str | None],
) -> dict[str, Any]:
    """Return the diagnosis and the example thumbnails of a run.

    Parameters
    ----------
    settings, splits : the run's
    pool, test : Predictions
        For `splits.pool` and the test set.
    embed : callable
        Gives the model's features, shape (items, width).
    diagnosed_rows : int array
        The pool rows that represent the pool.
    previous_labels : sequence of str or None
        The label that the parent run gave each row of `pool`, if any.
    """
    findings, classes = (
        _diagnose_classes(settings, splits, pool, embed, diagnosed_rows),
        splits.classes,
    )
    collector, ranked = _ThumbnailCollector(), np.argsort(-pool.confidence, kind="stable")
    ranked = ranked[pool.is_familiar[ranked]]

    def add_pool_rows(rows: np.ndarray) -> list[Thumbnail]:
        return collector.add_items(splits.pool, rows, [f"{x:.2f}" for x in pool.confidence[rows]])

    galleries = {}
    weakest_first = [finding.class_index for finding in findings] or range(len(classes))
    for class_index in weakest_first[:_MAX_GALLERIES]:
        members = ranked[pool.class_indices[ranked] == class_index]
        unlabeled = members[~np.isin(members, list(splits.labeled_in_pool))]
        labeled = np.flatnonzero(splits.labeled.labels == class_index)[:_GALLERY_SIZE]
        galleries[classes[class_index]] = {
            "count": len(members),
            "share": len(members) / max(1, len(splits.pool)),
            "labeled": collector.add_items(splits.labeled.inputs, labeled),
            "most": add_pool_rows(unlabeled[:_GALLERY_SIZE]),
            "least": add_pool_rows(unlabeled[_GALLERY_SIZE:][::-1][:_GALLERY_SIZE]),
        }
    with_warnings = [finding.class_index for finding in findings if finding.warnings]
    with_candidates = [*weakest_first[:2], *with_warnings][:_MAX_CLASSES_WITH_CANDIDATES]
    unfamiliar = np.flatnonzero(~pool.is_familiar)
    is_confident = (pool.confidence > DEFAULT_MIN_CONFIDENCE) & ~pool.is_ignored
    review = {
        "labeled": len(splits.labeled),
        "pool": len(splits.pool),
        "confident": int(np.sum(is_confident)) / max(1, len(pool)),
        "labels": Counter(classes[label] for label in splits.labeled.labels),
        "galleries": galleries,
        "unfamiliar": add_pool_rows(unfamiliar[:: len(unfamiliar) // _MAX_CASES + 1]),
        "findings": [
            {
                "name": classes[finding.class_index],
                "weakness": round(finding.risk_score, 3),
                "signs": finding.warnings,
                "starved": finding.is_under_predicted,
                "candidates": collector.add_items(splits.pool, finding.candidates)
                if finding.class_index in with_candidates
                else [],
            }
            for finding in findings
        ],
    }
    if test:
        test_set = splits.held_out["test"]
        errors = np.flatnonzero(test.class_indices != test_set.labels)
        errors = errors[np.argsort(-test.confidence[errors], kind="stable")][:_MAX_CASES]
        captions = [
            f"{classes[test_set.labels[row]]}, predicted as {classes[test.class_indices[row]]} "
            f"({test.confidence[row]:.2f})"
            for row in errors
        ]
        review["mistakes"] = collector.add_items(test_set.inputs, errors, captions)
    labels = pool.labels
    changed = [x for x in ranked if (previous_labels[x] or labels[x]) != labels[x]]
    changed = changed[:: len(changed) // _MAX_CASES + 1]
    captions = [f"was {previous_labels[row]}, is {labels[row]}" for row in changed]
    review["changed"] = collector.add_items(splits.pool, np.array(changed, int), captions)
    collector.render_thumbnails(splits.modality)
    return review


def count_confusions(labels: np.ndarray, predicted: np.ndarray) -> list[list[int]]:
    """Return [true class index, predicted class index, count] for each pair that occurs."""
    pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    return [[*pair, count] for pair, count in sorted(pairs.items())]


def _diagnose_classes(
    settings: Settings,
    splits: DataSplits,
    pool: Predictions,
    embed: Callable[[ArrayDataset], np.ndarray],
    rows: np.ndarray,
) -> list[ClassDiagnostics]:
    generator, labels = np.random.default_rng(0), splits.labeled.labels
    sample = np.sort(generator.permutation(rows[pool.is_familiar[rows]])[:_MAX_DIAGNOSED_ITEMS])
    if not len(sample) or len(set(labels)) < len(splits.classes):
        return []
    first_of_each_class = np.unique(labels, return_index=True)[1]
    random_labels = generator.permutation(len(labels))[:_MAX_DIAGNOSED_LABELS]
    labeled = splits.labeled.select(np.union1d(first_of_each_class, random_labels))
    features = embed(splits.pool.select(sample))
    mean = features.mean(axis=0)
    findings = diagnose_classes(
        NUMPY.l2_normalize(embed(labeled.inputs) - mean),
        labeled.labels,
        NUMPY.l2_normalize(features - mean),
        pool.class_indices[sample],
        splits.classes,
        compute_class_prior(settings, splits.classes, labels),
    )
    for finding in findings:
        finding.candidates[:] = sample[finding.candidates]
    return findings


class _ThumbnailCollector:
    """Defers rendering, since the size of each thumbnail depends on how many a page has."""

    def __init__(self) -> None:
        self._thumbnails: list[Thumbnail] = []
        self._sources: list[Any] = []

    def add_items(
        self, items: ArrayDataset, rows: np.ndarray, captions: list[str] | None = None
    ) -> list[Thumbnail]:
        added = [
            {"name": str(items.names[row]), "caption": caption}
            for row, caption in zip(rows, captions or [""] * len(rows), strict=True)
        ]
        self._thumbnails += added
        self._sources += map(items.get_source, rows)
        return added

    def render_thumbnails(self, modality: Modality) -> None:
        previews = render_thumbnails(self._sources, modality)
        for entry, preview in zip(self._thumbnails, previews, strict=True):
            entry["thumbnail"] = preview
