"""`Ops` that build an ONNX graph directly, with no converter and one copy of the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from libml.models.ops import GraphNode, InputSignature, Ops
from libml.models.quantization import Int8Kernel

OPSET = 17
_IR_VERSION = 8  # the oldest that has OPSET, so that older runtimes load the model
_RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators
_MIN_ROW_SCALE = 1e-12  # for a row of zeros


@dataclass(frozen=True)
class Node(GraphNode):
    """A tensor in the graph."""

    graph: "OnnxOps"
    name: str

    def emit_arithmetic(self, type_name: str, first: Any, second: Any) -> "Node":
        return self.graph.emit_operator(type_name, first, second)

    def __getitem__(self, key: tuple[slice, slice | int]) -> "Node":
        """Return x[:, key]. Only the second axis can be indexed."""
        if isinstance(index := key[1], int):
            return self.graph.emit_operator("Gather", self, np.int64(index), axis=1)
        stop = np.iinfo(np.int64).max if index.stop is None else index.stop
        return self.graph.emit_operator("Slice", self, [index.start or 0], [stop], [1])


class OnnxOps(Ops):
    """Standard operators in float32 arithmetic. An `Int8Kernel` is stored in 8 bits."""

    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", OPSET)]
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
        self._graph = self._model.graph
        self._graph.name = "main"

    def build_model(
        self,
        function: Callable[..., Sequence[Node | list[str]]],
        inputs: Sequence[InputSignature],
        outputs: Sequence[InputSignature],
    ) -> bytes:
        """Return a serialized model. Call this once.

        Parameters
        ----------
        function : callable
            Maps `self` and the input tensors to the outputs. A uint8 input is cast to float32
            first, and a returned list becomes a string constant.
        inputs, outputs : sequence of InputSignature
        """
        self._graph.input.extend(map(_describe_tensor, inputs))
        self._graph.output.extend(map(_describe_tensor, outputs))
        tensors = [
            self.cast(Node(self, name), "float32") if dtype == "uint8" else Node(self, name)
            for name, _, dtype in inputs
        ]
        for signature, x in zip(outputs, function(self, *tensors), strict=True):
            source = x if isinstance(x, Node) else self._add_constant(np.array(x, object))
            self._graph.node.append(helper.make_node("Identity", [source.name], [signature.name]))
        return self._model.SerializeToString()

    def dense(self, x: Node, kernel: Any, bias: np.ndarray) -> Node:
        if isinstance(kernel, Int8Kernel):  # runtimes fold this into a constant when they load it
            kernel = self.cast(kernel.values, "float32") * kernel.scales
        return self.matmul(x, kernel) + bias

    def gather_embeddings(self, table: Any, ids: Node) -> Node:
        if isinstance(table, Int8Kernel):
            rows = self.cast(self.emit_operator("Gather", table.values.T, ids), "float32")
            return rows * self.emit_operator("Gather", table.scales[:, None], ids)
        return self.emit_operator("Gather", table.T, ids)

    def layer_norm(
        self, x: Node, scale: np.ndarray, shift: np.ndarray, epsilon: float, is_centered: bool
    ) -> Node:
        return self.emit_operator("LayerNormalization", x, scale, shift, epsilon=epsilon)

    def gelu(self, x: Node, approximate: bool) -> Node:
        if approximate:
            tanh_input = (x + x * x * x * 0.044715) * (2 / np.pi) ** 0.5
            return x * 0.5 * (self.emit_operator("Tanh", tanh_input) + 1.0)
        return x * (self.emit_operator("Erf", x / 2**0.5) + 1.0) * 0.5

    def softmax(self, x: Node) -> Node:
        return self.emit_operator("Softmax", x)

    def sigmoid(self, x: Node) -> Node:
        return self.emit_operator("Sigmoid", x)

    def rsqrt(self, x: Node) -> Node:
        return self.emit_operator("Reciprocal", self.sqrt(x))

    def cast(self, x: Any, dtype: str) -> Node:
        return self.emit_operator("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def exp(self, x: Node) -> Node:
        return self.emit_operator("Exp", x)

    def log(self, x: Node) -> Node:
        return self.emit_operator("Log", x)

    def sqrt(self, x: Node) -> Node:
        return self.emit_operator("Sqrt", x)

    def square(self, x: Node) -> Node:
        return x * x

    def maximum(self, x: Node, other: Any) -> Node:
        return self.emit_operator("Max", x, other)

    def greater(self, x: Node, other: Node) -> Node:
        return self.cast(self.emit_operator("Greater", x, other), "float32")

    def matmul(self, first: Node, second: Any) -> Node:
        return self.emit_operator("MatMul", first, second)

    def mean(self, x: Node, axis: int, keepdims: bool = False) -> Node:
        return self.emit_operator("ReduceMean", x, axes=[axis], keepdims=keepdims)

    def sum(self, x: Node, axis: int, keepdims: bool = False) -> Node:
        return self.emit_operator("ReduceSum", x, [axis], keepdims=keepdims)

    def max(self, x: Node, axis: int, keepdims: bool = False) -> Node:
        return self.emit_operator("ReduceMax", x, axes=[axis], keepdims=keepdims)

    def cumsum(self, x: Node, axis: int) -> Node:
        return self.emit_operator("CumSum", x, np.int64(axis))

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        return self.emit_operator("Reshape", x, list(shape))

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        return self.emit_operator("Transpose", x, perm=axes)

    def expand_dims(self, x: Node, axis: int) -> Node:
        return self.emit_operator("Unsqueeze", x, [axis])

    def pad(self, x: Node, widths: Sequence[tuple[int, int]]) -> Node:
        return self.emit_operator("Pad", x, np.transpose(widths).ravel().tolist())

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        return self.emit_operator("Concat", *parts, axis=axis)

    def emit_operator(self, type_name: str, *inputs: Any, **attributes: Any) -> Node:
        """Append an operator. An input that is not a Node becomes a constant; a list, in int64."""
        names = [(x if isinstance(x, Node) else self._add_constant(x)).name for x in inputs]
        output = Node(self, f"{type_name}_{len(self._graph.node)}")
        self._graph.node.append(helper.make_node(type_name, names, [output.name], **attributes))
        return output

    def _add_constant(self, value: Any) -> Node:
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        if array.dtype.kind == "f" or isinstance(value, int):
            array = array.astype(np.float32, copy=False)
        node = Node(self, f"constant_{len(self._graph.initializer)}")
        self._graph.initializer.append(numpy_helper.from_array(array, node.name))
        return node


class Int8OnnxOps(OnnxOps):
    """For ONNX Runtime alone: a layer with an `Int8Kernel` multiplies in 8 bits.

    Kernels must be quantized with `bounds_pairs`. The runtime has one activation scale per tensor,
    so the model must run one item at a time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._model.opset_import.append(helper.make_opsetid(_RUNTIME_DOMAIN, 1))

    def dense(self, x: Node, kernel: Any, bias: np.ndarray) -> Node:
        if not isinstance(kernel, Int8Kernel):
            return super().dense(x, kernel, bias)
        # Rows are scaled alike first, or a few outlier tokens would round all the others to zero.
        row_scales = self.max(self.emit_operator("Abs", x), -1, keepdims=True) + _MIN_ROW_SCALE
        inputs = x / row_scales, kernel.values, kernel.scales
        product = self.emit_operator("DynamicQuantizeMatMul", *inputs, domain=_RUNTIME_DOMAIN)
        return product * row_scales + bias

    def gelu(self, x: Node, approximate: bool) -> Node:
        return self.emit_operator("FastGelu" if approximate else "Gelu", x, domain=_RUNTIME_DOMAIN)


def _describe_tensor(signature: InputSignature) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(signature.dtype))
    return helper.make_tensor_value_info(signature.name, element_type, signature.shape)
