"""Layer norms with a residual input, and those that leave the mean in."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import standardize
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT, MICROSOFT, axis_of, ramp, wide
from onnxferry.ops.builtin.transformer.normalize import layer_norm, scale_and_shift, standardize_array
from onnxferry.ops.definition import FLOATS, Attribute, Example, Input, Node, Op, Output, TensorInfo

_SKIP_INPUTS = [
    Input("input", "T", "(batch, sequence, hidden) or (tokens, hidden)."),
    Input("skip", "T", "The residual, shaped as `input`, or with a batch axis of 1 or none."),
    Input("gamma", "T", "The scale: (hidden)."),
]
_BIAS = Input("bias", "T", "Added before the norm: (hidden).", optional=True)
_SKIP_OUTPUTS = [
    Output("output", "T", "Shaped as `input`."),
    Output("mean", "float", "The mean that was taken off, with a last axis of 1.", optional=True),
    Output("inv_std_var", "float", "The reciprocal of the divisor, with a last axis of 1.", optional=True),
    Output("input_skip_bias_sum", "T", "The sum before it is normalized.", optional=True),
]
_EPSILON = Attribute("epsilon", float, 1e-12, "Added under the square root.")
_EXAMPLE = [ramp(2, 3, 4), ramp(3, 4), ramp(4), -ramp(4)]

SKIP_LAYER_NORMALIZATION = Op(
    MICROSOFT,
    "SkipLayerNormalization",
    doc="Layer normalization of `input + skip + bias` over the last axis.",
    inputs=[*_SKIP_INPUTS, Input("beta", "T", "The shift: (hidden).", optional=True), _BIAS],
    outputs=_SKIP_OUTPUTS,
    types={"T": FLOATS},
    attributes=[_EPSILON],
    examples=[Example([*_EXAMPLE, ramp(4)], outputs=4)],
)
SKIP_SIMPLIFIED_LAYER_NORMALIZATION = Op(
    MICROSOFT,
    "SkipSimplifiedLayerNormalization",
    doc="Divides `input + skip + bias` by its root mean square over the last axis, and scales it. `mean` is zero.",
    inputs=[*_SKIP_INPUTS, _BIAS],
    outputs=_SKIP_OUTPUTS,
    types={"T": FLOATS},
    attributes=[_EPSILON],
    examples=[Example(_EXAMPLE, {"epsilon": 1e-6}, outputs=4)],
)
SIMPLIFIED_LAYER_NORMALIZATION = Op(
    "",
    "SimplifiedLayerNormalization",
    doc="""Divides `X` by its root mean square over the axes from `axis` on, and scales it.

    ONNX Runtime puts this op in the default domain, but no version of the standard has it.
    """,
    inputs=[Input("X", "T"), Input("scale", "V", "Broadcasts to `X`.")],
    outputs=[
        Output("Y", "V"),
        Output("inv_std_var", "U", "The reciprocal of the divisor, with size 1 from `axis` on.", optional=True),
    ],
    types={"T": FLOATS, "V": FLOATS, "U": ("float", "double")},
    attributes=[
        Attribute("axis", int, -1, "The first axis that is normalized."),
        Attribute("epsilon", float, 1e-5, "Added under the square root."),
        Attribute("stash_type", int, 1, "The type of `inv_std_var`. With 11, double, all the work is in double."),
    ],
    examples=[Example([ramp(2, 3, 4), ramp(4)]), Example([ramp(2, 3, 4), ramp(3, 4)], {"axis": 1}, outputs=2)],
)


@SKIP_LAYER_NORMALIZATION.shapes
@SKIP_SIMPLIFIED_LAYER_NORMALIZATION.shapes
def _skip_shapes(node: Node, x: TensorInfo, *rest: object) -> list[TensorInfo]:
    statistic = TensorInfo(FLOAT, None if x.shape is None else [*x.shape[:-1], 1])
    return [x.with_shape(x.shape), statistic, statistic, x.with_shape(x.shape)]


@SKIP_LAYER_NORMALIZATION.kernel
def _skip_kernel(
    node: Node, x: Array, skip: Array, gamma: Array, beta: Array | None, bias: Array | None, centre: bool = True
) -> list[Array]:
    total = wide(x) + wide(skip) + (0 if bias is None else wide(bias))
    normal, mean, deviation = standardize_array(total, node["epsilon"], centre=centre)
    output = normal * wide(gamma) + (0 if beta is None else wide(beta))
    return [output.astype(x.dtype), mean.astype(np.float32), (1 / deviation).astype(np.float32), total.astype(x.dtype)]


@SKIP_SIMPLIFIED_LAYER_NORMALIZATION.kernel
def _skip_simplified_kernel(node: Node, x: Array, skip: Array, gamma: Array, bias: Array | None) -> list[Array]:
    return _skip_kernel(node, x, skip, gamma, None, bias, centre=False)


@SKIP_LAYER_NORMALIZATION.body
def _skip_body(
    b: Body,
    node: Node,
    x: ir.Value,
    skip: ir.Value,
    gamma: ir.Value,
    beta: ir.Value | None,
    bias: ir.Value | None,
    centre: bool = True,
) -> list[ir.Value | None]:
    # The bias goes first, where a runtime can fuse it with the MatMul that usually comes before.
    total = b.Add(b.precise(x) if bias is None else b.Add(b.precise(x), b.precise(bias)), b.precise(skip))
    mean = inverse = None
    if centre and not node.wants(1) and not node.wants(2):
        output = layer_norm(b, total, gamma, beta, node["epsilon"])
    else:
        normal, taken_off, deviation = standardize(b, total, node["epsilon"], centre=centre)
        output = scale_and_shift(b, normal, gamma, beta)
        if node.wants(1):
            mean = b.Expand(np.float32(0), b.Shape(deviation)) if taken_off is None else b.cast(taken_off, FLOAT)
        if node.wants(2):
            inverse = b.cast(b.Div(1.0, deviation), FLOAT)
    return [b.cast(output, b.dtype(x)), mean, inverse, b.cast(total, b.dtype(x)) if node.wants(3) else None]


@SKIP_SIMPLIFIED_LAYER_NORMALIZATION.body
def _skip_simplified_body(
    b: Body, node: Node, x: ir.Value, skip: ir.Value, gamma: ir.Value, bias: ir.Value | None
) -> list[ir.Value | None]:
    return _skip_body(b, node, x, skip, gamma, None, bias, centre=False)


def _stash_type(node: Node) -> ir.DataType:
    if node.wants(1) and node["stash_type"] not in (FLOAT, ir.DataType.DOUBLE):
        node.refuse("stash_type", "it must be 1 (float) or 11 (double)")
    return ir.DataType.DOUBLE if node["stash_type"] == ir.DataType.DOUBLE else FLOAT


def _axes(node: Node, rank: int) -> range:
    return range(axis_of(node, "axis", rank), rank)


@SIMPLIFIED_LAYER_NORMALIZATION.shapes
def _simplified_shapes(node: Node, x: TensorInfo, scale: TensorInfo) -> list[TensorInfo]:
    reduced = None
    if x.shape is not None:
        axes = _axes(node, len(x.shape))
        reduced = [*x.shape[: axes.start], *[1] * len(axes)]
    return [scale.with_shape(x.shape), TensorInfo(_stash_type(node), reduced)]


@SIMPLIFIED_LAYER_NORMALIZATION.kernel
def _simplified_kernel(node: Node, x: Array, scale: Array) -> list[Array]:
    normal, _, deviation = standardize_array(x, node["epsilon"], _axes(node, x.ndim), centre=False)
    return [(normal * wide(scale)).astype(scale.dtype), (1 / deviation).astype(_stash_type(node).numpy())]


@SIMPLIFIED_LAYER_NORMALIZATION.body
def _simplified_body(b: Body, node: Node, x: ir.Value, scale: ir.Value) -> list[ir.Value | None]:
    axes = range(node["axis"], 0) if node["axis"] < 0 else _axes(node, b.rank(x))
    stash = _stash_type(node)
    x = b.cast(x, ir.DataType.DOUBLE if ir.DataType.DOUBLE in (stash, b.dtype(x), b.dtype(scale)) else FLOAT)
    normal, _, deviation = standardize(b, x, node["epsilon"], axes, centre=False)
    inverse = b.cast(b.Div(1.0, deviation), stash) if node.wants(1) else None
    return [b.cast(scale_and_shift(b, normal, scale), b.dtype(scale)), inverse]
