"""Walks a graph once, and gives each value what is known of it. A refused node does not end the walk."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from onnxferry import progress
from onnxferry.analysis.nodes import Inferred
from onnxferry.analysis.symbolic import Expr
from onnxferry.analysis.walk import analyse
from onnxferry.converter_table import undefined
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.cutting import needed_nodes
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.lbann.from_onnx import evaluation, numbering
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.inputs import ModelInputs
from onnxferry.lbann.from_onnx.net import InexpressibleError, MixedSamplesError, Net, Step, plain_name
from onnxferry.lbann.from_onnx.originals.groups import Group, find_groups
from onnxferry.lbann.from_onnx.originals.restore import Restorer
from onnxferry.lbann.from_onnx.precision import PrecisionLog
from onnxferry.lbann.from_onnx.registry import converters, why_missing
from onnxferry.lbann.from_onnx.values import Batch, Const, Flow, Known, NodeInput, Sizes, Unknown

_WHICH_BATCH = 'The batch is taken to be an input\'s first axis, unless another has "batch" in its name.'


class NetTranslation:
    def __init__(self, model: ir.Model, net: Net, inputs: ModelInputs) -> None:
        self.net = net
        # Why each refused node was.
        self.faults: dict[ir.Node, Diagnostic] = {}
        self.precision = PrecisionLog()
        self.has_unknown_inputs = bool(inputs.problems)
        self._model, self._is_inferred, self._sizes = model, False, inputs.sizes
        self._values = dict(inputs.values)
        self._context = NodeContext(net, inputs.batch_size, model.opset_imports.get("", 0))
        doubles = all(x.dtype == ir.DataType.DOUBLE for x in inputs.values.values())
        self._restorer = Restorer(net, self.value, inputs.batch_size, doubles=doubles)
        nodes = needed_nodes(model.graph)
        groups = find_groups(nodes)
        with progress.task("Converting nodes", len(nodes)) as advance:
            for node in nodes:
                if (group := groups.get(node)) is None:
                    self._convert(node)
                elif node is group.trigger:
                    self._convert_group(group)
                advance(1)

    @property
    def computed_types(self) -> set[ir.DataType]:
        """The ONNX types that LBANN's default type stands in for."""
        return {x.dtype for x in self._values.values() if isinstance(x, Flow) and not x.sample.step.datatype}

    def value(self, value: ir.Value) -> NodeInput:
        if value not in self._values:
            tensor = value.const_value if value.is_initializer() else None
            if tensor is None:
                raise undefined(value)
            self._values[value] = Const(tensor, value)
        return self._values[value]

    def _convert_group(self, group: Group) -> None:
        """The nodes of one LBANN layer become that layer again, or else at least keep its name."""
        self.net.prefix = plain_name(group.name)
        if restored := self._restorer.restore(group):
            self._values.update(restored)
            self.precision.add_layer(group.main, [self.value(x) for x in group.sources], list(restored.values()))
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
        except (OnnxferryError, ValueError, IndexError, ArithmeticError) as error:
            # Inference lets many a malformed node pass, and NumPy is then the first to object.
            unfit = f"its attributes and operands do not fit each other ({str(error)[:100]})."
            fix = _WHICH_BATCH if isinstance(error, MixedSamplesError) else ""
            self.faults[node] = Diagnostic(node, str(error) if isinstance(error, OnnxferryError) else unfit, fix=fix)
            results = [
                self._stand_in(each) for each in (self._declared_types(node) if any(scopes.bodies(node)) else types)
            ]
        self._bind(node, results)
        if step := _main_step(results, self.net.steps[first:]):
            step.name = self.net.prefix

    def _bind(self, node: ir.Node, results: Sequence[NodeInput]) -> None:
        for place, value in enumerate(node.outputs):
            self._values[value] = results[place] if place < len(results) else Unknown()

    def _results(self, node: ir.Node, types: list[Unknown]) -> Sequence[NodeInput]:
        """`types` is filled as soon as they are known, so that it has them after a refusal too."""
        c, op_type = self._context, node.op_type
        if node.domain:
            raise InexpressibleError(why_missing(op_type))
        if op_type == "Constant":
            if (tensor := constant_tensor(node.outputs[0])) is None:
                raise InexpressibleError("only a dense constant can be converted.")
            return [Const(tensor, node.outputs[0])]
        if op_type == "If":
            return self._branch(node)
        operands = [None if value is None or not value.name else self.value(value) for value in node.inputs]
        declared, is_typed = converters().get(("", op_type)), all(x is None or x.shape is not None for x in operands)
        if any(scopes.bodies(node)):
            raise InexpressibleError(why_missing(op_type))
        inferred = evaluation.infer(node, operands, c.opset) if is_typed else Inferred()
        types += evaluation.types_of(inferred)
        known = [x for x in operands if not isinstance(x, Unknown)]
        if len(known) < len(operands):
            if declared is None:
                raise InexpressibleError(why_missing(op_type))
            return [self._stand_in(kind) for kind in types]
        results = self._converted(node, known, inferred, types)
        if demands := [constraint for constraint in inferred.constraints if not constraint.assumed]:
            raise InexpressibleError(f"it does not hold for every batch size: {demands[0]}.")
        return results

    def _converted(
        self, node: ir.Node, known: Sequence[Known | None], inferred: Inferred, types: list[Unknown]
    ) -> Sequence[NodeInput]:
        c, op_type, declared = self._context, node.op_type, converters().get(("", node.op_type))
        static = [x for x in known if not isinstance(x, Flow)]
        may_fold = len(static) == len(known) and (declared is None or declared.folds)
        if may_fold and (results := evaluation.folded(node, static, c.opset, inferred)):
            return results
        if declared is None or declared.convert is None:
            raise InexpressibleError(why_missing(op_type))
        for place, x in enumerate(known):
            if isinstance(x, Sizes) and not (place in declared.shapes and (x.is_a_shape or not declared.folds)):
                raise InexpressibleError("it computes with the batch size, which one sample does not know.")
        c.begin(node, known, types, inferred)
        converted = declared.convert(c)
        converted = numbering.follow(c, converted if isinstance(converted, Sequence) else [converted])
        self.precision.add(node, known, converted)
        return converted

    def _branch(self, node: ir.Node) -> list[NodeInput]:
        condition = self.value(node.inputs[0]) if node.inputs and node.inputs[0] else None
        if isinstance(condition, Unknown):
            return []
        if not isinstance(condition, Const) or condition.tensor.size != 1:
            raise InexpressibleError("LBANN has no branches, and the condition is not a constant.")
        label = "then_branch" if condition.array().item() else "else_branch"
        if (body := dict(scopes.bodies(node)).get(label)) is None:
            raise InexpressibleError(f"it has no {label}.")
        for inner in needed_nodes(body):
            self._convert(inner)
        return [self.value(value) for value in body.outputs]

    def _declared_types(self, node: ir.Node) -> list[Unknown]:
        """Those of a node with bodies, as far as the model tells. A loop usually keeps the types that it carries."""
        if not self._is_inferred:
            analyse(self._model, trust_declarations=True)
            self._is_inferred = True
        carried = [self._values.get(value) if value else None for value in node.inputs[2:]]
        types = []
        for value, start in zip(node.outputs, itertools.chain(carried, itertools.repeat(None)), strict=False):
            sizes = [size if isinstance(size, int) else self._sizes.get(size.value or "") for size in value.shape or ()]
            if value.shape is not None and None not in sizes:
                types.append(Unknown(tuple(size or 0 for size in sizes), value.dtype))
            else:
                types.append(Unknown(start.shape, start.dtype) if start and node.op_type == "Loop" else Unknown())
        return types

    def _stand_in(self, kind: Unknown) -> NodeInput:
        """Something of a refused node's type, so that the faults of later nodes show in the same run."""
        shape, dtype, size = kind.shape, kind.dtype, self._context.batch_size
        if not shape or dtype is None or not dtype.is_floating_point() or 0 in shape:
            return kind
        if size != 1 and (shape[0] != size or any(isinstance(other, Expr) for other in shape[1:])):
            return kind
        batch = None if size == 1 else Batch(0)
        try:
            return Flow(self.net.filled(0, self._context.dims(batch, shape)), shape, dtype, batch)
        except InexpressibleError:
            return kind


def _main_step(results: Sequence[NodeInput], made: list[Step]) -> Step | None:
    """The layer that gets the node's name."""
    steps = (y.sample.step for y in results if isinstance(y, Flow))
    return next((step for step in steps if step in made), None)
