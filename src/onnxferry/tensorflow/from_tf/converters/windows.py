"""The padding and the layouts that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph.padding import sliding_window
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
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def pads(self, b: TfBuilder, sizes: ir.Value) -> tuple[ir.Value, ir.Value]:
        """What TensorFlow puts before and after axes of these sizes."""
        if self.padding != "SAME":
            sides = self.explicit or [0, 0] * len(self.kernel)
            return b.ints(*sides[::2]), b.ints(*sides[1::2])
        if (known := b.known(sizes)) is not None or set(self.strides) == {1}:
            # With a stride of one, the padding is the same for every size.
            lengths = self.strides if known is None else known.tolist()
            axes = zip(lengths, self.kernel, self.strides, self.dilations, strict=True)
            windows = [sliding_window(*axis, auto_pad="SAME_UPPER") for axis in axes]
            return b.ints(*(each.before for each in windows)), b.ints(*(each.after for each in windows))
        strides = list(self.strides)
        last_start = b.Mul(b.Div(b.Sub(sizes, 1), strides), strides)
        total = b.Max(b.Sub(b.Add(last_start, self.spans), sizes), 0)
        before = b.Div(total, 2)
        return before, b.Sub(total, before)

    def attributes(self, b: TfBuilder, x: ir.Value) -> dict[str, Any] | None:
        """ONNX's attributes for an input with its channels first. None if they cannot say how to pad."""
        common = {"kernel_shape": self.kernel, "strides": self.strides}
        if (pads := b.known(b.ints(*self.pads(b, spatial_sizes(b, x))))) is not None:
            return {**common, "pads": pads.tolist()}
        # Runtimes differ where the padding would be negative, and take no dilation with automatic padding.
        if set(self.dilations) == {1} and all(np.greater_equal(self.kernel, self.strides)):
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
