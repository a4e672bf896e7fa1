"""Losses and accuracies. Each gives a value for every sample; none reduces the batch."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.model.schema import Empty
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.layers.functions import softplus
from onnxferry.lbann.to_onnx.layers.reductions import mean_of, sum_of, top_k_indices
from onnxferry.lbann.to_onnx.registry import converts, entrywise

_PAIR = {"parents": 2, "same_shapes": True, "is_loss": True}


@converts("cross_entropy", parents=2, is_loss=True, note="Takes probabilities.")
def cross_entropy(c: LayerContext, params: messages.CrossEntropy, prediction: ir.Value, truth: ir.Value) -> ir.Value:
    dims = c.dims(prediction)
    truth = _as_distconv_reads(c, truth, (1, *dims[1:]) if params.use_labels else dims)
    if params.use_labels:
        c.expect(len(dims) > 1 and c.dims(truth) == (1, *dims[1:]), "probabilities [C, ...] and labels [1, ...]")
        classes = c.Reshape(c.positions(dims[0]), [dims[0], *[1] * (len(dims) - 1)])
        truth = c.as_number(c.Equal(c.cast(truth, ir.DataType.INT64), classes))
    else:
        c.expect(c.dims(truth) == dims, "parents of one shape")
    return sum_of(c, c.shaped(_weighted_surprise(c, prediction, truth), dims))


@converts("mean_squared_error", parents=2, is_loss=True)
def mean_squared_error(c: LayerContext, params: Empty, x: ir.Value, y: ir.Value) -> ir.Value:
    y = _as_distconv_reads(c, y, c.dims(x))
    c.expect(c.dims(x) == c.dims(y), "parents of one shape")
    difference = c.Sub(x, y)
    return mean_of(c, c.shaped(c.Mul(difference, difference), c.dims(x)))


@converts("mean_absolute_error", **_PAIR)
def mean_absolute_error(c: LayerContext, params: Empty, x: ir.Value, y: ir.Value) -> ir.Value:
    return mean_of(c, c.shaped(c.Abs(c.Sub(x, y)), c.dims(x)))


@converts("l1_norm", is_loss=True)
def l1_norm(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    return sum_of(c, c.shaped(c.Abs(x), c.dims(x)))


@converts("l2_norm2", is_loss=True)
def l2_norm2(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    return sum_of(c, c.shaped(c.Mul(x, x), c.dims(x)))


@converts("categorical_accuracy", **_PAIR)
def categorical_accuracy(c: LayerContext, params: Empty, prediction: ir.Value, truth: ir.Value) -> ir.Value:
    hit = c.main("Equal", c.ArgMax(c.flat(prediction), axis=1), c.ArgMax(c.flat(truth), axis=1))
    return c.shaped(c.as_number(hit), [1])


@converts("top_k_categorical_accuracy", **_PAIR)
def top_k_accuracy(c: LayerContext, params: messages.TopK, prediction: ir.Value, truth: ir.Value) -> ir.Value:
    if not 1 <= params.k < c.size(prediction):
        return c.for_each_sample(float(params.k >= 1), [1])
    # The label is the last positive entry, not the largest. A sample that has none is a miss.
    label = c.ReduceMax(c.Where(c.Greater(c.flat(truth), 0.0), c.positions(c.size(truth)), np.int64(-1)), axes=[1])
    hits = c.Equal(top_k_indices(c, prediction, params.k), label)
    return c.shaped(c.ReduceMax(c.as_number(hits), axes=[1]), [1])


def _as_distconv_reads(c: LayerContext, truth: ir.Value, dims: Dims) -> ir.Value:
    """With Distconv, LBANN does not check the truth's shape, and pairs entries by position."""
    return c.reshape(truth, dims) if c.layer.uses_distconv and c.size(truth) == math.prod(dims) else truth


def _weighted_surprise(c: LayerContext, probability: ir.Value, weight: ir.Value) -> ir.Value:
    """-weight * log(probability). Terms without weight are skipped, so that log(0) does no harm there."""
    return c.Where(c.Greater(weight, 0.0), c.Mul(c.Neg(weight), c.Log(probability)), 0.0)


def _binary_cross_entropy(c: LayerContext, x: ir.Value, truth: ir.Value) -> ir.Value:
    return c.Add(_weighted_surprise(c, x, truth), _weighted_surprise(c, c.Sub(1.0, x), c.Sub(1.0, truth)))


def _sigmoid_binary_cross_entropy(c: LayerContext, x: ir.Value, truth: ir.Value) -> ir.Value:
    z = c.Clip(truth, 0.0, 1.0)
    return c.Add(c.Mul(c.Where(c.Greater(x, 0.0), c.Sub(1.0, z), c.Neg(z)), x), softplus(c, c.Neg(c.Abs(x))))


def _true(c: LayerContext, x: ir.Value) -> ir.Value:
    return c.GreaterOrEqual(x, 0.5)


for _kind, _expression in (
    ("binary_cross_entropy", _binary_cross_entropy),
    ("sigmoid_binary_cross_entropy", _sigmoid_binary_cross_entropy),
    ("boolean_accuracy", lambda c, x, y: c.as_number(c.Equal(_true(c, x), _true(c, y)))),
    ("boolean_false_negative", lambda c, x, y: c.as_number(c.And(c.Not(_true(c, x)), _true(c, y)))),
    ("boolean_false_positive", lambda c, x, y: c.as_number(c.And(_true(c, x), c.Not(_true(c, y))))),
):
    entrywise(_kind, _expression, parents=2, is_loss=True, note="Entry-wise.")
