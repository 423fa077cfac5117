"""The trainer of `--finetune` on cached activations. Start TensorFlow before importing."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
from scipy.special import softmax

from fixmatch_boss.config.methods import import_method_class
from fixmatch_boss.config.settings import FinetuneSettings
from fixmatch_boss.few_shot.calibration import fit_inverse_temperature
from fixmatch_boss.few_shot.neighbors import encode_one_hot, normalize_rows
from fixmatch_boss.few_shot.ridge import RidgeRegression
from fixmatch_boss.inference.head import Head
from fixmatch_boss.pipelines.loading import reencode_splits
from fixmatch_boss.trainers.assembly import build_image_views
from fixmatch_boss.trainers.base import Trainer
from fixmatch_boss.trainers.teacher_predictions import TeacherPredictions
from libml.backbones.activations import CacheLayout, create_activation_encoder, plan_cache
from libml.backbones.backbone import Backbone
from libml.backbones.trainable import TrainableBackbones
from libml.backbones.vision import VisionTower
from libml.data.array_datasets import ArrayDataset, DataSplits, LabeledDataset
from libml.data.encoding import EncodedItems, decode_rows
from libml.data.manifest import Manifest
from libml.io.progress import track_progress
from libml.modalities.image.cached_views import CachedViews, ViewEncoder
from libml.models.cosine_head import CosineHead
from libml.models.optimizers import Adam

log = logging.getLogger(__name__)
_DISTILLATION_PENALTY = 0.3  # for unit-length features
_CONDITIONING_PENALTY = 0.01  # for targets that are a linear model's outputs


def sample_splits(
    settings: FinetuneSettings, tower: VisionTower, splits: DataSplits, pool_rows: np.ndarray
) -> tuple[DataSplits, CacheLayout]:
    """Return the items of `splits` that fit the cache, with the pool drawn from `pool_rows`."""
    generator = np.random.default_rng(settings.seed)
    unlabeled_rows = np.setdiff1d(pool_rows, list(splits.labeled_in_pool))
    pool_rows = generator.permutation(unlabeled_rows if len(unlabeled_rows) else pool_rows)
    pool_size = min(len(pool_rows), settings.steps * settings.unlabeled_batch)
    held_out_size = sum(map(len, splits.held_out.values()))
    layout = plan_cache(tower, len(splits.labeled), pool_size, held_out_size, settings.views)

    labels = splits.labeled.labels
    ranks = np.zeros(len(labels), int)  # random within each class, so rare classes are kept whole
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        ranks[labels == label] = generator.permutation(count)
    held_out = {}
    for name, items in splits.held_out.items():
        count = max(1, layout.held_out_count * len(items) // held_out_size)
        held_out[name] = items.select(generator.permutation(len(items))[:count])
    sample = dataclasses.replace(
        splits,
        labeled=splits.labeled.select(np.argsort(ranks, stable=True)[: layout.labeled_count]),
        pool=splits.pool.select(pool_rows[: layout.pool_count]),
        held_out=held_out,
        ignored=None,
    )
    return sample, layout


def distill_head(frozen_head: Head, sample: DataSplits, pooled_width: int) -> CosineHead:
    """Fit a head on the first `pooled_width` columns to the labels and to `frozen_head`.

    The other columns are left out, or their unaugmented values would answer for the trained blocks.
    `sample` holds frozen embeddings.
    """
    embeddings = np.concatenate([sample.labeled.inputs[:], sample.pool[:]])
    targets, class_count = frozen_head(embeddings)[0], len(sample.classes)
    mean_confidence = float(targets.max(axis=1).mean())
    targets[: len(sample.labeled)] = encode_one_hot(sample.labeled.labels, class_count)
    mean = embeddings[:, :pooled_width].mean(axis=0)
    features = normalize_rows(embeddings[:, :pooled_width] - mean)
    ridge = RidgeRegression(features, _DISTILLATION_PENALTY)
    kernel, bias = ridge.fit_targets(targets - 1 / class_count)
    scale = fit_inverse_temperature(features @ kernel + bias, mean_confidence)
    return CosineHead(np.eye(pooled_width), mean, scale * kernel, scale * bias)


def encode_activations(
    settings: FinetuneSettings,
    backbone: Backbone,
    sample: DataSplits,
    layout: CacheLayout,
    cache_dir: Path,
) -> DataSplits:
    """Return `sample` with each item as the activations of `backbone`'s frozen blocks.

    A training item has shape (views, tokens, width + 1), and a held-out one (tokens, width + 1).
    """

    def decode_images(*manifests: Manifest) -> list[EncodedItems]:
        decoded = (decode_rows(x, range(len(x)), encoder.input_shape) for x in manifests)
        return [
            EncodedItems(manifest, pixels, manifest.load_ids(cache_dir), content_hashes)
            for manifest, (pixels, content_hashes) in zip(manifests, decoded, strict=True)
        ]

    frozen_block_count = backbone.tower.shape.depth - int(settings.finetune)
    encoder = create_activation_encoder(backbone, frozen_block_count, cache_dir)
    images = reencode_splits(sample, decode_images)
    # --method=supervised has neither a pool nor --augment.
    views = build_image_views(
        dataclasses.replace(settings, augment=settings.augment or "auto"),
        images.pool if len(images.pool) else images.labeled.inputs,
        noise_size=0,
    )
    log.info(
        "Encoding %s views of %s images. They take at most %.0f MB in %s until the run ends.",
        *(f"{layout.total_view_count:,}", f"{layout.image_count:,}"),
        *(layout.byte_count / 1e6 + 0.5, cache_dir),
    )
    with track_progress(layout.total_view_count, "encoding", "view") as advance:
        encode_views = ViewEncoder(encoder, views, settings.batch, cache_dir, advance).encode_views
        labeled = encode_views(images.labeled.inputs, layout.labeled_view_count)
        pool = encode_views(images.pool, layout.pool_view_count)
        held_out = {
            name: LabeledDataset(ArrayDataset.from_array(encode_views(x.inputs, 1)[:, 0]), x.labels)
            for name, x in images.held_out.items()
        }
    return dataclasses.replace(
        sample,
        labeled=LabeledDataset(ArrayDataset.from_array(labeled), sample.labeled.labels),
        pool=ArrayDataset.from_array(pool),
        held_out=held_out,
    )


def build_cached_trainer(
    settings: FinetuneSettings,
    network: TrainableBackbones,
    tower: VisionTower,
    activations: DataSplits,
    prior: np.ndarray,
    pool_probabilities: np.ndarray,
    xla: bool,
) -> Trainer:
    """Build the trainer of `settings.method`. See `Trainer` for the other parameters.

    Parameters
    ----------
    activations : DataSplits
        From `encode_activations`.
    pool_probabilities : array of shape (pool size, class_count)
        The frozen result's, which is the teacher of `settings.guide`.
    """
    views = CachedViews(
        (settings.batch, settings.unlabeled_batch), settings.seed, tower.has_class_token
    )
    optimizer = Adam(decay=settings.wd * network.is_kernel, scale=network.learning_rate_scales)
    teacher = TeacherPredictions(pool_probabilities.argmax(axis=1), pool_probabilities.max(axis=1))
    return import_method_class(settings.method)(
        *(settings, network, views, optimizer, prior, activations.labeled, activations.pool, xla),
        teacher if settings.guide else None,
    )


def average_with_frozen(
    classifier: CosineHead,
    frozen_classifier: CosineHead,
    frozen_embeddings: np.ndarray,
    tuned_embeddings: np.ndarray,
) -> CosineHead:
    """Return `classifier` with its logits averaged with those of `frozen_classifier`.

    Training on pseudo-labels can drift to a wrong boundary. The average bounds that loss, and keeps
    the gain. The frozen weights are not stored, so their logits are regressed on the new features.

    Parameters
    ----------
    classifier, frozen_classifier : CosineHead
        Fitted to the fine-tuned and to the frozen embeddings.
    frozen_embeddings, tuned_embeddings : arrays of shape (item_count, width)
        The same items, embedded before and after fine-tuning.
    """
    features = classifier.compute_features(tuned_embeddings)
    frozen_logits = frozen_classifier.compute_logits(
        frozen_classifier.compute_features(frozen_embeddings)
    )
    kernel, bias = RidgeRegression(features, _CONDITIONING_PENALTY).fit_targets(
        frozen_logits - frozen_classifier.bias
    )
    # The two weigh the same at the same mean confidence.
    mean_confidence = float(softmax(frozen_logits, axis=1).max(axis=1).mean())
    scale = fit_inverse_temperature(classifier.compute_logits(features), mean_confidence)
    return classifier._replace(
        kernel=(scale * classifier.kernel + kernel) / 2,
        bias=(scale * classifier.bias + bias + frozen_classifier.bias) / 2,
    )
