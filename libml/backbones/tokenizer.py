"""A backbone's tokenizer. Its JSON defines it completely, and is stored with runs and exports."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from libml.errors import UserError

PADDING_ID = -1
_MIN_MULTILINGUAL_VOCABULARY = 100_000  # English vocabularies have 30,000 to 50,000 tokens
_ENGLISH_PROBE = "the weather was terrible yesterday although everybody arrived"
_MAX_CHARACTERS_PER_TOKEN = 32  # bounds the part of a very long text that is tokenized


def configure_tokenizer(path: Path, max_tokens: int, prefix: str) -> str:
    """Return the tokenizer JSON at `path`, set to add `prefix`, to truncate and not to pad.

    The JSON is edited directly, to keep its format version: `tokenizers` 1.x would write version
    2.0, which 0.x cannot load.
    """
    try:
        content = path.read_text(encoding="utf-8")
        tokenizer, fields = tokenizers.Tokenizer.from_str(content), json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is corrupt ({error}). Download it again.") from None
    fields["padding"] = None
    fields["truncation"] = {
        "direction": "Right",
        "max_length": max_tokens,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    if prefix:
        tokenizer.padding = tokenizer.truncation = None
        *prefix_ids, end_id = tokenizer.compile().encode(prefix).ids
        if fields.get("version", "1.0") != "1.0":
            template: list[dict] = [{"ids": prefix_ids}, {"seq": "A"}, {"ids": [end_id]}]
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template)
            fields["post_processor"] = json.loads(tokenizer.to_str())["post_processor"]
        else:
            vocabulary = tokenizer.compile().get_vocab()
            fields["post_processor"] = _create_version_1_template(prefix_ids, end_id, vocabulary)
    return json.dumps(fields, ensure_ascii=False)


def _create_version_1_template(
    prefix_ids: list[int], end_id: int, vocabulary: dict[str, int]
) -> dict[str, Any]:
    """Return a post-processor that puts `prefix_ids` before a text and `end_id` after it."""
    pieces = {token_id: piece for piece, token_id in vocabulary.items()}
    special_ids = {"prefix": prefix_ids, "end": [end_id]}
    start, end = ({"SpecialToken": {"id": name, "type_id": 0}} for name in special_ids)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first, end],
        "pair": [start, first, end, second, end],
        "special_tokens": {
            name: {"id": name, "ids": ids, "tokens": [pieces[token_id] for token_id in ids]}
            for name, ids in special_ids.items()
        },
    }


def pad_sequences(sequences: Sequence[list[int]], length: int) -> np.ndarray:
    """Return int32 ids of shape (len(sequences), length), right-padded with PADDING_ID."""
    rows = np.full((len(sequences), length), PADDING_ID, np.int32)
    for row, ids in zip(rows, sequences, strict=True):
        row[: len(ids)] = ids
    return rows


class Tokenizer:
    """Maps a text to at most `max_tokens` ids. `content` is JSON from `configure_tokenizer`."""

    def __init__(self, content: str, max_tokens: int) -> None:
        self._compiled = tokenizers.Tokenizer.from_str(content).compile()
        self.content, self.max_tokens = content, max_tokens
        self._max_characters = _MAX_CHARACTERS_PER_TOKEN * max_tokens
        self.prefix_length = (
            len(self("")) - 1
        )  # the count of special tokens that precede every text

    def __call__(self, text: str) -> list[int]:
        return self._compiled.encode(text[: self._max_characters]).ids

    def encode_content(self, text: str) -> list[int]:
        """Return the ids of `text` alone, without the prefix and the special tokens."""
        return self(text)[self.prefix_length : -1]

    @cached_property
    def unknown_id(self) -> int | None:
        """The id of the unknown token, or None if the vocabulary has none."""
        return self._find_special_token("unk")

    @cached_property
    def is_english_only(self) -> bool:
        """Whether the vocabulary is small, and yet has a token for each of some English words."""
        is_small = self._compiled.get_vocab_size() < _MIN_MULTILINGUAL_VOCABULARY
        return is_small and len(self.encode_content(_ENGLISH_PROBE)) <= len(_ENGLISH_PROBE.split())

    def encode_padded(self, texts: Sequence[str]) -> np.ndarray:
        """Return int32 ids of shape (len(texts), max_tokens), right-padded with PADDING_ID."""
        return pad_sequences(list(map(self, texts)), self.max_tokens)

    def count_truncated(self, texts: Iterable[str]) -> int:
        """Count the `texts` that have more than `max_tokens` tokens."""
        return sum(
            len(self._compiled.encode(text[: self._max_characters], truncation=None))
            > self.max_tokens
            for text in texts
            if len(text.encode()) + self.prefix_length
            >= self.max_tokens  # a token is at least one byte
        )

    def get_mask_id(self) -> int | None:
        """Return the id of the mask token, or None if the vocabulary has none."""
        return self._find_special_token("mask")

    def _find_special_token(self, name: str) -> int | None:
        tokens = self._compiled.added_tokens.items()
        return next((index for index, token in tokens if name in token.content.lower()), None)

    def get_word_start_mask(self) -> np.ndarray:
        """Return a boolean array, indexed by token id, of the tokens that begin a word."""
        vocabulary = self._compiled.get_vocab()
        is_start = np.ones(max(vocabulary.values()) + 1, bool)
        # SentencePiece and byte-level BPE mark word starts; WordPiece marks continuations.
        marks_starts = any(mark + "the" in vocabulary for mark in "▁Ġ")
        for piece, token_id in vocabulary.items():
            is_start[token_id] = piece[:1] in "▁Ġ" if marks_starts else not piece.startswith("##")
        return is_start
