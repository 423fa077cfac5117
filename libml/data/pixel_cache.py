"""A memory-mapped cache of decoded images, so that memory use does not grow with the pool."""

import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from libml.errors import ParameterError
from libml.io.files import hold_lock, remove_partial_files, write_atomically

log = logging.getLogger(__name__)
_TAG_BYTES = 8


def load_or_decode_pixels(
    cache_dir: Path,
    key: object,
    shape: tuple[int, ...],
    decode_images: Callable[[], Iterable[tuple[np.ndarray, int]]],
    image_count: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cached images, calling `decode_images` only on a cache miss.

    Parameters
    ----------
    cache_dir : Path
    key : object
        Its `repr` and `shape` identify the cache entry.
    shape : (height, width, channels)
    decode_images : callable
        Yields each uint8 image with an integer tag, such as its label or its hash.
    image_count : int
        The expected number of images, for the disk space check. 0 if unknown.

    Returns
    -------
    pixels : read-only ndarray of shape (n, *shape), dtype uint8
    tags : ndarray of shape (n,), dtype int64
    """
    directory = cache_dir / "pixels" / hashlib.sha256(repr((key, shape)).encode()).hexdigest()[:32]
    pixels_path, tags_path = directory / "pixels.u8", directory / "tags.i64"

    def is_complete() -> bool:
        if not (pixels_path.exists() and tags_path.exists()):
            return False
        return pixels_path.stat().st_size * _TAG_BYTES == tags_path.stat().st_size * math.prod(
            shape
        )

    if not is_complete():
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ParameterError(
                "The cache %s is not writable (%s). Choose another `cache_dir`.",
                cache_dir,
                error.strerror,
            ) from None
        with hold_lock(directory / ".lock"):
            if not is_complete():
                remove_partial_files(directory)
                _require_disk_space(directory, image_count, shape)
                with (
                    write_atomically(tags_path) as temporary_tags_path,
                    write_atomically(pixels_path) as temporary_pixels_path,
                    open(temporary_tags_path, "wb") as tags_file,
                    open(temporary_pixels_path, "wb") as pixels_file,
                ):
                    for image, tag in decode_images():
                        pixels_file.write(image.tobytes())
                        tags_file.write(tag.to_bytes(_TAG_BYTES, "little", signed=True))
    tags = np.fromfile(tags_path, "<i8")
    if not len(tags):
        return np.empty((0, *shape), np.uint8), tags
    return np.memmap(pixels_path, np.uint8, "r", shape=(len(tags), *shape)), tags


def _require_disk_space(directory: Path, image_count: int, shape: tuple[int, ...]) -> None:
    required_mb = image_count * math.prod(shape) / 1e6
    free_mb = shutil.disk_usage(directory).free / 1e6
    if required_mb > free_mb:
        raise ParameterError(
            "The decoded images need %s MB, and %s has %s MB free. Choose another `cache_dir`, or "
            "a smaller `image_size`.",
            f"{required_mb:,.0f}",
            directory,
            f"{free_mb:,.0f}",
        )
    if image_count > 100:
        log.info(
            "Decoding %s images, resized uncropped to %d x %d pixels. They take %.0f MB in %s.",
            *(f"{image_count:,}", *shape[:2], required_mb + 0.5, directory.parent),
        )
