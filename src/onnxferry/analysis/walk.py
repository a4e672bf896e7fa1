"""Walks a model once, into every body and through every call of a function."""

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxferry.analysis.contents import contents_of, follow_contents
from onnxferry.analysis.control import CONTROL_FLOW, any_node
from onnxferry.analysis.forms import form_problems, type_problem, unknown_attributes
from onnxferry.analysis.nodes import infer_outputs
from onnxferry.analysis.onnx_inference import shapes_restored
from onnxferry.analysis.result import Analysis, TypeAndShape, contradict, type_string
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.collector import collector_paused
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.copying import Copier
from onnxferry.graph.schemas import STANDARD_OPS, standard_schema
from onnxferry.ops.inference import infer_node
from onnxferry.ops.registry import Registry

# Past these, a call's outputs count as unknown.
MOST_NODES_IN_CALLS, DEEPEST_CALL = 500_000, 60


def analyse(model: ir.Model, registry: Registry) -> Analysis:
    """Writes each value's type and shape onto it. The model may be faulty in any way.

    A declaration inside the model is believed only where nothing follows from the model's inputs.
    """
    walker = _Walker(model, registry)
    with collector_paused():
        walker.body(model.graph, [])
        for function in model.functions.values():
            if function not in walker.called:
                walker.imports, walker.callers = function.opset_imports, (function,)
                walker.body(function.graph, [])
    return walker.facts


