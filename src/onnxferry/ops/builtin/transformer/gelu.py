"""The Gelu family."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph import expressions
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import MICROSOFT, UP_TO_FLOAT, ramp, same_shape, sigmoid, wide
from onnxferry.ops.definition import FLOATS, Attribute, Example, Input, Node, Op, Output, TensorInfo

_BIAS_DOC = "One number for each place on the last axis."

GELU = Op(
    MICROSOFT,
    "Gelu",
    doc="The Gaussian error linear unit, `0.5 * X * (1 + erf(X / sqrt(2)))`.",
    inputs=[Input("X", "T")],
    outputs=[Output("Y", "T")],
    types={"T": FLOATS},
    examples=[Example([np.array([-1, 0, 1], np.float32)], outputs=[np.array([-0.158655, 0, 0.841345], np.float32)])],
)
BIAS_GELU = Op(
    MICROSOFT,
    "BiasGelu",
    doc="Gelu of `A + B`.",
    inputs=[Input("A", "T"), Input("B", "T", _BIAS_DOC)],
    outputs=[Output("C", "T")],
    types={"T": FLOATS},
    examples=[Example([ramp(2, 3), ramp(3)])],
)
FAST_GELU = Op(
    MICROSOFT,
    "FastGelu",
    doc="Gelu's tanh form, `0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`, where `x = X + bias`.",
    inputs=[Input("X", "T"), Input("bias", "T", _BIAS_DOC, optional=True)],
    outputs=[Output("Y", "T")],
    types={"T": FLOATS},
    examples=[Example([ramp(2, 3)]), Example([ramp(2, 3), ramp(3)])],
)
GEMM_FAST_GELU = Op(
    MICROSOFT,
    "GemmFastGelu",
    doc="FastGelu of the matrix product `X @ W`.",
    inputs=[Input("X", "T"), Input("W", "T"), FAST_GELU.inputs[1]],
    outputs=[Output("Y", "T")],
    types={"T": UP_TO_FLOAT},
    examples=[Example([ramp(2, 4), ramp(4, 3), ramp(3)])],
)
QUICK_GELU = Op(
    MICROSOFT,
    "QuickGelu",
    doc="Gelu's sigmoid form, `X * sigmoid(alpha * X)`. With an `alpha` of 1 it is SiLU.",
    inputs=[Input("X", "T")],
    outputs=[Output("Y", "T")],
    types={"T": FLOATS},
    attributes=[Attribute("alpha", float, 1.702, "The slope of the gate.")],
    examples=[Example([ramp(2, 3)]), Example([ramp(2, 3)], {"alpha": 1.0}, name="silu")],
)
BIAS_SPLIT_GELU = Op(
    MICROSOFT,
    "BiasSplitGelu",
    doc="Halves the last axis of `X + bias`, and multiplies the first half by Gelu of the second.",
    inputs=[Input("X", "T", "(batch, sequence, 2 * hidden)."), Input("bias", "T", _BIAS_DOC)],
    outputs=[Output("Y", "T", "(batch, sequence, hidden).")],
    types={"T": ("float", "float16")},
    examples=[
        Example(
            [np.array([[[2, 3, 0, 0]]], np.float32), np.array([0, 1, -1, 1], np.float32)],
            outputs=[np.array([[[-0.31731, 3.36538]]], np.float32)],
        )
    ],
)


def gelu(b: Body, x: ir.Value) -> ir.Value:
    if b.opset >= 20:
        return b.Gelu(x)
    return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1.0)), 0.5)


def tanh_gelu(b: Body, x: ir.Value) -> ir.Value:
    return b.Gelu(x, approximate="tanh") if b.opset >= 20 else expressions.tanh_gelu(b, x)


def gelu_array(x: Array) -> Array:
    return np.asarray(0.5 * x * np.vectorize(math.erfc, otypes=[float])(x.astype(np.float64) / -math.sqrt(2)))


def tanh_gelu_array(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + expressions.GELU_CUBIC * x**3))))


def _biased(b: Body, x: ir.Value, bias: ir.Value | None) -> ir.Value:
    return b.precise(x) if bias is None else b.Add(b.precise(x), b.precise(bias))


def _biased_array(x: Array, bias: Array | None) -> Array:
    return wide(x) if bias is None else np.asarray(wide(x) + wide(bias))


GELU.shapes(same_shape)
BIAS_GELU.shapes(same_shape)
FAST_GELU.shapes(same_shape)
QUICK_GELU.shapes(same_shape)


@GELU.kernel
@BIAS_GELU.kernel
def _gelu_kernel(node: Node, x: Array, bias: Array | None = None) -> Array:
    return gelu_array(_biased_array(x, bias)).astype(x.dtype)


@GELU.body
@BIAS_GELU.body
def _gelu_body(b: Body, node: Node, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    return b.cast(gelu(b, _biased(b, x, bias)), b.dtype(x))


@FAST_GELU.kernel
def _fast_kernel(node: Node, x: Array, bias: Array | None) -> Array:
    return tanh_gelu_array(_biased_array(x, bias)).astype(x.dtype)


@FAST_GELU.body
def _fast_body(b: Body, node: Node, x: ir.Value, bias: ir.Value | None) -> ir.Value:
    return b.cast(tanh_gelu(b, _biased(b, x, bias)), b.dtype(x))


@GEMM_FAST_GELU.kernel
def _gemm_kernel(node: Node, x: Array, weights: Array, bias: Array | None) -> Array:
    return _fast_kernel(node, (wide(x) @ wide(weights)).astype(x.dtype), bias)


@GEMM_FAST_GELU.body
def _gemm_body(b: Body, node: Node, x: ir.Value, weights: ir.Value, bias: ir.Value | None) -> ir.Value:
    return _fast_body(b, node, b.MatMul(x, weights), bias)


@QUICK_GELU.kernel
def _quick_kernel(node: Node, x: Array) -> Array:
    return np.asarray(wide(x) * sigmoid(node["alpha"] * wide(x)), x.dtype)


@QUICK_GELU.body
def _quick_body(b: Body, node: Node, x: ir.Value) -> ir.Value:
    value = b.precise(x)
    gate = b.Sigmoid(value if node["alpha"] == 1 else b.Mul(value, node["alpha"]))
    return b.cast(b.Mul(value, gate), b.dtype(x))


@BIAS_SPLIT_GELU.shapes
def _split_shapes(node: Node, x: TensorInfo, bias: TensorInfo) -> TensorInfo:
    width = x.dim(-1)
    return x.with_shape(None if x.shape is None else [*x.shape[:-1], width // 2 if isinstance(width, int) else None])


@BIAS_SPLIT_GELU.kernel
def _split_kernel(node: Node, x: Array, bias: Array) -> Array:
    value, gate = np.split(_biased_array(x, bias), 2, axis=-1)
    return np.asarray(value * gelu_array(gate), x.dtype)


@BIAS_SPLIT_GELU.body
def _split_body(b: Body, node: Node, x: ir.Value, bias: ir.Value) -> ir.Value:
    if (b.size(x, -1) or 0) % 2:
        node.refuse("input X", "its last axis must have an even size")
    value, gate = b.split(_biased(b, x, bias), 2, axis=-1)
    return b.cast(b.Mul(value, gelu(b, gate)), b.dtype(x))
