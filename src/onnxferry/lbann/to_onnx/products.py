"""Lets a MatMul read the matrix of a weights layer itself, as it must for a quantizer to find it."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxferry.lbann.model.network import Layer
from onnxferry.lbann.to_onnx import marks
from onnxferry.lbann.to_onnx.context import LayerContext


def multiply_by_weights(
    c: LayerContext, nodes: list[ir.Node], layer_of: Mapping[ir.Node, Layer], outputs: Collection[ir.Value]
) -> bool:
    """Where only matmul layers read a weights layer, all alike and as their second parent. Returns whether any do."""

    def is_product(node: ir.Node, place: int) -> bool:
        layer = layer_of.get(node)
        if layer is None or (layer.kind, node.op_type, place) != ("matmul", "MatMul", 1):
            return False
        # `to-lbann` finds the weights layer again only in the plain case.
        return not (layer.params.given().get("transpose_a") or layer.dtype or layer.hint or layer.overwritten)

    modified, users = False, Counter(parameter.names[0] for parameter in c.parameters)
    for index, parameter in enumerate(c.parameters):
        layer, readers = parameter.layer, parameter.value.consumers()
        if layer.kind != "weights_layer" or len(parameter.shape) != 2 or parameter.dtype != "float32":
            continue
        if [node.op_type for node in readers] != ["Expand"] or readers[0].outputs[0] in outputs or layer.hint:
            continue
        uses = list(readers[0].outputs[0].uses())
        is_transposed = all(node.op_type == "Transpose" and layer_of[node].kind == "matmul" for node, _ in uses)
        if is_transposed:
            uses = [use for node, _ in uses for use in node.outputs[0].uses()]
        if not all(is_product(*use) for use in uses) or (is_transposed and users[parameter.names[0]] > 1):
            continue
        if is_transposed:
            c.parameters[index] = replace(parameter, is_transposed=True)
            parameter.value.shape = ir.Shape(parameter.shape[::-1])
        declared = c.network.weights.get(parameter.names[0])
        state = "frozen" if layer.frozen else "trained" if declared is None or declared.has_optimizer else "fixed"
        for node, _ in uses:
            node.replace_input_with(1, parameter.value)
            node.metadata_props[marks.MATRIX] = f"{layer.name} {parameter.names[0]} {state}"
        modified = True
    return modified
