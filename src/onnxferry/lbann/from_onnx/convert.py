"""Converts an ONNX model to an LBANN experiment, and tells the user what they should know of the result."""

import logging
from collections.abc import Mapping

import onnx_ir as ir

from onnxferry.analysis.types import shape_text
from onnxferry.errors import UnsupportedError, listed, named
from onnxferry.graph.diagnostics import format_diagnostics, format_refusal
from onnxferry.graph.labels import label
from onnxferry.io import lbann_metadata
from onnxferry.lbann.from_onnx import wiring
from onnxferry.lbann.from_onnx.experiment import ExperimentPlan
from onnxferry.lbann.from_onnx.net import Net, Sample, Step, plain_name
from onnxferry.lbann.from_onnx.objective import add_objective
from onnxferry.lbann.from_onnx.originals import abilities
from onnxferry.lbann.from_onnx.support import LbannOptions, Translated, translate
from onnxferry.lbann.from_onnx.values import Flow, NodeInput, sample_dims
from onnxferry.lbann.model import devices
from onnxferry.lbann.model.in_place import as_run_in_place
from onnxferry.lbann.model.limits import FLOAT_LIMIT
from onnxferry.lbann.model.network import DTYPES
from onnxferry.ops.registry import Registry

logger = logging.getLogger(__name__)

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def convert(model: ir.Model, registry: Registry, options: LbannOptions) -> tuple[Translated, ExperimentPlan]:
    translated, task = translate(model, registry, options), options.objective
    if translated.faults:
        heading = f"{label(model)}: LBANN cannot express this model, so nothing was written:"
        raise UnsupportedError(format_refusal(heading, translated.faults, most_paths=50))
    net, flows = translated.net, translated.inputs.values
    value, y = next(iter(translated.outputs.items()))
    if task == "classification" and not y.dtype.is_floating_point():
        raise UnsupportedError(
            f"{label(model)}: classification needs scores, but the first output {value.name!r} is "
            f"{y.dtype.name.lower()}, which has no gradient. Export the model with its scores as the first output."
        )
    inputs = {str(value.name): x.sample.as_made for value, x in flows.items() if isinstance(x, Flow)}
    packed = translated.inputs.packed
    outputs = {
        str(value.name): _output(net, value, y, inputs, packed=packed) for value, y in translated.outputs.items()
    }
    experiment = ExperimentPlan(
        name=plain_name(str(model.graph.name or "")) or "model",
        device=net.device,
        steps=[],
        inputs=inputs,
        outputs=outputs,
        fields=translated.inputs.fields,
        packed=packed,
        input_types=_input_types(flows),
        preprocessing={k: x for k, x in lbann_metadata.preprocessing_records(model.metadata_props).items() if x},
        feeding=lbann_metadata.feeding_instructions(model.metadata_props),
        objective=add_objective(net, task, list(outputs.values())) if task else None,
    )
    _wire(experiment, net)
    if net.device == "gpu" and not any(map(_needs_gpu, experiment.steps)):
        experiment.device = None
    return translated, experiment


def _input_types(flows: Mapping[ir.Value, NodeInput]) -> dict[str, str]:
    return {
        str(value.name): x.dtype.name.lower() + "[]" * (len(x.shape) == 1)
        for value, x in flows.items()
        if isinstance(x, Flow) and (len(x.shape) == 1 or not x.dtype.is_floating_point())
    }


def _output(net: Net, value: ir.Value, y: Flow, inputs: Mapping[str, Sample], *, packed: bool) -> Sample:
    """A layer of the output's name and dims, unless the model's own LBANN layer gives it."""
    sample = y.sample.view(*sample_dims(y.dims, y.batch))
    # `from-lbann` cannot unpack an input whose layer is an output too.
    is_own = sample not in inputs.values() or (value.is_graph_input() and not packed)
    if sample == sample.as_made and sample.step.named and is_own:
        return sample
    made = net.copied(sample)
    made.step.name, made.step.named = plain_name(str(value.name)) or "output", True
    return made


def _wire(experiment: ExperimentPlan, net: Net) -> None:
    ends = [x.step for x in (*experiment.inputs.values(), *experiment.outputs.values())] + experiment.terms
    steps = wiring.connected(wiring.needed(net.steps, ends))
    experiment.steps = wiring.guarded(steps, experiment.terms, lambda step: not step.original)
    if experiment.objective:
        # LBANN saves weights under their names, where a slash would lead to another folder.
        for weights in experiment.weights:
            weights.name = weights.name.replace("/", "_")
    wiring.give_names(experiment.steps)
    # A model's own layers stay as they were, unless LBANN would now run them wrongly. A CPU shares the most buffers.
    network = experiment.network()
    if as_run_in_place(network, "cpu") is not network:
        experiment.steps = wiring.guarded(experiment.steps, experiment.terms, lambda step: True)
        wiring.give_names(experiment.steps)
        if as_run_in_place(network := experiment.network(), "cpu") is not network:
            raise UnsupportedError("LBANN would run a layer in place, and overwrite what another has yet to read.")


def _needs_gpu(step: Step) -> bool:
    differs = devices.device_difference(step.params, DTYPES.get(step.datatype)) is not None
    return devices.needs_gpu(step.kind, step.params) or (differs and not step.pinned_to_cpu)


def warn(translated: Translated, experiment: ExperimentPlan) -> None:
    ends = {value: x for value, x in (translated.inputs.values | translated.outputs).items() if isinstance(x, Flow)}
    for value, x in ends.items():
        if x.batch and (x.batch.axis or x.batch.before > 1):
            dims = list(sample_dims(x.dims, x.batch))
            logger.warning(f"{value.name!r} is {shape_text(x.shape)}. In LBANN the batch comes first, then {dims}.")
    for line in format_diagnostics(translated.losses):
        logger.warning(line)
    if types := [dtype.name.lower() for dtype in _HALF_TYPES if dtype in translated.computed_types]:
        logger.warning(f"the model computes in {listed(types)}, and LBANN more precisely, in float32.")
    limit = translated.integer_limit
    if limit < FLOAT_LIMIT or any(x.dtype and x.dtype.is_integer() for x in translated.inputs.values.values()):
        logger.info(f"LBANN holds integers as floats. That is exact while those in the data stay below {limit:,}.")
    if newer := [step for step in experiment.steps if abilities.needs_0_105(step.kind, step.params)]:
        layers = named("layer", [step.name for step in newer])
        logger.warning(f"LBANN 0.104 lacks the form that the model's own {layers} had. Use 0.105.")
    if experiment.device is None and (count := translated.net.faster_on_gpu):
        logger.info(f"for a GPU build, add --device gpu: it has a faster layer for {count} of the convolutions.")
