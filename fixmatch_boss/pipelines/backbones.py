"""The backbones that --arch names, opened together."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.config.resolution import resolve_settings
from fixmatch_boss.config.settings import EmbeddingSettings, Settings, validate_flag
from fixmatch_boss.few_shot.zero_shot import ClassNameEmbeddings
from libml.backbones.backbone import Backbone
from libml.backbones.catalog import MULTILINGUAL_BACKBONE, get_spec, split_arch
from libml.backbones.embedder import Embedder
from libml.backbones.encoders import create_encoder
from libml.backbones.hub import get_modality_name, load_backbone, load_text_tower
from libml.backbones.identity import IdentityEncoder, format_identity_arch, parse_identity_width
from libml.backbones.phrases import EmbedTexts
from libml.data.manifest import Manifest
from libml.distributed.workers import Workers
from libml.errors import UserError
from libml.modalities.detection import create_modality
from libml.modalities.text.reference_texts import REFERENCE_TEXTS

log = logging.getLogger(__name__)


def infer_data_flags(items: Manifest, flags: Mapping[str, Any]) -> dict[str, str]:
    """Return the `modality` and `arch` that `items` imply, where they differ from the defaults.

    `arch` is left out if the user's `flags` decide it.
    """
    if items.modality.modality_name == "embedding":
        width = items.modality.fit_manifests(items).fitted_state["width"]
        is_chosen = "arch" in flags and not parse_identity_width(str(flags["arch"]))
        return {"modality": "embedding"} | (
            {} if is_chosen else {"arch": format_identity_arch(width)}
        )
    if items.modality.modality_name != "text":
        return {}
    if flags.keys() & {"arch", "recipe"} or items.is_english:
        return {"modality": "text"}
    log.info("The texts do not look like English, so --arch=%s.", MULTILINGUAL_BACKBONE)
    return {"modality": "text", "arch": MULTILINGUAL_BACKBONE}


def resolve_frozen_settings(flags: Mapping[str, Any]) -> EmbeddingSettings:
    """Resolve `flags` for a command that needs a pretrained backbone. None values are dropped."""
    settings = resolve_settings({k: v for k, v in flags.items() if v is not None}, own_data=True)
    if not isinstance(settings, EmbeddingSettings):
        raise UserError(
            f"--arch={settings.arch} is not pretrained, so it gives no embeddings. Leave it out."
        )
    return settings


def make_arch_absolute(arch: str) -> str:
    """Return `arch` with each local directory of weights as an absolute path."""
    return "+".join(
        name
        if get_spec(name) or parse_identity_width(name)
        else os.path.abspath(os.path.expanduser(name))
        for name in split_arch(arch)
    )


class Backbones:
    """The backbones of `settings.arch` at `precision`, with one embedder for all of them.

    For embeddings that were computed elsewhere there is no backbone, and the embedder copies them.
    """

    def __init__(
        self,
        settings: Settings,
        precision: str,
        cache_dir: Path,
        workers: Workers | None = None,
        stored_identity: str | None = None,
    ) -> None:
        self._cache_dir, self._precision = cache_dir, precision
        self._archs = [] if settings.modality == "embedding" else split_arch(settings.arch)
        self.modality = create_modality(settings.modality, settings.text_column)
        for arch in self._archs:
            if (modality_name := get_modality_name(arch)) != settings.modality:
                raise UserError(
                    f"--arch={arch} is for {modality_name}s, and these are {settings.modality}s."
                )
        input_size = settings.image_size or settings.max_tokens
        self.published = [load_backbone(arch, input_size, stored_identity) for arch in self._archs]
        self.identity = " + ".join(x.identity for x in self.published) or settings.arch
        self.set_backbones(self.published, workers)

    @classmethod
    def from_arch(
        cls, arch: str | Path | None, cache_dir: Path, precision: str = "auto", **flags: str
    ) -> "Backbones":
        """Open `arch`, or the default backbones, with other settings from `flags`."""
        settings = resolve_frozen_settings(flags | {"arch": str(arch) if arch else None})
        return cls(settings, validate_flag("precision", precision), cache_dir)

    def set_backbones(self, backbones: list[Backbone], workers: Workers | None = None) -> None:
        """Embed with `backbones` from now on, such as the fine-tuned ones."""
        cache_dir, is_int8 = self._cache_dir, self._precision in ("auto", "int8")
        self.active: list[Backbone] = [
            x.quantize_int8(cache_dir) if is_int8 else x for x in backbones
        ]
        encoders = [
            create_encoder(x, cache_dir, self._precision == "bfloat16") for x in self.active
        ]
        self.tokenizers = [
            backbone.tokenizer for backbone in self.active if backbone.read_tokenizer
        ]
        if encoders:
            self.embedder = Embedder(encoders, cache_dir, workers)
        else:  # a cache would be a second copy of the input
            width = parse_identity_width(self.identity)
            assert width
            self.embedder = Embedder([IdentityEncoder(width)], None, workers)

    @cached_property
    def text_tower(self) -> tuple[EmbedTexts, int] | None:
        """The first backbone's text encoder, and the first column of that backbone's embedding."""
        if self.modality.modality_name == "text":
            local_embedder = Embedder(self.embedder.encoders, self._cache_dir)  # no other worker
            return lambda texts: local_embedder(self.modality.list_items(texts))[0].array[:], 0
        first_column = 0
        for arch, backbone in zip(self._archs, self.active, strict=True):
            if tower := load_text_tower(arch, backbone, self._cache_dir):
                return tower, first_column
            first_column += sum(backbone.tower.feature_widths)
        return None

    @cached_property
    def embedding_origin(self) -> np.ndarray | None:
        """The mean pooled output of unrelated texts, or None for images.

        Some text encoders put all texts in a narrow cone, in which none would be an outlier.
        """
        if self.modality.modality_name != "text" or not self.text_tower:
            return None
        return self.text_tower[0](REFERENCE_TEXTS)[:, : self.embedder.feature_widths[0][0]].mean(
            axis=0
        )

    def embed_class_names(self, names: Sequence[str]) -> ClassNameEmbeddings | None:
        """Embed class `names` or descriptions, or return None if no backbone reads text."""
        if not self.text_tower:
            return None
        return ClassNameEmbeddings.from_names(names, *self.text_tower, self.modality.prompts)
