"""Loading a split of an image benchmark from its TFRecords."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from libml.data import records
from libml.data.array_datasets import ArrayDataset, DataSplits, LabeledDataset
from libml.data.catalog import Benchmark, Split
from libml.data.data_directory import DataDirectory, read_published_indices
from libml.data.manifest import Modality
from libml.data.pixel_cache import load_or_decode_pixels
from libml.data.splits import LongTailSplit
from libml.errors import DecodeError, UserError


def load_benchmark(
    split: Split,
    data_dir: Path,
    cache_dir: Path,
    modality: Modality,
    image_size: int,
    long_tail: LongTailSplit | None = None,
) -> DataSplits:
    """Load the labeled set, the pool and the held-out sets of `split`.

    Parameters
    ----------
    split : Split
        The benchmark, its labeled subset and its validation size.
    data_dir : Path
        Holds the published files or the TFRecords. Missing ones are downloaded or built.
    cache_dir : Path
        Holds the decoded pixels.
    modality : Modality
        Decodes the images.
    image_size : int
        The height and width to resize to.
    long_tail : LongTailSplit or None
        If set, draws the labeled set and the pool from the training images.
    """
    benchmark, directory = split.benchmark, DataDirectory(split, data_dir, cache_dir)

    def load_file(path: Path, index_key: str | None = None) -> LabeledDataset:
        return _load_tfrecord(path, index_key, benchmark, modality, image_size, cache_dir)

    labeled = load_file(directory.ensure_labeled(), "label") if split.label_count else None
    all_training = load_file(directory.ensure_unlabeled(), "indexes")
    if split.validation_size >= len(all_training):
        raise UserError(
            f"{split.validation_size} validation images leave none of {len(all_training)} to "
            "train on."
        )
    validation = all_training.select(slice(split.validation_size))
    training = all_training.select(slice(split.validation_size, None))
    # Sorting by published index makes a run independent of which code wrote the TFRecords.
    training = training.select(np.argsort(training.inputs.names))
    pool = training.inputs
    if benchmark.unlabeled_parts and (labeled is None or split.validation_size > 1):
        # Records past the train part have placeholder labels.
        train_count = sum(1 for _ in records.read_records(directory.ensure_part("train")))
        validation = validation.select(validation.inputs.names < train_count)
        training = training.select(training.inputs.names < train_count)
    if long_tail:
        labeled_rows, unlabeled_rows = long_tail.draw_indices(training.labels, benchmark.classes)
        labeled, pool = training.select(labeled_rows), training.inputs.select(unlabeled_rows)
    labeled = training if labeled is None else labeled
    _require_every_class(labeled.labels, benchmark.classes, split.name)
    held_out = {"test": load_file(directory.ensure_part("test"))}
    validation = validation.select(~np.isin(validation.inputs.names, labeled.inputs.names))
    # By FixMatch's convention, a validation size of 1 means no validation set.
    if len(validation) > 1:
        held_out["valid"] = validation
    datasets: dict[str, LabeledDataset | ArrayDataset] = {
        "labeled": labeled,
        "unlabeled": pool,
        **held_out,
    }
    fingerprint = {name: dataset.compute_digest() for name, dataset in datasets.items()}
    return DataSplits(modality, list(benchmark.classes), labeled, pool, held_out, fingerprint)


def _load_tfrecord(
    path: Path,
    index_key: str | None,
    benchmark: Benchmark,
    modality: Modality,
    image_size: int,
    cache_dir: Path,
) -> LabeledDataset:
    shape = image_size, image_size, benchmark.channel_count

    def decode_records() -> Iterator[tuple[np.ndarray, int]]:
        for index, (png, label) in enumerate(records.read_records(path)):
            if not 0 <= label < len(benchmark.classes):
                raise records.make_corruption_error(path, f"record {index} has the label {label}")
            try:
                yield modality.decode_item(png, shape), label
            except DecodeError as error:
                cause = f"record {index} is not an image ({error})"
                raise records.make_corruption_error(path, cause) from None

    stats = [shard.stat() for shard in records.find_shards(path)]
    cache_key = (str(path.resolve()), [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])
    pixels, labels = load_or_decode_pixels(cache_dir, cache_key, shape, decode_records)
    published_indices = read_published_indices(path, index_key) if index_key else None
    if published_indices is not None and len(published_indices) != len(labels):
        raise records.make_corruption_error(
            path, f"it has {len(labels)} records, but its JSON file lists {len(published_indices)}"
        )
    return LabeledDataset(ArrayDataset.from_array(pixels, published_indices), labels)


def _require_every_class(labels: np.ndarray, class_names: Sequence[str], split_name: str) -> None:
    if missing := [class_names[i] for i in np.setdiff1d(range(len(class_names)), labels)]:
        raise UserError(
            f"{split_name} has no label for class {', '.join(missing)}. Use a split or a "
            "prototype set with at least one image of every class."
        )
