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
from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.graph.randomness import is_random
from onnxferry.graph.schemas import least_ir_version, standard_schema
from onnxferry.graph.tensors import element_type, tensor_of
from onnxferry.onnx_runtime import open_session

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
        results = _run(lone, opset, inputs, [output.type.dtype for output in inferred.outputs]) or []
    return list(results) if results and all(array.size <= limit for array in results) else None


def _run(
    node: ir.Node, opset: int, inputs: Sequence[Array | None], dtypes: Sequence[ir.DataType]
) -> list[Array] | None:
    """On ONNX Runtime, which neither takes nor gives the types that NumPy lacks. Float32 holds all their values."""
    feeds, stored, nodes, outputs = {}, [], [node], []
    for value, array in zip(node.inputs, inputs, strict=True):
        if value is None or array is None:
            continue
        if is_native(array.dtype):
            feeds[value] = np.asarray(array, order="C")
        else:
            value.const_value = tensor_of(array)
            stored.append(value)
    for value, dtype in zip(node.outputs, dtypes, strict=True):
        if not is_native(dtype.numpy()):
            nodes.append(ir.node("Cast", [value], {"to": ir.DataType.FLOAT}))
        outputs.append(value if is_native(dtype.numpy()) else nodes[-1].outputs[0])
    # The oldest opset that means the same: ONNX Runtime lags behind onnx, but lacks most ops from before opset 7.
    versions = [schema.since_version for n in nodes if (schema := standard_schema(n.op_type, opset, n.domain))]
    imports = {node.domain: max(*versions, 1 if node.domain else 7)}
    graph = ir.Graph(list(feeds), outputs, nodes=nodes, initializers=stored, opset_imports=imports, name="folded")
    least = least_ir_version(imports)
    model = ir.to_proto(ir.Model(graph, ir_version=max(least, FREE_INITIALIZERS))).SerializeToString()
    try:
        results = open_session(model).run(None, {value.name: array for value, array in feeds.items()})
    except MemoryError:
        raise
    except Exception:
        # ONNX Runtime's errors share no other base class.
        return None
    return [array.astype(dtype.numpy(), copy=False) for array, dtype in zip(results, dtypes, strict=True)]
