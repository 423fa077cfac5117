"""Finding the texts that an encoder cannot read, and whose predictions therefore mean nothing."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from libml.backbones.tokenizer import Tokenizer
from libml.data.manifest import Manifest
from libml.errors import DecodeError
from libml.modalities.text.language import ENGLISH_FUNCTION_WORDS

_MAX_CHARACTERS = 1000  # enough to tell a language
_MIN_WORD_COUNT = 3  # fewer words may be a name or an error code in any language
# Frequent in German, French, Spanish, Italian, Portuguese or Dutch, and no word of English.
_FOREIGN_FUNCTION_WORDS = frozenset(
    "ich nicht und ist der das ein eine mein meine mit wurde habe kann für auf bitte wie wir zu "
    "je pas une est les mon ma mes avec pour dans sur été ai que qui du des le "
    "el los las una por para mi con del fue puedo tengo está cómo "
    "il non che di mio mia sono ho della uma não meu minha com foi em "
    "ik niet het een mijn van heb voor".split()
)
_MIN_FOREIGN_WORD_COUNT = 2
_MIN_TOKENS_PER_FOREIGN_WORD = 2.5  # English words average 1.1 tokens; ASCII jargon is exempt


def find_unsupported_texts(tokenizers: Sequence[Tokenizer], items: Manifest) -> np.ndarray:
    """Return the rows of `items` that none of `tokenizers` can read. Images have no tokenizers."""
    rows = []
    for row in range(len(items) if tokenizers else 0):
        with suppress(DecodeError):
            text = items.modality.preprocess_item(
                items.modality.decode_item(items.sources[row], ())
            )
            if all(is_unsupported_text(tokenizer, text) for tokenizer in tokenizers):
                rows.append(row)
    return np.array(rows, int)


def is_unsupported_text(tokenizer: Tokenizer, text: str) -> bool:
    """Return whether `text` is mostly unknown tokens, or foreign to an English-only `tokenizer`."""
    words = re.findall(r"[^\W\d_]+", text[:_MAX_CHARACTERS].lower())
    english_count = sum(word in ENGLISH_FUNCTION_WORDS for word in words)
    foreign_count = len(_FOREIGN_FUNCTION_WORDS.intersection(words))
    if tokenizer.is_english_only and foreign_count >= max(
        _MIN_FOREIGN_WORD_COUNT, english_count + 1
    ):
        return True
    if english_count:
        return False
    token_ids = tokenizer.encode_content(text)
    if 2 * sum(token_id == tokenizer.unknown_id for token_id in token_ids) >= len(token_ids):
        return True
    letters = "".join(words)
    if not tokenizer.is_english_only or not letters:
        return False
    is_other_script = 2 * sum(letter > "\u024f" for letter in letters) > len(letters)
    if is_other_script or len(words) < _MIN_WORD_COUNT or letters.isascii():
        return is_other_script
    return len(tokenizer.encode_content(" ".join(words))) >= _MIN_TOKENS_PER_FOREIGN_WORD * len(
        words
    )
