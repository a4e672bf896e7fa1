"""The BatchedNMS plug-ins: TensorRT's two, and mmdeploy's, which derives from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT
from onnxferry.ops.builtin.vision.suppression import (
    PLUGIN_ATTRIBUTES,
    best_places,
    check_version,
    overlaps_with_first,
    ranks_of,
    survivors,
    take_boxes,
)
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_INT32 = ir.DataType.INT32
_DOC = """Picks the best boxes of each image by non-maximum suppression, and pads them to a fixed number.

Of each class's `{top}` best scores, those above the score threshold are taken best first, unless an earlier one of
the class overlaps them by more than the other threshold. An image keeps the `{keep}` best of all classes. Equal scores
go by class, then by box. Unused places hold zeros, and the class -1. With fewer than `{keep}` candidates in a class the
plug-in leaves its outputs unwritten, where this definition goes on as usual.
"""
_INPUTS = [
    Input("boxes", "T", "[N, boxes, 1, 4] or [N, boxes, classes, 4], as two corners."),
    Input("scores", "T", "[N, boxes, classes], with or without a last axis of size 1."),
]
_BOXES = np.array([[[[0, 0, 4, 4]], [[0, 0, 4, 3]], [[5, 5, 6, 7]]]], np.float32)
_SCORES = np.array([[[0.9, 0.1], [0.8, 0.2], [0.1, 0.7]]], np.float32)
_KEPT = np.array([[[0, 0, 4, 4, 0.9], [5, 5, 6, 7, 0.7], [0, 0, 0, 0, 0]]], np.float32)


@dataclass(frozen=True)
class _Rule:
    classes: int
    background: int
    top: int
    keep: int
    lowest: float
    overlap: float
    clips: bool
    #: Whether the corners of a box may come in any order. Otherwise a flipped box overlaps none.
    orders_corners: bool = False
    #: What is added to the sides of a box, and to those of an intersection.
    margins: tuple[int, int] = (0, 0)


def _rule(node: Node, dtype: ir.DataType, classes: int | None) -> _Rule:
    is_tensorrt = "topK" in node.attributes
    names = _TENSORRT_NAMES if is_tensorrt else _MMDEPLOY_NAMES
    check_version(node)
    if classes not in (None, node[names[0]]):
        node.refuse(names[0], f"the scores have {classes} classes")
    for name in names[2:4] if is_tensorrt else names[3:4]:
        if node[name] < 1:
            node.refuse(name, "it must be positive")
    for name in names[4:6]:
        if node[name] < 0:
            node.refuse(name, "it must not be negative")
    rule = _Rule(*(node[name] for name in names))
    if not is_tensorrt:
        return rule
    if dtype == ir.DataType.FLOAT16 and 0 < node["scoreBits"] <= 10:
        node.refuse("scoreBits", "sorting float16 scores by some of their bits is not covered")
    margins = (0, 0) if node["isNormalized"] else (1, int(bool(node["caffeSemantics"])))
    return replace(rule, orders_corners=True, margins=margins)


def _select_array(node: Node, boxes: Array, scores: Array) -> tuple[Array, Array, Array]:
    """For each image and place: the box with its score, the class, and which of the boxes it is."""
    rule = _rule(node, ir.DataType.from_numpy(boxes.dtype), scores.shape[2])
    images, count, shared = len(boxes), boxes.shape[1], boxes.shape[2] == 1
    table = scores.reshape(images, count, rule.classes).astype(np.float32)
    corners = np.broadcast_to(boxes, (*table.shape, 4)).astype(np.float32)
    detections, labels = np.zeros((images, rule.keep, 5), boxes.dtype), np.full((2, images, rule.keep), -1, np.int32)
    for image in range(images):
        found = []
        for kind in sorted(set(range(rule.classes)) - {rule.background}):
            column = table[image, :, kind]
            order = np.flatnonzero(column > np.float32(rule.lowest))
            order = order[np.argsort(-column[order], kind="stable")][: rule.top if rule.top > 0 else count]
            for _ in range(rule.keep):
                if order.size:
                    found.append((-column[order[0]], kind, order[0]))
                    overlaps = overlaps_with_first(corners[image, order, kind], rule.orders_corners, rule.margins)
                    order = order[1:][~(overlaps > np.float32(rule.overlap))[1:]]
        for slot, (score, kind, place) in enumerate(sorted(found)[: rule.keep]):
            box = corners[image, place, kind]
            detections[image, slot] = [*(box.clip(0, 1) if rule.clips else box), -score]
            labels[:, image, slot] = kind, place if shared else kind * count + place
    return detections, labels[0], labels[1]


def _select(b: Body, node: Node, boxes: ir.Value, scores: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """`_select_array` in standard ops. It works on [N, classes, candidates], best first."""
    rule, count = _rule(node, b.dtype(boxes), b.size(scores, 2)), b.dim(boxes, 1)
    table = b.Transpose(b.Reshape(b.cast(scores, FLOAT), [0, 0, rule.classes]), perm=[0, 2, 1])
    eligible = b.Greater(table, rule.lowest)
    if 0 <= rule.background < rule.classes:
        eligible = b.And(eligible, (np.arange(rule.classes) != rule.background)[:, None])
    fixed, top = b.size(boxes, 1), rule.top if rule.top > 0 else 2**31
    candidates = b.Min(count, top) if fixed is None else b.ints(min(fixed, top))
    best, order = b.outputs("TopK", 2, b.Where(eligible, table, 0), candidates, axis=2)
    # Boxes that are shared count from 0 in each class.
    order = b.Add(order, b.Unsqueeze(b.Mul(b.count_to(b.dim(boxes, 2)), count), axes=[1]))
    listed = b.Reshape(b.Transpose(b.cast(boxes, FLOAT), perm=[0, 2, 1, 3]), [0, -1, 4])
    found = take_boxes(b, listed, b.Flatten(order, axis=1))
    rows = b.Flatten(best, axis=2)
    low, high = b.split(b.Reshape(found, b.ints(b.dim(rows, 0), candidates, 4)), [2, 2], axis=2)
    if rule.orders_corners:
        low, high = b.Min(low, high), b.Max(low, high)
    ranks = ranks_of(b, b.Greater(rows, 0), candidates)
    survives = (_survivors_with_margins if rule.margins[0] else _survivors)(b, rule, low, high, ranks)
    left = b.Flatten(b.Reshape(b.Where(survives, rows, 0), b.Shape(best)), axis=1)
    kept_scores, kept, is_kept = best_places(b, left, rule.keep)
    corners = take_boxes(b, found, kept)
    corners = b.Where(b.Unsqueeze(is_kept, axes=[2]), b.Clip(corners, 0, 1) if rule.clips else corners, 0)
    detections = b.cast(b.Concat(corners, b.Unsqueeze(kept_scores, axes=[2]), axis=2), b.dtype(boxes))
    labels, places = b.Div(kept, candidates), b.GatherElements(b.Flatten(order, axis=1), kept, axis=1)
    return detections, b.cast(b.Where(is_kept, labels, -1), _INT32), b.cast(b.Where(is_kept, places, -1), _INT32)


def _survivors(b: Body, rule: _Rule, low: ir.Value, high: ir.Value, ranks: ir.Value) -> ir.Value:
    # NonMaxSuppression would turn a flipped box around, and lets an empty one be.
    boxes = b.Concat(low, b.Max(low, high), axis=2)
    return b.Greater(survivors(b, boxes, b.Unsqueeze(ranks, axes=[1]), ranks, rule.keep, rule.overlap), 0)


def _survivors_with_margins(b: Body, rule: _Rule, low: ir.Value, high: ir.Value, ranks: ir.Value) -> ir.Value:
    """No boxes make NonMaxSuppression measure overlaps this way, so a Loop takes one box of each class at a time."""
    areas = b.ReduceProd(b.Add(b.Sub(high, low), 1), axes=[2], keepdims=0)

    def step(index: ir.Value, left: ir.Value, kept: ir.Value) -> Sequence[ir.Value]:
        first = b.ArgMax(left, axis=1)
        own_low, own_high = (b.GatherND(x, b.Unsqueeze(first, axes=[2]), batch_dims=1) for x in (low, high))
        sides = b.Sub(b.Min(high, own_high), b.Max(low, own_low))
        sides = b.Add(b.Where(b.Less(b.ReduceMin(sides, axes=[2]), 0), 0, sides), rule.margins[1])
        shared = b.ReduceProd(sides, axes=[2], keepdims=0)
        overlaps = b.Div(shared, b.Sub(b.Add(b.GatherElements(areas, first, axis=1), areas), shared))
        taken = b.And(b.Equal(left, b.GatherElements(left, first, axis=1)), b.Greater(left, 0))
        return [b.Where(b.Or(taken, b.Greater(overlaps, rule.overlap)), 0, left), b.Or(kept, taken)]

    return b.loop(rule.keep, [ranks, b.Less(ranks, 0)], step)[1]


def _required(names: Sequence[str]) -> list[Attribute]:
    """In the order of `_Rule`."""
    docs = ("", "A class to leave out, or -1.", "The candidates in each class.", "The places in the outputs.", "", "")
    kinds = (int, int, int, int, float, float)
    return [
        *(Attribute(name, kind, None, doc, required=True) for name, kind, doc in zip(names, kinds, docs, strict=False)),
        Attribute(names[6], int, 1, "1 clips the boxes that are given to between 0 and 1."),
    ]


_TENSORRT_NAMES = ["numClasses", "backgroundLabelId", "topK", "keepTopK", "scoreThreshold", "iouThreshold", "clipBoxes"]
_MMDEPLOY_NAMES = ["num_classes", "background_label_id", "topk", "keep_topk", "score_threshold", "iou_threshold"]
_MMDEPLOY_NAMES += ["clip_boxes"]
_EXAMPLE = (2, -1, 3, 3, 0.3, 0.5, 0)


def _tensorrt(name: str, count_shape: list[int]) -> Op:
    count = np.full([1, *count_shape], 2, np.int32)
    op = Op(
        "TRT",
        name,
        doc=_DOC.format(top="topK", keep="keepTopK") + "Float16 is computed as float.",
        aliases=[f"trt.plugins::{name}", name],
        inputs=_INPUTS,
        outputs=[
            Output("num_detections", "int32", "[N, 1]." if count_shape else "[N]."),
            Output("nmsed_boxes", "T", "[N, keepTopK, 4]."),
            Output("nmsed_scores", "T", "[N, keepTopK]."),
            Output("nmsed_classes", "T", "[N, keepTopK]."),
        ],
        types={"T": ("float", "float16")},
        attributes=[
            *_required(_TENSORRT_NAMES),
            Attribute("isNormalized", int, None, "0 adds 1 to the sides of a box, for its area.", required=True),
            Attribute("caffeSemantics", int, 1, "With isNormalized=0, 1 adds 1 to those of an intersection too."),
            Attribute("shareLocation", int, 1, "The shape of `boxes` tells the same."),
            Attribute("scoreBits", int, 16, "From 1 to 10 it is refused for float16."),
            *PLUGIN_ATTRIBUTES,
        ],
        examples=[
            Example(
                [_BOXES, _SCORES],
                dict(zip(_TENSORRT_NAMES, _EXAMPLE, strict=True), isNormalized=0),
                outputs=[count, _KEPT[..., :4], _KEPT[..., 4], np.array([[0, 1, -1]], np.float32)],
            )
        ],
    )

    @op.shapes
    def shapes(node: Node, boxes: TensorInfo, scores: TensorInfo) -> list[TensorInfo]:
        shape = [boxes.dim(0), node["keepTopK"]]
        count = TensorInfo(_INT32, [shape[0], *count_shape])
        return [count, boxes.with_shape([*shape, 4]), boxes.with_shape(shape), boxes.with_shape(shape)]

    @op.kernel
    def kernel(node: Node, boxes: Array, scores: Array) -> list[Array]:
        kept, labels, _ = _select_array(node, boxes, scores)
        count = (labels >= 0).sum(1, np.int32, keepdims=bool(count_shape))
        return [count, kept[..., :4], kept[..., 4], labels.astype(boxes.dtype)]

    @op.body
    def body(b: Body, node: Node, boxes: ir.Value, scores: ir.Value) -> list[ir.Value]:
        kept, labels, _ = _select(b, node, boxes, scores)
        count = b.ReduceSum(b.cast(b.Greater(labels, -1), _INT32), axes=[1], keepdims=len(count_shape))
        return [
            count,
            b.Slice(kept, [0], [4], [2]),
            b.Gather(kept, np.int64(4), axis=2),
            b.cast(labels, b.dtype(boxes)),
        ]

    return op


TENSORRT = [_tensorrt("BatchedNMS_TRT", []), _tensorrt("BatchedNMSDynamic_TRT", [1])]
MMDEPLOY = Op(
    "mmdeploy",
    "TRTBatchedNMS",
    doc=_DOC.format(top="topk", keep="keep_topk") + "A `topk` below 1 stands for all boxes.",
    inputs=_INPUTS,
    outputs=[
        Output("dets", "T", "[N, keep_topk, 5]: two corners and the score."),
        Output("labels", "int32", "[N, keep_topk]."),
        Output(
            "index", "int32", "[N, keep_topk]: which box, counted class by class if each has its own.", optional=True
        ),
    ],
    types={"T": ("float",)},
    attributes=[
        *_required(_MMDEPLOY_NAMES),
        Attribute("is_normalized", int, 0, "It has no effect."),
        Attribute("return_index", int, 0, "1 if there is the output `index`."),
        *PLUGIN_ATTRIBUTES,
    ],
    examples=[
        Example(
            [_BOXES, _SCORES],
            dict(zip(_MMDEPLOY_NAMES, _EXAMPLE, strict=True), return_index=1),
            outputs=[_KEPT, np.array([[0, 1, -1]], np.int32), np.array([[0, 2, -1]], np.int32)],
        )
    ],
)
MMDEPLOY.kernel(_select_array)
MMDEPLOY.body(_select)


@MMDEPLOY.shapes
def _shapes(node: Node, boxes: TensorInfo, scores: TensorInfo) -> list[TensorInfo]:
    shape = [boxes.dim(0), node["keep_topk"]]
    return [boxes.with_shape([*shape, 5]), TensorInfo(_INT32, shape), TensorInfo(_INT32, shape)]
