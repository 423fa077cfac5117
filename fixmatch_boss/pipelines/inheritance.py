"""The settings that a run takes from the run named by --from, or from itself when it resumes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fixmatch_boss.config.resolution import restore_settings
from fixmatch_boss.config.settings import Settings
from fixmatch_boss.runs.directory import CONFIG, LABELS, read_config
from fixmatch_boss.runs.run import Run
from libml.backbones.catalog import DEFAULT_BACKBONE, DEFAULT_MAX_TOKENS
from libml.errors import UserError


def load_parent(source: Run | str | None, cache_dir: Path) -> Run | None:
    """Open the run that --from names, if any."""
    return source if source is None or isinstance(source, Run) else Run(source, cache_dir)


def inherit_flags(parent: Run, flags: Mapping[str, Any], train_dir: Path | None) -> dict[str, Any]:
    """Return those of `parent`'s flags and source paths that `flags` does not replace."""
    if train_dir and train_dir.resolve() == parent.directory.resolve():
        raise UserError("--from keeps the old run, so the new one needs another --train_dir.")
    inherited = parent.config["given"] | parent.config["places"]
    if ":" in inherited.get("method", "") and "method" not in flags:
        raise UserError(
            f"{parent.directory} was trained with --method={inherited['method']}. A run may "
            "not choose code to run, so give that flag again."
        )
    keeps_pipeline = "recipe" not in flags and flags.get("method") in (None, "boss", "supervised")
    stored = parent.config["settings"]
    is_on_pretrained_images = parent.settings.has_backbone and parent.settings.modality == "image"
    if is_on_pretrained_images and keeps_pipeline and stored["arch"] != DEFAULT_BACKBONE:
        # An earlier default backbone is not among the flags that were given.
        inherited = {name: stored[name] for name in ("arch", "image_size")} | inherited
    if (max_tokens := parent.settings.max_tokens) == DEFAULT_MAX_TOKENS:
        if "finetune" in flags:  # its default is lower, and a project gives this one as a flag
            inherited.pop("max_tokens", None)
    elif max_tokens and keeps_pipeline and "arch" not in flags:  # such as an earlier default
        inherited["max_tokens"] = max_tokens
    if "arch" in flags:
        inherited = {k: v for k, v in inherited.items() if k not in ("recipe", "image_size")}
    names = inherited.keys() | flags.keys()
    if not parent.settings.dataset and not names & {"labeled", "unlabeled"}:
        raise UserError(f"{parent.directory} was trained on data in memory. Give that again.")
    # The run stores its labels. Their source is read again for edits, if it still exists.
    stores_labels = (parent.directory / LABELS).exists() and "unlabeled" in names
    if stores_labels and not os.path.exists(inherited.get("labeled", "")):
        inherited.pop("labeled", None)
    return {name: value for name, value in inherited.items() if name not in flags}


def restore_resumed_settings(
    train_dir: Path | None, settings: Settings, overrides: Mapping[str, Any]
) -> Settings:
    """Return the stored settings if `overrides` started the run in `train_dir`, else `settings`.

    So the same command resumes a run even if a default has changed since.
    """
    if not train_dir or not (train_dir / CONFIG).is_file():
        return settings
    config = read_config(train_dir)
    current = {"arch": overrides["arch"]} if "arch" in overrides else {}  # weights may have moved
    is_benchmark = "dataset" in config["settings"]
    if config["given"] | current != overrides or is_benchmark != bool(settings.dataset):
        return settings
    if "method_source_hash" in config["settings"]:  # an edited method must not resume
        current["method_source_hash"] = settings.to_dict().get("method_source_hash")
    return restore_settings(config["settings"] | current)
