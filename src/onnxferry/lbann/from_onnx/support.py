"""Prepares and translates a model, and tells what LBANN cannot express. The converter and `check` both start here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxferry.analysis.sharing import part_aliases
from onnxferry.collector import collector_paused
from onnxferry.errors import OnnxferryError, UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.diagnostics import Diagnostic, root_causes
from onnxferry.graph.origins import Origin
from onnxferry.graph.schemas import function_version
from onnxferry.lbann.from_onnx.inputs import ModelInputs, read_inputs
from onnxferry.lbann.from_onnx.net import Net
from onnxferry.lbann.from_onnx.numbering import Numbered
from onnxferry.lbann.from_onnx.objective import Task
from onnxferry.lbann.from_onnx.precision import FLOAT64
from onnxferry.lbann.from_onnx.registry import is_taken_as_it_is
from onnxferry.lbann.from_onnx.translate import NetTranslation
from onnxferry.lbann.from_onnx.values import Const, Flow, Sizes
from onnxferry.lbann.model.limits import FLOAT_LIMIT
from onnxferry.lbann.model.network import Device
from onnxferry.lbann.to_onnx import marks
from onnxferry.ops.registry import Registry
from onnxferry.prepare import prepare
from onnxferry.rewrites.repairs import lbann_attributes_to_metadata

# From here on Softmax works along one axis, and bounds, pads and scales are inputs.
_OLDEST_OPSET = 13
_ALLOW_LOSSY = "Add --allow-lossy to accept that."


@dataclass(frozen=True)
class Translated:
    net: Net
    inputs: ModelInputs
    outputs: dict[ir.Value, Flow]
    # The nodes are those of the original model.
    faults: list[Diagnostic]
    # What LBANN's float32 would round.
    losses: list[Diagnostic] = field(default_factory=list)
    # The rest is exact if the integers in the data stay below this.
    integer_limit: int = FLOAT_LIMIT
    computed_types: Collection[ir.DataType] = ()


@dataclass(frozen=True)
class LbannOptions:
    """The keywords of `to_lbann` that decide what it writes."""

    device: Device | None = None
    objective: Task | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    allow_lossy: bool = False


def unsupported(model: ir.Model, registry: Registry) -> list[Diagnostic]:
    """Every reason for which `to-lbann` refuses the model, which is left unchanged."""
    with collector_paused():
        return translate(model, registry, LbannOptions()).faults


def translate(given: ir.Model, registry: Registry, options: LbannOptions) -> Translated:
    # Layers that a GPU computed differently, or that only a GPU has, need one again.
    net = Net(options.device or ("gpu" if given.metadata_props.get(marks.DEVICE) == "gpu" else None))
    try:
        prepared = prepare(given, registry, least_opset=_least_opset(given), accepts=is_taken_as_it_is, overridden=())
    except OnnxferryError as error:
        return Translated(net, ModelInputs(), {}, [Diagnostic(None, str(error))])
    model = prepared.model
    lbann_attributes_to_metadata(model)
    part_aliases(model)
    inputs = read_inputs(net, model, options.dims, options.shape, keep_fields=options.objective is None)
    # A node that could not be raised would be read with another meaning than it has.
    faults = [item for node, item in prepared.live_refusals.items() if is_taken_as_it_is(node)]
    if faults:
        return Translated(net, inputs, {}, prepared.in_original(faults))
    translation = NetTranslation(model, net, inputs)
    precision = translation.precision.finish()
    doubles = [value for value, x in inputs.values.items() if x.dtype == ir.DataType.DOUBLE]
    losses = [Diagnostic(None, f"input {value.name!r}: {FLOAT64}") for value in doubles]
    losses += prepared.in_original([Diagnostic(node, cause) for node, cause in precision.rounded.items()])
    by_origin: dict[Origin, Diagnostic] = {}
    wrapping = {node: Diagnostic(node, cause) for node, cause in precision.wrapping.items()}
    for node, fault in (translation.faults | wrapping).items():
        by_origin.setdefault(prepared.origin(node), prepared.refused.get(node) or fault)
    outputs, problems = _outputs(model.graph, translation)
    faults = [Diagnostic(None, text) for text in inputs.problems + problems] + root_causes(list(by_origin.values()))
    faults = prepared.in_original(faults)
    if not options.allow_lossy:
        faults += [replace(loss, fix=_ALLOW_LOSSY) for loss in losses]
    return Translated(net, inputs, outputs, faults, losses, precision.integer_limit, translation.computed_types)


def _least_opset(model: ir.Model) -> int:
    """Some ops got their definitions in a later opset than their own."""
    defined = (node for node in scopes.nodes(model) if not node.domain and not is_taken_as_it_is(node))
    return max([_OLDEST_OPSET, *(function_version(node.op_type, _OLDEST_OPSET, node.domain) or 0 for node in defined)])


def _outputs(graph: ir.Graph, translation: NetTranslation) -> tuple[dict[ir.Value, Flow], list[str]]:
    outputs, problems = {}, [] if graph.outputs else ["the model has no outputs."]
    for value in graph.outputs:
        try:
            y = translation.value(value)
        except UnsupportedError as error:
            problems.append(str(error))
            continue
        if isinstance(y, Numbered):
            problems.append(
                f"output {value.name!r}: it tells a sample's place in the batch, which LBANN's layers cannot."
            )
        elif isinstance(y, Flow):
            outputs[value] = y
        elif isinstance(y, Const | Sizes):
            problems.append(f"output {value.name!r}: it belongs to no sample, and LBANN computes for samples alone.")
        elif not translation.faults and not translation.has_unknown_inputs:
            problems.append(f"output {value.name!r}: its node does not compute it.")
    return outputs, problems
