"""A text transformer, from token ids to an embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from libml.backbones.transformer import Transformer, TransformerShape, Weights
from libml.models.ops import Ops, Tensor

_MASKED_LOGIT = -1e4  # its attention weight underflows to 0


class Tokens(NamedTuple):
    """A batch of token sequences. A row holds one text, several packed texts, or padding too."""

    ids: Tensor  # int32, (rows, length)
    positions: Tensor  # float32, (rows, length); restarts at each text
    segments: Tensor | None = None  # float32, (rows, length); attention stays within a segment
    pooling_weights: Tensor | None = None  # float32, (rows, texts per row, length)

    @classmethod
    def from_ids(cls, ops: Ops, ids: Tensor) -> "Tokens":
        """Wrap `ids` of shape (rows, length), in which each row is one unpadded text."""
        return cls(ids, ops.cumsum(ops.cast(ids, "float32") * 0.0 + 1.0, axis=1) - 1.0)


@dataclass(frozen=True)
class TextTower:
    """The architecture of a text backbone. The field names are keys of the backbone file.

    The embedding is the pooled output, then the mean token at the input of each block in
    `intermediate_layers`, each L2-normalized. Early layers encode form, and the last the topic.

    With a `chunk_size`, a text is split into chunks that each have the `special_ids` and their own
    positions. Its embedding is the mean of theirs, weighted by their token counts.
    """

    shape: TransformerShape
    max_tokens: int  # the tokenizer truncates longer texts
    pools_first_token: bool  # otherwise mean pooling
    has_relative_bias: bool
    intermediate_layers: tuple[int, ...]
    chunk_size: int | None = None  # in tokens, including `special_ids`; None reads a text at once
    special_ids: tuple[int, ...] = ()  # those that precede each chunk, then the one that ends it

    @property
    def chunk_tower(self) -> "TextTower":
        """The tower that embeds one chunk, with the same weights."""
        max_tokens = self.chunk_size or self.max_tokens
        return replace(self, max_tokens=max_tokens, chunk_size=None, special_ids=())

    @property
    def feature_widths(self) -> tuple[int, ...]:
        """The widths of the pooled output and of each intermediate feature."""
        return (self.shape.width,) * (1 + len(self.intermediate_layers))

    def compute_embeddings(
        self, ops: Ops, weights: Weights, tokens: Tokens, batch_shape: tuple[Any, Any] = (1, -1)
    ) -> Tensor:
        """Return embeddings of shape (texts, sum(feature_widths)).

        Parameters
        ----------
        ops : Ops
        weights : mapping of str to array
        tokens : Tokens
            With a `chunk_size`, each row holds one text, and segment 0 is its padding.
        batch_shape : (int, int)
            The shape of `tokens.ids`. One of the two may be -1.
        """
        if self.chunk_size:
            return self._embed_in_chunks(ops, weights, tokens, batch_shape)
        (row_count, length), width = batch_shape, self.shape.width
        bias = self._compute_attention_bias(ops, weights, tokens, row_count, length)
        network = Transformer(ops, self.shape, weights, length, row_count, bias)
        x = ops.gather_embeddings(weights["token_embed.kernel"], tokens.ids)
        x = x + ops.gather_embeddings(weights["positions"], ops.cast(tokens.positions, "int32"))
        x = ops.dropout(network.apply_norm(ops.reshape(x, (-1, width)), "norm", is_centered=False))

        def pool_tokens(x: Tensor, use_first_token: bool) -> Tensor:
            x, pooling_weights = network.unflatten_tokens(x), tokens.pooling_weights
            if pooling_weights is None:
                return ops.l2_normalize(x[:, 0] if use_first_token else ops.mean(x, axis=1))
            if use_first_token:
                is_first = ops.maximum(1.0 - tokens.positions, 0.0)
                pooling_weights = pooling_weights * ops.reshape(is_first, (row_count, 1, length))
            return ops.l2_normalize(ops.reshape(ops.matmul(pooling_weights, x), (-1, width)))

        intermediates = []
        for index in range(self.shape.depth):
            if index in self.intermediate_layers:
                intermediates.append(pool_tokens(x, use_first_token=False))
            x = network.apply_post_norm_block(x, index)
        pooled = pool_tokens(x, self.pools_first_token)
        return ops.concatenate([pooled, *intermediates], axis=1) if intermediates else pooled

    def split_into_chunks(self, ids: list[int]) -> list[list[int]]:
        """Split the tokenizer's `ids` for one text into the inputs of `chunk_tower`."""
        if not self.chunk_size or len(ids) <= self.chunk_size:
            return [ids]
        *prefix_ids, end_id = self.special_ids
        content, capacity = ids[len(prefix_ids) : -1], self.chunk_size - len(self.special_ids)
        starts = range(0, len(content), capacity)
        return [[*prefix_ids, *content[start : start + capacity], end_id] for start in starts]

    def average_chunks(self, ops: Ops, embeddings: Tensor, token_counts: Tensor) -> Tensor:
        """Return the weighted mean of each text's chunks, of shape (texts, sum(feature_widths)).

        Parameters
        ----------
        ops : Ops
        embeddings : Tensor of shape (texts, chunks, sum(feature_widths))
        token_counts : float32 Tensor of shape (texts, 1, chunks)
        """
        features = ops.reshape(ops.matmul(token_counts, embeddings), (-1, self.shape.width))
        return ops.reshape(ops.l2_normalize(features), (-1, sum(self.feature_widths)))

    def _embed_in_chunks(
        self, ops: Ops, weights: Weights, tokens: Tokens, batch_shape: tuple[Any, Any]
    ) -> Tensor:
        """Compute the chunks of `split_into_chunks` inside the graph, as segments of one row.

        A graph cannot insert tokens where the length requires. So the special tokens of every
        possible chunk boundary are appended, and those beyond the last chunk are masked.
        """
        assert self.chunk_size
        prefix_length = len(self.special_ids) - 1
        capacity = self.chunk_size - len(self.special_ids)
        chunk_count = -(-(self.max_tokens - len(self.special_ids)) // capacity)

        def find_chunk(token_index: Tensor) -> Tensor:
            quotient = ops.maximum(token_index - (prefix_length - 0.5), 0.0) / float(capacity)
            return ops.cast(ops.cast(quotient, "int32"), "float32")

        def is_zero(integers: Tensor) -> Tensor:
            return ops.maximum(1.0 - ops.square(integers), 0.0)

        mask = tokens.positions * 0.0 + 1.0 if tokens.segments is None else tokens.segments
        last_chunk = find_chunk(ops.sum(mask, axis=1, keepdims=True) - 2.0)
        chunks = last_chunk - ops.maximum(last_chunk - find_chunk(tokens.positions), 0.0)
        positions = (tokens.positions - chunks * float(capacity)) * mask

        # Boundary b is the prefix of chunk b, and the end token of chunk b - 1.
        boundaries = np.repeat(np.arange(1.0, chunk_count), len(self.special_ids))
        boundary_ids = np.tile(self.special_ids, chunk_count - 1)
        boundary_positions = np.tile([*range(prefix_length), self.chunk_size - 1], chunk_count - 1)
        boundary_chunks = boundaries - (boundary_positions == self.chunk_size - 1)

        def repeat_for_rows(values: np.ndarray) -> Tensor:
            return last_chunk * 0.0 + values[None].astype(np.float32)

        def append_boundaries(text_values: Tensor, boundary_values: Tensor) -> Tensor:
            return ops.concatenate([text_values, boundary_values], axis=1)

        is_used = is_zero(ops.maximum(repeat_for_rows(boundaries) - last_chunk, 0.0))
        segments = append_boundaries(  # chunk c is segment c + 1
            (chunks + 1.0) * mask, repeat_for_rows(boundary_chunks + 1) * is_used
        )
        chunk_segments = repeat_for_rows(np.arange(1, chunk_count + 1))
        is_member = is_zero(ops.expand_dims(segments, 1) - ops.expand_dims(chunk_segments, 2))
        ids = append_boundaries(ops.cast(tokens.ids, "float32"), repeat_for_rows(boundary_ids))
        positions = append_boundaries(positions, repeat_for_rows(boundary_positions))
        row_count, length = batch_shape
        embeddings = self.chunk_tower.compute_embeddings(
            ops,
            weights,
            Tokens(ops.cast(ids, "int32"), positions, segments, is_member),
            (-1, length + len(boundaries)) if row_count == -1 else (row_count, -1),
        )
        embeddings = ops.reshape(embeddings, (-1, chunk_count, sum(self.feature_widths)))
        return self.average_chunks(ops, embeddings, ops.expand_dims(ops.sum(is_member, axis=2), 1))

    def _compute_attention_bias(
        self, ops: Ops, weights: Weights, tokens: Tokens, row_count: Any, length: Any
    ) -> Tensor | None:
        """Return the sum of the relative position bias and the segment mask, where they apply."""

        def subtract_pairwise(values: Tensor) -> Tensor:
            """Return the key's value minus the query's, with shape (rows, queries, keys)."""
            key_values = ops.reshape(values, (row_count, 1, length))
            return key_values - ops.reshape(values, (row_count, length, 1))

        bias = None
        if self.has_relative_bias:
            ids = ops.cast(subtract_pairwise(tokens.positions) + float(self.max_tokens), "int32")
            bias = ops.transpose(ops.gather_embeddings(weights["rel_pos_bias"], ids), (0, 3, 1, 2))
        if tokens.segments is None:
            return bias
        mask = ops.expand_dims(ops.square(subtract_pairwise(tokens.segments)) * _MASKED_LOGIT, 1)
        return mask if bias is None else bias + mask


def pack_sequences(sequences: Sequence[Any]) -> Tokens:
    """Pack `sequences` of token ids into one row, so that no computation is spent on padding."""
    lengths = np.array(list(map(len, sequences)))
    segments = np.repeat(np.arange(len(sequences)), lengths)
    positions = np.arange(len(segments)) - (np.cumsum(lengths) - lengths)[segments]
    pooling_weights = (segments == np.arange(len(sequences))[:, None]) / lengths[:, None]
    floats = (x[None].astype(np.float32) for x in (positions, segments, pooling_weights))
    return Tokens(np.concatenate(sequences, dtype=np.int32)[None], *floats)
