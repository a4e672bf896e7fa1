"""ONNX Runtime's own GridSample, which ONNX took over in opset 16."""

import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.vision import sampling
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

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
        sampling.ALIGN_CORNERS,
    ],
    examples=[
        Example(sampling.EXAMPLE_INPUTS),
        Example(sampling.EXAMPLE_INPUTS, {"mode": "bicubic", "padding_mode": "reflection", "align_corners": 1}),
    ],
)
GRID_SAMPLE.shapes(sampling.grid_shapes)


def _modes(node: Node) -> tuple[str, str]:
    for name, choices in (("mode", sampling.MODES), ("padding_mode", sampling.PADDINGS)):
        if node[name] not in choices:
            node.refuse(name, f"it must be one of {', '.join(choices)}")
    return node["mode"], node["padding_mode"]


@GRID_SAMPLE.kernel
def _kernel(node: Node, x: Array, grid: Array) -> Array:
    return sampling.sample_grid(x, grid, *_modes(node), bool(node["align_corners"]))


@GRID_SAMPLE.body
def _body(b: Body, node: Node, x: ir.Value, grid: ir.Value) -> ir.Value:
    mode, padding = _modes(node)
    return b.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=node["align_corners"])
