"""QLinearSigmoid, QLinearLeakyRelu and QLinearSoftmax."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import same_shape, sigmoid, softmax
from onnxferry.ops.builtin.quantized import arithmetic as q
from onnxferry.ops.builtin.quantized.arithmetic import BYTES, FLOAT, scattered, single
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output


def unary_op(name: str, doc: str, attributes: Sequence[Attribute], y_scale: float, *forms: dict[str, Any]) -> Op:
    """An op of one quantized tensor. Each form gives the attributes of an example."""
    examples = []
    for form, dtype in zip(forms, (np.uint8, np.int8) * len(forms), strict=False):
        low = np.iinfo(dtype).min
        x = scattered(dtype, 2, 3, 5, 4)
        zeros = single(low + 130, dtype), single(low + 3, dtype)
        examples.append(Example([x, single(0.031), zeros[0], single(y_scale), zeros[1]], form))
    return Op(
        "com.microsoft",
        name,
        doc=doc,
        inputs=[Input("X", "T"), *q.quantization("X"), *q.quantization("Y")],
        outputs=[Output("Y", "T")],
        types={"T": BYTES},
        attributes=attributes,
        examples=examples,
    )


SIGMOID = unary_op("QLinearSigmoid", "The sigmoid of a quantized tensor, quantized.", [], 1 / 256, {}, {})
LEAKY_RELU = unary_op(
    "QLinearLeakyRelu",
    "LeakyRelu of a quantized tensor, quantized.",
    [Attribute("alpha", float, 0.01, "The slope below 0.")],
    0.017,
    {},
    {"alpha": 0.2},
)
SOFTMAX = unary_op(
    "QLinearSoftmax",
    """The softmax of a quantized tensor, quantized.

    As in ONNX Runtime, a probability is multiplied by `floor(1 / Y_scale)`, not divided by `Y_scale`. A result
    that is within float rounding of the middle of two steps may go to the other step than in ONNX Runtime.
    """,
    [
        Attribute("axis", int, -1),
        Attribute(
            "opset", int, doc="The Softmax that is meant. Before 13 it spans all axes from `axis` on.", required=True
        ),
    ],
    1 / 256,
    {"opset": 13},
    {"opset": 11, "axis": 2},
)


SIGMOID.shapes(same_shape)
LEAKY_RELU.shapes(same_shape)
SOFTMAX.shapes(same_shape)


@SIGMOID.kernel
def _sigmoid_kernel(node: Node, x: Array, x_scale: Array, x_zero: Array, y_scale: Array, y_zero: Array) -> Array:
    real = q.dequantized(x, x_scale, x_zero).astype(np.float64)
    return q.quantized(sigmoid(real).astype(np.float32), y_scale, y_zero, x.dtype)


@SIGMOID.body
def _sigmoid_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    return q.quantize(b, b.Sigmoid(q.dequantize(b, *inputs[:3])), inputs[3], inputs[4], b.dtype(inputs[0]))


@LEAKY_RELU.kernel
def _leaky_kernel(node: Node, x: Array, x_scale: Array, x_zero: Array, y_scale: Array, y_zero: Array) -> Array:
    real = q.dequantized(x, x_scale, x_zero)
    return q.quantized(np.where(real < 0, real * np.float32(node["alpha"]), real), y_scale, y_zero, x.dtype)


@LEAKY_RELU.body
def _leaky_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    real = b.LeakyRelu(q.dequantize(b, *inputs[:3]), alpha=node["alpha"])
    return q.quantize(b, real, inputs[3], inputs[4], b.dtype(inputs[0]))


@SOFTMAX.kernel
def _softmax_kernel(node: Node, x: Array, x_scale: Array, x_zero: Array, y_scale: Array, y_zero: Array) -> Array:
    if not x.size:
        return x
    axis = node["axis"] % x.ndim
    rows = (x if node["opset"] >= 13 else x.reshape(*x.shape[:axis], -1)).astype(np.int32)
    steps = softmax((rows - rows.max(axis, keepdims=True)) * float(x_scale.item()), axis) * np.floor(
        1 / y_scale.reshape(())
    )
    return q.saturated(np.rint(steps) + q.offset(y_zero), x.dtype).reshape(x.shape)


@SOFTMAX.body
def _softmax_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    x, x_scale, _, y_scale, y_zero = inputs
    if node["opset"] >= 13:
        rows, axis = b.cast(x, FLOAT), node["axis"]
    else:
        rows, axis = b.Flatten(b.cast(x, FLOAT), axis=node["axis"]), 1
    # Taking the largest off first keeps the product small, and so exact to more places.
    shares = b.Softmax(b.Mul(b.Sub(rows, b.ReduceMax(rows, axes=[axis])), b.scalar(x_scale)), axis=axis)
    steps = b.Mul(shares, b.fold("Floor", b.fold("Div", 1, b.scalar(y_scale))))
    return q.requantize(b, steps if node["opset"] >= 13 else b.Reshape(steps, b.Shape(x)), y_zero, b.dtype(x))
