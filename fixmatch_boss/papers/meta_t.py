"""Meta-T's tables. The published values are in percent."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.papers.cells import Cell, repeat_with_seeds
from libml.data.manifest import list_class_directories
from libml.io.tables import write_table
from libml.modalities.image.modality import IMAGE_MODALITY

_METHODS = ("fixmatch", "flexmatch", "meta_t")
IMAGENET_PERCENTS = (1, 10)


def list_cifar10_cells() -> Iterator[Cell]:
    """Yield the error rates on CIFAR-10."""
    published_values = {40: "11.39 4.97 4.39", 250: "5.07 4.98 4.10", 4000: "4.26 4.19 4.01"}
    return _list_error_cells("cifar10", published_values)


def list_cifar100_cells() -> Iterator[Cell]:
    """Yield the error rates on CIFAR-100."""
    published_values = {
        400: "48.85 39.94 36.17",
        2500: "28.29 26.49 25.81",
        10000: "22.60 21.90 20.74",
    }
    return _list_error_cells("cifar100", published_values)


def list_svhn_cells() -> Iterator[Cell]:
    """Yield the error rates on SVHN without its extra images."""
    return _list_error_cells("svhn_noextra", {40: "3.14 8.19 2.89", 250: "2.64 - 2.29"})


def list_stl10_cells() -> Iterator[Cell]:
    """Yield the error rates on STL-10."""
    return _list_error_cells("stl10", {1000: "5.17 5.77 3.51"})


def list_long_tail_cells() -> Iterator[Cell]:
    """Yield the balanced accuracy on long-tailed CIFAR-10."""
    for (labeled, unlabeled, imbalance), published_values in {
        (1500, 3000, 50): "79.10 82.86 83.94",
        (1500, 3000, 100): "71.50 75.47 77.80",
        (1500, 3000, 150): "68.47 70.62 73.07",
        (500, 4000, 50): "77.34 78.69 78.41",
        (500, 4000, 100): "68.45 71.80 72.40",
        (500, 4000, 150): "60.10 62.85 64.46",
    }.items():
        long_tail_flags = {
            "head_labeled": labeled,
            "head_unlabeled": unlabeled,
            "imbalance": imbalance,
        }
        for method, published in zip(_METHODS, published_values.split(), strict=True):
            runs = repeat_with_seeds(
                5,
                dataset="cifar10-0",
                **long_tail_flags,
                method=method,
                recipe=_select_recipe(method),
            )
            row = f"accuracy, N1 {labeled}, M1 {unlabeled}, imbalance {imbalance}"
            yield Cell(
                row, method, published, runs, itemgetter("balanced_accuracy"), method == "meta_t"
            )


def list_text_cells() -> Iterator[Cell]:
    """Yield the error rates on the text datasets, without UDA, which is not implemented."""
    for name, label_count, published_values in (
        ("imdb", 100, "7.59 7.80 7.48 7.20"),
        ("amazon5", 1000, "42.70 42.34 42.14 42.60"),
        ("yelp5", 1000, "39.56 39.01 39.31 38.44"),
    ):
        methods = "fixmatch", "flexmatch", "softmatch", "meta_t"
        yield from _list_error_cells(
            name, {label_count: published_values}, methods, "meta_t_text", f"{name}, "
        )


def list_imagenet_cells(imagenet_directory: Path, output_directory: Path) -> Iterator[Cell]:
    """Yield the top-1 and top-5 accuracy on ImageNet."""
    images = {
        "unlabeled": str(imagenet_directory / "train"),
        "test": str(imagenet_directory / "val"),
    }
    for (percent, method), published_values in {
        (1, "fixmatch"): "53.4 74.4",
        (1, "meta_t"): "67.7 87.9",
        (10, "fixmatch"): "70.8 89.0",
        (10, "meta_t"): "75.0 91.7",
    }.items():
        labeled = str(get_imagenet_labels_path(output_directory, percent))
        runs = repeat_with_seeds(
            1, labeled=labeled, **images, method=method, recipe="meta_t_imagenet"
        )
        row, (top1, top5) = f"{method}, {percent}% of the labels", published_values.split()
        yield Cell(row, "top-1", top1, runs, is_reference=method == "meta_t")
        yield Cell(row, "top-5", top5, runs, itemgetter("top5_accuracy"))


def get_imagenet_labels_path(output_directory: Path, percent: int) -> Path:
    """Return the path of the table that labels `percent` percent of ImageNet."""
    return output_directory / f"imagenet-{percent}-percent.csv"


def write_imagenet_labels(imagenet_directory: Path, output_directory: Path) -> None:
    """Write a seeded sample of each class. The smaller sample is a subset of the larger."""
    if all(
        get_imagenet_labels_path(output_directory, percent).exists()
        for percent in IMAGENET_PERCENTS
    ):
        return
    listing, generator = (
        list_class_directories(imagenet_directory.absolute() / "train", IMAGE_MODALITY),
        np.random.RandomState(1),
    )
    paths_by_class: dict[str, list[Path]] = {}
    for item_index in generator.permutation(len(listing)):
        paths_by_class.setdefault((listing.labels or [])[item_index], []).append(
            listing.sources[item_index]
        )
    for percent in IMAGENET_PERCENTS:
        rows = [
            (path, label)
            for label, paths in sorted(paths_by_class.items())
            for path in paths[: max(1, round(len(paths) * percent / 100))]
        ]
        write_table(get_imagenet_labels_path(output_directory, percent), [("path", "label"), *rows])


def _select_recipe(method: str) -> str:
    """Return the recipe of a published cell. The baselines are quoted from far longer runs."""
    return "meta_t_paper" if method == "meta_t" else "fixmatch_paper"


def _list_error_cells(
    name: str,
    published_values: dict[int, str],
    methods: Sequence[str] = _METHODS,
    recipe: str | None = None,
    row_prefix: str = "",
) -> Iterator[Cell]:
    def get_error_rate(result: dict[str, Any]) -> float:
        return 1 - result["accuracy"]

    for label_count, row_values in published_values.items():
        for method, published in zip(methods, row_values.split(), strict=True):
            runs = repeat_with_seeds(5, method=method, recipe=recipe or _select_recipe(method))
            runs = [{"dataset": f"{name}.{run['seed']}@{label_count}-1"} | run for run in runs]
            if published != "-":
                row = f"{row_prefix}error, {label_count} labels"
                yield Cell(row, method, published, runs, get_error_rate, method == "meta_t")
