"""The encoder of texts: it tokenizes, splits into chunks, and averages the chunks' embeddings."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from libml.backbones.backbone import Backbone
from libml.backbones.text import TextTower, Tokens, pack_sequences
from libml.backbones.tokenizer import PADDING_ID, pad_sequences
from libml.io.threads import split_range
from libml.models.ops import NUMPY

_MAX_PACKED_TOKENS = 96  # fewer underuse the dense layers; more waste attention on masked pairs


class TextEncoder:
    """An `Encoder` of texts.

    Parameters
    ----------
    backbone : Backbone
    chunk_encoder : Encoder
        Runs `backbone.tower.chunk_tower` on padded token ids of shape (chunks, max_tokens).
    """

    input_shape: tuple[int, ...] = ()

    def __init__(self, backbone: Backbone, chunk_encoder: Any) -> None:
        assert isinstance(backbone.tower, TextTower)
        self._backbone, self._tower, self._chunk_encoder = backbone, backbone.tower, chunk_encoder
        self.cache_key, self.feature_widths = chunk_encoder.cache_key, chunk_encoder.feature_widths

    def prepare_runtime(self) -> int:
        self._tokenizer = self._backbone.tokenizer
        self._batch_size: int = self._chunk_encoder.prepare_runtime()
        return self._batch_size

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        chunks_by_text = [self._tower.split_into_chunks(self._tokenizer(text)) for text in batch]
        chunks = [chunk for text_chunks in chunks_by_text for chunk in text_chunks]
        token_ids = pad_sequences(chunks, self._tower.chunk_tower.max_tokens)
        batch_slices = split_range(len(chunks), self._batch_size)
        chunk_embeddings = np.concatenate([self._chunk_encoder(token_ids[x]) for x in batch_slices])
        chunk_counts = np.array(list(map(len, chunks_by_text)))
        starts = np.cumsum(chunk_counts) - chunk_counts
        embeddings = chunk_embeddings[starts]
        for row in np.flatnonzero(chunk_counts > 1):
            token_counts = np.array([[list(map(len, chunks_by_text[row]))]], np.float32)
            parts = chunk_embeddings[None, starts[row] : starts[row] + chunk_counts[row]]
            embeddings[row] = self._tower.average_chunks(NUMPY, parts, token_counts)[0]
        return embeddings


def pack_rows(token_ids: np.ndarray) -> Iterator[Tokens]:
    """Pack consecutive short rows of the padded `token_ids` together. A long row stays alone."""
    sequences: list[np.ndarray] = []
    for ids in (row[row != PADDING_ID] for row in token_ids):
        if sequences and sum(map(len, sequences)) + len(ids) > _MAX_PACKED_TOKENS:
            yield pack_sequences(sequences)
            sequences = []
        sequences.append(ids)
    yield pack_sequences(sequences)
