"""Weak and strong views of texts. All randomness is a function of (seed, step, batch index).

Inputs are token ids of shape (texts, backbones, max_tokens). The weak view is the unchanged text.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from libml.augment.interface import View
from libml.backbones.tokenizer import PADDING_ID, Tokenizer
from libml.data.batches import Batch, BatchPart

# Per word. Each equals the masking rate of BERT's pretraining.
_DROP_PROBABILITY, _MASK_PROBABILITY = 0.15, 0.15
_LABELED, _WEAK, _STRONG, _PROBE = _RANDOM_STREAMS = range(4)


class TextViews:
    """Implements `Views` for texts.

    Parameters
    ----------
    tokenizers : sequence of Tokenizer
        One per backbone.
    paraphrases : ndarray of shape (pool_size, backbones, max_tokens), or None
        Token ids that replace the strong view. A row of padding means no paraphrase.
    batch_sizes : (int, int)
        The global labeled and unlabeled batch sizes.
    seed : int
    weak_dropout : bool
        Whether the network applies dropout to the pool's weak view.
    """

    has_bin_weights = False

    def __init__(
        self,
        tokenizers: Sequence[Tokenizer],
        paraphrases: np.ndarray | None,
        batch_sizes: tuple[int, int],
        seed: int,
        weak_dropout: bool,
    ) -> None:
        self._tokenizers, self._seed = tokenizers, seed
        self._batch_size, self._unlabeled_batch_size = batch_sizes
        self._word_starts = [
            tf.constant(tokenizer.get_word_start_mask()) for tokenizer in tokenizers
        ]
        self._paraphrases = None if paraphrases is None else tf.constant(paraphrases)
        self._weak_dropout = weak_dropout
        self.augment_probe = tf.function(self._make_probe_view, autograph=False)
        self.augment_batch = tf.function(self._make_views, autograph=False)

    def create_bin_weights(self) -> tf.Tensor:
        """Return a placeholder, since text augmentation has no learned state."""
        return tf.zeros([1])

    def _make_views(
        self, step: tf.Tensor, bin_weights: Any, batch: Batch
    ) -> tuple[View, View, View]:
        labeled = View(batch.labeled.inputs, self._draw_noise(batch.labeled, step, _LABELED, 1))
        if not self._unlabeled_batch_size:
            empty = View(labeled.images[:0], labeled.noise[:0])
            return labeled, empty, empty
        unlabeled = batch.unlabeled
        weak_noise = self._draw_noise(unlabeled, step, _WEAK, int(self._weak_dropout))
        strong = self._make_strong_view(unlabeled, step, _STRONG)
        if self._paraphrases is not None:
            paraphrases = tf.gather(self._paraphrases, unlabeled.indices)
            is_missing = paraphrases[:, :, :1] == PADDING_ID
            strong = View(tf.where(is_missing, strong.images, paraphrases), strong.noise)
        return labeled, View(unlabeled.inputs, weak_noise), strong

    def _make_probe_view(self, step: tf.Tensor, labeled: BatchPart) -> tuple[View, None, None]:
        return self._make_strong_view(labeled, step, _PROBE), None, None

    def _make_strong_view(self, part: BatchPart, step: tf.Tensor, stream: int) -> View:
        noise = self._draw_noise(part, step, stream, 1 + part.inputs.shape[2])
        backbones = zip(
            tf.unstack(part.inputs, axis=1), self._tokenizers, self._word_starts, strict=True
        )
        token_ids = [corrupt_words(*arguments, noise[:, 1:]) for arguments in backbones]
        return View(tf.stack(token_ids, 1), noise[:, :1])

    def _draw_noise(self, part: BatchPart, step: tf.Tensor, stream: int, width: int) -> tf.Tensor:
        row_count = self._unlabeled_batch_size if stream in (_WEAK, _STRONG) else self._batch_size
        seed = tf.stack([self._seed, step * len(_RANDOM_STREAMS) + stream])
        noise = tf.random.stateless_uniform([row_count, width], seed, alg="philox")
        return tf.gather(noise, part.batch_indices % row_count)


def corrupt_words(
    token_ids: tf.Tensor, tokenizer: Tokenizer, is_word_start: tf.Tensor, noise: tf.Tensor
) -> tf.Tensor:
    """Drop or mask whole words, and keep the special tokens at both ends.

    Parameters
    ----------
    token_ids : int tensor of shape (n, max_tokens)
    tokenizer : Tokenizer
    is_word_start : bool tensor of shape (vocabulary_size,)
    noise : float tensor of shape (n, max_tokens)
        Uniform in [0, 1), indexed by word.

    Returns
    -------
    int tensor of shape (n, max_tokens)
        With all padding at the end.
    """
    max_tokens = token_ids.shape[1]
    token_indices = tf.range(max_tokens)
    lengths = tf.reduce_sum(tf.cast(token_ids != PADDING_ID, tf.int32), 1)
    starts_word = tf.gather(is_word_start, tf.maximum(token_ids, 0))
    word_indices = tf.cumsum(tf.cast(starts_word, tf.int32), axis=1)
    token_noise = tf.gather(noise, tf.minimum(word_indices, max_tokens - 1), batch_dims=1)
    is_content = (token_indices >= tokenizer.prefix_length) & (token_indices < lengths[:, None] - 1)
    token_noise = tf.where(is_content, token_noise, 1.0)
    if (mask_id := tokenizer.get_mask_id()) is not None:
        token_ids = tf.where(
            token_noise < _DROP_PROBABILITY + _MASK_PROBABILITY, mask_id, token_ids
        )
    token_ids = tf.where(token_noise < _DROP_PROBABILITY, PADDING_ID, token_ids)
    padding_last = tf.argsort(
        token_indices + max_tokens * tf.cast(token_ids == PADDING_ID, tf.int32)
    )
    return tf.gather(token_ids, padding_last, batch_dims=1)
