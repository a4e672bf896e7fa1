"""ONNX's element types in TensorFlow, and which of them its kernels take."""

import functools
from typing import Any, TypeAlias

import onnx_ir as ir

from onnxferry.converter_table import unknown_rank
from onnxferry.errors import UnsupportedError
from onnxferry.graph.number_types import wider_types
from onnxferry.tensorflow.library import tf

#: A tf.DType.
DType: TypeAlias = Any

HALVES = (tf.float16, tf.bfloat16)
# The narrow types that TensorFlow can at least cast, so that a signature can have them.
_CASTABLE = {
    ir.DataType.FLOAT8E4M3FN: tf.dtypes.experimental.float8_e4m3fn,
    ir.DataType.FLOAT8E5M2: tf.dtypes.experimental.float8_e5m2,
    ir.DataType.INT4: tf.dtypes.experimental.int4,
    ir.DataType.UINT4: tf.dtypes.experimental.uint4,
}
# Sums and products of uint64 wrap around in int64 to the same bits.
_WRAPPING = {"BatchMatMulV2", "Einsum"}
#: What TensorFlow raises for shapes, types and attributes that do not fit.
INVALID = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, tf.errors.OpError)


class UnknownRankError(UnsupportedError):
    """The converter needs the rank of an input, which only a run can tell."""

    def __init__(self, place: int) -> None:
        super().__init__(unknown_rank(f"input {place}"))
        self.place = place


def narrow(dtype: ir.DataType) -> ir.DataType | None:
    """The type itself if it is one that TensorFlow cannot compute with: an 8-bit float, or fewer bits."""
    return (
        dtype if dtype.name.startswith(("FLOAT8", "FLOAT6", "FLOAT4")) or dtype.name[-4:] in ("INT4", "INT2") else None
    )


def carrier(dtype: ir.DataType) -> DType:
    """The type in which TensorFlow holds values of this one."""
    if dtype == ir.DataType.UNDEFINED:
        raise UnsupportedError("an element type is undefined.")
    if narrow(dtype):
        return {"F": tf.float32, "I": tf.int8, "U": tf.uint8}[dtype.name[0]]
    return tf.string if dtype == ir.DataType.STRING else tf.as_dtype(dtype.numpy())


def plain_type(dtype: DType) -> ir.DataType:
    """The reverse of `carrier`, for types that carry themselves."""
    return ir.DataType.STRING if dtype == tf.string else ir.DataType.from_numpy(dtype.as_numpy_dtype(0).dtype)


def signature_type(dtype: ir.DataType) -> DType:
    """The type in which callers send and receive values of this one."""
    return _CASTABLE.get(dtype) or carrier(dtype)


def kernel_type(kernel: str, dtype: DType) -> DType:
    """The type itself if the op has a kernel for it, else a wider one that has."""
    wider = [tf.int64] if dtype == tf.uint64 and kernel in _WRAPPING else map(carrier, wider_types(plain_type(dtype)))
    for candidate in (dtype, *wider):
        if candidate in _kernel_types(kernel):
            return candidate
    raise UnsupportedError(f"TensorFlow has no {kernel} kernel for {dtype.name}, or for a type that holds it.")


@functools.cache
def _kernel_types(op: str) -> set[DType]:
    """Those of the plain CPU kernels, which every build has and to which a GPU falls back."""
    from tensorflow.python.framework import kernels, op_def_registry

    (declared,) = (item.allowed_values.list.type for item in op_def_registry.get(op).attr if item.name in ("T", "Ta"))
    return {
        tf.as_dtype(number)
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
        if kernel.device_type == "CPU" and not kernel.label
        for constraint in kernel.constraint
        if constraint.name in ("T", "Ta")
        for number in constraint.allowed_values.list.type
        if not declared or number in declared
    }
