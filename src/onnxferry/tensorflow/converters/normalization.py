"""Normalizations. They work in the layout at hand, and take the variance about the mean."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.graph.padding import Window
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.pooling import gathered
from onnxferry.tensorflow.converters.reduction import axis_by_axis, held_axis
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import along, positive, reshape, size_of, sizes
from onnxferry.tensorflow.tensors import Computed, TensorOperand, aligned
from onnxferry.tensorflow.types import carrier


def _standardized(x: TfTensor, axes: Sequence[int], epsilon: float) -> tuple[TfTensor, TfTensor, TfTensor]:
    """The result, the mean and the variance."""
    mean = axis_by_axis(tf.reduce_mean, x, axes)
    centred = x - mean
    variance = axis_by_axis(tf.reduce_mean, centred * centred, axes)
    return centred * tf.math.rsqrt(variance + epsilon), mean, variance


def _by_channel(x: TensorOperand, y: TfTensor, scale: TfTensor, bias: TfTensor) -> TensorOperand:
    scale, bias = (along(tf.cast(item, y.dtype), x.axes.index(min(1, x.rank - 1)), x.rank) for item in (scale, bias))
    return Computed(y * scale + bias, x.order)


@converter("BatchNormalization", precise=True)
def batch_normalization(n: Call) -> TensorOperand | tuple[TensorOperand, TfTensor, TfTensor]:
    x, epsilon = n.ranked(0), n.attr("epsilon")
    held, constants = x.get(x.order), [n.const(place) for place in range(1, 5)]
    if n.attr("training_mode"):
        y, *moments = _standardized(held, [place for place, axis in enumerate(x.axes) if axis != 1], epsilon)
        kept = n.attr("momentum")
        mean, variance = (
            old * kept + tf.cast(tf.reshape(new, [-1]), old.dtype) * (1 - kept)
            for old, new in zip((n[3], n[4]), moments, strict=True)
        )
        return _by_channel(x, y, n[1], n[2]), mean, variance
    if len(known := [array.astype("float64") for array in constants if array is not None]) == len(constants):
        with np.errstate(all="ignore"):
            factor = known[0] / np.sqrt(known[3] + epsilon)
            shift = known[1] - known[2] * factor
        return _by_channel(x, held, n.weight("factor", factor, x.dtype, 1), n.weight("shift", shift, x.dtype, 2))
    scale, bias, mean, variance = (tf.cast(n[place], x.dtype) for place in range(1, 5))
    factor = scale / tf.sqrt(variance + epsilon)
    return _by_channel(x, held, factor, bias - mean * factor)


@converter("InstanceNormalization", precise=True)
def instance_normalization(n: Call) -> TensorOperand:
    x = n.ranked(0)
    y, _, _ = _standardized(x.get(x.order), [x.axes.index(axis) for axis in range(2, x.rank)], n.attr("epsilon"))
    return _by_channel(x, y, n[1], n[2])


@converter("GroupNormalization", precise=True)
def group_normalization(n: Call) -> TensorOperand:
    x, groups = n.ranked(0), n.attr("num_groups")
    held, channel = x.get(x.order), x.axes.index(1)
    shape = sizes(held)
    grouped = reshape(held, [*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :]])
    axes = [place + (place >= channel) for place, axis in enumerate(x.axes) if axis]
    return _by_channel(x, reshape(_standardized(grouped, axes, n.attr("epsilon"))[0], shape), n[1], n[2])


@converter("LayerNormalization", precise=True)
def layer_normalization(n: Call) -> tuple[TensorOperand, ...]:
    first, epsilon = n.attr("axis"), n.attr("epsilon")
    x = n.tensor(0) if first < 0 else n.ranked(0)
    axes = range(first, 0) if first < 0 else range(positive(first, x.rank), x.rank)
    y, mean, variance = _standardized(x.get(x.order), [held_axis(x, axis) for axis in axes], epsilon)
    (y, scale, *bias), order = aligned([Computed(y, x.order), *(n.tensor(place) for place in (1, 2) if n.has(place))])
    stash = carrier(ir.DataType(n.attr("stash_type")))
    statistics = (mean, tf.math.rsqrt(variance + epsilon)) if n.wants(1) or n.wants(2) else ()
    result = Computed(y * scale + bias[0] if bias else y * scale, order)
    return result, *(Computed(tf.cast(item, stash), x.order) for item in statistics)


@converter("LpNormalization", precise=True)
def lp_normalization(n: Call) -> TensorOperand:
    x = n.tensor(0)
    held, axis = x.get(x.order), held_axis(x, n.attr("axis"))
    if n.attr("p") == 1:
        return Computed(tf.math.divide_no_nan(held, tf.reduce_sum(tf.abs(held), axis, keepdims=True)), x.order)
    return Computed(tf.math.divide_no_nan(held, tf.sqrt(tf.reduce_sum(held * held, axis, keepdims=True))), x.order)


@converter("LRN", precise=True)
def lrn(n: Call) -> TensorOperand:
    x, width = n.ranked(0), n.attr("size")
    held, axis = x.get(x.order), x.axes.index(1)
    channels = size_of(held, axis)
    slide = Window(channels, width, 1, 1, (width - 1) // 2, width // 2, channels)
    squares = tf.reduce_sum(gathered(held * held, axis, slide, 0), axis + 1)
    return Computed(held / (n.attr("bias") + n.attr("alpha") / width * squares) ** n.attr("beta"), x.order)
