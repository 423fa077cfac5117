"""`Ops` that build a LiteRT flatbuffer directly from LiteRT's schema.

LiteRT's converter emits the same operators, but needs TensorFlow and half a minute for SigLIP, and
quantizes every layer or none. Here a layer runs in int8 if and only if it has an `Int8Kernel`.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools.flatbuffer_utils import convert_object_to_bytearray

from libml.models.ops import GraphNode, InputSignature, Ops
from libml.models.quantization import Int8Kernel


@dataclass(frozen=True)
class Node(GraphNode):
    """A tensor in the graph. `shape` is for a batch of one item; its first axis is dynamic."""

    graph: "LiteRTOps"
    index: int
    shape: tuple[int, ...]

    def emit_arithmetic(self, type_name: str, first: Any, second: Any) -> "Node":
        return self.graph.emit_elementwise(type_name.upper(), first, second)

    def __getitem__(self, key: tuple[slice, slice | int]) -> "Node":
        """Return x[:, key]. Only the second axis can be indexed."""
        indices, trailing_shape = np.arange(self.shape[1])[key[1]], self.shape[2:]
        begin = np.array([0, np.min(indices), *[0] * len(trailing_shape)], np.int32)
        size = np.array([-1, np.size(indices), *trailing_shape], np.int32)
        part = self.graph.emit_operator("SLICE", [self, begin, size], (self.shape[0], *size[1:]))
        return part if np.ndim(indices) else self.graph.reshape(part, (-1, *trailing_shape))


class LiteRTOps(Ops):
    """Each operation appends an operator to the graph, which `serialize_model` returns."""

    def __init__(self) -> None:
        self._graph = schema.SubGraphT(tensors=[], inputs=[], operators=[], name="main")
        self._model = schema.ModelT(3, [], [self._graph], buffers=[schema.BufferT()])
        self._opcode_indices: dict[str, int] = {}

    def add_input(self, name: str, shape: Sequence[int | None], dtype: str) -> Node:
        """Add a model input. A uint8 input is cast to float32."""
        node = self._add_tensor([length or 1 for length in shape], dtype.upper())
        tensor = self._graph.tensors[node.index]
        tensor.name, tensor.shapeSignature = name, [length or -1 for length in shape]
        self._graph.inputs.append(node.index)
        return self.cast(node, "float32") if dtype == "uint8" else node

    def serialize_model(self, outputs: Mapping[str, Node | list[str]]) -> bytes:
        """Return the flatbuffer with `outputs`, in order. A list becomes a string constant."""
        self._graph.outputs = [
            (self._add_strings(x) if isinstance(x, list) else x).index for x in outputs.values()
        ]
        for name, index in zip(outputs, self._graph.outputs, strict=True):
            self._graph.tensors[index].name = name
        tensor_maps = (
            [schema.TensorMapT(self._graph.tensors[index].name, index) for index in indices]
            for indices in (self._graph.inputs, self._graph.outputs)
        )
        self._model.signatureDefs = [schema.SignatureDefT(*tensor_maps, "serve")]
        return bytes(convert_object_to_bytearray(self._model))

    def dense(self, x: Node, kernel: Any, bias: np.ndarray) -> Node:
        if isinstance(kernel, Int8Kernel):
            rows = self._add_constant(kernel.values.T)
            self._graph.tensors[rows.index].quantization = schema.QuantizationParametersT(
                scale=kernel.scales, zeroPoint=np.zeros(len(kernel.scales), np.int64)
            )
        else:
            rows = self._add_constant(kernel.T.astype(np.float32))
        options = schema.FullyConnectedOptionsT(keepNumDims=True, asymmetricQuantizeInputs=True)
        shape = (*x.shape[:-1], rows.shape[0])
        fused_bias = bias if bias.ndim == 1 else np.zeros(rows.shape[0])
        output = self.emit_operator("FULLY_CONNECTED", [x, rows, fused_bias], shape, options)
        return output if bias.ndim == 1 else output + bias

    def gather_embeddings(self, table: Any, ids: Node) -> Node:
        def gather_rows(rows: np.ndarray) -> Node:
            shape, options = (*ids.shape, rows.shape[1]), schema.GatherOptionsT()
            return self.emit_operator("GATHER", [rows, ids], shape, options, rows.dtype.name)

        if isinstance(table, Int8Kernel):
            return self.cast(gather_rows(table.values.T), "float32") * gather_rows(
                table.scales[:, None]
            )
        return gather_rows(table.T)

    def cast(self, x: Node, dtype: str) -> Node:
        return self.emit_operator("CAST", [x], x.shape, dtype=dtype)

    def cumsum(self, x: Node, axis: int) -> Node:
        return self.emit_operator("CUMSUM", [x, np.int32(axis)], x.shape, schema.CumsumOptionsT())

    def expand_dims(self, x: Node, axis: int) -> Node:
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        return self.emit_operator("EXPAND_DIMS", [x, np.int32(axis)], shape)

    def greater(self, x: Node, other: Node) -> Node:
        shape = np.broadcast_shapes(x.shape, other.shape)
        return self.cast(self.emit_operator("GREATER", [x, other], shape, dtype="bool"), "float32")

    def exp(self, x: Node) -> Node:
        return self.emit_operator("EXP", [x], x.shape)

    def log(self, x: Node) -> Node:
        return self.emit_operator("LOG", [x], x.shape)

    def sqrt(self, x: Node) -> Node:
        return self.emit_operator("SQRT", [x], x.shape)

    def square(self, x: Node) -> Node:
        return self.emit_operator("SQUARE", [x], x.shape)

    def rsqrt(self, x: Node) -> Node:
        return self.emit_operator("RSQRT", [x], x.shape)

    def softmax(self, x: Node) -> Node:
        return self.emit_operator("SOFTMAX", [x], x.shape, schema.SoftmaxOptionsT(1.0))

    def sigmoid(self, x: Node) -> Node:
        return self.emit_operator("LOGISTIC", [x], x.shape)

    def gelu(self, x: Node, approximate: bool) -> Node:
        return self.emit_operator("GELU", [x], x.shape, schema.GeluOptionsT(approximate))

    def matmul(self, first: Node, second: Node) -> Node:
        shape = (*first.shape[:-1], second.shape[-1])
        return self.emit_operator(
            "BATCH_MATMUL", [first, second], shape, schema.BatchMatMulOptionsT()
        )

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        static_shape = np.broadcast_to(0, x.shape).reshape(shape).shape
        return self.emit_operator("RESHAPE", [x, np.array(shape, np.int32)], static_shape)

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        return self.emit_operator(
            "TRANSPOSE", [x, np.array(axes, np.int32)], [x.shape[a] for a in axes]
        )

    def pad(self, x: Node, widths: Sequence[tuple[int, int]]) -> Node:
        return self.emit_operator(
            "PAD", [x, np.array(widths, np.int32)], x.shape + np.sum(widths, axis=1)
        )

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.emit_operator("CONCATENATION", parts, shape, schema.ConcatenationOptionsT(axis))

    def mean(self, x: Node, axis: int, keepdims: bool = False) -> Node:
        return self._emit_reduction("MEAN", x, axis, keepdims)

    def sum(self, x: Node, axis: int, keepdims: bool = False) -> Node:
        return self._emit_reduction("SUM", x, axis, keepdims)

    def max(self, x: Node, axis: int, keepdims: bool = False) -> Node:
        return self._emit_reduction("REDUCE_MAX", x, axis, keepdims)

    def maximum(self, x: Node, other: Any) -> Node:
        return self.emit_elementwise("MAXIMUM", x, other)

    def emit_elementwise(self, type_name: str, *operands: Any) -> Node:
        shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
        options = getattr(schema, f"{type_name.title()}OptionsT", None)
        return self.emit_operator(type_name, operands, shape, options and options())

    def emit_operator(
        self,
        type_name: str,
        inputs: Sequence[Any],
        shape: Any,
        options: Any = None,
        dtype: str = "float32",
    ) -> Node:
        if type_name not in self._opcode_indices:
            code, self._opcode_indices[type_name] = (
                getattr(schema.BuiltinOperator, type_name),
                len(self._opcode_indices),
            )
            self._model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
        nodes = [x if isinstance(x, Node) else self._add_constant(np.asarray(x)) for x in inputs]
        output = self._add_tensor(shape, dtype.upper())
        operator = schema.OperatorT(
            self._opcode_indices[type_name], [x.index for x in nodes], [output.index]
        )
        if options:
            name = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
            operator.builtinOptions = options
        self._graph.operators.append(operator)
        return output

    def _emit_reduction(self, type_name: str, x: Node, axis: int, keepdims: bool) -> Node:
        axis %= len(x.shape)
        shape = (*x.shape[:axis], *[1] * keepdims, *x.shape[axis + 1 :])
        options = schema.ReducerOptionsT(keepdims)
        return self.emit_operator(type_name, [x, np.array([axis], np.int32)], shape, options)

    def _add_constant(self, array: np.ndarray) -> Node:
        array = array if array.dtype in (np.int8, np.int32) else array.astype(np.float32)
        return self._add_tensor(array.shape, array.dtype.name.upper(), array.tobytes())

    def _add_strings(self, texts: list[str]) -> Node:
        """Add a string tensor in LiteRT's layout: the count, the byte offsets, the bytes."""
        encoded = [text.encode() for text in texts]
        offsets = np.cumsum([4 * (len(texts) + 2), *map(len, encoded)])
        header = struct.pack(f"<{len(texts) + 2}i", len(texts), *offsets)
        return self._add_tensor([len(texts)], "STRING", header + b"".join(encoded))

    def _add_tensor(self, shape: Any, type_name: str, content: bytes | None = None) -> Node:
        shape, index = tuple(map(int, shape)), len(self._graph.tensors)
        tensor = schema.TensorT(list(shape), getattr(schema.TensorType, type_name), name=str(index))
        if content is None:
            tensor.shapeSignature = [-1, *shape[1:]]
        else:
            tensor.buffer = len(self._model.buffers)
            self._model.buffers.append(schema.BufferT(np.frombuffer(content, np.uint8)))
        self._graph.tensors.append(tensor)
        return Node(self, index, shape)


def build_litert_model(
    function: Callable[..., Mapping[str, Any]], inputs: Sequence[InputSignature]
) -> bytes:
    """Build a flatbuffer that computes `function(ops, *input_tensors)`, a dict of named outputs."""
    ops = LiteRTOps()
    return ops.serialize_model(function(ops, *(ops.add_input(*signature) for signature in inputs)))
