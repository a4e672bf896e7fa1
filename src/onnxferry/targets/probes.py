"""The smallest models that put one question to a runtime."""

import onnx
import onnx_ir as ir
from onnx import helper

from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.opsets import standard_schema
from onnxferry.graph.tensors import LARGE_TENSOR_BYTES
from onnxferry.targets.base import Signature, spelled, type_from

_OLD_IR_VERSION, _OLD_OPSET = 7, 13


def empty_model(ir_version: int = _OLD_IR_VERSION, domain: str = "", opset: int = _OLD_OPSET) -> bytes:
    """A model that claims these versions and uses nothing of them."""
    value = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    imports = [helper.make_opsetid(*item) for item in {"": _OLD_OPSET, domain: opset}.items()]
    graph = helper.make_graph([], "probe", [value], [value])
    return helper.make_model(graph, ir_version=ir_version, opset_imports=imports).SerializeToString()


def node_model(node: ir.Node, opset: int, signature: Signature, versions: tuple[int, int]) -> bytes | None:
    """A model of a node without bodies, on inputs of these types. None if one of them is unknown.

    `versions` are the IR version and the standard opset, which a node of another domain may expand into.
    """
    proto = onnx.ModelProto(ir_version=versions[0])
    proto.opset_import.extend(helper.make_opsetid(*item) for item in {"": versions[1], node.domain: opset}.items())
    graph = proto.graph
    graph.name = "probe"
    made = graph.node.add(op_type=node.op_type, domain=node.domain)
    # An attribute that the standard lacks is a fault of its own.
    schema = standard_schema(node.op_type, opset, node.domain)
    known = node.attributes.keys() if schema is None else schema.attributes.keys()
    made.attribute.extend(ir.serde.serialize_attribute(item) for key, item in node.attributes.items() if key in known)
    for place, (value, kind) in enumerate(zip(node.inputs, signature.inputs, strict=False)):
        made.input.append("" if value is None else f"input{place}")
        if value is None:
            continue
        if kind is None:
            return None
        tensor = constant_tensor(value)
        if isinstance(tensor, ir.ExternalTensor) or tensor is None or spelled(tensor.dtype) != kind:
            tensor = None
        if tensor is not None and tensor.size < LARGE_TENSOR_BYTES // 8:
            graph.initializer.append(ir.serde.serialize_tensor(tensor))
            graph.initializer[-1].name = made.input[-1]
        else:
            fed = ir.Value(name=made.input[-1], type=type_from(kind), shape=value.shape)
            graph.input.append(ir.serde.serialize_value(fed))
    made.output.extend(f"output{place}" if value.name else "" for place, value in enumerate(node.outputs))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in made.output if name)
    return proto.SerializeToString()
