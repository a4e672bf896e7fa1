"""Layer and root-mean-square normalization, as nodes and in NumPy."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import standardize
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT


def scale_and_shift(b: Body, x: ir.Value, gamma: ir.Value, beta: ir.Value | None = None) -> ir.Value:
    scaled = b.Mul(x, b.cast(gamma, b.dtype(x)))
    return scaled if beta is None else b.Add(scaled, b.cast(beta, b.dtype(x)))


def layer_norm(b: Body, x: ir.Value, gamma: ir.Value, beta: ir.Value | None, epsilon: float) -> ir.Value:
    """Normalizes the last axis of a float or double value."""
    # The standard op keeps its statistics in float, which is too little for double.
    if b.opset >= 17 and b.dtype(x) == FLOAT:
        shift = None if beta is None else b.precise(beta)
        return b.LayerNormalization(x, b.precise(gamma), shift, axis=-1, epsilon=epsilon)
    return scale_and_shift(b, standardize(b, x, epsilon)[0], gamma, beta)


def standardize_array(
    x: Array, epsilon: float, axes: Sequence[int] = (-1,), *, centre: bool = True
) -> tuple[Array, Array, Array]:
    """The normalized array, the mean that was taken off, and the divisor, all in double."""
    x = x.astype(np.float64)
    mean = x.mean(tuple(axes), keepdims=True)
    if not centre:
        mean = np.zeros_like(mean)
    deviation = np.sqrt(np.square(x - mean).mean(tuple(axes), keepdims=True) + epsilon)
    return (x - mean) / deviation, mean, deviation
