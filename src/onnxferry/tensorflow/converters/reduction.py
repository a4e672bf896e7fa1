"""Ops that reduce, rank or accumulate along axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import positive, shaped, size_of, vector
from onnxferry.tensorflow.tensors import Computed, TensorOperand
from onnxferry.tensorflow.types import HALVES


def opaque(x: TfTensor) -> TfTensor:
    """Hides where a tensor comes from. TensorFlow's optimizer turns max(f(x)) into f(max(x)), losing NaNs and ties."""
    return tf.raw_ops.DeepCopy(x=x) if x.shape.rank is None else tf.ensure_shape(x, [None] * x.shape.rank)


def held_axis(x: TensorOperand, axis: int) -> int:
    """Where an ONNX axis is in the tensor as it is held."""
    return axis if x.shape is None else x.axes.index(positive(axis, x.rank))


def axis_by_axis(reduce: Callable[..., TfTensor], x: TfTensor, axes: Sequence[int]) -> TfTensor:
    """A sum or a mean that keeps its axes. In one go, TensorFlow adds an image's pixels in turn, and loses digits."""
    return functools.reduce(lambda y, axis: reduce(y, [axis], True), sorted(axes), x)


def _without(x: TensorOperand, axes: list[int]) -> list[int] | None:
    """The order that is left when these held axes are gone."""
    if x.order is None:
        return None
    left = [axis for place, axis in enumerate(x.order) if place not in axes]
    return [sorted(left).index(axis) for axis in left]


def _in_floats(reduce: Callable[..., TfTensor]) -> Callable[..., TfTensor]:
    def compute(x: TfTensor, *rest: Any) -> TfTensor:
        return reduce(x, *rest) if x.dtype.is_floating else tf.cast(reduce(tf.cast(x, tf.float64), *rest), x.dtype)

    return compute


def _extreme(of_numbers: Callable[..., TfTensor], of_flags: Callable[..., TfTensor]) -> Callable[..., TfTensor]:
    return lambda x, *rest: of_flags(x, *rest) if x.dtype == tf.bool else of_numbers(opaque(x), *rest)


def _log_sum(x: TfTensor, axes: TfTensor, keep: bool) -> TfTensor:
    """A term of exactly 1, like the largest in a softmax, stays out of the sum, where it would swallow small ones."""
    ones = tf.reduce_sum(tf.cast(x == 1, x.dtype), axes, keep)
    rest = tf.reduce_sum(tf.where(x == 1, tf.zeros([], x.dtype), x), axes, keep)
    return tf.where(ones == 1, tf.math.log1p(rest), tf.math.log(ones + rest))


def _log_sum_exp(x: TfTensor, axes: TfTensor, keep: bool) -> TfTensor:
    top = tf.reduce_max(opaque(x), axes, True)
    top = tf.where(tf.math.is_finite(top), top, tf.zeros_like(top))
    return _log_sum(tf.exp(x - top), axes, keep) + tf.reduce_sum(top, axes, keep)


