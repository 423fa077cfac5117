"""Meta-T's final thresholds under alternative interpretations of the paper (`fast` recipe)."""

import argparse
import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from common import build_splits_and_trainer, map_on_cores
from methods import TASKS

HOLDOUT_PERIOD = 4  # every fourth labeled item is held out for the meta batch


def patch_adam_epsilon(trainer: Any, network: Any) -> Any:
    return mock.patch.object(network, "_OPTIMIZER", type(network._OPTIMIZER)(epsilon=1e-8))


def patch_sigmoid_slope(trainer: Any, network: Any) -> Any:
    return mock.patch.object(network, "_STEEPNESS", 10)


def patch_initial_threshold(trainer: Any, network: Any) -> Any:
    state = trainer.initial_method_state()
    weights = state["network"]["weights"]
    state["network"]["weights"] += np.eye(1, len(weights), len(weights) - 1)[0] * math.log(19)
    return mock.patch.object(trainer, "initial_method_state", lambda: state)


def patch_strong_meta_batch(trainer: Any, network: Any) -> Any:
    def compute_meta_loss(
        step: Any, weights: Any, original: Callable = trainer.compute_meta_loss
    ) -> Any:
        batch = step.batch._replace(unlabeled=step.batch.labeled)
        *_, strong = trainer.views.augment_batch(step.state["step"], step.state["rates"], batch)
        return original(dataclasses.replace(step, labeled=strong), weights)

    return mock.patch.object(trainer, "compute_meta_loss", compute_meta_loss)


def patch_holdout_meta_batch(trainer: Any, network: Any) -> Any:
    import tensorflow as tf

    def compute_split_loss(
        is_holdout: bool, logits: Any, batch: Any, original: Callable = trainer.compute_labeled_loss
    ) -> Any:
        mask = tf.cast((batch.labeled.indices % HOLDOUT_PERIOD == 0) == is_holdout, tf.float32)
        return original(logits, batch._replace(labeled=batch.labeled._replace(mask=mask)))

    def compute_meta_loss(step: Any, weights: Any) -> Any:
        return compute_split_loss(
            True, trainer.forward({"weights": weights}, step.labeled)[0], step.batch
        )

    return mock.patch.multiple(
        trainer,
        meta_loss=compute_meta_loss,
        labeled_loss=lambda *arguments: compute_split_loss(False, *arguments),
    )


def patch_momentum_step(trainer: Any, network: Any) -> Any:
    """Scale the lookahead step by 1 / (1 - momentum), the total effect of one gradient."""
    original, momentum_factor = trainer.compute_lookahead_rate, 1 / (1 - trainer.settings.mom)
    return mock.patch.object(
        trainer, "compute_lookahead_rate", lambda step: momentum_factor * original(step)
    )


def patch_nothing(trainer: Any, network: Any) -> Any:
    return mock.patch.dict({})


READINGS = {
    "as_shipped": patch_nothing,
    "usual_epsilon": patch_adam_epsilon,
    "gentle_slope": patch_sigmoid_slope,
    "high_start": patch_initial_threshold,
    "strong_meta_batch": patch_strong_meta_batch,
    "held_back_meta_batch": patch_holdout_meta_batch,
    "step_with_momentum": patch_momentum_step,
}


def measure_thresholds(reading: str, task_name: str, kimg: float, seed: int) -> str:
    data_settings = TASKS[task_name] | {"dataset": TASKS[task_name]["dataset"].format(seed)}
    splits, trainer = build_splits_and_trainer(
        **data_settings, method="meta_t", seed=seed, train_kimg=kimg
    )
    from fixmatch_boss.trainers import loop, threshold_network

    with READINGS[reading](trainer, threshold_network):
        last_steps = collections.deque(
            loop.run_training_loop(trainer, trainer.create_initial_state(), loop.ExecutionConfig()),
            50,
        )
    sums, counts = (
        sum(metrics[key].numpy() for *_, metrics in last_steps)
        for key in ("thresholds", "pseudo_labels")
    )
    test = splits.held_out["test"]
    accuracy = np.mean(
        trainer.predict_top_classes(last_steps[-1][1], test.inputs)[:, 0] == test.labels
    )
    mean, by_class = sums.sum() / counts.sum(), (sums / counts).round(2)
    return f"{reading}, {task_name}, {kimg:g} kimg: {accuracy:.1%}, threshold {mean:.2f} {by_class}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readings", nargs="+", default=list(READINGS), choices=READINGS)
    parser.add_argument("--task", default="mnist", choices=TASKS)
    parser.add_argument("--train_kimg", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    cases = [
        (reading, options.task, options.train_kimg, options.seed) for reading in options.readings
    ]
    for summary in map_on_cores(measure_thresholds, cases):
        print(summary, flush=True)


if __name__ == "__main__":
    main()
