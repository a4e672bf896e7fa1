"""Ops that pick, place or pad elements by their indices."""

import functools
from collections.abc import Sequence
from typing import Any

from onnxferry.analysis.slices import refuse_disputed_cuts, slice_length
from onnxferry.errors import UnsupportedError
from onnxferry.graph.op_attributes import refuse_scalar_non_zero
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.reduction import held_axis, ranked_first
from onnxferry.tensorflow.converters.windows import cropped, padded
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import (
    TfSize,
    all_known,
    along,
    by_axis,
    count_to,
    from_end,
    is_exactly,
    larger,
    positive,
    product,
    reshape,
    shaped,
    size_of,
    sizes,
    static,
    vector,
)
from onnxferry.tensorflow.tensors import Computed, TensorOperand

# Beyond any axis, and far from overflowing.
_END = 2**62 - 1


@converter("Slice")
def slice_of(n: Call) -> TensorOperand:
    count = next((n.tensor(place).count for place in range(1, 5) if n.has(place) and n.tensor(place).count), None)
    starts, ends = n.ints(1, count), n.ints(2, count)
    axes, steps = n.ints(3, count) or list(range(len(starts))), n.ints(4, count) or [1] * len(starts)
    refuse_disputed_cuts(ends, steps)
    x = n.tensor(0)
    if x.shape is None and all_known(axes) and (min(axes, default=0) >= 0 or max(axes) < 0):
        # The axes from one end suffice.
        places = list(range(max(axes, default=0) + 1) if min(axes, default=0) >= 0 else range(min(axes), 0))
    else:
        x = n.ranked(0)
        places = list(x.axes)
    held, rank = x.get(x.order), len(places)
    starts, ends, steps = (
        by_axis(items, axes, [rest] * rank) for items, rest in ((starts, 0), (ends, _END), (steps, 1))
    )
    parts, shape = [], []
    for place, axis in enumerate(places):
        start, end, step = (_bounded(item[axis]) for item in (starts, ends, steps))
        if tf.is_tensor(step) or step < 0:
            # Going backwards from before the first element, ONNX takes the first, and TensorFlow none.
            start = larger(start, -size_of(held, axis if x.shape is None else place))
        parts.append((start, end, step))
        size = None if x.shape is None else x.shape[axis]
        shape.append(slice_length(size, *static(parts[-1])))
    from_back = x.shape is None and places[0] < 0
    bounds = (vector(column) for column in zip(*[(0, 0, 1)] * from_back, *parts, strict=True))
    y = tf.strided_slice(held, *bounds, ellipsis_mask=int(from_back)) if parts else held
    return Computed(y if x.shape is None else shaped(y, shape), x.order)


def _bounded(index: TfSize) -> TfSize:
    return tf.clip_by_value(index, -_END, _END) if tf.is_tensor(index) else min(max(index, -_END), _END)


@converter("Pad")
def pad(n: Call) -> TensorOperand:
    x, mode = n.ranked(0), n.attr("mode")
    axes = n.ints(3) if n.has(3) else list(range(x.rank))
    amounts = n.ints(1, 2 * len(axes))
    before, after = (by_axis(half, axes, [0] * x.rank) for half in (amounts[: len(axes)], amounts[len(axes) :]))
    grown = [(larger(before[axis], 0), larger(after[axis], 0)) for axis in x.axes]
    cuts = [(larger(-before[axis], 0), larger(-after[axis], 0)) for axis in x.axes]
    if mode == "constant":
        value = tf.reshape(n[2], []) if n.has(2) and n.tensor(2).count != 0 else tf.zeros([], x.dtype)
        return Computed(cropped(padded(x.get(x.order), grown, value), cuts), x.order)
    y = cropped(x.get(x.order), cuts)
    for axis, ((low, high), size) in enumerate(zip(grown, sizes(y), strict=True)):
        if not (is_exactly(low, 0) and is_exactly(high, 0)):
            places = count_to(size + low + high) - low
            if mode == "reflect":
                places = size - 1 - tf.abs(places % larger(2 * size - 2, 1) - (size - 1))
            places = places % larger(size, 1) if mode == "wrap" else tf.maximum(tf.minimum(places, size - 1), 0)
            y = tf.gather(y, places, axis=axis)
    return Computed(y, x.order)


