"""The changes of meaning or signature in opsets 2 to 13. Those before 12 are only crossed upwards."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.op_attributes import resizes_by_sizes
from onnxferry.opsets.edit import Edit, NoEqualError
from onnxferry.opsets.table import down, up

_EMPTY = np.zeros(0, np.float32)


@up(2, "LpPool GlobalLpPool")
def _whole_norm(e: Edit) -> None:
    if not float(p := e.get("p", 2.0)).is_integer():
        raise NoEqualError(f"p={p} is not a whole number.")
    e.set(p=int(p))


@up(2, "Pad")
def _paddings(e: Edit) -> None:
    e.set(pads=e.take("paddings"))


@up(2, "Split")
@up(6, "Tile")
def _first_form(e: Edit) -> None:
    if e.has(1):
        raise NoEqualError("its first version took other inputs.")


@up(4, "Concat")
def _concat_axis(e: Edit) -> None:
    e.set(axis=e.get("axis", 1))


@up(5, "Reshape")
def _shape_input(e: Edit) -> None:
    e.set_input(1, list(e.take("shape", [])))


@up(6, "Cast")
def _type_number(e: Edit) -> None:
    if (name := str(e.take("to")).upper()) not in ir.DataType.__members__:
        raise NoEqualError("before opset 6, its attribute `to` must be the name of a type.")
    e.set(to=int(ir.DataType[name]))


@up(6, "Clip")
def _no_bounds(e: Edit) -> None:
    e.set(min=e.get("min", -math.inf), max=e.get("max", math.inf))


@up(6, "Selu")
def _selu_defaults(e: Edit) -> None:
    e.set(alpha=e.get("alpha", 1.6732), gamma=e.get("gamma", 1.0507))


@up(7, "Add Sub Mul Div Pow And Or Xor Equal Greater Less")
def _broadcast(e: Edit) -> None:
    axis = e.take("axis")
    if e.take("broadcast", 0) and axis is not None and e.rank(0):
        _append_axes(e, e.rank(0) - axis % e.rank(0) - e.rank(1))


@up(7, "PRelu")
def _slope_by_channel(e: Edit) -> None:
    if e.rank(1) == 1:
        _append_axes(e, e.rank(0) - 2)


def _append_axes(e: Edit, count: int) -> None:
    if count > 0:
        e.set_input(1, e.b.Reshape(e.input(1), [0] * e.rank(1) + [1] * count))


@up(7, "Gemm RNN GRU LSTM")
def _drop_hints(e: Edit) -> None:
    e.take("broadcast")
    e.take("output_sequence")


@up(7, "BatchNormalization Dropout")
def _is_test(e: Edit) -> None:
    if not e.take("is_test", 0):
        raise NoEqualError("it is in training mode (is_test=0).")


@up(7, "Upsample")
def _upsample_scales(e: Edit) -> None:
    e.set(scales=[1.0, 1.0, e.take("height_scale"), e.take("width_scale")])
    e.set(mode=e.get("mode", "nearest").removeprefix("bi"))


@up(9, "BatchNormalization")
def _spatial(e: Edit) -> None:
    if not e.take("spatial", 1):
        raise NoEqualError("spatial=0 is gone.")


@up(9, "MeanVarianceNormalization")
def _experimental_form(e: Edit) -> None:
    """Before it entered the standard the op had two flags, which ONNX Runtime still reads."""
    if e.take("across_channels", 0):
        e.set(axes=[0, 1, 2, 3])
    if not e.take("normalize_variance", 1):
        x, e.draft.op_type = e.input(0), "ReduceMean"
        e.set(axes=e.get("axes", [0, 2, 3]))
        e.follow(0, lambda mean: e.b.Sub(x, mean))


@up(9, "Scan")
def _batch_axis(e: Edit) -> None:
    raise NoEqualError("Scan lost its batch axis at opset 9.")


@up(9, "Upsample")
def _scales_input(e: Edit) -> None:
    e.attribute_to_input("scales", 1, np.float32)


@up(10, "Upsample")
def _upsample(e: Edit) -> None:
    e.draft.op_type = "Resize"


@up(10, "Slice")
def _slice_inputs(e: Edit) -> None:
    for place, name in enumerate(("starts", "ends", "axes"), 1):
        e.attribute_to_input(name, place)


@up(10, "TopK")
def _k_input(e: Edit) -> None:
    e.set_input(1, [e.take("k")])


@up(10, "Dropout")
def _boolean_mask(e: Edit) -> None:
    if e.wants(1):
        dtype = e.dtype()
        e.follow(1, lambda mask: e.b.Cast(mask, to=int(dtype)))
    elif len(e.draft.outputs) > 1:
        e.draft.resize_outputs(1)


@up(11, "Clip")
def _bound_inputs(e: Edit) -> None:
    dtype = e.dtype().numpy()
    # The old bounds default to float's range, the new ones to that of the input's type.
    widest = float(np.finfo(np.float32).max)
    e.attribute_to_input("min", 1, dtype, -widest if dtype == np.float64 else None)
    e.attribute_to_input("max", 2, dtype, widest if dtype == np.float64 else None)


@up(11, "Pad")
def _pad_inputs(e: Edit) -> None:
    e.attribute_to_input("pads", 1)
    if e.get("value"):
        e.attribute_to_input("value", 2, e.dtype().numpy())
    e.take("value")


@up(11, "Resize")
def _coordinates(e: Edit) -> None:
    scales = e.input(1)
    if e.get("mode", "nearest") == "nearest":
        # Opset 10 rounds down along an axis that grows, and up along one that shrinks.
        known = np.ones(1) if e.node.op_type == "Upsample" else e.array(1)
        grows, shrinks = known is None or (known > 1).any(), known is None or (known < 1).any()
        if grows and shrinks:
            one, roi = np.float32(1), _EMPTY if e.opset < 13 else None
            settings = {"mode": "nearest", "nearest_mode": "ceil", "coordinate_transformation_mode": "asymmetric"}
            e.set_input(0, e.b.Resize(e.input(0), roi, e.b.Min(scales, one), **settings))
            scales = e.b.Max(scales, one)
        e.set(nearest_mode="ceil" if shrinks and not grows else "floor")
    e.set(coordinate_transformation_mode="asymmetric")
    e.set_input(2, scales)
    e.set_input(1, _EMPTY)


@up(11, "Scatter")
def _scatter(e: Edit) -> None:
    e.draft.op_type = "ScatterElements"


@down(12, "Constant")
def _value_tensor(e: Edit) -> None:
    if (tensor := constant_tensor(e.node.outputs[0])) is not None and e.get("value") is None:
        e.draft.attributes.clear()
        e.set(value=tensor)


@up(12, "Dropout")
def _ratio_input(e: Edit) -> None:
    e.attribute_to_input("ratio", 1, np.float32)
    if e.wants(1):
        # Outside training the standard left the mask open, and ONNX Runtime gives false. Now it is true.
        e.follow(1, e.b.Not)


@down(12, "Dropout")
def _not_training(e: Edit) -> None:
    if any(e.take_constant(2, "training_mode")):
        raise NoEqualError("it is in training mode.")
    e.set_input(1, None)
    e.take("seed")
    if e.wants(1):
        e.follow(1, lambda mask: e.b.Or(mask, np.True_))


@up(13, "Resize")
def _optional_inputs(e: Edit) -> None:
    if e.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        # Its coordinates are half a pixel past those of half_pixel, for which another rounding makes up.
        shifted = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
        rounding = shifted.get(e.get("nearest_mode", "round_prefer_floor"))
        if rounding is None or e.get("mode", "nearest") != "nearest":
            raise NoEqualError("coordinate_transformation_mode=tf_half_pixel_for_nn is gone.")
        e.set(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)
    if e.has(3):
        e.infer()
        e.set_input(2 if resizes_by_sizes(e.node) else 3, None)
    if e.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        e.set_input(1, None)


@down(13, "Resize")
def _empty_inputs(e: Edit) -> None:
    for place in (1, 2):
        if not e.has(place):
            e.set_input(place, _EMPTY)


@up(13, "Softmax LogSoftmax Hardmax")
def _flatten(e: Edit) -> None:
    """These worked on all axes from `axis` on as one."""
    x, axis = e.input(0), e.get("axis", 1)
    e.set(axis=-1)
    if axis != -1 and (e.shape() is None or axis != e.rank() - 1):
        e.set_input(0, e.b.Flatten(x, axis=axis))
        e.follow(0, lambda y: e.b.Reshape(y, e.b.Shape(x), allowzero=1 if e.opset >= 14 else None))


@down(13, "Softmax LogSoftmax Hardmax")
def _axis_last(e: Edit) -> None:
    axis = e.get("axis", -1)
    e.set(axis=-1)
    if axis != -1 and axis != e.rank() - 1:
        order = list(range(e.rank()))
        order[axis], order[-1] = order[-1], order[axis]
        e.set_input(0, e.b.Transpose(e.input(0), perm=order))
        e.follow(0, lambda y: e.b.Transpose(y, perm=order))


@up(13, "Squeeze Unsqueeze")
def _axes_input(e: Edit) -> None:
    e.attribute_to_input("axes", 1)


@down(13, "Squeeze Unsqueeze")
def _axes_attribute(e: Edit) -> None:
    if axes := e.take_constant(1, "axes"):
        e.set(axes=axes)
    elif e.draft.op_type == "Unsqueeze":
        e.draft.op_type = "Identity"


@up(13, "Split")
def _split_input(e: Edit) -> None:
    e.attribute_to_input("split", 1)


@down(13, "Split")
def _split_attribute(e: Edit) -> None:
    if sizes := e.take_constant(1, "split"):
        e.set(split=sizes)
