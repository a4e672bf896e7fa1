"""The shapes of outputs in terms of symbolic sizes, for the ops where onnx's inference only copies or forgets them.

A rule runs on a node that onnx accepts. It returns one shape for all outputs, or a list with one for each.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from onnxferry.analysis.operands import Operands, UnknownOperandError
from onnxferry.analysis.slices import slice_length, slices
from onnxferry.analysis.symbolic import Dim, Expr, Size, exact_quotient, matmul_result, maximum
from onnxferry.analysis.types import Shape
from onnxferry.graph.op_attributes import gemm_order, resizes_by_sizes, split_lengths
from onnxferry.graph.padding import node_window, sliding_window

_ShapeRule = Callable[[Operands], Shape | list[Shape]]
_R = TypeVar("_R", bound=_ShapeRule)

RULES: dict[str, _ShapeRule] = {}
# With scales that are multiples of one over this, a float32 holds the scaled size exactly.
_FINEST_SCALE = 64


def _rule(op_types: str) -> Callable[[_R], _R]:
    def declare(rule: _R) -> _R:
        RULES.update(dict.fromkeys(op_types.split(), rule))
        return rule

    return declare


def product(sizes: Sequence[Any]) -> Dim:
    return None if None in sizes else math.prod(sizes)


def _total(sizes: Sequence[Any]) -> Dim:
    return None if None in sizes else sum(sizes)


def _with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    changed = list(shape)
    changed[axis] = size
    return tuple(changed)


@_rule(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min "
    "Mod Mul Or Pow StringConcat Sub Sum Where Xor"
)
def _elementwise(n: Operands) -> Shape:
    # Before opset 7, the result had the shape of the first input.
    return n.shape() if n.opset < 7 else n.broadcast(*map(n.shape, range(len(n.shapes))))


@_rule("MatMul MatMulInteger QLinearMatMul")
def _matmul(n: Operands) -> Shape:
    a, b = n.shape(), n.shape(3 if n.node.op_type == "QLinearMatMul" else 1)
    n.same(a[-1], b[-2 if len(b) > 1 else 0])
    return matmul_result(a, b, n.broadcast(a[:-2], b[:-2]))


def gemm_shapes(node: ir.Node, a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """Those that a Gemm multiplies, once they are transposed."""
    left, right = (
        tuple(shape[axis] for axis in gemm_order(node.attributes.get_int(name), len(shape)))
        for name, shape in (("transA", a), ("transB", b))
    )
    return left, right


@_rule("Gemm")
def _gemm(n: Operands) -> Shape:
    (*rows, inner), (other, columns) = gemm_shapes(n.node, n.shape(0), n.shape(1))
    n.same(inner, other)
    return *rows, columns


@_rule("Concat")
def _concat(n: Operands) -> Shape:
    shapes = [shape for shape in n.shapes if shape is not None]
    axis = range(len(shapes[0]))[n.attribute("axis", 1)]
    length = _total([None if shape is None else shape[axis] for shape in n.shapes])
    # Runtimes pass over an empty input, whatever its other sizes are.
    filled = [shape for shape in shapes if 0 not in shape] or shapes
    return tuple(length if place == axis else n.same(*sizes) for place, sizes in enumerate(zip(*filled, strict=True)))


@_rule("Split")
def _split(n: Operands) -> list[Shape]:
    shape, axis, count = n.shape(), n.attribute("axis", 0), len(n.node.outputs)
    whole = shape[axis]
    if lengths := n.sizes(1, "split"):
        n.same(whole, _total(lengths))
    elif whole is None:
        lengths = [None] * count
    elif "num_outputs" in n.node.attributes:
        lengths = split_lengths(whole, count)
        n.require(lengths[-1], "at least", 0)
    else:
        n.require(whole, "divisible by", count)
        lengths = [whole // count] * count
    return [_with_size(shape, axis, length) for length in lengths]


@_rule("Slice")
def _slice(n: Operands) -> Shape:
    shape = n.shape()
    for axis, start, end, step in slices(n, len(shape)):
        shape = _with_size(shape, axis, slice_length(shape[axis], start, end, step))
    return shape


@_rule("Reshape")
def _reshape(n: Operands) -> Shape:
    have, asked = n.shapes[0], n.sizes(1, "shape")
    copies = not n.attribute("allowzero")
    for axis, size in enumerate(asked):
        own = have[axis] if have is not None and axis < len(have) else None
        if size == 0 and copies:
            asked[axis] = own
        elif size != own:
            n.require(size, "at least", int(copies), assumed=True)
    count = None if have is None else product(have)
    if -1 not in asked:
        n.same(count, product(asked))
        return tuple(asked)
    axis = asked.index(-1)
    given = asked[:axis] + asked[axis + 1 :]
    if have is None or count is None or not (others := product(given)):
        rest = None
    elif (rest := exact_quotient(count, others)) is None:
        count, others = _cancelled(have, given)
        n.require(count, "divisible by", others)
        rest = count // others
    return _with_size(tuple(asked), axis, rest)


def _cancelled(first: Sequence[Any], second: Sequence[Any]) -> tuple[Size, Size]:
    """The products of two lists of sizes, without those that they share."""
    left, right = list(first), []
    for size in second:
        if size in left:
            left.remove(size)
        else:
            right.append(size)
    return math.prod(left), math.prod(right)


@_rule("Flatten")
def _flatten(n: Operands) -> Shape:
    axis, shape = n.attribute("axis", 1), n.shapes[0]
    return (None, None) if shape is None else (product(shape[:axis]), product(shape[axis:]))


@_rule("Binarizer Imputer Normalizer Scaler")
def _same_shape(n: Operands) -> Shape:
    return n.shape()


@_rule("StringNormalizer")
def _string_normalizer(n: Operands) -> Shape:
    """Stop words are taken out, and an empty input gives one empty string."""
    if n.attribute("stopwords"):
        raise UnknownOperandError
    n.require(n.shape()[-1], "at least", 1, assumed=True)
    return n.shape()


@_rule("Squeeze")
def _squeeze(n: Operands) -> Shape:
    if not (axes := n.axes(1, len(n.shape()))):
        raise UnknownOperandError
    for axis in axes:
        n.same(n.shape()[axis], 1)
    return tuple(size for axis, size in enumerate(n.shape()) if axis not in axes)


@_rule("Expand")
def _expand(n: Operands) -> Shape:
    return n.broadcast(n.shape(), n.sizes(1))


@_rule("ConstantOfShape")
def _constant_of_shape(n: Operands) -> Shape:
    return tuple(n.sizes(0))


@_rule("Tile")
def _tile(n: Operands) -> Shape:
    if n.opset < 6:
        raise UnknownOperandError
    return tuple(product(pair) for pair in zip(n.shape(), n.sizes(1), strict=True))


@_rule("Pad")
def _pad(n: Operands) -> Shape:
    shape = n.shape()
    axes = n.axes(3, len(shape)) or range(len(shape))
    pads = n.sizes(1, "pads")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if (
            n.attribute("mode") == "reflect"
            and isinstance(before, int)
            and isinstance(after, int)
            and (before or after)
        ):
            n.require(shape[axis], "at least", max(before, after) + 1)
        shape = _with_size(shape, axis, _total([shape[axis], before, after]))
        n.require(shape[axis], "at least", 0)
    return shape


@_rule("Range")
def _range(n: Operands) -> Shape:
    (start,), (limit,), (step,) = map(n.sizes, range(3))
    if start is None or limit is None or not isinstance(step, int) or not step:
        return (None,)
    return (maximum(-((start - limit) // step), 0),)


@_rule("Gather")
def _gather(n: Operands) -> Shape:
    shape, indices = n.shape(), n.array(1)
    axis = range(len(shape))[n.attribute("axis", 0)]
    if indices is not None and indices.size:
        n.require(shape[axis], "at least", max(int(indices.max()) + 1, -int(indices.min())))
    return (*shape[:axis], *n.shape(1), *shape[axis + 1 :])


@_rule("TopK")
def _top_k(n: Operands) -> Shape:
    axis, (count,) = n.attribute("axis", -1), n.sizes(1) or [n.attribute("k")]
    n.require(n.shape()[axis], "at least", count)
    return _with_size(n.shape(), axis, count)


@_rule("DepthToSpace SpaceToDepth")
def _blocks(n: Operands) -> Shape:
    (batch, *sizes), block = n.shape(), n.attribute("blocksize")
    grows = n.node.op_type == "DepthToSpace"
    result = [batch]
    for size, factor, is_multiplied in zip(sizes, (block**2, block, block), (not grows, grows, grows), strict=True):
        if not is_multiplied:
            n.require(size, "divisible by", factor)
        result.append(None if size is None else size * factor if is_multiplied else size // factor)
    return tuple(result)


@_rule("Resize Upsample")
def _resize(n: Operands) -> Shape:
    shape = n.shape()
    axes = n.attribute("axes") or range(len(shape))
    if not (sizes := n.sizes(3) if resizes_by_sizes(n.node) else []):
        scales = n.attribute("scales") or n.array(2 if n.opset > 10 else 1)
        if scales is None or n.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
            scales = [math.nan] * len(axes)
        sizes = [_scaled(shape[axis], float(scale)) for axis, scale in zip(axes, scales, strict=True)]
    elif n.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        sizes = [None] * len(axes)
    for axis, size in zip(axes, sizes, strict=True):
        shape = _with_size(shape, axis, size)
    return shape


def _scaled(size: Dim, scale: float) -> Dim:
    """onnx's inference scales a fixed size."""
    steps = scale * _FINEST_SCALE
    return size * int(steps) // _FINEST_SCALE if isinstance(size, Expr) and steps.is_integer() else None


