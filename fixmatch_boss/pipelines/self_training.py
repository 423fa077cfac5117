"""Self-training: adding a finished run's most confident images to the labeled set."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from fixmatch_boss.config.settings import Settings
from fixmatch_boss.inference.predictions import Predictions
from libml.data import records
from libml.data.array_datasets import ArrayDataset, DataSplits, LabeledDataset
from libml.data.catalog import parse_split
from libml.data.splits import compute_class_distribution
from libml.io.files import write_json
from libml.io.tables import write_table

log = logging.getLogger(__name__)


def select_most_confident(task: DataSplits, predictions: Predictions, per_class: int) -> np.ndarray:
    """Return the pool indices of each predicted class's `per_class` most confident new images."""
    seen_images = {
        image.tobytes() for chunk in task.labeled.inputs.iterate_chunks() for image in chunk
    }
    ranked_indices = np.argsort(-predictions.confidence[: len(task.pool)], kind="stable")
    pool_indices: list[int] = []
    for class_index, name in enumerate(task.classes):
        selected_count = 0
        for item_index in ranked_indices[
            predictions.class_indices[ranked_indices] == class_index
        ].tolist():
            if selected_count == per_class:
                break
            if (content := task.pool[item_index].tobytes()) not in seen_images:
                seen_images.add(content)
                pool_indices.append(item_index)
                selected_count += 1
        if selected_count < per_class:
            log.warning(
                "Class %s has only %d images to promote, not %d.", name, selected_count, per_class
            )
    return np.array(pool_indices, int)


def add_promoted_items(task: DataSplits, promoted: LabeledDataset) -> DataSplits:
    """Return `task` with the `promoted` images appended to its labeled set."""
    parts = task.labeled.inputs, promoted.inputs
    images = ArrayDataset(
        np.concatenate([part[:] for part in parts]),
        np.arange(sum(map(len, parts))),
        np.concatenate([part.names for part in parts]),
        [part.get_source(item_index) for part in parts for item_index in range(len(part))],
    )
    labels = np.concatenate([task.labeled.labels, promoted.labels])
    return dataclasses.replace(task, labeled=LabeledDataset(images, labels))


def write_promoted(run_directory: Path, task: DataSplits, promoted: LabeledDataset) -> None:
    """Write the `promoted` images' paths and predicted labels to promoted.csv."""
    labels = [task.classes[label] for label in promoted.labels]
    rows = zip(promoted.inputs.names, labels, strict=True)
    write_table(run_directory / "promoted.csv", [("path", "label"), *rows])


def write_labeled_records(
    run_directory: Path, settings: Settings, full_size_task: DataSplits, labeled: LabeledDataset
) -> None:
    """Write `labeled` as FixMatch's TFRecords. `full_size_task` has the published image size."""
    split, indices = parse_split(settings.dataset), labeled.inputs.names
    original_count = len(full_size_task.labeled)
    promoted = full_size_task.pool[
        np.searchsorted(full_size_task.pool.names, indices[original_count:])
    ]
    order = np.argsort(indices, kind="stable")
    images = np.concatenate([full_size_task.labeled.inputs[:], promoted])[order]
    path = run_directory / f"{split.family}.{split.seed}@{len(labeled)}-label.tfrecord"
    records.write_records(path, records.encode_records(images, labeled.labels[order]))
    distribution = compute_class_distribution(labeled.labels, len(full_size_task.classes)).tolist()
    metadata = {"distribution": distribution, "label": indices[order].tolist()}
    write_json(path.with_suffix(".json"), metadata)
