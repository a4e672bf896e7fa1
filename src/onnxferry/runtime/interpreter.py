"""Runs a graph in pieces: kernels in Python, and each stretch of nodes between them on a runtime.

Control flow that holds a kernel is stepped through here, with its bodies cut up in the same way.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import onnx_ir as ir

from onnxferry.data import Data
from onnxferry.errors import InputError, OnnxferryError, RunError
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor, fixed_tensor, stored_tensor
from onnxferry.graph.origins import origin_path
from onnxferry.graph.tensors import array_of
from onnxferry.ops.calls import bind, check_types, run_kernel
from onnxferry.ops.definition import FormError, Op
from onnxferry.runtime.control import CONTROL_FLOW, LoopBatch, check_form, is_control_flow, run_loop
from onnxferry.runtime.loop_batches import BatchObserver, LoopBatcher, can_batch
from onnxferry.runtime.pieces import computing_nodes, known_sizes, piece
from onnxferry.runtime.sequences import is_sequence_op, run_sequence_op

#: Takes a model's inputs by name, and returns its outputs by name.
Session = Callable[[Mapping[str, Data]], dict[str, Data]]
#: The values that are alive, at every depth.
Scope = dict[ir.Value, Data]
Instruction = Callable[[Scope], None]


class Observer(Protocol):
    """Looks on while a model runs. To end the run, it raises an exception."""

    def steps_through(self, node: ir.Node) -> bool:
        """Whether it wants to see inside this control flow."""

    def watches(self, value: ir.Value) -> bool: ...

    def stretches(self, nodes: list[ir.Node]) -> list[list[ir.Node]]:
        """Cuts nodes that could run as one piece wherever it wants to see values before the rest runs."""

    def listener(self, values: list[ir.Value]) -> Instruction:
        """What to call each time that these values are new. What they were computed from is still in the scope."""

    def enter(self, node: ir.Node, body: ir.Graph, index: int) -> None:
        """A body is about to run. `index` counts from 0 each time that the node runs."""

    def leave(self, node: ir.Node) -> None: ...

    def failed(self, node: ir.Node, error: OnnxferryError, scope: Scope) -> None:
        """The runtime cannot run this node. What it reads is still in the scope."""


@dataclass(frozen=True)
class _Plan:
    inputs: list[ir.Value]
    steps: list[Instruction]
    outputs: list[ir.Value]


class Interpreter:
    """A `Session` for a sorted model, none of whose functions holds a kernel's node.

    Args:
        model: The model.
        kernels: The nodes to run in Python, with their ops.
        load: Opens a model that holds none of them.
        step_control_flow: Step through all control flow, whether it holds a kernel or not.
        observer: Is shown the values that it asks for.
        needs_shapes: A piece with such a node declares its inputs' ranks and fixed sizes, and reloads if they change.
        stands_alone: Such a node is a piece of its own.
        batches_loops: The runtime's own Loop is exact, so it may run many iterations for a `BatchObserver`.
    """

    def __init__(
        self,
        model: ir.Model,
        kernels: Mapping[ir.Node, Op],
        load: Callable[[ir.Model], Session],
        *,
        step_control_flow: bool = False,
        observer: Observer | None = None,
        needs_shapes: Callable[[ir.Node], bool] = lambda node: False,
        stands_alone: Callable[[ir.Node], bool] = lambda node: False,
        batches_loops: bool = False,
    ) -> None:
        self._model, self._kernels, self._load, self._step_all = model, kernels, load, step_control_flow
        self._observer, self._needs_shapes, self._stands_alone = observer, needs_shapes, stands_alone
        self._batches_loops = batches_loops
        self._plan = functools.cache(self._make_plan)

    def __call__(self, feeds: Mapping[str, Data]) -> dict[str, Data]:
        graph = self._model.graph
        inputs = [feeds[str(value.name)] if value.name in feeds else _default(value) for value in graph.inputs]
        return dict(zip((str(value.name) for value in graph.outputs), self._run(graph, inputs, {}), strict=True))

    def _run(self, graph: ir.Graph, inputs: Sequence[Data], scope: Scope) -> list[Data]:
        plan = self._plan(graph)
        scope.update(zip(plan.inputs, inputs, strict=False))
        for step in plan.steps:
            step(scope)
        return read_all(scope, plan.outputs)

    def _make_plan(self, graph: ir.Graph) -> _Plan:
        observer, own = self._observer, set(scopes.defined(graph))
        needed = set(graph.outputs)
        steps: list[Instruction] = []
        for group in reversed(self._groups(graph)):
            read = list(dict.fromkeys(value for node in group for value in scopes.reads(node)))
            made = {value: None for node in group for value in node.outputs if value.name}
            outputs = [value for value in made if value in needed]
            watched = [value for value in made if observer and observer.watches(value)]
            here = self._runs_here(group[0])
            if not (outputs or watched or (here and observer)):
                continue
            if finished := [value for value in {*read, *watched} if value in own and value not in needed]:
                steps.append(functools.partial(_forget, finished))
            if observer and watched:
                steps.append(observer.listener(watched))
            given = [value for value in read if value not in made]
            if here:
                steps.append(self._control_step(group[0]) if is_control_flow(group[0]) else self._kernel_step(group[0]))
            elif self._passes_sequence(group[0]):
                steps.append(self._sequence_step(group[0], given))
            elif watched and any(value.dtype == ir.DataType.FLOAT16 for value in made):
                # Between nodes, ONNX Runtime keeps float16 as float unless it is asked for the value. So what goes on
                # comes from a run of its own.
                steps += [self._stretch_step(group, given, wanted) for wanted in (outputs, watched) if wanted]
            else:
                steps.append(self._stretch_step(group, given, list(dict.fromkeys([*outputs, *watched]))))
            needed.update(read)
        if observer:
            at_start = [v for v in scopes.defined(graph) if v.producer() is None or constant_tensor(v) is not None]
            if watched := [value for value in at_start if observer.watches(value)]:
                steps.append(observer.listener(watched))
        return _Plan(list(graph.inputs), steps[::-1], list(graph.outputs))

    def _groups(self, graph: ir.Graph) -> list[list[ir.Node]]:
        groups: list[list[ir.Node]] = []
        for alone, run in itertools.groupby(computing_nodes(graph), self._is_alone):
            nodes = list(run)
            if alone:
                groups += [[node] for node in nodes]
            else:
                groups += self._observer.stretches(nodes) if self._observer else [nodes]
        return groups

    def _is_alone(self, node: ir.Node) -> bool:
        return self._runs_here(node) or self._stands_alone(node) or self._passes_sequence(node)

    def _passes_sequence(self, node: ir.Node) -> bool:
        return self._observer is not None and node.graph is not self._model.graph and is_sequence_op(node)

    def _runs_here(self, node: ir.Node) -> bool:
        if not is_control_flow(node):
            return node in self._kernels
        if self._step_all or (self._observer and self._observer.steps_through(node)):
            return True
        return any(inner in self._kernels for inner in scopes.nodes([node]))

    def _control_step(self, node: ir.Node) -> Instruction:
        check_form(node)
        control, inputs, outputs = CONTROL_FLOW[node.op_type], list(node.inputs), list(node.outputs)
        observer = self._observer if self._observer and self._observer.steps_through(node) else None
        inner = [value for _, body in scopes.bodies(node) for value in scopes.defined(body) if _is_border(value)]
        batcher = self._batcher(node) if observer else None

        def step(scope: Scope) -> None:
            index = 0

            def run(body: ir.Graph, given: Sequence[Data]) -> list[Data]:
                nonlocal index
                if observer is None:
                    return self._run(body, given, scope)
                observer.enter(node, body, index)
                index += 1
                results = self._run(body, given, scope)
                observer.leave(node)
                return results

            def run_batch(given: Sequence[Data], most: float) -> LoopBatch | None:
                nonlocal index
                batch = batcher.run(given, most, lambda: read_all(scope, batcher.captured)) if batcher else None
                index += batch.iterations if batch else 0
                return batch

            given = read_all(scope, inputs)
            results = run_loop(node, given, run, run_batch) if batcher else control(node, given, run)
            _forget(inner, scope)
            scope.update(zip(outputs, results, strict=False))

        return step

    def _batcher(self, node: ir.Node) -> LoopBatcher | None:
        if not (self._batches_loops and node.op_type == "Loop" and isinstance(self._observer, BatchObserver)):
            return None
        body = node.attributes["body"].as_graph()
        is_plain = can_batch(body) and not any(self._is_alone(each) or self._needs_shapes(each) for each in body)
        fits = len(body.inputs) == len(node.inputs)
        return LoopBatcher(self._model, node, self._load, self._observer) if is_plain and fits else None

    def _sequence_step(self, node: ir.Node, read: list[ir.Value]) -> Instruction:
        inputs, outputs = list(node.inputs), list(node.outputs)
        on_runtime = self._stretch_step([node], read, outputs)

        def step(scope: Scope) -> None:
            if (result := run_sequence_op(node, read_all(scope, inputs))) is None:
                on_runtime(scope)
            else:
                scope[outputs[0]] = result

        return step

    def _kernel_step(self, node: ir.Node) -> Instruction:
        op = self._kernels[node]
        bound = bind(op, node)

        def step(scope: Scope) -> None:
            inputs = read_all(scope, node.inputs)
            try:
                results = run_kernel(op, bound, inputs)
                check_types(op, inputs, results)
            except FormError as error:
                raise RunError(f"{origin_path(node)} ({op}): {error}") from error
            scope.update(zip(node.outputs, results, strict=False))

        return step

    def _stretch_step(self, nodes: list[ir.Node], read: list[ir.Value], outputs: list[ir.Value]) -> Instruction:
        whole, observer = self._runtime_step(nodes, read, outputs), self._observer
        if observer is None:
            return whole

        def step(scope: Scope) -> None:
            try:
                whole(scope)
            except OnnxferryError:
                self._retrace(nodes, observer, scope)
                raise

        return step

    def _retrace(self, nodes: list[ir.Node], observer: Observer, scope: Scope) -> None:
        """Runs a stretch that failed node by node, to show which fails and the values that lead up to it."""
        for node in nodes:
            made = [value for value in node.outputs if value.name]
            try:
                self._runtime_step([node], scopes.reads(node), made)(scope)
            except OnnxferryError as error:
                observer.failed(node, error, scope)
                return
            if watched := list(filter(observer.watches, made)):
                observer.listener(watched)(scope)

    def _runtime_step(self, nodes: list[ir.Node], read: list[ir.Value], outputs: list[ir.Value]) -> Instruction:
        fed = [value for value in read if fixed_tensor(self._model, value) is None]
        input_names, output_names = ([str(value.name) for value in values] for values in (fed, outputs))
        sessions: dict[object, Session] = {}
        shaped = any(map(self._needs_shapes, nodes))

        def step(scope: Scope) -> None:
            given = read_all(scope, fed)
            shapes = tuple(map(known_sizes, fed, given)) if shaped else None
            if shapes not in sessions:
                data = dict(zip(fed, given, strict=True))
                sessions[shapes] = self._load(piece(self._model, nodes, read, outputs, data, shaped))
            results = sessions[shapes](dict(zip(input_names, given, strict=False)))
            scope.update(zip(outputs, map(results.__getitem__, output_names), strict=False))

        return step


def read_all(scope: Scope, values: Sequence[ir.Value | None]) -> list[Any]:
    """What each value holds now. A constant is read when it is first asked for."""
    return [scope[value] if value in scope else _constant(scope, value) for value in values]


def _constant(scope: Scope, value: ir.Value | None) -> Data:
    if value is None:
        return None
    if (tensor := stored_tensor(value)) is None:
        raise InputError(f"the value {value.name!r} is read, but nothing computes it.")
    scope[value] = array_of(tensor)
    return scope[value]


def _forget(values: list[ir.Value], scope: Scope) -> None:
    for value in values:
        scope.pop(value, None)


def _default(value: ir.Value) -> Data:
    return None if value.const_value is None else array_of(value.const_value)


def _is_border(value: ir.Value) -> bool:
    return value.is_graph_input() or value.is_graph_output()
