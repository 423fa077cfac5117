"""Interpret a run's diagnostics, and suggest the next command."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fixmatch_boss.config.settings import Settings, TrainerSettings
from fixmatch_boss.reporting.formatting import PROGRAM, format_command, format_proportion
from fixmatch_boss.reporting.measurement import Measurement
from libml.io.progress import format_duration

_UNSTABLE_CONFIDENCE_DROP = 0.12  # below the running maximum


@dataclass(frozen=True)
class Advice:
    """Sentences for the user, and the shell commands that they refer to."""

    lines: list[str]
    commands: list[str]

    def __str__(self) -> str:
        return "\n".join([*self.lines, *(f"  {command}" for command in self.commands)])


def create_advice(
    settings: Settings,
    findings: list[dict[str, Any]],
    history: list[dict[str, Any]],
    run_directory: Path,
    measurement: Measurement | None,
    project_directory: Path | None = None,
    finetuning_seconds: int | None = None,
) -> Advice:
    """Return the advice for a finished run.

    Parameters
    ----------
    settings : Settings
    findings : list of dict
        The per-class diagnostics in review.json, weakest class first.
    history : list of dict
        The entries of metrics.jsonl.
    run_directory : Path
        Appears in the suggested commands; it is not read.
    measurement : Measurement or None
        If there is one, it alone names the weakest classes.
    project_directory : Path, optional
        The labeling project that contains the run. Like `run_directory`, it is not read.
    finetuning_seconds : int, optional
        The entry of result.json, which is present if fine-tuning is likely to help.
    """
    warnings = select_warnings(findings, measurement)
    if measurement:
        lines = [measurement.missing_classes_message or _describe_weakest_classes(measurement)]
    elif findings:
        weakest = ", ".join(finding["name"] for finding in findings[:2])
        lines = [f"Weakest classes: {weakest}." + " Check the report's examples." * (not warnings)]
    else:
        lines = ["Per-class diagnostics need 1 label and 3 pool items per class."]
    for finding in warnings[:5]:
        suggested = ", ".join(item["name"] for item in finding["candidates"][:3])
        lines.append(f"Warning, class {finding['name']}. {' '.join(finding['signs'])}")
        lines[-1] += f" Suggested items to label: {suggested}." * bool(suggested)
    commands = []
    if not settings.dataset:
        lines.append(f"To improve the run, label the most informative {settings.modality}s.")
        if settings.modality == "embedding":  # the app cannot display them
            flags = {"from": run_directory, "out": f"{run_directory}-suggestions"}
            commands.append(format_command(PROGRAM, "suggest", **flags))
        else:
            commands.append(_format_label_command(run_directory, project_directory))
    elif warnings and settings.modality == "image":
        lines.append("To replace a prototype, pass a suggested index to prepare --prototypes.")
    if finetuning_seconds:
        lines.append(describe_finetuning_offer(finetuning_seconds))
        commands.append(_format_retrain_command(run_directory, settings, {"finetune": 1}))
    if isinstance(settings, TrainerSettings) and settings.uratio and not settings.has_backbone:
        is_under_predicted = any(finding["starved"] for finding in findings)
        if is_unstable(history):
            lines.append("Training shows an instability: confidence drops sharply. Retrain with:")
            commands.append(
                _format_retrain_command(
                    run_directory, settings, suggest_instability_flags(settings)
                )
            )
        elif is_under_predicted and warnings:
            lines.append("Training reached a poor local minimum: some classes are under-predicted.")
            commands.append(
                _format_retrain_command(
                    run_directory, settings, suggest_local_minimum_flags(settings)
                )
            )
    return Advice(lines, commands)


def describe_finetuning_offer(seconds: float) -> str:
    """Return the sentence that offers fine-tuning, which is expected to take `seconds`."""
    return (
        "The backbone separates these classes poorly, so fine-tuning is likely to add a few points "
        f"of accuracy. It takes about {format_duration(seconds)}."
    )


def select_warnings(
    findings: list[dict[str, Any]], measurement: Measurement | None
) -> list[dict[str, Any]]:
    """Return the `findings` that have a warning which `measurement` does not contradict."""
    return [
        finding
        for finding in findings
        if finding["signs"] and (not measurement or measurement.allows_warning(finding["name"]))
    ]


def is_unstable(entries: list[dict[str, Any]]) -> bool:
    """Return whether the mean confidence collapsed after the first tenth of `entries`."""
    confidence = [entry["confidence"] for entry in entries[len(entries) // 10 :]]
    peaks = itertools.accumulate(confidence, max)
    return any(
        peak - value > _UNSTABLE_CONFIDENCE_DROP
        for peak, value in zip(peaks, confidence, strict=True)
    )


def suggest_instability_flags(settings: TrainerSettings) -> dict[str, Any]:
    """Return the flags that the BOSS paper recommends after an instability."""
    flags = {"wd": settings.wd * 0.75, "lr": settings.lr * 2 / 3}
    flags |= {"delta": settings.delta * 0.4} if settings.delta else {"wu": settings.wu / 2}
    if settings.confidence:
        flags["confidence"] = (settings.confidence + max(0.95, settings.confidence)) / 2
    return flags


def suggest_local_minimum_flags(settings: TrainerSettings) -> dict[str, Any]:
    """Return the flags that the BOSS paper recommends after a poor local minimum."""
    if not settings.balance:
        return {"balance": 4} | ({"method": "boss"} if settings.method == "fixmatch" else {})
    flags = {"wd": settings.wd * 1.25, "lr": settings.lr * 1.25}
    if settings.confidence:
        flags["confidence"] = settings.confidence * 0.95
    if settings.delta is None:
        return flags | {"wu": settings.wu * 2}
    return flags | {"delta": min(settings.delta + 0.05, 0.9 * flags.get("confidence", 1))}


def _describe_weakest_classes(measurement: Measurement) -> str:
    summary = ", ".join(
        f"{name} with recall {format_proportion(measurement.classes[name].recall)}"
        for name in measurement.list_weakest_classes()[:3]
    )
    return f"Weakest classes, as measured: {summary or 'none, no item of a class was missed'}."


def _format_label_command(run_directory: Path, project_directory: Path | None) -> str:
    if project_directory:
        return format_command(PROGRAM, "label", project=project_directory)
    new_project = f"{run_directory}-labels" if run_directory.name else "../labels"
    return format_command(PROGRAM, "label", **{"from": run_directory, "project": new_project})


def _format_retrain_command(run_directory: Path, settings: Settings, flags: dict[str, Any]) -> str:
    rounded = {name: f"{x:.3g}" if isinstance(x, float) else x for name, x in flags.items()}
    custom_method = {"method": settings.method} if ":" in settings.method else {}
    return format_command(PROGRAM, "train", **{"from": run_directory} | custom_method | rounded)
