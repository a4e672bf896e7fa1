"""The grid_sampler of mmdeploy and mmcv."""

import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.vision import sampling
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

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
        sampling.ALIGN_CORNERS,
    ],
    examples=[
        Example(sampling.EXAMPLE_INPUTS),
        Example(sampling.EXAMPLE_INPUTS, {"interpolation_mode": 1, "padding_mode": 1, "align_corners": 1}),
    ],
)
GRID_SAMPLER.shapes(sampling.grid_shapes)


def _modes(node: Node) -> tuple[str, str]:
    for name in ("interpolation_mode", "padding_mode"):
        if node[name] not in (0, 1, 2):
            node.refuse(name, "it must be 0, 1 or 2")
    return sampling.MODES[node["interpolation_mode"]], sampling.PADDINGS[node["padding_mode"]]


@GRID_SAMPLER.kernel
def _kernel(node: Node, x: Array, grid: Array) -> Array:
    return sampling.sample_grid(x, grid, *_modes(node), bool(node["align_corners"]))


@GRID_SAMPLER.body
def _body(b: Body, node: Node, x: ir.Value, grid: ir.Value) -> ir.Value:
    mode, padding = _modes(node)
    if 4 not in (len(b.shape(x) or []), len(b.shape(grid) or [])):
        b.require(20)
    return b.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=node["align_corners"])
