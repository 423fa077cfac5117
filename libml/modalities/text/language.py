"""Detecting English by the frequency of its function words."""

import re
from collections.abc import Iterable

# Excludes those that other languages share, such as a, in, is, me, no and was.
ENGLISH_FUNCTION_WORDS = frozenset(
    "the and of to for with that this you my it not have has are be at from how what why".split()
)
# English titles and text messages have twice this fraction, and other languages a tenth of it.
_MIN_FUNCTION_WORD_FRACTION = 0.05
_MIN_WORD_COUNT = 100  # a smaller sample is judged by its fraction of ASCII words


def detect_english(texts: Iterable[str]) -> bool:
    """Return whether `texts` are mostly English. Each CJK character counts as a word."""
    words = re.findall(r"[\u2e80-\ud7ff]|[^\W\d]+", " ".join(texts).lower())
    if len(words) < _MIN_WORD_COUNT:
        return sum(map(str.isascii, words)) >= 0.8 * len(words)
    return sum(
        word in ENGLISH_FUNCTION_WORDS for word in words
    ) >= _MIN_FUNCTION_WORD_FRACTION * len(words)
