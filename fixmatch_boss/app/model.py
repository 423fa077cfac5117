"""The model that follows a project: threads that encode the pool and refit after every change."""

import dataclasses
import json
import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fixmatch_boss.analysis.active_learning import select_next_items, select_typical_items
from fixmatch_boss.analysis.audit_statistics import draw_audit_order
from fixmatch_boss.app.annotations import Annotations
from fixmatch_boss.app.project import Project
from fixmatch_boss.app.snapshots import STABILITY_WINDOW, FitSnapshot, ModelSnapshot, SnapshotCache
from fixmatch_boss.config.messages import format_parameters_as_flags
from fixmatch_boss.config.settings import EmbeddingSettings
from fixmatch_boss.few_shot.index import MAX_SAMPLE_SIZE, PoolIndex
from fixmatch_boss.inference.head import Head
from fixmatch_boss.inference.predictions import Predictions, Scores
from fixmatch_boss.inference.predictor import (
    reject_rows,
    report_unsupported_texts,
    score_readable,
)
from fixmatch_boss.pipelines.backbones import Backbones
from fixmatch_boss.pipelines.few_shot_learner import build_pool_index, describe_fit, fit_classifier
from fixmatch_boss.reporting.doubt import assess_fit
from fixmatch_boss.runs.label_store import IGNORE
from libml.data.array_datasets import ArrayDataset
from libml.errors import UserError
from libml.io.threads import split_range

log = logging.getLogger(__name__)

_REFIT_PERIOD = 256  # items encoded between refits: enough for groups, and takes seconds
_CACHED_CHUNK_SIZE = 2048
_UNCACHED_CHUNK_SIZE = 32  # items between checks of whether to stop
_QUEUE_LENGTH, _GROUP_COUNT = 12, 12
_AUDIT_SEED = 1


