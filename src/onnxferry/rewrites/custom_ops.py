"""Puts the op library's bodies in place of custom ops."""

import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.ops.lowering import describe_refusals, lower_ops, warn_of_rounding
from onnxferry.rewrites.context import RewriteContext


def lower_custom_ops(context: RewriteContext) -> bool:
    """Rewrites the op in standard ops."""

    def lacking(node: ir.Node) -> bool:
        if context.registry.find(context.model, node) is None:
            return False
        return context.is_marked(node) or not node.domain

    lowering = lower_ops(context.model, context.registry, lacking, as_functions=context.as_functions)
    if lowering.refused:
        raise UnsupportedError(describe_refusals(context.model, lowering.refused))
    context.changes += lowering.changes()
    warn_of_rounding(lowering)
    return bool(lowering.changes())
