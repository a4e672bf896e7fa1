"""GatedDeltaNet: LinearAttention together with its gates, for a batch whose sequences may differ in length."""

import itertools
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import END, precise_sigmoid
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import (
    FLOAT,
    INT64,
    MICROSOFT,
    UP_TO_FLOAT,
    check_together,
    one_of,
    ramp,
    sigmoid,
    wide,
)
from onnxferry.ops.builtin.transformer import recurrent
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_T = TypeVar("_T")
_GATES = {"none": "none", "softplus": "softplus", "qwen": "softplus", "sigmoid": "sigmoid", "kda": "sigmoid"}
_QKV = [ramp(3, 1, 2), -ramp(3, 1, 2)[::-1], ramp(3, 2, 3)]

GATED_DELTA_NET = Op(
    MICROSOFT,
    "GatedDeltaNet",
    doc="""LinearAttention with its gates' activations, for sequences that may be packed end to end.

    `tokens` below is two axes, (batch, sequence), or one. One axis is divided by `cu_seqlens`, or else evenly among the
    rows of `initial_state`. Neighbouring value heads share a head of queries and keys.

    | `gate_activation` | The logarithm of the state's factor |
    |---|---|
    | none | `decay` |
    | softplus, qwen | `-exp(a_log) * softplus(decay + dt_bias)` |
    | sigmoid, kda | `gate_lower_bound * sigmoid(exp(a_log) * (decay + dt_bias))` |

    `state_update` records the steps of each sequence's first tokens: the factors of all, then their keys, then the
    values that were added. It has room for `state_update_capacity` tokens, and is zero past `capture_count`.
    """,
    inputs=[
        Input("query", "T", "(tokens, key heads, key size), or (tokens, queries, keys and values side by side)."),
        Input("key", "T", "Shaped as `query`.", optional=True),
        Input("value", "T", "(tokens, heads, value size).", optional=True),
        Input("cu_seqlens", "int32", "Where each sequence starts, and the last one ends: (batch + 1).", optional=True),
        Input("decay", "G", "(tokens, heads), or (tokens, heads, key size).", optional=True),
        Input("beta", "G", "(tokens, heads).", optional=True),
        Input("initial_state", "float", "(batch, heads, value size, key size). By default zeros.", optional=True),
        Input("a_log", "float", "(heads).", optional=True),
        Input("dt_bias", "float", "One number for each head, or for each of a token's decays.", optional=True),
        Input("capture_count", "int32", "How many tokens `state_update` records: (batch).", optional=True),
        Input("state_update_active", "int32", "If 0, it records none: (1).", optional=True),
    ],
    outputs=[
        Output("output", "T", "(tokens, heads, value size)."),
        Output("final_state", "float", "Shaped as `initial_state`.", optional=True),
        Output("state_update", "float", "One row for each sequence.", optional=True),
    ],
    types={"T": UP_TO_FLOAT, "G": UP_TO_FLOAT},
    attributes=[
        *(recurrent.LINEAR_ATTENTION.attributes[name] for name in ("update_rule", "scale", "chunk_size")),
        Attribute("gate_activation", str, "none"),
        Attribute("gate_lower_bound", float, -5.0),
        Attribute("beta_activation", str, "none", "Or sigmoid."),
        Attribute("qk_l2_norm", int, 0, "If 1, each query and key is first scaled to length 1."),
        Attribute("state_update_capacity", int, 0),
    ],
    examples=[
        Example(
            [*_QKV, np.array([0, 1, 3], np.int32), ramp(3, 2), -ramp(3, 2), ramp(2, 2, 3, 2), *ramp(2, 2)],
            {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1},
            outputs=2,
        )
    ],
)


class _Operands(NamedTuple, Generic[_T]):
    query: _T
    key: _T | None
    value: _T | None
    bounds: _T | None
    decay: _T | None
    beta: _T | None
    state: _T | None
    a_log: _T
    dt_bias: _T
    captures: _T | None
    active: _T | None


def _token_axes(node: Node, given: _Operands[_T], rank: int) -> int:
    """How many axes count the tokens. Refuses a node whose inputs and attributes do not fit."""
    if recurrent.rule(node, given.decay, given.beta) != (given.decay is not None, given.beta is not None):
        node.refuse("update_rule", "only a gated rule takes the input decay, and only a delta rule beta")
    one_of(node, "gate_activation", _GATES)
    if node["gate_activation"] != "none" and (given.a_log is None or given.dt_bias is None):
        node.refuse("gate_activation", "it needs a_log and dt_bias")
    one_of(node, "beta_activation", ("none", "sigmoid"))
    if node["state_update_capacity"] < 0 or bool(node["state_update_capacity"]) != (given.captures is not None):
        node.refuse("state_update_capacity", "it must be positive with capture_count, and 0 without")
    check_together(node, key=given.key, value=given.value)
    axes = rank - (1 if given.key is None else 2)
    if axes not in ((1, 2) if given.bounds is None else (1,)):
        node.refuse("input query", "its tokens must lie on one axis, or without cu_seqlens on two")
    if given.state is None and (given.key is None or (axes == 1 and given.bounds is None)):
        node.refuse("input initial_state", "it is required, since nothing else tells its shape")
    return axes