class LiveModel:
    """Fits to `project` what `train` would fit with `settings`."""

    def __init__(
        self, project: Project, settings: EmbeddingSettings, open_backbones: Callable[[], Backbones]
    ) -> None:
        self._project, self._settings, self._open_backbones = project, settings, open_backbones
        self.backbones: Backbones | None = None
        self.snapshot, self.error_message, self.processed_count = ModelSnapshot(), "", 0
        self.is_encoded = np.zeros(len(project), bool)
        self._embeddings: Any = None
        self._unsupported_items = np.arange(0)
        self._index: tuple[PoolIndex, np.ndarray] | None = None  # with each node's item
        self._projections: tuple[np.ndarray, np.ndarray] | None = None  # after their matrix
        self._indexed_count, self._index_key = 0, tuple[int, ...]()
        self._audit_encoded_count, self._snapshot_cache = 0, SnapshotCache(project, settings)
        self._history: deque[tuple[int, np.ndarray]] = deque(maxlen=4 * STABILITY_WINDOW)
        self._is_stale, self._is_stopping = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=self._run_logging_errors, args=[task], daemon=True)
            for task in (self._encode_items, self._refit_on_changes)
        ]
        project.on_change = self._is_stale.set

    @property
    def is_complete(self) -> bool:
        """Whether every item has been encoded, or found unreadable."""
        return self.processed_count == len(self.is_encoded)

    @property
    def uses_names(self) -> bool:
        """Whether class names and descriptions affect the model."""
        return bool(self._settings.use_names and self.backbones and self.backbones.text_tower)

    def start_threads(self) -> None:
        """Start encoding and fitting in the background."""
        for thread in self._threads:
            thread.start()

    def stop_threads(self) -> None:
        """Ask the background threads to stop, and wait briefly for them."""
        self._is_stopping.set()
        self._is_stale.set()
        for thread in self._threads:
            thread.join(5)

    def get_class_flags(self, annotations: Annotations) -> dict[str, Any]:
        """Return the `class_names` and `class_prior` flags that `annotations` stand for."""
        used_names = {record.label for record in annotations.store.labels.values()}
        classes = {
            k: v for k, v in annotations.classes.items() if self.uses_names or k in used_names
        }
        flags: dict[str, Any] = {}
        if self.uses_names:
            flags["class_names"] = json.dumps({k: v.description for k, v in classes.items()})
        if classes and all(info.weight for info in classes.values()):
            flags["class_prior"] = ",".join(f"{k}:{v.weight}" for k, v in classes.items())
        return flags

    def search_by_item(self, item: int) -> np.ndarray:
        """Return each item's cosine similarity to `item`, or NaN if it is not encoded."""
        if not self._index or not self.is_encoded[item]:
            raise UserError("That item has not been encoded yet.")
        project = self._index[0].project
        query = project(self._embeddings[np.array([item])])[0]
        return self._score_items(lambda embeddings: project(embeddings) @ query)

    def search_by_text(self, text: str) -> np.ndarray:
        """Return each item's cosine similarity to `text`, or NaN if it is not encoded."""
        if not (query := self.backbones and self.backbones.embed_class_names([text])):
            raise UserError("Searching by words needs a backbone that reads, such as siglip2-base.")
        return self._score_items(lambda embeddings: query.compute_similarities(embeddings)[:, 0])

    def _score_items(self, score: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        scores, items = np.full(len(self.is_encoded), np.nan), np.flatnonzero(self.is_encoded)
        for chunk in split_range(len(items), _CACHED_CHUNK_SIZE):
            scores[items[chunk]] = score(self._embeddings[items[chunk]])
        return scores

    def _run_logging_errors(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:  # labeling still works, and the page says what stopped
            self.error_message = f"The model has a problem: {format_parameters_as_flags(error)}"
            log.error("%s", self.error_message, exc_info=not isinstance(error, UserError | OSError))

    def _encode_items(self) -> None:
        """Load what the cache holds, then encode the rest in random order, labeled items first."""
        self.snapshot = self._snapshot_cache.load_snapshot() or self.snapshot
        backbones, project = self._open_backbones(), self._project
        self._unsupported_items = report_unsupported_texts(backbones.tokenizers, project.pool)
        self._embeddings = backbones.embedder.allocate_embeddings(len(project))
        self.backbones, order = backbones, np.random.default_rng(0).permutation(len(project))
        labeled = list(project.get_item_labels(project.annotations.store.labels))
        order = order[np.argsort(~np.isin(order, labeled), kind="stable")]

        def encode_chunk(items: np.ndarray, only_cached: bool) -> int:
            manifest, embedder = project.build_manifest(items.tolist()), backbones.embedder
            encoded = embedder.load_cached(manifest) if only_cached else embedder(manifest)[0]
            project.register_ids(items.tolist(), encoded.file_hashes)
            self._embeddings[items[encoded.readable_rows]] = encoded.array[encoded.readable_rows]
            self.is_encoded[items[encoded.readable_rows]] = True
            self.processed_count += len(encoded.readable_rows) if only_cached else len(items)
            return len(encoded.readable_rows)

        for chunk in split_range(len(order), _CACHED_CHUNK_SIZE):
            if encode_chunk(order[chunk], only_cached=True) < _UNCACHED_CHUNK_SIZE:
                break  # a cold cache: the first groups must not wait for every file to be hashed
        self._is_stale.set()
        missing = order[~self.is_encoded[order]]
        for chunk in split_range(len(missing), _UNCACHED_CHUNK_SIZE):
            if self._is_stopping.is_set():
                return
            encode_chunk(missing[chunk], only_cached=False)
            if chunk.stop % _REFIT_PERIOD == 0 or self.is_complete:
                self._is_stale.set()
        if not self.is_encoded.any():
            raise UserError("none of the items can be read.")

    def _refit_on_changes(self) -> None:
        while self._is_stale.wait() and not self._is_stopping.is_set():
            self._is_stale.clear()
            if self.is_encoded.sum() >= (2 if self.is_complete else _REFIT_PERIOD * 3 // 4):
                self._run_logging_errors(self._update_snapshot)

    def _update_snapshot(self) -> None:
        project, groups, fit = self._project, self.snapshot.groups, None
        annotations, is_encoded = project.annotations, self.is_encoded.copy()
        labels = {}  # with one item for each distinct content, preferably of the pool
        for item_id, record in annotations.store.labels.items():
            if items := [item for item in project.get_items(item_id) if is_encoded[item]]:
                labels[min(items)] = record.label
        used_names = set(labels.values())
        classes = sorted(x for x in annotations.classes if self.uses_names or x in used_names)
        can_fit = 2 <= len(classes) <= is_encoded.sum()
        class_count = len(classes) if can_fit else min(_GROUP_COUNT // 2, int(is_encoded.sum()))
        index, node_items = self._get_index(class_count, labels, is_encoded)
        if not groups:
            groups = [
                (node_items[group.nodes].tolist(), group.cluster_size / len(index))
                for group in select_typical_items(index, _GROUP_COUNT, 0)
            ]
        if can_fit:
            fit = self._fit_labels(index, annotations, classes, labels, is_encoded)
        head = fit and fit.classifier and fit.classifier.head_
        candidates = select_next_items(
            index,
            len(classes) if fit else _GROUP_COUNT,
            self._embeddings[np.array(list(labels), int)],
            self._apply_head(head, node_items)[0] if head else None,
            _QUEUE_LENGTH,
            np.isin(node_items, project.list_answered_items(annotations)),
        )
        queue = [int(node_items[candidate.nodes[0]]) for candidate in candidates]
        audit_order, pool_size = self.snapshot.audit_order, len(project.pool)
        if (encoded_count := int(is_encoded.sum())) != self._audit_encoded_count:
            item_ids, self._audit_encoded_count = project.item_ids[:pool_size], encoded_count
            audit_order = draw_audit_order(item_ids, is_encoded[:pool_size], _AUDIT_SEED)
        self.snapshot = ModelSnapshot(self.snapshot.version + 1, groups, queue, fit, audit_order)
        self.error_message = ""
        if self.is_complete and not self._is_stale.is_set():
            self._snapshot_cache.save_snapshot(self.snapshot)

    def _get_index(
        self, class_count: int, labels: dict[int, str], is_encoded: np.ndarray
    ) -> tuple[PoolIndex, np.ndarray]:
        """While encoding goes on, the index is rebuilt only when the encoded items have doubled."""
        assert self.backbones
        pool_size = len(self._project.pool)
        pool_items = np.flatnonzero(is_encoded[:pool_size])
        external = np.array([x for x in labels if x >= pool_size and labels[x] != IGNORE], int)
        count, key = self._indexed_count, (class_count, *external.tolist())
        has_doubled = count < MAX_SAMPLE_SIZE and len(pool_items) >= 2 * count
        has_grown = len(pool_items) > count and (self.is_complete or has_doubled)
        if not self._index or has_grown or key != self._index_key:
            pool = ArrayDataset(self._embeddings, pool_items, pool_items, None)
            sample, index = build_pool_index(
                self._settings, self.backbones, class_count, pool, self._embeddings[external]
            )
            self._index = index, np.append(pool_items[sample], external)[index.rows]
            self._indexed_count, self._index_key = len(pool_items), key
        return self._index

    def _fit_labels(
        self,
        index: PoolIndex,
        annotations: Annotations,
        classes: list[str],
        labels: dict[int, str],
        is_encoded: np.ndarray,
    ) -> FitSnapshot:
        assert self.backbones
        class_indices = {name: index for index, name in enumerate(classes)} | {IGNORE: -1}
        items = np.array(list(labels), int)
        targets = np.array([class_indices[label] for label in labels.values()], int)
        settings = dataclasses.replace(self._settings, **self.get_class_flags(annotations))
        labeled, ignored = items[targets >= 0], self._embeddings[items[targets < 0]]
        classifier = fit_classifier(
            settings,
            self.backbones,
            index,
            classes,
            self._embeddings[labeled],
            targets[targets >= 0],
            ignored,
        )
        predictions = self._predict_items(classifier.head_, classes, is_encoded)
        item_labels = self._project.get_item_labels(annotations.store.labels)
        is_familiar = predictions.is_familiar
        is_familiar[list(item_labels)] = [label != IGNORE for label in item_labels.values()]
        is_familiar = is_familiar[: len(self._project.pool)][is_encoded[: len(self._project.pool)]]
        details = describe_fit(classifier, classes)
        result = assess_fit(details, int(np.sum(~is_familiar)), len(is_familiar))
        suspects = {int(labeled[k]): classes[v] for k, v in classifier.suspect_labels_.items()}
        change = self._measure_recent_change(
            classes, len(labeled), predictions.class_indices[is_encoded]
        )
        return FitSnapshot(annotations, classifier, predictions, result, suspects, change)

    def _apply_head(self, head: Head, items: np.ndarray | slice) -> Scores:
        """The projection is most of the head's cost, and is the same for every fit to an index."""
        matrix, embeddings = head.classifier.projection_matrix, self._embeddings
        if not self.is_complete or not isinstance(embeddings, np.ndarray):
            return head(embeddings[items])
        if not self._projections or self._projections[0] is not matrix:
            self._projections = matrix, embeddings @ matrix
        return head(embeddings[items], projections=self._projections[1][items])

    def _predict_items(self, head: Head, classes: list[str], is_encoded: np.ndarray) -> Predictions:
        chunks, score = (
            split_range(len(is_encoded), _CACHED_CHUNK_SIZE),
            partial(self._apply_head, head),
        )
        scores = (score_readable(score, chunk, is_encoded[chunk]) for chunk in chunks)
        predictions = Predictions.from_scores([""] * len(is_encoded), classes, scores)
        return reject_rows(
            predictions, self._unsupported_items[is_encoded[self._unsupported_items]]
        )

    def _measure_recent_change(
        self, classes: list[str], label_count: int, predicted: np.ndarray
    ) -> float | None:
        last, predicted = self.snapshot.fit, predicted[:MAX_SAMPLE_SIZE]
        if not last or last.predictions.classes != classes or not self.is_complete:
            self._history.clear()
        if self.is_complete and (not self._history or self._history[-1][0] != label_count):
            self._history.append((label_count, predicted))
        earlier = [old for count, old in self._history if count <= label_count - STABILITY_WINDOW]
        return float(np.mean(earlier[-1] != predicted)) if earlier else None
