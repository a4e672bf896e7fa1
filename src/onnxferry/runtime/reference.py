"""Runs standard ops on onnx's reference evaluator."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Data, as_array
from onnxferry.errors import failing_to
from onnxferry.graph.tensors import array_of
from onnxferry.io.saving import tensor_slots
from onnxferry.opsets.moving import raise_opset
from onnxferry.runtime.interpreter import Session

_EVALUATOR, _LONGEST_CAUSE = "the reference evaluator", 400
# The evaluator lacks the earlier versions of many ops, or gives them the meaning and the defaults of the latest.
_LEAST_OPSET, _LEAST_OPSET_OF_ATTENTION = 21, 24


def load(model: ir.Model) -> Session:
    """Takes the model over. Its initializers go in as arrays, so protobuf's size limit does not apply."""
    from onnx.reference import ReferenceEvaluator

    from onnxferry.runtime.corrections import CORRECTIONS

    graph = model.graph
    has_attention = any(node.op_type == "Attention" for node in graph)
    raise_opset(model, _LEAST_OPSET_OF_ATTENTION if has_attention else _LEAST_OPSET)
    weights = {
        name: array_of(value.const_value) for name, value in graph.initializers.items() if value.const_value is not None
    }
    graph.initializers.clear()
    for slot in tensor_slots(model):
        if isinstance(slot.tensor, ir.ExternalTensor):
            slot.put(ir.Tensor(slot.tensor.numpy(), slot.tensor.dtype))
    with np.errstate(all="ignore"), failing_to(_EVALUATOR, "load", _LONGEST_CAUSE):
        evaluator = ReferenceEvaluator(ir.serde.serialize_model(model), new_ops=CORRECTIONS)
    optionals = {value.name for value in graph.outputs if (node := value.producer()) and node.op_type == "Optional"}

    def run(feeds: Mapping[str, Data]) -> dict[str, Data]:
        with np.errstate(all="ignore"), failing_to(_EVALUATOR, "run", _LONGEST_CAUSE):
            results = evaluator.run(None, {**weights, **feeds})
        named = dict(zip((str(value.name) for value in graph.outputs), results, strict=True))
        return {name: _data(result, name in optionals) for name, result in named.items()}

    return run


def _data(result: Any, optional: bool = False) -> Data:
    if optional and isinstance(result, list) and len(result) == 1:
        return _data(result[0])
    if isinstance(result, list):
        return [_data(item) for item in result]
    if result is None or isinstance(result, dict):
        return result
    return as_array(result)