@contextlib.contextmanager
def analysed(model: ir.Model, registry: Registry) -> Iterator[Analysis]:
    """For a rewrite: afterwards, values declare what they declared before."""
    with shapes_restored(model):
        facts = analyse(model, registry)
        yield facts
        for value, declared in facts.declared.items():
            if value.type is None:
                value.type = declared.type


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
    def __init__(self, model: ir.Model, registry: Registry) -> None:
        self._model, self._registry = model, registry
        self.facts, self.loops_around = Analysis(), 0
        self.imports: Mapping[str, int] = model.opset_imports
        self.called: set[ir.Function] = set()
        self.callers: tuple[ir.Function, ...] = ()

    def declared(self, value: ir.Value) -> TypeAndShape:
        if value not in self.facts.declared:
            self.facts.declared[value] = TypeAndShape.of(value)
        return self.facts.declared[value]

    def body(self, graph: ir.Graph, inputs: Sequence[TypeAndShape]) -> list[TypeAndShape]:
        """Inputs beyond those given have what they declare."""
        for place, value in enumerate(graph.inputs):
            declared = self.declared(value)
            (inputs[place] if place < len(inputs) else declared).apply(value)
        for value in graph.initializers.values():
            self._initializer(value)
        for node in in_order(graph):
            self.facts.opsets[node] = self.imports.get(node.domain)
            self._settle(node, self._infer(node))
        return [TypeAndShape.of(value) for value in graph.outputs]

    def forget_since(self, count: int) -> None:
        """Drops what was found at all but the first `count` nodes."""
        facts = self.facts
        while len(facts.opsets) > count:
            node, _ = facts.opsets.popitem()
            facts.problems.pop(node, None)
            facts.dead.pop(node, None)
            for value in node.outputs:
                facts.conflicts.pop(value, None)
                facts.contents.pop(value, None)

    def _initializer(self, value: ir.Value) -> None:
        if (tensor := value.const_value) is None:
            return
        real = TypeAndShape(ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()))
        if value.is_graph_input() and self._model.ir_version >= 4 and not self._conflict(value, real):
            return
        self._conflict(value, real)
        real.apply(value)

    def _infer(self, node: ir.Node) -> list[TypeAndShape]:
        function = self._model.functions.get(node.op_identifier())
        if function is not None and not self._is_standard(node):
            return self._call(node, function)
        opset = self.facts.opsets[node]
        if not self._is_standard(node):
            return [*any_node(self, node), *self._custom(node)]
        if opset is None or (schema := standard_schema(node.op_type, opset, node.domain)) is None or schema.deprecated:
            return any_node(self, node)
        unsound = list(form_problems(node, schema))
        if not unsound and (wrong := type_problem(node, schema)):
            unsound.append(wrong)
        for problem in [*unknown_attributes(node, schema), *unsound]:
            self.facts.note(node, *problem)
        walks = CONTROL_FLOW.get(node.op_type)
        if unsound or (any(scopes.bodies(node)) and not walks) or (walks and not any(scopes.bodies(node))):
            any_node(self, node)
            return (
                [] if unsound or walks else [TypeAndShape(TypeAndShape.of(node.inputs[0]).type)] if node.inputs else []
            )
        if walks and any(attribute.is_ref() for attribute in node.attributes.values()):
            return any_node(self, node)
        return walks(self, node) if walks else infer_outputs(node, schema, opset, self.facts)

    def _is_standard(self, node: ir.Node) -> bool:
        return (node.domain, node.op_type) in STANDARD_OPS

    def _settle(self, node: ir.Node, inferred: Sequence[TypeAndShape]) -> None:
        for place, value in enumerate(node.outputs):
            found, declared = inferred[place] if place < len(inferred) else TypeAndShape(), self.declared(value)
            if self._conflict(value, found) and type_string(found.type) != type_string(declared.type or found.type):
                # Either could be the mistake, so the nodes after it are held to neither.
                TypeAndShape().apply(value)
            else:
                TypeAndShape(found.type or declared.type, declared.shape if found.shape is None else found.shape).apply(
                    value
                )
        opset = self.facts.opsets[node]
        schema = None if opset is None else standard_schema(node.op_type, opset, node.domain)
        if schema is None or not inferred or node in self.facts.problems:
            return
        if all(typing.type for typing in inferred) and (wrong := type_problem(node, schema, outputs=True)):
            self.facts.note(node, *wrong)
        elif not node.domain and node.op_type != "Constant":
            follow_contents(node, self.facts)

    def _conflict(self, value: ir.Value, found: TypeAndShape) -> bool:
        declared = self.declared(value)
        kinds = type_string(declared.type), type_string(found.type)
        is_tensor = isinstance(found.type, ir.TensorType)
        if (None not in kinds and kinds[0] != kinds[1]) or (is_tensor and contradict(declared.shape, found.shape)):
            self.facts.conflicts[value] = found
        return value in self.facts.conflicts

    def _custom(self, node: ir.Node) -> list[TypeAndShape]:
        op = self._registry.lookup(node.domain, node.op_type, self.facts.opsets[node])
        try:
            infos = [] if op is None else infer_node(op, node)
        except OnnxferryError:
            # A runtime's own kernel may take a form that the definition does not.
            return []
        shapes = [None if info is None or info.shape is None else info.shape for info in infos]
        sizes = [s and tuple(d if d is None or isinstance(d, str) else int(d) for d in s) for s in shapes]
        return [
            TypeAndShape(ir.TensorType(info.dtype), None if shape is None else tuple(shape))
            if info and info.dtype
            else TypeAndShape()
            for info, shape in zip(infos, sizes, strict=True)
        ]

    def _call(self, call: ir.Node, function: ir.Function) -> list[TypeAndShape]:
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            counts = f"{len(function.inputs)} inputs and {len(function.outputs)} outputs"
            self.facts.note(call, "wrong-arity", f"the function {function.name} has only {counts}.")
            return []
        if (
            function in self.callers
            or len(self.callers) > DEEPEST_CALL
            or len(self.facts.origins) > MOST_NODES_IN_CALLS
        ):
            return []
        self.called.add(function)
        actuals = [*call.inputs, *[None] * len(function.inputs)]
        arguments = {
            formal: actual and self._argument(formal, actual)
            for formal, actual in zip(function.inputs, actuals, strict=False)
        }
        defaults = {name: default for name, default in function.attributes.items() if default.value is not None}
        copier = Copier(arguments, None, {**defaults, **call.attributes})
        graph = ir.Graph([], [], nodes=copier.nodes(function))
        for made, source in zip(scopes.nodes(graph), scopes.nodes(function), strict=False):
            self.facts.origins[made] = source, call
        outer = self.imports, self.callers
        self.imports, self.callers = function.opset_imports, (*self.callers, function)
        self.body(graph, [])
        self.imports, self.callers = outer
        results = [copier.value(value) for value in function.outputs]
        for output, result in zip(call.outputs, results, strict=False):
            if (known := contents_of(result, self.facts)) is not None:
                self.facts.contents[output] = known
        return [TypeAndShape.of(result) for result in results]

    def _argument(self, formal: ir.Value, actual: ir.Value) -> ir.Value:
        made = ir.Value(name=formal.name, const_value=constant_tensor(actual))
        TypeAndShape.of(actual).apply(made)
        if actual in self.facts.contents:
            self.facts.contents[made] = self.facts.contents[actual]
        return made
