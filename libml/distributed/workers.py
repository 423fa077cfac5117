"""The processes of a job, as far as they can be known without starting TensorFlow."""

import os
from typing import Any

import numpy as np


class Workers:
    """A single process. `Cluster` implements this interface for several."""

    worker_count, worker_index, replica_count, is_chief = 1, 0, 1, True

    def all_reduce_sum(self, values: Any) -> np.ndarray:
        """Sum floats or 64-bit integers over the workers. Blocks until every worker calls it."""
        return np.asarray(values)


def count_slurm_tasks() -> int:
    """Return the number of tasks in this Slurm step, or 1 outside Slurm."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def is_multi_worker() -> bool:
    """Return whether the environment describes a cluster, by TF_CONFIG or Slurm."""
    return bool(os.environ.get("TF_CONFIG")) or count_slurm_tasks() > 1
