"""An ONNX tensor while it is converted: constant or computed, and held with its axes in any order.

A transpose is made only when an op needs another order than the one at hand, so that neighbours' transposes cancel.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.result import SMALL
from onnxferry.analysis.types import Shape, without_symbols
from onnxferry.analysis.weights import role_of
from onnxferry.converter_table import unknown_rank
from onnxferry.errors import UnsupportedError
from onnxferry.graph.names import UniqueNames
from onnxferry.graph.tensors import array_of
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.sizes import MOST_BROADCAST_AXES, TfSize, reshape, shaped, sizes, static, tiled_to, vector
from onnxferry.tensorflow.types import DType, carrier, narrow, plain_type

TfShape = tuple[int | None, ...] | None
#: For each axis as it is held, the ONNX axis that it is. None is ONNX's own order.
Order = tuple[int, ...] | None


class TensorOperand:
    """What converters see of a tensor. `shape` is in ONNX's order."""

    dtype: DType
    shape: TfShape
    order: Order = None
    #: The ONNX type, if `dtype` is a wider one that carries it.
    narrow: ir.DataType | None = None
    #: For a small integer tensor, the elements that are known, as objects among Nones.
    known: NDArray[Any] | None = None

    def get(self, order: Sequence[int] | None = None) -> TfTensor:
        """The tensor with its axes in this order."""
        raise NotImplementedError

    def cast(self, dtype: DType, order: Sequence[int] | None = None) -> TfTensor:
        return tf.cast(self.get(order), dtype)

    def array(self) -> NDArray[Any] | None:
        """The contents of a constant."""
        return None

    def transposed(self, axes: Sequence[int]) -> "TensorOperand":
        return Computed(self.get(axes), narrow=self.narrow)

    def expanded(self, rank: int) -> "TensorOperand":
        """With axes of size 1 in front, as broadcasting adds them."""
        added = rank - self.rank
        if not added:
            return self
        held = self.get(self.order)
        order = (*range(added), *(axis + added for axis in self.axes))
        return Computed(reshape(held, [1] * added + sizes(held)), order, narrow=self.narrow)

    def is_transposed_for(self, order: Sequence[int] | None) -> bool:
        """Whether `get` moves elements for this order. To move an axis of size 1 is only a reshape."""
        real = {axis for axis, size in enumerate(self.shape or ()) if size != 1}
        return [axis for axis in self.axes if axis in real] != [a for a in order or range(self.rank) if a in real]

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise UnsupportedError(unknown_rank("an input"))
        return len(self.shape)

    @property
    def axes(self) -> tuple[int, ...]:
        """The order, spelled out."""
        return self.order or tuple(range(self.rank))

    @property
    def count(self) -> int | None:
        """The number of elements, if it is known."""
        return None if self.shape is None or None in self.shape else math.prod(size or 0 for size in self.shape)

    def sizes(self) -> list[TfSize]:
        """In ONNX's order."""
        if self.shape is not None and None not in self.shape:
            return list(self.shape)
        held = sizes(self.get(self.order))
        return [held[self.axes.index(axis)] for axis in range(self.rank)]


class Computed(TensorOperand):
    """The result of TensorFlow's ops."""

    def __init__(
        self, held: TfTensor, order: Sequence[int] | None = None, *, narrow: ir.DataType | None = None
    ) -> None:
        self._held, self.dtype, self.order, self.narrow = held, held.dtype, _normal(order), narrow
        if self.order is not None:
            held.set_shape([None] * len(self.order))
        self.shape = None if held.shape.rank is None else tuple(held.shape.as_list())
        if self.shape is not None and self.order is not None:
            self.shape = tuple(self.shape[self.order.index(axis)] for axis in range(self.rank))
        self._copies: dict[Hashable, TfTensor] = {}

    def get(self, order: Sequence[int] | None = None) -> TfTensor:
        order = _normal(order)
        if order == self.order:
            return self._held
        # What a loop's body makes cannot be used outside it.
        key = order, tf.compat.v1.get_default_graph()
        if key not in self._copies:
            moves = [self.axes.index(axis) for axis in order or range(self.rank)]
            if self.is_transposed_for(order):
                self._copies[key] = tf.transpose(self._held, moves)
            else:
                held = sizes(self._held)
                self._copies[key] = reshape(self._held, [held[axis] for axis in moves])
        return self._copies[key]

    def transposed(self, axes: Sequence[int]) -> TensorOperand:
        order = [axes.index(axis) for axis in self.order or range(len(axes))]
        return Computed(self._held, order, narrow=self.narrow)


