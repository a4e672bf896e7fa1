"""Gives inputs the form that they had in the ONNX model of which `to-lbann` made the experiment."""

import onnx_ir as ir

from onnxferry.graph.editing import put_first
from onnxferry.lbann.model.network import Tensor
from onnxferry.lbann.to_onnx.assemble import Assembly
from onnxferry.lbann.to_onnx.context import BATCH, LayerContext

_WHOLE_TYPES = {dtype.name.lower(): dtype for dtype in ir.DataType if dtype.is_integer() or dtype == ir.DataType.BOOL}


def restore_input_types(c: LayerContext, assembly: Assembly) -> None:
    """LBANN has no integers, no truth values and no sample without axes. A note that no longer fits is passed over."""
    graph = assembly.model.graph
    for note in c.network.stated_types:
        layer, _, text = note.rpartition("=")
        value = assembly.inputs.get(Tensor(layer))
        if value is None or value.dtype is None or value.is_graph_output():
            continue
        c.prefix, first, readers, result = f"{layer}.", len(c.nodes), value.uses(), value
        if dtype := _WHOLE_TYPES.get(text.removesuffix("[]")):
            result, value.type = c.Cast(value, to=value.dtype), ir.TensorType(dtype)
        if text.endswith("[]") and list(value.shape or ())[1:] == [1]:
            result, value.shape = c.Flatten(result, axis=1), ir.Shape([BATCH])
        for node, place in readers:
            node.replace_input_with(place, result)
        put_first(graph, c.nodes[first:])
