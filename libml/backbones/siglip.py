"""SigLIP 2 (Tschannen et al., 2025) at a fixed resolution, from a Hugging Face checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from libml.backbones.checkpoint import Checkpoint, interpolate_positions
from libml.backbones.reduced_vision import ReducedVisionTower
from libml.backbones.transformer import Transformer, TransformerShape, Weights, center_weights
from libml.backbones.vision import VisionTower
from libml.errors import ParameterError
from libml.models.ops import NUMPY

# Part of the backbone identity in stored runs and cache keys. Never change this string.
READOUT = "the pooled output"
# The config omits every value that equals the base model's.
_BASE_CONFIG = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "layer_norm_eps": 1e-6,
    "patch_size": 16,
}
_PADDING_ID = 0
_MEAN = _STD = (0.5, 0.5, 0.5)


def create_tower(config: Mapping[str, Any], image_size: int) -> VisionTower:
    """Return the architecture in `config`, for square images of `image_size` pixels."""
    vision_config = _BASE_CONFIG | config["vision_config"]
    if image_size % vision_config["patch_size"]:
        raise ParameterError(
            "`image_size`=%d must be a multiple of %d.", image_size, vision_config["patch_size"]
        )
    shape = TransformerShape.from_config(vision_config, approximate_gelu=True)
    # Next to DINOv2's, its intermediate features add under half a point to a linear probe.
    return VisionTower(
        shape, image_size, vision_config["patch_size"], _MEAN, _STD, (), has_class_token=False
    )


def convert_weights(checkpoint: Checkpoint, tower: VisionTower) -> Weights:
    """Return the weights of `checkpoint` in the layout that `tower` needs."""
    patch_layer, head = "vision_model.embeddings.patch_embedding", "vision_model.head"
    positions = checkpoint["vision_model.embeddings.position_embedding.weight"]
    positions = interpolate_positions(positions, tower.grid_size)
    checkpoint.import_patch_embedding(patch_layer, positions + checkpoint[f"{patch_layer}.bias"])
    import_blocks(checkpoint, "vision_model", tower.shape)
    checkpoint.import_norm("norm", "vision_model.post_layernorm")
    kernels = np.hsplit(checkpoint[f"{head}.attention.in_proj_weight"].T, 3)
    biases = np.split(checkpoint[f"{head}.attention.in_proj_bias"], 3)
    # The query is learned and constant, so its layer has a zero kernel.
    query = (checkpoint[f"{head}.probe"][0, 0] @ kernels[0] + biases[0]) * tower.shape.query_scale
    checkpoint.set_dense("pool.query", np.zeros_like(kernels[0]), query)
    checkpoint.set_dense("pool.key", kernels[1], biases[1])
    checkpoint.set_dense("pool.value", kernels[2], biases[2])
    if isinstance(tower, ReducedVisionTower):  # the constant query folded into the keys, per head
        scaled_keys = (kernels[1] * query).reshape(len(query), tower.shape.head_count, -1)
        checkpoint.set_dense("pool_logits", scaled_keys.sum(2), np.zeros(tower.shape.head_count))
    checkpoint.import_dense("pool.out_proj", f"{head}.attention.out_proj")
    checkpoint.import_norm("pool.norm", f"{head}.layernorm")
    checkpoint.import_dense("pool.fc1", f"{head}.mlp.fc1")
    checkpoint.import_dense("pool.fc2", f"{head}.mlp.fc2")
    return checkpoint.weights


class SiglipTextTower:
    """Embeds texts in the space of the images' pooled outputs. It runs in NumPy, in float32."""

    def __init__(
        self, config: Mapping[str, Any], checkpoint: Checkpoint, tokenizer_path: Path
    ) -> None:
        shape = TransformerShape.from_config(
            _BASE_CONFIG | config["text_config"], approximate_gelu=True
        )
        self._positions = checkpoint["text_model.embeddings.position_embedding.weight"]
        # Read lazily: this table is half of the file, and a class name needs few rows.
        self._token_embeddings = checkpoint.get_slice(
            "text_model.embeddings.token_embedding.weight"
        )
        import_blocks(checkpoint, "text_model", shape)
        checkpoint.import_norm("norm", "text_model.final_layer_norm")
        checkpoint.import_dense("head", "text_model.head")
        self._network = Transformer(NUMPY, shape, checkpoint.weights, len(self._positions))
        self._tokenizer = Tokenizer.from_file(str(tokenizer_path)).compile()

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return embeddings of shape (len(texts), width).

        As in training, a text is lowercased, padded to full length and pooled at the last token.
        """
        network, rows = self._network, []
        for text in texts:
            rows += [
                self._token_embeddings[token : token + 1]
                for token in self._tokenize_text(text.lower())
            ]
        x = np.concatenate(rows, dtype=np.float32) + np.tile(self._positions, (len(texts), 1))
        x -= x.mean(axis=1, keepdims=True)
        for index in range(network.shape.depth):
            is_last = index == network.shape.depth - 1
            x = network.apply_pre_norm_block(x, index, output_token=-1 if is_last else None)
        return network.apply_dense(network.apply_norm(x, "norm"), "head")

    def _tokenize_text(self, text: str) -> list[int]:
        length = len(self._positions)
        *ids, end_id = (int(x) for x in self._tokenizer.encode(text).ids if x != _PADDING_ID)
        return [*ids[: length - 1], end_id, *[_PADDING_ID] * length][:length]


def import_blocks(checkpoint: Checkpoint, prefix: str, shape: TransformerShape) -> None:
    """Import the blocks of the tower `prefix`, and center all weights imported so far."""
    for index in range(shape.depth):
        block = f"{prefix}.encoder.layers.{index}"
        for part, scale in (("query", shape.query_scale), ("key", 1), ("value", 1)):
            checkpoint.import_dense(f"{index}.{part}", f"{block}.self_attn.{part[0]}_proj", scale)
        checkpoint.import_dense(f"{index}.out_proj", f"{block}.self_attn.out_proj")
        checkpoint.import_dense(f"{index}.fc1", f"{block}.mlp.fc1")
        checkpoint.import_dense(f"{index}.fc2", f"{block}.mlp.fc2")
        for number in (1, 2):
            checkpoint.import_norm(f"{index}.norm{number}", f"{block}.layer_norm{number}")
    checkpoint.weights = center_weights(checkpoint.weights)
