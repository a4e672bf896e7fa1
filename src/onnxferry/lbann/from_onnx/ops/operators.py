"""Entry-wise arithmetic, comparisons and logic. Integers and truth values are floats."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.folding import fold
from onnxferry.analysis.values import is_plain_cast
from onnxferry.graph.scopes import is_read_once
from onnxferry.graph.tensors import tensor_of
from onnxferry.lbann.from_onnx.arithmetic import SampleOrNumber, choose, combine, truncated
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.evaluation import results_of
from onnxferry.lbann.from_onnx.net import Sample
from onnxferry.lbann.from_onnx.registry import converts
from onnxferry.lbann.from_onnx.values import Const, Flow, Known, Sizes
from onnxferry.lbann.to_onnx.layers.operators import BINARY_OPS, UNARY_OPS

_UNARY = {op_type: kind for kind, op_type in UNARY_OPS.items()}
_UNARY |= {"Relu": "relu", "Softplus": "softplus", "Softsign": "softsign", "Not": "logical_not"}
_BINARY = {op_type: kind for kind, op_type in BINARY_OPS.items()}


@converts(" ".join(_UNARY))
def unary(c: NodeContext) -> Flow:
    return c.result(c.net.entrywise(_UNARY[c.node.op_type], c.flow().sample), c.flow().batch)


@converts(" ".join(op_type for op_type in _BINARY if op_type not in ("Add", "Div", "Pow")))
def binary(c: NodeContext) -> Flow:
    terms, batch = c.terms(*map(c.known, range(len(c.operands))))
    if len(terms) > 2:
        # The ops with more than two operands take them in any order.
        terms.sort(key=lambda term: not isinstance(term, Sample))
    total, *others = terms
    for other in others:
        total = combine(c.net, _BINARY[c.node.op_type], total, other)
    assert isinstance(total, Sample)
    return c.result(total, batch)


@converts("Add", note="A vector that is added to a product with weights becomes that layer's bias.")
def add(c: NodeContext) -> Flow:
    for place, value in enumerate(c.node.inputs):
        x, bias = c.known(place), c.known(1 - place)
        if value is None or not is_read_once(value) or x.shape != c.shape:
            continue
        if isinstance(x, Flow) and isinstance(bias, Const) and c.trains(bias) and c.take_as_bias(value, x, bias):
            return x
    return binary(c)


@converts("Sum Mean")
def total(c: NodeContext) -> Flow:
    operands = [c.known(place) for place in range(len(c.operands))]
    batch = c.common_batch(operands)
    y = c.net.entrywise("sum", *(c.spread(x, batch, c.dims(batch)) for x in operands))
    return c.result(combine(c.net, "divide", y, len(operands)) if c.node.op_type == "Mean" else y, batch)


@converts("Div Pow")
def divide_or_raise(c: NodeContext) -> Flow:
    y = binary(c)
    return c.result(truncated(c.net, y.sample), y.batch) if c.is_integer else y


@converts("Mod")
def modulo(c: NodeContext) -> Flow:
    (x, y), batch = c.terms(c.known(0), c.known(1))
    rest = combine(c.net, "mod", x, y)
    if not c.attribute("fmod"):
        # The result takes the divisor's sign.
        opposed = combine(c.net, "less", combine(c.net, "multiply", c.net.entrywise("sign", rest), y), 0)
        rest = choose(c.net, opposed, combine(c.net, "add", rest, y), rest)
    return c.result(rest, batch)


@converts("Round", note="Halves go to the even neighbour, unlike in LBANN's `round`.")
def round_to_even(c: NodeContext) -> Flow:
    net, x = c.net, c.flow().sample
    away = net.entrywise("round", x)
    is_half = combine(net, "equal", net.entrywise("abs", combine(net, "subtract", away, x)), 0.5)
    even = combine(net, "multiply", net.entrywise("round", combine(net, "multiply", x, 0.5)), 2)
    return c.result(choose(net, is_half, even, away), c.flow().batch)


@converts("Clip")
def clip(c: NodeContext) -> Flow:
    given = {kind: bound for kind, place in (("max", 1), ("min", 2)) if (bound := c.operand(place))}
    batch = c.common_batch([c.known(0), *given.values()])
    y, bounds = c.flow().sample, {kind: c.term(bound, batch) for kind, bound in given.items()}
    low, high = bounds.get("max"), bounds.get("min")
    if isinstance(low, float) and isinstance(high, float) and low <= high:
        return c.result(c.net.entrywise("clamp", y, min=low, max=high), batch)
    for kind, limit in bounds.items():
        y = combine(c.net, kind, y, limit)
    return c.result(y, batch)


@converts("Where")
def where(c: NodeContext) -> Flow:
    (condition, if_true, if_false), batch = c.terms(*map(c.known, range(3)))
    if isinstance(condition, Sample):
        return c.result(choose(c.net, condition, if_true, if_false), batch)
    chosen: SampleOrNumber = if_true if condition else if_false
    return c.result(chosen if isinstance(chosen, Sample) else c.net.filled(chosen, c.dims(batch)), batch)


@converts("IsNaN")
def is_nan(c: NodeContext) -> Flow:
    x = c.flow()
    return c.result(c.net.entrywise("logical_not", combine(c.net, "less_equal", x.sample, math.inf)), x.batch)


@converts("IsInf")
def is_infinite(c: NodeContext) -> Flow:
    x, limits = c.flow(), {"detect_positive": math.inf, "detect_negative": -math.inf}
    found = [combine(c.net, "equal", x.sample, limit) for name, limit in limits.items() if c.attribute(name)]
    return c.result(c.net.entrywise("sum", *found) if found else c.net.filled(0, x.dims), x.batch)


@converts("Cast", note="Between floating-point types, nothing is rounded.")
@converts("CastLike", shapes=(0, 1), note="As Cast.")
def cast(c: NodeContext) -> Known:
    x, dtype = c.known(0), c.types[0].dtype or c.refuse("the type of its result is unknown.")
    if isinstance(x, Const):
        array = x.array()
        if x.dtype != ir.DataType.STRING and is_plain_cast(array, dtype):
            return Const(ir.Tensor(array.astype(dtype.numpy()), dtype), x.source, c.node.outputs[0])
        # Only a CastLike comes here with a constant, since its second operand may flow.
        results = fold(c.node, c.opset, [array, np.zeros((), dtype.numpy())])
        return Const(
            tensor_of((results or c.refuse(f"its constant cannot be cast to {dtype.name}."))[0]),
            x.source,
            c.node.outputs[0],
        )
    if isinstance(x, Sizes):
        return results_of(c.inferred)[0]
    if dtype == ir.DataType.BOOL:
        return c.result(x.sample if x.dtype == dtype else combine(c.net, "not_equal", x.sample, 0), x.batch)
    if dtype.is_floating_point() and dtype.bitwidth < 16:
        c.refuse(f"LBANN cannot round to {dtype.name}.")
    drops_fraction = x.dtype.is_floating_point() and dtype.is_integer()
    return c.result(truncated(c.net, x.sample) if drops_fraction else x.sample, x.batch)
