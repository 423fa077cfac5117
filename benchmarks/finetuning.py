"""Accuracy of fine-tuning against the frozen backbone. Runs execute in parallel, one per core.

Flags after `--` are passed to `train`. A method may include flags, as in 'meta_t --train_kimg=1'.
"""

import argparse
import csv
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import describe_hardware, map_on_cores, run_train_command
from sets import EmbeddedDataset, write_dataset_files


def score_pool(
    data: EmbeddedDataset, labels_per_class: int, seed: int, run_directory: Path
) -> list[float]:
    """Return the accuracies on the unlabeled pool: of the frozen learner, and of the run."""
    labeled_rows = data.sample_labeled_rows(labels_per_class, seed)
    frozen, tuned = (
        data.fit_classifier(labeled_rows).predict(data.pool),
        np.full(len(data.pool), -1),
    )
    with open(run_directory / "predictions.csv", encoding="utf-8-sig", newline="") as file:
        for index, record in enumerate(csv.DictReader(file)):
            row = int(Path(record["path"]).stem) if "path" in record else index
            tuned[row] = data.classes.index(record["label"])
    return [np.delete(x == data.pool_labels, labeled_rows).mean() for x in (frozen, tuned)]


def measure_finetuning(
    options: argparse.Namespace, path: Path, seed: int, method: str, extra_flags: list[str]
) -> str:
    data, (name, *method_flags) = EmbeddedDataset.load(path, options), method.split()
    labels_per_class = options.labels // len(data.classes) if options.labels else options.each
    flags = [f"--method={name}", f"--seed={seed}", *[f"--arch={options.arch}"] * bool(options.arch)]
    with tempfile.TemporaryDirectory() as temp_directory:
        data_flags = write_dataset_files(data, labels_per_class, seed, Path(temp_directory))
        start_times = os.times()
        result = run_train_command(
            Path(temp_directory) / "run", *data_flags, *flags, *extra_flags, *method_flags
        )
        end_times = os.times()
        pool_scores = score_pool(data, labels_per_class, seed, Path(temp_directory) / "run")
    result["cpu"] = end_times.children_user - start_times.children_user
    result["cpu"] += end_times.children_system - start_times.children_system
    scores = [result[f"{prefix}accuracy"] for prefix in ("baseline_", "frozen_", "")] + pool_scores
    cells = data.name, seed, method, *(f"{100 * score:.1f}" for score in scores)
    durations = (f"{result[name]:.0f} s" for name in ("seconds", "wall", "cpu"))
    return f"| {' | '.join(map(str, (*cells, result['steps'], *durations)))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    EmbeddedDataset.add_arguments(parser)
    parser.add_argument("--methods", nargs="+", default=["boss"])
    parser.add_argument("--each", type=int, default=5, help="labels per class")
    parser.add_argument("--labels", type=int, help="total label count; overrides --each")
    separator_index = [*sys.argv, "--"].index("--")
    options, extra_flags = (
        parser.parse_args(sys.argv[1:separator_index]),
        sys.argv[separator_index + 1 :],
    )
    cases = [
        (options, path, seed, method, extra_flags)
        for path in options.sets
        for seed in options.seeds
        for method in options.methods
    ]
    print(
        f"{describe_hardware()}\n"
        "| Set | Seed | Method | Labels | Frozen | Tuned | Pool, frozen | Pool, tuned | "
        "Steps | Training | All | CPU time |"
    )
    for table_row in map_on_cores(measure_finetuning, cases):
        print(table_row, flush=True)


if __name__ == "__main__":
    main()
