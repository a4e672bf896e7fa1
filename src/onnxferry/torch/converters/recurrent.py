"""RNN, GRU and LSTM: PyTorch's layers where they compute the same, and else a loop over time."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.graph.recurrent import USUAL_ACTIVATIONS, read_directions
from onnxferry.graph.schemas import attribute_key
from onnxferry.torch.call import TorchCall, argument, option
from onnxferry.torch.dtypes import literal
from onnxferry.torch.program import StateEntry
from onnxferry.torch.registry import converter
from onnxferry.torch.values import code_of

# For each of PyTorch's gates, its place among ONNX's.
_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
# The code, with a place for each parameter.
_ACTIVATIONS = {
    "Relu": "torch.relu",
    "Tanh": "torch.tanh",
    "Sigmoid": "torch.sigmoid",
    "Softsign": "F.softsign",
    "Softplus": "F.softplus",
    "Affine": "lambda t: {} * t + {}",
    "LeakyRelu": "lambda t: F.leaky_relu(t, {})",
    "ThresholdedRelu": "lambda t: torch.where(t > {}, t, 0)",
    "ScaledTanh": "lambda t: {} * torch.tanh({} * t)",
    "HardSigmoid": "lambda t: ({} * t + {}).clamp(0, 1)",
    "Elu": "lambda t: F.elu(t, {})",
}


@converter(
    "RNN GRU LSTM", note="A layer of `torch.nn` unless it has clipping, peepholes, lengths or other activations."
)
def recurrent(n: TorchCall) -> tuple[str, ...]:
    directions = read_directions(n.op_type, n.attr)
    count, activations = len(directions), [each for direction in directions for each in direction.activations]
    names, reverses = [name for name, _ in activations], directions[0].is_reversed
    swap = ".transpose(0, 1)" if n.attr("layout") else ""
    states = [f"{n[place]}{swap}" if n.has(place) else "None" for place in ((5, 6) if n.op_type == "LSTM" else (5,))]
    is_plain = names == USUAL_ACTIVATIONS[n.op_type] * count or (n.op_type == "RNN" and set(names) == {"Relu"})
    is_plain = is_plain and n.attr("clip") is None and not n.attr("input_forget") and n.attr("linear_before_reset", 1)
    is_plain = is_plain and not reverses and not n.has(4) and not n.has(7) and len({s == "None" for s in states}) == 1
    if is_plain and (layer := _layer(n, count, names[0])):
        start = "" if states[0] == "None" else f", ({', '.join(states)})"
        y, last = n.unpack(f"{layer}({n[0]}{start})", 2)
        y = f"{y}.unflatten(2, (2, -1))" if count == 2 else f"{y}.unsqueeze(2)"
        rest = [f"{last}[0]", f"{last}[1]"] if n.op_type == "LSTM" else [last]
        return y if swap else f"{y}.transpose(1, 2)", *(state + swap for state in rest)
    variant = bool(n.attr("linear_before_reset") or n.attr("input_forget"))
    weights = ", ".join([n[1], n[2], n.optional(3), n.optional(7)])
    functions = (_ACTIVATIONS[name].format(*map(literal, parameters)) for name, parameters in activations)
    settings = f"[{', '.join(functions)}], {code_of(n.attr('clip'))}, {variant}, {reverses}"
    settings = f"{n.optional(4)}, [{', '.join(states)}], {settings}"
    code = f"recur({n.op_type.lower()}_cell, {n[0]}{swap}, ({weights}), {settings})"
    y, *rest = n.unpack(code, 1 + len(states))
    return f"{y}.permute(2, 0, 1, 3)" if swap else y, *(state + swap for state in rest)


def _layer(n: TorchCall, directions: int, activation: str) -> str | None:
    """The weights are stored in another order, so only further calls of the same layer may read them."""
    stored, form = [], _form(n.node)
    if form in n.b.layers:
        return n.b.layers[form]
    for place in (place for place in (1, 2, 3) if n.has(place)):
        constant, value = n.constant(place), n.inputs[place]
        if constant is None or value is None or constant.role == "buffer" or constant.code or value.is_graph_output():
            return None
        if any(where != place or _form(reader) != form for reader, where in value.uses()):
            return None
        stored.append(constant.stored)
    gates, (_, rows, hidden) = _GATES[n.op_type], stored[1].shape

    def part(source: StateEntry, direction: int, half: int | None = None) -> StateEntry:
        def read() -> NDArray[Any]:
            array = source.read()[direction]
            blocks = np.split(array if half is None else np.split(array, 2)[half], len(gates))
            return np.concatenate([blocks[gate] for gate in gates])

        return StateEntry(source.dtype, (rows, *source.shape[2:]), read)

    tensors = {}
    for direction, suffix in enumerate(["l0", "l0_reverse"][:directions]):
        tensors[f"weight_ih_{suffix}"], tensors[f"weight_hh_{suffix}"] = (
            part(matrix, direction) for matrix in stored[:2]
        )
        if n.has(3):
            tensors[f"bias_ih_{suffix}"], tensors[f"bias_hh_{suffix}"] = (
                part(stored[2], direction, half) for half in (0, 1)
            )
    arguments = [argument("input_size", stored[0].shape[2]), argument("hidden_size", hidden)]
    arguments += [option("nonlinearity", activation.lower(), "tanh")] if n.op_type == "RNN" else []
    arguments += [option("bias", n.has(3), True), option("batch_first", bool(n.attr("layout")), False)]
    arguments.append(option("bidirectional", directions == 2, False))
    if layer := n.layer(f"nn.{n.op_type}", arguments, further=tensors):
        n.b.layers[form] = layer
    return layer


def _form(node: ir.Node) -> Hashable:
    """All that decides whether a node becomes a layer, and which."""
    inputs = [*node.inputs, *[None] * 8]
    missing = (
        [inputs[place] is None for place in (4, 7)],
        node.op_type == "LSTM" and (inputs[5] is None) != (inputs[6] is None),
    )
    attributes = sorted((name, attribute_key(attribute)) for name, attribute in node.attributes.items())
    return node.op_type, *inputs[1:4], str(missing), *attributes
