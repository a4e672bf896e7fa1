"""Ops that pick entries by their indices."""

import math

import numpy as np

from onnxferry.analysis.slices import refuse_disputed_cuts, slice_range
from onnxferry.analysis.symbolic import Expr, always_at_least
from onnxferry.analysis.types import fixed_sizes, shape_text
from onnxferry.data import Array
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.arithmetic import choose, combine, truncated
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.net import Net, Sample
from onnxferry.lbann.from_onnx.numbering import Numbered, as_numbered
from onnxferry.lbann.from_onnx.registry import converts
from onnxferry.lbann.from_onnx.values import Batch, BatchedDims, Const, Flow
from onnxferry.lbann.model.network import with_size


@converts("Slice", shapes=(2,))
def slice_op(c: NodeContext) -> Flow | Const:
    x, starts, ends = c.flow(), c.ints(1, "starts"), c.ints(2, "ends")
    axes, steps = c.ints(3, "axes", range(len(starts))), c.ints(4, "steps", [1] * len(starts))
    refuse_disputed_cuts(ends, steps)
    wanted = {}
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        axis = c.axis(axis, x, within_sample=False)
        size = x.shape[axis]
        if isinstance(size, Expr):
            if step != 1 or c.inferred.outputs[0].shape is None or c.inferred.outputs[0].shape[axis] != size:
                c.axis(axis, x)
        elif (kept := slice_range(size, start, end, step)) is None:
            c.refuse(f"where it ends on axis {axis} depends on the batch size.")
        elif kept != range(size):
            wanted[c.axis(axis, x)] = kept
    if 0 in c.shape:
        return c.empty()
    y, strided = x.sample, {}
    for axis, kept in wanted.items():
        if kept.step == 1:
            (y,) = moves.split(c.net, y, axis, (kept.start, kept.stop))
        else:
            moves.check_table(0, len(kept))
            strided[axis] = np.arange(kept.start, kept.stop, kept.step)
    return c.result(moves.pick(c.net, y, strided), x.batch)


@converts("Gather", note="Computed indices may pick rows of a constant, as an embedding's do.")
def gather(c: NodeContext) -> Flow:
    if isinstance(table := c.known(0), Const):
        return _embedding(c, table)
    x = c.flow()
    axis = c.axis(c.attribute("axis"), x, within_sample=False)
    if x.batch and x.batch.axis == axis:
        return _gather_own_entries(c, x, axis, as_numbered(c, c.known(1)))
    indices = c.const(1, "indices, unless they pick rows of a constant").array()
    batch = x.batch and x.batch._replace(axis=x.batch.axis + (indices.ndim - 1) * (x.batch.axis > axis))
    c.dims(batch)
    if indices.min() < -x.dims[axis] or indices.max() >= x.dims[axis]:
        c.refuse(f"an index lies outside the {x.dims[axis]} entries of axis {axis}.")
    return c.result(moves.pick(c.net, x.sample, {axis: indices.ravel().astype(np.int64) % x.dims[axis]}), batch)


def _gather_own_entries(c: NodeContext, x: Flow, axis: int, indices: Numbered) -> Flow:
    """Along an axis on which the samples lie one after another."""
    count = x.dims[axis]
    is_own = (indices.step == count) & (indices.first >= 0) & (indices.first < count)
    if x.batch != Batch(axis) or indices.batch is None or not is_own.all():
        c.refuse_mixing(f"its indices along axis {axis} may reach another sample's entries.")
    y = moves.pick(c.net, x.sample, {axis: indices.first.ravel().astype(np.int64)})
    return c.result(y, indices.batch._replace(axis=axis + indices.batch.axis))


def _embedding(c: NodeContext, table: Const) -> Flow:
    net, indices, count = c.net, c.flow(1), table.shape[0]
    if isinstance(indices, Numbered):
        c.refuse("it picks other rows of its constant for each sample of a batch.")
    if c.attribute("axis") % len(table.shape):
        c.refuse("computed indices can pick only along the first axis of a constant.")
    moves.check_table(count, 0)
    width = table.tensor.size // count
    weights = c.weights(table, "columns", lambda rows: rows.reshape(count, width).T)
    wrapped = _from_the_front(net, indices.sample, count).as_made
    y = net.add("embedding", [wrapped], (*wrapped.dims, width), [weights], num_embeddings=count, embedding_dim=width)
    return c.result(y, indices.batch)


