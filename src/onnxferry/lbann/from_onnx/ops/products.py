"""Matrix products. Each is a contraction of two operands, whose axes have labels as in an Einsum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxferry.graph.einsum import contraction, ellipsis_labels, spelled_out
from onnxferry.graph.op_attributes import gemm_factors, gemm_order
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.arithmetic import combine, reduce
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.net import Net, Sample
from onnxferry.lbann.from_onnx.registry import by_definition, converts
from onnxferry.lbann.from_onnx.values import Batch, Const, Flow, Known

by_definition("Attention RotaryEmbedding")


@dataclass(frozen=True)
class _LabelledOperand:
    """An operand with a label for each axis, but for those of size 1."""

    value: Sample | Const
    sizes: dict[str, int]

    def order(self, *groups: Sequence[str]) -> list[int]:
        return [list(self.sizes).index(label) for group in groups for label in group]

    def count(self, labels: Sequence[str]) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def is_in_order(self, *groups: Sequence[str]) -> bool:
        return self.order(*groups) == list(range(len(self.sizes)))


@converts("MatMul")
def matmul(c: NodeContext) -> Flow:
    left, right = (len(c.known(place).shape) for place in (0, 1))
    stack = ellipsis_labels(max(left, right, 2) - 2)
    labels = (stack + "mk")[-left:], (stack + "kn")[-right:] if right > 1 else "k"
    return _contract(c, labels, stack + "m" * (left > 1) + "n" * (right > 1))


@converts("Gemm")
def gemm(c: NodeContext) -> Flow:
    rank = len(c.known(0).shape)
    plain = (ellipsis_labels(rank) + "mk")[-rank:]
    left = "".join(plain[axis] for axis in gemm_order(c.attribute("transA"), rank))
    labels = left, "nk" if c.attribute("transB") else "kn"
    product, addend = _contract(c, labels, left.replace("k", "") + "n"), c.operand(2)
    alpha, beta = gemm_factors(c.attribute, product.dtype, has_addend=addend is not None)
    if addend is None or not beta:
        return c.result(combine(c.net, "multiply", product.sample, alpha), product.batch)
    if alpha == beta == 1 and isinstance(addend, Const) and c.take_as_bias(c.node.outputs[0], product, addend):
        return product
    batch = c.common_batch([product, addend])
    scaled = combine(c.net, "multiply", c.spread(addend, batch, product.dims), beta)
    return c.result(combine(c.net, "add", combine(c.net, "multiply", product.sample, alpha), scaled), batch)


@converts("Einsum", note="Of one or two operands, without diagonals.")
def einsum(c: NodeContext) -> Flow:
    ranks = [len(c.known(place).shape) for place in range(len(c.node.inputs))]
    labels, result = spelled_out(c.attribute("equation"), ranks)
    if len(labels) > 2 or any(len(set(term)) < len(term) for term in labels):
        c.refuse("only an equation of one or two operands, with no label twice in one, can be converted.")
    return _contract(c, labels, result)


def _contract(c: NodeContext, labels: Sequence[str], result: str) -> Flow:
    operands = [c.known(place) for place in range(len(labels))]
    places = {
        (own[x.batch.axis], x.batch.before)
        for x, own in zip(operands, labels, strict=True)
        if isinstance(x, Flow) and x.batch
    }
    if len(places) > 1 or any(label not in result for label, _ in places):
        c.refuse_mixing("it multiplies one sample by another, or sums over the batch.")
    label, before = places.pop() if places else ("?", 1)
    factors = [_factor(c, x, own, Batch(own.find(label), before)) for x, own in zip(operands, labels, strict=True)]
    # Weights go on the right, as in a dense layer.
    factors.sort(key=lambda factor: isinstance(factor.value, Const))
    y = _summed(c, factors[0], result + "".join(factors[-1].sizes if factors[1:] else ""))
    if factors[1:]:
        y = _product(c, y, _summed(c, factors[1], result + "".join(y.sizes)), result)
    assert isinstance(y.value, Sample)
    order = y.order([each for each in result if each in y.sizes])
    moved = moves.transpose(c.net, y.value.view(*y.sizes.values()), order)
    if moved.step.kind.endswith("fully_connected") and factors[1:] and isinstance(factors[1].value, Const):
        c.unbiased[c.node.outputs[0]] = moved.step
    return c.result(moved, Batch(result.index(label), before) if label in result else None)


def _factor(c: NodeContext, x: Known, labels: str, batch: Batch) -> _LabelledOperand:
    if isinstance(x, Const):
        x = c.one_samples_share(x, batch)
        return _LabelledOperand(x, {label: size for label, size in zip(labels, x.shape, strict=True) if size != 1})
    assert isinstance(x, Flow)
    return _LabelledOperand(x.sample, {label: size for label, size in zip(labels, x.dims, strict=True) if size != 1})


def _as_sample(c: NodeContext, factor: _LabelledOperand) -> Sample:
    value = factor.value
    return (c.sample(value, None) if isinstance(value, Const) else value).view(*factor.sizes.values())


def _summed(c: NodeContext, factor: _LabelledOperand, needed: str) -> _LabelledOperand:
    """Sums over the labels that nothing else has."""
    if not (axes := [axis for axis, label in enumerate(factor.sizes) if label not in needed]):
        return factor
    total = reduce(c.net, _as_sample(c, factor), axes, "sum")
    return _LabelledOperand(total, {label: size for label, size in factor.sizes.items() if label in needed})


def _product(c: NodeContext, a: _LabelledOperand, b: _LabelledOperand, result: str) -> _LabelledOperand:
    stack, rows, inner, columns = contraction(a.sizes, b.sizes, result)
    if any(a.sizes[label] != b.sizes[label] for label in stack + inner):
        c.refuse("the sizes of its operands do not agree.")
    sizes = {label: (a.sizes | b.sizes)[label] for label in stack + rows + columns}
    if isinstance(b.value, Const) and not stack:
        x = moves.transpose(c.net, _as_sample(c, a), a.order(rows, inner)).view(a.count(rows), a.count(inner))
        return _LabelledOperand(_dense(c, x, b, inner, columns), sizes)
    left, transpose_a = _matrices(c.net, _as_sample(c, a), a, stack, rows, inner)
    right, transpose_b = _matrices(c.net, _as_sample(c, b), b, stack, inner, columns)
    dims = a.count(stack), a.count(rows), b.count(columns)
    return _LabelledOperand(
        c.net.add("matmul", [left, right], dims, transpose_a=transpose_a, transpose_b=transpose_b), sizes
    )


def _matrices(
    net: Net, x: Sample, factor: _LabelledOperand, stack: list[str], rows: list[str], columns: list[str]
) -> tuple[Sample, bool]:
    """A stack of matrices, and whether each is transposed."""
    transposed = not factor.is_in_order(stack, rows, columns) and factor.is_in_order(stack, columns, rows)
    groups = (stack, columns, rows) if transposed else (stack, rows, columns)
    return moves.transpose(net, x, factor.order(*groups)).view(*map(factor.count, groups)), transposed


def _dense(c: NodeContext, x: Sample, factor: _LabelledOperand, inner: list[str], columns: list[str]) -> Sample:
    assert isinstance(factor.value, Const)
    # The matrix stays as it is stored, so that weights that are tied through a transpose stay tied.
    transpose = not factor.is_in_order(columns, inner)
    groups = (inner, columns) if transpose else (columns, inner)
    order, dims, shape = factor.order(*groups), tuple(factor.sizes.values()), tuple(map(factor.count, groups))
    form = (*order, *shape)
    weights = c.weights(factor.value, form, lambda w: np.transpose(w.reshape(dims), order).reshape(shape))
    rows, width = x.dims[0], factor.count(columns)
    if rows == 1:
        return c.net.add("fully_connected", [x.as_made], (width,), [weights], num_neurons=width, transpose=transpose)
    params = {"output_channel_dims": (width,), "bias": False, "transpose": transpose}
    return c.net.add("channelwise_fully_connected", [x], (rows, width), [weights], **params)
