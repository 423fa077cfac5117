"""How often `predict` reports drift, for batches with and without a class that the pool lacks.

Each file is an .npz with the arrays `embeddings`, as `embed` gives them, and `labels`.
"""

import argparse
from pathlib import Path

import numpy as np
from common import describe_hardware

from fixmatch_boss.analysis.drift import MAX_SAMPLE_SIZE, detect_drift

BATCH_SIZE, NEW_ITEM_COUNT = 400, 60


def run_trial(embeddings: np.ndarray, labels: np.ndarray, new_count: int, seed: int) -> bool:
    """Leave a random class out of the pool, and put `new_count` of its items in the batch."""
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(labels))
    classes, counts = np.unique(labels, return_counts=True)
    is_eligible = (counts >= NEW_ITEM_COUNT) & (counts <= len(labels) - 2 * BATCH_SIZE)
    is_new = labels[order] == generator.choice(classes[is_eligible])
    known, new = embeddings[order[~is_new]], embeddings[order[is_new]]
    batch = np.vstack([known[: BATCH_SIZE - new_count], new[:new_count]])
    return detect_drift(known[BATCH_SIZE:][:MAX_SAMPLE_SIZE], batch) is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--trials", type=int, default=30, help="seeds 1 and up")
    options = parser.parse_args()
    print(f"{describe_hardware()}\n| Set | 15% of a new class | No new class |")
    for path in options.files:
        arrays = dict(np.load(path))
        rates = (
            np.mean(
                [
                    run_trial(arrays["embeddings"], arrays["labels"], new_count, seed)
                    for seed in range(1, options.trials + 1)
                ]
            )
            for new_count in (NEW_ITEM_COUNT, 0)
        )
        print(f"| {path.stem} |", *(f"{rate:.0%} |" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