@converter("Gather")
def gather(n: Call) -> TensorOperand:
    x, indices = n.tensor(0), n.tensor(1)
    order = x.order if indices.shape is not None and indices.rank == 1 else None
    held, axis = x.get(order), held_axis(x, n.attr("axis")) if order else n.attr("axis")
    given = indices.array() if indices.count == 1 else None
    places = indices.get() if given is not None and given.item() >= 0 else from_end(indices.get(), size_of(held, axis))
    axis = axis if x.shape is None else positive(axis, x.rank)
    return Computed(tf.raw_ops.GatherV2(params=held, indices=places, axis=axis), order)


def _flat_places(coordinates: Sequence[TfTensor], shape: Sequence[TfSize]) -> TfTensor:
    """Places in the flattened tensor. One that is outside stays so, for the kernel to refuse."""
    flat, inside = tf.constant(0, tf.int64), tf.constant(True)
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat, inside = flat * size + coordinate, inside & (coordinate >= 0) & (coordinate < size)
    return tf.where(inside, flat, -1)


def _element_places(n: Call) -> tuple[TensorOperand, TfTensor]:
    x, given = n.ranked_pair(0, 1)
    indices, axis = given.get(), positive(n.attr("axis"), x.rank)
    shape = x.sizes()
    flat = from_end(indices, shape[axis])
    inside, flat = (flat >= 0) & (flat < shape[axis]), flat * product(shape[axis + 1 :])
    for other, size in enumerate(sizes(indices)):
        if other != axis:
            flat += along(count_to(size) * product(shape[other + 1 :]), other, x.rank)
    return x, shaped(tf.where(inside, flat, -1), indices.shape)


@converter("GatherElements")
def gather_elements(n: Call) -> TfTensor:
    x, places = _element_places(n)
    return tf.gather(tf.reshape(x.get(), [-1]), places)


def _tuple_places(n: Call, batch_axes: int) -> tuple[TfTensor, TfTensor, list[TfSize]]:
    """Input 0 as a matrix, the row that each tuple of input 1 names, and the shape of a row."""
    x, indices = n.ranked(0), n.ranked(1).get()
    *outer, depth = sizes(indices)
    if tf.is_tensor(depth):
        raise UnsupportedError("the length of the index tuples is unknown.")
    shape, end = x.sizes(), batch_axes + depth
    batches = [along(count_to(size), axis, len(outer)) for axis, size in enumerate(outer[:batch_axes])]
    given = [from_end(indices[..., axis], shape[batch_axes + axis]) for axis in range(depth)]
    places = _flat_places([*batches, *given], shape[:end]) if depth else tf.zeros(vector(outer), tf.int64)
    return reshape(x.get(), [product(shape[:end]), product(shape[end:])]), shaped(places, outer), shape[end:]


@converter("GatherND")
def gather_nd(n: Call) -> TfTensor:
    rows, places, row = _tuple_places(n, n.attr("batch_dims"))
    return reshape(tf.gather(rows, places), [*sizes(places), *row])


