"""Writing a project's runs and exports in the background."""

import functools
import logging
import re
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fixmatch_boss.app.annotations import Annotations
from fixmatch_boss.app.model import LiveModel
from fixmatch_boss.app.project import Project
from fixmatch_boss.app.project_files import LABELS
from fixmatch_boss.config.messages import format_parameters_as_flags
from fixmatch_boss.inference.exports import get_tokenizer_paths
from fixmatch_boss.reporting.advice import describe_finetuning_offer
from fixmatch_boss.reporting.certificate import describe_certificate
from fixmatch_boss.runs.audit import save_audit
from fixmatch_boss.runs.certification import Target
from fixmatch_boss.runs.changes import describe_changes
from fixmatch_boss.runs.directory import PREDICTIONS, REPORT, RESULT, REVIEW
from fixmatch_boss.runs.label_store import LabelStore
from fixmatch_boss.runs.report import read_audit_result
from fixmatch_boss.runs.run import Run
from fixmatch_boss.runs.sorting import sort_pool
from libml.backbones.catalog import split_arch
from libml.errors import UserError
from libml.io.files import read_json

log = logging.getLogger(__name__)

# What can be made from a run, and the suffix of its path beside the run's directory.
OUTPUT_SUFFIXES = {
    "sorted": "-sorted",
    "litert": ".tflite",
    "onnx": ".onnx",
    "saved_model": "-saved_model",
}

# The app's user never sees the flags.
_SETTING_CHANGES = {
    "class_names": "The classes or their descriptions have changed.",
    "class_prior": "The class prior has changed.",
    "arch": "The backbones have changed.",
    "recipe": "One of the two runs is fine-tuned.",
}


