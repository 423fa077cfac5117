"""A backbone's forward pass in TensorFlow, on a batch of pixels or of padded token ids."""

import numpy as np
import tensorflow as tf

from libml.backbones.backbone import Tower
from libml.backbones.text import TextTower, Tokens
from libml.backbones.tokenizer import PADDING_ID
from libml.backbones.transformer import Weights
from libml.models.tensorflow_ops import TensorFlowOps

_LENGTH_MULTIPLE = 16  # each distinct sequence length costs a set of compiled kernels


def convert_to_tensors(weights: Weights) -> dict[str, tf.Tensor]:
    """Return `weights` as constants, with int8 kernels dequantized."""
    return {name: tf.constant(np.asarray(array)) for name, array in weights.items()}


def embed_batch(
    ops: TensorFlowOps, tower: Tower, weights: Weights, batch: tf.Tensor, xla: bool = False
) -> tf.Tensor:
    """Return embeddings of shape (batch, sum(tower.feature_widths)).

    Parameters
    ----------
    ops : TensorFlowOps
    tower : VisionTower or TextTower
    weights : mapping of str to tensor
    batch : tensor of shape (batch, size, size, 3) or (batch, max_tokens)
    xla : bool
        Whether shapes must be static. If not, padding beyond the longest text is trimmed.
    """
    if not isinstance(tower, TextTower):
        return tower.compute_embeddings(ops, weights, tf.cast(batch, tf.float32))
    ids, length = tf.cast(batch, tf.int32), batch.shape[1]
    mask = tf.cast(ids != PADDING_ID, tf.float32)
    token_counts = tf.reduce_sum(mask, axis=1, keepdims=True)
    if not xla:
        max_count = tf.cast(tf.reduce_max(token_counts), tf.int32)
        length = tf.minimum(-(-max_count // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE, length)
        ids, mask = ids[:, :length], mask[:, :length]
    pooling_weights = (mask / tf.maximum(token_counts, 1))[:, None]
    tokens = Tokens.from_ids(ops, tf.maximum(ids, 0))
    tokens = tokens._replace(segments=mask, pooling_weights=pooling_weights)
    return tower.compute_embeddings(ops, weights, tokens, (-1, length))
