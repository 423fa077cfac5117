"""Accuracy of the `fast` recipe after T seconds, against the paper's method and settings after 2T.

Both train the same network on one core, with the schedule length set by a timed trial run.
"""

import argparse
import itertools
import time
from pathlib import Path
from typing import Any

from common import build_splits_and_trainer, describe_hardware, map_on_cores

from libml.data.metrics import compute_accuracy

TRIAL_SECONDS = 6


def train_for_duration(settings: dict[str, Any], seconds: float) -> tuple[float, float]:
    """Train for about `seconds`; return the final test accuracy and the measured training time."""
    splits, trial_trainer = build_splits_and_trainer(**settings)
    from fixmatch_boss.trainers.loop import ExecutionConfig, run_training_loop

    # The trial accepts every pseudo-label, so its step time is an upper bound.
    trial_trainer.accept = lambda pseudo_labels, *_: pseudo_labels.mask
    steps, step_count = (
        run_training_loop(trial_trainer, trial_trainer.create_initial_state(), ExecutionConfig()),
        0,
    )
    next(steps), next(steps)
    start = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start) < max(TRIAL_SECONDS, seconds / 60):
        step_count = next(steps)[0] - 2
    kimg = seconds / elapsed_seconds * step_count * trial_trainer.settings.batch / 1024
    splits, trainer = build_splits_and_trainer(**settings, train_kimg=kimg)
    trainer.views = trial_trainer.views
    steps = run_training_loop(trainer, trainer.create_initial_state(), ExecutionConfig())
    next(steps)
    start = time.perf_counter()
    for _, state, _ in steps:  # noqa: B007
        pass
    elapsed_seconds, test = time.perf_counter() - start, splits.held_out["test"]
    return compute_accuracy(
        test.labels, trainer.predict_top_classes(state, test.inputs)
    ), elapsed_seconds


def get_data_settings(name: str, seed: int) -> dict[str, Any]:
    """A benchmark name, or a directory with SEED/labeled, SEED/unlabeled and SEED/test."""
    if Path(name).is_dir():
        return {part: f"{name}/{seed}/{part}" for part in ("labeled", "unlabeled", "test")}
    return {"dataset": f"{name}.{seed}@10-1"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help=get_data_settings.__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--factor", type=float, default=2, help="time ratio, boss_paper to fast")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--recipes", nargs="+", default=["boss_paper", "fast"])
    options = parser.parse_args()
    print(describe_hardware())
    budgets = {"boss_paper": options.factor * options.seconds, "fast": options.seconds}
    cases = list(itertools.product(options.names, options.recipes, options.seeds))
    argument_tuples = [
        (
            get_data_settings(name, seed)
            | {"recipe": recipe, "seed": seed, "arch": "small", "guide": 0},
            budgets[recipe],
        )
        for name, recipe, seed in cases
    ]
    for case, (test_accuracy, seconds) in zip(
        cases, map_on_cores(train_for_duration, argument_tuples), strict=True
    ):
        print(*case, f"{test_accuracy:.2%} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
