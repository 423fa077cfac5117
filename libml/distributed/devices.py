"""Reporting a run's devices, an unusable GPU, and out-of-memory errors."""

import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from libml.errors import ParameterError
from libml.io.dependencies import is_installed
from libml.io.threads import count_usable_cores

log = logging.getLogger(__name__)


def list_driver_gpus() -> list[str]:
    """Return the GPU names that NVIDIA's driver reports, even if TensorFlow cannot load CUDA."""
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        with suppress(OSError, subprocess.SubprocessError):
            query = "nvidia-smi", "--query-gpu=name", "--format=csv,noheader"
            return subprocess.check_output(query, text=True, timeout=20).strip().splitlines()
    return []


def log_devices(gpus: list[str], precision: str) -> None:
    """Log the names of the `gpus` in use and the `precision`, and warn of an unusable GPU."""
    log.info(
        "Computing on %s, in %s.", ", ".join(gpus) or f"{count_usable_cores()} CPU cores", precision
    )
    if not gpus and (unused_gpus := list_driver_gpus()):
        log.warning(
            "Warning: this machine's %s is not in use, since TensorFlow %s. On Linux, install "
            "this package with its `gpu` extra.",
            unused_gpus[0],
            "could not load its CUDA libraries" if is_installed("tensorflow") else "is missing",
        )


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Convert TensorFlow's out-of-memory error, matched by name to avoid the import."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "ResourceExhaustedError" or "space left" in str(error):
            raise
        raise ParameterError(
            "The device ran out of memory. Stop other jobs on it, or use more GPUs, and repeat the "
            "command. Or start a run with a lower `batch`, `uratio`, `image_size` or "
            "`max_tokens`."
        ) from error
