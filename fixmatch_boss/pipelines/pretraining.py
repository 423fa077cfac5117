"""The pretraining stage, and the embeddings that it gives. Start TensorFlow before importing."""

import functools
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from fixmatch_boss.config.settings import TrainerSettings
from fixmatch_boss.config.version import __version__
from fixmatch_boss.pipelines.stages import Stage, StageResult
from fixmatch_boss.trainers import assembly
from fixmatch_boss.trainers.base import Trainer
from fixmatch_boss.trainers.interface import State
from fixmatch_boss.trainers.loop import ExecutionConfig
from libml.data.array_datasets import ArrayDataset
from libml.distributed.inference import Inference

log = logging.getLogger(__name__)
PRETRAINING = "pretraining"  # the subdirectory of the run, and of the cache


def create_pretraining_stage(
    settings: TrainerSettings, pool: ArrayDataset, execution: ExecutionConfig, cache_dir: Path
) -> Stage:
    """Return the stage that pretrains on `pool`. It sees no label, so runs share its result."""

    def build_trainer(_: StageResult | None) -> Trainer:
        log.info("Pretraining on the pool for %d epochs.", settings.pretrain_epochs)
        return assembly.build_pretraining_trainer(settings, pool, execution.xla, execution.bfloat16)

    stage_settings = assembly.derive_pretraining_settings(settings, len(pool)).to_dict()
    # Batch norm is per replica, so their number changes the result, as the precision does.
    hardware = execution.bfloat16, execution.xla, execution.cluster.replica_count
    key = json.dumps([__version__, stage_settings, pool.compute_digest(), hardware])
    return Stage(build_trainer, {}, PRETRAINING, cache=(cache_dir / PRETRAINING, key))


def build_embedding_function(
    settings: TrainerSettings, image_shape: Sequence[int]
) -> Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]:
    """Return a function of (pretrained weights, statistics, images) that gives the embeddings.

    An embedding is the projector's output, averaged with the flipped image's if `--mirror`.
    """
    network = assembly.build_projection_network(settings, image_shape)

    def embed_images(weights: tf.Tensor, statistics: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
        views = [images, images[:, :, ::-1]] if settings.mirror else [images]
        outputs = [network.forward_inference(weights, statistics, view) for view in views]
        return tf.math.l2_normalize(tf.add_n(outputs), axis=1)

    return embed_images


def create_embedder(
    settings: TrainerSettings, image_shape: Sequence[int], state: State
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from images (N, H, W, C) to embeddings (N, D), for a pretrained `state`."""
    embed_images = build_embedding_function(settings, image_shape)
    return Inference(functools.partial(embed_images, state["average"], state["statistics"]))
