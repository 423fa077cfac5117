"""Recipes: named sets of defaults. Each function takes the user's settings and returns defaults."""

from collections.abc import Callable

from fixmatch_boss.config.scopes import Values
from libml.backbones import catalog

UNKNOWN_PRIOR_ALIGN_LIMIT = 1.5  # the alignment's logit limit when the prior is unknown
WARP_CUTOUT = 0.3  # as a fraction of the image side
CACHED_VIEW_COUNT = 1  # strong views per pool image, when fine-tuning; 2 gained no more
GPU_RECIPES = "fast_gpu", "boss_paper", "meta_t_paper", "meta_t_imagenet", "fixmatch_paper"


def get_fast_defaults(overrides: Values) -> Values:
    """MNIST in about a minute on two cores."""
    values = {
        "arch": "small",
        "batch": 10,
        "uratio": 10,
        "train_kimg": 40.0,
        "lr": 0.03,
        "wd": 5e-4,
        "mom": 0.9,
        "augment": "warp",
        "cutout": WARP_CUTOUT,
        "weak_pass": "separate",
        "count_window": 10,
    }
    if overrides["method"] == "boss" and overrides["balance"]:
        values |= {"align": 0.03, "confidence": 0.8, "guide": 0.3}
    if not overrides.keys() & {"dataset", "cutout"}:
        values["augment"] = "auto"
    if not overrides.keys() & {"dataset", "class_prior"}:
        # The prior is unknown, so a rare class must not be pushed to a uniform proportion.
        values["align_limit"] = UNKNOWN_PRIOR_ALIGN_LIMIT
    return (
        values | _get_warm_start_defaults(overrides) if overrides.get("pretrain_epochs") else values
    )


def _get_warm_start_defaults(overrides: Values) -> Values:
    """After pretraining: a wider network, and a short run that stays close to its teacher."""
    values = {
        "filters": 32,
        "train_kimg": 5.0,
        "optimizer": "muon",
        "schedule": "linear",
        "lr": 0.003,
        "wd": 0.1,
        "wu": 4.0,  # the pseudo-labels say more than ten images do
        "augment": "warp" if "cutout" in overrides else "gentle",
    }
    if overrides["method"] == "boss" and overrides["balance"]:
        # So small a network loses accuracy once the teacher's exponent falls below a half.
        values |= {"confidence": 0.7, "guide": 2.0}
    return values


def get_fast_gpu_defaults(overrides: Values) -> Values:
    """Pretraining and BOSS on small photos, sized for ten minutes of one GPU on CIFAR-10."""
    values = {
        "pretrain_epochs": 300,
        "pretrain_batch": 1024,
        "arch": "resnet10",
        "batch": 32,
        "uratio": 32,
        "train_kimg": 320.0,
        "lr": 0.01,
        "augment": "warp",  # a long run needs FixMatch's stronger views
    }
    defaults = get_fast_defaults(overrides) | _get_warm_start_defaults(overrides)
    if "guide" in defaults:  # a large network should outgrow its teacher
        defaults["guide"] = 1.0
    del defaults["filters"]  # the architecture's own width
    return defaults | values


def get_digits_defaults(overrides: Values) -> Values:
    """The built-in digits, enlarged so that a shift or a rotation does not destroy them."""
    return get_fast_defaults(overrides) | {"image_size": 20, "cutout": 0.25, "train_kimg": 24.0}


def get_boss_paper_defaults(overrides: Values) -> Values:
    """Smith and Conovaloff's runs: hours on a fast GPU."""
    values = {
        "arch": "resnet",
        "train_kimg": 32768.0,
        "mom": 0.88,
        "augment": "cta",
        "cta_translation": "pixels",
        "weak_pass": "joint",
    }
    if not overrides["balance"]:
        return values | {"batch": 64, "uratio": 7, "lr": 0.03, "wd": 5e-4}
    confidence = 0.9 if overrides["balance"] in (2, 3) else 0.95
    return values | {"batch": 30, "uratio": 9, "lr": 0.06, "wd": 8e-4, "confidence": confidence}


