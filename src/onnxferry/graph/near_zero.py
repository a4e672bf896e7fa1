"""Two functions that ONNX lacks, in forms that keep their precision near zero."""

import onnx_ir as ir

from onnxferry.graph.builder import Builder


def expm1(b: Builder, x: ir.Value) -> ir.Value:
    """Near zero, the rounding error of exp(x) cancels against that of its logarithm."""
    u = b.Exp(x)
    plain = b.Sub(u, 1.0)
    corrected = b.Where(b.Equal(u, 1.0), x, b.Mul(plain, b.Div(x, b.Log(u))))
    return b.Where(b.Less(b.Abs(x), 0.5), corrected, plain)


def log1p(b: Builder, x: ir.Value) -> ir.Value:
    """Near zero, the rounding error of 1 + x is divided out again."""
    u = b.Add(1.0, x)
    plain = b.Log(u)
    corrected = b.Where(b.Equal(u, 1.0), x, b.Mul(plain, b.Div(x, b.Sub(u, 1.0))))
    return b.Where(b.Less(b.Abs(x), 0.5), corrected, plain)
