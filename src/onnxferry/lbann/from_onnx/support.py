"""Prepares and translates a model, and tells what LBANN cannot express. The converter and `check` both start here."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph.collector import collector_paused
from onnxferry.graph.diagnostics import Diagnostic, root_causes
from onnxferry.graph.origins import Origin
from onnxferry.lbann.from_onnx.inputs import ModelInputs, read_inputs
from onnxferry.lbann.from_onnx.net import InexpressibleError, Net
from onnxferry.lbann.from_onnx.originals.groups import marks_to_metadata
from onnxferry.lbann.from_onnx.translate import NetTranslation
from onnxferry.lbann.from_onnx.values import Const, Flow, Sizes
from onnxferry.lbann.model.network import Device
from onnxferry.lbann.to_onnx import marks
from onnxferry.ops.registry import Registry
from onnxferry.prepare import is_standard, prepare

# From here on Softmax works along one axis, and bounds, pads and scales are inputs.
_OLDEST_OPSET = 13


@dataclass(frozen=True)
class Translated:
    net: Net
    inputs: ModelInputs
    outputs: dict[ir.Value, Flow]
    # The nodes are those of the original model.
    faults: list[Diagnostic]
    computed_types: Collection[ir.DataType] = ()


def unsupported(model: ir.Model, registry: Registry) -> list[Diagnostic]:
    """Every reason for which `to-lbann` refuses the model, which is left unchanged."""
    with collector_paused():
        return translate(model, registry, None, {}, keep_fields=True).faults


def translate(
    given: ir.Model, registry: Registry, device: Device | None, sizes: Mapping[str, int], *, keep_fields: bool
) -> Translated:
    # Layers that a GPU computed differently, or that only a GPU has, need one again.
    net = Net(device or ("gpu" if given.metadata_props.get(marks.DEVICE) == "gpu" else None))
    try:
        prepared = prepare(given, registry, least_opset=_OLDEST_OPSET)
    except OnnxferryError as error:
        return Translated(net, ModelInputs(), {}, [Diagnostic(None, str(error))])
    model = prepared.model
    marks_to_metadata(model)
    inputs = read_inputs(net, model, sizes, keep_fields=keep_fields)
    # A node that could not be raised would be read with another meaning than it has.
    faults = [item for node, item in prepared.refused.items() if is_standard(node)]
    if faults:
        return Translated(net, inputs, {}, prepared.in_original(faults))
    translation = NetTranslation(model, net, inputs)
    by_origin: dict[Origin, Diagnostic] = {}
    for node, reason in translation.faults.items():
        by_origin.setdefault(prepared.origin(node), prepared.refused.get(node) or Diagnostic(node, reason))
    outputs, problems = _outputs(model.graph, translation)
    faults = [Diagnostic(None, text) for text in inputs.problems + problems] + root_causes(list(by_origin.values()))
    return Translated(net, inputs, outputs, prepared.in_original(faults), translation.computed_types)


def _outputs(graph: ir.Graph, translation: NetTranslation) -> tuple[dict[ir.Value, Flow], list[str]]:
    outputs, problems = {}, [] if graph.outputs else ["the model has no outputs."]
    for value in graph.outputs:
        try:
            y = translation.value(value)
        except InexpressibleError:
            problems.append(f"output {value.name!r}: nothing defines it.")
            continue
        if isinstance(y, Flow):
            outputs[value] = y
        elif isinstance(y, Const | Sizes):
            problems.append(f"output {value.name!r}: it belongs to no sample, and LBANN computes for samples alone.")
        elif not translation.faults and not translation.has_unknown_inputs:
            problems.append(f"output {value.name!r}: its node does not compute it.")
    return outputs, problems
