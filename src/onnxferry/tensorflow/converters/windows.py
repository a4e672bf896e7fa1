"""The geometry that convolutions and pools share."""

from collections.abc import Sequence

from onnxferry.graph.padding import Window, checked_windows
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.sizes import (
    TfSize,
    all_known,
    count_to,
    is_exactly,
    larger,
    shaped,
    sizes,
    vector,
)
from onnxferry.tensorflow.tensors import Computed, Order, Reshaped, TensorOperand


def overhang(window: Window) -> TfSize:
    """The padding after the input that the windows reach."""
    return larger(window.overhang, 0)


def window_indices(window: Window) -> TfTensor:
    """The input's index for each position and each element of the kernel."""
    starts = count_to(window.count) * window.stride - window.before
    return starts[:, None] + count_to(window.kernel) * window.dilation


def windows(n: Call, spatial: Sequence[TfSize], kernel: Sequence[TfSize]) -> list[Window]:
    return checked_windows(n.node.op_type, n.attr, spatial, kernel, maximum=larger)


def padded(x: TfTensor, pads: Sequence[tuple[TfSize, TfSize]], value: TfTensor = 0) -> TfTensor:
    """With a pair of sizes for each axis."""
    flat = [size for pair in pads for size in pair]
    if all(is_exactly(size, 0) for size in flat):
        return x
    value = value if tf.is_tensor(value) else tf.constant(value, x.dtype)
    y = tf.raw_ops.PadV2(input=x, paddings=tf.reshape(vector(flat), [-1, 2]), constant_values=value)
    known = zip(x.shape, pads, strict=True)
    return shaped(y, [None if size is None or not all_known(pair) else size + sum(pair) for size, pair in known])


def cropped(x: TfTensor, cuts: Sequence[tuple[TfSize, TfSize]]) -> TfTensor:
    """Without so many elements at the start and the end of each axis."""
    if all(is_exactly(size, 0) for pair in cuts for size in pair):
        return x
    left = [size - before - after for size, (before, after) in zip(sizes(x), cuts, strict=True)]
    return shaped(tf.slice(x, vector(before for before, _ in cuts), vector(left)), left)


def batch_safe(n: Call, y: TfTensor, shape: Sequence[TfSize], order: Order) -> TensorOperand:
    """A result that has this shape, in ONNX's order. Of an empty batch, oneDNN returns one of the input's shape."""
    held = [shape[axis] for axis in order or range(len(shape))]
    if is_exactly(shape[0], 0):
        return Computed(shaped(tf.zeros(vector(held), y.dtype), held), order)
    if n.profile.built_in_only or all_known(shape[:1]):
        return Computed(shaped(y, held), order)
    return Reshaped(y, held, order)


def around(spatial: Sequence[TfSize], other: TfSize, last: bool) -> list[TfSize]:
    """A list for all axes of an image, channels-last or channels-first."""
    return [other, *spatial, other] if last else [other, other, *spatial]


def data_format(spatial_axes: int, last: bool) -> str:
    letters = "DHW"[-spatial_axes:]
    return f"N{letters}C" if last else f"NC{letters}"
