"""TensorRT's EfficientNMS plug-in."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import one_of, sigmoid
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

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
# The plug-in looks at this many of an image's best scores.
_CANDIDATES = 5000

NMS = Op(
    "TRT",
    "EfficientNMS_TRT",
    doc=f"""Picks the best boxes of each image by non-maximum suppression, and pads them to a fixed number.

    Each pair of a box and a class is a candidate. Of an image's {_CANDIDATES} best, those that reach
    `score_threshold` are taken best first, unless an earlier one of the same class overlaps them by `iou_threshold`
    or more. Equal scores go in the order of the input, where TensorRT promises no order. A candidate below the
    threshold is never given, and float16 is computed as float.
    """,
    aliases=["trt.plugins::EfficientNMS_TRT", "EfficientNMS_TRT"],
    inputs=[
        Input("boxes", "T", "[N, boxes, 4], [N, boxes, 1, 4], or [N, boxes, classes, 4]."),
        Input("scores", "T", "[N, boxes, classes], with or without a last axis of size 1."),
        Input("anchors", "T", "[1, boxes, 4] or [N, boxes, 4]. If given, boxes are relative to these.", optional=True),
    ],
    outputs=[
        Output("num_detections", "int32", "[N, 1]. The places after these hold zeros."),
        Output("detection_boxes", "T", "[N, max_output_boxes, 4], as two corners."),
        Output("detection_scores", "T", "[N, max_output_boxes]."),
        Output("detection_classes", "int32", "[N, max_output_boxes]."),
    ],
    types={"T": ("float", "float16")},
    attributes=[
        Attribute("score_threshold", float, 0.5),
        Attribute("iou_threshold", float, 0.5),
        Attribute("max_output_boxes", int, 100),
        Attribute("background_class", int, -1, "A class to leave out."),
        Attribute("score_activation", int, 0, "1 if the scores are logits, to which a sigmoid is applied."),
        Attribute("box_coding", int, 0, "0 if boxes and anchors are two corners, 1 if they are a centre and a size."),
        Attribute("class_agnostic", int, 0, "1 lets boxes of different classes suppress each other."),
        *PLUGIN_ATTRIBUTES,
    ],
    examples=[
        Example(
            [
                np.array([[[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 7]]], np.float32),
                np.array([[[0.9, 0.1], [0.8, 0.6], [0.7, 0.2]]], np.float32),
            ],
            {"max_output_boxes": 4},
            outputs=[
                np.array([[3]], np.int32),
                np.array([[[0, 0, 4, 4], [5, 5, 6, 7], [0, 0, 4, 3], [0, 0, 0, 0]]], np.float32),
                np.array([[0.9, 0.7, 0.6, 0]], np.float32),
                np.array([[0, 0, 1, 0]], np.int32),
            ],
            not_on_ort="Only TensorRT has a kernel.",
        )
    ],
)


def _lowest_score(node: Node) -> float:
    """The threshold on the scores as they come, once the attributes have proved sound."""
    one_of(node, "box_coding", (0, 1))
    check_version(node)
    if node["max_output_boxes"] < 1:
        node.refuse("max_output_boxes", "it must be positive")
    threshold = np.float32(node["score_threshold"])
    if not node["score_activation"]:
        return float(threshold)
    if not 0 < threshold < 1:
        return math.inf if threshold >= 1 else -(2.0**15)
    return float(np.log(threshold / (1 - threshold)))


@NMS.shapes
def _shapes(node: Node, boxes: TensorInfo, scores: TensorInfo, anchors: TensorInfo | None) -> list[TensorInfo]:
    shape = [boxes.dim(0), node["max_output_boxes"]]
    count, classes = TensorInfo(_INT32, [shape[0], 1]), TensorInfo(_INT32, shape)
    return [count, boxes.with_shape([*shape, 4]), boxes.with_shape(shape), classes]


@NMS.kernel
def _kernel(node: Node, boxes: Array, scores: Array, anchors: Array | None) -> list[Array]:
    lowest, (images, places, classes), most = _lowest_score(node), scores.shape[:3], node["max_output_boxes"]
    corners = _corners(node, (boxes if boxes.ndim == 4 else boxes[:, :, None]).astype(np.float32), anchors)
    corners = np.broadcast_to(corners, (images, places, classes, 4))
    counts, kept_classes = np.zeros((images, 1), np.int32), np.zeros((images, most), np.int32)
    kept_boxes, kept_scores = np.zeros((images, most, 4), boxes.dtype), np.zeros((images, most), boxes.dtype)
    for image, row in enumerate(scores.reshape(images, places * classes).astype(np.float32)):
        order = np.flatnonzero((row >= lowest) & (np.arange(row.size) % classes != node["background_class"]))
        order = order[np.argsort(-row[order], kind="stable")][:_CANDIDATES]
        for slot in range(most):
            if not order.size:
                break
            found, kinds, score = corners[image, order // classes, order % classes], order % classes, row[order[0]]
            counts[image], kept_boxes[image, slot], kept_classes[image, slot] = slot + 1, found[0], kinds[0]
            kept_scores[image, slot] = sigmoid(score) if node["score_activation"] else score
            rivals = (kinds == kinds[0]) | bool(node["class_agnostic"])
            order = order[1:][~(rivals & (overlaps_with_first(found) >= np.float32(node["iou_threshold"])))[1:]]
    return [counts, kept_boxes, kept_scores, kept_classes]


def _halves(boxes: Array, *, ordered: bool = False) -> tuple[Array, Array]:
    first, second = boxes[..., :2], boxes[..., 2:]
    return (np.minimum(first, second), np.maximum(first, second)) if ordered else (first, second)


def _corners(node: Node, boxes: Array, anchors: Array | None) -> Array:
    is_corners = node["box_coding"] == 0
    first, second = _halves(boxes, ordered=is_corners and anchors is not None)
    if anchors is not None:
        base, extent = _halves(anchors[:, :, None].astype(np.float32), ordered=is_corners)
        first, second = (
            (first + base, second + extent) if is_corners else (first * extent + base, extent * np.exp(second))
        )
    return np.concatenate([first, second] if is_corners else [first - second / 2, first + second / 2], -1)


@NMS.body
def _body(b: Body, node: Node, boxes: ir.Value, scores: ir.Value, anchors: ir.Value | None) -> list[ir.Value]:
    dtype, most, classes = b.dtype(boxes), node["max_output_boxes"], b.dim(scores, 2)
    all_classes = b.count_to(classes)
    table = b.Reshape(b.cast(scores, _FLOAT), b.ints(0, 0, classes))
    eligible = b.GreaterOrEqual(table, _lowest_score(node))
    if node["background_class"] >= 0:
        eligible = b.And(eligible, b.Not(b.Equal(all_classes, node["background_class"])))
    rows = b.Flatten(b.Where(eligible, table, -math.inf), axis=1)
    count = b.Min(b.dim(rows, 1), _CANDIDATES)
    best, order = b.outputs("TopK", 2, rows, count, axis=1)
    kinds, places = b.Mod(order, classes), b.Div(order, classes)
    listed = b.Reshape(b.cast(boxes, _FLOAT), [0, -1, 4])
    found = take_boxes(b, listed, b.Div(order, b.Div(b.dim(rows, 1), b.dim(listed, 1))))
    if anchors is not None:
        anchors = take_boxes(b, b.Expand(b.cast(anchors, _FLOAT), b.ints(b.dim(rows, 0), 1, 1)), places)
    found = _build_corners(b, node, found, anchors)

    ranks = ranks_of(b, b.Greater(best, -math.inf), count)
    by_class = b.Unsqueeze(ranks, axes=[1])
    if not node["class_agnostic"]:
        by_class = b.Where(b.Equal(b.Unsqueeze(kinds, axes=[1]), b.Unsqueeze(all_classes, axes=[1])), by_class, 0)
    # NonMaxSuppression suppresses above its threshold, and the plug-in at it too: at 0, all but a class's first.
    threshold = np.float32(node["iou_threshold"])
    below = np.nextafter(threshold, np.float32(-1))
    _, kept, is_kept = best_places(b, survivors(b, found, by_class, ranks, most if threshold > 0 else 1, below), most)
    kept_scores = b.GatherElements(best, kept, axis=1)
    return [
        b.ReduceSum(b.cast(is_kept, _INT32), axes=[1]),
        b.cast(b.Where(b.Unsqueeze(is_kept, axes=[2]), take_boxes(b, found, kept), 0), dtype),
        b.cast(b.Where(is_kept, b.Sigmoid(kept_scores) if node["score_activation"] else kept_scores, 0), dtype),
        b.cast(b.Where(is_kept, b.GatherElements(kinds, kept, axis=1), 0), _INT32),
    ]


def _build_corners(b: Body, node: Node, boxes: ir.Value, anchors: ir.Value | None) -> ir.Value:
    if node["box_coding"] == 0:
        if anchors is None:
            return boxes
        halves = [b.split(each, [2, 2], axis=2) for each in (boxes, anchors)]
        return b.Add(*(b.Concat(b.Min(*pair), b.Max(*pair), axis=2) for pair in halves))
    centre, size = b.split(boxes, [2, 2], axis=2)
    if anchors is not None:
        base, extent = b.split(anchors, [2, 2], axis=2)
        centre, size = b.Add(b.Mul(centre, extent), base), b.Mul(extent, b.Exp(size))
    half = b.Mul(size, 0.5)
    return b.Concat(b.Sub(centre, half), b.Add(centre, half), axis=2)
