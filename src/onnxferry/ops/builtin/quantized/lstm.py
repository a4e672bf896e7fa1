"""DynamicQuantizeLSTM."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.errors import UnsupportedError
from onnxferry.graph.expressions import reversed_along
from onnxferry.graph.recurrent import RecurrentDirection, lstm_step, read_directions
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import ramp
from onnxferry.ops.builtin.fused.activations import activation_function, build_activation
from onnxferry.ops.builtin.quantized.arithmetic import BYTES, FLOAT, INT64, scattered
from onnxferry.ops.builtin.quantized.integer_matmul import (
    SATURATION,
    build_float_product,
    dynamically_quantized,
    float_product,
)
from onnxferry.ops.definition import Attribute, Example, FormError, Input, Node, Op, Output, TensorInfo

_ACTIVATIONS = ("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus", "HardSigmoid", "LeakyRelu", "Elu")
_Activations = list[tuple[str, list[float]]]
_STATE = "[directions, batch, hidden]."
_WEIGHT_PARAMETERS: list[Array] = [np.array([0.011], np.float32), np.array([0], np.int8)]

LSTM = Op(
    "com.microsoft",
    "DynamicQuantizeLSTM",
    doc="""An LSTM with 8-bit weights, which quantizes its input once and its hidden state at each step.

    The body is a Loop. The hidden state is quantized over the whole batch, as ONNX Runtime does on one thread. On
    several threads ONNX Runtime quantizes each thread's part of the batch by itself, and so gives other results.
    Where a state lies on the middle of two steps, the last bits of a runtime's tanh decide which step it takes."""
    + SATURATION,
    inputs=[
        Input("X", "float", "[sequence, batch, features]."),
        Input("W", "T", "[directions, features, 4 * hidden], for the input, output, forget and cell gates."),
        Input("R", "T", "[directions, hidden, 4 * hidden]."),
        Input("B", "float", "[directions, 8 * hidden]: the biases of W, then those of R.", optional=True),
        Input(
            "sequence_lens", "int32", "[batch]. Past a sequence's length, Y is 0. It needs that output.", optional=True
        ),
        Input("initial_h", "float", f"{_STATE} 0 if absent.", optional=True),
        Input("initial_c", "float", f"{_STATE} 0 if absent.", optional=True),
        Input("P", "float", "[directions, 3 * hidden]: the peepholes.", optional=True),
        Input("W_scale", "float", "[directions] or [directions, 4 * hidden]."),
        Input("W_zero_point", "T", "Shaped as `W_scale`."),
        Input("R_scale", "float", "[directions] or [directions, 4 * hidden]."),
        Input("R_zero_point", "T", "Shaped as `R_scale`."),
    ],
    outputs=[
        Output("Y", "float", "[sequence, directions, batch, hidden].", optional=True),
        Output("Y_h", "float", _STATE, optional=True),
        Output("Y_c", "float", _STATE, optional=True),
    ],
    types={"T": BYTES},
    attributes=[
        Attribute("hidden_size", int, required=True),
        Attribute("direction", str, "forward", "forward, reverse or bidirectional."),
        Attribute("activations", list[str], doc=f"As in LSTM, of {', '.join(_ACTIVATIONS)}."),
        Attribute("activation_alpha", list[float], doc="As in LSTM."),
        Attribute("activation_beta", list[float], doc="As in LSTM."),
        Attribute("clip", float, doc="A limit on the magnitude of each gate before its activation."),
        Attribute("input_forget", int, 0, "1 makes the forget gate one minus the input gate."),
    ],
    examples=[
        Example(
            [
                ramp(3, 1, 4),
                *(scattered(np.int8, 1, rows, 8, low=-64, high=63) for rows in (4, 2)),
                ramp(1, 16),
                *(None, None, None, None),
                *_WEIGHT_PARAMETERS * 2,
            ],
            {"hidden_size": 2},
            outputs=3,
        )
    ],
)


def _directions(node: Node, lengths: object) -> list[RecurrentDirection]:
    if lengths is not None and not node.wants(0):
        node.refuse("sequence_lens", "without the output Y, ONNX Runtime rounds its states otherwise. Give Y a name")
    try:
        directions = read_directions("LSTM", node.__getitem__)
    except UnsupportedError as error:
        raise FormError(str(error)) from error
    is_known = all(name in _ACTIVATIONS for direction in directions for name, _ in direction.activations)
    if not is_known or len(node["activations"] or ()) > 3 * len(directions):
        node.refuse("activations", f"it must be three for each direction, of {', '.join(_ACTIVATIONS)}")
    return directions


@LSTM.shapes
def _shapes(node: Node, x: TensorInfo, *others: TensorInfo) -> list[TensorInfo]:
    state = [2 if node["direction"] == "bidirectional" else 1, x.dim(1), node["hidden_size"]]
    return [TensorInfo(FLOAT, shape) for shape in ([x.dim(0), *state], state, state)]


