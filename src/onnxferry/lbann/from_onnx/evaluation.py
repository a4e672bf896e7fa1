"""Asks the analysis for one node's types, and for its values if its operands are known while converting."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.folding import MOST_FOLDED_ELEMENTS, fold
from onnxferry.analysis.nodes import Inferred, detached, infer_node
from onnxferry.analysis.result import SMALL
from onnxferry.analysis.types import TypeAndShape, fixed_sizes
from onnxferry.analysis.weights import main_source
from onnxferry.converter_table import why_not_converted
from onnxferry.graph.randomness import is_random
from onnxferry.graph.schemas import standard_schema
from onnxferry.graph.tensors import tensor_of
from onnxferry.lbann.from_onnx.net import InexpressibleError
from onnxferry.lbann.from_onnx.values import Const, Flow, NodeInput, Sizes, Unknown


def infer(node: ir.Node, operands: Sequence[NodeInput | None], opset: int) -> Inferred:
    """Refuses a node that is not valid for these operands."""
    if cause := why_not_converted(standard_schema(node.op_type, opset, node.domain), has_converter=True):
        raise InexpressibleError(cause)
    types = [None if x is None else TypeAndShape(x.dtype and ir.TensorType(x.dtype), x.shape) for x in operands]
    if node.op_type == "Concat" and any(isinstance(x, Flow) for x in operands):
        types = [kind and _without_sizes_if_empty(kind) for kind in types]
    contents = [x.array() if isinstance(x, Const | Sizes) and _is_read(x) else None for x in operands]
    inferred = infer_node(detached(node, types), opset, contents)
    if inferred.problems:
        raise InexpressibleError(f"it is not valid for its operands: {inferred.problems[0].message}")
    return inferred


def _without_sizes_if_empty(kind: TypeAndShape) -> TypeAndShape:
    """The constant that stands for an empty tensor has 1 in place of the batch size."""
    shape = kind.shape or ()
    return TypeAndShape(kind.type, tuple(0 if size == 0 else None for size in shape)) if 0 in shape else kind


def _is_read(x: Const | Sizes) -> bool:
    return math.prod(x.shape) <= SMALL and x.dtype != ir.DataType.STRING


def types_of(inferred: Inferred) -> list[Unknown]:
    types = []
    for kind, shape in inferred.outputs:
        sizes = tuple(size for size in shape or () if size is not None)
        is_tensor = isinstance(kind, ir.TensorType)
        types.append(Unknown(sizes if sizes == shape else None, kind.dtype) if is_tensor else Unknown())
    return types


def folded(
    node: ir.Node, operands: Sequence[Const | Sizes | None], opset: int, inferred: Inferred
) -> list[Const | Sizes] | None:
    """The node's results. None if LBANN must compute them: they are random, or their shapes count the batch."""
    types = types_of(inferred)
    shapes = [fixed_sizes(kind.shape) for kind in types if kind.shape is not None]
    if None in shapes or (is_random(node) and node.op_type != "Dropout"):
        return None
    if any(math.prod(shape or ()) > MOST_FOLDED_ELEMENTS for shape in shapes):
        raise InexpressibleError(f"it makes a constant of more than {MOST_FOLDED_ELEMENTS:,} entries.")
    if any(kind.dtype is None for kind in types):
        raise InexpressibleError("LBANN has tensors alone, and no sequences or optional values.")
    if any(isinstance(x, Sizes) for x in operands):
        if len(shapes) < len(types):
            raise InexpressibleError("the shape of its result depends on the batch size.")
        return results_of(inferred)
    arrays = fold(node, opset, [None if x is None else x.array() for x in operands])
    if arrays is None:
        raise InexpressibleError(
            "its operands are constants, but it cannot be computed now: it fails on them, draws random numbers, or "
            "has no kernel for their types in ONNX Runtime."
        )
    sources = [(x.source, x.is_trained) for x in operands if isinstance(x, Const)]
    return [
        Const(tensor_of(array), main_source(sources, array.size), value)
        for array, value in zip(arrays, node.outputs, strict=False)
    ]


def results_of(inferred: Inferred) -> list[Const | Sizes]:
    """The results of shape arithmetic, whose own shapes are fixed."""
    arrays = inferred.contents or [np.full(fixed_sizes(y.shape) or (), None, object) for y in inferred.outputs]
    return [
        Sizes(array, output.type.dtype) if array.dtype == object else Const(tensor_of(array))
        for array, output in zip(arrays, inferred.outputs, strict=True)
    ]
