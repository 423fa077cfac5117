"""Finding class names that look like typos of each other."""

import difflib
import functools
import re

_MIN_SIMILARITY = 0.85  # the fraction of letters that two spellings of one name share
_MAX_NAMES = 500  # the comparison is quadratic


@functools.lru_cache(maxsize=4)
def find_similar_names(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return pairs of `names` that look mistyped. Another number or an added word is no typo."""
    names_by_letters, pairs = dict[str, str](), []
    for name in names[:_MAX_NAMES]:
        letters = "".join(filter(str.isalnum, name.casefold()))
        matches = difflib.get_close_matches(letters, names_by_letters, 1, _MIN_SIMILARITY)
        matches += [other for other in names_by_letters if sorted(other) == sorted(letters)]
        if matches and _extract_digits(matches[0]) == _extract_digits(letters):
            match = names_by_letters[matches[0]]
            if not _adds_word(match, name):
                pairs.append((match, name))
        names_by_letters[letters] = name
    return pairs


def _extract_digits(name: str) -> list[str]:
    return list(filter(str.isdigit, name))


def _adds_word(*pair: str) -> bool:
    shorter, longer = sorted((set(re.findall(r"[^\W_]+", x.casefold())) for x in pair), key=len)
    return shorter < longer
