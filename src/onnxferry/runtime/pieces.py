"""Makes a model of a stretch of nodes, for a runtime to run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Data
from onnxferry.errors import UnsupportedError
from onnxferry.graph.constants import constant_tensor, fixed_tensor
from onnxferry.graph.cutting import forget_computed_shapes, submodel
from onnxferry.graph.tensors import element_type


def piece(
    model: ir.Model,
    nodes: list[ir.Node],
    read: list[ir.Value],
    outputs: list[ir.Value],
    fed: Mapping[ir.Value, Data],
    declare_shapes: bool,
) -> ir.Model:
    """Those of `read` that are not `fed` become weights. By default the inputs declare no shapes, which may change."""
    inputs = [value for value in read if value in fed]
    weights = {value: fixed_tensor(model, value) for value in read if value not in fed}
    made = submodel(model, nodes, inputs, weights, outputs, "piece")
    forget_computed_shapes(made.graph)
    for value, own in zip(inputs, made.graph.inputs, strict=True):
        sizes = known_sizes(value, fed[value]) if declare_shapes else None
        own.type, own.shape = type_of(value, fed[value]), None if sizes is None else ir.Shape(sizes)
    return made


def computing_nodes(graph: ir.Graph) -> list[ir.Node]:
    """All but the Constant nodes: each piece that reads one holds it as a weight, as the whole model would."""
    return [node for node in graph if not node.outputs or constant_tensor(node.outputs[0]) is None]


def known_sizes(value: ir.Value, data: Data) -> tuple[int | None, ...] | None:
    """The shape of a tensor, or of a sequence's tensors, with None for each size that the value does not declare."""
    arrays = data if isinstance(data, list) else [data]
    shapes = {array.shape for array in arrays if isinstance(array, np.ndarray)}
    ranks = {len(shape) for shape in shapes}
    if len(ranks) != 1:
        return None
    rank = ranks.pop()
    declared = value.shape if value.shape is not None and len(value.shape) == rank else [None] * rank
    return tuple(
        size if isinstance(size, int) and all(shape[axis] == size for shape in shapes) else None
        for axis, size in enumerate(declared)
    )


def type_of(value: ir.Value, data: Data) -> Any:
    if value.type is not None:
        return value.type
    if isinstance(data, np.ndarray):
        return ir.TensorType(element_type(data))
    if isinstance(data, list) and data and isinstance(data[0], np.ndarray):
        return ir.SequenceType(ir.TensorType(element_type(data[0])))
    raise UnsupportedError(f"the type of {value.name!r} is unknown. Declare it in the model's value_info.")