class Reshaped(Computed):
    """The result of a kernel that gives an empty batch a wrong shape. An op that fuses with it reads `source`."""

    def __init__(self, source: TfTensor, held_sizes: Sequence[TfSize], order: Order) -> None:
        # TensorFlow's optimizer would drop a reshape to sizes that it can follow.
        y = tf.reshape(source, tf.maximum(vector(held_sizes), 0))
        super().__init__(tf.ensure_shape(y, static(held_sizes)), order)
        self.source, self.held_sizes = source, held_sizes


class WholeFloats(Computed):
    """Integers that were computed in float32. An op that wants floats again is spared two casts."""

    def __init__(self, floats: TfTensor, dtype: DType, order: Order) -> None:
        super().__init__(tf.cast(floats, dtype), order)
        self._floats = Computed(floats, order)

    def cast(self, dtype: DType, order: Sequence[int] | None = None) -> TfTensor:
        return self._floats.get(order) if dtype == tf.float32 else super().cast(dtype, order)


class WidenedTensor(TensorOperand):
    """A tensor of 16-bit floats, read as float32."""

    def __init__(self, source: TensorOperand) -> None:
        self._source, self.dtype, self.shape, self.order = source, tf.float32, source.shape, source.order

    def get(self, order: Sequence[int] | None = None) -> TfTensor:
        return tf.cast(self._source.get(order), tf.float32)

    def array(self) -> NDArray[Any] | None:
        found = self._source.array()
        return None if found is None else found.astype(np.float32)


class Labelled(Computed):
    """A sequence of maps that all have these keys, as a matrix of their values."""

    def __init__(self, held: TfTensor, labels: Sequence[int | str]) -> None:
        super().__init__(held)
        self.labels = tuple(labels)


@dataclass(frozen=True)
class NamedWeight:
    """The weight of the model that a constant is. In any layout, it has one variable."""

    identity: Any
    name: str
    trainable: bool
    #: The weight's axis for each of the constant's. None is an added axis.
    axes: tuple[int | None, ...]

    def transposed(self, axes: Sequence[int]) -> "NamedWeight":
        return replace(self, axes=tuple(self.axes[axis] for axis in axes))


class VariableFactory:
    """Makes the variables. With `dry`, placeholders stand for them, and no large tensor is read."""

    def __init__(self, *, dry: bool = False) -> None:
        self.dry = dry
        self.variables: dict[Hashable, Any] = {}
        self._layouts: dict[Hashable, tuple[int | None, ...]] = {}
        # Numbered as TensorFlow does.
        self._names = UniqueNames(separator="_", first=1)

    def named_weight(self, value: ir.Value, tensor: ir.TensorProtocol) -> NamedWeight | None:
        """None for a small constant that training leaves alone, which may share its variable with equal ones."""
        trainable = not self.dry and role_of(value, tensor) == "parameter"
        if not trainable and tensor.size <= SMALL:
            return None
        return NamedWeight(tensor, value.name or "weight", trainable, tuple(range(len(tensor.shape))))

    def read(
        self,
        key: Hashable,
        load: Callable[[], NDArray[Any]],
        dtype: DType,
        shape: Sequence[Any],
        source: NamedWeight | None,
    ) -> TfTensor:
        if self.dry:
            return tf.raw_ops.Placeholder(dtype=dtype, shape=shape)
        key = key if source is None else source.identity
        if key not in self.variables:
            from tensorflow.python.ops.resource_variable_ops import ResourceVariable

            name = re.sub(r"[^A-Za-z0-9_./-]", "_", source.name).lstrip("_/-").rstrip("/") if source else ""
            name = self._names.fresh(name or "constant")
            # A function in which tf.Variable is called gets traced twice.
            with tf.init_scope(), tf.name_scope(""):
                trainable = source is not None and source.trainable
                self.variables[key] = ResourceVariable(load(), trainable=trainable, name=name, dtype=dtype)
            self._layouts[key] = () if source is None else source.axes
        x, held = tf.convert_to_tensor(self.variables[key]), self._layouts[key]
        if source is None or source.axes == held:
            return x
        moves = [place for place, axis in enumerate(held) if axis is None]
        moves += [held.index(axis) for axis in source.axes if axis is not None]
        x = x if moves == sorted(moves) else tf.transpose(x, moves)
        return x if x.shape == shape else tf.reshape(x, shape)


