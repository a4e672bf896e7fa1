"""Resampling of images."""

import math

import onnx_ir as ir

from onnxferry.graph.expressions import is_within
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.schema import Empty
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.registry import converts


@converts("bilinear_resize")
def bilinear_resize(c: LayerContext, params: messages.BilinearResize, x: ir.Value) -> ir.Value:
    c.expect(len(c.dims(x)) >= 2, "at least two dimensions")
    *leading, height, width = c.dims(x)
    resized = c.valid_dims([math.prod(leading), params.height, params.width])
    images, sizes = c.reshape(x, [resized[0], height, width]), c.Concat(c.batch_size, list(resized), axis=0)
    y = c.main("Resize", images, None, None, sizes, mode="linear", coordinate_transformation_mode="half_pixel")
    return c.reshape(c.shaped(y, resized), [*leading, params.height, params.width])


@converts("rotation", parents=2, hint="shape")
def rotation(c: LayerContext, params: Empty, image: ir.Value, degrees: ir.Value) -> ir.Value:
    c.expect(len(c.dims(image)) == 3 and c.size(degrees) == 1, "an image [C, H, W] and one angle")
    return _sample(c, image, *_rotated(c, image, degrees))


@converts("composite_image_transformation", parents=4, hint="shape")
def composite_image_transformation(
    c: LayerContext, params: Empty, image: ir.Value, degrees: ir.Value, shear: ir.Value, shift: ir.Value
) -> ir.Value:
    fits = len(c.dims(image)) == 3 and [c.size(operand) for operand in (degrees, shear, shift)] == [1, 2, 2]
    c.expect(fits, "an image [C, H, W], an angle, two shears and two shifts")
    row, column = _rotated(c, image, degrees)
    (shear_x, shear_y), (shift_x, shift_y) = (_components(c, pair) for pair in (shear, shift))
    moved_row = c.Add(c.Add(row, c.Mul(shear_y, column)), shift_y)
    moved_column = c.Add(c.Add(column, c.Mul(shear_x, row)), shift_x)
    return _sample(c, image, moved_row, moved_column)


def _components(c: LayerContext, pair: ir.Value) -> list[ir.Value]:
    both = c.reshape(pair, [2, 1])
    return [c.Gather(both, [index], axis=1) for index in (0, 1)]


def _rotated(c: LayerContext, image: ir.Value, degrees: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The row and the column, each [H, W], that every output pixel comes from."""
    _, height, width = c.dims(image)
    angle = c.Div(c.Mul(c.reshape(degrees, [1, 1]), math.pi), 180.0)
    # At right angles the last bit decides whether a border pixel is inside, so these must round as C's do.
    sine, cosine = (c.as_number(c.op(name, c.cast(angle, ir.DataType.DOUBLE))) for name in ("Sin", "Cos"))
    rows = c.Unsqueeze(c.as_number(c.Sub(c.positions(height), height // 2)), [1])
    columns = c.as_number(c.Sub(c.positions(width), width // 2))
    row = c.Add(c.Sub(c.Mul(rows, cosine), c.Mul(columns, sine)), float(height // 2))
    return row, c.Add(c.Add(c.Mul(rows, sine), c.Mul(columns, cosine)), float(width // 2))


def _sample(c: LayerContext, image: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
    """Interpolates. Unlike GridSample, LBANN gives zero as soon as one of the four neighbours is outside."""
    channels, height, width = c.dims(image)
    pixels = height * width
    if min(height, width) == 1:
        return c.for_each_sample(0.0, c.dims(image))
    row, column = (c.Reshape(at, [0, 1, pixels]) for at in (row, column))
    inside = c.And(is_within(c, row, height - 1), is_within(c, column, width - 1))
    top, left = (c.Floor(c.Where(inside, at, 0.0)) for at in (row, column))
    down, right = c.Sub(row, top), c.Sub(column, left)
    corner = c.Add(c.Mul(c.cast(top, ir.DataType.INT64), width), c.cast(left, ir.DataType.INT64))
    corner, flat = c.Expand(corner, [1, channels, pixels]), c.reshape(image, [channels, pixels])
    terms = [
        c.Mul(c.Mul(c.GatherElements(flat, c.Add(corner, row_step + column_step), axis=2), across), vertical)
        for row_step, vertical in ((0, c.Sub(1.0, down)), (width, down))
        for column_step, across in ((0, c.Sub(1.0, right)), (1, right))
    ]
    return c.reshape(c.shaped(c.Where(inside, c.main("Sum", *terms), 0.0), [channels, pixels]), c.dims(image))
