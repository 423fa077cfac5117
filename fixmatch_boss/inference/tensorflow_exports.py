"""The exports that TensorFlow writes. Start it before importing."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from ai_edge_litert.tools import flatbuffer_utils

from fixmatch_boss.inference.predictor import OUTPUTS, Predictor
from libml.distributed.runtime import suppress_stderr

_ONNX_OPSET = 17


def write_with_tensorflow(predictor: Predictor, export_format: str, path: Path) -> None:
    """Write `predictor` to `path`, whose directory is temporary and may take other files."""
    model = predictor.build_keras_model()
    signature = [tf.TensorSpec(shape, dtype, name) for name, shape, dtype in predictor.inputs]

    def serve_inputs(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        model_inputs = [
            tf.cast(x, tensor.dtype) for x, tensor in zip(inputs, model.inputs, strict=True)
        ]
        outputs = (
            *model(model_inputs if model_inputs[1:] else model_inputs[0]),
            tf.constant(predictor.classes),
        )
        return dict(zip(OUTPUTS, outputs, strict=True))

    with suppress_stderr(), contextlib.redirect_stdout(io.StringIO()), _translate_disk_errors(path):
        if export_format == "keras":
            keras.Model(model.input, model.outputs[0]).save(path)
        elif export_format == "onnx":
            path.write_bytes(
                _convert_to_onnx(tf.function(serve_inputs, signature, autograph=False))
            )
        else:
            archive = keras.export.ExportArchive()
            archive.track(model)
            archive.add_endpoint("serve", serve_inputs, signature)
            saved_model_path = path if export_format == "saved_model" else path.with_name("saved")
            archive.write_out(str(saved_model_path), verbose=False)
            if export_format == "litert":
                path.write_bytes(_convert_to_litert(saved_model_path))


@contextlib.contextmanager
def _translate_disk_errors(path: Path) -> Iterator[None]:
    """TensorFlow and HDF5 have their own errors for a full disk."""
    try:
        yield
    except (tf.errors.OpError, RuntimeError) as error:
        if "No space left" not in str(error) and "quota" not in str(error):
            raise
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path.parent.parent)) from None


def _convert_to_onnx(serve: Any) -> bytes:
    """tf2onnx's `from_function` copies the weights at every pass. These are its own steps, with
    the weights set aside and no optimizers, which runtimes have themselves.
    """
    function, signature = serve.get_concrete_function(), serve.input_signature
    inputs = {
        tensor.name: spec.name for tensor, spec in zip(function.inputs, signature, strict=False)
    }
    output_tensors = dict(zip(sorted(OUTPUTS), function.outputs, strict=True))
    outputs = {output_tensors[name].name: name for name in OUTPUTS}
    frozen = tf2onnx.tf_loader.from_function(function, [*inputs], [*outputs], large_model=True)
    weights = tf2onnx.tf_utils.compress_graph_def(frozen)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
    converted = tf2onnx.tfonnx.process_tf_graph(
        graph,
        opset=_ONNX_OPSET,
        custom_op_handlers={"Erfc": (_convert_erfc, [])},
        input_names=[*inputs],
        output_names=[*outputs],
        const_node_values=weights,
        tensors_to_rename=inputs | outputs,
    )
    return converted.make_model("classifier").SerializeToString()


def _convert_erfc(graph: Any, node: Any, *_: object) -> None:
    """GELU uses 1 − erf, for which tf2onnx has no rule."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _convert_to_litert(saved_model_path: Path) -> bytes:
    """The converter orders and names its outputs in its own way, which is corrected here."""
    content = tf.lite.TFLiteConverter.from_saved_model(str(saved_model_path), ["serve"]).convert()
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    graph, signature = model.subgraphs[0], model.signatureDefs[0]
    signature.outputs.sort(key=lambda tensor: OUTPUTS.index(tensor.name.decode()))
    graph.outputs = [tensor.tensorIndex for tensor in signature.outputs]
    for tensor in (*signature.inputs, *signature.outputs):
        graph.tensors[tensor.tensorIndex].name = tensor.name
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
