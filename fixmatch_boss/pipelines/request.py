"""A validated request to train. Building one needs no TensorFlow, so mistakes fail at once."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fixmatch_boss.config import class_names
from fixmatch_boss.config.paths import (
    get_cache_directory,
    get_data_directory,
    require_outputs_outside,
)
from fixmatch_boss.config.recipes import UNKNOWN_PRIOR_ALIGN_LIMIT
from fixmatch_boss.config.resolution import resolve_settings
from fixmatch_boss.config.settings import Settings, TrainerSettings, validate_flag
from fixmatch_boss.pipelines.backbones import infer_data_flags, make_arch_absolute
from fixmatch_boss.pipelines.inheritance import inherit_flags, load_parent, restore_resumed_settings
from fixmatch_boss.pipelines.user_data import SOURCE_FLAGS, UserData, open_user_data
from fixmatch_boss.runs.run import Run
from libml.data.catalog import DEFAULT_DATASET
from libml.distributed.runtime import start_tensorflow
from libml.errors import UserError
from libml.io.files import is_path
from libml.io.tables import is_dataframe

log = logging.getLogger(__name__)

_GRADIENT_FLAGS = ("steps_per_call", "deterministic")
_EXECUTION_FLAGS = ("strategy", "precision", *_GRADIENT_FLAGS)
_READING_FLAGS = ("path_column", "label_column", "replace_labels")


@dataclass(frozen=True)
class TrainRequest:
    """Everything that one `train` call needs: resolved settings, opened data and paths."""

    settings: Settings
    user_overrides: dict[str, Any]  # the settings that the user chose, which later rounds inherit
    user_data: UserData | None  # None for a benchmark
    train_dir: Path | None
    data_dir: Path
    cache_dir: Path
    parent: Run | None
    reuses_parent: bool  # whether self-training starts from the parent's predictions
    source_paths: dict[str, str] = field(default_factory=dict)  # absolute, by flag
    strategy: str = "auto"
    precision: str = "auto"
    steps_per_call: int | None = None
    deterministic: bool = False

    @property
    def name(self) -> str:
        """The data's name, for the default run directory."""
        pool_path = self.source_paths.get("unlabeled", f"{self.settings.modality}s")
        return self.settings.dataset or Path(pool_path).name

    def resolve_self_training_settings(self) -> TrainerSettings:
        """Return the second round's settings. Flags hold for both rounds."""
        if self.settings.recipe == "boss_paper":  # the paper self-trains without balancing
            overrides = {"mom": 0.9} | self.user_overrides | {"balance": 0}
        else:  # no class can be under-predicted now, so the pool may show its true proportions
            guide = {k: v for k, v in self.settings.to_dict().items() if k == "guide"}
            overrides = {"align_limit": UNKNOWN_PRIOR_ALIGN_LIMIT} | guide | self.user_overrides
        settings = resolve_settings(overrides, bool(self.user_data), inherited=overrides)
        assert isinstance(settings, TrainerSettings)
        return settings


