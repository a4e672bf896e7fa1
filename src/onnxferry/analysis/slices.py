"""Which elements a Slice takes, with its bounds clamped to the axis."""

from collections.abc import Iterable, Iterator

from onnxferry.analysis.operands import Operands
from onnxferry.analysis.symbolic import Dim, Size, highest, lowest, maximum, minimum
from onnxferry.errors import UnsupportedError

#: A slice's bound from here on means "to the end".
ENDLESS = 2**31 - 1


def slices(n: Operands, rank: int) -> Iterator[tuple[int, Dim, Dim, Dim]]:
    """The axis, start, end and step of each of a Slice's cuts."""
    starts, ends = n.sizes(1, "starts"), n.sizes(2, "ends")
    axes = n.axes(3, rank) or range(len(starts))
    return zip(axes, starts, ends, n.sizes(4) or [1] * len(starts), strict=True)


def python_slice(size: int, start: int, end: int, step: int) -> slice:
    """Backwards, ONNX clamps a start before the axis to its first element, and Python would take nothing."""
    return slice(max(start, -size), end, step)


def slice_range(size: Dim, start: Dim, end: Dim, step: Dim) -> range | None:
    """The indices that a cut takes, if all of it is fixed."""
    if not (isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int)):
        return None
    if step > 0:
        return range(size)[start:end:step]
    return None if _is_disputed(end, step) else range(size)[python_slice(size, start, end, step)]


def refuse_disputed_cuts(ends: Iterable[object], steps: Iterable[object]) -> None:
    if any(map(_is_disputed, ends, steps)):
        raise UnsupportedError("where it ends differs between runtimes: it goes backwards to the largest integer.")


def _is_disputed(end: object, step: object) -> bool:
    """ONNX Runtime reads the largest end as the start of the axis, and the standard does not."""
    return isinstance(end, int) and isinstance(step, int) and step < 0 and end >= ENDLESS


def slice_length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if (indices := slice_range(size, start, end, step)) is not None:
        return len(indices)
    if size is None or start is None or end is None or not isinstance(step, int):
        return None
    span = _span(size, start, end) if step > 0 else size if reverses_axis(start, end) else None
    return None if span is None else (span + (abs(step) - 1)) // abs(step)


def _span(size: Size, start: Size, end: Size) -> Dim:
    """How many elements lie between two bounds, once they are clamped. None if a bound's sign is unknown."""
    if lowest(end) >= 0:
        last = size if lowest(end) >= ENDLESS else minimum(end, size)
    elif highest(end) < 0:
        last = size + end
    else:
        return None
    if lowest(start) >= 0:
        return maximum(last - start, 0)
    if highest(start) <= -ENDLESS:
        return maximum(last, 0)
    return maximum(minimum(last - (size + start), last), 0) if highest(start) < 0 else None


def reverses_axis(start: Size, end: Size) -> bool:
    """Whether a cut that goes backwards spans the whole of an axis of any size."""
    return (start == -1 or lowest(start) >= ENDLESS) and highest(end) <= -ENDLESS
