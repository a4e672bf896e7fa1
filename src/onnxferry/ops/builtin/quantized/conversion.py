"""ONNX Runtime's own QuantizeLinear and DequantizeLinear, which had 16-bit and 4-bit types before ONNX did."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.quantized.arithmetic import BYTES, saturated, scattered, single, spread_array
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_INTEGERS = (*BYTES, "uint16", "int16", "uint4", "int4")
_AXIS = Attribute("axis", int, 1, "The axis along which a scale and zero point of several elements vary.")
_SCALES, _ZEROS = np.array([0.01, 0.3], np.float32), np.array([-5, 9], np.int8)
_REAL = scattered(np.int8, 2, 3) * np.float32(0.113)

QUANTIZE = Op(
    "com.microsoft",
    "QuantizeLinear",
    doc="Computes `round(x / y_scale) + y_zero_point`, within the range of an integer type. Halves go to even.",
    inputs=[
        Input("x", "T1"),
        Input("y_scale", "T1", "One number, or one for each place along `axis`."),
        Input("y_zero_point", "T2", "Shaped as the scale. A uint8 0 if absent.", optional=True),
    ],
    outputs=[Output("y", "T2")],
    types={"T1": ("float", "float16"), "T2": _INTEGERS},
    attributes=[_AXIS],
    examples=[
        Example([_REAL, single(0.001), single(30000, np.uint16)]),
        Example([_REAL, _SCALES, _ZEROS], {"axis": 0}),
    ],
)
DEQUANTIZE = Op(
    "com.microsoft",
    "DequantizeLinear",
    doc="Computes `(x - x_zero_point) * x_scale`.",
    inputs=[
        Input("x", "T1"),
        Input("x_scale", "T2", "One number, or one for each place along `axis`."),
        Input("x_zero_point", "T1", "Shaped as the scale. 0 if absent.", optional=True),
    ],
    outputs=[Output("y", "T2")],
    types={"T1": (*_INTEGERS, "int32"), "T2": ("float", "float16")},
    attributes=[_AXIS],
    examples=[Example([scattered(np.int16, 4), single(0.01)]), Example([scattered(np.int8, 3, 2), _SCALES, _ZEROS])],
)


@QUANTIZE.shapes
def _quantize_shapes(node: Node, x: TensorInfo, scale: TensorInfo, zero: TensorInfo | None) -> TensorInfo:
    return TensorInfo(ir.DataType.UINT8 if zero is None else zero.dtype, x.shape)


@QUANTIZE.kernel
def _quantize_kernel(node: Node, x: Array, scale: Array, zero: Array | None) -> Array:
    zero = single(0, np.uint8) if zero is None else zero
    steps = np.rint(x.astype(np.float32) / spread_array(scale, x, node["axis"]).astype(np.float32))
    return saturated(steps + spread_array(zero, x, node["axis"]).astype(np.float32), zero.dtype)


@QUANTIZE.body
def _quantize_body(b: Body, node: Node, x: ir.Value, scale: ir.Value, zero: ir.Value | None) -> ir.Value:
    return b.QuantizeLinear(b.cast(x, ir.DataType.FLOAT), b.cast(scale, ir.DataType.FLOAT), zero, axis=node["axis"])


@DEQUANTIZE.shapes
def _dequantize_shapes(node: Node, x: TensorInfo, scale: TensorInfo, zero: TensorInfo | None) -> TensorInfo:
    return TensorInfo(scale.dtype, x.shape)


@DEQUANTIZE.kernel
def _dequantize_kernel(node: Node, x: Array, scale: Array, zero: Array | None) -> Array:
    steps = x.astype(np.int64) - (0 if zero is None else spread_array(zero, x, node["axis"]).astype(np.int64))
    return np.asarray(steps.astype(np.float32) * spread_array(scale, x, node["axis"]), scale.dtype)


@DEQUANTIZE.body
def _dequantize_body(b: Body, node: Node, x: ir.Value, scale: ir.Value, zero: ir.Value | None) -> ir.Value:
    return b.cast(b.DequantizeLinear(x, b.cast(scale, ir.DataType.FLOAT), zero, axis=node["axis"]), b.dtype(scale))
