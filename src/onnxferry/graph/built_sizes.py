"""A size that only a run tells, with the arithmetic that `padding` needs."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class BuiltSize:
    """An int64 tensor of one element, whose arithmetic builds nodes."""

    #: Such as a builder's `op`.
    build: Callable[..., ir.Value]
    value: ir.Value

    def with_op(self, op_type: str, other: "BuiltSize | int") -> "BuiltSize":
        return BuiltSize(self.build, self.build(op_type, self.value, as_operand(other)))

    def __add__(self, other: "BuiltSize | int") -> "BuiltSize":
        return self if other == 0 else self.with_op("Add", other)

    def __radd__(self, other: int) -> "BuiltSize":
        return self + other

    def __sub__(self, other: "BuiltSize | int") -> "BuiltSize":
        return self if other == 0 else self.with_op("Sub", other)

    def __rsub__(self, other: int) -> "BuiltSize":
        return BuiltSize(self.build, self.build("Sub", other, self.value))

    def __mul__(self, other: "BuiltSize | int") -> "BuiltSize":
        return self if other == 1 else self.with_op("Mul", other)

    def __floordiv__(self, other: int) -> "BuiltSize":
        # Only a node that cannot run divides a negative size, so it does no harm that Div rounds towards zero.
        return self if other == 1 else self.with_op("Div", other)


def as_operand(size: BuiltSize | int) -> ir.Value | int:
    return size if isinstance(size, int) else size.value


def at_least(size: BuiltSize | int, least: int) -> BuiltSize | int:
    return max(size, least) if isinstance(size, int) else size.with_op("Max", least)
