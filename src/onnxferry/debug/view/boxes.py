"""What a view is made of: boxes within boxes, and the values that run between them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnxferry.checks.findings import Finding
from onnxferry.graph.origins import Origin

#: Those from "model" on hold other boxes.
BoxKind = Literal[
    "node", "custom", "input", "output", "carried", "weight", "undefined",
    "model", "control", "branch", "function", "layer", "module", "repeat", "section", "ends",
]  # fmt: skip
#: The boxes that stand for a graph's inputs and outputs.
ENDS = ("input", "output", "carried", "ends")
#: The boxes that only fold others away.
GROUPS = ("module", "repeat", "section", "ends")
#: "captured" crosses into a body that is not handed the value. "carried" runs back up, to the next iteration.
Line = Literal["plain", "captured", "carried", "condition"]


@dataclass(eq=False)
class Wire:
    """A value. In a function, there is one for each call."""

    value: ir.Value
    place: Origin
    type: str = "?"
    #: An If's output has one in each branch.
    sources: list["Box"] = field(default_factory=list)
    targets: list[tuple["Box", Line]] = field(default_factory=list)
    #: What the caller passes, if this is a function's input.
    argument: "Wire | None" = None


class DrawnBody(NamedTuple):
    """A graph that a node holds."""

    place: Origin
    captures: list[Wire]
    #: Each as it starts, as an iteration receives it, as that hands it on, and as it ends.
    carries: list[list[Wire | None]]


@dataclass(eq=False)
class Box:
    kind: BoxKind
    title: str
    subtitle: str = ""
    #: Further lines, such as a node's weights.
    rows: list[str] = field(default_factory=list)
    place: Origin | None = None
    #: The other things that it stands for: a Loop's body, a node's outputs, and the weights in its rows.
    aliases: list[Origin] = field(default_factory=list)
    node: ir.Node | None = None
    #: The graph whose nodes it holds.
    graph: ir.Graph | None = None
    bodies: list[DrawnBody] = field(default_factory=list)
    #: A module's whole name, such as `encoder/layer.3`.
    module: str = ""
    #: How many Constant nodes have no box, and are counted with this one, their first reader.
    constants: int = 0
    #: Each with the name that the op has for it.
    reads: list[tuple[str, Wire]] = field(default_factory=list)
    writes: list[tuple[str, Wire]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    parent: "Box | None" = None
    children: list["Box"] = field(default_factory=list)
    #: For a body's input or output, the edge of the body at which it is drawn.
    side: Literal["top", "bottom"] | None = None
    is_open: bool = False
    #: Whether it is a Loop, Scan or SequenceMap whose iterations a trace sees.
    is_loop: bool = False

    def add(self, child: "Box") -> "Box":
        child.parent = self
        self.children.append(child)
        return child

    def walk(self) -> Iterator["Box"]:
        """This box and all within it, each before its children."""
        pending = [self]
        while pending:
            yield (box := pending.pop())
            pending += reversed(box.children)

    def lineage(self) -> list["Box"]:
        """From the outermost box down to this one."""
        return [*(self.parent.lineage() if self.parent else ()), self]

    def ops(self) -> Counter[str]:
        """The op types of the nodes within it. Those of a function count in each call."""
        within = [box for child in self.children for box in child.walk()]
        ops = Counter(str(box.node.op_type) for box in within if box.node is not None)
        return ops + Counter(Constant=sum(box.constants for box in within))

    def node_count(self) -> int:
        return self.ops().total()


@dataclass
class Scene:
    model: ir.Model
    root: Box
    wires: list[Wire]
    #: From each loop-carried input to the output that it gets next.
    returns: list[tuple[Box, Box, Wire]]

    def links(self) -> Iterator[tuple[Box, Box, Wire, Line]]:
        for wire in self.wires:
            for source in wire.sources:
                yield from ((source, target, wire, line) for target, line in wire.targets)
        yield from ((received, returned, wire, "carried") for received, returned, wire in self.returns)

    def sibling_links(self, least: int) -> dict[Box, list[tuple[Box, Box]]]:
        """For each box of more than `least` children, the pairs of them from the first of which a value runs."""
        pairs: dict[Box, dict[tuple[Box, Box], None]] = {b: {} for b in self.root.walk() if len(b.children) > least}
        for source, target, _, line in self.links() if pairs else ():
            steps = zip(source.lineage(), target.lineage(), strict=False)
            start, end = next(((one, other) for one, other in steps if one is not other), (self.root, self.root))
            if start.parent in pairs and start.parent is not None and line != "carried":
                pairs[start.parent][start, end] = None
        return {holder: list(found) for holder, found in pairs.items()}
