"""One `train` call from start to finish: load the data, lock the directory, train, save."""

import contextlib
import dataclasses
import logging
from collections.abc import Sized
from pathlib import Path
from typing import Any, Protocol

from fixmatch_boss.config.resolution import restore_settings
from fixmatch_boss.config.settings import EmbeddingSettings, FinetuneSettings, TrainerSettings
from fixmatch_boss.pipelines.frozen import FrozenPipeline
from fixmatch_boss.pipelines.request import TrainRequest, build_request
from fixmatch_boss.pipelines.result import FirstRound, TrainResult, save_run
from fixmatch_boss.reporting.formatting import format_command, format_test_scores
from fixmatch_boss.runs import directory as run_directory
from fixmatch_boss.runs.report import read_advice
from fixmatch_boss.runs.run import Run
from libml.data.array_datasets import DataSplits
from libml.distributed.devices import translate_memory_errors
from libml.distributed.runtime import require_determinism, start_tensorflow
from libml.distributed.workers import Workers, is_multi_worker
from libml.errors import UserError

log = logging.getLogger(__name__)


class Pipeline(Protocol):
    """A way to train, with its data loaded."""

    splits: DataSplits
    backbone: str | None  # the identity of the pretrained weights

    def train_model(
        self, request: TrainRequest, directory: Path, first_round: FirstRound, /
    ) -> TrainResult | None:
        """Train, and save the model in `directory`. Only the chief gets a result."""


def train(**settings: Any) -> Run | None:
    """Train, resume or reopen a run.

    Parameters
    ----------
    **settings
        The flags of the `train` command, with `from_run` for --from. `labeled`, `unlabeled` and
        `test` may also be items in memory.

    Returns
    -------
    Run, or None on every worker but the chief.
    """
    request = build_request(settings)
    log.info("Settings: %s", format_command(**request.settings.get_display_flags()))
    if request.train_dir:
        run_directory.check_settings(request.train_dir, request.settings.to_dict())
    with translate_memory_errors():
        run = _TrainingSession(request, *_create_pipeline(request)).run_request()
    if run:
        quality = run.quality
        for line in quality.lines:
            log.log(logging.WARNING if quality.is_doubtful else logging.INFO, "%s", line)
        log.info("%s", read_advice(run.directory, run.result))
        if run.accuracy is not None:
            log.info("%s", format_test_scores(run.result))
        log.info("The results are in %s: see %s.", run.directory, run_directory.REPORT)
    return run


def _create_pipeline(request: TrainRequest) -> tuple[Workers, Pipeline]:
    """TensorFlow takes seconds to start, so only a request that needs it imports it."""
    settings, workers = request.settings, Workers()
    if isinstance(settings, TrainerSettings) or request.strategy != "auto" or is_multi_worker():
        start_tensorflow(request.strategy)
        from libml.distributed.cluster import connect_cluster

        workers = connect_cluster(request.strategy)
        if request.deterministic:
            require_determinism()
    if isinstance(settings, FinetuneSettings):
        from fixmatch_boss.pipelines.finetune import FinetunePipeline

        return workers, FinetunePipeline(request, settings)
    if isinstance(settings, EmbeddingSettings):
        return workers, FrozenPipeline(request, settings, workers)
    from fixmatch_boss.pipelines.scratch import ScratchPipeline

    assert isinstance(settings, TrainerSettings)
    return workers, ScratchPipeline(request, settings)


class _TrainingSession:
    """Every worker runs this in lockstep, and the chief alone accesses the directory."""

    def __init__(self, request: TrainRequest, workers: Workers, pipeline: Pipeline) -> None:
        self._request, self._workers, self._pipeline = request, workers, pipeline
        self._splits = pipeline.splits

    def run_request(self) -> Run | None:
        request, splits, config = self._request, self._splits, self._build_config(self._request)
        if (parent := request.parent) and not request.reuses_parent:
            as_sibling = config | {"parent": parent.config["parent"]}
            if run_directory.compute_identity(as_sibling) == config["parent"]:
                raise UserError(f"Nothing differs from {parent.directory}. Edit labels or flags.")
        digest = int(run_directory.compute_identity(config)[:10], 16)
        if self._workers.all_reduce_sum(digest) != digest * self._workers.worker_count:
            raise UserError("The workers differ in settings or data. Give all the same command.")
        sets: dict[str, Sized] = {"labeled": splits.labeled, "unlabeled": splits.pool}
        sizes = (f"{len(items):,} {name}" for name, items in (sets | splits.held_out).items())
        log.info("%ss: %s.", splits.modality.modality_name.title(), ", ".join(sizes))
        if self._workers.replica_count > 1:
            log.info(
                "%d replicas on %d workers.",
                self._workers.replica_count,
                self._workers.worker_count,
            )
        directory = request.train_dir or run_directory.get_default_directory(request.name, config)
        return self._train_round(request, directory)

    def _build_config(self, request: TrainRequest) -> dict[str, Any]:
        return run_directory.build_config(request.settings, self._splits) | {
            "backbone": self._pipeline.backbone,
            "parent": request.parent and run_directory.compute_identity(request.parent.config),
            "given": request.user_overrides,
            "places": request.source_paths,
        }

    def _train_round(self, request: TrainRequest, directory: Path) -> Run | None:
        def get_first_round() -> Run | None:
            return self._get_first_round(request, directory)

        is_chief = self._workers.is_chief
        lock = run_directory.claim_directory(directory, self._build_config(request))
        with lock if is_chief else contextlib.nullcontext():
            if self._workers.all_reduce_sum(
                int(is_chief and (directory / run_directory.RESULT).exists())
            ):
                log.info("The run in %s is already finished.", directory)
            else:
                log.info("Run directory: %s", directory)
                if trained := self._pipeline.train_model(request, directory, get_first_round):
                    labels = request.user_data.label_store if request.user_data else None
                    save_run(trained, labels, directory)
        self._workers.all_reduce_sum(
            0
        )  # no worker may leave while the chief still needs the cluster
        return Run(directory, request.cache_dir) if is_chief else None

    def _get_first_round(self, request: TrainRequest, directory: Path) -> Run | None:
        """Self-training starts from --from if that run saw the same images, else from a new run."""
        if request.parent and request.reuses_parent:
            previous, current = request.parent.config["fingerprint"], self._splits.fingerprint
            if all(previous[name] == current[name] for name in ("labeled", "unlabeled")):
                return request.parent
        overrides = {
            name: value for name, value in request.user_overrides.items() if name != "self_train"
        }
        settings = restore_settings(request.settings.to_dict() | {"self_train": None})
        first_request = dataclasses.replace(request, settings=settings, user_overrides=overrides)
        return self._train_round(first_request, directory / run_directory.FIRST_ROUND)