class TfConstant(TensorOperand):
    """An initializer, or what follows from initializers alone. A large one is read each time that it is needed."""

    def __init__(
        self, weights: VariableFactory, load: Callable[[], NDArray[Any]], dtype: DType, shape: Sequence[int | None]
    ) -> None:
        self._weights, self._load, self.dtype, self.shape = weights, load, dtype, tuple(shape)
        self.small = (self.count or 0) <= SMALL
        self._loaded: NDArray[Any] | None = None
        # Equal for constants that are derived in the same way, so that they share a variable.
        self._identity: Hashable = self
        self.source: NamedWeight | None = None

    @classmethod
    def of(cls, weights: VariableFactory, tensor: ir.TensorProtocol, value: ir.Value | None = None) -> "TfConstant":
        dtype = carrier(tensor.dtype)
        made = cls(weights, lambda: np.asarray(array_of(tensor), dtype.as_numpy_dtype), dtype, tensor.shape.numpy())
        made.narrow, made.source = narrow(tensor.dtype), None if value is None else weights.named_weight(value, tensor)
        return made

    @classmethod
    def holding(cls, weights: VariableFactory, data: Any, dtype: DType) -> "TfConstant":
        array = np.asarray(data, dtype.as_numpy_dtype)
        made = cls(weights, lambda: array, dtype, array.shape)
        made._identity = made if made.small else (dtype, array.shape, array.tobytes())
        return made

    def array(self) -> NDArray[Any]:
        if self.small and self._loaded is None:
            self._loaded = self._load()
        return self._load() if self._loaded is None else self._loaded

    def get(self, order: Sequence[int] | None = None) -> TfTensor:
        assert self.shape is not None
        axes = tuple(order or range(self.rank))
        shape = tuple(self.shape[axis] for axis in axes)

        def load() -> NDArray[Any]:
            return np.asarray(self.array().transpose(axes), order="C")

        # Even a small float is a variable. Around a constant, TensorFlow's optimizer would regroup sums, multiply in
        # place of dividing and drop a product with zero, all of which change results.
        if tf.executing_eagerly() or (self.small and not self.dtype.is_floating):
            return tf.constant(load(), self.dtype)
        key = (self.dtype, shape, load().tobytes()) if self.small else (self._identity, axes)
        return self._weights.read(key, load, self.dtype, shape, self.source and self.source.transposed(axes))

    def transposed(self, axes: Sequence[int]) -> TensorOperand:
        assert self.shape is not None
        made = self._like(lambda: self.array().transpose(axes), [self.shape[axis] for axis in axes], tuple(axes))
        made.source = self.source and self.source.transposed(axes)
        return made

    def expanded(self, rank: int) -> TensorOperand:
        shape = [1] * (rank - self.rank) + self.sizes()
        if rank == self.rank:
            return self
        made = self._like(lambda: self.array().reshape(shape), shape, rank)
        made.source = self.source and replace(self.source, axes=(None,) * (rank - self.rank) + self.source.axes)
        return made

    def _like(self, load: Callable[[], NDArray[Any]], shape: Sequence[int | None], step: Hashable) -> "TfConstant":
        made = TfConstant(self._weights, load, self.dtype, shape)
        made.narrow, made._identity = self.narrow, (self._identity, step)
        return made


def static_shape(shape: Shape | None) -> TfShape:
    return None if shape is None else without_symbols(shape)


def onnx_type(tensor: TensorOperand) -> ir.DataType:
    return tensor.narrow or plain_type(tensor.dtype)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def aligned(tensors: Sequence[TensorOperand]) -> tuple[list[TfTensor], Order]:
    """Tensors that broadcast against each other, in an order in which one of them is held already."""
    if any(tensor.shape is None for tensor in tensors):
        return [tensor.get() for tensor in tensors], None
    rank = max(tensor.rank for tensor in tensors)
    if rank > MOST_BROADCAST_AXES:
        ones = [[True] * (rank - t.rank) + [size == 1 for size in t.shape or ()] for t in tensors]
        if (
            len(list(itertools.groupby(axis for axis in zip(*ones, strict=True) if not all(axis))))
            > MOST_BROADCAST_AXES
        ):
            shape = functools.reduce(tf.broadcast_dynamic_shape, (tf.shape(t.get(), tf.int64) for t in tensors))
            known = functools.reduce(tf.broadcast_static_shape, (tf.TensorShape(t.shape) for t in tensors))
            return [shaped(tiled_to(tensor.get(), shape), known) for tensor in tensors], None
    order = next((tensor.order for tensor in tensors if tensor.order and tensor.rank == rank), None)
    plain = [order is None or (tensor.count == 1 and tensor.order is None) for tensor in tensors]
    return [t.get() if stays else t.expanded(rank).get(order) for t, stays in zip(tensors, plain, strict=True)], order


def _normal(order: Sequence[int] | None) -> Order:
    return None if order is None or list(order) == sorted(order) else tuple(order)