def get_meta_t_paper_defaults(overrides: Values) -> Values:
    """Wei et al.'s runs: 307,200 steps."""
    values = {
        "arch": "resnet",
        "batch": 32,
        "uratio": 6,
        "train_kimg": 9600.0,
        "lr": 0.03,
        "schedule": "steps",
        "wd": 5e-4,
        "mom": 0.9,
        "augment": "rand",
        "weak_pass": "joint",
    }
    name = overrides.get("dataset", "")
    if name.startswith("cifar100"):
        return values | {"filters": 128, "wd": 1e-3}
    return values | {"scales": 4, "uratio": 4} if name.startswith("stl10") else values


def get_fixmatch_paper_defaults(overrides: Values) -> Values:
    """The runs that Wei et al. quote for FixMatch and FlexMatch: 2²⁰ steps of 64 + 448 images."""
    changes = {"batch": 64, "uratio": 7, "train_kimg": 65536.0, "schedule": "cosine"}
    return get_meta_t_paper_defaults(overrides) | changes | {"augment": "rand3"}


def get_meta_t_imagenet_defaults(overrides: Values) -> Values:
    """The same on ImageNet, passed as class directories."""
    changes = {"arch": "resnet50", "uratio": 2, "image_size": 224, "mirror": True}
    return get_meta_t_paper_defaults(overrides) | changes


def get_pretrained_defaults(overrides: Values) -> Values:
    """A frozen pretrained backbone, for the user's own data."""
    if overrides.get("modality") == "text":
        values = {"arch": catalog.DEFAULT_TEXT_BACKBONE, "max_tokens": catalog.DEFAULT_MAX_TOKENS}
    else:
        values = {"arch": catalog.DEFAULT_BACKBONE, "image_size": catalog.DEFAULT_IMAGE_SIZE}
    return values | {"use_names": True}


def get_finetune_defaults(overrides: Values) -> Values:
    """Fine-tuning from the frozen backbone's result, in batches that fit a laptop."""
    blocks = overrides.get("finetune", "2")
    # A vision transformer's last two blocks gained most at 2e-4. More blocks need a lower rate.
    uses_low_rate = blocks == "all" or overrides.get("modality") == "text"
    values = {
        "finetune": blocks,
        "batch": 8,
        "uratio": 2,
        "train_kimg": 2.0,
        "lr": 2e-5 if uses_low_rate else 4e-4 / max(2, int(blocks)),
        "blend": 1.0 if uses_low_rate else 0.5,  # weight interpolation (Wortsman et al., 2022)
        "wd": 0.01,
        "dropout": 0.1,
        "confidence": 0.8,
        "augment": "warp" if "cutout" in overrides else "auto",
        "cutout": WARP_CUTOUT,
        "weak_pass": "separate",
        "count_window": 10,
    }
    needs_fresh_views = overrides.get("start") == "fresh" or overrides.get("augment") == "cta"
    if not uses_low_rate and not needs_fresh_views and overrides.get("views") != 0:
        values |= {
            "views": CACHED_VIEW_COUNT,
            "train_kimg": 1.0,  # a longer run memorizes the cached views
            "lr": 1e-3 / int(blocks) ** 2,
            "blend": 1.0,
            "schedule": "linear",
            "guide": 10.0,  # the frozen result knows what the other backbones and the names do
        }
    if overrides.get("modality") == "text":
        values["max_tokens"] = catalog.FINETUNING_MAX_TOKENS
    return get_pretrained_defaults(overrides) | values


def get_meta_t_text_defaults(overrides: Values) -> Values:
    """Wei et al.'s runs on BERT-base, with an epoch taken as 1,024 steps."""
    return {
        "arch": "bert-base",
        "max_tokens": 512,
        "finetune": "all",
        "start": "fresh",
        "batch": 32,
        "uratio": 8,
        "train_kimg": 6400.0,
        "lr": 1e-5,
        "schedule": "late_steps",
        "wd": 0.01,
        "dropout": 0.1,
        "weak_pass": "joint",
        "meta_hidden": 1000,
    }


RECIPES: dict[str, Callable[[Values], Values]] = {
    "fast": get_fast_defaults,
    "fast_gpu": get_fast_gpu_defaults,
    "digits": get_digits_defaults,
    "boss_paper": get_boss_paper_defaults,
    "meta_t_paper": get_meta_t_paper_defaults,
    "meta_t_imagenet": get_meta_t_imagenet_defaults,
    "fixmatch_paper": get_fixmatch_paper_defaults,
    "pretrained": get_pretrained_defaults,
    "finetune": get_finetune_defaults,
    "meta_t_text": get_meta_t_text_defaults,
}
