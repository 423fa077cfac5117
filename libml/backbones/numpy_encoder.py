"""The encoder for platforms on which LiteRT has no wheel."""

import threading
from typing import Any

import numpy as np

from libml.backbones.backbone import Backbone
from libml.backbones.text import TextTower
from libml.backbones.text_encoder import pack_rows
from libml.models.ops import NUMPY
from libml.models.quantization import Int8Kernel


class NumPyEncoder:
    """An `Encoder` of pixels or padded token ids, in float32, with int8 kernels dequantized."""

    _IMAGE_BATCH_SIZE, _TEXT_BATCH_SIZE = 4, 64

    def __init__(self, backbone: Backbone, input_shape: tuple[int, ...]) -> None:
        self._backbone, self.input_shape = backbone, input_shape
        self.cache_key = f"{backbone.cache_key} numpy"
        self.feature_widths = backbone.tower.feature_widths
        self._weights: dict[str, Any] = {}
        self._lock = threading.Lock()

    def prepare_runtime(self) -> int:
        with self._lock:
            self._weights = self._weights or {
                name: np.asarray(weight) if isinstance(weight, Int8Kernel) else weight
                for name, weight in self._backbone.read_weights().items()
            }
        is_text = isinstance(self._backbone.tower, TextTower)
        return self._TEXT_BATCH_SIZE if is_text else self._IMAGE_BATCH_SIZE

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        tower = self._backbone.tower
        inputs: Any = pack_rows(batch) if isinstance(tower, TextTower) else batch[:, None]
        embeddings = [tower.compute_embeddings(NUMPY, self._weights, x) for x in inputs]
        return np.concatenate(embeddings, dtype=np.float32)
