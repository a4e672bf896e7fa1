"""Makes a model of a stretch of nodes, for a runtime to run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.copying import Copier
from onnxferry.graph.data import Data
from onnxferry.graph.tensors import element_type, shared_copy

# Before this IR version each initializer had to be an input too, and no caller could override it.
FREE_INITIALIZERS = 4


def fixed_tensor(model: ir.Model, value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of a value that is the same in every run. A runtime may round differently when it knows that."""
    if model.ir_version < FREE_INITIALIZERS and value.is_initializer():
        return value.const_value
    return constant_tensor(value)


def piece(
    model: ir.Model,
    nodes: list[ir.Node],
    read: list[ir.Value],
    outputs: list[ir.Value],
    fed: Mapping[ir.Value, Data],
    declare_shapes: bool,
) -> ir.Model:
    """Those of `read` that are not `fed` become weights. By default the inputs declare no shapes, which may change."""
    copier = Copier()
    graph = ir.Graph([], [], nodes=copier.nodes(nodes), opset_imports=dict(model.opset_imports), name="piece")
    for value in scopes.defined(graph):
        value.shape = None
    for value in read:
        own = copier.value(value)
        assert own is not None
        if value in fed:
            sizes = known_sizes(value, fed[value]) if declare_shapes else None
            own.type, own.const_value = type_of(value, fed[value]), None
            own.shape = None if sizes is None else ir.Shape(sizes)
            graph.inputs.append(own)
        else:
            hold_as_weight(graph, own, fixed_tensor(model, value))
    graph.outputs.extend(own for value in outputs if (own := copier.value(value)) is not None)
    functions = list(model.functions.values())
    return ir.Model(graph, ir_version=max(model.ir_version, FREE_INITIALIZERS), functions=functions)


def hold_as_weight(graph: ir.Graph, value: ir.Value, tensor: ir.TensorProtocol | None) -> None:
    """Makes an initializer of a copied value that nothing defines."""
    assert tensor is not None
    value.const_value = shared_copy(tensor)
    value.const_value.name = value.name
    value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    graph.register_initializer(value)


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
