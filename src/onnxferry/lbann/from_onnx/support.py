"""Prepares and translates a model, and tells what LBANN cannot express. The converter and `check` both start here."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.collector import collector_paused
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import sort_nodes
from onnxferry.graph.functions import inline_functions
from onnxferry.lbann.from_onnx.inputs import Inputs, read_inputs
from onnxferry.lbann.from_onnx.net import Net, UnsupportedError
from onnxferry.lbann.from_onnx.originals.groups import marks_to_metadata
from onnxferry.lbann.from_onnx.translate import Translation
from onnxferry.lbann.from_onnx.values import Const, Flow, Sizes
from onnxferry.lbann.model.network import Device
from onnxferry.lbann.to_onnx import marks
from onnxferry.ops.lowering import lower_ops
from onnxferry.ops.registry import Registry
from onnxferry.opsets.raising import raise_opset

# From here on Softmax works along one axis, and bounds, pads and scales are inputs.
_OLDEST_OPSET = 13
# The place of a node in the model as it was given. Inlining and lowering hand metadata on.
_ORIGIN = "onnxferry.origin"

Fault = tuple[ir.Node | None, str]


@dataclass(frozen=True)
class Translated:
    net: Net
    inputs: Inputs
    outputs: dict[ir.Value, Flow]
    # The nodes are those of the model as it was given.
    faults: list[Fault]
    computed_types: Collection[ir.DataType] = ()


def unsupported(model: ir.Model, registry: Registry) -> list[Fault]:
    """Every reason for which `to-lbann` refuses the model: each with its node, or None. The model is left unchanged."""
    with collector_paused():
        return translate(model, registry, None, {}, keep_fields=True).faults


def translate(
    given: ir.Model, registry: Registry, device: Device | None, sizes: Mapping[str, int], *, keep_fields: bool
) -> Translated:
    model, origins = copy_model(given), list(scopes.nodes(given))
    for place, node in enumerate(scopes.nodes(model)):
        node.metadata_props[_ORIGIN] = str(place)
        # Protobuf hands over a name that is not UTF-8 as bytes.
        node.name = node.name and str(node.name)
    # Layers that a GPU computed differently, or that only a GPU has, need one again.
    net = Net(device or ("gpu" if model.metadata_props.get(marks.DEVICE) == "gpu" else None))
    try:
        marks_to_metadata(model)
        refused = lower_ops(model, registry, strict=False).refused
        inline_functions(model)
        sort_nodes(model)
        raise_opset(model, _OLDEST_OPSET)
    except OnnxferryError as error:
        return Translated(net, Inputs(), {}, [(None, str(error))])
    inputs = read_inputs(net, model, sizes, keep_fields=keep_fields)
    translation = Translation(model, net, inputs)
    reasons = {refusal.node: refusal.reason for refusal in refused if refusal.reason and not refusal.uninformed}
    by_node: dict[object, Fault] = {}
    for node, reason in translation.faults.items():
        origin = origins[int(node.metadata_props[_ORIGIN])] if _ORIGIN in node.metadata_props else None
        by_node.setdefault(origin or node, (origin, reasons.get(node, reason)))
    outputs, problems = _outputs(model.graph, translation)
    faults: list[Fault] = [(None, text) for text in inputs.problems + problems]
    return Translated(net, inputs, outputs, faults + list(by_node.values()), translation.computed_types)


def _outputs(graph: ir.Graph, translation: Translation) -> tuple[dict[ir.Value, Flow], list[str]]:
    outputs, problems = {}, [] if graph.outputs else ["the model has no outputs."]
    for value in graph.outputs:
        try:
            y = translation.value(value)
        except UnsupportedError:
            problems.append(f"output {value.name!r}: nothing defines it.")
            continue
        if isinstance(y, Flow):
            outputs[value] = y
        elif isinstance(y, Const | Sizes):
            problems.append(f"output {value.name!r}: it belongs to no sample, and LBANN computes for samples alone.")
        elif not translation.faults and not translation.has_unknown_inputs:
            problems.append(f"output {value.name!r}: its node does not compute it.")
    return outputs, problems
