"""The reasons to doubt a fit that need no measurement of its accuracy."""

from collections.abc import Mapping
from typing import Any

from fixmatch_boss.reporting.quality import (
    MIN_TRUSTED_ACCURACY,
    SCRATCH_LEARNER,
    describe_unnamed_classes,
)

_MAX_UNFAMILIAR_FRACTION = 0.2
_MIN_USEFUL_NAME_STRENGTH = 1.0


def assess_fit(details: Mapping[str, Any], unfamiliar_count: int, pool_size: int) -> dict[str, Any]:
    """Return a fit's `details` plus `unfamiliar`, and `doubtful` with its reasons if it has an
    estimate. A low estimate is always the first reason.
    """
    result = {**details, "unfamiliar": unfamiliar_count}
    if "expected_accuracy" not in details:
        return result
    reasons = []
    if (estimate := details["expected_accuracy"]) < MIN_TRUSTED_ACCURACY:
        cause = _explain_low_estimate(details)
        reasons.append(f"Only about {estimate:.0%} may be right: {cause}. Label more, then audit.")
    if unfamiliar_count > _MAX_UNFAMILIAR_FRACTION * pool_size:
        reasons.append(
            f"{unfamiliar_count / pool_size:.0%} of the pool fits no class. Label the missing "
            "classes, or label such items ignore."
        )
    elif reason := describe_unnamed_classes(details):
        reasons.append(reason)
    if missing := details.get("classes_never_predicted"):
        names = ", ".join(missing[:10]) + ", ..." * (len(missing) > 10)
        reasons.append(
            f"The class names disagree with your labels, so nothing is predicted as {names}. "
            "Label an example of each."
        )
    return result | {"doubtful": bool(reasons), "doubtful_reasons": reasons}


def _explain_low_estimate(details: Mapping[str, Any]) -> str:
    if details.get("learner") == SCRATCH_LEARNER:
        return "the network often disagrees with its teacher"
    if details.get("pool_unrelated"):
        return "the pool resembles none of the labeled items"
    if "cross_validated_accuracy" in details:
        return "many labels are mispredicted in cross-validation"
    cause = "the labels and the pool's clusters do not separate the classes"
    name_strength = details.get("name_strength", _MIN_USEFUL_NAME_STRENGTH)
    return cause + ", and the class names do not help" * (name_strength < _MIN_USEFUL_NAME_STRENGTH)
