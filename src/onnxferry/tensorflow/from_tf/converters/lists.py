"""TensorArrays, as sequences. An element that was never written holds zeros, with size 1 where its shape is open."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import END
from onnxferry.tensorflow.from_tf.builder import INT64, TfBuilder, element_type
from onnxferry.tensorflow.from_tf.converters.scatters import count_of, scatter_rows
from onnxferry.tensorflow.from_tf.registry import converts
from onnxferry.tensorflow.from_tf.values import Collected, TensorList


def _sequence_op(b: TfBuilder, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
    """Elements may differ in shape, so none is claimed for them."""
    result = b.op(op_type, *operands, **attributes)
    result.shape = None
    return result


def sequence_of(b: TfBuilder, items: TensorList) -> ir.Value:
    if isinstance(items.items.type, ir.SequenceType):
        return items.items
    # ONNX Runtime cannot split a tensor without rows.
    rows = items.items
    empty = b.Equal(b.scalar(b.dim(rows, 0)), 0)
    (result,) = b.branch(
        empty,
        lambda: [_sequence_op(b, "SequenceEmpty", dtype=items.dtype)],
        lambda: [_sequence_op(b, "SplitToSequence", rows, keepdims=0)],
    )
    return result


def _static_shape(b: TfBuilder, shape: ir.Value) -> tuple[int, ...] | None:
    if (known := b.known(shape)) is not None:
        return tuple(known.tolist()) if known.ndim else None
    rank = b.size(shape, 0) if b.shape(shape) else None
    return None if rank is None else (-1,) * rank


def _zeros(b: TfBuilder, count: ir.Value, shape: ir.Value, dtype: ir.DataType, open_size: int = 1) -> ir.Value:
    """This many unwritten elements, as one tensor."""
    if _static_shape(b, shape) is None:
        return b.Expand(b.zero(dtype), count)
    shape = b.vector(shape)
    known = b.known(shape)
    sizes = (
        b.Where(b.Less(shape, 0), open_size, shape)
        if known is None
        else b.constant(np.where(known < 0, open_size, known))
    )
    return b.Expand(b.zero(dtype), b.ints(count, sizes))


def _length(b: TfBuilder, items: TensorList) -> ir.Value:
    is_sequence = isinstance(items.items.type, ir.SequenceType)
    return b.SequenceLength(items.items) if is_sequence else b.scalar(b.dim(items.items, 0))


def _checked(b: TfBuilder, items: Any) -> TensorList:
    if not isinstance(items, TensorList):
        b.refuse("its list is not one of plain tensors.")
    return items


def _new(b: TfBuilder, rows: ir.Value, shape: ir.Value) -> TensorList:
    return TensorList(rows, b.dtype(rows), _static_shape(b, shape))


def _real_type(b: TfBuilder, dtype: Any) -> ir.DataType:
    if dtype.is_complex:
        b.refuse("lists of complex tensors are not converted.")
    return element_type(dtype)


@converts("TensorListReserve")
def reserve(b: TfBuilder, shape: ir.Value, count: ir.Value, *, element_dtype: Any) -> TensorList:
    made = _new(b, _zeros(b, b.vector(count), shape, _real_type(b, element_dtype)), shape)
    unwritten = _zeros(b, b.vector(count), shape, made.dtype, open_size=0)
    return TensorList(sequence_of(b, made), made.dtype, made.element_shape, unwritten)


@converts("EmptyTensorList")
def empty(b: TfBuilder, shape: ir.Value, most: ir.Value, *, element_dtype: Any) -> TensorList:
    return _new(b, _sequence_op(b, "SequenceEmpty", dtype=_real_type(b, element_dtype)), shape)


@converts("TensorListFromTensor")
def from_tensor(b: TfBuilder, rows: ir.Value, shape: ir.Value) -> TensorList:
    return _new(b, rows, shape)


@converts("TensorListLength")
def length(b: TfBuilder, items: TensorList) -> ir.Value:
    return _length(b, _checked(b, items))


@converts("TensorListGetItem")
def read(b: TfBuilder, items: TensorList, index: ir.Value, shape: ir.Value) -> ir.Value:
    if not isinstance(_checked(b, items).items.type, ir.SequenceType):
        return b.gather(items.items, index)
    item = b.SequenceAt(items.items, index)
    if (items.element_shape is not None and -1 not in items.element_shape) or _static_shape(b, shape) is None:
        return item
    return b.Expand(item, b.Where(b.Less(b.vector(shape), 0), 1, b.vector(shape)))


def _unwritten(b: TfBuilder, items: TensorList) -> ir.Value:
    return b.Expand(b.zero(items.dtype), [abs(size) for size in items.element_shape or ()])


def _grown(b: TfBuilder, items: TensorList, count: ir.Value) -> ir.Value:
    """The sequence, with unwritten elements up to this length."""
    missing, filler = b.Sub(b.cast(count, INT64), _length(b, items)), _unwritten(b, items)
    return _repeat(
        b, missing, sequence_of(b, items), lambda sequence: _sequence_op(b, "SequenceInsert", sequence, filler)
    )


def _repeat(b: TfBuilder, count: ir.Value, sequence: ir.Value, change: Any) -> ir.Value:
    return b.loop(b.Max(count, 0), [sequence], lambda _, carried: [change(carried)])[0]


@converts("TensorListResize")
def resize(b: TfBuilder, items: TensorList, count: ir.Value) -> TensorList:
    surplus = b.Sub(_length(b, _checked(b, items)), b.cast(count, INT64))
    shorter = _repeat(b, surplus, _grown(b, items, count), lambda sequence: _sequence_op(b, "SequenceErase", sequence))
    return items.holding(shorter)


@converts("TensorListSetItem")
def write(
    b: TfBuilder, items: TensorList | Collected, index: ir.Value, item: ir.Value, *, resize_if_index_out_of_bounds: bool
) -> TensorList | Collected:
    if isinstance(items, Collected):
        return Collected(item)
    items = _checked(b, items)
    sequence = _grown(b, items, b.Add(index, 1)) if resize_if_index_out_of_bounds else sequence_of(b, items)
    sequence = _sequence_op(b, "SequenceInsert", sequence, item, index)
    return items.holding(_sequence_op(b, "SequenceErase", sequence, b.Add(index, 1)))


@converts("TensorListPushBack")
def append(b: TfBuilder, items: TensorList, item: ir.Value) -> TensorList:
    return items.holding(_sequence_op(b, "SequenceInsert", sequence_of(b, _checked(b, items)), item))


@converts("TensorListPopBack")
def pop(b: TfBuilder, items: TensorList, shape: ir.Value) -> list[Any]:
    rest = _sequence_op(b, "SequenceErase", sequence_of(b, _checked(b, items)))
    return [items.holding(rest), read(b, items, b.constant(-1), shape)]


def _unless_empty(b: TfBuilder, items: TensorList, nothing: ir.Value, join: Any) -> ir.Value:
    """ConcatFromSequence takes no empty sequence."""
    (result,) = b.branch(b.Equal(_length(b, items), 0), lambda: [nothing], lambda: [join()])
    result.shape = None
    return result


@converts("TensorListStack")
def stack(b: TfBuilder, items: TensorList, shape: ir.Value, *, num_elements: int = -1) -> ir.Value:
    sequence = _checked(b, items).items
    if not isinstance(sequence.type, ir.SequenceType):
        return sequence

    def join() -> ir.Value:
        if items.element_shape is not None and -1 not in items.element_shape:
            return b.ConcatFromSequence(sequence, axis=0, new_axis=1)
        # Unwritten elements take the shape of the others.
        count, first = _length(b, items), b.SequenceAt(sequence, np.int64(0))
        (like,) = b.loop(count, [first], lambda index, like: [b.Expand(like, b.Shape(b.SequenceAt(sequence, index)))])
        sizes = b.Shape(like)
        return b.loop(count, [], lambda index: [b.Expand(b.SequenceAt(sequence, index), sizes)])[0]

    if _static_shape(b, shape) is None and items.element_shape is not None:
        shape = b.constant(items.element_shape, INT64)
    return _unless_empty(b, items, _zeros(b, b.ints(0), shape, items.dtype, open_size=0), join)


@converts("TensorListGather")
def gather(b: TfBuilder, items: TensorList, indices: ir.Value, shape: ir.Value) -> ir.Value:
    return b.Gather(stack(b, items, shape), indices)


@converts("TensorListConcatV2")
def concatenate(b: TfBuilder, items: TensorList, shape: ir.Value, leading_sizes: ir.Value) -> ir.Value:
    if b.size(leading_sizes, 0) != 0:
        b.refuse("its leading_dims are not converted.")
    sequence = sequence_of(b, _checked(b, items))
    nothing = _zeros(b, b.ints(0), shape, items.dtype, open_size=0)
    if _static_shape(b, shape):
        nothing = b.reshape(nothing, 0, b.Slice(b.Shape(nothing), [2], [END]))
    return _unless_empty(b, items, nothing, lambda: b.ConcatFromSequence(sequence, axis=0))


@converts("TensorListSplit")
def split(b: TfBuilder, rows: ir.Value, shape: ir.Value, lengths: ir.Value) -> TensorList:
    return _new(b, _sequence_op(b, "SplitToSequence", rows, lengths), shape)


# TensorFlow 1 threads a "flow" through each use of an array. That holds the list here, and the handle nothing.


def _declared(b: TfBuilder, shape: Any) -> ir.Value:
    return b.constant(-1 if shape.unknown_rank else [axis.size for axis in shape.dim], INT64)


@converts("TensorArrayV3")
def make_array(
    b: TfBuilder,
    count: ir.Value,
    *,
    dtype: Any,
    element_shape: Any,
    dynamic_size: bool,
    clear_after_read: bool,
    identical_element_shapes: bool,
    tensor_array_name: str,
) -> list[Any]:
    return [Collected(), reserve(b, _declared(b, element_shape), count, element_dtype=dtype)]


@converts("TensorArraySizeV3")
def array_length(b: TfBuilder, handle: Any, items: TensorList) -> ir.Value:
    return length(b, items)


@converts("TensorArrayReadV3")
def read_array(b: TfBuilder, handle: Any, index: ir.Value, items: TensorList) -> ir.Value:
    return read(b, items, index, b.constant(-1))


@converts("TensorArrayWriteV3")
def write_array(b: TfBuilder, handle: Any, index: ir.Value, item: ir.Value, items: TensorList) -> Any:
    return write(b, items, index, item, resize_if_index_out_of_bounds=True)


@converts("TensorArrayScatterV3")
def unstack_into_array(b: TfBuilder, handle: Any, indices: ir.Value, rows: ir.Value, items: TensorList) -> TensorList:
    if _checked(b, items).unwritten is None:
        b.refuse("it is converted only for a new array.")
    count = b.Max(b.reshape(_length(b, items), 1), count_of(b, indices))
    zeros = b.Expand(b.zero(items.dtype), b.ints(count, b.sizes(rows, range(1, b.rank(rows)))))
    return items.holding(scatter_rows(b, zeros, b.vector(indices), rows, "none"))


@converts("TensorArrayGatherV3")
def gather_array(b: TfBuilder, handle: Any, indices: ir.Value, items: TensorList, *, element_shape: Any) -> ir.Value:
    return gather(b, items, indices, _declared(b, element_shape))
