"""The arrays of exported runs, stored once by their hash. This module needs no TensorFlow."""

import functools
import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

# Lossless WebP takes half the bytes of gzip on photos. A sheet's side is at most 16,383 pixels.
_SHEET_SIDE = 50  # in images


def save_array(values: Any, run_directory: Path) -> str:
    """Store `values` once in `arrays/` beside `run_directory`, and return the file's name."""
    array = np.asarray(values)
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
    path = run_directory.parent / "arrays" / f"{digest[:16]}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        return path.name
    if array.dtype == np.uint8 and array.ndim == 4 and array.size:
        chunks = np.split(array, range(_SHEET_SIDE**2, len(array), _SHEET_SIDE**2))
        np.savez(path, *map(_encode_sheet, chunks), shape=array.shape)
    else:
        np.savez(path, values=array)
    return path.name


@functools.cache  # runs share their pool, which takes seconds to decode
def load_array(name: str, parent_directory: Path) -> np.ndarray:
    """Invert `save_array`, for a run in `parent_directory`."""
    with np.load(parent_directory / "arrays" / name) as stored:
        if "values" in stored:
            return stored["values"]
        count, height, width, channels = stored["shape"]
        sheets = [Image.open(io.BytesIO(stored[key])) for key in stored if key != "shape"]
    grid = np.concatenate([np.asarray(sheet)[..., :channels] for sheet in sheets])
    grid = grid.reshape(-1, height, _SHEET_SIDE, width, channels)
    return grid.swapaxes(1, 2).reshape(-1, height, width, channels)[:count]


def _encode_sheet(images: np.ndarray) -> np.ndarray:
    _, height, width, channels = images.shape
    padded = np.pad(images, [(0, -len(images) % _SHEET_SIDE), (0, 0), (0, 0), (0, 0)])
    grid = padded.reshape(-1, _SHEET_SIDE, height, width, channels).swapaxes(1, 2)
    sheet = grid.reshape(-1, _SHEET_SIDE * width, channels).squeeze()
    content = io.BytesIO()
    Image.fromarray(sheet).save(content, "WEBP", lossless=True)
    return np.frombuffer(content.getvalue(), np.uint8)
