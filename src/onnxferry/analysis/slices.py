"""Which elements a Slice takes, with its bounds clamped to the axis."""

from collections.abc import Iterator

from onnxferry.analysis.operands import Operands
from onnxferry.analysis.symbolic import Dim, Size, highest, lowest, maximum, minimum

# A slice's bound from here on means "to the end".
_ENDLESS = 2**31 - 1


def slices(n: Operands, rank: int) -> Iterator[tuple[int, Dim, Dim, Dim]]:
    """The axis, start, end and step of each of a Slice's cuts."""
    starts, ends = n.sizes(1, "starts"), n.sizes(2, "ends")
    axes = n.axes(3, rank) or range(len(starts))
    return zip(axes, starts, ends, n.sizes(4) or [1] * len(starts), strict=True)


def slice_range(size: Dim, start: Dim, end: Dim, step: Dim) -> range | None:
    """The indices that a cut takes, if all of it is fixed."""
    if not (isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int)):
        return None
    if step > 0:
        return range(size)[start:end:step]
    # ONNX Runtime reads the largest end as the start of the axis, and the standard does not. Python would not clamp.
    return None if end >= _ENDLESS else range(size)[max(start, -size) : end : step]


def slice_length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if (indices := slice_range(size, start, end, step)) is not None:
        return len(indices)
    if size is None or start is None or end is None or not isinstance(step, int):
        return None
    span = _span(size, start, end) if step > 0 else _reversed_span(size, start, end)
    return None if span is None else (span + (abs(step) - 1)) // abs(step)


def _span(size: Size, start: Size, end: Size) -> Dim:
    """How many elements lie between two bounds, once they are clamped. None if a bound's sign is unknown."""
    if lowest(end) >= 0:
        last = size if lowest(end) >= _ENDLESS else minimum(end, size)
    elif highest(end) < 0:
        last = size + end
    else:
        return None
    if lowest(start) >= 0:
        return maximum(last - start, 0)
    if highest(start) <= -_ENDLESS:
        return maximum(last, 0)
    return maximum(minimum(last - (size + start), last), 0) if highest(start) < 0 else None


def _reversed_span(size: Size, start: Size, end: Size) -> Dim:
    return size if (start == -1 or lowest(start) >= _ENDLESS) and highest(end) <= -_ENDLESS else None
