"""What the transformer and fused ops share: working precision, and numbers for examples."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body

MICROSOFT = "com.microsoft"
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
UP_TO_FLOAT = ("float", "float16", "bfloat16")
NUMBERS = ("float", "float16", "double", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
LOWEST = float(np.finfo(np.float32).min)
#: As the end of a Slice: to the last element.
END = int(np.iinfo(np.int64).max)


def widen(b: Body, value: ir.Value) -> ir.Value:
    """The value as float if it has 16 bits, since ONNX Runtime's kernels compute in float and round once."""
    return b.cast(value, FLOAT) if b.dtype(value).bitwidth == 16 else value


def wide(array: Array) -> Array:
    """The array as float if it has 16 bits."""
    return array.astype(np.float32) if array.itemsize == 2 else array


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def precise_sigmoid(b: Body, x: ir.Value) -> ir.Value:
    """For kernels that are exact in small results. ONNX Runtime's Sigmoid is off by up to 1e-7, and 0 below -18."""
    return b.Reciprocal(b.Add(b.Exp(b.Neg(x)), 1.0))


def ramp(*shape: int) -> Array:
    """Varied numbers between -1 and 1, the same on every machine."""
    return ((np.arange(np.prod(shape)) * 37 + sum(shape)) % 41 / 20 - 1).astype(np.float32).reshape(shape)
