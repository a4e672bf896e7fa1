"""Where the windows of a convolution or a pool lie along each axis.

The arithmetic uses only `+`, `-`, `*`, `//` and a `maximum` that the caller gives. So a size may be an int, a symbolic
size, or a tensor of the framework that a model is converted to.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxferry.errors import UnsupportedError

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """A kernel that stops `count` times on an axis of `size` elements, which is padded `before` and `after`."""

    size: Any
    kernel: Any
    stride: int
    dilation: int
    before: Any
    after: Any
    count: Any

    @property
    def reach(self) -> Any:
        return kernel_reach(self.kernel, self.dilation)

    @property
    def extent(self) -> Any:
        """From the start of the first window to the end of the last."""
        return (self.count - 1) * self.stride + self.reach

    @property
    def overhang(self) -> Any:
        """How far the last window reaches past the input. With `ceil_mode`, that may be more than `after`."""
        return self.extent - self.before - self.size

    def taps(self, element: int) -> slice:
        """For fixed sizes, where one element of the kernel lies in each window, counted from the first window."""
        return slice(element * self.dilation, element * self.dilation + self.count * self.stride, self.stride)

    def offsets(self) -> NDArray[np.int64]:
        """For a fixed kernel, how far each of its elements lies from the first."""
        return np.arange(self.kernel, dtype=np.int64) * self.dilation

    def positions(self) -> NDArray[np.int64]:
        """For fixed sizes, [window, element] of the index that is read. Those outside the axis are padding."""
        starts = np.arange(self.count, dtype=np.int64) * self.stride - self.before
        return np.asarray(np.add.outer(starts, self.offsets()))


def kernel_reach(kernel: Any, dilation: int) -> Any:
    """From the kernel's first element to its last."""
    return (kernel - 1) * dilation + 1


