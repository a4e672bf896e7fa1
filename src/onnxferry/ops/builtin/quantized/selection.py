"""QLinearConcat and QLinearWhere, which move quantized values to a common scale."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.quantized import arithmetic as q
from onnxferry.ops.builtin.quantized.arithmetic import BYTES, scattered, single
from onnxferry.ops.builtin.quantized.broadcasting import broadcast_shape
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_T = TypeVar("_T")
_FIRST = [scattered(np.uint8, 2, 3), single(0.021), single(100, np.uint8)]
_SECOND = [scattered(np.uint8, 2, 1), single(0.043), single(7, np.uint8)]
_RESULT = [single(0.037), single(60, np.uint8)]

CONCAT = Op(
    "com.microsoft",
    "QLinearConcat",
    doc="Joins quantized tensors along an axis, each moved to the scale and zero point of the result.",
    inputs=[
        *q.quantization("Y", optional=False),
        Input("inputs", "TV", "For each tensor in turn: the tensor, its scale, its zero point.", variadic=True),
    ],
    outputs=[Output("Y", "T")],
    types={"T": BYTES, "TV": (*BYTES, "float")},
    attributes=[Attribute("axis", int, required=True)],
    examples=[Example([*_RESULT, *_FIRST, *_SECOND], {"axis": -1})],
)
WHERE = Op(
    "com.microsoft",
    "QLinearWhere",
    doc="Chooses from two quantized tensors, each moved to the scale and zero point of the result.",
    inputs=[
        Input("condition", "bool"),
        *(Input("X", "T", "Chosen where the condition holds."), *q.quantization("X", optional=False)),
        *(Input("Y", "T", "Chosen elsewhere."), *q.quantization("Y", optional=False)),
        *q.quantization("Z", optional=False),
    ],
    outputs=[Output("Z", "T")],
    types={"T": BYTES},
    examples=[Example([np.array([True, False, True]), *_FIRST, *_SECOND, *_RESULT])],
)


def _triples(node: Node, inputs: Sequence[_T]) -> list[Sequence[_T]]:
    if len(inputs) % 3 or any(item is None for item in inputs):
        node.refuse("inputs", "each tensor needs a scale and a zero point")
    return [inputs[start : start + 3] for start in range(0, len(inputs), 3)]


@CONCAT.shapes
def _concat_shapes(node: Node, scale: TensorInfo, zero: TensorInfo, *inputs: TensorInfo) -> TensorInfo:
    tensors = [triple[0] for triple in _triples(node, inputs)]
    shapes = [tensor.shape for tensor in tensors if tensor.shape is not None]
    if not shapes:
        return TensorInfo(zero.dtype)
    shape = [next((size for size in sizes if isinstance(size, int)), sizes[0]) for sizes in zip(*shapes, strict=True)]
    lengths = [size for tensor in tensors if isinstance(size := tensor.dim(node["axis"]), int)]
    shape[node["axis"]] = sum(lengths) if len(lengths) == len(tensors) else None
    return TensorInfo(zero.dtype, shape)


@CONCAT.kernel
def _concat_kernel(node: Node, scale: Array, zero: Array, *inputs: Array) -> Array:
    real = np.concatenate([q.dequantized(*triple) for triple in _triples(node, inputs)], node["axis"])
    return q.quantized(real, scale, zero, zero.dtype)


@CONCAT.body
def _concat_body(b: Body, node: Node, scale: ir.Value, zero: ir.Value, *inputs: ir.Value) -> ir.Value:
    real = b.Concat(*(q.dequantize(b, *triple) for triple in _triples(node, inputs)), axis=node["axis"])
    return q.quantize(b, real, scale, zero, b.dtype(zero))


@WHERE.shapes
def _where_shapes(node: Node, condition: TensorInfo, *inputs: TensorInfo) -> TensorInfo:
    return inputs[0].with_shape(broadcast_shape(condition.shape, inputs[0].shape, inputs[3].shape))


@WHERE.kernel
def _where_kernel(node: Node, condition: Array, *inputs: Array) -> Array:
    real = np.where(condition, q.dequantized(*inputs[:3]), q.dequantized(*inputs[3:6]))
    return q.quantized(real, inputs[6], inputs[7], inputs[0].dtype)


@WHERE.body
def _where_body(b: Body, node: Node, condition: ir.Value, *inputs: ir.Value) -> ir.Value:
    real = b.Where(condition, q.dequantize(b, *inputs[:3]), q.dequantize(b, *inputs[3:6]))
    return q.quantize(b, real, inputs[6], inputs[7], b.dtype(inputs[0]))
