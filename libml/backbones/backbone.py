"""A pretrained backbone, and the safetensors file in which a run stores it."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from libml.backbones.migration import migrate_tower_fields, migrate_weight_name
from libml.backbones.reduced_vision import ReducedVisionTower
from libml.backbones.text import TextTower
from libml.backbones.tokenizer import Tokenizer
from libml.backbones.transformer import TransformerShape, Weights
from libml.backbones.vision import VisionTower
from libml.errors import UserError
from libml.io.store import load_or_compute
from libml.models.quantization import Int8Kernel

FORMAT_VERSION = 2  # of the weight names and tower fields, in run directories and in the cache
CORRUPT_FILE_ERRORS = (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError)
# Quantizing this layer causes a third of the error on low-variance images, and saves 2% of time.
_UNQUANTIZED_KERNEL = "patch_embed.kernel"
_SCALES_SUFFIX, _TOKENIZER_KEY = ".scales", "tokenizer"
Tower = VisionTower | TextTower


@dataclass(frozen=True)
class Backbone:
    """An architecture with lazily loaded weights and, for texts, a tokenizer."""

    identity: str  # the revision of the weights, and the family's READOUT
    tower: Tower
    read_weights: Callable[[], Weights]  # called only on a cache miss
    int8: bool = False
    read_tokenizer: Callable[[], str] | None = None  # returns a text backbone's tokenizer JSON

    @property
    def cache_key(self) -> str:
        """The backbone's part of the embedding cache key."""
        return self.identity + " int8" * self.int8

    @cached_property
    def tokenizer(self) -> Tokenizer:
        assert self.read_tokenizer and isinstance(self.tower, TextTower)
        return Tokenizer(self.read_tokenizer(), self.tower.max_tokens)

    def quantize_int8(self, cache_dir: Path) -> "Backbone":
        """Return this backbone with int8 kernels, which are cached under `cache_dir`."""

        def quantize_weights() -> bytes:
            weights: dict[str, Any] = dict(self.read_weights())
            bounds_pairs = isinstance(self.tower, ReducedVisionTower)  # it may run in ONNX Runtime
            for name in weights.keys() - {_UNQUANTIZED_KERNEL}:
                if name.endswith(".kernel"):
                    weights[name] = Int8Kernel.quantize_kernel(weights[name], bounds_pairs)
            return safetensors.numpy.save(_convert_to_arrays(weights))

        def read_weights() -> Weights:
            cache_key = self.identity, self.tower, FORMAT_VERSION
            content = load_or_compute(cache_dir / "encoders", cache_key, quantize_weights)
            return _convert_to_weights(safetensors.numpy.load(content))

        return dataclasses.replace(self, read_weights=read_weights, int8=True)

    def serialize_weights(self) -> bytes:
        """Return the content of a safetensors file that holds the whole backbone."""
        header = {
            "format_version": FORMAT_VERSION,
            "identity": self.identity,
            "int8": self.int8,
            "tower": dataclasses.asdict(self.tower),
        }
        arrays = _convert_to_arrays(self.read_weights())
        if self.read_tokenizer:
            arrays[_TOKENIZER_KEY] = np.frombuffer(self.read_tokenizer().encode(), np.uint8)
        return safetensors.numpy.save(arrays, {"backbone": json.dumps(header)})

    @classmethod
    def load_file(cls, path: Path) -> "Backbone":
        """Open a file that `serialize` wrote. An older version is migrated in memory."""
        try:
            header = json.loads(safetensors.safe_open(path, "numpy").metadata()["backbone"])
            identity, int8 = header["identity"], header["int8"]
            version = header.get("format_version", 1)
            if version not in (1, FORMAT_VERSION):
                raise UserError(
                    f"{path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade the package."
                )
            fields = header["tower"]
            tower = _parse_tower(migrate_tower_fields(fields) if version == 1 else fields)
        except CORRUPT_FILE_ERRORS as error:
            raise UserError(f"{path} cannot be opened ({error}). Restore it from a copy.") from None

        def read_weights() -> Weights:
            arrays = safetensors.numpy.load_file(path)
            if version == 1:
                arrays = {migrate_weight_name(name): array for name, array in arrays.items()}
            return _convert_to_weights(arrays)

        def read_tokenizer() -> str:
            return (
                safetensors.safe_open(path, "numpy").get_tensor(_TOKENIZER_KEY).tobytes().decode()
            )

        is_text = isinstance(tower, TextTower)
        return cls(identity, tower, read_weights, int8, read_tokenizer if is_text else None)


def _parse_tower(fields: dict[str, Any]) -> Tower:
    fields = {key: tuple(x) if isinstance(x, list) else x for key, x in fields.items()}
    fields["shape"] = TransformerShape(**fields["shape"])
    if "merge_blocks" in fields:
        return ReducedVisionTower(**fields)
    return (TextTower if "max_tokens" in fields else VisionTower)(**fields)


def _convert_to_arrays(weights: Weights) -> dict[str, np.ndarray]:
    """Store each Int8Kernel as two arrays: its values and its scales."""
    arrays = dict(weights)
    for name, kernel in weights.items():
        if isinstance(kernel, Int8Kernel):
            arrays |= {name: kernel.values, name + _SCALES_SUFFIX: kernel.scales}
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def _convert_to_weights(arrays: dict[str, np.ndarray]) -> Weights:
    return {
        name: Int8Kernel(array, arrays[name + _SCALES_SUFFIX]) if array.dtype == np.int8 else array
        for name, array in arrays.items()
        if not name.endswith((_SCALES_SUFFIX, _TOKENIZER_KEY))
    }
