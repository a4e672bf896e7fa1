"""Convolutions. TensorFlow has them for two and three spatial axes, so a single one gets a second."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxferry.analysis.size_checks import convolution_problem
from onnxferry.errors import UnsupportedError
from onnxferry.graph.padding import Window, transposed_cuts
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.reduction import opaque
from onnxferry.tensorflow.converters.windows import (
    around,
    batch_safe,
    cropped,
    data_format,
    padded,
    windows,
)
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import (
    TfSize,
    all_known,
    along,
    is_exactly,
    larger,
    reshape,
    shaped,
    size_of,
    sizes,
    vector,
)
from onnxferry.tensorflow.tensors import Computed, Order, Reshaped, TensorOperand
from onnxferry.tensorflow.types import HALVES, DType

_NOTE = "Up to 3 spatial axes."
_UNIT = Window(1, 1, 1, 1, 0, 0, 1)


@converter("Conv", note=_NOTE)
def conv(n: Call) -> TensorOperand:
    w, x = n.ranked_pair(1, 0)
    return convolve(n, x, w, n[2])


def convolve(n: Call, x: TensorOperand, w: TensorOperand, bias: TfTensor) -> TensorOperand:
    # TensorFlow would take channels that do not fit for groups.
    if cause := convolution_problem(n.node, x.shape or (), w.shape or (), None):
        raise UnsupportedError(cause)
    slides, groups = windows(n, x.sizes()[2:], w.sizes()[2:]), n.attr("group")
    planes = [_UNIT, *slides] if len(slides) == 1 else slides

    def compute(image: TfTensor, kernel: TfTensor, last: bool) -> TfTensor:
        return (_conv2d if len(planes) == 2 else _conv3d)(image, kernel, planes, groups, last)

    shape = [x.sizes()[0], w.sizes()[0], *(slide.count for slide in slides)]
    y, order = _in_layout(n, x, w, compute)
    result = batch_safe(n, y, shape, order)
    if bias is None and y.dtype == x.dtype:
        return result
    if isinstance(result, Reshaped) and y.op.type == "Conv2D" and order and x.count is None and y.dtype == x.dtype:
        # TensorFlow's optimizer fuses this bias into the kernel.
        return Reshaped(tf.nn.bias_add(y, bias), result.held_sizes, order)
    return Computed(_finished(result.get(order), bias, order, x.dtype), order)


def _finished(y: TfTensor, bias: TfTensor, order: Order, dtype: DType) -> TfTensor:
    if bias is not None:
        bias = tf.cast(bias, y.dtype)
        y = tf.nn.bias_add(y, bias) if order else y + along(bias, 1, y.shape.rank)
    return tf.cast(y, dtype)


def _in_layout(
    n: Call, x: TensorOperand, w: TensorOperand, compute: Callable[[TfTensor, TfTensor, bool], TfTensor]
) -> tuple[TfTensor, Order]:
    """Gives `compute` an image in the device's layout, a kernel in TensorFlow's, and whether channels are last."""
    if not 3 <= x.rank <= 5:
        raise UnsupportedError(f"TensorFlow has no convolution over {x.rank - 2} axes.")
    order = n.image_order(x.rank, x.dtype)
    last = order is not None
    # Only on a GPU are 16-bit convolutions worth their lower precision.
    dtype = tf.float32 if x.dtype in HALVES and last else x.dtype
    image, kernel = tf.cast(x.get(order), dtype), tf.cast(w.get((*range(2, w.rank), 1, 0)), dtype)
    added = 1 if last else 2
    y = compute(tf.expand_dims(image, added), kernel[None], last) if x.rank == 3 else compute(image, kernel, last)
    return tf.squeeze(y, [added]) if x.rank == 3 else y, order


def _conv2d(x: TfTensor, kernel: TfTensor, slides: Sequence[Window], groups: int, last: bool) -> TfTensor:
    pads = around([(slide.before, slide.after) for slide in slides], (0, 0), last)
    flat = [size for pair in pads for size in pair]
    form: dict[str, Any] = {"padding": "VALID", "data_format": data_format(2, last)}
    form["strides"] = around([slide.stride for slide in slides], 1, last)
    dilations = [slide.dilation for slide in slides]
    height, width, each, filters = sizes(kernel)
    if groups > 1 and is_exactly(each, 1) and slides[0].stride == slides[1].stride and max(dilations) == 1:
        kernel = reshape(kernel, [height, width, groups, filters // groups])
        return tf.raw_ops.DepthwiseConv2dNative(input=padded(x, pads), filter=kernel, **form)
    if all_known(flat) and any(flat):
        form |= {"padding": "EXPLICIT", "explicit_paddings": flat}
    else:
        x = padded(x, pads)
    y = tf.raw_ops.Conv2D(input=x, filter=kernel, dilations=around(dilations, 1, last), **form)
    # Without oneDNN, the optimizer would fuse the bias into a kernel that has no groups.
    return y if groups == 1 else opaque(y)


def _conv3d(x: TfTensor, kernel: TfTensor, slides: Sequence[Window], groups: int, last: bool) -> TfTensor:
    # The plain CPU kernel has neither dilations nor groups.
    x = padded(x, around([(slide.before, slide.after) for slide in slides], (0, 0), last))
    form = {
        "strides": around([s.stride for s in slides], 1, last),
        "padding": "VALID",
        "data_format": data_format(3, last),
    }
    kernel = dilated(kernel, [slide.dilation for slide in slides])
    return _by_group(
        lambda part, weights: tf.raw_ops.Conv3D(input=part, filter=weights, **form), x, kernel, groups, last
    )


def _by_group(
    compute: Callable[[TfTensor, TfTensor], TfTensor], x: TfTensor, kernel: TfTensor, groups: int, last: bool
) -> TfTensor:
    if groups == 1:
        return compute(x, kernel)
    axis = -1 if last else 1
    return tf.concat(list(map(compute, tf.split(x, groups, axis), tf.split(kernel, groups, -1))), axis)


def dilated(kernel: TfTensor, dilations: Sequence[int]) -> TfTensor:
    """With zeros between its elements."""
    for axis, dilation in enumerate(dilations):
        if dilation > 1:
            shape = sizes(kernel)
            shape[axis] *= dilation
            spaced = reshape(tf.stack([kernel, *[tf.zeros_like(kernel)] * (dilation - 1)], axis + 1), shape)
            kernel = cropped(spaced, [(0, (dilation - 1) * (other == axis)) for other in range(len(shape))])
    return kernel


@converter("ConvTranspose", note=_NOTE)
def conv_transpose(n: Call) -> TensorOperand:
    w, x = n.ranked_pair(1, 0)
    slides = windows(n, x.sizes()[2:], w.sizes()[2:])
    full, strides, dilations = [s.extent for s in slides], [s.stride for s in slides], [s.dilation for s in slides]
    cuts = transposed_cuts(n.attr, slides)
    if len(slides) == 1:
        cuts, full, strides, dilations = [(0, 0), *cuts], [1, *full], strides * 2, [1, *dilations]

    def compute(image: TfTensor, kernel: TfTensor, last: bool) -> TfTensor:
        y = _spread(image, dilated(kernel, dilations), full, strides, n.attr("group"), last)
        y = padded(y, around([(larger(-before, 0), larger(-after, 0)) for before, after in cuts], (0, 0), last))
        return cropped(y, around([(larger(before, 0), larger(after, 0)) for before, after in cuts], (0, 0), last))

    y, order = _in_layout(n, x, w, compute)
    return Computed(_finished(y, n[2], order, x.dtype), order)


def _spread(x: TfTensor, kernel: TfTensor, full: list[TfSize], strides: list[int], groups: int, last: bool) -> TfTensor:
    """The transposed convolution without pads, whose spatial sizes are `full`."""
    form = {"strides": around(strides, 1, last), "padding": "VALID", "data_format": data_format(len(full), last)}
    batch, (*window, filters, channels) = size_of(x, 0), sizes(kernel)
    op = tf.raw_ops.Conv2DBackpropInput if len(full) == 2 else tf.raw_ops.Conv3DBackpropInputV2
    if groups > 1 and is_exactly(filters, 1) and len(full) == 2 and strides[0] == strides[1]:
        op = tf.raw_ops.DepthwiseConv2dNativeBackpropInput
        kernel, filters, groups = reshape(kernel, [*window, groups, channels // groups]), groups, 1
    shape = [batch, *full, filters] if last else [batch, filters, *full]
    wanted = vector(shape, tf.int32)

    def compute(part: TfTensor, weights: TfTensor) -> TfTensor:
        return shaped(op(input_sizes=wanted, filter=weights, out_backprop=part, **form), shape)

    return _by_group(compute, x, kernel, groups, last)