def conv_channels(node: ir.Node, weights: Shape) -> tuple[Dim, Dim]:
    """How many a convolution takes, and how many it gives."""
    grouped = product([weights[1], node.attributes.get_int("group", 1)])
    return (weights[0], grouped) if node.op_type == "ConvTranspose" else (grouped, weights[0])


@_rule("Conv ConvInteger QLinearConv ConvTranspose")
def _convolution(n: Operands) -> Shape:
    x, weights = n.shape(), n.shape(3 if n.node.op_type == "QLinearConv" else 1)
    taken, given = conv_channels(n.node, weights)
    n.same(x[1], taken)
    return (x[0], given, *_windowed(n, x[2:], n.attribute("kernel_shape") or weights[2:]))


@_rule("AveragePool LpPool MaxPool")
def _pool(n: Operands) -> Shape:
    return (*n.shape()[:2], *_windowed(n, n.shape()[2:], n.attribute("kernel_shape", ())))


def _windowed(n: Operands, sizes: Shape, kernel: Sequence[Dim]) -> Iterator[Dim]:
    transposed = n.node.op_type == "ConvTranspose"
    for axis, (size, width) in enumerate(zip(sizes, kernel, strict=True)):
        if size is None or width is None:
            yield None
            continue
        window = node_window(n.attribute, axis, len(sizes), size, width, transposed=transposed, maximum=maximum)
        result = window.size if transposed else window.count
        # Runtimes differ on a pool whose window is larger than its input.
        n.require(result, "at least", 1, assumed=n.node.op_type.endswith("Pool"))
        yield result if isinstance(result, Expr) or result > 0 else None


