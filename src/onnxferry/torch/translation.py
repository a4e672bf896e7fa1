"""Turns a model's graph into a flat program, node by node."""

from collections import Counter
from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnxferry.analysis.types import Shape, dims, without_symbols
from onnxferry.analysis.walk import analyse
from onnxferry.converter_table import OLDEST_OPSET, refuse_unknown_choices, undefined, why_not_converted
from onnxferry.errors import UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.control_flow import loop_heads
from onnxferry.graph.diagnostics import UNKNOWN_INPUT, Diagnostic, root_causes
from onnxferry.graph.op_families import is_sign_blind
from onnxferry.graph.schemas import opset_of, standard_schema, stated_attributes
from onnxferry.ops.registry import Registry
from onnxferry.prepare import prepare
from onnxferry.torch.builder import ProgramBuilder, check_type, dtype_code
from onnxferry.torch.call import TorchCall, UnknownFormError
from onnxferry.torch.dtypes import STORAGE_ONLY, T
from onnxferry.torch.names import Path, exported_classes, nest_layers, scope_of, snake_case
from onnxferry.torch.patterns import OpStep, step_for
from onnxferry.torch.program import Program, remove_unused
from onnxferry.torch.registry import converters
from onnxferry.torch.roles import roles
from onnxferry.torch.sharing import share_weights
from onnxferry.torch.sizes import without_tensors
from onnxferry.torch.values import ConstantTensor, Held