def build_request(arguments: Mapping[str, Any]) -> TrainRequest:
    """Build the request for `train`'s `arguments`: inherit, open the data, resolve, validate."""
    flags = normalize_arguments(arguments)
    train_dir = Path(flags.pop("train_dir")).expanduser() if "train_dir" in flags else None
    cache_dir = get_cache_directory(flags.pop("cache_dir", None))
    execution, reading = (
        {name: validate_flag(name, flags.pop(name)) for name in names if name in flags}
        for names in (_EXECUTION_FLAGS, _READING_FLAGS)
    )
    parent = load_parent(flags.pop("from_run", None) or flags.pop("from", None), cache_dir)
    _check_reading_flags(reading, flags, parent)
    reuses_parent = bool(parent and flags.get("self_train"))
    inherited = inherit_flags(parent, flags, train_dir) if parent else {}
    flags = inherited | flags

    sources = {name: flags.pop(name) for name in SOURCE_FLAGS if name in flags}
    if sources and "data_dir" in flags:
        raise UserError("--data_dir has no effect on your own data: it holds the benchmarks.")
    data_dir, user_data = get_data_directory(flags.pop("data_dir", None)), None
    if sources:
        require_outputs_outside(
            sources.values(), train_dir=train_dir or "experiments", cache_dir=cache_dir
        )
        user_data = open_user_data(sources, flags, parent, cache_dir, **reading)
        flags |= infer_data_flags(user_data.pool or user_data.labeled, flags)

    if ":" in str(flags.get("method")):  # resolving imports the method, which may create tensors
        start_tensorflow(execution.get("strategy", "auto"))
    settings = resolve_settings(flags, bool(sources), inherited)
    _check_execution_flags(execution, settings)
    _check_sources(sources, settings, parent)
    if settings.dataset == DEFAULT_DATASET:
        log.info("Training on the built-in digits, one label per class. --help lists other data.")
    overrides = {name: value for name, value in settings.to_flags().items() if name in flags}
    if settings.has_backbone and "arch" in overrides:
        overrides["arch"] = make_arch_absolute(settings.arch)
    paths = {
        name: os.path.abspath(os.path.expanduser(source))
        for name, source in (sources or {"data_dir": data_dir}).items()
        if is_path(source)
    }
    return TrainRequest(
        restore_resumed_settings(train_dir, settings, overrides),
        *(overrides, user_data, train_dir, data_dir, cache_dir, parent, reuses_parent, paths),
        **execution,
    )


def normalize_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return Python `arguments` as flag values: no None, and paths, names and priors as text."""
    flags = {name: value for name, value in arguments.items() if value is not None}
    if empty := [name for name, value in flags.items() if isinstance(value, str) and not value]:
        raise UserError(f"--{empty[0]} is empty. Give it a value, or leave it out.")
    if "class_names" in flags:
        flags["class_names"] = class_names.normalize_class_names(flags["class_names"])
    prior = flags.get("class_prior", "")
    if hasattr(prior, "items"):  # a dict, or a pandas Series with its index
        flags["class_prior"] = ",".join(f"{name}:{weight}" for name, weight in prior.items())
    elif isinstance(prior, Iterable) and not isinstance(prior, str):
        flags["class_prior"] = ",".join(map(str, prior))
    return {name: os.fspath(value) if is_path(value) else value for name, value in flags.items()}


def _check_reading_flags(
    reading: Mapping[str, Any], flags: Mapping[str, Any], parent: Run | None
) -> None:
    if reading.get("replace_labels") and not (parent and "labeled" in flags):
        raise UserError("--replace_labels has no effect without --from and --labeled.")
    has_table = any(is_path(x) or is_dataframe(x) for x in map(flags.get, ("labeled", "test")))
    if reading.keys() & {"path_column", "label_column"} and not has_table:
        raise UserError("--path_column and --label_column have no effect without a table.")


def _check_execution_flags(execution: Mapping[str, Any], settings: Settings) -> None:
    if settings.modality == "embedding" and "precision" in execution:
        raise UserError("--precision has no effect on embeddings: it is for a backbone.")
    if not isinstance(settings, TrainerSettings):
        if unused := execution.keys() & _GRADIENT_FLAGS:
            raise UserError(
                f"--{min(unused)} has no effect on a pretrained backbone that is frozen."
            )
    elif execution.get("precision") == "int8":
        raise UserError(
            "--precision=int8 is for a pretrained backbone that is frozen, and cannot train."
        )


def _check_sources(sources: Mapping[str, Any], settings: Settings, parent: Run | None) -> None:
    if sources and not (parent or "labeled" in sources or "class_names" in settings.to_dict()):
        alternative = " or --class_names" * (settings.modality != "embedding")
        raise UserError(
            f"Your own {settings.modality}s need --labeled{alternative}. "
            "suggest finds some to label."
        )
    if sources and "unlabeled" not in sources and settings.method != "supervised":
        raise UserError("Give the pool with --unlabeled, or train with --method=supervised.")