def sliding_window(
    size: Any,
    kernel: Any,
    stride: int = 1,
    dilation: int = 1,
    pads: tuple[int, int] = (0, 0),
    auto_pad: str = "NOTSET",
    *,
    ceil_mode: bool = False,
    maximum: Callable[[Any, Any], Any] = max,
) -> Window:
    """The windows of Conv and of the pools. `count` is the size of the output."""
    reach = kernel_reach(kernel, dilation)
    if auto_pad.startswith("SAME"):
        count = (size + (stride - 1)) // stride
        total = reach - 1 if stride == 1 else maximum((count - 1) * stride + reach - size, 0)
        return Window(size, kernel, stride, dilation, *_halves(total, auto_pad), count)
    before, after = pads if auto_pad == "NOTSET" else (0, 0)
    unused = reach - after
    if ceil_mode:
        # The last window may stick out, but must not start in the padding at the end.
        unused = maximum(unused - (stride - 1), 1)
    return Window(size, kernel, stride, dilation, before, after, (size + (before - unused + stride)) // stride)


def transposed_window(
    count: Any,
    kernel: Any,
    stride: int = 1,
    dilation: int = 1,
    pads: tuple[int, int] = (0, 0),
    auto_pad: str = "NOTSET",
    *,
    output_padding: int = 0,
    output_size: int | None = None,
    maximum: Callable[[Any, Any], Any] = max,
) -> Window:
    """The windows of the Conv whose gradient a ConvTranspose is. Its input has `count` elements, its output `size`."""
    reach = kernel_reach(kernel, dilation)
    unpadded = (count - 1) * stride + reach + output_padding
    if output_size is not None:
        before, after = _halves(maximum(unpadded - output_size, 0), auto_pad)
        return Window(output_size, kernel, stride, dilation, before, after, count)
    if auto_pad.startswith("SAME"):
        before, after = _halves(maximum(reach + output_padding - stride, 0), auto_pad)
    else:
        before, after = pads if auto_pad == "NOTSET" else (0, 0)
    return Window(unpadded - before - after, kernel, stride, dilation, before, after, count)


def node_window(
    attribute: Callable[[str], Any],
    axis: int,
    rank: int,
    size: Any,
    kernel: Any,
    *,
    transposed: bool = False,
    maximum: Callable[[Any, Any], Any] = max,
) -> Window:
    """The windows along one of a node's `rank` spatial axes. `attribute` gives None for one that the node lacks."""
    stride, dilation = ((attribute(name) or [1] * rank)[axis] for name in ("strides", "dilations"))
    pads, auto_pad = attribute("pads") or [0] * 2 * rank, attribute("auto_pad") or "NOTSET"
    form = size, kernel, stride, dilation, (pads[axis], pads[rank + axis]) if auto_pad == "NOTSET" else (0, 0), auto_pad
    if not transposed:
        return sliding_window(*form, ceil_mode=bool(attribute("ceil_mode")), maximum=maximum)
    extra = (attribute("output_padding") or [0] * rank)[axis]
    asked = (attribute("output_shape") or [None] * rank)[axis - rank]
    return transposed_window(*form, output_padding=extra, output_size=asked, maximum=maximum)


def node_windows(
    attribute: Callable[[str], Any],
    sizes: Sequence[Any],
    kernel: Sequence[Any],
    *,
    transposed: bool = False,
    maximum: Callable[[Any, Any], Any] = max,
) -> list[Window]:
    """The same for each spatial axis."""
    return [
        node_window(attribute, axis, len(sizes), size, width, transposed=transposed, maximum=maximum)
        for axis, (size, width) in enumerate(zip(sizes, kernel, strict=True))
    ]


def checked_windows(
    op_type: str,
    attribute: Callable[[str], Any],
    sizes: Sequence[Any],
    kernel: Sequence[Any],
    *,
    maximum: Callable[[Any, Any], Any] = max,
) -> list[Window]:
    """The same for a converter. It refuses attributes that do not fit the axes, and forms on which runtimes differ."""
    if cause := why_malformed(attribute, len(sizes)):
        raise UnsupportedError(cause)
    transposed = op_type in ("ConvTranspose", "MaxUnpool")
    windows = node_windows(attribute, sizes, kernel, transposed=transposed, maximum=maximum)
    if not transposed and (cause := _why_disputed(attribute, windows, is_pool=op_type.endswith("Pool"))):
        raise UnsupportedError(cause)
    return windows


def may_pad_negatively(kernel: int, stride: int, dilation: int = 1) -> bool:
    """Whether SAME leaves elements after the last window for some size.

    The standard's formula then gives a negative padding. onnx and TensorFlow take none. ONNX Runtime moves the windows
    towards the middle, or its kernel fails.
    """
    return bool(stride > kernel_reach(kernel, dilation))


def as_in_onnx_runtime(
    window: Window, auto_pad: str, *, is_pool: bool, maximum: Callable[[Any, Any], Any] = max
) -> Window:
    """The windows of a fixed kernel where ONNX Runtime puts them. `before` and `after` may be negative."""
    if not auto_pad.startswith("SAME") or not may_pad_negatively(window.kernel, window.stride, window.dilation):
        return window
    total = window.extent - window.size
    before = window.before - maximum(total * -1 - int(auto_pad == "SAME_LOWER") - int(not is_pool), 0) // 2
    return replace(window, before=before, after=total - before)


def why_malformed(attribute: Callable[[str], Any], rank: int) -> str | None:
    """Which of a node's attributes does not fit its `rank` spatial axes."""
    for name, least in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("output_padding", 0), ("pads", 0)):
        count, found = rank * (2 if name == "pads" else 1), attribute(name)
        is_read = name != "pads" or attribute("auto_pad") in (None, "", "NOTSET")
        if found and is_read and (len(found) != count or min(found) < least):
            return f"attribute {name}={list(found)}: it must be {count} numbers from {least} up."
    return None


