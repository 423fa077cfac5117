"""Every method on the `fast` recipe at its full length, seeds 1 to 3, as a Markdown table.

Each run has a directory in OUT, and finished runs are reused. With --export, runs are only
exported: train them with run_exported.py, and then repeat the command for the table.
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path

import numpy as np
from common import map_on_cores, run_train_command
from export_step import export

from fixmatch_boss.config.settings import METHODS
from fixmatch_boss.runs.directory import RESULT, read_history

SEEDS = 1, 2, 3
TASKS = {
    "fashion": {"dataset": "fashion_mnist.{}@40-1"},
    "tail": {"dataset": "mnist-0", "imbalance": 100, "head_labeled": 100, "head_unlabeled": 4000},
    "mnist": {"dataset": "mnist.{}@40-1"},
}


def load_or_run(
    output_directory: Path, method: str, task_name: str, seed: int, export_only: bool
) -> dict | None:
    """Return the result merged with the last history entry; None for an untrained export."""
    run_directory, dataset = (
        output_directory / f"{method}-{task_name}-{seed}",
        TASKS[task_name]["dataset"].format(seed),
    )
    settings = TASKS[task_name] | {"dataset": dataset, "method": method, "seed": seed}
    if not (run_directory / RESULT).exists():
        if export_only:
            return export(run_directory, settings, bfloat16=False)
        run_train_command(run_directory, *(f"--{name}={value}" for name, value in settings.items()))
    return read_history(run_directory)[-1] | json.loads((run_directory / RESULT).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    parser.add_argument("--tasks", nargs="+", default=list(TASKS)[:2], choices=TASKS)
    parser.add_argument("--export", action="store_true")
    options = parser.parse_args()
    output_directory, methods, task_names = options.out, options.methods, options.tasks
    cases = list(
        itertools.product([output_directory], methods, task_names, SEEDS, [options.export])
    )
    results = list(map_on_cores(load_or_run, cases))
    if None in results:
        raise SystemExit(f"Now run: python benchmarks/run_exported.py {output_directory}/*")
    print(f"| Method | {' | '.join(task_names)} |\n|---{'|---' * len(task_names)}|")
    for method, row in zip(methods, np.reshape(results, (len(methods), -1, 3)), strict=True):
        percents = [[100 * result["balanced_accuracy"] for result in cell] for cell in row]
        texts = (
            f"{statistics.mean(values):.1f} ({', '.join(f'{value:.1f}' for value in values)})"
            for values in percents
        )
        print(f"| `{method}` | {' | '.join(texts)} |")
    for (_, method, task_name, seed, _), result in zip(cases, results, strict=True):
        if method == "meta_t":
            by_class = np.array(list(result["thresholds"].values()), float)
            print(
                f"Meta-T's last thresholds by class, {task_name}, seed {seed}:", by_class.round(2)
            )


if __name__ == "__main__":
    main()
