"""The ops of language models that carry a state of fixed size, such as gated delta networks."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import END, standardize
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT, MICROSOFT, UP_TO_FLOAT, one_of, ramp, sigmoid, wide
from onnxferry.ops.builtin.transformer.normalize import standardize_array
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_TYPES = {"T": UP_TO_FLOAT}
_CONV_DEFAULTS = {"ndim": 1, "state_window": 0, "state_channels_last": -1, "state_length": 0}
_CONV_DEFAULTS |= {"state_update_capacity": 0, "input_channel_offset": 0, "input_channels": 0}
_ONLY_DEFAULT = "Only the default is covered."

CAUSAL_CONV = Op(
    MICROSOFT,
    "CausalConvWithState",
    doc="A depthwise convolution over each token and those before it, the earliest of which come from a state.",
    inputs=[
        Input("input", "T", "(batch, channels, sequence)."),
        Input("weight", "T", "(channels, 1, taps)."),
        Input("bias", "T", "(channels).", optional=True),
        Input("past_state", "T", "(batch, channels, (taps - 1) * dilation). By default zeros.", optional=True),
    ],
    outputs=[Output("output", "T", "Shaped as `input`."), Output("present_state", "T", "Shaped as `past_state`.")],
    types=_TYPES,
    attributes=[
        Attribute("activation", str, "none", "Or silu, or swish, which is the same."),
        Attribute("dilation", int, 1),
        Attribute("channels_last", int, 0, "If 1, the input and the states are (batch, sequence, channel axes...)."),
        *(Attribute(name, int, default, _ONLY_DEFAULT) for name, default in _CONV_DEFAULTS.items()),
    ],
    examples=[Example([ramp(1, 2, 4), ramp(2, 1, 3), ramp(2), ramp(1, 2, 2)], {"activation": "silu"})],
)


def _has_silu(node: Node) -> bool:
    for name, default in _CONV_DEFAULTS.items():
        if node[name] != default:
            node.refuse(name, f"only {default} is covered")
    return bool(one_of(node, "activation", ("none", "silu", "swish")) != "none")


def _channels_first(node: Node) -> Node:
    return dataclasses.replace(node, attributes={**node.attributes, "channels_last": 0})


@CAUSAL_CONV.kernel
def _conv_kernel(node: Node, x: Array, weight: Array, bias: Array | None, past: Array | None) -> list[Array]:
    if node["channels_last"]:

        def first(array: Array) -> Array:
            return array.reshape(*array.shape[:2], len(weight)).swapaxes(1, 2)

        results = _conv_kernel(_channels_first(node), first(x), weight, bias, None if past is None else first(past))
        return [each.swapaxes(1, 2).reshape(len(x), each.shape[2], *x.shape[2:]) for each in results]
    has_silu, length, taps, step = _has_silu(node), x.shape[2], weight.shape[2], node["dilation"]
    seen = np.concatenate([np.zeros((*x.shape[:2], (taps - 1) * step), x.dtype) if past is None else past, x], 2)
    y = np.sum([wide(seen[..., tap * step :][..., :length]) * wide(weight[..., tap]) for tap in range(taps)], 0)
    y = y if bias is None else y + wide(bias)[:, None]
    return [(y * sigmoid(y) if has_silu else y).astype(x.dtype), seen[..., length:]]


@CAUSAL_CONV.body
def _conv_body(
    b: Body, node: Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None, past: ir.Value | None
) -> list[ir.Value]:
    has_silu, channels, taps = _has_silu(node), b.size(weight, 0), b.size(weight, 2)
    if channels is None or taps is None:
        node.refuse("input weight", "its shape must be fixed")
    if node["channels_last"]:

        def first(value: ir.Value) -> ir.Value:
            return b.Transpose(b.Reshape(value, [0, 0, channels]), perm=[0, 2, 1])

        results = _conv_body(b, _channels_first(node), first(x), weight, bias, past and first(past))
        layout = b.ints(0, 0, *(b.dim(x, axis) for axis in range(2, b.rank(x))))
        return [b.Reshape(b.Transpose(each, perm=[0, 2, 1]), layout) for each in results]
    seen = b.Concat(past, x, axis=2) if past else b.Pad(x, [0, 0, (taps - 1) * node["dilation"], 0, 0, 0])
    y = b.Conv(
        *(each and b.precise(each) for each in (seen, weight, bias)), group=channels, dilations=[node["dilation"]]
    )
    return [b.cast(b.Mul(y, b.Sigmoid(y)) if has_silu else y, b.dtype(x)), b.Slice(seen, b.dim(x, 2), [END], [2])]


LINEAR_ATTENTION = Op(
    MICROSOFT,
    "LinearAttention",
    doc="""Attention through a matrix for each head, which each token updates and then queries.

    For each token, the gated rules first scale the state `S` by `exp(decay)`. The delta rules then replace the value
    `v` by `beta * (v - k @ S)`. `S` grows by the outer product of `k` and `v`, and the output is `scale * q @ S`.
    Where the keys have fewer heads than the values, or the queries more or fewer, neighbouring heads share one.
    """,
    inputs=[
        Input("query", "T", "(batch, sequence, q_num_heads * key size)."),
        Input("key", "T", "(batch, sequence, key heads * key size)."),
        Input("value", "T", "(batch, sequence, kv_num_heads * value size)."),
        Input("past_state", "S", "(batch, kv_num_heads, key size, value size). By default zeros.", optional=True),
        Input("decay", "T", "(batch, sequence, kv_num_heads), or that times the key size.", optional=True),
        Input("beta", "T", "(batch, sequence, kv_num_heads or 1).", optional=True),
    ],
    outputs=[
        Output("output", "T", "(batch, sequence, the larger number of heads * value size)."),
        Output("present_state", "S", "Shaped as `past_state`."),
    ],
    types={"T": UP_TO_FLOAT, "S": UP_TO_FLOAT},
    attributes=[
        Attribute("q_num_heads", int, required=True),
        Attribute("kv_num_heads", int, required=True),
        Attribute("update_rule", str, "gated_delta", "Or linear, gated or delta."),
        Attribute("scale", float, 0.0, "0 stands for one over the root of the key size."),
        Attribute("chunk_size", int, 64, "It changes no result."),
        Attribute("state_window", int, 0, _ONLY_DEFAULT),
    ],
    examples=[
        Example(
            [ramp(1, 3, 4), -ramp(1, 3, 4), ramp(1, 3, 6), ramp(1, 2, 2, 3), ramp(1, 3, 2) - 1, ramp(1, 3, 1)],
            {"q_num_heads": 2, "kv_num_heads": 2},
        )
    ],
)


def rule(node: Node, decay: object, beta: object) -> tuple[bool, bool]:
    """Whether it is gated, and whether it is a delta rule."""
    if node.attributes.get("state_window"):
        node.refuse("state_window", "only 0 is covered")
    one_of(node, "update_rule", ("linear", "gated", "delta", "gated_delta"))
    gated, delta = "gated" in node["update_rule"], "delta" in node["update_rule"]
    if (gated and decay is None) or (delta and beta is None):
        node.refuse("update_rule", "a gated rule needs the input decay, and a delta rule beta")
    return gated, delta


@LINEAR_ATTENTION.shapes
def _attention_shapes(node: Node, q: TensorInfo, k: TensorInfo, v: TensorInfo, *rest: TensorInfo) -> list[TensorInfo]:
    counts = node["q_num_heads"], node["kv_num_heads"]
    keys, values = (
        n // count if isinstance(n := x.dim(2), int) else None for x, count in zip((q, v), counts, strict=True)
    )
    output = q.with_shape([q.dim(0), q.dim(1), values and values * max(counts)])
    return [output, (rest[0] or q).with_shape([q.dim(0), counts[1], keys, values])]


@LINEAR_ATTENTION.kernel
def _attention_kernel(node: Node, q: Array, k: Array, v: Array, *rest: Array) -> list[Array]:
    (past, decay, beta), (batch, length, width), heads = rest, q.shape, node["kv_num_heads"]
    (gated, delta), size, most = rule(node, decay, beta), width // node["q_num_heads"], max(node["q_num_heads"], heads)
    state = np.zeros((batch, heads, size, v.shape[2] // heads), np.float32) if past is None else wide(past)
    output = np.zeros((batch, length, most, state.shape[3]), np.float32)

    def shared(x: Array, count: int) -> Array:
        return x.repeat(count // x.shape[1], 1)

    for token in range(length):
        key = shared(wide(k[:, token]).reshape(batch, -1, size, 1), heads)
        value = wide(v[:, token]).reshape(batch, heads, 1, -1)
        if gated:
            state = state * np.exp(wide(decay[:, token])).reshape(batch, heads, -1, 1)
        if delta:
            value = wide(beta[:, token, :, None, None]) * (value - (key * state).sum(2, keepdims=True))
        state = state + key * value
        output[:, token] = (shared(wide(q[:, token]).reshape(batch, -1, size, 1), most) * shared(state, most)).sum(2)
    output *= node["scale"] or size**-0.5
    return [output.reshape(batch, length, -1).astype(q.dtype), state.astype((q if past is None else past).dtype)]


@LINEAR_ATTENTION.body
def _attention_body(b: Body, node: Node, q: ir.Value, k: ir.Value, v: ir.Value, *rest: ir.Value) -> list[ir.Value]:
    (past, decay, beta), queries, heads = rest, node["q_num_heads"], node["kv_num_heads"]
    (gated, delta), size = rule(node, decay, beta), b.Div(b.dim(q, 2), [queries])

    def shared(x: ir.Value, count: ir.Value) -> ir.Value:
        """(batch, sequence, heads, rows, key size), from this many vectors for each token."""
        split = b.Reshape(b.precise(x), b.ints(0, 0, count, 1, size))
        repeated = b.Expand(split, b.ints(b.Max(b.Div([heads], count), 1), 1))
        return b.Reshape(repeated, b.ints(0, 0, heads, -1, size))

    query, key = shared(q, b.ints(queries)), shared(k, b.Div(b.dim(k, 2), size))
    value = b.Reshape(b.precise(v), [0, 0, heads, 1, -1])
    fading = b.Exp(b.Reshape(b.precise(decay), [0, 0, heads, -1, 1])) if gated else None
    rates = b.Unsqueeze(b.precise(beta), axes=[3, 4]) if delta else None
    first = b.precise(past) if past else b.ConstantOfShape(b.ints(b.dim(q, 0), heads, size, b.dim(value, 4)))
    output, last, _ = recur(b, node, [query, key, value], [fading, rates], first)
    return [b.cast(output, b.dtype(q)), b.cast(last, b.dtype(past or q))]


def recur(
    b: Body,
    node: Node,
    qkv: Sequence[ir.Value],
    gates: Sequence[ir.Value | None],
    first: ir.Value,
    keep_added: bool = False,
) -> tuple[ir.Value, ir.Value, ir.Value | None]:
    """The outputs, the last state and, if they are kept, the values that were added to the state.

    The queries, keys and values are (batch, sequence, heads, rows, size). The gates are the state's factors and the
    rates of a delta rule, with as many axes. Outputs and added values come as (batch, sequence, width).
    """
    (query, key, value), (fading, rates) = qkv, gates

    def step(token: ir.Value, state: ir.Value) -> Sequence[ir.Value]:
        row, new = b.Gather(key, token, axis=1), b.Gather(value, token, axis=1)
        if fading:
            state = b.Mul(state, b.Gather(fading, token, axis=1))
        if rates:
            new = b.Mul(b.Gather(rates, token, axis=1), b.Sub(new, b.MatMul(row, state)))
        state = b.Add(state, b.Mul(b.Transpose(row, perm=[0, 1, 3, 2]), new))
        output = b.MatMul(b.Gather(query, token, axis=1), state)
        return [state, *(b.Flatten(each, axis=1) for each in ([output, new] if keep_added else [output]))]

    last, *stacks = b.loop(b.scalar(b.dim(query, 1)), [first], step)
    outputs, *added = (b.Transpose(stack, perm=[1, 0, 2]) for stack in stacks)
    scale = node["scale"] or b.Reciprocal(b.Sqrt(b.cast(b.dim(key, 4), FLOAT)))
    return b.Mul(outputs, scale), last, added[0] if added else None


LINEAR_ATTENTION_GATE = Op(
    MICROSOFT,
    "LinearAttentionGate",
    doc="The gates of LinearAttention: `decay_scale * softplus(a + dt_bias)`, and `sigmoid(b)`.",
    inputs=[
        Input("a", "T", "(batch, sequence, heads)."),
        Input("dt_bias", "float", "(heads)."),
        Input("decay_scale", "float", "(heads)."),
        Input("b", "T", "Shaped as `a`.", optional=True),
    ],
    outputs=[Output("decay", "T"), Output("beta", "T", optional=True)],
    types=_TYPES,
    examples=[Example([ramp(1, 2, 3), ramp(3), -ramp(3), -ramp(1, 2, 3)], outputs=2)],
)


@LINEAR_ATTENTION_GATE.kernel
def _gate_kernel(node: Node, a: Array, bias: Array, scale: Array, rate: Array | None) -> list[Array | None]:
    decay = (scale * np.logaddexp(0, wide(a) + bias)).astype(a.dtype)
    return [decay, None if rate is None else sigmoid(wide(rate)).astype(a.dtype)]


@LINEAR_ATTENTION_GATE.body
def _gate_body(b: Body, node: Node, a: ir.Value, *rest: ir.Value) -> list[ir.Value | None]:
    bias, scale, rate = rest
    decay = b.cast(b.Mul(scale, b.Softplus(b.Add(b.precise(a), bias))), b.dtype(a))
    return [decay, b.cast(b.Sigmoid(b.precise(rate)), b.dtype(a)) if rate and node.wants(1) else None]


GATED_RMS_NORM = Op(
    MICROSOFT,
    "GatedRMSNorm",
    doc="Computes `X / sqrt(mean(X^2) + epsilon) * scale * activation(gate)`, over runs that are as long as `scale`.",
    inputs=[Input("X", "T", "(..., heads * size)."), Input("scale", "T", "(size)."), Input("gate", "T", "As `X`.")],
    outputs=[Output("Y", "T")],
    types=_TYPES,
    attributes=[Attribute("epsilon", float, 1e-5), Attribute("activation", str, "silu", "Or swish, or sigmoid.")],
    examples=[Example([ramp(1, 2, 6), ramp(3), -ramp(1, 2, 6)])],
)


def _is_silu(node: Node) -> bool:
    return bool(one_of(node, "activation", ("silu", "swish", "sigmoid")) != "sigmoid")


@GATED_RMS_NORM.kernel
def _norm_kernel(node: Node, x: Array, scale: Array, gate: Array) -> Array:
    rows, gate = wide(x).reshape(-1, len(scale)), wide(gate)
    normed = (standardize_array(rows, node["epsilon"], centre=False)[0] * wide(scale)).reshape(x.shape)
    return np.asarray(normed * sigmoid(gate) * (gate if _is_silu(node) else 1), x.dtype)


@GATED_RMS_NORM.body
def _norm_body(b: Body, node: Node, x: ir.Value, scale: ir.Value, gate: ir.Value) -> ir.Value:
    rows, gate = b.Reshape(b.precise(x), b.ints(-1, b.dim(scale, 0))), b.precise(gate)
    normed = standardize(b, rows, node["epsilon"], centre=False)[0]
    opened = b.Mul(gate, b.Sigmoid(gate)) if _is_silu(node) else b.Sigmoid(gate)
    return b.cast(b.Mul(b.Reshape(b.Mul(normed, b.precise(scale)), b.Shape(x)), opened), b.dtype(x))


GATED_ADD = Op(
    MICROSOFT,
    "GatedAdd",
    doc="Computes `X + Y * gate`.",
    inputs=[
        Input("X", "T"),
        Input("Y", "T", "Shaped as `X`."),
        Input("gate", "T", "One number for each row."),
        Input("gate_weight", "T", "Not covered.", optional=True),
    ],
    outputs=[Output("output", "T")],
    types=_TYPES,
    examples=[Example([ramp(2, 3), -ramp(2, 3), ramp(2, 1)])],
)


@GATED_ADD.body
def _add_body(b: Body, node: Node, x: ir.Value, y: ir.Value, gate: ir.Value, weight: ir.Value | None) -> ir.Value:
    if weight is not None:
        node.refuse("input gate_weight", "it is not covered")
    return b.Add(x, b.Mul(y, gate))
