"""Puts the op library's bodies in place of custom ops."""

import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.ops.lowering import describe_refusals, lower_ops, warn_of_rounding
from onnxferry.rewrites.context import RewriteContext


def lower_custom_ops(job: RewriteContext) -> bool:
    """Rewrites the op in standard ops."""

    def lacking(node: ir.Node) -> bool:
        if job.registry.find(job.model, node) is None:
            return False
        return job.is_marked(node) or not node.domain

    lowering = lower_ops(job.model, job.registry, lacking, as_functions=job.as_functions)
    if lowering.refused:
        raise UnsupportedError(describe_refusals(job.model, lowering.refused))
    job.changes += lowering.changes()
    warn_of_rounding(lowering)
    return bool(lowering.changes())