@LSTM.kernel
def _kernel(node: Node, x: Array, *inputs: Array) -> list[Array]:
    size = node["hidden_size"]

    def product(real: Array, weights: Array, scale: Array, zero: Array) -> Array:
        whole, whole_scale, whole_zero = dynamically_quantized(real)
        return float_product(whole, weights, whole_scale, scale, whole_zero, zero, None)

    lengths = np.full(x.shape[1], len(x)) if inputs[3] is None else inputs[3]
    times, rows = np.indices(x.shape[:2])
    going = times < lengths
    results = []
    for direction, described in enumerate(_directions(node, inputs[3])):
        backwards, functions = described[0], [activation_function(*each) for each in described.activations]
        own = (each if each is None else each[direction] for each in (*inputs[:3], *inputs[4:]))
        w, r, bias, h, c, peepholes, *parameters = own
        order = np.where(going & backwards, lengths - 1 - times, times)
        h, c = (np.zeros((x.shape[1], size), np.float32) if state is None else state for state in (h, c))
        driven = product(x[order, rows][: lengths.max(initial=0)], w, *parameters[:2])
        driven += 0 if bias is None else bias.reshape(2, -1).sum(0)
        y, last_h, last_c = np.zeros((len(x), *h.shape), np.float32), np.zeros_like(h), np.zeros_like(c)
        for time, active in enumerate(going[: len(driven), :, None]):
            h, c = lstm_step(driven[time] + product(h, r, *parameters[2:]), c, peepholes, functions, node.__getitem__)
            y[time] = h = np.where(active, h, 0)
            last_h, last_c = np.where(active, h, last_h), np.where(active, c, last_c)
        results.append((y[order, rows], last_h, last_c))
    return [np.stack(parts, axis) for parts, axis in zip(zip(*results, strict=True), (1, 0, 0), strict=True)]


@LSTM.body
def _body(b: Body, node: Node, x: ir.Value, *inputs: ir.Value) -> list[ir.Value]:
    lengths, results = None if inputs[3] is None else b.cast(inputs[3], INT64), []
    for direction, (backwards, activations) in enumerate(_directions(node, inputs[3])):
        given = (*inputs[:3], *inputs[4:])
        own = [each if each is None else b.Gather(each, b.constant(direction, INT64)) for each in given]
        y, h, c = _one_direction(b, node, activations, _flipped(b, x, lengths) if backwards else x, lengths, *own)
        results.append((_flipped(b, y, lengths) if backwards else y, h, c))
    outputs = zip(zip(*results, strict=True), (1, 0, 0), strict=True)
    return [b.Concat(*(b.Unsqueeze(part, axes=[axis]) for part in parts), axis=axis) for parts, axis in outputs]


def _flipped(b: Body, sequence: ir.Value, lengths: ir.Value | None) -> ir.Value:
    if lengths is not None:
        return b.ReverseSequence(sequence, lengths, batch_axis=1, time_axis=0)
    return reversed_along(b, sequence, [0])


def _one_direction(
    b: Body, node: Node, activations: _Activations, x: ir.Value, lengths: ir.Value | None, *inputs: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    w, r, bias, first_h, first_c, peepholes, *parameters = inputs
    size = node["hidden_size"]
    peeps = None if peepholes is None else b.split(peepholes, [size] * 3)

    def product(real: ir.Value, weights: ir.Value, scale: ir.Value, zero: ir.Value) -> ir.Value:
        whole, whole_scale, whole_zero = b.outputs("DynamicQuantizeLinear", 3, real)
        return build_float_product(b, whole, weights, whole_scale, scale, whole_zero, zero, None)

    def act(place: int, x: ir.Value) -> ir.Value:
        name, parameters = activations[place]
        return build_activation(b, name, x, parameters)

    def limited(gate: ir.Value) -> ir.Value:
        return gate if node["clip"] is None else b.Clip(gate, -node["clip"], node["clip"])

    def opening(gate: ir.Value, place: int, c: ir.Value) -> ir.Value:
        return act(0, limited(gate if peeps is None else b.Add(gate, b.Mul(peeps[place], c))))

    def step(time: ir.Value, h: ir.Value, c: ir.Value, *last: ir.Value) -> list[ir.Value]:
        i, o, f, g = b.split(b.Add(b.Gather(driven, time), product(h, r, *parameters[2:])), [size] * 4, axis=1)
        i = opening(i, 0, c)
        c = b.Add(b.Mul(b.Sub(1, i) if node["input_forget"] else opening(f, 2, c), c), b.Mul(i, act(1, limited(g))))
        h = b.Mul(opening(o, 1, c), act(2, c))
        if lengths is None:
            return [h, c, h]
        active = b.Unsqueeze(b.Less(time, lengths), axes=[1])
        h = b.Where(active, h, 0)
        return [h, c, b.Where(active, h, last[0]), b.Where(active, c, last[1]), h]

    count = b.dim(x, 0)
    if lengths is not None:
        # What lies past the longest sequence has no part in the input's scale.
        x = b.Slice(x, [0], b.Max(b.ReduceMax(lengths), [1]), [0])
    driven = product(x, w, *parameters[:2])
    if bias is not None:
        driven = b.Add(driven, b.Add(*b.split(bias, [4 * size] * 2)))
    shape = b.ints(b.dim(x, 1), size)
    states = [b.Expand(np.float32(0), shape) if state is None else state for state in (first_h, first_c)]
    states += [] if lengths is None else [b.Expand(np.float32(0), shape)] * 2
    *_, h, c, y = b.loop(b.scalar(b.dim(x, 0)), states, step)
    return y if lengths is None else b.Pad(y, b.ints(0, 0, 0, b.Sub(count, b.dim(x, 0)), 0, 0)), h, c
