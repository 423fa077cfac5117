"""The paper's WRN-28-2 step on CIFAR-10, against semilearn's FixMatch step at the same batch sizes.

Ours includes drawing the batch, augmentation and CTAugment's probe. The peer's step receives a
precomputed batch; its Pillow augmentation is timed on one core and divided by the core count.
"""

import argparse
import itertools
import os
import time

import numpy as np
from common import build_splits_and_trainer, describe_hardware, measure_median_seconds, run_peer

from libml.distributed.runtime import has_bfloat16, start_tensorflow

BATCH_SIZE, UNLABELED_RATIO = 30, 9
BITS_BY_PRECISION = {"float32": 32, "bfloat16": 16}
FORWARD_FLOPS = 2 * 214e6  # WRN-28-2 at 32 pixels


def measure_step_seconds(
    repeat_count: int, accepted_fraction: float = 1, **settings: object
) -> float:
    _, trainer = build_splits_and_trainer(
        dataset="cifar10p.3@10-1", batch=BATCH_SIZE, uratio=UNLABELED_RATIO, **settings
    )
    from fixmatch_boss.trainers.loop import ExecutionConfig, run_training_loop

    mask = np.float32(
        np.arange(BATCH_SIZE * UNLABELED_RATIO)
        < round(accepted_fraction * BATCH_SIZE * UNLABELED_RATIO)
    )
    trainer.accept = lambda *_: mask
    steps = run_training_loop(trainer, trainer.create_initial_state(), ExecutionConfig())
    return measure_median_seconds(lambda: next(steps), repeat_count, warmup_count=1)


def measure_augmentation_cpu_seconds() -> float:
    """Return the CPU time of augmenting one batch, summed over all threads."""
    _, trainer = build_splits_and_trainer(dataset="cifar10p.3@10-1", augment="rand")
    state, batch = trainer.create_initial_state(), trainer.batches.get_batch(0)
    trainer.views.augment_batch(state["step"], state["rates"], batch)
    start = time.process_time()
    for _ in range(50):
        trainer.views.augment_batch(state["step"], state["rates"], batch)[2].images.numpy()
    return (time.process_time() - start) / 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="the Python of an environment that has semilearn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gigahertz", type=float, required=True, help="CPU frequency under load")
    parser.add_argument(
        "--fma_bits", type=int, required=True, help="FMA width per core: Zen 4 512, Zen 5 1024"
    )
    options = parser.parse_args()
    start_tensorflow()
    bfloat16_flag = int(has_bfloat16())
    peer_seconds = run_peer(
        options.peer_python,
        "semilearn_step.py",
        BATCH_SIZE,
        UNLABELED_RATIO,
        options.repeats,
        bfloat16_flag,
    )
    pillow_seconds, bits_per_second = (
        peer_seconds.pop("augmentation"),
        options.fma_bits * options.gigahertz * 1e9,
    )
    peak_flops = {
        name: 2 * os.cpu_count() * bits_per_second / bits
        for name, bits in BITS_BY_PRECISION.items()
    }
    peer_seconds = {
        name: seconds + pillow_seconds / os.cpu_count() for name, seconds in peer_seconds.items()
    }
    print(f"{describe_hardware()}; the float32 peak is {peak_flops['float32'] / 1e9:.0f} GFLOP/s")
    print(
        *(f"semilearn, {name}: {seconds:.2f} s" for name, seconds in peer_seconds.items()), sep="\n"
    )
    for precision, (weak_pass, accepted_fraction) in itertools.product(
        ["float32", *["bfloat16"] * bfloat16_flag],
        [("joint", 1), ("separate", 1), ("separate", 0.8)],
    ):
        our_seconds = measure_step_seconds(
            options.repeats, accepted_fraction, weak_pass=weak_pass, precision=precision
        )
        forward_pass_count = BATCH_SIZE * (
            4 + UNLABELED_RATIO * (3 * accepted_fraction + (3 if weak_pass == "joint" else 1))
        )
        ratios = ", ".join(
            f"{seconds / our_seconds:.2f}x {name}" for name, seconds in peer_seconds.items()
        )
        utilization = forward_pass_count * FORWARD_FLOPS / our_seconds / peak_flops[precision]
        print(f"{precision}, {weak_pass}, {accepted_fraction:.0%} accepted: {our_seconds:.2f} s")
        print(f"  {ratios}; {utilization:.0%} of that precision's peak", flush=True)
    our_seconds = measure_augmentation_cpu_seconds()
    print(
        f"Augmentation: {1e3 * our_seconds:.0f} ms,",
        f"Pillow {1e3 * pillow_seconds:.0f} ms ({pillow_seconds / our_seconds:.1f}x)",
    )
    fixmatch_seconds, meta_t_seconds = (
        measure_step_seconds(options.repeats, method=method, recipe="meta_t_paper")
        for method in ("fixmatch", "meta_t")
    )
    print(
        f"Meta-T: {meta_t_seconds:.2f} s, FixMatch {fixmatch_seconds:.2f} s",
        f"({meta_t_seconds / fixmatch_seconds:.2f} times)",
    )


if __name__ == "__main__":
    main()
