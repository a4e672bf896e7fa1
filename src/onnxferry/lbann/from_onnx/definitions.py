"""The simpler nodes by which the ONNX standard defines some of its ops."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxferry.graph.copying import Copier
from onnxferry.graph.schemas import standard_schema
from onnxferry.lbann.from_onnx.net import UnsupportedError
from onnxferry.lbann.from_onnx.values import Known


def definition_of(
    node: ir.Node, operands: Sequence[Known | None], opset: int
) -> tuple[list[ir.Node], list[ir.Value | None], int]:
    """Nodes that read the node's inputs, their value for each of its outputs, and the opset that they are of."""
    schema: Any = standard_schema(node.op_type, opset)
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= opset), default=min(versions, default=opset))
    if version in schema.context_dependent_function_opset_versions:
        kinds = [onnx.helper.make_tensor_type_proto(int(x.dtype), x.shape) if x else onnx.TypeProto() for x in operands]
        call = ir.serde.serialize_node(node).SerializeToString()
        body = schema.get_context_dependent_function_with_opset_version(
            version, call, [kind.SerializeToString() for kind in kinds]
        )
    else:
        body = schema.get_function_with_opset_version(version)
    if not body:
        raise UnsupportedError(f"onnx has no definition of this form of it in opset {opset}.")
    proto = onnx.FunctionProto.FromString(body)
    # It lists every output that the op can have, and computes only those that the node asks for.
    proto.output[:] = [name for name, value in zip(proto.output, node.outputs, strict=False) if value.name]
    function = ir.serde.deserialize_function(proto)
    defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
    arguments = {each.name: ir.serde.deserialize_attribute(each) for each in defaults} | dict(node.attributes)
    given = [*node.inputs, *[None] * len(function.inputs)]
    copier = Copier(dict(zip(function.inputs, given, strict=False)), arguments=arguments)
    nodes, results = copier.nodes(function), map(copier.value, function.outputs)
    return nodes, [next(results) if value.name else None for value in node.outputs], version
