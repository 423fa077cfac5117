"""Running a trained model on every local GPU, or else on the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from libml.io.threads import split_range


class Inference:
    """Splits each batch over the devices. Calls are asynchronous, so the devices overlap."""

    def __init__(self, model: Callable[..., Any]) -> None:
        gpus = _list_local_devices("GPU")
        self._devices, self._on_gpu = gpus or _list_local_devices("CPU"), bool(gpus)
        self._model = model
        self._graph = tf.function(self._run_model, autograph=False)
        self._concrete_function: Any = None

    def get_batch_size(self, on_cpu: int) -> int:
        """Return the batch size for all devices together. `on_cpu` is the size for one CPU."""
        return max(64 * self._on_gpu, on_cpu) * len(self._devices)

    def __call__(self, batch: np.ndarray) -> Any:
        self._concrete_function = self._concrete_function or self._graph.get_concrete_function(
            tf.TensorSpec([None, *batch.shape[1:]], batch.dtype)
        )
        batch_slices = split_range(len(batch), -(-len(batch) // len(self._devices)))
        outputs = []
        for device, batch_slice in zip(self._devices, batch_slices, strict=False):
            with tf.device(device):
                outputs.append(self._concrete_function(tf.constant(batch[batch_slice])))
        return tf.nest.map_structure(lambda *pieces: np.concatenate(pieces), *outputs)

    def _run_model(self, batch: tf.Tensor) -> Any:
        outputs = self._model(tf.cast(batch, tf.float32))
        return tf.nest.map_structure(lambda output: tf.cast(output, tf.float32), outputs)


def _list_local_devices(device_type: str) -> list[str]:
    """Return this worker's devices, identified by the task prefix of an eager tensor's device."""
    worker = tf.constant(0.0).device.rpartition("/device")[0]
    names = [device.name for device in tf.config.list_logical_devices(device_type)]
    return [name for name in names if name.rpartition("/device")[0] in ("", worker)]
