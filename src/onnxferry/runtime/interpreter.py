"""Runs a graph in pieces: kernels in Python, and each stretch of nodes between them on a runtime.

Control flow that holds a kernel is stepped through here, with its bodies cut up in the same way.
"""

import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.arrays import Data
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.copying import Copier
from onnxferry.graph.tensors import array_of, element_type
from onnxferry.ops.calls import bind, check_types, run_kernel
from onnxferry.ops.definition import FormError, Op
from onnxferry.ops.lowering import original_path
from onnxferry.runtime.control import CONTROL_FLOW

#: Takes a model's inputs by name, and returns its outputs by name.
Session = Callable[[Mapping[str, Data]], dict[str, Data]]
_Scope = MutableMapping[ir.Value, Data]
_Step = Callable[[_Scope], None]


class Interpreter:
    """A `Session` for a sorted model, none of whose functions holds a kernel's node.

    Args:
        model: The model.
        kernels: The nodes to run in Python, with their ops.
        load: Opens a model that holds none of them.
        step_control_flow: Step through all control flow, whether it holds a kernel or not.
    """

    def __init__(
        self,
        model: ir.Model,
        kernels: Mapping[ir.Node, Op],
        load: Callable[[ir.Model], Session],
        *,
        step_control_flow: bool = False,
    ) -> None:
        self._model, self._kernels, self._load, self._step_all = model, kernels, load, step_control_flow
        self._plans: dict[ir.Graph, list[tuple[_Step, list[ir.Value]]]] = {}

    def __call__(self, feeds: Mapping[str, Data]) -> dict[str, Data]:
        graph = self._model.graph
        inputs = [feeds[str(value.name)] if value.name in feeds else _default(value) for value in graph.inputs]
        return dict(zip((str(value.name) for value in graph.outputs), self._run(graph, inputs, {}), strict=True))

    def _run(self, graph: ir.Graph, inputs: Sequence[Data], outer: _Scope) -> list[Data]:
        if graph not in self._plans:
            self._plans[graph] = self._plan(graph)
        own = dict(zip(graph.inputs, inputs, strict=False))
        scope = ChainMap(own, outer)
        for step, finished in self._plans[graph]:
            step(scope)
            for value in finished:
                own.pop(value, None)
        return [_read(scope, value) for value in graph.outputs]

    def _plan(self, graph: ir.Graph) -> list[tuple[_Step, list[ir.Value]]]:
        """The steps, each with the values that no later step needs."""
        groups: list[tuple[bool, list[ir.Node]]] = []
        for here, nodes in itertools.groupby(graph, self._runs_here):
            stretch = list(nodes)
            groups += [(True, [node]) for node in stretch] if here else [(False, stretch)]
        needed, plan = set(graph.outputs), []
        for here, group in reversed(groups):
            read = list(dict.fromkeys(value for node in group for value in scopes.reads(node)))
            made = {value: None for node in group for value in node.outputs}
            outputs = [value for value in made if value in needed]
            if not outputs:
                continue
            step = (
                self._python_step(group[0])
                if here
                else self._runtime_step(group, [v for v in read if v not in made], outputs)
            )
            plan.append((step, [value for value in read if value not in needed]))
            needed.update(read)
        return plan[::-1]

    def _runs_here(self, node: ir.Node) -> bool:
        if node.op_type in CONTROL_FLOW and not node.domain:
            return self._step_all or any(inner in self._kernels for inner in scopes.nodes([node]))
        return node in self._kernels

    def _python_step(self, node: ir.Node) -> _Step:
        op = self._kernels.get(node)
        bound = None if op is None else bind(op, node)

        def step(scope: _Scope) -> None:
            inputs: list[Any] = [None if value is None else _read(scope, value) for value in node.inputs]
            if op is None or bound is None:
                results = CONTROL_FLOW[node.op_type](node, inputs, lambda body, given: self._run(body, given, scope))
            else:
                try:
                    results = run_kernel(op, bound, inputs)
                    check_types(op, inputs, results)
                except FormError as error:
                    raise OnnxferryError(f"{original_path(node)} ({op}): {error}") from error
            scope.update(zip(node.outputs, results, strict=False))

        return step

    def _runtime_step(self, nodes: list[ir.Node], read: list[ir.Value], outputs: list[ir.Value]) -> _Step:
        fed = [value for value in read if not _is_weight(value)]
        sessions: list[Session] = []

        def step(scope: _Scope) -> None:
            feeds = {str(value.name): _read(scope, value) for value in fed}
            if not sessions:
                sessions.append(self._load(self._piece(nodes, read, outputs, feeds)))
            results = sessions[0](feeds)
            scope.update((value, results[str(value.name)]) for value in outputs)

        return step

    def _piece(
        self, nodes: list[ir.Node], read: list[ir.Value], outputs: list[ir.Value], feeds: Mapping[str, Data]
    ) -> ir.Model:
        """A model of these nodes. Its inputs declare no shapes, which may change from one call to the next."""
        copier = Copier()
        graph = ir.Graph([], [], nodes=copier.nodes(nodes), opset_imports=dict(self._model.opset_imports), name="piece")
        for value in scopes.defined(graph):
            value.shape = None
        for value in read:
            own = copier.value(value)
            assert own is not None
            if _is_weight(value):
                graph.register_initializer(own)
            else:
                own.type, own.shape, own.const_value = _type_of(value, feeds[str(value.name)]), None, None
                graph.inputs.append(own)
        graph.outputs.extend(own for value in outputs if (own := copier.value(value)) is not None)
        functions = list(self._model.functions.values())
        return ir.Model(graph, ir_version=max(self._model.ir_version, 4), functions=functions)


def _is_weight(value: ir.Value) -> bool:
    return value.is_initializer() and constant_tensor(value) is not None


def _default(value: ir.Value) -> Data:
    return None if value.const_value is None else array_of(value.const_value)


def _read(scope: _Scope, value: ir.Value) -> Data:
    if value not in scope:
        if value.const_value is None:
            raise OnnxferryError(f"the value {value.name!r} is read, but nothing computes it.")
        scope[value] = array_of(value.const_value)
    return scope[value]


def _type_of(value: ir.Value, data: Data) -> Any:
    if value.type is not None:
        return value.type
    if isinstance(data, np.ndarray):
        return ir.TensorType(element_type(data))
    if isinstance(data, list) and data and isinstance(data[0], np.ndarray):
        return ir.SequenceType(ir.TensorType(element_type(data[0])))
    raise OnnxferryError(f"the type of {value.name!r} is unknown. Declare it in the model's value_info.")
