"""A vision transformer that computes on fewer tokens, with the published weights."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from libml.backbones.catalog import MergeSchedule
from libml.backbones.token_merging import merge_tokens
from libml.backbones.transformer import Transformer
from libml.backbones.vision import VisionTower
from libml.models.ops import Tensor


@dataclass(frozen=True)
class ReducedVisionTower(VisionTower):
    """A `VisionTower` that merges similar tokens.

    The block `merge_blocks[n]` merges between its attention and its MLP, and leaves
    `merged_counts[n]` patch tokens. Afterwards, attention weights each token by its size.
    """

    merge_blocks: tuple[int, ...]
    merged_counts: tuple[int, ...]

    @classmethod
    def from_tower(cls, tower: VisionTower, schedule: MergeSchedule) -> "ReducedVisionTower":
        """Apply `schedule` to `tower`, at any image size."""
        blocks, fractions = zip(*schedule, strict=True)
        counts = tuple(max(1, round(fraction * tower.grid_size**2)) for fraction in fractions)
        return cls(**vars(tower), merge_blocks=blocks, merged_counts=counts)

    def describe_reduction(self) -> str:
        """Return a part of the identity in stored runs and cache keys. Never change its format."""
        return f"merged to {self.merged_counts} in {self.merge_blocks}"

    def _apply_block(
        self, network: Transformer, x: Tensor, index: int
    ) -> tuple[Transformer, Tensor]:
        if index not in self.merge_blocks:
            return super()._apply_block(network, x, index)
        ops, first_patch = network.ops, int(self.has_class_token)
        normalized = network.apply_norm(x, f"{index}.norm1")
        attention = network.compute_attention(
            normalized, normalized, str(index), network.token_count
        )
        x = x + attention.output
        saliency = self._compute_saliency(network, x, attention.probabilities)
        sizes = saliency * 0.0 + 1.0 if network.token_sizes is None else network.token_sizes
        # Comparing the MLP's inputs leaves a smaller error than comparing the attention's keys.
        tokens, keys = map(network.unflatten_tokens, (x, network.apply_norm(x, f"{index}.norm2")))
        count = self.merged_counts[self.merge_blocks.index(index)]
        patches = np.s_[:, first_patch:]
        merged_tokens, merged_sizes = merge_tokens(
            ops, tokens[patches], keys[patches], sizes[patches], saliency[patches], count
        )
        if self.has_class_token:
            merged_tokens = ops.concatenate([tokens[:, :1], merged_tokens], axis=1)
            merged_sizes = ops.concatenate([sizes[:, :1], merged_sizes], axis=1)
        network = dataclasses.replace(
            network,
            token_count=first_patch + count,
            token_sizes=merged_sizes,
            attention_bias=ops.reshape(ops.log(merged_sizes), (-1, 1, 1, first_patch + count)),
        )
        x = ops.reshape(merged_tokens, (-1, self.shape.width))
        return network, x + network.apply_mlp(network.apply_norm(x, f"{index}.norm2"), str(index))

    def _compute_saliency(self, network: Transformer, x: Tensor, probabilities: Tensor) -> Tensor:
        """Return the attention (batch, tokens) that each token receives from the readout.

        Attention pooling was trained on the last block only, so the block's own attention is added.
        """
        ops, attention = network.ops, network.ops.mean(probabilities, axis=1)
        if self.has_class_token:
            return attention[:, 0]
        logits = network.apply_dense(network.apply_norm(x, "norm"), "pool_logits")
        logits = ops.reshape(logits, (-1, network.token_count, self.shape.head_count))
        logits = ops.expand_dims(ops.transpose(logits, (0, 2, 1)), 1)
        if network.attention_bias is not None:
            logits = logits + network.attention_bias
        return ops.mean(ops.softmax(logits)[:, 0], axis=1) + network.average_tokens(attention)
