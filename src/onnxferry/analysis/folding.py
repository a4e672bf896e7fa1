"""Folds constants: computes a node whose inputs are all known.

Shape arithmetic is NumPy's, in `values`. Any other op runs on ONNX Runtime, by which conversions are judged. onnx's
reference evaluator is never asked, since it gets some ops wrong without a word.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxferry.analysis.nodes import detached, infer_node
from onnxferry.analysis.operands import Operands, UnknownOperandError
from onnxferry.analysis.result import Array, TypeAndShape, fixed_sizes
from onnxferry.analysis.values import compute_values
from onnxferry.graph import scopes
from onnxferry.graph.randomness import draws
from onnxferry.graph.schemas import standard_schema
from onnxferry.graph.tensors import element_type, tensor_of

#: No constant of more elements is made.
MOST_FOLDED_ELEMENTS = 2**28
# Their sizes depend on the data, but cannot outgrow it by much.
_SELECTING = ("Compress", "NonZero", "Unique")
_FATAL_ONLY = 4


def fold(
    node: ir.Node, opset: int, inputs: Sequence[Array | None], limit: int = MOST_FOLDED_ELEMENTS
) -> list[Array] | None:
    """An array for each output up to the last that has a name, given one for each input that is present.

    None if the node cannot be folded: it is no valid standard node, has a body, draws random numbers, fails on these
    inputs, lacks a kernel for their types, or gives something other than tensors of at most `limit` elements.
    """
    schema = standard_schema(node.op_type, opset, node.domain)
    if schema is None or any(scopes.bodies(node)):
        return None
    types = [None if x is None else TypeAndShape(ir.TensorType(element_type(x)), x.shape) for x in inputs]
    lone = detached(node, types)
    numbers = [None if x is None or x.dtype.kind in "OUS" else x for x in inputs]
    for value, array in zip(lone.inputs, numbers, strict=True):
        if value is not None and array is not None and array.size == 1:
            # Whether a Dropout draws depends on an input.
            value.const_value = tensor_of(array)
    inferred = infer_node(lone, opset, numbers)
    if draws(lone) or inferred.problems or not all(isinstance(y.type, ir.TensorType) for y in inferred.outputs):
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
        results = _run(lone, schema.since_version, inputs) or []
    return list(results) if results and all(array.size <= limit for array in results) else None


def _run(node: ir.Node, opset: int, inputs: Sequence[Array | None]) -> list[Array] | None:
    import onnxruntime

    feeds = {str(value.name): x for value, x in zip(node.inputs, inputs, strict=True) if value and x is not None}
    given = [value for value in node.inputs if value is not None]
    # ONNX Runtime has no kernels for most ops as they were before opset 7.
    imports = {"": max(opset, 7)} if not node.domain else {node.domain: opset}
    graph = ir.Graph(given, node.outputs, nodes=[node], opset_imports=imports, name="folded")
    least = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid(*item) for item in imports.items()], True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    model = ir.to_proto(ir.Model(graph, ir_version=max(least, 4))).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
        results = session.run(None, {name: np.asarray(x, order="C") for name, x in feeds.items()})
    except MemoryError:
        raise
    except Exception:
        # ONNX Runtime's errors share no other base class.
        return None
    # It hands back the bytes of a type that NumPy lacks.
    wanted = [output.type for output in session.get_outputs()]
    return results if wanted == [f"tensor({element_type(array).name.lower()})" for array in results] else None
