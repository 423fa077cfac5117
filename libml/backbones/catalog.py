"""The catalog of pretrained backbones that have a short name."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

# Each merging block's index, and the fraction of the patches that it leaves.
MergeSchedule = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class BackboneSpec:
    """A backbone's Hugging Face repository and revision, and how it is run."""

    repository: str
    revision: str | None  # pinned, so an upstream change cannot alter results or cached embeddings
    license: str | None = None  # the SPDX identifier on the model card; exports embed the weights
    prefix: str = ""  # prepended to every text, as in the encoder's training
    merge_schedule: MergeSchedule = ()


_SBERT, _APACHE = "sentence-transformers/", "Apache-2.0"
_E5_PREFIX = "query:"
# The instruction-tuned E5 models take a task description instead.
_E5_NAME = re.compile(r"(?<![a-z0-9])e5[-_](small|base|large)(?!.*instruct)", re.IGNORECASE)
# `hub.get_revision` of a directory with e5-small's files. Its config.json does not name the model.
_E5_SMALL_HASH = "56a53e4a81dcc9d39e0a23ad9e835b14e66bc1b1948c8ceba7bcd2d5df97252c"
SPECS = {
    "dinov2-small": BackboneSpec(
        "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", _APACHE
    ),
    "dinov2-base": BackboneSpec(
        "facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415", _APACHE
    ),
    "siglip2-base": BackboneSpec(
        "google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2", _APACHE
    ),
    "minilm": BackboneSpec(
        f"{_SBERT}all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41", _APACHE
    ),
    "mpnet": BackboneSpec(
        f"{_SBERT}all-mpnet-base-v2", "e8c3b32edf5434bc2275fc9bab85f82640a19130", _APACHE
    ),
    "e5-small": BackboneSpec(
        "intfloat/e5-small-v2", "ffb93f3bd4047442299a41ebb6fa998a38507c52", "MIT", prefix=_E5_PREFIX
    ),
    "minilm-multilingual": BackboneSpec(
        f"{_SBERT}paraphrase-multilingual-MiniLM-L12-v2",
        "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
        _APACHE,
    ),
    "bert-base": BackboneSpec(
        "google-bert/bert-base-uncased", "86b5e0934494bd15c9632b12f734a8a67f723594", _APACHE
    ),
}
_ALIASES = {spec.repository: alias for alias, spec in SPECS.items()}
# Stored runs depend on these values. They gave the highest cosine with the unmerged embeddings at
# 0.6 of the arithmetic. Earlier merges, or a lower resolution, cost more accuracy.
_MERGE_SCHEDULES = {
    "dinov2-small": ((4, 180 / 256), (6, 112 / 256), (8, 64 / 256)),
    "siglip2-base": ((3, 136 / 196), (4, 104 / 196), (6, 80 / 196), (9, 52 / 196)),
}
_REDUCED_SUFFIX = "-fast"
SPECS |= {
    name + _REDUCED_SUFFIX: replace(SPECS[name], merge_schedule=schedule)
    for name, schedule in _MERGE_SCHEDULES.items()
}
DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE = "dinov2-small-fast+siglip2-base-fast", 224
DEFAULT_TEXT_BACKBONE, DEFAULT_MAX_TOKENS = "e5-small", 2048
FINETUNING_MAX_TOKENS = 256  # one chunk: a training batch is padded, and keeps its activations
MULTILINGUAL_BACKBONE = "minilm-multilingual"


def get_spec(name: str) -> BackboneSpec | None:
    """Return the spec for `name`, or None for a directory. Other repositories are unpinned."""
    if name in SPECS:
        return SPECS[name]
    is_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    if is_repository and not os.path.exists(name.partition("/")[0]):
        return BackboneSpec(name, None)
    return None


def infer_prefix(arch: str, config_name: str, revision: str) -> str:
    """Return the text prefix that a model outside the catalog was trained with, or "".

    Parameters
    ----------
    arch : str
        A Hugging Face repository or a directory.
    config_name : str
        The `_name_or_path` in the model's config.json.
    revision : str
        The result of `hub.get_revision`.
    """
    path = Path(os.path.abspath(arch))
    if path.parent.name == "snapshots":  # the Hugging Face cache: MODEL/snapshots/COMMIT
        path = path.parent.parent
    names = path.name, Path(config_name).name
    return _E5_PREFIX if revision == _E5_SMALL_HASH or any(map(_E5_NAME.search, names)) else ""


def split_arch(arch: str) -> list[str]:
    """Split `arch` at + or a comma. A repository in the catalog is replaced by its short name."""
    if os.path.isdir(os.path.expanduser(arch)):
        return [arch]
    return [_ALIASES.get(name, name) for name in re.split("[+,]", arch)]


def remove_first_reduction(arch: str) -> str:
    """Return `arch` with its first backbone replaced by the one that keeps all tokens."""
    first_name, *other_names = split_arch(arch)
    if first_name in SPECS:
        first_name = first_name.removesuffix(_REDUCED_SUFFIX)
    return "+".join([first_name, *other_names])
