"""The class prior: the class proportions that are expected in the pool."""

import math
import re
from collections.abc import Sequence

import numpy as np

from fixmatch_boss.config.settings import Settings, TrainerSettings
from libml.data.manifest import normalize_class_name
from libml.errors import UserError

_NUMBER_PATTERN = r"-?[0-9]+(\.[0-9]+)?"


def compute_class_prior(
    settings: Settings, classes: Sequence[str], labels: np.ndarray
) -> np.ndarray:
    """Return the prior (C,): `--class_prior`, else a benchmark's label proportions, else uniform.

    `classes` holds the class names, and `labels` the labeled items' class indices.
    """
    if settings.class_prior:
        return parse_prior(settings.class_prior, classes)
    # Only a benchmark's labels are sampled like its pool. The papers assume a uniform prior.
    uses_label_proportions = (
        settings.dataset and isinstance(settings, TrainerSettings) and settings.count_window
    )
    counts = np.bincount(labels) if uses_label_proportions else np.ones(len(classes))
    return counts / counts.sum()


def parse_prior(text: str, classes: Sequence[str]) -> np.ndarray:
    """Return the prior (C,) for the class names `classes`, from a value of `--class_prior`."""

    def create_error(cause: str) -> UserError:
        example = ",".join(f"{name}:1" for name in classes[:12]) + ",..." * (len(classes) > 12)
        return UserError(f"--class_prior={text} {cause}. Use even, or weights as in {example}")

    if text in ("even", "uniform"):
        return np.full(len(classes), 1 / len(classes))
    if ":" in text:
        # A name may contain commas and colons, so each entry ends at its number.
        pairs = re.findall(r"(.+?)(?::\s*([-+.\deE]+)\s*(?:,|$)|$)", text)
        weights_by_name = {normalize_class_name(name): weight for name, weight in pairs}
        if mismatched := sorted(weights_by_name.keys() ^ set(classes)):
            raise create_error(
                f"{'leaves out' if mismatched[0] in classes else 'has no class'} {mismatched[0]!r}"
            )
        if len(pairs) > len(weights_by_name):
            raise create_error("names a class twice")
        weight_texts = [weights_by_name[name] for name in classes]
    elif len(weight_texts := text.split(",")) != len(classes):
        raise create_error(f"has {len(weight_texts)} weights for {len(classes)} classes")
    elif list(classes) == sorted(classes) and all(
        re.fullmatch(_NUMBER_PATTERN, name) for name in classes
    ):
        by_value = sorted(classes, key=float)  # users list numeric names by value: 45 before 180
        weight_texts = [weight_texts[by_value.index(name)] for name in classes]
    try:
        weights = np.array([float(weight) for weight in weight_texts])
    except ValueError:
        raise create_error("has a weight that is not a number") from None
    if not all(0 < weight < math.inf for weight in weights):
        raise create_error("needs every weight above 0")
    return weights / weights.sum()
