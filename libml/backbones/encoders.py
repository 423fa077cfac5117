"""Encoders run a backbone on decoded items. Each builds its model on first use."""

import dataclasses
import functools
import queue
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

from libml.backbones.backbone import Backbone
from libml.backbones.numpy_encoder import NumPyEncoder
from libml.backbones.reduced_vision import ReducedVisionTower
from libml.backbones.text import TextTower, Tokens, pack_sequences
from libml.backbones.text_encoder import TextEncoder, pack_rows
from libml.distributed.runtime import (
    has_bfloat16,
    list_gpu_names,
    start_tensorflow,
    suppress_stderr,
)
from libml.io.dependencies import is_installed
from libml.io.store import load_or_compute
from libml.io.threads import count_usable_cores
from libml.models.ops import InputSignature, Ops

_GRAPH_VERSION = 1  # of the converted models in the cache
_MAX_INTERPRETERS = 8  # each packs its own copy of the weights
_MAX_BATCHES_IN_FLIGHT = (
    2  # one computes while the next is copied, and a GPU's memory stays bounded
)
# Without VNNI, XNNPACK widens int8 to 16 bits, and ONNX Runtime's matrix products are faster.
_PREFERS_ONNX_RUNTIME = __cpu_features__.get("AVX2") and not __cpu_features__.get("AVX512VNNI")
# One lock for all encoders: preparing one redirects stderr, which the whole process shares.
_PREPARE_LOCK = threading.Lock()


class Encoder(Protocol):
    """A thread-safe function from decoded items to embeddings."""

    cache_key: str  # the cache key: it changes whenever the embeddings do
    input_shape: tuple[int, ...]  # of a decoded item; () for a text
    feature_widths: tuple[int, ...]

    def prepare_runtime(self) -> int:
        """Build the model, once, and return the preferred batch size. Call this first."""

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """Map `batch` (items, *input_shape) to float32 embeddings (items, sum(feature_widths))."""


def create_encoder(backbone: Backbone, cache_dir: Path, bfloat16: bool = False) -> Encoder:
    """Return the encoder with the fastest runtime for `backbone` on this machine.

    That is TensorFlow on a GPU or with `bfloat16`, and otherwise LiteRT or ONNX Runtime, or NumPy
    where they are not installed. On a GPU that supports it, an int8 backbone runs in bfloat16.
    """
    if isinstance(backbone.tower, TextTower):
        chunk_backbone = dataclasses.replace(backbone, tower=backbone.tower.chunk_tower)
        return TextEncoder(backbone, _create_array_encoder(chunk_backbone, cache_dir, bfloat16))
    return _create_array_encoder(backbone, cache_dir, bfloat16)


def _create_array_encoder(backbone: Backbone, cache_dir: Path, bfloat16: bool) -> Encoder:
    """Return an encoder of pixels, or of padded token ids."""
    if bfloat16 or list_gpu_names():
        return TensorFlowEncoder.from_backbone(
            backbone, bfloat16 or (backbone.int8 and has_bfloat16())
        )
    # Only a reduced tower's kernels are quantized with `bounds_pairs`.
    is_pair_bounded = backbone.int8 and isinstance(backbone.tower, ReducedVisionTower)
    if _PREFERS_ONNX_RUNTIME and is_pair_bounded and is_installed("onnxruntime"):
        return OnnxRuntimeEncoder(backbone, cache_dir)
    if not is_installed("ai_edge_litert"):
        return NumPyEncoder(backbone, _get_input_shape(backbone))
    encoder_type = LiteRTTokenEncoder if isinstance(backbone.tower, TextTower) else LiteRTEncoder
    return encoder_type(backbone, cache_dir)


class LiteRTEncoder:
    """One interpreter per core. Each runs one item at a time, which fits the CPU cache."""

    _BATCH_SIZE = 4

    def __init__(self, backbone: Backbone, cache_dir: Path) -> None:
        self._backbone, self._cache_dir = backbone, cache_dir
        self.cache_key, self.feature_widths = backbone.cache_key, backbone.tower.feature_widths
        self.input_shape = _get_input_shape(backbone)
        self._idle_interpreters: queue.LifoQueue[Any] | None = None

    def prepare_runtime(self) -> int:
        if self._idle_interpreters is None:
            with _PREPARE_LOCK:
                self._idle_interpreters = self._idle_interpreters or self._create_interpreters()
        return self._BATCH_SIZE

    def _create_interpreters(self) -> queue.LifoQueue[Any]:
        cache_key = self.cache_key, self._backbone.tower, _GRAPH_VERSION
        self._content = load_or_compute(
            self._cache_dir / "encoders", cache_key, self._convert_model
        )
        return self._create_pool(min(count_usable_cores(), _MAX_INTERPRETERS), count_usable_cores())

    def _create_pool(self, interpreter_count: int, thread_count: int) -> queue.LifoQueue[Any]:
        """Return interpreters that divide `thread_count` threads among them."""
        from ai_edge_litert.interpreter import Interpreter  # not installed on every platform

        interpreters: queue.LifoQueue[Any] = queue.LifoQueue(interpreter_count)
        for _ in range(interpreter_count):
            interpreter = Interpreter(
                model_content=self._content, num_threads=thread_count // interpreter_count
            )
            interpreters.put(interpreter)
        with suppress_stderr():  # the first allocation logs the XNNPACK delegate
            interpreter.allocate_tensors()
        return interpreters

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        assert self._idle_interpreters
        return self._run_batch(self._idle_interpreters, batch)

    def _run_batch(self, pool: queue.LifoQueue[Any], batch: np.ndarray) -> np.ndarray:
        interpreter = pool.get()
        try:
            run = interpreter.get_signature_runner()
            return np.concatenate(
                [run(**inputs)["embeddings"] for inputs in self._split_batch(batch)]
            )
        finally:
            pool.put(interpreter)

    def _split_batch(self, batch: np.ndarray) -> Iterable[dict[str, Any]]:
        return ({"images": item[None]} for item in batch)

    def _convert_model(self) -> bytes:
        from libml.models.litert_ops import build_litert_model

        tower, weights = self._backbone.tower, self._backbone.read_weights()

        def compute_outputs(ops: Ops, *inputs: Any) -> dict[str, Any]:
            return {
                "embeddings": tower.compute_embeddings(ops, weights, self._combine_inputs(*inputs))
            }

        return build_litert_model(compute_outputs, self._get_input_signatures())

    def _get_input_signatures(self) -> list[InputSignature]:
        return [InputSignature.for_images(self.input_shape)]

    def _combine_inputs(self, *inputs: Any) -> Any:
        return inputs[0]


