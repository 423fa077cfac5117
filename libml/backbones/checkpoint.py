"""Convert the tensors of a Hugging Face checkpoint to `Transformer`'s names and layouts."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy, which safetensors needs to read it)
import numpy as np
from safetensors import SafetensorError, safe_open

from libml.errors import UserError

_FLOAT_DTYPES = "F32", "F16", "BF16", "F64"
_LFS_POINTER_PREFIX = b"version https://git-lfs"
FOLDED_SCALE_SUFFIX = ".folded"  # names the scale that was multiplied into a dense layer


class Checkpoint:
    """The safetensors files of one model. The `import_*` methods collect layers in `weights`."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._directory = paths[0].parent
        self.weights: dict[str, np.ndarray] = {}
        # A model saved with a task head has a prefix, and early BERTs use gamma and beta.
        self._locations = {
            re.sub(r"^(bert|roberta|distilbert|mpnet|dinov2|vit)\.", "", name)
            .replace("Norm.gamma", "Norm.weight")
            .replace("Norm.beta", "Norm.bias"): (file, name)
            for file in map(_open_shard, paths)
            for name in file.keys()  # noqa: SIM118
        }

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def __getitem__(self, name: str) -> np.ndarray:
        file, stored_name = self._locate_tensor(name)
        return file.get_tensor(stored_name).astype(np.float32, copy=False)

    def get_slice(self, name: str) -> Any:
        """Return the tensor `name` in its stored dtype, as an object that is read when sliced."""
        file, stored_name = self._locate_tensor(name)
        return file.get_slice(stored_name)

    def _locate_tensor(self, name: str) -> tuple[Any, str]:
        if name not in self:
            raise UserError(
                f"The weights in {self._directory} have no tensor {name}, which config.json "
                "implies. Take the weights and config.json from the same model."
            )
        file, stored_name = self._locations[name]
        if (dtype := file.get_slice(stored_name).get_dtype()) not in _FLOAT_DTYPES:
            raise UserError(
                f"The weights in {self._directory} are quantized: {name} has dtype {dtype}. "
                "Use the model's float32, float16 or bfloat16 checkpoint."
            )
        return file, stored_name

    def import_dense(
        self, name: str, source: str, scale: np.ndarray | float = 1.0, requires_bias: bool = True
    ) -> None:
        """Import the dense layer `source` as `name`, with its outputs multiplied by `scale`."""
        kernel, has_bias = self[f"{source}.weight"].T, requires_bias or f"{source}.bias" in self
        bias = self[f"{source}.bias"] if has_bias else np.zeros(kernel.shape[1], np.float32)
        self.set_dense(name, kernel * scale, bias * scale)
        if np.any(scale != 1):  # fine-tuning scales its steps to match the unfolded layer
            self.weights[name + FOLDED_SCALE_SUFFIX] = np.atleast_1d(scale).astype(np.float32)

    def import_patch_embedding(self, source: str, bias: np.ndarray) -> None:
        """Import the convolution `source` as a dense layer, with a `bias` of (tokens, width)."""
        kernel = self[f"{source}.weight"]
        self.set_dense("patch_embed", kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel)), bias)

    def import_norm(self, name: str, source: str) -> None:
        """Import the layer norm `source` as `name`."""
        self.weights[f"{name}.scale"] = self[f"{source}.weight"]
        self.weights[f"{name}.shift"] = self[f"{source}.bias"]

    def set_dense(self, name: str, kernel: np.ndarray, bias: np.ndarray) -> None:
        """Set the dense layer `name` to `kernel` of shape (inputs, outputs) and `bias`."""
        self.weights[f"{name}.kernel"] = kernel.astype(np.float32, copy=False)
        self.weights[f"{name}.bias"] = bias.astype(np.float32, copy=False)


def _open_shard(path: Path) -> Any:
    with open(path, "rb") as file:
        if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
            raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its directory.")
    try:
        return safe_open(path, "numpy")
    except SafetensorError as error:
        # In the Hugging Face cache, `path` is a link, and its target would be reused.
        raise UserError(
            f"{path.resolve()} is corrupt ({error}). Delete it and download it again."
        ) from None


def interpolate_positions(positions: np.ndarray, grid_size: int) -> np.ndarray:
    """Resize position embeddings from (n**2, width) to (grid_size**2, width).

    This is PyTorch's bicubic interpolation (a = -0.75), which differs from TensorFlow's.
    """
    source_size = round(len(positions) ** 0.5)
    centers = (np.arange(grid_size) + 0.5) * source_size / grid_size - 0.5
    taps = np.floor(centers)[:, None] + np.arange(-1, 3)
    distance, a = np.abs(centers[:, None] - taps), -0.75
    inner_weights = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    outer_weights = a * (((distance - 5) * distance + 8) * distance - 4)
    one_hot_taps = np.eye(source_size)[np.clip(taps, 0, source_size - 1).astype(int)]
    tap_weights = np.where(distance <= 1, inner_weights, outer_weights)
    matrix = np.einsum("st,sto->so", tap_weights, one_hot_taps)
    grid = positions.reshape(source_size, source_size, -1)
    resized = np.einsum("ya,xb,abd->yxd", matrix, matrix, grid, optimize=True)
    return resized.reshape(grid_size**2, -1)
