"""The `audit` command."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fixmatch_boss
from libml.errors import UserError

if TYPE_CHECKING:
    from fixmatch_boss.runs.run import Run

log = logging.getLogger(__name__)

_DEFAULT_COUNT, _DEFAULT_COUNT_BY_SCORE = 100, 200


def run_command(
    *,
    train_dir: str,
    count: int | None = None,
    answers: str | None = None,
    target_precision: float | None = None,
    target_recall: str | None = None,
    seed: int | None = None,
    unlabeled: str | None = None,
    out: str | None = None,
) -> None:
    """Draw a sample of the pool for you to label; with --answers, score it and set a threshold."""
    from fixmatch_boss.runs.audit import certify_stored_answers, draw_sample, score_answers
    from fixmatch_boss.runs.certification import parse_target

    run = fixmatch_boss.load(train_dir)
    target = parse_target(run, target_precision, target_recall)
    if not answers and target_precision is None:
        directory = Path(out).expanduser() if out else run.directory / "audit"
        count = count or (_DEFAULT_COUNT_BY_SCORE if target else _DEFAULT_COUNT)
        return draw_sample(run, count, 1 if seed is None else seed, unlabeled, directory, target)
    if (count, seed, out) != (None,) * 3 or (unlabeled and not target_recall):
        flag = "--answers" if answers else "--target_precision. Draw the sample without it"
        raise UserError(f"--count, --seed, --unlabeled and --out have no effect with {flag}.")
    if answers:
        result = score_answers(run, Path(answers).expanduser(), target, unlabeled)
    else:
        result = certify_stored_answers(run, target)
    for line in _describe_result(run, result):
        log.info("%s", line)


def _describe_result(run: "Run", result: dict[str, Any]) -> list[str]:
    from fixmatch_boss.analysis.audit_statistics import compute_class_metrics
    from fixmatch_boss.reporting.certificate import describe_certificate
    from fixmatch_boss.reporting.formatting import format_proportion
    from fixmatch_boss.reporting.quality import MIN_AUDIT_ANSWERS, describe_missing_classes

    if not result["images"]:  # a sample by score does not measure accuracy
        return describe_certificate(result)
    if (quality := run.quality).source == "audit":
        lines = quality.lines
        if (message := describe_missing_classes(result)) not in "".join(lines):
            lines.append(message)
    else:
        lines = [f"The report uses an audit from {MIN_AUDIT_ANSWERS} answers on. So far:"]
    interval = f"95% interval {result['low']:.1%} to {result['high']:.1%}"
    lines.append(f"Accuracy: {result['accuracy']:.1%} ({interval}; {result['images']} answers)")
    class_metrics = compute_class_metrics(result["confusion"], len(run.classes))
    lines += [
        f"  {name}: recall {format_proportion(recall)}, precision {format_proportion(precision)}"
        for name, (precision, recall) in zip(run.classes, class_metrics, strict=True)
        if precision.total or recall.total
    ]
    if result["skipped"]:
        lines.append(f"{result['skipped']} skipped items widen the interval: each may be wrong.")
    return lines + describe_certificate(result)
