"""Sequences and optionals while they are converted, and how any value passes through TensorFlow's control flow.

A sequence is a TensorList whose elements may have any shapes. An optional is a flag beside a value.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnx_ir as ir

from onnxferry.tensorflow.library import Native, tf
from onnxferry.tensorflow.tensors import Computed, Shape, Tensor
from onnxferry.tensorflow.types import DType, UnsupportedError, carrier, narrow

_ANY_SHAPE = -1


@dataclass(frozen=True)
class Kind:
    """All that is known of a value before a run. For a sequence, `dtype` and `shape` are its elements'."""

    dtype: DType
    shape: Shape = None
    narrow: ir.DataType | None = None
    sequence: bool = False
    optional: bool = False
    #: An empty sequence or an absent optional, whose shape says nothing.
    vacant: bool = False

    @classmethod
    def declared(cls, onnx_type: Any, shape: ir.Shape | None) -> "Kind":
        optional = isinstance(onnx_type, ir.OptionalType)
        inner = onnx_type.elem_type if optional else onnx_type
        sequence = isinstance(inner, ir.SequenceType)
        inner = inner.elem_type if sequence else inner
        if inner is None:
            raise UnsupportedError("it has no type.")
        if not isinstance(inner, ir.TensorType):
            raise UnsupportedError("only tensors, sequences of tensors and optionals of those have a TensorFlow form.")
        dims = None if shape is None else tuple(s if isinstance(s, int) and s >= 0 else None for s in shape)
        return cls(carrier(inner.dtype), dims, narrow(inner.dtype), sequence, optional)

    def joined(self, other: "Kind") -> "Kind":
        """What holds for the values of both."""
        if (self.dtype, self.narrow, self.sequence) != (other.dtype, other.narrow, other.sequence):
            raise UnsupportedError(f"a value is {self} in one place and {other} in another.")
        shape: Shape = None
        if self.vacant or other.vacant:
            shape = other.shape if self.vacant else self.shape
        elif self.shape is not None and other.shape is not None and len(self.shape) == len(other.shape):
            shape = tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True))
        return replace(self, shape=shape, optional=self.optional or other.optional, vacant=self.vacant and other.vacant)

    def invariants(self) -> list[Any]:
        """The static shape of each tensor that `flatten` gives."""
        payload = tf.TensorShape([] if self.sequence else None if self.optional else self.shape)
        return [payload, tf.TensorShape([])] if self.optional else [payload]

    def tensor(self, x: Native) -> Tensor:
        """An element or a payload, whose shape TensorFlow has lost."""
        return Computed(x if self.shape is None else tf.ensure_shape(x, self.shape), narrow=self.narrow)

    def __str__(self) -> str:
        return "a sequence of " * self.sequence + (self.narrow.name.lower() if self.narrow else str(self.dtype.name))


@dataclass(frozen=True)
class Tensors:
    """A sequence: a TensorList, or, while their number is known, the elements themselves."""

    kind: Kind
    content: Native | list[Tensor]

    @classmethod
    def of(cls, elements: Sequence[Tensor], kind: Kind) -> "Tensors":
        kind = replace(kind, shape=None, sequence=True, optional=False, vacant=True)
        for element in elements:
            kind = kind.joined(replace(kind_of(element), sequence=True))
        return cls(kind, list(elements))

    @property
    def elements(self) -> list[Tensor] | None:
        return self.content if isinstance(self.content, list) else None

    def handle(self) -> Native:
        if self.elements is None:
            return self.content
        handle = empty_list(self.kind.dtype)
        for element in self.elements:
            handle = append(handle, element.get())
        return handle

    def length(self) -> Any:
        return list_length(self.content) if self.elements is None else len(self.elements)


@dataclass(frozen=True)
class Maybe:
    """An optional. While it is absent, its payload is any tensor or TensorList of the type."""

    kind: Kind
    payload: Native
    present: Native

    def value(self) -> Tensor | Tensors:
        with tf.control_dependencies([tf.debugging.Assert(self.present, ["an optional that is absent was read"])]):
            payload = tf.identity(self.payload)
        kind = replace(self.kind, optional=False)
        return Tensors(kind, payload) if kind.sequence else kind.tensor(payload)


Item: TypeAlias = Tensor | Tensors | Maybe


def kind_of(item: Item) -> Kind:
    return Kind(item.dtype, item.shape, item.narrow) if isinstance(item, Tensor) else item.kind


def flatten(item: Item, kind: Kind) -> list[Native]:
    """The tensors that stand for a value of this kind, or of a narrower one."""
    if isinstance(item, Maybe):
        return [item.payload, item.present]
    return [item.get() if isinstance(item, Tensor) else item.handle(), *[tf.constant(True)] * kind.optional]


def unflatten(parts: Iterator[Native], kind: Kind) -> Item:
    payload = next(parts)
    if kind.optional:
        return Maybe(kind, payload, next(parts))
    return Tensors(kind, payload) if kind.sequence else Computed(payload, narrow=kind.narrow)


def empty_list(dtype: DType) -> Native:
    return tf.raw_ops.EmptyTensorList(element_shape=_ANY_SHAPE, max_num_elements=-1, element_dtype=dtype)


def append(handle: Native, x: Native) -> Native:
    return tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=x)


def list_length(handle: Native) -> Native:
    return tf.cast(tf.raw_ops.TensorListLength(input_handle=handle), tf.int64)


def element_at(handle: Native, place: Any, dtype: DType) -> Native:
    # The kernel checks only the upper bound.
    place = tf.cast(place, tf.int64)
    index = tf.where((place < 0) | (place > tf.int32.max), tf.int32.max, tf.cast(place, tf.int32))
    return tf.raw_ops.TensorListGetItem(input_handle=handle, index=index, element_shape=_ANY_SHAPE, element_dtype=dtype)


def build_lists(count: Any, dtypes: Sequence[DType], make: Callable[[Native], Sequence[Native]]) -> list[Native]:
    """A TensorList for each type, of what `make` gives for each place."""

    def step(place: Native, handles: list[Native]) -> tuple[Native, list[Native]]:
        return place + 1, [append(handle, x) for handle, x in zip(handles, make(place), strict=True)]

    start = tf.constant(0, tf.int64), [empty_list(dtype) for dtype in dtypes]
    return list(tf.while_loop(lambda place, _: place < count, step, start)[1])


def stack_list(handle: Native, dtype: DType, shape: Shape, declared: Shape = None) -> Native:
    """The elements along a new first axis. With none, their sizes are the known ones, else the declared, else 0."""
    known = tf.TensorShape(shape)
    empty = known.merge_with(declared) if known.is_compatible_with(declared) else known
    stacked = tf.cond(
        list_length(handle) > 0,
        lambda: tf.raw_ops.TensorListStack(input_handle=handle, element_shape=_ANY_SHAPE, element_dtype=dtype),
        lambda: tf.zeros([0, *(size or 0 for size in (empty if empty.rank else ()))], dtype),
    )
    return stacked if shape is None else tf.ensure_shape(stacked, (None, *shape))


def concat_list(handle: Native, dtype: DType, trailing: Sequence[int] | None = None) -> Native:
    """The elements joined along their first axis. Without their `trailing` sizes, there must be one at least."""
    shape = _ANY_SHAPE if trailing is None else [-1, *trailing]
    none = tf.zeros([0], tf.int64)
    return tf.raw_ops.TensorListConcatV2(
        input_handle=handle, element_shape=shape, leading_dims=none, element_dtype=dtype
    )[0]
