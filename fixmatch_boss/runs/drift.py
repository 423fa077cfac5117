"""Storing a sample of a run's pool, and comparing later batches with it."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fixmatch_boss.analysis.drift import MAX_SAMPLE_SIZE, MIN_SAMPLE_SIZE, detect_drift
from libml.backbones.embedder import Embedder
from libml.data.array_datasets import ArrayDataset
from libml.data.manifest import Manifest
from libml.io.files import read_arrays, write_atomically

log = logging.getLogger(__name__)

REFERENCE = "reference.npz"
_MAX_EXAMPLE_LENGTH = 120  # characters of a text


def save_reference_sample(directory: Path, pool: ArrayDataset, item_ids: np.ndarray) -> None:
    """Write the embeddings of a sample of `pool`, whose rows have `item_ids`, to `directory`."""
    rows = _sample_distinct_rows(item_ids[: len(pool)], np.ones(len(pool), bool))
    with write_atomically(directory / REFERENCE) as temporary_path:
        np.savez(temporary_path, embeddings=pool[rows].astype(np.float16))


def report_drift(
    directory: Path,
    embedder: Embedder | None,
    batch: Manifest,
    load_pool_ids: Callable[[], np.ndarray],
) -> tuple[int, ...]:
    """Warn if `batch` has drifted from the pool of the run in `directory`.

    Returns the rows of typical items of the new group, or none. Runs from scratch, and those of
    formats 1 and 2, have no reference sample and are not tested.
    """
    if len(batch) < MIN_SAMPLE_SIZE or not embedder or not (directory / REFERENCE).exists():
        return ()
    # An item of the pool would be its own nearest neighbor.
    rows = _sample_distinct_rows(batch.ids, ~np.isin(batch.ids, load_pool_ids()))
    if len(rows) < MIN_SAMPLE_SIZE:
        return ()
    (encoded,) = embedder(batch.select(rows))
    reference = read_arrays(directory / REFERENCE)["embeddings"]
    if not (drift := detect_drift(reference, encoded.array[encoded.readable_rows])):
        return ()
    examples = tuple(rows[encoded.readable_rows][drift.example_rows].tolist())
    log.warning(
        "Warning: drift. This batch has a group of items that was rare or absent in the training "
        "pool (p = %.3f), so its predictions may be wrong. Label some, and train again. Typical "
        "items:\n%s",
        drift.p_value,
        "\n".join(f"  {_describe_example(batch, row)}" for row in examples),
    )
    return examples


def _sample_distinct_rows(item_ids: np.ndarray, is_eligible: np.ndarray) -> np.ndarray:
    rows = np.unique(item_ids, return_index=True)[1]
    return np.sort(np.random.default_rng(0).permutation(rows[is_eligible[rows]])[:MAX_SAMPLE_SIZE])


def _describe_example(batch: Manifest, row: int) -> str:
    if batch.modality.modality_name != "text":
        return batch.describe_item(row)
    text = batch.modality.decode_item(batch.sources[row], ())
    return f"{batch.describe_item(row)}: {text[:_MAX_EXAMPLE_LENGTH]!r}"
