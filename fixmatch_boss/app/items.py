"""The items of a project: the pool's rows, then the labeled items outside the pool."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.runs.label_store import LabelRecord, locate_records
from libml.data.hashing import ID_DTYPE
from libml.data.manifest import Manifest, RelativePaths

log = logging.getLogger(__name__)


class ItemRegistry:
    """Maps content hashes to item indices, which hold while the app runs. Thread-safe."""

    def __init__(self, pool: Manifest) -> None:
        self.pool, self._lock = pool, threading.RLock()
        self._external_sources: list[Any] = []
        self.missing_names: list[str] = []  # of labeled files that were deleted or edited
        # A large pool takes minutes to hash, so its ids are filled in as they become known.
        self.item_ids = np.zeros(len(pool), ID_DTYPE)
        self._items_by_id = defaultdict[bytes, list[int]](list)
        if not isinstance(pool.sources, RelativePaths) or pool.modality.modality_name == "text":
            self.register_ids(range(len(pool)), pool.ids)

    def __len__(self) -> int:
        return len(self.item_ids)

    def get_source(self, item: int) -> Any:
        """Return the path or the text of `item`."""
        is_in_pool = item < len(self.pool)
        return (
            self.pool.sources[item] if is_in_pool else self._external_sources[item - len(self.pool)]
        )

    def get_name(self, item: int) -> str:
        """Return the file name or row number of `item`, for display."""
        if item < len(self.pool):
            return self.pool.names[item]
        return getattr(self.get_source(item), "name", "not in the pool")

    def get_title(self, item: int) -> str:
        """Return the name of `item` as it stands in a sentence."""
        name = self.get_name(item)
        return f"row {name}" if name.isdecimal() else name

    def build_manifest(self, items: Sequence[int]) -> Manifest:
        """Return a manifest of `items`."""
        names, sources = list(map(self.get_name, items)), list(map(self.get_source, items))
        return Manifest(self.pool.modality, names, sources, cache_dir=self.pool.cache_dir)

    def get_items(self, item_id: bytes) -> list[int]:
        """Return the items that are known to have the content `item_id`: several if duplicated."""
        return self._items_by_id.get(item_id, [])

    def get_item_labels(self, records: Mapping[bytes, LabelRecord]) -> dict[int, str]:
        """Return the label of each item of `records`, duplicates included."""
        return {item: x.label for key, x in records.items() for item in self.get_items(key)}

    def register_ids(self, items: Iterable[int], item_ids: np.ndarray) -> None:
        """Record the content hashes of `items`. A zero hash marks an unreadable file."""
        with self._lock:
            for item, item_id in zip(items, item_ids.tolist(), strict=True):
                if any(item_id) and not any(bytes(self.item_ids[item])):
                    self.item_ids[item] = item_id
                    self._items_by_id[item_id].append(item)

    def _get_stored_source(self, source: Any) -> Path | str:
        """A text is stored itself, even if it came from a file."""
        return (
            self.pool.modality.decode_item(source, ())
            if self.pool.modality.modality_name == "text"
            else source
        )

    def _register_records(self, records: Sequence[LabelRecord]) -> list[LabelRecord]:
        """Give each record an item, and return them with current paths. None is ever dropped."""
        pool_rows, located = self._map_paths_to_rows() if records else {}, []
        for record, source in zip(records, locate_records(records, self.pool), strict=True):
            item_id = np.array([record.item_id], ID_DTYPE)
            if isinstance(source, Path) and (path := os.path.realpath(source)) in pool_rows:
                self.register_ids([pool_rows[path]], item_id)
            if not self.get_items(record.item_id):
                # Another image may now have a lost item's path, and must not be shown for it.
                self._external_sources.append(source or Path(f"{record.source}.gone"))
                self.item_ids = np.append(self.item_ids, np.zeros(1, ID_DTYPE))
                self.register_ids([len(self) - 1], item_id)
                if source is None:
                    self.missing_names.append(Path(record.source or "An array").name)
                    log.warning(
                        "%s, which is labeled %r, was deleted or edited. Its label is kept, and "
                        "applies again if the original returns.",
                        *(record.source, record.label),
                    )
            stored_source = self._get_stored_source(source) if source else record.source
            located.append(record._replace(source=stored_source))
        return located

    def _map_paths_to_rows(self) -> dict[str, int]:
        if not isinstance(files := self.pool.sources, RelativePaths):
            return {}
        root = os.path.realpath(files.directory)
        return {
            os.path.join(root, os.path.normpath(x)): row
            for row, x in enumerate(files.relative_paths)
        }
