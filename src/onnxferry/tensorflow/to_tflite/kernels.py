"""The types and ranks that LiteRT's kernels take, and the operators that most lowerings are made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.symbolic import broadcast_shapes
from onnxferry.errors import UnsupportedError
from onnxferry.graph.number_types import wider_types
from onnxferry.tensorflow.to_tflite.graph import LiteQuantization, LiteShape, LiteTensor, constant, emit, widened

INT32 = np.iinfo(np.int32)
#: The types that a file can hold and that CAST takes.
STORABLE = "float16 float32 float64 bool int8 uint8 int16 uint16 int32 uint32 int64".split()  # noqa: SIM905
_NUMBERS = "float32 int32 int64"
# Any other op takes float32 alone. Most kernels read integers of 8 and 16 bits as quantized, so those are left out.
_KERNELS = {
    _NUMBERS: """ADD SUB MUL NEG FLOOR_MOD MAXIMUM MINIMUM GREATER GREATER_EQUAL LESS LESS_EQUAL SUM REDUCE_PROD
        REDUCE_MAX REDUCE_MIN CUMSUM TOPK_V2 PACK PAD PADV2 RANGE SPLIT_V SCATTER_ND""",
    f"{_NUMBERS} bool": "EQUAL NOT_EQUAL SELECT_V2 CONCATENATION FILL TILE REVERSE_V2 DYNAMIC_UPDATE_SLICE",
    f"{_NUMBERS} bool int8 uint8 int16": "GATHER TRANSPOSE SLICE STRIDED_SLICE BROADCAST_TO",
    "float32 int32": "DIV FLOOR_DIV POW ARG_MAX ARG_MIN",
    "int32": "BITWISE_XOR",
    "bool": "LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY REDUCE_ALL WHERE",
}
_TYPES = {name: types.split() for types, names in _KERNELS.items() for name in names.split()}
_COMPARISONS = {"EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
# The most axes of a result. An op on each element that is not listed broadcasts over 4.
_MOST_AXES = dict.fromkeys(("ADD", "SUB", "MUL", "TRANSPOSE"), 6) | {"BROADCAST_TO": 8}
_MOST_AXES |= dict.fromkeys(("DIV", "MAXIMUM", "MINIMUM", "SELECT_V2", "BATCH_MATMUL"), 5)
_MOST_AXES |= dict.fromkeys(("SLICE", "STRIDED_SLICE", "PAD", "PADV2"), 5)


def kernel_dtype(name: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type itself if the op has a kernel for it, else a wider integer type that has."""
    wider = [each.numpy().name for each in wider_types(ir.DataType.from_numpy(dtype))] if dtype.kind in "biu" else []
    for candidate in (dtype.name, *wider):
        if candidate in _TYPES.get(name, ["float32"]):
            return np.dtype(candidate)
    raise UnsupportedError(f"LiteRT has no {name} kernel for {type_name(dtype)}.")


def type_name(dtype: np.dtype[Any]) -> str:
    return "strings or sequences" if dtype.kind == "O" else dtype.name


def checked(
    name: str, values: Sequence[LiteTensor], others: Sequence[LiteTensor], shape: LiteShape, **options: Any
) -> LiteTensor:
    """An op on `values` and then `others`, whose result has the type of the first. It is widened if need be."""
    dtype = kernel_dtype(name, values[0].dtype)
    check_axes(name, max(len(shape), values[0].rank))
    return cast(emit(name, [*(cast(x, dtype) for x in values), *others], shape, **options), values[0].dtype)


def check_axes(name: str, rank: int) -> None:
    if rank > _MOST_AXES.get(name, rank):
        raise UnsupportedError(f"LiteRT's {name} takes up to {_MOST_AXES[name]} axes, not {rank}.")


def cast(x: LiteTensor, dtype: Any) -> LiteTensor:
    if x.dtype == dtype:
        return x
    if odd := [each for each in (x.dtype, np.dtype(dtype)) if each.name not in STORABLE]:
        raise UnsupportedError(f"LiteRT has no CAST kernel for {type_name(odd[0])}.")
    return emit("CAST", [x], x.shape, dtype) if x.data is None else constant(x.data.astype(dtype))


def ints(numbers: Any) -> LiteTensor:
    return constant(numbers, np.int32)


def as_index(x: LiteTensor) -> LiteTensor:
    """Sizes or positions in int32. One beyond that range stays beyond any tensor."""
    if x.data is not None:
        return ints(np.clip(x.data.astype(np.int64), -INT32.max, INT32.max))
    if x.dtype == np.int32:
        return x
    return cast(elementwise("MINIMUM", elementwise("MAXIMUM", cast(x, np.int64), -INT32.max), INT32.max), np.int32)


