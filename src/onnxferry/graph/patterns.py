"""Matches the nodes that compute a value against a pattern."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.constants import constant_tensor

# A pattern is a name to bind, a number, a list of alternatives, or a tuple of an op and the patterns of its first
# inputs. A name stands for the same value each time. "Op:name" also binds the node's output.
Pattern = Any
Found = dict[str, ir.Value]

_COMMUTING = ("Add", "And", "Max", "Min", "Mul", "Sum")


@dataclass(frozen=True)
class PatternMatcher:
    #: Whether a node only hands on its first input, and is looked through.
    skips: Callable[[ir.Node], bool]
    #: Whether a node may stand for its op in a pattern.
    accepts: Callable[[ir.Node], bool]
    #: The elements of a value that may stand for a number in a pattern.
    contents: Callable[[ir.Value], Array | None]

    def source(self, value: ir.Value | None) -> ir.Value | None:
        while value is not None and (node := value.producer()) is not None and self.skips(node):
            value = node.inputs[0]
        return value

    def matches(self, pattern: Pattern, value: ir.Value | None, found: Found) -> Iterator[Found]:
        """`found` with the pattern's names added, for each way in which the value has the pattern."""
        if (value := self.source(value)) is None:
            return
        if isinstance(pattern, str):
            if found.get(pattern, value) is value:
                yield {**found, pattern: value}
        elif isinstance(pattern, list):
            for alternative in pattern:
                yield from self.matches(alternative, value, found)
        elif not isinstance(pattern, tuple):
            if _is_number(self.contents(value), pattern):
                yield found
        elif (node := value.producer()) is not None and not node.domain:
            op_type, _, name = pattern[0].partition(":")
            fits = node.op_type == op_type and len(node.inputs) >= len(pattern) - 1 and found.get(name, value) is value
            if fits and self.accepts(node):
                named = {**found, name: value} if name else found
                for inputs in _orders(node):
                    yield from self.all_match(zip(pattern[1:], inputs, strict=False), named)

    def all_match(self, pairs: Iterable[tuple[Pattern, ir.Value | None]], found: Found) -> list[Found]:
        ways = [found]
        for pattern, value in pairs:
            ways = [more for so_far in ways for more in self.matches(pattern, value, so_far)]
        return ways


def _is_number(array: Array | None, exact: float) -> bool:
    """Whether it holds that number alone, as its type rounds it. A root in float32 may be off by its last bit."""
    if array is None or array.size != 1 or array.dtype.kind in "OU":
        return False
    number = float(array.flat[0])
    if array.dtype.kind in "iub" or float(exact).is_integer():
        return number == exact
    is_near = array.dtype == np.float32 and math.isclose(number, exact, rel_tol=2e-7)
    return is_near or number == float(np.array(exact, array.dtype))


def _orders(node: ir.Node) -> list[Sequence[ir.Value | None]]:
    if node.op_type not in _COMMUTING:
        return [node.inputs]
    return [node.inputs, node.inputs[::-1]] if len(node.inputs) == 2 else []


def does_nothing(node: ir.Node) -> bool:
    """Whether it is an Identity, or a Cast to the type at hand, of a value that is not a constant."""
    if node.domain or node.op_type not in ("Cast", "Identity") or not node.inputs:
        return False
    x = node.inputs[0]
    return x is not None and x.dtype == node.outputs[0].dtype and constant_tensor(x) is None
