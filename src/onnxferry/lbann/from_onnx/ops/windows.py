"""The sliding window of convolution and pooling. LBANN pads both ends alike, and never rounds a count up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.net import Array, Net, Sample
from onnxferry.lbann.from_onnx.values import Flow, shape_text
from onnxferry.lbann.model.network import Dims


@dataclass(frozen=True)
class Slide:
    """A window's way along one axis of `length` entries, on which it stops `count` times."""

    length: int
    count: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def is_symmetric(self) -> bool:
        """Whether padding both ends by `before` gives the same windows."""
        return (self.length + 2 * self.before - self.span) // self.stride + 1 == self.count

    def covered(self) -> Array:
        """The indices from the first window's start to the last one's end. Those outside the axis are padding."""
        moves.check_table(self.length, (self.count - 1) * self.stride + self.span)
        return np.arange((self.count - 1) * self.stride + self.span) - self.before

    def positions(self) -> Array:
        """[window, entry] of the index that is read."""
        moves.check_table(self.length, self.count * self.size)
        return np.add.outer(np.arange(self.count) * self.stride, np.arange(self.size) * self.dilation) - self.before


# An axis of length 1, which makes a signal an image: cuDNN has no one-dimensional windows.
_FLAT = Slide(1, 1, 1, 1, 1, 0, 0)


def images(c: NodeContext) -> Flow:
    """The first operand, as [images, channels, ...]. The batch may be merged with the images, and with nothing else."""
    x = c.flow()
    if not 3 <= len(x.shape) <= 5:
        c.refuse(f"LBANN slides windows over one to three axes, and its operand is {shape_text(x.shape)}.")
    for axis in range(1, len(x.shape)):
        c.axis(axis, x)
    return x


def slides(c: NodeContext, lengths: Dims, counts: Dims, sizes: Sequence[int], extra: Sequence[int] = ()) -> list[Slide]:
    """Reads a node's strides, dilations and pads. `extra` is a transposed convolution's output padding."""
    rank, mode = len(lengths), c.attribute("auto_pad", "NOTSET")
    strides, dilations = (c.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = c.attribute("pads", [0] * 2 * rank) if mode == "NOTSET" else [0] * 2 * rank
    if {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank} or min(pads) < 0:
        c.refuse(f"its window, strides, dilations and pads do not describe {rank} axes.")
    made = []
    for axis, shared in enumerate(zip(lengths, counts, sizes, strides, dilations, strict=True)):
        length, count, size, stride, dilation = shared
        before, after = pads[axis], pads[axis + rank]
        if mode.startswith("SAME") or c.attribute("output_shape"):
            total = max((count - 1) * stride + (size - 1) * dilation + 1 + (extra[axis] if extra else 0) - length, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        made.append(Slide(length, count, size, stride, dilation, before, after))
    return made


def for_device(net: Net, x: Sample, window: Sequence[Slide]) -> tuple[Sample, Sequence[Slide]]:
    """A sample [channels, ...] and its window, in a form that the device takes."""
    return (x.view(*x.dims, 1), [*window, _FLAT]) if len(window) == 1 and net.device != "cpu" else (x, window)


def unfolding_table(window: Sequence[Slide]) -> Array:
    """[entry of the window, place of the window] of the flat index into a channel."""
    table = moves.flat_indices([slide.positions() for slide in window], tuple(slide.length for slide in window))
    table = table.transpose([*range(1, table.ndim, 2), *range(0, table.ndim, 2)])
    return table.reshape(int(np.prod(table.shape[: len(window)])), -1)
