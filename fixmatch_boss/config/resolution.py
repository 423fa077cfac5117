"""Resolving a user's flags to a run's settings. A flag that has no effect is rejected."""

import os
from collections.abc import Collection

from fixmatch_boss.config.methods import load_custom_method
from fixmatch_boss.config.recipes import RECIPES
from fixmatch_boss.config.scopes import Values, is_custom_method
from fixmatch_boss.config.settings import (
    NETWORKS,
    SETTINGS,
    TRAIN_FLAGS,
    EmbeddingSettings,
    FinetuneSettings,
    Settings,
    TrainerSettings,
    get_declared_defaults,
    get_fields,
    validate_flag,
)
from libml.backbones.catalog import SPECS, get_spec, split_arch
from libml.backbones.identity import parse_identity_width
from libml.data.catalog import DEFAULT_DATASET, parse_split
from libml.errors import UserError

_RECIPE_BY_DATASET = {"digits": "digits", "mnist": "fast", "fashion_mnist": "fast"}
_LONG_TAIL_FLAGS = ("imbalance", "head_labeled", "head_unlabeled")
_OFF_AT_ZERO = "delta", "balance", "self_train", "pretrain_epochs"
# Each is the same as an absent setting, and must give the same run identity.
_OMITTED_VALUES = ("self_train", 0), ("pretrain_epochs", 0), ("optimizer", "nesterov")
_UNSUPPORTED_REASONS: dict[type[Settings], str] = {
    EmbeddingSettings: "on a pretrained backbone that is frozen. Add --finetune=2, or --arch=small",
    TrainerSettings: "from scratch: it is for a pretrained backbone",
}


def resolve_settings(
    user_overrides: Values, own_data: bool = False, inherited: Collection[str] = ()
) -> Settings:
    """Validate the user's flags, and fill in the defaults of the data and the recipe.

    This imports a custom `method`, so `user_overrides` must not take one from a stored run.

    Parameters
    ----------
    user_overrides : dict
        Flag values by name, including a custom method's hyperparameters.
    own_data : bool
        Whether the data is the user's, and not a benchmark.
    inherited : collection of str
        The names that come from an earlier run. They are dropped if they do not apply.
    """
    method_settings = _resolve_method_settings(user_overrides, inherited)
    user_overrides = {name: value for name, value in user_overrides.items() if name in TRAIN_FLAGS}
    if user_overrides.get("augment") == "d.d.d":
        user_overrides = user_overrides | {"augment": "cta"}
    user_overrides = {name: validate_flag(name, value) for name, value in user_overrides.items()}
    method = user_overrides.get("method", "boss")
    requested: Values = {"method": method, "balance": 4 * (method == "boss")} | user_overrides
    data_defaults = (
        _get_own_data_defaults(requested) if own_data else _get_benchmark_defaults(requested)
    )
    if not _uses_dataset_recipe(requested):
        data_defaults["recipe"] = "finetune" if "finetune" in requested else "pretrained"
    requested.setdefault("recipe", data_defaults["recipe"])
    if requested["recipe"] not in RECIPES:
        raise UserError(f"--recipe={requested['recipe']} is not one of {', '.join(RECIPES)}.")
    values: Values = (
        get_declared_defaults()
        | data_defaults
        | RECIPES[requested["recipe"]](requested)
        | requested
    )
    _check_network(values)
    values = NETWORKS.get(values["arch"], {}) | values
    settings_class = _select_settings_class(values)
    for name, reason in _find_unused_settings(values).items():
        # Scripts that sweep over methods pass 0 to disable these.
        is_disabled = name in _OFF_AT_ZERO and user_overrides.get(name) == 0
        if name in user_overrides and name not in inherited and not is_disabled:
            raise UserError(f"--{name} has no effect {reason}.")
        values.pop(name, None)
    has_repeat = user_overrides.get("repeat", 1) > 1 and "repeat" not in inherited
    if has_repeat and (values["arch"], values["scales"]) == ("small", 1):
        raise UserError("--repeat has no effect on small's first stage. Raise --scales.")
    if values.get("delta") and values["delta"] >= values.get("confidence", 1):
        raise UserError(
            f"--delta={values['delta']} must be below --confidence={values['confidence']}, or a "
            "rare class would accept every pseudo-label. Lower --delta."
        )
    values = {name: value for name, value in values.items() if (name, value) not in _OMITTED_VALUES}
    return settings_class(**values, **method_settings)


def _resolve_method_settings(overrides: Values, inherited: Collection[str]) -> Values:
    """Return the settings of a custom method, and reject flags that nothing declares."""
    method = validate_flag("method", overrides.get("method", "boss"))
    custom = load_custom_method(method) if is_custom_method(method) else None
    hyperparameters = custom.hyperparameters if custom else {}
    known_names = [*TRAIN_FLAGS, *hyperparameters]
    if unknown := [name for name in overrides if name not in (*known_names, *inherited)]:
        raise UserError(
            f"There is no setting {unknown[0]!r}. With --method={method}, the settings are "
            f"{', '.join(known_names)}."
        )
    if not custom:
        return {}
    values = {
        name: declared.validate_value(overrides.get(name, declared.default))
        for name, declared in hyperparameters.items()
    }
    return {"method_hyperparameters": values or None, "method_source_hash": custom.source_hash}


