"""Embeddings of a manifest's items, computed once and cached by content hash."""

import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from libml.backbones.encoders import Encoder
from libml.data.encoding import EncodedItems, decode_rows
from libml.data.manifest import Manifest
from libml.distributed.workers import Workers
from libml.io.progress import track_progress
from libml.io.row_file import RowFile
from libml.io.store import KeyValueCache
from libml.io.threads import map_prefetched, split_range

log = logging.getLogger(__name__)
_MAX_ROWS_IN_MEMORY = 50_000
_CHUNK_ROWS = 4096
_WRITE_INTERVAL_SECONDS = 1.0


class Embedder:
    """Concatenates the embeddings of several encoders. Safe to call from several threads.

    Each encoder has its own cache, which maps a file hash to the float32 embedding followed by the
    8-byte content hash. A content hash of 0 marks an unreadable item.

    Parameters
    ----------
    encoders : sequence of Encoder
    cache_dir : Path or None
        None disables the cache.
    workers : Workers, optional
        The processes that divide the items. Each must make the same calls, from one thread.
    """

    def __init__(
        self, encoders: Sequence[Encoder], cache_dir: Path | None, workers: Workers | None = None
    ) -> None:
        self.encoders, self._cache_dir, self._workers = encoders, cache_dir, workers or Workers()
        self.feature_widths = tuple(encoder.feature_widths for encoder in encoders)
        offsets = np.cumsum([0, *map(sum, self.feature_widths)]).tolist()
        self._columns, self.width = list(map(slice, offsets, offsets[1:])), offsets[-1]
        self._input_shape = encoders[0].input_shape

    def __call__(self, *manifests: Manifest) -> list[EncodedItems]:
        """Embed each manifest. Those passed together share a progress bar and their duplicates."""
        lookups = [self._read_cache(manifest) for manifest in manifests]
        missing_count = sum(int(is_missing.any(axis=1).sum()) for _, is_missing in lookups)
        if missing_count > 100 and self._cache_dir:
            log.info(
                "Computing embeddings for %s %ss. They take %.0f MB in %s.",
                *(f"{missing_count:,}", manifests[0].modality.modality_name),
                *(missing_count * (4 * self.width + 400) / 1e6 + 0.5, self._cache_dir),
            )
        if missing_count:
            batch_size = max(encoder.prepare_runtime() for encoder in self.encoders)
            with track_progress(
                missing_count, "encoding", manifests[0].modality.modality_name
            ) as advance:
                for index, (encoded, is_missing) in enumerate(lookups):
                    for earlier, _ in lookups[:index]:
                        advance(_copy_shared_rows(earlier, encoded, is_missing))
                    self._compute_missing(encoded, is_missing, batch_size, advance)
        for encoded, _ in lookups if self._workers.worker_count > 1 else ():
            self._gather_shards(encoded)
        return [encoded for encoded, _ in lookups]

    def load_cached(self, manifest: Manifest) -> EncodedItems:
        """Return only cached embeddings. An item that is not cached is marked as unreadable."""
        encoded, is_missing = self._read_cache(manifest)
        encoded.content_hashes[is_missing.any(axis=1)] = 0
        return encoded

    def allocate_embeddings(self, count: int) -> Any:
        """Return float32 zeros of shape (count, width): an array, or a RowFile if it is large."""
        if count >= _MAX_ROWS_IN_MEMORY and self._cache_dir:
            with suppress(OSError):
                return RowFile(self._cache_dir, (count, self.width))
        return np.zeros((count, self.width), np.float32)

    def _get_shard_mask(self, manifest: Manifest) -> np.ndarray:
        return np.arange(len(manifest)) % self._workers.worker_count == self._workers.worker_index

    def _gather_shards(self, encoded: EncodedItems) -> None:
        mask = self._get_shard_mask(encoded.manifest)
        for rows in (np.arange(len(mask))[part] for part in split_range(len(mask), _CHUNK_ROWS)):
            encoded.array[rows] = self._workers.all_reduce_sum(
                encoded.array[rows] * mask[rows, None]
            )
            encoded.content_hashes[rows] = self._workers.all_reduce_sum(
                encoded.content_hashes[rows] * mask[rows]
            )

    def _read_cache(self, manifest: Manifest) -> tuple[EncodedItems, np.ndarray]:
        """Return the cached embeddings, and a mask (items, encoders) of this worker's misses."""
        file_hashes = manifest.load_ids(self._cache_dir)
        embeddings = self.allocate_embeddings(len(manifest))
        encoded = EncodedItems(manifest, embeddings, file_hashes, np.zeros(len(manifest), np.int64))
        is_missing = np.repeat(self._get_shard_mask(manifest)[:, None], len(self.encoders), axis=1)
        stores = [self._open_store(encoder, manifest) for encoder in self.encoders]
        for part in split_range(len(manifest), _CHUNK_ROWS):
            chunk = np.zeros((part.stop - part.start, self.width), np.float32)
            for index, (store, columns) in enumerate(zip(stores, self._columns, strict=True)):
                width = columns.stop - columns.start
                for row, value in store.read_values(map(bytes, file_hashes[part])):
                    if len(value) == 4 * width + 8:
                        chunk[row, columns] = np.frombuffer(value, "<f4", width)
                        encoded.content_hashes[part.start + row] = int.from_bytes(
                            value[-8:], "little"
                        )
                        is_missing[part.start + row, index] = False
            embeddings[np.arange(part.start, part.stop)] = chunk
        return encoded, is_missing

    def _open_store(self, encoder: Encoder, manifest: Manifest) -> KeyValueCache:
        cache_key = encoder.cache_key, *self._input_shape[:1], manifest.modality.version
        name = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:24]
        return KeyValueCache(self._cache_dir and self._cache_dir / "features" / f"{name}.sqlite")

    def _compute_missing(
        self,
        encoded: EncodedItems,
        is_missing: np.ndarray,
        batch_size: int,
        advance: Callable[[int], None],
    ) -> None:
        def embed_rows(rows: np.ndarray) -> np.ndarray:
            items, content_hashes = decode_rows(encoded.manifest, rows.tolist(), self._input_shape)
            embeddings = encoded.array[rows]
            for index, encoder in enumerate(self.encoders):
                if (mask := is_missing[rows, index] & (content_hashes != 0)).any():
                    embeddings[mask, self._columns[index]] = encoder(items[mask])
            encoded.array[rows], encoded.content_hashes[rows] = embeddings, content_hashes
            return rows

        def save_rows(rows: list[int]) -> None:
            for index, store in enumerate(stores):
                if new_rows := [
                    r for r in rows if is_missing[r, index] and encoded.content_hashes[r]
                ]:
                    embeddings = encoded.array[new_rows][:, self._columns[index]].astype("<f4")
                    pairs = zip(
                        embeddings, encoded.content_hashes[new_rows].astype("<i8"), strict=True
                    )
                    values = (x.tobytes() + content_hash.tobytes() for x, content_hash in pairs)
                    store.write_values(
                        zip(map(bytes, encoded.file_hashes[new_rows]), values, strict=True)
                    )

        stores = [self._open_store(encoder, encoded.manifest) for encoder in self.encoders]
        missing_rows = np.flatnonzero(is_missing.any(axis=1))
        _, first_indices, inverse = np.unique(
            encoded.file_hashes[missing_rows], return_index=True, return_inverse=True
        )
        first_rows = missing_rows[first_indices[inverse]]  # of the same file as each missing row
        is_duplicate = first_rows != missing_rows
        duplicate_rows, source_rows = missing_rows[is_duplicate], first_rows[is_duplicate]
        unique_rows = missing_rows[~is_duplicate]
        batches = (unique_rows[part] for part in split_range(len(unique_rows), batch_size))
        unsaved_rows, saved_at = list[int](), time.monotonic()
        try:
            for rows in map_prefetched(embed_rows, batches):
                advance(len(rows))
                unsaved_rows += rows.tolist()
                if time.monotonic() - saved_at > _WRITE_INTERVAL_SECONDS:
                    save_rows(unsaved_rows)
                    unsaved_rows, saved_at = [], time.monotonic()
        finally:
            save_rows(unsaved_rows)
        for part in split_range(len(duplicate_rows), _CHUNK_ROWS):
            encoded.array[duplicate_rows[part]] = encoded.array[source_rows[part]]
        encoded.content_hashes[duplicate_rows] = encoded.content_hashes[source_rows]
        advance(len(duplicate_rows))


def _copy_shared_rows(source: EncodedItems, target: EncodedItems, is_missing: np.ndarray) -> int:
    """Copy the embeddings that `target` lacks and `source` has, and return their count.

    A text's rounding error depends on its batch, so recomputing would give it two embeddings.
    """
    readable_rows, missing_rows = source.readable_rows, np.flatnonzero(is_missing.any(axis=1))
    rows = missing_rows[
        np.isin(target.file_hashes[missing_rows], source.file_hashes[readable_rows])
    ]
    sorted_rows = readable_rows[np.argsort(source.file_hashes[readable_rows])]
    source_rows = sorted_rows[
        np.searchsorted(source.file_hashes[sorted_rows], target.file_hashes[rows])
    ]
    for part in split_range(len(rows), _CHUNK_ROWS):
        target.array[rows[part]] = source.array[source_rows[part]]
    target.content_hashes[rows], is_missing[rows] = source.content_hashes[source_rows], False
    return len(rows)
