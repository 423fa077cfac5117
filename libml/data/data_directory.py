"""A data directory in FixMatch's layout: finding its TFRecords, and building the missing ones."""

import functools
import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from libml.data import records, splits
from libml.data.benchmark_files import READERS, PublishedFiles, read_bounded
from libml.data.catalog import PROTOTYPES, Split
from libml.errors import ParameterError, UserError
from libml.io.files import hold_lock, read_json, remove_partial_files, write_atomically, write_json

log = logging.getLogger(__name__)
_STL10_FOLDS_FILENAME = "stl10_fold_indices.txt"


class DataDirectory:
    """The TFRecords of one split. Existing files are never modified.

    If `data_dir` is read-only, the files that it lacks are built under `cache_dir`.
    """

    def __init__(self, split: Split, data_dir: Path, cache_dir: Path) -> None:
        self.split, self.benchmark, self.data_dir = split, split.benchmark, data_dir
        path_hash = hashlib.sha256(bytes(data_dir.resolve())).hexdigest()[:16]
        overlay_directory = cache_dir / "data" / path_hash
        self._search_directories = (data_dir, overlay_directory)
        self._output_directory = data_dir if _is_writable(data_dir) else overlay_directory

    def ensure_part(self, part: str) -> Path:
        """Return the TFRecord of a published part: "train", "test", "extra" or "unlabeled"."""
        if family_copy := self._find_file(f"{self.split.family}-{part}.tfrecord"):
            return family_copy
        name = f"{self.benchmark.source_name}-{part}.tfrecord"
        return self._ensure_file(name, lambda path: self._convert_part(part, path))

    def ensure_unlabeled(self) -> Path:
        """Return the TFRecord of all training images. Its JSON file has the published indices."""
        if family_copy := self._find_file(f"SSL2/{self.split.family}-unlabel.tfrecord"):
            return family_copy
        name = f"SSL2/{self.benchmark.name}-unlabel.tfrecord"
        return self._ensure_file(name, self._write_unlabeled)

    def ensure_labeled(self, prototypes: Sequence[int] | None = None) -> Path:
        """Return the labeled TFRecord. `prototypes` are the published indices of a new set."""
        name = self.split.name
        if prototypes and sorted(prototypes) != sorted(PROTOTYPES.get(name, prototypes)):
            raise UserError(f"{name} is a built-in prototype set. Choose another set number.")
        path = self._ensure_file(
            f"SSL2/{name}-label.tfrecord", lambda path: self._write_labeled(path, prototypes)
        )
        if prototypes and sorted(prototypes) != read_published_indices(path, "label"):
            raise UserError(f"{path} contains other prototypes. Choose another set number.")
        return path

    def _find_file(self, name: str) -> Path | None:
        paths = (directory / name for directory in self._search_directories)
        return next(filter(records.find_shards, paths), None)

    def _ensure_file(self, name: str, build_file: Callable[[Path], None]) -> Path:
        if path := self._find_file(name):
            return path
        # One lock per file cannot deadlock: a split waits for parts, a part only for downloads.
        with hold_lock(self._output_directory / ".locks" / Path(name).name):
            if not self._find_file(name):
                build_file(self._output_directory / name)
        return self._find_file(name) or self._output_directory / name

    def _get_published_files(self) -> PublishedFiles:
        return PublishedFiles(self.benchmark.source_name, self.data_dir, self._output_directory)

    def _convert_part(self, part: str, path: Path) -> None:
        source_name, class_count = self.benchmark.source_name, len(self.benchmark.classes)

        def generate_records() -> Iterator[records.Record]:
            for images, labels in READERS[source_name](self._get_published_files(), part):
                if len(images) != len(labels) or not np.all((labels >= 0) & (labels < class_count)):
                    raise UserError(
                        f"The {part} files of {source_name} in {self.data_dir} are corrupt: their "
                        "labels do not match their images. Replace them."
                    )
                yield from records.encode_records(images, labels)

        with hold_lock(self._output_directory / ".locks" / source_name):
            remove_partial_files(self._output_directory / source_name)
            log.info("Preparing %s", path)
            records.write_records(path, generate_records())

    def _read_labeled_parts(self) -> tuple[list[Path], np.ndarray]:
        """Return the paths of the labeled parts, and their labels in published order."""
        paths = [self.ensure_part(part) for part in self.benchmark.labeled_parts]
        return paths, np.array([label for _, label in records.read_records(*paths)])

    def _write_index(self, path: Path, labels: np.ndarray, **indices: list[int]) -> None:
        distribution = splits.compute_class_distribution(labels, len(self.benchmark.classes))
        write_json(path.with_suffix(".json"), {"distribution": distribution.tolist(), **indices})

    def _write_unlabeled(self, path: Path) -> None:
        labeled_paths, labels = self._read_labeled_parts()
        unlabeled_paths = [self.ensure_part(part) for part in self.benchmark.unlabeled_parts]
        record_count = len(labels) + sum(1 for _ in records.read_records(*unlabeled_paths))
        # FixMatch interleaves the classes here. Published order is independent of the labels.
        self._write_index(path, labels, indexes=list(range(record_count)))
        _concatenate_files(labeled_paths + unlabeled_paths, path)

    def _write_labeled(self, path: Path, prototypes: Sequence[int] | None) -> None:
        split, class_names = self.split, self.benchmark.classes
        prototypes = prototypes or PROTOTYPES.get(split.name)
        if split.is_prototype_set and not prototypes:
            raise ParameterError(
                "There is no prototype set %s in %s. Build it with: "
                "prepare `dataset`=%s `prototypes`=INDEX,INDEX,...",
                split.name,
                self.data_dir,
                split.name,
            )
        paths, labels = self._read_labeled_parts()
        if prototypes:
            splits.check_prototypes(prototypes, labels, class_names)
            indices = set(prototypes)
            self._write_family_copies()
        elif self.benchmark.name == "stl10" and split.label_count == 1000:
            indices = self._read_stl10_fold()
        else:
            label_count = split.label_count or 0
            indices = set(
                splits.draw_random_split(labels, len(class_names), split.seed, label_count)
            )
        self._write_index(path, labels, label=sorted(indices))
        all_records = enumerate(records.read_records(*paths))
        records.write_records(path, (record for index, record in all_records if index in indices))

    def _read_stl10_fold(self) -> set[int]:
        def extract_folds(path: Path) -> None:
            with self._get_published_files().open_member("stl10_binary/fold_indices.txt") as file:
                content = read_bounded(file)
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)

        path = self._ensure_file(_STL10_FOLDS_FILENAME, extract_folds)
        folds = path.read_text("utf-8").strip().splitlines()
        if self.split.seed >= len(folds):
            raise UserError(f"STL-10's folds are 0 to {len(folds) - 1}, not {self.split.seed}.")
        return set(map(int, folds[self.split.seed].split()))

    def _write_family_copies(self) -> None:
        """The BOSS authors' code opens the shared files under the prototype family's name."""
        family, pool_path = self.split.family, self.ensure_unlabeled()
        if family not in ("cifar10p", "svhnp") or self._output_directory != self.data_dir:
            return
        for name, original_path in {
            f"{family}-train.tfrecord": self.ensure_part("train"),
            f"{family}-test.tfrecord": self.ensure_part("test"),
            f"SSL2/{family}-unlabel.json": pool_path.with_suffix(".json"),
            f"SSL2/{family}-unlabel.tfrecord": pool_path,
        }.items():
            if original_path.exists():
                self._ensure_file(name, functools.partial(_concatenate_files, [original_path]))


def read_published_indices(path: Path, key: str) -> list[int] | None:
    """Return the list under `key` in the JSON file of the TFRecord at `path`, if there is one."""
    index_path = path.with_suffix(".json")
    return read_json(index_path).get(key) if index_path.exists() else None


def _concatenate_files(input_paths: Sequence[Path], output_path: Path) -> None:
    with write_atomically(output_path) as temporary_path, open(temporary_path, "wb") as output_file:
        for shard in (shard for path in input_paths for shard in records.find_shards(path)):
            with open(shard, "rb") as input_file:
                shutil.copyfileobj(input_file, output_file)


def _is_writable(directory: Path) -> bool:
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    # Check the mode too: `os.access` lets root write to a directory that was made read-only.
    return os.access(ancestor, os.W_OK) and bool(ancestor.stat().st_mode & 0o222)
