"""QLinearAdd and QLinearMul."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.quantized import arithmetic as q
from onnxferry.ops.builtin.quantized.arithmetic import BYTES, DOUBLE, FLOAT, scattered, single
from onnxferry.ops.builtin.quantized.broadcasting import broadcast_shape
from onnxferry.ops.definition import Example, Input, Node, Op, Output, TensorInfo


def _declare(name: str, doc: str) -> Op:
    def example(dtype: type, zero: int, *shape: int) -> Example:
        point = single(zero, dtype)
        first, second = scattered(dtype, 2, 3, 4), scattered(dtype, *shape)
        return Example([first, single(0.021), point, second, single(0.013), point, single(0.037), point])

    return Op(
        "com.microsoft",
        name,
        doc=doc,
        inputs=[
            *(Input("A", "T"), *q.quantization("A")),
            *(Input("B", "T", "Broadcasts with A."), *q.quantization("B")),
            *q.quantization("C"),
        ],
        outputs=[Output("C", "T")],
        types={"T": BYTES},
        examples=[example(np.uint8, 120, 2, 3, 4), example(np.int8, -7, 3, 1)],
    )


ADD = _declare(
    "QLinearAdd",
    """Adds two quantized tensors, and quantizes the sum.

    A sum that lies on the middle of two steps is rounded as ONNX Runtime rounds it on a processor with AVX2. To do
    so the body has two steps in double precision.
    """,
)
MUL = _declare("QLinearMul", "Multiplies two quantized tensors element by element, and quantizes the product.")


@ADD.shapes
@MUL.shapes
def _shapes(node: Node, *inputs: TensorInfo) -> TensorInfo:
    return inputs[0].with_shape(broadcast_shape(inputs[0].shape, inputs[3].shape))


@ADD.kernel
def _add_kernel(node: Node, *inputs: Array) -> Array:
    def fused(x: Array | np.float32, factor: Array, addend: Array) -> Array:
        return np.asarray(x.astype(np.float64) * factor + addend, np.float32)

    first, second, (scale, zero) = inputs[:3], inputs[3:6], inputs[6:]
    rank = max(first[0].ndim, second[0].ndim)
    sizes = [(1,) * (rank - x.ndim) + x.shape for x in (first[0], second[0])]
    if next((one == 1 for one, other in zip(sizes[0][::-1], sizes[1][::-1], strict=True) if one * other != 1), True):
        first, second = second, first
    (x, x_scale, x_zero), (y, y_scale, y_zero) = first, second
    x_ratio, y_ratio = (each.reshape(()) / scale.reshape(()) for each in (x_scale, y_scale))
    constant = q.offset(zero) - fused(q.offset(x_zero), x_ratio, y_ratio * q.offset(y_zero))
    return q.saturated(fused(x, x_ratio, fused(y, y_ratio, constant)), x.dtype)


@ADD.body
def _add_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    def fused(x: ir.Value, factor: ir.Value, addend: ir.Value) -> ir.Value:
        """A multiplication and an addition with one rounding."""
        product = b.fold("Mul", b.fold_cast(x, DOUBLE), b.fold_cast(factor, DOUBLE))
        return b.fold_cast(b.fold("Add", product, b.fold_cast(addend, DOUBLE)), FLOAT)

    def add(first: tuple[ir.Value, ...], second: tuple[ir.Value, ...]) -> ir.Value:
        x_ratio, y_ratio = (b.fold("Div", b.scalar(each[1]), b.scalar(inputs[6])) for each in (first, second))
        x_zero, y_zero, zero = (q.zero_point(b, each, FLOAT) for each in (first[2], second[2], inputs[7]))
        constant = b.fold("Sub", zero, fused(x_zero, x_ratio, b.fold("Mul", y_ratio, y_zero)))
        return fused(first[0], x_ratio, fused(second[0], y_ratio, constant))

    first, second = inputs[:3], inputs[3:6]
    total = add(second, first) if _first_is_repeated(b, first[0], second[0]) else add(first, second)
    return q.saturate(b, b.Round(total), b.dtype(first[0]))


def _first_is_repeated(b: Body, first: ir.Value, second: ir.Value) -> bool:
    """Whether the first is known to be broadcast along the innermost axis, where ONNX Runtime swaps the two."""
    one, other = b.shape(first), b.shape(second)
    if one is None or other is None:
        return False
    while one or other:
        sizes = one.pop() if one else 1, other.pop() if other else 1
        if sizes != (1, 1):
            return sizes[0] == 1
    return True


@MUL.kernel
def _mul_kernel(node: Node, *inputs: Array) -> Array:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    product = (q.centred(x, x_zero) * q.centred(y, y_zero)).astype(np.float32)
    return q.saturated(product * (x_scale * y_scale / scale).reshape(()) + q.offset(zero), x.dtype)


@MUL.body
def _mul_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    steps = [b.Sub(b.cast(each, FLOAT), q.zero_point(b, point, FLOAT)) for each, point in ((x, x_zero), (y, y_zero))]
    ratio = b.fold("Div", b.fold("Mul", b.scalar(x_scale), b.scalar(y_scale)), b.scalar(scale))
    result = b.Add(b.Mul(b.Mul(*steps), ratio), q.zero_point(b, zero, FLOAT))
    return q.saturate(b, b.Round(result), b.dtype(x))