class LiteRTTokenEncoder(LiteRTEncoder):
    """Runs padded token ids without their padding, in rows of any length."""

    _BATCH_SIZE = 64
    _MAX_LATENCY_THREADS = 4  # a short text's matrix products are small; only 2 has been timed

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """Run a lone text on several cores if all are idle, which lowers a server's latency."""
        assert self._idle_interpreters
        if len(batch) == 1 and self._idle_interpreters.full() and self._latency_pool.full():
            return self._run_batch(self._latency_pool, batch)
        return super().__call__(batch)

    @functools.cached_property
    def _latency_pool(self) -> queue.LifoQueue[Any]:
        with _PREPARE_LOCK:
            return self._create_pool(1, min(count_usable_cores(), self._MAX_LATENCY_THREADS))

    def _split_batch(self, batch: np.ndarray) -> Iterable[dict[str, Any]]:
        return (tokens._asdict() for tokens in pack_rows(batch))

    def _get_input_signatures(self) -> list[InputSignature]:
        example = pack_sequences([[0]])._asdict().items()
        return [
            InputSignature(name, (1, None, None)[: x.ndim], x.dtype.name) for name, x in example
        ]

    def _combine_inputs(self, *inputs: Any) -> Tokens:
        return Tokens(*inputs)


class OnnxRuntimeEncoder:
    """An int8 image encoder. Threads share one session, and each runs one item at a time."""

    _BATCH_SIZE = 4

    def __init__(self, backbone: Backbone, cache_dir: Path) -> None:
        self._backbone, self._cache_dir = backbone, cache_dir
        self.cache_key = f"{backbone.cache_key} onnxruntime"
        self.feature_widths = backbone.tower.feature_widths
        self.input_shape = _get_input_shape(backbone)
        self._session: Any = None

    def prepare_runtime(self) -> int:
        if self._session is None:
            with _PREPARE_LOCK:
                self._session = self._session or self._create_session()
        return self._BATCH_SIZE

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        return np.concatenate([self._session.run(None, {"images": x[None]})[0] for x in batch])

    def _create_session(self) -> Any:
        with suppress_stderr():  # the import warns of hardware that it cannot identify
            import onnxruntime

        onnxruntime.disable_telemetry_events()
        cache_key = self.cache_key, self._backbone.tower, _GRAPH_VERSION
        content = load_or_compute(self._cache_dir / "encoders", cache_key, self._convert_model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def _convert_model(self) -> bytes:
        from libml.models.onnx_ops import Int8OnnxOps  # slow to import

        tower, weights = self._backbone.tower, self._backbone.read_weights()
        return Int8OnnxOps().build_model(
            lambda ops, images: [tower.compute_embeddings(ops, weights, images)],
            [InputSignature("images", (1, *self.input_shape), "uint8")],
            [InputSignature("embeddings", (1, sum(self.feature_widths)), "float32")],
        )


class TensorFlowEncoder:
    """Runs the model that `build_model` returns on the local GPUs, or else on the CPU."""

    def __init__(
        self,
        key: str,
        input_shape: tuple[int, ...],
        feature_widths: tuple[int, ...],
        build_model: Callable[[], Any],
    ) -> None:
        self.cache_key, self.input_shape, self.feature_widths = key, input_shape, feature_widths
        self._build_model = build_model
        self._infer: Any = None
        self._in_flight = threading.Semaphore(_MAX_BATCHES_IN_FLIGHT)

    @classmethod
    def from_backbone(cls, backbone: Backbone, bfloat16: bool) -> "TensorFlowEncoder":
        """Return an encoder for `backbone`, whose dense layers may multiply in `bfloat16`."""
        tower, shape = backbone.tower, _get_input_shape(backbone)

        def build_model() -> Any:
            from libml.backbones.tensorflow_forward import convert_to_tensors, embed_batch
            from libml.models.tensorflow_ops import TensorFlowOps

            weights = convert_to_tensors(backbone.read_weights())
            return lambda batch: embed_batch(TensorFlowOps(bfloat16), tower, weights, batch)

        # These suffixes are part of the embedding cache key. Never change them.
        key = backbone.cache_key + (
            " bfloat16" if bfloat16 else " unrounded activations" * backbone.int8
        )
        return cls(key, shape, tower.feature_widths, build_model)

    def prepare_runtime(self) -> int:
        if self._infer is None:
            with _PREPARE_LOCK:
                start_tensorflow()
                from libml.distributed.inference import Inference

                self._infer = self._infer or Inference(self._build_model())
        return self._infer.get_batch_size(4)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        with self._in_flight:
            return self._infer(batch)


def _get_input_shape(backbone: Backbone) -> tuple[int, ...]:
    tower = backbone.tower
    if isinstance(tower, TextTower):
        return (tower.max_tokens,)
    return tower.image_size, tower.image_size, 3
