"""What is known of one node's inputs, as the rules for shapes and values read it."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxferry.analysis import symbolic
from onnxferry.analysis.constraints import Constraint, Relation
from onnxferry.analysis.symbolic import Dim, Expr
from onnxferry.analysis.types import Shape, dims
from onnxferry.data import Array
from onnxferry.graph.schemas import attribute_at

#: A vector of unknown sizes that is longer than this is no shape.
HIGHEST_RANK = 64


class UnknownOperandError(Exception):
    """A rule needs something that only a run can tell."""


class Operands:
    def __init__(self, node: ir.Node, opset: int, contents: Sequence[Array | None]) -> None:
        self.node, self.opset = node, opset
        self.shapes = [dims(value) for value in node.inputs]
        self.contents = contents
        #: What the rules have found that the node demands.
        self.constraints: list[Constraint] = []

    def has(self, place: int) -> bool:
        return place < len(self.shapes) and self.node.inputs[place] is not None

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute_at(self.node, self.opset, name, default)

    def shape(self, place: int = 0) -> Shape:
        if (shape := self.shapes[place]) is None:
            raise UnknownOperandError
        return shape

    def array(self, place: int) -> Array | None:
        """An input's contents, if all of them are numbers."""
        found = self.contents[place] if self.has(place) else None
        return None if found is None or found.dtype == object else found

    def sizes(self, place: int, attribute: str = "") -> list[Dim]:
        """The elements of an input, or of the attribute that it was in older opsets. Empty if the node has neither."""
        if not self.has(place):
            return list(self.attribute(attribute, ()))
        if (found := self.contents[place]) is not None:
            return [as_size(item) for item in found.ravel().tolist()]
        (count,) = self.shape(place) or (1,)
        if not isinstance(count, int) or count > HIGHEST_RANK:
            raise UnknownOperandError
        return [None] * count

    def axes(self, place: int, rank: int) -> list[int]:
        """Counted from the front."""
        axes = self.sizes(place, "axes")
        if not all(isinstance(axis, int) for axis in axes):
            raise UnknownOperandError
        return [range(rank)[axis] for axis in axes if isinstance(axis, int)]

    def require(self, left: Dim, relation: Relation, right: Dim, *, assumed: bool = False) -> None:
        """Notes a demand on symbolic sizes. Sizes that are all fixed are compared in `size_checks`."""
        if left is not None and right is not None and (isinstance(left, Expr) or isinstance(right, Expr)):
            constraint = Constraint(left, relation, right, assumed)
            if not constraint.always_holds and constraint not in self.constraints:
                self.constraints.append(constraint)

    def same(self, *sizes: Dim) -> Dim:
        """The simplest of sizes that must all be equal."""
        known = [size for size in sizes if size is not None]
        best = min(known, key=_complexity, default=None)
        for size in known:
            self.require(size, "equal to", best)
        return best

    def broadcast(self, *shapes: Sequence[Dim]) -> Shape:
        return symbolic.broadcast_shapes(
            shapes, lambda first, second: self.require(first, "broadcastable with", second)
        )


def as_size(item: Any) -> Dim:
    """An element of a tensor as a whole number, if it is one."""
    if isinstance(item, float):
        return int(item) if item.is_integer() else None
    return item if isinstance(item, int | Expr) else None


def _complexity(size: Dim) -> tuple[bool, int]:
    return (not size.is_named, len(size.text)) if isinstance(size, Expr) else (False, 0)
