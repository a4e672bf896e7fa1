"""Resize, as a weighted sum of gathers along each axis.

LBANN's `upsample` needs 0.105 and a GPU, and its `bilinear_resize` passes no gradient back, so neither is used.
"""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.builder import Builder
from onnxferry.graph.op_attributes import resize_mode, resizes_by_sizes
from onnxferry.graph.schemas import stated_attributes
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.arithmetic import combine
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.registry import converts
from onnxferry.lbann.from_onnx.values import Flow
from onnxferry.runtime import ort

# How many neighbouring entries make one of the result.
_REACH = {"nearest": 1, "linear": 2, "cubic": 4}
# The first opset with every attribute.
_OPSET = 19


@converts(
    "Resize",
    shapes=(3,),
    note="Every mode but `tf_crop_and_resize`, with the default aspect ratio policy. Integers only with `nearest`.",
)
def resize(c: NodeContext) -> Flow:
    net, x, mode = c.net, c.flow(), resize_mode(c.attribute, has_floats=not c.is_integer)
    if c.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        c.refuse("a Resize that also crops cannot be converted.")
    if c.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        c.refuse("only the aspect ratio policy `stretch` can be converted. Give the sizes themselves.")
    axes = [c.axis(axis, x, within_sample=False) for axis in c.attribute("axes", range(len(x.shape)))]
    scales = {} if resizes_by_sizes(c.node) else dict(zip(axes, c.ints(2, "scales", ()), strict=False))
    changed = [c.axis(axis, x) for axis in axes if c.shape[axis] != x.shape[axis] or scales.get(axis, 1) != 1]
    taps = {axis: _taps(c, x.dims[axis], c.dims(x.batch)[axis], scales.get(axis)) for axis in changed}
    if mode == "nearest":
        return c.result(moves.pick(net, x.sample, {axis: taps[axis][0][0] for axis in taps}), x.batch)
    y = x.sample
    for axis, (all_indices, all_weights) in taps.items():
        terms = []
        for indices, weights in zip(all_indices, all_weights, strict=True):
            picked = moves.pick(net, y, {axis: indices})
            factors = net.table(weights).view(len(weights), *[1] * (len(y.dims) - axis - 1))
            terms.append(combine(net, "multiply", picked, moves.repeat(net, factors, picked.dims)))
        y = net.entrywise("sum", *terms)
    return c.result(y, x.batch)


def _taps(c: NodeContext, length: int, size: int, scale: float | None) -> tuple[Array, Array]:
    """[tap, entry of the result] of the index that is read, and of its weight.

    They are measured on ONNX Runtime, so that coordinates round as they do there. Each tap has a comb that is 1 at
    every n-th entry, with n so large that an entry of the result meets one tooth, and a second that numbers the teeth.
    """
    count = _REACH[c.attribute("mode")]
    if c.attribute("antialias"):
        count = math.ceil(count / min(scale or size / length, 1)) + 1
    count = min(count, length)
    moves.check_table(length, 2 * count * max(length, size))
    combs = np.arange(length) % count == np.arange(count)[:, None]
    probes = np.concatenate([combs, combs * (np.arange(length) // count)]).astype(np.float32)[None, :, None]
    b, source = Builder(), ir.Value(name="probes", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(probes.shape))
    how = [np.array([1, 1, 1, scale], np.float32)] if scale else [None, [*probes.shape[:3], size]]
    attributes = {name: value for name, value in stated_attributes(c.node).items() if name != "axes"}
    result = b.op("Resize", source, None, *how, **attributes)
    graph = ir.Graph(
        [source], [result], nodes=b.nodes, initializers=b.constants, opset_imports={"": _OPSET}, name="taps"
    )
    with ort.exact_session(ir.Model(graph, ir_version=9)) as run:
        measured = np.asarray(run({"probes": probes})[str(result.name)])[0, :, 0]
    if measured.shape[1] != size:
        c.refuse(
            f"ONNX Runtime makes {measured.shape[1]} entries of {length}, and onnx {size}. Give the sizes themselves."
        )
    weights, numbered = measured[:count], measured[count:]
    teeth = np.rint(numbered / np.where(weights == 0, 1, weights)).astype(np.int64)
    indices = np.where(weights == 0, moves.NOWHERE, teeth * count + np.arange(count)[:, None])
    used = weights.any(axis=1)
    return indices[used], weights[used]
