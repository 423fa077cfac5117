"""A finished run, and the operations on it."""

import dataclasses
import logging
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.config.paths import get_cache_directory
from fixmatch_boss.config.resolution import restore_settings
from fixmatch_boss.config.settings import validate_flag
from fixmatch_boss.inference.exports import export_model
from fixmatch_boss.inference.head_predictor import HEAD, HeadPredictor
from fixmatch_boss.inference.predictions import IGNORE, Predictions, require_independent_labels
from fixmatch_boss.inference.predictor import Predictor
from fixmatch_boss.reporting.certificate import describe_certificate
from fixmatch_boss.reporting.quality import QualitySummary, summarize_quality
from fixmatch_boss.runs.class_samples import read_class_sample_answers
from fixmatch_boss.runs.directory import (
    AUDIT_ANSWERS,
    INHERITED_ANSWERS,
    LABELS,
    POOL,
    read_config,
    read_result,
)
from fixmatch_boss.runs.drift import report_drift
from fixmatch_boss.runs.label_store import LabelStore, Selection, create_record, parse_records
from fixmatch_boss.runs.migrations import format_1, format_2
from fixmatch_boss.runs.report import read_audit_result, write_report
from fixmatch_boss.runs.thresholds import apply_stored_threshold
from libml.data import user_data
from libml.data.dataset import open_dataset
from libml.data.manifest import Manifest, Modality
from libml.data.metrics import compute_accuracy, compute_scores
from libml.distributed.runtime import start_tensorflow
from libml.errors import UserError
from libml.io.files import read_json
from libml.modalities.detection import create_modality
from libml.modalities.text.modality import report_truncated_texts

log = logging.getLogger(__name__)


