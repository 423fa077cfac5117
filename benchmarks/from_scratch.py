"""Accuracy and time of default from-scratch runs, one per seed. Other flags pass through.

In --dataset, S is replaced by the seed:
python benchmarks/from_scratch.py OUT --dataset=mnist.S@10-1
"""

import argparse
import statistics
from pathlib import Path

from common import describe_hardware, run_train_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path, help="the output directory of the runs")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--dataset", default="digits")
    parser.add_argument("--after", type=Path, help="an earlier OUT, for --self_train to start from")
    options, flags = parser.parse_known_args()
    print(describe_hardware(), options.dataset, *flags)
    accuracies = []
    for seed in range(1, options.seeds + 1):
        dataset = options.dataset.replace(".S@", f".{seed}@")
        from_flag = [f"--from={options.after / str(seed)}"] if options.after else []
        run_flags = f"--dataset={dataset}", f"--seed={seed}", *from_flag, *flags
        result = run_train_command(options.out / str(seed), *run_flags)
        accuracies.append(result["accuracy"])
        print(f"seed {seed}: {result['accuracy']:.2%} in {result['wall']:.0f} s", flush=True)
    print(f"mean {statistics.mean(accuracies):.2%}, lowest {min(accuracies):.2%}")


if __name__ == "__main__":
    main()
