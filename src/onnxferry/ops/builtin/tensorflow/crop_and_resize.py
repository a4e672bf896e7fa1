"""CropAndResize."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.definition import Attribute, DeclaredDim, Example, Input, Node, Op, Output, TensorInfo

_INPUTS = [
    np.sin(np.arange(120, dtype=np.float32)).reshape(2, 3, 4, 5),
    np.array([[0.1, 0.2, 0.9, 0.7], [1, -0.3, 0, 1]], np.float32),
    np.array([1, 0], np.int32),
    np.array([3, 4], np.int32),
]

CROP_AND_RESIZE = Op(
    "com.microsoft",
    "CropAndResize",
    doc="""Cuts boxes out of images and resizes them to one size, as `tf.image.crop_and_resize` does.

    The first and last sample of a row or column lie on the box's edges. A single sample lies in its middle.
    """,
    inputs=[
        Input("X", "T", "[N, C, H, W]."),
        Input("rois", "T", "[R, 4]: y1, x1, y2, x2, where 0 is the centre of the first pixel and 1 that of the last."),
        Input("batch_indices", "int32", "[R]. The image of each box."),
        Input("crop_size", "int32", "The height and width of a result."),
    ],
    outputs=[Output("Y", "T", "[R, C, height, width].")],
    types={"T": ("float", "float16", "double")},
    attributes=[
        Attribute("mode", str, "bilinear", "bilinear or nearest."),
        Attribute("extrapolation_value", float, 0.0, "The value of a sample outside the image."),
    ],
    examples=[Example(_INPUTS, {"extrapolation_value": 0.5}), Example(_INPUTS, {"mode": "nearest"})],
)


class _Samples(NamedTuple):
    """Where the samples of each box lie along one axis, shaped to broadcast to [R, height, width]."""

    inside: ir.Value
    #: The nearest pixel, or the pixels before and after.
    pixels: list[ir.Value]
    fraction: ir.Value


def _is_nearest(node: Node) -> bool:
    if node["mode"].lower() not in ("bilinear", "nearest"):
        node.refuse("mode", "it must be bilinear or nearest")
    return bool(node["mode"].lower() == "nearest")


@CROP_AND_RESIZE.shapes
def _shapes(node: Node, x: TensorInfo, boxes: TensorInfo, images: TensorInfo, size: TensorInfo) -> TensorInfo:
    crop: list[DeclaredDim] = [None, None] if size.value is None else size.value.tolist()
    return x.with_shape([boxes.dim(0), x.dim(1), *crop])


@CROP_AND_RESIZE.kernel
def _kernel(node: Node, x: Array, boxes: Array, images: Array, size: Array) -> Array:
    if ((images < 0) | (images >= len(x))).any():
        node.refuse("batch_indices", f"there are only {len(x)} images")
    boxes = boxes.astype(np.promote_types(x.dtype, np.float32))
    places = []
    for axis, count in enumerate(size.tolist()):
        start, end, last = boxes[:, [axis]], boxes[:, [axis + 2]], x.shape[2 + axis] - 1
        line = start * last + np.arange(count, dtype=boxes.dtype) * ((end - start) * last / max(count - 1, 1))
        line[:, -1:] = end * last if count > 1 else (start + end) / 2 * last
        places.append(line)
    y, z = np.broadcast_arrays(places[0][:, :, None], places[1][:, None, :])
    inside = (y >= 0) & (y <= x.shape[2] - 1) & (z >= 0) & (z <= x.shape[3] - 1)
    y, z = np.where(inside, y, 0), np.where(inside, z, 0)

    def pixels(rows: Array, columns: Array) -> Array:
        return np.asarray(x[images[:, None, None], :, rows.astype(int), columns.astype(int)], boxes.dtype)

    def between(first: Array, second: Array, place: Array) -> Array:
        return np.asarray(first + (second - first) * (place % 1)[..., None])

    if _is_nearest(node):
        result = pixels(np.floor(y) + (y % 1 >= 0.5), np.floor(z) + (z % 1 >= 0.5))
    else:
        top, bottom = (between(pixels(r, np.floor(z)), pixels(r, np.ceil(z)), z) for r in (np.floor(y), np.ceil(y)))
        result = between(top, bottom, y)
    return np.where(inside[..., None], result, node["extrapolation_value"]).transpose(0, 3, 1, 2).astype(x.dtype)


@CROP_AND_RESIZE.body
def _body(b: Body, node: Node, x: ir.Value, boxes: ir.Value, images: ir.Value, size: ir.Value) -> ir.Value:
    rows, columns = (_samples(b, node, x, b.precise(boxes), size, axis) for axis in (0, 1))
    table = b.Reshape(b.Transpose(b.precise(x), perm=[0, 2, 3, 1]), b.ints(-1, b.dim(x, 1)))
    first_row = b.Mul(b.Unsqueeze(b.cast(images, ir.DataType.INT64), axes=[1, 2]), b.dim(x, 2))

    def between(ends: list[ir.Value], samples: _Samples) -> ir.Value:
        if len(ends) == 1:
            return ends[0]
        return b.Add(ends[0], b.Mul(b.Sub(ends[1], ends[0]), b.Unsqueeze(samples.fraction, axes=[3])))

    starts = [b.Mul(b.Add(first_row, row), b.dim(x, 3)) for row in rows.pixels]
    lines = [between([b.Gather(table, b.Add(start, at)) for at in columns.pixels], columns) for start in starts]
    inside = b.Unsqueeze(b.And(rows.inside, columns.inside), axes=[3])
    result = b.Where(inside, between(lines, rows), node["extrapolation_value"])
    return b.cast(b.Transpose(result, perm=[0, 3, 1, 2]), b.dtype(x))


def _samples(b: Body, node: Node, x: ir.Value, boxes: ir.Value, size: ir.Value, axis: int) -> _Samples:
    dtype, fixed = b.dtype(boxes), b.value(size)
    start, end = b.Gather(boxes, [axis], axis=1), b.Gather(boxes, [axis + 2], axis=1)
    last = b.Sub(b.cast(b.dim(x, 2 + axis), dtype), 1)
    count = b.cast(b.Gather(size, np.int64(axis)), dtype) if fixed is None else b.constant(fixed[axis], dtype)
    numbers, gaps = b.Range(0, count, 1), b.Sub(count, 1)
    line = b.Add(b.Mul(start, last), b.Mul(numbers, b.Div(b.Mul(b.Sub(end, start), last), b.Max(gaps, 1))))
    # The last sample is put on the edge, since rounding could carry it out of the image.
    edge = b.Mul(b.Where(b.Greater(count, 1), end, b.Mul(b.Add(start, end), 0.5)), last)
    line = b.Unsqueeze(b.Where(b.Less(numbers, gaps), line, edge), axes=[2 - axis])
    inside = b.And(b.GreaterOrEqual(line, 0), b.LessOrEqual(line, last))
    line = b.Where(inside, line, 0)
    before = b.Floor(line)
    fraction = b.Sub(line, before)
    if _is_nearest(node):
        pixels = [b.Add(before, b.cast(b.GreaterOrEqual(fraction, 0.5), dtype))]
    else:
        pixels = [before, b.Ceil(line)]
    return _Samples(inside, [b.cast(each, ir.DataType.INT64) for each in pixels], fraction)