def _scattered(n: Call, rows: TfTensor, places: TfTensor, updates: TfTensor) -> TfTensor:
    mode = n.attr("reduction")
    places = tf.reshape(places, [-1])
    updates = reshape(updates, [size_of(places, 0), *sizes(rows)[1:]])

    def combined(x: TfTensor, y: TfTensor, kernel: str) -> TfTensor:
        return getattr(tf.raw_ops, kernel)(tensor=x, indices=places[:, None], updates=y)

    if mode == "mul":
        count = tf.shape(rows, tf.int64)[0]
        return n.kernel("Mul", lambda x, y: x * tf.math.unsorted_segment_prod(y, places, count), rows, updates)
    if mode == "mean":
        wide = tf.float64 if rows.dtype.is_floating else tf.uint64 if rows.dtype.is_unsigned else tf.int64
        x, y = tf.cast(rows, wide), tf.cast(updates, wide)
        sums, counts = (
            combined(x, y, "TensorScatterAdd"),
            combined(tf.ones_like(x), tf.ones_like(y), "TensorScatterAdd"),
        )
        return tf.cast(sums / counts if wide.is_floating else sums // counts, rows.dtype)
    kernel = "TensorScatter" + {"none": "Update"}.get(mode, mode.title())
    return n.kernel(kernel, functools.partial(combined, kernel=kernel), rows, updates)


@converter("ScatterElements")
def scatter_elements(n: Call) -> TfTensor:
    x, places = _element_places(n)
    return reshape(_scattered(n, tf.reshape(x.get(), [-1]), places, n[2]), x.sizes())


@converter("ScatterND")
def scatter_nd(n: Call) -> TfTensor:
    rows, places, _ = _tuple_places(n, 0)
    return reshape(_scattered(n, rows, places, n[2]), n.ranked(0).sizes())


@converter("TensorScatter")
def tensor_scatter(n: Call) -> TensorOperand:
    cache = n.ranked(0)
    axis, shape = positive(n.attr("axis"), cache.rank), cache.sizes()
    order = [0, axis, *(other for other in range(1, cache.rank) if other != axis)]
    update = n.ranked(1, cache.rank).get(order)
    places = (n[2] if n.has(2) else tf.zeros(vector(shape[:1]), tf.int64))[:, None] + count_to(size_of(update, 1))
    places = places % shape[axis] if n.attr("mode") == "circular" else places
    pairs = tf.stack([tf.zeros_like(places) + count_to(shape[0])[:, None], places], -1)
    return Computed(tf.tensor_scatter_nd_update(cache.get(order), pairs, update), order)


@converter("Compress")
def compress(n: Call) -> TfTensor:
    places, axis = tf.where(tf.reshape(n[1], [-1]))[:, 0], n.attr("axis")
    return tf.gather(tf.reshape(n[0], [-1]), places) if axis is None else tf.gather(n[0], places, axis=axis)


@converter("NonZero")
def non_zero(n: Call) -> TfTensor:
    refuse_scalar_non_zero(n.tensor(0).shape)
    return tf.transpose(tf.where(n[0] != tf.zeros([], n.tensor(0).dtype)))


@converter("Trilu")
def trilu(n: Call) -> TfTensor:
    x = n[0]
    diagonals, k = count_to(size_of(x, -1)) - count_to(size_of(x, -2))[:, None], n.scalar(1, 0)
    return tf.where(diagonals >= k if n.attr("upper") else diagonals <= k, x, tf.zeros([], x.dtype))


@converter("ReverseSequence")
def reverse_sequence(n: Call) -> TfTensor:
    form = {"seq_lengths": n[1], "seq_axis": n.attr("time_axis"), "batch_axis": n.attr("batch_axis")}
    return n.kernel("ReverseSequence", functools.partial(tf.reverse_sequence, **form), n[0])


@converter("Unique", precise=True, note="Strings only with `sorted=0`.")
def unique(n: Call) -> tuple[Any, ...]:
    x, axis = n[0], n.attr("axis")
    x, axis = (tf.reshape(x, [-1]), 0) if axis is None else (n.ranked(0).get(), positive(axis, n.ranked(0).rank))
    rows = tf.transpose(x, [axis, *(other for other in range(x.shape.rank) if other != axis)])
    length, *rest = sizes(rows)
    rows = reshape(rows, [length, product(rest)])
    found = rows[:, 0] if x.shape.rank == 1 else rows
    _, inverse, counts = tf.raw_ops.UniqueWithCountsV2(x=found, axis=[0], out_idx=tf.int64)
    count = tf.size(counts, tf.int64)
    first = tf.math.unsorted_segment_min(count_to(length), inverse, count)
    if n.attr("sorted"):
        if x.dtype == tf.string:
            raise UnsupportedError("TensorFlow cannot sort strings.")
        order = _sorted_rows(tf.gather(tf.cast(rows, tf.uint8) if x.dtype == tf.bool else rows, first))
        first, counts = tf.gather(first, order), tf.gather(counts, order)
        inverse = tf.gather(tf.math.invert_permutation(order), inverse)
    return tf.gather(x, first, axis=axis), first, inverse, counts


def _sorted_rows(rows: TfTensor) -> TfTensor:
    """The order of a matrix's rows, by a stable sort on each column from the last to the first."""
    count, columns = tf.unstack(tf.shape(rows, tf.int64))

    def step(column: TfTensor, order: TfTensor) -> tuple[TfTensor, TfTensor]:
        _, places = ranked_first(tf.gather(rows[:, column], order), count, largest=False)
        return column - 1, tf.gather(order, places)

    shapes = tf.TensorShape([]), tf.TensorShape([None])
    return tf.while_loop(lambda column, _: column >= 0, step, (columns - 1, tf.range(count)), shapes)[1]
