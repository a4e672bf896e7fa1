"""The Gelu family."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.ops.body import Body
from onnxferry.ops.definition import FLOATS, Array, Example, Input, Node, Op, Output, TensorInfo

GELU = Op(
    "com.microsoft",
    "Gelu",
    doc="The Gaussian error linear unit, `0.5 * X * (1 + erf(X / sqrt(2)))`.",
    inputs=[Input("X", "T")],
    outputs=[Output("Y", "T")],
    types={"T": FLOATS},
    examples=[Example([np.array([-1, 0, 1], np.float32)], outputs=[np.array([-0.158655, 0, 0.841345], np.float32)])],
)


@GELU.shapes
def _gelu_shapes(node: Node, x: TensorInfo) -> TensorInfo:
    return x


@GELU.kernel
def _gelu_kernel(node: Node, x: Array) -> Array:
    wide = x.astype(np.float64)
    return np.asarray(0.5 * wide * (1 + np.vectorize(math.erf, otypes=[float])(wide / math.sqrt(2))), x.dtype)


@GELU.body
def _gelu_body(b: Body, node: Node, x: ir.Value) -> ir.Value:
    if b.opset >= 20:
        return b.Gelu(x)
    return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1.0)), 0.5)
