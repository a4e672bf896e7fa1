"""Resize, one axis after the other. Coordinates are float32, as in ONNX Runtime, so that ties fall the same way."""

import functools
from typing import Any

import numpy as np

from onnxferry.errors import UnsupportedError
from onnxferry.graph.op_attributes import resize_mode, resize_repeats, resizes_by_sizes
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import TfSize, all_known, along, as_type, count_to, divide, positive, shaped, vector
from onnxferry.tensorflow.tensors import Computed, TensorOperand

_NHWC = (0, 2, 3, 1)
_MOST_FOLDED = 2**14
# ONNX Runtime takes what is this near to the middle of two elements for a tie.
_TIE = 1e-6


def cubic_weight(distance: TfTensor, a: float) -> TfTensor:
    """Keys's kernel."""
    d = tf.abs(distance)
    far = tf.where(d < 2, ((d - 5) * d + 8) * d * a - 4 * a, tf.zeros_like(d))
    return tf.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)


def _float(number: Any) -> Any:
    return tf.cast(number, tf.float32) if tf.is_tensor(number) else np.float32(number)


def _whole(number: Any) -> TfSize:
    return tf.cast(number, tf.int64) if tf.is_tensor(number) else int(number)


def _ratio(a: Any, b: Any) -> Any:
    if all_known((a, b)):
        return _float(a) / _float(b) if b else np.float32(0)
    return divide(as_type(_float(a), tf.float32), _float(b))


def _floats(n: Call, place: int, count: int) -> list[Any]:
    found = n.const(place)
    return tf.unstack(tf.cast(n[place], tf.float32), count) if found is None else list(found.astype(np.float32))


def _targets(n: Call, old: list[TfSize], axes: list[int]) -> tuple[list[TfSize], list[Any]]:
    """The new size and the scale of each of the axes."""
    if not resizes_by_sizes(n.node):
        scales = _floats(n, 2, len(axes))
        return [
            s if all_known([f]) and f == 1 else _whole(_float(s) * f) for s, f in zip(old, scales, strict=True)
        ], scales
    new = n.ints(3, len(axes))
    scales = [_ratio(*pair) for pair in zip(new, old, strict=True)]
    policy = n.attr("keep_aspect_ratio_policy")
    if policy == "stretch":
        return new, scales
    known, computed = (min, tf.reduce_min) if policy == "not_larger" else (max, tf.reduce_max)
    scale = known(scales) if all_known(scales) else computed(scales)
    return [_whole(_float(size) * scale + np.float32(0.5)) for size in old], [scale] * len(axes)


@converter("Resize", precise=True, note="Integers only with `mode=nearest`.")
def resize(n: Call) -> TensorOperand:
    rank = next((n.tensor(place).count for place in (2, 3) if n.has(place) and n.tensor(place).count), None)
    x = n.ranked(0, None if n.attr("axes") else rank)
    resize_mode(n.attr, has_floats=x.dtype.is_floating)
    axes = [positive(axis, x.rank) for axis in n.attr("axes") or range(x.rank)]
    old = [x.sizes()[axis] for axis in axes]
    crops = n.attr("coordinate_transformation_mode") == "tf_crop_and_resize"
    region = _floats(n, 1, 2 * len(axes)) if crops else [np.float32(0)] * len(axes) + [np.float32(1)] * len(axes)
    targets = _targets(n, old, axes)
    built_in = _built_in(n, x, dict(zip(axes, zip(old, *targets, strict=True), strict=True)))
    x = x if built_in is None else Computed(x.get(_NHWC), _NHWC)
    y, outside = x.get(x.order), []
    for place, (axis, size, new, scale) in enumerate(zip(axes, old, *targets, strict=True)):
        held, start, end = x.axes.index(axis), region[place], region[len(axes) + place]
        if all_known((scale, start, end)) and (scale, start, end) == (1, 0, 1):
            continue
        sources = _sources(n, size, new, as_type(scale, tf.float32), start, end)
        resized = functools.partial(_resized, n, y, held, size, sources, as_type(scale, tf.float32))
        shape = [new if other == held else known for other, known in enumerate(y.shape)]
        if tf.is_tensor(scale) and not crops:
            # Most often it is the batch that has such a scale, and it is 1.
            y = shaped(tf.cond(scale == 1, functools.partial(tf.identity, y), resized), shape)
        else:
            y = shaped(resized(), shape)
        if crops:
            outside.append(along((sources < 0) | (sources > _float(size - 1)), held, x.rank))
    if outside:
        fill = tf.cast(n.attr("extrapolation_value"), y.dtype)
        y = tf.where(functools.reduce(tf.logical_or, outside), fill, y)
    if built_in is not None:
        y = n.profile.hint(y, built_in[0], x.get(_NHWC), vector(built_in[1], tf.int32), **built_in[2])
    return Computed(y, x.order)