def _norm_epsilon(node: Node) -> float:
    return 1e-6 if _GATES[node["gate_activation"]] == "sigmoid" else 1e-12


@GATED_DELTA_NET.kernel
def _kernel(node: Node, *inputs: Array) -> list[Array]:
    given = _Operands(*inputs)
    tokens = given.query.shape[: _token_axes(node, given, given.query.ndim)]
    query, key, value, factors, rates = _token_arrays(node, given, int(np.prod(tokens)))
    (count, heads, width), size, capacity = value.shape, key.shape[2], node["state_update_capacity"]
    batch = tokens[0] if given.state is None else len(given.state)
    bounds = np.arange(batch + 1) * (count // batch) if given.bounds is None else given.bounds
    states = np.zeros((len(bounds) - 1, heads, width, size), np.float32) if given.state is None else given.state.copy()
    output, added, shared = np.zeros_like(value), value.copy(), np.arange(heads) * key.shape[1] // heads
    records = [np.zeros((len(states), capacity, *part.shape[1:]), np.float32) for part in (factors, key, value)]
    for row, (start, end) in enumerate(itertools.pairwise(bounds)):
        for token in range(start, end):
            states[row] *= factors[token, :, None]
            if rates is not None:
                added[token] = rates[token] * (value[token] - np.einsum("hvk,hk->hv", states[row], key[token, shared]))
            states[row] += np.einsum("hv,hk->hvk", added[token], key[token, shared])
            output[token] = np.einsum("hvk,hk->hv", states[row], query[token, shared]) * (node["scale"] or size**-0.5)
        if given.captures is not None and (given.active is None or given.active.item()):
            kept = np.clip(given.captures[row], 0, min(capacity, end - start))
            for record, part in zip(records, (factors, key, added), strict=True):
                record[row, :kept] = part[start : start + kept]
    update = np.concatenate([record.reshape(len(states), -1) for record in records], 1)
    return [output.reshape(*tokens, heads, width).astype(given.query.dtype), states, update]


def _token_arrays(node: Node, given: _Operands[Array], count: int) -> tuple[Array, Array, Array, Array, Array | None]:
    """The queries, keys, values, factors and rates, each as (tokens, heads, size)."""
    if given.key is None or given.value is None:
        assert given.state is not None
        _, heads, width, size = given.state.shape
        both, value = np.split(wide(given.query).reshape(count, -1), [-heads * width], 1)
        (query, key), value = np.split(both.reshape(count, -1, size), 2, 1), value.reshape(count, heads, width)
    else:
        query, key, value = (wide(x).reshape(count, *x.shape[-2:]) for x in (given.query, given.key, given.value))
    if node["qk_l2_norm"]:
        query, key = (x / np.sqrt((x * x).sum(2, keepdims=True) + _norm_epsilon(node)) for x in (query, key))
    heads, gate = value.shape[1], _GATES[node["gate_activation"]]
    logs = np.zeros((count, heads, 1)) if given.decay is None else wide(given.decay).reshape(count, heads, -1)
    if given.decay is not None and gate != "none":
        speed, logs = np.exp(given.a_log)[:, None], logs + given.dt_bias.reshape(heads, -1)
        logs = (
            -speed * np.logaddexp(0, logs) if gate == "softplus" else node["gate_lower_bound"] * sigmoid(speed * logs)
        )
    rates = None if given.beta is None else wide(given.beta).reshape(count, heads, 1)
    if rates is not None and node["beta_activation"] == "sigmoid":
        rates = sigmoid(rates)
    return query, key, value, np.exp(logs), rates


@GATED_DELTA_NET.body
def _body(b: Body, node: Node, *inputs: ir.Value) -> list[ir.Value | None]:
    given = _Operands(*inputs)
    axes = _token_axes(node, given, b.rank(given.query))
    if given.bounds is not None:
        bounds = b.Unsqueeze(b.cast(given.bounds, INT64), axes=[1])
        starts = b.Slice(bounds, [0], [-1])
        lengths = b.Sub(b.Slice(bounds, [1], [END]), starts)
        steps = b.count_to(b.ReduceMax(lengths, axes=[0], keepdims=0))
        places, real = b.Add(starts, steps), b.Less(steps, lengths)

    def by_sequence(x: ir.Value, padding: float = 0.0) -> ir.Value:
        """From (tokens, heads, size) to (batch, sequence, heads, size). Padding leaves the state as it is."""
        if given.bounds is not None:
            return b.Where(b.Unsqueeze(real, axes=[2, 3]), b.Gather(x, b.Where(real, places, 0)), padding)
        return x if axes == 2 else b.Reshape(x, b.ints(b.dim(given.state or x, 0), -1, b.dim(x, 1), b.dim(x, 2)))

    query, key, value = map(by_sequence, _embedded(b, node, given, axes))
    heads, width, size = b.dim(value, 2), b.dim(value, 3), b.dim(key, 3)
    factors = given.decay and by_sequence(_factors(b, node, given, given.decay, axes), 1.0)
    rates = given.beta and by_sequence(b.Unsqueeze(b.precise(given.beta), axes=[axes + 1]))
    if rates and node["beta_activation"] == "sigmoid":
        rates = precise_sigmoid(b, rates)
    shared = b.Unsqueeze(b.Div(b.count_to(heads), b.Div(heads, b.dim(key, 2))), axes=[1])
    if given.state is None:
        first = b.ConstantOfShape(b.ints(b.dim(key, 0), heads, size, width))
    else:
        first = b.Transpose(given.state, perm=[0, 1, 3, 2])
    output, last, added = recurrent.recur(
        b,
        node,
        [b.Gather(query, shared, axis=2), b.Gather(key, shared, axis=2), b.Unsqueeze(value, axes=[3])],
        [gate and b.Unsqueeze(gate, axes=[4]) for gate in (factors, rates)],
        first,
        keep_added=node.wants(2),
    )
    if given.bounds is not None:
        output = b.Compress(b.Flatten(output, axis=2), b.Reshape(real, [-1]), axis=0)
    output = b.Reshape(output, b.ints(*(b.dim(given.query, axis) for axis in range(axes)), heads, width))
    update = None
    if added is not None:
        factors = factors or b.Expand(np.float32(1), b.ints(b.dim(key, 0), b.dim(key, 1), heads))
        update = _recorded(b, node, given, [factors, key, added], lengths if given.bounds else b.dim(key, 1))
    return [b.cast(output, b.dtype(given.query)), b.Transpose(last, perm=[0, 1, 3, 2]), update]


def _embedded(b: Body, node: Node, given: _Operands[ir.Value], axes: int) -> list[ir.Value]:
    """The queries, keys and values, as float (tokens, heads, size)."""
    if given.key is None or given.value is None:
        assert given.state is not None
        packed, (heads, width, size) = b.precise(given.query), (b.dim(given.state, axis) for axis in (1, 2, 3))
        values = b.Mul(heads, width)
        keys = b.Div(b.Sub(b.dim(packed, axes), values), 2)
        parts = b.outputs("Split", 3, packed, b.ints(keys, keys, values), axis=axes)
        query, key = (b.Reshape(part, b.ints(*[0] * axes, -1, size)) for part in parts[:2])
        value = b.Reshape(parts[2], b.ints(*[0] * axes, heads, width))
    else:
        query, key, value = (b.precise(x) for x in (given.query, given.key, given.value))
    if node["qk_l2_norm"]:
        epsilon = _norm_epsilon(node)
        query, key = (b.Div(x, b.Sqrt(b.Add(b.ReduceSum(b.Mul(x, x), axes=[-1]), epsilon))) for x in (query, key))
    return [query, key, value]


def _factors(b: Body, node: Node, given: _Operands[ir.Value], decay: ir.Value, axes: int) -> ir.Value:
    """What each token multiplies the state by: (tokens, heads, 1 or key size)."""
    logs, gate = b.Reshape(b.precise(decay), [*[0] * (axes + 1), -1]), _GATES[node["gate_activation"]]
    if gate == "none":
        return b.Exp(logs)
    speed = b.Unsqueeze(b.Exp(given.a_log), axes=[1])
    logs = b.Add(logs, b.Reshape(given.dt_bias, b.ints(b.dim(given.a_log, 0), -1)))
    if gate == "softplus":
        return b.Exp(b.Mul(b.Neg(speed), b.Softplus(logs)))
    return b.Exp(b.Mul(precise_sigmoid(b, b.Mul(speed, logs)), node["gate_lower_bound"]))


def _recorded(b: Body, node: Node, given: _Operands[ir.Value], parts: list[ir.Value], lengths: ir.Value) -> ir.Value:
    """The output `state_update`, from parts that start with (batch, sequence)."""
    if given.captures is None:
        return b.Expand(b.constant(0, FLOAT), b.ints(b.dim(parts[0], 0), 0))
    counts = b.Min(b.Unsqueeze(b.cast(given.captures, INT64), axes=[1]), lengths)
    steps = np.arange(node["state_update_capacity"])
    kept = b.Less(steps, counts)
    kept = b.Unsqueeze(b.And(kept, b.cast(given.active, np.bool_)) if given.active else kept, axes=[2])
    places = b.Min(steps, b.Sub(b.dim(parts[0], 1), 1))
    records = (b.Where(kept, b.Reshape(b.Gather(part, places, axis=1), [0, 0, -1]), 0.0) for part in parts)
    return b.Concat(*(b.Flatten(record, axis=1) for record in records), axis=1)
