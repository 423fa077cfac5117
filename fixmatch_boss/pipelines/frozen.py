"""The default pipeline: the few-shot learner on a frozen backbone's embeddings."""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.config.class_names import parse_descriptions
from fixmatch_boss.config.settings import EmbeddingSettings
from fixmatch_boss.inference.head_predictor import save_head_predictor
from fixmatch_boss.pipelines.backbones import Backbones
from fixmatch_boss.pipelines.few_shot_learner import build_pool_index, describe_fit, fit_classifier
from fixmatch_boss.pipelines.finetuning_offer import estimate_finetuning_offer
from fixmatch_boss.pipelines.loading import load_splits
from fixmatch_boss.pipelines.request import TrainRequest
from fixmatch_boss.pipelines.result import FirstRound, TrainResult
from fixmatch_boss.runs.directory import CONFIG, read_config
from libml.data.array_datasets import DataSplits
from libml.distributed.devices import log_devices
from libml.distributed.runtime import list_gpu_names
from libml.distributed.workers import Workers
from libml.errors import UserError

log = logging.getLogger(__name__)

_MAX_CLASSES_LOGGED = 20


def open_backbones(
    request: TrainRequest, settings: EmbeddingSettings, precision: str, workers: Workers
) -> Backbones:
    """Open the backbones of `settings`, which must read text if `request` asks for class names."""
    stored_config = request.parent.config if request.parent else {}
    if request.train_dir and (request.train_dir / CONFIG).is_file():
        stored_config = read_config(request.train_dir)
    if stored_config.get("settings", {}).get("max_tokens") != settings.max_tokens:
        stored_config = {}  # its backbone would override the new `max_tokens`
    backbones = Backbones(
        settings, precision, request.cache_dir, workers, stored_config.get("backbone")
    )
    # Bare names of labeled classes have an effect with any backbone: they fix the spelling.
    labels = (request.user_data and request.user_data.labeled.labels) or ()
    descriptions = parse_descriptions(settings.class_names)
    needs_text_tower = any(descriptions.values()) or not descriptions.keys() <= set(labels)
    if (needs_text_tower or request.user_overrides.get("use_names")) and not backbones.text_tower:
        if settings.modality == "embedding":
            raise UserError(
                "Class names need a text encoder, and embeddings have none. Label an item of each "
                "class, and omit --class_names and --use_names."
            )
        raise UserError(f"--arch={settings.arch} cannot read class names. Add siglip2-base.")
    return backbones


class FrozenPipeline:
    """Embeds the data of `request`, and fits a head to it."""

    def __init__(
        self, request: TrainRequest, settings: EmbeddingSettings, workers: Workers
    ) -> None:
        self._settings, self._is_chief = settings, workers.is_chief
        self._backbones = open_backbones(request, settings, request.precision, workers)
        self.backbone: str | None = self._backbones.identity
        is_int8 = request.precision in ("auto", "int8")
        if self._backbones.active:
            log_devices(list_gpu_names(), "8-bit weights" if is_int8 else request.precision)
        self.splits = load_splits(request, self._backbones.embedder, self._backbones)

    def train_model(
        self, request: TrainRequest, directory: Path, first_round: FirstRound
    ) -> TrainResult | None:
        """Fit, and save the model in `directory`. Only the chief does either."""
        if not self._is_chief:
            return None
        start_time, fit = time.monotonic(), FrozenFit(self._settings, self._backbones, self.splits)
        details: dict[str, Any] = {"steps": 1, "seconds": round(time.monotonic() - start_time, 1)}
        # An explicit --recipe=pretrained would be inherited, and refuses --finetune.
        if "recipe" not in request.user_overrides and (seconds := self._estimate_finetuning(fit)):
            details["finetuning_seconds"] = seconds
        head = fit.classifier.head_
        save_head_predictor(directory, self._backbones.active, head, fit.baselines)
        return TrainResult(
            splits=self.splits,
            parent=request.parent,
            score=head,
            baselines=fit.baselines,
            embed=lambda items: fit.index.project(items[:]),
            diagnosed_rows=fit.diagnosed_rows,
            details=details | fit.build_details(),
        )

    def _estimate_finetuning(self, fit: "FrozenFit") -> int | None:
        """Return the expected seconds of fine-tuning, or None if it is unlikely to help."""
        classifier, splits = fit.classifier, self.splits
        if classifier.unnamed_fraction_ or classifier.is_pool_unrelated_:
            return None  # pseudo-labels would pull a missing class's items into the other classes
        return estimate_finetuning_offer(
            self._settings,
            [backbone.tower for backbone in self._backbones.active],
            classifier.expected_accuracy_,
            len(splits.labeled),
            len(splits.pool),
            sum(map(len, splits.held_out.values())),
        )


class FrozenFit:
    """The fitted estimator and its baselines, for `splits` whose items are embeddings."""

    def __init__(
        self, settings: EmbeddingSettings, backbones: Backbones, splits: DataSplits
    ) -> None:
        self.splits, classes = splits, splits.classes
        embeddings, labels = splits.labeled.inputs[:], splits.labeled.labels
        if unlabeled := [classes[x] for x in np.setdiff1d(np.arange(len(classes)), labels)]:
            ellipsis = ", ..." * (len(unlabeled) > _MAX_CLASSES_LOGGED)
            log.info(
                "Classes with a name but no label: %s.",
                ", ".join(unlabeled[:_MAX_CLASSES_LOGGED]) + ellipsis,
            )
        log.info("Indexing the pool.")
        self.sample, self.index = build_pool_index(
            settings, backbones, len(classes), splits.pool, embeddings, splits.labeled_in_pool
        )
        log.info("Fitting %s classes.", f"{len(classes):,}")
        ignored = splits.ignored[:] if splits.ignored else None
        self.classifier = fit_classifier(
            settings, backbones, self.index, classes, embeddings, labels, ignored
        )
        self.baselines = self.classifier.fit_baselines(embeddings, labels)
        self.diagnosed_rows = self.sample[self.index.rows[self.index.rows < len(self.sample)]]

    def build_details(self) -> dict[str, Any]:
        """Return the fit's entries of `result.json`, with the counts of near-duplicates."""
        details = dict(describe_fit(self.classifier, self.splits.classes))
        details["near_duplicates"] = self.index.count_near_duplicates(len(self.sample))
        if (test := self.splits.held_out.get("test")) and len(self.sample):
            count = sum(
                int(self.index.has_near_duplicate(x).sum()) for x in test.inputs.iterate_chunks()
            )
            if count:
                modality_name = self.splits.modality.modality_name
                log.warning("%d test %ss have a near-duplicate in the pool.", count, modality_name)
            details["test_images_near_pool"] = count
        return details
