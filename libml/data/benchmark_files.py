"""Readers of the benchmarks' published files. Archives are read without being extracted."""

import gzip
import math
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from libml.errors import UserError
from libml.io.download import RemoteFile, download_file

Chunks = Iterator[tuple[np.ndarray, np.ndarray]]  # images (N, H, W, C) and their labels

_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
_CIFAR_URL = "https://www.cs.toronto.edu/~kriz/"
_SVHN_URL = "http://ufldl.stanford.edu/housenumbers/"
_STL_URL = "http://ai.stanford.edu/~acoates/stl10/"
REMOTES = {
    "mnist": [
        RemoteFile(_MNIST_URL + "train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        RemoteFile(_MNIST_URL + "train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
        RemoteFile(_MNIST_URL + "t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        RemoteFile(_MNIST_URL + "t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    ],
    "fashion_mnist": [
        RemoteFile(_FASHION_URL + "train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        RemoteFile(_FASHION_URL + "train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
        RemoteFile(_FASHION_URL + "t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
        RemoteFile(_FASHION_URL + "t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
    ],
    "cifar10": [
        RemoteFile(_CIFAR_URL + "cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530")
    ],
    "cifar100": [
        RemoteFile(_CIFAR_URL + "cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8")
    ],
    "svhn": [
        RemoteFile(_SVHN_URL + "train_32x32.mat", "e26dedcc434d2e4c54c9b2d4a06d8373"),
        RemoteFile(_SVHN_URL + "test_32x32.mat", "eb5a983be6a315427106f1b164d9cef3"),
        RemoteFile(_SVHN_URL + "extra_32x32.mat", "a93ce644f1a588dc4d68dda5feec44a7"),
    ],
    "stl10": [RemoteFile(_STL_URL + "stl10_binary.tar.gz", "91f7769df0f17e558f3565bffb0c7dfb")],
}
_FASHION_FIRST_LABELS = bytes([9, 0, 0, 3, 0, 2, 7, 2])
# STL-10 decompresses to 3,130 MB. Its test images, the largest file read into memory, are 221 MB.
_MAX_ARCHIVE_BYTES, _MAX_READ_BYTES = 4 * 10**9, 300 * 10**6
CORRUPTION_ERRORS = (OSError, EOFError, ValueError, KeyError, tarfile.TarError, zlib.error)


class PublishedFiles:
    """A benchmark's files, found in `data_dir` or `data_dir/source_name`, or else downloaded."""

    def __init__(self, source_name: str, data_dir: Path, download_dir: Path) -> None:
        self.source_name = source_name
        self._directory = data_dir / source_name
        self._download_directory = download_dir / source_name
        self._search_directories = [self._directory, self._download_directory]
        # MNIST and Fashion-MNIST have the same file names, so only the content tells them apart.
        is_fashion = source_name == "fashion_mnist"
        if "mnist" not in source_name or _contains_fashion_mnist(data_dir) == is_fashion:
            self._search_directories.append(data_dir)

    @contextmanager
    def open_member(self, member: str) -> Iterator[IO[bytes]]:
        """Open `member`, extracted or in its archive. A parsing error becomes a `UserError`."""
        remotes = REMOTES[self.source_name]
        remote = next((r for r in remotes if r.name.startswith(member)), remotes[0])
        path = self.find_file(member) or self.find_file(remote.name) or self._download_file(remote)
        try:
            if path.name.endswith(".tar.gz"):
                with tarfile.open(path) as archive:
                    entries = iterate_archive(archive)
                    entry = next((e for e in entries if e.name.removeprefix("./") == member), None)
                    if not (file := entry and archive.extractfile(entry)):
                        raise KeyError(f"it has no member {member}")
                    yield file
            else:
                with _open_file(path) as file:
                    yield file
        except CORRUPTION_ERRORS as error:
            raise UserError(
                f"{path} is corrupt or incomplete ({error}). Replace it, or delete it to have it "
                "downloaded."
            ) from None

    def find_file(self, name: str) -> Path | None:
        """Return the local path of the file `name`, or None."""
        paths = (directory / name for directory in self._search_directories)
        return next(filter(Path.is_file, paths), None)

    def _download_file(self, remote: RemoteFile) -> Path:
        urls = " ".join(r.url for r in REMOTES[self.source_name] if not self.find_file(r.name))
        path = self._download_directory / remote.name
        download_file(remote, path, f"To download manually, save in {self._directory}: {urls}")
        return path


def iterate_archive(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield the entries of `archive`. Raises ValueError once they exceed the size limit."""
    for entry in archive:
        _check_size(entry.offset_data + entry.size, _MAX_ARCHIVE_BYTES)
        yield entry


def read_bounded(file: IO[bytes]) -> bytes:
    """Read `file` to its end. Raises ValueError if it exceeds the size limit."""
    content = file.read(_MAX_READ_BYTES + 1)
    _check_size(len(content), _MAX_READ_BYTES)
    return content


def _check_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise ValueError(f"decompressed, it exceeds the limit of {max_bytes // 10**6:,} MB")


def _open_file(path: Path) -> Any:
    return gzip.open(path) if path.suffix == ".gz" else open(path, "rb")


def _contains_fashion_mnist(directory: Path) -> bool:
    for path in directory.glob("train-labels-idx1-ubyte*"):
        try:
            with _open_file(path) as file:
                return file.read(16)[8:] == _FASHION_FIRST_LABELS
        except CORRUPTION_ERRORS:
            break  # `open_member` reports it
    return False


def read_digits(files: PublishedFiles, part: str) -> Chunks:
    """Read a part of scikit-learn's digits. Every fourth image is a test image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    mask = (np.arange(len(digits.target)) % 4 == 3) == (part == "test")
    yield np.rint(digits.images[mask, ..., None] * 255 / 16).astype("u1"), digits.target[mask]


def read_idx(files: PublishedFiles, part: str) -> Chunks:
    """Read a part of MNIST or Fashion-MNIST from its IDX files."""

    def read_array(name: str, header_bytes: int, item_shape: tuple[int, ...]) -> np.ndarray:
        with files.open_member(f"{'t10k' if part == 'test' else part}-{name}-ubyte") as file:
            item_count = int.from_bytes(file.read(header_bytes)[4:8], "big")
            return np.frombuffer(read_bounded(file), np.uint8).reshape(item_count, *item_shape)

    yield read_array("images-idx3", 16, (28, 28, 1)), read_array("labels-idx1", 8, ())


def read_cifar(files: PublishedFiles, part: str) -> Chunks:
    """Read a part of CIFAR-10 or CIFAR-100 from the binary version."""
    if files.source_name == "cifar100":
        members, label_bytes = [f"cifar-100-binary/{part}.bin"], 2  # coarse label, fine label
    else:
        batches = ["test_batch"] if part == "test" else [f"data_batch_{n}" for n in range(1, 6)]
        members, label_bytes = [f"cifar-10-batches-bin/{batch}.bin" for batch in batches], 1
    for member in members:
        with files.open_member(member) as file:
            rows = np.frombuffer(read_bounded(file), np.uint8).reshape(
                -1, label_bytes + 3 * 32 * 32
            )
            if not len(rows):
                raise ValueError("it is empty")
        images = rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        yield images, rows[:, label_bytes - 1]


def read_svhn(files: PublishedFiles, part: str) -> Chunks:
    """Read a part of SVHN from its MATLAB file."""
    from scipy.io import loadmat, matlab, whosmat

    with files.open_member(f"{part}_32x32.mat") as file:
        try:
            _check_size(sum(math.prod(shape) for _, shape, _ in whosmat(file)), _MAX_ARCHIVE_BYTES)
            arrays = loadmat(file)
        except (matlab.MatReadError, IndexError) as error:
            raise ValueError(error) from None
        images, labels = arrays["X"].transpose(3, 0, 1, 2), arrays["y"].ravel().astype(int) - 1
    yield images, labels


def read_stl10(files: PublishedFiles, part: str) -> Chunks:
    """Read a part of STL-10. Unlabeled images get the placeholder label 0."""
    labels = None
    if part != "unlabeled":
        with files.open_member(f"stl10_binary/{part}_y.bin") as file:
            labels = np.frombuffer(read_bounded(file), np.uint8).astype(int) - 1
    chunk_bytes = 1000 * 3 * 96 * 96  # the unlabeled file is 2,765 MB, so it is read in chunks
    with files.open_member(f"stl10_binary/{part}_X.bin") as file:
        while content := file.read(chunk_bytes) if labels is None else read_bounded(file):
            images = np.frombuffer(content, np.uint8).reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1)
            yield images, np.zeros(len(images), int) if labels is None else labels


READERS = {
    "digits": read_digits,
    "mnist": read_idx,
    "fashion_mnist": read_idx,
    "cifar10": read_cifar,
    "cifar100": read_cifar,
    "svhn": read_svhn,
    "stl10": read_stl10,
}
