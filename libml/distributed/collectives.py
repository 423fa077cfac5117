"""Collective operations within a step. On one replica, each is the identity."""

import tensorflow as tf


def count_replicas() -> int:
    """Return the number of replicas across all workers."""
    return tf.distribute.get_replica_context().num_replicas_in_sync


def all_reduce_sum(local_value: tf.Tensor) -> tf.Tensor:
    """Return the sum of `local_value` over the replicas."""
    if count_replicas() == 1:
        return local_value
    return tf.distribute.get_replica_context().all_reduce("sum", local_value)


def all_gather(local_value: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Return all replicas' rows of `local_value` (n, ...), each at its index in `positions` (n,).

    This sums scattered rows, because a sum is the only collective that XLA compiles everywhere.
    """
    if count_replicas() == 1:
        return local_value
    summable = local_value if local_value.dtype.is_floating else tf.cast(local_value, tf.int64)
    shape = [local_value.shape[0] * count_replicas(), *local_value.shape[1:]]
    return tf.cast(
        all_reduce_sum(tf.scatter_nd(positions[:, None], summable, shape)), local_value.dtype
    )


def all_gather_with_gradient(local_value: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Return `all_gather` of a float tensor, with a gradient through this replica's rows only."""
    if count_replicas() == 1:
        return local_value
    shape = [local_value.shape[0] * count_replicas(), *local_value.shape[1:]]
    return all_reduce_sum_with_gradient(tf.scatter_nd(positions[:, None], local_value, shape))


def all_reduce_sum_with_gradient(local_value: tf.Tensor) -> tf.Tensor:
    """Return the sum over replicas, with a gradient through this replica's term only."""
    return local_value + tf.stop_gradient(
        all_reduce_sum(tf.stop_gradient(local_value)) - local_value
    )


def divide_among_replicas(loss: tf.Tensor) -> tf.Tensor:
    """Scale the value of a global `loss` by 1 / replicas, and keep its local gradient."""
    return loss - tf.stop_gradient(loss) * (1 - 1 / count_replicas())
