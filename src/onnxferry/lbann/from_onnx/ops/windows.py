"""The sliding window of convolution and pooling. LBANN pads both ends alike, and never rounds a count up."""

import math
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from onnxferry.analysis.types import shape_text
from onnxferry.data import Array
from onnxferry.graph.padding import Window, checked_windows, sliding_window, window_members
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.net import Net, Sample
from onnxferry.lbann.from_onnx.values import Flow


class Slide(Window):
    """A window with fixed sizes."""

    @property
    def is_symmetric(self) -> bool:
        """Whether padding both ends by `before` gives the same windows."""
        pads = self.before, self.before
        return bool(sliding_window(self.size, self.kernel, self.stride, self.dilation, pads).count == self.count)

    def covered(self) -> Array:
        """The indices from the first window's start to the last one's end. Those outside the axis are padding."""
        moves.check_table(self.size, self.extent)
        return np.arange(-self.before, self.extent - self.before)

    def positions(self) -> Array:
        moves.check_table(self.size, self.count * self.kernel)
        return super().positions()


# An axis of length 1, which makes a signal an image: cuDNN has no one-dimensional windows.
_FLAT = Slide(size=1, kernel=1, stride=1, dilation=1, before=0, after=0, count=1)


def images(c: NodeContext) -> Flow:
    """The first operand, as [images, channels, ...]. The batch may be merged with the images, and with nothing else."""
    x = c.flow()
    if not 3 <= len(x.shape) <= 5:
        c.refuse(f"LBANN slides windows over one to three axes, and its operand is {shape_text(x.shape)}.")
    for axis in range(1, len(x.shape)):
        c.axis(axis, x)
    return x


def slides(c: NodeContext, x: Flow, sizes: Sequence[int]) -> list[Slide]:
    """Reads a node's strides, dilations and pads. A ConvTranspose gets the windows that lead from its result to `x`."""
    windows = checked_windows(c.node.op_type, c.attribute, x.dims[2:], sizes)
    return [Slide(**asdict(window)) for window in windows]


def for_device(net: Net, x: Sample, window: Sequence[Slide]) -> tuple[Sample, Sequence[Slide]]:
    """A sample [channels, ...] and its window, in a form that the device takes."""
    return (x.view(*x.dims, 1), [*window, _FLAT]) if len(window) == 1 and net.device != "cpu" else (x, window)


def unfolding_table(window: Sequence[Slide]) -> Array:
    """[entry of the window, place of the window] of the flat index into a channel."""
    positions, sizes = [slide.positions() for slide in window], [slide.size for slide in window]
    moves.check_table(math.prod(sizes), math.prod(each.size for each in positions))
    return np.ascontiguousarray(window_members(positions, sizes, moves.NOWHERE).T)
