"""Convolutions and pools as Gather, MatMul and ReduceSum, which runtimes have for more types."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxferry.graph.built_sizes import BuiltSize, as_operand, at_least
from onnxferry.graph.expressions import is_within
from onnxferry.graph.padding import Window, node_windows
from onnxferry.graph.schemas import stated_attributes
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.windows import window_places
from onnxferry.ops.definition import FormError


def convolution(b: Body, node: ir.Node, x: ir.Value, w: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    """Conv and ConvTranspose: each window becomes a row, and each group is one matrix product."""
    shape = [b.size(w, axis) for axis in range(b.rank(w))]
    if len(sizes := [size for size in shape if size]) < len(shape):
        raise FormError("the shape of its weights is not fixed.")
    groups, kernel, is_transposed = node.attributes.get_int("group", 1), sizes[2:], node.op_type == "ConvTranspose"
    axes, taps = len(kernel), math.prod(kernel)
    w = b.Reshape(w, [groups, sizes[0] // groups, sizes[1], taps])
    w = b.Transpose(w, perm=[0, 1, 3, 2] if is_transposed else [0, 2, 3, 1])
    reads, writes = (sizes[0] // groups, sizes[1]) if is_transposed else (sizes[1], sizes[0] // groups)
    windows = _windows(b, node, x, kernel)
    counts = [as_operand(window.size if is_transposed else window.count) for window in windows]
    x = _with_zeros(b, x, axes)
    for axis, window in reversed(list(enumerate(windows, 2))):
        x = b.Gather(
            x, _sources(b, window) if is_transposed else _within(b, window_places(b, window), window.size), axis=axis
        )
    # The axes are now the batch, the channels, and for each spatial one its windows and their elements.
    x = b.Reshape(x, b.ints(-1, groups, reads, *(size for pair in zip(counts, kernel, strict=True) for size in pair)))
    x = b.Transpose(x, perm=[1, 0, *range(3, 3 + 2 * axes, 2), 2, *range(4, 4 + 2 * axes, 2)])
    y = b.MatMul(b.Reshape(x, [groups, -1, reads * taps]), b.Reshape(w, [groups, reads * taps, writes]))
    y = b.Transpose(b.Reshape(y, b.ints(groups, -1, *counts, writes)), perm=[1, 0, axes + 2, *range(2, axes + 2)])
    y = b.Reshape(y, b.ints(-1, groups * writes, *counts))
    return y if bias is None else b.Add(y, b.Reshape(bias, [-1, *[1] * axes]))


def average_pool(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    windows = _windows(b, node, x, node.attributes.get_ints("kernel_shape", ()))
    y = _window_sums(b, x, windows)
    for axis, window in enumerate(windows):
        places, end = window_places(b, window), window.size
        if node.attributes.get_int("count_include_pad", 0):
            # What a window reaches beyond the padding, by `ceil_mode`, never counts.
            places, end = b.Add(places, as_operand(window.before)), window.size + window.before + window.after
        count = b.ReduceSum(b.cast(is_within(b, places, as_operand(end)), b.dtype(x)), axes=[1], keepdims=0)
        y = b.Div(y, b.Reshape(count, [-1, *[1] * (len(windows) - axis - 1)]))
    return y


def lp_pool(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    p, windows = node.attributes.get_int("p", 2), _windows(b, node, x, node.attributes.get_ints("kernel_shape", ()))
    return b.Pow(_window_sums(b, b.Pow(b.Abs(x), p), windows), 1 / p)


def _windows(b: Body, node: ir.Node, x: ir.Value, kernel: Sequence[int]) -> list[Window]:
    given = stated_attributes(node)
    sizes = [b.built_size(x, axis + 2) for axis in range(len(kernel))]
    return node_windows(given.get, sizes, kernel, transposed=node.op_type == "ConvTranspose", maximum=at_least)


def _window_sums(b: Body, x: ir.Value, windows: Sequence[Window]) -> ir.Value:
    x = _with_zeros(b, x, len(windows))
    for axis, window in enumerate(windows, 2):
        elements = b.Gather(x, _within(b, window_places(b, window), window.size), axis=axis)
        x = b.ReduceSum(elements, axes=[axis + 1], keepdims=0)
    return x


def _with_zeros(b: Body, x: ir.Value, axes: int) -> ir.Value:
    """One zero at the end of each spatial axis stands for all the padding."""
    return b.Pad(x, [*[0] * (axes + 4), *[1] * axes])


def _sources(b: Body, window: Window) -> ir.Value:
    """[outputs, kernel]: which input of a ConvTranspose each weight takes to each output."""
    outputs = b.Unsqueeze(b.count_to(as_operand(window.size)), axes=[1])
    starts = b.Sub(b.Add(outputs, as_operand(window.before)), window.offsets())
    on_stride = b.Equal(b.Mod(starts, window.stride), 0)
    return _within(b, b.Where(on_stride, b.Div(starts, window.stride), -1), window.count)


def _within(b: Body, places: ir.Value, size: BuiltSize | int) -> ir.Value:
    """Those outside the axis point at the zero after it."""
    return b.Where(is_within(b, places, as_operand(size)), places, as_operand(size))
