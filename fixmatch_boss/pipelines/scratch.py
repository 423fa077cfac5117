"""Training a network from scratch. Start TensorFlow before importing."""

import collections
import dataclasses
import logging
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fixmatch_boss.config.prior import compute_class_prior
from fixmatch_boss.config.settings import TrainerSettings
from fixmatch_boss.few_shot.calibration import fit_inverse_temperature
from fixmatch_boss.inference.keras_predictor import BASELINE, MODEL, create_scorer
from fixmatch_boss.pipelines import pretraining, self_training
from fixmatch_boss.pipelines.loading import load_benchmark_splits, load_user_splits
from fixmatch_boss.pipelines.monitor import compute_median_accuracy
from fixmatch_boss.pipelines.request import TrainRequest
from fixmatch_boss.pipelines.result import FirstRound, TrainResult
from fixmatch_boss.pipelines.stages import Stage, StageResult, run_stages
from fixmatch_boss.pipelines.teacher import HogTeacher, PretrainedTeacher
from fixmatch_boss.reporting.quality import SCRATCH_LEARNER
from fixmatch_boss.runs.run import Run
from fixmatch_boss.trainers.assembly import build_trainer
from fixmatch_boss.trainers.base import Trainer
from fixmatch_boss.trainers.loop import ExecutionConfig, run_training_loop
from fixmatch_boss.trainers.teacher_predictions import TeacherPredictions
from libml.data.array_datasets import DataSplits, LabeledDataset
from libml.data.encoding import EncodedItems, encode_pixels
from libml.data.manifest import Manifest
from libml.distributed.cluster import Cluster, connect_cluster
from libml.distributed.inference import Inference
from libml.io.files import write_atomically
from libml.models.network import KerasNetwork, Network

log = logging.getLogger(__name__)
# The papers' long runs far outperform the HOG teacher, so it cannot estimate their accuracy.
_CALIBRATED_RECIPES = "fast", "fast_gpu", "digits"


