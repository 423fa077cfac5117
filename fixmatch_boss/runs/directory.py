"""Choosing a run's directory, and checking that it holds this run and no other."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fixmatch_boss.config.settings import NETWORKS, SETTINGS, Settings
from fixmatch_boss.config.version import __version__
from fixmatch_boss.runs.migrations import FORMAT_VERSION, migrate_config, select_hashed_settings
from libml.backbones.catalog import SPECS, split_arch
from libml.data.array_datasets import DataSplits
from libml.errors import UserError
from libml.io.files import hold_lock, read_json, remove_partial_files, write_json

CONFIG, RESULT, PREDICTIONS = "config.json", "result.json", "predictions.csv"
POOL = "pool.npz"
METRICS, REVIEW, REPORT = "metrics.jsonl", "review.json", "report.html"
AUDIT, FIRST_ROUND = "audit/result.json", "first_round"
AUDIT_SAMPLE, AUDIT_ANSWERS, LABELS = "audit/sample.json", "audit/answers.json", "labels.json"
EARLIER_ROUNDS, INHERITED_ANSWERS = "earlier_rounds", "earlier_rounds/answers.json"
_IDENTITY_KEYS = {"classes": "class names", "backbone": "pretrained weights", "parent": "--from"}
_REMEDY = "Nothing was changed. Repeat the original command, or choose another --train_dir."


def build_config(settings: Settings, splits: DataSplits) -> dict[str, Any]:
    """Return the entries of `config.json` that come from `settings` and `splits`."""
    return {
        "format_version": FORMAT_VERSION,
        "package_version": __version__,
        "settings": settings.to_dict(),
        "classes": splits.classes,
        "fingerprint": splits.fingerprint,
        "value_ranges": splits.modality.fitted_state,
    }


def compute_identity(config: dict[str, Any]) -> str:
    """Return a hash of everything in `config` that determines the run's result."""
    fields = [
        _select_hashed_settings(config["settings"]),
        config["fingerprint"],
        *map(config.get, _IDENTITY_KEYS),
    ]
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def get_default_directory(name: str, config: dict[str, Any]) -> Path:
    """Return a path under experiments/, from the data's `name` and the hash of `config`."""
    digest = compute_identity(config)[:10]
    experiments = Path("experiments")
    # The hash alone finds the run again when the data has been renamed.
    new_directory = experiments / f"{re.sub(r'[^A-Za-z0-9_.@-]', '_', name)}-{digest}"
    return min(experiments.glob(f"*-{digest}"), default=new_directory)


def read_config(directory: Path) -> dict[str, Any]:
    """Return the validated and migrated `config.json` of the run in `directory`."""
    if not (directory / CONFIG).is_file():
        raise UserError(f"{directory} is not a run directory: it has no {CONFIG}.")
    config = read_json(directory / CONFIG)
    version = config.get("format_version") if isinstance(config, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{directory} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Open it with the release that wrote it, or a later one."
        )
    field_types = {
        "settings": dict,
        "classes": list,
        "fingerprint": dict,
        "places": dict,
        "given": dict,
    }
    if not all(
        isinstance(config.get(name), field_type) for name, field_type in field_types.items()
    ):
        raise UserError(f"{directory / CONFIG} is corrupt. Restore it from a copy.")
    if unknown := config["settings"].keys() - SETTINGS.keys():
        raise UserError(
            f"{directory} uses --{min(unknown)}, from a later release. Upgrade to open it."
        )
    try:
        return migrate_config(config)
    except KeyError:
        raise UserError(f"{directory / CONFIG} is corrupt. Restore it from a copy.") from None


def read_result(directory: Path) -> dict[str, Any]:
    """Return the `result.json` of the run in `directory`, which must have finished."""
    if not (directory / RESULT).exists():
        raise UserError(f"The run in {directory} has not finished. Repeat its train command first.")
    return read_json(directory / RESULT)


def read_history(directory: Path) -> list[dict[str, Any]]:
    """Return the entries of `metrics.jsonl` in `directory`, or none if it has no such file."""
    path = directory / METRICS
    # What follows the last newline is a line that a killed run did not finish.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError:
        raise UserError(f"{path} is corrupt. Restore it from a copy, or delete it.") from None


@contextmanager
def claim_directory(directory: Path, config: dict[str, Any]) -> Iterator[None]:
    """Lock `directory` for the run that `config` describes, and create that run if it is new."""
    _check_same_run(directory, config)
    with hold_lock(
        directory / ".lock", f"Another run is using {directory}. Choose another --train_dir."
    ):
        _check_same_run(directory, config)  # another job may have got there first
        remove_partial_files(directory)
        stored = read_config(directory) if (directory / CONFIG).exists() else {}
        # All else stays as it was first written, but the data may have moved.
        updated = config | stored | {"places": config["places"]}
        if not (directory / RESULT).exists():
            updated |= {name: config[name] for name in ("format_version", "value_ranges")}
        if updated != stored:
            write_json(directory / CONFIG, updated)
        yield


def check_settings(directory: Path, settings: dict[str, Any]) -> None:
    """Refuse a `directory` that holds other files, or a run with other `settings`."""
    if not (directory / CONFIG).exists():
        if directory.is_file() or any(directory.glob("[!.]*")):
            raise UserError(
                f"{directory} holds other files, not a run. Choose another --train_dir."
            )
        return
    old, new = (
        _select_hashed_settings(read_config(directory)["settings"]),
        _select_hashed_settings(settings),
    )
    if changed := find_changed_keys(old, new):
        flags = ", ".join(f"--{name}={old.get(name)} (now {new.get(name)})" for name in changed[:6])
        raise UserError(f"{directory} holds a run with {flags}. {_REMEDY}")


def _check_same_run(directory: Path, config: dict[str, Any]) -> None:
    check_settings(directory, config["settings"])
    if not (directory / CONFIG).exists():
        return
    stored = read_config(directory)
    differences = [
        f"{name} {config['settings']['modality']}s"
        for name in find_changed_keys(stored["fingerprint"], config["fingerprint"])
    ]
    differences += [
        description
        for key, description in _IDENTITY_KEYS.items()
        if stored.get(key) != config.get(key)
    ]
    if differences:
        raise UserError(
            f"{directory} holds a run with other {' and '.join(differences)}. {_REMEDY}"
        )


def _select_hashed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A directory of weights may move: the backbone's hash identifies it."""
    archs = (m if m in (*NETWORKS, *SPECS) else "FOLDER" for m in split_arch(settings["arch"]))
    return select_hashed_settings(settings | {"arch": "+".join(archs)})


def find_changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the keys whose values differ between `old` and `new`."""
    return [name for name in old | new if old.get(name) != new.get(name)]
