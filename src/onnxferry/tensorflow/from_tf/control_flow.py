"""If, Case and While. Variables that are assigned to pass through each of them as further values."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnxferry.graph.builder import Builder
from onnxferry.ops.body import typed_by_loop_body
from onnxferry.proof.variants import FAST_PATH
from onnxferry.tensorflow.from_tf.builder import BOOL, STRING, TfBuilder
from onnxferry.tensorflow.from_tf.collecting import Collector, find_collectors, origin
from onnxferry.tensorflow.from_tf.converters.lists import sequence_of
from onnxferry.tensorflow.from_tf.recurrent import as_lstm
from onnxferry.tensorflow.from_tf.values import (
    Collected,
    Complex,
    TensorList,
    Unconverted,
    UnconvertedError,
    Value,
    causes_of,
)

if TYPE_CHECKING:
    from onnxferry.tensorflow.from_tf.walking import FunctionWalker


def functions_of(op: Any) -> list[str]:
    """The names of an op's branches, or of its condition and its body."""
    if op.type.endswith("Case"):
        return [function.name for function in op.get_attr("branches")]
    names = ("then_branch", "else_branch") if op.type.endswith("If") else ("cond", "body")
    return [op.get_attr(name).name for name in names]


def _if(walker: "FunctionWalker", op: Any, inputs: list[Any]) -> list[Value]:
    then, otherwise = functions_of(op)
    return choose(
        walker.b,
        truth(walker.b, inputs[0]),
        lambda: walker.call(op, then, op.inputs[1:], inputs[1:]),
        lambda: walker.call(op, otherwise, op.inputs[1:], inputs[1:]),
    )


def _case(walker: "FunctionWalker", op: Any, inputs: list[Any]) -> list[Value]:
    b, names = walker.b, functions_of(op)

    def starting_at(index: int) -> list[Value]:
        def branch() -> list[Value]:
            return walker.call(op, names[index], op.inputs[1:], inputs[1:])

        # The last branch also takes every index that is out of range.
        if index == len(names) - 1:
            return branch()
        return choose(b, b.Equal(inputs[0], index), branch, lambda: starting_at(index + 1))

    return starting_at(0)


def choose(b: TfBuilder, condition: ir.Value, *branches: Callable[[], list[Value]]) -> list[Value]:
    """An If. A result that one branch lacks is left out of it, and does no harm unless it is needed."""
    if (known := b.known(condition)) is not None:
        return branches[0 if known else 1]()
    state, results, graphs = dict(b.state), [], []

    def run(branch: Callable[[], list[Value]]) -> list[ir.Value]:
        results.append([*branch(), *b.state.values()])
        return []

    for branch in branches:
        try:
            graphs.append(b.subgraph([], functools.partial(run, branch)))
        finally:
            b.state = dict(state)
    causes = [causes_of(pair) for pair in zip(*results, strict=True)]
    kept = [[value for value, cause in zip(values, causes, strict=True) if not cause] for values in results]
    for graph, values in zip(graphs, kept, strict=True):
        b.add_outputs(graph, functools.partial(_parts, b, values))
    outputs = b.if_node(condition, *graphs)
    templates = [_common_list(x, y) for x, y in zip(*kept, strict=True)]
    restored = iter(_restore(b, templates[: len(templates) - len(state)], outputs))
    return [Unconverted(cause) if cause else next(restored) for cause in causes[: len(causes) - len(state)]]


def _common_list(first: Value, second: Value) -> Value:
    if isinstance(first, TensorList) and first.element_shape != getattr(second, "element_shape", None):
        return replace(first, element_shape=None)
    return first


def _while(walker: "FunctionWalker", op: Any, inputs: list[Any]) -> list[Value]:
    b, shapes = walker.b, [tensor.shape for tensor in op.outputs]
    condition, body = (walker.function(op, name, shapes) for name in functions_of(op))
    collectors = find_collectors(b, op, condition, body, inputs)
    # What the body hands on unchanged is read from outside, where constants are still known as such.
    ends = enumerate(zip(body.inputs, body.outputs, strict=True))
    changing = {place: shapes[place] for place, (x, y) in ends if origin(y) is not x and place not in collectors}
    inputs = [Collected() if place in collectors else value for place, value in enumerate(inputs)]
    run_condition, run_body = (functools.partial(walker.run, graph) for graph in (condition, body))
    return loop(b, inputs, changing, lambda values: run_condition(values)[0], run_body, collectors)


