"""Whether fine-tuning is likely to improve a frozen result, and how long it would take."""

from collections.abc import Sequence

from fixmatch_boss.config.recipes import CACHED_VIEW_COUNT
from fixmatch_boss.config.settings import EmbeddingSettings
from libml.backbones.activations import plan_cache
from libml.backbones.backbone import Tower
from libml.backbones.reduced_vision import ReducedVisionTower
from libml.backbones.vision import VisionTower
from libml.io.threads import count_usable_cores

_MAX_EXPECTED_ACCURACY = 0.85  # above it, the backbones already separate the classes
_MIN_POOL_SIZE = 100  # half of the smallest pool on which a gain was measured
# On an AMD Zen 3 core. dinov2-small has 455 million tokens · width² · blocks, and takes 0.14 s.
_SECONDS_PER_COST_UNIT = 3e-10
_TRAINING_COST_IN_IMAGES = 350  # the steps, with TensorFlow's start and compilation
_MAX_ENCODING_SPEEDUP = 4  # a laptop's further cores are slower, or share the first ones


def estimate_finetuning_offer(
    settings: EmbeddingSettings,
    towers: Sequence[Tower],
    expected_accuracy: float,
    label_count: int,
    pool_size: int,
    held_out_size: int = 0,
) -> int | None:
    """Return the expected seconds of `--finetune=1`, or None if it is unlikely to help.

    Parameters
    ----------
    settings : EmbeddingSettings
        Of the frozen run, whose embeddings are assumed to be cached.
    towers : sequence of VisionTower or TextTower
        The architectures of its backbones.
    expected_accuracy : float
        Its own estimate, from 0 to 1.
    label_count, pool_size, held_out_size : int
    """
    tower = towers[0] if towers else None  # embeddings have no backbone
    if (
        not isinstance(tower, VisionTower)  # texts gained about a point at most
        or settings.method == "supervised"
        or expected_accuracy > _MAX_EXPECTED_ACCURACY
        or not label_count
        or pool_size < _MIN_POOL_SIZE
    ):
        return None
    layout = plan_cache(tower, label_count, pool_size, held_out_size, CACHED_VIEW_COUNT)
    # The cached views, and every image with the fine-tuned weights. Before that, a reduced
    # backbone's images are encoded again with all their tokens.
    pass_count = 1 + isinstance(tower, ReducedVisionTower)
    encoding_count = layout.total_view_count + pass_count * (pool_size + held_out_size)
    speedup = min(count_usable_cores(), _MAX_ENCODING_SPEEDUP)
    image_cost = tower.max_token_count * tower.shape.width**2 * tower.shape.depth
    image_count = encoding_count / speedup + _TRAINING_COST_IN_IMAGES
    return max(1, round(_SECONDS_PER_COST_UNIT * image_cost * image_count))
