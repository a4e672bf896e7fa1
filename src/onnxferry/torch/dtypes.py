"""ONNX's element types in PyTorch, and numbers as source text."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import UnsupportedError

T = ir.DataType

_NAMES = {
    T.FLOAT: "float32",
    T.DOUBLE: "float64",
    T.FLOAT16: "float16",
    T.BFLOAT16: "bfloat16",
    T.BOOL: "bool",
    T.INT8: "int8",
    T.INT16: "int16",
    T.INT32: "int32",
    T.INT64: "int64",
    T.UINT8: "uint8",
    T.UINT16: "uint16",
    T.UINT32: "uint32",
    T.UINT64: "uint64",
    T.FLOAT8E4M3FN: "float8_e4m3fn",
    T.FLOAT8E4M3FNUZ: "float8_e4m3fnuz",
    T.FLOAT8E5M2: "float8_e5m2",
    T.FLOAT8E5M2FNUZ: "float8_e5m2fnuz",
    T.FLOAT8E8M0: "float8_e8m0fnu",
}
#: PyTorch has no tensors of these types, so their values are held in a wider one.
CARRIERS = {T.INT4: T.INT8, T.INT2: T.INT8, T.UINT4: T.UINT8, T.UINT2: T.UINT8, T.FLOAT4E2M1: T.FLOAT}
#: PyTorch stores these, but has few kernels for them.
STORAGE_ONLY = (T.UINT16, T.UINT32, T.UINT64)


def carrier(dtype: ir.DataType) -> ir.DataType:
    return CARRIERS.get(dtype, dtype)


def torch_name(dtype: ir.DataType) -> str:
    """The name in `torch` of the type that holds this one."""
    if dtype == T.STRING:
        raise UnsupportedError("PyTorch has no tensors of strings.")
    if carrier(dtype) not in _NAMES:
        raise UnsupportedError(f"tensors of type {dtype.name.lower()} are not converted.")
    return _NAMES[carrier(dtype)]


def literal(number: Any) -> str:
    """The shortest text that gives this number back in its own type. It is safe beside any operator."""
    if isinstance(number, np.float32):
        if abs(number) == np.finfo(np.float32).max:
            return f"torch.finfo(torch.float32).{'max' if number > 0 else 'min'}"
        number = float(str(number))
    elif isinstance(number, np.generic):
        number = number.item()
    if isinstance(number, float) and not math.isfinite(number):
        return "torch.nan" if math.isnan(number) else "torch.inf" if number > 0 else "(-torch.inf)"
    text = repr(number)
    return f"({text})" if text.startswith("-") else text
