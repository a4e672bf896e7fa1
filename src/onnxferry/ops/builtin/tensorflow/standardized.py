"""Range and Trilu, which ONNX took over later."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import triangle
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import same_shape
from onnxferry.ops.definition import FLOATS, Attribute, Example, Input, Node, Op, Output, TensorInfo

_INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_MATRICES = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)

RANGE = Op(
    "com.microsoft",
    "Range",
    doc="The numbers from `start` in steps of `delta`, up to but without `limit`.",
    inputs=[
        Input("start", "T", "One number."),
        Input("limit", "T", "One number."),
        Input("delta", "T", "One number, not 0. 1 if absent.", optional=True),
    ],
    outputs=[Output("Y", "T")],
    types={"T": ("float", "double", "int16", "int32", "int64")},
    examples=[
        Example([np.array(number, np.int32) for number in (2, 7)]),
        Example([np.array(number, np.float32) for number in (1, -1, -0.3)], constants=["start", "limit", "delta"]),
    ],
)
TRILU = Op(
    "com.microsoft",
    "Trilu",
    doc="Keeps the upper or lower triangle of each matrix, and sets the rest to 0.",
    inputs=[
        Input("X", "T", "[..., rows, columns]."),
        Input("k", "int64", "How far above the main diagonal the triangle's edge lies. 0 if absent.", optional=True),
    ],
    outputs=[Output("Y", "T")],
    types={"T": (*FLOATS, *_INTEGERS, "bool")},
    attributes=[Attribute("upper", int, 1, "0 keeps the lower triangle.")],
    examples=[Example([_MATRICES]), Example([_MATRICES, np.array(-1)], {"upper": 0})],
)


def _count(node: Node, start: Array, limit: Array, delta: Array | None = None) -> int:
    step = 1 if delta is None else delta.item()
    if not step:
        node.refuse("delta", "it must not be 0")
    distance = limit.item() - start.item()
    return max(math.ceil(distance / step) if start.dtype.kind == "f" else int(-(-distance // step)), 0)


@RANGE.shapes
def _range_shapes(node: Node, start: TensorInfo, limit: TensorInfo, delta: TensorInfo | None) -> TensorInfo:
    given = [info for info in (start, limit, delta) if info is not None]
    # How many floats there are can depend on the precision in which a runtime divides.
    values = [info.value for info in given if info.value is not None and info.value.dtype.kind == "i"]
    return start.with_shape([_count(node, *values) if len(values) == len(given) else None])


@RANGE.kernel
def _range_kernel(node: Node, start: Array, limit: Array, delta: Array | None) -> Array:
    steps = np.arange(_count(node, start, limit, delta)) * (1 if delta is None else delta.item())
    return np.asarray(start.item() + steps, start.dtype)


@RANGE.body
def _range_body(b: Body, node: Node, start: ir.Value, limit: ir.Value, delta: ir.Value | None) -> ir.Value:
    return b.Range(b.scalar(start), b.scalar(limit), 1 if delta is None else b.scalar(delta))


TRILU.shapes(same_shape)


@TRILU.kernel
def _trilu_kernel(node: Node, x: Array, k: Array | None) -> Array:
    return (np.triu if node["upper"] else np.tril)(x, 0 if k is None else k.item())


@TRILU.body
def _trilu_body(b: Body, node: Node, x: ir.Value, k: ir.Value | None) -> ir.Value:
    k = None if k is None else b.scalar(k)
    if b.opset >= 14:
        return b.Trilu(x, k, upper=node["upper"])
    return triangle(b, x, k, node["upper"])
