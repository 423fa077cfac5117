"""ViT (Dosovitskiy et al., 2021), loaded from a Hugging Face checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from libml.backbones.checkpoint import Checkpoint
from libml.backbones.dinov2 import import_embeddings
from libml.backbones.transformer import TransformerShape, Weights, center_weights
from libml.backbones.vision import VisionTower
from libml.errors import ParameterError

# Part of the backbone identity in stored runs and cache keys. Never change this string.
READOUT = "the class token, then the mean patch at a half and at three quarters of the depth"
# A config may omit the values that equal these defaults of `ViTConfig`.
_DEFAULT_CONFIG = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "layer_norm_eps": 1e-12,
    "patch_size": 16,
    "hidden_act": "gelu",
}
_MEAN = _STD = (0.5, 0.5, 0.5)
_TANH_GELU_NAMES = "gelu_new", "gelu_fast", "gelu_pytorch_tanh"


def create_shape(config: Mapping[str, Any]) -> TransformerShape:
    """Return the hyperparameters in `config`, with the activation that `hidden_act` names."""
    if (activation := config["hidden_act"]) not in ("gelu", "quick_gelu", *_TANH_GELU_NAMES):
        raise ParameterError("`arch` has the activation %r. Only GELUs are supported.", activation)
    shape = TransformerShape.from_config(config, activation in _TANH_GELU_NAMES)
    return dataclasses.replace(shape, quick_gelu=activation == "quick_gelu")


def validate_input(config: Mapping[str, Any], image_size: int) -> None:
    """Raise ParameterError unless the model in `config` takes RGB images of `image_size` pixels."""
    if config.get("num_channels", 3) != 3 or not isinstance(config["patch_size"], int):
        raise ParameterError("`arch` supports only models of RGB images with square patches.")
    if image_size % config["patch_size"]:
        raise ParameterError(
            "`image_size`=%d must be a multiple of %d.", image_size, config["patch_size"]
        )


def create_tower(config: Mapping[str, Any], image_size: int) -> VisionTower:
    """Return the architecture in `config`, for square images of `image_size` pixels."""
    config = {**_DEFAULT_CONFIG, **config}
    validate_input(config, image_size)
    shape = create_shape(config)
    layers = tuple(sorted({shape.depth // 2, 3 * shape.depth // 4}))
    return VisionTower(
        shape, image_size, config["patch_size"], _MEAN, _STD, layers, has_class_token=True
    )


def convert_weights(checkpoint: Checkpoint, tower: VisionTower) -> Weights:
    """Return the weights of `checkpoint` in the layout that `tower` needs."""
    shape = tower.shape
    import_embeddings(checkpoint, tower.grid_size)
    for index in range(shape.depth):
        block = f"encoder.layer.{index}"
        for projection, scale in (("query", shape.query_scale), ("key", 1), ("value", 1)):
            source = f"{block}.attention.attention.{projection}"
            checkpoint.import_dense(f"{index}.{projection}", source, scale, requires_bias=False)
        checkpoint.import_dense(f"{index}.out_proj", f"{block}.attention.output.dense")
        checkpoint.import_dense(f"{index}.fc1", f"{block}.intermediate.dense")
        checkpoint.import_dense(f"{index}.fc2", f"{block}.output.dense")
        checkpoint.import_norm(f"{index}.norm1", f"{block}.layernorm_before")
        checkpoint.import_norm(f"{index}.norm2", f"{block}.layernorm_after")
    checkpoint.import_norm("norm", "layernorm")
    return center_weights(checkpoint.weights)
