"""Fine-tuning of pretrained backbones. Start TensorFlow before importing."""

import dataclasses
import logging
from pathlib import Path
from typing import cast

import numpy as np

from fixmatch_boss.config.prior import compute_class_prior
from fixmatch_boss.config.settings import FinetuneSettings
from fixmatch_boss.few_shot.transfer import transfer_calibration
from fixmatch_boss.inference.head import Head, OutOfDistributionDetector
from fixmatch_boss.inference.head_predictor import save_head_predictor
from fixmatch_boss.pipelines.cached_finetuning import (
    average_with_frozen,
    build_cached_trainer,
    distill_head,
    encode_activations,
    sample_splits,
)
from fixmatch_boss.pipelines.frozen import FrozenFit, open_backbones
from fixmatch_boss.pipelines.loading import load_splits, reencode_splits
from fixmatch_boss.pipelines.monitor import Monitor, compute_median_accuracy, follow_chief
from fixmatch_boss.pipelines.request import TrainRequest
from fixmatch_boss.pipelines.result import FirstRound, TrainResult, compute_accuracy
from fixmatch_boss.trainers.assembly import build_finetuning_trainer
from fixmatch_boss.trainers.base import Trainer
from fixmatch_boss.trainers.loop import ExecutionConfig
from libml.backbones.backbone import Backbone
from libml.backbones.catalog import remove_first_reduction
from libml.backbones.trainable import TrainableBackbones, TrainableLastBlocks
from libml.backbones.vision import VisionTower
from libml.data.array_datasets import ArrayDataset, DataSplits, LabeledDataset
from libml.data.encoding import EncodedItems, encode_pixels
from libml.data.manifest import Manifest
from libml.distributed.cluster import connect_cluster
from libml.errors import UserError
from libml.modalities.text.tokens import encode_paraphrases, encode_tokens
from libml.models.cosine_head import CosineHead

log = logging.getLogger(__name__)
# The head's input has unit length, so its weights are far larger than a backbone's.
_HEAD_RATE_MULTIPLIER = 30.0
_CACHED_HEAD_RATE_MULTIPLIER = 6.0  # the same rate, beside one block's, which is 5 times higher
_HEAD_INITIAL_DEVIATION = 0.5


