"""Layers that multiply by a matrix or scale by learned weights."""

import math

import onnx_ir as ir

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.model.schema import Empty
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.layers import reader_sizes
from onnxferry.lbann.to_onnx.registry import converts

# ONNX orders a GRU's gates update, reset, new; LBANN orders them reset, update, new.
_GATE_ORDER = [1, 0, 2]


@converts("fully_connected", has_weights=True, hint="size")
def fully_connected(c: LayerContext, params: messages.FullyConnected, x: ir.Value) -> ir.Value:
    dims = c.output_dims([] if c.layer.hint else [reader_sizes.neuron_count(c, params)])
    flat, size = c.flat(x), math.prod(dims)
    linearity = _linearity(c, c.dims(x), dims, params.transpose, inputs_first=params.transpose)
    bias = [c.parameter("_bias_weights", [size], rows=dims)] if params.has_bias else []
    return c.reshape(c.shaped(c.main("Gemm", flat, linearity, *bias, transB=int(not params.transpose)), [size]), dims)


@converts("channelwise_fully_connected", has_weights=True, hint="size")
def channelwise_fully_connected(c: LayerContext, params: messages.ChannelwiseFullyConnected, x: ir.Value) -> ir.Value:
    channels, *source = c.dims(x)
    target = c.output_dims([channels, *params.output_channel_dims])[1:]
    c.expect(bool(source and target), "an input and an output of at least two dimensions")
    linearity = _linearity(c, tuple(source), target, bool(params.transpose), inputs_first=True)
    rows = c.reshape(x, [channels, math.prod(source)])
    y = c.main("MatMul", rows, linearity)
    if params.bias is not False:
        y = c.Add(y, c.parameter("_bias_weights", [math.prod(target)], rows=target))
    return c.reshape(c.shaped(y, [channels, math.prod(target)]), [channels, *target])


@converts("matmul", parents=2)
def matmul(c: LayerContext, params: messages.MatMul, a: ir.Value, b: ir.Value) -> ir.Value:
    c.expect(
        len(c.dims(a)) in (2, 3) and c.dims(a)[:-2] == c.dims(b)[:-2] and len(c.dims(b)) > 1, "matrices, or stacks"
    )
    left, right = _transposed_if(c, a, params.transpose_a), _transposed_if(c, b, params.transpose_b)
    c.expect(c.dims(left)[-1] == c.dims(right)[-2], "matrices whose inner sizes agree")
    return c.shaped(c.MatMul(left, right), [*c.dims(left)[:-1], c.dims(right)[-1]])


@converts("channelwise_scale_bias", "entrywise_scale_bias", has_weights=True)
def scale_bias(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    if c.layer.kind == "channelwise_scale_bias" and c.layer.hint:
        # The channels are those of the output, which a hint layer shapes.
        x = c.like_hint(x)
    dims = c.dims(x)
    rows = dims if c.layer.kind == "entrywise_scale_bias" else dims[:1]
    both = c.parameter("_weights", [2, *rows, *[1] * (len(dims) - len(rows))], rows=rows)
    return c.shaped(c.Add(c.Mul(x, c.Gather(both, [0])), c.Gather(both, [1])), dims)


@converts("weights_layer", parents=0, has_weights=True, hint="size")
def weights_layer(c: LayerContext, params: messages.DimsMessage) -> ir.Value:
    dims = c.output_dims(params.dims)
    return c.for_each_sample(c.parameter("_weights", dims), dims)


@converts("rowwise_weights_norms", parents=0, has_weights=True)
def rowwise_weights_norms(c: LayerContext, params: Empty) -> ir.Value:
    owner = next((known for known in c.parameters if (known.names[0],) == c.layer.weights), None)
    if owner is None:
        c.refuse("it needs exactly one weights object, which another layer uses and so gives a shape.")
    matrix = c.parameter("_weights", [owner.height, owner.width], rows=owner.rows, column_major=False)
    norms = c.Sqrt(c.ReduceSum(c.Mul(matrix, matrix), [1]))
    return c.for_each_sample(c.Reshape(norms, list(owner.rows)), owner.rows)


@converts("gru", parents=2, has_weights=True, compared=False)
def gru(c: LayerContext, params: messages.Gru, x: ir.Value, start: ir.Value) -> ir.Value:
    hidden, cells = params.hidden_size, 1 if params.num_layers is None else params.num_layers
    steps, width = c.dims(x)[0], c.size(x) // c.dims(x)[0]
    c.expect(cells > 0 and c.size(start) == cells * hidden, f"a second parent of shape [{cells}, {hidden}]")
    # ONNX's GRU wants the batch in the second dimension.
    sequence = c.Transpose(c.reshape(x, [steps, width]), perm=[1, 0, 2])
    starts = c.Transpose(c.reshape(start, [cells, hidden]), perm=[1, 0, 2])
    for cell in range(cells):
        input_matrix = _gates(c, "ih_matrix", cell, hidden, hidden if cell else width)
        hidden_matrix = _gates(c, "hh_matrix", cell, hidden, hidden)
        biases = c.Concat(_gates(c, "ih_bias", cell, hidden), _gates(c, "hh_bias", cell, hidden), axis=1)
        operands = sequence, input_matrix, hidden_matrix, biases, None, c.Gather(starts, [cell])
        sequence = c.Squeeze(c.main("GRU", *operands, hidden_size=hidden, linear_before_reset=1), [1])
    return c.shaped(c.Transpose(sequence, perm=[1, 0, 2]), [steps, hidden])


def _gates(c: LayerContext, name: str, cell: int, hidden: int, *columns: int) -> ir.Value:
    # 0.101 had one cell, and no number in its names.
    suffixes = [f"_{name}_l{cell}", *([f"_{name}"] if cell == 0 else [])]
    weights = c.parameter(suffixes, [3 * hidden, *columns], rows=(3 * hidden,), column_major=False)
    return c.Reshape(c.Gather(c.Reshape(weights, [3, -1]), _GATE_ORDER), [1, 3 * hidden, *columns])


def _linearity(c: LayerContext, source: Dims, target: Dims, transpose: bool, *, inputs_first: bool) -> ir.Value:
    """LBANN's matrix has a row for each output, or with `transpose` for each input. It is stored as the op reads it."""
    sizes = [math.prod(source), math.prod(target)]
    shape, rows = sizes if inputs_first else sizes[::-1], source if transpose else target
    return c.parameter("_linearity_weights", shape, rows=rows, column_major=inputs_first != transpose)


def _transposed_if(c: LayerContext, x: ir.Value, transpose: bool) -> ir.Value:
    if not transpose:
        return x
    *stack, height, width = c.dims(x)
    last = len(stack) + 2
    return c.shaped(c.Transpose(x, perm=[*range(last - 1), last, last - 1]), [*stack, width, height])
