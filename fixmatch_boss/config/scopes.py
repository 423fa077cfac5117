"""Scopes: conditions under which a setting applies. Each returns None, or why it does not."""

from collections.abc import Callable
from typing import Any

Values = dict[str, Any]
Scope = Callable[[Values], str | None]


def create_scope(is_unused: Callable[[Values], object], reason: str) -> Scope:
    """Return a scope that excludes runs for which `is_unused`. `reason` is a format string."""
    return lambda values: reason.format_map(values) if is_unused(values) else None


def is_custom_method(method: str) -> bool:
    """Return whether `method` is a user's `module:Class`, and not a built-in name."""
    return ":" in method


BENCHMARK = create_scope(
    lambda v: "dataset" not in v, "on your own data: it subsamples a benchmark"
)
OWN_DATA = create_scope(lambda v: "dataset" in v, "on a benchmark")
POOL = create_scope(
    lambda v: v["method"] == "supervised", "with --method=supervised, which does not use the pool"
)
BALANCING = create_scope(
    lambda v: v["method"] == "fixmatch", "on plain FixMatch: with balancing, it is --method=boss"
)
CLASS_COUNTS = create_scope(lambda v: not v["balance"], "with --balance=0")
THRESHOLD_OFFSET = create_scope(
    lambda v: v["balance"] not in (1, 4),
    "with --balance={balance}: use balance 1 or 4, or omit it",
)
ALIGNMENT = create_scope(lambda v: not v["align"], "with --align=0")
PRIOR = create_scope(
    lambda v: (
        not (
            v["balance"]
            or v["align"]
            or is_custom_method(v["method"])
            or v["method"] == "softmatch"
        )
    ),
    "with --balance=0",
)
FIXED_THRESHOLD = create_scope(
    lambda v: v["method"] in ("meta_t", "freematch", "softmatch", "dash"),
    "with --method={method}, which sets its own thresholds",
)
META_T = create_scope(
    lambda v: v["method"] != "meta_t" and not is_custom_method(v["method"]),
    "without --method=meta_t",
)
CTAUGMENT = create_scope(lambda v: v.get("augment") != "cta", "without --augment=cta")
CUTOUT = create_scope(
    lambda v: v.get("augment") in ("gentle", "auto", "rand3"),
    "with --augment={augment}, which sets its own",
)
IMAGE = create_scope(lambda v: v["modality"] != "image", "on {modality}s")
TEXT = create_scope(lambda v: v["modality"] != "text", "on {modality}s")
SCRATCH = create_scope(lambda v: "finetune" in v, "with --finetune")
CACHED_VIEWS = create_scope(
    lambda v: v.get("finetune") == "all" or v.get("augment") == "cta",
    "with --finetune=all or --augment=cta, whose views cannot be cached",
)
TEACHER = create_scope(
    lambda v: "finetune" in v and not v.get("views"), "with --finetune, unless --views is above 0"
)
CLASS_NAMES = create_scope(lambda v: not v["use_names"], "with --nouse_names")
FROZEN_START = create_scope(lambda v: v.get("start") == "fresh", "with --start=fresh")
STAGES = create_scope(lambda v: v["arch"] == "resnet50", "on resnet50, whose stages are fixed")
PRETRAINING = create_scope(lambda v: not v.get("pretrain_epochs"), "without --pretrain_epochs")
NESTEROV = create_scope(lambda v: v.get("optimizer") == "muon", "with --optimizer=muon")
