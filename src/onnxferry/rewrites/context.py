"""What a rewrite works on, and what it reports."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.walk import analysed
from onnxferry.errors import counted, listed
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.functions import inline_functions
from onnxferry.ops.registry import Registry

_MARK = "onnxferry.objected"


class Taker(Protocol):
    """What rewrites ask of a target. `targets.base.Target` says what each means."""

    title: str
    rounds_doubles: bool
    has_rough_gelu: bool

    @property
    def opsets(self) -> Mapping[str, range]: ...
    @property
    def ir_versions(self) -> range: ...
    def has_op(self, domain: str, op_type: str, opset: int) -> bool: ...
    def takes(
        self, node: ir.Node, opset: int, inputs: Sequence[Any] | None = None, outputs: Sequence[Any] | None = None
    ) -> bool: ...


@dataclass
class RewriteContext:
    """A model, which is changed in place, on its way to a target."""

    model: ir.Model
    registry: Registry
    target: Taker
    as_functions: bool = False
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The narrowest type in which a wider one is now computed at a loss. The proof allows its rounding.
    narrowed_to: ir.DataType | None = None
    #: The rewrite that is running.
    rewrite: "Rewrite | None" = None

    def mark(self, nodes: Mapping[ir.Node, set["Rewrite"]]) -> None:
        """Tells which rewrites are wanted at which nodes, and forgets earlier marks. A node's copies keep its mark."""
        for node in scopes.nodes(self.model):
            node.meta.pop(_MARK, None)
        for node, rewrites in nodes.items():
            node.meta[_MARK] = rewrites

    def is_marked(self, node: ir.Node) -> bool:
        return self.rewrite in node.meta.get(_MARK, ())

    def inline(self, holding: Callable[[ir.Node], bool] | None = None) -> None:
        """Inlines the functions that hold such a node, by default a marked one: its rewrite depends on the caller."""
        if calls := inline_functions(self.model, holding or self.is_marked):
            self.changes.append(f"functions whose nodes must change: {counted(calls, 'call')} inlined")

    def analysed(self) -> AbstractContextManager[Analysis]:
        return analysed(self.model, self.registry)

    def builder(self) -> Builder:
        return Builder(scopes.taken_names(self.model))

    def note(self, what: str, names: Iterable[object]) -> None:
        """Lists a change, if it was made to anything."""
        if items := list(names):
            self.changes.append(f"{what}: {listed(items, 4)}")


#: Changes the job's model as far as it can. The first line of its docstring tells users what it does.
Rewrite = Callable[[RewriteContext], None]


def name_of(node: ir.Node) -> str:
    return node.name or node.op_type


def restart(b: Builder, node: ir.Node) -> Builder:
    """Readies a builder to make the nodes that stand in for this one."""
    b.restart(f"{name_of(node)}.")
    return b