class Run:
    """The run in `directory`, with embeddings cached in `cache_dir`."""

    def __init__(self, directory: str | Path, cache_dir: str | Path | None = None) -> None:
        self.directory, self.cache_dir = (
            Path(directory).expanduser(),
            get_cache_directory(cache_dir),
        )
        self.config, self.result = read_config(self.directory), read_result(self.directory)
        self.classes: list[str] = self.config["classes"]
        self.settings = restore_settings(self.config["settings"])
        self.modality = self._create_modality(None)
        self.ignore_class: str | None = self.config["settings"].get("ignore_class")

    @property
    def accuracy(self) -> float | None:
        """Test accuracy as a fraction, or None without a test set."""
        return self.result["accuracy"]

    @property
    def quality(self) -> QualitySummary:
        """The accuracy from the audit if there is one, else the test set, else the estimate."""
        return summarize_quality(self.result, read_audit_result(self.directory))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the paths alone: the predictor holds interpreters, locks and open files."""
        return Run, (self.directory.absolute(), self.cache_dir.absolute())

    @cached_property
    def model_predictions(self) -> Predictions:
        """The pool's predictions with the training labels, but without audit answers."""
        return Predictions.load(self.directory / POOL, self.classes, self.ignore_class or IGNORE)

    @property
    def predictions(self) -> Predictions:
        """The pool's predictions, with the training labels and the audit's results so far."""
        answers = self.read_known_answers().held_out_answers
        predictions = apply_stored_threshold(self.model_predictions, self.directory)
        return predictions.apply_answers(answers, self.item_ids)

    @cached_property
    def item_ids(self) -> np.ndarray:
        """The id of each row of `predictions`, as 16 bytes."""
        stored_ids = self.model_predictions.item_ids
        if stored_ids is None:
            return format_1.derive_item_ids(self.model_predictions.paths)
        return stored_ids

    @cached_property
    def predictor(self) -> Predictor:
        """The stored model."""
        backbone = self.config.get("backbone")
        if backbone and self.config["format_version"] > 1:
            arrays = format_2.read_head_arrays(self.directory / HEAD)
            return HeadPredictor(self.directory, arrays, self.classes, self.cache_dir)
        start_tensorflow()
        if backbone:
            return format_1.load_pretrained_predictor(
                self.directory, self.classes, backbone, self.cache_dir
            )
        from fixmatch_boss.inference.keras_predictor import KerasPredictor

        return KerasPredictor(self.directory, self.classes)

    def predict(
        self,
        images: Any,
        text_column: str | None = None,
        min_confidence: float | None = None,
        probabilities: bool = False,
    ) -> Predictions:
        """Classify items.

        Parameters
        ----------
        images : path, Pillow image, uint8 array (height, width[, channels]), or a sequence of these
            For a run on texts: a table, a directory or a sequence of str.
            For a run on embeddings: an array (items, width), a .npy or .npz file, or a table.
        text_column : str, optional
            The table's column of texts. Default: the one that the run was trained on.
        min_confidence : float, optional
            The threshold for `accepted`. Default: the one that an audit certified, else 0.9.
        probabilities : bool
            Whether tables of the result have a column for each class's probability.
        """
        if min_confidence is None:
            self.log_threshold()
        else:
            min_confidence = validate_flag("min_confidence", min_confidence)
        modality = self._create_modality(text_column)
        items = open_dataset(images, "items", modality=modality, cache_dir=self.cache_dir)
        predictions = self._predict_manifest(items)[0]
        examples = report_drift(
            self.directory, self.predictor.embedder, items, lambda: self.item_ids
        )
        predictions = apply_stored_threshold(predictions, self.directory)
        return dataclasses.replace(
            predictions.with_min_confidence(min_confidence),
            drift_examples=examples,
            has_probability_columns=probabilities,
        )

    def evaluate(
        self,
        test: Any,
        path_column: str | None = None,
        label_column: str | None = None,
        text_column: str | None = None,
    ) -> dict[str, Any]:
        """Score the model and its baseline, with the keys of `result.json`.

        Parameters
        ----------
        test : path of class directories or of a table, or a pair (items, labels)
        path_column, label_column, text_column : str, optional
            The table's columns, if they are not to be inferred.
        """
        require_independent_labels(test, self.settings.modality == "text", label_column)
        test_set = open_dataset(
            test,
            "labeled",
            modality=self._create_modality(text_column),
            path_column=path_column,
            label_column=label_column,
            class_names=[*self.classes, *filter(None, [self.ignore_class])],
            cache_dir=self.cache_dir,
        )
        test_set = user_data.drop_class(test_set, self.ignore_class)
        user_data.require_known_classes(test_set, self.classes)
        predictions, *baselines = self._predict_manifest(test_set, with_baselines=True)
        is_readable = predictions.class_indices >= 0
        labels = user_data.encode_labels(test_set, self.classes)[is_readable]
        scores = compute_scores(labels, predictions.ranking[is_readable], self.classes)
        if baselines:
            scores["baseline_accuracy"] = max(
                compute_accuracy(labels, baseline.ranking[is_readable]) for baseline in baselines
            )
        return scores | {"images": len(labels), "unreadable": len(test_set) - len(labels)}

    def export(self, out: str | Path, format: str = "saved_model") -> None:
        """Write the model to `out` as `saved_model` (a directory), `litert`, `onnx` or `keras`."""
        export_model(self.predictor, validate_flag("format", format), Path(out).expanduser())
        self.log_threshold()

    def log_threshold(self) -> None:
        """Log the audit's target and its threshold, if there is a target."""
        for line in describe_certificate(read_audit_result(self.directory)):
            log.info("%s", line)

    def report(self) -> Path:
        """Write report.html again, and return its path."""
        return write_report(self.directory, self.result)

    def get_source_path(self, flag: str) -> str:
        """Return the path that the run was given as `labeled` or `unlabeled`."""
        if flag not in self.config["places"]:
            raise UserError(f"This needs a run trained on files of your own, with --{flag}.")
        return self.config["places"][flag]

    def open_pool(self, unlabeled: str | Path | None = None) -> Manifest:
        """Open the pool as it is now, at `unlabeled` or else at its recorded path."""
        path = Path(unlabeled or self.get_source_path("unlabeled")).expanduser()
        if not os.path.exists(path):
            raise UserError(f"{path} is missing. If the pool has moved, give --unlabeled.")
        return open_dataset(path, modality=self.modality, cache_dir=self.cache_dir)

    def find_pool_rows(self, pool: Manifest) -> np.ndarray:
        """Return, for each row of `predictions`, the row of `pool` with its item, or -1."""
        paths, modality_name = self.model_predictions.paths, self.modality.modality_name
        if self.model_predictions.item_ids is None:
            return format_1.find_pool_rows(self.directory, self.config, paths, pool)
        rows_by_name = {name: row for row, name in enumerate(pool.names)}
        rows = np.array([rows_by_name.get(path, -1) for path in paths], int)
        moved = np.flatnonzero((rows < 0) | (pool.ids[rows] != self.item_ids))
        rows[moved] = pool.find_rows(self.item_ids[moved])
        if moved_count := int(np.sum(rows[moved] >= 0)):
            log.info(
                "%s %ss have moved, and were found by content.", f"{moved_count:,}", modality_name
            )
        if len(rows) and (rows < 0).all():
            raise UserError(
                f"None of {self.directory}'s {modality_name}s is there. Give --unlabeled."
            )
        return rows

    def read_labels(self) -> LabelStore:
        """Return the labels that the run was trained on."""
        if not (self.directory / LABELS).exists():
            labeled = format_1.open_labels(self.directory, self.config, self.cache_dir)
            return LabelStore().add_records(
                create_record(labeled.ids[row], label, Selection.IMPORTED, labeled.sources[row])
                for row, label in enumerate(labeled.labels or ())
            )
        content = read_json(self.directory / LABELS)
        is_format_2 = isinstance(content, list)
        return LabelStore().add_records(
            format_2.migrate_labels(content) if is_format_2 else parse_records(content)
        )

    def read_audit_answers(self) -> LabelStore:
        """Return the answers of all of the run's audits on a random sample."""
        if not (self.directory / AUDIT_ANSWERS).exists():
            return LabelStore()
        content = read_json(self.directory / AUDIT_ANSWERS)
        if isinstance(content, list):
            return LabelStore().add_records(format_2.migrate_audit_answers(content, self.item_ids))
        return LabelStore().add_records(parse_records(content))

    def read_known_answers(self) -> LabelStore:
        """Return the audit answers of this run and its ancestors. They are no random sample."""
        path = self.directory / INHERITED_ANSWERS
        records = parse_records(read_json(path)) if path.exists() else []
        records += read_class_sample_answers(self.directory, len(self.classes))
        records += self.read_audit_answers().records
        return LabelStore().add_records(record for record in records if record.label)

    def _create_modality(self, text_column: str | None) -> Modality:
        if text_column and self.settings.modality != "text":
            raise UserError(f"--text_column has no effect on {self.settings.modality}s.")
        column = text_column or self.settings.text_column
        return create_modality(self.settings.modality, column, self.config["value_ranges"])

    def _predict_manifest(self, items: Manifest, with_baselines: bool = False) -> list[Predictions]:
        predictions = self.predictor.predict(items, with_baselines)
        user_data.report_unreadable_items(items, predictions[0].class_indices >= 0)
        report_truncated_texts(self.predictor.tokenizers, items)
        return predictions


def load(train_dir: str | Path, cache_dir: str | Path | None = None) -> Run:
    """Open the finished run in `train_dir`. Embeddings are cached in `cache_dir`."""
    return Run(train_dir, cache_dir)
