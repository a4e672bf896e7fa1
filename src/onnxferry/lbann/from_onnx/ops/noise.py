"""Ops that draw random numbers, in training or always."""

from onnxferry.graph.op_attributes import noise_shift_and_scale
from onnxferry.lbann.from_onnx.arithmetic import combine
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.registry import converts
from onnxferry.lbann.from_onnx.values import Flow

_OWN_NUMBERS = "LBANN draws its own numbers."


@converts("Dropout", note="In inference mode, without its mask. LBANN drops entries when it trains.")
def dropout(c: NodeContext) -> Flow:
    if c.is_used(1):
        c.refuse("LBANN's dropout does not give its mask.")
    x, (ratio,), (training,) = c.flow(), c.ints(1, "ratio", [0.5]), c.ints(2, "training mode", [False])
    if training and ratio:
        c.refuse("it is in training mode, and LBANN's drops nothing at inference. Export the model in inference mode.")
    return c.result(c.net.entrywise("dropout", x.sample, keep_prob=1 - ratio) if ratio else x.sample, x.batch)


@converts("RandomNormal RandomUniform", folds=False, note=_OWN_NUMBERS)
@converts("RandomNormalLike RandomUniformLike", folds=False, note=_OWN_NUMBERS)
def noise(c: NodeContext) -> Flow:
    batch = c.common_batch([c.known(place) for place in range(len(c.operands))])
    dims = c.dims(batch) or (1,)
    if "Normal" in c.node.op_type:
        drawn = c.net.add("gaussian", [], dims, neuron_dims=dims, stdev=1.0)
    else:
        drawn = c.net.add("uniform", [], dims, neuron_dims=dims, max=1.0)
    start, width = noise_shift_and_scale(c.node.op_type, c.attribute)
    return c.result(combine(c.net, "add", combine(c.net, "multiply", drawn, width), start), batch)
