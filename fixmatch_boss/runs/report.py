"""Collecting the inputs of a run's report and advice from its directory alone."""

import os
from pathlib import Path
from typing import Any

from fixmatch_boss.config.resolution import restore_settings
from fixmatch_boss.reporting.advice import Advice, create_advice
from fixmatch_boss.reporting.measurement import select_measurement
from fixmatch_boss.reporting.report import render_report
from fixmatch_boss.runs.directory import AUDIT, REPORT, REVIEW, read_config, read_history
from libml.io.files import read_json, write_text

AUDIT_ERRORS = "audit/errors.json"
PROJECT = "project.json"  # marks the directory of a labeling project


def write_report(directory: Path, result: dict[str, Any]) -> Path:
    """Write report.html for the run in `directory` with `result`, and return its path."""
    config, review = read_config(directory), read_json(directory / REVIEW)
    history, audit = read_history(directory), read_audit_result(directory)
    if (directory / AUDIT_ERRORS).exists():
        review["audit_errors"] = read_json(directory / AUDIT_ERRORS)
    project = _find_project_directory(directory.resolve())
    run_name, project_name = directory.resolve().name, project.name if project else None
    html = render_report(config, result, review, history, audit, run_name, project_name)
    write_text(directory / REPORT, html)
    return directory / REPORT


def read_advice(directory: Path, result: dict[str, Any]) -> Advice:
    """Return the diagnosis and next commands for the run in `directory` with `result`."""
    config, review = read_config(directory), read_json(directory / REVIEW)
    settings, history = restore_settings(config["settings"]), read_history(directory)
    measurement = select_measurement(
        config["classes"], result, review, read_audit_result(directory)
    )
    project = _find_project_directory(directory)
    return create_advice(
        settings,
        review["findings"],
        history,
        directory,
        measurement,
        project,
        result.get("finetuning_seconds"),
    )


def read_audit_result(directory: Path) -> dict[str, Any] | None:
    """Return the run's `audit/result.json`, or None if it has not been audited."""
    return read_json(directory / AUDIT) if (directory / AUDIT).exists() else None


def _find_project_directory(run_directory: Path) -> Path | None:
    parent = Path(os.path.normpath(run_directory / ".."))
    return parent if (parent / PROJECT).exists() else None
