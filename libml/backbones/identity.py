"""The encoder of embeddings that were computed elsewhere, and their encoding as strings."""

import base64
import re

import numpy as np

from libml.errors import UserError

VECTOR_PREFIX = "float32:"


def format_identity_arch(width: int) -> str:
    """Return the `arch` of a run on embeddings that have `width` dimensions."""
    return f"identity-{width}"


def parse_identity_width(arch: str) -> int | None:
    """Return the width in a result of `format_identity_arch`, or None for any other `arch`."""
    return int(match[1]) if (match := re.fullmatch(r"identity-([1-9]\d*)", arch)) else None


def serialize_vector(vector: np.ndarray) -> str:
    """Return `vector` of shape (width,) as base64 of little-endian float32, after a prefix."""
    return VECTOR_PREFIX + base64.b64encode(vector.astype("<f4").tobytes()).decode()


def deserialize_vector(text: str) -> np.ndarray:
    """The inverse of `serialize_vector`."""
    return np.frombuffer(base64.b64decode(text.removeprefix(VECTOR_PREFIX)), "<f4")


class IdentityEncoder:
    """An `Encoder` that returns its items, which are serialized vectors of `width` dimensions."""

    _BATCH_SIZE = 1024
    input_shape: tuple[int, ...] = ()

    def __init__(self, width: int) -> None:
        self.cache_key = format_identity_arch(width)
        self.feature_widths: tuple[int, ...] = (width,)

    def prepare_runtime(self) -> int:
        return self._BATCH_SIZE

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        vectors = list(map(deserialize_vector, batch))
        for vector in vectors:
            require_width(len(vector), self.feature_widths[0], "The input")
        return np.stack(vectors)


def require_width(width: int, expected_width: int | None, source_name: object) -> None:
    """Raise UserError if `width`, that of `source_name`, differs from a known `expected_width`."""
    if expected_width and width != expected_width:
        raise UserError(
            f"{source_name} has embeddings of {width} dimensions, and {expected_width} are "
            "expected. Compute all embeddings of a run with the same model."
        )
