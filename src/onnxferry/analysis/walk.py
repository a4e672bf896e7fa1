"""Walks a model once, into every body and through every call of a function."""

import contextlib
import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import onnx_ir as ir

from onnxferry.analysis.control import CONTROL_FLOW, any_node
from onnxferry.analysis.forms import type_problem, unknown_attributes
from onnxferry.analysis.nodes import infer_node, input_contents, invalid_form
from onnxferry.analysis.result import Analysis, small_constant
from onnxferry.analysis.symbolic import Expr, numbered_symbol
from onnxferry.analysis.types import TypeAndShape, contradict, declared_dims, type_string, with_axis_symbols
from onnxferry.collector import collector_paused
from onnxferry.data import Array
from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS, stand_in
from onnxferry.graph.functions import call_misfit, copy_for_call
from onnxferry.graph.schemas import is_standard, standard_schema

# Past these, a call's outputs count as unknown.
MOST_NODES_IN_CALLS, DEEPEST_CALL = 500_000, 60


class CustomOps(Protocol):
    def infer(self, node: ir.Node, version: int | None, analysis: Analysis) -> Sequence[TypeAndShape]:
        """The outputs of a node of this version of its domain, as far as they follow from the analysis so far."""


def analyse(model: ir.Model, custom_ops: CustomOps | None = None, *, trust_declarations: bool = False) -> Analysis:
    """Writes each value's type and shape onto it. The model may be faulty in any way.

    A size that only a run can tell gets a symbol. The shapes follow from those of the model's inputs alone, since
    other declarations go stale. With `trust_declarations`, a declared shape stands in where nothing follows.
    """
    walker = _Walker(model, custom_ops, trust_declarations)
    with collector_paused():
        walker.body(model.graph, [walker.model_input(value) for value in model.graph.inputs], is_conditional=False)
        for function in model.functions.values():
            if function not in walker.called:
                walker.imports, walker.callers = function.opset_imports, (function,)
                walker.body(function.graph, [])
    return walker.analysis


def trusting_analysis(custom_ops: CustomOps | None) -> Callable[..., Analysis]:
    """`analyse` for a step that refuses a node whose rank is unknown, and tells the user to declare it."""
    return functools.partial(analyse, custom_ops=custom_ops, trust_declarations=True)


@contextlib.contextmanager
def analysed(
    model: ir.Model, custom_ops: CustomOps | None = None, *, trust_declarations: bool = False
) -> Iterator[Analysis]:
    """For a rewrite: afterwards, values declare what they declared before."""
    with shapes_restored(model):
        yield analyse(model, custom_ops, trust_declarations=trust_declarations)


@contextlib.contextmanager
def shapes_restored(model: ir.Model) -> Iterator[Callable[[ir.Value], None]]:
    """Afterwards, inner values declare only what they declared before, so that a rewrite adds no value_info.

    It gives a function that keeps a value's declared shape from coming back.
    """
    before: dict[Hashable, tuple[Any, ir.Shape | None]] = {
        (graph, value.name): (value.type, value.shape)
        for graph in scopes.graphs(model)
        for value in scopes.defined(graph)
    }

    def forget(value: ir.Value) -> None:
        before[value.graph, value.name] = before.get((value.graph, value.name), (None, None))[0], None

    yield forget
    for graph in scopes.graphs(model):
        for value in scopes.defined(graph):
            kind, shape = before.get((graph, value.name), (None, None))
            if value.is_graph_input() or value.is_graph_output():
                if shape is None and (graph is model.graph or (graph, value.name) not in before):
                    TypeAndShape(value.type or kind, declared_dims(value)).apply(value)
                else:
                    value.type, value.shape = value.type or kind, shape
            elif not value.is_initializer():
                value.type, value.shape = kind, shape


def in_order(graph: ir.Graph) -> list[ir.Node]:
    """The nodes, each after those that it reads from. Those on or after a cycle come last."""
    nodes = list(graph)
    places = {node: place for place, node in enumerate(nodes)}
    sources = [{places[p] for value in scopes.reads(node) if (p := value.producer()) in places} for node in nodes]
    readers = defaultdict(list)
    for place, earlier in enumerate(sources):
        for source in earlier:
            readers[source].append(place)
    ready, order = [place for place, earlier in enumerate(sources) if not earlier], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            sources[reader].remove(done)
            if not sources[reader]:
                heapq.heappush(ready, reader)
    return [nodes[place] for place in [*order, *(place for place, earlier in enumerate(sources) if earlier)]]


