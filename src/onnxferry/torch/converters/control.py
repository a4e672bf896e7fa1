"""If, Loop and Scan as Python's own statements, sequences as lists, and absent optionals as None."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.graph.control_flow import body_layout, empty_stack_shape, loop_head_shapes, scan_axes
from onnxferry.torch.builder import dtype_code
from onnxferry.torch.call import TorchCall
from onnxferry.torch.dtypes import T
from onnxferry.torch.program import DEVICE, Statement
from onnxferry.torch.registry import converter
from onnxferry.torch.values import ConstantTensor, Held, Numbers, Term, code_of

_ENDLESS = 2**62


def _truth(n: TorchCall, held: Held) -> str:
    if isinstance(held, ConstantTensor):
        return str(bool(held.stored.read().item()))
    return str(held.items.item()) if isinstance(held, Numbers) else held


@converter("If", takes_any_type=True)
def branch(n: TorchCall) -> Sequence[Held]:
    condition, graphs = _truth(n, n.held[0] or ""), [n.attr("then_branch"), n.attr("else_branch")]
    if condition in ("True", "False"):
        return n.translation.body(graphs[condition == "False"], [])
    results, blocks = [n.b.variable(value, "result") for value in n.node.outputs], []
    for graph in graphs:
        with n.b.nested() as block:
            codes = [n.b.tensor(held) for held in n.translation.body(graph, [])]
            for result, code, value in zip(results, codes, n.node.outputs, strict=True):
                if value in n.translation.needed:
                    n.b.pin("assign", [result], code)
        blocks.append(block)
    needed = [result for place, result in enumerate(results) if n.wants(place)]
    n.b.block.append(Statement("if", needed, condition, n.b.scope, blocks))
    return results


def _counter(name: str, shape: tuple[int, ...] = ()) -> Numbers:
    return Numbers(np.full(shape, Term(name), object), T.INT64)


def _update(n: TorchCall, targets: Sequence[str], codes: Sequence[str]) -> None:
    """Assigns all at once, since one new value may be another's old one."""
    changed = {target: code for target, code in zip(targets, codes, strict=True) if target != code}
    if changed:
        n.b.pin("assign", list(changed), ", ".join(changed.values()))


def _stacked(n: TorchCall, rows: str, element: ir.Value, axis: int = 0, *, may_be_empty: bool = True) -> str:
    if not may_be_empty:
        return f"torch.stack({rows}, dim={axis})" if axis else f"torch.stack({rows})"
    shape = empty_stack_shape(n.translation.analysis.likely_shape(element), axis)
    empty = f"torch.empty({code_of(tuple(shape))}, dtype={dtype_code(element.dtype or T.FLOAT)}, device={DEVICE})"
    return f"{_stacked(n, rows, element, axis, may_be_empty=False)} if {rows} else {empty}"


def _lists(n: TorchCall, count: int) -> list[str]:
    names = [n.b.variable(hint="rows", annotation="list[Tensor]") for _ in range(count)]
    for name in names:
        n.b.pin("assign", [name], "[]")
    return names


def _iteration(n: TorchCall, inputs: Sequence[Held], rows: Sequence[str]) -> list[Held]:
    """Adds the body, whose last outputs are appended to the rows. Returns the others."""
    results = n.translation.body(n.attr("body"), inputs)
    others = len(results) - len(rows)
    for name, held in zip(rows, results[others:], strict=True):
        n.b.pin("assign", [], f"{name}.append({n.b.tensor(held)})")
    return results[:others]


def _carried(n: TorchCall) -> tuple[list[str], list[str]]:
    """The variables that go around a loop, and the code of their first values."""
    first, _, count = body_layout(n.node)
    names = [n.b.variable(value, "state") for value in n.node.outputs[:count]]
    return names, [n[first + place] for place in range(count)]


@converter("Loop", takes_any_type=True)
def loop(n: TorchCall) -> Sequence[str]:
    graph, b = n.attr("body"), n.b
    trips, start = n.number(0), _truth(n, n.held[1] or "") if n.has(1) else "True"
    (states, firsts), counts_trips = _carried(n), n.translation.analysis.counts_trips(n.node)
    elements = graph.outputs[body_layout(n.node).first_stacked :]
    step, going = b.variable(hint="step", annotation="int"), b.variable(hint="keep_going", annotation="bool")
    with b.nested() as group:
        for state, first in zip(states, firsts, strict=True):
            b.pin("assign", [state], first)
        rows = _lists(n, len(elements))
        is_counted = trips is not None and (isinstance(trips, Term) or trips < _ENDLESS)
        if not counts_trips:
            b.pin("assign", [going], start if start in ("True", "False") else f"bool({start})")
        if not is_counted:
            b.pin("assign", [step], "0")
        with b.nested(is_loop=True) as block:
            shapes = loop_head_shapes(n.node)
            heads = _counter(step, shapes[0]), ConstantTensor.of_array(np.full(shapes[1], True))
            condition, *results = _iteration(n, [*heads, *states], rows)
            codes = [b.tensor(held) for held in results]
            if counts_trips:
                _update(n, states, codes)
            else:
                new = _truth(n, condition)
                _update(n, [going, *states], [f"bool({new})" if isinstance(condition, str) else new, *codes])
            if not is_counted:
                b.pin("assign", [step], f"{step} + 1")
            elif not counts_trips:
                b.pin("if", [], f"not {going}", [Statement("break", [], "", is_pinned=True)])
        if not is_counted:
            b.pin("while", [], "True" if counts_trips else going, block)
        else:
            b.pin("for", [step], f"range({trips})" if start == "True" else f"range({trips} if {going} else 0)", block)
    b.block.append(Statement("group", [*states, *rows], "", b.scope, [group]))
    runs = start == "True" and not isinstance(trips, Term) and (trips is None or trips > 0)
    return [
        *states,
        *(_stacked(n, name, value, may_be_empty=not runs) for name, value in zip(rows, elements, strict=True)),
    ]


