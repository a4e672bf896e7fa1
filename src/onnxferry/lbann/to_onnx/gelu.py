"""LBANN's models build the exact GELU from five operators. Runtimes fuse it only in the order that exporters write."""

import math
from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnxferry.graph.constants import constant_array
from onnxferry.graph.patterns import PatternMatcher
from onnxferry.lbann.model.network import Layer
from onnxferry.lbann.to_onnx.context import LayerContext

_GATE = "Mul:half", ("Add:shift", ("Erf", ("Mul:scale", "x", math.sqrt(0.5))), 1), 0.5
_GATE_LAYERS = ("scale", "add_constant", "erf")


def reorder_gelus(
    c: LayerContext, nodes: list[ir.Node], layer_of: Mapping[ir.Node, Layer], outputs: Collection[ir.Value]
) -> bool:
    """x * ((erf(x * sqrt(0.5)) + 1) * 0.5) becomes (x * 0.5) * (erf(x / sqrt(2)) + 1). Returns whether any did."""

    def is_inner(node: ir.Node) -> bool:
        """Whether it is the node of such a layer, and has one reader alone."""
        layer, result = layer_of.get(node), node.outputs[0]
        if layer is None or layer.kind not in _GATE_LAYERS or node.name != layer.name:
            return False
        return result not in outputs and len(result.uses()) == 1 and result.dtype == ir.DataType.FLOAT

    if not any(layer.kind == "erf" for layer in c.network.order):
        return False
    matcher = PatternMatcher(lambda _: False, is_inner, lambda x: constant_array(x, 1))
    modified = False
    for product in (node for node in nodes if node.op_type == "Mul"):
        for place, x in enumerate(product.inputs):
            if x is not None and (found := next(matcher.matches(_GATE, product.inputs[1 - place], {"x": x}), None)):
                scale, half = found["scale"].producer(), found["half"].producer()
                assert scale is not None
                assert half is not None
                scale.op_type = "Div"
                scale.replace_input_with(1, c.constant(math.sqrt(2), ir.DataType.FLOAT))
                half.replace_input_with(0, x)
                # It no longer is the tensor that LBANN has under that name.
                found["half"].name = c.fresh_name(f"{half.name}.Mul")
                product.replace_input_with(place, found["shift"])
                modified = True
                break
    return modified
