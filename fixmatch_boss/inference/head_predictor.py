"""The predictor of a run on embeddings: its backbones, and a head that runs in NumPy."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.inference.head import Head, LinearHead
from fixmatch_boss.inference.predictor import OUTPUTS, Predictor
from libml.backbones.backbone import Backbone
from libml.backbones.embedder import Embedder
from libml.backbones.encoders import create_encoder
from libml.backbones.identity import IdentityEncoder
from libml.backbones.text import Tokens
from libml.backbones.tokenizer import Tokenizer
from libml.errors import UserError
from libml.io.dependencies import require_module
from libml.io.files import write_atomically
from libml.models.ops import InputSignature, Ops, Tensor

HEAD, BACKBONE = "head.npz", "backbone-{}.safetensors"


def save_head_predictor(
    directory: Path, backbones: Sequence[Backbone], head: Head, baselines: Sequence[LinearHead]
) -> None:
    """Write `backbones`, `head` and `baselines` to the run `directory`."""
    for index, backbone in enumerate(backbones):
        with write_atomically(directory / BACKBONE.format(index)) as temporary_path:
            temporary_path.write_bytes(backbone.serialize_weights())
    arrays: dict[str, Any] = {"backbones": len(backbones), "baselines": len(baselines)}
    parts: dict[str, Head | LinearHead] = {"head": head}
    parts |= {f"baseline{index}": baseline for index, baseline in enumerate(baselines)}
    for prefix, part in parts.items():
        arrays |= {f"{prefix}/{name}": value for name, value in part.to_arrays().items()}
    with write_atomically(directory / HEAD) as temporary_path:
        np.savez(temporary_path, **arrays)


class HeadPredictor(Predictor):
    """The backbones in `directory`, with the heads in `arrays`, the content of its head.npz."""

    def __init__(
        self, directory: Path, arrays: dict[str, Any], classes: list[str], cache_dir: Path
    ) -> None:
        def select_arrays(prefix: str) -> dict[str, Any]:
            names = (name for name in arrays if name.startswith(prefix + "/"))
            return {name.partition("/")[2]: arrays[name] for name in names}

        try:
            self.score = self.head = Head.from_arrays(select_arrays("head"))
            self._baselines = [
                LinearHead.from_arrays(select_arrays(f"baseline{n}"))
                for n in range(arrays["baselines"])
            ]
            paths = [directory / BACKBONE.format(index) for index in range(arrays["backbones"])]
        except (KeyError, TypeError) as error:
            raise UserError(f"{directory / HEAD} is corrupt ({error}). Restore it.") from None
        self.classes, self.backbones = classes, list(map(Backbone.load_file, paths))
        if self.backbones:
            encoders = [create_encoder(backbone, cache_dir) for backbone in self.backbones]
            self.embedder = Embedder(encoders, cache_dir)
        else:  # the items are embeddings
            width = len(self.head.classifier.projection_matrix)
            self.embedder = Embedder([IdentityEncoder(width)], None)
        self.input_shape = self.embedder.encoders[0].input_shape

    def load_baselines(self) -> Sequence[LinearHead]:
        return self._baselines

    @property
    def inputs(self) -> list[InputSignature]:
        if not self.backbones:
            width = len(self.head.classifier.projection_matrix)
            return [InputSignature("embeddings", (None, width), "float32")]
        names = (f"input_ids_{n}" if n else "input_ids" for n in range(len(self.tokenizers)))
        return [InputSignature(name, (1, None), "int32") for name in names] or super().inputs

    @property
    def tokenizers(self) -> list[Tokenizer]:
        return [backbone.tokenizer for backbone in self.backbones if backbone.read_tokenizer]

    def compute_outputs(self, ops: Ops, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities and the familiarity. Each text backbone has its own input."""
        if not self.backbones:
            return self.head(inputs[0], ops)
        backbone_inputs = (
            [Tokens.from_ids(ops, ids) for ids in inputs] if self.tokenizers else cycle(inputs)
        )
        pairs = zip(self.backbones, backbone_inputs, strict=False)
        embeddings = [
            backbone.tower.compute_embeddings(ops, backbone.read_weights(), x)
            for backbone, x in pairs
        ]
        return self.head(
            ops.concatenate(embeddings, axis=1) if embeddings[1:] else embeddings[0], ops
        )

    def build_litert_model(self) -> bytes:
        """Return a LiteRT flatbuffer in the backbones' own precision."""
        require_module("ai_edge_litert", "The LiteRT export", "export to ONNX")
        from libml.models.litert_ops import build_litert_model

        def compute_named_outputs(ops: Ops, *inputs: Tensor) -> dict[str, Any]:
            return dict(
                zip(OUTPUTS, (*self.compute_outputs(ops, *inputs), self.classes), strict=True)
            )

        return build_litert_model(compute_named_outputs, self.inputs)

    def build_onnx_model(self) -> bytes:
        """Return an ONNX model in standard operators, with float32 arithmetic."""
        from libml.models.onnx_ops import OnnxOps  # slow to import

        batch_size, class_count = self.inputs[0].shape[0], len(self.classes)
        shapes = (batch_size, class_count), (batch_size,), (class_count,)
        outputs = list(map(InputSignature, OUTPUTS, shapes, ("float32", "float32", "object")))
        return OnnxOps().build_model(
            lambda ops, *inputs: (*self.compute_outputs(ops, *inputs), self.classes),
            self.inputs,
            outputs,
        )

    def build_keras_model(self) -> Any:
        from libml.models.keras_ops import build_keras_model  # starts TensorFlow

        return build_keras_model(self.compute_outputs, self.inputs)
