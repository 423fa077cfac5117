"""The devices and the workers that a run is distributed over."""

import functools
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver import (
    expand_hostlist,
    expand_tasks_per_node,
)

from libml.distributed.workers import Workers, count_slurm_tasks
from libml.errors import ParameterError, UserError, WorkerLostError

log = logging.getLogger(__name__)
_CONNECTION_ERRORS = (
    tf.errors.InternalError,
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnknownError,
)


class Cluster(Workers):
    """The workers and replicas of a `tf.distribute` strategy; by default, one device."""

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        self.strategy = strategy or tf.distribute.get_strategy()
        self.replica_count = self.strategy.num_replicas_in_sync
        replica_ids = self.distribute_values(lambda replica: replica)
        self.local_replica_ids = list(
            map(int, self.strategy.experimental_local_results(replica_ids))
        )
        replicas_per_worker = len(self.local_replica_ids)
        self.worker_count, self.worker_index = (
            self.replica_count // replicas_per_worker,
            self.local_replica_ids[0] // replicas_per_worker,
        )
        self.is_chief = self.worker_index == 0
        self._compiled_reduce = tf.function(
            self._reduce_sum, autograph=False, reduce_retracing=True
        )

    def distribute_values(self, create_value: Callable[[int], Any]) -> Any:
        """Return per-replica values: `create_value(global replica id)` for each local replica."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.nest.map_structure(
                tf.identity, create_value(context.replica_id_in_sync_group)
            )
        )

    def get_local_value(self, values: Any) -> Any:
        """Return the first local replica's copy of `values`, which are equal on all replicas."""
        return tf.nest.map_structure(
            lambda v: self.strategy.experimental_local_results(v)[0], values
        )

    def all_reduce_sum(self, values: Any) -> np.ndarray:
        values = np.asarray(values)
        if self.worker_count == 1:
            return values
        with self.detect_worker_loss():
            replica_values = self.distribute_values(
                lambda replica: values * (replica == self.local_replica_ids[0])
            )
            return self._compiled_reduce(replica_values).numpy()

    def broadcast_from_chief(self, values: Any) -> Any:
        """Return the chief's copy of a nest of 32-bit tensors, on every worker."""

        def broadcast_tensor(tensor: tf.Tensor) -> tf.Tensor:
            return tf.cast(
                self.all_reduce_sum(np.asarray(tensor, float) * self.is_chief), tensor.dtype
            )

        return values if self.worker_count == 1 else tf.nest.map_structure(broadcast_tensor, values)

    @contextmanager
    def detect_worker_loss(self) -> Iterator[None]:
        """Convert the errors of a failed collective to `WorkerLost`."""
        try:
            yield
        except _CONNECTION_ERRORS as error:
            if self.worker_count == 1:
                raise
            lines = [line for line in error.message.splitlines() if line[:1].isalpha()]
            cause = next((x for x in lines if not x.startswith(("Graph", "Detected"))), "")
            raise WorkerLostError(f"{type(error).__name__}: {cause[:200]}") from None

    def _reduce_sum(self, values: Any) -> tf.Tensor:
        return self.strategy.reduce("sum", values, axis=None)


@functools.cache
def connect_cluster(strategy_name: str) -> Cluster:
    """Create the cluster for `auto`, `mirrored` or `multi_worker`, before any operation runs."""
    resolver = _create_resolver() if strategy_name != "mirrored" else None
    if strategy_name == "multi_worker" and not resolver:
        raise ParameterError(
            "`strategy`=multi_worker needs TF_CONFIG, or several tasks under srun."
        )
    if resolver:
        log.info("Connecting to the other workers.")
        try:
            return Cluster(tf.distribute.MultiWorkerMirroredStrategy(resolver))
        except (RuntimeError, ValueError, KeyError, tf.errors.OpError) as error:
            raise UserError(f"The workers could not connect: {error}") from None
    gpus = tf.config.list_physical_devices("GPU")
    if len(gpus) > 1 or (gpus and strategy_name == "mirrored"):
        return Cluster(tf.distribute.MirroredStrategy())
    return _create_logical_cpu_cluster() if strategy_name == "mirrored" else Cluster()


def _create_resolver() -> tf.distribute.cluster_resolver.ClusterResolver | None:
    resolvers = tf.distribute.cluster_resolver
    if text := os.environ.get("TF_CONFIG"):
        try:
            config = json.loads(text)
            if config.get("cluster"):
                config["cluster"][config["task"]["type"]][int(config["task"]["index"])]
                return resolvers.TFConfigClusterResolver()
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"TF_CONFIG must name a cluster and a task in it ({error!r})."
            ) from None
    if count_slurm_tasks() > 1:
        return _create_slurm_resolver()
    return None


def _create_slurm_resolver() -> tf.distribute.cluster_resolver.ClusterResolver:
    """TensorFlow's resolver sorts the hosts as text, but Slurm ranks tasks in list order."""
    hosts = expand_hostlist(os.environ["SLURM_STEP_NODELIST"])
    task_counts = expand_tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])
    port = 20000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 600 * 16  # for jobs that share a node
    pairs = zip(hosts, task_counts, strict=True)
    workers = [f"{host}:{port + task}" for host, count in pairs for task in range(count)]
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": workers}),
        task_type="worker",
        task_id=int(os.environ["SLURM_PROCID"]),
        num_accelerators={"GPU": len(tf.config.list_physical_devices("GPU"))},
        rpc_layer="grpc",
    )


def _create_logical_cpu_cluster() -> Cluster:
    """Split the CPU into two logical devices, to test a distributed run without GPUs."""
    logical_devices = [tf.config.LogicalDeviceConfiguration()] * 2
    try:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical_devices
        )
    except RuntimeError:
        log.warning("TensorFlow is already initialized, so its CPU cannot be split in two.")
    devices = [device.name for device in tf.config.list_logical_devices("CPU")]
    return Cluster(tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice()))
