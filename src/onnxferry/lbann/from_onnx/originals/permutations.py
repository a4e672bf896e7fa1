"""Finds the table of a gather layer that `from-lbann` wrote as a Transpose."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.constants import constant_array
from onnxferry.lbann.model.limits import FLOAT_LIMIT, MAX_RANK
from onnxferry.lbann.model.network import Dims


def moved_indices(nodes: Sequence[ir.Node], source: ir.Value, dims: Dims) -> Array | None:
    """For each entry of the last node's sample, its place in that of `source`, which has these dims.

    None unless the nodes are a chain that only moves entries within each sample.
    """
    if math.prod(dims) > FLOAT_LIMIT:
        return None
    indices, value = np.arange(math.prod(dims), dtype=np.float32).reshape(dims), source
    for node in nodes:
        if node.domain or not node.inputs or node.inputs[0] is not value:
            return None
        if node.op_type == "Reshape" and len(node.inputs) == 2 and not node.attributes:
            shape = constant_array(node.inputs[1], MAX_RANK + 1)
            if shape is None or shape.ndim != 1 or not shape.size or shape.dtype != np.int64:
                return None
            batch, *sizes = shape.tolist()
            if batch != 0 or min(sizes, default=0) < 1 or math.prod(sizes) != indices.size:
                return None
            indices = indices.reshape(sizes)
        elif node.op_type == "Transpose":
            perm = node.attributes.get("perm")
            order = list(perm.value) if perm is not None and perm.type == ir.AttributeType.INTS else []
            if order[:1] != [0] or sorted(order) != list(range(indices.ndim + 1)):
                return None
            indices = indices.transpose([axis - 1 for axis in order[1:]])
        elif node.op_type != "Identity":
            return None
        value = node.outputs[0]
    return indices
