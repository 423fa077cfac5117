"""Every setting of a run, with its help text and allowed values, and the index of all flags."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from fixmatch_boss.config import scopes
from fixmatch_boss.config.declarations import (
    BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    allow_choices,
    allow_range,
    declare_setting,
    validate_value,
)
from fixmatch_boss.config.options import CommandOptions, RuntimeOptions
from fixmatch_boss.config.scopes import BALANCING, BENCHMARK, IMAGE, POOL, SCRATCH, TEXT
from libml.backbones import catalog

METHODS = {
    "boss": "fixmatch_boss.trainers.boss:Boss",
    "fixmatch": "fixmatch_boss.trainers.fixmatch:FixMatch",
    "meta_t": "fixmatch_boss.trainers.meta_t:MetaT",
    "flexmatch": "fixmatch_boss.trainers.flexmatch:FlexMatch",
    "freematch": "fixmatch_boss.trainers.freematch:FreeMatch",
    "softmatch": "fixmatch_boss.trainers.softmatch:SoftMatch",
    "dash": "fixmatch_boss.trainers.dash:Dash",
    "supervised": "fixmatch_boss.trainers.supervised:Supervised",
}
NETWORKS = {
    "small": {"filters": 16, "repeat": 2, "scales": 3},
    "resnet": {"filters": 32, "repeat": 4, "scales": 3},
    "shake": {"filters": 32, "repeat": 4, "scales": 3},
    "resnet10": {"filters": 64, "repeat": 1, "scales": 3},
    "resnet50": {"filters": 64},
}
FLAG_ALIASES = {"delT": "delta", "from": "from_run", "dry-run": "dry_run"}
# Stored with a run's settings, but computed from the custom method and never passed as flags.
_DERIVED_SETTINGS = "method_hyperparameters", "method_source_hash"
_METHOD_RULE: Rule = (
    lambda value: value in METHODS or scopes.is_custom_method(value),
    f"one of {', '.join(METHODS)}, or module:Class",
)
_BLOCK_COUNT_RULE: Rule = (
    lambda value: value == "all" or (value.isdecimal() and int(value) > 0),
    "a number above 0, or all",
)


@dataclass(frozen=True)
class Settings:
    """The settings that determine any run's result. A setting outside its scope is None."""

    dataset: str = declare_setting(
        "A benchmark, as NAME.SEED@SIZE-VALID. Default: the built-in digits."
    )
    imbalance: float = declare_setting(
        "Sample a long-tailed split by --seed, with this ratio of largest to smallest class.",
        allow_range(1, 1e6),
        scope=(BENCHMARK,),
    )
    head_labeled: int = declare_setting(
        "Labeled images in a long-tailed split's largest class.", POSITIVE, scope=(BENCHMARK,)
    )
    head_unlabeled: int = declare_setting(
        "Unlabeled images in a long-tailed split's largest class.", POSITIVE, scope=(BENCHMARK,)
    )
    method: str = declare_setting("The training method. Default: boss.", _METHOD_RULE)
    recipe: str = declare_setting("A named set of defaults. Default: chosen by the data.")
    seed: int = declare_setting(
        "Seeds the weights, the batches and the augmentation.", allow_range(0, 2**31 - 1), 1
    )
    balance: int = declare_setting(
        "BOSS's class balancing method; 0 is none.",
        allow_choices(0, 1, 2, 3, 4),
        scope=(POOL, BALANCING),
    )
    class_prior: str = declare_setting(
        "The pool's class proportions, if known: even, or cat:3,dog:1, or 3,1.",
        scope=(POOL, BALANCING, scopes.PRIOR),
    )
    arch: str = declare_setting(
        "From scratch: small, resnet, shake, resnet10 or resnet50. Pretrained: dinov2-small, "
        "dinov2-base, siglip2-base, dinov2-small-fast, siglip2-base-fast; for texts e5-small, "
        "minilm, mpnet, minilm-multilingual, bert-base; or a "
        "Hugging Face repository, or a weights directory, or several joined by +. Default: "
        f"{catalog.DEFAULT_BACKBONE} for your images, {catalog.DEFAULT_TEXT_BACKBONE} for texts."
    )
    modality: str = declare_setting(
        "The type of the items. Default: inferred from the data.",
        allow_choices("image", "text", "embedding"),
        "image",
    )
    image_size: int = declare_setting(
        "The side in pixels that images are resized to.", allow_range(8, 1024), scope=(IMAGE,)
    )
    max_tokens: int = declare_setting(
        "Truncate texts to this many tokens. If that exceeds the backbone's maximum, long texts "
        "are read in chunks.",
        allow_range(8, 4096),
        scope=(TEXT,),
    )
    text_column: str = declare_setting(
        "The table column of the texts; several, separated by commas, are joined.",
        scope=(TEXT, scopes.OWN_DATA),
    )

    @property
    def has_backbone(self) -> bool:
        """Whether `arch` names pretrained weights. The subclass determines their use."""
        return self.arch not in NETWORKS

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that apply to this run, as config.json stores them."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def to_flags(self) -> dict[str, Any]:
        """Return the settings as flags of `train`, with a custom method's hyperparameters."""
        values = self.to_dict()
        flags = {name: value for name, value in values.items() if name not in _DERIVED_SETTINGS}
        return flags | values.get("method_hyperparameters", {})

    def get_display_flags(self) -> dict[str, Any]:
        """Return the flags to display to the user."""
        return {k: v for k, v in self.to_flags().items() if (k, v) != ("modality", "image")}


