"""Decoding a manifest's items into the rows of an array."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from libml.data.array_datasets import ArrayDataset
from libml.data.manifest import Manifest
from libml.data.pixel_cache import load_or_decode_pixels
from libml.errors import DecodeError
from libml.io.progress import track_progress
from libml.io.threads import map_prefetched, split_range

_DECODE_CHUNK_SIZE = 64


@dataclass(frozen=True)
class EncodedItems:
    """An array with a row for each item of a manifest, unreadable items included."""

    manifest: Manifest
    array: Any  # pixels, token ids or embeddings; indexable by row
    file_hashes: np.ndarray  # the manifest's ids, dtype V16
    content_hashes: np.ndarray  # int64 hashes of the decoded items; 0 for an unreadable one

    @property
    def readable_rows(self) -> np.ndarray:
        """The row indices of the items that could be decoded."""
        return np.flatnonzero(self.content_hashes)

    def to_dataset(self) -> ArrayDataset:
        """Return the readable items as a dataset."""
        names = np.array(self.manifest.names, dtype=object)[self.readable_rows]
        return ArrayDataset(self.array, self.readable_rows, names, self.manifest.sources)


def explain_unreadable_item(manifest: Manifest, row: int) -> str:
    """Decode the item at `row` again, and return the reason why that fails."""
    try:
        manifest.modality.decode_item(manifest.sources[row], manifest.modality.validation_shape)
    except DecodeError as error:
        return str(error)
    return "it changed while it was being read"


def decode_rows(
    manifest: Manifest, rows: Sequence[int], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Decode some items of a manifest.

    Parameters
    ----------
    manifest : Manifest
    rows : sequence of int
    shape : tuple of int
        (height, width, channels) for images, and () for texts.

    Returns
    -------
    items : ndarray of shape (len(rows), *shape)
        uint8 pixels, or strings with dtype object.
    content_hashes : ndarray of shape (len(rows),), dtype int64
        0 for an unreadable item.
    """
    items = np.zeros((len(rows), *shape), np.uint8 if shape else object)
    content_hashes = np.zeros(len(rows), np.int64)
    for index, row in enumerate(rows):
        try:
            items[index] = manifest.modality.decode_item(manifest.sources[row], shape)
        except DecodeError:
            continue
        content = items[index].data if shape else items[index].encode()
        content_hashes[index] = int.from_bytes(hashlib.sha256(content).digest()[:7]) | 1
        items[index] = manifest.modality.preprocess_item(items[index])
    return items, content_hashes


def decode_chunks(
    manifest: Manifest, shape: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the results of `decode_rows` for consecutive chunks of `manifest`."""
    chunks = (
        range(len(manifest))[chunk] for chunk in split_range(len(manifest), _DECODE_CHUNK_SIZE)
    )
    with track_progress(
        len(manifest), "decoding", manifest.modality.modality_name
    ) as advance_progress:
        for items, hashes in map_prefetched(
            lambda rows: decode_rows(manifest, rows, shape), chunks
        ):
            advance_progress(len(items))
            yield items, hashes


def encode_pixels(manifest: Manifest, shape: tuple[int, ...], cache_dir: Path) -> EncodedItems:
    """Decode every image to `shape` (height, width, channels), memory-mapped from `cache_dir`."""

    def decode_images() -> Iterator[tuple[np.ndarray, int]]:
        for pixels, content_hashes in decode_chunks(manifest, shape):
            yield from zip(pixels, content_hashes.tolist(), strict=True)

    ids = manifest.load_ids(cache_dir)
    key = (manifest.modality.version, hashlib.sha256(ids.tobytes()).hexdigest())
    pixels, content_hashes = load_or_decode_pixels(cache_dir, key, shape, decode_images, len(ids))
    return EncodedItems(manifest, pixels, ids, content_hashes)
