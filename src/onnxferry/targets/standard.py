"""The `onnx` target: the standard alone, as the installed onnx defines it."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from onnxferry.graph.opsets import STANDARD_OPS, standard_schema
from onnxferry.targets.base import Signature, Target, by_parameter


class Standard(Target):
    name = "onnx"
    title = "the ONNX standard"
    strict = True

    @property
    def basis(self) -> str:
        return f"onnx {onnx.__version__}"

    @property
    def opsets(self) -> Mapping[str, range]:
        domains = {domain for domain, _ in STANDARD_OPS}
        versions = onnx.defs.C.schema_version_map()
        return {domain: range(first, last + 1) for domain, (first, last) in versions.items() if domain in domains}

    @property
    def ir_versions(self) -> range:
        return range(1, onnx.IR_VERSION + 1)

    def has_op(self, domain: str, op_type: str, opset: int) -> bool:
        schema = standard_schema(op_type, opset, domain)
        return schema is not None and not schema.deprecated

    def takes_types(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        schema = standard_schema(node.op_type, opset, node.domain)
        if schema is None:
            return False
        given = [*by_parameter(schema.inputs, signature.inputs), *by_parameter(schema.outputs, signature.outputs)]
        return all(kind in parameter.types for parameter, kind in given)
