"""Describe the threshold that an audit certified, or why there is none."""

from collections.abc import Mapping
from typing import Any

from fixmatch_boss.analysis.certification import CONFIDENCE_LEVEL, count_required_successes
from fixmatch_boss.inference.predictions import DEFAULT_MIN_CONFIDENCE


def describe_certificate(audit: Mapping[str, Any] | None) -> list[str]:
    """Return sentences on the target in `audit` (`audit/result.json`), or none if it has none."""
    if not audit or not (target := audit.get("target")):
        return []
    class_name, value = target["class_name"], f"{100 * target['value']:g}%"
    goal = f"{value} precision" if class_name is None else f"{value} recall of {class_name}"
    if (threshold := audit["threshold"]) is None:
        return [
            f"Not certified: {goal}, from {audit['answers_used']:,} answers. "
            + _suggest_remedy(audit),
            f"The default threshold, a confidence of {DEFAULT_MIN_CONFIDENCE}, applies with no "
            "guarantee.",
        ]
    claim = f"Certified: at least {goal}, with {CONFIDENCE_LEVEL:.0%} confidence (exact)."
    if not audit["exact"]:
        claim = (
            f"At least {goal} (approximate). This assumes that hardly any {class_name} has a very "
            "low probability, where few items were drawn. Only a random sample can certify that."
        )
    coverage = f"{audit['coverage']:.0%} of the pool"
    if class_name is None:
        return [claim, f"Familiar items of confidence {threshold:.6g} or more pass: {coverage}."]
    return [
        claim,
        f"Familiar items of another class, whose probability of {class_name} is below "
        f"{threshold:.6g}, pass: {coverage}. Look for {class_name} among the rest.",
    ]


def _suggest_remedy(audit: Mapping[str, Any]) -> str:
    class_name, extra_count = audit["target"]["class_name"], audit["extra_answers"]
    required_count = count_required_successes(audit["target"]["value"])
    remedy = f"About {extra_count:,} more might certify it." if extra_count else ""
    if class_name is not None:
        return (
            f"It takes {required_count:,} answers of that class or more; audit --target_recall "
            f"without --answers draws by score. {remedy}"
        ).rstrip()
    if audit["answers_used"] < required_count:
        return remedy or f"It takes {required_count:,} correct answers on a random sample, or more."
    return remedy or "More answers are unlikely to help. Label more and retrain, or lower it."
