"""The changes of meaning or signature from opset 14 on, but for those in `changes_of_types`."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import dims
from onnxferry.graph.builder import Operand
from onnxferry.graph.built_sizes import BuiltSize
from onnxferry.graph.expressions import END
from onnxferry.graph.op_attributes import resizes_by_sizes, split_lengths
from onnxferry.graph.padding import may_start_in_padding, node_window
from onnxferry.opsets.edit import Edit, NoEqualError
from onnxferry.opsets.table import down, up

_DOUBLE = ir.DataType.DOUBLE
_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"
# What a reduction over no axes does to each element. The others leave it as it is.
_OVER_NO_AXES = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log", "ReduceSumSquare": "Mul"}
_OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}


@up(14, "BatchNormalization")
def _no_training(e: Edit) -> None:
    if any(value.name for value in e.draft.outputs[1:]):
        raise NoEqualError("it is in training mode.")
    e.draft.resize_outputs(1)


@down(14, "Reshape")
def _zero_copies_size(e: Edit) -> None:
    if not e.take("allowzero", 0) or ((known := e.array(1)) is not None and known.all()):
        return
    before, after = e.shape() or (), dims(e.node.outputs[0])
    if after is not None and all(
        (isinstance(size, int) and size > 0) or (size is not None and size in before[axis : axis + 1])
        for axis, size in enumerate(after)
    ):
        return
    if not (rank := e.size(1, 0)):
        raise NoEqualError("it has allowzero=1, and the rank of its result is unknown.")
    # A zero in the shape now copies the input's size, so the input is first given its zeros in the same places.
    column = e.b.Reshape(e.input(0), [-1] + [1] * (rank - 1))
    e.set_input(0, e.b.Expand(column, e.b.cast(e.b.cast(e.input(1), ir.DataType.BOOL), ir.DataType.INT64)))


@down(15, "Shape")
def _whole_shape(e: Edit) -> None:
    start, end = e.take("start", 0), e.take("end")
    if start or end is not None:
        e.follow(0, lambda shape: e.b.Slice(shape, [start], [END if end is None else end]))


@up(16, "RoiAlign")
def _no_shift(e: Edit) -> None:
    e.set(coordinate_transformation_mode="output_half_pixel")


@down(16, "RoiAlign")
def _only_no_shift(e: Edit) -> None:
    if e.take("coordinate_transformation_mode") != "output_half_pixel":
        raise NoEqualError("coordinate_transformation_mode=half_pixel came with opset 16.")


@up(13, "ReduceSum")
@up(18, _REDUCTIONS)
def _axes_input(e: Edit) -> None:
    e.attribute_to_input("axes", 1)


@down(13, "ReduceSum")
@down(18, _REDUCTIONS)
def _axes_attribute(e: Edit) -> None:
    axes, keeps_all = e.take_constant(1, "axes"), e.take("noop_with_empty_axes", 0)
    if axes:
        e.set(axes=axes)
    elif keeps_all:
        e.take("keepdims")
        e.draft.op_type = _OVER_NO_AXES.get(e.draft.op_type, "Identity")
        e.set_input(1, e.input(0) if e.draft.op_type == "Mul" else None)


@down(18, "LpPool")
@down(19, "AveragePool")
def _no_dilations(e: Edit) -> None:
    if set(e.get("dilations", ())) <= {1}:
        e.take("dilations")


@down(18, "Pad")
def _pads_of_all_axes(e: Edit) -> None:
    if e.has(3):
        axes = e.take_constant(3, "axes")
        places = _places(e, axes)
        beginnings = [2 * len(axes) if place is None else place for place in places]
        ends = [2 * len(axes) if place is None else len(axes) + place for place in places]
        e.set_input(1, _picked(e, 1, np.zeros(1, np.int64), beginnings + ends))


@down(18, "Resize")
def _sizes_of_all_axes(e: Edit) -> None:
    if (axes := e.take("axes")) is None:
        return
    if e.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NoEqualError("cropping along chosen axes came with opset 18.")
    places = _places(e, axes)
    order = [len(axes) + axis if place is None else place for axis, place in enumerate(places)]
    e.set_input(1, None)
    if resizes_by_sizes(e.node):
        e.set_input(3, _picked(e, 3, e.b.Shape(e.input(0)), order))
    else:
        if e.has(3):
            e.set_input(3, None)
        e.set_input(2, _picked(e, 2, np.ones(len(places), np.float32), order))


def _places(e: Edit, axes: list[int]) -> list[int | None]:
    """For each axis of the first input, its place among these."""
    places = {axis + e.rank() if axis < 0 else axis: place for place, axis in enumerate(axes)}
    return [places.get(axis) for axis in range(e.rank())]


def _picked(e: Edit, place: int, more: Operand, order: list[int]) -> Operand:
    """These elements of an input that is followed by `more`."""
    if isinstance(more, np.ndarray) and (known := e.array(place)) is not None:
        return np.concatenate([known, more])[order]
    return e.b.Gather(e.b.Concat(e.input(place), more, axis=0), order)


@down(18, "ScatterElements ScatterND")
def _no_extremes(e: Edit) -> None:
    _refuse_choice(e, "reduction", 18, "max", "min")


def _refuse_choice(e: Edit, attribute: str, version: int, *choices: str) -> None:
    if e.get(attribute) in choices:
        raise NoEqualError(f"{attribute}={e.get(attribute)} came with opset {version}.")


@up(18, "Split")
def _count_parts(e: Edit) -> None:
    if not e.has(1):
        e.set(num_outputs=len(e.draft.outputs))


@down(18, "Split")
def _uneven_parts(e: Edit) -> None:
    count, axis, b = e.take("num_outputs", 1), e.get("axis", 0), e.b
    if count < 2 or e.has(1):
        return
    if (size := e.size(0, axis)) is None:
        lengths = split_lengths(BuiltSize(b.op, b.Gather(b.Shape(e.input(0)), [axis])), count)
        e.set_input(1, b.Concat(*(length.value for length in lengths), axis=0))
    elif size % count:
        e.set_input(1, split_lengths(size, count))


@down(19, "Pad")
def _no_wrapping(e: Edit) -> None:
    _refuse_choice(e, "mode", 19, "wrap")


@down(19, "Resize")
def _no_symmetry(e: Edit) -> None:
    _refuse_choice(e, "coordinate_transformation_mode", 19, "half_pixel_symmetric")


@up(20, "DFT")
def _axis_input(e: Edit) -> None:
    e.attribute_to_input("axis", 2, default=1)


@down(20, "DFT")
def _axis_attribute(e: Edit) -> None:
    (axis,) = e.take_constant(2, "axis") or [-2]
    e.set(axis=axis if axis >= 0 or e.shape() is None else axis + e.rank())


def grid_sample_mode(mode: str, opset: int) -> str:
    """What GridSample calls a mode at an opset. Until it took volumes, two had "bi" before their names."""
    plain = mode.removeprefix("bi")
    return f"bi{plain}" if opset < 20 and plain in ("linear", "cubic") else plain


@up(20, "GridSample")
def _modes_of_any_rank(e: Edit) -> None:
    e.set(mode=grid_sample_mode(e.get("mode", "linear"), 20))


@down(20, "GridSample")
def _modes_of_images(e: Edit) -> None:
    if e.rank() != 4:
        raise NoEqualError("before opset 20 it takes only images with two spatial axes.")
    e.set(mode=grid_sample_mode(e.get("mode", "linear"), 19))


@up(21, "GroupNormalization")
def _scale_by_channel(e: Edit) -> None:
    """Scale and bias had a value for each group, and now have one for each channel."""
    b = e.b
    repeats = b.Concat([1], b.Div(b.Shape(e.input(0), start=1, end=2), e.get("num_groups")), axis=0)
    for place in (1, 2):
        e.set_input(place, b.Reshape(b.Expand(b.Reshape(e.input(place), [-1, 1]), repeats), [-1]))
    if e.dtype() == _DOUBLE:
        e.set(stash_type=int(_DOUBLE))


@down(22, "AveragePool MaxPool")
def _windows_in_padding(e: Edit) -> None:
    """Since opset 22, rounding up adds no window that would start in the padding at the end.

    Such a window has no elements, and runtimes always left it out, so raising changes nothing. But for the older
    versions onnx infers a shape that has it.
    """
    kernel = e.get("kernel_shape")
    for axis in may_start_in_padding(e.get):
        size = e.size(0, 2 + axis)
        window = None if size is None else node_window(e.get, axis, len(kernel), size, kernel[axis])
        # The older versions go on until a window reaches the end of the padding.
        if window is None or window.overhang < window.after:
            raise NoEqualError("with ceil_mode=1, a window may start in the padding, which counted before opset 22.")


@up(24, "Attention")
def _broadcast_mask(e: Edit) -> None:
    """A mask whose last size is 1 was broadcast along the keys, and is now padded."""
    if e.has(3) and e.size(3, -1) in (None, 1):
        e.set_input(3, e.b.Expand(e.input(3), _key_count(e)))


@down(24, "Attention")
def _pad_mask(e: Edit) -> None:
    if not e.has(3):
        return
    keys, past = e.size(1, -2), e.size(4, -2) if e.has(4) else 0
    if keys is not None and past is not None and e.size(3, -1) == keys + past:
        return
    if (dtype := e.dtype(3)).is_integer():
        raise NoEqualError("a mask of integers cannot be padded with minus infinity.")
    b, mask = e.b, e.input(3)
    missing = b.Sub(_key_count(e), b.Gather(b.Shape(mask), [-1]))
    e.set_input(3, b.Pad(mask, b.Concat([0], missing, axis=0), 0 if dtype == ir.DataType.BOOL else -math.inf, [-1]))


def _key_count(e: Edit) -> ir.Value:
    count = e.b.Gather(e.b.Shape(e.input(1)), [-2])
    return e.b.Add(count, e.b.Gather(e.b.Shape(e.input(4)), [-2])) if e.has(4) else count


@down(27, "Range")
def _no_stash(e: Edit) -> None:
    """It applies only to 16-bit floats, which the older version lacks."""
    e.take("stash_type")


@down(28, "BitShift")
def _shifts_within_range(e: Edit) -> None:
    if (shifts := e.array(1)) is None or (shifts >= e.dtype().bitwidth).any():
        raise NoEqualError("the result of a shift by the type's width or more was defined only in opset 28.")


@down(28, "Mod")
def _floored_integers(e: Edit) -> None:
    if not e.get("fmod", 0) and not e.dtype().is_integer():
        raise NoEqualError("fmod=0 for floats came with opset 28.")


@up(28, "ReduceLogSum ReduceLogSumExp")
def _only_floats(e: Edit) -> None:
    if (dtype := e.dtype()).is_integer():
        e.set_input(0, e.b.cast(e.input(0), _DOUBLE))
        e.follow(0, lambda y: e.b.Cast(y, to=int(dtype)))


@down(29, "Gemm")
def _only_matrices(e: Edit) -> None:
    if e.rank() != 2:
        raise NoEqualError("before opset 29 it takes only matrices.")
    if not e.get("beta", 1.0):
        e.set_input(2, None)


@up(29, "HammingWindow")
def _old_coefficients(e: Edit) -> None:
    e.set(**_OLD_HAMMING)


@down(29, "HammingWindow")
def _only_old_coefficients(e: Edit) -> None:
    if any(np.float32(e.take(name, 0)) != np.float32(value) for name, value in _OLD_HAMMING.items()):
        raise NoEqualError("before opset 29 its coefficients were 25/46 and 21/46.")


@down(29, "LinearAttention MeanVarianceNormalization")
def _stated_precision(e: Edit) -> None:
    raise NoEqualError("opset 29 computes it more precisely than older ones promise.")


@down(29, "ScatterElements ScatterND")
def _no_mean(e: Edit) -> None:
    _refuse_choice(e, "reduction", 29, "mean")
