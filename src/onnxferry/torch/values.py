"""What stands for a value of the graph while it is converted."""

import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.result import SMALL
from onnxferry.graph.origins import origin_of
from onnxferry.graph.tensors import array_of, element_type
from onnxferry.graph.training import ROLE, WeightRole
from onnxferry.torch.dtypes import FLOATS, literal
from onnxferry.torch.names import is_dotted
from onnxferry.torch.program import StateEntry

_BUFFER_NAME = re.compile(
    r"(?i)(^|[._/])(mask|cache|cached|buffer|table|freq|freqs|basis|anchors?|running_mean|running_var|pe)($|[._/:\d])"
    r"|_(scales?|zero_point)$"
)
_MADE_UP_NAME = re.compile(r"(?i)(^|/)(val|const(?!_fold)|constant|scalar)($|[_.:\d])")
_LARGEST_MASK, _MASKING_VALUE = 2**22, 1e4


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
    #: Its name says that it is no parameter, wherever it is used.
    is_table: bool = False
    #: The code that reads it, once a layer or the model holds it.
    code: str = ""

    @staticmethod
    def of_array(array: NDArray[Any]) -> "ConstantTensor":
        return ConstantTensor(StateEntry(element_type(array), array.shape, lambda: array))

    @staticmethod
    def of_value(value: ir.Value, tensor: ir.TensorProtocol) -> "ConstantTensor":
        stored, name = StateEntry(tensor.dtype, tuple(tensor.shape.numpy()), lambda: array_of(tensor)), value.name or ""
        if role := value.meta.get(ROLE):
            return ConstantTensor(stored, name, role, is_table=role == "buffer")
        if tensor.dtype not in FLOATS or _BUFFER_NAME.search(name):
            # A layer may well call its weight a scale.
            return ConstantTensor(stored, name, is_table=not name.endswith("scale"))
        is_weight = is_dotted(name) or (value.is_initializer() and tensor.size > 1)
        # The bodies of ops bring small constants of their own.
        is_weight = is_weight and (origin_of(value) is not None or tensor.size > SMALL)
        is_weight = is_weight and not _MADE_UP_NAME.search(name) and not _is_mask(stored)
        return ConstantTensor(stored, name, "parameter" if is_weight else "buffer")

    @property
    def size(self) -> int:
        return int(np.prod(self.stored.shape))

    def array(self) -> NDArray[Any] | None:
        return self.stored.read() if self.size <= SMALL else None


def _is_mask(stored: StateEntry) -> bool:
    """Whether it is square, and holds only 0 and one other value: 1, or one that a softmax turns to 0."""
    if len(stored.shape) < 2 or stored.shape[-1] != stored.shape[-2] or not 1 < np.prod(stored.shape) <= _LARGEST_MASK:
        return False
    others = (array := stored.read())[array != 0]
    if not 0 < others.size < array.size or not (others == others[0]).all():
        return False
    return bool(others[0] == 1 or others[0] <= -_MASKING_VALUE)


#: A str is the code of a tensor, a list of tensors or None. It is safe before a dot.
Held: TypeAlias = str | Numbers | ConstantTensor