def _from_the_front(net: Net, indices: Sample, count: int) -> Sample:
    """LBANN reads zeros at a negative index, where ONNX counts from the end."""
    return combine(net, "add", indices, combine(net, "multiply", combine(net, "less", indices, 0), count))


@converts("GatherElements")
def gather_elements(c: NodeContext) -> Flow:
    net, x, indices = c.net, c.flow(), c.known(1)
    axis = c.axis(c.attribute("axis"), x)
    pairs = list(enumerate(zip(indices.shape, x.shape, strict=True)))
    if any(not always_at_least(size, wanted) for place, (wanted, size) in pairs if place != axis):
        c.refuse(f"its indices {shape_text(indices.shape)} do not fit {shape_text(x.shape)}.")
    if (batch := c.common_batch([x, indices])) and indices.shape[batch.axis] != x.shape[batch.axis]:
        c.refuse_mixing(f"it takes a part of axis {batch.axis}, which holds the batch.")
    dims = c.dims(batch)
    moves.check_table(x.sample.size, math.prod(dims))
    starts = moves.flat_indices([np.arange(size) * (place != axis) for place, size in enumerate(dims)], x.dims)
    steps = _from_the_front(net, c.sample(indices, batch), x.dims[axis])
    flat = combine(net, "add", combine(net, "multiply", steps, math.prod(x.dims[axis + 1 :])), net.table(starts))
    return c.result(net.add("gather", [x.sample.view(x.sample.size), flat.view(flat.size)], (flat.size,)), batch)


@converts("OneHot")
def one_hot(c: NodeContext) -> Flow:
    net, x, (off, on) = c.net, c.flow(), c.const(2, "values").floats().ravel().tolist()
    axis = c.attribute("axis") % len(c.shape)
    batch = x.batch and x.batch._replace(axis=x.batch.axis + (x.batch.axis >= axis))
    dims, indices = c.dims(batch), truncated(net, x.sample) if x.dtype.is_floating_point() else x.sample
    count = dims[axis]
    moves.check_table(count, count)
    chosen = _from_the_front(net, indices, count).view(*with_size(dims, axis, 1))
    places = net.table(np.arange(count)).view(count, *[1] * len(dims[axis + 1 :]))
    hits = combine(net, "equal", moves.repeat(net, chosen, dims), moves.repeat(net, places, dims))
    return c.result(hits if (off, on) == (0, 1) else choose(net, hits, on, off), batch)


@converts("GatherND", note="With no batch dimensions. Its indices are constants, or pair each sample with its number.")
def gather_by_coordinates(c: NodeContext) -> Flow:
    x = c.flow()
    if c.attribute("batch_dims"):
        c.refuse("only the form without batch dimensions can be converted.")
    if x.batch and isinstance(count := c.known(1).shape[-1], int) and x.batch.axis < count:
        return _gather_own_coordinates(c, x, count, as_numbered(c, c.known(1)))
    table, count = _flat_coordinates(c, x.shape, x.batch)
    batch = x.batch and x.batch._replace(axis=x.batch.axis - count + table.ndim)
    c.dims(batch)
    return c.result(moves.gather(c.net, x.sample, 0, count, table), batch)


