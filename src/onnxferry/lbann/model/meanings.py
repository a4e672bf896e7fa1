"""Rewrites each layer's parameters into today's fields, with defaults filled in and changed meanings settled."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from typing import Any

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model import releases
from onnxferry.lbann.model.limits import MAX_RANK
from onnxferry.lbann.model.network import Layer, UnknownMeaning
from onnxferry.lbann.model.operator_messages import OPERATORS, NotEqual
from onnxferry.lbann.model.releases import Span
from onnxferry.lbann.model.schema import Message

_TARGET_FIELDS = {
    "classification": "labels",
    "regression": "responses",
    "reconstruction": "samples",
    "label_reconstruction": "label_reconstruction",
}
_NO_TARGET = ("na", "NA", "N/A")


def normalize(layer: Layer, span: Span) -> None:
    """The layer's children must be known."""
    if rule := _RULES.get(layer.kind):
        layer.params = rule(layer, layer.params, span)
    if layer.hint is not None and _ignores_hints(layer, span):
        layer.hint = None


def _ignores_hints(layer: Layer, span: Span) -> bool:
    """The old entry-wise layers kept their parent's shape. The operator layers that replaced them take a hint's."""
    if layer.kind == "relu":
        return span.is_after(releases.RELU_TAKES_HINTS) is False
    return layer.kind in OPERATORS and not layer.is_operator


def _input(layer: Layer, params: messages.InputLayer, span: Span) -> Message:
    if params.data_field:
        return params.replace(output_fields=(params.data_field,))
    mode = params.target_mode
    if not mode:
        one_output = span.is_after(releases.BARE_INPUT_HAS_ONE_OUTPUT)
        # Only a second child shows the difference, and a third was legal with one output alone.
        if one_output is None and len(layer.children) == 2:
            cause = f"its second child, {layer.children[1]!r}, reads the labels up to LBANN 0.101, and then the samples"
            layer.doubt = _unknown_release(cause, releases.BARE_INPUT_HAS_ONE_OUTPUT, "0.101", "0.102")
        mode = "na" if one_output or (one_output is None and len(layer.children) != 2) else "classification"
    if mode in _NO_TARGET:
        return params.replace(output_fields=("samples",))
    if mode not in _TARGET_FIELDS:
        raise layer.error(f"unknown target_mode {mode!r}. Use one of {', '.join(_TARGET_FIELDS)} or N/A.")
    if len(layer.children) > 2:
        raise layer.error(f"it has two outputs, samples and targets, but {len(layer.children)} children.")
    return params.replace(output_fields=("samples", _TARGET_FIELDS[mode]))


def _fully_connected(layer: Layer, params: messages.FullyConnected, span: Span) -> Message:
    if params.num_neurons and span.is_after(releases.FULLY_CONNECTED_IGNORES_READER):
        layer.sized_by_reader = False
    return params


def _convolution(layer: Layer, params: messages.Convolution, span: Span) -> Message:
    old_fields = [name for name in params.given() if name in messages.OldConvolution.FIELDS]
    if not old_fields:
        count = _dimension_count(layer, params.num_dims)
        settled: dict[str, Any] = {
            "out_channels": params.out_channels,
            "kernel_size": _per_dimension(params.kernel_size, count, 0),
            "padding": _per_dimension(params.padding, count, 0),
            "stride": _per_dimension(params.stride, count, 1),
            "dilation": _per_dimension(params.dilation, count, 1),
            "groups": 1 if params.groups is None else params.groups,
            "has_bias": params.has_bias is None or params.has_bias,
        }
    else:
        settled = _old_convolution(layer, params, old_fields)
    if isinstance(params, messages.Deconvolution):
        settled["output_padding"] = _per_dimension(params.output_padding, len(settled["kernel_size"]), 0)
    return type(params)(place=params.place, **settled)


def _old_convolution(layer: Layer, params: messages.Convolution, old_fields: list[str]) -> dict[str, Any]:
    new_fields = ("out_channels", "kernel_size", "padding", "stride", "dilation", "groups")
    if mixed := [name for name in new_fields if params.has(name)]:
        raise layer.error(
            f"{old_fields[0]} is from LBANN 0.102 or older and {mixed[0]} from 0.103 or newer, which differ in their "
            "defaults. Write the layer in one form."
        )
    if params.has_vectors:
        kernel, padding, stride = params.conv_dims, params.conv_pads, params.conv_strides
        dilation = params.conv_dilations or (1,) * len(kernel)
    else:
        sizes = params.conv_dims_i, params.conv_pads_i, params.conv_strides_i, params.conv_dilations_i or 1
        kernel, padding, stride, dilation = ((size,) * _dimension_count(layer, params.num_dims) for size in sizes)
    return {
        "out_channels": params.num_output_channels,
        "kernel_size": kernel,
        "padding": padding,
        "stride": stride,
        "dilation": dilation,
        "groups": params.num_groups or 1,
        "has_bias": bool(params.has_bias),
    }


