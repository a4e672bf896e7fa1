"""What the attributes of some ops mean, whatever a node is converted or rewritten to.

`attribute` gives one by its name, or None if neither the node nor the standard has it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.tensors import FLOAT_TYPES


def sequence_place(position: int | None, length: int, *, inserts: bool) -> int | None:
    """Where in a sequence an op reads, erases or inserts: by default at the end. None if there is no such place."""
    place = length - 1 + inserts if position is None else position + (length if position < 0 else 0)
    return place if 0 <= place < length + inserts else None


def gemm_factors(attribute: Callable[[str], Any], dtype: ir.DataType, *, has_addend: bool) -> tuple[Any, Any]:
    """Alpha and beta, which are ints for integers. If beta is 0, the addend does not count even where it is NaN."""
    alpha, beta = (1.0 if factor is None else factor for factor in (attribute("alpha"), attribute("beta")))
    factors = alpha, beta if has_addend else 0
    if not dtype.is_integer():
        return factors
    for name, factor in zip(("alpha", "beta"), map(float, factors), strict=True):
        if not (factor.is_integer() and dtype.min <= factor <= dtype.max):
            raise UnsupportedError(
                f"its {name} {factor:g} is no {dtype.name.lower()}, and the standard does not say how that is rounded."
            )
    return int(factors[0]), int(factors[1])


def gemm_order(is_transposed: object, rank: int) -> list[int]:
    """The order in which Gemm takes an operand's axes. Transposing swaps the last two, and leaves a vector alone."""
    return [*range(rank - 2), rank - 1, rank - 2] if is_transposed and rank > 1 else list(range(rank))


def whole_gemm_factors(node: ir.Node) -> tuple[int, int] | None:
    """Alpha and beta of a Gemm, if each that counts is a whole number."""
    try:
        return gemm_factors(node.attributes.get_float, ir.DataType.INT64, has_addend=any(node.inputs[2:]))
    except UnsupportedError:
        return None


def quantizing_precision(attribute: Callable[[str], Any], scale: ir.DataType, opset: int) -> ir.DataType:
    """The type in which QuantizeLinear divides. Before opset 23 that is open, and ONNX Runtime widens float16."""
    precision = ir.DataType(attribute("precision") or scale)
    if opset < 23 and precision == ir.DataType.FLOAT16:
        return ir.DataType.FLOAT
    return precision if precision in FLOAT_TYPES else ir.DataType.DOUBLE


def scale_axis(attribute: Callable[[str], Any], rank: int) -> int:
    """Along which several scales of a (De)QuantizeLinear lie, from the first. A vector has only one to choose."""
    return int(1 if (axis := attribute("axis")) is None else axis) % max(rank, 1)


def split_lengths(total: Any, count: int) -> list[Any]:
    """The parts of a Split that only counts them. The last may be smaller. `total` is any kind of size."""
    each = (total + (count - 1)) // count
    return [*[each] * (count - 1), total - each * (count - 1)]


class BlockMove(NamedTuple):
    """A DepthToSpace or SpaceToDepth: reshape to `parts`, transpose by `order`, and reshape to `result`."""

    parts: tuple[Any, ...]
    order: tuple[int, ...]
    result: tuple[Any, ...]


def block_move(op_type: str, attribute: Callable[[str], Any], shape: Sequence[Any]) -> BlockMove:
    (batch, depth, height, width), block = shape, attribute("blocksize")
    by_channel = attribute("mode") == "CRD"
    if op_type == "SpaceToDepth":
        rows, columns, order = height // block, width // block, (0, 1, 3, 5, 2, 4) if by_channel else (0, 3, 5, 1, 2, 4)
        return BlockMove((batch, depth, rows, block, columns, block), order, (batch, depth * block**2, rows, columns))
    depth //= block**2
    result = batch, depth, height * block, width * block
    if by_channel:
        return BlockMove((batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3), result)
    return BlockMove((batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2), result)


def noise_shift_and_scale(op_type: str, attribute: Callable[[str], Any]) -> tuple[Any, Any]:
    """What makes a random op's numbers of standard normal ones, or of uniform ones from 0 to 1."""
    if "Normal" in op_type:
        return attribute("mean"), attribute("scale")
    return attribute("low"), attribute("high") - attribute("low")


def refuse_scalar_non_zero(shape: Sequence[Any] | None) -> None:
    """The standard gives no rows of indices for a scalar, and ONNX Runtime gives one."""
    if shape is not None and len(shape) == 0:
        raise UnsupportedError("runtimes differ in the shape that they give for a scalar.")


def resizes_by_sizes(node: ir.Node) -> bool:
    """Whether a Resize goes by its `sizes` and not by its `scales`. An empty tensor counts as left out."""
    if (sizes := node.inputs[3] if len(node.inputs) > 3 else None) is None:
        return False
    shape = sizes.shape if (tensor := constant_tensor(sizes)) is None else tensor.shape
    return shape is None or tuple(shape) != (0,)


def resize_mode(attribute: Callable[[str], Any], *, has_floats: bool) -> str:
    if attribute("mode") != "nearest" and not has_floats:
        raise UnsupportedError("runtimes differ in how they round interpolated integers.")
    return str(attribute("mode"))


def resize_repeats(attribute: Callable[[str], Any], scales: Iterable[float]) -> bool:
    """Whether a Resize to the nearest element only repeats each, as any framework's own op does.

    With a scale that is no power of two, a rounded reciprocal can fall on the other side of an element.
    """
    mapping, rounding = attribute("coordinate_transformation_mode"), attribute("nearest_mode")
    is_even = (mapping, rounding) == ("asymmetric", "floor") or ("half_pixel" in mapping and "round" in rounding)
    return is_even and all(scale >= 1 and math.frexp(scale)[0] == 0.5 for scale in scales)