class ScratchPipeline:
    """The pipeline that trains a randomly initialized network on pixels."""

    backbone: str | None = None

    def __init__(self, job: TrainRequest, settings: TrainerSettings) -> None:
        def encode_images(*listings: Manifest) -> list[EncodedItems]:
            shape = settings.image_size, settings.image_size, 3
            return [encode_pixels(listing, shape, job.cache_dir) for listing in listings]

        self._cluster = connect_cluster(job.strategy)
        self.execution = ExecutionConfig.from_hardware(
            self._cluster, settings.filters, job.precision, job.steps_per_call
        )
        self.splits = (
            load_user_splits(job, encode_images)
            if job.user_data
            else load_benchmark_splits(job, settings.image_size)
        )
        self.teacher = HogTeacher(self.splits, settings)
        self._pretrained_teacher: PretrainedTeacher | None = None  # of the latest round

    def train_model(
        self, job: TrainRequest, run_directory: Path, first_round: FirstRound
    ) -> TrainResult | None:
        """Train and save the model in `run_directory`. Only the chief returns a result."""
        settings, task, parent = job.settings, self.splits, job.parent
        assert isinstance(settings, TrainerSettings)
        details: dict[str, Any] = {}
        if settings.self_train:
            settings = job.resolve_self_training_settings()
            parent = first_round()
            promoted = self._select_promoted(parent, settings.self_train)
            task = self_training.add_promoted_items(task, promoted)
            log.info("Self-training with %d promoted images.", len(promoted))
            if parent and self._cluster.is_chief:
                self_training.write_promoted(run_directory, task, promoted)
                if settings.dataset:
                    published = load_benchmark_splits(job)
                    self_training.write_labeled_records(
                        run_directory, settings, published, task.labeled
                    )
                details["first_round_accuracy"] = parent.accuracy
                details["self_training_settings"] = settings.to_dict()
        stages = self._list_stages(settings, task, job.cache_dir)
        result = run_stages(stages, self.execution, task.classes, run_directory)
        if not self._cluster.is_chief:
            return None
        network = result.network.to_keras(result.state["average"], result.state["statistics"])
        if settings.recipe in _CALIBRATED_RECIPES and len(task.pool):
            details |= {
                "learner": SCRATCH_LEARNER,
                "expected_accuracy": self._calibrate_head(network),
            }
        if (teacher := self._pretrained_teacher) and "test" in task.held_out:
            details["teacher_accuracy"] = teacher.compute_accuracy(task.held_out["test"])
        _save_model(network.classifier, run_directory / MODEL)
        extract_features = Inference(network.feature_extractor)
        # A benchmark's baseline is a separate run, with --method=supervised.
        needs_baseline = not settings.dataset and settings.method != "supervised"
        details |= {
            "median_accuracy": compute_median_accuracy(result.history),
            "steps": settings.steps,
        }
        return TrainResult(
            splits=task,
            parent=parent,
            score=create_scorer(network.classifier),
            baselines=[create_scorer(self._train_baseline(settings, run_directory))]
            if needs_baseline
            else [],
            embed=lambda images: np.concatenate(
                [extract_features(chunk) for chunk in images.iterate_chunks()]
            ),
            diagnosed_rows=np.arange(len(task.pool)),
            details=details | {"seconds": round(result.seconds, 1)},
        )

    def _list_stages(
        self, settings: TrainerSettings, task: DataSplits, cache_dir: Path
    ) -> list[Stage]:
        """Return the run's stages in order. The last one trains the classifier."""

        def build_classifier_trainer(pretrained: StageResult | None) -> Trainer:
            if not settings.guide:
                return self.create_trainer(settings, task.labeled)
            if not pretrained:
                return self.create_trainer(settings, task.labeled, self.teacher.predictions)
            embed = pretraining.create_embedder(settings, task.pool.shape, pretrained.state)
            self._pretrained_teacher = teacher = PretrainedTeacher(self.splits, settings, embed)
            return self.create_trainer(settings, task.labeled, teacher.predictions)

        stages = [Stage(build_classifier_trainer, task.held_out, warm_start=True)]
        if settings.pretrain_epochs:
            stages.insert(
                0,
                pretraining.create_pretraining_stage(
                    settings, task.pool, self.execution, cache_dir
                ),
            )
        return stages

    def create_trainer(
        self,
        settings: TrainerSettings,
        labeled: LabeledDataset,
        teacher: TeacherPredictions | None = None,
    ) -> Trainer:
        """Build a trainer. The prior uses the original labels, never self-training's."""
        splits, execution = self.splits, self.execution
        prior = compute_class_prior(settings, splits.classes, splits.labeled.labels)
        return build_trainer(
            settings, prior, labeled, splits.pool, execution.xla, execution.bfloat16, teacher
        )

    def _calibrate_head(self, network: KerasNetwork) -> float:
        """Scale the head until the mean confidence equals the estimated accuracy. Return it.

        The estimate uses the HOG teacher even after pretraining, since a teacher on the network's
        own features shares its errors.
        """
        head, sample = network.head, self.teacher.sample
        infer = Inference(keras.Model(network.classifier.input, head.output))
        logits = np.concatenate([infer(chunk) for chunk in sample.iterate_chunks()])
        accuracy = self.teacher.estimate_accuracy(logits.argmax(axis=1))
        logit_range = float(np.ptp(logits, axis=1).mean()) + 1e-6
        scale = min(1, fit_inverse_temperature(logits / logit_range, accuracy) / logit_range)
        head.set_weights([scale * weights for weights in head.get_weights()])
        return round(accuracy, 3)

    def _train_baseline(self, settings: TrainerSettings, run_directory: Path) -> keras.Model:
        """Train and save the same network on the labeled items only, on one device."""
        labeled = self.splits.labeled
        image_count = min(max(300 * settings.batch, 40 * len(labeled)), 2000 * settings.batch)
        overrides: dict[str, Any] = {"method": "supervised", "uratio": None, "augment": None}
        overrides |= {"guide": None, "train_kimg": min(settings.train_kimg, image_count / 1024)}
        single_device = dataclasses.replace(self.execution, cluster=Cluster())
        trainer = self.create_trainer(dataclasses.replace(settings, **overrides), labeled)
        steps = run_training_loop(trainer, trainer.create_initial_state(), single_device)
        _, state, _ = collections.deque(steps, maxlen=1).pop()
        assert isinstance(trainer.network, Network)
        model = trainer.network.to_keras(state["average"], state["statistics"]).classifier
        _save_model(model, run_directory / BASELINE)
        return model

    def _select_promoted(self, first_round: Run | None, per_class: int) -> LabeledDataset:
        """Return the pool items that the chief promotes, on every worker."""
        pool = self.splits.pool
        labels = np.zeros(len(pool), np.int64)  # class index + 1, or 0 if not promoted
        if first_round and self._cluster.is_chief:
            pool_indices = self_training.select_most_confident(
                self.splits, first_round.model_predictions, per_class
            )
            labels[pool_indices] = first_round.model_predictions.class_indices[pool_indices] + 1
        labels = self._cluster.all_reduce_sum(labels)
        return LabeledDataset(pool, labels - 1).select(np.flatnonzero(labels))


def _save_model(model: keras.Model, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        model.save(temporary_path)
