"""The padding and the layouts that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph.built_sizes import BuiltSize, as_operand, at_least
from onnxferry.graph.padding import kernel_reach, may_pad_negatively, sliding_window, transposed_window
from onnxferry.tensorflow.from_tf.builder import TfBuilder


@dataclass(frozen=True)
class Sliding:
    """Each list has one entry for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: str
    #: What goes before and after each axis, in turns.
    explicit: Sequence[int] = ()

    @property
    def spans(self) -> list[int]:
        return list(map(kernel_reach, self.kernel, self.dilations))

    def pads(self, b: TfBuilder, sizes: ir.Value) -> tuple[ir.Value, ir.Value]:
        """What TensorFlow puts before and after axes of these sizes."""
        if self.padding != "SAME":
            sides = self.explicit or [0, 0] * len(self.kernel)
            return b.ints(*sides[::2]), b.ints(*sides[1::2])
        known, before, after = b.known(sizes), [], []
        for axis, (kernel, stride, dilation) in enumerate(zip(self.kernel, self.strides, self.dilations, strict=True)):
            # With a stride of one, the padding is the same for every size.
            size: BuiltSize | int = 1 if known is None else int(known[axis])
            if known is None and stride > 1:
                size = BuiltSize(b.op, b.Gather(sizes, [axis]))
            window = sliding_window(size, kernel, stride, dilation, auto_pad="SAME_UPPER", maximum=at_least)
            before.append(as_operand(window.before))
            after.append(as_operand(window.after))
        return b.ints(*before), b.ints(*after)

    def extents(self, b: TfBuilder, x: ir.Value) -> ir.Value:
        """The spatial sizes of the uncut ConvTranspose of an input with its channels first."""
        counts = [b.built_size(x, axis) for axis in range(2, 2 + len(self.kernel))]
        windows = map(transposed_window, counts, self.kernel, self.strides, self.dilations)
        return b.ints(*(as_operand(each.size) for each in windows))

    def attributes(self, b: TfBuilder, x: ir.Value) -> dict[str, Any] | None:
        """ONNX's attributes for an input with its channels first. None if they cannot say how to pad."""
        common = {"kernel_shape": self.kernel, "strides": self.strides}
        if (pads := b.known(b.ints(*self.pads(b, spatial_sizes(b, x))))) is not None:
            return {**common, "pads": pads.tolist()}
        # Runtimes take no dilation with automatic padding.
        if set(self.dilations) == {1} and not any(map(may_pad_negatively, self.kernel, self.strides)):
            return {**common, "auto_pad": "SAME_UPPER"}
        return None

    def padded(self, b: TfBuilder, x: ir.Value, filler: float) -> tuple[ir.Value, dict[str, Any]]:
        """The input after a Pad, and the attributes that go with that."""
        before, after = self.pads(b, spatial_sizes(b, x))
        result = b.pad(x, b.ints(0, 0, before), b.ints(0, 0, after), b.constant(filler, x.dtype))
        return result, {"kernel_shape": self.kernel, "strides": self.strides}


def spatial_sizes(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.sizes(x, range(2, b.rank(x)))


def is_channels_last(b: TfBuilder, data_format: str) -> bool:
    if data_format.endswith("VECT_C"):
        b.refuse(f"the format {data_format} is not converted.")
    return data_format.endswith("C")


def to_onnx_layout(b: TfBuilder, x: ir.Value, data_format: str, rank: int) -> ir.Value:
    if x.shape is None:
        x = b.Identity(x)
        x.shape = ir.Shape([None] * rank)
    return b.widened(b.channels_first(x) if is_channels_last(b, data_format) else x)


def from_onnx_layout(b: TfBuilder, y: ir.Value, data_format: str) -> ir.Value:
    return b.channels_last(y) if is_channels_last(b, data_format) else y


def spatial_part(b: TfBuilder, numbers: Sequence[int], data_format: str, each: int = 1) -> list[int]:
    """Of a list with `each` numbers for each axis, those of the spatial axes."""
    spatial = numbers[each:-each] if is_channels_last(b, data_format) else numbers[2 * each :]
    if each == 1 and np.prod(spatial) != np.prod(numbers):
        b.refuse("its window also moves along the batch or the channels.")
    return list(spatial)
