"""A backbone's embeddings, for the user's own use."""

from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.config.paths import get_cache_directory
from fixmatch_boss.pipelines.backbones import Backbones
from libml.data import user_data
from libml.data.dataset import open_dataset
from libml.data.encoding import EncodedItems
from libml.modalities.text.modality import report_truncated_texts


def embed(
    items: Any,
    arch: str | Path | None = None,
    precision: str = "auto",
    cache_dir: str | Path | None = None,
    text_column: str | None = None,
) -> np.ndarray:
    """Embed images or texts with a pretrained backbone.

    Parameters
    ----------
    items : as for `Run.predict`
    arch, precision, cache_dir, text_column : as the flags of these names

    Returns
    -------
    float32 array, shape (items, width). An unreadable item's row is NaN.
    """
    encoded = encode_items(items, arch, precision, cache_dir, text_column)
    embeddings = np.asarray(encoded.array)
    embeddings[encoded.content_hashes == 0] = np.nan
    return embeddings


def encode_items(
    items: Any,
    arch: str | Path | None,
    precision: str,
    cache_dir: str | Path | None,
    text_column: str | None,
) -> EncodedItems:
    """Like `embed`, but return the embeddings with their manifest."""
    cache_path = get_cache_directory(cache_dir)
    manifest = open_dataset(items, "items", text_column=text_column, cache_dir=cache_path)
    backbones = Backbones.from_arch(
        arch, cache_path, precision, modality=manifest.modality.modality_name
    )
    (encoded,) = backbones.embedder(manifest := manifest.with_fitted_modality())
    user_data.report_unreadable_items(manifest, encoded.content_hashes != 0)
    report_truncated_texts(backbones.tokenizers, manifest)
    return encoded
