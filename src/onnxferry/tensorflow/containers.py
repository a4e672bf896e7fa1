"""Sequences and optionals while they are converted, and how any value passes through TensorFlow's control flow.

A sequence is a TensorList whose elements may have any shapes. An optional is a flag beside a value.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, overload

import onnx_ir as ir

from onnxferry.analysis.types import Shape, join_shapes
from onnxferry.errors import UnsupportedError
from onnxferry.graph.control_flow import empty_stack_shape
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.sizes import asserted
from onnxferry.tensorflow.tensors import Computed, TensorOperand, TfShape, static_shape
from onnxferry.tensorflow.types import DType, carrier, narrow

_ANY_SHAPE = -1


@dataclass(frozen=True)
class ValueSpec:
    """All that is known of a value before a run. For a sequence, `dtype` and `shape` are its elements'."""

    dtype: DType
    shape: TfShape = None
    narrow: ir.DataType | None = None
    sequence: bool = False
    optional: bool = False
    #: An empty sequence or an absent optional, whose shape says nothing.
    vacant: bool = False

    @classmethod
    def declared(cls, onnx_type: Any, shape: Shape | None = None) -> "ValueSpec":
        optional = isinstance(onnx_type, ir.OptionalType)
        inner = onnx_type.elem_type if optional else onnx_type
        sequence = isinstance(inner, ir.SequenceType)
        inner = inner.elem_type if sequence else inner
        if inner is None:
            raise UnsupportedError("it has no type.")
        if not isinstance(inner, ir.TensorType):
            raise UnsupportedError("only tensors, sequences of tensors and optionals of those have a TensorFlow form.")
        return cls(carrier(inner.dtype), static_shape(shape), narrow(inner.dtype), sequence, optional)

    def joined(self, other: "ValueSpec") -> "ValueSpec":
        """What holds for the values of both."""
        if (self.dtype, self.narrow, self.sequence) != (other.dtype, other.narrow, other.sequence):
            raise UnsupportedError(f"a value is {self} in one place and {other} in another.")
        if self.vacant or other.vacant:
            shape = other.shape if self.vacant else self.shape
        else:
            shape = static_shape(join_shapes(self.shape, other.shape))
        return replace(self, shape=shape, optional=self.optional or other.optional, vacant=self.vacant and other.vacant)

    def invariants(self) -> list[Any]:
        """The static shape of each tensor that `flatten` gives."""
        payload = tf.TensorShape([] if self.sequence else None if self.optional else self.shape)
        return [payload, tf.TensorShape([])] if self.optional else [payload]

    def tensor(self, x: TfTensor) -> TensorOperand:
        """An element or a payload, whose shape TensorFlow has lost."""
        return Computed(x if self.shape is None else tf.ensure_shape(x, self.shape), narrow=self.narrow)

    def __str__(self) -> str:
        return "a sequence of " * self.sequence + (self.narrow.name.lower() if self.narrow else str(self.dtype.name))


@dataclass(frozen=True)
class SequenceValue:
    """A sequence: a TensorList, or, while their number is known, the elements themselves."""

    kind: ValueSpec
    content: TfTensor | list[TensorOperand]

    @classmethod
    def of(cls, elements: Sequence[TensorOperand], kind: ValueSpec) -> "SequenceValue":
        kind = replace(kind, shape=None, sequence=True, optional=False, vacant=True)
        for element in elements:
            kind = kind.joined(replace(kind_of(element), sequence=True))
        return cls(kind, list(elements))

    @property
    def elements(self) -> list[TensorOperand] | None:
        return self.content if isinstance(self.content, list) else None

    def handle(self) -> TfTensor:
        if self.elements is None:
            return self.content
        handle = empty_list(self.kind.dtype)
        for element in self.elements:
            handle = append(handle, element.get())
        return handle

    def length(self) -> Any:
        return list_length(self.content) if self.elements is None else len(self.elements)


@dataclass(frozen=True)
class OptionalValue:
    """An optional. While it is absent, its payload is any tensor or TensorList of the type."""

    kind: ValueSpec
    payload: TfTensor
    present: TfTensor

    def value(self) -> TensorOperand | SequenceValue:
        payload = asserted(self.payload, self.present, "an optional that is absent was read")
        kind = replace(self.kind, optional=False)
        return SequenceValue(kind, payload) if kind.sequence else kind.tensor(payload)


Item: TypeAlias = TensorOperand | SequenceValue | OptionalValue


def kind_of(item: Item) -> ValueSpec:
    return ValueSpec(item.dtype, item.shape, item.narrow) if isinstance(item, TensorOperand) else item.kind