@converter("Scan", takes_any_type=True)
def scan(n: TorchCall) -> Sequence[str]:
    graph, b, count = n.attr("body"), n.b, body_layout(n.node).carried
    (states, firsts), elements, scanned = _carried(n), graph.outputs[count:], scan_axes(n.node, "input")
    sources = [
        f"{n[place]}.unbind({axis or ''}){'[::-1]' if is_reversed else ''}"
        for place, (axis, is_reversed) in enumerate(scanned, count)
    ]
    items = [b.variable(value, "item") for value in graph.inputs[count:]]
    with b.nested() as group:
        for state, first in zip(states, firsts, strict=True):
            b.pin("assign", [state], first)
        rows = _lists(n, len(elements))
        with b.nested(is_loop=True) as block:
            _update(n, states, [b.tensor(held) for held in _iteration(n, [*states, *items], rows)])
        b.pin("for", items, _zipped(sources), block)
    b.block.append(Statement("group", [*states, *rows], "", b.scope, [group]))
    length = shape[scanned[0].axis] if (shape := n.shape(count)) else None
    may_be_empty = not isinstance(length, int) or not length
    return states + [
        _stacked(n, f"{name}[::-1]" if is_reversed else name, element, axis, may_be_empty=may_be_empty)
        for name, element, (axis, is_reversed) in zip(rows, elements, scan_axes(n.node, "output"), strict=True)
    ]


@converter("SequenceMap", takes_any_type=True)
def sequence_map(n: TorchCall) -> Sequence[str]:
    graph, b = n.attr("body"), n.b
    mapped = [place for place, value in enumerate(n.inputs) if value and isinstance(value.type, ir.SequenceType)]
    items = {place: b.variable(graph.inputs[place], "item") for place in mapped}
    with b.nested() as group:
        rows = _lists(n, len(graph.outputs))
        with b.nested(is_loop=True) as block:
            _iteration(n, [items.get(place) or n[place] for place in range(len(n.inputs))], rows)
        b.pin("for", list(items.values()), _zipped([n[place] for place in mapped]), block)
    b.block.append(Statement("group", rows, "", b.scope, [group]))
    return rows


def _zipped(sources: Sequence[str]) -> str:
    return sources[0] if len(sources) == 1 else f"zip({', '.join(sources)}, strict=True)"


@converter("SequenceEmpty SequenceConstruct", takes_any_type=True)
def sequence(n: TorchCall) -> str:
    return f"[{', '.join(n[place] for place in range(len(n.inputs)))}]"


@converter("SequenceAt", takes_any_type=True)
def sequence_at(n: TorchCall) -> str:
    return f"{n[0]}[{n.number(1)}]"


@converter("SequenceLength", takes_any_type=True)
def sequence_length(n: TorchCall) -> Held:
    return _counter(n.b.number(f"len({n[0]})").code)


@converter("SequenceInsert", takes_any_type=True)
def sequence_insert(n: TorchCall) -> str:
    return f"inserted({n[0]}, {n.number(2)}, {n[1]})" if n.has(2) else f"[*{n[0]}, {n[1]}]"


@converter("SequenceErase", takes_any_type=True)
def sequence_erase(n: TorchCall) -> str:
    return f"erased({n[0]}, {n.number(1, -1)})"


@converter("ConcatFromSequence", takes_any_type=True)
def concat_from_sequence(n: TorchCall) -> str:
    return f"torch.{'stack' if n.attr('new_axis') else 'cat'}({n[0]}, dim={n.attr('axis')})"


@converter("SplitToSequence", takes_any_type=True)
def split_to_sequence(n: TorchCall) -> str:
    axis = n.attr("axis")
    if not n.has(1) and not n.attr("keepdims"):
        return f"list({n[0]}.unbind({axis}))"
    if n.has(1) and n.rank(1) > 0:
        return f"list({n[0]}.split({n.listed(1)}, dim={axis}))"
    # PyTorch splits an empty tensor into one part.
    parts, size = f"list({n[0]}.split({n.number(1, 1)}, dim={axis}))", n.size(0, axis)
    return parts if isinstance(size, int) and size else f"{parts} if {size} else []"


@converter("Optional OptionalGetElement", takes_any_type=True)
def optional(n: TorchCall) -> str:
    return n.optional(0)


@converter("OptionalHasElement", takes_any_type=True)
def has_element(n: TorchCall) -> Held:
    if not n.has(0):
        return ConstantTensor.of_array(np.array(False))
    return Numbers(np.array(n.b.number(f"{n[0]} is not None", annotation="bool"), object), T.BOOL)
