"""Finds the constants that may have been computed from a traced size, and that would not fail at another size.

`x.sum(1) / int(T)` traced at 5 and `x.sum(1) / 5` give the same file, so such a constant can be neither kept nor
changed. A constant passes if it has no plain relation to a traced size, or if a fixed size explains it.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx_ir as ir

from onnxferry.analysis.nodes import input_contents
from onnxferry.analysis.operands import Operands, UnknownOperandError
from onnxferry.analysis.result import Analysis, small_constant
from onnxferry.analysis.slices import slices
from onnxferry.analysis.symbolic import Dim, Expr, Size, evaluate, symbol
from onnxferry.analysis.types import dims
from onnxferry.data import Array
from onnxferry.graph.activations import spelled_activation
from onnxferry.graph.constants import constant_array, constant_tensor
from onnxferry.graph.cutting import upstream
from onnxferry.graph.op_families import CASTS, COMPARISONS, RESHAPING
from onnxferry.graph.padding import node_window
from onnxferry.graph.patterns import PatternMatcher
from onnxferry.graph.schemas import op_names, stated_attributes
from onnxferry.graph.tensors import FLOAT_TYPES
from onnxferry.proof.sizes import Sizes

#: What the constant is to its node, and the size that it may follow.
_Found = Iterator[tuple[str, Expr]]

_ELEMENTWISE = COMPARISONS | op_names("Add Sub Mul Div Mod Min Max Sum Where")
_ARITHMETIC = _ELEMENTWISE | CASTS | op_names("Clip Expand Log Loop Pow Range Reciprocal Sqrt")
_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2")
_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_MOVES = RESHAPING | {"Cast", "Transpose"}
_KEEP_SUMS = (*_SUMS, *_MOVES, "Add", "Sub", "Mul", "Div", "Neg", "Sqrt")
_SIZED = (*_ELEMENTWISE, "ConstantOfShape", "Expand", "OneHot", "Resize", "Slice", "Tile", "TopK")
_POOLS = ("AveragePool", "LpPool", "MaxPool")


def suspect_constants(
    nodes: Iterable[ir.Node], analysis: Analysis, traced: Sizes, factors: Mapping[int, Expr]
) -> dict[ir.Node, tuple[str, Expr]]:
    """`analysis` is of the model with its sizes freed. `factors` are further values that a size may have had."""
    nodes = list(nodes)
    search, found, innocent = _Search(analysis, traced, factors), {}, set(_in_activations(nodes, analysis))
    for node in nodes:
        if node.domain or node in analysis.dead or not node.outputs:
            continue
        n = Operands(node, analysis.opsets[node] or 1, input_contents(node, analysis.contents))
        rules: tuple[Callable[[Operands], _Found], ...]
        rules = search.along_one, search.numbers, search.positions, search.lengths, search.new_axes
        search.follow_sums(node)
        for rule in () if node in innocent else rules:
            with contextlib.suppress(UnknownOperandError):
                if node not in found and (first := next(rule(n), None)):
                    found[node] = first
    return found


class _Search:
    def __init__(self, analysis: Analysis, traced: Sizes, factors: Mapping[int, Expr]) -> None:
        self.analysis, self.traced = analysis, traced
        self.counts = {**factors, **{size: symbol(name) for name, size in traced.items()}}
        #: For a sum, the sizes that it has run over.
        self.summed: dict[ir.Value | None, list[Dim]] = {}

    def open(self, sizes: Iterable[Dim]) -> list[tuple[Expr, int]]:
        """Those that follow traced sizes, with their values there."""
        return [(size, n) for size in sizes if isinstance(size, Expr) and (n := evaluate(size, self.traced))]

    def follow_sums(self, node: ir.Node) -> None:
        shape, result = dims(node.inputs[0]) if node.inputs else (), dims(node.outputs[0]) or ()
        sizes = [size for value in node.inputs for size in self.summed.get(value, ()) if node.op_type in _KEEP_SUMS]
        if node.op_type == "MatMul":
            sizes += (shape or ())[-1:]
        elif node.op_type in (*_SUMS, *_PRODUCTS):
            sizes += [size for size in shape or () if (shape or ()).count(size) > result.count(size)]
        self.summed[node.outputs[0]] = list(dict.fromkeys(sizes))

    def along_one(self, n: Operands) -> _Found:
        """Exporters drop a division by 1, and an axis of 1 leaves no trace in a mask."""
        op, sizes = n.node.op_type, []
        if op in (*_SUMS, *_PRODUCTS) and not any(map(_divides_by_variable, n.node.outputs[0].consumers())):
            sizes = self.summed[n.node.outputs[0]]
        elif op in ("Softmax", "LogSoftmax"):
            # Before opset 13 it works along all the axes from its own on.
            sizes = list(n.shape()[n.attribute("axis") :][: 1 if n.opset >= 13 else None])
            sizes = sizes if len(sizes) == 1 else []
        elif op in ("RNN", "GRU", "LSTM"):
            sizes = [n.shape()[n.attribute("layout", 0)]]
        yield from (("work along an axis of 1", size) for size, count in self.open(sizes) if count == 1)

    def numbers(self, n: Operands) -> _Found:
        node, result = n.node, n.node.outputs[0]
        is_size = bool(result.dtype and result.dtype.is_integer()) and result in self.analysis.contents
        is_fixed_size = is_size and self.analysis.array(result) is not None and node.op_type != "Range"
        if node.op_type not in _ARITHMETIC or is_fixed_size:
            return
        counts = self.counts | {count: size for size, count in self.open(_runs(dims(result) or ()))}
        scales = node.op_type in ("Mul", "Div") and not is_size
        summed = self.summed[result] if scales else []
        for value in node.inputs[: 1 if node.op_type in ("Expand", "Loop", "Pow") else None]:
            array = None if value is None else small_constant(value)
            if array is None or array.dtype.kind in "OSUcb" or not array.size or (array != array.flat[0]).any():
                continue
            number, is_whole = float(array.flat[0]), array.dtype.kind in "iu"
            same = _comparer(number, 1e-6 if is_whole or array.itemsize > 2 else 4e-3)
            if not 0 < abs(number) < math.inf or (scales and not self.open(summed) and _explained(node, same, summed)):
                continue
            for count, size in counts.items():
                if count > (2 if is_size else 1) and same(count):
                    yield f"number {number:g}", size
                if count > 3 and not is_size and (same(count - 1) if is_whole else _derived(number, count, same)):
                    yield f"number {number:g}", size
            divisor = max(abs(number), 1 / abs(number))
            for size, count in self.open(summed):
                if any(each > 1 and same(each * round(divisor / each)) for each in (count, (count > 3) * (count - 1))):
                    yield f"number {number:g}", size

    def positions(self, n: Operands) -> _Found:
        op = n.node.op_type
        places: list[tuple[Dim, Dim]] = []
        if op == "Slice":
            for axis, start, end, step in slices(n, len(n.shape())):
                places += [(n.shape()[axis], each) for each in (start, end, 0 if step == 2 else step != 1 and step)]
        elif op in ("TopK", "Trilu"):
            places = [(n.shape()[n.attribute("axis", -1)], k) for k in n.sizes(1) or [n.attribute("k")]]
        elif op.startswith(("Gather", "Scatter")):
            indices = n.array(1) if n.array(1) is not None else constant_array(n.node.inputs[1])
            if indices is not None and indices.size:
                is_nd = op.endswith("ND")
                first, columns = n.attribute("batch_dims" if is_nd else "axis", 0), indices.shape[-1] if is_nd else 1
                for axis, column in enumerate(indices.reshape(-1, columns).T, first):
                    places += [(n.shape()[axis], int(place)) for place in (column.min(), column.max())]
        for size, place in places:
            if not isinstance(size, Expr) or not isinstance(place, int):
                continue
            if (count := evaluate(size, self.traced)) is None:
                near = (each for count, each in self.counts.items() if count > 3 and abs(place) in (count, count - 1))
                yield from ((f"position {place}", each) for each in near)
            elif abs(place) <= count + 1 and not _is_near_edge(place, count):
                yield f"position {place}", size

    def lengths(self, n: Operands) -> _Found:
        """Of windows, pads and the like, on an axis that was freed."""
        op = n.node.op_type
        if op in _POOLS and not any(n.attribute("pads", ())):
            for size, width in zip(n.shape()[2:], n.attribute("kernel_shape"), strict=True):
                for each, count in self.open([size]):
                    if width == count > 1 or (width > 3 and not _is_near_edge(width, count)):
                        yield f"window of {width}", each
        elif op == "Pad":
            axes, pads = n.axes(3, len(n.shape())) or range(len(n.shape())), n.sizes(1, "pads")
            for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
                total = sum(abs(pad) for pad in (before, after) if isinstance(pad, int))
                for size, count in self.open([n.shape()[axis]]):
                    if (before != after or total >= 2 * count) and total > max(1, _reach(n.node.outputs[0], axis)):
                        yield f"padding of {total}", size
        elif op in ("Resize", "Concat"):
            shapes = n.shapes if op == "Concat" else [n.shape(), dims(n.node.outputs[0])]
            for axis in [n.attribute("axis", 1)] if op == "Concat" else range(len(n.shape())):
                sizes = [shape[axis] for shape in shapes if shape]
                for size, count in self.open(sizes):
                    for length in (each for each in sizes if isinstance(each, int) and each > 1):
                        is_scaled = op == "Resize" and not (length % count and count % length)
                        if count > 1 and (is_scaled or length == count or length in map(self.traced.get, size.symbols)):
                            yield f"length {length}", size
        elif op == "Reshape" and -1 in (asked := n.sizes(1, "shape")):
            # The -1 makes up for any size, so the axes before it must follow those that they cover.
            ahead = (dims(n.node.outputs[0]) or ())[: asked.index(-1)]
            covered = math.prod(evaluate(size, self.traced) or 1 for size in ahead)
            stated = {name for size in ahead if isinstance(size, Expr) for name in size.symbols}
            for size in n.shape():
                if covered > 1 and self.open([size]) and isinstance(size, Expr) and not size.symbols & stated:
                    yield "shape", size
                covered //= evaluate(size, self.traced) or covered or 1

    def new_axes(self, n: Operands) -> _Found:
        """A fixed axis of a traced size, in a value that has no other trace of that size."""
        result = n.node.outputs[0]
        is_size = bool(result.dtype and not result.dtype.is_floating_point()) and result in self.analysis.contents
        if n.node.op_type not in _SIZED or is_size or (shape := dims(result)) is None:
            return
        data = n.node.inputs if n.node.op_type in _ELEMENTWISE else n.node.inputs[:1]
        had = [dims(value) or () for value in data if constant_tensor(value) is None or len(data) == 1]
        new = [size for axis, size in enumerate(shape, -len(shape)) if not any(s[axis:][:1] == (size,) for s in had)]
        names = {name for size in shape if isinstance(size, Expr) for name in size.symbols}
        for size in n.sizes(1) if n.node.op_type == "Tile" else new:
            if isinstance(size, int) and size > 1 and size in self.counts and not self.counts[size].symbols & names:
                yield f"size {size}", self.counts[size]


def _is_near_edge(place: int, count: int) -> bool:
    """Whether it reads as counted from an end, as for a class token, and not as a share of the axis."""
    return place in (0, -1) or (place == 1 and count > 3) or abs(place) < count // 4


def _runs(shape: tuple[Dim, ...]) -> Iterator[Size]:
    """The products of neighbouring sizes."""
    for start in range(len(shape)):
        for end in range(start + 1, len(shape) + 1):
            yield math.prod(size for size in shape[start:end] if size is not None)


def _comparer(number: float, tolerance: float) -> Callable[[float], bool]:
    """Tells whether another number is this one or its reciprocal, but for the sign."""
    return lambda other: any(math.isclose(abs(number) ** power, other, rel_tol=tolerance) for power in (1, -1))


def _derived(number: float, count: int, same: Callable[[float], bool]) -> bool:
    """Whether it is a usual function of the count, or becomes a short decimal only once that is taken out."""
    usual = count, count - 1, math.sqrt(count), math.log(count), math.log2(count)
    if any(map(same, (*usual[:-1], *((count / 2, (count - 1) / 2) if count > 5 else ())))):
        return True
    return not _is_short(number) and any(_is_short(number * each) or _is_short(number / each) for each in usual)


def _is_short(number: float) -> bool:
    return any(math.isclose(each, float(f"{each:.2e}"), rel_tol=3e-7) for each in (number, 1 / number))


def _explained(node: ir.Node, same: Callable[[float], bool], summed: list[Dim]) -> bool:
    """Whether a scale is that of a mean over fixed axes, of attention, or of an embedding."""
    fixed = [size for size in summed if isinstance(size, int)]
    near = _neighbours(node)
    widths = [
        (dims(each.inputs[0]) or (None,))[-1] for each in (node, *near) if each is node or each.op_type == "MatMul"
    ]
    if any(same(width**power) for width in widths if isinstance(width, int) and width > 1 for power in (0.5, 0.25)):
        return True
    if any(value and (source := value.producer()) and source.op_type in _SUMS for value in node.inputs):
        return bool(fixed) and same(math.prod(fixed))
    return False


def _in_activations(nodes: Iterable[ir.Node], analysis: Analysis) -> Iterator[ir.Node]:
    """The nodes that spell out a GELU or a hard swish, whose numbers are its own."""

    def roughly(value: ir.Value) -> Array | None:
        """The model may once have been in 16 bits."""
        array = analysis.array(value) if value.dtype in FLOAT_TYPES else None
        return analysis.array(value) if array is None else array.astype(ir.DataType.BFLOAT16.numpy())

    matcher = PatternMatcher(lambda node: node.op_type in ("Identity", *CASTS), lambda _: True, roughly)
    for node in nodes:
        if not node.domain and node.outputs and (found := spelled_activation(matcher, node)):
            yield from upstream(node.outputs, {found.x}.__contains__)[0]


def _neighbours(node: ir.Node) -> set[ir.Node]:
    """The nodes next to it, and past those that only move elements."""
    near = {*node.predecessors(), *node.successors()}
    return near | {far for each in near if each.op_type in _MOVES for far in (*each.predecessors(), *each.successors())}


def _divides_by_variable(node: ir.Node) -> bool:
    return node.op_type == "Div" and constant_tensor(node.inputs[1]) is None


def _reach(padded: ir.Value, axis: int) -> int:
    """How much padding the windows that slide over a value account for."""
    reaches = []
    for node in padded.consumers():
        if node.op_type not in ("Conv", *_POOLS) or axis < 2:
            return 0
        given = stated_attributes(node)
        kernel = given.get("kernel_shape") or (dims(node.inputs[:2][-1]) or ())[2:]
        width = kernel[axis - 2] if kernel else None
        reaches.append(
            node_window(given.get, axis - 2, len(kernel), 1, width).reach - 1 if isinstance(width, int) else 0
        )
    return min(reaches, default=0)
