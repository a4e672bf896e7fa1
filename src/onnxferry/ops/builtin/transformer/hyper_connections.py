"""Hyper-connections, in which a model's residual stream has several branches. All compute in float."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import standardize
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import MICROSOFT, UP_TO_FLOAT, ramp, same_shape, sigmoid, wide
from onnxferry.ops.builtin.transformer.normalize import standardize_array
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_TYPES = {"T": UP_TO_FLOAT, "M": UP_TO_FLOAT}
_STREAMS = "(..., branches, hidden), or with `num_branches` (..., branches * hidden)."
_NUM_BRANCHES = Attribute("num_branches", int, 0, "0 if the branches have an axis of their own.")

BRANCHWISE_RMS_NORM = Op(
    MICROSOFT,
    "BranchwiseRMSNorm",
    doc="Divides each branch of `X` by its root mean square, and scales it.",
    inputs=[
        Input("X", "T", _STREAMS),
        Input("scale", "M", "(hidden), (branches, hidden) or (branches * hidden).", optional=True),
    ],
    outputs=[Output("Y", "T", "Shaped as `X`.")],
    types=_TYPES,
    attributes=[_NUM_BRANCHES, Attribute("epsilon", float, 1e-5, "Added to the mean square.")],
    examples=[Example([ramp(2, 6), ramp(6)], {"num_branches": 2})],
)

PRE_MIX = Op(
    MICROSOFT,
    "HyperConnectionPreMix",
    doc="The sum of `streams * pre_mix` over the branches, times `reduction_scale`.",
    inputs=[
        Input("streams", "T", _STREAMS),
        Input("pre_mix", "M", "(..., branches), (..., branches, 1 or hidden), or shaped as `streams`."),
    ],
    outputs=[Output("output", "T", "(..., hidden).")],
    types=_TYPES,
    attributes=[_NUM_BRANCHES, Attribute("reduction_scale", float, 1.0)],
    examples=[Example([ramp(2, 2, 3), ramp(2, 2)], {"reduction_scale": 0.5})],
)

POST_MIX = Op(
    MICROSOFT,
    "HyperConnectionPostMix",
    doc="Mixes the branches, and adds `post_mix * block_output` to each.",
    inputs=[
        Input("streams", "T", _STREAMS),
        Input("block_output", "T", "(..., hidden)."),
        Input("post_mix", "M", "(..., branches), or (..., branches, 1 or hidden)."),
        Input("stream_mix", "M", "(..., from branch, to branch). By default the identity.", optional=True),
    ],
    outputs=[Output("output", "T", "Shaped as `streams`.")],
    types=_TYPES,
    attributes=[_NUM_BRANCHES],
    examples=[Example([ramp(2, 2, 3), ramp(2, 3), ramp(2, 2), ramp(2, 2, 2)])],
)

SCALED_SILU = Op(
    MICROSOFT,
    "ScaledSiLU",
    doc="Computes `z * sigmoid(z)` of `z = alpha * X`. Both factors are rounded to the type of `X`.",
    inputs=[Input("X", "T"), Input("scale", "M", "One number, which replaces `alpha`.", optional=True)],
    outputs=[Output("Y", "T")],
    types=_TYPES,
    attributes=[Attribute("alpha", float, 1.0)],
    examples=[Example([ramp(2, 3)], {"alpha": 0.25})],
)


BRANCHWISE_RMS_NORM.shapes(same_shape)
POST_MIX.shapes(same_shape)
SCALED_SILU.shapes(same_shape)


def _outer_axes(node: Node, rank: int) -> int:
    """How many axes come before the branches."""
    outer = rank - (1 if node["num_branches"] else 2)
    if node["num_branches"] < 0 or outer < 0:
        node.refuse("num_branches", f"it does not fit an input of rank {rank}")
    return outer


def _in_branches(b: Body, node: Node, x: ir.Value, streams: ir.Value) -> ir.Value:
    """The streams or their gates, as float (..., branches, hidden or 1)."""
    outer = _outer_axes(node, b.rank(streams))
    if b.rank(x) == outer + 2:
        return b.precise(x)
    count = b.ints(node["num_branches"] or b.dim(streams, -2))
    return b.Reshape(b.precise(x), b.ints(*[0] * outer, count, b.Div(b.dim(x, -1), count)))


def _in_branches_array(node: Node, x: Array, streams: Array) -> Array:
    outer, count = _outer_axes(node, streams.ndim), node["num_branches"] or streams.shape[-2]
    return wide(x) if x.ndim == outer + 2 else wide(x).reshape(*x.shape[:outer], count, x.shape[-1] // count)


def _like(b: Body, node: Node, y: ir.Value, streams: ir.Value) -> ir.Value:
    return b.cast(b.Reshape(y, b.Shape(streams)) if node["num_branches"] else y, b.dtype(streams))


@BRANCHWISE_RMS_NORM.kernel
def _norm_kernel(node: Node, x: Array, scale: Array | None) -> Array:
    y = standardize_array(_in_branches_array(node, x, x), node["epsilon"], centre=False)[0]
    return np.asarray(y if scale is None else y * wide(scale).reshape(-1, y.shape[-1]), x.dtype).reshape(x.shape)


@BRANCHWISE_RMS_NORM.body
def _norm_body(b: Body, node: Node, x: ir.Value, scale: ir.Value | None) -> ir.Value:
    y = standardize(b, _in_branches(b, node, x, x), node["epsilon"], centre=False)[0]
    return _like(b, node, b.Mul(y, b.Reshape(b.precise(scale), b.ints(-1, b.dim(y, -1)))) if scale else y, x)


@PRE_MIX.kernel
def _pre_kernel(node: Node, x: Array, gates: Array) -> Array:
    total = (_in_branches_array(node, x, x) * _in_branches_array(node, gates, x)).sum(-2)
    return np.asarray(total * node["reduction_scale"], x.dtype)


@PRE_MIX.body
def _pre_body(b: Body, node: Node, x: ir.Value, gates: ir.Value) -> ir.Value:
    shares = b.Mul(_in_branches(b, node, x, x), _in_branches(b, node, gates, x))
    total = b.ReduceSum(shares, axes=[_outer_axes(node, b.rank(x))], keepdims=0)
    return b.cast(b.Mul(total, node["reduction_scale"]), b.dtype(x))


@POST_MIX.kernel
def _post_kernel(node: Node, x: Array, block: Array, gates: Array, mix: Array | None) -> Array:
    kept = _in_branches_array(node, x, x)
    kept = kept if mix is None else wide(mix).swapaxes(-1, -2) @ kept
    return np.asarray(kept + _in_branches_array(node, gates, x) * wide(block)[..., None, :], x.dtype).reshape(x.shape)


@POST_MIX.body
def _post_body(b: Body, node: Node, x: ir.Value, block: ir.Value, gates: ir.Value, mix: ir.Value | None) -> ir.Value:
    kept, outer = _in_branches(b, node, x, x), _outer_axes(node, b.rank(x))
    if mix is not None:
        kept = b.MatMul(b.Transpose(b.precise(mix), perm=[*range(outer), outer + 1, outer]), kept)
    added = b.Mul(_in_branches(b, node, gates, x), b.Unsqueeze(b.precise(block), axes=[outer]))
    return _like(b, node, b.Add(kept, added), x)


@SCALED_SILU.kernel
def _silu_kernel(node: Node, x: Array, scale: Array | None) -> Array:
    z = wide(np.asarray(wide(x) * (node["alpha"] if scale is None else wide(scale)), x.dtype))
    return np.asarray(z * wide(sigmoid(z).astype(x.dtype)), x.dtype)


@SCALED_SILU.body
def _silu_body(b: Body, node: Node, x: ir.Value, scale: ir.Value | None) -> ir.Value:
    def rounded(value: ir.Value) -> ir.Value:
        return b.precise(b.cast(value, b.dtype(x)))

    z = rounded(b.Mul(b.precise(x), b.precise(scale) if scale else node["alpha"]))
    return b.cast(b.Mul(z, rounded(b.Sigmoid(z))), b.dtype(x))
