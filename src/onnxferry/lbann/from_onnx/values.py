"""What is known of an ONNX value: a constant, sizes that count the batch, or a tensor that LBANN computes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.graph.tensors import array_of
from onnxferry.lbann.from_onnx.net import Array, Sample
from onnxferry.lbann.model.network import Dims

# Stands for a symbolic batch size, so that every shape is made of numbers. It is a prime that no model has as a size.
ANY_BATCH = 1_000_003
# Shape arithmetic is done for each of these batch sizes, to see what depends on the batch and how.
TRIAL_BATCHES = (ANY_BATCH, 1, 2, 7)


class Batch(NamedTuple):
    """Where the batch lies. A reshape may have merged it into an axis, as the middle of [before, batch, after]."""

    axis: int
    before: int = 1


@dataclass(eq=False)
class Const:
    tensor: ir.TensorProtocol
    name: str = ""
    # Whether it is an initializer, or was computed from one.
    stored: bool = False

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
        values = self.floats()
        return bool(values.min() == values.max())

    @functools.cached_property
    def looks_learned(self) -> bool:
        """ONNX does not tell parameters from other constants. Single numbers and masks count as fixed."""
        if not self.stored or not self.dtype.is_floating_point() or self.tensor.size == 1:
            return False
        values = self.floats()
        low, high = values.min(), values.max()
        is_mask = low != high and values.size > 2 and bool(((values == low) | (values == high)).all())
        return bool(np.isfinite([low, high]).all()) and not is_mask


@dataclass(frozen=True, eq=False)
class Sizes:
    """A result of shape arithmetic that depends on a symbolic batch: its value for each of TRIAL_BATCHES."""

    trials: tuple[Array, ...]

    @property
    def shape(self) -> Dims:
        return self.trials[0].shape

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType.from_numpy(self.trials[0].dtype)

    def array(self) -> Array:
        return self.trials[0]

    @property
    def varying(self) -> Array:
        return np.any([trial != self.trials[0] for trial in self.trials], axis=0)  # type: ignore[no-any-return]

    @property
    def is_a_shape(self) -> bool:
        """Whether each entry is fixed, or a multiple of the batch size."""
        unit = self.trials[TRIAL_BATCHES.index(1)]
        multiples = np.all([trial == unit * size for trial, size in zip(self.trials, TRIAL_BATCHES, strict=True)], 0)
        return bool((multiples | ~self.varying).all())


@dataclass(frozen=True)
class Flow:
    """A tensor that LBANN computes. The sample has its rank, and is what it would be with a batch of one."""

    sample: Sample
    shape: Dims
    dtype: ir.DataType
    # None in a model with a fixed batch of one, where every tensor is a single sample's.
    batch: Batch | None

    @property
    def dims(self) -> Dims:
        return self.sample.dims


@dataclass(frozen=True)
class Unknown:
    """What follows a refused node. Its type, if known, lets later nodes be examined."""

    shape: Dims | None = None
    dtype: ir.DataType | None = None


Known = Const | Sizes | Flow
Operand = Known | Unknown


def sample_dims(dims: Dims, batch: Batch | None) -> Dims:
    """A sample's dims as LBANN has them: without an axis that holds the batch alone."""
    axis = batch.axis if batch else 0
    return (dims[:axis] + dims[axis + 1 :] if dims[axis : axis + 1] == (1,) else dims) or (1,)


def shape_text(shape: Dims) -> str:
    def size_text(size: int) -> str:
        if size % ANY_BATCH or not size:
            return str(size)
        return "batch" if size == ANY_BATCH else f"{size // ANY_BATCH}*batch"

    return f"[{', '.join(map(size_text, shape))}]"
