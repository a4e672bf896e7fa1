"""Fourier transforms and mel filters."""

import numpy as np
import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.windows import cropped, padded
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import (
    TfSize,
    all_known,
    as_type,
    count_to,
    divide,
    larger,
    positive,
    product,
    reshape,
    shaped,
    size_of,
    sizes,
    vector,
)
from onnxferry.tensorflow.tensors import Computed, TensorOperand
from onnxferry.tensorflow.types import DType, carrier

_LONGEST_MATRIX = 4096


def _complex(x: TfTensor, dtype: DType = tf.float64) -> TfTensor:
    """From a last axis that holds the real part, and perhaps the imaginary one."""
    x = tf.cast(x, dtype)
    return tf.complex(x[..., 0], tf.reduce_sum(x[..., 1:], -1))


def _parts(z: TfTensor, dtype: DType) -> TfTensor:
    return tf.cast(tf.stack([tf.math.real(z), tf.math.imag(z)], -1), dtype)


def _fitted(z: TfTensor, length: TfSize) -> TfTensor:
    """Cut or padded to a length along the last axis."""
    others, surplus = [(0, 0)] * (z.shape.rank - 1), size_of(z, -1) - length
    z = cropped(padded(z, [*others, (0, larger(-surplus, 0))]), [*others, (0, larger(surplus, 0))])
    return shaped(z, [*z.shape[:-1], length])


def _by_matrix(x: TfTensor, length: TfSize, *, inverse: bool, onesided: bool) -> TfTensor:
    """For LiteRT, which has no complex arithmetic. The last two axes are the samples and their parts."""
    *outer, given, parts = sizes(x)
    if not all_known((length, given, parts)) or length > _LONGEST_MATRIX or (inverse and onesided):
        raise UnsupportedError(
            f"LiteRT needs a fixed length of up to {_LONGEST_MATRIX:,}, and has no inverse real FFT."
        )
    count = length // 2 + 1 if onesided else length
    rows = (np.fft.ifft if inverse else np.fft.fft)(np.eye(given, length))[:, None, :count] * np.array([[1], [1j]])[
        :parts
    ]
    matrix = np.stack([rows.real, rows.imag], -1).reshape(given * parts, count * 2)
    y = tf.matmul(reshape(x, [product(outer), given * parts]), tf.constant(matrix, x.dtype))
    return reshape(y, [*outer, count, 2])


def _transform(n: Call, x: TensorOperand, axis: int) -> TensorOperand:
    order = [*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1]
    inverse, onesided = n.attr("inverse"), n.attr("onesided")
    if n.profile.built_in_only:
        length = n.scalar(1, x.sizes()[axis])
        return Computed(_by_matrix(x.get(order), length, inverse=inverse, onesided=onesided), order)
    # These are the precisions of the results that ONNX's tests expect, down to the rounding around zero.
    z = _complex(x.get(order), x.dtype if inverse else tf.float64)
    if inverse and onesided:
        length = n.scalar(1) if n.has(1) else larger(2 * (size_of(z, -1) - 1), 1)
        y = tf.signal.irfft(_fitted(z, length // 2 + 1), vector([length], tf.int32))
        return Computed(tf.cast(y[..., None], x.dtype), order)
    length = n.scalar(1) if n.has(1) else size_of(z, -1)
    z = (tf.signal.ifft if inverse else tf.signal.fft)(_fitted(z, length))
    return Computed(_parts(_fitted(z, length // 2 + 1) if onesided else z, x.dtype), order)


@converter("DFT", precise=True)
def dft(n: Call) -> TensorOperand:
    x, axis = n.ranked(0), n.scalar(2, -2)
    if not tf.is_tensor(axis):
        return _transform(n, x, positive(axis, x.rank))
    cases = [lambda known=known: _transform(n, x, known).get() for known in range(x.rank - 1)]
    return Computed(tf.switch_case(tf.cast(axis % x.rank, tf.int32), cases))


@converter("STFT", precise=True)
def stft(n: Call) -> TfTensor:
    x = n.ranked(0).get()
    x, step, total = x if x.shape.rank == 3 else x[..., None], n.scalar(1), sizes(x)[1]
    length = n.scalar(3) if n.has(3) else size_of(n[2], 0) if n.has(2) else total
    places = count_to((total - length) // step + 1)[:, None] * step + count_to(length)
    if n.profile.built_in_only:
        frames = tf.gather(x, places, axis=1)
        frames = frames * n[2][:, None] if n.has(2) else frames
        return _by_matrix(frames, length, inverse=False, onesided=n.attr("onesided"))
    frames = tf.gather(_complex(x), places, axis=1)
    z = tf.signal.fft(frames * tf.cast(tf.cast(n[2], tf.float64), frames.dtype) if n.has(2) else frames)
    return _parts(_fitted(z, length // 2 + 1) if n.attr("onesided") else z, x.dtype)


@converter("MelWeightMatrix")
def mel_weight_matrix(n: Call) -> TfTensor:
    bands, length, rate = (n.scalar(place) for place in range(3))
    low, high = (tf.math.log1p(divide(tf.cast(tf.reshape(n[place], []), tf.float64), 700)) for place in (3, 4))
    steps = tf.cast(count_to(bands + 2), tf.float64) * divide(high - low, bands + 2)
    edges = tf.floor(divide(700 * tf.math.expm1(low + steps) * as_type(length + 1, tf.float64), rate))
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = tf.cast(count_to(length // 2 + 1), tf.float64)[:, None]
    slopes = tf.where(bins < centre, divide(bins - left, centre - left), divide(right - bins, right - centre))
    weights = tf.where(bins == centre, tf.ones_like(slopes), tf.nn.relu(slopes))
    return tf.cast(weights, carrier(ir.DataType(n.attr("output_datatype"))))
