"""Small models that each put one question to a runtime."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnxferry.analysis.nodes import detached
from onnxferry.analysis.onnx_node import type_proto
from onnxferry.analysis.types import TypeAndShape, dims, type_from, type_string, without_symbols
from onnxferry.errors import OnnxferryError
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.schemas import standard_schema
from onnxferry.graph.tensors import LARGE_TENSOR_BYTES, array_of, tensor_of

_OLD_IR_VERSION, _OLD_OPSET = 7, 13
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_INDEX_SHAPES = {"ScatterElements": [1], "ScatterND": [1, 1]}
#: Those that have a `trial_run`.
TRIED_OPS = (*_GATES, *_INDEX_SHAPES)


def empty_model(ir_version: int = _OLD_IR_VERSION, domain: str = "", opset: int = _OLD_OPSET) -> bytes:
    """A model that claims these versions and uses nothing of them."""
    value = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    imports = [helper.make_opsetid(*item) for item in {"": _OLD_OPSET, domain: opset}.items()]
    graph = helper.make_graph([], "probe", [value], [value])
    return helper.make_model(graph, ir_version=ir_version, opset_imports=imports).SerializeToString()


def trial_run(node: ir.Node, opset: int, kind: str | None) -> bytes | None:
    """The least model that runs the node's kernel on this type. Only for ops whose kernels refuse types that late."""
    if node.domain or kind is None or kind == "tensor(float)":
        return None
    dtype, reduction = type_from(kind).dtype, node.attributes.get("reduction")
    if node.op_type in _GATES:
        weights = dtype, [1, _GATES[node.op_type], 1]
        inputs, attributes = [(dtype, [1, 1, 1]), weights, weights], [ir.AttrInt64("hidden_size", 1)]
    elif node.op_type in _INDEX_SHAPES and reduction is not None and not reduction.is_ref():
        inputs, attributes = [(dtype, [1]), (ir.DataType.INT64, _INDEX_SHAPES[node.op_type]), (dtype, [1])], [reduction]
    else:
        return None
    zeros = [tensor_of(np.zeros(shape, each.numpy()), "zeros") for each, shape in inputs if each != ir.DataType.STRING]
    if len(zeros) < len(inputs):
        return None
    alone = ir.Node(
        "", node.op_type, [ir.Value(const_value=t) for t in zeros], attributes, outputs=[ir.Value(name="y")]
    )
    # Its shape, since NumPy lacks some types.
    shape = ir.Node("", "Shape", alone.outputs, outputs=[ir.Value(name="shape")])
    return serialized_part([alone, shape], {"": opset}, _OLD_IR_VERSION)


def retyped(node: ir.Node, kinds: Sequence[str | None]) -> ir.Node | None:
    """A loose copy of a node without bodies, on inputs of these types. None if one of them is unknown."""
    pairs = list(zip(node.inputs, kinds, strict=False))
    if any(value is not None and kind is None for value, kind in pairs):
        return None
    types = [None if value is None else TypeAndShape(type_from(str(kind)), dims(value)) for value, kind in pairs]
    alone = detached(node, types)
    for own, (value, kind) in zip(alone.inputs, pairs, strict=True):
        if own is not None and value is not None and type_string(value.type) == kind:
            own.const_value = constant_tensor(value)
    for own, value in zip(alone.outputs, node.outputs, strict=False):
        own.name = value.name
    return alone


def serialized_part(nodes: Sequence[ir.Node], opsets: Mapping[str, int], ir_version: int) -> bytes:
    """A model of these sorted nodes, which have no bodies. Its inputs are what they read, large weights included.

    No name is kept, so equal parts give equal bytes.
    """
    model = onnx.ModelProto(ir_version=ir_version, opset_import=[helper.make_opsetid(*item) for item in opsets.items()])
    graph, members = model.graph, set(nodes)
    graph.name = "probe"
    names: dict[ir.Value | None, str] = {None: ""}
    for node in nodes:
        for value in node.inputs:
            if value is not None and value not in names:
                names[value] = f"value{len(names)}"
                _feed(graph, names[value], value)
        for value in node.outputs:
            names[value] = f"value{len(names)}" if value.name else ""
            users = {use.node for use in value.uses()}
            if value.name and (value.is_graph_output() or not users or not users <= members):
                graph.output.add(name=names[value])
        made = graph.node.add(op_type=node.op_type, domain=node.domain)
        made.input.extend(names[value] for value in node.inputs)
        made.output.extend(names[value] for value in node.outputs)
        # An attribute that the standard lacks is a fault of its own.
        schema = standard_schema(node.op_type, opsets[node.domain], node.domain)
        known = node.attributes if schema is None or not node.attributes else schema.attributes
        made.attribute.extend(
            ir.serde.serialize_attribute(item) for key, item in node.attributes.items() if key in known
        )
    return model.SerializeToString()


def is_left_out(value: ir.Value | None) -> bool:
    """Whether a part has this constant as an input."""
    tensor = constant_tensor(value)
    return tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= LARGE_TENSOR_BYTES


def _feed(graph: onnx.GraphProto, name: str, value: ir.Value) -> None:
    if (tensor := constant_tensor(value)) is not None and not is_left_out(value):
        try:
            graph.initializer.append(ir.serde.serialize_tensor(tensor_of(array_of(tensor), name)))
            return
        except (OnnxferryError, ValueError, TypeError, AssertionError):
            # Broken data is a fault of its own.
            pass
    shape = dims(value)
    fixed = shape and without_symbols(shape)
    graph.input.add(name=name, type=type_proto(TypeAndShape(value.type, fixed)))
