"""Run format 1, which stored no item ids, no labels, and a pretrained run as one Keras model."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.inference.predictor import Predictor
from libml.backbones.embedder import Embedder
from libml.backbones.encoders import TensorFlowEncoder
from libml.data import user_data
from libml.data.dataset import open_dataset
from libml.data.manifest import Manifest
from libml.errors import UserError

# In the order in which format 1 hashed them. This list never changes.
SETTING_NAMES = (
    *("dataset", "imbalance", "head_labeled", "head_unlabeled", "method", "recipe", "seed"),
    *("balance", "delta", "align", "align_limit", "class_prior", "count_window", "ignore_class"),
    *("self_train", "confidence", "meta_period", "wu", "batch", "uratio", "train_kimg", "lr"),
    *("schedule", "wd", "mom", "augment", "cta_translation", "cutout", "mirror", "weak_pass"),
    *("arch", "filters", "repeat", "scales", "image_size"),
)


def derive_item_ids(paths: Sequence[str]) -> np.ndarray:
    """Return hashes of `paths`, which stand in for the content hashes that were not stored."""
    return np.array([hashlib.sha256(path.encode()).digest()[:16] for path in paths], "V16")


def find_pool_rows(
    directory: Path, config: dict[str, Any], paths: Sequence[str], pool: Manifest
) -> np.ndarray:
    """Return the row of `pool` for each of the run's `paths`, if the pool is unchanged."""
    if user_data.compute_fingerprint(pool.ids, pool.names) != config["fingerprint"]["unlabeled"]:
        raise UserError(
            f"The pool has changed since {directory} was trained, and that run stores no content "
            "hashes of its images. Train again with --from, and use the new run."
        )
    rows = {name: row for row, name in enumerate(pool.names)}
    return np.array([rows.get(path, -1) for path in paths], int)


def matches_labels(config: dict[str, Any], labeled: Manifest) -> bool:
    """Return whether `labeled` is exactly the labeled set that the run was trained on."""
    return (
        user_data.compute_fingerprint(labeled.ids, labeled.labels or ())
        == config["fingerprint"]["labeled"]
    )


def open_labels(directory: Path, config: dict[str, Any], cache_dir: Path) -> Manifest:
    """Read the labeled images from the path that the run recorded."""
    path = config["places"].get("labeled")
    if not path or not os.path.exists(path):
        raise UserError(
            f"The labels of {directory} are not at {path or 'a recorded path'}. Put them back, or "
            "add --replace_labels to train on --labeled alone."
        )
    return open_dataset(
        path, "labeled", modality="image", class_names=config["classes"], cache_dir=cache_dir
    )


def load_pretrained_predictor(
    directory: Path, classes: list[str], backbone_identity: str, cache_dir: Path
) -> Predictor:
    """Open a Keras model with the layers `backbone` and `head`. TensorFlow must be started."""
    import keras

    from fixmatch_boss.inference.keras_predictor import KerasPredictor, create_scorer

    predictor = KerasPredictor(directory, classes)
    backbone, head = map(predictor.model.get_layer, ("backbone", "head"))
    widths = (backbone.output_shape[1] // 3,) * 3
    encoder = TensorFlowEncoder(backbone_identity, predictor.input_shape, widths, lambda: backbone)
    images = keras.Input(predictor.input_shape, name="images")
    predictor.embedder, predictor.score = Embedder([encoder], cache_dir), create_scorer(head)
    predictor.model = keras.Model(images, head(backbone(images)))
    return predictor
