"""Walks a graph once, and gives each value what is known of it. A refused node does not end the walk."""

import math
from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from onnxferry import progress
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.copying import Copier
from onnxferry.graph.opsets import STANDARD_OPS, standard_schema
from onnxferry.lbann.from_onnx import evaluation
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.inputs import Inputs
from onnxferry.lbann.from_onnx.moves import with_size
from onnxferry.lbann.from_onnx.net import Net, Step, UnsupportedError, plain_name
from onnxferry.lbann.from_onnx.ops import CONVERTERS
from onnxferry.lbann.from_onnx.originals.groups import Group, find_groups
from onnxferry.lbann.from_onnx.originals.restore import Restorer
from onnxferry.lbann.from_onnx.registry import why_missing
from onnxferry.lbann.from_onnx.values import ANY_BATCH, Batch, Const, Flow, Known, Operand, Sizes, Unknown

_RANDOM = frozenset({"Bernoulli", "Multinomial"})


class Translation:
    def __init__(self, model: ir.Model, net: Net, inputs: Inputs) -> None:
        self.net = net
        # Why each refused node was.
        self.faults: dict[ir.Node, str] = {}
        self.has_unknown_inputs = bool(inputs.problems)
        self._values = dict(inputs.values)
        self._context = NodeContext(net, inputs.batch_size, model.opset_imports.get("", 0))
        self._restorer = Restorer(net, self.value, inputs.batch_size)
        nodes = _needed(model.graph)
        groups = find_groups(nodes)
        with progress.task("Converting nodes", len(nodes)) as advance:
            for node in nodes:
                if (group := groups.get(node)) is None:
                    self._convert(node)
                elif node is group.trigger:
                    self._convert_group(group)
                advance(1)

    def value(self, value: ir.Value) -> Operand:
        if value not in self._values:
            tensor = value.const_value if value.is_initializer() else None
            if tensor is None:
                raise UnsupportedError(f"it reads {value.name!r}, which nothing defines.")
            self._values[value] = Const(tensor, str(value.name), stored=True)
        return self._values[value]

    def _convert_group(self, group: Group) -> None:
        """The nodes of one LBANN layer become that layer again, or else at least keep its name."""
        self.net.prefix = plain_name(group.name)
        if restored := self._restorer.restore(group):
            self._values.update(restored)
            return
        first = len(self.net.steps)
        for node in group.nodes:
            self._convert(node)
        if len(group.outputs) == 1 and isinstance(y := self._values[group.outputs[0]], Flow):
            self._values[group.outputs[0]] = self._restorer.rename(group, y, self.net.steps[first:])

    def _convert(self, node: ir.Node) -> None:
        self.net.prefix = plain_name(node.name or "") or node.op_type.lower()
        first, types = len(self.net.steps), list[Unknown]()
        try:
            results = self._results(node, types)
        except OnnxferryError as error:
            self.faults[node] = str(error)
            results = [self._stand_in(kind) for kind in types]
        self._bind(node, results)
        if step := _main_step(results, self.net.steps[first:]):
            step.name = self.net.prefix

    def _bind(self, node: ir.Node, results: Sequence[Operand]) -> None:
        for place, value in enumerate(node.outputs):
            self._values[value] = results[place] if place < len(results) else Unknown()

    def _results(self, node: ir.Node, types: list[Unknown]) -> Sequence[Operand]:
        """`types` is filled as soon as they are known, so that it has them after a refusal too."""
        c, op_type = self._context, node.op_type
        if (node.domain, op_type) not in STANDARD_OPS:
            raise UnsupportedError("the op has no definition. Define it in a file, and pass that with --ops FILE.py.")
        if op_type == "Constant":
            if (tensor := constant_tensor(node.outputs[0])) is None:
                raise UnsupportedError("only a dense constant can be converted.")
            return [Const(tensor)]
        if op_type == "If":
            return self._branch(node)
        operands = [None if value is None or not value.name else self.value(value) for value in node.inputs]
        declared, is_typed = CONVERTERS.get(op_type), all(x is None or x.shape is not None for x in operands)
        if node.domain or any(scopes.bodies(node)):
            raise UnsupportedError(why_missing(op_type))
        types += evaluation.result_types(node, operands, c.opset) if is_typed else []
        known = [x for x in operands if not isinstance(x, Unknown)]
        if len(known) < len(operands):
            if declared is None and any(isinstance(x, Flow) for x in known):
                raise UnsupportedError(why_missing(op_type))
            return [self._stand_in(kind) for kind in types]
        static = [x for x in known if not isinstance(x, Flow)]
        if len(static) == len(known) and (declared is None or declared.folds) and self._can_fold(node, types):
            return evaluation.fold(node, static, c.opset)
        if declared is None:
            raise UnsupportedError(why_missing(op_type))
        for place, x in enumerate(known):
            if isinstance(x, Sizes) and not (place in declared.shapes and (x.is_a_shape or not declared.folds)):
                raise UnsupportedError("it computes with the batch size, which one sample does not know.")
        if declared.convert is None:
            return self._by_definition(node, known)
        c.begin(node, known, types)
        converted = declared.convert(c)
        return converted if isinstance(converted, Sequence) else [converted]

    def _can_fold(self, node: ir.Node, types: list[Unknown]) -> bool:
        shapes = [kind.shape for kind in types if kind.shape is not None]
        if node.op_type in _RANDOM or any(size and size % ANY_BATCH == 0 for shape in shapes for size in shape):
            return False
        if any(math.prod(shape) > evaluation.MAX_FOLDED_ENTRIES for shape in shapes):
            raise UnsupportedError(f"it makes a constant of more than {evaluation.MAX_FOLDED_ENTRIES:,} entries.")
        return True

    def _branch(self, node: ir.Node) -> list[Operand]:
        condition = self.value(node.inputs[0]) if node.inputs and node.inputs[0] else None
        if isinstance(condition, Unknown):
            return []
        if not isinstance(condition, Const) or condition.tensor.size != 1:
            raise UnsupportedError("LBANN has no branches, and the condition is not a constant.")
        label = "then_branch" if condition.array().item() else "else_branch"
        if (body := dict(scopes.bodies(node)).get(label)) is None:
            raise UnsupportedError(f"it has no {label}.")
        for inner in _needed(body):
            self._convert(inner)
        return [self.value(value) for value in body.outputs]

    def _by_definition(self, node: ir.Node, operands: Sequence[Known | None]) -> list[Operand]:
        """Converts the nodes by which the ONNX standard defines the op."""
        function = _definition(node, operands, self._context.opset)
        given = [*node.inputs, *[None] * len(function.inputs)]
        schema = standard_schema(node.op_type, self._context.opset)
        assert schema is not None
        defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
        arguments = {each.name: ir.serde.deserialize_attribute(each) for each in defaults} | dict(node.attributes)
        copier = Copier(dict(zip(function.inputs, given, strict=False)), arguments=arguments)
        nodes = copier.nodes(function)
        outputs = [value for value in map(copier.value, function.outputs) if value]
        for inner in _leading_to(nodes, outputs):
            self._bind(inner, self._results(inner, []))
        results = iter(outputs)
        return [self.value(next(results)) if value.name else Unknown() for value in node.outputs]

    def _stand_in(self, kind: Unknown) -> Operand:
        """Something of a refused node's type, so that the faults of later nodes show in the same run."""
        shape, dtype, size = kind.shape, kind.dtype, self._context.batch_size
        if not shape or dtype is None or not dtype.is_floating_point() or 0 in shape:
            return kind
        if size != 1 and (shape[0] != size or any(other % ANY_BATCH == 0 for other in shape[1:])):
            return kind
        dims = shape if size == 1 else with_size(shape, 0, 1)
        try:
            return Flow(self.net.filled(0, dims), shape, dtype, None if size == 1 else Batch(0))
        except UnsupportedError:
            return kind