@_rule("STFT")
def _stft(n: Operands) -> Shape:
    (batch, length, *_), (step,) = n.shape(), n.sizes(1)
    (frame,) = n.sizes(3) or n.shape(2)
    if length is None or frame is None or not isinstance(step, int):
        return batch, None, None, 2
    n.require(length, "at least", frame)
    return batch, sliding_window(length, frame, step).count, frame // 2 + 1 if n.attribute("onesided", 1) else frame, 2


@_rule("Attention")
def _attention(n: Operands) -> list[Shape]:
    """The result, the keys and values with their past, and the scores. With three axes, the heads are merged."""
    query, key, value = (
        _by_head(n.shape(place), n.attribute("kv_num_heads" if place else "q_num_heads")) for place in range(3)
    )
    batch, heads, length, _ = query
    total = _total([n.same(key[2], value[2]), n.shape(4)[2] if n.has(4) else 0])
    result = (batch, heads, length, value[3]) if len(n.shape()) == 4 else (batch, length, product([heads, value[3]]))
    return [result, _with_size(key, 2, total), _with_size(value, 2, total), (batch, heads, length, total)]


def _by_head(shape: Shape, heads: int | None) -> Shape:
    if len(shape) == 4:
        return shape
    batch, length, width = shape
    return batch, heads, length, None if width is None or not heads else width // heads