def restore_settings(stored: Values) -> Settings:
    """Return a stored run's settings, with defaults for newer ones. Imports no custom method."""
    values: Values = get_declared_defaults() | {"balance": 0} | stored
    unused_names = _find_unused_settings(values).keys() - stored.keys()
    return _select_settings_class(values)(
        **{name: value for name, value in values.items() if name not in unused_names}
    )


def _select_settings_class(values: Values) -> type[Settings]:
    if values["arch"] in NETWORKS:
        return TrainerSettings
    return FinetuneSettings if "finetune" in values else EmbeddingSettings


def _get_own_data_defaults(requested: Values) -> Values:
    if "dataset" in requested:
        raise UserError("--dataset names a benchmark, and --labeled your own data. Pass only one.")
    return {"recipe": "fast", "image_size": 32, "mirror": False}


def _get_benchmark_defaults(requested: Values) -> Values:
    split = parse_split(requested.setdefault("dataset", DEFAULT_DATASET))
    benchmark = split.benchmark
    if requested.setdefault("modality", benchmark.modality_name) != benchmark.modality_name:
        raise UserError(f"--dataset={requested['dataset']} contains {benchmark.modality_name}s.")
    has_tail_flag = [name in requested for name in _LONG_TAIL_FLAGS]
    if any(has_tail_flag) and (not all(has_tail_flag) or split.label_count):
        raise UserError(
            "A long-tailed split needs --imbalance, --head_labeled and --head_unlabeled, and the "
            f"whole data set: --dataset={benchmark.name}-0."
        )
    if benchmark.modality_name == "text" and (any(has_tail_flag) or split.is_prototype_set):
        raise UserError(
            f"{benchmark.name} has only random splits, such as {benchmark.name}.1@100-0."
        )
    if split.label_count is None and requested["method"] != "supervised" and not any(has_tail_flag):
        raise UserError(
            f"--dataset={requested['dataset']} uses every label, so it needs --method=supervised. "
            f"For one label per class, write {benchmark.name}.1@{len(benchmark.classes)}-1."
        )
    in_boss_paper = requested["method"] in ("boss", "fixmatch", "supervised") or is_custom_method(
        requested["method"]
    )
    recipe = "boss_paper" if in_boss_paper else "meta_t_paper"
    if requested.get("pretrain_epochs"):  # no paper pretrains
        recipe = "fast"
    recipe = _RECIPE_BY_DATASET.get(benchmark.name, recipe)
    recipe = "meta_t_text" if benchmark.modality_name == "text" else recipe
    return {"recipe": recipe, "image_size": benchmark.image_size, "mirror": benchmark.mirror}


def _uses_dataset_recipe(requested: Values) -> bool:
    """Return whether the run trains from scratch or by a paper's recipe."""
    if requested.get("modality") == "text":
        return "dataset" in requested
    if "arch" in requested or "finetune" in requested:
        return requested.get("arch") in NETWORKS
    if requested.get("pretrain_epochs") or requested.get("recipe") == "fast_gpu":
        return True
    return "dataset" in requested or requested["method"] not in ("boss", "supervised")


def _check_embedding_input(values: Values) -> None:
    if "finetune" in values:
        raise UserError("--finetune needs the images or texts: embeddings have no backbone.")
    if not parse_identity_width(values["arch"]):
        raise UserError(f"--arch={values['arch']} has no effect on embeddings. Omit it.")
    for name, allowed in {"method": ("boss", "supervised"), "recipe": ("pretrained",)}.items():
        if values[name] not in allowed:
            raise UserError(
                f"--{name}={values[name]} trains a network, which needs the images or texts and "
                "not their embeddings."
            )


def _check_network(values: Values) -> None:
    arch = values["arch"]
    if values["modality"] == "embedding":
        return _check_embedding_input(values)
    for member in () if arch in NETWORKS else split_arch(arch):
        if not get_spec(member) and not os.path.isdir(os.path.expanduser(member)):
            known = ", ".join([*SPECS, *NETWORKS] if member == arch else SPECS)
            raise UserError(f"--arch={member} is not one of {known}, and not a directory.")
    if arch in NETWORKS and values["modality"] == "text":
        raise UserError(f"--arch={arch} is for images. Texts need a pretrained backbone.")
    on_backbone = values["recipe"] in ("pretrained", "finetune", "meta_t_text")
    if (arch in NETWORKS) == on_backbone:
        raise UserError(f"--recipe={values['recipe']} is not for --arch={arch}. Omit one of them.")
    if values["recipe"] == "pretrained" and "finetune" in values:
        raise UserError("--recipe=pretrained keeps the backbone frozen. Omit it or --finetune.")
    if values["recipe"] == "meta_t_text" and values["modality"] != "text":
        raise UserError("--recipe=meta_t_text is for texts.")
    if _select_settings_class(values) is EmbeddingSettings and values["method"] not in (
        "boss",
        "supervised",
    ):
        raise UserError(
            f"--method={values['method']} trains a network. Add --finetune=2, or for images from "
            "scratch --arch=small."
        )


def _find_unused_settings(values: Values) -> dict[str, str]:
    """Return the settings that this run would ignore, each with the reason."""
    settings_class, reasons = _select_settings_class(values), {}
    class_fields = get_fields(settings_class)
    for name, field in SETTINGS.items():
        causes = (scope(values) for scope in field.metadata["scope"])
        if (
            reason := next(filter(None, causes), None)
            if name in class_fields
            else _UNSUPPORTED_REASONS[settings_class]
        ):
            reasons[name] = reason
    return reasons
