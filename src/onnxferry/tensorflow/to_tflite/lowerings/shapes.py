"""Ops that read shapes, or that make, pick or move elements."""

import math

import numpy as np

from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.strided_slices import MASKS, slice_entries
from onnxferry.tensorflow.to_tflite.graph import LiteShape, LiteTensor, constant, emit, emit_all
from onnxferry.tensorflow.to_tflite.kernels import (
    INT32,
    as_index,
    cast,
    check_axes,
    checked,
    ints,
    is_spelled_out,
    kernel_dtype,
    reshaped,
    shape_of,
    transposed,
)
from onnxferry.tensorflow.to_tflite.walking import TfOp, blank_like, expands, lowers


@lowers("Identity DeepCopy EnsureShape PlaceholderWithDefault StopGradient")
def identity(op: TfOp, x: LiteTensor) -> LiteTensor:
    return x


@lowers("Shape")
def shape(op: TfOp, x: LiteTensor) -> LiteTensor:
    return cast(shape_of(x), op.dtype)


@lowers("Size")
def size(op: TfOp, x: LiteTensor) -> LiteTensor:
    if x.count is not None:
        return constant(x.count, op.dtype)
    return emit("REDUCE_PROD", [cast(shape_of(x), op.dtype), ints([0])], ())


@lowers("Rank")
def rank(op: TfOp, x: LiteTensor) -> LiteTensor:
    return ints(x.rank)


@lowers("Reshape")
def reshape(op: TfOp, x: LiteTensor, sizes: LiteTensor) -> LiteTensor:
    wanted = op.shape if sizes.data is None else tuple(None if size < 0 else size for size in sizes.data.tolist())
    if is_spelled_out(wanted):
        rest = math.prod(size or 1 for size in wanted)
        missing = None if x.count is None else x.count // rest
        shape = [missing if size is None else size for size in wanted]
        return reshaped(x, op.shape if None in shape and is_spelled_out(op.shape) else shape)
    return emit("RESHAPE", [x, as_index(sizes)], op.shape)


@lowers("ExpandDims")
def expand_dims(op: TfOp, x: LiteTensor, axis: LiteTensor) -> LiteTensor:
    return reshaped(x, op.shape) if is_spelled_out(op.shape) else emit("EXPAND_DIMS", [x, as_index(axis)], op.shape)


@lowers("Squeeze")
def squeeze(op: TfOp, x: LiteTensor) -> LiteTensor:
    if is_spelled_out(op.shape):
        return reshaped(x, op.shape)
    return emit("SQUEEZE", [x], op.shape, squeezeDims=[axis % x.rank for axis in op.attr("squeeze_dims")])


@lowers("Transpose")
def transpose(op: TfOp, x: LiteTensor, axes: LiteTensor) -> LiteTensor:
    return transposed(x, op.known(axes, "the order of a transpose"))


@lowers("ConcatV2")
def concat(op: TfOp, *operands: LiteTensor) -> LiteTensor:
    axis = op.known(operands[-1], "the axis of a concatenation") % len(op.shape)
    parts: list[LiteTensor] = []
    for x in [x for x in operands[:-1] if x.shape[axis] != 0] or [operands[0]]:
        if parts and (joined := _rejoined(parts[-1], x, axis)) is not None:
            parts[-1] = joined
        else:
            parts.append(x)
    return parts[0] if len(parts) == 1 else checked("CONCATENATION", parts, [], op.shape, axis=axis)


def _rejoined(first: LiteTensor, second: LiteTensor, axis: int) -> LiteTensor | None:
    """One slice for two that are neighbours along the axis. Copying a few channels of each pixel is slow."""
    a, b = first.made_by("SLICE"), second.made_by("SLICE")
    if a is None or b is None or a.inputs[0] is not b.inputs[0] or not (a.inputs[0].count and first.count):
        return None
    starts, later = a.inputs[1].data, b.inputs[1].data
    if starts is None or later is None or not second.count:
        return None
    sizes = np.array(first.shape)
    along = np.arange(first.rank) == axis
    if not np.array_equal(later, starts + along * sizes):
        return None
    return _sliced(a.inputs[0], list(map(slice, starts.tolist(), (starts + sizes + along * second.shape).tolist())))


@lowers("Pack")
def pack(op: TfOp, *parts: LiteTensor) -> LiteTensor:
    if len(parts) == 1 and is_spelled_out(op.shape):
        return reshaped(parts[0], op.shape)
    return checked("PACK", parts, [], op.shape, valuesCount=len(parts), axis=op.attr("axis") % len(op.shape))


@lowers("Unpack")
def unpack(op: TfOp, x: LiteTensor) -> list[LiteTensor]:
    axis = op.attr("axis") % x.rank
    return [checked("GATHER", [x], [ints(place)], op.shape, axis=axis) for place in range(op.attr("num"))]


