"""Chooses experts for MoE and QMoE, by groups."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import precise_sigmoid
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import MICROSOFT, UP_TO_FLOAT, ramp, sigmoid, wide
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_LEAST_WEIGHT = 1e-20

GROUP_ROUTER = Op(
    MICROSOFT,
    "MoEGroupRouter",
    doc="""Chooses each token's best groups of experts, and then the best experts in those.

    An expert's weight is `sigmoid(logits)`, and its score is that plus `expert_bias`. A group's score is the sum of
    its `group_topk` best. Of equals, the earlier wins. A node has either the first output or the other two.

    ONNX Runtime's Sigmoid, like its kernel of this op, is off by up to 1e-7. So where a chosen expert's logit is
    below -7, `router_probs` differs between runtimes.
    """,
    inputs=[
        Input("logits", "T", "(..., experts), or with `projection_weight` (tokens, width)."),
        Input("expert_bias", "float", "(experts)."),
        Input("projection_weight", "T", "Makes the logits: (experts, width). Not with `router_probs`.", optional=True),
    ],
    outputs=[
        Output("router_probs", "T", "(tokens, experts): `log(max(weight, 1e-20))` of the chosen.", optional=True),
        Output("selection_scores", "float", "(tokens, experts): every score.", optional=True),
        Output("router_weights", "float", "(tokens, experts): every weight.", optional=True),
    ],
    types={"T": UP_TO_FLOAT},
    attributes=[
        Attribute("top_k", int, None, "How many experts are chosen, if the chosen groups have so many.", required=True),
        Attribute("n_group", int, 1, "How many groups of neighbours the experts form."),
        Attribute("topk_group", int, 1, "How many groups are chosen."),
        Attribute("group_topk", int, 2, "How many experts count towards a group's score, at most."),
        Attribute("router_sentinel", float, -10000.0, "What `router_probs` holds for the other experts."),
    ],
    examples=[Example([ramp(1, 3, 9), ramp(9)], {"top_k": 3, "n_group": 3, "topk_group": 2}, outputs=1)],
)


def _check_form(node: Node, projection: object, experts: int | None) -> None:
    for name in ("top_k", "n_group", "topk_group", "group_topk"):
        if node[name] < 1:
            node.refuse(name, "it must be positive")
    if node["topk_group"] > node["n_group"] or (experts or 0) % node["n_group"]:
        node.refuse("n_group", "it must divide the number of experts, and be at least topk_group")
    if node.wants(0) and (node.wants(1) or node.wants(2) or projection is not None):
        node.refuse("output router_probs", "it excludes the other outputs, and the input projection_weight")


@GROUP_ROUTER.kernel
def _kernel(node: Node, x: Array, bias: Array, projection: Array | None) -> list[Array | None]:
    _check_form(node, projection, bias.size)
    rows = wide(x).reshape(-1, x.shape[-1])
    weights = sigmoid(rows if projection is None else rows @ wide(projection).T)
    scores = weights + bias
    if not node.wants(0):
        return [None, scores, weights]
    routed = np.full(scores.shape, node["router_sentinel"], np.float32)
    groups = np.arange(bias.size).reshape(node["n_group"], -1)
    for token, own in enumerate(scores):
        totals = np.sort(-own[groups])[:, : node["group_topk"]].sum(1)
        members = np.sort(groups[np.argsort(totals, kind="stable")[: node["topk_group"]]], None)
        chosen = members[np.argsort(-own[members], kind="stable")[: node["top_k"]]]
        routed[token, chosen] = np.log(np.maximum(weights[token, chosen], _LEAST_WEIGHT))
    return [routed.astype(x.dtype)]


@GROUP_ROUTER.body
def _body(b: Body, node: Node, x: ir.Value, bias: ir.Value, projection: ir.Value | None) -> list[ir.Value | None]:
    _check_form(node, projection, b.size(bias, 0))
    logits = b.Reshape(b.precise(x), b.ints(-1, b.dim(x, -1)))
    if projection is not None:
        logits = b.Gemm(logits, b.precise(projection), transB=1)
    if not node.wants(0):
        weights = precise_sigmoid(b, logits)
        return [None, b.Add(weights, bias), weights]
    weights = b.Sigmoid(logits)
    scores = b.Add(weights, bias)
    members = _members(b, node, scores)
    count = b.Min(b.dim(members, 1), node["top_k"])
    chosen = b.GatherElements(
        members, b.outputs("TopK", 2, b.GatherElements(scores, members, axis=1), count)[1], axis=1
    )
    logs = b.Log(b.Max(b.GatherElements(weights, chosen, axis=1), _LEAST_WEIGHT))
    others = b.Expand(np.float32(node["router_sentinel"]), b.Shape(logits))
    return [b.cast(b.ScatterElements(others, chosen, logs, axis=1), b.dtype(x))]


def _members(b: Body, node: Node, scores: ir.Value) -> ir.Value:
    """The experts in each token's best groups. They are in ascending order, which decides between equals."""
    count, experts = node["topk_group"], b.dim(scores, 1)
    groups = b.Reshape(b.count_to(experts), [node["n_group"], -1])
    best, _ = b.outputs("TopK", 2, b.Gather(scores, groups, axis=1), b.Min(b.dim(groups, 1), node["group_topk"]))
    _, chosen = b.outputs("TopK", 2, b.ReduceSum(best, axes=[2], keepdims=0), [count])
    ordered, _ = b.outputs("TopK", 2, chosen, [count], largest=0)
    return b.Flatten(b.Gather(groups, ordered), axis=1)
