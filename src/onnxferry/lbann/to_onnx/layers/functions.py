"""Mathematical functions that ONNX lacks, written so that they keep their precision."""

import functools
import math
from statistics import NormalDist

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.graph import expressions
from onnxferry.graph.builder import Builder

# erf_inv(x) / x is smooth in s = sqrt(-log(1 - x^2)), which stays below 6.1 for every double below 1.
_ERF_INV_PIECES, _ERF_INV_PIECE_WIDTH = 8, 0.77


def softplus(b: Builder, x: ir.Value) -> ir.Value:
    return expressions.softplus(b, x) if x.dtype == ir.DataType.DOUBLE else b.Softplus(x)


def round_half_away(b: Builder, x: ir.Value) -> ir.Value:
    """ONNX's Round takes a half to the even neighbour."""
    even = b.Round(x)
    return b.Where(b.Equal(b.Abs(b.Sub(x, even)), 0.5), b.Add(x, b.Mul(b.Sign(x), 0.5)), even)


def erf_inv(b: Builder, x: ir.Value) -> ir.Value:
    """A polynomial in pieces. It is infinite at and beyond 1 and -1."""
    assert x.dtype is not None
    dtype = ir.DataType.DOUBLE if x.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    wide = b.cast(x, dtype)
    inside = b.Less(b.Abs(wide), 1.0)
    safe = b.Where(inside, wide, 0.0)
    s = b.Sqrt(b.Abs(b.Log(b.Mul(b.Sub(1.0, safe), b.Add(1.0, safe)))))
    position = b.Div(s, _ERF_INV_PIECE_WIDTH)
    piece = b.Floor(position)
    t, index = b.Sub(b.Sub(position, piece), 0.5), b.cast(piece, ir.DataType.INT64)
    rows = _erf_inv_coefficients(15 if dtype == ir.DataType.DOUBLE else 7)
    total = expressions.polynomial(b, t, [b.Gather(b.constant(row, dtype), index) for row in rows])
    return b.cast(b.Mul(wide, b.Where(inside, total, math.inf)), x.dtype)


@functools.cache
def _erf_inv_coefficients(degree: int) -> NDArray[np.float64]:
    """[power, piece], the highest power first, for t from -0.5 to 0.5 across each piece."""
    nodes = np.cos((np.arange(degree + 1) + 0.5) * np.pi / (degree + 1)) / 2
    pieces = [
        np.polynomial.Chebyshev.fit(
            nodes, [_erf_inv_ratio((piece + 0.5 + t) * _ERF_INV_PIECE_WIDTH) for t in nodes], degree
        ).convert(kind=np.polynomial.Polynomial)
        for piece in range(_ERF_INV_PIECES)
    ]
    return np.stack([piece.coef[::-1] for piece in pieces], axis=1).astype(np.float64)


def _erf_inv_ratio(s: float) -> float:
    x = math.sqrt(-math.expm1(-s * s))
    y = -NormalDist().inv_cdf(math.exp(-s * s) / (1 + x) / 2) / math.sqrt(2)
    if x < 0.5:
        # The normal quantile loses digits near its centre, and one Newton step restores them.
        y -= (math.erf(y) - x) * math.sqrt(math.pi) / 2 * math.exp(y * y)
    return y / x
