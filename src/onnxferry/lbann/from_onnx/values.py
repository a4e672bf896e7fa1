"""What is known of an ONNX value: a constant, sizes that count the batch, or a tensor that LBANN computes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.symbolic import Expr, Size, exact_quotient, symbol
from onnxferry.analysis.weights import is_uniform, role_of
from onnxferry.data import Array
from onnxferry.graph.tensors import array_of
from onnxferry.lbann.from_onnx.net import Sample
from onnxferry.lbann.model.network import Dims

#: A symbolic batch size. tf2onnx ends a slice at 10**9 where it means the whole axis, and no mini-batch is larger.
BATCH = symbol("batch", low=1, high=10**9)
#: The sizes of a tensor. Those that count a symbolic batch are expressions in BATCH.
BatchedDims = tuple[Size, ...]


class Batch(NamedTuple):
    """Where the batch lies. A reshape may have merged it into an axis, as the middle of [before, batch, after]."""

    axis: int
    before: int = 1


@dataclass(eq=False)
class Const:
    tensor: ir.TensorProtocol
    #: The initializer or the Constant's result that it is, or was computed from.
    source: ir.Value | None = None
    #: The value that it is, if it was computed.
    folded: ir.Value | None = None

    @property
    def name(self) -> str:
        return "" if self.source is None else str(self.source.name)

    @property
    def shape(self) -> Dims:
        return tuple(self.tensor.shape.numpy())

    @property
    def dtype(self) -> ir.DataType:
        return self.tensor.dtype

    def array(self) -> Array:
        """Read anew each time, so that a model's weights are never all in memory."""
        return array_of(self.tensor)

    def floats(self) -> Array:
        return self.array().astype(np.float64 if self.dtype == ir.DataType.DOUBLE else np.float32, copy=False)

    @functools.cached_property
    def is_uniform(self) -> bool:
        return is_uniform(self.tensor)

    @functools.cached_property
    def has_many_uses(self) -> bool:
        return (value := self.folded or self.source) is not None and len(value.uses()) > 1

    @functools.cached_property
    def is_trained(self) -> bool:
        return role_of(self.source, self.tensor, None if self.folded is None else self.folded.uses()) == "parameter"


@dataclass(frozen=True, eq=False)
class Sizes:
    """A result of shape arithmetic that depends on a symbolic batch."""

    #: Objects: numbers, expressions in BATCH, and None for what no expression gives.
    elements: Array
    dtype: ir.DataType

    @property
    def shape(self) -> Dims:
        return self.elements.shape

    def array(self) -> Array:
        return self.elements

    @property
    def is_a_shape(self) -> bool:
        """Whether each entry is fixed, or a multiple of the batch size."""
        return all(
            isinstance(exact_quotient(item, BATCH), int) if isinstance(item, Expr) else item is not None
            for item in self.elements.flat
        )


@dataclass(frozen=True, eq=False)
class Flow:
    """A tensor that LBANN computes. The sample has its rank, and is what it would be with a batch of one."""

    sample: Sample
    shape: BatchedDims
    dtype: ir.DataType
    # None in a model with a fixed batch of one, where every tensor is a single sample's.
    batch: Batch | None

    @property
    def dims(self) -> Dims:
        return self.sample.dims


@dataclass(frozen=True)
class Unknown:
    """What follows a refused node. Its type, if known, lets later nodes be examined."""

    shape: BatchedDims | None = None
    dtype: ir.DataType | None = None


Known = Const | Sizes | Flow
NodeInput = Known | Unknown


def sample_dims(dims: Dims, batch: Batch | None) -> Dims:
    """A sample's dims as LBANN has them: without an axis that holds the batch alone."""
    axis = batch.axis if batch else 0
    return (dims[:axis] + dims[axis + 1 :] if dims[axis : axis + 1] == (1,) else dims) or (1,)
