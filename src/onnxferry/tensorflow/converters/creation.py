"""Ops that make tensors: constants, ranges and random numbers."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.graph.constants import constant_tensor
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import along, count_to, from_end, larger, positive, vector
from onnxferry.tensorflow.tensors import Computed, TensorOperand, TfConstant
from onnxferry.tensorflow.types import DType, carrier

_OWN_NUMBERS = "TensorFlow draws other numbers than any ONNX runtime, whatever the seed."


@converter("Constant")
def constant(n: Call) -> TensorOperand:
    if (value := constant_tensor(n.node.outputs[0])) is None:
        raise UnsupportedError("a Constant needs exactly one attribute, and a dense value.")
    return TfConstant.of(n.profile.weights, value, n.node.outputs[0])


@converter("ConstantOfShape")
def constant_of_shape(n: Call) -> TensorOperand:
    value = TfConstant.of(n.profile.weights, n.attr("value", ir.Tensor(np.zeros(1, np.float32))))
    return Computed(n.shaped(tf.fill(n[0], tf.reshape(value.get(), []))), narrow=value.narrow)


@converter("Range", precise=True)
def count(n: Call) -> TfTensor:
    dtype = n.tensor(0).dtype
    if dtype.is_integer:
        start, limit, step = (n.scalar(place) for place in range(3))
        return tf.cast(start + count_to(larger(-((start - limit) // step), 0)) * step, dtype)
    start, limit, step = (tf.reshape(n[place], []) for place in range(3))
    known = n.const(2)
    if n.profile.built_in_only and known is not None and abs(np.frexp(known.item())[0]) == 0.5:
        steps = _steps_without_float64(start, limit, step)
    else:
        steps = tf.math.ceil((tf.cast(limit, tf.float64) - tf.cast(start, tf.float64)) / tf.cast(step, tf.float64))
    return start + tf.cast(count_to(larger(tf.cast(steps, tf.int64), 0)), dtype) * step


def _steps_without_float64(start: TfTensor, limit: TfTensor, step: TfTensor) -> TfTensor:
    """To divide by a power of two is exact. What the subtraction rounds off is found as in Knuth's two-sum."""
    distance = limit - start
    lost = (limit - (distance - (distance - limit))) - (start + (distance - limit))
    steps = tf.math.ceil(distance / step)
    return steps + tf.cast((steps * step == distance) & (lost / step > 0), steps.dtype)


def _wanted_type(n: Call) -> DType:
    return carrier(ir.DataType(n.attr("dtype"))) if n.attr("dtype") else n.tensor(0).dtype


@converter("EyeLike")
def eye_like(n: Call) -> TfTensor:
    rows, columns = n.ranked(0, 2).sizes()
    return tf.cast(count_to(columns) - count_to(rows)[:, None] == n.attr("k"), _wanted_type(n))


@converter("OneHot")
def one_hot(n: Call) -> TfTensor:
    depth, axis, values = n.scalar(1), n.attr("axis"), n[2]
    indices = tf.expand_dims(from_end(n[0] if axis == -1 else n.ranked(0).get(), depth), axis)
    rank = indices.shape.rank
    classes = count_to(depth) if axis == -1 else along(count_to(depth), positive(axis, rank), rank)
    return tf.where(indices == classes, values[1], values[0])


def _seed(n: Call) -> int | None:
    return None if n.attr("seed") is None else int(np.float32(n.attr("seed")).view(np.int32))


@converter("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", note=_OWN_NUMBERS)
def random(n: Call) -> TfTensor:
    shape = tf.shape(n[0]) if n.has(0) else vector(n.attr("shape"))
    if "Normal" in n.node.op_type:
        y = tf.random.normal(shape, n.attr("mean"), n.attr("scale"), _wanted_type(n), _seed(n))
    else:
        y = tf.random.uniform(shape, n.attr("low"), n.attr("high"), _wanted_type(n), _seed(n))
    return tf.ensure_shape(y, n[0].shape) if n.has(0) and n[0].shape.rank is not None else y


@converter("Bernoulli", note=_OWN_NUMBERS)
def bernoulli(n: Call) -> TfTensor:
    chances = tf.cast(n[0], tf.float32)
    return tf.cast(tf.random.uniform(tf.shape(chances), seed=_seed(n)) < chances, _wanted_type(n))


@converter("Multinomial", note=_OWN_NUMBERS)
def multinomial(n: Call) -> TfTensor:
    return tf.random.categorical(tf.cast(n[0], tf.float64), n.attr("sample_size"), _wanted_type(n), _seed(n))


@converter("Dropout", note="In training mode, TensorFlow draws its own mask.")
def dropout(n: Call) -> tuple[Any, Any]:
    x, training = n.tensor(0), n.const(2)
    if not n.has(2) or (training is not None and not training.any()):
        return x, Computed(tf.ones_like(x.get(x.order), tf.bool), x.order) if n.wants(1) else None
    held = x.get(x.order)
    ratio = tf.where(tf.reshape(n[2], []), tf.cast(tf.reshape(n[1], []), tf.float32) if n.has(1) else 0.5, 0.0)
    kept = tf.random.uniform(tf.shape(held), seed=_seed(n)) >= ratio
    y = held * tf.cast(kept, x.dtype) * tf.cast(1 / (1 - ratio), x.dtype)
    return Computed(y, x.order), Computed(kept, x.order)
