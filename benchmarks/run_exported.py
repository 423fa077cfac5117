"""Train exported runs under jaxlib, one after another, and time their steps.

This feeds batches, carries the state, and fits the teacher after pretraining. The training logic
is in the exported programs. Each run's directory gains `metrics.jsonl` as it trains, and then
`result.json`; a pretraining stage's also gains `weights.npz`. Finished runs are not repeated.
"""

import argparse
import collections
import gzip
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.extend
import numpy as np
from array_store import load_array
from common import run_peer
from jaxlib import xla_client

from fixmatch_boss.config.prior import compute_class_prior
from fixmatch_boss.config.resolution import restore_settings
from fixmatch_boss.pipelines.teacher import PretrainedTeacher
from libml.data.array_datasets import ArrayDataset, DataSplits, LabeledDataset
from libml.data.batches import Batch
from libml.data.index_batches import create_index_sampler
from libml.data.metrics import compute_scores

ENTRY_COUNT, STEPS_PER_ENTRY = 20, 50  # a history entry sums the metrics of this many last steps
PEER_BATCH_SIZES = 30, 270  # of `boss_paper`
State = dict[str, Any]


@jax.jit
def gather_inputs(batch: Batch, labeled: jax.Array, pool: jax.Array) -> list[jax.Array]:
    """Return the leaves of `batch`, with its images taken from the data on the device."""
    parts = {
        name: part._replace(inputs=images[part.indices])
        for name, part, images in (
            ("labeled", batch.labeled, labeled),
            ("unlabeled", batch.unlabeled, pool),
        )
    }
    # An exported program has no parameter for an empty array.
    return [leaf for leaf in jax.tree.leaves(batch._replace(**parts)) if leaf.size]


class ExportedStage:
    """One directory that export_step.py wrote."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = json.loads((directory / "manifest.json").read_text())
        self._infer = self._compile_program("infer")

    def load_array(self, name: str) -> np.ndarray:
        """Return the array that the manifest's key `name` refers to, or that has that file name."""
        return load_array(self.manifest.get(name, name), self.directory.parent)

    def load_initial_state(self) -> State:
        return {key: self.load_array(name) for key, name in self.manifest["state"].items()}

    def infer_images(self, state: State, images: np.ndarray) -> np.ndarray:
        """Return the probabilities, or a pretraining stage's embeddings, under the EMA weights."""
        size, count = self.manifest["inference_batch_size"], len(images)
        chunks = (images[np.arange(start, start + size) % count] for start in range(0, count, size))
        outputs = [
            self._infer([state["average"], state["statistics"], chunk])[0] for chunk in chunks
        ]
        return np.concatenate(outputs)[:count]

    def train_state(self, state: State, seconds: float, deadline: float) -> tuple[State, dict]:
        """Train to the end, for `seconds`, or until `deadline`. Return the state and a summary."""
        manifest, phases, started_at = self.manifest, self.load_array("phases"), time.monotonic()
        programs = [self._compile_program(f"step{index}") for index in range(phases.max() + 1)]
        data = jax.device_put([self.load_array("labeled"), self.load_array("pool")])
        seed, period = manifest["settings"]["seed"], math.ceil(len(phases) / ENTRY_COUNT)
        sampler = create_index_sampler(
            self.load_array("labels"), len(data[1]), *manifest["batch_sizes"], seed
        )
        values, losses, training_seconds = list(state.values()), [], 0.0
        recent_metrics: collections.deque = collections.deque(maxlen=STEPS_PER_ENTRY)
        with open(self.directory / "metrics.jsonl", "w", buffering=1) as history:
            for step, phase in enumerate(phases, 1):
                outputs = programs[phase](
                    [*values, *gather_inputs(sampler.get_batch(step - 1), *data)]
                )
                values = outputs[: len(values)]
                recent_metrics.append(
                    dict(zip(manifest["metrics"], outputs[len(values) :], strict=True))
                )
                if step <= len(manifest["losses"]):
                    losses.append(recent_metrics[-1]["loss"])
                if step == 1:  # not timed, since it loads the kernels
                    jax.block_until_ready(values)
                    resumed_at = time.monotonic()
                now = time.monotonic()
                is_last = step == len(phases) or now > min(
                    deadline, resumed_at + seconds - training_seconds
                )
                if is_last or step % period == 0:
                    state = dict(zip(state, jax.block_until_ready(values), strict=True))
                    training_seconds += time.monotonic() - resumed_at
                    entry = {"step": step} | self._build_entry(
                        state, jax.device_get(list(recent_metrics))
                    )
                    history.write(json.dumps(entry) + "\n")
                    resumed_at = time.monotonic()
                if is_last:
                    break
        summary = entry | {
            "device": jax.devices()[0].device_kind,
            "steps": len(phases),
            "step_seconds": training_seconds / max(1, step - 1),
            "seconds": time.monotonic() - started_at,  # with compilation and evaluation
        }
        if losses:
            summary["loss_gap"] = float(
                np.abs(np.array(losses) - manifest["losses"][: len(losses)]).max()
            )
        return state, summary

    def write_result(self, result: dict[str, Any]) -> None:
        (self.directory / "result.json").write_text(json.dumps(result))
        names = "accuracy teacher_accuracy loss step steps step_seconds seconds loss_gap".split()
        values = (f"{name} {result[name]:.5g}" for name in names if name in result)
        print(f"{self.directory.name}: {', '.join(values)}", flush=True)

    def _build_entry(self, state: State, recent_metrics: list[dict]) -> dict[str, Any]:
        totals = {
            name: np.sum([metrics[name] for metrics in recent_metrics], axis=0, dtype=float)
            for name in self.manifest["metrics"]
        }
        entry = {"loss": totals["loss"] / len(recent_metrics)}
        if classes := self.manifest.get("classes"):
            ranking = np.argsort(-self.infer_images(state, self.load_array("test")))
            entry |= compute_scores(self.load_array("test_labels"), ranking, classes)
        if "thresholds" in totals:
            counts = totals["pseudo_labels"]
            means = [
                t / n if n else None for t, n in zip(totals["thresholds"], counts, strict=True)
            ]
            entry["thresholds"] = dict(zip(classes, means, strict=True))
            entry["pseudo_labels"] = dict(zip(classes, counts, strict=True))
            entry["acceptance"] = totals["accepted"].sum() / counts.sum()
        return entry

    def _compile_program(self, name: str) -> Callable[[list], list[jax.Array]]:
        text = gzip.decompress((self.directory / f"{name}.mlir.gz").read_bytes()).decode()
        device = jax.devices()[0]
        constants = jax.device_put(
            list(map(self.load_array, self.manifest["constants"][name])), device
        )
        options = xla_client.DeviceList((device,)), xla_client.CompileOptions()
        program = jax.extend.backend.get_backend().compile_and_load(text, *options)
        return lambda inputs: program.execute([*jax.device_put(inputs, device), *constants])


