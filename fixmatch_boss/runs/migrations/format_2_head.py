"""Migration of a format-2 head, whose out-of-distribution outputs were its last two columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# Format 2 kept these in its formula, and not in the file.
_SCORE_SLOPE, _OUTLIER_SLOPE = 12, 50.0
_UNKNOWN_CLASS_THRESHOLD, _ATYPICAL_THRESHOLD, _ATYPICAL_PENALTY = 0.5, 0.35, 0.2
_KEYS = {f"head/{key}" for key in "axes centre kernel bias origin landmarks floor".split()}


def is_format_2_head(arrays: Mapping[str, np.ndarray]) -> bool:
    """Return whether `arrays`, the content of a `head.npz`, hold a complete format-2 head."""
    return arrays.keys() >= _KEYS


def migrate_head_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Convert the content of a format-2 `head.npz` to the current keys, with equal outputs."""
    kernel, bias = arrays["head/kernel"], arrays["head/bias"]
    head = {
        "projection_matrix": arrays["head/axes"],
        "projected_mean": arrays["head/centre"],
        "kernel": kernel[:, :-2],
        "bias": bias[:-2],
        "unknown_class_kernel": _SCORE_SLOPE * kernel[:, -2:-1],
        "unknown_class_bias": _SCORE_SLOPE * (bias[-2:-1] - _UNKNOWN_CLASS_THRESHOLD),
        "atypical_kernel": _SCORE_SLOPE * kernel[:, -1:],
        "atypical_bias": _SCORE_SLOPE * (bias[-1:] - _ATYPICAL_THRESHOLD),
        "atypical_penalty": _ATYPICAL_PENALTY,
        "embedding_origin": arrays["head/origin"],
        "reference_embeddings": arrays["head/landmarks"],
        "min_similarity": arrays["head/floor"],
        "outlier_slope": _OUTLIER_SLOPE,
    }
    unchanged = {key: value for key, value in arrays.items() if key not in _KEYS}
    return unchanged | {f"head/{key}": value for key, value in head.items()}
