"""Col2Im, GridSample and Resize as gathers and sums. Sizes may be dynamic.

None uses a matrix product, which a GPU may round to 10 bits, and which would spread a NaN along a whole axis.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import dims, fixed_sizes
from onnxferry.graph.built_sizes import BuiltSize
from onnxferry.graph.expressions import blend, clamped, cubic_weight, followed_by, is_within
from onnxferry.graph.op_attributes import resizes_by_sizes
from onnxferry.graph.padding import node_windows
from onnxferry.graph.schemas import stated_attributes
from onnxferry.ops.body import Body
from onnxferry.targets.tensorrt_limits import interpolates_outer_axes

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners")


def col2im(b: Body, node: ir.Node, x: ir.Value, image: ir.Value, block: ir.Value) -> ir.Value:
    """Along each axis in turn, a pixel sums what the blocks that cover it hold for it."""
    rank, given = b.size(image, 0) or 0, stated_attributes(node)
    sizes, kernel = ([b.Gather(shape, [axis]) for axis in range(rank)] for shape in (image, block))
    windows = node_windows(given.get, *([BuiltSize(b.op, size) for size in each] for each in (sizes, kernel)))
    counts = [window.count.value for window in windows]
    outer = b.dim(x, 0), functools.reduce(b.Div, kernel, b.dim(x, 1))
    y = b.Reshape(b.precise(x), b.ints(*outer, *kernel, *counts))
    y = b.Transpose(y, perm=[0, 1, *(2 + axis + half for axis in range(rank) for half in (0, rank))])
    y = b.Reshape(y, b.ints(*outer, *map(b.Mul, kernel, counts)))
    for axis, window in enumerate(windows):
        stride, dilation = window.stride, window.dilation
        pixels = b.Add(b.Unsqueeze(b.count_to(sizes[axis]), axes=[1]), window.before)
        blocks = b.Sub(b.Div(pixels, stride), b.count_to(((window.reach + (stride - 1)) // stride).value))
        offsets = b.Sub(pixels, b.Mul(blocks, stride))
        places = b.Div(offsets, dilation)
        is_hit = b.And(b.Equal(b.Mul(places, dilation), offsets), b.Less(places, kernel[axis]))
        is_hit = b.And(is_hit, is_within(b, blocks, counts[axis]))
        parts = b.Gather(y, b.Where(is_hit, b.Add(b.Mul(places, counts[axis]), blocks), 0), axis=2 + axis)
        y = b.ReduceSum(b.Where(followed_by(b, is_hit, rank - 1 - axis), parts, 0), axes=[3 + axis], keepdims=0)
    return b.cast(y, b.dtype(x))


def has_known_axes(node: ir.Node) -> bool:
    return bool(fixed_sizes(dims(node.inputs[1])))


def grid_sample(b: Body, node: ir.Node, x: ir.Value, grid: ir.Value) -> ir.Value:
    """Each corner around a place is one gather from the flattened image."""
    rank, image = b.rank(x) - 2, b.precise(x)
    outer = b.dim(x, 0), b.dim(x, 1)
    places = b.Reshape(b.cast(grid, b.dtype(image)), [0, 1, -1, rank])
    image = b.Reshape(image, [0, 0, -1])
    sizes = [b.dim(x, 2 + axis) for axis in range(rank)]
    # The grid names the axes from last to first.
    taps = [_taps(b, node, b.Gather(places, np.int64(rank - 1 - axis), axis=3), sizes[axis]) for axis in range(rank)]
    terms = []
    for corner in itertools.product(*taps):
        pixels, weights, are_inside = zip(*corner, strict=True)
        index = pixels[0]
        for pixel, size in zip(pixels[1:], sizes[1:], strict=True):
            index = b.Add(b.Mul(index, size), pixel)
        read = b.GatherElements(image, b.Expand(index, b.ints(*outer, 1)), axis=2)
        terms.append(b.Where(functools.reduce(b.And, are_inside), b.Mul(read, functools.reduce(b.Mul, weights)), 0.0))
    shape = b.ints(*outer, b.Slice(b.Shape(grid), [1], [-1]))
    return b.cast(b.Reshape(functools.reduce(b.Add, terms), shape), b.dtype(x))


def samples_volume(node: ir.Node) -> bool:
    """Or a line: runtimes have kernels for images."""
    is_cubic = "cubic" in node.attributes.get_string("mode", "")
    return _has_floats(node) and len(dims(node.inputs[0]) or ()) not in (0, 4) and not is_cubic


def _taps(b: Body, node: ir.Node, unit: ir.Value, size: ir.Value) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
    """The pixels that a place from -1 to 1 reads along one axis, each with its weight and whether it exists."""
    aligns, padding = node.attributes.get_int("align_corners", 0), node.attributes.get_string("padding_mode", "zeros")
    is_nearest, length = node.attributes.get_string("mode") == "nearest", b.cast(size, b.dtype(unit))
    last, unit = b.Sub(length, 1.0), b.Add(unit, 1.0)
    place = b.Mul(b.Div(unit, 2.0), last) if aligns else b.Div(b.Sub(b.Mul(unit, length), 1.0), 2.0)
    place = b.Round(place) if is_nearest else place
    if padding == "reflection":
        low, span = (0.0, b.Max(last, 1.0)) if aligns else (-0.5, length)
        distance, period = b.Abs(b.Sub(place, low)), b.Mul(span, 2.0)
        distance = b.Sub(distance, b.Mul(b.Floor(b.Div(distance, period)), period))
        place = b.Add(b.Min(distance, b.Sub(period, distance)), low)
    place = place if padding == "zeros" else b.Min(b.Max(place, 0.0), last)
    before = b.Floor(place)
    part = b.Sub(place, before)
    found = [(before, b.Sub(1.0, part)), (b.Add(before, 1.0), part)][: 1 if is_nearest else 2]
    return [(clamped(b, b.cast(pixel, _INT64), size), weight, is_within(b, pixel, length)) for pixel, weight in found]


def resize(
    b: Body,
    node: ir.Node,
    x: ir.Value,
    roi: ir.Value | None = None,
    scales: ir.Value | None = None,
    sizes: ir.Value | None = None,
) -> ir.Value:
    """Along each axis in turn, a pixel is the weighted mean of those that its filter reaches."""
    rank, y = b.rank(x), b.precise(x)
    axes = [axis % rank for axis in node.attributes.get_ints("axes", range(rank))]
    policy, given = node.attributes.get_string("keep_aspect_ratio_policy", "stretch"), b.value(scales)
    lengths = b.cast(b.Gather(b.Shape(x), axes), _FLOAT)
    if sizes is None or not resizes_by_sizes(node):
        assert scales is not None
        sizes = b.cast(b.Floor(b.Mul(lengths, scales)), _INT64)
        changing = [place for place in range(len(axes)) if given is None or given[place] != 1]
    else:
        scales = b.Div(b.cast(sizes, _FLOAT), lengths)
        before, after = dims(x) or (), dims(node.outputs[0]) or [None] * rank
        changing = [place for place, axis in enumerate(axes) if before[axis] is None or before[axis] != after[axis]]
        if policy != "stretch":
            each = (b.Gather(scales, [place]) for place in range(len(axes)))
            scales = b.Expand(functools.reduce(b.Min if policy == "not_larger" else b.Max, each), [len(axes)])
            sizes, changing = b.cast(b.Floor(b.Add(b.Mul(lengths, scales), 0.5)), _INT64), list(range(len(axes)))
    for place in changing:
        axis = axes[place]
        pixels, weights = _filter(b, node, b.dim(x, axis), b.Gather(sizes, [place]), b.Gather(scales, [place]))
        y = blend(b, y, axis, rank, pixels, b.cast(weights, b.dtype(y)))
    return b.cast(y, b.dtype(x))


def has_rare_filter(node: ir.Node) -> bool:
    """Whether a Resize interpolates in a way that runtimes often lack, and that `resize` has."""
    get = node.attributes.get_string
    coordinates = get("coordinate_transformation_mode", "half_pixel")
    if get("mode", "nearest") == "nearest" or coordinates not in _COORDINATES or not _has_floats(node):
        return False
    is_rare = node.attributes.get_int("antialias", 0) or get("keep_aspect_ratio_policy", "stretch") != "stretch"
    is_rare = is_rare or coordinates == "half_pixel_symmetric" or interpolates_outer_axes(node)
    return bool(is_rare and dims(node.inputs[0]))


def _filter(b: Body, node: ir.Node, size: ir.Value, new_size: ir.Value, scale: ir.Value) -> Sequence[ir.Value]:
    """A row of pixels for each new one, and their weights."""
    is_cubic, length = node.attributes.get_string("mode") == "cubic", b.cast(size, _FLOAT)
    places = b.Unsqueeze(_origins(b, node, length, new_size, scale), axes=[1])
    squeeze = b.Min(scale, 1.0) if node.attributes.get_int("antialias", 0) else b.constant([1], _FLOAT)
    reach = b.cast(b.Ceil(b.Div(2.0 if is_cubic else 1.0, squeeze)), _INT64)
    steps = b.Sub(b.count_to(b.Mul(reach, 2)), b.Sub(reach, 1))
    pixels = b.Add(b.cast(b.Floor(places), _INT64), steps)
    gaps = b.Abs(b.Mul(b.Sub(b.cast(pixels, _FLOAT), places), squeeze))
    if is_cubic:
        weights = cubic_weight(b, gaps, node.attributes.get_float("cubic_coeff_a", -0.75))
    else:
        weights = b.Max(b.Sub(1.0, gaps), 0.0)
    if node.attributes.get_int("exclude_outside", 0):
        weights = b.Where(is_within(b, pixels, size), weights, 0.0)
    return clamped(b, pixels, size), b.Div(weights, b.ReduceSum(weights, axes=[1]))


def _origins(b: Body, node: ir.Node, length: ir.Value, new_size: ir.Value, scale: ir.Value) -> ir.Value:
    """Where each new pixel lies among the old."""
    mode = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    pixels, new_length = b.cast(b.count_to(new_size), _FLOAT), b.cast(new_size, _FLOAT)
    if mode == "asymmetric":
        return b.Div(pixels, scale)
    if mode == "align_corners":
        return b.Div(b.Mul(pixels, b.Sub(length, 1.0)), b.Max(b.Sub(new_length, 1.0), 1.0))
    centres = b.Div(b.Add(pixels, 0.5), scale)
    if mode == "half_pixel_symmetric":
        centres = b.Add(b.Mul(b.Div(length, 2.0), b.Sub(1.0, b.Div(new_length, b.Mul(scale, length)))), centres)
    places = b.Sub(centres, 0.5)
    return b.Where(b.Greater(new_size, 1), places, 0.0) if mode == "pytorch_half_pixel" else places


def _has_floats(node: ir.Node) -> bool:
    return (dtype := node.outputs[0].dtype) is not None and dtype.is_floating_point()