def transposed_cuts(attribute: Callable[[str], Any], windows: Sequence[Window]) -> list[tuple[Any, Any]]:
    """What a ConvTranspose cuts off before and after its windows' extent. It adds where that is negative."""
    if attribute("output_shape"):
        return [(window.before, window.overhang) for window in windows]
    # The same, in a form that is known even where the sizes are not.
    extra = attribute("output_padding") or [0] * len(windows)
    return [(window.before, window.after - more) for window, more in zip(windows, extra, strict=True)]


def _why_disputed(attribute: Callable[[str], Any], windows: Sequence[Window], *, is_pool: bool) -> str | None:
    """How runtimes differ on a node with these windows. With a size that only a run tells, they may."""
    auto_pad = attribute("auto_pad") or "NOTSET"

    def moves(w: Window) -> bool:
        # The smallest kernel, on a size that the stride divides, leaves the most elements over.
        size = w.size if isinstance(w.size, Integral) else w.stride
        kernel = w.kernel if isinstance(w.kernel, Integral) else 1
        worst = sliding_window(size, kernel, w.stride, w.dilation, auto_pad=auto_pad)
        return bool(size and as_in_onnx_runtime(worst, auto_pad, is_pool=is_pool).before < 0)

    if auto_pad.startswith("SAME") and any(map(moves, windows)):
        return (
            f"onnx and ONNX Runtime place the windows differently for auto_pad={auto_pad} with a stride so far beyond "
            "the kernel. Write out its pads."
        )
    if not attribute("ceil_mode"):
        return None

    def ends_evenly(w: Window) -> bool:
        return w.stride == 1 or (isinstance(w.size, Integral) and (w.size - w.reach) % w.stride == 0)

    def stays_in_pads(w: Window) -> bool:
        return isinstance(w.size, Integral) and w.overhang <= w.after

    if auto_pad == "VALID" and not all(map(ends_evenly, windows)):
        return "onnx and ONNX Runtime disagree on the size for auto_pad=VALID with ceil_mode."
    if attribute("count_include_pad") and not all(stays_in_pads(w) for w in windows if w.dilation > 1):
        return "onnx and ONNX Runtime count a dilated window that passes the pads differently."
    return None


def may_start_in_padding(attribute: Callable[[str], Any]) -> list[int]:
    """The axes of a pool on which `ceil_mode` adds such a window for some size. It counted before opset 22."""
    kernel = attribute("kernel_shape")
    windows = node_windows(attribute, kernel, kernel) if attribute("ceil_mode") else []
    # SAME pads only as far as a window reaches.
    is_same = (attribute("auto_pad") or "").startswith("SAME")
    return [axis for axis, w in enumerate(windows) if w.stride > w.reach - (0 if is_same else w.after)]


def flat_positions(by_axis: Sequence[NDArray[Any]], sizes: Sequence[int], outside: int) -> NDArray[np.int64]:
    """Every combination of the indices along each axis, as a flat index, or as `outside` if one is off its axis."""
    flat, inside = np.zeros((), np.int64), np.ones((), bool)
    for indices, size in zip(by_axis, sizes, strict=True):
        flat = np.add.outer(flat * size, indices)
        inside = np.logical_and.outer(inside, (indices >= 0) & (indices < size))
    return np.where(inside, flat, outside)


def window_members(positions: Sequence[NDArray[Any]], sizes: Sequence[int], outside: int) -> NDArray[np.int64]:
    """[window, element] of the flat index that is read, from the `positions` of each axis."""
    table = flat_positions(positions, sizes, outside)
    table = table.transpose([*range(0, table.ndim, 2), *range(1, table.ndim, 2)])
    return table.reshape(math.prod(map(len, positions)), -1)


def _halves(total: Any, auto_pad: str) -> tuple[Any, Any]:
    """The padding before and after. Only SAME_UPPER puts an odd element at the end."""
    before = total // 2 if auto_pad == "SAME_UPPER" else (total + 1) // 2
    return before, total - before
