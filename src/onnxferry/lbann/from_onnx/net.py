"""The LBANN model under construction. Nothing here knows of the batch: every tensor is one sample's."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxferry.data import Array
from onnxferry.errors import UnsupportedError
from onnxferry.lbann.model.devices import gives_no_negative
from onnxferry.lbann.model.layer_messages import LAYER_TYPES
from onnxferry.lbann.model.limits import MAX_LAYERS, MAX_SAMPLE_ENTRIES
from onnxferry.lbann.model.network import Device, Dims
from onnxferry.lbann.model.operator_messages import OPERATORS
from onnxferry.lbann.model.schema import Message

_LONGEST_NAME = 100


class InexpressibleError(UnsupportedError):
    """LBANN cannot express a node. The message is a sentence on why, without the node's path."""


class MixedSamplesError(InexpressibleError):
    """A node works across the samples of a batch, which may only mean that the wrong axis was taken for it."""


@dataclass(eq=False)
class Stored:
    """A weights object."""

    name: str
    # Gives LBANN's matrix. One with a single column may have any shape.
    read: Callable[[], Array]
    size: int
    trained: bool
    datatype: str = ""


@dataclass(eq=False)
class Step:
    """A layer. Its name is only a wish until the model is finished."""

    name: str
    kind: str
    params: Message
    inputs: list["Sample"]
    # The dims of each output.
    shapes: list[Dims]
    weights: list[Stored] = field(default_factory=list)
    hint: "Step | None" = None
    data_layout: str = "data_parallel"
    pinned_to_cpu: bool = False
    frozen: bool = False
    datatype: str = ""
    # Whether the name comes from the user's model, and so wins a clash.
    named: bool = False
    # Whether it is a layer of the LBANN model that the ONNX model was made from.
    original: bool = False
    never_negative: bool = False


@dataclass(frozen=True)
class Sample:
    """A layer's output, seen with these dims. A reshape layer is added only once a reader needs them."""

    step: Step
    dims: Dims
    output: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def as_made(self) -> "Sample":
        return self.view(*self.step.shapes[self.output])

    def view(self, *dims: int) -> "Sample":
        assert math.prod(dims) == self.size
        return replace(self, dims=dims)


def parameters_type(kind: str) -> type[Message]:
    return OPERATORS.get(kind) or LAYER_TYPES[kind][0]


def plain_name(name: str) -> str:
    """LBANN makes file names of layers' and weights' names, so they keep only what is safe there."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_.-")[-_LONGEST_NAME:].lstrip(".-")


class Net:
    """Collects layers. With no device, it keeps to what a CPU and a GPU both run, with the same result."""

    def __init__(self, device: Device | None) -> None:
        self.device = device
        self.steps: list[Step] = []
        # Put before the name of each layer made from now on.
        self.prefix = ""
        # How many nodes took a slower form than a GPU would need.
        self.faster_on_gpu = 0
        self._reshaped: dict[Sample, Sample] = {}
        self._tables: dict[tuple[Dims, str, bytes], Sample] = {}

    def add(
        self, kind: str, inputs: Sequence[Sample], dims: Sequence[int], /, weights: Sequence[Stored] = (), **params: Any
    ) -> Sample:
        """Adds a layer whose output has these dims. `params` are the fields of its type."""
        step = Step(f"{self.prefix}.{kind}", kind, parameters_type(kind)(**params), [], [tuple(dims)], list(weights))
        self.append(step, inputs)
        return Sample(step, tuple(dims))

    def append(self, step: Step, inputs: Sequence[Sample]) -> None:
        if max(map(math.prod, step.shapes)) > MAX_SAMPLE_ENTRIES:
            raise InexpressibleError(f"it needs a tensor of more than {MAX_SAMPLE_ENTRIES:,} entries for one sample.")
        if len(self.steps) >= MAX_LAYERS:
            raise InexpressibleError(f"the model would pass the limit of {MAX_LAYERS:,} layers.")
        step.inputs = [self.made(x) for x in inputs]
        reads_none = all(x.step.never_negative for x in step.inputs)
        step.never_negative = gives_no_negative(step.kind, step.params, reads_none=reads_none)
        self.steps.append(step)

    def made(self, x: Sample) -> Sample:
        """The sample, from a layer whose output really has its dims."""
        x = x.view(*x.dims or (1,))
        if x == x.as_made:
            return x
        if x not in self._reshaped:
            self._reshaped[x] = self.copied(x)
        return self._reshaped[x]

    def copied(self, x: Sample) -> Sample:
        """The sample from a new layer, which can be given a name."""
        if x == x.as_made:
            return self.add("identity", [x], x.dims)
        return self.add("reshape", [x.as_made], x.dims, dims=x.dims)

    def entrywise(self, kind: str, *operands: Sample, **params: Any) -> Sample:
        """Adds a layer that works entry by entry, on operands of one size."""
        dims = operands[0].as_made.dims
        return self.add(kind, [x.view(*dims) for x in operands], dims, **params).view(*operands[0].dims)

    def filled(self, value: float, dims: Dims) -> Sample:
        return self.add("constant", [], dims or (1,), value=value, num_neurons=dims or (1,)).view(*dims)

    def held(self, weights: Stored, dims: Dims) -> Sample:
        """The weights as a tensor."""
        own = without_leading_ones(dims)
        return self.add("weights_layer", [], own, [weights], dims=own).view(*dims)

    def table(self, array: Array) -> Sample:
        """Numbers that training leaves alone."""
        if array.min() == array.max():
            return self.filled(float(array.flat[0]), array.shape)
        values = np.ascontiguousarray(array, array.dtype if array.dtype == np.float64 else np.float32)
        key = values.shape, values.dtype.str, hashlib.sha256(values.data).digest()
        if key not in self._tables:
            self._tables[key] = self.held(Stored(f"{self.prefix}.table", lambda: values, values.size, False), key[0])
        return self._tables[key]


def without_leading_ones(dims: Dims) -> Dims:
    return dims[next((axis for axis, size in enumerate(dims) if size != 1), len(dims)) :] or (1,)
