"""A vision transformer, from pixel values to an embedding."""

from dataclasses import dataclass, field

import numpy as np

from libml.backbones.transformer import Transformer, TransformerShape, Weights
from libml.models.ops import Ops, Tensor


@dataclass(frozen=True)
class VisionTower:
    """The architecture of an image backbone. The field names are keys of the backbone file.

    The embedding is the pooled output, then the mean patch token at the input of each block in
    `intermediate_layers`. Early layers separate textures, while the last separates objects.
    """

    shape: TransformerShape
    image_size: int
    patch_size: int
    mean: tuple[float, ...]  # per channel, for pixel values in [0, 1]
    std: tuple[float, ...]
    intermediate_layers: tuple[int, ...]
    has_class_token: bool  # otherwise the patch tokens are pooled by attention
    has_input_norm: bool = field(default=False, kw_only=True)  # before the first block
    projection_width: int = field(default=0, kw_only=True)  # of the pooled output; 0 is none

    @property
    def feature_widths(self) -> tuple[int, ...]:
        """The widths of the pooled output and of each intermediate feature."""
        width = self.shape.width
        return (self.projection_width or width, *[width] * len(self.intermediate_layers))

    @property
    def max_token_count(self) -> int:
        """The number of tokens at the first block's input, before any reduction."""
        return self.grid_size**2 + self.has_class_token

    @property
    def grid_size(self) -> int:
        """The number of patches per side."""
        return self.image_size // self.patch_size

    def compute_embeddings(self, ops: Ops, weights: Weights, pixels: Tensor) -> Tensor:
        """Return embeddings of shape (batch, sum(feature_widths)).

        Parameters
        ----------
        ops : Ops
        weights : mapping of str to array
        pixels : Tensor of shape (batch, image_size, image_size, 3)
            RGB values from 0 to 255.
        """
        network = Transformer(ops, self.shape, weights, self.max_token_count)
        return self._apply_last_blocks(network, self._embed_patches(network, pixels), 0)

    def complete_embeddings(
        self, ops: Ops, weights: Weights, tokens: Tensor, first_block: int
    ) -> Tensor:
        """Return the pooled output, then the intermediate features from `first_block` on.

        Parameters
        ----------
        ops : Ops
        weights : mapping of str to array
        tokens : Tensor of shape (batch, token_count, width)
            The input of block `first_block`: any class token, then any number of patch tokens.
        first_block : int
        """
        network = Transformer(ops, self.shape, weights, tokens.shape[1])
        return self._apply_last_blocks(network, tokens, first_block)

    def _apply_last_blocks(self, network: Transformer, tokens: Tensor, first_block: int) -> Tensor:
        ops, first_patch, intermediates = network.ops, int(self.has_class_token), []
        x = ops.reshape(tokens, (-1, self.shape.width))
        for index in range(first_block, self.shape.depth):
            if index in self.intermediate_layers:
                tokens = network.unflatten_tokens(network.apply_norm(x, "norm"))
                intermediates.append(network.average_tokens(tokens, first_patch))
            network, x = self._apply_block(network, x, index)
        x = network.apply_norm(x, "norm")
        if not self.has_class_token:
            x = network.apply_attention(network.unflatten_tokens(x)[:, 0], x, "pool", 1)
            x = x + network.apply_mlp(network.apply_norm(x, "pool.norm", is_centered=False), "pool")
        if self.projection_width:
            x = network.apply_dense(x, "projection")
        return ops.concatenate([x, *intermediates], axis=1) if intermediates else x

    def _apply_block(
        self, network: Transformer, x: Tensor, index: int
    ) -> tuple[Transformer, Tensor]:
        """Apply block `index`. Return the network for the remaining tokens, and those tokens."""
        only_class_token = self.has_class_token and index == self.shape.depth - 1
        return network, network.apply_pre_norm_block(x, index, 0 if only_class_token else None)

    def _embed_patches(self, network: Transformer, pixels: Tensor) -> Tensor:
        """Return the first block's input, of shape (batch, token_count, width)."""
        ops = network.ops
        patches = self._extract_patches(ops, pixels)
        if self.has_class_token:  # a zero patch, whose bias in patch_embed is the class token
            patches = ops.pad(patches, ((0, 0), (1, 0), (0, 0)))
        x = network.apply_dense(patches, "patch_embed")
        if self.has_input_norm:
            x = network.apply_norm(x, "input_norm")
            x = x - ops.mean(x, axis=2, keepdims=True)  # as the blocks' layer norms assume
        return x

    def _extract_patches(self, ops: Ops, pixels: Tensor) -> Tensor:
        """Return normalized patches of shape (batch, patches, patch_size**2 * 3)."""
        size, grid_size = self.patch_size, self.grid_size
        patches = ops.transpose(ops.reshape(pixels, (-1, size, grid_size, size * 3)), (0, 2, 1, 3))
        patches = ops.reshape(patches, (-1, grid_size**2, size**2 * 3))
        mean, std = (np.tile(np.array(x, np.float32), size**2) for x in (self.mean, self.std))
        return ops.rescale(patches, 1 / (255 * std), -mean / std)


@dataclass(frozen=True)
class TruncatedTower(VisionTower):
    """The first `block_count` blocks of a tower. `complete_embeddings` applies the others."""

    block_count: int

    def compute_embeddings(self, ops: Ops, weights: Weights, pixels: Tensor) -> Tensor:
        """Return the input of block `block_count`, of shape (batch, token_count, width)."""
        network = Transformer(ops, self.shape, weights, self.max_token_count)
        x = ops.reshape(self._embed_patches(network, pixels), (-1, self.shape.width))
        for index in range(self.block_count):
            x = network.apply_pre_norm_block(x, index)
        return network.unflatten_tokens(x)
