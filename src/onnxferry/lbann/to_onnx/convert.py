"""Converts an opened run to an ONNX model, and tells the user what they should know of the result."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import OnnxferryError, listed
from onnxferry.io.saving import note_sources
from onnxferry.lbann.facts import Fact
from onnxferry.lbann.model.network import Layer, Tensor
from onnxferry.lbann.run import Run
from onnxferry.lbann.to_onnx import marks
from onnxferry.lbann.to_onnx.assemble import Assembly, assemble
from onnxferry.lbann.to_onnx.context import LayerContext, ShapeError
from onnxferry.lbann.to_onnx.inputs import InputShapes
from onnxferry.lbann.to_onnx.outputs import choose_outputs
from onnxferry.lbann.to_onnx.parameters import WeightSource
from onnxferry.lbann.to_onnx.preprocessing import folded_input, record_preprocessing
from onnxferry.lbann.to_onnx.repeats import without_repeats
from onnxferry.lbann.to_onnx.stated_types import restore_input_types
from onnxferry.lbann.to_onnx.translate import Feed, Translation, needed_layers, plain_input
from onnxferry.runtime.ort import has_kernel

logger = logging.getLogger(__name__)

_DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class Settings:
    inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    with_losses: bool = False
    no_weights: bool = False
    initial_weights: bool = False
    mean_noise: bool = False
    fold_preprocessing: bool = False
    lbann_attributes: bool = False


@dataclass(frozen=True)
class Conversion:
    model: ir.Model
    # The layers that the model computes.
    layers: list[Layer]
    layer_count: int
    layers_left_out: int
    parameter_count: int
    # Where the weights came from.
    weights: str
    # For each graph input that needs it, what the data must look like.
    input_notes: dict[str, list[str]]
    # The graph inputs that stand for weights.
    parameter_inputs: frozenset[str]
    # For a model of many like layers: a smaller one that stands for it in shape inference.
    sample: ir.Model | None


class Converter:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run, self.settings = run, settings
        self.device = run.facts.device.value
        self.shapes = InputShapes(run.network, run.data, settings.inputs)
        self.outputs = choose_outputs(run.network, settings.outputs, with_losses=settings.with_losses)
        self.network = run.as_executed()
        self.needed = needed_layers(self.network, self.outputs)
        self.weights = None
        if not settings.no_weights:
            self.weights = WeightSource(run.network, run.snapshot, run.folder, initial_values=settings.initial_weights)

    @property
    def _default_dtype(self) -> np.dtype[Any]:
        return self.run.facts.data_type.value

    def translate(self, layers: Collection[str], feed: Feed = plain_input) -> Translation:
        context = LayerContext(
            self.network,
            self.shapes,
            device=self.device,
            default_dtype=self._default_dtype,
            mean_noise=self.settings.mean_noise,
        )
        return Translation(context, layers, feed)

    def convert(self) -> Conversion:
        network, settings = self.network, self.settings
        # With outputs of the user's choice, the rest of the model is not looked at. Inputs can give the batch size.
        layers = self.needed | {tensor.layer for tensor in self.shapes.fields} if settings.outputs else network.layers
        translation = self.translate(layers, folded_input if settings.fold_preprocessing else plain_input)
        self._refuse_failures(translation)
        assembly = assemble(translation, self.outputs, self.weights, self._unpacked(translation))
        if self._was_built_for_doubles(assembly):
            logger.warning("the weights are stored as doubles, so LBANN was built for them. The model keeps that type.")
            self.run = self.run.with_facts(data_type=Fact(_DOUBLE, "the stored weights"))
            return self.convert()
        model = assembly.model
        if not settings.fold_preprocessing:
            restore_input_types(translation.context, assembly)
        self._warn(translation, assembly)
        input_notes = record_preprocessing(translation.context, assembly, folded=settings.fold_preprocessing)
        weights = "left out; the parameters are inputs" if self.weights is None else self.weights.description
        model.metadata_props.update({marks.DEVICE: self.device, "lbann.weights": weights})
        note_sources(model, [*self.run.files, *(self.weights.files if self.weights else ())])
        if settings.lbann_attributes:
            _marks_to_attributes(model)
        sizes = {parameter.names[0]: math.prod(parameter.shape) for parameter in assembly.parameters}
        as_inputs = frozenset(str(each.value.name) for each in assembly.parameters if self.weights is None)
        kept = len(assembly.layers)
        counts = kept, len(network.layers) - kept, sum(sizes.values())
        return Conversion(
            model, assembly.layers, *counts, weights, input_notes, as_inputs, without_repeats(translation, assembly)
        )

    def _unpacked(self, translation: Translation) -> dict[Tensor, ir.Value]:
        """The inputs that `to-lbann` packed into the samples, which become inputs of their own again."""
        tensors, values = [Tensor(name) for name in self.network.stated_inputs], translation.context.values
        if self.settings.fold_preprocessing or any(each not in values or each in self.outputs for each in tensors):
            return {}
        return {tensor: values[tensor] for tensor in tensors}

    def _refuse_failures(self, translation: Translation) -> None:
        for tensor in self.outputs:
            translation.value(tensor)
        for error in translation.failures.values():
            # LBANN would not have run this model, so an input's shape or the file is probably not the one meant.
            if isinstance(error, ShapeError) and not self.settings.outputs:
                flags = " ".join(f"--output {name}" for name in dict.fromkeys(t.layer for t in self.outputs[:8]))
                raise OnnxferryError(f"{error} To convert the predictions without this layer, add {flags}")

    def _was_built_for_doubles(self, assembly: Assembly) -> bool:
        if self.weights is None or self._default_dtype == _DOUBLE:
            return False
        declared = self.run.network.weights
        return any(
            self.weights.stored_dtype(parameter) is not None and self.weights.stored_dtype(parameter) == _DOUBLE
            for parameter in assembly.parameters
            if declared.get(parameter.names[0], parameter.layer).dtype is None
        )

    def _warn(self, translation: Translation, assembly: Assembly) -> None:
        c, kept = translation.context, set(assembly.layers)
        by_text: defaultdict[str, list[Layer]] = defaultdict(list)
        for remark in c.remarks:
            if remark.layer in kept:
                by_text[remark.text].append(remark.layer)
        for text, layers in by_text.items():
            logger.warning(f"{_names(layers)}: {text}.")
        if doubles := {layer for layer in kept if (layer.dtype or self._default_dtype) == _DOUBLE}:
            nodes = [node for node in assembly.model.graph if translation.layer_of.get(node) in doubles]
            _warn_of_missing_kernels(nodes, assembly.model.opset_imports[""])


def _names(layers: list[Layer]) -> str:
    return f"layer{'s' if len(layers) > 1 else ''} {listed((repr(layer.name) for layer in layers), 4)}"


def _warn_of_missing_kernels(nodes: list[ir.Node], opset: int) -> None:
    """`nodes` are those of layers in double precision."""
    missing = [
        op_type
        for op_type in sorted({node.op_type for node in nodes if not node.domain})
        # GRU's kernel claims the type, and then fails when it runs.
        if op_type == "GRU"
        or (has_kernel(op_type, opset, ir.DataType.FLOAT) and not has_kernel(op_type, opset, ir.DataType.DOUBLE))
    ]
    if missing:
        logger.warning(f"the model is valid, but ONNX Runtime has no double-precision {listed(missing)}.")


def _marks_to_attributes(model: ir.Model) -> None:
    logger.warning("with lbannOp and lbannDataLayout as attributes, onnx's checker and ONNX Runtime reject the model.")
    for node in model.graph:
        for key in (marks.KIND, marks.LAYOUT):
            if key in node.metadata_props:
                node.attributes[key] = ir.AttrString(key, node.metadata_props[key])
