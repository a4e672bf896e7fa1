"""Converts an opened run to an ONNX model, and tells the user what they should know of the result."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import OnnxferryError, listed
from onnxferry.io.saving import note_sources
from onnxferry.lbann.model.in_place import as_run_in_place
from onnxferry.lbann.model.network import Device, Layer, Tensor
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

_FLOAT, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True)
class Settings:
    inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    with_losses: bool = False
    device: Device | None = None
    no_inplace: bool = False
    no_weights: bool = False
    initial_weights: bool = False
    mean_noise: bool = False
    fold_preprocessing: bool = False
    lbann_attributes: bool = False


@dataclass(frozen=True)
class Conversion:
    model: ir.Model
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
        self.device: Device = settings.device or ("cpu" if run.network.cpu_only else "gpu")
        self.shapes = InputShapes(run.network, run.data, settings.inputs)
        self.outputs = choose_outputs(run.network, settings.outputs, with_losses=settings.with_losses)
        self.network = run.network
        if run.network.runs_in_place and not settings.no_inplace:
            self.network = as_run_in_place(run.network, self.device)
        self.needed = needed_layers(self.network, self.outputs)
        self.weights = None
        if not settings.no_weights:
            self.weights = WeightSource(run.network, run.snapshot, run.folder, initial_values=settings.initial_weights)
        self._default_dtype: np.dtype[Any] = _FLOAT

    def varied(self, **changes: Any) -> "Converter":
        """A converter of the same run with other settings."""
        other = Converter(self.run, replace(self.settings, **changes))
        other._default_dtype = self._default_dtype
        return other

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
            self._default_dtype = _DOUBLE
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
        return Conversion(model, *counts, weights, input_notes, as_inputs, without_repeats(translation, assembly))

    def _unpacked(self, translation: Translation) -> dict[Tensor, ir.Value]:
        """The inputs that `to-lbann` packed into the samples, which become inputs of their own again."""
        tensors, values = [Tensor(name) for name in self.network.stated_inputs], translation.context.values
        if self.settings.fold_preprocessing or any(each not in values or each in self.outputs for each in tensors):
            return {}
        return {tensor: values[tensor] for tensor in tensors}

    def _refuse_failures(self, translation: Translation) -> None:
        for layer in self._doubted_inputs(translation):
            logger.warning(f"{_names([layer])}: {layer.assumption}.")
        for tensor in self.outputs:
            translation.value(tensor)
        for error in translation.failures.values():
            # LBANN would not have run this model, so an input's shape or the file is probably not the one meant.
            if isinstance(error, ShapeError) and not self.settings.outputs:
                flags = " ".join(f"--output {name}" for name in dict.fromkeys(t.layer for t in self.outputs[:8]))
                raise OnnxferryError(f"{error} To convert the predictions without this layer, add {flags}")

    def _doubted_inputs(self, translation: Translation) -> list[Layer]:
        """The input layers whose second output, which is only assumed to be the labels, may be why an output fails."""
        failed = [tensor for tensor in self.outputs if tensor in translation.failures]
        if not failed:
            return []
        read = {tensor for name in needed_layers(self.network, failed) for tensor in self.network.layers[name].inputs}
        return [
            layer
            for layer in self.network.order
            if layer.kind == "input" and layer.assumption and Tensor(layer.name, 1) in read
        ]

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
        for layer in assembly.layers:
            if layer.assumption and self._assumption_matters(layer, assembly):
                by_text[layer.assumption].append(layer)
        for remark in c.remarks:
            if remark.layer in kept:
                by_text[remark.text].append(remark.layer)
        for text, layers in by_text.items():
            logger.warning(f"{_names(layers)}: {text}.")
        if layers := [layer for layer in c.device_dependent if layer in kept]:
            self._say_device(layers)
        self._say_in_place(assembly)
        if doubles := {layer for layer in kept if (layer.dtype or self._default_dtype) == _DOUBLE}:
            nodes = [node for node in assembly.model.graph if translation.layer_of.get(node) in doubles]
            _warn_of_missing_kernels(nodes, assembly.model.opset_imports[""])

    def _assumption_matters(self, layer: Layer, assembly: Assembly) -> bool:
        # What an input layer's second child reads matters only if that child is kept.
        return layer.kind != "input" or Tensor(layer.name, 1) in assembly.inputs

    def _say_in_place(self, assembly: Assembly) -> None:
        kept, in_place = {layer.name for layer in assembly.layers}, self.run.network.runs_in_place
        if self.settings.no_inplace or in_place is False:
            return
        if readers := [layer for layer in assembly.layers if layer.overwritten]:
            logger.warning(
                f"{_overwriting(readers)}. That is a fault of LBANN 0.104 and 0.105, and the model repeats it to "
                "compute the same. If LBANN ran with --no_inplace, add --no-inplace."
            )
            return
        # A GPU shares fewer buffers than a CPU, and never more.
        if in_place and (self.settings.device or self.device == "cpu"):
            return
        other = as_run_in_place(self.run.network, "cpu" if in_place else self.device)
        if readers := [layer for layer in other.order if layer.overwritten and layer.name in kept]:
            where, flag = ("on a CPU", "--device cpu") if in_place else ("from 0.104 on", "--lbann-version 0.105")
            logger.warning(f"in LBANN {where}, {_overwriting(readers)}. If that is how it ran, add {flag}.")

    def _say_device(self, layers: list[Layer]) -> None:
        free = [layer for layer in layers if not layer.pinned_to_cpu]
        differ = "LBANN's CPU and GPU code differ here"
        if not free:
            logger.info(f"{_names(layers)}: {differ}; following the CPU's, which the model file prescribes.")
        elif self.settings.device or self.run.network.cpu_only:
            logger.info(f"{_names(free)}: {differ}; following the {self.device.upper()}'s (--device {self.device}).")
        else:
            logger.warning(f"{_names(free)}: {differ}; assuming a GPU. If a CPU trained the model, add --device cpu.")


def _names(layers: list[Layer]) -> str:
    return f"layer{'s' if len(layers) > 1 else ''} {listed((repr(layer.name) for layer in layers), 4)}"


def _overwriting(readers: list[Layer]) -> str:
    reader = readers[0]
    index, writer = next(iter(reader.overwritten.items()))
    more = f" (and so for {_names(readers[1:])})" if readers[1:] else ""
    culprit = "another layer" if writer is None else f"layer {writer.layer!r}"
    return f"{culprit} runs in place and overwrites {reader.parents[index]!r} before {reader.name!r} reads it{more}"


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
