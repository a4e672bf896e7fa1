"""Which numbers an element type holds, and which types can stand in for it."""

from collections.abc import Mapping

import onnx_ir as ir

_T = ir.DataType
_SMALL = (_T.INT32, _T.INT64, _T.FLOAT)
#: What may stand in for each type, the best first.
STAND_INS: Mapping[ir.DataType, tuple[ir.DataType, ...]] = {
    _T.DOUBLE: (_T.FLOAT,),
    _T.FLOAT16: (_T.FLOAT,),
    _T.BFLOAT16: (_T.FLOAT,),
    _T.BOOL: (_T.UINT8, *_SMALL),
    _T.INT8: _SMALL,
    _T.UINT8: _SMALL,
    _T.INT16: _SMALL,
    _T.UINT16: _SMALL,
    _T.INT32: (_T.INT64, _T.DOUBLE, _T.FLOAT),
    _T.UINT32: (_T.INT64, _T.DOUBLE, _T.FLOAT),
    _T.INT64: (_T.DOUBLE, _T.INT32, _T.FLOAT),
    _T.UINT64: (_T.INT64, _T.DOUBLE, _T.FLOAT),
}


def whole_limits(dtype: ir.DataType) -> tuple[int, int]:
    """The least and the largest of the whole numbers that a type holds without a gap."""
    if dtype == ir.DataType.BOOL:
        return 0, 1
    if dtype.is_integer():
        return int(dtype.min), int(dtype.max)
    limit = 2 ** (dtype.mantissa_bitwidth + 1)
    return -limit, limit


def is_exact(old: ir.DataType, new: ir.DataType) -> bool:
    """Whether the new type holds every value of the old."""
    if not old.is_floating_point():
        (low, high), (least, most) = whole_limits(old), whole_limits(new)
        return least <= low and high <= most
    return (
        new.is_floating_point()
        and old.mantissa_bitwidth <= new.mantissa_bitwidth
        and old.exponent_bitwidth <= new.exponent_bitwidth
    )


def wider_types(dtype: ir.DataType) -> list[ir.DataType]:
    """The stand-ins that hold every value of a type, and wrap or round as it does. The best comes first."""
    is_float = dtype.is_floating_point()
    return [new for new in STAND_INS.get(dtype, ()) if new.is_floating_point() == is_float and is_exact(dtype, new)]


def narrower(first: ir.DataType, second: ir.DataType) -> ir.DataType:
    """The one with fewer digits, or else the first. Floats count as narrower than integers, since only they round."""
    return min(first, second, key=lambda dtype: (dtype.is_integer(), whole_limits(dtype)[1]))
