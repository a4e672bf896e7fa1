"""Infers the shapes of loop-carried values, which onnx leaves unknown, and so of all that follows from them."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.ops.registry import Registry
from onnxferry.ops.schemas import forget_wrong_shapes, infer_shapes

# Each level of nesting, and each loop that feeds another, takes a pass or two over the model.
_MOST_PASSES = 16


class Carried(NamedTuple):
    """A value that a Loop or Scan hands from each iteration to the next."""

    initial: ir.Value | None
    received: ir.Value
    returned: ir.Value
    final: ir.Value | None


def carried_by(node: ir.Node) -> Iterator[Carried]:
    """As many as a faulty node has whole."""
    body = dict(scopes.bodies(node)).get("body")
    if body is None or node.domain or node.op_type not in ("Loop", "Scan"):
        return
    inputs, received, returned = list(node.inputs), list(body.inputs), list(body.outputs)
    if node.op_type == "Loop":
        inputs, received, returned = inputs[2:], received[2:], returned[1:]
    else:
        scanned = node.attributes.get("num_scan_inputs")
        count = scanned.value if scanned is not None and isinstance(scanned.value, int) else 0
        inputs, received = inputs[len(inputs) - len(received) :], received[: len(received) - count]
    for place, three in enumerate(zip(inputs, received, returned, strict=False)):
        yield Carried(*three, node.outputs[place] if place < len(node.outputs) else None)


def infer_through_loops(model: ir.Model, registry: Registry) -> None:
    """A carried value is taken to keep its first shape, less each size that the body then turns out to change."""
    if any(registry.find(model, node) for node in scopes.nodes(model.graph)):
        forget_wrong_shapes(model, registry)
    loops = [node for node in scopes.nodes(model.graph) if node.op_type == "Loop" and not node.domain]
    for loop in loops:
        for _, body in scopes.bodies(loop):
            for value in list(body.inputs)[:1]:
                value.shape = ir.Shape([]) if value.shape is None else value.shape
    unknown = [
        each
        for loop in loops
        for each in _with_condition(loop)
        if each.received.shape is None or (each.final is not None and each.final.shape is None)
    ]
    if not unknown:
        infer_shapes(model, registry)
        return
    declared = {value: value.shape for value in scopes.values(model.graph)}
    assumed: dict[Carried, ir.Shape | None] = {}

    def infer() -> None:
        for value, shape in declared.items():
            value.shape = shape
        for each, shape in assumed.items():
            for value in filter(None, (each.received, each.final)):
                value.shape = shape if declared.get(value) is None else declared[value]
        infer_shapes(model, registry)

    for _ in range(_MOST_PASSES):
        infer()
        revised = {each: _joined(each, assumed) for each in unknown if each in assumed or _first(each) is not None}
        if _same(revised, assumed):
            # What the body returns in a shape that is still unknown has not been shown to keep its own.
            revised |= {each: None for each in assumed if each.returned.shape is None}
            if _same(revised, assumed):
                return
        assumed = revised
    assumed = {}
    infer()


def _with_condition(loop: ir.Node) -> Iterator[Carried]:
    for _, body in scopes.bodies(loop):
        if len(body.inputs) > 1 and body.outputs:
            given = loop.inputs[1] if len(loop.inputs) > 1 else None
            yield Carried(given or ir.Value(shape=ir.Shape([])), body.inputs[1], body.outputs[0], None)
    yield from (each for each in carried_by(loop) if isinstance(each.received.type, ir.TensorType | None))


def _first(each: Carried) -> ir.Shape | None:
    return None if each.initial is None else each.initial.shape


def _joined(each: Carried, assumed: dict[Carried, ir.Shape | None]) -> ir.Shape | None:
    shapes = [_first(each)]
    if each in assumed:
        shapes += [assumed[each], *([] if each.returned.shape is None else [each.returned.shape])]
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len({len(shape) for shape in known}) > 1:
        return None
    return ir.Shape([sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*known, strict=True)])


def _same(one: dict[Carried, ir.Shape | None], other: dict[Carried, ir.Shape | None]) -> bool:
    return {key: str(shape) for key, shape in one.items()} == {key: str(shape) for key, shape in other.items()}
