"""Render report.html from the contents of a run directory."""

import re
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

from fixmatch_boss.config.resolution import restore_settings
from fixmatch_boss.reporting.advice import create_advice, select_warnings
from fixmatch_boss.reporting.certificate import describe_certificate
from fixmatch_boss.reporting.charts import create_coverage_chart, create_history_charts
from fixmatch_boss.reporting.formatting import format_command
from fixmatch_boss.reporting.measurement import select_measurement
from fixmatch_boss.reporting.quality import FEW_SHOT_LEARNER, summarize_quality
from fixmatch_boss.reporting.rendering import render_template
from libml.backbones.catalog import split_arch

_MAX_MATRIX_CLASSES = 100
_EXTERNAL_PATH_PATTERN = r"[/\\~]|\.\.[/\\]|[A-Za-z]:[/\\]"
_PATH_SETTING_CHANGE = re.compile(r"^(--arch|--method) was .*[/\\].*", re.DOTALL)


def render_report(
    config: dict[str, Any],
    result: dict[str, Any],
    review: dict[str, Any],
    history: list[dict[str, Any]],
    audit: dict[str, Any] | None,
    run_name: str,
    project_name: str | None = None,
) -> str:
    """Return the report's HTML. It contains no local directory paths, since users share it.

    Parameters
    ----------
    config, result, review : dict
        The contents of config.json, result.json and review.json. `review` may have
        `audit_errors`, the content of audit/errors.json.
    history : list of dict
        The entries of metrics.jsonl.
    audit : dict or None
        The contents of audit/result.json.
    run_name : str
        The run directory's name, for the suggested commands.
    project_name : str, optional
        The name of the labeling project's directory, if it contains the run.
    """
    review, settings = strip_directories(review), dict(config["settings"])
    settings["arch"] = "+".join(map(_get_base_name, split_arch(settings["arch"])))
    settings["method"] = _get_base_name(settings["method"])
    measurement = select_measurement(config["classes"], result, review, audit)
    advice = create_advice(
        restore_settings(settings),
        review["findings"],
        history,
        Path(project_name or "", run_name),
        measurement,
        Path(project_name) if project_name else None,
        result.get("finetuning_seconds"),
    )
    galleries = review["galleries"]
    pool_name = _get_base_name(config["places"].get("unlabeled", f"your {settings['modality']}s"))
    return render_template(
        "report.html",
        title=f"A classifier for {settings.get('dataset', pool_name)}",
        classes=config["classes"],
        settings=settings,
        flags=format_command(**restore_settings(settings).get_display_flags()),
        learner=settings["method"] if "batch" in settings else FEW_SHOT_LEARNER,
        modality_name=settings["modality"],
        quality=summarize_quality(result, audit),
        result=result,
        review=review,
        galleries=galleries,
        max_fraction=max(gallery["share"] for gallery in galleries.values()) or 1,
        advice=advice,
        audit=audit,
        measurement=measurement,
        warnings=select_warnings(review["findings"], measurement),
        certificate_lines=describe_certificate(audit),
        coverage_chart=audit and create_coverage_chart(audit),
        charts=create_history_charts(history),
        confusion_matrix=measurement
        and _create_confusion_matrix(measurement.confusion, config["classes"]),
    )


def strip_directories(value: Any) -> Any:
    """Return `value` with absolute and parent-relative item paths reduced to file names."""
    if isinstance(value, list):
        return list(map(strip_directories, value))
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("thumbnail"), str) and re.match(_EXTERNAL_PATH_PATTERN, value["name"]):
        caption = "" if value["caption"] == value["name"] else value["caption"]
        return value | {"name": _get_base_name(value["name"]), "caption": caption}
    if isinstance(value.get("lines"), list):  # the changes since the parent run
        lines = (_PATH_SETTING_CHANGE.sub(r"\1 has changed.", x) for x in value["lines"])
        return value | {"lines": list(lines)}
    return {key: strip_directories(child) for key, child in value.items()}


def _get_base_name(path: str) -> str:
    return PureWindowsPath(path).name or path


def _create_confusion_matrix(confusion: list[list[int]], classes: list[str]) -> dict[str, Any]:
    if any(actual == len(classes) for actual, _, _ in confusion):
        classes = [*classes, "(no class)"]
    counts = {(actual, predicted): count for actual, predicted, count in confusion}
    class_sizes: Counter[int] = Counter()
    for (actual, _), count in counts.items():
        class_sizes[actual] += count
    by_error_count = sorted(
        range(len(classes)), key=lambda c: counts.get((c, c), 0) - class_sizes[c]
    )
    shown = sorted(by_error_count[:_MAX_MATRIX_CLASSES])
    rows = [
        [
            (count := counts.get((actual, predicted), 0), count / max(1, class_sizes[actual]))
            for predicted in shown
        ]
        for actual in shown
    ]
    return {"names": [classes[index] for index in shown], "rows": rows}
