"""Copies of the two models that differ from them only as far as a fair comparison needs."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.copying import copy_model
from onnxferry.graph.cutting import upstream
from onnxferry.graph.editing import detach
from onnxferry.graph.functions import inline_functions
from onnxferry.ops.lowering import rounds_input
from onnxferry.ops.ort_kernels import is_known
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.runtime.remote import Side

#: In the `meta` of an If whose else branch suits all inputs, and whose then branch is only faster.
FAST_PATH = "onnxferry.fast_path"


def comparable(before: Side, after: Side, notes: list[str]) -> tuple[Side, Side]:
    """Sides that compute what their models mean, each in its own way."""
    earlier = set(before.source.functions) if isinstance(before.source, ir.Model) else set()
    if isinstance(before.source, ir.Model) and any(map(rounds_input, scopes.nodes(before.source))):
        notes.append("The original ran without accuracy_level, which lets ONNX Runtime round its inputs.")

    @functools.cache
    def changed(model: ir.Model) -> ir.Model:
        # ONNX Runtime would run its own kernel in place of such a function, as it does for the original.
        calls = (node for node in scopes.nodes(model) if node.op_identifier() in model.functions)
        shadowed = {node.op_identifier() for node in calls if is_known(node)} - earlier
        if not shadowed and not any(map(rounds_input, scopes.nodes(model))):
            return model
        model = copy_model(model)
        held = {node for key in shadowed for node in model.functions[key]}
        inline_functions(model, held.__contains__)
        for node in filter(rounds_input, scopes.nodes(model)):
            del node.attributes["accuracy_level"]
        return model

    return before.with_models(changed), after.with_models(changed)


def with_outputs(analysed: AnalysedModel, names: Sequence[str]) -> ir.Model:
    """With these values of its main graph in place of its outputs."""
    model = analysed.runnable_copy()
    values = {value.name: value for value in scopes.defined(model.graph)}
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in names if name in values)
    needed, _ = upstream(model.graph.outputs)
    model.graph.remove(unused := [node for node in model.graph if node not in needed])
    detach(unused)
    return model


def without_fast_paths(analysed: AnalysedModel) -> ir.Model:
    model = analysed.runnable_copy()
    for node in [node for node in scopes.nodes(model) if FAST_PATH in node.meta]:
        assert node.graph is not None
        never = ir.node("Xor", [node.inputs[0]] * 2)
        never.outputs[0].name = f"{node.outputs[0].name}.never"
        node.graph.insert_before(node, never)
        node.replace_input_with(0, never.outputs[0])
    return model


def forget_adapted_ends(result: AnalysedModel, side: Side) -> None:
    """Inputs and outputs that a side adapts may have kept their names and changed their meanings."""
    graph = result.model.graph
    for value in [*(graph.inputs if side.own_inputs else ()), *(graph.outputs if side.usual_outputs else ())]:
        result.values.pop(str(value.name), None)
