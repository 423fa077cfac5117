"""Load a pretrained backbone from Hugging Face or from a local directory."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from libml.backbones import bert, clip, dinov2, siglip, vit
from libml.backbones.backbone import Backbone
from libml.backbones.catalog import BackboneSpec, get_spec, infer_prefix
from libml.backbones.checkpoint import Checkpoint
from libml.backbones.hub_download import MissingFileError, download_model_file, find_cached_file
from libml.backbones.phrases import EmbedTexts, PhraseEmbedder
from libml.backbones.reduced_vision import ReducedVisionTower
from libml.backbones.tokenizer import Tokenizer, configure_tokenizer
from libml.backbones.transformer import Weights
from libml.errors import ParameterError, UserError
from libml.io.files import read_json

_CONFIG_FILE, _WEIGHTS_FILE, _TOKENIZER_FILE = "config.json", "model.safetensors", "tokenizer.json"
_INDEX_FILE = "model.safetensors.index.json"  # maps each tensor to its shard
_POOLING_FILE = "1_Pooling/config.json"  # written by sentence-transformers
_VISION_FAMILIES = {"dinov2": dinov2, "siglip": siglip, "clip": clip, "vit": vit}
_TEXT_TOWERS: dict[str, Callable[..., EmbedTexts]] = {
    "siglip": siglip.SiglipTextTower,
    "clip": clip.ClipTextTower,
}
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


def get_modality_name(arch: str) -> str:
    """Return the input modality of `arch`: "image" or "text"."""
    model_type = read_json(find_file(arch, _CONFIG_FILE)).get("model_type", "")
    if model_type not in (supported_types := [*_VISION_FAMILIES, *bert.VARIANTS]):
        raise ParameterError(
            "`arch`=%s has the unsupported model type %r. Supported: %s.",
            arch,
            model_type,
            ", ".join(supported_types),
        )
    return "image" if model_type in _VISION_FAMILIES else "text"


def load_backbone(arch: str, size: int, stored_identity: str | None = None) -> Backbone:
    """Return the backbone `arch`. Its weights are read on first use.

    Parameters
    ----------
    arch : str
        A name in the catalog, a Hugging Face repository or a directory.
    size : int
        The image size in pixels, or the maximum number of tokens of a text.
    stored_identity : str, optional
        The backbone identities of the run that is being resumed, joined by " + ". A run that was
        started without an inferred prefix, or without chunks, continues without them.
    """
    config = read_json(find_file(arch, _CONFIG_FILE))
    if get_modality_name(arch) == "image":
        family = _VISION_FAMILIES[config["model_type"]]
        vision_tower = family.create_tower(config, size)
        identity = f"{get_revision(arch)} {family.READOUT}"
        if family in (clip, vit):  # their checkpoints differ in normalization
            mean, std = _read_normalization(arch, vision_tower.mean, vision_tower.std)
            vision_tower = dataclasses.replace(vision_tower, mean=mean, std=std)
            identity += f", mean {mean}, std {std}"
        if (spec := get_spec(arch)) and spec.merge_schedule:
            vision_tower = ReducedVisionTower.from_tower(vision_tower, spec.merge_schedule)
            identity += f", {vision_tower.describe_reduction()}"
        reader = _create_weight_reader(
            arch, lambda checkpoint: family.convert_weights(checkpoint, vision_tower)
        )
        return Backbone(identity, vision_tower, reader)
    return _load_text_backbone(arch, config, size, (stored_identity or "").split(" + "))


def _load_text_backbone(
    arch: str, config: dict[str, Any], max_tokens: int, stored_identities: list[str]
) -> Backbone:
    spec, revision = get_spec(arch) or BackboneSpec(arch, None), get_revision(arch)
    position_count, readout = bert.count_positions(config), f"{revision} {bert.READOUT}"
    if any(x.startswith(f"{readout}, of {position_count} tokens") for x in stored_identities):
        max_tokens = min(max_tokens, position_count)
    # Every model in the catalog uses mean pooling.
    first_token = not spec.revision and _uses_first_token_pooling(arch)
    tower, prefix = bert.create_tower(config, max_tokens, first_token), spec.prefix
    identity = f"{readout}, of {max_tokens} tokens" + ", the first" * first_token
    identity += f", in chunks of {tower.chunk_size}" * bool(tower.chunk_size)
    if not spec.revision and identity not in stored_identities:
        prefix = infer_prefix(arch, config.get("_name_or_path") or "", revision)
        identity += f", prefix {prefix}" * bool(prefix)

    @functools.cache
    def read_tokenizer() -> str:
        return configure_tokenizer(find_file(arch, _TOKENIZER_FILE), max_tokens, prefix)

    if tower.chunk_size:
        special_ids = Tokenizer(read_tokenizer(), max_tokens)("")
        tower = dataclasses.replace(tower, special_ids=tuple(special_ids))
    reader = _create_weight_reader(
        arch, lambda checkpoint: bert.convert_weights(checkpoint, config, tower)
    )
    return Backbone(identity, tower, reader, read_tokenizer=read_tokenizer)


def _read_normalization(
    arch: str, default_mean: tuple[float, ...], default_std: tuple[float, ...]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the model's per-channel mean and standard deviation, for pixel values in [0, 1]."""
    fields = {}
    for file_name in _PROCESSOR_FILES:
        with suppress(MissingFileError):
            fields = read_json(find_file(arch, file_name))
            fields = fields.get("image_processor", fields)
            break
    mean, std = fields.get("image_mean", default_mean), fields.get("image_std", default_std)
    if not fields.get("do_normalize", True):
        mean, std = 0, 1
    scale = 255 * (fields.get("rescale_factor", 1 / 255) if fields.get("do_rescale", True) else 1)
    mean, std = (tuple((np.broadcast_to(x, 3) / scale).round(8).tolist()) for x in (mean, std))
    return mean, std


