"""What a node demands of symbolic sizes in order to run."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from onnxferry.analysis.symbolic import Expr, Size, always_at_least, evaluate, exact_quotient

Relation = Literal["equal to", "broadcastable with", "divisible by", "at least"]

_TESTS: dict[Relation, Callable[[int, int], bool]] = {
    "equal to": lambda left, right: left == right,
    "broadcastable with": lambda left, right: left == right or 1 in (left, right),
    "divisible by": lambda left, right: right != 0 and left % right == 0,
    "at least": lambda left, right: left >= right,
}


class Constraint(NamedTuple):
    """Reads as a sentence: `left` must be `relation` `right`."""

    left: Size
    relation: Relation
    right: Size
    #: The node may run even so, but the sizes that were inferred after it then need not hold. A Reshape that is asked
    #: for a computed size of 0, for one, copies a size from its input.
    assumed: bool = False

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(size.symbols for size in (self.left, self.right) if isinstance(size, Expr)))

    @property
    def always_holds(self) -> bool:
        if self.relation == "at least":
            return always_at_least(self.left, self.right)
        if self.relation == "divisible by":
            return exact_quotient(self.left, self.right) is not None
        return self.left == self.right or (self.relation == "broadcastable with" and 1 in (self.left, self.right))

    def holds(self, sizes: Mapping[str, int]) -> bool | None:
        """Whether it is met with these values of the symbols. None if it depends on others."""
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return None if left is None or right is None else _TESTS[self.relation](left, right)

    def __str__(self) -> str:
        return f"{self.left} must be {self.relation} {self.right}"
