"""The changes to the ops that convert between types: casts and quantization."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.graph.op_attributes import quantizing_precision
from onnxferry.opsets.edit import Edit, NoEqualError
from onnxferry.opsets.table import down, up

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_WITHOUT_NEGATIVE_ZERO = (ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2FNUZ)
_WITH_INFINITY = (_FLOAT, _DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT8E5M2)


@down(13, "QuantizeLinear DequantizeLinear")
def _one_scale(e: Edit) -> None:
    if e.rank(1) and e.size(1, 0) != 1:
        raise NoEqualError("a scale for each channel came with opset 13.")
    e.take("axis")


@up(19, "QuantizeLinear")
def _type_of_scale(e: Edit) -> None:
    """The scale was a float32 for every input, and now has the input's type."""
    e.infer()
    if e.input(0).dtype == ir.DataType.INT32:
        e.set_input(0, e.b.cast(e.input(0), _FLOAT))


@down(19, "Cast CastLike QuantizeLinear")
def _no_saturation(e: Edit) -> None:
    """It applies only to 8-bit floats, which the older version lacks."""
    e.take("saturate")


@down(21, "QuantizeLinear")
def _type_from_zero_point(e: Edit) -> None:
    if (dtype := e.take("output_dtype", 0)) and not e.has(2):
        zero, scale = np.zeros((), ir.DataType(dtype).numpy()), e.array(1)
        e.set_input(2, e.b.Expand(zero, e.b.Shape(e.input(1))) if scale is None else np.full(scale.shape, zero))


@up(23, "QuantizeLinear")
def _precision_stated(e: Edit) -> None:
    # Only float16 is widened. A scale of unknown type is taken for the usual float32.
    if e.input(1).dtype is None:
        e.infer()
    if (scale := e.input(1).dtype) and (before := quantizing_precision(e.get, scale, 22)) != scale:
        e.set(precision=int(before))


@down(23, "QuantizeLinear DequantizeLinear")
def _precision_of_scale(e: Edit) -> None:
    name = "precision" if e.draft.op_type == "QuantizeLinear" else "output_dtype"
    if stated := e.get(name):
        implied = quantizing_precision(lambda _: None, e.dtype(1), 22) if name == "precision" else None
        if stated in (e.dtype(1), implied):
            e.take(name)


@up(24, "Cast CastLike")
def _infinity_is_nan(e: Edit) -> None:
    """A saturating cast to these 8-bit floats made NaN of an infinity, and now makes their largest number of it."""
    if (x := _may_be_infinite(e)) is not None:
        e.set_input(0, e.b.Where(e.b.IsInf(x), math.nan, x))


@down(24, "Cast CastLike")
def _infinity_saturates(e: Edit) -> None:
    # It applies only to a type that the older version lacks.
    e.take("round_mode")
    if (x := _may_be_infinite(e)) is not None:
        e.set_input(0, e.b.Where(e.b.IsInf(x), e.b.Mul(e.b.Sign(x), 1e30), x))


def _may_be_infinite(e: Edit) -> ir.Value | None:
    """The input in 32 bits or more, if the change of opset 24 can touch it."""
    if e.draft.op_type == "CastLike":
        e.infer()
    if e.get("to", e.has(1) and e.input(1).dtype) not in _WITHOUT_NEGATIVE_ZERO or not e.get("saturate", 1):
        return None
    if (dtype := e.dtype()) == ir.DataType.STRING:
        return e.b.cast(e.input(0), _DOUBLE)
    return e.b.cast(e.input(0), _DOUBLE if dtype == _DOUBLE else _FLOAT) if dtype in _WITH_INFINITY else None
