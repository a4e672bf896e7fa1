"""What a rewrite works on, and what it reports."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TypeVar

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.walk import analysed, trusting_analysis
from onnxferry.errors import counted, listed
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.functions import inline_functions
from onnxferry.graph.number_types import narrower
from onnxferry.graph.schemas import opset_of
from onnxferry.ops.body import Body
from onnxferry.ops.registry import Registry
from onnxferry.opsets.moving import Infer, move_opset, require_moved
from onnxferry.targets.base import Target

_B = TypeVar("_B", bound=Builder)
_MARK = "onnxferry.wanted_rewrites"


@dataclass
class RewriteContext:
    """A model, which is changed in place, on its way to a target."""

    model: ir.Model
    registry: Registry
    target: Target
    as_functions: bool = False
    #: The opset that the user has chosen.
    opset: int | None = None
    #: Whether a node may be computed in a narrower type, where no exact form exists.
    allow_lossy: bool = False
    #: Whether the user has fixed sizes or inputs, so that what follows from them is to be folded.
    is_specialized: bool = False
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The narrowest type in which a wider one is now computed at a loss. The proof allows its rounding.
    narrowed_to: ir.DataType | None = None
    #: Whether a Cast now gives the type that is declared for it, and so another than it gave.
    has_corrected_casts: bool = False
    #: The named dimensions that Reshapes now follow, with the sizes that they held.
    traced_sizes: dict[str, int] = field(default_factory=dict)
    #: The rewrite that is running.
    rewrite: "Rewrite | None" = None

    def narrow_to(self, dtype: ir.DataType) -> None:
        """Notes a loss."""
        self.narrowed_to = narrower(dtype, self.narrowed_to or dtype)

    def mark(self, nodes: Mapping[ir.Node, set["Rewrite"]]) -> None:
        """Tells which rewrites are wanted at which nodes, and forgets earlier marks. A node's copies keep its mark."""
        for node in scopes.nodes(self.model):
            node.meta.pop(_MARK, None)
        for node, rewrites in nodes.items():
            node.meta[_MARK] = rewrites

    def is_marked(self, node: ir.Node) -> bool:
        return self.rewrite in node.meta.get(_MARK, ())

    def marked(self) -> list[ir.Node]:
        """Outside functions."""
        return list(filter(self.is_marked, scopes.nodes(self.model.graph)))

    def inline(self, holding: Callable[[ir.Node], bool] | None = None) -> bool:
        """Inlines the functions that hold such a node, by default a marked one: its rewrite depends on the caller."""
        if calls := inline_functions(self.model, holding or self.is_marked):
            self.changes.append(f"functions whose nodes must change: {counted(calls, 'call')} inlined")
        return bool(calls)

    @property
    def infer(self) -> Infer:
        return trusting_analysis(self.registry)

    def move_nodes(self, opset: int) -> None:
        """Rewrites the model, and each node that is written for another opset, for this one. Or refuses."""
        require_moved(self.model, opset, move_opset(self.model, opset, self.infer))

    def analysed(self) -> AbstractContextManager[Analysis]:
        return analysed(self.model, self.registry)

    def builder(self) -> Builder:
        return Builder(scopes.taken_names(self.model))

    def body_builders(self, taken: set[str] | None = None) -> Callable[[ir.Node], Body]:
        """Gives a new builder for each node that is to be rewritten. Those of one graph share their weights."""
        taken = scopes.taken_names(self.model) if taken is None else taken
        weights = defaultdict[object, dict[Hashable, ir.Value]](dict)
        return lambda node: restart(Body(opset_of(self.model) or 1, taken, weights[node.graph]), node)

    def note(self, what: str, names: Iterable[object]) -> bool:
        """Lists a change if it was made to anything, and returns whether it was."""
        if items := list(names):
            self.changes.append(f"{what}: {listed(items, 4)}")
        return bool(items)


#: Changes the context's model as far as it can, and returns whether it modified it.
#: The first line of its docstring tells users what it does.
Rewrite = Callable[[RewriteContext], bool]


def restart(b: _B, node: ir.Node) -> _B:
    """Readies a builder to make the nodes that stand in for this one."""
    b.restart(f"{node.name or node.op_type}.")
    return b
