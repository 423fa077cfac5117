"""Cached embeddings of short texts, such as class names, from an image backbone's text tower."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from libml.io.progress import track_progress
from libml.io.store import KeyValueCache
from libml.io.threads import split_range

EmbedTexts = Callable[[Sequence[str]], np.ndarray]
_BATCH_SIZE = 8


class PhraseEmbedder:
    """Embeds each text once. `load_tower` is called only on a cache miss."""

    def __init__(
        self, identity: str, width: int, load_tower: Callable[[], EmbedTexts], cache_dir: Path
    ) -> None:
        name = hashlib.sha256(identity.encode()).hexdigest()[:24]
        self._store = KeyValueCache(cache_dir / "phrases" / f"{name}.sqlite")
        self._width, self._load_tower = width, load_tower

    @cached_property
    def _tower(self) -> EmbedTexts:
        return self._load_tower()

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return float32 embeddings of shape (len(texts), width)."""
        keys = [text.encode() for text in texts]
        embeddings = np.full((len(texts), self._width), np.nan, "<f4")
        for row, value in self._store.read_values(keys):
            if len(value) == embeddings[row].nbytes:
                embeddings[row] = np.frombuffer(value, "<f4")
        missing_rows = np.flatnonzero(np.isnan(embeddings[:, 0]))
        with track_progress(len(missing_rows), "encoding class names", "text") as advance_progress:
            for rows in (
                missing_rows[part] for part in split_range(len(missing_rows), _BATCH_SIZE)
            ):
                embeddings[rows] = self._tower([texts[row] for row in rows])
                self._store.write_values((keys[row], embeddings[row].tobytes()) for row in rows)
                advance_progress(len(rows))
        return embeddings
