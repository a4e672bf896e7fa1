"""Made-up inputs for `trace` and `extract`, where the model fails on the first that they make up."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnxferry.api.targets import runtime_named
from onnxferry.errors import OnnxferryError
from onnxferry.graph.comparison import compare_results
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.inputs import Shapes, working_inputs
from onnxferry.runtime.remote import RemoteSession, Side, Values, op_sources


def other_inputs(
    model: ir.Model,
    failed: Values,
    runtime: str,
    ops: OpSource | Iterable[OpSource],
    seed: int,
    dims: Mapping[str, int] | None,
    shape: Shapes | None,
) -> Values | None:
    """Those that `run` would take. None if it finds none, or the same."""
    try:
        with RemoteSession(Side(runtime, model, runtime_named(runtime)), op_sources(ops)) as session:
            session.open()
            feeds = working_inputs(model, load_registry(ops), session, seed, dims, shape).feeds
    except OnnxferryError:
        return None
    return None if compare_results(feeds, failed, 0, 0).agrees else feeds