def _pooling(layer: Layer, params: messages.Pooling, span: Span) -> Message:
    if params.has_vectors:
        return params
    count = _dimension_count(layer, params.num_dims)
    return params.replace(
        pool_dims=(params.pool_dims_i,) * count,
        pool_pads=(params.pool_pads_i,) * count,
        pool_strides=(params.pool_strides_i,) * count,
    )


def _upsample(layer: Layer, params: messages.Upsample, span: Span) -> Message:
    if params.has_vectors:
        return params
    return params.replace(scale_factors=(params.scale_factors_i,) * _dimension_count(layer, params.num_dims))


def _axis(layer: Layer, params: messages.SliceLayer | messages.Concatenation, span: Span) -> Message:
    axes = {value for name, value in params.given().items() if name.endswith("axis")}
    if len(axes) > 1:
        raise layer.error("it gives its axis twice, with different values. Remove one.")
    return params.replace(axis=axes.pop() if axes else 0)


def _batch_normalization(layer: Layer, params: messages.BatchNormalization, span: Span) -> Message:
    if params.epsilon:
        return params
    has_default = span.is_after(releases.BATCH_NORM_EPSILON_DEFAULT)
    if has_default is None and span.is_after(releases.RELEASES["0.98"]) is False:
        cause = "its absent epsilon is 0 until shortly before LBANN 0.98, and then 1e-5"
        layer.doubt = _unknown_release(cause, releases.BATCH_NORM_EPSILON_DEFAULT, "0.97", "0.98")
        has_default = False
    return params if has_default is False else params.replace(epsilon=1e-5)


def _sample_norm(layer: Layer, params: messages.InstanceNorm, span: Span) -> Message:
    biased = span.is_after(releases.BIASED_VARIANCE)
    if biased is None:
        # Without an input's data_field or an operator layer, the file is most likely from an older release.
        biased = span.start > releases.RELEASES["0.102"]
        cause = "its variance divides by n - 1 up to LBANN 0.102, and then by n"
        layer.doubt = _unknown_release(cause, releases.BIASED_VARIANCE, "0.102", "0.103")
    return params.replace(unbiased=not biased, epsilon=1e-5 if params.epsilon is None else params.epsilon)


def _softmax(layer: Layer, params: messages.Softmax, span: Span) -> Message:
    old = span.is_after(releases.CPU_SOFTMAX_WITHOUT_FLOOR) is False
    return params.replace(floor_on_cpu=old or layer.data_layout == "model_parallel")


def _noise(layer: Layer, params: messages.Gaussian | messages.Uniform, span: Span) -> Message:
    if params.has("training_only"):
        return params
    cause = "it gives its mean at inference up to LBANN 0.99, and then draws noise"
    return params.replace(training_only=_as_in_0_99(layer, span, releases.NOISE_AT_INFERENCE, cause))


def _not_equal(layer: Layer, params: NotEqual, span: Span) -> Message:
    if layer.is_operator:
        return params
    cause = "on a GPU it gives 1 for equal entries up to LBANN 0.99, and then 0"
    inverted = _as_in_0_99(layer, span, releases.GPU_NOT_EQUAL_CORRECTED, cause)
    if layer.doubt and layer.doubt.change == releases.GPU_NOT_EQUAL_CORRECTED:
        layer.doubt = replace(layer.doubt, only_on_gpu=True)
    return params.replace(inverted_on_gpu=inverted)


def _as_in_0_99(layer: Layer, span: Span, change: date, cause: str) -> bool:
    """Whether a meaning that changed between 0.99 and 0.100 is the old one. If unknown, the layer notes that."""
    if (changed := span.is_after(change)) is not None:
        return not changed
    layer.doubt = _unknown_release(cause, change, "0.99", "0.100")
    return span.start <= releases.RELEASES["0.99"] and span.end <= releases.RELEASES["0.100"]


def _unknown_release(cause: str, change: date, before: str, after: str) -> UnknownMeaning:
    return UnknownMeaning(cause, f"Add --lbann-version with that release, such as {before} or {after}.", change)


def _per_dimension(values: tuple[int, ...], count: int, default: int) -> tuple[int, ...]:
    return values if len(values) > 1 else (values or (default,)) * count


def _dimension_count(layer: Layer, count: int) -> int:
    if count > MAX_RANK:
        raise layer.error(f"num_dims is {count}, past the limit of {MAX_RANK}.")
    return count


_RULES: dict[str, Callable[[Layer, Any, Span], Message]] = {
    "input": _input,
    "fully_connected": _fully_connected,
    "convolution": _convolution,
    "deconvolution": _convolution,
    "pooling": _pooling,
    "upsample": _upsample,
    "slice": _axis,
    "concatenation": _axis,
    "batch_normalization": _batch_normalization,
    "layer_norm": _sample_norm,
    "instance_norm": _sample_norm,
    "softmax": _softmax,
    "gaussian": _noise,
    "uniform": _noise,
    "not_equal": _not_equal,
}
