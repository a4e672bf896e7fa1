"""Folds constants: computes a node whose inputs are all known.

Shape arithmetic is NumPy's, in `values`. Any other op runs on ONNX Runtime, by which conversions are judged. onnx's
reference evaluator is never asked, since it gets some ops wrong without a word.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.nodes import detached, infer_node
from onnxferry.analysis.operands import Operands, UnknownOperandError
from onnxferry.analysis.types import TypeAndShape, fixed_sizes
from onnxferry.analysis.values import compute_values
from onnxferry.data import Array, is_native
from onnxferry.errors import RunError, failing_to
from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.graph.randomness import is_random
from onnxferry.graph.schemas import least_ir_version, standard_schema
from onnxferry.graph.tensors import element_type, tensor_of
from onnxferry.graph.widening import Widened
from onnxferry.onnx_runtime import ORT, open_session

#: No constant of more elements is made.
MOST_FOLDED_ELEMENTS = 2**28
# Their sizes depend on the data, but cannot outgrow it by much.
_SELECTING = ("Compress", "NonZero", "Unique")


def fold(
    node: ir.Node, opset: int, inputs: Sequence[Array | None], limit: int = MOST_FOLDED_ELEMENTS
) -> list[Array] | None:
    """An array for each output up to the last that has a name, given one for each input that is present.

    None if the node cannot be folded: it is no valid standard node, has a body, draws random numbers, fails on these
    inputs, lacks a kernel for their types, or gives something other than tensors of at most `limit` elements.
    """
    if standard_schema(node.op_type, opset, node.domain) is None or any(scopes.bodies(node)):
        return None
    types = [None if x is None else TypeAndShape(ir.TensorType(element_type(x)), x.shape) for x in inputs]
    lone = detached(node, types)
    numbers = [None if x is None or x.dtype.kind in "OUS" else x for x in inputs]
    for value, array in zip(lone.inputs, numbers, strict=True):
        if value is not None and array is not None and array.size == 1:
            # Whether a Dropout draws depends on an input.
            value.const_value = tensor_of(array)
    inferred = infer_node(lone, opset, numbers)
    if is_random(lone) or inferred.problems or not all(isinstance(y.type, ir.TensorType) for y in inferred.outputs):
        return None
    shapes = [shape for output in inferred.outputs if (shape := fixed_sizes(output.shape)) is not None]
    if len(shapes) < len(lone.outputs) and node.op_type not in _SELECTING:
        return None
    if any(math.prod(shape) > limit for shape in shapes):
        return None
    results = inferred.contents
    if not results and len(shapes) == len(lone.outputs) and not node.domain:
        try:
            results = compute_values(Operands(lone, opset, numbers), shapes, inferred.outputs[0].type.dtype) or []
        except UnknownOperandError:
            pass
        except (ArithmeticError, IndexError, ValueError):
            return None
    if not results or any(array.dtype == object for array in results):
        results = _run(lone, opset, inputs, inferred.outputs) or []
    return list(results) if results and all(array.size <= limit for array in results) else None


def _run(
    node: ir.Node, opset: int, inputs: Sequence[Array | None], outputs: Sequence[TypeAndShape]
) -> list[Array] | None:
    """On ONNX Runtime."""
    feeds, stored = {}, []
    for value, array in zip(node.inputs, inputs, strict=True):
        if value is None or array is None:
            continue
        if is_native(array.dtype):
            feeds[value] = np.asarray(array, order="C")
        else:
            # Older releases have no Cast to some of these types.
            value.const_value = tensor_of(array)
            stored.append(value)
    for value, typed in zip(node.outputs, outputs, strict=True):
        value.type = typed.type
    graph = ir.Graph(list(feeds), node.outputs, nodes=[node], initializers=stored, name="folded")
    wide = Widened(ir.Model(graph, ir_version=FREE_INITIALIZERS))
    model = wide.model
    # The oldest opset that means the same: ONNX Runtime lags behind onnx, but lacks most ops from before opset 7.
    versions = [schema.since_version for n in model.graph if (schema := standard_schema(n.op_type, opset, n.domain))]
    model.opset_imports[node.domain] = max(*versions, 1 if node.domain else 7)
    model.ir_version = max(least_ir_version(model.opset_imports), FREE_INITIALIZERS)
    serialized = ir.to_proto(model).SerializeToString()
    try:
        with failing_to(ORT, "run"):
            results = open_session(serialized)({str(value.name): array for value, array in feeds.items()})
    except RunError:
        return None
    named = wide.results({str(value.name): array for value, array in zip(node.outputs, results, strict=True)})
    return list(map(np.asarray, named.values()))