class ExportWorker:
    """Runs one slow task at a time for `project`. `flags` are those of `train`."""

    def __init__(self, project: Project, model: LiveModel, flags: dict[str, Any]) -> None:
        self._project, self._model, self._flags = project, model, flags
        self._busy_lock, self._current_task, self._error_message = threading.Lock(), "", ""
        self._trained_annotations: Annotations | None = None
        self._finished_task_count = self._training_number = 0
        self._summarize_run = functools.cache(self._summarize_run_uncached)

    def get_status(self) -> dict[str, Any]:
        """Return the current task, the last error, and whether the last run is up to date."""
        trained, current = self._trained_annotations, self._project.annotations
        return {
            "task": self._current_task,
            "error": self._error_message,
            "finishedTaskCount": self._finished_task_count,
            "isCurrent": bool(
                trained
                and trained.has_same_inputs(current)
                and trained.target_precision == current.target_precision
            ),
        }

    def list_runs(self) -> list[dict[str, Any]]:
        """Describe each finished run, newest first, with its outputs and its changes."""
        numbers = [x for x in self._list_run_numbers() if (self._get_path(x) / RESULT).exists()]
        numbers = [x for x in numbers if x != self._training_number]  # its audit is saved last
        runs = []
        for previous_number, number in zip([None, *numbers], numbers, strict=False):
            paths = {kind: self._get_path(number, kind) for kind in OUTPUT_SUFFIXES}
            outputs = {kind: str(path) for kind, path in paths.items() if path.exists()}
            runs.append(self._summarize_run(number, previous_number) | {"outputs": outputs})
        return runs[::-1]

    def get_download_path(self, kind: str, run_number: int | None = None) -> Path:
        """Return the existing file that the page calls `kind`, of the project or of a run."""
        paths = {"labels": self._project.directory / LABELS}
        if run_number is not None:
            run = self._open_run(run_number)
            paths |= {"predictions": run.directory / PREDICTIONS, "report": run.directory / REPORT}
            for name in ("litert", "onnx"):
                paths[name] = self._get_path(run_number, name)
                tokenizer_paths = get_tokenizer_paths(paths[name], _count_tokenizers(run))
                paths |= {f"{name}-{index}": path for index, path in enumerate(tokenizer_paths)}
        if kind not in paths or not paths[kind].is_file():
            raise UserError("That has not been written yet.")
        return paths[kind]

    def write_run(self) -> None:
        """Start training a new run on the project's current annotations."""
        if not self._model.is_complete:
            raise UserError("The pool is still being encoded. Finish once that is done.")
        annotations = self._project.annotations
        flags = self._flags | self._model.get_class_flags(annotations)

        def train_current() -> None:
            store = annotations.store
            self._train_run(flags | {"labeled": store}, store, annotations.target_precision)
            self._trained_annotations = annotations

        self._start_task("run", train_current)

    def finetune_run(self, run_number: int) -> None:
        """Start fine-tuning on the labels of the run `run_number`, as a new run."""
        parent, annotations = self._open_run(run_number), self._project.annotations
        # The current answers may name classes that were renamed since, so the parent's apply.
        store = parent.read_labels().add_records(parent.read_audit_answers().records)
        flags = {"from_run": parent.directory, "finetune": "1", "cache_dir": parent.cache_dir}
        self._start_task(
            f"finetune-{run_number}",
            lambda: self._train_run(flags, store, annotations.target_precision),
        )

    def write_output(self, kind: str, run_number: int) -> None:
        """Start writing the output `kind`, a key of `OUTPUT_SUFFIXES`, of a run."""
        run, out = self._open_run(run_number), self._get_path(run_number, kind)
        self._start_task(
            f"{kind}-{run_number}",
            lambda: sort_pool(run, out) if kind == "sorted" else run.export(out, kind),
        )

    def _start_task(self, kind: str, task: Callable[[], object]) -> None:
        def run_task() -> None:
            try:
                task()
            except Exception as error:
                self._error_message = format_parameters_as_flags(error)
                is_bug = not isinstance(error, UserError | OSError)
                log.error("%s", self._error_message, exc_info=is_bug)
            finally:
                self._current_task, self._training_number = "", 0
                self._finished_task_count += 1
                self._busy_lock.release()

        if not self._busy_lock.acquire(blocking=False):
            raise UserError("Something is being written already. Wait for it.")
        self._current_task, self._error_message = kind, ""
        threading.Thread(target=run_task, daemon=True).start()

    def _train_run(self, flags: dict[str, Any], store: LabelStore, target_precision: float) -> None:
        from fixmatch_boss.pipelines.train import train  # slow to import, and the page waits

        self._training_number = max(self._list_run_numbers(), default=0) + 1
        run = train(train_dir=self._get_path(self._training_number), **flags)
        assert run
        if store.held_out_answers:
            save_audit(run, store, Target(target_precision))

    def _summarize_run_uncached(self, number: int, previous_number: int | None) -> dict[str, Any]:
        run, changes = self._open_run(number), []
        label_counts = Counter(read_json(run.directory / REVIEW)["labels"])
        if previous_number is not None:
            previous, predictions = self._open_run(previous_number), run.model_predictions
            changes = describe_changes(
                *(previous, run.config, label_counts, predictions, run.result),
                describe_setting=lambda name, *_: _SETTING_CHANGES.get(name),
            )["lines"]
        seconds = run.result.get("finetuning_seconds")
        return {
            "number": number,
            "path": str(run.directory),
            "writtenAt": (run.directory / RESULT).stat().st_mtime,
            "labelCount": label_counts.total(),
            "acceptedCount": int(run.predictions.accepted.sum()),
            "itemCount": len(run.model_predictions),
            "lines": [*run.quality.lines, *describe_certificate(read_audit_result(run.directory))],
            "previousNumber": previous_number,
            "changes": changes,
            "finetuningOffer": seconds and describe_finetuning_offer(seconds),
            "tokenizerCount": _count_tokenizers(run),
        }

    def _open_run(self, number: int) -> Run:
        return Run(self._get_path(number), self._flags["cache_dir"])

    def _list_run_numbers(self) -> list[int]:
        """A deleted run's exports keep its number taken, or they would pass for a new run's."""
        matches = (re.match(r"run-(\d+)", path.name) for path in self._project.directory.iterdir())
        return sorted({int(match[1]) for match in matches if match})

    def _get_path(self, number: int, kind: str | None = None) -> Path:
        """Return the directory of the run `number`, or the path of its output `kind`."""
        return self._project.directory / f"run-{number}{OUTPUT_SUFFIXES[kind] if kind else ''}"


def _count_tokenizers(run: Run) -> int:
    """Count them from the settings, which is faster than loading the predictor."""
    return len(split_arch(run.settings.arch)) * (run.modality.modality_name == "text")
