"""Sums, statistics and rankings within a sample."""

import onnx_ir as ir

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.schema import Empty
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.registry import converts

_MULTIDIM_OPS = {
    **dict.fromkeys(["", "sum", "add"], "ReduceSum"),
    **dict.fromkeys(["product", "mul"], "ReduceProd"),
    **dict.fromkeys(["max", "maximum"], "ReduceMax"),
    **dict.fromkeys(["min", "minimum"], "ReduceMin"),
}


def sum_of(c: LayerContext, x: ir.Value) -> ir.Value:
    return c.shaped(c.ReduceSum(c.flat(x), [1]), [1])


def mean_of(c: LayerContext, x: ir.Value) -> ir.Value:
    return c.shaped(c.ReduceMean(c.flat(x), axes=[1]), [1])


def top_k_indices(c: LayerContext, x: ir.Value, k: int) -> ir.Value:
    """Of equal entries the first wins, in ONNX as in LBANN."""
    return c.node("TopK", [c.flat(x), [min(k, c.size(x))]], {"axis": 1}, outputs=2).outputs[1]


@converts("reduction")
def reduction(c: LayerContext, params: messages.Reduction, x: ir.Value) -> ir.Value:
    if params.mode not in ("", "sum", "mean", "average"):
        c.refuse(f"mode must be sum, mean or average, not {params.mode!r}.")
    return sum_of(c, x) if params.mode in ("", "sum") else mean_of(c, x)


@converts("multidim_reduction", compared=False)
def multidim_reduction(c: LayerContext, params: messages.MultidimReduction, x: ir.Value) -> ir.Value:
    dims, axes = c.dims(x), sorted(set(params.axes))
    if params.mode not in _MULTIDIM_OPS:
        c.refuse(f"mode must be sum, product, max or min, not {params.mode!r}.")
    c.expect(all(0 <= axis < len(dims) for axis in axes), f"an input that has the axes {axes}")
    if not axes:
        return x
    op_type, onnx_axes = _MULTIDIM_OPS[params.mode], [axis + 1 for axis in axes]
    kept = c.valid_dims([size for axis, size in enumerate(dims) if axis not in axes])
    if op_type == "ReduceSum":
        return c.shaped(c.ReduceSum(x, onnx_axes, keepdims=0), kept)
    return c.shaped(c.op(op_type, x, axes=onnx_axes, keepdims=0), kept)


@converts("channelwise_mean")
def channelwise_mean(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    channels, *rest = c.dims(x)
    return c.shaped(c.ReduceMean(x, axes=list(range(2, len(rest) + 2)), keepdims=0), [channels]) if rest else x


@converts("variance")
@converts("covariance", parents=2, same_shapes=True)
def covariance(c: LayerContext, params: messages.Variance, *operands: ir.Value) -> ir.Value:
    size = c.size(operands[0])
    c.expect(size > 1 or params.biased, "more than one entry")
    centred = [c.Sub(flat, mean_of(c, flat)) for flat in map(c.flat, operands)]
    mean = mean_of(c, c.shaped(c.Mul(centred[0], centred[-1]), [size]))
    return mean if params.biased else c.shaped(c.Mul(mean, size / (size - 1)), [1])


@converts("argmax", "argmin")
def arg_extreme(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    c.expect(len(c.dims(x)) == 1, "a 1-D input")
    return c.shaped(c.as_number(c.main("ArgMax" if c.layer.kind == "argmax" else "ArgMin", x, axis=1)), [1])


@converts("sort")
def sort(c: LayerContext, params: messages.Sort, x: ir.Value) -> ir.Value:
    c.main_node = c.node("TopK", [c.flat(x), [c.size(x)]], {"axis": 1, "largest": int(params.descending)}, outputs=2)
    return c.reshape(c.shaped(c.main_node.outputs[0], [c.size(x)]), c.dims(x))


@converts("in_top_k")
def in_top_k(c: LayerContext, params: messages.TopK, x: ir.Value) -> ir.Value:
    if params.k < 1:
        return c.for_each_sample(0.0, c.dims(x))
    zeros, ones = c.for_each_sample(0.0, [c.size(x)]), c.for_each_sample(1.0, [min(params.k, c.size(x))])
    marked = c.main("ScatterElements", zeros, top_k_indices(c, x, params.k), ones, axis=1)
    return c.reshape(c.shaped(marked, [c.size(x)]), c.dims(x))


@converts("dft_abs", note="One transform for each channel, over all other dimensions.")
def dft_abs(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    rank = len(c.dims(x))
    c.expect(2 <= rank <= 4, "a channel dimension and one to three more")
    spectrum = c.Unsqueeze(x, [-1])
    for axis in range(2, rank + 1):
        spectrum = c.main("DFT", spectrum, axis=axis)
    return c.Sqrt(c.ReduceSum(c.Mul(spectrum, spectrum), [-1], keepdims=0))
