"""Arithmetic on samples and numbers, and reductions along axes."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal

from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.net import Net, Sample
from onnxferry.lbann.model.operator_messages import CONSTANT_FORMS

# A sample, or one number for all of its entries.
SampleOrNumber = Sample | float
ReductionName = Literal["sum", "mean", "max", "min", "product"]

_NEUTRAL = {"add_constant": 0, "subtract_constant": 0, "scale": 1, "max_constant": -math.inf, "min_constant": math.inf}
_POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def combine(net: Net, kind: str, left: SampleOrNumber, right: SampleOrNumber) -> Sample:
    """A binary operator, of which at least one operand is a sample."""
    x = left if isinstance(left, Sample) else right
    assert isinstance(x, Sample)
    if not isinstance(right, Sample):
        if kind == "pow" and right in _POWERS:
            return net.entrywise(_POWERS[right], x)
        # Only a power of two has an exact reciprocal.
        if kind == "divide" and abs(math.frexp(right)[0]) == 0.5 and 2**-100 < abs(right) < 2**100:
            kind, right = "multiply", 1 / right
    number = right if x is left else left
    if kind in CONSTANT_FORMS and not isinstance(number, Sample):
        form = CONSTANT_FORMS[kind][x is not left]
        return x if _NEUTRAL.get(form) == number else net.entrywise(form, x, constant=number)
    operands = [term if isinstance(term, Sample) else net.filled(term, x.as_made.dims) for term in (left, right)]
    return net.entrywise(kind, *operands).view(*x.dims)


def choose(net: Net, condition: Sample, if_true: SampleOrNumber, if_false: SampleOrNumber) -> Sample:
    """Unlike a product with the condition, it keeps out an infinity or a NaN that is not chosen."""
    params: dict[str, float] = {"value": 1.0, "epsilon": 0.5}
    for case, term in (("true", if_true), ("false", if_false)):
        if not isinstance(term, Sample):
            params |= {f"constant_if_{case}": True, f"value_if_{case}": term}
    return net.entrywise("select", condition, *(x for x in (if_true, if_false) if isinstance(x, Sample)), **params)


def truncated(net: Net, x: Sample) -> Sample:
    return combine(net, "multiply", net.entrywise("sign", x), net.entrywise("floor", net.entrywise("abs", x)))


def reduce(net: Net, x: Sample, axes: Iterable[int], how: ReductionName) -> Sample:
    """The reduced axes stay, with size 1."""
    chosen = set(axes)
    runs = [list(run) for inside, run in itertools.groupby(range(len(x.dims)), chosen.__contains__) if inside]
    for run in runs:
        dims = tuple(1 if axis in run else size for axis, size in enumerate(x.dims))
        x = _reduce_middle(net, x.view(*moves.around(x.dims, run[0], run[-1] + 1)), how).view(*dims)
    return x


def _reduce_middle(net: Net, x: Sample, how: ReductionName) -> Sample:
    outer, count, inner = x.dims
    if count == 1:
        return x
    if how in ("sum", "mean") and outer == inner == 1:
        return net.add("reduction", [x.as_made], (1,), mode=how)
    if how == "mean" and inner == 1:
        made = x.as_made
        return net.add("channelwise_mean", [made if made.dims[0] == outer else x], (outer,))
    if how == "sum":
        return net.add("matmul", [net.filled(1, (outer, 1, count)), x], (outer, 1, inner))
    if how == "min":
        return net.entrywise("negative", _reduce_middle(net, net.entrywise("negative", x), "max"))
    if how == "product":
        even = moves.join(net, [x, net.filled(1, (outer, 1, inner))], 1) if count % 2 else x
        halves = moves.split(net, even, 1, (0, even.dims[1] // 2, even.dims[1]))
        return _reduce_middle(net, combine(net, "multiply", *halves), how)
    return pool_middle(net, x, count, "max" if how == "max" else "average")


def pool_middle(net: Net, x: Sample, size: int, mode: str) -> Sample:
    """Slides a window along the second of three axes."""
    outer, count, inner = x.dims
    window: dict[str, Any] = {"pool_dims": (size, 1), "pool_pads": (0, 0), "pool_strides": (1, 1), "has_vectors": True}
    return net.add("pooling", [x], (outer, count - size + 1, inner), pool_mode=mode, num_dims=2, **window)