@dataclass(frozen=True)
class EmbeddingSettings(Settings):
    """The settings of a run that fits a head to a frozen backbone's embeddings."""

    ignore_class: str = declare_setting(
        "The class of out-of-distribution items, which is never predicted. Default: ignore.",
        default="ignore",
        scope=(scopes.OWN_DATA, scopes.FROZEN_START),
    )
    use_names: bool = declare_setting(
        "Whether class names act as supervision, if a backbone has a text encoder. Default: yes.",
        default=False,
        scope=(POOL, scopes.FROZEN_START),
    )
    class_names: str = declare_setting(
        "Classes as cat,dog or as a CSV of name and description. They need no labels.",
        scope=(POOL, scopes.OWN_DATA, scopes.FROZEN_START, scopes.CLASS_NAMES),
    )

    def get_display_flags(self) -> dict[str, Any]:
        """Return the flags to display. The frozen path shares BOSS's flags, but does not run it."""
        hidden = {"method": "boss", "balance": 4}
        return {
            name: value
            for name, value in super().get_display_flags().items()
            if hidden.get(name) != value
        }


@dataclass(frozen=True)
class TrainerSettings(Settings):
    """The settings of a run that trains a network by gradient steps."""

    delta: float = declare_setting(
        "The most by which balance 1 and 4 lower a rare class's threshold.",
        BELOW_ONE,
        0.25,
        (POOL, BALANCING, scopes.THRESHOLD_OFFSET),
    )
    align: float = declare_setting(
        "The rate of distribution alignment toward the class prior; 0 disables it.",
        allow_range(0, 1),
        0.0,
        (POOL, BALANCING),
    )
    align_limit: float = declare_setting(
        "The maximum logit bias that --align may apply to a class.",
        POSITIVE,
        12.0,
        (POOL, BALANCING, scopes.ALIGNMENT),
    )
    guide: float = declare_setting(
        "The fraction of the run during which a teacher guides the pseudo-labels: the frozen "
        "result with --finetune, on the pretrained features with --pretrain_epochs, else on HOG "
        "features if they separate the classes. It also estimates an unknown class prior. 0 "
        "disables it; above 1, it still has weight at the end.",
        allow_range(0, 10),
        0.0,
        (POOL, BALANCING, scopes.TEACHER),
    )
    pretrain_epochs: int = declare_setting(
        "Epochs of self-supervised pretraining (SimCLR) on the pool, before --method; 0 is none.",
        NON_NEGATIVE,
        scope=(POOL, SCRATCH),
    )
    pretrain_batch: int = declare_setting(
        "Images per pretraining step.",
        allow_range(2, 16384),
        256,
        (POOL, SCRATCH, scopes.PRETRAINING),
    )
    count_window: int = declare_setting(
        "Accumulate BOSS's class counts until this many items of the rarest class are expected; "
        "0 counts only the current batch.",
        NON_NEGATIVE,
        0,
        (POOL, BALANCING, scopes.CLASS_COUNTS),
    )
    self_train: int = declare_setting(
        "Add this many confident images per class to the labeled ones, and train again.",
        NON_NEGATIVE,
        scope=(POOL, SCRATCH),
    )
    confidence: float = declare_setting(
        "The confidence threshold for pseudo-labels.",
        allow_range(0, 1),
        0.95,
        (POOL, scopes.FIXED_THRESHOLD),
    )
    meta_period: int = declare_setting(
        "Steps between updates of Meta-T's threshold network.", POSITIVE, 1, (scopes.META_T,)
    )
    meta_hidden: int = declare_setting(
        "Hidden units of Meta-T's threshold network.", allow_range(1, 10_000), 100, (scopes.META_T,)
    )
    wu: float = declare_setting("The weight of the unlabeled loss.", NON_NEGATIVE, 1.0, (POOL,))
    batch: int = declare_setting("Labeled items per step.", POSITIVE)
    uratio: int = declare_setting("Unlabeled items per labeled item.", POSITIVE, scope=(POOL,))
    train_kimg: float = declare_setting(
        "The training length, in units of 1,024 labeled items.", POSITIVE
    )
    lr: float = declare_setting("The initial learning rate.", POSITIVE)
    schedule: str = declare_setting(
        "The learning rate schedule: cosine, a short warm-up and linear decay (linear), or tenfold "
        "decay after each third (steps) or after a half and three quarters (late_steps).",
        allow_choices("cosine", "linear", "steps", "late_steps"),
        "cosine",
    )
    wd: float = declare_setting(
        "Weight decay of the kernels: an L2 term, or decoupled for Muon and fine-tuning.",
        NON_NEGATIVE,
    )
    optimizer: str = declare_setting(
        "SGD with Nesterov momentum, or Muon.", allow_choices("nesterov", "muon"), scope=(SCRATCH,)
    )
    mom: float = declare_setting("Nesterov momentum.", BELOW_ONE, scope=(SCRATCH, scopes.NESTEROV))
    augment: str = declare_setting(
        "The strong augmentation. d.d.d means cta; auto selects gentle for low-variance images, "
        "else warp.",
        allow_choices("cta", "d.d.d", "rand", "rand3", "warp", "gentle", "auto"),
        scope=(POOL, IMAGE),
    )
    cta_translation: str = declare_setting(
        "CTAugment's maximum translation: 0.3 of the side, or 0.3 pixels as in FixMatch's code.",
        allow_choices("side", "pixels"),
        "side",
        (POOL, IMAGE, scopes.CTAUGMENT),
    )
    cutout: float = declare_setting(
        "The strong view's cutout size, as a fraction of the side.",
        allow_range(0, 1),
        0.5,
        (POOL, IMAGE, scopes.CUTOUT),
    )
    mirror: bool = declare_setting("Whether to augment with horizontal flips.", scope=(IMAGE,))
    weak_pass: str = declare_setting(
        "Pseudo-label in the training batch (joint), or faster in a forward-only pass (separate).",
        allow_choices("joint", "separate"),
        scope=(POOL,),
    )
    filters: int = declare_setting(
        "Channels in the network's first stage.", allow_range(2, 1024), scope=(SCRATCH,)
    )
    repeat: int = declare_setting(
        "Blocks per stage.", allow_range(1, 64), scope=(SCRATCH, scopes.STAGES)
    )
    scales: int = declare_setting(
        "The number of network stages.", allow_range(1, 6), scope=(SCRATCH, scopes.STAGES)
    )
    method_hyperparameters: dict = declare_setting(
        "A custom method's hyperparameter values, by name."
    )
    method_source_hash: str = declare_setting("A hash of a custom method's source.")

    @property
    def steps(self) -> int:
        """The number of training steps."""
        return math.ceil(self.train_kimg * 1024 / self.batch)

    @property
    def unlabeled_batch(self) -> int:
        """The global unlabeled batch size."""
        return self.batch * (self.uratio or 0)


