"""Symbolic sizes as an op's definition sees them: as strings, which remember the expression that they stand for."""

from collections.abc import Callable

from onnxferry.analysis import symbolic
from onnxferry.analysis.symbolic import Expr, Size
from onnxferry.ops.definition import DeclaredDim


class _Text(str):
    __slots__ = ("size",)
    size: Expr


def to_definition(size: symbolic.Dim) -> DeclaredDim:
    if not isinstance(size, Expr):
        return size
    text = _Text(size)
    text.size = size
    return text


def from_definition(size: DeclaredDim) -> symbolic.Dim:
    """A name that a definition makes up would stand for the same size at every node, so it counts as unknown."""
    if size is None or isinstance(size, str):
        return size.size if isinstance(size, _Text) else None
    return int(size) if size >= 0 else None


def combined(combine: Callable[[Size, Size], Size], first: DeclaredDim, second: DeclaredDim) -> DeclaredDim:
    """Arithmetic on two sizes, such as `combined(operator.add, past, new)`. None if either is unknown."""
    a, b = from_definition(first), from_definition(second)
    return None if a is None or b is None else to_definition(combine(a, b))
