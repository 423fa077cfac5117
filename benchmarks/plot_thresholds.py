"""Plot each class's mean confidence threshold against the step, from a run's `metrics.jsonl`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a directory of `train` or of run_exported.py")
    parser.add_argument("out", type=Path, help="the image file to write")
    options = parser.parse_args()
    entries = list(map(json.loads, (options.run / "metrics.jsonl").read_text().splitlines()))
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Mean threshold", ylim=(0, 1))
    steps = [entry["step"] for entry in entries]
    for name in entries[0]["thresholds"]:
        axes.plot(steps, [entry["thresholds"][name] for entry in entries], label=name)
    axes.legend(ncols=2)
    figure.savefig(options.out)


if __name__ == "__main__":
    main()
