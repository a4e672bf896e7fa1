"""LBANN's models build the exact GELU from five operators. Runtimes fuse it only in the order that exporters write."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from onnxferry.graph.constants import constant_array
from onnxferry.lbann.model.network import Layer
from onnxferry.lbann.to_onnx.context import LayerContext


def reorder_gelus(
    c: LayerContext, nodes: list[ir.Node], layer_of: Mapping[ir.Node, Layer], outputs: Collection[ir.Value]
) -> bool:
    """x * ((erf(x * sqrt(0.5)) + 1) * 0.5) becomes (x * 0.5) * (erf(x / sqrt(2)) + 1). Returns whether any did."""

    def source(value: ir.Value | None, kind: str, constant: float | None = None) -> ir.Node | None:
        """The node of such a layer, if it makes this value for one reader alone."""
        node = None if value is None else value.producer()
        if value is None or node is None or node not in layer_of or layer_of[node].kind != kind:
            return None
        if node.name != layer_of[node].name or value in outputs or len(value.uses()) > 1:
            return None
        if value.dtype != ir.DataType.FLOAT:
            return None
        return node if constant is None or constant_array(node.inputs[-1], 1) == np.float32(constant) else None

    modified = False
    for product in nodes:
        for place, gate in enumerate(product.inputs if product.op_type == "Mul" else ()):
            half = source(gate, "scale", 0.5)
            shift = half and source(half.inputs[0], "add_constant", 1)
            erf = shift and source(shift.inputs[0], "erf")
            scale = erf and source(erf.inputs[0], "scale", math.sqrt(0.5))
            if half and shift and scale and scale.inputs[0] is product.inputs[1 - place]:
                scale.op_type = "Div"
                scale.replace_input_with(1, c.constant(math.sqrt(2), ir.DataType.FLOAT))
                half.replace_input_with(0, scale.inputs[0])
                # It no longer is the tensor that LBANN has under that name.
                half.outputs[0].name = c.fresh_name(f"{half.name}.Mul")
                product.replace_input_with(1 - place, shift.outputs[0])
                modified = True
                break
    return modified
