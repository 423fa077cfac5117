"""Every backend of `Ops` agrees with NumPy on every operation."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

from libml.models.keras_ops import KerasOps, build_keras_model
from libml.models.litert_ops import LiteRTOps, build_litert_model
from libml.models.onnx_ops import Int8OnnxOps, OnnxOps
from libml.models.ops import NUMPY, InputSignature, NumPyOps, Ops
from libml.models.quantization import Int8Kernel
from libml.models.tensorflow_ops import TensorFlowOps

GENERATOR = np.random.default_rng(0)
BATCH = GENERATOR.uniform(0.1, 2.9, (2, 3, 4)).astype(np.float32)
KERNEL = GENERATOR.normal(size=(4, 4)).astype(np.float32)
SCALE, SHIFT = KERNEL[:2]
ARGUMENTS = {
    "dense": (KERNEL, SHIFT),
    "gelu": (False,),
    "rescale": (SCALE, SHIFT),
    "layer_norm": (SCALE, SHIFT, 1e-6, False),
    "maximum": (1.0,),
    "reshape": ((-1, 12),),
    "transpose": ((0, 2, 1),),
    "pad": (((0, 0), (1, 0), (0, 0)),),
    **dict.fromkeys(("mean", "sum", "max", "cumsum", "expand_dims"), (1,)),
}
OPERATIONS = [name for name in vars(Ops) if not name.startswith("_")]


def apply_operations(ops, x):
    outputs = {
        "cast": ops.cast(ops.cast(x, "int32"), "float32"),
        "gather_embeddings": ops.gather_embeddings(KERNEL, ops.cast(x, "int32")),
        "matmul": ops.matmul(x, ops.transpose(x, (0, 2, 1))),
        "greater": ops.greater(x, x[:, :1]),
        "approximate_gelu": ops.gelu(x, True),
        "index": x[:, 1],
        "concatenate": ops.concatenate([x, 1 - x[:, 1:] / 2], axis=1),
    }
    for name in OPERATIONS:
        if name not in outputs:
            outputs[name] = getattr(ops, name)(x, *ARGUMENTS.get(name, ())) * 1.0
    return outputs


@pytest.mark.parametrize("backend", ["tensorflow", "keras", "litert", "onnx"])
def test_backend_matches_numpy(backend):
    inputs = [InputSignature("x", (None, 3, 4), "float32")]
    if backend == "tensorflow":
        outputs = apply_operations(TensorFlowOps(), BATCH)
    elif backend == "keras":
        outputs = build_keras_model(apply_operations, inputs)(BATCH)
    elif backend == "onnx":
        signatures = [
            InputSignature(name, (None, *x.shape[1:]), "float32")
            for name, x in apply_operations(NUMPY, BATCH).items()
        ]
        content = OnnxOps().build_model(
            lambda ops, x: list(apply_operations(ops, x).values()), inputs, signatures
        )
        onnx.checker.check_model(content, full_check=True)
        values = onnxruntime.InferenceSession(content).run(None, {"x": BATCH})
        outputs = {x.name: value for x, value in zip(signatures, values, strict=True)}
    else:
        interpreter = Interpreter(model_content=build_litert_model(apply_operations, inputs))
        outputs = interpreter.get_signature_runner()(x=BATCH)
    for name, expected in apply_operations(NUMPY, BATCH).items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("backend", [NumPyOps, TensorFlowOps, KerasOps, LiteRTOps, OnnxOps])
def test_backend_has_no_dynamic_attributes(backend):
    assert not hasattr(backend(), "__getattr__")


def test_int8_onnx_dense_neither_saturates_nor_loses_small_rows():
    generator = np.random.default_rng(1)
    # Large products of one sign saturate AVX2's 16-bit sums unless the kernel's pairs are bounded.
    weights = generator.uniform(0.9, 1, (64, 8)).astype(np.float32)
    rows = (generator.uniform(0.8, 1, (3, 64)) * [[1e3], [1e-2], [0]]).astype(np.float32)
    kernel = Int8Kernel.quantize_kernel(weights, bounds_pairs=True)
    assert np.abs(kernel.values.astype(int).reshape(-1, 2, 8).sum(axis=1)).max() <= 128
    content = Int8OnnxOps().build_model(
        lambda ops, x: [ops.dense(x, kernel, np.zeros(8))],
        [InputSignature("x", (3, 64), "float32")],
        [InputSignature("y", (3, 8), "float32")],
    )
    (actual,) = onnxruntime.InferenceSession(content).run(None, {"x": rows})
    np.testing.assert_allclose(actual, rows @ weights, rtol=0.01)
