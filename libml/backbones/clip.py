"""CLIP (Radford et al., 2021), loaded from a Hugging Face checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from libml.backbones.checkpoint import Checkpoint, interpolate_positions
from libml.backbones.siglip import import_blocks
from libml.backbones.tokenizer import Tokenizer, configure_tokenizer
from libml.backbones.transformer import Transformer, Weights
from libml.backbones.vision import VisionTower
from libml.backbones.vit import create_shape, validate_input
from libml.models.ops import NUMPY

# Part of the backbone identity in stored runs and cache keys. Never change this string.
READOUT = "the projected class token, then the mean patch at a half and at three quarters"
# A config may omit the values that equal these defaults of `CLIPConfig`.
_DEFAULT_CONFIG = {"num_hidden_layers": 12, "layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"}
_DEFAULT_VISION_CONFIG = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 32}
_DEFAULT_TEXT_CONFIG = {"hidden_size": 512, "num_attention_heads": 8}
_DEFAULT_PROJECTION_WIDTH = 512
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_MASKED_LOGIT = -1e9


def create_tower(config: Mapping[str, Any], image_size: int) -> VisionTower:
    """Return the architecture in `config`, for square images of `image_size` pixels."""
    vision_config: dict[str, Any] = (
        _DEFAULT_CONFIG | _DEFAULT_VISION_CONFIG | _get_section(config, "vision")
    )
    validate_input(vision_config, image_size)
    shape = create_shape(vision_config)
    return VisionTower(
        shape,
        image_size,
        vision_config["patch_size"],
        _MEAN,
        _STD,
        intermediate_layers=tuple(sorted({shape.depth // 2, 3 * shape.depth // 4})),
        has_class_token=True,
        has_input_norm=True,
        projection_width=config.get("projection_dim", _DEFAULT_PROJECTION_WIDTH),
    )


def convert_weights(checkpoint: Checkpoint, tower: VisionTower) -> Weights:
    """Return the weights of `checkpoint` in the layout that `tower` needs."""
    prefix = "vision_model.embeddings"
    positions = checkpoint[f"{prefix}.position_embedding.weight"]
    class_token = checkpoint[f"{prefix}.class_embedding"] + positions[:1]
    patch_offsets = interpolate_positions(positions[1:], tower.image_size // tower.patch_size)
    checkpoint.import_patch_embedding(
        f"{prefix}.patch_embedding", np.concatenate([class_token, patch_offsets])
    )
    checkpoint.import_norm("input_norm", "vision_model.pre_layrnorm")  # sic
    import_blocks(checkpoint, "vision_model", tower.shape)
    checkpoint.import_norm("norm", "vision_model.post_layernorm")
    checkpoint.import_dense("projection", "visual_projection", requires_bias=False)
    if (width := len(checkpoint.weights["projection.bias"])) != tower.projection_width:
        raise ValueError(f"projection_dim is {tower.projection_width}, and not {width}")
    return checkpoint.weights


class ClipTextTower:
    """Embeds texts in the space of the images' projected outputs. It runs in NumPy, in float32."""

    def __init__(
        self, config: Mapping[str, Any], checkpoint: Checkpoint, tokenizer_path: Path
    ) -> None:
        self._shape = create_shape(
            _DEFAULT_CONFIG | _DEFAULT_TEXT_CONFIG | _get_section(config, "text")
        )
        prefix = "text_model.embeddings"
        self._positions = checkpoint[f"{prefix}.position_embedding.weight"]
        self._token_embeddings = checkpoint.get_slice(f"{prefix}.token_embedding.weight")
        import_blocks(checkpoint, "text_model", self._shape)
        checkpoint.import_norm("norm", "text_model.final_layer_norm")
        checkpoint.import_dense("projection", "text_projection", requires_bias=False)
        self._weights, max_tokens = checkpoint.weights, len(self._positions)
        self._tokenizer = Tokenizer(configure_tokenizer(tokenizer_path, max_tokens, ""), max_tokens)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return embeddings of shape (len(texts), projection_width), from each end token."""
        sequences = list(map(self._tokenizer, texts))
        lengths = np.array(list(map(len, sequences)))
        length = int(lengths.max())
        # Attention is causal, so padding after the end token does not affect it.
        ids = [token for x in sequences for token in x + [0] * (length - len(x))]
        x = np.concatenate([self._token_embeddings[n : n + 1] for n in ids], dtype=np.float32)
        x += np.tile(self._positions[:length], (len(texts), 1))
        x -= x.mean(axis=1, keepdims=True)
        causal_bias = np.triu(np.full((length, length), _MASKED_LOGIT, np.float32), 1)
        network = Transformer(NUMPY, self._shape, self._weights, length, attention_bias=causal_bias)
        for index in range(self._shape.depth):
            x = network.apply_pre_norm_block(x, index)
        end_tokens = network.unflatten_tokens(x)[np.arange(len(texts)), lengths - 1]
        return network.apply_dense(network.apply_norm(end_tokens, "norm"), "projection")


def _get_section(config: Mapping[str, Any], tower_name: str) -> dict[str, Any]:
    """Early checkpoints also have a `*_config_dict`, which takes precedence."""
    names = f"{tower_name}_config", f"{tower_name}_config_dict"
    return {key: value for name in names for key, value in (config.get(name) or {}).items()}
