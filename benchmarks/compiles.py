"""Check that every method trains every network for one step under XLA in bfloat16, as on a GPU."""

import argparse
import itertools

import numpy as np
from common import build_splits_and_trainer, map_on_cores

from fixmatch_boss.config.settings import METHODS, NETWORKS


def check_training_step(method: str, arch: str) -> bool:
    """Return whether one step changes the weights and leaves them finite."""
    sizes = {"filters": 2, "image_size": 8} | ({} if arch == "resnet50" else {"repeat": 1})
    _, trainer = build_splits_and_trainer(
        True, method=method, arch=arch, precision="bfloat16", **sizes
    )
    initial_state = trainer.create_initial_state()
    state, _ = trainer.compiled_step(initial_state, trainer.batches.get_batch(0), trainer.phase(0))
    return np.isfinite(state["weights"]).all() and np.any(
        state["weights"] != initial_state["weights"]
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cases = list(itertools.product(METHODS, NETWORKS))
    for case, passed in zip(cases, map_on_cores(check_training_step, cases), strict=True):
        print(*case, "passed" if passed else "FAILED", flush=True)


if __name__ == "__main__":
    main()
