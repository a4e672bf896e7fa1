"""The experimental ops of early ONNX, which left the standard with its release 1.5."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import END
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import INT64, NUMBERS, ramp, same_shape, wide
from onnxferry.ops.builtin.fused.activations import ACTIVATIONS, AFFINE, Activation
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_FLOATS = {"T": ("float", "float16", "double")}
_IMAGES = Input("input", "T", "(batch, channels, height, width).")


def _elementwise(name: str, formula: str, activation: Activation, **defaults: float | None) -> Op:
    op = Op(
        "",
        name,
        doc=f"Computes `{formula}`.",
        inputs=[Input("X", "T")],
        outputs=[Output("Y", "T")],
        types=_FLOATS,
        attributes=[Attribute(key, float, default, required=default is None) for key, default in defaults.items()],
        examples=[Example([ramp(2, 3)], dict(zip(defaults, (0.5, 2.0), strict=False)))],
    )
    build = activation.build
    assert build is not None
    op.shapes(same_shape)
    op.kernel(lambda node, x: activation.compute(wide(x), *(node[key] for key in defaults)).astype(x.dtype))
    op.body(lambda b, node, x: b.cast(build(b, b.precise(x), *(node[key] for key in defaults)), b.dtype(x)))
    return op


ELEMENTWISE = [
    _elementwise("Affine", "alpha * X + beta", AFFINE, alpha=1.0, beta=0.0),
    _elementwise("Scale", "scale * X", Activation(np.multiply, build=lambda b, x, scale: b.Mul(x, scale)), scale=1.0),
    _elementwise("ScaledTanh", "alpha * tanh(beta * X)", ACTIVATIONS["ScaledTanh"], alpha=None, beta=None),
    _elementwise(
        "ParametricSoftplus", "alpha * log(1 + exp(beta * X))", ACTIVATIONS["ParametricSoftplus"], alpha=None, beta=None
    ),
]

IMAGE_SCALER = Op(
    "",
    "ImageScaler",
    doc="Scales images, and adds a number to each channel: `scale * input + bias`.",
    inputs=[_IMAGES],
    outputs=[Output("output", "T")],
    types=_FLOATS,
    attributes=[Attribute("scale", float, 1.0), Attribute("bias", list[float], None, "One for each channel.")],
    examples=[Example([ramp(1, 2, 2, 2)], {"scale": 0.5, "bias": [1, 2]})],
)


def _bias(node: Node, channels: int | None) -> Array:
    if node["bias"] and channels not in (None, len(node["bias"])):
        node.refuse("bias", f"the input has {channels} channels")
    return np.array(node["bias"] or [0], np.float32).reshape(-1, 1, 1)


@IMAGE_SCALER.kernel
def _scaler_kernel(node: Node, x: Array) -> Array:
    return np.asarray(wide(x) * node["scale"] + _bias(node, x.shape[1]), x.dtype)


@IMAGE_SCALER.body
def _scaler_body(b: Body, node: Node, x: ir.Value) -> ir.Value:
    if x.shape is not None and b.rank(x) != 4:
        node.refuse("input input", "it must have four axes")
    scaled = b.Mul(b.precise(x), node["scale"])
    return b.cast(b.Add(scaled, b.constant(_bias(node, b.size(x, 1)), b.dtype(scaled))), b.dtype(x))


CROP = Op(
    "",
    "Crop",
    doc="Cuts a border off images.",
    inputs=[_IMAGES],
    outputs=[Output("output", "T")],
    types=_FLOATS,
    attributes=[
        Attribute("border", list[int], None, "Left, top, right, bottom.", required=True),
        Attribute("scale", list[int], None, "The height and width to keep, in place of the right and bottom borders."),
    ],
    examples=[Example([ramp(1, 1, 4, 5)], {"border": [1, 0, 2, 1]})],
)


def _bounds(node: Node) -> tuple[list[int], list[int]]:
    if len(node["border"]) != 4 or min(node["border"]) < 0:
        node.refuse("border", "it must be four numbers, none negative")
    left, top, right, bottom = node["border"]
    if not (kept := node["scale"]):
        return [top, left], [-bottom or END, -right or END]
    if len(kept) != 2 or min(kept) < 0:
        node.refuse("scale", "it must be two numbers, none negative")
    return [top, left], [top + kept[0], left + kept[1]]


@CROP.kernel
def _crop_kernel(node: Node, x: Array) -> Array:
    (top, left), (bottom, right) = _bounds(node)
    return x[:, :, top:bottom, left:right]


@CROP.body
def _crop_body(b: Body, node: Node, x: ir.Value) -> ir.Value:
    return b.Slice(x, *_bounds(node), [2, 3])


DYNAMIC_SLICE = Op(
    "",
    "DynamicSlice",
    doc="The standard Slice of opset 10, without steps.",
    inputs=[Input("data", "T"), Input("starts", "I"), Input("ends", "I"), Input("axes", "I", optional=True)],
    outputs=[Output("output", "T")],
    types={"T": (*NUMBERS, "bfloat16", "bool", "string"), "I": ("int32", "int64")},
    examples=[Example([ramp(3, 4), np.array([1]), np.array([-1]), np.array([1])])],
)


@DYNAMIC_SLICE.kernel
def _slice_kernel(node: Node, data: Array, starts: Array, ends: Array, axes: Array | None) -> Array:
    cuts = [slice(None)] * data.ndim
    for axis, start, end in zip(range(len(starts)) if axes is None else axes, starts, ends, strict=True):
        cuts[axis] = slice(start, end)
    return data[tuple(cuts)]


@DYNAMIC_SLICE.body
def _slice_body(b: Body, node: Node, *inputs: ir.Value | None) -> ir.Value:
    return b.Slice(*inputs)


_SHAPE_DOC = "The shape is that of the input, or the input itself, followed by `extra_shape`; without one, `shape`."
_SHAPE_ATTRIBUTES = [
    Attribute("shape", list[int]),
    Attribute("extra_shape", list[int]),
    Attribute("input_as_shape", int, 0, "1 if the input holds the shape."),
]
_FILLED = (*NUMBERS, "bool")

CONSTANT_FILL = Op(
    "",
    "ConstantFill",
    doc=f"A tensor that is filled with one number. {_SHAPE_DOC}",
    inputs=[Input("input", "T1", optional=True)],
    outputs=[Output("output", "T2")],
    types={"T1": _FILLED, "T2": _FILLED},
    attributes=[*_SHAPE_ATTRIBUTES, Attribute("value", float, 0.0), Attribute("dtype", int, 1, "As Cast's `to`.")],
    examples=[
        Example(
            [np.array([2])],
            {"input_as_shape": 1, "extra_shape": [1], "value": 7, "dtype": 6},
            outputs=[np.array([[7], [7]], np.int32)],
        )
    ],
)
GIVEN_TENSOR_FILL = Op(
    "",
    "GivenTensorFill",
    doc=f"A tensor of the numbers in `values`. {_SHAPE_DOC}",
    inputs=[Input("input", "T", optional=True)],
    outputs=[Output("output", "float")],
    types={"T": ("float", "int32", "int64")},
    attributes=[*_SHAPE_ATTRIBUTES, Attribute("values", list[float], required=True)],
    examples=[Example([], {"shape": [2, 1], "values": [1, 2]}, outputs=[np.array([[1], [2]], np.float32)])],
)


def _stated_sizes(node: Node, given: object) -> list[int]:
    """The sizes that the attributes give."""
    used, unused = ("shape", "extra_shape") if given is None else ("extra_shape", "shape")
    if node[unused]:
        node.refuse(unused, f"it cannot be set {'without' if given is None else 'with'} an input")
    if given is None and node["input_as_shape"]:
        node.refuse("input_as_shape", "there is no input")
    return node[used] or []


def _shape_array(node: Node, x: Array | None) -> list[int]:
    return [*map(int, () if x is None else x if node["input_as_shape"] else x.shape), *_stated_sizes(node, x)]


def _shape(b: Body, node: Node, x: ir.Value | None) -> ir.Value:
    first = [] if x is None else [b.cast(x, INT64) if node["input_as_shape"] else b.Shape(x)]
    return b.ints(*first, *_stated_sizes(node, x))


def _filler(node: Node) -> Array:
    if node["dtype"] not in [ir.DataType[name.upper()] for name in _FILLED]:
        node.refuse("dtype", "it must be a type of numbers, or bool")
    return np.array([node["value"]], np.float32).astype(ir.DataType(node["dtype"]).numpy())


CONSTANT_FILL.kernel(lambda node, x: np.full(_shape_array(node, x), _filler(node)[0]))
CONSTANT_FILL.body(lambda b, node, x: b.ConstantOfShape(_shape(b, node, x), value=_filler(node)))
GIVEN_TENSOR_FILL.kernel(lambda node, x: np.array(node["values"], np.float32).reshape(_shape_array(node, x)))
GIVEN_TENSOR_FILL.body(lambda b, node, x: b.Reshape(np.array(node["values"], np.float32), _shape(b, node, x)))
