"""Ops that rearrange, join or repeat entries, and those that tell a shape."""

import itertools
import math

import numpy as np

from onnxferry.analysis.types import shape_text
from onnxferry.graph.op_attributes import block_move
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.evaluation import results_of
from onnxferry.lbann.from_onnx.numbering import numbered
from onnxferry.lbann.from_onnx.registry import converts
from onnxferry.lbann.from_onnx.values import Batch, Const, Flow, Known


@converts("Identity", shapes=(0,), folds=False)
def identity(c: NodeContext) -> Known:
    return c.known(0)


@converts("Shape Size", shapes=(0,), folds=False, note="Worked out during the conversion.")
def shape(c: NodeContext) -> Known:
    return results_of(c.inferred)[0]


@converts("Reshape", shapes=(1,))
@converts("Flatten Squeeze Unsqueeze")
def reshape(c: NodeContext) -> Flow:
    x = c.flow()
    if math.prod(c.shape) != math.prod(x.shape):
        c.refuse(f"{shape_text(x.shape)} does not fill the shape {shape_text(c.shape)}.")
    if x.batch is None:
        return c.result(x.sample, None)
    # In the flat order of entries, the batch must stay in one piece and in the same place.
    before = math.prod(x.dims[: x.batch.axis]) * x.batch.before
    for axis in range(len(c.shape)):
        leading = math.prod(c.shape[:axis])
        if not isinstance(leading, int):
            break
        if before % leading == 0 and (leading * c.shape[axis]) % (before * c.batch_size) == 0:
            return c.result(x.sample, Batch(axis, before // leading))
    return c.refuse_mixing(f"from {shape_text(x.shape)} to {shape_text(c.shape)}, no axis keeps them apart.")


@converts("Transpose", note="Free if it moves only the batch, or axes of size 1.")
def transpose(c: NodeContext) -> Flow:
    x = c.flow()
    order = list(c.attribute("perm") or range(len(x.shape))[::-1])
    batch = x.batch and x.batch._replace(axis=order.index(x.batch.axis))
    return c.result(moves.transpose(c.net, x.sample, order), batch)


@converts("Concat")
def concat(c: NodeContext) -> Flow:
    pieces = [x for x in c.operands if x is not None and 0 not in x.shape]
    batch, axis = c.common_batch(pieces), c.attribute("axis") % len(c.shape)
    if batch and batch.axis == axis:
        c.refuse_mixing(f"it joins along axis {axis}, which holds the batch.")
    return c.result(moves.join(c.net, [c.sample(x, batch) for x in pieces], axis), batch)


@converts("Split")
def split(c: NodeContext) -> list[Known]:
    x = c.flow()
    axis, shapes = c.axis(c.attribute("axis"), x), [c.shape_of(output) for output in range(len(c.types))]
    lengths = (c.dims(x.batch, shape)[axis] for shape in shapes if shape[axis])
    points = [0, *itertools.accumulate(lengths)]
    if points[-1] != x.dims[axis]:
        c.refuse(f"its pieces do not add up to the {x.dims[axis]} entries of axis {axis}.")
    pieces = iter(moves.split(c.net, x.sample, axis, points))
    return [c.result(next(pieces), x.batch, at) if shape[axis] else c.empty(at) for at, shape in enumerate(shapes)]


@converts("Expand", shapes=(1,))
def expand(c: NodeContext) -> Flow:
    x = c.known(0)
    batch = c.common_batch([x])
    return c.result(c.spread(x, batch, c.dims(batch)), batch)


@converts("Tile", shapes=(1,))
def tile(c: NodeContext) -> Flow:
    x = c.known(0)
    batch = c.common_batch([x])
    if batch and x.shape[batch.axis] not in (1, c.shape[batch.axis]):
        c.refuse_mixing(f"it repeats along axis {batch.axis}, which holds the batch.")
    return c.result(moves.repeat(c.net, c.sample(x, batch), c.dims(batch)), batch)


@converts("ConstantOfShape", shapes=(0,))
def constant_of_shape(c: NodeContext) -> Flow:
    batch, value = c.new_batch(), c.attribute("value")
    return c.result(c.net.filled(0.0 if value is None else float(value.numpy().item()), c.dims(batch)), batch)


@converts("Range", shapes=(1,), note="Of constants, or over the batch, as indices that keep each sample to itself.")
def count_samples(c: NodeContext) -> Flow:
    start, step = c.known(0), c.known(2)
    is_over_batch = c.types[0].shape == (c.batch_size,) and c.is_integer
    if not is_over_batch or not isinstance(start, Const) or not isinstance(step, Const):
        c.refuse("its length depends on the data or on the batch size, and LBANN's shapes are fixed.")
    first = start.array().astype(np.float64)
    return numbered(c.result(c.net.filled(first.item(), (1,)), Batch(0)), first, step.array().astype(np.float64))


@converts("DepthToSpace SpaceToDepth")
def shuffle_pixels(c: NodeContext) -> Flow:
    x = c.flow()
    for axis in (1, 2, 3):
        c.axis(axis, x)
    dims, order, _ = block_move(c.node.op_type, c.attribute, x.dims)
    if math.prod(dims) != x.sample.size:
        c.refuse(f"blocks of {c.attribute('blocksize')} do not fill {shape_text(x.shape)}.")
    return c.result(moves.transpose(c.net, x.sample.view(*dims), order), x.batch)
