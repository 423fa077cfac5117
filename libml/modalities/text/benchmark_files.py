"""Readers of IMDb (Maas et al., 2011), and of Amazon-5 and Yelp-5 (Zhang et al., 2015)."""

import csv
import io
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from libml.data.benchmark_files import CORRUPTION_ERRORS, iterate_archive, read_bounded
from libml.data.catalog import STAR_CLASSES, Split
from libml.data.manifest import Manifest
from libml.data.splits import draw_random_split
from libml.data.user_data import UserInputs, encode_labels
from libml.errors import UserError
from libml.io.download import RemoteFile, download_file
from libml.modalities.text.modality import TextModality

Examples = list[tuple[str, str]]  # (text, label)
_DIRECTORY_NAMES = {
    "imdb": "aclImdb",
    "amazon5": "amazon_review_full_csv",
    "yelp5": "yelp_review_full_csv",
}
_IMDB_REMOTE = RemoteFile(
    "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz",
    "7c2ac02c03563afcf9b574c7e56c153a",
)
# The subset sizes of the USB benchmark, whose protocol Meta-T follows.
_MAX_EXAMPLES_PER_CLASS = {"train": 50_000, "test": 13_000}


def list_benchmark(split: Split, data_dir: Path, cache_dir: Path) -> UserInputs:
    """List a text benchmark. The pool is the training texts after the first `validation_size`."""
    name, class_names = split.benchmark.name, list(split.benchmark.classes)
    modality, path = TextModality(), _find_or_download(name, data_dir, cache_dir)
    try:
        parts = _read_imdb(path) if name == "imdb" else _read_star_reviews(path)
    except (*CORRUPTION_ERRORS, csv.Error, IndexError) as error:
        raise UserError(f"{path} is corrupt or incomplete ({error}). Replace it.") from None

    def build_manifest(examples: Examples, start: int = 0) -> Manifest:
        if {label for _, label in examples} != set(class_names):
            raise UserError(f"{path} lacks a class, or some of its files. Replace it.")
        texts, labels = map(list, zip(*examples[start:], strict=True))
        return Manifest(modality, list(map(str, range(start, len(examples)))), texts, labels)

    if split.validation_size >= len(parts["train"]) > 0:
        raise UserError(f"{split.validation_size} validation texts leave none to train on.")
    training = labeled = build_manifest(parts["train"], split.validation_size)
    if split.label_count:
        labels = encode_labels(training, class_names)
        labeled = training.select(
            draw_random_split(labels, len(class_names), split.seed, split.label_count)
        )
    pool = Manifest(modality, training.names, training.sources)
    return UserInputs(class_names, labeled, pool, build_manifest(parts["test"]))


def _find_or_download(name: str, data_dir: Path, cache_dir: Path) -> Path:
    directory_name = _DIRECTORY_NAMES[name]
    archive_name = _IMDB_REMOTE.name if name == "imdb" else f"{directory_name}.tar.gz"
    for directory in (data_dir / name, data_dir, cache_dir):
        for filename in (directory_name, archive_name, f"{directory_name}.tgz"):
            if (directory / filename).exists():
                return directory / filename
    if name != "imdb":
        raise UserError(
            f"Put Zhang et al.'s {archive_name} in {data_dir}. It cannot be downloaded."
        )
    advice = f"To download manually, save {_IMDB_REMOTE.url} in {data_dir}."
    download_file(_IMDB_REMOTE, cache_dir / archive_name, advice)
    return cache_dir / archive_name


def _open_matching_files(root: Path, pattern: str) -> Iterator[tuple[re.Match[str], IO[bytes]]]:
    """Yield the files of a directory or an archive whose paths end with the regex `pattern`."""
    regex = re.compile(rf"(?:^|/){pattern}$")
    if root.is_dir():
        for path in root.rglob("*"):
            if match := regex.search(path.as_posix()):
                with open(path, "rb") as file:
                    yield match, file
        return
    with tarfile.open(root) as archive:
        for entry in iterate_archive(archive):
            if (match := regex.search(entry.name)) and (member := archive.extractfile(entry)):
                yield match, member


def _read_imdb(path: Path) -> dict[str, Examples]:
    parts: dict[str, dict[tuple[int, str], str]] = {"train": {}, "test": {}}
    for match, file in _open_matching_files(path, r"(train|test)/(neg|pos)/(\d+)_\d+\.txt"):
        label = "negative" if match[2] == "neg" else "positive"
        parts[match[1]][int(match[3]), label] = read_bounded(file).decode().replace("<br />", " ")
    return {
        part: [(text, label) for (_, label), text in sorted(texts.items())]
        for part, texts in parts.items()
    }


def _read_star_reviews(path: Path) -> dict[str, Examples]:
    """Read CSV rows of a rating, an optional title and a review, whose line breaks are escaped."""
    parts: dict[str, Examples] = {"train": [], "test": []}
    for match, file in _open_matching_files(path, r"(train|test)\.csv"):
        part, counts = match[1], Counter[str]()
        for rating, *fields in csv.reader(io.TextIOWrapper(file, "utf-8", newline="")):
            counts[rating] += 1
            if counts[rating] <= _MAX_EXAMPLES_PER_CLASS[part]:
                text = " ".join(fields).replace("\\n", " ")
                parts[part].append((text, STAR_CLASSES[int(rating) - 1]))
    return parts
