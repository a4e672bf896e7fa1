"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.sizes import (
    Size,
    all_known,
    ceiling,
    choose,
    count_to,
    is_exactly,
    larger,
    shaped,
    sizes,
    vector,
)
from onnxferry.tensorflow.types import UnsupportedError


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis."""

    size: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    #: The number of positions.
    count: Size

    @property
    def reach(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> Size:
        """How far the last position reaches past the input. With `ceil_mode`, that may be more than `after`."""
        return larger((self.count - 1) * self.stride + self.reach - self.before - self.size, 0)

    def taps(self) -> TfTensor:
        """The input's index for each position and each element of the kernel."""
        return (count_to(self.count) * self.stride - self.before)[:, None] + count_to(self.kernel) * self.dilation


def settings(n: Call, name: str, count: int, default: int) -> list[int]:
    """An attribute with `count` numbers."""
    found: list[int] = n.attr(name) or [default] * count
    if len(found) != count or (name != "pads" and min(found, default=default) < default):
        raise UnsupportedError(f"{name}={found} is not {count} numbers from {default} up.")
    return found


def auto_pad(n: Call) -> str:
    return str(n.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def windows(n: Call, spatial: Sequence[Size], kernel: Sequence[Size]) -> list[Window]:
    rank, mode, made = len(spatial), auto_pad(n), []
    strides, dilations = settings(n, "strides", rank, 1), settings(n, "dilations", rank, 1)
    pads = settings(n, "pads", 2 * rank, 0) if mode == "NOTSET" else [0] * 2 * rank
    if min(pads) < 0:
        raise UnsupportedError(f"pads={pads} holds a negative number.")
    for axis, (size, width, stride, dilation) in enumerate(zip(spatial, kernel, strides, dilations, strict=True)):
        reach, before, after = (width - 1) * dilation + 1, pads[axis], pads[rank + axis]
        if mode.startswith("SAME"):
            count = ceiling(size, stride)
            total = reach - 1 if stride == 1 else larger((count - 1) * stride + reach - size, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        elif n.attr("ceil_mode") and stride > 1:
            if mode == "VALID" and not is_exactly((size - reach) % stride, 0):
                raise UnsupportedError("onnx and ONNX Runtime disagree on the size for auto_pad=VALID with ceil_mode.")
            count = ceiling(size + before + after - reach, stride) + 1
            # A window may not start in the padding at the end.
            count = choose((count - 1) * stride >= size + before, count - 1, count)
        else:
            count = (size + before + after - reach) // stride + 1
        made.append(Window(size, width, stride, dilation, before, after, count))
    return made


def padded(x: TfTensor, pads: Sequence[tuple[Size, Size]], value: TfTensor = 0) -> TfTensor:
    """With a pair of sizes for each axis."""
    flat = [size for pair in pads for size in pair]
    if all(is_exactly(size, 0) for size in flat):
        return x
    value = value if tf.is_tensor(value) else tf.constant(value, x.dtype)
    y = tf.raw_ops.PadV2(input=x, paddings=tf.reshape(vector(flat), [-1, 2]), constant_values=value)
    known = zip(x.shape, pads, strict=True)
    return shaped(y, [None if size is None or not all_known(pair) else size + sum(pair) for size, pair in known])


def cropped(x: TfTensor, cuts: Sequence[tuple[Size, Size]]) -> TfTensor:
    """Without so many elements at the start and the end of each axis."""
    if all(is_exactly(size, 0) for pair in cuts for size in pair):
        return x
    left = [size - before - after for size, (before, after) in zip(sizes(x), cuts, strict=True)]
    return shaped(tf.slice(x, vector(before for before, _ in cuts), vector(left)), left)


def around(spatial: Sequence[Size], other: Size, last: bool) -> list[Size]:
    """A list for all axes of an image, channels-last or channels-first."""
    return [other, *spatial, other] if last else [other, other, *spatial]


def data_format(spatial_axes: int, last: bool) -> str:
    letters = "DHW"[-spatial_axes:]
    return f"N{letters}C" if last else f"NC{letters}"
