"""Infers through If, Loop, Scan and SequenceMap, and validates each body against its node."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import onnx_ir as ir

from onnxferry.analysis.constraints import Constraint
from onnxferry.analysis.result import Analysis
from onnxferry.analysis.symbolic import Dim, Expr, maximum
from onnxferry.analysis.types import TypeAndShape, contradict, join_shapes, type_name, type_string
from onnxferry.graph import scopes
from onnxferry.graph.control_flow import body_layout, body_misfit, loop_head_shapes, scan_axes

_INT64, _BOOL = ir.TensorType(ir.DataType.INT64), ir.TensorType(ir.DataType.BOOL)
# Each Loop may be walked several times to settle its shapes. Deeper ones start from unknown sizes.
_DEEPEST_SETTLED = 4


class Walker(Protocol):
    analysis: Analysis
    loops_around: int
    lists_weights: bool
    unnamed: list[str]

    def body(self, graph: ir.Graph, inputs: Sequence[TypeAndShape]) -> list[TypeAndShape]: ...
    def declared(self, value: ir.Value) -> TypeAndShape: ...
    def believed(self, value: ir.Value) -> TypeAndShape: ...
    def forget_since(self, count: int) -> None: ...


def _if(w: Walker, node: ir.Node) -> list[TypeAndShape]:
    condition, branches = w.analysis.scalar(node.inputs[0]), []
    for name, taken in (("then_branch", True), ("else_branch", False)):
        graph, before = node.attributes[name].as_graph(), len(w.analysis.opsets)
        branches.append(w.body(graph, []))
        if condition is not None and bool(condition) != taken:
            w.analysis.dead.update(dict.fromkeys(list(w.analysis.opsets)[before:], node))
    if cause := body_misfit(node, lists_weights=w.lists_weights):
        w.analysis.note(node, "branch-mismatch", cause)
        return []
    shape = TypeAndShape.of(node.inputs[0]).shape
    if any(isinstance(size, int) and size != 1 for size in shape or ()):
        w.analysis.note(node, "shape-mismatch", f"its condition is {TypeAndShape.of(node.inputs[0])}, not one value.")
    results = []
    for output, first, second in zip(node.outputs, *branches, strict=True):
        if _clash(first, second):
            types = f"{type_name(first.type)} in then_branch and {type_name(second.type)} in else_branch"
            w.analysis.note(node, "branch-mismatch", f"its output {output.name!r} is {types}.")
            results.append(TypeAndShape())
        else:
            shape = (
                join_shapes(first.shape, second.shape) if condition is None else (first if condition else second).shape
            )
            results.append(TypeAndShape(first.type or second.type, shape))
    return results


def _loop(w: Walker, node: ir.Node) -> list[TypeAndShape]:
    body, carried = node.attributes["body"].as_graph(), [TypeAndShape.of(value) for value in node.inputs[2:]]
    if not _body_fits(w, node):
        return []
    counter, condition = loop_head_shapes(node, lambda value: w.declared(value).shape)
    heads = TypeAndShape(_INT64, counter), TypeAndShape(_BOOL, condition)
    given = _agreed(w, node, body, [*heads, *carried])
    state = [_start(w, typed, value) for typed, value in zip(given[2:], body.inputs[2:], strict=False)]
    before, first_problems, symbols_before = len(w.analysis.opsets), None, len(w.unnamed)
    while True:
        w.loops_around += 1
        going, *results = w.body(body, [*given[:2], *state])
        w.loops_around -= 1
        widened = [
            _widened(w, *items) for items in zip(body.inputs[2:], state, results, body.outputs[1:], strict=False)
        ]
        if widened == state:
            break
        # The first iteration does have the first shapes, so what fails outside its own bodies fails.
        if first_problems is None:
            first_problems = {inner: w.analysis.problems[inner] for inner in body if inner in w.analysis.problems}
        w.forget_since(before)
        state = widened
    w.analysis.problems.update(first_problems or {})
    if _clash(going, TypeAndShape(_BOOL)):
        w.analysis.note(node, "loop-mismatch", f"the body's condition is {type_name(going.type)}, not bool.")
    trips = _trips(w, node)
    if isinstance(trips, Expr) and len(results) > len(state):
        # Runtimes make up the other sizes of what no iteration has stacked.
        w.analysis.constraints[node] = [Constraint(trips, "at least", 1, assumed=True)]
    stacked = [_with_axis(_outside(w, typed, symbols_before), 0, trips) for typed in results[len(state) :]]
    return [*_carried(w, node, body.inputs[2:], state, results), *stacked]


def _trips(w: Walker, node: ir.Node) -> Dim:
    if node.inputs[0] is None or not w.analysis.counts_trips(node):
        return None
    known = w.analysis.contents.get(node.inputs[0])
    trips = known.item() if known is not None and known.size == 1 else w.analysis.scalar(node.inputs[0])
    return maximum(trips, 0) if isinstance(trips, Expr) or (isinstance(trips, int) and trips < 2**31 - 1) else None


def _outside(w: Walker, typed: TypeAndShape, symbols_before: int) -> TypeAndShape:
    """Without the sizes that were named inside a body, since each iteration has its own."""
    local = set(w.unnamed[symbols_before:])
    shape = typed.shape and tuple(None if isinstance(s, Expr) and s.symbols & local else s for s in typed.shape)
    return TypeAndShape(typed.type, shape)


def _start(w: Walker, typed: TypeAndShape, value: ir.Value) -> TypeAndShape:
    if not isinstance(typed.type, ir.TensorType):
        return TypeAndShape(typed.type)
    shape = w.believed(value).shape if typed.shape is None else typed.shape
    return TypeAndShape(typed.type, None if w.loops_around >= _DEEPEST_SETTLED else shape)


def _widened(w: Walker, value: ir.Value, before: TypeAndShape, after: TypeAndShape, result: ir.Value) -> TypeAndShape:
    """What holds for a carried value in every iteration."""
    producer = result.producer()
    grows = (
        producer is not None and producer.op_type == "Concat" and len(producer.inputs) > 1 and value in producer.inputs
    )
    if isinstance(before.type, ir.TensorType) and (grows or contradict(before.shape, after.shape)):
        w.analysis.reshaped.add(value)
    return TypeAndShape(before.type, join_shapes(before.shape, after.shape))


def _scan(w: Walker, node: ir.Node) -> list[TypeAndShape]:
    if (w.analysis.opsets[node] or 0) < 9:
        return any_node(w, node)
    if not _body_fits(w, node):
        return []
    body, split = node.attributes["body"].as_graph(), body_layout(node).carried
    given, lengths = [TypeAndShape.of(value) for value in node.inputs], []
    for place, (axis, _) in enumerate(scan_axes(node, "input"), split):
        shape = list(given[place].shape or ())
        known = -len(shape) <= axis < len(shape)
        lengths.append(shape.pop(axis) if known else None)
        given[place] = TypeAndShape(given[place].type, tuple(shape) if known else None)
    if len(fixed := sorted({length for length in lengths if isinstance(length, int)})) > 1:
        w.analysis.note(node, "shape-mismatch", f"the inputs that it scans have the lengths {fixed[0]} and {fixed[1]}.")
    given, symbols_before = _agreed(w, node, body, given), len(w.unnamed)
    results = [_outside(w, typed, symbols_before) for typed in w.body(body, given)]
    pairs = zip(results[split:], scan_axes(node, "output"), strict=True)
    stacked = [_with_axis(typed, along.axis, lengths[0]) for typed, along in pairs]
    return [*_carried(w, node, body.inputs, given[:split], results), *stacked]


def _sequence_map(w: Walker, node: ir.Node) -> list[TypeAndShape]:
    body = node.attributes["body"].as_graph()
    if not _body_fits(w, node):
        return []
    given = [TypeAndShape.of(value) for value in node.inputs]
    elements = [TypeAndShape(t.type.elem_type, t.shape) if isinstance(t.type, ir.SequenceType) else t for t in given]
    symbols_before = len(w.unnamed)
    results = [_outside(w, typed, symbols_before) for typed in w.body(body, _agreed(w, node, body, elements))]
    return [TypeAndShape(result.type and ir.SequenceType(result.type), result.shape) for result in results]


def any_node(w: Walker, node: ir.Node) -> list[TypeAndShape]:
    """Walks the bodies of a node whose meaning is unknown, by what they declare."""
    for _, body in scopes.bodies(node):
        w.body(body, [])
    return []


def _clash(first: TypeAndShape, second: TypeAndShape) -> bool:
    """An optional stands for its content too."""
    a, b = (type_string(t.type.elem_type if isinstance(t.type, ir.OptionalType) else t.type) for t in (first, second))
    return None not in (a, b) and a != b


def _body_fits(w: Walker, node: ir.Node) -> bool:
    if cause := body_misfit(node, lists_weights=w.lists_weights):
        w.analysis.note(node, "loop-mismatch", cause)
        any_node(w, node)
    return cause is None


def _agreed(w: Walker, node: ir.Node, body: ir.Graph, given: Sequence[TypeAndShape]) -> list[TypeAndShape]:
    """Where the body expects another type, it is walked with that one, so that the fault stays at the node."""
    agreed = []
    for value, typed in zip(body.inputs, given, strict=False):
        declared = w.declared(value)
        if clash := _clash(declared, typed):
            types = f"{type_name(declared.type)}, but is given {type_name(typed.type)}"
            w.analysis.note(node, "loop-mismatch", f"its body's input {value.name!r} is declared {types}.")
        agreed.append(
            w.believed(value) if clash or typed.type is None else TypeAndShape(declared.type or typed.type, typed.shape)
        )
    return agreed


def _carried(
    w: Walker, node: ir.Node, inputs: Any, state: Sequence[TypeAndShape], results: Sequence[TypeAndShape]
) -> list[TypeAndShape]:
    final = []
    for value, before, after in zip(inputs, state, results, strict=False):
        if _clash(before, after):
            types = f"as {type_name(before.type)} and leaves it as {type_name(after.type)}"
            w.analysis.note(node, "loop-mismatch", f"the carried value {value.name!r} enters the body {types}.")
        kind = after.type or before.type
        final.append(
            TypeAndShape()
            if node in w.analysis.problems
            else TypeAndShape(kind, join_shapes(before.shape, after.shape))
        )
    return final


def _with_axis(typed: TypeAndShape, axis: int, size: Dim) -> TypeAndShape:
    if typed.shape is None:
        return typed
    axis %= len(typed.shape) + 1
    return TypeAndShape(typed.type, (*typed.shape[:axis], size, *typed.shape[axis:]))


CONTROL_FLOW: dict[str, Callable[[Walker, ir.Node], list[TypeAndShape]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
