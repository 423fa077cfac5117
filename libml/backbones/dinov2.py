"""DINOv2 (Oquab et al., 2023), loaded from a Hugging Face checkpoint."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from libml.backbones.checkpoint import Checkpoint, interpolate_positions
from libml.backbones.transformer import TransformerShape, Weights, center_weights
from libml.backbones.vision import VisionTower
from libml.errors import ParameterError

# Part of the backbone identity in stored runs and cache keys. Never change this string.
READOUT = (
    "the class token, then the mean patch at a half and at three quarters of the depth float32"
)
# ImageNet statistics, as in DINOv2's own preprocessing.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def create_tower(config: Mapping[str, Any], image_size: int) -> VisionTower:
    """Return the architecture in `config`, for square images of `image_size` pixels."""
    if config.get("use_swiglu_ffn"):
        raise ParameterError("`arch` supports only the small, base and large DINOv2 models.")
    if image_size % config["patch_size"]:
        raise ParameterError(
            "`image_size`=%d must be a multiple of %d.", image_size, config["patch_size"]
        )
    shape = TransformerShape.from_config(config, approximate_gelu=False)
    intermediate_layers = shape.depth // 2, 3 * shape.depth // 4
    return VisionTower(
        shape,
        image_size,
        config["patch_size"],
        _MEAN,
        _STD,
        intermediate_layers,
        has_class_token=True,
    )


def import_embeddings(checkpoint: Checkpoint, grid_size: int) -> None:
    """Import the patch embedding, the class token and the positions, which ViT stores alike."""
    patch_layer = "embeddings.patch_embeddings.projection"
    positions = checkpoint["embeddings.position_embeddings"][0]
    class_token = checkpoint["embeddings.cls_token"][0] + positions[:1]
    patch_offsets = (
        interpolate_positions(positions[1:], grid_size) + checkpoint[f"{patch_layer}.bias"]
    )
    checkpoint.import_patch_embedding(patch_layer, np.concatenate([class_token, patch_offsets]))


def convert_weights(checkpoint: Checkpoint, tower: VisionTower) -> Weights:
    """Return the weights of `checkpoint` in the layout that `tower` needs."""
    shape = tower.shape
    import_embeddings(checkpoint, tower.grid_size)
    for index in range(shape.depth):
        block = f"encoder.layer.{index}"
        for projection, scale in (("query", shape.query_scale), ("key", 1), ("value", 1)):
            checkpoint.import_dense(
                f"{index}.{projection}", f"{block}.attention.attention.{projection}", scale
            )
        layer_scales = [checkpoint[f"{block}.layer_scale{number}.lambda1"] for number in (1, 2)]
        checkpoint.import_dense(
            f"{index}.out_proj", f"{block}.attention.output.dense", layer_scales[0]
        )
        checkpoint.import_dense(f"{index}.fc1", f"{block}.mlp.fc1")
        checkpoint.import_dense(f"{index}.fc2", f"{block}.mlp.fc2", layer_scales[1])
        for norm in ("norm1", "norm2"):
            checkpoint.import_norm(f"{index}.{norm}", f"{block}.{norm}")
    checkpoint.import_norm("norm", "layernorm")
    return center_weights(checkpoint.weights)
