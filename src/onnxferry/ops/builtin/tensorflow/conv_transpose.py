"""ConvTransposeWithDynamicPads."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.built_sizes import as_operand, at_least
from onnxferry.graph.padding import Window, node_window, node_windows
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.windows import auto_pad, transposed_convolution
from onnxferry.ops.definition import Attribute, DeclaredDim, Example, Input, Node, Op, Output, TensorInfo

_X, _W = np.sin(np.arange(24, dtype=np.float32)).reshape(1, 2, 3, 4), np.cos(np.arange(54, dtype=np.float32))

CONV_TRANSPOSE = Op(
    "com.microsoft",
    "ConvTransposeWithDynamicPads",
    doc="""ConvTranspose, with its pads as an input and not an attribute.

    tf2onnx computes negative pads where the result is larger than the kernel reaches, and ONNX Runtime's kernel fails
    on them. Here a negative end lengthens the result, as in TensorFlow. With a negative beginning the model fails,
    since tf2onnx's pads then put the result elsewhere than TensorFlow does.
    """,
    inputs=[
        Input("X", "T", "[N, C, ...]."),
        Input("W", "T", "[C, M / group, ...]."),
        Input("Pads", "int64", "What to cut from the result: all the beginnings, then all the ends.", optional=True),
        Input("B", "T", "[M].", optional=True),
    ],
    outputs=[Output("Y", "T", "[N, M, ...].")],
    types={"T": ("float", "float16", "double")},
    attributes=[
        Attribute("auto_pad", str, "NOTSET", "SAME_UPPER and SAME_LOWER take the place of `Pads`. VALID does not."),
        Attribute("dilations", list[int], doc="1 if absent."),
        Attribute("group", int, 1),
        Attribute("kernel_shape", list[int], doc="That of W."),
        Attribute("output_padding", list[int], doc="What to add to the end of each axis. 0 if absent."),
        Attribute("strides", list[int], doc="1 if absent."),
    ],
    examples=[Example([_X, _W.reshape(2, 3, 3, 3), np.array([1, 0, 0, 2]), _W[:3]], {"strides": [2, 2]})],
)


def _is_same(node: Node) -> bool:
    return auto_pad(node).startswith("SAME")


def _window(node: Node, axis: int, rank: int, size: int, kernel: int, pads: Array | None) -> Window:
    given = dict(node.attributes) if _is_same(node) else {**node.attributes, "auto_pad": None}
    given["pads"] = None if pads is None else pads.tolist()
    return node_window(given.get, axis, rank, size, kernel, transposed=True)


@CONV_TRANSPOSE.shapes
def _shapes(node: Node, x: TensorInfo, w: TensorInfo, pads: TensorInfo | None, bias: TensorInfo) -> TensorInfo:
    known = x.shape or w.shape
    if known is None:
        return TensorInfo(x.dtype)
    maps = w.dim(1)
    shape: list[DeclaredDim] = [x.dim(0), maps * node["group"] if isinstance(maps, int) else None]
    for axis in range(len(known) - 2):
        size, kernel = x.dim(2 + axis), w.dim(2 + axis)
        if isinstance(size, int) and isinstance(kernel, int) and (pads is None or pads.value is not None):
            shape.append(_window(node, axis, len(known) - 2, size, kernel, None if pads is None else pads.value).size)
        else:
            shape.append(None)
    return x.with_shape(shape)


@CONV_TRANSPOSE.kernel
def _kernel(node: Node, x: Array, w: Array, pads: Array | None, bias: Array | None) -> Array:
    image = x.shape[2:]
    if pads is not None and (pads.shape != (2 * len(image),) or (pads[: len(image)] < 0).any()):
        node.refuse("Pads", f"it must be {2 * len(image)} numbers, with no negative beginning")
    windows = [_window(node, axis, len(image), size, w.shape[2 + axis], pads) for axis, size in enumerate(image)]
    return transposed_convolution(x, w, bias, node["group"], windows)


@CONV_TRANSPOSE.body
def _body(b: Body, node: Node, x: ir.Value, w: ir.Value, pads: ir.Value | None, bias: ir.Value | None) -> ir.Value:
    attributes = {name: value for name, value in node.attributes.items() if name != "auto_pad"}
    fixed = b.value(pads)
    if not _is_same(node) and (pads is None or (fixed is not None and (fixed >= 0).all())):
        return b.ConvTranspose(x, w, bias, pads=fixed, **attributes)
    full, rank = b.ConvTranspose(x, w, **attributes), b.rank(w if x.shape is None else x) - 2
    if pads is None or _is_same(node):
        # Runtimes disagree on ConvTranspose's own auto_pad where a stride is larger than the kernel.
        kernel = [b.built_size(w, 2 + axis) for axis in range(rank)]
        # That padding is the same for every size of the input.
        windows = node_windows(node.attributes.get, [1] * rank, kernel, transposed=True, maximum=at_least)
        before = b.ints(*(as_operand(each.before) for each in windows))
        after = b.ints(*(as_operand(each.after) for each in windows))
    else:
        if fixed is not None and (fixed[:rank] < 0).any():
            node.refuse("Pads", "a negative beginning is not covered")
        before, after = b.split(pads, [rank, rank])
        # A negative beginning makes this index fall outside its table, which stops the run.
        before = b.Add(before, b.Gather([0], b.cast(b.Less(before, 0), ir.DataType.INT64)))
    result = b.Pad(full, b.Neg(b.ints(0, 0, before, 0, 0, after)))
    return result if bias is None else b.Add(result, b.Reshape(bias, [-1, *[1] * rank]))
