"""Rewrites nodes that give LBANN's values, but whose derivative is not LBANN's gradient. No value changes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph.builder import Builder
from onnxferry.graph.editing import drop_unused, replace_node
from onnxferry.lbann.model.network import Layer


def correct_gradients(layer: Layer, nodes: list[ir.Node], dtype: np.dtype[Any], b: Builder) -> None:
    """`dtype` is the type that the layer computes in."""
    for node in nodes:
        b.restart(f"{layer.name}.")
        if node.graph is not None and (corrected := _corrected(layer.kind, node, dtype, b)):
            drop_unused(replace_node(node, b, [corrected]))


def _corrected(kind: str, node: ir.Node, dtype: np.dtype[Any], b: Builder) -> ir.Value | None:
    one = dtype.type(1)
    # The branch that a Where drops gets a gradient of 0, which an infinite derivative there turns into NaN.
    if node.op_type == "Where" and kind in ("cross_entropy", "binary_cross_entropy"):
        has_weight, product, zero = node.inputs
        weight, logarithm = _operands(product)
        return b.Where(has_weight, b.Mul(weight, b.Log(b.Where(has_weight, *_operands(logarithm), one))), zero)
    if node.op_type == "Where" and kind in ("safe_divide", "safe_reciprocal"):
        is_finite, quotient, zero = node.inputs
        *dividend, divisor = _operands(quotient)
        return b.Where(is_finite, b.Div(*(dividend or [one]), b.Where(is_finite, divisor, one)), zero)
    if node.op_type == "Sqrt" and kind == "erf_inv":
        return b.Sqrt(b.Max(node.inputs[0], np.promote_types(dtype, np.float32).type(1e-30)))
    if node.op_type == "Abs" and kind in ("sigmoid_binary_cross_entropy", "softplus", "log_sigmoid"):
        # The other term of the sum has the negative side's slope at 0, so this one needs that too.
        (x,), readers = node.inputs, node.outputs[0].consumers()
        return b.Where(b.Greater(x, dtype.type(0)), x, b.Neg(x)) if readers[0].op_type == "Neg" else None
    return None


def _operands(value: ir.Value | None) -> list[ir.Value | None]:
    node = value.producer() if value else None
    assert node is not None
    return list(node.inputs)
