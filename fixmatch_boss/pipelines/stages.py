"""Running the training stages of a from-scratch run in order. Start TensorFlow before importing."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fixmatch_boss.pipelines.monitor import Monitor, follow_chief
from fixmatch_boss.runs.history import Entry
from fixmatch_boss.trainers.base import Trainer
from fixmatch_boss.trainers.checkpoints import CHECKPOINT, Progress
from fixmatch_boss.trainers.interface import State
from fixmatch_boss.trainers.loop import ExecutionConfig
from libml.data.array_datasets import LabeledDataset
from libml.io.files import write_atomically
from libml.io.store import load_or_compute
from libml.models.network import Network

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageResult:
    """A finished stage. Only the chief has its `history` and its training time in `seconds`."""

    network: Network
    state: State
    history: list[Entry]
    seconds: float


@dataclass(frozen=True)
class Stage:
    """One trainer's run, with its own checkpoint and history.

    Parameters
    ----------
    build_trainer : callable
        Takes the previous stage's result, or None for the first stage.
    held_out : dict of str to LabeledDataset
        The sets to evaluate on during this stage.
    subdirectory : str
        Relative to the run directory. The last stage uses the run directory itself.
    warm_start : bool
        Whether to start from the previous stage's EMA weights and batch-norm statistics.
    cache : (directory, key), optional
        Where runs share this stage's final checkpoint. The key must determine its weights.
    """

    build_trainer: Callable[[StageResult | None], Trainer]
    held_out: dict[str, LabeledDataset]
    subdirectory: str = ""
    warm_start: bool = False
    cache: tuple[Path, str] | None = None


def run_stages(
    stages: Sequence[Stage], execution: ExecutionConfig, class_names: list[str], run_directory: Path
) -> StageResult:
    """Train or resume each stage. Return the last one's result, with the seconds of them all."""
    result: StageResult | None = None
    seconds = 0.0
    for stage in stages:
        trainer = stage.build_trainer(result)
        network = trainer.network
        assert isinstance(network, Network)
        if stage.warm_start and result:
            network.load_initial_weights(result.state["average"], result.state["statistics"])
        if execution.cluster.is_chief:
            directory = run_directory / stage.subdirectory
            directory.mkdir(exist_ok=True)
            monitor = Monitor(trainer, execution, class_names, stage.held_out, directory)
            progress, history = _train_or_restore(monitor, directory / CHECKPOINT, stage.cache)
            seconds += progress.seconds
            result = StageResult(network, progress.state, history, seconds)
        else:
            result = StageResult(network, follow_chief(trainer, execution), [], 0.0)
    assert result is not None
    return result


def _train_or_restore(
    monitor: Monitor, checkpoint_path: Path, cache: tuple[Path, str] | None
) -> tuple[Progress, list[Entry]]:
    """Run `monitor` exactly once, from the cached final checkpoint if the stage has not begun."""
    run_once = functools.cache(monitor.run_training)

    def train_and_read_checkpoint() -> bytes:
        run_once()
        return checkpoint_path.read_bytes()

    if cache:
        content = load_or_compute(*cache, train_and_read_checkpoint)
        if not checkpoint_path.exists():
            log.info("Using the cached weights of an earlier run on this pool.")
            with write_atomically(checkpoint_path) as temporary_path:
                temporary_path.write_bytes(content)
    return run_once()