class _Walker:
    def __init__(self, model: ir.Model, custom_ops: CustomOps | None, trusts_declarations: bool) -> None:
        self._model, self._custom_ops, self._trusts_declarations = model, custom_ops, trusts_declarations
        self.analysis, self.loops_around = Analysis(), 0
        self.lists_weights = model.ir_version < FREE_INITIALIZERS
        self.imports: Mapping[str, int] = model.opset_imports
        self.called: set[ir.Function] = set()
        self.callers: tuple[ir.Function, ...] = ()
        #: The symbols made so far for sizes that only a run can tell.
        self.unnamed: list[str] = []
        self._is_conditional = False

    def declared(self, value: ir.Value) -> TypeAndShape:
        if (found := self.analysis.declared.get(value)) is None:
            found = self.analysis.declared[value] = TypeAndShape(TypeAndShape.type_of(value), declared_dims(value))
        return found

    def believed(self, value: ir.Value) -> TypeAndShape:
        declared = self.declared(value)
        return declared if self._trusts_declarations else TypeAndShape(declared.type)

    def model_input(self, value: ir.Value) -> TypeAndShape:
        kind, shape = self.declared(value)
        if shape and isinstance(kind, ir.TensorType):
            shape = with_axis_symbols(value, shape)
        return TypeAndShape(kind, shape)

    def body(
        self, graph: ir.Graph, inputs: Sequence[TypeAndShape], *, is_conditional: bool = True
    ) -> list[TypeAndShape]:
        """Inputs beyond those given have what they declare."""
        for place, value in enumerate(graph.inputs):
            declared = self.declared(value)
            self._with_symbols(inputs[place] if place < len(inputs) else declared).apply(value)
        for value in graph.initializers.values():
            self._initializer(value)
        outer, self._is_conditional = self._is_conditional, self._is_conditional or is_conditional
        for node in in_order(graph):
            self.analysis.opsets[node] = self.imports.get(node.domain)
            if self._is_conditional:
                self.analysis.conditional.add(node)
            self._settle(node, self._infer(node))
        self._is_conditional = outer
        return [TypeAndShape.of(value) for value in graph.outputs]

    def forget_since(self, count: int) -> None:
        """Drops what was found at all but the first `count` nodes."""
        analysis = self.analysis
        while len(analysis.opsets) > count:
            node, _ = analysis.opsets.popitem()
            analysis.problems.pop(node, None)
            analysis.dead.pop(node, None)
            analysis.constraints.pop(node, None)
            for value in node.outputs:
                analysis.conflicts.pop(value, None)
                analysis.contents.pop(value, None)

    def _initializer(self, value: ir.Value) -> None:
        if (tensor := value.const_value) is None:
            return
        real = TypeAndShape.of_tensor(tensor)
        if value.is_graph_input() and not self.lists_weights and not self._conflict(value, real):
            return
        self._conflict(value, real)
        real.apply(value)
        # Before IR version 4 every initializer had to be an input, and runtimes take it for a constant all the same.
        is_old_weight = value.is_graph_input() and self.lists_weights and tensor.dtype != ir.DataType.STRING
        if is_old_weight and (array := small_constant(ir.Value(const_value=tensor))) is not None:
            self.analysis.contents[value] = array

    def _infer(self, node: ir.Node) -> Sequence[TypeAndShape]:
        opset = self.analysis.opsets[node]
        if not is_standard(node):
            if (function := self._model.functions.get(node.op_identifier())) is not None:
                return self._call(node, function)
            any_node(self, node)
            return self._custom_ops.infer(node, opset, self.analysis) if self._custom_ops else []
        if opset is None or (schema := standard_schema(node.op_type, opset, node.domain)) is None or schema.deprecated:
            return any_node(self, node)
        walks, has_bodies = CONTROL_FLOW.get(node.op_type), any(scopes.bodies(node))
        if not walks and not has_bodies:
            return self._standard(node, opset)
        unsound = invalid_form(node, schema)
        if problems := [*unknown_attributes(node, schema), *unsound]:
            self.analysis.problems[node] = problems
        if not walks:
            any_node(self, node)
            return [] if unsound else [TypeAndShape(TypeAndShape.of(value).type) for value in node.inputs[:1]]
        if unsound or not has_bodies or any(attribute.is_ref() for attribute in node.attributes.values()):
            return any_node(self, node)
        outputs = walks(self, node)
        if node not in self.analysis.problems and (
            wrong := type_problem(node, schema, outputs=[y.type for y in outputs])
        ):
            self.analysis.problems[node] = [wrong]
        return outputs

    def _standard(self, node: ir.Node, opset: int) -> Sequence[TypeAndShape]:
        inferred = infer_node(node, opset, input_contents(node, self.analysis.contents))
        if inferred.problems:
            self.analysis.problems[node] = list(inferred.problems)
        if inferred.constraints:
            self.analysis.constraints[node] = list(inferred.constraints)
        self.analysis.contents.update(zip(node.outputs, inferred.contents, strict=False))
        return inferred.outputs

    def _settle(self, node: ir.Node, inferred: Sequence[TypeAndShape]) -> None:
        for place, value in enumerate(node.outputs):
            found, believed = inferred[place] if place < len(inferred) else TypeAndShape(), self.believed(value)
            if self._conflict(value, found) and type_string(found.type) != type_string(believed.type or found.type):
                # Either could be the mistake, so the nodes after it rely on neither.
                TypeAndShape().apply(value)
                self.analysis.contents.pop(value, None)
                continue
            shape = believed.shape if found.shape is None else found.shape
            if shape and believed.shape and len(shape) == len(believed.shape):
                # A declared name is taken, but not a number: exporters leave those of their example behind.
                pairs = zip(shape, believed.shape, strict=True)
                shape = tuple(name if size is None and isinstance(name, Expr) else size for size, name in pairs)
            if shape != found.shape:
                self.analysis.trusted.add(value)
            self._with_symbols(TypeAndShape(found.type or believed.type, shape)).apply(value)

    def _with_symbols(self, typed: TypeAndShape) -> TypeAndShape:
        """With a new symbol for each unknown size of a tensor. The elements of a sequence may differ in theirs."""
        if not typed.shape or None not in typed.shape or not isinstance(typed.type, ir.TensorType):
            return typed
        return TypeAndShape(typed.type, tuple(self._new_symbol() if size is None else size for size in typed.shape))

    def _new_symbol(self) -> Expr:
        made = numbered_symbol(len(self.unnamed) + 1)
        self.unnamed.append(str(made))
        return made

    def _conflict(self, value: ir.Value, found: TypeAndShape) -> bool:
        declared = self.declared(value)
        if declared.type is None and declared.shape is None:
            return False
        kinds = type_string(declared.type), type_string(found.type)
        is_tensor = isinstance(found.type, ir.TensorType)
        if (None not in kinds and kinds[0] != kinds[1]) or (is_tensor and contradict(declared.shape, found.shape)):
            self.analysis.conflicts[value] = found
        return value in self.analysis.conflicts

    def _call(self, call: ir.Node, function: ir.Function) -> list[TypeAndShape]:
        if cause := call_misfit(call, function):
            self.analysis.note(call, "wrong-arity", cause)
            return []
        if (
            function in self.callers
            or len(self.callers) > DEEPEST_CALL
            or len(self.analysis.in_calls) > MOST_NODES_IN_CALLS
        ):
            return []
        self.called.add(function)
        pairs = zip(function.inputs, call.inputs, strict=False)
        arguments = [actual and self._argument(formal, actual) for formal, actual in pairs]
        nodes, results = copy_for_call(call, function, arguments=arguments)
        graph = ir.Graph([], [], nodes=nodes)
        self.analysis.in_calls.update(scopes.nodes(graph))
        outer = self.imports, self.callers
        self.imports, self.callers = function.opset_imports, (*self.callers, function)
        self.body(graph, [], is_conditional=False)
        self.imports, self.callers = outer
        for output, result in zip(call.outputs, results, strict=False):
            if result is not None and (known := self._contents(result)) is not None:
                self.analysis.contents[output] = known
        return [TypeAndShape.of(result) for result in results]

    def _contents(self, value: ir.Value) -> Array | None:
        if value in self.analysis.contents or value.dtype == ir.DataType.STRING:
            return self.analysis.contents.get(value)
        return self.analysis.array(value)

    def _argument(self, formal: ir.Value, actual: ir.Value) -> ir.Value:
        made = stand_in(actual, formal.name)
        if actual in self.analysis.contents:
            self.analysis.contents[made] = self.analysis.contents[actual]
        return made
