"""Encoding the items of a training request into data splits."""

import dataclasses
import logging
from collections.abc import Collection

from fixmatch_boss.config.class_names import parse_descriptions
from fixmatch_boss.config.prior import parse_prior
from fixmatch_boss.config.settings import EmbeddingSettings
from fixmatch_boss.inference.predictor import report_unsupported_texts
from fixmatch_boss.pipelines.backbones import Backbones
from fixmatch_boss.pipelines.request import TrainRequest
from fixmatch_boss.reporting.formatting import format_class_values
from libml.data import user_data
from libml.data.array_datasets import ArrayDataset, DataSplits, LabeledDataset
from libml.data.catalog import parse_split
from libml.data.manifest import Manifest
from libml.data.splits import LongTailSplit
from libml.distributed.runtime import start_tensorflow
from libml.modalities.image.modality import IMAGE_MODALITY
from libml.modalities.text.benchmark_files import list_benchmark
from libml.modalities.text.modality import report_truncated_texts

log = logging.getLogger(__name__)


def load_splits(
    request: TrainRequest, encode: user_data.EncodeFunction, backbones: Backbones
) -> DataSplits:
    """Load the data of a `request` for pretrained `backbones`, in the form that `encode` gives."""
    settings = request.settings
    assert isinstance(settings, EmbeddingSettings)
    if request.user_data:
        named_classes = parse_descriptions(settings.class_names)
        splits = load_user_splits(request, encode, settings.ignore_class, named_classes)
    elif settings.modality == "text":
        inputs = list_benchmark(parse_split(settings.dataset), request.data_dir, request.cache_dir)
        _check_prior(request, inputs.classes)
        splits = user_data.load_user_data(inputs, encode)
    else:
        return reencode_splits(load_benchmark_splits(request), encode)
    if backbones.tokenizers:
        pool = _build_manifest(splits, splits.pool)
        splits.result_counts["texts_cut"] = report_truncated_texts(backbones.tokenizers, pool)
        splits.unsupported_rows.extend(
            report_unsupported_texts(backbones.tokenizers, pool).tolist()
        )
    return splits


def reencode_splits(splits: DataSplits, encode: user_data.EncodeFunction) -> DataSplits:
    """Return `splits` with the same items in another form, such as embeddings for pixels."""
    labeled_sets = splits.labeled, *splits.held_out.values()
    ignored = splits.ignored or splits.pool.select(slice(0))
    datasets = splits.pool, ignored, *(labeled_set.inputs for labeled_set in labeled_sets)
    encoded = encode(*(_build_manifest(splits, dataset) for dataset in datasets))
    pool, ignored, *labeled_items = (
        dataclasses.replace(new.to_dataset(), names=old.names)
        for old, new in zip(datasets, encoded, strict=True)
    )
    labeled, *held_out_sets = (
        LabeledDataset(items, old.labels)
        for old, items in zip(labeled_sets, labeled_items, strict=True)
    )
    held_out = dict(zip(splits.held_out, held_out_sets, strict=True))
    return dataclasses.replace(
        splits, labeled=labeled, pool=pool, ignored=ignored, held_out=held_out
    )


def load_user_splits(
    request: TrainRequest,
    encode: user_data.EncodeFunction,
    ignore_class: str | None = None,
    named_classes: Collection[str] = (),
) -> DataSplits:
    """Validate and `encode` the user's data. `named_classes` need no label."""
    data = request.user_data
    assert data
    inputs = user_data.check_inputs(
        data.pool.modality, data.labeled, data.pool, data.test, ignore_class, named_classes
    )
    _check_prior(request, inputs.classes)
    return user_data.load_user_data(inputs, encode)


def load_benchmark_splits(request: TrainRequest, image_size: int | None = None) -> DataSplits:
    """Load the image benchmark of `request`, by default at its published `image_size`."""
    settings, long_tail = request.settings, None
    split = parse_split(settings.dataset)
    _check_prior(request, list(split.benchmark.classes))
    if settings.imbalance:
        long_tail = LongTailSplit(
            settings.imbalance, settings.head_labeled, settings.head_unlabeled, settings.seed
        )
    start_tensorflow()
    from libml.data.benchmark import load_benchmark

    image_size = image_size or split.benchmark.image_size
    return load_benchmark(
        split, request.data_dir, request.cache_dir, IMAGE_MODALITY, image_size, long_tail
    )


def _build_manifest(splits: DataSplits, items: ArrayDataset) -> Manifest:
    sources = list(map(items.get_source, range(len(items))))
    return Manifest(splits.modality, items.names.tolist(), sources)


def _check_prior(request: TrainRequest, classes: list[str]) -> None:
    if request.settings.class_prior:
        prior = dict(zip(classes, parse_prior(request.settings.class_prior, classes), strict=True))
        log.info("Class prior: %s", format_class_values(prior, "{:.1%}"))
