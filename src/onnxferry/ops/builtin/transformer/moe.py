"""A mixture of experts."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import END, reversed_along
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import MICROSOFT, UP_TO_FLOAT, ramp, same_shape, sigmoid, softmax, wide
from onnxferry.ops.builtin.transformer.gelu import tanh_gelu, tanh_gelu_array
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_ACTIVATIONS: dict[str, tuple[Callable[[Body, ir.Value], ir.Value], Callable[[Array], Array]]] = {
    "relu": (lambda b, x: b.Relu(x), lambda x: np.maximum(x, 0)),
    "gelu": (tanh_gelu, tanh_gelu_array),
    "silu": (lambda b, x: b.Mul(x, b.Sigmoid(x)), lambda x: x * sigmoid(x)),
    "identity": (lambda b, x: x, lambda x: x),
}
_LEAST_SHARE = 1e-8

MOE = Op(
    MICROSOFT,
    "MoE",
    doc="""Sends each token through its `k` best experts, each a network of two layers, and weighs their results.

    The weights are the softmax of `router_probs`. Of experts that tie, the later one wins. `swiglu` computes
    `gate * sigmoid(activation_alpha * gate) * (linear + activation_beta)`, and `gelu` is the tanh form.

    The body in standard ops runs every expert on every token and drops what was not chosen, so it does
    `experts / k` times the work. The third layer's inputs, `use_sparse_mixer` and `swiglu_limit_after_activation`
    are refused.
    """,
    inputs=[
        Input("input", "T", "(tokens, hidden) or (batch, sequence, hidden)."),
        Input("router_probs", "T", "The experts' logits: (tokens, experts)."),
        Input("fc1_experts_weights", "T", "(experts, inner, hidden), with twice the rows for `swiglu`."),
        Input("fc1_experts_bias", "T", "(experts, inner), or twice that.", optional=True),
        Input("fc2_experts_weights", "T", "(experts, hidden, inner)."),
        Input("fc2_experts_bias", "T", "(experts, hidden).", optional=True),
        Input("fc3_experts_weights", "T", "Not covered.", optional=True),
        Input("fc3_experts_bias", "T", "Not covered.", optional=True),
    ],
    outputs=[Output("output", "T", "Shaped as `input`.")],
    types={"T": UP_TO_FLOAT},
    attributes=[
        Attribute("k", int, 1, "How many experts each token goes to."),
        Attribute("activation_type", str, "relu", "relu, gelu, silu, identity or swiglu."),
        Attribute("normalize_routing_weights", int, 0, "If 1, the chosen experts' weights are made to sum to 1."),
        Attribute("swiglu_fusion", int, 0, "For `swiglu`: gate and linear rows alternate (1) or form halves (2)."),
        Attribute("swiglu_limit", float, None, "Bounds the gate from above and the linear part on both sides."),
        Attribute("activation_alpha", float, 1.0, "For `swiglu`."),
        Attribute("activation_beta", float, 0.0, "For `swiglu`."),
        Attribute("swiglu_limit_after_activation", int, 0, "Must be 0."),
        Attribute("use_sparse_mixer", int, 0, "Must be 0."),
    ],
    examples=[Example([ramp(5, 4), ramp(5, 3), ramp(3, 6, 4), ramp(3, 6), ramp(3, 4, 6)], {"k": 2})],
)


def _check_form(node: Node, third: tuple[object, ...]) -> None:
    if any(part is not None for part in third):
        node.refuse("input fc3_experts_weights", "a third layer is not covered. Fuse it into the first, as swiglu")
    for name in ("use_sparse_mixer", "swiglu_limit_after_activation"):
        if node[name]:
            node.refuse(name, "it is not covered")
    if node["activation_type"] == "swiglu":
        if node["swiglu_fusion"] not in (1, 2):
            node.refuse("swiglu_fusion", "it must be 1 or 2 for swiglu")
    elif node["activation_type"] not in _ACTIVATIONS:
        node.refuse("activation_type", f"only {', '.join(_ACTIVATIONS)} and swiglu are covered")


MOE.shapes(same_shape)


@MOE.kernel
def mix_arrays(
    node: Node,
    x: Array,
    logits: Array,
    first: Array,
    first_bias: Array | None,
    second: Array,
    second_bias: Array | None,
    *third: Array | None,
    shares: Array | None = None,
) -> Array:
    _check_form(node, third)
    tokens, logits = wide(x).reshape(-1, x.shape[-1]), wide(logits)
    chosen = np.argsort(logits, axis=1, kind="stable")[:, -node["k"] :]
    weights = np.take_along_axis(softmax(logits), chosen, 1)
    if node["normalize_routing_weights"] == 1:
        weights /= weights.sum(1, keepdims=True)
    if shares is not None:
        weights = np.take_along_axis(wide(shares), chosen, 1)
        total = weights.sum(1, keepdims=True) if node["normalize_routing_weights"] == 1 else 1
        weights = np.where((total != 0) & (weights / total > _LEAST_SHARE), weights / total, 0)
    output = np.zeros_like(tokens)
    for expert in np.unique(chosen):
        rows, ranks = np.nonzero(chosen == expert)
        inner = tokens[rows] @ wide(first[expert]).T + (0 if first_bias is None else wide(first_bias[expert]))
        if node["activation_type"] == "swiglu":
            gate, linear = (inner[:, 0::2], inner[:, 1::2]) if node["swiglu_fusion"] == 1 else np.split(inner, 2, 1)
            if (limit := node["swiglu_limit"]) is not None:
                gate, linear = np.minimum(gate, limit), np.clip(linear, -limit, limit)
            inner = gate * sigmoid(node["activation_alpha"] * gate) * (linear + node["activation_beta"])
        else:
            inner = _ACTIVATIONS[node["activation_type"]][1](inner)
        result = inner @ wide(second[expert]).T + (0 if second_bias is None else wide(second_bias[expert]))
        output[rows] += weights[rows, ranks, None] * result
    return output.reshape(x.shape).astype(x.dtype)


@MOE.body
def mix(
    b: Body,
    node: Node,
    x: ir.Value,
    logits: ir.Value,
    first: ir.Value,
    first_bias: ir.Value | None,
    second: ir.Value,
    second_bias: ir.Value | None,
    *third: ir.Value | None,
    shares: ir.Value | None = None,
) -> ir.Value:
    _check_form(node, third)

    def layer(weights: ir.Value, bias: ir.Value | None, columns: ir.Value) -> ir.Value:
        """Tokens are columns, so that the weights need no transposing: (experts, features, tokens)."""
        product = b.precise(b.MatMul(weights, b.cast(columns, b.dtype(weights))))
        return product if bias is None else b.Add(product, b.Unsqueeze(b.precise(bias), axes=[2]))

    inner = layer(first, first_bias, b.Transpose(b.Reshape(x, b.ints(-1, b.dim(first, 2)))))
    swiglu = node["activation_type"] == "swiglu"
    inner = _swiglu(b, node, inner) if swiglu else _ACTIVATIONS[node["activation_type"]][0](b, inner)
    weights = b.Unsqueeze(b.Transpose(_routing(b, node, b.precise(logits), shares), perm=[1, 0]), axes=[1])
    # Where keeps an overflow in an expert that was not chosen out of the sum.
    parts = b.Where(b.Equal(weights, 0.0), 0.0, b.Mul(layer(second, second_bias, inner), weights))
    output = b.Transpose(b.ReduceSum(parts, axes=[0], keepdims=0), perm=[1, 0])
    return b.Reshape(b.cast(output, b.dtype(x)), b.Shape(x))


def _routing(b: Body, node: Node, logits: ir.Value, shares: ir.Value | None) -> ir.Value:
    """Each expert's weight, zero unless it is chosen: (tokens, experts)."""
    # TopK prefers the earlier of equals, so it gets the experts in reverse.
    _, places = b.outputs("TopK", 2, reversed_along(b, logits, [1]), [node["k"]], axis=1)
    chosen = b.Sub(b.Sub(b.dim(logits, 1), [1]), places)
    weights = b.GatherElements(b.precise(shares) if shares else b.Softmax(logits, axis=1), chosen, axis=1)
    if node["normalize_routing_weights"] == 1:
        total = b.ReduceSum(weights, axes=[1])
        weights = b.Div(weights, b.Where(b.Equal(total, 0.0), np.inf, total) if shares else total)
    if shares:
        weights = b.Where(b.Greater(weights, _LEAST_SHARE), weights, 0.0)
    return b.ScatterElements(b.Expand(np.float32(0), b.Shape(logits)), chosen, weights, axis=1)


def _swiglu(b: Body, node: Node, inner: ir.Value) -> ir.Value:
    if node["swiglu_fusion"] == 1:
        gate, linear = (b.Slice(inner, [start], [END], [1], [2]) for start in (0, 1))
    else:
        gate, linear = b.split(inner, 2, axis=1)
    if (limit := node["swiglu_limit"]) is not None:
        gate, linear = b.Min(gate, limit), b.Clip(linear, -limit, limit)
    return b.Mul(b.Mul(gate, b.Sigmoid(b.Mul(gate, node["activation_alpha"]))), b.Add(linear, node["activation_beta"]))