class FinetunePipeline:
    """The pipeline of `--finetune`: a trainer on the backbones and a cosine head.

    With `--views`, only the first backbone is trained, on cached activations. Its head is then
    discarded, and the frozen learner is fitted again to the embeddings of all the backbones.
    """

    def __init__(self, request: TrainRequest, settings: FinetuneSettings) -> None:
        def encode_inputs(*manifests: Manifest) -> list[EncodedItems]:
            if settings.views:  # only a sample of the images is decoded, later
                return self._backbones.embedder(*manifests)
            if tokenizers := self._backbones.tokenizers:
                return [encode_tokens(manifest, tokenizers) for manifest in manifests]
            shape = settings.image_size, settings.image_size, 3
            return [encode_pixels(manifest, shape, request.cache_dir) for manifest in manifests]

        self._settings, self._cluster = settings, connect_cluster(request.strategy)
        # bfloat16 applies to training steps only. The stored backbone is int8 or float32.
        precision = "float32" if request.precision == "float32" else "auto"
        # Cached activations hold no token sizes, so the backbone that is trained must not merge.
        arch = remove_first_reduction(settings.arch) if settings.views else settings.arch
        self._backbones = open_backbones(
            request, dataclasses.replace(settings, arch=arch), precision, self._cluster
        )
        self.backbone: str | None = self._backbones.identity
        self._trained_backbones = self._backbones.published[: 1 if settings.views else None]
        towers = [backbone.tower for backbone in self._trained_backbones]
        self._block_count = None if settings.finetune == "all" else int(settings.finetune)
        if (self._block_count or 0) > (depth := max(tower.shape.depth for tower in towers)):
            raise UserError(
                f"--finetune={self._block_count} exceeds the backbone's {depth} blocks."
            )
        width = towers[0].feature_widths[0]
        self._execution = ExecutionConfig.from_hardware(
            self._cluster, width, request.precision, request.steps_per_call
        )
        self.splits = load_splits(request, encode_inputs, self._backbones)
        if not len(self.splits.labeled):
            raise UserError("--finetune needs labels. Add --labeled, or leave it out.")
        self._paraphrases = encode_paraphrases(
            self.splits, settings.paraphrase_column, self._backbones.tokenizers
        )

    def train_model(
        self, request: TrainRequest, directory: Path, first_round: FirstRound
    ) -> TrainResult | None:
        """Fine-tune, and store the model. Workers other than the chief return None."""
        settings, splits, execution, frozen = self._settings, self.splits, self._execution, None
        prior = compute_class_prior(settings, splits.classes, splits.labeled.labels)
        rows = np.arange(len(splits.pool))
        if settings.start == "frozen":
            embedder = self._backbones.embedder
            embedded = splits if settings.views else reencode_splits(splits, embedder)
            frozen = FrozenFit(settings, self._backbones, embedded)
            rows, proportions = self._select_in_distribution_rows(frozen)
            prior = prior if settings.class_prior else proportions
        frozen_head = frozen.classifier.head_ if frozen else None
        if frozen_head and settings.views:
            trainer, held_out = self._build_cached_trainer(frozen_head, prior, rows, request)
        else:
            trainer, held_out = (
                self._build_online_trainer(frozen_head, prior, rows),
                splits.held_out,
            )
        if not self._cluster.is_chief:
            follow_chief(trainer, execution)
            return None
        monitor = Monitor(trainer, execution, splits.classes, held_out, directory)
        progress, entries = monitor.run_training()
        details = {"median_accuracy": compute_median_accuracy(entries), "steps": settings.steps}
        network = cast(TrainableBackbones, trainer.network)
        initial_weights = network.initial_weights
        weights = initial_weights + settings.blend * (progress.state["average"] - initial_weights)
        result = self._store_model(request, directory, *network.extract_models(weights), frozen)
        details["seconds"] = round(progress.seconds, 1)
        return dataclasses.replace(result, details=result.details | details)

    def _build_network(self, head: CosineHead) -> TrainableBackbones:
        network_class = TrainableLastBlocks if self._settings.views else TrainableBackbones
        return network_class(
            self._trained_backbones,
            self._block_count,
            head,
            _CACHED_HEAD_RATE_MULTIPLIER if self._settings.views else _HEAD_RATE_MULTIPLIER,
            self._settings.dropout or 0.0,
            self._execution.bfloat16,
            self._execution.xla,
        )

    def _build_online_trainer(
        self, frozen_head: Head | None, prior: np.ndarray, pool_rows: np.ndarray
    ) -> Trainer:
        """Build a trainer that augments at every step, and runs every block."""
        head = frozen_head.classifier if frozen_head else self._create_random_head()
        return build_finetuning_trainer(
            self._settings,
            self._build_network(head),
            self._backbones.tokenizers,
            prior,
            self.splits.labeled,
            self.splits.pool.select(pool_rows),
            None if self._paraphrases is None else self._paraphrases[pool_rows],
            self._execution.xla,
        )

    def _build_cached_trainer(
        self, frozen_head: Head, prior: np.ndarray, pool_rows: np.ndarray, request: TrainRequest
    ) -> tuple[Trainer, dict[str, LabeledDataset]]:
        """Encode the views. Return a trainer on their activations, and its held-out sets."""
        settings, backbone = self._settings, self._backbones.active[0]
        tower = cast(VisionTower, backbone.tower)
        sample, layout = sample_splits(settings, tower, self.splits, pool_rows)
        activations = encode_activations(settings, backbone, sample, layout, request.cache_dir)
        network = self._build_network(distill_head(frozen_head, sample, tower.feature_widths[0]))
        trainer = build_cached_trainer(
            *(settings, network, tower, activations, prior),
            frozen_head(sample.pool[:])[0],
            self._execution.xla,
        )
        return trainer, activations.held_out

    def _create_random_head(self) -> CosineHead:
        """Return a linear layer on the backbones' pooled outputs."""
        layout, class_count = self._backbones.embedder.feature_widths, len(self.splits.classes)
        is_pooled = np.concatenate([np.arange(sum(widths)) < widths[0] for widths in layout])
        projection_matrix = np.eye(len(is_pooled), dtype=np.float32)[:, is_pooled]
        kernel = np.random.default_rng(self._settings.seed).normal(
            0, _HEAD_INITIAL_DEVIATION, (projection_matrix.shape[1], class_count)
        )
        return CosineHead(
            projection_matrix, np.zeros(projection_matrix.shape[1]), kernel, np.zeros(class_count)
        )

    def _select_in_distribution_rows(self, frozen: FrozenFit) -> tuple[np.ndarray, np.ndarray]:
        """Return the in-distribution pool rows and their class proportions, from the chief."""
        counts, in_distribution_masks = np.ones(len(self.splits.classes)), [np.zeros(0, bool)]
        for probabilities, familiarity in map(
            frozen.classifier.head_, frozen.splits.pool.iterate_chunks()
        ):
            in_distribution_masks.append(familiarity >= 0.5)
            counts += np.bincount(
                probabilities.argmax(axis=1)[in_distribution_masks[-1]], minlength=len(counts)
            )
        mask, counts = (
            self._cluster.all_reduce_sum(values * float(self._cluster.is_chief))
            for values in (np.concatenate(in_distribution_masks), counts)
        )
        return np.flatnonzero(mask if mask.any() else mask + 1), counts / counts.sum()

    def _store_model(
        self,
        request: TrainRequest,
        directory: Path,
        tuned_backbones: list[Backbone],
        classifier: CosineHead,
        frozen: FrozenFit | None,
    ) -> TrainResult:
        untrained_backbones = self._backbones.published[len(tuned_backbones) :]
        self._backbones.set_backbones([*tuned_backbones, *untrained_backbones])
        splits: DataSplits = reencode_splits(self.splits, self._backbones.embedder)
        head = Head(classifier, OutOfDistributionDetector.create_disabled(len(classifier.kernel)))
        details = {}
        if frozen:
            frozen_embeddings, tuned_embeddings = (
                np.concatenate([encoded.pool[frozen.sample], encoded.labeled.inputs[:]])
                for encoded in (frozen.splits, splits)
            )
            if self._settings.views:
                classifier = average_with_frozen(
                    FrozenFit(self._settings, self._backbones, splits).classifier.head_.classifier,
                    frozen.classifier.head_.classifier,
                    frozen_embeddings,
                    tuned_embeddings,
                )
            head = transfer_calibration(
                classifier,
                frozen.classifier.head_,
                frozen_embeddings,
                tuned_embeddings,
                frozen.classifier.expected_accuracy_,
            )
            details = frozen.build_details() | {"learner": self._settings.method}
            details.pop("cross_validated_accuracy", None)  # it was the frozen fit's
            if test := frozen.splits.held_out.get("test"):
                details["frozen_accuracy"] = compute_accuracy(frozen.classifier.head_, test)
                details["baseline_accuracy"] = max(
                    compute_accuracy(b, test) for b in frozen.baselines
                )
        save_head_predictor(directory, self._backbones.active, head, [])

        def project_items(items: ArrayDataset) -> np.ndarray:
            return items[:] @ classifier.projection_matrix

        diagnosed_rows = frozen.diagnosed_rows if frozen else np.arange(len(splits.pool))
        return TrainResult(splits, request.parent, head, [], project_items, diagnosed_rows, details)
