"""Proposes the layers that a group of nodes may have been. Each proposal is checked against the nodes afterwards.

The first is what `from-lbann` recorded. The others are read off the nodes, for a model that has kept `lbannOp` alone.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph.constants import constant_array
from onnxferry.lbann.from_onnx.net import parameters_type
from onnxferry.lbann.from_onnx.originals.groups import Group
from onnxferry.lbann.model.layer_messages import Dropout, LayerMessage
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.model.operator_messages import WithConstant
from onnxferry.lbann.model.schema import Message
from onnxferry.lbann.model.text import parse_text
from onnxferry.lbann.to_onnx import marks

_BOTH = (False, True)


def recorded_settings(group: Group) -> LayerMessage:
    with contextlib.suppress(OnnxferryError):
        return parse_text(group.main.metadata_props.get(marks.SETTINGS, ""), LayerMessage, marks.SETTINGS)
    return LayerMessage()


def candidates(group: Group) -> Iterator[Message]:
    """The layer's parameters."""
    record, kind = group.main.metadata_props.get(marks.PARAMETERS, ""), parameters_type(group.kind)
    # An empty record is a layer with its defaults, or a lost one. The nodes cannot tell which for dropout.
    if record or not issubclass(kind, Dropout):
        with contextlib.suppress(OnnxferryError):
            yield parse_text(record, kind, marks.PARAMETERS)
    if guess := _GUESSES.get(group.kind, _with_constant if kind is WithConstant else None):
        with contextlib.suppress(LookupError):
            options = guess(_Clues(group))
            for values in itertools.product(*options.values()):
                yield kind(**dict(zip(options, values, strict=True)))


class _Clues:
    """Whatever is not there raises LookupError."""

    def __init__(self, group: Group) -> None:
        self._group = group

    @property
    def dims(self) -> Dims:
        """Of the layer's output."""
        if not self._group.declared_dims:
            raise LookupError
        return self._group.declared_dims

    @property
    def axes(self) -> range:
        return range(len(self.dims))

    @property
    def numbers(self) -> list[float]:
        """The single floats that the nodes read."""
        arrays = (constant_array(value, 1) for value in self._group.sources)
        return [array.item() for array in arrays if array is not None and array.dtype.kind == "f" and array.size]

    @property
    def counts(self) -> list[int]:
        """The single integers that the nodes read."""
        arrays = (constant_array(value, 1) for value in self._group.sources)
        return [array.item() for array in arrays if array is not None and array.dtype.kind == "i" and array.size]

    def ints(self, name: str) -> Dims:
        if (values := self._group.main.attributes[name]).type != ir.AttributeType.INTS:
            raise LookupError
        return tuple(values.value)

    def number(self, name: str, default: float | None = None) -> Any:
        attribute = self._group.main.attributes.get(name)
        if attribute is not None and isinstance(attribute.value, int | float):
            return attribute.value
        if default is None:
            raise LookupError
        return default

    def operand_shape(self, place: int) -> Dims:
        value = self._group.main.inputs[place]
        if value is None or value.shape is None or not value.shape.is_static():
            raise LookupError
        return tuple(value.shape.numpy())

    @property
    def factors(self) -> tuple[float, ...]:
        products = [value.producer() if value else None for value in self._group.main.inputs]
        arrays = [
            constant_array(node.inputs[-1], 1) if node and node in self._group.nodes else None for node in products
        ]
        return tuple(1.0 if array is None or not array.size else float(array.item()) for array in arrays)

    @property
    def cuts(self) -> tuple[int, Dims]:
        """A slice's axis and points."""
        points, axis = {}, 0
        for node, index in zip(self._group.nodes, output_indices(self._group), strict=False):
            start, stop, axis = (_single(node.inputs[place]) for place in (1, 2, 3))
            points.update({index: start, index + 1: stop})
        # The pieces that no output needs are gone, and any size will do for them.
        filled = itertools.accumulate(range(max(points) + 1), lambda last, at: points.get(at, last + 1), initial=-1)
        return axis - 1, tuple(filled)[1:]


def output_indices(group: Group) -> list[int]:
    """Which of the layer's outputs each of the group's is."""
    endings = [str(value.name).removeprefix(f"{group.name}_") for value in group.outputs]
    return [int(text) if group.kind == "slice" and text.isdecimal() and len(text) < 7 else 0 for text in endings]


def _single(value: ir.Value | None) -> int:
    if (array := constant_array(value, 1)) is None or array.dtype.kind != "i" or not array.size:
        raise LookupError
    return int(array.item())


def _with_constant(clues: _Clues) -> dict[str, Any]:
    return {"constant": clues.numbers}


