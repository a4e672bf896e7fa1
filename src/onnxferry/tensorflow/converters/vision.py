"""Ops that sample images at given places, and that choose boxes."""

import functools
import itertools
import math
from collections.abc import Sequence

from onnxferry.tensorflow import containers
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.resizing import cubic_weight
from onnxferry.tensorflow.converters.windows import window_indices, windows
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import (
    TfSize,
    as_type,
    count_to,
    divide,
    larger,
    product,
    reshape,
    shaped,
    sizes,
    vector,
)
from onnxferry.tensorflow.tensors import Computed, TensorOperand, channels_last

#: Along one axis, the indices that a sample reads, each with its weight.
_Taps = list[tuple[TfTensor, TfTensor]]


def _reflected(x: TfTensor, low: float, high: TfTensor) -> TfTensor:
    span = high - low
    return tf.where(span > 0, high - tf.abs((x - low) % (2 * span) - span), tf.zeros_like(x))


def _taps(places: TfTensor, size: TfSize, mode: str, padding: str = "zeros", margin: float = 0.0) -> _Taps:
    """`margin` is how far beyond the outer elements' centres the mirrors stand."""
    last = as_type(size, places.dtype) - 1
    if mode != "cubic" and padding != "zeros":
        places = _reflected(places, -margin, last + margin) if padding == "reflection" and mode != "nearest" else places
        places = tf.clip_by_value(places, 0, last) if padding == "border" else places
    below, taps = tf.floor(places), []
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        index = tf.math.rint(places) if mode == "nearest" else below + offset
        if mode == "cubic":
            weight = cubic_weight(places - index, -0.75)
        else:
            weight = tf.ones_like(places) if mode == "nearest" else 1 - tf.abs(places - index)
        if padding == "zeros":
            weight = tf.where((index >= 0) & (index <= last), weight, tf.zeros_like(weight))
        elif padding == "reflection":
            index = tf.math.rint(_reflected(index, -margin, last + margin))
        taps.append((tf.cast(tf.where(index > 0, tf.minimum(index, last), tf.zeros_like(index)), tf.int64), weight))
    return taps


def _sampled(images: TfTensor, taps: Sequence[_Taps]) -> TfTensor:
    """Samples of channels-last images. The taps' first axis is the batch, and the result has the channels last."""
    batch, *spatial, channels = sizes(images)
    pixels, terms = reshape(images, [batch * product(spatial), channels]), []
    first = count_to(batch)[(..., *[None] * (taps[0][0][0].shape.rank - 1))]
    for corner in itertools.product(*taps):
        flat = first
        for (index, _), size in zip(corner, spatial, strict=True):
            flat = flat * size + index
        weight = functools.reduce(tf.multiply, (weight for _, weight in corner))
        terms.append(tf.math.multiply_no_nan(tf.gather(pixels, flat), weight[..., None]))
    return functools.reduce(tf.add, terms)


@converter("GridSample", precise=True)
def grid_sample(n: Call) -> TensorOperand:
    x, given = n.ranked_pair(0, 1)
    mode = n.attr("mode")
    padding, corners = n.attr("padding_mode"), n.attr("align_corners")
    grid, taps = given.get(), []
    dtype = x.dtype if x.dtype.is_floating else tf.float64
    for size, unit in zip(x.sizes()[2:], tf.unstack(tf.cast(grid, dtype), x.rank - 2, -1)[::-1], strict=True):
        length = as_type(size, dtype)
        places = divide(unit + 1, 2) * (length - 1) if corners else divide((unit + 1) * length - 1, 2)
        taps.append(_taps(places, size, mode, padding, 0.0 if corners else 0.5))
    order = channels_last(x.rank)
    return Computed(tf.cast(_sampled(tf.cast(x.get(order), dtype), taps), x.dtype), order)


