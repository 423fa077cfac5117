"""BERT (Devlin et al., 2019) and its family, loaded from a Hugging Face checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from libml.backbones.checkpoint import Checkpoint
from libml.backbones.text import TextTower
from libml.backbones.transformer import TransformerShape, Weights
from libml.errors import ParameterError

# Part of the backbone identity in stored runs and cache keys. Never change this string.
READOUT = "the pooled tokens, then the mean token at a half of the depth"
_LAYER_NAMES = "query", "key", "value", "out_proj", "norm1", "fc1", "fc2", "norm2"
# Sentence encoders are trained on short texts, and attention is quadratic in the length.
_CHUNK_SIZE = 256
_MAX_DISTANCE = 128  # MPNet puts all greater distances in one bucket


class _Variant(NamedTuple):
    block_prefix: str
    layer_names: str  # the checkpoint's names for `_LAYER_NAMES`, separated by spaces
    first_position: int


_MLP = "intermediate.dense output.dense output.LayerNorm"
_BERT = "attention.self.query attention.self.key attention.self.value attention.output.dense "
_BERT += f"attention.output.LayerNorm {_MLP}"
_MPNET = "attention.attn.q attention.attn.k attention.attn.v attention.attn.o "
_MPNET += f"attention.LayerNorm {_MLP}"
_DISTILBERT = "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
_DISTILBERT += "ffn.lin1 ffn.lin2 output_layer_norm"
VARIANTS = {
    "bert": _Variant("encoder.layer", _BERT, 0),
    "roberta": _Variant("encoder.layer", _BERT, 2),
    "xlm-roberta": _Variant("encoder.layer", _BERT, 2),
    "mpnet": _Variant("encoder.layer", _MPNET, 2),
    "distilbert": _Variant("transformer.layer", _DISTILBERT, 0),
}
_DISTILBERT_CONFIG_KEYS = {
    "dim": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "activation": "hidden_act",
}


def create_tower(config: Mapping[str, Any], max_tokens: int, pools_first_token: bool) -> TextTower:
    """Return the architecture in `config`, for texts of at most `max_tokens` tokens.

    If the model has fewer positions, the tower has a `chunk_size`, and needs its `special_ids`.
    """
    config = {
        "layer_norm_eps": 1e-12,
        **{_DISTILBERT_CONFIG_KEYS.get(k, k): v for k, v in config.items()},
    }
    options = config.get("hidden_act", "gelu"), config.get("position_embedding_type", "absolute")
    if options != ("gelu", "absolute"):
        raise ParameterError(
            "`arch` must use gelu and absolute positions, not %s and %s.", *options
        )
    position_count = count_positions(config)
    chunk_size = min(_CHUNK_SIZE, position_count) if max_tokens > position_count else None
    shape = TransformerShape.from_config(config, approximate_gelu=False)
    is_relative = config["model_type"] == "mpnet"
    return TextTower(
        shape, max_tokens, pools_first_token, is_relative, (shape.depth // 2,), chunk_size
    )


def count_positions(config: Mapping[str, Any]) -> int:
    """Return the number of tokens that the model in `config` can read at once."""
    return config["max_position_embeddings"] - VARIANTS[config["model_type"]].first_position


def convert_weights(checkpoint: Checkpoint, config: Mapping[str, Any], tower: TextTower) -> Weights:
    """Return the weights of `checkpoint` in the layout that `tower` needs."""
    variant, weights = VARIANTS[config["model_type"]], checkpoint.weights
    weights["token_embed.kernel"] = checkpoint["embeddings.word_embeddings.weight"].T
    positions = checkpoint["embeddings.position_embeddings.weight"][variant.first_position :]
    if (type_key := "embeddings.token_type_embeddings.weight") in checkpoint:
        positions = positions + checkpoint[type_key][0]
    weights["positions"] = positions[: tower.chunk_tower.max_tokens].T
    checkpoint.import_norm("norm", "embeddings.LayerNorm")
    for index in range(tower.shape.depth):
        for name, source in zip(_LAYER_NAMES, variant.layer_names.split(), strict=True):
            names = f"{index}.{name}", f"{variant.block_prefix}.{index}.{source}"
            if name.startswith("norm"):
                checkpoint.import_norm(*names)
            else:
                checkpoint.import_dense(*names, tower.shape.query_scale if name == "query" else 1.0)
    if tower.has_relative_bias:
        table = checkpoint["encoder.relative_attention_bias.weight"]
        buckets = _compute_relative_buckets(tower.chunk_tower.max_tokens, len(table) // 2)
        weights["rel_pos_bias"] = table[buckets].T
    return weights


def _compute_relative_buckets(max_tokens: int, bucket_count: int) -> np.ndarray:
    """Return the bucket of each offset from -max_tokens to max_tokens, as in T5.

    Each direction has `bucket_count` buckets: exact for small offsets, then logarithmic.
    """
    offsets, exact_count = np.arange(-max_tokens, max_tokens + 1), bucket_count // 2
    distances = np.abs(offsets)
    log_ratios = np.log(distances.clip(exact_count) / exact_count)
    fractions = log_ratios / np.log(_MAX_DISTANCE / exact_count)
    log_buckets = exact_count + (fractions * (bucket_count - exact_count) + 1e-6).astype(int)
    buckets = np.where(distances < exact_count, distances, log_buckets.clip(0, bucket_count - 1))
    return bucket_count * (offsets > 0) + buckets
