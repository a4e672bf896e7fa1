"""Layers that take indices. LBANN rounds an index down, and gives zeros for one out of range."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import is_within
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.permutations import transposed
from onnxferry.lbann.to_onnx.registry import converts


@converts("embedding", has_weights=True)
@converts("dist_embedding", has_weights=True, compared=False)
def embedding(c: LayerContext, params: messages.Embedding | messages.DistEmbedding, x: ir.Value) -> ir.Value:
    count, width = params.num_embeddings, params.embedding_dim
    trains_itself = isinstance(params, messages.DistEmbedding) and params.sparse_sgd
    table = c.parameter("_weights", [count, width], rows=(width,), changes_without_optimizer=trains_itself)
    index, valid = _indices(c, x, count)
    return c.shaped(c.Where(c.Unsqueeze(valid, [-1]), c.main("Gather", table, index), 0.0), [*c.dims(x), width])


@converts("one_hot", hint="size")
def one_hot(c: LayerContext, params: messages.OneHot, x: ir.Value) -> ir.Value:
    c.expect(c.size(x) == 1, "a single number")
    dims = c.output_dims([params.size])
    index, valid = _indices(c, c.flat(x), math.prod(dims))
    hot = c.as_number(c.And(c.main("Equal", index, c.positions(math.prod(dims))), valid))
    return c.reshape(c.shaped(hot, [math.prod(dims)]), dims)


@converts("gather", parents=2, note="A Transpose, where fixed indices permute axes.")
def gather(c: LayerContext, params: messages.Gather, x: ir.Value, indices: ir.Value) -> ir.Value:
    axis = _axis(c, params.axis, x, indices)
    if (moved := transposed(c, x)) is not None:
        return moved
    dims = [c.size(indices) if at == axis else size for at, size in enumerate(c.dims(x))]
    index, valid = _spread_indices(c, indices, c.dims(x)[axis], axis, dims)
    return c.shaped(c.Where(valid, c.main("GatherElements", x, index, axis=axis + 1), 0.0), dims)


@converts("scatter", parents=2, hint="size", note="Adds entries that share an index.")
def scatter(c: LayerContext, params: messages.Scatter, x: ir.Value, indices: ir.Value) -> ir.Value:
    axis, source, dims = _axis(c, params.axis, x, indices), c.dims(x), c.output_dims(params.dims)
    fits = len(source) == len(dims) and all(at == axis or n == dims[at] for at, n in enumerate(source))
    c.expect(fits and source[axis] == c.size(indices), f"values that fit {list(dims)}, with an index for each")
    index, valid = _spread_indices(c, indices, dims[axis], axis, list(source))
    zeros, values = c.for_each_sample(0.0, dims), c.Where(valid, x, 0.0)
    if c.dtype == ir.DataType.FLOAT16:
        # ONNX Runtime cannot add half-precision numbers in this op.
        zeros, values = c.cast(zeros, ir.DataType.FLOAT), c.cast(values, ir.DataType.FLOAT)
    return c.shaped(c.as_number(c.main("ScatterElements", zeros, index, values, axis=axis + 1, reduction="add")), dims)


@converts(
    "crop", parents=2, hint="size", note="A position outside 0 to 1, which stops LBANN, counts as the nearer end."
)
def crop(c: LayerContext, params: messages.Crop, x: ir.Value, position: ir.Value) -> ir.Value:
    source, dims = c.dims(x), c.output_dims(params.dims)
    fits = len(source) == len(dims) and all(want <= have for have, want in zip(source, dims, strict=True))
    c.expect(fits and c.dims(position) == (len(dims),), f"an input that holds {list(dims)}, and a position in it")
    choices = np.subtract(source, dims) + 1
    offsets = c.cast(c.Floor(c.Mul(position, c.number(choices))), ir.DataType.INT64)
    offsets = c.Max(c.Min(offsets, (choices - 1).tolist()), 0)
    strides = [math.prod(source[axis + 1 :]) for axis in range(len(source))]
    index = c.Reshape(c.ReduceSum(c.Mul(offsets, strides), [1]), [0, *[1] * len(dims)])
    for axis, (size, stride) in enumerate(zip(dims, strides, strict=True)):
        index = c.Add(index, c.Reshape(c.Mul(c.positions(size), stride), [size, *[1] * (len(dims) - axis - 1)]))
    picked = c.main("GatherElements", c.flat(x), c.Reshape(index, [0, math.prod(dims)]), axis=1)
    return c.reshape(c.shaped(picked, [math.prod(dims)]), dims)


def _indices(c: LayerContext, x: ir.Value, count: int) -> tuple[ir.Value, ir.Value]:
    """Safe int64 indices, and whether each was in range."""
    wide = c.cast(x, ir.DataType.FLOAT) if c.dtype == ir.DataType.FLOAT16 else x
    end = float(count)
    if wide.dtype == ir.DataType.FLOAT and int(np.float32(count)) < count:
        end = float(np.nextafter(np.float32(count), np.float32(np.inf)))
    valid = is_within(c, wide, end)
    return c.cast(c.Where(valid, wide, 0.0), ir.DataType.INT64), valid


def _spread_indices(
    c: LayerContext, indices: ir.Value, count: int, axis: int, dims: list[int]
) -> tuple[ir.Value, ir.Value]:
    """Indices along one axis, repeated along the other to fill `dims`."""
    index, valid = _indices(c, c.reshape(indices, [n if at == axis else 1 for at, n in enumerate(dims)]), count)
    return (c.Expand(index, [1, *dims]) if len(dims) > 1 else index), valid


def _axis(c: LayerContext, axis: int | None, x: ir.Value, indices: ir.Value) -> int:
    if c.layer.uses_distconv and len(c.dims(x)) == 3:
        fits = c.dims(x)[2] == 1 and c.dims(indices)[1:] == (1, 1)
        c.expect(fits, "with Distconv, values of the shape [rows, columns, 1] and indices of [count, 1, 1]")
        if axis != 0:
            c.refuse("with Distconv it needs an axis of 0.")
        return 0
    c.expect(len(c.dims(x)) <= 2 and len(c.dims(indices)) == 1, "1-D or 2-D values and 1-D indices")
    if len(c.dims(x)) == 1:
        return 0
    if axis not in (0, 1):
        c.refuse("with 2-D values it needs an axis of 0 or 1.")
    return axis
