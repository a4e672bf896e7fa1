"""Finds the fixed sizes that no run can satisfy, where onnx's inference overlooks them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import onnx_ir as ir

from onnxferry.analysis.operands import Operands
from onnxferry.analysis.shapes import conv_channels, gemm_shapes
from onnxferry.analysis.symbolic import Dim
from onnxferry.analysis.types import Shape, contradict, differ, shape_text
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.padding import node_window
from onnxferry.graph.schemas import stated_attributes


def size_problem(n: Operands) -> Diagnostic | None:
    node, shapes = n.node, [*n.shapes, None, None]
    if node.op_type == "Reshape":
        cause = _reshape(n)
        return Diagnostic(node, cause, "impossible-reshape") if cause else None
    if node.op_type in ("Gather", "GatherElements"):
        cause = _index(n)
        return Diagnostic(node, cause, "index-out-of-range") if cause else None
    if node.op_type == "Transpose" and shapes[0] is not None and "perm" in node.attributes:
        perm = node.attributes["perm"].as_ints()
        cause = f"its perm {shape_text(perm)} does not name each axis of its input {shape_text(shapes[0])}."
        return Diagnostic(node, cause, "shape-mismatch") if 0 < len(perm) < len(shapes[0]) else None
    if node.op_type == "Clip":
        wide = [shape for shape in shapes[1:] if any(differ(size, 1) for size in shape or ())]
        return (
            Diagnostic(node, f"a bound has the shape {shape_text(wide[0])}, not one value.", "shape-mismatch")
            if wide
            else None
        )
    # Before opset 7 a slope was for the channels.
    if node.op_type == "PRelu" and n.opset < 7:
        return None
    if node.op_type not in _CHECKS or shapes[0] is None or shapes[1] is None:
        return None
    cause = _CHECKS[node.op_type](node, shapes[0], shapes[1], shapes[2])
    return Diagnostic(node, cause, "shape-mismatch") if cause else None


def _reshape(n: Operands) -> str | None:
    have = n.shapes[0]
    if not n.has(1) or n.contents[1] is None or len(n.shape(1)) != 1:
        return None
    asked = n.sizes(1)
    if asked.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in asked):
        return f"the new shape {shape_text(asked)} may have one -1, and no other negative size."
    copied = [] if n.attribute("allowzero") else [axis for axis, size in enumerate(asked) if size == 0]
    if have is None:
        return None
    cause = f"a tensor of shape {shape_text(have)} cannot take the shape {shape_text(asked)}"
    if copied and copied[-1] >= len(have):
        return f"{cause}: it has no axis {copied[-1]} to copy."
    old, old_open = _factors([size for axis, size in enumerate(have) if axis not in copied])
    new, new_open = _factors([size for axis, size in enumerate(asked) if axis not in copied and size != -1])
    shared = old_open & new_open
    # Two unknown sizes need not be equal.
    del shared[None]
    old_open, new_open = old_open - shared, new_open - shared
    # Without elements, any shape that has none will do.
    if old and new and 0 not in have:
        free = bool(new_open) or -1 in asked
        if (not old_open and old % new) or (not free and new % old):
            exact = not (old_open or free or copied or shared)
            return f"{cause}: " + (f"{old:,} elements are not {new:,}." if exact else "the sizes cannot agree.")
    return None


def _factors(sizes: Sequence[Dim]) -> tuple[int, Counter[Dim]]:
    return math.prod(s for s in sizes if isinstance(s, int)), Counter(s for s in sizes if not isinstance(s, int))


def _index(n: Operands) -> str | None:
    shape, indices, axis = n.shapes[0], n.array(1), n.attribute("axis", 0)
    if shape is None or indices is None or not -len(shape) <= axis < len(shape):
        return None
    size = shape[axis]
    wrong = [int(index) for index in indices.flat if not -size <= index < size] if isinstance(size, int) else []
    return f"it takes index {wrong[0]} on axis {axis} of a tensor of shape {shape_text(shape)}." if wrong else None


def convolution_problem(node: ir.Node, x: Shape, w: Shape, bias: Shape | None) -> str | None:
    if len(x) != len(w) or len(x) < 3:
        return f"its input {shape_text(x)} and weights {shape_text(w)} need the same number of axes, 3 or more."
    taken, given = conv_channels(node, w)
    if differ(x[1], taken):
        return f"its input {shape_text(x)} has {x[1]} channels, but its weights {shape_text(w)} are for {taken}."
    if bias is not None and len(bias) == 1 and differ(bias[0], given):
        return f"its bias has {bias[0]} elements, but it gives {given} channels."
    kernel = tuple(node.attributes.get_ints("kernel_shape", ())) or w[2:]
    if contradict(kernel, w[2:]):
        return f"its kernel_shape {shape_text(kernel)} is not that of its weights {shape_text(w)}."
    if node.op_type == "ConvTranspose":
        return None
    attributes = stated_attributes(node)
    for axis, (size, taps) in enumerate(zip(x[2:], kernel, strict=True)):
        if isinstance(size, int) and isinstance(taps, int):
            # Faulty strides or pads are found with the node's shape.
            with suppress(IndexError, ZeroDivisionError):
                window = node_window(attributes.get, axis, len(kernel), size, taps)
                if 0 < size < window.reach - window.before - window.after:
                    return f"its kernel {shape_text(kernel)} reaches beyond its input {shape_text(x)} and the padding."
    return None


def _slope(node: ir.Node, x: Shape, slope: Shape, _: Shape | None) -> str | None:
    wrong = any(differ(a, b) and 1 not in (a, b) for a, b in zip(x[::-1], slope[::-1], strict=False))
    return f"its slope {shape_text(slope)} does not broadcast to {shape_text(x)}." if wrong else None


def _gemm(node: ir.Node, a: Shape, b: Shape, bias: Shape | None) -> str | None:
    if len(a) != 2 or len(b) != 2:
        return None
    a, b = gemm_shapes(node, a, b)
    if differ(a[1], b[0]):
        return f"it multiplies {shape_text(a)} by {shape_text(b)}, whose inner sizes differ."
    if bias is not None and (len(bias) > 2 or not _stretches(bias, (a[0], b[1]))):
        return f"its bias {shape_text(bias)} does not broadcast to its result {shape_text((a[0], b[1]))}."
    return None


def _by_channel(node: ir.Node, x: Shape, scale: Shape, bias: Shape | None) -> str | None:
    for shape in (scale, bias):
        if len(x) > 1 and shape is not None and len(shape) == 1 and differ(shape[0], x[1]):
            return f"its input {shape_text(x)} has {x[1]} channels, but its scale or bias is for {shape[0]}."
    return None


def _layer_norm(node: ir.Node, x: Shape, scale: Shape, bias: Shape | None) -> str | None:
    wrong = [shape for shape in (scale, bias) if shape is not None and not _stretches(shape, x)]
    return f"its scale or bias {shape_text(wrong[0])} does not broadcast to {shape_text(x)}." if wrong else None


def _stretches(shape: Shape, to: Shape) -> bool:
    return not any(size != 1 and differ(size, other) for size, other in zip(shape[::-1], to[::-1], strict=False))


_CHECKS: dict[str, Callable[[ir.Node, Shape, Shape, Shape | None], str | None]] = {
    "Conv": convolution_problem,
    "ConvTranspose": convolution_problem,
    "Gemm": _gemm,
    "PRelu": _slope,
    "BatchNormalization": _by_channel,
    "InstanceNormalization": _by_channel,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
}
