"""The ops that onnx's reference evaluator gets wrong, computed as the standard defines them."""

import math
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from onnxferry.analysis.slices import python_slice
from onnxferry.data import Array, storable
from onnxferry.graph.op_attributes import gemm_factors, gemm_order
from onnxferry.graph.padding import Window, node_windows
from onnxferry.graph.tensors import element_type
from onnxferry.ops.builtin.windows import transposed_convolution
from onnxferry.runtime.recurrent import GRU, LSTM, RNN


class ConvTranspose(OpRun):
    """The evaluator's own mixes up groups, and pads wrongly."""

    op_domain = ""

    def _run(self, x: Array, w: Array, bias: Array | None = None, **a: Any) -> tuple[Array]:
        windows = node_windows(a.get, x.shape[2:], w.shape[2:], transposed=True)
        return (transposed_convolution(x, w, bias, a.get("group") or 1, windows),)


class Gemm(OpRun):
    """The evaluator's own takes integers through floats, which rounds them."""

    op_domain = ""

    def _run(self, x: Array, w: Array, c: Array | None = None, **a: Any) -> tuple[Array]:
        alpha, beta = gemm_factors(a.get, element_type(x), has_addend=c is not None)
        y = np.dot(x.transpose(gemm_order(a["transA"], x.ndim)), w.transpose(gemm_order(a["transB"], w.ndim))) * alpha
        return (np.asarray(y + c * beta if beta else y, x.dtype),)


class MaxPool(OpRun):
    """The evaluator's own takes `pads` in another order, and pads SAME_LOWER at the end."""

    op_domain = ""

    def _run(self, x: Array, **a: Any) -> tuple[Array, ...]:
        kernel, sizes = a["kernel_shape"], x.shape[2:]
        windows = node_windows(a.get, sizes, kernel)
        pads = [(0, 0), (0, 0), *((each.before, max(each.overhang, 0)) for each in windows)]
        within = np.arange(math.prod(sizes)).reshape(sizes, order="F" if a.get("storage_order") else "C")
        starts = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sizes)) * within.size
        values, places = np.pad(storable(x), pads), np.pad(starts + within, pads, constant_values=-1)
        shape = (*x.shape[:2], *(each.count for each in windows))
        y, chosen = np.zeros(shape, values.dtype), np.full(shape, -1, np.int64)
        for offset in np.ndindex(*kernel):
            value, place = (array[:, :, *map(Window.taps, windows, offset)] for array in (values, places))
            wins = (place >= 0) & ((chosen < 0) | (value > y))
            y, chosen = np.where(wins, value, y), np.where(wins, place, chosen)
        return (y.astype(x.dtype), chosen)[: len(self.onnx_node.output)]


class Slice(OpRun):
    """The evaluator's own gives nothing for a backward slice that starts before the first element."""

    op_domain = ""

    def _run(self, x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> tuple[Array]:
        slices = [slice(None)] * x.ndim
        for place, (start, end) in enumerate(zip(starts.ravel().tolist(), ends.ravel().tolist(), strict=True)):
            axis = place if axes is None else int(axes.flat[place])
            slices[axis] = python_slice(x.shape[axis], start, end, 1 if steps is None else int(steps.flat[place]))
        return (x[tuple(slices)],)


CORRECTIONS: list[type[OpRun]] = [ConvTranspose, Gemm, GRU, LSTM, MaxPool, RNN, Slice]
