"""Works out one node's types with onnx's inference, and its values if its operands are constants."""

import math
import re
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxferry.graph.schemas import standard_schema
from onnxferry.graph.tensors import tensor_of
from onnxferry.lbann.from_onnx.net import InexpressibleError
from onnxferry.lbann.from_onnx.values import ANY_BATCH, TRIAL_BATCHES, Const, Operand, Sizes, Unknown, shape_text
from onnxferry.runtime import reference

MAX_FOLDED_ENTRIES = 2**28
# Inference reads constants up to this size.
_SMALL = 4096
_IR_VERSION = 10
# Up to opset 15, these have no inference of their own.
_TYPED_LIKE = {"GreaterOrEqual": "Greater", "LessOrEqual": "Less"}


def result_types(node: ir.Node, operands: Sequence[Operand | None], opset: int) -> list[Unknown]:
    """The type of each output. Refuses a node that is not valid for these operands."""
    schema = standard_schema(_TYPED_LIKE.get(node.op_type, node.op_type), opset, node.domain)
    if schema is None:
        raise InexpressibleError(f"opset {opset} has no such op.")
    lone = _lone_copy(node, operands)
    lone.op_type = schema.name
    types, data = {}, {}
    for value, operand in zip(lone.inputs, operands, strict=True):
        if value is not None and operand is not None and operand.dtype is not None and operand.shape is not None:
            types[str(value.name)] = onnx.helper.make_tensor_type_proto(int(operand.dtype), operand.shape)
            if isinstance(operand, Const | Sizes) and math.prod(operand.shape) <= _SMALL:
                data[str(value.name)] = ir.serde.serialize_tensor(tensor_of(operand.array()))
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(lone), types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        cause = re.sub(r"\[\w+Error\] ", "", " ".join(str(error).split())).replace(str(ANY_BATCH), "batch")
        shapes = ", ".join(shape_text(x.shape) for x in operands if x is not None and x.shape is not None)
        raise InexpressibleError(f"it is not valid for its operands {shapes}: {cause[:200].rstrip('.')}.") from error
    return [_type_of(found.get(str(value.name))) for value in lone.outputs]


def _type_of(proto: onnx.TypeProto | None) -> Unknown:
    if proto is None or not proto.HasField("tensor_type"):
        return Unknown()
    tensor = proto.tensor_type
    sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    is_known = tensor.HasField("shape") and min(sizes, default=0) >= 0
    return Unknown(tuple(sizes) if is_known else None, ir.DataType(tensor.elem_type) if tensor.elem_type else None)


def fold(node: ir.Node, operands: Sequence[Const | Sizes | None], opset: int) -> list[Const | Sizes]:
    """Runs the node now: once, or for each trial batch if an operand counts the batch."""
    lone = _lone_copy(node, operands)
    inputs = [value for value in lone.inputs if value is not None]
    graph = ir.Graph(inputs, lone.outputs, nodes=[lone], opset_imports={"": opset}, name="folded")
    run = reference.load(ir.Model(graph, ir_version=_IR_VERSION))
    given = {str(value.name): x for value, x in zip(lone.inputs, operands, strict=True) if value and x}
    count = len(TRIAL_BATCHES) if any(isinstance(x, Sizes) for x in operands) else 1
    runs = [
        run({name: x.trials[trial] if isinstance(x, Sizes) else x.array() for name, x in given.items()})
        for trial in range(count)
    ]
    floats = (x for x in operands if isinstance(x, Const) and x.dtype.is_floating_point())
    origin = next((x for x in floats if x.stored and x.tensor.size > 1), None)
    return [from_trials([each[str(value.name)] for each in runs], origin) for value in lone.outputs]


def from_trials(trials: Sequence[object], origin: Const | None = None) -> Const | Sizes:
    """A constant, if every trial batch gave the same."""
    arrays = [trial for trial in trials if isinstance(trial, np.ndarray)]
    if len(arrays) < len(trials):
        raise InexpressibleError("LBANN has tensors alone, and no sequences or optional values.")
    if any(array.shape != arrays[0].shape for array in arrays):
        raise InexpressibleError("the shape of its result depends on the batch size.")
    if all(np.array_equal(array, arrays[0]) for array in arrays[1:]):
        return Const(tensor_of(arrays[0]), origin.name if origin else "", origin is not None)
    return Sizes(tuple(arrays))


def _lone_copy(node: ir.Node, operands: Sequence[Operand | None]) -> ir.Node:
    inputs = [
        None if x is None else ir.Value(name=f"input{place}", type=None if x.dtype is None else ir.TensorType(x.dtype))
        for place, x in enumerate(operands)
    ]
    count = max((place + 1 for place, value in enumerate(node.outputs) if value.name), default=1)
    outputs = [ir.Value(name=f"output{place}") for place in range(count)]
    return ir.Node(node.domain, node.op_type, inputs, list(node.attributes.values()), outputs=outputs)
