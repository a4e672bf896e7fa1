"""Slices and gathers."""

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import END, reversed_along
from onnxferry.tensorflow.from_tf.builder import BOOL, INT64, TfBuilder
from onnxferry.tensorflow.from_tf.converters.scatters import scatter_rows
from onnxferry.tensorflow.from_tf.registry import converts
from onnxferry.tensorflow.strided_slices import slice_entries


@converts("Slice", linear=True)
def slice_by_size(b: TfBuilder, x: ir.Value, begin: ir.Value, size: ir.Value) -> ir.Value:
    begin, size = b.vector(begin), b.vector(size)
    if (known := b.known(size)) is not None:
        return b.Slice(x, begin, b.Add(begin, np.where(known < 0, END, known))) if known.size else x
    return b.Slice(x, begin, b.Add(begin, b.Where(b.Less(size, 0), END, size)))


@converts("StridedSlice", linear=True)
def strided_slice(
    b: TfBuilder,
    x: ir.Value,
    begin: ir.Value,
    end: ir.Value,
    strides: ir.Value,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> ir.Value:
    begin, end, strides = map(b.vector, (begin, end, strides))
    count = b.size(strides, 0)
    if count is None:
        b.refuse("the number of its indices is unknown.")
    parts: list[tuple[ir.Value, ir.Value, int, ir.Value]] = []
    dropped, added = list[int](), list[int]()
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    for place, axis, is_new_axis, is_index, has_begin, has_end in slice_entries(count, lambda: b.rank(x), *masks):
        if is_new_axis:
            added.append(axis - len(dropped) + len(added))
            continue
        first, last, step = (b.Gather(vector, [place]) for vector in (begin, end, strides))
        if is_index:
            dropped.append(axis)
            parts.append((first, _after(b, first), axis, b.ints(1)))
        elif has_begin or has_end or not np.array_equal(b.known(step), [1]):  # type: ignore[arg-type]
            bounds = _bounds(b, x, axis, first if has_begin else None, last if has_end else None, step)
            parts.append((*bounds, axis, step))
    if parts:
        x = b.fold("Slice", x, *(b.ints(*column) for column in zip(*parts, strict=True)))
    if dropped:
        x = b.scalar(x) if b.shape(x) == [1] else b.Squeeze(x, axes=dropped)
    return b.Unsqueeze(x, axes=added) if added else x


def _after(b: TfBuilder, index: ir.Value) -> ir.Value:
    if (known := b.known(index)) is not None:
        return b.ints(int(known.item()) + 1 or END)
    return b.Where(b.Equal(index, -1), END, b.Add(index, 1))


def _bounds(
    b: TfBuilder, x: ir.Value, axis: int, first: ir.Value | None, last: ir.Value | None, step: ir.Value
) -> tuple[ir.Value, ir.Value]:
    known = b.known(step)
    if known is not None and known > 0:
        return first or b.ints(0), last or b.ints(END)
    if known is not None and first is None and last is None:
        return b.ints(-1), b.ints(-END)
    length, backward = b.dim(x, axis), b.Less(step, 0)
    first = first or b.Where(backward, b.ints(-1), 0)
    # ONNX Runtime reads the largest integers as "to the end", in either direction.
    last = b.Where(backward, b.ints(-END), END) if last is None else b.Min(last, length)
    # Going backward from before the first element, ONNX starts at that element, and TensorFlow finds nothing.
    return first, b.Where(b.And(backward, b.Less(first, b.Neg(length))), 0, last)


@converts("TensorStridedSliceUpdate", linear=True)
def update_slice(
    b: TfBuilder,
    x: ir.Value,
    begin: ir.Value,
    end: ir.Value,
    strides: ir.Value,
    update: ir.Value,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> ir.Value:
    masks = {"begin_mask": begin_mask, "end_mask": end_mask, "ellipsis_mask": ellipsis_mask}
    masks |= {"new_axis_mask": new_axis_mask, "shrink_axis_mask": shrink_axis_mask}
    places = strided_slice(b, b.places(x), begin, end, strides, **masks)
    update = b.reshape(b.Expand(update, b.Shape(places)), -1)
    return b.reshape(scatter_rows(b, b.reshape(x, -1), b.reshape(places, -1), update, "none"), b.sizes(x))


@converts("Gather GatherV2", linear=True)
def gather(
    b: TfBuilder, x: ir.Value, indices: ir.Value, axis: ir.Value | None = None, *, batch_dims: int = 0
) -> ir.Value:
    along, indices = 0 if axis is None else b.fixed(axis, "axis"), b.widened(indices)
    if batch_dims < 0:
        batch_dims += b.rank(indices)
    if not batch_dims:
        return b.gather(x, indices, along)
    along %= b.rank(x)
    result = _gather_nd(b, b.move_axis(x, along, batch_dims), b.Unsqueeze(indices, axes=[-1]), batch_dims)
    # The axes between the batch and `along` go back before those of the indices.
    last, between = b.rank(indices), along - batch_dims
    rest = range(last + between, last + b.rank(x) - batch_dims - 1)
    return b.transpose(result, [*range(batch_dims), *range(last, last + between), *range(batch_dims, last), *rest])


def _gather_nd(b: TfBuilder, x: ir.Value, indices: ir.Value, batch_dims: int) -> ir.Value:
    return b.GatherND(x, b.cast(indices, INT64), batch_dims=batch_dims)


@converts("GatherNd", linear=True)
def gather_nd(b: TfBuilder, x: ir.Value, indices: ir.Value) -> ir.Value:
    if b.size(indices, -1) == 0:
        return b.Expand(x, b.ints(b.sizes(indices, range(b.rank(indices) - 1)), b.sizes(x)))
    return _gather_nd(b, x, indices, 0)


@converts("OneHot")
def one_hot(b: TfBuilder, indices: ir.Value, depth: ir.Value, on: ir.Value, off: ir.Value, *, axis: int) -> ir.Value:
    """ONNX's OneHot counts a negative index from the end, where TensorFlow gives a row without `on`."""
    classes = b.count_to(b.cast(depth, INT64))
    if axis != -1:
        classes = b.reshape(classes, b.dim(classes, 0), *[1] * (b.rank(indices) - axis))
    return b.select(b.Equal(b.Unsqueeze(b.cast(indices, INT64), axes=[axis]), classes), on, off)


@converts("Where", widens=True)
def where(b: TfBuilder, x: ir.Value) -> ir.Value:
    if b.shape(x) == []:
        return b.full(b.ints(b.vector(b.cast(x, BOOL)), 0), 0, INT64)
    return b.Transpose(b.NonZero(b.cast(x, BOOL)), perm=[1, 0])


@converts("ReverseV2", linear=True)
def reverse(b: TfBuilder, x: ir.Value, axis: ir.Value) -> ir.Value:
    return reversed_along(b, x, b.axes(axis, x))


@converts("ReverseSequence", linear=True)
def reverse_sequence(b: TfBuilder, x: ir.Value, lengths: ir.Value, *, seq_dim: int, batch_dim: int) -> ir.Value:
    steps, lengths = b.count_to(b.dim(x, seq_dim)), b.Unsqueeze(b.vector(lengths), axes=[1])
    sources = b.Where(b.Less(steps, lengths), b.Sub(b.Sub(lengths, 1), steps), steps)
    perm = [batch_dim, seq_dim, *(axis for axis in range(b.rank(x)) if axis not in (batch_dim, seq_dim))]
    result = _gather_nd(b, b.transpose(x, perm), b.Unsqueeze(sources, axes=[-1]), 1)
    return b.transpose(result, np.argsort(perm).tolist())


@converts("Roll", linear=True)
def roll(b: TfBuilder, x: ir.Value, shifts: ir.Value, axis: ir.Value) -> ir.Value:
    for place, along in enumerate(b.axes(axis, x)):
        length = b.dim(x, along)
        cut = b.Sub(length, b.Mod(b.Gather(b.vector(shifts), [place]), b.Max(length, 1)))
        x = b.Concat(b.Slice(x, cut, [END], [along]), b.Slice(x, [0], cut, [along]), axis=along)
    return x


@converts("DynamicPartition")
def partition(b: TfBuilder, x: ir.Value, numbers: ir.Value) -> list[ir.Value]:
    rows = b.reshape(x, b.product(b.sizes(numbers)), b.sizes(x, range(b.rank(numbers), b.rank(x))))
    marks = (b.Equal(b.vector(numbers), number) for number in range(len(b.source.outputs)))
    return [b.gather(rows, b.Squeeze(b.NonZero(each), axes=[0])) for each in marks]


@converts("ListDiff", widens=True)
def difference(b: TfBuilder, x: ir.Value, y: ir.Value) -> list[ir.Value]:
    matches = b.ReduceSum(b.cast(b.Equal(b.Unsqueeze(x, axes=[1]), y), INT64), axes=[1], keepdims=0)
    places = b.Squeeze(b.NonZero(b.Equal(matches, 0)), axes=[0])
    return [b.Gather(x, places), places]


def strides_of(b: TfBuilder, sizes: ir.Value) -> ir.Value:
    """How many elements lie between neighbours along each axis of a tensor of this shape."""
    rank = b.size(sizes, 0)
    if rank is None:
        b.refuse("the number of its axes is unknown.")
    return b.ints(*(b.product(b.Gather(b.vector(sizes), np.arange(axis + 1, rank))) for axis in range(rank)))


@converts("UnravelIndex")
def unravel(b: TfBuilder, places: ir.Value, sizes: ir.Value) -> ir.Value:
    strides, sizes = (b.reshape(each, -1, *[1] * b.rank(places)) for each in (strides_of(b, sizes), b.vector(sizes)))
    return b.Mod(b.Div(b.cast(places, INT64), strides), sizes)
