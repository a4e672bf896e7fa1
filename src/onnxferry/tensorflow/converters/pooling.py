"""Pools. What TensorFlow's own cannot do is gathered and reduced, one axis after the other."""

import math
from collections.abc import Callable, Sequence

from onnxferry.graph.padding import Window
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.reduction import axis_by_axis, opaque
from onnxferry.tensorflow.converters.windows import (
    around,
    batch_safe,
    data_format,
    overhang,
    padded,
    window_indices,
    windows,
)
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import along, count_to, is_exactly, product, reshape, sizes, vector
from onnxferry.tensorflow.tensors import Computed, TensorOperand


def _geometry(n: Call) -> tuple[TensorOperand, list[Window]]:
    x = n.ranked(0, len(n.attr("kernel_shape")) + 2)
    return x, windows(n, x.sizes()[2:], n.attr("kernel_shape"))


def gathered(x: TfTensor, axis: int, slide: Window, fill: float) -> TfTensor:
    """The windows along one axis. A new axis after it holds their elements."""
    pads = [(slide.before, overhang(slide)) if other == axis else (0, 0) for other in range(x.shape.rank)]
    return tf.gather(padded(x, pads, fill), window_indices(slide) + slide.before, axis=axis)


def _pooled(
    n: Call, x: TensorOperand, slides: Sequence[Window], fill: float, reduce: Callable[..., TfTensor]
) -> TensorOperand:
    """The largest element or the mean of each window, with `fill` for the padding."""
    has_kernel = len(slides) == 2 or (len(slides) == 3 and not n.profile.built_in_only)
    if x.dtype != tf.float32 or not has_kernel or any(slide.dilation > 1 for slide in slides):
        y = x.get(x.order)
        for axis, slide in enumerate(slides, 2):
            y = reduce(gathered(y, x.axes.index(axis), slide, fill), x.axes.index(axis) + 1)
        return Computed(y, x.order)
    order = n.image_order(x.rank, x.dtype)
    last = order is not None
    pads = [(slide.before, overhang(slide) if n.attr("ceil_mode") else slide.after) for slide in slides]
    y = padded(x.get(order), around(pads, (0, 0), last), fill)
    pool = tf.nn.max_pool if reduce is tf.reduce_max else tf.nn.avg_pool
    kernel, strides = [slide.kernel for slide in slides], [slide.stride for slide in slides]
    y = pool(y, around(kernel, 1, last), around(strides, 1, last), "VALID", data_format(len(slides), last))
    return batch_safe(n, y, [*x.sizes()[:2], *(slide.count for slide in slides)], order)


@converter("MaxPool", precise=True)
def max_pool(n: Call) -> TensorOperand | tuple[TensorOperand, TfTensor]:
    x, slides = _geometry(n)
    lowest = -math.inf if x.dtype.is_floating else x.dtype.min
    if not n.wants(1):
        return _pooled(n, x, slides, lowest, tf.reduce_max)
    y, shape = x.get(), x.sizes()
    # With storage_order, the first spatial axis counts fastest.
    axes = [0, 1, *(reversed(range(2, x.rank)) if n.attr("storage_order") else range(2, x.rank))]
    places = tf.transpose(reshape(count_to(product(shape)), [shape[axis] for axis in axes]), axes)
    # From the last axis to the first, so that of equal elements the first in the input wins.
    for axis, slide in reversed(list(enumerate(slides, 2))):
        values, found = gathered(y, axis, slide, lowest), gathered(places, axis, slide, -1)
        best = tf.reduce_max(values, axis + 1, keepdims=True)
        first = tf.argmax(tf.cast(((values == best) | (values != values)) & (found >= 0), tf.int32), axis + 1)
        y = tf.squeeze(best, [axis + 1])
        places = tf.reduce_sum(found * tf.one_hot(first, slide.kernel, axis=axis + 1, dtype=tf.int64), axis + 1)
    return Computed(y), places


@converter("AveragePool", precise=True, note="Not where a dilated window passes the pads and `count_include_pad=1`.")
def average_pool(n: Call) -> TensorOperand:
    x, slides = _geometry(n)
    means = _pooled(n, x, slides, 0, tf.reduce_mean)
    y, with_pads = means.get(means.order), n.attr("count_include_pad")
    for axis, slide in enumerate(slides, 2):
        if not (is_exactly(slide.before, 0) and is_exactly(overhang(slide), 0)):
            low, high = (-slide.before, slide.size + slide.after) if with_pads else (0, slide.size)
            counted = tf.reduce_sum(
                tf.cast((window_indices(slide) >= low) & (window_indices(slide) < high), y.dtype), 1
            )
            y *= along(slide.kernel / tf.maximum(counted, 1), means.axes.index(axis), x.rank)
    return Computed(y, means.order)


@converter("LpPool", precise=True)
def lp_pool(n: Call) -> TensorOperand:
    (x, slides), p = _geometry(n), n.attr("p")
    means = _pooled(n, Computed(tf.abs(x.get(x.order)) ** p, x.order), slides, 0, tf.reduce_mean)
    return Computed((means.get(means.order) * math.prod(n.attr("kernel_shape"))) ** (1 / p), means.order)


@converter("GlobalAveragePool GlobalMaxPool GlobalLpPool", precise=True)
def global_pool(n: Call) -> TensorOperand:
    x = n.ranked(0)
    y, axes = x.get(x.order), [x.axes.index(axis) for axis in range(2, x.rank)]
    if n.node.op_type == "GlobalLpPool":
        return Computed(tf.reduce_sum(tf.abs(y) ** n.attr("p"), axes, keepdims=True) ** (1 / n.attr("p")), x.order)
    if n.node.op_type == "GlobalMaxPool":
        return Computed(tf.reduce_max(opaque(y), axes, keepdims=True), x.order)
    return Computed(axis_by_axis(tf.reduce_mean, y, axes), x.order)


@converter("MaxUnpool")
def max_unpool(n: Call) -> TfTensor:
    kernel = n.attr("kernel_shape")
    x, rank = n.ranked(0, len(kernel) + 2).get(), len(kernel)
    batch, channels, *spatial = sizes(x)
    grown = [slide.size for slide in windows(n, spatial, kernel)]
    shape = n.ints(2, rank + 2) or [batch, channels, *grown]
    zeros = tf.zeros(vector([product(shape)]), x.dtype)
    return reshape(tf.tensor_scatter_nd_update(zeros, tf.reshape(n[1], [-1, 1]), tf.reshape(x, [-1])), shape)


@converter("Col2Im", precise=True)
def col2im(n: Call) -> TfTensor:
    x, image = n.ranked(0, 3).get(), n.ints(1)
    slides = windows(n, image, n.ints(2, len(image)))
    # For each element of a block and each block, its place in the image, or a negative number outside it.
    places, inside = tf.zeros([1, 1], tf.int64), tf.ones([1, 1], tf.bool)
    for slide in slides:
        read, (elements, blocks) = tf.transpose(window_indices(slide))[None, :, None, :], sizes(places)
        shape = [elements * slide.kernel, blocks * slide.count]
        places = reshape(places[:, None, :, None] * slide.size + read, shape)
        inside = reshape(inside[:, None, :, None] & (read >= 0) & (read < slide.size), shape)
    (batch, rows, blocks), elements = sizes(x), sizes(places)[0]
    columns = tf.transpose(reshape(x, [batch * (rows // elements), elements, blocks]), [1, 2, 0])
    sums = tf.math.unsorted_segment_sum(columns, tf.where(inside, places, -1), vector([product(image)])[0])
    return reshape(tf.transpose(sums), [batch, rows // elements, *image])
