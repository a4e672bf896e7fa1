"""What an analysis finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxferry.analysis.constraints import Constraint
from onnxferry.analysis.types import Shape, TypeAndShape, dims
from onnxferry.data import Array
from onnxferry.errors import OnnxferryError
from onnxferry.graph.constants import constant_array
from onnxferry.graph.diagnostics import Diagnostic

#: Contents are followed for tensors of up to this many elements.
SMALL = 1024


@dataclass
class Analysis:
    """A function is analysed for each call, on a copy of its nodes. Those copies appear here too."""

    #: Every node that was analysed, each after those that it reads from, with the version of its domain.
    opsets: dict[ir.Node, int | None] = field(default_factory=dict)
    #: Each with the code of the rule of `check` that reports it.
    problems: dict[ir.Node, list[Diagnostic]] = field(default_factory=dict)
    #: What the model declared, before the analysis wrote its own findings onto the values.
    declared: dict[ir.Value, TypeAndShape] = field(default_factory=dict)
    #: What follows for the values whose declarations it contradicts.
    conflicts: dict[ir.Value, TypeAndShape] = field(default_factory=dict)
    #: The elements of small tensors. One that is only partly known holds objects: numbers, `Expr`s and None.
    contents: dict[ir.Value, Array] = field(default_factory=dict)
    #: What each node demands of the symbolic sizes.
    constraints: dict[ir.Node, list[Constraint]] = field(default_factory=dict)
    #: The nodes that a run may pass by: those in bodies, and in functions that nothing calls.
    conditional: set[ir.Node] = field(default_factory=set)
    #: The copies of functions' nodes. In a tracked model, their origins tell the node and the call.
    in_calls: set[ir.Node] = field(default_factory=set)
    #: The nodes in branches that no input can reach, each with the If that rules it out.
    dead: dict[ir.Node, ir.Node] = field(default_factory=dict)
    #: The carried inputs of Loop bodies that are seen to change their shape.
    reshaped: set[ir.Value] = field(default_factory=set)
    #: The outputs of nodes whose shape is in part a declared one, as `trust_declarations` allows.
    trusted: set[ir.Value] = field(default_factory=set)

    def note(self, node: ir.Node, code: str, message: str) -> None:
        self.problems.setdefault(node, []).append(Diagnostic(node, message, code))

    def violations(self, sizes: Mapping[str, int]) -> list[tuple[ir.Node, Constraint]]:
        """The constraints that these values of the symbols break, at nodes that every run reaches."""
        return [
            (node, constraint)
            for node, constraints in self.constraints.items()
            if node not in self.conditional
            for constraint in constraints
            if constraint.holds(sizes) is False
        ]

    def array(self, value: ir.Value | None) -> Array | None:
        """The contents of a small tensor that is a constant, or follows from constants and fixed sizes."""
        if value is None or not isinstance(value.type, ir.TensorType):
            return None
        if (known := self.contents.get(value)) is not None:
            return None if known.dtype == object else known
        return small_constant(value)

    def likely_shape(self, value: ir.Value | None) -> Shape | None:
        """The inferred shape, with the model's word for what is open. That may be stale, so a run must check it."""
        inferred, declared = dims(value), self.declared[value].shape if value in self.declared else None
        if inferred is None or declared is None or len(inferred) != len(declared):
            return declared if inferred is None else inferred
        return tuple(
            said if isinstance(said, int) and not isinstance(size, int) else size
            for size, said in zip(inferred, declared, strict=True)
        )

    def scalar(self, value: ir.Value | None) -> Any:
        array = self.array(value)
        return None if array is None or array.size != 1 else array.item()

    def counts_trips(self, loop: ir.Node) -> bool:
        """Whether nothing but its trip count ends a Loop."""
        body = loop.attributes["body"].as_graph()
        going: ir.Value | None = body.outputs[0]
        for node in reversed(body):
            if node.op_type == "Identity" and node.inputs and going in node.outputs:
                going = node.inputs[0]
        starts = len(loop.inputs) < 2 or loop.inputs[1] is None or self.scalar(loop.inputs[1])
        return bool(loop.inputs[0] is not None and starts and (going is body.inputs[1] or self.scalar(going)))


def small_constant(value: ir.Value) -> Array | None:
    try:
        return constant_array(value, SMALL)
    except (OnnxferryError, ValueError, TypeError, AssertionError):
        # Broken data is a fault of its own.
        return None
