"""Backbones and a head as a trainable network: a pure function of one flat weight vector."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from libml.backbones.activations import dequantize_activations
from libml.backbones.backbone import Backbone
from libml.backbones.checkpoint import FOLDED_SCALE_SUFFIX
from libml.backbones.migration import get_version_1_name
from libml.backbones.tensorflow_forward import convert_to_tensors, embed_batch
from libml.backbones.transformer import Weights, center_weights
from libml.backbones.vision import VisionTower
from libml.models.cosine_head import CosineHead
from libml.models.tensorflow_ops import TensorFlowOps

_SEED_COUNT = 2**24  # the distinct values of a uniform float32 sample
_HEAD_INDEX = -1  # the head follows the backbones


class _Parameter(NamedTuple):
    owner_index: int  # of the backbone, or _HEAD_INDEX
    name: str
    value: np.ndarray
    rate: Any  # the learning-rate multiplier, broadcastable to `value`


class TrainableBackbones:
    """The network of a fine-tuning run.

    Parameters
    ----------
    backbones : sequence of Backbone
        Their embeddings are concatenated.
    block_count : int or None
        The number of final blocks of each backbone to train. None trains every layer.
    head : CosineHead
        The head's initial value. Only its `kernel` and `bias` are trained.
    head_rate : float
        The head's learning-rate multiplier.
    dropout : float
    bfloat16 : bool
        Whether dense layers multiply in bfloat16.
    xla : bool
        Whether shapes must be static.
    """

    noise_size = 0  # per image; a text view carries its own dropout seed

    def __init__(
        self,
        backbones: Sequence[Backbone],
        block_count: int | None,
        head: CosineHead,
        head_rate: float,
        dropout: float = 0.0,
        bfloat16: bool = False,
        xla: bool = False,
    ) -> None:
        self._backbones, self._block_count, self._dropout = backbones, block_count, dropout
        self._bfloat16, self._xla = bfloat16, xla
        self._frozen_weights, parameters = [], []
        for index, backbone in enumerate(backbones):
            weights = dict(backbone.read_weights())
            for name in _list_trainable_names(weights, backbone.tower.shape.depth, block_count):
                scale = weights.get(name.rpartition(".")[0] + FOLDED_SCALE_SUFFIX, 1)
                parameters.append(_Parameter(index, name, weights.pop(name), np.abs(scale)))
            self._frozen_weights.append(convert_to_tensors(weights))
        # The head's constants are in the vector too, so checkpoints and other workers receive them.
        head_rates = CosineHead(0, 0, head_rate, head_rate)
        for name, value, rate in zip(head._fields, head, head_rates, strict=True):
            parameters.append(_Parameter(_HEAD_INDEX, name, value, rate))
        self._shapes = {(p.owner_index, p.name): p.value.shape for p in parameters}
        self.initial_weights = _flatten_arrays([p.value for p in parameters])
        self.initial_statistics = tf.zeros([1])
        self.learning_rate_scales = _flatten_arrays(
            [np.broadcast_to(p.rate, p.value.shape) for p in parameters]
        )
        self.is_kernel = _flatten_arrays(  # the backbones' only: the head has no weight decay
            [np.full(p.value.shape, p.name.endswith(".kernel")) for p in parameters]
        )

    def forward_train(
        self, weights: tf.Tensor, items: tf.Tensor, noise: tf.Tensor
    ) -> tuple[Any, Any]:
        """Return the training logits (batch, classes) and placeholder batch-norm statistics.

        `noise[0, 0]` seeds dropout. With `noise` of shape (batch, 0), there is no dropout.
        """
        ops = TensorFlowOps(self._bfloat16)
        if noise.shape[1]:
            seed = tf.cast(noise[0, 0] * _SEED_COUNT, tf.int32)
            ops = TensorFlowOps(self._bfloat16, self._dropout, seed)
        return self._compute_logits(ops, weights, items), self.initial_statistics

    def forward_inference(
        self, weights: tf.Tensor, statistics: tf.Tensor, items: tf.Tensor
    ) -> tf.Tensor:
        """Return logits of shape (batch, classes), without dropout. `statistics` is unused."""
        return self._compute_logits(TensorFlowOps(self._bfloat16), weights, items)

    def extract_models(self, weights: tf.Tensor) -> tuple[list[Backbone], CosineHead]:
        """Return the backbones, with new identities, and the head for the flat vector `weights`."""
        *backbone_weights, head = (
            {name: tensor.numpy() for name, tensor in part.items()}
            for part in self._unflatten_weights(weights)
        )
        digest = hashlib.sha256(weights.numpy().data).hexdigest()
        backbones = [
            dataclasses.replace(
                backbone,
                identity=f"{backbone.identity} {digest}",
                read_weights=center_weights(named_weights).copy,
            )
            for backbone, named_weights in zip(self._backbones, backbone_weights, strict=True)
        ]
        return backbones, CosineHead(**head)

    def _unflatten_weights(self, weights: tf.Tensor) -> list[dict[str, tf.Tensor]]:
        """Split the flat vector into each backbone's weights by name, then the head's."""
        named_weights = [*map(dict, self._frozen_weights), {}]
        pieces = tf.split(weights, [int(np.prod(shape)) for shape in self._shapes.values()])
        for ((index, name), shape), piece in zip(self._shapes.items(), pieces, strict=True):
            named_weights[index][name] = tf.reshape(piece, shape)
        return named_weights

    def _compute_logits(
        self, ops: TensorFlowOps, weights: tf.Tensor, items: tf.Tensor
    ) -> tf.Tensor:
        named_weights = self._unflatten_weights(weights)
        embeddings = [
            self._embed_items(ops, index, named_weights[index], items)
            for index in range(len(self._backbones))
        ]
        projection_matrix, mean, kernel, bias = CosineHead(**named_weights[_HEAD_INDEX])
        head = CosineHead(tf.stop_gradient(projection_matrix), tf.stop_gradient(mean), kernel, bias)
        float32_ops = TensorFlowOps()
        features = head.compute_features(tf.concat(embeddings, axis=1), float32_ops)
        return head.compute_logits(features, float32_ops)

    def _embed_items(
        self, ops: TensorFlowOps, backbone_index: int, weights: Weights, items: tf.Tensor
    ) -> tf.Tensor:
        backbone = self._backbones[backbone_index]
        if backbone.read_tokenizer:
            items = items[:, backbone_index, : backbone.tokenizer.max_tokens]
        return embed_batch(ops, backbone.tower, weights, items, self._xla)


class TrainableLastBlocks(TrainableBackbones):
    """One image backbone's last `block_count` blocks, with a head on their pooled output.

    Its items are the frozen blocks' activations, from `quantize_activations`.
    """

    def _embed_items(
        self, ops: TensorFlowOps, backbone_index: int, weights: Weights, items: tf.Tensor
    ) -> tf.Tensor:
        tower = self._backbones[backbone_index].tower
        assert isinstance(tower, VisionTower) and self._block_count
        tokens = dequantize_activations(ops, items)
        first_block = tower.shape.depth - self._block_count
        embeddings = tower.complete_embeddings(ops, weights, tokens, first_block)
        return embeddings[:, : tower.feature_widths[0]]


def _list_trainable_names(
    weights: dict[str, Any], depth: int, block_count: int | None
) -> list[str]:
    names = [name for name in weights if not name.endswith(FOLDED_SCALE_SUFFIX)]
    if block_count:
        prefixes = ("pool.", *(f"{index}." for index in range(depth - block_count, depth)))
        names = [name for name in names if name.startswith(prefixes)]
    # Checkpoints store the flat vector without names, so this order must never change.
    return sorted(names, key=get_version_1_name)


def _flatten_arrays(arrays: Sequence[np.ndarray]) -> tf.Tensor:
    return tf.constant(np.concatenate([array.ravel() for array in arrays], dtype=np.float32))
