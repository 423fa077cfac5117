"""From the labels that users write to class names."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from libml.data.manifest import normalize_class_name
from libml.errors import ParameterError
from libml.io.rows import is_missing_value

log = logging.getLogger(__name__)
# These sets hold results of `get_spelling_key`.
UNLABELED_MARKERS = frozenset({"", "-1", "#n/a"})
_AMBIGUOUS_MARKERS = frozenset({"na", "n/a", "nan", "null", "<na>"})  # NA is also North America
_SEPARATOR_PATTERN = re.compile("[#|;,]")  # between several labels in one cell
_FORMULA_ERRORS = frozenset({"#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!", "#spill!"})


def normalize_label(value: Any) -> str:
    """Return the class name, or "" for a missing label. Raises ValueError for several labels."""
    if isinstance(value, str) and re.fullmatch(r"\[.*\]|\{.*choices.*\}", value.strip(), re.S):
        try:
            value = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, RecursionError):
            return normalize_class_name(value)
        value = value.get("choices", value) if isinstance(value, dict) else value
    if hasattr(value, "__array__"):  # NumPy scalars, and the tensors of any library
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple | set | dict):
        if len(value) > 1 or isinstance(value, dict):
            raise ValueError(
                f"{str(value)[:60]} is several labels, and an item has one class. Keep one, or for "
                "one-hot rows pass their argmax"
            )
        return normalize_label(next(iter(value), None))
    if is_missing_value(value):
        return ""
    if isinstance(value, float):
        return str(int(value) if value.is_integer() else value)
    return normalize_class_name(value.decode() if isinstance(value, bytes) else value)


def get_spelling_key(label: str) -> str:
    """Return a key that is equal for labels that differ in case, spacing or a trailing `.0`."""
    return _clean_spelling(label).casefold()


def is_reserved_name(name: str) -> bool:
    """Return whether `resolve_labels` may skip or reject `name` unless it is a known class."""
    key = get_spelling_key(name)
    return key in UNLABELED_MARKERS | _AMBIGUOUS_MARKERS or bool(_SEPARATOR_PATTERN.search(key))


def merge_spellings(labels: Sequence[str], class_names: Collection[str] = ()) -> list[str]:
    """Give the `labels` of one class one spelling: that in `class_names`, or the most frequent."""
    counts = Counter(labels)
    ranked = sorted(counts, key=lambda x: (x == _clean_spelling(x), counts[x], x))
    name_by_key = {get_spelling_key(name): name for name in (*ranked, *sorted(class_names))}
    renames = {x: name_by_key[get_spelling_key(x)] for x in counts if x not in class_names}
    for label, name in renames.items():
        if label != name:
            log.info("Reading the label %r as the class %r.", label, name)
    return [renames.get(label, label) for label in labels]


def resolve_labels(
    labels: Sequence[str], class_names: Collection[str], locate_label: Callable[[int], str]
) -> list[str]:
    """Return the class of each label, or "" where it marks an unlabeled item.

    Parameters
    ----------
    labels : sequence of str
        Results of `normalize_label`.
    class_names : collection of str
        Known classes. These are always classes, even `-1` or `a#b`.
    locate_label : callable
        Maps an index of `labels` to its location, for messages.

    Raises
    ------
    UserError
        If a label holds several classes or a formula error, or may be a marker as well as a class.
    """
    key_by_label = {label: get_spelling_key(label) for label in dict.fromkeys(labels) if label}
    counts = Counter(key_by_label[label] for label in labels if label)
    known_keys, markers = set(map(get_spelling_key, class_names)), set()
    for label, key in key_by_label.items():
        if key in known_keys:
            continue
        if problem := _explain_invalid_label(key, counts, known_keys):
            raise ParameterError(
                "%s: the label %r %s. If it is a class, list it in `class_names`.",
                *(locate_label(labels.index(label)), label, problem),
            )
        if key in UNLABELED_MARKERS:
            markers.add(label)
            log.warning(
                "The label %r marks %d rows as unlabeled. If it is a class, list it in "
                "`class_names`.",
                *(label, labels.count(label)),
            )
        elif key in _AMBIGUOUS_MARKERS:
            log.warning(
                "The label %r is read as a class. If it marks unlabeled rows, empty those cells. "
                "Otherwise list it in `class_names`.",
                label,
            )
    return merge_spellings(["" if label in markers else label for label in labels], class_names)


def _clean_spelling(label: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(label.split()))


def _explain_invalid_label(key: str, counts: Counter[str], known_keys: set[str]) -> str | None:
    is_majority, other_keys = 2 * counts[key] > counts.total(), counts.keys() - {key}
    if key in _FORMULA_ERRORS:
        return "is a spreadsheet's formula error. Correct the formula, or empty the cell"
    # -1, 0 and 1 are also a common coding of sentiment.
    is_signed_scale = key == "-1" and other_keys in ({"1"}, {"0", "1"}, {"+1"}, {"0", "+1"})
    if (key in _AMBIGUOUS_MARKERS and is_majority) or (
        is_signed_scale and not is_majority and not other_keys <= known_keys
    ):
        return "could be a class or mark unlabeled rows. If they are unlabeled, empty those cells"
    parts = [get_spelling_key(part) for part in _SEPARATOR_PATTERN.split(key)]
    are_classes = len(parts) > 1 and all(part in counts or part in known_keys for part in parts)
    if are_classes or re.search(r"\w#[^\W\d]", key):  # doccano joins labels with #
        return "is several labels, and an item has one class. Keep one"
    return None
