"""If, Case and While. Variables that are assigned to pass through each of them as further values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnxferry.graph.builder import Builder
from onnxferry.tensorflow.from_tf.context import BOOL, INT64, STRING, Context
from onnxferry.tensorflow.from_tf.converters.lists import sequence_of
from onnxferry.tensorflow.from_tf.values import Complex, TensorList, UnconvertedError, Value, causes_of

if TYPE_CHECKING:
    from onnxferry.tensorflow.from_tf.walking import Walker


def functions_of(op: Any) -> list[str]:
    """The names of an op's branches, or of its condition and its body."""
    if op.type.endswith("Case"):
        return [function.name for function in op.get_attr("branches")]
    names = ("then_branch", "else_branch") if op.type.endswith("If") else ("cond", "body")
    return [op.get_attr(name).name for name in names]


def _if(walker: "Walker", op: Any, inputs: list[Any]) -> list[Value]:
    then, otherwise = functions_of(op)
    return _choose(
        walker.b,
        _truth(walker.b, inputs[0]),
        lambda: walker.call(op, then, op.inputs[1:], inputs[1:]),
        lambda: walker.call(op, otherwise, op.inputs[1:], inputs[1:]),
    )


def _case(walker: "Walker", op: Any, inputs: list[Any]) -> list[Value]:
    b, names = walker.b, functions_of(op)

    def starting_at(index: int) -> list[Value]:
        def branch() -> list[Value]:
            return walker.call(op, names[index], op.inputs[1:], inputs[1:])

        # The last branch also takes every index that is out of range.
        if index == len(names) - 1:
            return branch()
        return _choose(b, b.Equal(inputs[0], index), branch, lambda: starting_at(index + 1))

    return starting_at(0)


def _choose(b: Context, condition: ir.Value, *branches: Callable[[], list[Value]]) -> list[Value]:
    if (known := b.known(condition)) is not None:
        return branches[0 if known else 1]()
    state, results = dict(b.state), []

    def graph(branch: Callable[[], list[Value]]) -> ir.Graph:
        def build() -> list[ir.Value]:
            b.state = dict(state)
            results.append(branch())
            return [] if causes_of(results[-1]) else _parts(b, [*results[-1], *b.state.values()])

        try:
            return b.subgraph([], build)
        finally:
            b.state = dict(state)

    then, otherwise = map(graph, branches)
    if causes := causes_of([*results[0], *results[1]]):
        raise UnconvertedError(causes)
    attributes = {"then_branch": then, "else_branch": otherwise}
    outputs = Builder.node(b, "If", [condition], attributes, outputs=len(then.outputs)).outputs
    for output, first, second in zip(outputs, then.outputs, otherwise.outputs, strict=False):
        output.type, output.shape = first.type, _common_shape(first.shape, second.shape)
    templates = [
        x
        if not isinstance(x, TensorList) or x.element_shape == getattr(y, "element_shape", None)
        else replace(x, element_shape=None)
        for x, y in zip(*results, strict=True)
    ]
    return _restore(b, templates, outputs)


def _while(walker: "Walker", op: Any, inputs: list[Any]) -> list[Value]:
    b, shapes = walker.b, [tensor.shape for tensor in op.outputs]
    condition, body = (walker.function(op, name, shapes) for name in functions_of(op))
    # What the body hands on unchanged is read from outside, where constants are still known as such.
    changing = [
        place for place, (x, y) in enumerate(zip(body.inputs, body.outputs, strict=True)) if _origin(y) is not x
    ]
    templates = [inputs[place] for place in changing]

    def all_values(parts: Sequence[ir.Value]) -> list[Value]:
        changed = dict(zip(changing, _restore(b, templates, parts), strict=True))
        return [changed.get(place, value) for place, value in enumerate(inputs)]

    def goes_on(values: Sequence[Value]) -> ir.Value:
        return _truth(b, *_parts(b, walker.run(condition, values)))

    start, state = goes_on(inputs), dict(b.state)
    initial = _parts(b, [*templates, *state.values()])
    carried = [ir.Value(name=b.fresh_name("carried"), type=part.type, shape=part.shape) for part in initial]
    rest = iter(carried)
    for place in changing:
        for part in [next(rest) for _ in range(1 + isinstance(inputs[place], Complex))]:
            is_ranked = shapes[place].rank is not None and not isinstance(inputs[place], TensorList)
            part.shape = ir.Shape(shapes[place].as_list()) if is_ranked else None

    def step() -> list[ir.Value]:
        values = walker.run(body, all_values(carried))
        return [goes_on(values), *_parts(b, [*(values[place] for place in changing), *b.state.values()])]

    counters = [ir.Value(name=b.fresh_name("loop"), type=ir.TensorType(t), shape=ir.Shape([])) for t in (INT64, BOOL)]
    try:
        graph = b.subgraph([*counters, *carried], step)
    finally:
        b.state = state
    outputs = Builder.node(b, "Loop", [None, start, *initial], {"body": graph}, outputs=len(initial)).outputs
    for output, inner in zip(outputs, carried, strict=False):
        output.type, output.shape = inner.type, inner.shape
    return all_values(outputs)


def _origin(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _truth(b: Context, value: ir.Value) -> ir.Value:
    if value.dtype == STRING or (value.shape is not None and len(value.shape)):
        b.refuse("its condition must be one number or bool.")
    return b.cast(value, BOOL) if value.shape is not None else b.scalar(b.cast(value, BOOL))


def _parts(b: Context, values: Sequence[Value]) -> list[ir.Value]:
    """The ONNX values that carry these into or out of a subgraph."""
    if causes := causes_of(values):
        raise UnconvertedError(causes)
    parts = []
    for value in values:
        if isinstance(value, Complex):
            parts += [value.real, value.imag]
        elif isinstance(value, TensorList):
            parts.append(sequence_of(b, value))
        elif isinstance(value, ir.Value):
            parts.append(value)
        else:
            b.refuse("it chooses between variables or tables.")
    return parts


def _restore(b: Context, templates: Sequence[Value], parts: Sequence[ir.Value]) -> list[Value]:
    """Undoes `_parts`. The parts that are left over become the values of the variables."""
    rest: Iterator[ir.Value] = iter(parts)
    values: list[Value] = []
    for template in templates:
        if isinstance(template, Complex):
            values.append(Complex(next(rest), next(rest)))
        else:
            values.append(replace(template, items=next(rest)) if isinstance(template, TensorList) else next(rest))
    b.state = {variable: next(rest) for variable in b.state}
    return values


def _common_shape(first: ir.Shape | None, second: ir.Shape | None) -> ir.Shape | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return ir.Shape([x if isinstance(x, int) and x == y else None for x, y in zip(first, second, strict=True)])


CONVERTERS: dict[str, Callable[["Walker", Any, list[Any]], list[Value]]] = {
    f"{prefix}{name}": function
    for name, function in {"If": _if, "Case": _case, "While": _while}.items()
    for prefix in ("", "Stateless")
}
