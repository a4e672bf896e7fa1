"""Converts a single layer to ONNX again, to have something to compare a model's nodes with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.lbann.data import DataSource
from onnxferry.lbann.from_onnx.net import Step
from onnxferry.lbann.model.network import Device, Dims, Layer, Network, Tensor, Weights
from onnxferry.lbann.model.schema import Empty, Place
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.inputs import InputShapes
from onnxferry.lbann.to_onnx.parameters import LayerParameter
from onnxferry.lbann.to_onnx.reshapes import unmerge_axis
from onnxferry.lbann.to_onnx.translate import Translation

NOWHERE = Place("the ONNX model")


@dataclass(frozen=True)
class LayerSource:
    """A value of the model that a layer reads."""

    value: ir.Value
    dims: Dims
    dtype: ir.DataType
    # The type of the layer that will compute it.
    kind: str
    # The axes that the value has in place of the first of `dims`, if it has several.
    leading: Dims = ()


@dataclass(frozen=True)
class Original:
    """A layer that has been brought back, as far as later layers depend on it."""

    layer: Layer
    step: Step
    sources: Sequence[LayerSource] = ()
    parameters: Sequence[LayerParameter] = ()

    @classmethod
    def for_its_shape(cls, step: Step) -> "Original":
        return cls(Layer(step.name, "identity", Empty(), NOWHERE), step)


@dataclass(frozen=True)
class LayerPattern:
    context: LayerContext
    outputs: list[ir.Value]
    # The model's value behind each of the pattern's operands.
    operands: Mapping[ir.Value, ir.Value]
    parameters: Sequence[LayerParameter]


def pattern_of(
    layer: Layer,
    sources: Sequence[LayerSource],
    hint: Original | None,
    device: Device,
    types: Mapping[str, np.dtype[Any]],
    *,
    as_first_release: bool = False,
) -> LayerPattern:
    """Raises OnnxferryError if the layer does not fit these sources.

    `types` has those of the layer's weights by their names, and LBANN's default type under the empty name.
    """
    # No layer's name has a space.
    parents = [Layer(f"parent {place}", source.kind, Empty(), NOWHERE) for place, source in enumerate(sources)]
    layer.hint = hint.layer.name if hint else None
    layer.parents, layer.inputs = [each.name for each in parents], [Tensor(each.name) for each in parents]
    layers = {each.name: each for each in [*parents, *([hint.layer] if hint else []), layer]}
    weights = {name: Weights(name, NOWHERE, types.get(name), None, True) for name in layer.weights}
    network = Network("", NOWHERE, layers, [layer], weights, [])
    shapes = InputShapes(network, DataSource(None, None, []), {})
    c = LayerContext(network, shapes, device=device, default_dtype=types[""], mean_noise=False)
    c.as_first_release = as_first_release
    placeholders: dict[ir.Value, ir.Value] = {}

    def placeholder(source: LayerSource) -> ir.Value:
        made = c.shaped(ir.Value(name="operand", type=ir.TensorType(source.dtype)), source.dims)
        return placeholders.setdefault(source.value, made)

    c.values.update(zip(layer.inputs, map(placeholder, sources), strict=True))
    if hint is not None:
        c.values[Tensor(hint.layer.name)] = c.shaped(ir.Value(name="hint"), hint.step.shapes[0])
        c.parameters += hint.parameters
        if hint.layer.kind == "pooling":
            c.pooled[hint.layer.name] = placeholder(hint.sources[0])
    earlier = len(c.parameters)
    translation = Translation(c, [layer.name])
    outputs = [translation.value(tensor) for tensor in layer.outputs()]
    if sources and sources[0].leading:
        if any(node.op_type == "Reshape" for node in c.nodes):
            c.refuse("its first axis is not its operands'.")
        unmerge_axis(c.nodes, len(sources[0].leading))
    return LayerPattern(c, outputs, {made: value for value, made in placeholders.items()}, c.parameters[earlier:])
