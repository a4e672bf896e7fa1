"""Ops on strings, and the look-up tables and scalers of `ai.onnx.ml`."""

from typing import Any

import numpy as np

from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter, pointwise
from onnxferry.tensorflow.tensors import TfConstant

ML = "ai.onnx.ml"
_LISTS = {"strings": tf.string, "int64s": tf.int64, "floats": tf.float32}


@pointwise("StringConcat")
def string_concat(n: Call, x: TfTensor, y: TfTensor) -> TfTensor:
    return tf.add(x, y)


@pointwise("RegexFullMatch")
def regex_full_match(n: Call, x: TfTensor) -> TfTensor:
    return tf.strings.regex_full_match(x, n.attr("pattern", ""))


@converter("StringSplit", note="Without a delimiter, it splits at spaces alone, as ONNX Runtime does.")
def string_split(n: Call) -> tuple[TfTensor, TfTensor]:
    x, delimiter, most = n[0], n.attr("delimiter", ""), n.attr("maxsplit", -1)
    texts = tf.reshape(x, [-1])
    if not delimiter:
        # No text in UTF-8 holds this byte, so it can mark the gaps at which to split.
        delimiter, texts = b"\xff", tf.strings.regex_replace(texts, "^ +| +$", "")
        for _ in range(most):
            texts = tf.strings.regex_replace(texts, " +", delimiter, replace_global=False)
        texts = tf.strings.regex_replace(texts, " +", delimiter) if most < 0 else texts
    parts = tf.expand_dims(texts, 1) if most == 0 else tf.strings.split(texts, delimiter, most).to_tensor()
    counts = tf.ones_like(texts, tf.int64) if most == 0 else tf.strings.split(texts, delimiter, most).row_lengths()
    counts = tf.where(texts == "", tf.zeros_like(counts), counts)
    parts = parts[:, : tf.maximum(tf.reduce_max(counts), 0)]
    return tf.reshape(parts, tf.concat([tf.shape(x), tf.shape(parts)[1:]], 0)), tf.reshape(counts, tf.shape(x))


def _listed(n: Call, prefix: str) -> TfConstant:
    if n.attr(f"{prefix}_tensor") is not None:
        return TfConstant.of(n.profile.weights, n.attr(f"{prefix}_tensor"))
    for suffix, dtype in _LISTS.items():
        if n.attr(f"{prefix}_{suffix}") is not None:
            return n.constant(n.attr(f"{prefix}_{suffix}"), dtype)
    raise UnsupportedError(f"it has no {prefix}.")


def places_among(x: TfTensor, keys: TfConstant) -> TfTensor:
    """The place of each element among the keys, or their count. It is a hash table without state."""
    if len(set(keys.array().tolist())) != keys.count:
        raise UnsupportedError("its keys must all differ.")
    joined = tf.concat([keys.get(), tf.reshape(x, [-1])], 0)
    if joined.dtype.is_floating:
        # NaN is a key like any other.
        joined = tf.cast(joined, tf.float64)
        joined = tf.where(joined == 0, np.float64(0), joined)
        joined = tf.where(tf.math.is_nan(joined), tf.constant(-1, tf.int64), tf.bitcast(joined, tf.int64))
    return tf.reshape(tf.minimum(tf.unique(joined, tf.int64).idx[keys.count :], keys.count), tf.shape(x))


def _looked_up(n: Call, x: TfTensor, keys: TfConstant, values: TfConstant) -> TfTensor:
    if keys.count != values.count:
        raise UnsupportedError("its keys must have one value each.")
    default: Any = n.attr(
        "default_string"
        if values.dtype == tf.string
        else "default_int64"
        if values.dtype.is_integer
        else "default_float"
    )
    if n.attr("default_tensor") is not None:
        default = TfConstant.of(n.profile.weights, n.attr("default_tensor")).array()
    table = tf.concat([values.get(), tf.reshape(n.constant(default, values.dtype).get(), [1])], 0)
    return tf.gather(table, places_among(x, keys))


@pointwise("LabelEncoder", domain=ML)
def label_encoder(n: Call, x: TfTensor) -> TfTensor:
    if n.schema.since_version == 1:
        texts = n.constant(n.attr("classes_strings", []), tf.string)
        numbers = n.constant(range(texts.sizes()[0]))
        return _looked_up(n, x, *((texts, numbers) if x.dtype == tf.string else (numbers, texts)))
    return _looked_up(n, x, _listed(n, "keys"), _listed(n, "values"))


@pointwise("CategoryMapper", domain=ML)
def category_mapper(n: Call, x: TfTensor) -> TfTensor:
    texts, numbers = n.constant(n.attr("cats_strings", []), tf.string), n.constant(n.attr("cats_int64s", []))
    return _looked_up(n, x, *((texts, numbers) if x.dtype == tf.string else (numbers, texts)))


@pointwise("Binarizer", domain=ML)
def binarizer(n: Call, x: TfTensor) -> TfTensor:
    return tf.cast(tf.cast(x, tf.float64) > n.attr("threshold"), x.dtype)


@converter("Scaler", domain=ML)
def scaler(n: Call) -> TfTensor:
    dtype = tf.float64 if n.tensor(0).dtype == tf.float64 else tf.float32
    offset, scale = (
        n.constant(n.attr(name, [default]), dtype).get() for name, default in (("offset", 0), ("scale", 1))
    )
    return tf.cast((tf.cast(n[0], dtype) - offset) * scale, tf.float32)


@converter("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(n: Call) -> TfTensor:
    x = n.ranked(0)
    y = tf.gather(x.get(), tf.reshape(n[1], [-1]), axis=x.rank - 1)
    return y[None] if x.rank == 1 else y
