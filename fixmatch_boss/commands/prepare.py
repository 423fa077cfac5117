"""The `prepare` command."""

import logging

from fixmatch_boss.config.paths import get_cache_directory, get_data_directory
from libml.data.catalog import DEFAULT_DATASET, Split, parse_split
from libml.distributed.runtime import start_tensorflow
from libml.errors import UserError

log = logging.getLogger(__name__)


def run_command(
    *,
    dataset: str = DEFAULT_DATASET,
    prototypes: str | None = None,
    data_dir: str | None = None,
    cache_dir: str | None = None,
) -> None:
    """Build a benchmark's TFRecords without training."""
    split = parse_split(dataset)
    if split.benchmark.modality_name == "text":
        raise UserError(f"{dataset} is read from its published files, and needs no preparing.")
    indices = None if prototypes is None else _parse_prototypes(prototypes, split)
    start_tensorflow()
    from libml.data.data_directory import DataDirectory

    directory = DataDirectory(split, get_data_directory(data_dir), get_cache_directory(cache_dir))
    labeled = [directory.ensure_labeled(indices)] if split.label_count else []
    for path in (*labeled, directory.ensure_unlabeled(), directory.ensure_part("test")):
        log.info("Ready: %s", path)


def _parse_prototypes(text: str, split: Split) -> list[int]:
    try:
        indices = [int(index) for index in text.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"--prototypes={text} must be whole numbers and commas.") from None
    if len(indices) < (class_count := len(split.benchmark.classes)):
        raise UserError(
            f"--prototypes lists {len(indices)} images for {class_count} classes, so a class has "
            "no label. List one for every class."
        )
    if not split.is_prototype_set or split.label_count != len(indices):
        expected = f"{split.benchmark.name}p.NUMBER@{len(indices)}"
        raise UserError(f"A set of {len(indices)} prototypes is named --dataset={expected}.")
    return indices
