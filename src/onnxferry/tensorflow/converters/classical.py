"""The linear models and the preprocessing of `ai.onnx.ml`."""

import math

import numpy as np

from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.tables import ML, places_among
from onnxferry.tensorflow.converters.windows import padded
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import product, reshape, sizes
from onnxferry.tensorflow.tensors import Labelled, TensorOperand

#: In the order of TreeEnsemble's codes.
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
# SOFTMAX_ZERO takes a score up to this size for zero.
_ZERO = 1e-7
_NOTE = "No `PROBIT`, and no `post_transform` of a single score."


def samples(n: Call) -> TfTensor:
    """The first input as a matrix of floats, with a row for each sample."""
    x = n.ranked(0).get()
    if x.shape.rank not in (1, 2):
        raise UnsupportedError(f"its input has {x.shape.rank} axes, not 1 or 2.")
    return tf.cast(x[None] if x.shape.rank == 1 else x, tf.float64 if x.dtype == tf.float64 else tf.float32)


def class_labels(n: Call, numbers: str) -> TfTensor:
    texts = n.attr("classlabels_strings")
    return (n.constant(texts, tf.string) if texts else n.constant(n.attr(numbers, []))).get()


def transformed(scores: TfTensor, how: str) -> TfTensor:
    if how == "NONE":
        return scores
    if how not in TRANSFORMS or scores.shape[1] == 1:
        raise UnsupportedError(f"runtimes differ on post_transform={how} for {scores.shape[1]} scores.")
    if how != "SOFTMAX_ZERO":
        return tf.sigmoid(scores) if how == "LOGISTIC" else tf.nn.softmax(scores)
    top = tf.reduce_max(scores, 1, keepdims=True)
    powers = tf.where(tf.abs(scores) > _ZERO, tf.exp(scores - top), scores * tf.exp(-top))
    return powers / tf.reduce_sum(powers, 1, keepdims=True)


def _linear(n: Call, count: int) -> TfTensor:
    weights = n.weight("coefficients", np.reshape(n.attr("coefficients"), (count, -1)), tf.float32)
    y = tf.matmul(tf.cast(samples(n), tf.float32), weights, transpose_b=True)
    if len(n.attr("intercepts", [])) not in (0, count):
        raise UnsupportedError(f"it needs {count} intercepts.")
    return y + n.weight("intercepts", n.attr("intercepts"), tf.float32) if n.attr("intercepts") else y


@converter("LinearRegressor", domain=ML, note=_NOTE)
def linear_regressor(n: Call) -> TfTensor:
    return transformed(_linear(n, n.attr("targets")), n.attr("post_transform"))


@converter("LinearClassifier", domain=ML, note="No `PROBIT`. Each class needs its own coefficients and intercept.")
def linear_classifier(n: Call) -> tuple[TfTensor, TfTensor]:
    labels = class_labels(n, "classlabels_ints")
    if not len(n.attr("intercepts", [])) == labels.shape[0] > 1:
        raise UnsupportedError("runtimes differ on the scores, unless each class has its own intercept.")
    y = _linear(n, labels.shape[0])
    return tf.gather(labels, tf.argmax(y, 1)), transformed(y, n.attr("post_transform"))


@converter("Normalizer", domain=ML)
def normalizer(n: Call) -> TfTensor:
    x, norm = tf.cast(n[0], tf.float32), n.attr("norm")
    terms = {"MAX": x, "L1": tf.abs(x), "L2": x * x}[norm]
    size = (tf.reduce_max if norm == "MAX" else tf.reduce_sum)(terms, -1, keepdims=True)
    return x / tf.where(size == 0, 1.0, tf.sqrt(size) if norm == "L2" else size)


@converter("Imputer", domain=ML)
def imputer(n: Call) -> TfTensor:
    x, kind = n[0], "float" if n.tensor(0).dtype.is_floating else "int64"
    old, new = n.attr(f"replaced_value_{kind}"), n.constant(n.attr(f"imputed_value_{kind}s"), x.dtype).get()
    return tf.where(tf.math.is_nan(x) if math.isnan(old) else x == old, new, x)


@converter("OneHotEncoder", domain=ML)
def one_hot_encoder(n: Call) -> TfTensor:
    x = n[0] if n.tensor(0).dtype == tf.string else tf.cast(n[0], tf.int64)
    categories = n.constant(n.attr("cats_strings" if x.dtype == tf.string else "cats_int64s", []), x.dtype)
    places, count = places_among(x, categories), categories.sizes()[0]
    if not n.attr("zeros"):
        # Gathering fails on an unknown category, as the op must.
        places = tf.gather(tf.range(count, dtype=tf.int64), places)
    return tf.one_hot(places, count)


@converter("FeatureVectorizer", domain=ML)
def feature_vectorizer(n: Call) -> TfTensor:
    columns = []
    for place, width in zip(range(len(n.inputs)), n.attr("inputdimensions"), strict=True):
        x = tf.cast(n.ranked(place).get(), tf.float32)
        rows, *rest = sizes(x[None] if x.shape.rank == 1 else x)
        columns.append(padded(reshape(x, [rows, product(rest)]), [(0, 0), (0, width)])[:, :width])
    return tf.concat(columns, 1)


@converter(
    "ZipMap", domain=ML, note="The signature has the scores as a matrix, whose columns are in the labels' order."
)
def zip_map(n: Call) -> TensorOperand:
    labels, x = n.attr("classlabels_strings") or n.attr("classlabels_int64s", []), samples(n)
    return Labelled(tf.ensure_shape(x, [None, len(labels)]), labels)