@dataclass(frozen=True)
class FinetuneSettings(TrainerSettings, EmbeddingSettings):
    """The settings of a run that trains a pretrained backbone by gradient steps."""

    finetune: str = declare_setting(
        "Train the backbone's last N blocks, or all of it, by --method.", _BLOCK_COUNT_RULE
    )
    start: str = declare_setting(
        "Fine-tuning starts from the frozen backbone's result, or with a fresh head.",
        allow_choices("frozen", "fresh"),
        "frozen",
    )
    views: int = declare_setting(
        "Strong views per pool image that the frozen blocks encode once, for a cache. 0 augments "
        "at every step and trains all joined backbones, which is far slower.",
        allow_range(0, 16),
        scope=(IMAGE, scopes.FROZEN_START, scopes.CACHED_VIEWS),
    )
    blend: float = declare_setting(
        "Interpolates between the initial weights (0) and the fine-tuned weights (1).",
        allow_range(0, 1),
        1.0,
    )
    dropout: float = declare_setting("The backbone's dropout rate.", BELOW_ONE, scope=(TEXT,))
    paraphrase_column: str = declare_setting(
        "The column of the pool's table with each text's strong view. Default: paraphrase.",
        scope=(POOL, TEXT, scopes.OWN_DATA),
    )

    def get_display_flags(self) -> dict[str, Any]:
        return Settings.get_display_flags(self)


def get_fields(*classes: type) -> dict[str, dataclasses.Field]:
    """Return the fields of the dataclasses `classes`, by name."""
    return {field.name: field for cls in classes for field in dataclasses.fields(cls)}


SETTINGS = get_fields(FinetuneSettings)
FIELDS = {
    name: field
    for name, field in get_fields(FinetuneSettings, RuntimeOptions, CommandOptions).items()
    if name not in _DERIVED_SETTINGS
}
TRAIN_FLAGS = [name for name in get_fields(FinetuneSettings, RuntimeOptions) if name in FIELDS]


def get_declared_defaults() -> dict[str, Any]:
    """Return the defaults that apply when no recipe overrides them."""
    defaults = {name: field.metadata["default"] for name, field in SETTINGS.items()}
    return {name: value for name, value in defaults.items() if value is not None}


def validate_flag(name: str, value: Any) -> Any:
    """Return `value` as the type of the flag `name`, or raise `UserError` if it is not allowed."""
    value = str(value) if name == "finetune" else value
    return validate_value(name, value, FIELDS[name].type, FIELDS[name].metadata["rule"])