def _built_in(
    n: Call, x: TensorOperand, changes: dict[int, tuple[TfSize, TfSize, Any]]
) -> tuple[str, list[TfSize], dict[str, bool]] | None:
    """LiteRT's own op, the new height and width, and options. `changes` has each old size, new size and scale."""
    if not n.profile.built_in_only or (x.rank, x.dtype) != (4, tf.float32) or not changes.keys() >= {2, 3}:
        return None
    if any(tf.is_tensor(scale) or scale != 1 for axis, (_, _, scale) in changes.items() if axis < 2):
        return None
    (old, new, scales), mapping = zip(changes[2], changes[3], strict=True), n.attr("coordinate_transformation_mode")
    is_whole = all_known(scales) and all(scale >= 2 and scale % 1 == 0 for scale in scales)
    if n.attr("mode") == "nearest":
        repeats = is_whole and resize_repeats(n.attr, scales)
        return ("RESIZE_NEAREST_NEIGHBOR", list(new), {"alignCorners": False}) if repeats else None
    # LiteRT's scale is the ratio of the sizes.
    by_sizes = resizes_by_sizes(n.node) and n.attr("keep_aspect_ratio_policy") == "stretch"
    is_ratio = is_whole or by_sizes or (all_known((*old, *scales)) and all(np.multiply(old, scales) == new))
    is_long = is_whole or (all_known(new) and min(new) > 1)
    fits = mapping in ("half_pixel", "align_corners", "asymmetric") or (mapping == "pytorch_half_pixel" and is_long)
    if n.attr("mode") != "linear" or n.attr("antialias") or not (is_ratio and fits):
        return None
    options = {"alignCorners": mapping == "align_corners", "halfPixelCenters": "half_pixel" in mapping}
    return "RESIZE_BILINEAR", list(new), options


def _sources(n: Call, size: TfSize, new: TfSize, scale: TfTensor, start: Any, end: Any) -> TfTensor:
    """Where in the input each element of the output lies."""
    mapping, places = n.attr("coordinate_transformation_mode"), tf.cast(count_to(new), tf.float32)
    old, count = as_type(_float(size), tf.float32), as_type(_float(new), tf.float32)
    if mapping == "asymmetric":
        return divide(places, scale)
    if mapping == "align_corners":
        return divide(places * (old - 1), count - 1)
    if mapping == "tf_crop_and_resize":
        spread = (old - 1) * start + divide(places * (end - start) * (old - 1), count - 1)
        return tf.where(count > 1, spread, (old - 1) * (start + end) * 0.5)
    if mapping == "half_pixel_symmetric":
        # ONNX Runtime takes the last steps in float64. LiteRT has that only in what is folded.
        is_folded = all_known((size, new)) and new <= _MOST_FOLDED and tf.get_static_value(scale) is not None
        wide = tf.float32 if n.profile.built_in_only and not is_folded else tf.float64
        if wide == tf.float32 and n.attr("mode") == "nearest":
            raise UnsupportedError(
                "LiteRT lacks the float64 that decides which pixel is nearest with half_pixel_symmetric. "
                f"Fix the sizes with --shape, at up to {_MOST_FOLDED:,}."
            )
        shift = tf.cast(old / 2 * (1 - divide(count, scale * old)), wide)
        return tf.cast(shift + divide(tf.cast(places, wide) + 0.5, tf.cast(scale, wide)) - 0.5, tf.float32)
    centres = divide(places + 0.5, scale) - 0.5
    return tf.where(count > 1, centres, 0.0) if mapping == "pytorch_half_pixel" else centres


def _resized(n: Call, x: TfTensor, axis: int, size: TfSize, sources: TfTensor, scale: TfTensor) -> TfTensor:
    def taken(places: TfTensor) -> TfTensor:
        return tf.gather(x, tf.maximum(tf.minimum(tf.cast(places, tf.int64), size - 1), 0), axis=axis)

    below, mode, rank = tf.floor(sources), n.attr("mode"), x.shape.rank
    if mode == "nearest":
        rest = sources - below
        up = {"round_prefer_floor": rest - 0.5 > _TIE, "round_prefer_ceil": rest - 0.5 >= -_TIE}
        up |= {"floor": rest > 1, "ceil": rest > 0}
        return taken(below + tf.cast(up[n.attr("nearest_mode")], tf.float32))
    support = 1 if mode == "linear" else 2
    squeeze = tf.minimum(scale, 1.0) if n.attr("antialias") else 1.0
    reach = tf.math.ceil(support / squeeze) if n.attr("antialias") else float(support)
    places = below[:, None] + tf.range(1 - reach, reach + 1)
    distances = tf.cast((places - sources[:, None]) * squeeze, x.dtype)
    weights = (
        tf.nn.relu(1 - tf.abs(distances)) if mode == "linear" else cubic_weight(distances, n.attr("cubic_coeff_a"))
    )
    if n.attr("exclude_outside"):
        weights *= tf.cast((places >= 0) & (places < _float(size)), x.dtype)
    if n.attr("exclude_outside") or n.attr("antialias"):
        weights = tf.math.divide_no_nan(weights, tf.reduce_sum(weights, 1, keepdims=True))
    if n.attr("antialias"):
        return tf.reduce_sum(taken(places) * weights[(..., *[None] * (rank - axis - 1))], axis + 1)
    terms = (taken(places[:, tap]) * along(weights[:, tap], axis, rank) for tap in range(2 * support))
    return functools.reduce(tf.add, terms)
