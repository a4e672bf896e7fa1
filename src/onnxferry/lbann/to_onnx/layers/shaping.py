"""Layers that rearrange, cut, join or repeat entries."""

import itertools
import math

import onnx_ir as ir

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.network import with_size
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.layers import reader_sizes
from onnxferry.lbann.to_onnx.registry import converts


@converts("input", parents=0, note="A graph input with a symbolic batch.")
def graph_input(c: LayerContext, params: messages.InputLayer) -> ir.Value:
    raise AssertionError("input layers have no nodes, and are made by the translation itself")


@converts("constant", parents=0, hint="size")
def constant(c: LayerContext, params: messages.Constant) -> ir.Value:
    return c.for_each_sample(params.value, c.output_dims(params.num_neurons))


@converts("reshape", hint="size")
def reshape(c: LayerContext, params: messages.Reshape, x: ir.Value) -> ir.Value:
    if c.layer.hint:
        dims = list(c.output_dims(()))
    else:
        declared = [reader_sizes.sample_size(c)] if c.layer.sized_by_reader else params.dims or c.dims(x)
        # The first size below 1 is worked out, and any later one is 1.
        dims = [max(size, 1) for size in declared]
        if min(declared) < 1:
            dims[next(index for index, size in enumerate(declared) if size < 1)] = c.size(x) // math.prod(dims)
    c.expect(math.prod(dims) == c.size(x), f"an input that fills the shape {list(params.dims or dims)}")
    return c.shaped(c.Reshape(x, [0, *c.valid_dims(dims)]), dims)


@converts("concatenation", parents=None)
def concatenation(c: LayerContext, params: messages.Concatenation, *operands: ir.Value) -> ir.Value:
    axis, all_dims = params.axis, [c.dims(x) for x in operands]
    c.expect(all(0 <= axis < len(dims) for dims in all_dims), f"parents that have an axis {axis}")
    c.expect(len({with_size(dims, axis, 0) for dims in all_dims}) == 1, f"parents that differ on axis {axis} alone")
    joined = with_size(all_dims[0], axis, sum(dims[axis] for dims in all_dims))
    return c.shaped(c.Concat(*operands, axis=axis + 1), joined)


@converts("slice", note="Child k reads output k.")
def slice_layer(c: LayerContext, params: messages.SliceLayer, x: ir.Value) -> list[ir.Value]:
    dims, axis, points = c.dims(x), params.axis, reader_sizes.slice_points(c, params)
    c.expect(0 <= axis < len(dims), f"an input that has an axis {axis}")
    if len(points) <= c.layer.output_count:
        c.mismatch(f"{c.layer.output_count} pieces need {c.layer.output_count + 1} slice points, not {len(points)}.")
    if list(points) != sorted(points) or points[0] < 0:
        c.mismatch(f"its slice points {list(points)} must rise from 0 or above.")
    c.expect(points[-1] <= dims[axis], f"at least {points[-1]} entries on axis {axis}")
    pieces = itertools.pairwise(points[: c.layer.output_count + 1])
    return [c.shaped(c.Slice(x, [a], [b], [axis + 1]), with_size(dims, axis, b - a)) for a, b in pieces]


@converts("permute", compared=False)
def permute(c: LayerContext, params: messages.Permute, x: ir.Value) -> ir.Value:
    dims = c.dims(x)
    c.expect(sorted(params.axes) == list(range(len(dims))), f"an input whose axes are {sorted(params.axes)}")
    moved = c.Transpose(x, perm=[0, *(axis + 1 for axis in params.axes)])
    return c.shaped(moved, [dims[axis] for axis in params.axes])


@converts("tessellate", hint="size")
def tessellate(c: LayerContext, params: messages.DimsMessage, x: ir.Value) -> ir.Value:
    source, dims = c.dims(x), c.output_dims(params.dims or c.dims(x))
    c.expect(len(source) == len(dims), f"an input with as many dimensions as {list(dims)}")
    pairs = list(zip(source, dims, strict=True))
    if all(have in (1, want) for have, want in pairs):
        return c.shaped(c.Expand(x, [1, *dims]), dims)
    tiled = c.main("Tile", x, [1, *(-(-want // have) for have, want in pairs)])
    if any(want % have for have, want in pairs):
        tiled = c.Slice(tiled, [0] * len(dims), list(dims), list(range(1, len(dims) + 1)))
    return c.shaped(tiled, dims)
