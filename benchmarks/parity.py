"""Step-by-step parity of four methods with semilearn, from the same weights and augmented views."""

import argparse
import tempfile

import numpy as np
from common import build_splits_and_trainer, run_peer

METHODS = "fixmatch", "flexmatch", "freematch", "softmatch"
WARMUP_STEPS = 300  # after these, the threshold accepts some pseudo-labels and rejects others


def record_steps(method: str, step_count: int) -> dict[str, np.ndarray]:
    """Return each step's inputs, mask, loss and weights, and the hyperparameters."""
    _, trainer = build_splits_and_trainer(method=method, weak_pass="joint", train_kimg=4)
    initial_state = state = trainer.create_initial_state()
    for step_index in range(WARMUP_STEPS):
        state, _ = trainer.compiled_step(state, trainer.batches.get_batch(step_index))
    initial_weights, state = state["weights"], initial_state | {"weights": state["weights"]}
    weigh, rows = trainer.weigh, []

    def weigh_and_record(pseudo_labels, method_state):
        weighting, step = weigh(pseudo_labels, method_state), pseudo_labels.step
        views = {name: getattr(step, name).images for name in ("labeled", "weak", "strong")}
        inputs = {"labels": step.batch.labels, "indices": pseudo_labels.indices}
        rows.append(views | inputs | {"masks": weighting.weights})
        return weighting

    trainer.weigh, settings = weigh_and_record, trainer.settings
    for step_index in range(step_count):
        state, metrics = trainer.step(state, trainer.batches.get_batch(WARMUP_STEPS + step_index))
        rows[-1] |= {"losses": metrics["loss"], "weights": state["weights"]}
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]} | {
        "first": initial_weights.numpy(),
        "pool": trainer.pool_size,
        "length": settings.steps,
        "decay": trainer.scale_decay(0.999),
        "confidence": settings.confidence or np.nan,  # some methods set their own thresholds
        **{name: getattr(settings, name) for name in ("lr", "mom", "wd")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="the Python of an environment that has semilearn")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    print("| Method | Mean mask | Max error: mask | loss | update, relative | Median |")
    for method in METHODS:
        with tempfile.TemporaryDirectory() as temp_directory:
            np.savez(
                path := f"{temp_directory}/steps.npz",
                **(recording := record_steps(method, options.steps)),
            )
            errors = run_peer(options.peer_python, "semilearn_parity.py", method, path)
        cells = " | ".join(f"{error:.0e}" for error in errors)
        print(f"| {method} | {recording['masks'].mean():.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