def _convolution(clues: _Clues) -> dict[str, Any]:
    size = clues.ints("kernel_shape")
    options = {"kernel_size": size, "stride": clues.ints("strides"), "padding": clues.ints("pads")[: len(size)]}
    options |= {"num_dims": len(size), "out_channels": clues.dims[0], "groups": clues.number("group", 1)}  # type: ignore[dict-item]
    for field, name in (("dilation", "dilations"), ("output_padding", "output_padding")):
        with contextlib.suppress(LookupError):
            options[field] = clues.ints(name)
    return {field: [value] for field, value in options.items()} | {"has_bias": _BOTH}


def _pooling(clues: _Clues) -> dict[str, Any]:
    size = clues.ints("kernel_shape")
    window = {
        "pool_dims": [size],
        "pool_strides": [clues.ints("strides")],
        "pool_pads": [clues.ints("pads")[: len(size)]],
    }
    return window | {"pool_mode": ["max", "average", "average_no_pad"], "has_vectors": [True]}


def _normalization(clues: _Clues) -> dict[str, Any]:
    return {"epsilon": [clues.number("epsilon", 1e-5), *clues.numbers]}


def _neighbours(clues: _Clues) -> dict[str, Any]:
    size, alpha = clues.number("size"), clues.number("alpha")
    shape = {"lrn_beta": [clues.number("beta")], "lrn_k": [clues.number("bias")]}
    return shape | {"window_width": [size], "lrn_alpha": [alpha, alpha / max(size, 1)]}


def _select(clues: _Clues) -> dict[str, Any]:
    numbers = clues.numbers[:4]
    cases = {"constant_if_true": _BOTH, "constant_if_false": _BOTH}
    return cases | {
        "value": numbers[:1],
        "epsilon": numbers[:2],
        "value_if_true": numbers,
        "value_if_false": numbers[-2:],
    }


def _same_dims(clues: _Clues) -> dict[str, Any]:
    return {"dims": [clues.dims]}


# The values to try for each field.
_GUESSES: dict[str, Callable[[_Clues], dict[str, Any]]] = {
    **dict.fromkeys(["reshape", "tessellate", "crop", "weights_layer"], _same_dims),
    **dict.fromkeys(["convolution", "deconvolution"], _convolution),
    **dict.fromkeys(["instance_norm", "entrywise_batch_normalization", "batch_normalization"], _normalization),
    **dict.fromkeys(["variance", "covariance"], lambda clues: {"biased": _BOTH}),
    **dict.fromkeys(["in_top_k", "top_k_categorical_accuracy"], lambda clues: {"k": clues.counts}),
    # The share that it drops shows nowhere, so it drops nothing.
    **dict.fromkeys(["dropout", "selu_dropout"], lambda clues: {"keep_prob": [1.0]}),
    "bilinear_resize": lambda clues: {"height": [clues.dims[-2]], "width": [clues.dims[-1]]},
    "channelwise_fully_connected": lambda c: {"output_channel_dims": [c.dims[1:]], "bias": _BOTH, "transpose": _BOTH},
    "channelwise_softmax": lambda clues: {"dim": [0, -1], "single_dim_mode": _BOTH},
    "clamp": lambda clues: {"min": [clues.numbers[0]], "max": [clues.numbers[-1]]},
    "concatenation": lambda clues: {"axis": clues.axes},
    "constant": lambda clues: {"value": clues.numbers, "num_neurons": [clues.dims]},
    "cross_entropy": lambda clues: {"use_labels": _BOTH},
    "elu": lambda clues: {"alpha": [clues.number("alpha")]},
    "embedding": lambda clues: {"num_embeddings": clues.operand_shape(0)[:1], "embedding_dim": clues.dims[-1:]},
    "fully_connected": lambda clues: {"num_neurons": [math.prod(clues.dims)], "has_bias": _BOTH, "transpose": _BOTH},
    "gather": lambda clues: {"axis": [0, 1]},
    "layer_norm": lambda c: _normalization(c) | {"start_dim": c.axes, "scale": _BOTH, "bias": _BOTH},
    "leaky_relu": lambda clues: {"negative_slope": [clues.number("alpha")]},
    "local_response_normalization": _neighbours,
    "matmul": lambda clues: {"transpose_a": _BOTH, "transpose_b": _BOTH},
    "one_hot": lambda clues: {"size": [math.prod(clues.dims)]},
    "pooling": _pooling,
    "reduction": lambda clues: {"mode": ["sum", "mean"]},
    "scatter": lambda clues: {"dims": [clues.dims], "axis": [0, 1]},
    "select": _select,
    "slice": lambda clues: {"axis": clues.cuts[:1], "slice_points": clues.cuts[1:]},
    "softmax": lambda clues: {"softmax_mode": ["", "channel"]},
    "sort": lambda clues: {"descending": _BOTH},
    "weighted_sum": lambda clues: {"scaling_factors": [clues.factors]},
}
