"""Building a trainer from settings: its method, network, augmentation and optimizer."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from fixmatch_boss.config.methods import import_method_class
from fixmatch_boss.config.recipes import WARP_CUTOUT
from fixmatch_boss.config.settings import TrainerSettings
from fixmatch_boss.trainers.base import Trainer
from fixmatch_boss.trainers.simclr import SimClr
from fixmatch_boss.trainers.teacher_predictions import TeacherPredictions
from libml.augment.interface import Views
from libml.backbones.tokenizer import Tokenizer
from libml.backbones.trainable import TrainableBackbones
from libml.data.array_datasets import ArrayDataset, LabeledDataset
from libml.modalities.image.views import AugmentationConfig, ContrastiveViews, ImageViews
from libml.modalities.text.views import TextViews
from libml.models.architectures import Architecture
from libml.models.network import Network
from libml.models.optimizers import Adam, Muon, Nesterov, Optimizer

_CTA_TRANSLATION = 0.3  # in the unit that --cta_translation selects
# The mean crop spans this much of the side, so such views keep the images' scale, at half the cost.
_VIEW_SIZE_FRACTION = 0.75
_PROJECTOR_WIDTH, _PROJECTION_WIDTH = 512, 128  # the hidden layer and the output, as in SimCLR
# At this ratio Muon keeps the kernels near their initial norm, which the next stage expects.
_PRETRAINING_RATE, _PRETRAINING_DECAY = 0.03, 0.1
_MAX_ADAM_RATE = 0.0045  # beside Muon, whose kernels tolerate a higher rate than Adam does


def build_trainer(
    settings: TrainerSettings,
    prior: np.ndarray,
    labeled: LabeledDataset,
    pool: ArrayDataset,
    xla: bool = False,
    bfloat16: bool = False,
    teacher: TeacherPredictions | None = None,
) -> Trainer:
    """Build a trainer for a randomly initialized network. See `Trainer` for the parameters."""
    architecture = _get_architecture(settings)
    # With few labels, keeping the projector's hidden layer helps (SimCLRv2; Chen et al., 2020).
    hidden_width = _PROJECTOR_WIDTH if settings.pretrain_epochs else 0
    network = Network(
        architecture, labeled.inputs.shape, len(prior), settings.seed, bfloat16, hidden_width
    )
    views = build_image_views(settings, pool, network.noise_size)
    optimizer = _build_optimizer(settings, network, bfloat16)
    method_class = import_method_class(settings.method)
    return method_class(settings, network, views, optimizer, prior, labeled, pool, xla, teacher)


def build_pretraining_trainer(
    settings: TrainerSettings, pool: ArrayDataset, xla: bool = False, bfloat16: bool = False
) -> SimClr:
    """Build the trainer of the pretraining stage of a run with `settings`."""
    settings = derive_pretraining_settings(settings, len(pool))
    view_size = round(_VIEW_SIZE_FRACTION * settings.image_size)
    network = build_projection_network(settings, (view_size, view_size, pool.shape[-1]), bfloat16)
    views = ContrastiveViews(
        view_size, settings.mirror, settings.unlabeled_batch, settings.seed, network.noise_size
    )
    return SimClr(
        settings, network, views, _build_optimizer(settings, network, bfloat16), pool, xla
    )


def derive_pretraining_settings(settings: TrainerSettings, pool_size: int) -> TrainerSettings:
    """Return the settings of the pretraining stage: of `settings`, only those that affect it."""
    names = "arch", "filters", "repeat", "scales", "image_size", "mirror", "seed", "recipe"
    return TrainerSettings(
        **{name: getattr(settings, name) for name in names},
        batch=min(settings.pretrain_batch, pool_size),
        uratio=1,
        train_kimg=settings.pretrain_epochs * pool_size / 1024,
        optimizer="muon",
        schedule="linear",
        lr=_PRETRAINING_RATE,
        wd=_PRETRAINING_DECAY,
    )


def build_projection_network(
    settings: TrainerSettings, image_shape: Sequence[int], bfloat16: bool = False
) -> Network:
    """Build the feature extractor with SimCLR's projector. Its weights fit any `image_shape`."""
    architecture, seed = _get_architecture(settings), settings.seed
    return Network(architecture, image_shape, _PROJECTION_WIDTH, seed, bfloat16, _PROJECTOR_WIDTH)


def build_finetuning_trainer(
    settings: TrainerSettings,
    network: TrainableBackbones,
    tokenizers: Sequence[Tokenizer],
    prior: np.ndarray,
    labeled: LabeledDataset,
    pool: ArrayDataset,
    paraphrases: np.ndarray | None = None,
    xla: bool = False,
) -> Trainer:
    """Build a trainer for pretrained backbones. See `Trainer` for the other parameters.

    Parameters
    ----------
    tokenizers : sequence of Tokenizer
        One per text backbone; empty for images.
    paraphrases : int array of shape (pool size, backbones, tokens), optional
        Token ids that replace the strong view. A row of padding means no paraphrase.
    """
    views: Views
    if tokenizers:
        batch_sizes, is_joint = (
            (settings.batch, settings.unlabeled_batch),
            settings.weak_pass == "joint",
        )
        views = TextViews(tokenizers, paraphrases, batch_sizes, settings.seed, is_joint)
    else:
        views = build_image_views(settings, pool, network.noise_size)
    optimizer = Adam(decay=settings.wd * network.is_kernel, scale=network.learning_rate_scales)
    method_class = import_method_class(settings.method)
    return method_class(settings, network, views, optimizer, prior, labeled, pool, xla)


def build_image_views(settings: TrainerSettings, pool: ArrayDataset, noise_size: int) -> ImageViews:
    """Build the image augmentation. `noise_size` is the network's random numbers per image."""
    translation_divisor = settings.image_size if settings.cta_translation == "pixels" else 1
    cutout = WARP_CUTOUT if settings.augment == "auto" else settings.cutout
    augmentation = AugmentationConfig(
        settings.augment, settings.mirror, cutout, _CTA_TRANSLATION / translation_divisor
    )
    batch_sizes = settings.batch, settings.unlabeled_batch
    return ImageViews(augmentation, pool, *batch_sizes, settings.seed, noise_size)


def _get_architecture(settings: TrainerSettings) -> Architecture:
    return Architecture(settings.arch, settings.filters, settings.repeat, settings.scales)


def _build_optimizer(settings: TrainerSettings, network: Network, bfloat16: bool) -> Optimizer:
    decay = settings.wd * network.is_kernel
    if settings.optimizer == "muon":
        adam_scale = min(1.0, _MAX_ADAM_RATE / settings.lr)
        return Muon(
            network.weight_shapes, decay, adam_scale, tf.bfloat16 if bfloat16 else tf.float32
        )
    return Nesterov(settings.mom, decay)
