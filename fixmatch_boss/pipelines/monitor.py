"""Evaluation, history, checkpoints and progress output. None of them affects the weights."""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fixmatch_boss.config.recipes import GPU_RECIPES
from fixmatch_boss.config.settings import TrainerSettings
from fixmatch_boss.reporting.formatting import format_class_values
from fixmatch_boss.runs.history import Entry, History, open_history
from fixmatch_boss.trainers.base import Trainer
from fixmatch_boss.trainers.checkpoints import (
    Progress,
    flatten_state,
    is_finite,
    load_checkpoint,
    save_checkpoint,
)
from fixmatch_boss.trainers.interface import Metrics, State
from fixmatch_boss.trainers.loop import ExecutionConfig, run_training_loop
from libml.data.array_datasets import LabeledDataset
from libml.data.metrics import score_held_out
from libml.distributed.runtime import list_gpu_names
from libml.errors import DivergenceError, Terminated, WorkerLostError
from libml.io.progress import ProgressTimer, format_duration
from libml.io.signals import defer_sigterm

log = logging.getLogger(__name__)
ENTRIES_PER_RUN = 100
ENTRY_IMAGES = 64 * 1024  # FixMatch's reporting period, which long runs keep
_EVALUATION_COST_FRACTION = 0.08  # of the training cost, at most
CHECKPOINT_SECONDS = 120
_SLOW_RUN_SECONDS = 3 * 3600
_LARGE_STATE_SIZE = 5 * 10**6  # elements; a larger state is saved on a timer, not at each entry


def follow_chief(trainer: Trainer, execution: ExecutionConfig) -> State:
    """Take the chief's steps on a non-chief worker, write nothing, and return the final state."""
    state = execution.cluster.broadcast_from_chief(trainer.create_initial_state())
    last_call = collections.deque(_run_until_terminated(trainer, execution, state), maxlen=1)
    return last_call[0][1] if last_call else state


