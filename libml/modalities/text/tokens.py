"""Encoding texts as token ids, with shape (texts, backbones, max_tokens)."""

import logging
from collections.abc import Sequence

import numpy as np

from libml.backbones.tokenizer import PADDING_ID, Tokenizer
from libml.data.array_datasets import DataSplits
from libml.data.encoding import EncodedItems, decode_chunks
from libml.data.manifest import Manifest
from libml.errors import ParameterError
from libml.modalities.text.tables import make_column_error

log = logging.getLogger(__name__)


def encode_tokens(manifest: Manifest, tokenizers: Sequence[Tokenizer]) -> EncodedItems:
    """Tokenize each text with each of `tokenizers`. An unreadable text's row is all padding."""
    max_length = max(tokenizer.max_tokens for tokenizer in tokenizers)
    token_ids = np.full((len(manifest), len(tokenizers), max_length), PADDING_ID, np.int32)
    content_hashes, start = np.zeros(len(manifest), np.int64), 0
    for texts, chunk_hashes in decode_chunks(manifest, ()):
        is_readable = chunk_hashes != 0
        rows = start + np.flatnonzero(is_readable)
        content_hashes[rows] = chunk_hashes[is_readable]
        for index, tokenizer in enumerate(tokenizers):
            token_ids[rows, index, : tokenizer.max_tokens] = tokenizer.encode_padded(
                texts[is_readable]
            )
        start += len(texts)
    return EncodedItems(manifest, token_ids, manifest.ids, content_hashes)


def encode_paraphrases(
    splits: DataSplits, paraphrase_column: str | None, tokenizers: Sequence[Tokenizer]
) -> np.ndarray | None:
    """Tokenize the paraphrase of each pool text.

    Parameters
    ----------
    splits : DataSplits
    paraphrase_column : str or None
        A column of the pool's table. None uses the column `paraphrase` if it exists.
    tokenizers : sequence of Tokenizer

    Returns
    -------
    ndarray of shape (len(splits.pool), len(tokenizers), max_tokens), or None
        A row is all padding where the text has no paraphrase.
    """
    table = splits.pool_table
    if (
        not table
        or (column_index := table.find_column([paraphrase_column or "paraphrase"])) is None
    ):
        if paraphrase_column and table:
            raise make_column_error(table, "paraphrase")
        if paraphrase_column:
            raise ParameterError("`paraphrase_column` needs a table as `unlabeled`.")
        return None
    texts = [table.rows[row][column_index] for row in splits.pool.rows]
    log.info("%s texts have a paraphrase as their strong view.", f"{sum(map(bool, texts)):,}")
    return encode_tokens(Manifest(splits.modality, texts, texts), tokenizers).array