@lowers("Split")
def split(op: TfOp, axis: LiteTensor, x: LiteTensor) -> list[LiteTensor]:
    total, count = x.shape[op.known(axis, "the axis of a split")], op.attr("num_split")
    if total is None:
        raise UnsupportedError("LiteRT needs the size of the axis that is split evenly.")
    return split_into(op, x, ints([total // count] * count), axis)


@lowers("SplitV")
def split_into(op: TfOp, x: LiteTensor, lengths: LiteTensor, axis: LiteTensor) -> list[LiteTensor]:
    along, shapes = op.known(axis, "the axis of a split") % x.rank, [blank_like(y).shape for y in op.raw.outputs]
    if lengths.data is None or x.count is None:
        wide = kernel_dtype("SPLIT_V", x.dtype)
        inputs, outputs = [cast(x, wide), as_index(lengths), ints(along)], [LiteTensor(wide, s) for s in shapes]
        return [cast(y, x.dtype) for y in emit_all("SPLIT_V", inputs, outputs, numSplits=len(shapes))]
    # XNNPACK runs slices, and no SPLIT_V.
    ends, whole = np.cumsum(lengths.data).tolist(), [slice(None)] * along
    return [_sliced(x, [*whole, slice(start, end)]) for start, end in zip([0, *ends], ends, strict=False)]


def _sliced(x: LiteTensor, parts: list[slice]) -> LiteTensor:
    """Of a tensor whose shape is known."""
    parts = parts + [slice(None)] * (x.rank - len(parts))
    spans = [range(size or 0)[part] for size, part in zip(x.shape, parts, strict=True)]
    shape, starts = tuple(map(len, spans)), ints([span.start for span in spans])
    if 0 in shape:
        return constant(np.zeros(shape, x.dtype))
    if all(span.step == 1 or len(span) == 1 for span in spans):
        return x if shape == x.shape else checked("SLICE", [x], [starts, ints(shape)], shape)
    steps = [span.step if len(span) > 1 else 1 for span in spans]
    ends = [span[-1] + (1 if step > 0 else -1) for span, step in zip(spans, steps, strict=True)]
    open_ends = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    return checked("STRIDED_SLICE", [x], [starts, ints(ends), ints(steps)], shape, endMask=open_ends)


@lowers("Slice")
def slice_by_size(op: TfOp, x: LiteTensor, starts: LiteTensor, sizes: LiteTensor) -> LiteTensor:
    return checked("SLICE", [x], [as_index(starts), as_index(sizes)], op.shape)


@lowers("StridedSlice")
def strided_slice(op: TfOp, x: LiteTensor, *bounds: LiteTensor) -> LiteTensor:
    masks = [op.attr(name) for name in MASKS]
    indices = [as_index(bound) for bound in bounds]
    columns = [bound.data.tolist() for bound in indices if bound.data is not None]
    if len(columns) == len(bounds):
        parts = _python_slices(x.rank, columns, masks)
        if x.count is not None and None not in op.shape:
            return reshaped(_sliced(x, parts), op.shape)
        if all(part == slice(None, None, 1) for part in parts) and is_spelled_out(op.shape):
            return reshaped(x, op.shape)
        # XNNPACK does not clamp constant bounds to a size that only a run tells, so it must not get this slice.
        indices[1] = emit("MAXIMUM", [indices[1], indices[1]], indices[1].shape)
    options = dict(zip(("beginMask", "endMask", "ellipsisMask", "newAxisMask", "shrinkAxisMask"), masks, strict=True))
    check_axes("STRIDED_SLICE", x.rank + op.attr("new_axis_mask").bit_count())
    return checked("STRIDED_SLICE", [x], indices, op.shape, **options)


def _python_slices(rank: int, columns: list[list[int]], masks: list[int]) -> list[slice]:
    """A slice for each axis of the input, without the axes that are added or dropped."""
    parts: list[slice] = [slice(None, None, 1)] * rank
    for entry in slice_entries(len(columns[0]), lambda: rank, *masks):
        if entry.is_new_axis:
            continue
        start, end, step = (column[entry.place] for column in columns)
        if entry.is_index:
            parts[entry.axis] = slice(start, start + 1 or None, 1)
        else:
            has_begin = entry.has_begin and not (start == 0 and step > 0)
            has_end = entry.has_end and not (end == INT32.max and step > 0)
            parts[entry.axis] = slice(start if has_begin else None, end if has_end else None, step)
    return parts


@lowers("GatherV2")
def gather(op: TfOp, x: LiteTensor, indices: LiteTensor, axis: LiteTensor) -> LiteTensor:
    along = op.known(axis, "the axis of a gather") % x.rank
    if indices.data is not None:
        indices = as_index(indices)
    return checked("GATHER", [x], [indices], op.shape, axis=along, batchDims=op.attr("batch_dims"))


@lowers("Pad PadV2")
def pad(op: TfOp, x: LiteTensor, amounts: LiteTensor, value: LiteTensor | None = None) -> LiteTensor:
    return padded(x, as_index(amounts), op.shape, value)


def padded(x: LiteTensor, amounts: LiteTensor, shape: LiteShape, value: LiteTensor | None = None) -> LiteTensor:
    if value is None or value.number == 0:
        return checked("PAD", [x], [amounts], shape)
    return checked("PADV2", [x], [amounts, cast(value, kernel_dtype("PADV2", x.dtype))], shape)


@lowers("Fill")
def fill(op: TfOp, sizes: LiteTensor, value: LiteTensor) -> LiteTensor:
    wide = kernel_dtype("FILL", value.dtype)
    return cast(emit("FILL", [as_index(sizes), cast(value, wide)], op.shape, wide), value.dtype)


@lowers("ZerosLike OnesLike")
def fill_like(op: TfOp, x: LiteTensor) -> LiteTensor:
    return fill(op, shape_of(x), constant(op.type == "OnesLike", x.dtype))


@lowers("BroadcastTo Tile")
def repeat(op: TfOp, x: LiteTensor, sizes: LiteTensor) -> LiteTensor:
    if x.shape == op.shape and x.count is not None:
        return x
    return checked("TILE" if op.type == "Tile" else "BROADCAST_TO", [x], [as_index(sizes)], op.shape)


@lowers("BroadcastArgs")
def broadcast_sizes(op: TfOp, first: LiteTensor, second: LiteTensor) -> LiteTensor:
    return emit("BROADCAST_ARGS", [first, second], op.shape)


@lowers("Range")
def count(op: TfOp, *bounds: LiteTensor) -> LiteTensor:
    return checked("RANGE", bounds, [], op.shape)


@lowers("ReverseV2")
def reverse(op: TfOp, x: LiteTensor, axes: LiteTensor) -> LiteTensor:
    for axis in op.known(axes, "the axes that are reversed"):
        x = checked("REVERSE_V2", [x], [ints([axis % x.rank])], x.shape)
    return x


@lowers("ReverseSequence")
def reverse_sequence(op: TfOp, x: LiteTensor, lengths: LiteTensor) -> LiteTensor:
    form = {"seqDim": op.attr("seq_dim"), "batchDim": op.attr("batch_dim")}
    return checked("REVERSE_SEQUENCE", [x], [lengths], op.shape, **form)


@lowers("Where")
def where(op: TfOp, x: LiteTensor) -> LiteTensor:
    return emit("WHERE", [cast(x, np.bool_)], op.shape, np.int64)


@expands("OneHot")
def one_hot(op: TfOp, indices: TfTensor, depth: TfTensor, on: TfTensor, off: TfTensor) -> TfTensor:
    axis = op.attr("axis") % len(op.shape)
    classes = tf.reshape(tf.range(tf.cast(depth, indices.dtype)), [-1, *[1] * (len(op.shape) - axis - 1)])
    y = tf.where(tf.expand_dims(indices, axis) == classes, on, off)
    y.set_shape(op.shape)
    return y


@lowers("InplaceUpdate")
def set_row(op: TfOp, x: LiteTensor, place: LiteTensor, row: LiteTensor) -> LiteTensor:
    start = emit("CONCATENATION", [place, ints([0] * (x.rank - 1))], [x.rank], axis=0)
    return checked("DYNAMIC_UPDATE_SLICE", [x, row], [start], op.shape)


@lowers("ScatterNd")
def scatter_sums(op: TfOp, indices: LiteTensor, updates: LiteTensor, sizes: LiteTensor) -> LiteTensor:
    wide = kernel_dtype("SCATTER_ND", updates.dtype)
    y = emit("SCATTER_ND", [as_index(indices), cast(updates, wide), as_index(sizes)], op.shape, wide)
    return cast(y, updates.dtype)


@expands("TensorScatterAdd")
def scatter_add(op: TfOp, x: TfTensor, indices: TfTensor, updates: TfTensor) -> TfTensor:
    return x + tf.scatter_nd(indices, updates, tf.shape(x, indices.dtype))


@expands("TensorScatterUpdate")
def scatter(op: TfOp, x: TfTensor, indices: TfTensor, updates: TfTensor) -> TfTensor:
    """Each row is gathered from the input or from the last update for it. SCATTER_ND would add updates up."""
    depth, sizes = indices.shape[-1], tf.shape(x)
    if depth is None:
        raise UnsupportedError("the length of the index tuples is unknown.")
    tuples = tf.reshape(tf.cast(indices, tf.int32), [-1, depth])
    places, rows = tuples[:, 0], tf.reduce_prod(sizes[:depth])
    for axis in range(1, depth):
        places = places * sizes[axis] + tuples[:, axis]
    # One more update goes to one more row, so that no operator gets an empty tensor.
    places = tf.concat([places, [rows]], 0)
    ordered, origins = tf.math.top_k(places, tf.size(places))
    is_last = ordered != tf.concat([ordered, [-2]], 0)[1:]
    chosen = tf.scatter_nd(ordered[:, None], tf.where(is_last, origins + 1, 0), [rows + 1])[:-1]
    length = tf.reduce_prod(sizes[depth:]) if depth < x.shape.rank else 1
    both = tf.concat([tf.reshape(x, [rows, length]), tf.reshape(updates, [tf.size(places) - 1, length])], 0)
    y = tf.reshape(tf.gather(both, tf.where(chosen > 0, rows + chosen - 1, tf.range(rows))), sizes)
    y.set_shape(op.shape)
    return y
