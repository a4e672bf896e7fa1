"""Which values If, Loop, Scan and SequenceMap hand to their bodies, and which they take from them."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnxferry.graph import scopes


class BodyLayout(NamedTuple):
    """After the values that steer the node come those that it carries, and then those that it scans or stacks."""

    #: The place of the first carried value among the inputs of the node, and of its body.
    first_input: int
    #: The same among the body's outputs. Among the node's, it is 0.
    first_result: int
    carried: int

    @property
    def first_stacked(self) -> int:
        """Among the body's outputs."""
        return self.first_result + self.carried


class Carried(NamedTuple):
    """A value that a Loop or Scan hands from each iteration to the next."""

    initial: ir.Value | None
    received: ir.Value
    returned: ir.Value
    final: ir.Value | None


class ScanAxis(NamedTuple):
    axis: int
    is_reversed: bool


def body_layout(node: ir.Node) -> BodyLayout:
    if node.op_type == "Loop":
        return BodyLayout(2, 1, max(len(node.inputs) - 2, 0))
    if node.op_type == "Scan":
        scanned = node.attributes.get("num_scan_inputs")
        return BodyLayout(0, 0, len(node.inputs) - (scanned.value if scanned and isinstance(scanned.value, int) else 0))
    return BodyLayout(int(node.op_type == "If"), 0, 0)


def carried_by(node: ir.Node) -> Iterator[Carried]:
    """As many as a faulty node has whole."""
    body = dict(scopes.bodies(node)).get("body")
    if body is None or node.domain or node.op_type not in ("Loop", "Scan"):
        return
    first, first_result, count = body_layout(node)
    # The Scan of opset 8 keeps its first input, the lengths, to itself.
    kept = max(len(node.inputs) - len(body.inputs), 0) if node.op_type == "Scan" else 0
    stages = zip(
        node.inputs[first + kept : first + count], body.inputs[first:], body.outputs[first_result:], strict=False
    )
    for place, three in enumerate(stages):
        yield Carried(*three, node.outputs[place] if place < len(node.outputs) else None)


def loop_head_shapes(
    loop: ir.Node, declared: Callable[[ir.Value], Sized | None] = lambda value: value.shape
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the counter and the condition that a Loop's body receives: scalars, unless it takes vectors of one."""
    counter, condition = map(declared, loop.attributes["body"].as_graph().inputs[:2])
    if condition is None and len(loop.inputs) > 1 and loop.inputs[1] is not None:
        condition = loop.inputs[1].shape
    return (1,) * len(counter or ()), (1,) * len(condition or ())


def loop_heads(model: ir.Model) -> set[ir.Value]:
    """The counters and conditions of all Loop bodies. Only their declared shapes tell what they receive."""
    return {value for body, node, _ in scopes.nested(model) if node.op_type == "Loop" for value in body.inputs[:2]}


def empty_stack_shape(element: Iterable[object] | None, axis: int = 0) -> list[int]:
    """The shape of a stacked output after no iterations. A size of its element that is not known counts as 0."""
    shape = [size if isinstance(size, int) else 0 for size in element or ()]
    shape.insert(axis % (len(shape) + 1), 0)
    return shape


def scan_axes(node: ir.Node, side: Literal["input", "output"]) -> list[ScanAxis]:
    """For each input that a Scan scans, or each output that it stacks."""
    count = len(node.inputs if side == "input" else node.outputs) - body_layout(node).carried
    axes, directions = (node.attributes.get_ints(f"scan_{side}_{key}") or [0] * count for key in ("axes", "directions"))
    return [ScanAxis(axis, bool(direction)) for axis, direction in zip(axes, directions, strict=False)]


def body_misfit(node: ir.Node, *, lists_weights: bool, gives_more: bool = False) -> str | None:
    """How a body fails to fit its node, if one does. A Scan must be of opset 9 or later.

    With `lists_weights`, a body may name its initializers after its inputs, as it had to before IR version 4.
    With `gives_more`, it may give results that the node has no outputs for, as when the last ones have no name.
    """
    bodies, layout = dict(scopes.bodies(node)), body_layout(node)
    if not node.inputs:
        return "it has no inputs."
    if node.op_type == "Scan" and not 0 <= layout.carried < len(node.inputs):
        return f"num_scan_inputs does not fit its {len(node.inputs)} inputs."
    given = 0 if node.op_type == "If" else max(len(node.inputs), layout.first_input)
    for label in ("then_branch", "else_branch") if node.op_type == "If" else ("body",):
        if (body := bodies.get(label)) is None:
            return f"its {label} is missing."
        taken, results = len(body.inputs), len(body.outputs)
        if taken < given or not all(lists_weights and value.is_initializer() for value in body.inputs[given:]):
            return f"its {label} takes {taken} values, but is given {given}."
        spare = results - layout.first_result - len(node.outputs)
        if spare < 0 or (spare and not gives_more) or results < layout.first_stacked:
            return f"its {label} gives {results} values, which does not fit its {len(node.outputs)} outputs."
    for side, values in [("input", node.inputs), ("output", node.outputs)] if node.op_type == "Scan" else []:
        axes, directions = (node.attributes.get_ints(f"scan_{side}_{key}", ()) for key in ("axes", "directions"))
        if {len(axes), len(directions)} - {0, len(values) - layout.carried} or set(directions) - {0, 1}:
            return f"its scan_{side}_axes or scan_{side}_directions do not fit its {side}s."
    return None
