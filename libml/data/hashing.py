"""Item ids: truncated SHA-256 hashes of the items' content."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from libml.errors import DecodeError
from libml.io.store import KeyValueCache
from libml.io.threads import split_range

ID_BYTES = 16
ID_DTYPE = np.dtype(f"V{ID_BYTES}")
_CHUNK_SIZE = 1024
_MIN_CACHED_FILE_BYTES = 100_000  # hashing a smaller file is as fast as the cache lookup
# A file modified more recently could change again within the file system's timestamp resolution.
_MIN_CACHED_FILE_AGE_SECONDS = 3


def compute_ids(
    sources: Any, item_count: int, hash_item: Callable[[Any], bytes], cache_dir: Path | None
) -> np.ndarray:
    """Hash each source. A large file is read again only after it has changed.

    Parameters
    ----------
    sources : indexable by row
        Paths or in-memory items.
    item_count : int
        The number of sources.
    hash_item : callable
        Returns a source's digest, or raises `OSError` or `Unreadable`.
    cache_dir : Path or None
        Holds the cache of file hashes. None disables the cache.

    Returns
    -------
    ndarray of shape (item_count,), dtype V16
        All zeros for an item that cannot be read.
    """
    store = KeyValueCache(cache_dir and cache_dir / "file-hashes.sqlite")
    ids = np.zeros(item_count, ID_DTYPE)
    for chunk in split_range(item_count, _CHUNK_SIZE):
        batch = [sources[index] for index in range(item_count)[chunk]]
        keys = {row: key for row, source in enumerate(batch) if (key := _get_cache_key(source))}
        rows = list(keys)
        cached = {
            rows[i]: id_ for i, id_ in store.read_values(keys.values()) if len(id_) == ID_BYTES
        }
        computed = {
            row: _compute_id(source, hash_item)
            for row, source in enumerate(batch)
            if row not in cached
        }
        ids[chunk] = [cached.get(row) or computed[row] for row in range(len(batch))]
        if entries := [(keys[r], id_) for r, id_ in computed.items() if r in keys and any(id_)]:
            store.write_values(entries)
    return ids


def _get_cache_key(source: Any) -> bytes | None:
    """Return a key that changes whenever the file does, or None if `source` is not cacheable."""
    if not isinstance(source, Path):
        return None
    try:
        stat = source.stat()
    except OSError:
        return None
    age_seconds = time.time() - stat.st_mtime
    if stat.st_size < _MIN_CACHED_FILE_BYTES or age_seconds < _MIN_CACHED_FILE_AGE_SECONDS:
        return None
    fields = (str(source), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return hashlib.sha256(repr(fields).encode()).digest()


def _compute_id(source: Any, hash_item: Callable[[Any], bytes]) -> bytes:
    try:
        return hash_item(source)[:ID_BYTES]
    except (OSError, DecodeError):
        return bytes(ID_BYTES)
