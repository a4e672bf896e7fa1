"""Which values are constants, and what they hold."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.graph.tensors import array_of, tensor_of

#: Before this IR version each initializer had to be an input too, and no caller could override it.
FREE_INITIALIZERS = 4


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer or a Constant node, unread. None for an initializer that callers may override."""
    if value is None or value.is_graph_input():
        return None
    producer = value.producer()
    if producer is None:
        return value.const_value
    if producer.op_type != "Constant" or producer.domain or len(producer.attributes) != 1:
        return None
    (attribute,) = producer.attributes.values()
    if attribute.is_ref():
        return None
    if attribute.name == "value" and isinstance(attribute.value, ir.serde.TensorProtoTensor):
        # onnx-ir's own look-up takes a hundred times as long, to check the tensor's protocol.
        return attribute.value
    if attribute.type in (ir.AttributeType.STRING, ir.AttributeType.STRINGS) and attribute.name.startswith("value_str"):
        # onnx-ir's own takes ASCII alone.
        return tensor_of(np.array(attribute.value, object), value.name)
    try:
        return ir.convenience.get_const_tensor(value)
    except (TypeError, ValueError):
        # The node is malformed, which is for `check` or the runtime to report.
        return None


def constant_array(value: ir.Value | None, largest: int | None = None) -> NDArray[Any] | None:
    """The contents of a constant, if it has at most `largest` elements."""
    tensor = constant_tensor(value)
    if tensor is None or (largest is not None and tensor.size > largest):
        return None
    return array_of(tensor)


def fill_of(node: ir.Node | None) -> ir.TensorProtocol | None:
    """What a ConstantOfShape repeats. None for any other node, and if that is up to a function's caller."""
    if node is None or node.op_type != "ConstantOfShape" or node.domain:
        return None
    if (given := node.attributes.get("value")) is None:
        return ir.tensor([0.0], ir.DataType.FLOAT)
    return given.value if given.type == ir.AttributeType.TENSOR else None


def fixed_tensor(model: ir.Model, value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of a value that is the same in every run. A runtime may round differently when it knows that."""
    if model.ir_version < FREE_INITIALIZERS and value.is_initializer():
        return value.const_value
    return constant_tensor(value)


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of a constant, or the default of an input."""
    return value.const_value if value.is_initializer() else constant_tensor(value)


def stand_in(value: ir.Value, name: str | None) -> ir.Value:
    """A value of no graph, with this one's type and shape, and its tensor if it is a constant."""
    return ir.Value(name=name, type=value.type, shape=value.shape, const_value=constant_tensor(value))
