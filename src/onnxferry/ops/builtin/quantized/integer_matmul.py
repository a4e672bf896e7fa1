"""Products of 8-bit matrices: QGemm, MatMulIntegerToFloat and DynamicQuantizeMatMul."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import check_together
from onnxferry.ops.builtin.quantized import arithmetic as q
from onnxferry.ops.builtin.quantized.arithmetic import BYTES, FLOAT, scattered, single
from onnxferry.ops.builtin.quantized.broadcasting import matmul_shape
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

SATURATION = """

    On x86 processors without VNNI, ONNX Runtime's product of uint8 and int8 matrices can overflow when the weights use
    all 8 bits. The body keeps both types in a MatMulInteger, and so behaves as the op does on each processor. The
    NumPy kernel does not overflow.
    """

_A, _A_ZERO = scattered(np.uint8, 3, 5), single(121, np.uint8)
_B, _B_ZERO = scattered(np.int8, 5, 4, low=-64, high=63), scattered(np.int8, 4, low=-3, high=3)
_B_SCALE, _BIAS = np.array([0.011, 0.007, 0.013, 0.009], np.float32), np.array([0.5, -1, 2, 0], np.float32)
_PER_COLUMN = "One number, or one for each column of B."
_BIAS_INPUT = Input("bias", "T", "One number for each column of B.", optional=True)

GEMM = Op(
    "com.microsoft",
    "QGemm",
    doc="Computes `alpha * (A @ B + C)` of quantized matrices, as floats or quantized again." + SATURATION,
    inputs=[
        *(Input("A", "TA", "[M, K], or [K, M] with `transA`."), *q.quantization("a", "TA", optional=False)),
        Input("B", "TB", "[K, N], or [N, K] with `transB`."),
        Input("b_scale", "float", "One number, or N."),
        Input("b_zero_point", "TB", "Shaped as `b_scale`."),
        Input("C", "int32", "Broadcasts to [M, N]. Its scale is `alpha * a_scale * b_scale`.", optional=True),
        Input("y_scale", "float", "If absent, the result is not quantized.", optional=True),
        Input("y_zero_point", "TYZ", "Present exactly if `y_scale` is.", optional=True),
    ],
    outputs=[Output("Y", "TY", "[M, N].")],
    types={"TA": BYTES, "TB": BYTES, "TYZ": BYTES, "TY": ("float", *BYTES)},
    attributes=[Attribute("transA", int, 0), Attribute("transB", int, 0), Attribute("alpha", float, 1.0)],
    examples=[
        Example([_A, single(0.02), _A_ZERO, _B, _B_SCALE, _B_ZERO], {"alpha": 0.5}),
        Example(
            [_A, single(0.02), _A_ZERO, _B.T, _B_SCALE, _B_ZERO, _B_ZERO * np.int32(99), single(0.03), _A_ZERO],
            {"transB": 1},
            constants=["B"],
        ),
    ],
)
TO_FLOAT = Op(
    "com.microsoft",
    "MatMulIntegerToFloat",
    doc="Multiplies two quantized matrices, or stacks of them, and gives floats." + SATURATION,
    inputs=[
        Input("A", "T1"),
        Input("B", "T2"),
        Input("a_scale", "T", "One number. Or it broadcasts to the result, which is covered only without a bias."),
        Input("b_scale", "T", _PER_COLUMN),
        Input("a_zero_point", "T1", "One number. 0 if absent.", optional=True),
        Input("b_zero_point", "T2", f"{_PER_COLUMN} 0 if absent.", optional=True),
        _BIAS_INPUT,
    ],
    outputs=[Output("Y", "T")],
    types={"T1": BYTES, "T2": BYTES, "T": ("float", "float16")},
    examples=[Example([_A, _B, single(0.02), _B_SCALE, _A_ZERO, _B_ZERO, _BIAS])],
)
DYNAMIC = Op(
    "com.microsoft",
    "DynamicQuantizeMatMul",
    doc="Quantizes A to uint8 over its whole range, multiplies it by a quantized B, and gives floats." + SATURATION,
    inputs=[
        Input("A", "T"),
        Input("B", "T2"),
        Input("b_scale", "T", _PER_COLUMN),
        Input("b_zero_point", "T2", f"{_PER_COLUMN} 0 if absent.", optional=True),
        _BIAS_INPUT,
    ],
    outputs=[Output("Y", "T")],
    types={"T": ("float",), "T2": BYTES},
    examples=[Example([(_A - np.float32(99)) / 47, _B, _B_SCALE, _B_ZERO, _BIAS])],
)


def integer_product(x: Array, y: Array, x_zero: Array | None, y_zero: Array | None) -> Array:
    # Doubles hold these sums exactly, and NumPy multiplies them far faster than integers.
    return np.asarray(q.centred(x, x_zero) @ (y.astype(np.float64) - (0 if y_zero is None else y_zero)))


def float_product(
    x: Array, y: Array, x_scale: Array, y_scale: Array, x_zero: Array | None, y_zero: Array | None, bias: Array | None
) -> Array:
    scale = x_scale.astype(np.float32) * y_scale.astype(np.float32)
    result = integer_product(x, y, x_zero, y_zero).astype(np.float32) * (scale.item() if scale.size == 1 else scale)
    return np.asarray(result if bias is None else result + bias, y_scale.dtype)


def build_float_product(
    b: Body,
    x: ir.Value,
    y: ir.Value,
    x_scale: ir.Value,
    y_scale: ir.Value,
    x_zero: ir.Value | None,
    y_zero: ir.Value | None,
    bias: ir.Value | None,
) -> ir.Value:
    scale = b.fold("Mul", b.fold_cast(x_scale, FLOAT), b.fold_cast(y_scale, FLOAT))
    if set(b.shape(scale) or []) == {1}:
        # Its axes must not add to the result's.
        scale = b.scalar(scale)
    result = b.Mul(b.cast(b.MatMulInteger(x, y, x_zero, y_zero), FLOAT), scale)
    return b.cast(result if bias is None else b.Add(result, b.cast(bias, FLOAT)), b.dtype(y_scale))


def dynamically_quantized(x: Array) -> tuple[Array, Array, Array]:
    """The uint8 tensor, its scale and its zero point."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = single(1 if low == high else (high - low) / np.float32(255))
    zero = q.saturated(-low / scale, np.uint8)
    return q.quantized(x, scale, zero, np.uint8), scale, zero