@converter("DeformConv", precise=True)
def deform_conv(n: Call) -> TensorOperand:
    w = n.ranked(1)
    x, groups, offset_groups = n.ranked(0, w.rank), n.attr("group", 1), n.attr("offset_group", 1)
    (batch, channels, *spatial), (filters, each, *kernel) = x.sizes(), w.sizes()
    slides, rank = windows(n, spatial, kernel), len(spatial)
    counts = [slide.count for slide in slides]
    images, elements, positions = batch * offset_groups, product(kernel), product(counts)
    offsets, neighbours = reshape(n[2], [images, elements, rank, positions]), []
    for axis, slide in enumerate(slides):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = slide.kernel, slide.count
        regular = tf.broadcast_to(reshape(tf.transpose(window_indices(slide)), shape), vector([*kernel, *counts]))
        places = tf.cast(reshape(regular, [elements, positions]), x.dtype) + offsets[:, :, axis]
        neighbours.append(_taps(places, slide.size, "linear"))
    split = Computed(reshape(x.get(), [images, channels // offset_groups, *spatial]))
    samples = _sampled(split.get(channels_last(x.rank)), neighbours)
    if n.has(4):
        samples *= reshape(n[4], [images, elements, positions, 1])
    columns = reshape(tf.transpose(samples, [0, 3, 1, 2]), [batch, groups, each * elements, positions])
    y = tf.matmul(reshape(w.get(), [groups, filters // groups, each * elements]), columns)
    y = reshape(y, [batch, filters, positions])
    return Computed(reshape(y + n[3][:, None] if n.has(3) else y, [batch, filters, *counts]))


@converter("RoiAlign", precise=True)
def roi_align(n: Call) -> TensorOperand:
    order = channels_last(4)
    images, boxes, sources = n.ranked(0, 4).get(order), n.ranked(1, 2).get() * n.attr("spatial_scale"), n[2]
    bins, average = (n.attr("output_height"), n.attr("output_width")), n.attr("mode") == "avg"
    centred = n.attr("coordinate_transformation_mode") == "half_pixel"
    (_, height, width, channels), dtype = sizes(images), images.dtype

    def axis_taps(start: TfTensor, end: TfTensor, count: int, size: TfSize) -> _Taps:
        step = divide(end - start if centred else tf.maximum(end - start, 1), count)
        samples = as_type(n.attr("sampling_ratio"), dtype) if n.attr("sampling_ratio") > 0 else tf.math.ceil(step)
        within = divide((tf.range(tf.maximum(samples, 0)) + 0.5) * step, samples)
        places = (start + tf.range(count, dtype=dtype) * step)[:, None] + within
        last = as_type(size, dtype) - 1
        near = tf.cast((places >= -1) & (places <= last + 1), dtype)
        return [(index, weight * near) for index, weight in _taps(places, size, "linear", "border")]

    def pooled(place: TfTensor) -> list[TfTensor]:
        left, top, right, bottom = tf.unstack(boxes[place] - (0.5 if centred else 0), 4)
        image, terms = images[tf.cast(sources[place], tf.int64)], []
        for rows, row_weight in axis_taps(top, bottom, bins[0], height):
            for columns, weight in axis_taps(left, right, bins[1], width):
                weights = row_weight[:, :, None, None, None] * weight[..., None]
                terms.append(tf.gather(tf.gather(image, rows), columns, axis=2) * weights)
        # The largest of the weighted corners, not of the samples, is what ONNX's runtimes take.
        samples = functools.reduce(tf.add if average else tf.maximum, terms)
        y = (tf.reduce_mean if average else tf.reduce_max)(samples, [1, 3])
        return [tf.reshape(tf.where(tf.size(samples) > 0, y, tf.zeros_like(y)), [-1])]

    count = sizes(boxes)[0]
    (rows,) = containers.build_lists(count, [dtype], pooled)
    return Computed(reshape(containers.concat_list(rows, dtype, ()), [count, *bins, channels]), order)


@converter("NonMaxSuppression")
def non_max_suppression(n: Call) -> TfTensor:
    boxes, scores = n.ranked(0, 3).get(), n.ranked(1, 3).get()
    if n.attr("center_point_box"):
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = tf.concat([centres - halves, centres + halves], -1)
    batch, classes, count = sizes(scores)
    most = tf.cast(-larger(-larger(n.scalar(2, 0), 0), -count), tf.int32)
    overlap, least = (
        tf.reshape(n[place], []) if n.has(place) else default for place, default in ((3, 0.0), (4, -math.inf))
    )

    def chosen(place: TfTensor) -> list[TfTensor]:
        image, label = place // classes, place % classes
        kept = tf.cast(tf.image.non_max_suppression(boxes[image], scores[image, label], most, overlap, least), tf.int64)
        return [tf.stack([tf.zeros_like(kept) + image, tf.zeros_like(kept) + label, kept], 1)]

    (rows,) = containers.build_lists(batch * classes, [tf.int64], chosen)
    return shaped(containers.concat_list(rows, tf.int64, [3]), [None, 3])