def _create_weight_reader(
    arch: str, convert: Callable[[Checkpoint], Weights]
) -> Callable[[], Weights]:
    def read_weights() -> Weights:
        checkpoint = Checkpoint(find_weight_files(arch))
        try:
            return convert(checkpoint)
        except ValueError as error:
            raise ParameterError(
                "The tensor shapes of `arch`=%s do not match its config.json (%s). Take the "
                "weights and config.json from the same model.",
                *(arch, error),
            ) from None

    return read_weights


def _uses_first_token_pooling(arch: str) -> bool:
    """Without a pooling config, as for a plain BERT, mean pooling gives the better embedding."""
    try:
        pooling = read_json(find_file(arch, _POOLING_FILE))
    except UserError:
        return False
    return bool(pooling.get("pooling_mode_cls_token")) or pooling.get("pooling_mode") == "cls"


def load_text_tower(arch: str, backbone: Backbone, cache_dir: Path) -> PhraseEmbedder | None:
    """Return an embedder of texts into the space of `backbone`'s pooled output, if it has one."""
    config = read_json(find_file(arch, _CONFIG_FILE))
    if not (tower_type := _TEXT_TOWERS.get(config["model_type"])):
        return None

    def load_tower() -> EmbedTexts:
        return tower_type(
            config, Checkpoint(find_weight_files(arch)), find_file(arch, _TOKENIZER_FILE)
        )

    return PhraseEmbedder(
        backbone.identity, backbone.tower.feature_widths[0], load_tower, cache_dir
    )


def get_revision(arch: str) -> str:
    """Return the commit of the repository `arch`, or a hash of a directory's model files."""
    if spec := get_spec(arch):
        return spec.revision or find_file(arch, _CONFIG_FILE).parent.name  # the snapshot's commit
    digest = hashlib.sha256(find_file(arch, _CONFIG_FILE).read_bytes())
    for path in find_weight_files(arch):
        with open(path, "rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def find_weight_files(arch: str) -> list[Path]:
    """Return the local path of the model's safetensors file, or the paths of its shards."""
    spec = get_spec(arch)
    # With only the index in the cache, requesting the single file would fail offline.
    if not spec or find_cached_file(spec, _WEIGHTS_FILE) or not find_cached_file(spec, _INDEX_FILE):
        with suppress(MissingFileError):
            return [find_file(arch, _WEIGHTS_FILE)]
    try:
        index_path = find_file(arch, _INDEX_FILE)
    except MissingFileError:
        raise ParameterError(
            "`arch`=%s contains neither %s nor %s. Convert weights in another format, such as "
            "pytorch_model.bin, with save_pretrained(DIRECTORY) in transformers, and pass "
            "`arch`=DIRECTORY.",
            *(arch, _WEIGHTS_FILE, _INDEX_FILE),
        ) from None
    match read_json(index_path):
        case {"weight_map": dict(shards)} if shards and all(
            isinstance(name, str) and Path(name).name == name for name in shards.values()
        ):
            return [find_file(arch, name) for name in sorted(set(shards.values()))]
    raise UserError(
        f"{index_path} has no weight_map from tensors to files in its directory. Download it again."
    )


def find_file(arch: str, file_name: str) -> Path:
    """Return the local path of the model's `file_name`, downloading it if necessary."""
    if spec := get_spec(arch):
        return _fetch_file(spec, file_name)
    if not (path := Path(arch).expanduser() / file_name).is_file():
        raise MissingFileError("`arch`=%s does not contain the model's %s.", arch, file_name)
    return path


def _fetch_file(spec: BackboneSpec, file_name: str) -> Path:
    if not spec.revision and file_name != _CONFIG_FILE:  # take every file from the config's commit
        spec = dataclasses.replace(spec, revision=_fetch_file(spec, _CONFIG_FILE).parent.name)
    return find_cached_file(spec, file_name) or download_model_file(spec, file_name)