def _definition(node: ir.Node, operands: Sequence[Known | None], opset: int) -> ir.Function:
    schema = standard_schema(node.op_type, opset)
    assert schema is not None
    if versions := [version for version in schema.function_opset_versions if version <= opset]:  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    elif versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:  # type: ignore[attr-defined]
        kinds = [onnx.helper.make_tensor_type_proto(int(x.dtype), x.shape) if x else onnx.TypeProto() for x in operands]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions), ir.serde.serialize_node(node).SerializeToString(), [k.SerializeToString() for k in kinds]
        )
    else:
        body = b""
    if not body:
        raise UnsupportedError(f"onnx has no definition of this form of it in opset {opset}.")
    function = onnx.FunctionProto.FromString(body)
    # It lists every output that the op can have, and computes only those that the node asks for.
    wanted = [name for name, value in zip(function.output, node.outputs, strict=False) if value.name]
    function.output[:] = wanted
    return ir.serde.deserialize_function(function)


def _needed(graph: ir.Graph) -> list[ir.Node]:
    return _leading_to(list(graph), graph.outputs)


def _leading_to(nodes: Sequence[ir.Node], outputs: Iterable[ir.Value]) -> list[ir.Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(scopes.reads(node))
    return kept[::-1]


def _main_step(results: Sequence[Operand], made: list[Step]) -> Step | None:
    """The layer that gets the node's name."""
    steps = (y.sample.step for y in results if isinstance(y, Flow))
    return next((step for step in steps if step in made), None)
