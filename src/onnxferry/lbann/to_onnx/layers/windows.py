"""The sliding window of convolution and pooling."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.graph.padding import Window, node_windows
from onnxferry.lbann.model.limits import MAX_SAMPLE_ENTRIES
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.to_onnx.context import LayerContext


@dataclass(frozen=True)
class LayerWindow:
    size: Dims
    padding: Dims
    stride: Dims
    dilation: Dims

    def checked(self, c: LayerContext, x: ir.Value) -> Self:
        rank = len(self.size)
        if not rank or {len(self.padding), len(self.stride), len(self.dilation)} != {rank}:
            c.refuse(
                f"its window size {list(self.size)}, padding {list(self.padding)} and stride {list(self.stride)} each "
                "need one value for every dimension. Check num_dims and has_vectors."
            )
        if min(*self.size, *self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            c.refuse(
                f"its window size {list(self.size)}, stride {list(self.stride)} and dilation must be positive, and "
                "its padding not negative. An absent stride may be 0."
            )
        if max(*self.size, *self.stride, *self.dilation, *self.padding) > MAX_SAMPLE_ENTRIES:
            c.refuse(f"its window passes the limit of {MAX_SAMPLE_ENTRIES:,} entries.")
        c.expect(len(c.dims(x)) == rank + 1, f"a channel dimension and {rank} more")
        return self

    @property
    def attributes(self) -> dict[str, Dims]:
        return {"kernel_shape": self.size, "pads": self.padding * 2, "strides": self.stride}

    def counts(self, source: Dims) -> Dims:
        """How many windows fit along each dimension."""
        return tuple(each.count for each in self._windows(source))

    def positions(self, source: Dims) -> list[NDArray[np.int64]]:
        """For each dimension, [window, entry] of the input's index. Those outside the input are padding."""
        return [each.positions() for each in self._windows(source)]

    def _windows(self, source: Dims) -> list[Window]:
        return node_windows({**self.attributes, "dilations": self.dilation}.get, source, self.size)
