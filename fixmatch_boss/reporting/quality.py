"""The one summary of a model's quality, which the terminal, the report and the app all print."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

FEW_SHOT_LEARNER = "semi-supervised few-shot learning"
SCRATCH_LEARNER = "a network trained from scratch"
MIN_TRUSTED_ACCURACY = 0.75  # between the runs that must be flagged (under 65%) and good ones
_MAX_STATED_ESTIMATE = 0.95  # the estimate cannot see the few labels that are ambiguous
MIN_AUDIT_ANSWERS = 10  # with fewer, the interval is wider than the estimate's error
_MAX_NO_CLASS_FRACTION = 0.2  # of an audit's answers, as for a pool's unfamiliar items


@dataclass(frozen=True)
class QualitySummary:
    """A model's accuracy from the best available source, and any reasons for doubt."""

    source: Literal["audit", "test", "estimate"] | None  # None if there is no figure
    accuracy: float | None
    headline: str
    doubtful_reasons: tuple[str, ...]

    @property
    def is_doubtful(self) -> bool:
        """Whether there is any reason for doubt."""
        return bool(self.doubtful_reasons)

    @property
    def lines(self) -> list[str]:
        """The summary as sentences, with the reasons for doubt first."""
        warnings = [f"Doubtful. {reason}" for reason in self.doubtful_reasons]
        return [*warnings, self.headline] if self.headline else warnings


def summarize_quality(
    result: Mapping[str, Any], audit: Mapping[str, Any] | None = None
) -> QualitySummary:
    """Summarize the audit if there is one, else the test set, else the estimate.

    Parameters
    ----------
    result : mapping with the keys of `result.json`
    audit : mapping with the keys of `audit/result.json`, optional
    """
    reasons, estimate = tuple(result.get("doubtful_reasons", ())), result.get("expected_accuracy")
    source: Literal["audit", "test"]
    if audit and audit["images"] >= MIN_AUDIT_ANSWERS:
        source, accuracy = "audit", audit["accuracy"]
        interval = f"95% interval {audit['low']:.0%} to {audit['high']:.0%}"
        headline = f"Audited accuracy {accuracy:.0%} ({interval}; {audit['images']:,} answers)."
        # An audit samples the pool, so it counts the items of no class. A test set may have none.
        reasons = tuple(x for x in reasons if x != describe_unnamed_classes(result))
    elif result.get("accuracy") is not None:
        source, accuracy = "test", result["accuracy"]
        headline = f"Accuracy on the test set {accuracy:.1%}."
    elif estimate is None:
        return QualitySummary(None, None, "", reasons)
    elif "unnamed_fraction" in result:
        headline = "No accuracy estimate while classes may be missing; an audit can measure it."
        return QualitySummary(None, None, headline, reasons)
    else:
        figure = "over 90%" if estimate > _MAX_STATED_ESTIMATE else f"about {estimate:.0%}"
        headline = (
            f"Estimated accuracy {figure} on items of the named classes; an audit can measure it."
        )
        return QualitySummary("estimate", estimate, headline, reasons)
    if estimate is not None:  # a measurement replaces the estimate as a reason for doubt
        reasons = reasons[estimate < MIN_TRUSTED_ACCURACY :]
    if accuracy < MIN_TRUSTED_ACCURACY:
        cause = describe_missing_classes(audit) if audit and source == "audit" else ""
        reason = f"The measured accuracy is only {accuracy:.0%}. {cause or 'Label more.'}"
        reasons = (reason, *reasons)
    return QualitySummary(source, accuracy, headline, reasons)


def describe_unnamed_classes(result: Mapping[str, Any]) -> str:
    """Return a sentence if `result` (`result.json`) suggests that classes are missing, else ""."""
    if not (fraction := result.get("unnamed_fraction")):
        return ""
    return (
        f"About {fraction:.0%} of the pool is unlike the examples of every class, so classes may "
        "be missing. Label such items with their class, or ignore."
    )


def describe_missing_classes(audit: Mapping[str, Any]) -> str:
    """Return a sentence if many answers of `audit` (`audit/result.json`) fit no class, else ""."""
    if (count := audit.get("no_class", 0)) <= _MAX_NO_CLASS_FRACTION * audit["images"]:
        return ""
    message = f"{count:,} of {audit['images']:,} answers fit no class"
    if not (error_count := audit["no_class_errors"]):
        return f"{message}, and the model found them all unfamiliar."
    return (
        f"{message}, and the model gave {error_count:,} of them one. Label the missing classes, or "
        "label such items ignore."
    )