def _compute_entry_period(settings: TrainerSettings) -> int:
    max_period = max(1, ENTRY_IMAGES // settings.batch)
    return min(math.ceil(settings.steps / ENTRIES_PER_RUN), max_period)


def _run_until_terminated(
    trainer: Trainer, execution: ExecutionConfig, state: State
) -> Generator[tuple[int, State, Metrics], None, None]:
    """Run the loop. SIGTERM to any worker stops all at the same step."""
    with defer_sigterm() as terminated:
        for call_result in run_training_loop(
            trainer, state, execution, _compute_entry_period(trainer.settings)
        ):
            yield call_result
            if execution.cluster.all_reduce_sum(float(terminated.is_set())):
                raise Terminated


class Monitor:
    """Runs a trainer on the chief, and records its progress.

    Parameters
    ----------
    trainer : Trainer
    execution : ExecutionConfig
    class_names : list of str
    held_out : dict of str to LabeledDataset
        The sets to evaluate on, by name.
    run_directory : Path
        Receives the checkpoint and the history.
    """

    def __init__(
        self,
        trainer: Trainer,
        execution: ExecutionConfig,
        class_names: list[str],
        held_out: dict[str, LabeledDataset],
        run_directory: Path,
    ) -> None:
        self._trainer, self._execution, self._run_directory = trainer, execution, run_directory
        self._class_names, self._held_out, settings = class_names, held_out, trainer.settings
        self._total_steps, self._entry_period = settings.steps, _compute_entry_period(settings)
        # Counted in forward passes, not seconds, so that every machine evaluates at the same steps.
        entry_cost = self._entry_period * (3 * settings.batch + 4 * settings.unlabeled_batch)
        evaluation_cost = max(1, sum(map(len, held_out.values())))
        self._entries_per_evaluation = math.ceil(
            evaluation_cost / entry_cost / _EVALUATION_COST_FRACTION
        )
        self._announced_tenth = 0
        self._has_warned = False
        self._may_be_too_slow = settings.recipe in GPU_RECIPES and not list_gpu_names()

    def run_training(self) -> tuple[Progress, list[Entry]]:
        """Train to the end, resuming from a checkpoint. Return the progress and the history."""
        progress = load_checkpoint(self._run_directory, self._trainer.create_initial_state())
        start_step = int(progress.state["step"])
        if start_step:
            log.info("Resuming at step %d of %d.", start_step, self._total_steps)
        state = self._execution.cluster.broadcast_from_chief(progress.state)
        with (
            open_history(self._run_directory, start_step) as history,
            tqdm(
                total=self._total_steps, initial=start_step, unit="step", disable=None, leave=False
            ) as progress_bar,
            contextlib.closing(
                _run_until_terminated(self._trainer, self._execution, state)
            ) as steps,
        ):
            clock, saved_at = (
                ProgressTimer(self._total_steps - start_step, "training"),
                time.monotonic(),
            )
            previous_step, sizes = start_step, map(np.size, flatten_state(progress.state).values())
            is_small = sum(sizes) < _LARGE_STATE_SIZE
            try:
                for step, state, metrics in steps:
                    totals = {
                        name: progress.totals.get(name, 0.0) + metrics[name] for name in metrics
                    }
                    latest = Progress(
                        state,
                        totals,
                        progress.seconds + clock.record_progress(step - previous_step),
                    )
                    ends_entry = step % self._entry_period == 0 or step == self._total_steps
                    is_due = (
                        step == self._total_steps
                        or time.monotonic() - saved_at > CHECKPOINT_SECONDS
                    )
                    if ends_entry or is_due:
                        self._require_finite(latest, step)
                        if ends_entry:
                            history.add_entry(self._build_entry(latest, step))
                            self._log_progress(history, clock.estimate_remaining_seconds())
                            latest = latest._replace(totals={})
                        if is_due or is_small:
                            save_checkpoint(self._run_directory, latest)
                            saved_at = time.monotonic()
                    self._warn_if_too_slow(clock.estimate_remaining_seconds())
                    progress = latest
                    progress_bar.update(step - previous_step)
                    previous_step = step
            except (KeyboardInterrupt, WorkerLostError):
                if is_finite(progress):
                    save_checkpoint(self._run_directory, progress)
                raise
        return progress, history.entries

    def _warn_if_too_slow(self, seconds_left: float) -> None:
        """Say once how long a GPU's recipe takes on this CPU, and what to use instead."""
        if self._may_be_too_slow and seconds_left > _SLOW_RUN_SECONDS:
            self._may_be_too_slow = False
            log.warning(
                "Warning: --recipe=%s is sized for a GPU, and needs about %s on this CPU. For "
                "minutes, use --recipe=fast (on photos with --pretrain_epochs=25), or a pretrained "
                "backbone with --recipe=pretrained.",
                self._trainer.settings.recipe,
                format_duration(seconds_left),
            )

    def _require_finite(self, progress: Progress, step: int) -> None:
        if not is_finite(progress):
            raise DivergenceError(
                f"Training diverged (NaN or infinity) by step {step}. The last good checkpoint in "
                f"{self._run_directory} is unchanged. Start a new run with a lower --lr (now "
                f"{self._trainer.settings.lr}), or a lower --wu or --wd."
            )

    def _build_entry(self, progress: Progress, step: int) -> Entry:
        step_count = (step - 1) % self._entry_period + 1
        totals = {name: value.numpy().astype(float) for name, value in progress.totals.items()}
        entry: dict[str, Any] = {"step": step, "seconds": round(progress.seconds, 2)}
        entry["lr"] = float(self._trainer.compute_learning_rate(step - 1))
        entry |= {
            name: float(total / step_count) for name, total in totals.items() if not total.ndim
        }
        if "pseudo_labels" in totals:
            counts = totals["pseudo_labels"]
            entry["acceptance"] = float(totals["accepted"].sum() / counts.sum())
            for name in ("pseudo_labels", "accepted"):
                entry[name] = dict(zip(self._class_names, map(round, totals[name]), strict=True))
        if "thresholds" in totals:
            means = [
                t / n if n else None for t, n in zip(totals["thresholds"], counts, strict=True)
            ]
            entry["thresholds"] = dict(zip(self._class_names, means, strict=True))
        entries_left = math.ceil(self._total_steps / self._entry_period) - math.ceil(
            step / self._entry_period
        )
        for name, dataset in self._held_out.items():
            if entries_left % self._entries_per_evaluation == 0:
                ranking = self._trainer.predict_top_classes(progress.state, dataset.inputs)
                entry |= score_held_out(name, dataset.labels, ranking, self._class_names)
        return entry

    def _log_progress(self, history: History, seconds_left: float) -> None:
        entry = history.entries[-1]
        acceptance = [record["acceptance"] for record in history.entries if "acceptance" in record]
        is_past_warm_up = entry["step"] > self._total_steps / 4 or any(acceptance)
        if (
            len(acceptance) >= 5
            and is_past_warm_up
            and not any(acceptance[-5:])
            and not self._has_warned
        ):
            self._has_warned = True
            log.warning(
                "Warning: no pseudo-label is being accepted, so the pool has no effect. Try a "
                "lower --confidence, a lower --wd or a longer --train_kimg."
            )
        tenth = 10 * entry["step"] // self._total_steps
        is_long = self._entry_period * ENTRIES_PER_RUN < self._total_steps
        if tenth == self._announced_tenth and not is_long:
            return
        self._announced_tenth = tenth
        line = f"Step {entry['step']}/{self._total_steps}, {format_duration(seconds_left)} left: "
        line += f"loss {entry['loss']:.3f}"
        if acceptance:
            line += f", {acceptance[-1]:.0%} of pseudo-labels accepted"
            line += f"\n  pseudo-labels  {format_class_values(entry['pseudo_labels'], '{}')}"
        if evaluated_entries := [record for record in history.entries if "accuracy" in record]:
            last = evaluated_entries[-1]
            line += f"\n  test accuracy  {format_class_values(last['class_accuracy'], '{:.0%}')}"
            line += f"  (all: {last['accuracy']:.1%} at step {last['step']})"
        log.info(line)


def compute_median_accuracy(entries: list[Entry]) -> float | None:
    """Return the median accuracy of the last 20 evaluations, as the papers report it."""
    accuracies = [entry["accuracy"] for entry in entries if "accuracy" in entry]
    return float(np.median(accuracies[-20:])) if accuracies else None
