"""A run's complete state in one .npz file, which is replaced atomically."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fixmatch_boss.trainers.interface import Metrics, State
from libml.errors import UserError
from libml.io.files import read_arrays, write_atomically

CHECKPOINT = "checkpoints/latest.npz"


class Progress(NamedTuple):
    """The contents of a checkpoint. The field names are part of the file format."""

    state: State
    totals: Metrics  # the metrics, summed since the last history entry
    seconds: float


def is_finite(progress: Progress) -> bool:
    """Return whether `progress` is free of NaN and infinity."""
    return all(np.isfinite(value).all() for value in tf.nest.flatten(progress))


def save_checkpoint(run_directory: Path, progress: Progress) -> None:
    """Write `progress` to the checkpoint file of `run_directory`."""
    with write_atomically(run_directory / CHECKPOINT) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **flatten_state(progress._asdict()))


def load_checkpoint(run_directory: Path, initial_state: State) -> Progress:
    """Return the saved progress, or `initial_state` if there is none. Their keys must match."""
    path = run_directory / CHECKPOINT
    if not path.exists():
        return Progress(initial_state, {}, 0.0)
    arrays = read_arrays(path)
    try:
        values = [
            tf.constant(arrays.pop(name), template.dtype, template.shape)
            for name, template in flatten_state({"state": initial_state}).items()
        ]
        seconds = float(arrays.pop("seconds"))
        if unused := [name for name in arrays if not name.startswith("totals/")]:
            raise KeyError(unused[0])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is corrupt or belongs to another run ({error}). Restore it from a backup, or "
            "delete it to train from step 0."
        ) from None
    totals = {name.removeprefix("totals/"): tf.constant(value) for name, value in arrays.items()}
    return Progress(tf.nest.pack_sequence_as(initial_state, values), totals, seconds)


def flatten_state(tree: State) -> dict[str, tf.Tensor]:
    """Return the leaves of `tree` by their slash-joined keys, in `tf.nest`'s order."""
    leaves: dict[str, tf.Tensor] = {}
    for key, value in sorted(tree.items()):
        if isinstance(value, dict):
            leaves |= {f"{key}/{path}": leaf for path, leaf in flatten_state(value).items()}
        else:
            leaves[key] = value
    return leaves
