"""The training loop: runs the step on every replica, several steps per graph call."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from fixmatch_boss.trainers.base import Trainer
from fixmatch_boss.trainers.interface import Metrics, State
from libml.data.batches import Batch, BatchSampler
from libml.data.index_batches import create_index_sampler
from libml.distributed.cluster import Cluster
from libml.distributed.devices import log_devices
from libml.distributed.runtime import has_bfloat16, is_xla_supported, list_gpu_names
from libml.io.threads import map_prefetched

# On a CPU, a narrower network loses more time to bfloat16 casts than it saves in matrix products.
_MIN_BFLOAT16_FILTERS = 32
_MAX_DEVICE_DATA_BYTES = 2**30  # CIFAR-10 takes a seventh of this


@dataclass(frozen=True)
class ExecutionConfig:
    """The devices, compiler and precision of a run. They may change when it resumes."""

    cluster: Cluster = field(default_factory=Cluster)
    xla: bool = False
    bfloat16: bool = False
    steps_per_call: int = 1
    data_on_device: bool = False  # if it fits, so that a step transfers only indices

    @classmethod
    def from_hardware(
        cls, cluster: Cluster, filters: int, precision: str, steps_per_call: int | None
    ) -> "ExecutionConfig":
        """Choose the defaults for this hardware, for a network that is `filters` channels wide."""
        on_gpu = bool(gpus := list_gpu_names())
        all_support_bfloat16 = (
            cluster.all_reduce_sum(int(has_bfloat16())).item() == cluster.worker_count
        )
        is_faster = all_support_bfloat16 and (on_gpu or filters >= _MIN_BFLOAT16_FILTERS)
        bfloat16 = is_faster if precision == "auto" else precision == "bfloat16"
        log_devices(gpus, "bfloat16" if bfloat16 else "float32")
        # On a CPU, XLA's convolutions are slower than oneDNN's. Like Keras, use it on one replica.
        xla = on_gpu and is_xla_supported() and cluster.replica_count == 1
        return cls(cluster, xla, bfloat16, steps_per_call or (16 if on_gpu else 1), on_gpu)


def run_training_loop(
    trainer: Trainer, state: State, execution: ExecutionConfig, period: int = 0
) -> Iterator[tuple[int, State, Metrics]]:
    """Train from `state` to the end of the schedule.

    After each graph call, yields the number of completed steps, the state, and the sum of that
    call's metrics. A call never crosses a multiple of `period`, unless `period` is 0.
    """
    cluster, total_steps = execution.cluster, trainer.settings.steps
    # Without XLA, collectives work only in the outermost tf.function.
    step = trainer.compiled_step if execution.xla or cluster.replica_count == 1 else trainer.step

    sampler, arrays = _place_data(trainer, execution)

    def run_step(state: State, arrays: Any, batch: Batch, phase: Hashable) -> tuple[State, Metrics]:
        return step(state, _gather_inputs(batch, *arrays) if arrays else batch, phase)

    @tf.function(autograph=False)
    def run_steps(
        state: State, arrays: Any, batches: list[Any], phases: list[Any]
    ) -> tuple[State, Metrics]:
        step_metrics = []
        for batch, phase in zip(batches, phases, strict=True):
            state, metrics = cluster.strategy.run(run_step, (state, arrays, batch, phase))
            step_metrics.append(cluster.get_local_value(metrics))
        return state, tf.nest.map_structure(lambda *values: tf.add_n(values), *step_metrics)

    def split_steps(start_step: int) -> Iterator[range]:
        while start_step < total_steps:
            end_step = min(
                start_step + execution.steps_per_call,
                total_steps,
                start_step - start_step % period + period,
            )
            yield range(start_step, end_step)
            start_step = end_step

    def load_batches(steps: range) -> tuple[range, list[dict[int, Any]]]:
        local_replicas = cluster.local_replica_ids
        return steps, [
            {r: sampler.get_batch(n, r, cluster.replica_count) for r in local_replicas}
            for n in steps
        ]

    period, start_step = period or total_steps, int(state["step"])
    replicated_state = cluster.distribute_values(lambda _: state)
    for steps, host_batches in map_prefetched(load_batches, split_steps(start_step), max_threads=1):
        batches = [cluster.distribute_values(by_replica.__getitem__) for by_replica in host_batches]
        with cluster.detect_worker_loss(), _disable_arithmetic_optimizer():
            replicated_state, metrics = run_steps(
                replicated_state, arrays, batches, list(map(trainer.phase, steps))
            )
        yield steps.stop, cluster.get_local_value(replicated_state), metrics


def _place_data(trainer: Trainer, execution: ExecutionConfig) -> tuple[BatchSampler, Any]:
    """Return a sampler of indices and each replica's copy of the data, or one of items and ()."""
    labeled, pool = trainer.labeled, trainer.pool
    byte_count = (len(labeled) + len(pool)) * max(labeled.inputs[:1].nbytes, pool[:1].nbytes)
    if not execution.data_on_device or byte_count > _MAX_DEVICE_DATA_BYTES:
        return trainer.batches, ()
    sampler = create_index_sampler(
        labeled.labels, len(pool), *trainer.batch_sizes, trainer.settings.seed
    )
    return sampler, execution.cluster.distribute_values(lambda _: (labeled.inputs[:], pool[:]))


def _gather_inputs(batch: Batch, labeled: tf.Tensor, pool: tf.Tensor) -> Batch:
    return batch._replace(
        labeled=batch.labeled._replace(inputs=tf.gather(labeled, batch.labeled.indices)),
        unlabeled=batch.unlabeled._replace(inputs=tf.gather(pool, batch.unlabeled.indices)),
    )


@contextmanager
def _disable_arithmetic_optimizer() -> Iterator[None]:
    """Grappler reorders sums nondeterministically, so a resumed run would not be bit-exact."""
    previous_value = tf.config.optimizer.get_experimental_options().get("arithmetic_optimization")
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"arithmetic_optimization": previous_value})
