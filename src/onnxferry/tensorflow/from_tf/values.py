"""What stands for a TensorFlow value that is no plain ONNX tensor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.graph.diagnostics import Diagnostic, format_refusal

NO_CONVERTER = "there is no converter for this op."


@dataclass(frozen=True)
class Complex:
    """A complex tensor, as two real ones: ONNX's ops do not compute with complex numbers."""

    real: ir.Value
    imag: ir.Value


@dataclass(frozen=True, eq=False)
class Resource:
    """A variable or a lookup table of the loaded model."""

    handle: Any
    name: str


@dataclass(frozen=True)
class TensorList:
    """A TensorArray. `items` is a sequence, or one tensor for as long as the list is only read."""

    items: ir.Value
    dtype: ir.DataType
    #: What is known of each element's shape, with -1 for an unknown size.
    element_shape: tuple[int, ...] | None
    #: For a list that nothing was written to yet, what stacking it gives.
    unwritten: ir.Value | None = None

    def holding(self, items: ir.Value) -> "TensorList":
        """The list after a change."""
        return TensorList(items, self.dtype, self.element_shape)


@dataclass(frozen=True)
class Collected:
    """Within one iteration, a list that becomes a scan output: the row that was written, if one was."""

    row: ir.Value | None = None


@dataclass(frozen=True)
class Unconverted:
    """The result of an op that was refused, or that follows from one. It does no harm unless an output needs it."""

    causes: frozenset[Diagnostic]


Value: TypeAlias = ir.Value | Complex | Resource | TensorList | Collected | Unconverted


class UnconvertedError(Exception):
    """Values that were refused are needed."""

    def __init__(self, causes: frozenset[Diagnostic]) -> None:
        super().__init__()
        self.causes = causes


def causes_of(values: Iterable[Value]) -> frozenset[Diagnostic]:
    return frozenset().union(*(value.causes for value in values if isinstance(value, Unconverted)))


def refusal(label: object, causes: Iterable[Diagnostic]) -> UnsupportedError:
    return UnsupportedError(format_refusal(f"{label}: these ops cannot be converted exactly:", causes))
