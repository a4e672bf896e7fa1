"""Runs a model that ONNX Runtime does not take whole: on ONNX Runtime as far as it goes.

Only the nodes that it has no kernel for go to onnx's reference evaluator, which is the less reliable of the two.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import type_string
from onnxferry.comparison import compare_arrays, largest_finite
from onnxferry.data import Data, flatten
from onnxferry.errors import OnnxferryError, RunError
from onnxferry.graph import scopes
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import state_result_type
from onnxferry.onnx_runtime import CPU, runs
from onnxferry.ops.ort_kernels import installed_kernels, runs_custom_node
from onnxferry.ops.registry import Registry
from onnxferry.runtime import ort, probes, reference
from onnxferry.runtime.interpreter import Interpreter, Observer, Session
from onnxferry.runtime.sessions import prepare_to_run

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT
# How far the two runtimes may be apart in float32, as a share of an output's largest value.
_SHARE = 1e-3


@contextmanager
def mixed_session(
    model: ir.Model, registry: Registry, observer: Observer | None = None, *, checked: bool = False
) -> Iterator[Session]:
    """If `checked`, a run fails where the evaluator differs from ONNX Runtime on the float32 form of a node."""
    own, kernels = prepare_to_run(model, registry, lambda node: not runs_custom_node(node), kernels_first=True)

    def lacks_kernel(node: ir.Node) -> bool:
        inputs, outputs = ([type_string(v.type) if v else None for v in side] for side in (node.inputs, node.outputs))
        opset = own.opset_imports.get(node.domain, 1)
        return _is_refused_late(node, opset) or not installed_kernels(CPU).match(node, opset, inputs, outputs)

    with ExitStack() as stack:

        def load(piece: ir.Model) -> Session:
            return _on_ort(piece, stack) or (_checked(piece, stack) if checked else reference.load(piece))

        yield Interpreter(own, kernels, load, step_control_flow=True, observer=observer, stands_alone=lacks_kernel)


def _on_ort(piece: ir.Model, stack: ExitStack) -> Session | None:
    """None if ONNX Runtime does not take it."""
    if any(_is_refused_late(node, piece.opset_imports.get(node.domain, 1)) for node in piece.graph):
        return None
    try:
        return stack.enter_context(ort.exact_session(piece))
    except OnnxferryError:
        return None


def _is_refused_late(node: ir.Node, opset: int) -> bool:
    """Some kernels are listed for a type, and load, but only to refuse it when they run."""
    if node.op_type not in probes.TRIED_OPS or not node.inputs or node.inputs[0] is None:
        return False
    probe = probes.trial_run(node, opset, type_string(node.inputs[0].type))
    return probe is not None and not runs(probe)


def _checked(piece: ir.Model, stack: ExitStack) -> Session:
    narrow, ops = _in_float32(piece), ", ".join(node.op_type for node in piece.graph)
    session = reference.load(piece)
    if (trusted := _on_ort(narrow, stack)) is None:
        return session
    doubted = reference.load(narrow)

    def run(feeds: Mapping[str, Data]) -> dict[str, Data]:
        floats = {
            name: data.astype(np.float32) if isinstance(data, np.ndarray) and data.dtype == np.float64 else data
            for name, data in feeds.items()
        }
        got = flatten(doubted(floats))
        for name, expected in flatten(trusted(floats)).items():
            if compare_arrays(name, got[name], expected, _SHARE, _SHARE * largest_finite(expected)).problem:
                raise RunError(f"onnx's reference evaluator computes {ops} wrongly, and ONNX Runtime lacks its type.")
        return session(feeds)

    return run


def _in_float32(model: ir.Model) -> ir.Model:
    narrow = copy_model(model)
    for value in scopes.values(narrow):
        if value.type == ir.TensorType(_DOUBLE):
            value.type = ir.TensorType(_FLOAT)
            if value.const_value is not None:
                value.const_value = ir.Tensor(value.const_value.numpy().astype(np.float32), name=value.name)
            if (node := value.producer()) is not None:
                state_result_type(node, model.opset_imports.get(node.domain, 0))
    return narrow
