"""Sizes that older layers take from the data reader instead of stating them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from onnxferry.lbann.data import UnknownShapeError
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.inputs import input_flag


def asks_reader(params: messages.FullyConnected | messages.SliceLayer) -> bool:
    return any(value for name, value in params.given().items() if name.startswith(("get_", "num_neurons_is_")))


def sample_size(c: LayerContext) -> int:
    return _field_size(c, "samples")


def slice_points(c: LayerContext, params: messages.SliceLayer) -> tuple[int, ...]:
    with _asking(c, "its slice points"):
        if params.get_slice_points_from_reader_bool:
            sizes = c.shapes.source.jag_sizes()
            return 0, sizes.images + sizes.scalars, sizes.images + sizes.scalars + sizes.inputs
        if params.get_slice_points_from_reader:
            return c.shapes.source.slice_points(params.get_slice_points_from_reader)
    return params.slice_points


def neuron_count(c: LayerContext, params: messages.FullyConnected) -> int:
    if params.num_neurons_is_num_labels:
        return _field_size(c, "labels")
    images = params.get_image_dimension_from_reader + params.get_image_and_scalar_dimension_from_reader
    scalars = params.get_scalar_dimension_from_reader + params.get_image_and_scalar_dimension_from_reader
    with _asking(c, "its size"):
        if images or scalars or params.get_input_dimension_from_reader:
            sizes = c.shapes.source.jag_sizes()
            return (
                images * sizes.images + scalars * sizes.scalars + params.get_input_dimension_from_reader * sizes.inputs
            )
        if pieces := params.get_num_neurons_of_slice_from_reader:
            points = c.shapes.source.slice_points(params.get_slice_points_from_reader)
            if not all(0 < piece < len(points) for piece in pieces):
                c.refuse(f"it asks for the slices {list(pieces)}, but the reader has 1 to {len(points) - 1}.")
            return sum(points[piece] - points[piece - 1] for piece in pieces)
    return sample_size(c) if c.layer.sized_by_reader else params.num_neurons


def _field_size(c: LayerContext, field: str) -> int:
    with _asking(c, "its size", _advice(c, field)):
        try:
            return math.prod(c.shapes.of_field(field))
        except UnknownShapeError:
            if c.shapes.evidence and (stored := c.shapes.evidence.output_size(c.layer)):
                return stored.value
            raise


def _advice(c: LayerContext, field: str) -> str:
    tensor = next((tensor for tensor, read in c.shapes.fields.items() if read == field), None)
    return "Add --reader FILE." if tensor is None else f"Add {input_flag(tensor)}, the shape of its {field}."


@contextmanager
def _asking(c: LayerContext, what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except UnknownShapeError as error:
        raise c.layer.error(f"it takes {what} from the data reader, but {error}. {advice}".strip()) from error
