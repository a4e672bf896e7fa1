"""Passes tensors of types that ONNX Runtime's Python interface lacks, such as bfloat16, as floats. That is exact."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Data, is_native
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import put_first

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


class Widened:
    """`model` has a Cast after each such input and before each such output. Its outputs keep their order."""

    def __init__(self, model: ir.Model) -> None:
        self._inputs: dict[str, str] = {}
        self._outputs = {str(value.name): value.dtype for value in model.graph.outputs if _is_narrow(value)}
        if self._outputs or any(map(_is_narrow, model.graph.inputs)):
            model = copy_model(model)
            self._add_casts(model.graph, Builder(scopes.taken_names(model)))
        self.model = model

    def feeds(self, feeds: Mapping[str, Data]) -> dict[str, Data]:
        """Without the absent optionals."""
        return {
            self._inputs.get(name, name): np.asarray(data).astype(np.float32) if name in self._inputs else data
            for name, data in feeds.items()
            if data is not None
        }

    def results(self, results: dict[str, Any]) -> dict[str, Data]:
        if not self._outputs:
            return results
        return results | {name: results[name].astype(dtype.numpy()) for name, dtype in self._outputs.items() if dtype}

    def _add_casts(self, graph: ir.Graph, b: Builder) -> None:
        casts = []
        for place, value in enumerate(list(graph.inputs)):
            if _is_narrow(value) and value.dtype and not value.is_initializer():
                wide = ir.Value(name=b.fresh_name(f"{value.name}.float"), type=_FLOAT, shape=value.shape)
                self._inputs[str(value.name)] = str(wide.name)
                graph.inputs[place] = wide
                # Saturation would make the largest number of an infinity.
                saturate = 0 if value.dtype == ir.DataType.FLOAT8E5M2 else None
                narrow = b.Cast(wide, to=value.dtype, saturate=saturate)
                casts.append((value, narrow))
        first = list(b.nodes)
        for value, narrow in casts:
            narrow.name = value.name
            value.replace_all_uses_with(narrow, replace_graph_outputs=True)
        for place, value in enumerate(list(graph.outputs)):
            if _is_narrow(value):
                graph.outputs[place] = b.cast(value, ir.DataType.FLOAT)
        put_first(graph, first)
        graph.extend(node for node in b.nodes if node.graph is None)


def _is_narrow(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return bool(is_tensor and value.dtype and not is_native(value.dtype.numpy()))