def load_pretraining(stage: ExportedStage, seconds: float, deadline: float) -> tuple[State, dict]:
    """Return the weights and the result of the pretraining `stage`, training it if necessary."""
    if not is_finished(stage.directory):
        state, result = stage.train_state(stage.load_initial_state(), seconds, deadline)
        np.savez(
            stage.directory / "weights.npz",
            average=state["average"],
            statistics=state["statistics"],
        )
        stage.write_result(result)
    weights = jax.device_put(dict(np.load(stage.directory / "weights.npz")))
    return weights, json.loads((stage.directory / "result.json").read_text())


def start_from_pretraining(
    run: ExportedStage, state: State, seconds: float, deadline: float
) -> tuple[State, dict]:
    """Return `state` with the pretrained features and their teacher, and entries for the result."""
    stage = ExportedStage(run.directory.parent / run.manifest["pretraining"])
    pretrained, result = load_pretraining(stage, seconds, deadline)
    started_at, count = time.monotonic(), run.manifest["feature_weight_count"]
    weights = np.concatenate([np.asarray(pretrained["average"])[:count], state["weights"][count:]])
    statistics = pretrained["statistics"]
    state = state | {"weights": weights, "average": weights, "statistics": statistics}
    details = {"pretraining_seconds": result["seconds"], "pretraining_step": result["step"]}
    settings, classes = restore_settings(run.manifest["settings"]), run.manifest["classes"]
    if settings.guide:
        labeled, pool, test = (
            ArrayDataset.from_array(run.load_array(name)) for name in ("labeled", "pool", "test")
        )
        labels = run.load_array("labels")
        splits = DataSplits(None, classes, LabeledDataset(labeled, labels), pool, {}, {})
        teacher = PretrainedTeacher(
            splits, settings, lambda images: stage.infer_images(pretrained, images)
        )
        if not (path := stage.directory / "embeddings.npy").exists():  # for tuning the teacher
            np.save(path, stage.infer_images(pretrained, pool[:]).astype(np.float16))
        entries = teacher.predictions.to_state(compute_class_prior(settings, classes, labels))
        state |= {f"method/{name}": value for name, value in entries.items()}
        details["teacher_accuracy"] = teacher.compute_accuracy(
            LabeledDataset(test, run.load_array("test_labels"))
        )
        details["teacher_seconds"] = time.monotonic() - started_at
    return state, details


def is_finished(directory: Path) -> bool:
    """Return whether `directory` has the result of a stage that was not stopped early."""
    path = directory / "result.json"
    return path.exists() and (result := json.loads(path.read_text()))["step"] == result["steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="directories that export_step.py wrote")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop each stage early")
    parser.add_argument("--time_limit", type=float, default=math.inf, help="seconds for all runs")
    parser.add_argument("--peer", action="store_true", help="finally, time PyTorch on this device")
    options = parser.parse_args()
    limits = options.seconds, (deadline := time.monotonic() + options.time_limit)
    print(jax.devices()[0].device_kind, flush=True)
    # One at a time: compilations that share a GPU stall each other's tuning of kernels.
    for directory in options.runs:
        is_run = (directory / "manifest.json").exists() and not directory.name.startswith(
            "pretraining-"
        )
        if not is_run or is_finished(directory):
            continue
        if time.monotonic() > deadline:
            print(f"{directory.name}: not started, since --time_limit has passed.")
            continue
        run = ExportedStage(directory)
        state, details = run.load_initial_state(), {}
        if "pretraining" in run.manifest:
            state, details = start_from_pretraining(run, state, *limits)
        run.write_result(run.train_state(state, *limits)[1] | details)
    if options.peer and time.monotonic() < deadline:
        for name, seconds in run_peer(sys.executable, "torch_step.py", *PEER_BATCH_SIZES).items():
            print(f"PyTorch WRN-28-2, bfloat16, {name}: {1e3 * seconds:.2f} ms")


if __name__ == "__main__":
    # By default JAX takes most of the GPU's memory, which would leave little for PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    main()
