"""Equivalents for the standard ops, and forms of them, that the standard gives no function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxferry.graph.builder import Builder
from onnxferry.graph.expressions import expm1, floor_quotient, log1p, triangle
from onnxferry.rewrites import quantization, sampling

_Formula = Callable[[Builder, ir.Node], Sequence[ir.Value | None]]
_DOUBLE, _INT64 = ir.DataType.DOUBLE, ir.DataType.INT64


@dataclass(frozen=True)
class Formula:
    #: Gives the node's outputs. Its inputs have their types.
    build: _Formula
    applies: Callable[[ir.Node], object] = lambda node: True


@dataclass(frozen=True)
class BodyFormula:
    """One that is written for the model's opset, from 13 on, and knows the shapes of what it has built."""

    #: Takes a `Body`, the node and its inputs.
    build: Callable[..., ir.Value | Sequence[ir.Value]]
    applies: Callable[[ir.Node], object] = lambda node: True


def _in_float(compute: Callable[[Builder, ir.Value], ir.Value]) -> BodyFormula:
    return BodyFormula(lambda b, node, x: b.cast(compute(b, b.precise(x)), b.dtype(x)))


def _attributes(node: ir.Node, *without: str) -> dict[str, ir.Attr]:
    return {name: attribute for name, attribute in node.attributes.items() if name not in without}


def _narrow_indices(node: ir.Node) -> bool:
    return (
        node.op_type != "ScatterElements" and node.inputs[1] is not None and node.inputs[1].dtype == ir.DataType.INT32
    )


def _is_mean(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    return node.attributes.get_string("reduction") == "mean" and dtype not in (None, ir.DataType.UINT64)


def _indexed(b: Builder, node: ir.Node) -> list[ir.Value]:
    """Before opset 29 the indices of these are int64, and no reduction is a mean."""
    data, indices, *updates = (value for value in node.inputs if value is not None)
    indices = b.cast(indices, _INT64) if _narrow_indices(node) else indices
    if not _is_mean(node):
        return [b.op(node.op_type, data, indices, *updates, **_attributes(node))]

    def summed(start: ir.Value, more: ir.Value) -> ir.Value:
        return b.op(node.op_type, start, indices, more, reduction="add", **_attributes(node, "reduction"))

    if data.dtype is not None and data.dtype.is_integer():
        count = summed(*(b.Expand(np.int64(1), b.Shape(value)) for value in (data, updates[0])))
        gather = node.op_type.replace("Scatter", "Gather")
        counts = count, b.op(gather, count, indices, **_attributes(node, "reduction"))
        # Quotients and remainders are summed apart, so that nothing overflows. Mod rounds down, as the mean must.
        terms = [b.cast(value, _INT64) for value in (data, updates[0])]
        rests = [b.Mod(term, n) for term, n in zip(terms, counts, strict=True)]
        wholes = [floor_quotient(b, term, n) for term, n in zip(terms, counts, strict=True)]
        return [b.cast(b.Add(summed(*wholes), b.Div(summed(*rests), count)), data.dtype)]
    # In float64 a sum does not overflow where the mean would not.
    total = summed(b.cast(data, _DOUBLE), b.cast(updates[0], _DOUBLE))
    count = summed(*(b.Expand(np.float64(1), b.Shape(value)) for value in (data, updates[0])))
    return [b.cast(b.Div(total, count), data.dtype or _DOUBLE)]


def _time_first(b: Builder, node: ir.Node) -> list[ir.Value]:
    """A recurrent node of layout 1, whose input, states and output have the batch first."""
    inputs = [b.Transpose(v, perm=[1, 0, 2]) if v and place in (0, 5, 6) else v for place, v in enumerate(node.inputs)]
    outputs = b.node(node.op_type, inputs, _attributes(node, "layout"), outputs=len(node.outputs)).outputs
    pairs = enumerate(zip(outputs, node.outputs, strict=True))
    return [
        b.Transpose(new, perm=[1, 0, 2] if place else [2, 0, 1, 3]) if old.name else new for place, (new, old) in pairs
    ]


def _triangle(b: Builder, node: ir.Node) -> list[ir.Value]:
    x, *offset = filter(None, node.inputs)
    return [triangle(b, x, offset[0] if offset else None, bool(node.attributes.get_int("upper", 1)))]


relu_as_max = Formula(lambda b, node: [b.Max(node.inputs[0], 0.0)])

FORMULAS: dict[str, Formula | BodyFormula] = {
    "Col2Im": BodyFormula(sampling.col2im, sampling.has_known_axes),
    "GridSample": BodyFormula(sampling.grid_sample, sampling.samples_volume),
    "Resize": BodyFormula(sampling.resize, sampling.has_rare_filter),
    "DynamicQuantizeLinear": BodyFormula(quantization.dynamic_quantize),
    "MatMulInteger": BodyFormula(quantization.integer_matmul, quantization.inner_size),
    "QLinearConv": BodyFormula(quantization.quantized_product, quantization.has_plain_scales),
    "QLinearMatMul": BodyFormula(quantization.quantized_product, quantization.has_plain_scales),
    "Trilu": Formula(_triangle, lambda node: node.outputs[0].dtype != ir.DataType.STRING),
    "Log1p": _in_float(log1p),
    "Expm1": _in_float(expm1),
    **dict.fromkeys(
        ["GatherND", "ScatterND", "ScatterElements"],
        Formula(_indexed, lambda node: _narrow_indices(node) or _is_mean(node)),
    ),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], Formula(_time_first, lambda node: node.attributes.get_int("layout", 0))),
}
