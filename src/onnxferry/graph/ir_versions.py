"""Which IR version each part of a model needs."""

import onnx
import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.graph.schemas import least_ir_version

#: Nodes have metadata from this version on.
NODE_METADATA = 10
# The last element type that each IR version added. Types are numbered in the order in which they came.
_LAST_TYPES = {3: 15, 4: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26}


def needed_ir_version(model: ir.Model) -> int:
    """The oldest for its form, opsets, functions and types. Metadata does not count, since old readers skip it."""
    needed = [version_for_form(model), least_ir_version(model.opset_imports)]
    return max(
        *needed, *map(version_for_function, model.functions.values()), *map(version_for_type, scopes.values(model))
    )


def version_for_form(model: ir.Model) -> int:
    """All that onnx's checker demands: opsets came with version 3, and initializers that are not inputs with 4."""
    if model.ir_version >= FREE_INITIALIZERS:
        return FREE_INITIALIZERS
    weights = (value for graph in scopes.graphs(model) for value in graph.initializers.values())
    return (
        FREE_INITIALIZERS if any(not value.is_graph_input() for value in weights) else 3 if model.opset_imports else 1
    )


def version_for_function(function: ir.Function) -> int:
    return 10 if function.overload else 8


def version_for_type(value: ir.Value) -> int:
    number = (value.type and value.type.dtype) or 0
    return next((version for version, last in _LAST_TYPES.items() if number <= last), onnx.IR_VERSION)