@GEMM.shapes
def _gemm_shapes(node: Node, *inputs: TensorInfo) -> TensorInfo:
    shape = [inputs[0].dim(1 if node["transA"] else 0), inputs[3].dim(0 if node["transB"] else 1)]
    return TensorInfo(FLOAT if inputs[8] is None else inputs[8].dtype, shape)


@GEMM.kernel
def _gemm_kernel(node: Node, *inputs: Array) -> Array:
    x, x_scale, x_zero, y, y_scale, y_zero, addend, scale, zero = inputs
    check_together(node, y_zero_point=zero, y_scale=scale)
    total = integer_product(x.T if node["transA"] else x, y.T if node["transB"] else y, x_zero, y_zero)
    total = (total if addend is None else total + addend).astype(np.float32)
    ratio = np.float32(node["alpha"]) * x_scale * y_scale
    if scale is None:
        return np.asarray(total * ratio)
    return q.saturated(np.rint(total * (ratio / scale)) + q.offset(zero), zero.dtype)


@GEMM.body
def _gemm_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    x, x_scale, x_zero, y, y_scale, y_zero, addend, scale, zero = inputs
    check_together(node, y_zero_point=zero, y_scale=scale)
    x, y = transposed(b, x) if node["transA"] else x, transposed(b, y) if node["transB"] else y
    total = b.MatMulInteger(x, y, x_zero, y_zero)
    total = b.cast(total if addend is None else b.Add(total, addend), FLOAT)
    ratio = b.fold("Mul", b.fold("Mul", node["alpha"], x_scale), y_scale)
    if scale is None:
        return b.Mul(total, ratio)
    return q.requantize(b, b.Mul(total, b.fold("Div", ratio, scale)), zero, b.dtype(zero))


def transposed(b: Body, matrix: ir.Value) -> ir.Value:
    if not b.is_constant(matrix) or matrix.shape is None:
        return b.Transpose(matrix, perm=[1, 0])
    return b.weight(b.dtype(matrix), matrix.shape.numpy()[::-1], np.transpose, matrix, key="transposed")


@TO_FLOAT.shapes
def _to_float_shapes(node: Node, x: TensorInfo, y: TensorInfo, scale: TensorInfo, *others: TensorInfo) -> TensorInfo:
    return scale.with_shape(matmul_shape(x.shape, y.shape))


def _check_scales(node: Node, bias: object, *shapes: object) -> None:
    """ONNX Runtime applies a scale that varies by row after the bias, which no formula of the op says."""
    for name, shape in zip(("a_scale", "b_scale"), shapes, strict=True):
        if bias is not None and isinstance(shape, list | tuple) and len(shape) > 1 and shape[-2] != 1:
            node.refuse(name, "a scale for each row is not covered together with a bias")


@TO_FLOAT.kernel
def _to_float_kernel(node: Node, *inputs: Array) -> Array:
    _check_scales(node, inputs[6], inputs[2].shape, inputs[3].shape)
    return float_product(*inputs)


@TO_FLOAT.body
def _to_float_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    _check_scales(node, inputs[6], b.shape(inputs[2]), b.shape(inputs[3]))
    return build_float_product(b, *inputs)


@DYNAMIC.shapes
def _dynamic_shapes(node: Node, x: TensorInfo, y: TensorInfo, *others: TensorInfo) -> TensorInfo:
    return x.with_shape(matmul_shape(x.shape, y.shape))


@DYNAMIC.kernel
def _dynamic_kernel(node: Node, real: Array, y: Array, y_scale: Array, y_zero: Array, bias: Array) -> Array:
    _check_scales(node, bias, (), y_scale.shape)
    x, x_scale, x_zero = dynamically_quantized(real)
    return float_product(x, y, x_scale, y_scale, x_zero, y_zero, bias)


@DYNAMIC.body
def _dynamic_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    real, y, y_scale, y_zero, bias = inputs
    _check_scales(node, bias, (), b.shape(y_scale))
    x, x_scale, x_zero = b.outputs("DynamicQuantizeLinear", 3, real)
    return build_float_product(b, x, y, x_scale, y_scale, x_zero, y_zero, bias)
