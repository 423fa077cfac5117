"""The activations of an image backbone's frozen blocks, in 8 bits, and how many of them to keep."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from libml.backbones.backbone import Backbone
from libml.backbones.encoders import Encoder, create_encoder
from libml.backbones.vision import TruncatedTower, VisionTower
from libml.models.ops import Ops, Tensor

# The disk budget. It also bounds the encoding time: 2,590 views of dinov2-small.
MAX_CACHE_BYTES = 256_000_000
_MAX_LABELED_FRACTION, _MAX_HELD_OUT_FRACTION = 0.4, 0.1  # of the budget
_LABELED_VIEW_MULTIPLIER = 4  # a labeled image is drawn far more often than a pool image
_MAX_INT8 = 127
_LOG_SCALE_STEP = 0.1  # so an int8 spans scales from 3e-6 to 3e5


class CacheLayout(NamedTuple):
    """How many images are cached. A view count includes the unaugmented view, which is first."""

    labeled_count: int
    labeled_view_count: int
    pool_count: int
    pool_view_count: int
    held_out_count: int  # over all held-out sets, with one view each
    view_bytes: int

    @property
    def image_count(self) -> int:
        """The number of images to decode."""
        return self.labeled_count + self.pool_count + self.held_out_count

    @property
    def total_view_count(self) -> int:
        """The number of views to encode."""
        labeled_total = self.labeled_count * self.labeled_view_count
        return labeled_total + self.pool_count * self.pool_view_count + self.held_out_count

    @property
    def byte_count(self) -> int:
        """The maximum size of the cache."""
        return self.total_view_count * self.view_bytes


def plan_cache(
    tower: VisionTower, label_count: int, pool_size: int, held_out_size: int, strong_view_count: int
) -> CacheLayout:
    """Divide MAX_CACHE_BYTES among the sets. A set that does not fit must be sampled.

    Parameters
    ----------
    tower : VisionTower
    label_count, pool_size, held_out_size : int
        The numbers of images. `label_count` is positive.
    strong_view_count : int
        Per pool image.
    """
    view_bytes = tower.max_token_count * (tower.shape.width + 1)
    capacity = MAX_CACHE_BYTES // view_bytes
    labeled_capacity = int(_MAX_LABELED_FRACTION * capacity)
    max_view_count = 1 + _LABELED_VIEW_MULTIPLIER * strong_view_count
    labeled_view_count = min(max(2, labeled_capacity // label_count), max_view_count)
    labeled_count = min(label_count, max(1, labeled_capacity // labeled_view_count))
    held_out_count = min(held_out_size, int(_MAX_HELD_OUT_FRACTION * capacity))
    pool_capacity = capacity - labeled_count * labeled_view_count - held_out_count
    pool_view_count = 1 + strong_view_count
    pool_count = min(pool_size, max(1, pool_capacity // pool_view_count))
    return CacheLayout(
        labeled_count, labeled_view_count, pool_count, pool_view_count, held_out_count, view_bytes
    )


def create_activation_encoder(backbone: Backbone, block_count: int, cache_dir: Path) -> Encoder:
    """Return an encoder that outputs the tokens after `backbone`'s first `block_count` blocks."""
    tower = TruncatedTower(**vars(backbone.tower), block_count=block_count)
    return create_encoder(dataclasses.replace(backbone, tower=tower), cache_dir)


def quantize_activations(tokens: np.ndarray) -> np.ndarray:
    """Map float `tokens` (..., width) to int8 (..., width + 1). The last column is a log scale."""
    scales = np.abs(tokens).max(axis=-1, keepdims=True) / _MAX_INT8
    min_scale = np.exp(-_MAX_INT8 * _LOG_SCALE_STEP)
    exponents = np.ceil(np.log(np.maximum(scales, min_scale)) / _LOG_SCALE_STEP)
    values = np.rint(tokens / np.exp(exponents * _LOG_SCALE_STEP))
    return np.concatenate([values, exponents], axis=-1).astype(np.int8)


def dequantize_activations(ops: Ops, quantized: Tensor) -> Tensor:
    """Invert `quantize_activations`, up to rounding."""
    columns = ops.cast(quantized, "float32")
    return columns[..., :-1] * ops.exp(columns[..., -1:] * _LOG_SCALE_STEP)