def _gather_own_coordinates(c: NodeContext, x: Flow, count: int, indices: Numbered) -> Flow:
    """The coordinate on the axis of the batch must be the sample's number."""
    assert x.batch is not None
    net, sizes, first, axis = c.net, x.dims[:count], indices.first, x.batch.axis
    is_own = (indices.step == (np.arange(count) == axis)).all() and (first[..., axis] == 0).all()
    if not is_own or sizes[axis] != 1 or indices.batch is None or indices.batch.axis == first.ndim - 1:
        c.refuse_mixing(f"its indices may reach another sample's entries of {shape_text(x.shape)}.")
    if not np.isnan(first).any():
        table = _flattened(c, first.astype(np.int64), sizes)
        return c.result(moves.gather(net, x.sample, 0, count, table), indices.batch)
    rows, width = moves.around(x.dims, 0, count)[1:]
    moves.check_table(rows, 0)
    coordinates = indices.sample.view(indices.sample.size // count, count)
    terms = [
        combine(net, "multiply", _from_the_front(net, column, sizes[place]), math.prod(sizes[place + 1 :]))
        for place, column in enumerate(moves.split(net, coordinates, 1, range(count + 1)))
    ]
    flat = net.entrywise("sum", *terms).view(coordinates.dims[0])
    return c.result(net.add("gather", [x.sample.view(rows, width), flat], (flat.size, width), axis=0), indices.batch)


@converts("ScatterND", note="With constant indices and no reduction.")
def scatter_by_coordinates(c: NodeContext) -> Flow:
    if c.attribute("reduction", "none") != "none":
        c.refuse("only the form without a reduction can be converted.")
    # Counted from the last axis, the batch has one place in the data, the updates and the result.
    x, updates = c.known(0), c.known(2)
    batch = c.common_batch([x, updates])
    table, count = _flat_coordinates(c, x.shape, batch)
    if updates.shape != table.shape + x.shape[count:]:
        c.refuse(f"its updates {shape_text(updates.shape)} do not fit its indices.")
    old = c.sample(x, batch).view(*moves.around(c.dims(batch), 0, count)[1:])
    new = c.sample(updates, batch and batch._replace(axis=batch.axis - count + table.ndim)).view(
        table.size, old.dims[1]
    )
    moves.check_table(old.dims[0] + table.size, old.dims[0])
    rows = np.arange(old.dims[0])
    rows[table.ravel()] = old.dims[0] + np.arange(table.size)
    return c.result(moves.pick(c.net, moves.join(c.net, [old, new], 0), {0: rows}), batch)


def _flat_coordinates(c: NodeContext, shape: BatchedDims, batch: Batch | None) -> tuple[Array, int]:
    """The node's coordinates as flat indices into the first axes, and the number of those axes."""
    coordinates = c.const(1, "indices").array()
    sizes = fixed_sizes(shape[: coordinates.shape[-1]])
    if sizes is None or (batch and batch.axis < len(sizes)):
        c.refuse_mixing(f"its indices reach the axis of {shape_text(shape)} that holds the batch.")
    return _flattened(c, coordinates, sizes), len(sizes)


def _flattened(c: NodeContext, coordinates: Array, sizes: tuple[int, ...]) -> Array:
    if ((coordinates < np.negative(sizes)) | (coordinates >= sizes)).any():
        c.refuse(f"an index lies outside {shape_text(c.known(0).shape)}.")
    return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(coordinates % sizes, -1, 0)), sizes))


@converts("Pad")
def pad(c: NodeContext) -> Flow:
    x, pads, mode = c.flow(), c.ints(1, "pads"), c.attribute("mode")
    axes, wanted = c.ints(3, "axes", range(len(x.shape))), {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before or after:
            size = x.dims[axis := c.axis(axis, x)]
            moves.check_table(size, c.dims(x.batch)[axis])
            kept = np.arange(max(-before, 0), size - max(-after, 0))
            plain = mode == "constant" or not kept.size
            widths = max(before, 0), max(after, 0)
            wanted[axis] = np.arange(-before, size + after) if plain else np.pad(kept, widths, mode)
    y = moves.pick(c.net, x.sample, wanted)
    value = 0.0 if c.operand(2) is None or mode != "constant" else float(c.const(2, "value").floats().item())
    if value and wanted:
        y = choose(c.net, moves.pick(c.net, c.net.filled(1, x.dims), wanted), y, value)
    return c.result(y, x.batch)


@converts("Trilu")
def triangle(c: NodeContext) -> Flow:
    x, (offset,) = c.flow(), c.ints(1, "diagonal", [0])
    rows, columns = (x.dims[c.axis(axis, x)] for axis in (-2, -1))
    moves.check_table(0, rows * columns)
    offset = min(max(offset, -rows), columns)
    mask = (np.triu if c.attribute("upper") else np.tril)(np.ones((rows, columns), np.float32), offset)
    kept = moves.repeat(c.net, c.net.table(mask), x.dims)
    return c.result(choose(c.net, kept, x.sample, 0.0), x.batch)
