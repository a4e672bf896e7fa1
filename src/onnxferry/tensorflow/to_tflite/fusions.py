"""Joins neighbouring operators into the single ones that LiteRT runs fastest. Only rounding changes."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from onnxferry.tensorflow.to_tflite.graph import (
    LiteOperator,
    LiteQuantization,
    LiteSubgraph,
    LiteTensor,
    constant,
    emit,
)
from onnxferry.tensorflow.to_tflite.kernels import ints, shape_of

_ACTIVATION = "fusedActivationFunction"
# For each layer with weights and a bias, the axis of its weights that counts the output's channels.
_LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
_TAKE_ACTIVATIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "MUL")
#: Gives a tensor's producer, if it has one of these names and nothing else reads the tensor.
_Source = Callable[..., LiteOperator | None]


def fuse(graph: LiteSubgraph) -> None:
    """An operator takes its producer's work over. The producer, which nothing then reads, is not written."""
    for fusion in (_clipping, _layer_arithmetic, _activation, _means, _integer_kernels):
        operators = graph.operators()
        uses = Counter([*graph.outputs, *(x for operator in operators for x in operator.inputs)])

        def source(x: LiteTensor, *names: str, uses: Counter[LiteTensor] = uses) -> LiteOperator | None:
            return x.made_by(*names) if uses[x] == 1 else None

        for operator in operators:
            if (operator.inputs and operator.inputs[-1].dtype.kind == "f") or operator.name == "MEAN":
                fusion(operator, source)


def _become(operator: LiteOperator, name: str, inputs: list[LiteTensor], **options: Any) -> None:
    operator.name, operator.inputs, operator.options = name, inputs, options


def _clipping(operator: LiteOperator, source: _Source) -> None:
    for x, bound in (operator.inputs, operator.inputs[::-1]) if operator.name in ("MAXIMUM", "MINIMUM") else ():
        if bound.rank > x.rank:
            continue
        if (operator.name, bound.number) == ("MAXIMUM", 0):
            _become(operator, "RELU", [x])
        elif (operator.name, bound.number) == ("MINIMUM", 6) and (relu := x.made_by("RELU")):
            _become(operator, "RELU6", relu.inputs)


def _layer_arithmetic(operator: LiteOperator, source: _Source) -> None:
    """A term or a factor for each channel goes into the layer's bias and weights."""
    if operator.name not in ("ADD", "MUL"):
        return
    for x, y in (operator.inputs, operator.inputs[::-1]):
        layer, given = source(x, *_LAYERS), y.data
        if layer is None or given is None or y.rank > x.rank or not np.isfinite(given).all():
            continue
        inputs, bias = list(layer.inputs), layer.inputs[-1].data
        if bias is None or given.shape[-1:] not in ((), (1,), bias.shape) or math.prod(given.shape[:-1]) != 1:
            continue
        if inputs[1].quantization is not None:
            continue
        if operator.name == "ADD":
            inputs[-1] = constant(bias + given.ravel())
        elif (weights := inputs[1].data) is not None:
            along = [-1 if axis == _LAYERS[layer.name] else 1 for axis in range(weights.ndim)]
            inputs[1], inputs[-1] = constant(weights * given.reshape(along)), constant(bias * given.ravel())
        else:
            continue
        _become(operator, layer.name, inputs, **layer.options)
        return


def _activation(operator: LiteOperator, source: _Source) -> None:
    if operator.name in ("RELU", "RELU6"):
        layer = source(operator.inputs[0], *_TAKE_ACTIVATIONS)
        if layer is not None and _ACTIVATION not in layer.options:
            _become(operator, layer.name, layer.inputs, **layer.options, **{_ACTIVATION: operator.name})


def _means(operator: LiteOperator, source: _Source) -> None:
    """The converters take a mean axis by axis, for the sake of TensorFlow's kernel."""
    first = source(operator.inputs[0], "MEAN") if operator.name == "MEAN" else None
    if first is not None and first.options["keepDims"]:
        earlier, later = first.inputs[1].data, operator.inputs[1].data
        if earlier is not None and later is not None and operator.options["keepDims"]:
            operator.inputs = [first.inputs[0], ints(np.union1d(earlier, later))]


def _integer_kernels(operator: LiteOperator, source: _Source) -> None:
    """An op between DEQUANTIZE and QUANTIZE runs on the integers."""
    result = operator.outputs[0].quantization
    if operator.name != "QUANTIZE" or result is None:
        return
    if (
        (moved := _integers(operator.inputs[0])) is not None
        and moved.quantization
        and moved.quantization.equals(result)
    ):
        _become(operator, "RESHAPE", [moved, shape_of(moved)])
        return
    layer = source(operator.inputs[0], "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
    x = None if layer is None else _integers(layer.inputs[0])
    if layer and x and x.quantization and (operands := _integer_operands(layer, x.quantization, result)):
        _become(operator, layer.name, [x, *operands], **layer.options)


def _integers(x: LiteTensor) -> LiteTensor | None:
    """The int8 tensor that `x` is widened from, also by way of ops that only pick or move elements."""
    if x.stored is not None:
        return x.stored if x.stored.quantization is not None and x.stored.data is None else None
    mover = x.made_by("TRANSPOSE", "RESHAPE", "PAD", "SLICE", "MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR")
    if mover is None or (source := _integers(mover.inputs[0])) is None:
        return None
    moved = emit(mover.name, [source, *mover.inputs[1:]], x.shape, **mover.options)
    moved.quantization = source.quantization
    return moved


def _integer_operands(
    layer: LiteOperator, given: LiteQuantization, result: LiteQuantization
) -> list[LiteTensor] | None:
    """The weights and the bias, if they have the form that the int8 kernels demand."""
    weights, bias, axis = layer.inputs[1].stored, layer.inputs[2].data, _LAYERS[layer.name]
    if weights is None or weights.data is None or (own := weights.quantization) is None or bias is None:
        return None
    is_grouped = layer.name == "CONV_2D" and layer.inputs[0].shape[-1] != weights.shape[-1]
    if own.zero_point.any() or (own.scale.size > 1 and own.axis != axis) or weights.data.min() < -127 or is_grouped:
        return None
    scale = given.scale * own.scale
    steps = bias.astype(np.float64) / scale
    whole = np.rint(steps)
    if not np.allclose(steps, whole, rtol=1e-6, atol=1e-3) or np.abs(whole).max() >= 2**30:
        return None
    if np.any(scale / result.scale >= 1) or np.any(scale / result.scale < 2.0**-31):
        return None
    integers = replace(weights, quantization=replace(own, axis=axis if own.scale.size > 1 else 0))
    return [integers, constant(whole, np.int32, LiteQuantization(scale, own.zero_point))]
