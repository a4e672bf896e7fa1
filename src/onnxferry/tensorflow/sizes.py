"""Arithmetic on sizes, which stay Python's integers for as long as they are known while converting."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from onnxferry.converter_table import unknown_rank
from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.types import DType

#: An int, or a scalar int64 tensor.
TfSize: TypeAlias = Any

#: TensorFlow's kernels broadcast over this many axes, after joining neighbours that are broadcast alike.
MOST_BROADCAST_AXES = 5


def sizes(x: TfTensor) -> list[TfSize]:
    """The size of each axis of a tensor of known rank."""
    if x.shape.rank is None:
        raise UnsupportedError(unknown_rank("an input"))
    known = x.shape.as_list()
    found = tf.unstack(tf.shape(x, tf.int64), len(known)) if None in known else known
    return [found[axis] if size is None else size for axis, size in enumerate(known)]


def size_of(x: TfTensor, axis: int) -> TfSize:
    known = None if x.shape.rank is None else x.shape[axis]
    return tf.shape(x, tf.int64)[axis] if known is None else known


def vector(items: Iterable[TfSize], dtype: DType = tf.int64) -> TfTensor:
    listed = list(items)
    return tf.constant(listed, dtype, [len(listed)]) if all_known(listed) else tf.cast(tf.stack(listed), dtype)


def all_known(items: Iterable[TfSize]) -> bool:
    return not any(tf.is_tensor(item) for item in items)


def static(items: Iterable[TfSize]) -> list[int | None]:
    return [None if tf.is_tensor(item) else item for item in items]


def is_exactly(size: TfSize, number: float) -> bool:
    return not tf.is_tensor(size) and bool(size == number)


def product(items: Iterable[TfSize]) -> TfSize:
    return functools.reduce(operator.mul, sorted(items, key=tf.is_tensor), 1)


def larger(a: TfSize, b: TfSize) -> TfSize:
    return max(a, b) if all_known((a, b)) else tf.maximum(tf.cast(a, tf.int64), tf.cast(b, tf.int64))


def ceiling(a: TfSize, b: TfSize) -> TfSize:
    """The quotient, rounded up."""
    return (a + b - 1) // b


def choose(condition: Any, yes: Any, no: Any, dtype: DType = tf.int64) -> Any:
    if not tf.is_tensor(condition):
        return yes if condition else no
    return tf.where(condition, as_type(yes, dtype), as_type(no, dtype))


def as_type(number: Any, dtype: DType) -> TfTensor:
    """Unlike tf.cast, it does not take a Python float through float32."""
    return tf.cast(number, dtype) if tf.is_tensor(number) else tf.constant(number, dtype)


def count_to(size: TfSize) -> TfTensor:
    return shaped(tf.range(as_type(size, tf.int64)), [size])


def shaped(x: TfTensor, shape: Iterable[TfSize | None]) -> TfTensor:
    """Tells TensorFlow the sizes that it cannot work out."""
    x.set_shape(static(shape))
    return x


def reshape(x: TfTensor, shape: Sequence[TfSize]) -> TfTensor:
    return shaped(tf.reshape(x, vector(shape)), [None if is_exactly(size, -1) else size for size in shape])


def along(x: TfTensor, axis: int, rank: int) -> TfTensor:
    """A vector, shaped to broadcast along one axis."""
    return x if axis == rank - 1 else reshape(x, [size_of(x, 0) if other == axis else 1 for other in range(rank)])


def tiled_to(x: TfTensor, shape: TfTensor) -> TfTensor:
    """tf.broadcast_to, for more than `MOST_BROADCAST_AXES` axes."""
    own = tf.shape(x, tf.int64)
    own = tf.pad(own, [[tf.size(shape) - tf.size(own), 0]], constant_values=1)
    return tf.tile(tf.reshape(x, own), tf.where(own == 1, shape, 1))


def by_axis(
    items: Sequence[Any], axes: Sequence[TfSize], defaults: Sequence[Any], dtype: DType = tf.int64
) -> list[Any]:
    """The defaults, one for each axis, with the items in the places that `axes` name."""
    rank, spread = len(defaults), list(defaults)
    for item, axis in zip(items, axes, strict=True):
        if tf.is_tensor(axis):
            spread = [choose(axis % rank == place, item, old, dtype) for place, old in enumerate(spread)]
        else:
            spread[positive(axis, rank)] = item
    return spread


def positive(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UnsupportedError(f"there is no axis {axis} at rank {rank}.")
    return axis % rank


def from_end(indices: TfTensor, size: TfSize) -> TfTensor:
    """Indices as int64, with the negative ones counted from the end."""
    indices = tf.cast(indices, tf.int64)
    return tf.where(indices < 0, indices + size, indices)


def divide(x: TfTensor, y: Any) -> TfTensor:
    """x / y for a y that is not zero. TensorFlow's optimizer would multiply by 1 / y, which rounds differently."""
    return tf.raw_ops.DivNoNan(x=x, y=as_type(y, x.dtype))


def asserted(x: TfTensor, condition: TfTensor, fault: str) -> TfTensor:
    """`x`, in a run that fails with these words unless the condition holds."""
    with tf.control_dependencies([tf.debugging.Assert(condition, [fault])]):
        return tf.identity(x)
