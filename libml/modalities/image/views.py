"""Weak and strong views of images. All randomness is a function of (seed, step, batch index)."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from libml.augment import policies
from libml.augment.contrastive import CONTRASTIVE_NOISE, create_contrastive_view
from libml.augment.interface import View
from libml.augment.views import STRONG_NOISE, WEAK_NOISE, create_strong_view, create_weak_view
from libml.data.array_datasets import ArrayDataset
from libml.data.batches import Batch, BatchPart
from libml.distributed.runtime import is_xla_supported

log = logging.getLogger(__name__)
_LABELED, _WEAK, _STRONG, _PROBE = _RANDOM_STREAMS = range(4)
_FIXED_POLICIES = {"warp": policies.list_warp_operations, "gentle": policies.list_gentle_operations}
_POOL_SAMPLE_SIZE = 500


@dataclass(frozen=True)
class AugmentationConfig:
    """The settings of image augmentation."""

    policy_name: str | None  # a value of the `augment` parameter; None if there is no strong view
    mirror: bool  # whether to flip horizontally at random
    cutout: float  # as a fraction of the image size
    cta_translation: float  # CTAugment's maximum translation, as a fraction of the image size


class ImageViews:
    """Implements `AdaptiveViews` for images.

    Parameters
    ----------
    augmentation : AugmentationConfig
    pool : ArrayDataset
        Is sampled to choose a policy when the policy is "auto".
    batch_size, unlabeled_batch_size : int
        Global sizes, over all replicas.
    seed : int
    network_noise_width : int
        The number of uniform random values that the network needs per image.
    """

    def __init__(
        self,
        augmentation: AugmentationConfig,
        pool: ArrayDataset,
        batch_size: int,
        unlabeled_batch_size: int,
        seed: int,
        network_noise_width: int,
    ) -> None:
        self._augmentation, self._policy_name = augmentation, augmentation.policy_name
        self._batch_size, self._unlabeled_batch_size = batch_size, unlabeled_batch_size
        self._seed, self._network_noise_width = seed, network_noise_width
        if self._policy_name == "auto":
            sample = pool[:: len(pool) // _POOL_SAMPLE_SIZE + 1]
            self._policy_name = "gentle" if policies.have_low_variance(sample) else "warp"
            log.info("Selected `augment`=%s for this pool.", self._policy_name)
        self.has_bin_weights = self._policy_name == "cta"
        if self.has_bin_weights:
            operations = policies.list_ctaugment_operations(augmentation.cta_translation)
        else:
            operations = _FIXED_POLICIES.get(
                self._policy_name or "", policies.list_randaugment_operations
            )()
        self.policy = policies.Policy(operations)
        self.create_bin_weights, self.update_bin_weights = (
            self.policy.create_bin_weights,
            self.policy.update_bin_weights,
        )
        self.augment_batch = _compile_function(self._make_views)
        self.augment_probe = _compile_function(self._make_probe_view)

    def _make_views(
        self, step: tf.Tensor, bin_weights: tf.Tensor, batch: Batch
    ) -> tuple[View, View, View]:
        labeled = self._make_weak_view(batch.labeled, step, _LABELED)
        if not self._unlabeled_batch_size:
            empty = View(labeled.images[:0], labeled.noise[:0])
            return labeled, empty, empty
        strong = self._make_strong_view(
            batch.unlabeled, step, _STRONG, bin_weights if self.has_bin_weights else None
        )
        return labeled, self._make_weak_view(batch.unlabeled, step, _WEAK), strong[0]

    def _make_probe_view(
        self, step: tf.Tensor, labeled: BatchPart, has_cutout: bool = True
    ) -> tuple[View, tf.Tensor, tf.Tensor]:
        return self._make_strong_view(labeled, step, _PROBE, None, has_cutout)

    def _make_weak_view(self, part: BatchPart, step: tf.Tensor, stream: int) -> View:
        network_noise, noise = self._draw_noise(part, step, stream, WEAK_NOISE)
        return View(create_weak_view(part.inputs, noise, self._augmentation.mirror), network_noise)

    def _make_strong_view(
        self,
        part: BatchPart,
        step: tf.Tensor,
        stream: int,
        bin_weights: tf.Tensor | None,
        has_cutout: bool = True,
    ) -> tuple[View, tf.Tensor, tf.Tensor]:
        """Return the view, and the indices and magnitudes of the operations that were applied."""
        # "rand3" has a third operation, and a cutout of random size up to half the image.
        extra = int(self._policy_name == "rand3")
        widths = policies.POLICY_NOISE + 3 * extra, STRONG_NOISE + 2 * extra, extra
        network_noise, policy_noise, noise, cutout_noise = self._draw_noise(
            part, step, stream, *widths
        )
        indices, magnitudes = self.policy.sample_operations(policy_noise, bin_weights)
        # A gray cutout or a black corner would dominate a low-variance image's contrast.
        is_gentle = self._policy_name == "gentle"
        if extra:
            cutout = cutout_noise[:, :, None, None] / 2
        else:
            cutout = 0.0 if is_gentle or not has_cutout else self._augmentation.cutout
        options = self._augmentation.mirror, cutout, is_gentle
        images = create_strong_view(
            part.inputs, self.policy.operations, indices, magnitudes, noise, *options
        )
        return View(images, network_noise), indices, magnitudes

    def _draw_noise(
        self, part: BatchPart, step: tf.Tensor, stream: int, *widths: int
    ) -> list[tf.Tensor]:
        """Return uniform noise of shape (n, width): for the network, then for each of `widths`."""
        widths = (self._network_noise_width, *widths)
        row_count = self._batch_size if stream in (_LABELED, _PROBE) else self._unlabeled_batch_size
        counter = step * len(_RANDOM_STREAMS) + stream
        return _draw_batch_noise(part, row_count, (self._seed, counter), widths)


class ContrastiveViews:
    """Implements `Views` for pretraining: the weak and the strong view are two SimCLR views.

    `view_size` is their side in pixels, and `batch_size` the global number of images. See
    `ImageViews` for the other parameters.
    """

    has_bin_weights = False

    def __init__(
        self, view_size: int, mirror: bool, batch_size: int, seed: int, network_noise_width: int
    ) -> None:
        self._view_size, self._mirror = view_size, mirror
        self._batch_size, self._seed = batch_size, seed
        self._noise_widths = (network_noise_width, CONTRASTIVE_NOISE)
        self.augment_batch = _compile_function(self._make_views)
        self.augment_probe: Callable[..., Any] = self._make_probe_view

    def create_bin_weights(self) -> tf.Tensor:
        """Return a placeholder, since these views do not adapt."""
        return tf.zeros([])

    def _make_probe_view(self, *_: Any) -> Any:
        raise TypeError("ContrastiveViews has no probe: pretraining receives no labeled item.")

    def _make_views(self, step: tf.Tensor, _: tf.Tensor, batch: Batch) -> tuple[View, View, View]:
        def make_view(view_index: int) -> View:
            # A negative counter keeps these streams apart from those of `ImageViews`.
            seed = self._seed, -1 - (2 * step + view_index)
            part = batch.unlabeled
            network_noise, noise = _draw_batch_noise(
                part, self._batch_size, seed, self._noise_widths
            )
            images = create_contrastive_view(part.inputs, noise, self._view_size, self._mirror)
            return View(images, network_noise)

        first, second = make_view(0), make_view(1)
        return View(first.images[:0], first.noise[:0]), first, second


def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Use XLA even when the step does not: it fuses the operations into a few passes."""
    return tf.function(function, jit_compile=is_xla_supported(), autograph=False)


def _draw_batch_noise(
    part: BatchPart, row_count: int, seed: tuple[int, tf.Tensor], widths: tuple[int, ...]
) -> list[tf.Tensor]:
    """Draw `row_count` rows for the global batch, and return those of `part`, split by `widths`."""
    noise = tf.random.stateless_uniform([row_count, sum(widths)], tf.stack(seed), alg="philox")
    return tf.split(tf.gather(noise, part.batch_indices % row_count), widths, axis=1)
