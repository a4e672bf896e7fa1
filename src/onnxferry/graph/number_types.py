"""Which numbers an element type holds."""

import onnx_ir as ir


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


def narrower(first: ir.DataType, second: ir.DataType) -> ir.DataType:
    """The one with fewer digits, or else the first. Floats count as narrower than integers, since only they round."""
    return min(first, second, key=lambda dtype: (dtype.is_integer(), whole_limits(dtype)[1]))