class ProgramTranslation:
    """The `program` for a model, which is of use only if there are no `refusals`.

    An input with a default becomes a weight, unless it is `overridden`.
    """

    def __init__(self, model: ir.Model, registry: Registry, overridden: Collection[str] = ()) -> None:
        self._prepared = prepare(
            model, registry, least_opset=OLDEST_OPSET, accepts=_has_converter, overridden=overridden
        )
        self.model = self._prepared.model
        self.opset = opset_of(self.model) or OLDEST_OPSET
        share_weights(self.model)
        nest_layers(self.model.graph)
        named = analyse(self.model, registry)
        self.builder = ProgramBuilder(_take_named_shapes(self.model), named.contents)
        self.analysis = self._prepared.analysis
        self.analysis.declared = named.declared
        self.builder.roles = roles(self.model, self.analysis)
        #: The values that an output depends on.
        self.needed: set[ir.Value] = set()
        #: How many steps each of the exporter's modules has.
        self.steps_in: Counter[Path] = Counter()
        self._held: dict[ir.Value, Held] = {}
        self._faults: list[Diagnostic] = []
        self.program = self._translate()
        self.refusals = self._prepared.in_original(root_causes(self._faults))

    def held(self, value: ir.Value) -> Held:
        if value not in self._held:
            if (tensor := constant_tensor(value)) is None:
                raise undefined(value)
            self._held[value] = ConstantTensor.of_value(value, tensor)
        return self._held[value]

    def held_weights(self) -> dict[str, str]:
        """The code that reads each initializer that the model holds."""
        return {held.name: held.code for held in self._held.values() if isinstance(held, ConstantTensor) and held.code}

    def body(self, graph: ir.Graph, inputs: Sequence[Held]) -> list[Held]:
        """Adds the statements of a graph to the current block, and returns its outputs."""
        self._held.update(zip(graph.inputs, inputs, strict=True))
        outer = self.builder.scope
        for step, scope in self._steps(graph, outer):
            self.builder.scope = scope
            try:
                self._convert(step)
            except UnsupportedError as error:
                code = UNKNOWN_INPUT if isinstance(error, UnknownFormError) else ""
                self._refuse(step.node, Diagnostic(step.node, str(error), code))
        self.builder.scope = outer
        return [self.held(value) for value in graph.outputs]

    def _translate(self) -> Program:
        b, graph = self.builder, self.model.graph
        b.program.inputs = [b.variable(value) for value in graph.inputs]
        try:
            results = [b.let(b.tensor(held)) for held in self.body(graph, b.program.inputs)]
            for value in [] if self._faults else [*graph.inputs, *graph.outputs]:
                check_type(value)
        except UnsupportedError as error:
            self._faults.append(Diagnostic(None, str(error)))
            return b.program
        for name, value in zip([*results, *b.program.inputs], [*graph.outputs, *graph.inputs], strict=True):
            if name in b.program.variables:
                b.program.variables[name].name = snake_case(value.name, "input" if value in graph.inputs else "output")
        b.program.results = results
        b.pin("return", [], ", ".join(results) or "()")
        remove_unused(b.program.body, set())
        return b.program

    def _steps(self, graph: ir.Graph, outer: Path) -> list[tuple[OpStep, Path]]:
        """What the outputs need, each with its module. A node that names none joins the first that reads it."""
        self.needed.update(graph.outputs)
        steps, readers_scope = [], dict[ir.Value, Path]()
        for node in reversed(graph):
            if self.needed.isdisjoint(node.outputs) or constant_tensor(node.outputs[0]) is not None:
                continue
            step, scope = step_for(node, self.analysis), scope_of(node)
            if scope is None:
                scope = next((readers_scope[value] for value in node.outputs if value in readers_scope), outer)
            captured = [value for _, body in scopes.bodies(node) for value in scopes.captured(body)]
            for value in filter(None, [*step.inputs, *captured]):
                self.needed.add(value)
                readers_scope[value] = scope
            if scope not in self.steps_in:
                self.builder.program.class_names.update(exported_classes(node))
            self.steps_in[scope] += 1
            steps.append((step, scope))
        return steps[::-1]

    def _refuse(self, node: ir.Node, fault: Diagnostic) -> None:
        self._faults.append(fault)
        self._held.update((value, self.builder.variable(value)) for value in node.outputs)

    def _convert(self, step: OpStep) -> None:
        node, b = step.node, self.builder
        if fault := self._prepared.fault(node):
            return self._refuse(node, fault)
        opset = self.model.opset_imports.get(node.domain, 0)
        # Several nodes may stand for an op of a later opset.
        schema = standard_schema(step.op_type, opset, node.domain) or standard_schema(node.op_type, opset, node.domain)
        converter = converters().get((node.domain, step.op_type))
        cause = why_not_converted(schema, converter is not None and converter.accepts(node))
        if cause or schema is None or converter is None:
            raise UnsupportedError(cause)
        refuse_unknown_choices(step.op_type, stated_attributes(node) | step.attributes)
        values = [value for value in [*step.inputs, *node.outputs] if value is not None]
        for value in values:
            check_type(value)
        n = TorchCall(self, step, schema)
        if (results := without_tensors(n)) is None:
            if not converter.takes_any_type:
                n.widened = {value.dtype: T.INT64 for value in values if value.dtype in STORAGE_ONLY}
            if converter.is_precise:
                n.widened |= {value.dtype: T.FLOAT for value in values if value.dtype in (T.FLOAT16, T.BFLOAT16)}
            if T.UINT64 in n.widened and not (converter.takes_uint64 or is_sign_blind(node)):
                raise UnsupportedError("PyTorch cannot compute it in uint64.")
            result = converter.convert(n)
            results = list(result) if isinstance(result, tuple | list) else [result]
        for value, held in zip(node.outputs, results, strict=False):
            if isinstance(held, str):
                if value.dtype in n.widened:
                    held = f"({held}).to({dtype_code(value.dtype)})"
                if (held := b.let(held, snake_case(step.op_type))) in b.program.variables:
                    b.describe(held, value)
            self._held[value] = held
        if missing := [value for value in node.outputs[len(results) :] if value in self.needed]:
            raise UnsupportedError(f"its output {missing[0].name!r} is not converted.")
        return None


def _has_converter(node: ir.Node) -> bool:
    converter = converters().get((node.domain, node.op_type))
    return converter is not None and converter.accepts(node)


def _take_named_shapes(model: ir.Model) -> dict[ir.Value, Shape | None]:
    """Each value's shape in the model's names for sizes, which are then taken off the inputs.

    Exporters give one name to sizes that differ, and runtimes let that pass. So no code may count on the names.
    """
    shapes = {value: dims(value) for value in scopes.values(model)}
    declared = {*model.graph.inputs, *loop_heads(model)}
    for value, shape in shapes.items():
        if value in declared:
            value.shape = None if shape is None else ir.Shape(without_symbols(shape))
        elif not value.is_initializer():
            value.shape = None
    return shapes