_REDUCTIONS: dict[str, Callable[..., TfTensor]] = {
    "ReduceSum": tf.reduce_sum,
    "ReduceMean": tf.reduce_mean,
    "ReduceProd": tf.reduce_prod,
    "ReduceMax": _extreme(tf.reduce_max, tf.reduce_any),
    "ReduceMin": _extreme(tf.reduce_min, tf.reduce_all),
    "ReduceL1": lambda x, *rest: tf.reduce_sum(x if x.dtype.is_unsigned else tf.abs(x), *rest),
    "ReduceL2": _in_floats(lambda x, *rest: tf.sqrt(tf.reduce_sum(x * x, *rest))),
    "ReduceSumSquare": lambda x, *rest: tf.reduce_sum(x * x, *rest),
    "ReduceLogSum": _in_floats(_log_sum),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


@converter(" ".join(_REDUCTIONS), precise=True)
def reduce(n: Call) -> TensorOperand:
    x, keep, compute = n.tensor(0), bool(n.attr("keepdims")), _REDUCTIONS[n.node.op_type]
    none_is_all = not n.attr("noop_with_empty_axes")
    if n.has(1) and n.const(1) is None and n.tensor(1).count != 0:
        given, count = tf.reshape(n[1], [-1]), n.tensor(1).count
        if count is None and none_is_all:
            given = tf.concat(
                [given, tf.range(tf.cast(tf.rank(x.get()), tf.int64) * tf.cast(tf.size(given) == 0, tf.int64))], 0
            )
        y = compute(x.get(), given, keep)
        rank = None if x.shape is None or not (keep or count) else x.rank - (0 if keep else count or 0)
        return Computed(y if rank is None else tf.ensure_shape(y, [None] * rank))
    axes = sorted({held_axis(x, axis) for axis in n.ints(1)})
    if not axes and none_is_all:
        y = compute(x.get(x.order), None, keep)
        return Computed(y)
    if compute in (tf.reduce_sum, tf.reduce_mean) and x.dtype.is_floating and len(axes) > 1:
        y = axis_by_axis(compute, x.get(x.order), axes)
        y = y if keep else tf.squeeze(y, axes)
    else:
        y = compute(x.get(x.order), vector(axes), keep)
    return Computed(y, x.order if keep else _without(x, axes))


@converter("ArgMax ArgMin")
def arg_extreme(n: Call) -> TensorOperand:
    x = n.tensor(0)
    held, axis = opaque(x.get(x.order)), held_axis(x, n.attr("axis"))
    find = tf.argmax if n.node.op_type == "ArgMax" else tf.argmin
    if n.attr("select_last_index"):
        y = size_of(held, axis) - 1 - find(tf.reverse(held, [axis]), axis)
    else:
        y = find(held, axis)
    return Computed(tf.expand_dims(y, axis), x.order) if n.attr("keepdims") else Computed(y, _without(x, [axis]))


def ranked_first(x: TfTensor, count: Any, *, largest: bool) -> tuple[TfTensor, TfTensor]:
    """The first values along the last axis, and their places. Of equal values, the earlier comes first."""
    keys = _ordered_bits(x) if x.dtype.is_floating else x
    places = tf.math.top_k(keys if largest else tf.bitwise.invert(keys), tf.cast(count, tf.int32)).indices
    length, outer = tf.shape(x, tf.int64)[-1], tf.shape(x, tf.int64)[:-1]
    starts = tf.reshape(tf.range(tf.reduce_prod(outer)) * length, outer)[..., None]
    places = tf.cast(places, tf.int64)
    values = tf.gather(tf.reshape(x, [-1]), places + starts)
    values.set_shape(places.shape)
    return values, places


def _ordered_bits(x: TfTensor) -> TfTensor:
    """Integers in the floats' order, with NaN last. A NaN would derail TensorFlow's sorting."""
    x, dtype = (x, tf.int64) if x.dtype == tf.float64 else (tf.cast(x, tf.float32), tf.int32)
    bits = tf.bitcast(tf.abs(x), dtype)
    return tf.where(tf.math.is_nan(x), tf.constant(dtype.max, dtype), tf.where(x < 0, -bits, bits))


@converter("TopK")
def top_k(n: Call) -> tuple[TensorOperand, ...]:
    x, axis, count = n.tensor(0), n.attr("axis"), n.scalar(1)
    order = None
    if axis != -1:
        x = n.ranked(0)
        order = [*(other for other in x.axes if other != positive(axis, x.rank)), positive(axis, x.rank)]
    results = ranked_first(x.get(order), count, largest=bool(n.attr("largest")))
    return tuple(Computed(y if x.shape is None else shaped(y, [*y.shape[:-1], count]), order) for y in results)


@converter("CumSum CumProd", precise=True)
def accumulate(n: Call) -> TfTensor:
    kernel, compute = ("Cumsum", tf.cumsum) if n.node.op_type == "CumSum" else ("Cumprod", tf.math.cumprod)
    form = {"axis": n.scalar(1), "exclusive": bool(n.attr("exclusive")), "reverse": bool(n.attr("reverse"))}
    return n.kernel(kernel, functools.partial(compute, **form), n[0])


@converter("Softmax")
def softmax(n: Call) -> TensorOperand:
    x = n.tensor(0)
    if n.profile.built_in_only and x.shape is not None and x.rank <= 4:
        # LiteRT's own op works on the last axis only.
        order = sorted(x.axes, key=positive(n.attr("axis"), x.rank).__eq__)
        x = Computed(x.get(order), order)
    held, axis = x.get(x.order), held_axis(x, n.attr("axis"))
    if x.shape is not None and axis == x.rank - 1 and x.dtype not in HALVES:
        return Computed(tf.nn.softmax(held), x.order)
    # The steps of ONNX's definition, each rounded to the input's type. Only a sum that overflows stays wider.
    powers = tf.exp(held - tf.reduce_max(held, axis, keepdims=True))
    powers = tf.cast(powers, tf.float32) if x.dtype in HALVES else powers
    total = tf.reduce_sum(powers, axis, keepdims=True)
    if x.dtype in HALVES:
        total = tf.where(total <= float(x.dtype.max), tf.cast(tf.cast(total, x.dtype), tf.float32), total)
    return Computed(tf.cast(powers / total, x.dtype), x.order)


@converter("LogSoftmax", precise=True)
def log_softmax(n: Call) -> TensorOperand:
    x = n.tensor(0)
    held, axis = x.get(x.order), held_axis(x, n.attr("axis"))
    shifted = held - tf.reduce_max(held, axis, keepdims=True)
    return Computed(shifted - _log_sum(tf.exp(shifted), axis, True), x.order)


@converter("Hardmax", precise=True)
def hardmax(n: Call) -> TensorOperand:
    x = n.ranked(0)
    held, axis = opaque(x.get(x.order)), held_axis(x, n.attr("axis"))
    y = tf.one_hot(tf.argmax(held, axis), tf.cast(size_of(held, axis), tf.int32), axis=axis, dtype=x.dtype)
    return Computed(shaped(y, held.shape), x.order)
