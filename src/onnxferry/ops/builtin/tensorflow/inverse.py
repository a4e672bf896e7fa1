"""Inverse."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import same_shape
from onnxferry.ops.definition import Example, Input, Node, Op, Output

_LARGEST_UNROLLED = 8

INVERSE = Op(
    "com.microsoft",
    "Inverse",
    doc=f"""Inverts each square matrix of a stack.

    The body is Gauss-Jordan elimination with partial pivoting. It needs a Loop unless the model fixes the size of
    the matrices at {_LARGEST_UNROLLED} or less. A singular matrix gives infinities or NaN.
    """,
    inputs=[Input("X", "T", "[..., M, M].")],
    outputs=[Output("Y", "T")],
    types={"T": ("float", "float16", "double")},
    examples=[Example([np.array([[[0, 2], [4, 1]], [[3, 1], [1, 2]]], np.float32)])],
)


INVERSE.shapes(same_shape)


@INVERSE.kernel
def _kernel(node: Node, x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        node.refuse("X", f"its shape is {list(x.shape)}, but its last two axes must be of one size")
    wide = x.astype(np.float64)
    singular = (np.linalg.slogdet(wide).sign == 0)[..., None, None]
    return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(x.shape[-1]), wide))).astype(x.dtype)


@INVERSE.body
def _body(b: Body, node: Node, x: ir.Value) -> ir.Value:
    fixed, size = b.size(x, -1), b.dim(x, -1)
    matrices = b.Reshape(b.precise(x), b.ints(-1, size, size))
    columns = b.count_to(size)
    rows = b.Unsqueeze(columns, axes=[1])
    both = b.Concat(matrices, b.Expand(b.cast(b.Equal(rows, columns), b.dtype(matrices)), b.Shape(matrices)), axis=2)

    def eliminate(place: ir.Value, both: ir.Value) -> list[ir.Value]:
        candidates = b.Where(b.Less(rows, place), -1, b.Abs(b.Gather(both, place, axis=2)))
        best, is_pivot = b.ArgMax(candidates, axis=1), b.Equal(rows, place)
        order = b.Where(is_pivot, best, b.Where(b.Equal(rows, best), place, rows))
        both = b.GatherElements(both, b.Expand(order, b.Shape(both)), axis=1)
        row = b.Gather(both, place, axis=1)
        row = b.Div(row, b.Gather(row, place, axis=2))
        return [b.Where(is_pivot, row, b.Sub(both, b.Mul(b.Gather(both, place, axis=2), row)))]

    if fixed is not None and fixed <= _LARGEST_UNROLLED:
        for place in range(fixed):
            (both,) = eliminate(b.ints(place), both)
    else:
        count = b.scalar(size)
        (both,) = b.loop(count, [both], lambda place, both: eliminate(b.Unsqueeze(place, axes=[0]), both))
    return b.cast(b.Reshape(b.Slice(both, size, b.Add(size, size), [2]), b.Shape(x)), b.dtype(x))
