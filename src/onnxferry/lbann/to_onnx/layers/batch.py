"""Layers whose result for one sample depends on the mini-batch around it."""

import numpy as np
import onnx_ir as ir

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.schema import Empty
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.registry import converts

_NOTE = "Depends on the batch."


@converts("mini_batch_index", parents=0, note=_NOTE)
def mini_batch_index(c: LayerContext, params: Empty) -> ir.Value:
    return c.shaped(c.as_number(_sample_indices(c, 1)), [1])


@converts("mini_batch_size", parents=0, note=_NOTE)
def mini_batch_size(c: LayerContext, params: Empty) -> ir.Value:
    _depends_on_batch(c)
    return c.for_each_sample(c.as_number(c.batch_size), [1])


@converts("batchwise_reduce_sum", note=_NOTE)
def batchwise_reduce_sum(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    _depends_on_batch(c)
    return c.for_each_sample(c.main("ReduceSum", x, [0]), c.dims(x))


@converts("zero", hint="shape", note="Zeroes half of the batch, as LBANN does on one MPI rank.")
def zero(c: LayerContext, params: messages.Zero, x: ir.Value) -> ir.Value:
    if not params.first_half and not params.second_half:
        c.refuse("with neither first_half nor second_half, LBANN leaves its output undefined. Set one.")
    c.remark("half of the batch is zeroed, as on one MPI rank. On more, LBANN halves one rank's share instead")
    in_first_half = c.Less(_sample_indices(c, len(c.dims(x))), c.Div(c.batch_size, 2))
    # With both flags set, the second wins.
    return c.Where(in_first_half, x, 0.0) if params.second_half else c.Where(in_first_half, 0.0, x)


def _sample_indices(c: LayerContext, rank: int) -> ir.Value:
    _depends_on_batch(c)
    return c.Unsqueeze(c.Range(np.int64(0), c.Squeeze(c.batch_size), 1), list(range(1, rank + 1)))


def _depends_on_batch(c: LayerContext) -> None:
    c.remark("the result depends on the batch, so feed the same batches as LBANN had")
