"""What stands for a value of the graph while it is converted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.result import SMALL
from onnxferry.analysis.weights import main_source, role_of
from onnxferry.graph.tensors import FLOAT_TYPES, array_of, element_type, tensor_of
from onnxferry.torch.dtypes import literal
from onnxferry.torch.program import StateEntry
from onnxferry.training import WeightRole


class Term:
    """A Python number that only a run can tell, as code. Arithmetic on it gives more code."""

    def __init__(self, code: str) -> None:
        self.code = code

    def __repr__(self) -> str:
        return self.code

    def __add__(self, other: "Number") -> "Number":
        return self - -other if isinstance(other, int) and other <= 0 else Term(f"({self} + {other})")

    def __radd__(self, other: int) -> "Number":
        return self + other

    def __sub__(self, other: "Number") -> "Number":
        if isinstance(other, int) and other <= 0:
            return self + -other if other else self
        return Term(f"({self} - {other})")

    def __rsub__(self, other: int) -> "Number":
        return Term(f"({other} - {self})") if other else -self

    def __neg__(self) -> "Term":
        return Term(f"(-{self})")

    def __mul__(self, other: "Number") -> "Number":
        return self if other == 1 else Term(f"({self} * {other})")

    def __rmul__(self, other: int) -> "Number":
        return self if other == 1 else Term(f"({other} * {self})")

    def __floordiv__(self, other: "Number") -> "Number":
        return self if other == 1 else Term(f"({self} // {other})")


#: An int, a float, a bool or a `Term`.
Number: TypeAlias = Any


def larger(first: Number, second: Number) -> Number:
    return (
        Term(f"max({first}, {second})") if isinstance(first, Term) or isinstance(second, Term) else max(first, second)
    )


def code_of(item: Any) -> str:
    """A number, None, a word of ours, or a list or tuple of those, as code."""
    if isinstance(item, np.ndarray):
        return code_of(item[()] if item.ndim == 0 else list(item))
    if isinstance(item, list):
        return f"[{', '.join(map(code_of, item))}]"
    if isinstance(item, tuple):
        return f"({', '.join(map(code_of, item))}{',' if len(item) == 1 else ''})"
    return literal(item)


@dataclass(frozen=True)
class Numbers:
    """A small tensor that follows from sizes. Its elements are Python's numbers, so it makes no tensor op."""

    items: NDArray[np.object_]
    dtype: ir.DataType


@dataclass(eq=False)
class ConstantTensor:
    stored: StateEntry
    name: str = ""
    role: WeightRole = "buffer"
    #: The stored constant that it is, or was computed from.
    source: ir.Value | None = None
    #: The code that reads it, once a layer or the model holds it.
    code: str = ""

    @staticmethod
    def of_array(array: NDArray[Any]) -> "ConstantTensor":
        return ConstantTensor(StateEntry(element_type(array), array.shape, lambda: array))

    @staticmethod
    def of_value(value: ir.Value, tensor: ir.TensorProtocol) -> "ConstantTensor":
        stored, name = StateEntry(tensor.dtype, tuple(tensor.shape.numpy()), lambda: array_of(tensor)), value.name or ""
        return ConstantTensor(stored, name, role_of(value, tensor), value)

    @staticmethod
    def of_folded(value: ir.Value, array: NDArray[Any], sources: Sequence[ir.Value | None]) -> "ConstantTensor":
        made = ConstantTensor.of_array(array)
        if made.stored.dtype in FLOAT_TYPES:
            made.source = main_source(((source, False) for source in sources), array.size)
            made.role = role_of(made.source, tensor_of(array), value.uses())
        return made

    @property
    def size(self) -> int:
        return int(np.prod(self.stored.shape))

    def array(self) -> NDArray[Any] | None:
        return self.stored.read() if self.size <= SMALL else None


#: A str is the code of a tensor, a list of tensors or None. It is safe before a dot.
Held: TypeAlias = str | Numbers | ConstantTensor