def narrowed(x: LiteTensor) -> LiteTensor:
    """Integers in int32, for a kernel that lacks int64. The run fails if one does not fit."""
    small = cast(x, np.int32)
    if x.data is not None:
        if not np.array_equal(x.data, x.data.astype(np.int32)):
            raise UnsupportedError("LiteRT computes this in int32, which does not hold one of the constants.")
        return small
    # LiteRT has no assertion, but GATHER fails on an index that is out of range.
    lost = cast(elementwise("NOT_EQUAL", cast(small, x.dtype), x), np.int32)
    return elementwise("ADD", small, emit("GATHER", [ints([0]), lost], x.shape))


def shape_of(x: LiteTensor) -> LiteTensor:
    return ints(x.shape) if x.count is not None else emit("SHAPE", [x], [x.rank], np.int32, outType=np.dtype(np.int32))


def broadcast_shape(*shapes: LiteShape) -> LiteShape:
    return tuple(size if isinstance(size, int) else None for size in broadcast_shapes(shapes))


def elementwise(name: str, *operands: Any, **options: Any) -> LiteTensor:
    """An op on each element. A Python number takes the type of the first operand. SELECT_V2's condition comes first."""
    first = int(name == "SELECT_V2")
    dtype = next(x.dtype for x in operands[first:] if isinstance(x, LiteTensor))
    given = [x if isinstance(x, LiteTensor) else constant(x, dtype) for x in operands]
    shape, wide = broadcast_shape(*(x.shape for x in given)), kernel_dtype(name, dtype)
    if len(given) > 1 and len(shape) > _MOST_AXES.get(name, 4):
        given = _at_one_shape(given, shape)
    inputs = [*given[:first], *(cast(x, wide) for x in given[first:])]
    if name in _COMPARISONS:
        return emit(name, inputs, shape, np.bool_)
    return cast(emit(name, inputs, shape, wide, **options), dtype)


def _at_one_shape(operands: Sequence[LiteTensor], shape: LiteShape) -> list[LiteTensor]:
    """For a kernel that cannot broadcast over so many axes."""
    if None in shape:
        sizes = shape_of(operands[0])
        for x in operands[1:]:
            sizes = emit("BROADCAST_ARGS", [sizes, shape_of(x)], [len(shape)])
    else:
        sizes = ints(shape)
    return [
        x if x.shape == shape and None not in shape else checked("BROADCAST_TO", [x], [sizes], shape) for x in operands
    ]


def is_spelled_out(shape: Sequence[int | None]) -> bool:
    """Whether RESHAPE can be given this shape as a constant."""
    return None not in shape or (list(shape).count(None) == 1 and 0 not in shape)


def reshaped(x: LiteTensor, shape: Sequence[int | None]) -> LiteTensor:
    """`shape` is one that `is_spelled_out`."""
    if tuple(shape) == x.shape:
        return x
    sizes = [-1 if size is None else size for size in shape]

    def moved(axis: int) -> int | None:
        before = math.prod(size or 0 for size in x.shape[:axis])
        fitting = (new for new, size in enumerate(sizes) if (math.prod(sizes[:new]), size) == (before, x.shape[axis]))
        return next(fitting, None)

    if (fixed := _rearranged(x, lambda data: data.reshape(sizes), moved)) is not None:
        return fixed
    source = earlier.inputs[0] if (earlier := x.made_by("RESHAPE")) else x
    return emit("RESHAPE", [source, ints(sizes)], shape)


def transposed(x: LiteTensor, axes: Sequence[int]) -> LiteTensor:
    if (fixed := _rearranged(x, lambda data: data.transpose(axes), list(axes).index)) is not None:
        return fixed
    if (earlier := x.made_by("TRANSPOSE")) and (first := earlier.inputs[1].data) is not None:
        x, axes = earlier.inputs[0], [int(first[axis]) for axis in axes]
    if list(axes) == sorted(axes):
        return x
    return checked("TRANSPOSE", [x], [ints(axes)], tuple(x.shape[axis] for axis in axes))


def _rearranged(x: LiteTensor, change: Callable[[Any], Any], moved: Callable[[int], int | None]) -> LiteTensor | None:
    """A constant with its elements in another order. `moved` tells where an axis goes, if it stays one axis."""
    stored = x.stored or x
    if stored.data is None:
        return None
    quantization: LiteQuantization | None = stored.quantization
    if quantization is not None and quantization.scale.size > 1:
        if (axis := moved(quantization.axis)) is None:
            return None
        quantization = replace(quantization, axis=axis)
    made = constant(change(stored.data), quantization=quantization)
    return made if stored is x else widened(made)


def copied(x: LiteTensor) -> LiteTensor:
    return emit("RESHAPE", [x, shape_of(x)], x.shape)
