"""ONNX Runtime's own GridSample, which ONNX took over in opset 16, and the grid_sampler of mmdeploy and mmcv."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import one_of
from onnxferry.ops.builtin.vision import sampling
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_ALIGN_CORNERS = Attribute(
    "align_corners", int, 0, "1 puts -1 and 1 at the centres of the outer pixels, 0 at their edges."
)
_EXAMPLE_INPUTS = [
    np.sin(np.arange(80, dtype=np.float32)).reshape(2, 2, 4, 5),
    1.3 * np.cos(np.arange(24, dtype=np.float32)).reshape(2, 3, 2, 2),
]

GRID_SAMPLE = Op(
    "com.microsoft",
    "GridSample",
    doc="Samples images at the places that a grid gives, as `torch.nn.functional.grid_sample` does.",
    inputs=[Input("X", "T", "[N, C, H, W]."), Input("Grid", "T", "[N, height, width, 2]: x and y, from -1 to 1.")],
    outputs=[Output("Y", "T", "[N, C, height, width].")],
    types={"T": ("float", "float16", "double")},
    attributes=[
        Attribute("mode", str, "bilinear", "bilinear, nearest or bicubic."),
        Attribute("padding_mode", str, "zeros", "What lies outside the image: zeros, border or reflection."),
        _ALIGN_CORNERS,
    ],
    examples=[
        Example(_EXAMPLE_INPUTS),
        Example(_EXAMPLE_INPUTS, {"mode": "bicubic", "padding_mode": "reflection", "align_corners": 1}),
    ],
)

GRID_SAMPLER = Op(
    "mmdeploy",
    "grid_sampler",
    doc="""Samples images or volumes at the places that a grid gives, as `torch.nn.functional.grid_sample` does.

    The body is GridSample, which needs opset 16 for images and 20 for volumes.
    """,
    aliases=["mmcv::grid_sampler"],
    inputs=[
        Input("input", "T", "[N, C, H, W] or [N, C, D, H, W]."),
        Input("grid", "T", "[N, height, width, 2] or [N, depth, height, width, 3]: x, y and z, from -1 to 1."),
    ],
    outputs=[Output("output", "T", "[N, C], then the sizes of the grid.")],
    types={"T": ("float", "float16", "double")},
    attributes=[
        Attribute("interpolation_mode", int, 0, "0 is linear, 1 nearest and 2 cubic."),
        Attribute("padding_mode", int, 0, "What lies outside: 0 is zeros, 1 the border and 2 a reflection."),
        _ALIGN_CORNERS,
    ],
    examples=[
        Example(_EXAMPLE_INPUTS),
        Example(_EXAMPLE_INPUTS, {"interpolation_mode": 1, "padding_mode": 1, "align_corners": 1}),
    ],
)


@GRID_SAMPLE.shapes
@GRID_SAMPLER.shapes
def _shapes(node: Node, x: TensorInfo, grid: TensorInfo) -> TensorInfo:
    if grid.shape is None:
        return x.with_shape(None if x.shape is None else [*x.shape[:2], *[None] * (len(x.shape) - 2)])
    return x.with_shape([x.dim(0), x.dim(1), *grid.shape[1:-1]])


def _modes(node: Node) -> tuple[str, str]:
    if "mode" in node.attributes:
        return one_of(node, "mode", sampling.MODES), one_of(node, "padding_mode", sampling.PADDINGS)
    mode, padding = (one_of(node, name, (0, 1, 2)) for name in ("interpolation_mode", "padding_mode"))
    return sampling.MODES[mode], sampling.PADDINGS[padding]


@GRID_SAMPLE.kernel
@GRID_SAMPLER.kernel
def _kernel(node: Node, x: Array, grid: Array) -> Array:
    return sampling.sample_grid(x, grid, *_modes(node), bool(node["align_corners"]))


@GRID_SAMPLE.body
@GRID_SAMPLER.body
def _body(b: Body, node: Node, x: ir.Value, grid: ir.Value) -> ir.Value:
    mode, padding = _modes(node)
    if "interpolation_mode" in node.attributes and 4 not in (len(b.shape(x) or []), len(b.shape(grid) or [])):
        b.require(20)
    return b.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=node["align_corners"])
