"""A fixed number of views per image, stored as the activations of a backbone's frozen blocks."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from libml.augment.interface import View
from libml.backbones.activations import quantize_activations
from libml.backbones.encoders import Encoder
from libml.data.array_datasets import ArrayDataset
from libml.data.batches import Batch, BatchPart
from libml.io.threads import map_prefetched, split_range
from libml.modalities.image.views import ImageViews

# Each step sees a random subset of the patch tokens (Liu et al., 2023, PatchDropout). That keeps
# a cached view from being memorized, and saves most of the step's time.
_KEPT_TOKEN_FRACTION = 0.25
_LABELED, _WEAK, _STRONG, _PROBE = _RANDOM_STREAMS = range(4)


class ViewEncoder:
    """Augments images, and writes the views' activations to anonymous files in `directory`.

    Parameters
    ----------
    encoder : Encoder
        From `create_activation_encoder`.
    views : ImageViews
        Its `augment_probe` draws the strong views, `batch_size` at a time.
    batch_size : int
    directory : Path
    advance_progress : callable
        Receives the number of views that were just encoded.
    """

    def __init__(
        self,
        encoder: Encoder,
        views: ImageViews,
        batch_size: int,
        directory: Path,
        advance_progress: Callable[[int], None],
    ) -> None:
        self._encoder, self._views, self._batch_size = encoder, views, batch_size
        self._directory, self._advance_progress = directory, advance_progress
        self._batch_count = 0  # seeds the augmentation, so no two batches share their noise

    def encode_views(self, images: ArrayDataset, view_count: int) -> np.ndarray:
        """Return int8 activations of shape (images, view_count, tokens, width + 1).

        View 0 is the unaugmented image, and the others are strong views.
        """
        if not len(images):
            return np.zeros((0, view_count, 1, 1), np.int8)
        self._encoder.prepare_runtime()
        self._directory.mkdir(parents=True, exist_ok=True)
        batches = self._iterate_pixel_batches(images, view_count)
        with tempfile.TemporaryFile(dir=self._directory) as file:
            for activations in map_prefetched(self._encode_pixels, batches):
                file.write(activations.data)
                self._advance_progress(len(activations))
            file.flush()
            shape = len(images), view_count, *activations.shape[1:]
            return np.memmap(file, np.int8, "r", shape=shape)  # the mapping outlives `file`

    def _encode_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return quantize_activations(self._encoder(pixels))

    def _iterate_pixel_batches(self, images: ArrayDataset, view_count: int) -> Iterator[np.ndarray]:
        """Yield uint8 views, in order of image and then of view."""
        rows, view_indices = np.divmod(np.arange(len(images) * view_count), view_count)
        batch_indices = np.arange(self._batch_size, dtype=np.int32)
        for part in split_range(len(rows), self._batch_size):
            pixels, is_strong = images[rows[part]], view_indices[part] > 0
            if is_strong.any():
                padded = pixels[batch_indices % len(pixels)]  # one shape, so one compilation
                inputs = BatchPart(padded, batch_indices, batch_indices, batch_indices)
                strong = self._views.augment_probe(tf.constant(self._batch_count), inputs)[0].images
                pixels[is_strong] = np.rint(strong).clip(0, 255)[: len(pixels)][is_strong]
            self._batch_count += 1
            yield pixels


class CachedViews:
    """Implements `Views` for the rows of `ViewEncoder.encode_views`.

    A labeled item gives any of its views. A pool item's weak view is the unaugmented one.

    Parameters
    ----------
    batch_sizes : (int, int)
        The global labeled and unlabeled batch sizes.
    seed : int
    has_class_token : bool
        Whether token 0 is a class token, which is never dropped.
    """

    has_bin_weights = False

    def __init__(self, batch_sizes: tuple[int, int], seed: int, has_class_token: bool) -> None:
        self._batch_size, self._unlabeled_batch_size = batch_sizes
        self._seed, self._first_patch = seed, int(has_class_token)
        self.augment_batch = tf.function(self._make_views, autograph=False)
        self.augment_probe = tf.function(self._make_probe_view, autograph=False)

    def create_bin_weights(self) -> tf.Tensor:
        """Return a placeholder, since cached views do not adapt."""
        return tf.zeros([1])

    def _make_views(self, step: tf.Tensor, _: Any, batch: Batch) -> tuple[View, View, View]:
        labeled = self._sample_view(batch.labeled, step, _LABELED, slice(None))
        if not self._unlabeled_batch_size:
            empty = View(labeled.images[:0], labeled.noise[:0])
            return labeled, empty, empty
        weak = self._sample_view(batch.unlabeled, step, _WEAK, slice(1))
        return labeled, weak, self._sample_view(batch.unlabeled, step, _STRONG, slice(1, None))

    def _make_probe_view(self, step: tf.Tensor, labeled: BatchPart) -> tuple[View, None, None]:
        return self._sample_view(labeled, step, _PROBE, slice(1, None)), None, None

    def _sample_view(self, part: BatchPart, step: tf.Tensor, stream: int, views: slice) -> View:
        """Select one of each item's `views`, and a random subset of its tokens."""
        _, view_count, token_count, _ = part.inputs.shape
        candidates, patch_count = range(view_count)[views], token_count - self._first_patch
        row_count = self._batch_size if stream in (_LABELED, _PROBE) else self._unlabeled_batch_size
        seed = self._seed, step * len(_RANDOM_STREAMS) + stream
        shape = row_count, len(candidates) + patch_count
        noise = tf.random.stateless_uniform(shape, tf.stack(seed), alg="philox")
        noise = tf.gather(noise, part.batch_indices % row_count)  # this replica's rows
        view_noise, patch_noise = tf.split(noise, [len(candidates), patch_count], axis=1)
        view_indices = candidates.start + tf.argmax(view_noise, axis=1)
        priorities = tf.pad(patch_noise, [[0, 0], [self._first_patch, 0]], constant_values=2)
        kept_count = self._first_patch + max(1, round(_KEPT_TOKEN_FRACTION * patch_count))
        tokens = tf.gather(part.inputs, view_indices, batch_dims=1)
        token_indices = tf.math.top_k(priorities, kept_count).indices
        return View(tf.gather(tokens, token_indices, batch_dims=1), noise[:, :0])