def loop(
    b: TfBuilder,
    inputs: Sequence[Value],
    changing: Mapping[int, Any],
    condition: Callable[[Sequence[Value]], Value],
    body: Callable[[Sequence[Value]], Sequence[Value]],
    collectors: Mapping[int, Collector],
) -> list[Value]:
    """A Loop. `changing` has the places of the values that it carries, each with a shape that always holds."""
    templates = [inputs[place] for place in changing]

    def all_values(parts: Sequence[ir.Value]) -> list[Value]:
        changed = dict(zip(changing, _restore(b, templates, parts), strict=True))
        return [changed.get(place, value) for place, value in enumerate(inputs)]

    def goes_on(values: Sequence[Value]) -> ir.Value:
        return truth(b, *_parts(b, [condition(values)]))

    start, state = goes_on(inputs), dict(b.state)
    initial = _parts(b, [*templates, *state.values()])
    carried = [b.body_input(part.type, part.shape) for part in initial]
    rest = iter(carried)
    for place, shape in changing.items():
        for part in [next(rest) for _ in range(1 + isinstance(inputs[place], Complex))]:
            is_ranked = shape.rank is not None and not isinstance(inputs[place], TensorList)
            part.shape = ir.Shape(shape.as_list()) if is_ranked else None

    def step() -> list[ir.Value]:
        values = body(all_values(carried))
        if causes := causes_of(values):
            raise UnconvertedError(causes | causes_of([condition(values)]))
        again = goes_on(values)
        rows = [getattr(values[place], "row") for place in collectors]  # noqa: B009
        return [again, *_parts(b, [*(values[place] for place in changing), *b.state.values(), *rows])]

    try:
        graph = b.subgraph([*b.loop_counters(), *carried], step)
    finally:
        b.state = state

    def as_loop() -> list[Any]:
        node = Builder.node(b, "Loop", [None, start, *initial], {"body": graph}, outputs=len(graph.outputs) - 1)
        return typed_by_loop_body(node.outputs, graph)

    if (lstm := as_lstm(b, graph, start, initial)) is None:
        outputs = as_loop()
    else:
        outputs = typed_by_loop_body(_parts(b, choose(b, *lstm, as_loop)), graph)
        b.nodes[-1].meta[FAST_PATH] = True
    results = all_values(outputs)
    for rows, (place, collector) in zip(outputs[len(carried) :], collectors.items(), strict=True):
        results[place] = collector.filled(b, rows, start)
    return results


def truth(b: TfBuilder, value: ir.Value) -> ir.Value:
    if value.dtype == STRING or (value.shape is not None and len(value.shape)):
        b.refuse("its condition must be one number or bool.")
    return b.cast(value, BOOL) if value.shape is not None else b.scalar(b.cast(value, BOOL))


def _parts(b: TfBuilder, values: Sequence[Value]) -> list[ir.Value]:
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


def _restore(b: TfBuilder, templates: Sequence[Value], parts: Sequence[ir.Value]) -> list[Value]:
    """Undoes `_parts`. The parts that are left over become the values of the variables."""
    rest: Iterator[ir.Value] = iter(parts)
    values: list[Value] = []
    for template in templates:
        if isinstance(template, Complex):
            values.append(Complex(next(rest), next(rest)))
        else:
            values.append(template.holding(next(rest)) if isinstance(template, TensorList) else next(rest))
    b.state = {variable: next(rest) for variable in b.state}
    return values


CONVERTERS: dict[str, Callable[["FunctionWalker", Any, list[Any]], list[Value]]] = {
    f"{prefix}{name}": function
    for name, function in {"If": _if, "Case": _case, "While": _while}.items()
    for prefix in ("", "Stateless")
}
