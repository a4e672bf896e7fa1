"""An LBANN model with one meaning, whichever release wrote it. Converters see nothing else."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxferry.errors import InputError
from onnxferry.lbann.model.schema import Message, Place

Device = Literal["cpu", "gpu"]
Dims = tuple[int, ...]

# The types that a layer or weights can have, by their names in a model file.
DTYPES: dict[str, np.dtype[Any]] = {"FLOAT": np.dtype("f4"), "DOUBLE": np.dtype("f8"), "FP16": np.dtype("f2")}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

SINKS = frozenset({"evaluation", "dummy"})


class Tensor(NamedTuple):
    """One output of a layer."""

    layer: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.layer}_{self.output}"


@dataclass(frozen=True)
class UnknownMeaning:
    """Why the model file does not settle what a layer computes. The layer then holds the likelier meaning."""

    cause: str
    remedy: str
    # The day on which LBANN changed the meaning, if it is the release that is unknown.
    change: date | None = None
    only_on_gpu: bool = False


@dataclass(slots=True, eq=False)
class Layer:
    name: str
    # The layer type; for an operator layer, the operator.
    kind: str
    params: Message
    place: Place
    parents: list[str] = field(default_factory=list)
    children: list[str] = field(default_factory=list)
    # Whether it was written as an `operator_layer`.
    is_operator: bool = False
    weights: tuple[str, ...] = ()
    hint: str | None = None
    # None is the type that LBANN was built with.
    dtype: np.dtype[Any] | None = None
    data_layout: str = "data_parallel"
    pinned_to_cpu: bool = False
    frozen: bool = False
    sized_by_reader: bool = False
    # The subgrid that it runs on, and whether one sample is spread over several ranks.
    grid: int = 0
    split_over_ranks: bool = False
    # Whether a build with Distconv gives the layer to that library, which takes other shapes.
    uses_distconv: bool = False
    doubt: UnknownMeaning | None = None
    # Set with the graph's edges: the tensor that each parent supplies, and how many outputs there are.
    inputs: list[Tensor] = field(default_factory=list)
    output_count: int = 1
    # The inputs that another layer has overwritten by the time that this one runs: with this tensor, or in part.
    overwritten: dict[int, Tensor | None] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.place}: layer {self.name!r} ({self.kind})"

    def error(self, cause: str) -> InputError:
        return InputError(f"{self}: {cause}")

    def outputs(self) -> list[Tensor]:
        if self.output_count == 1:
            return [Tensor(self.name)]
        return [Tensor(self.name, index) for index in range(self.output_count)]


@dataclass(slots=True)
class Weights:
    """Weights that the model file declares."""

    name: str
    place: Place
    dtype: np.dtype[Any] | None
    # The initializer's field name and message. None means zeros.
    initializer: tuple[str, Message] | None
    has_optimizer: bool


@dataclass(slots=True)
class Network:
    name: str
    place: Place
    # In the file's order.
    layers: dict[str, Layer]
    # Each layer after those whose values or shapes it needs.
    order: list[Layer]
    weights: dict[str, Weights]
    # The layer that each term of the objective function, and each metric, reads.
    terms: list[str]
    trains: bool = False
    # Why any weights, frozen or not, may differ from their initializers.
    weights_changed_by: str | None = None
    cpu_only: bool = False
    # What `to-lbann` noted in the file. The names may be stale.
    stated_inputs: tuple[str, ...] = ()
    stated_outputs: tuple[str, ...] = ()
    stated_types: tuple[str, ...] = ()
    stated_preprocessing: str = ""
    # Whether the split that LBANN inserts after a layer with several children has its type, or else the default.
    splits_keep_type: bool = True


def with_size(dims: Dims, axis: int, size: int) -> Dims:
    return (*dims[:axis], size, *dims[axis + 1 :])