def flatten(item: Item, kind: ValueSpec) -> list[TfTensor]:
    """The tensors that stand for a value of this kind, or of a narrower one."""
    if isinstance(item, OptionalValue):
        return [item.payload, item.present]
    return [item.get() if isinstance(item, TensorOperand) else item.handle(), *[tf.constant(True)] * kind.optional]


def unflatten(parts: Iterator[TfTensor], kind: ValueSpec) -> Item:
    payload = next(parts)
    if kind.optional:
        return OptionalValue(kind, payload, next(parts))
    return SequenceValue(kind, payload) if kind.sequence else Computed(payload, narrow=kind.narrow)


def empty_list(dtype: DType, longest: int = -1) -> TfTensor:
    return tf.raw_ops.EmptyTensorList(element_shape=_ANY_SHAPE, max_num_elements=longest, element_dtype=dtype)


def append(handle: TfTensor, x: TfTensor) -> TfTensor:
    return tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=x)


def list_length(handle: TfTensor) -> TfTensor:
    return tf.cast(tf.raw_ops.TensorListLength(input_handle=handle), tf.int64)


def element_at(handle: TfTensor, place: Any, dtype: DType) -> TfTensor:
    # The kernel checks only the upper bound.
    place = tf.cast(place, tf.int64)
    index = tf.where((place < 0) | (place > tf.int32.max), tf.int32.max, tf.cast(place, tf.int32))
    return tf.raw_ops.TensorListGetItem(input_handle=handle, index=index, element_shape=_ANY_SHAPE, element_dtype=dtype)


@overload
def shielded(item: TensorOperand) -> TensorOperand: ...
@overload
def shielded(item: Item) -> Item: ...
def shielded(item: Item) -> Item:
    """The same value, for use in a branch or a loop's body.

    What an op demands of a shape, TensorFlow's optimizer believes everywhere, even if the op is never reached. It
    cannot follow a tensor through a TensorList.
    """

    def passed(x: TfTensor) -> TfTensor:
        # XLA needs a bound on the length.
        handle = append(empty_list(x.dtype, 1), x)
        y = tf.raw_ops.TensorListGetItem(input_handle=handle, index=0, element_shape=_ANY_SHAPE, element_dtype=x.dtype)
        return y if x.shape.rank is None else tf.ensure_shape(y, x.shape)

    if isinstance(item, OptionalValue):
        return item if item.kind.sequence else replace(item, payload=passed(item.payload))
    if isinstance(item, SequenceValue):
        return item if item.elements is None else replace(item, content=[*map(shielded, item.elements)])
    if item.count is not None:
        return item
    return Computed(passed(item.get(item.order)), item.order, narrow=item.narrow)


def build_lists(count: Any, dtypes: Sequence[DType], make: Callable[[TfTensor], Sequence[TfTensor]]) -> list[TfTensor]:
    """A TensorList for each type, of what `make` gives for each place."""

    def step(place: TfTensor, handles: list[TfTensor]) -> tuple[TfTensor, list[TfTensor]]:
        return place + 1, [append(handle, x) for handle, x in zip(handles, make(place), strict=True)]

    start = tf.constant(0, tf.int64), [empty_list(dtype) for dtype in dtypes]
    return list(tf.while_loop(lambda place, _: place < count, step, start)[1])


def stack_list(handle: TfTensor, dtype: DType, shape: TfShape, declared: TfShape = None) -> TfTensor:
    """The elements along a new first axis. With none, their sizes are the known ones, else the declared, else 0."""
    known = tf.TensorShape(shape)
    empty = known.merge_with(declared) if known.is_compatible_with(declared) else known
    stacked = tf.cond(
        list_length(handle) > 0,
        lambda: tf.raw_ops.TensorListStack(input_handle=handle, element_shape=_ANY_SHAPE, element_dtype=dtype),
        lambda: tf.zeros(empty_stack_shape(empty.as_list() if empty.rank else ()), dtype),
    )
    return stacked if shape is None else tf.ensure_shape(stacked, (None, *shape))


def concat_list(handle: TfTensor, dtype: DType, trailing: Sequence[int] | None = None) -> TfTensor:
    """The elements joined along their first axis. Without their `trailing` sizes, there must be one at least."""
    shape = _ANY_SHAPE if trailing is None else [-1, *trailing]
    none = tf.zeros([0], tf.int64)
    return tf.raw_ops.TensorListConcatV2(
        input_handle=handle, element_shape=shape, leading_dims=none, element_dtype=dtype
    )[0]
