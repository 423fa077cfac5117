"""Symmetric int8 quantization of kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Int8Kernel:
    """A kernel with one scale per output. `np.asarray` dequantizes it to values * scales."""

    values: np.ndarray  # int8, (inputs, outputs)
    scales: np.ndarray  # float32, (outputs,)

    @classmethod
    def quantize_kernel(cls, kernel: np.ndarray, bounds_pairs: bool = False) -> "Int8Kernel":
        """Quantize a float `kernel` of shape (inputs, outputs).

        With `bounds_pairs`, rows 2n and 2n + 1 sum to at most 128 in magnitude. AVX2's `vpmaddubsw`
        adds their products with uint8 activations in 16 bits, and would otherwise saturate.
        """
        limits = np.abs(kernel).max(axis=0)
        if bounds_pairs:
            pair_sums = kernel[:-1:2] + kernel[1::2]
            limits = np.maximum(limits, np.abs(pair_sums).max(axis=0))
        scales = (limits / 127).clip(1e-12).astype(np.float32)
        return cls(np.rint(kernel / scales).astype(np.int8), scales)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.values * self.scales
