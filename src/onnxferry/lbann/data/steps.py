"""The steps that readers are made of, each with its wording and its nodes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.lbann.data.image_dims import ImageDims
from onnxferry.lbann.data.preprocessing import Emit, PreprocessingStep, StepKind

# Before 0.100, a channel whose deviation is at most this fraction of its mean counts as constant.
_FLAT = 1e-7


def manual(name: str, text: str, **parameters: object) -> PreprocessingStep:
    return PreprocessingStep(name, StepKind.MANUAL, text, parameters)


def to_grey(name: str, how: str = "as OpenCV's COLOR_BGR2GRAY does") -> PreprocessingStep:
    return manual(name, f"turn a colour image grey, {how}")


def to_colour(name: str) -> PreprocessingStep:
    return manual(name, "give a grey image three equal channels")


def scaled_crop(height: int, width: int, crop_height: int, crop_width: int) -> str:
    """A crop whose size follows the image's. LBANN cuts and then resizes; the other order gives other pixels."""
    return (
        f"with z = min(rows / {height}, columns / {width}), cut out the central {crop_height} z rows by "
        f"{crop_width} z columns (rounded down)"
    )


def augmentation(name: str, text: str) -> PreprocessingStep:
    return PreprocessingStep(name, StepKind.AUGMENTATION, text)


def unknown(name: str, reason: str) -> PreprocessingStep:
    return PreprocessingStep(name, StepKind.UNKNOWN, reason)


def single(numbers: Iterable[float]) -> np.ndarray:
    """The numbers as LBANN holds them."""
    with np.errstate(over="ignore"):
        return np.array(list(numbers), np.float32)


def shown(numbers: np.ndarray) -> list[float]:
    """The shortest decimals that give these single-precision numbers."""
    return [float(str(number)) for number in numbers]


def reshaped(emit: Emit, x: ir.Value, dims: Sequence[int]) -> ir.Value:
    return emit("Reshape", x, np.array([-1, *dims], np.int64))


def reshape(dims: Sequence[int]) -> PreprocessingStep:
    text = f"reshape to {list(dims)}, keeping the order of the entries"
    return PreprocessingStep(
        "reshape", StepKind.ARITHMETIC, text, {"shape": list(dims)}, lambda emit, x: reshaped(emit, x, dims)
    )


def scale(name: str, factor: float) -> PreprocessingStep:
    factors = single([factor])
    if not np.isfinite(factors).all():
        return unknown(name, f"the factor of {name} is {factor}")
    text, parameters = f"multiply by {shown(factors)[0]}", {"factor": shown(factors)[0]}
    return PreprocessingStep(
        name, StepKind.ARITHMETIC, text, parameters, lambda emit, x: emit("Mul", x, float(factors[0]))
    )


def unit_scale(name: str) -> PreprocessingStep:
    return PreprocessingStep(
        name, StepKind.ARITHMETIC, "divide by 255", {"divisor": 255}, lambda emit, x: emit("Mul", x, 1 / 255)
    )


def clip_to_unit_range(name: str) -> PreprocessingStep:
    text, parameters = "clip to the range 0 to 1", {"min": 0, "max": 1}
    return PreprocessingStep(name, StepKind.ARITHMETIC, text, parameters, lambda emit, x: emit("Clip", x, 0.0, 1.0))


def channels_first(name: str) -> PreprocessingStep:
    text = "reorder the axes from [height, width, channel] to [channel, height, width]"
    return PreprocessingStep(
        name, StepKind.ARITHMETIC, text, {"axes": [2, 0, 1]}, lambda emit, x: emit("Transpose", x, perm=[0, 3, 1, 2])
    )


def column_major_channels(name: str, image: ImageDims) -> list[PreprocessingStep]:
    """LBANN writes each channel column by column, and goes on calling its dims height and width."""
    text = "reorder the axes from [height, width, channel] to [channel, width, height], which swaps height and width"
    swap = PreprocessingStep(
        name, StepKind.ARITHMETIC, text, {"axes": [2, 1, 0]}, lambda emit, x: emit("Transpose", x, perm=[0, 3, 2, 1])
    )
    return [swap] if image.height == image.width else [swap, reshape(image)]


def subtract_by_channel(name: str, means: Iterable[float], channels: int) -> PreprocessingStep:
    return _by_channel(name, "Sub", "subtract", "means", single(means), channels)


def divide_by_channel(name: str, stddevs: Iterable[float], channels: int) -> PreprocessingStep:
    numbers = single(stddevs)
    if not numbers.all():
        return unknown(name, f"{name} divides by a standard deviation of 0")
    return _by_channel(name, "Div", "divide by", "stddevs", numbers, channels)


def _by_channel(name: str, op_type: str, verb: str, noun: str, numbers: np.ndarray, channels: int) -> PreprocessingStep:
    if len(numbers) != channels or not np.isfinite(numbers).all():
        return unknown(name, f"the {noun} of {name} are not one number for each of the {channels} channel(s)")
    text = f"{verb} {shown(numbers)}, by channel" if channels > 1 else f"{verb} {shown(numbers)[0]}"
    operand = numbers.reshape(channels, 1, 1)
    return PreprocessingStep(
        name, StepKind.ARITHMETIC, text, {noun: shown(numbers)}, lambda emit, x: emit(op_type, x, operand)
    )


class _Centred(NamedTuple):
    values: ir.Value
    mean: ir.Value


def _centred(emit: Emit, x: ir.Value, axes: list[int]) -> _Centred:
    # Like LBANN, average the differences from one entry: a constant image then has a deviation of exactly 0.
    shift = emit("ReduceMax", x, axes=axes)
    shifted = emit("Sub", x, shift)
    shifted_mean = emit("ReduceMean", shifted, axes=axes)
    return _Centred(emit("Sub", shifted, shifted_mean), emit("Add", shifted_mean, shift))


def _deviation(emit: Emit, centred: ir.Value, axes: list[int]) -> ir.Value:
    return emit("Sqrt", emit("ReduceMean", emit("Mul", centred, centred), axes=axes))


def standardize_sample(name: str) -> PreprocessingStep:
    def build(emit: Emit, x: ir.Value) -> ir.Value:
        centred = _centred(emit, x, [1, 2, 3]).values
        return emit("Div", centred, _deviation(emit, centred, [1, 2, 3]))

    text = "subtract the sample's own mean and divide by its standard deviation (over n, not n - 1)"
    return PreprocessingStep(name, StepKind.ARITHMETIC, text, {}, build)


def centre_channels(name: str) -> PreprocessingStep:
    text = "subtract from each channel its own mean"
    return PreprocessingStep(name, StepKind.ARITHMETIC, text, {}, lambda emit, x: _centred(emit, x, [2, 3]).values)


def standardize_channels(name: str, *, keep_mean: bool) -> PreprocessingStep:
    def build(emit: Emit, x: ir.Value) -> ir.Value:
        centred, mean = _centred(emit, x, [2, 3])
        deviation = _deviation(emit, centred, [2, 3])
        varies = emit("Greater", deviation, emit("Mul", emit("Abs", mean), _FLAT))
        scores = emit("Div", centred, deviation)
        if keep_mean:
            return emit("Where", varies, emit("Add", scores, mean), x)
        return emit("Where", varies, scores, emit("Mul", deviation, 0.0))

    text = "subtract from each channel its own mean and divide by its standard deviation (over n, not n - 1)"
    text += ", then add the mean back; a constant channel stays" if keep_mean else "; a constant channel becomes 0"
    return PreprocessingStep(name, StepKind.ARITHMETIC, text, {"keep_mean": keep_mean}, build)
