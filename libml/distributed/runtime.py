"""Starting TensorFlow: the settings it reads on import, and its startup messages."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from libml.distributed.devices import list_driver_gpus
from libml.io.dependencies import is_installed, require_module

log = logging.getLogger(__name__)
_needs_initialization = False  # whether `import_tensorflow` has run, but no operation yet


def import_tensorflow() -> None:
    """Import and configure TensorFlow, unless it is imported already. Runs no operation.

    Raises UserError if TensorFlow or Keras is not installed.
    """
    global _needs_initialization
    if sys.modules.get("tensorflow"):
        return
    for module_name in ("tensorflow", "keras"):
        require_module(
            module_name,
            "This operation",
            "use a frozen backbone on your own data, and export to ONNX",
        )
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Off by default on many processors, where it makes convolutions 1.5 times as fast.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with suppress_stderr():
        import tensorflow as tf

        tf.get_logger().setLevel("ERROR")
        # TF32 would round float32 products to a 10-bit mantissa.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    _needs_initialization = True


def start_tensorflow(strategy: str | None = None) -> None:
    """Import TensorFlow and initialize its devices. Call this before anything else imports it.

    `strategy` is `auto`, `mirrored` or `multi_worker`, or None to connect to no cluster.
    """
    global _needs_initialization
    import_tensorflow()
    if not _needs_initialization:
        return
    _needs_initialization = False
    with suppress_stderr():
        import tensorflow as tf

        from libml.distributed.cluster import connect_cluster

        if strategy:  # it must exist before the first operation runs
            connect_cluster(strategy)
        tf.function(tf.identity, jit_compile=bool(strategy) and is_xla_supported())(0.0)
    warn_of_missing_kernels()


def require_determinism() -> None:
    """Use only deterministic kernels from now on. An operation without one raises an error."""
    import tensorflow as tf

    tf.config.experimental.enable_op_determinism()


def list_gpu_names() -> list[str]:
    """Return the names of TensorFlow's GPUs. It is imported only if a driver reports a GPU."""
    if not is_installed("tensorflow") or not ("tensorflow" in sys.modules or list_driver_gpus()):
        return []
    start_tensorflow()
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return [device_details.get("device_name", "a GPU") for device_details in details]


def is_xla_supported() -> bool:
    """Return False on a GPU where Keras disables XLA: Apple's, or with deterministic kernels."""
    import tensorflow as tf
    from tensorflow.python.framework.config import is_op_determinism_enabled

    has_gpu = bool(tf.config.list_physical_devices("GPU"))
    return not (has_gpu and (sys.platform == "darwin" or is_op_determinism_enabled()))


def warn_of_missing_kernels() -> None:
    """Log TensorFlow's own warning, which `suppress_stderr` hides, of a GPU newer than it."""
    import tensorflow as tf

    targets = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", [])  # like "sm_89"
    newest_major = max((int(re.sub(r"\D", "", target)) // 10 for target in targets), default=0)
    for gpu in tf.config.list_physical_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpu)
        major, minor = details.get("compute_capability", (0, 0))
        if major > newest_major > 0:
            log.warning(
                "Warning: this TensorFlow has no kernels for compute capability %d.%d. The driver "
                "compiles them at first use, which can take 30 minutes. Set "
                "CUDA_CACHE_MAXSIZE=4294967296 to cache them, or upgrade TensorFlow.",
                major,
                minor,
            )
            return


def has_bfloat16() -> bool:
    """Return whether the GPUs, or else the CPU, have native bfloat16 multiplication."""
    import tensorflow as tf

    if gpus := tf.config.list_physical_devices("GPU"):
        details = map(tf.config.experimental.get_device_details, gpus)
        return all(
            device_details.get("compute_capability", (0,))[0] >= 8 for device_details in details
        )
    uses_onednn = sys.platform == "linux" and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
    return uses_onednn and "avx512_bf16" in Path("/proc/cpuinfo").read_text("ascii", "replace")


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Discard file descriptor 2, where C++ code writes before any log level applies."""
    original_stderr = os.dup(2)
    with open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original_stderr, 2)
        os.close(original_stderr)
