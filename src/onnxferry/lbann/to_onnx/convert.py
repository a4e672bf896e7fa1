"""Converts an opened run to an ONNX model, and tells the user what they should know of the result."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import InputError, listed, named
from onnxferry.io.lbann_metadata import feeding_instructions
from onnxferry.io.saving import note_sources
from onnxferry.lbann.facts import Fact
from onnxferry.lbann.model.network import Layer, Tensor
from onnxferry.lbann.model.topology import computed_layers, needed_layers, tensors_needed
from onnxferry.lbann.run import Run
from onnxferry.lbann.to_onnx import marks
from onnxferry.lbann.to_onnx.assemble import Assembly, assemble
from onnxferry.lbann.to_onnx.context import LayerContext, ShapeError
from onnxferry.lbann.to_onnx.inputs import InputShapes, input_flag
from onnxferry.lbann.to_onnx.metadata import record_provenance
from onnxferry.lbann.to_onnx.outline import ModelPart, outline
from onnxferry.lbann.to_onnx.outputs import choose_outputs, choose_starts
from onnxferry.lbann.to_onnx.parameters import LayerParameter, WeightSource
from onnxferry.lbann.to_onnx.preprocessing import folded_input
from onnxferry.lbann.to_onnx.renaming import rename_signature
from onnxferry.lbann.to_onnx.shape_evidence import DumpLookup, ShapeEvidence
from onnxferry.lbann.to_onnx.stated_types import restore_input_types
from onnxferry.lbann.to_onnx.translate import Feed, Translation, plain_input
from onnxferry.lbann.weights import Snapshot

logger = logging.getLogger(__name__)

_DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class ConversionSettings:
    inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    with_losses: bool = False
    no_weights: bool = False
    initial_weights: bool = False
    mean_noise: bool = False
    fold_preprocessing: bool = False
    lbann_attributes: bool = False
    # The layers whose outputs become inputs.
    start: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    dumped_shapes: DumpLookup | None = None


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
    # What the model's outputs, weights and nodes are in the run.
    run: Run
    outputs: list[Tensor]
    parameters: list[LayerParameter]
    layer_of: Mapping[ir.Node, Layer]


class Converter:
    def __init__(self, run: Run, settings: ConversionSettings) -> None:
        self.run, self.settings = run, settings
        self.device = run.facts.device.value
        self.network = run.as_executed()
        self.starts = choose_starts(run.network, settings.start)
        self.outputs = choose_outputs(run.network, settings.outputs, self.starts, with_losses=settings.with_losses)
        self.needed = needed_layers(self.network, self.outputs)
        layers = self.network.layers
        read = {tensor for name in self.needed for tensor in tensors_needed(layers[name], layers)}
        self.shapes = self._input_shapes(read.union(self.outputs))
        self.weights = None
        if not settings.no_weights:
            self.weights = WeightSource(run.network, run.snapshot, run.folder, initial_values=settings.initial_weights)

    @property
    def _default_dtype(self) -> np.dtype[Any]:
        return self.run.facts.data_type.value

    def _input_shapes(self, wanted: Collection[Tensor]) -> InputShapes:
        run, settings = self.run, self.settings
        snapshot = run.snapshot if isinstance(run.snapshot, Snapshot) else None
        evidence = ShapeEvidence(run.network, snapshot, settings.dumped_shapes, run.found.launches)
        return InputShapes(run.network, run.data, settings.inputs, self.starts, evidence, wanted)

    def _context(self, shapes: InputShapes) -> LayerContext:
        return LayerContext(
            self.network,
            shapes,
            device=self.device,
            default_dtype=self._default_dtype,
            mean_noise=self.settings.mean_noise,
            weights=self.weights,
        )

    def translate(
        self, layers: Collection[str], feed: Feed = plain_input, starts: Sequence[Tensor] = ()
    ) -> Translation:
        return Translation(self._context(self.shapes), layers, feed, starts)

    def computed_layers(self) -> list[Layer]:
        return computed_layers(self.network, self.outputs, self.starts)

    def list_parts(self) -> list[ModelPart]:
        """The whole model's parts and candidate outputs. It needs neither the weights nor every shape."""
        layers = self.network.layers
        shapes = self._input_shapes({tensor for layer in layers.values() for tensor in layer.outputs()})
        return outline(Translation(self._context(shapes), layers, starts=self.starts), self.outputs)

    def convert(self) -> Conversion:
        try:
            return self._convert()
        except InputError as error:
            doubts = [
                f" The shape {list(shape.value)} of {tensor} was inferred from {shape.source}. If it is another, "
                f"add {input_flag(tensor)}."
                for tensor, shape in self.shapes.inferred.items()
            ]
            if doubts:
                raise InputError(f"{error}{''.join(doubts)}") from error
            raise

    def _convert(self) -> Conversion:
        network, settings = self.network, self.settings
        # With outputs of the user's choice, the rest of the model is not looked at. Inputs can give the batch size.
        layers = self.needed | {tensor.layer for tensor in self.shapes.fields} if self._is_a_part else network.layers
        translation = self.translate(layers, folded_input if settings.fold_preprocessing else plain_input, self.starts)
        self._refuse_failures(translation)
        assembly = assemble(translation, self.outputs, self.weights, self._unpacked(translation))
        if self._was_built_for_doubles(assembly):
            logger.warning("the weights are stored as doubles, so LBANN was built for them. The model keeps that type.")
            self.run = self.run.with_facts(data_type=Fact(_DOUBLE, "the stored weights"))
            return self._convert()
        self._refuse_unread_starts(assembly)
        model, c = assembly.model, translation.context
        if not settings.fold_preprocessing:
            restore_input_types(c, assembly)
        rename_signature(model.graph, settings.rename)
        self._warn(translation, assembly)
        weights = "left out; the parameters are inputs" if self.weights is None else self.weights.description
        record_provenance(c, assembly, self.outputs, self.run.facts, weights, folded=settings.fold_preprocessing)
        note_sources(model, [*self.run.files, *(self.weights.files if self.weights else ())])
        if settings.lbann_attributes:
            _marks_to_attributes(model)
        sizes = {parameter.names[0]: math.prod(parameter.shape) for parameter in assembly.parameters}
        as_inputs = frozenset(str(each.value.name) for each in assembly.parameters if self.weights is None)
        kept = len(assembly.layers)
        left_out, count = len(network.layers) - kept, sum(sizes.values())
        input_notes = feeding_instructions(model.metadata_props)
        origins = self.run, self.outputs, assembly.parameters, translation.layer_of
        return Conversion(model, assembly.layers, kept, left_out, count, weights, input_notes, as_inputs, *origins)

    @property
    def _is_a_part(self) -> bool:
        return bool(self.settings.outputs or self.starts)

    def _refuse_unread_starts(self, assembly: Assembly) -> None:
        read = {tensor.layer for tensor, value in assembly.inputs.items() if value is not assembly.batch_input}
        if unread := [tensor for tensor in self.starts if tensor.layer not in read]:
            raise InputError(
                f"{self.network.layers[unread[0].layer]}: --from names it, but the outputs ({listed(self.outputs)}) "
                "are not computed from it. Choose other outputs with --output, or leave it out."
            )

    def _unpacked(self, translation: Translation) -> dict[Tensor, ir.Value]:
        """The inputs that `to-lbann` packed into the samples, which become inputs of their own again."""
        tensors, values = [Tensor(name) for name in self.network.stated_inputs], translation.context.values
        if self.settings.fold_preprocessing or any(each not in values or each in self.outputs for each in tensors):
            return {}
        tensors = [tensor for tensor in tensors if tensor not in self.starts]
        return {tensor: values[tensor] for tensor in tensors}

    def _refuse_failures(self, translation: Translation) -> None:
        for tensor in self.outputs:
            translation.value(tensor)
        for error in translation.failures.values():
            # LBANN would not have run this model, so an input's shape or the file is probably not the one meant.
            if isinstance(error, ShapeError) and not self._is_a_part:
                flags = " ".join(f"--output {name}" for name in dict.fromkeys(t.layer for t in self.outputs[:8]))
                raise InputError(f"{error} To convert the predictions without this layer, add {flags}")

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
            logger.warning(f"{named('layer', [layer.name for layer in layers])}: {text}.")
        if doubles := {layer for layer in kept if (layer.dtype or self._default_dtype) == _DOUBLE}:
            nodes = [node for node in assembly.model.graph if translation.layer_of.get(node) in doubles]
            _warn_of_missing_kernels(assembly.model, nodes)


def _warn_of_missing_kernels(model: ir.Model, nodes: list[ir.Node]) -> None:
    """`nodes` are those of layers in double precision."""
    # These load the op library, which converting does not need.
    from onnxferry.analysis.walk import analysed
    from onnxferry.targets.ort_cpu import OrtCpu

    target, opset = OrtCpu(), model.opset_imports[""]
    with analysed(model):
        missing = sorted({node.op_type for node in nodes if not node.domain and not target.takes(node, opset)})
    if missing:
        logger.warning(f"the model is valid, but ONNX Runtime has no double-precision {listed(missing)}.")


def _marks_to_attributes(model: ir.Model) -> None:
    logger.warning("with lbannOp and lbannDataLayout as attributes, onnx's checker and ONNX Runtime reject the model.")
    for node in model.graph:
        for key in (marks.KIND, marks.LAYOUT):
            if key in node.metadata_props:
                node.attributes[key] = ir.AttrString(key, node.metadata_props[key])
