"""What the plug-ins for non-maximum suppression share."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT
from onnxferry.ops.definition import Attribute, Node

PLUGIN_ATTRIBUTES = [Attribute("plugin_version", str, "1"), Attribute("plugin_namespace", str, "")]


def check_version(node: Node) -> None:
    if node["plugin_version"] != "1":
        node.refuse("plugin_version", "only version 1 is known")


def overlaps_with_first(boxes: Array, orders_corners: bool = True, margins: tuple[int, int] = (0, 0)) -> Array:
    """Intersection over union. `margins` are added to the sides of a box, and to those of an intersection."""
    low, high = boxes[:, :2], boxes[:, 2:]
    if orders_corners:
        low, high = np.minimum(low, high), np.maximum(low, high)
    sides = np.minimum(high, high[0]) - np.maximum(low, low[0])
    # Boxes that lie apart meet in a point, to which the margin is added all the same.
    shared = (np.where((sides < 0).any(1, keepdims=True), 0, sides) + margins[1]).prod(1)
    areas = (high - low + margins[0]).prod(1)
    return np.where(shared > 0, shared / (areas[0] + areas - shared), 0)


def ranks_of(b: Body, is_candidate: ir.Value, count: ir.Value) -> ir.Value:
    """They stand in for rows of sorted scores, so that no runtime has equal ones to order. 0 marks no candidate."""
    return b.Where(is_candidate, b.Range(b.cast(b.scalar(count), FLOAT), 0, -1), 0)


def survivors(b: Body, boxes: ir.Value, by_class: ir.Value, ranks: ir.Value, most: int, overlap: float) -> ir.Value:
    """The ranks of the boxes that NonMaxSuppression keeps, and 0 for the others. `by_class` has an axis of classes."""
    limits = (np.array([limit], np.float32) for limit in (np.clip(overlap, 0, 1), 0.5))
    chosen = b.Gather(b.NonMaxSuppression(boxes, by_class, [most], *limits), [0, 2], axis=1)
    return b.ScatterND(b.Mul(ranks, 0), chosen, b.GatherND(ranks, chosen))


def best_places(b: Body, rows: ir.Value, count: int) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The largest positive numbers of each row and their places, both padded with zeros, and which are no padding."""
    best, places = b.outputs("TopK", 2, b.Pad(rows, [0, 0, 0, count]), [count], axis=1)
    is_kept = b.Greater(best, 0)
    return best, b.Where(is_kept, places, 0), is_kept


def take_boxes(b: Body, boxes: ir.Value, places: ir.Value) -> ir.Value:
    return b.GatherElements(boxes, b.Tile(b.Unsqueeze(places, axes=[2]), [1, 1, 4]), axis=1)
