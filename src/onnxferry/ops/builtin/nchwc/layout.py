"""Between the plain layout and the blocked one.

A blocked value has the shape (batch, channels, height, width), but its elements lie as in (batch, channels / block,
height, width, block). Each body takes and gives such values, and so is right by itself. It also notes its result's
plain form, which the next body reads instead. The reordering between the two is then unused, and is dropped.
"""

import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.builder import Builder
from onnxferry.graph.constants import constant_array
from onnxferry.graph.nchwc import NCHWC, UNTOLD, is_untold, possible_block_sizes
from onnxferry.graph.schemas import stated_attributes
from onnxferry.ops.body import Body
from onnxferry.ops.definition import FormError, Node

# By domain: the ops that ONNX Runtime lets work on blocked values, and those in the bodies of its activations.
_ACTIVATIONS = ("Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
_BLIND = {
    "": {*_ACTIVATIONS, "Add", "Concat", "Div", "Identity", "Mul", "Pow", "Reshape", "Sub", "Sum"},
    "com.microsoft": {"FastGelu", "Gelu", "QuickGelu"},
}
# After more standard nodes in a row than this, the reordering stays.
_LONGEST_CHAIN = 100


def block_size(node: Node) -> int:
    assert node.source is not None
    sizes = possible_block_sizes(node.source)
    if not sizes:
        raise FormError("the file's channels and filters fit no NCHWc block size.")
    if is_untold(node.source):
        raise FormError(UNTOLD)
    return sizes[0]


def blocked_array(x: Array, block: int) -> Array:
    return x.reshape(len(x), x.shape[1] // block, block, *x.shape[2:]).transpose(0, 1, 3, 4, 2).reshape(x.shape)


def plain_array(x: Array, block: int) -> Array:
    return x.reshape(len(x), x.shape[1] // block, *x.shape[2:], block).transpose(0, 1, 4, 2, 3).reshape(x.shape)


def blocked(b: Body, x: ir.Value, block: int) -> ir.Value:
    result = _swapped(b, x, block, -1, block)
    b.shared[NCHWC, result] = x
    return result


def plain(b: Body, x: ir.Value, block: int) -> ir.Value:
    return _plain_form(b, x, block, {}, 0) or _swapped(b, x, -1, block, block)


def _swapped(b: Body, x: ir.Value, first: int, second: int, block: int) -> ir.Value:
    parts = b.Reshape(x, b.ints(0, b.Div(b.dim(x, 1), [block]), first, second))
    return b.Reshape(b.Transpose(parts, perm=[0, 1, 3, 2]), b.Shape(x))


def _plain_form(b: Body, x: ir.Value, block: int, seen: dict[ir.Value, ir.Value | None], depth: int) -> ir.Value | None:
    """`x` in the plain layout, by doing to plain values what was done to blocked ones. None if that is unsafe."""
    known, node = b.shared.get((NCHWC, x)), x.producer()
    if known is not None and known.graph is x.graph:
        return known
    if x in seen or node is None or depth > _LONGEST_CHAIN:
        return seen.get(x)
    seen[x] = None
    if node.op_type not in _BLIND.get(node.domain, ()):
        return None
    given = node.inputs[:1] if node.op_type == "Reshape" else node.inputs
    images = {v: _plain_form(b, v, block, seen, depth + 1) for v in given if v is not None and not _is_scalar(v)}
    if not images or None in images.values() or not _ignores_layout(b, node, images, block):
        return None
    operands = [images.get(value, value) if value else None for value in given]
    attributes = stated_attributes(node)
    result = next(filter(None, images.values()))
    if node.domain:
        # The target has this op, or it would have been rewritten by now.
        (made,) = Builder.node(b, node.op_type, operands, attributes, domain=node.domain).outputs
        made.type, made.shape, result = result.type, result.shape, made
    elif node.op_type != "Reshape":
        result = b.op(node.op_type, *operands, **attributes)
    seen[x] = b.shared[NCHWC, x] = result
    return result


def _is_scalar(value: ir.Value) -> bool:
    array = constant_array(value, 1)
    return array is not None and array.size == 1 and array.ndim <= 4


def _ignores_layout(b: Body, node: ir.Node, images: dict[ir.Value, ir.Value | None], block: int) -> bool:
    if node.op_type == "Concat":
        return node.attributes.get_int("axis") == 1
    shapes = [b.shape(value) for value in images]
    counts = {form and b.size(form, 1) for form in images.values()}
    channels = counts.pop() if len(counts) == 1 else None
    if node.op_type == "Reshape":
        # Where sizes may differ, ONNX Runtime gives the block an axis of its own, so that they can be broadcast.
        target = constant_array(node.inputs[-1], 5)
        if target is None or not channels:
            return False
        return target.tolist() in ([0, channels // block, 0, 0, block], [0, channels, 0, 0])
    if len(shapes) == 1 or (channels and all(shape and len(shape) == 5 for shape in shapes)):
        return True
    return shapes[0] is not None and None not in shapes[0] and all(shape == shapes[0] for shape in shapes)
