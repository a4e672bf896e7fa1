"""The public `adapt`."""

import logging
from collections.abc import Iterable

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph.loading import ModelSource, load_model
from onnxferry.ops.lowering import lower_ops, warn_of_fusion
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry

logger = logging.getLogger(__name__)


def adapt(
    model: ModelSource, target: str, *, ops: OpSource | Iterable[OpSource] = (), as_functions: bool = False
) -> ir.Model:
    """Rewrites a model so that the target takes it. Write the result with `save`.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        target: "onnx", the standard alone.
        ops: Further custom ops: definitions, or Python files that hold them.
        as_functions: Keep custom ops, and put their definitions into the model as functions.

    Raises:
        OnnxferryError: The target cannot be reached. The message says what remains.
    """
    adapted, changes = adapt_model(model, target, ops, as_functions)
    for change in changes:
        logger.info(change)
    return adapted


def adapt_model(
    model: ModelSource, target: str, ops: OpSource | Iterable[OpSource], as_functions: bool
) -> tuple[ir.Model, list[str]]:
    """What the command and the function share: the new model, and each change in words."""
    if target != "onnx":
        raise OnnxferryError(f'there is no target {target!r}. Choose "onnx".')
    own = load_model(model)
    lowering = lower_ops(own, load_registry(ops), as_functions=as_functions)
    warn_of_fusion(lowering)
    return own, lowering.changes()
