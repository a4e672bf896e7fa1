"""What must stay in float32 whatever a measurement shows, since other inputs would break it in float16."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import dims, fixed_sizes
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_array, constant_tensor, fill_of
from onnxferry.graph.op_families import CASTS, COMPARISONS, MOVED_INPUTS
from onnxferry.graph.randomness import is_random
from onnxferry.graph.schemas import op_names
from onnxferry.rewrites.ranges import beyond_range

_HALF = ir.DataType.FLOAT16

# Runtimes may keep the sums and products within these in float16, which rounding their results does not show.
_ACCUMULATING = op_names(
    "CumProd CumSum DFT Det GlobalLpPool LogCumSumExp LpNormalization LpPool MeanVarianceNormalization Range ReduceL2 "
    "ReduceLogSumExp ReduceProd ReduceSumSquare STFT"
)
_MOVING = frozenset(MOVED_INPUTS) | op_names("Cast Max Min Pad Trilu")
_SPREADING = _MOVING - op_names("Compress Gather GatherElements GatherND")
_LINEAR = _MOVING | op_names("Add Mul Neg Sub Sum")
_READING_MASKS = op_names("ArgMax ArgMin Attention Exp LogSoftmax ReduceMax ReduceMin Sigmoid Softmax TopK")
_GUARDED = op_names("Div Log Pow Reciprocal")
_COUNTING = _LINEAR | op_names("Abs Ceil Clip Div Einsum Floor Log MatMul Mod Pow ReduceSum Round Sqrt")
_READING_COUNTS = COMPARISONS | op_names("Cos OneHot Sin")


def nodes_to_keep(nodes: Sequence[ir.Node]) -> dict[ir.Node, str]:
    """Those of an analysed model's nodes, in their order, that stay in float32, each with the reason."""
    huge, tiny = _constants_out_of_range(nodes)
    rules = {
        "they work with masks or other constants beyond float16": _reached(nodes, huge, _LINEAR, _READING_MASKS),
        "they work with constants too small for float16": _reached(
            nodes, tiny, _MOVING | op_names("Clip Sqrt"), _GUARDED
        ),
        "they compute with sizes, positions or counters": _counting(nodes),
        "they sum along an axis of any length": _reached(
            nodes, set(filter(_sums_open_axis, nodes)), _MOVING | op_names("Add Clip Sqrt"), _GUARDED
        ),
        "runtimes may round their partial results": [node for node in nodes if node.op_type in _ACCUMULATING],
        "they draw random numbers": list(filter(is_random, nodes)),
        "they are quantized": list(filter(_is_quantized, nodes)),
    }
    return {node: reason for reason, kept in reversed(rules.items()) for node in kept}


def _constants_out_of_range(nodes: Sequence[ir.Node]) -> tuple[set[ir.Node], set[ir.Node]]:
    """The nodes with a constant that would become infinite, and those with one that would become all zeros."""
    huge, tiny = set[ir.Node](), set[ir.Node]()
    for node in nodes:
        arrays = [constant_array(value) for value in node.inputs if _is_float32(value)]
        if (fill := fill_of(node)) is not None:
            arrays.append(fill.numpy())
        for array in arrays:
            if array is not None and array.dtype == np.float32 and (largest := beyond_range(array, _HALF)):
                (huge if largest > 1 else tiny).add(node)
    return huge, tiny


def _counting(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """float16 holds whole numbers only up to 2,048. What is computed from such numbers alone stays as it is."""
    counters = {
        value
        for node in nodes
        if node.op_type == "Loop"
        for value in node.attributes["body"].as_graph().inputs
        if _is_float32(value) and fixed_sizes(dims(value)) in ((), (1,))
    }
    sources = {node for node in nodes if node.op_type == "Range" or _casts_wide_integers(node)}
    constants: set[ir.Value] = set()

    def counts(node: ir.Node, reached: Collection[ir.Value]) -> bool:
        floats = [value for value in node.inputs if value is not None and _is_float32(value)]
        if node.op_type in ("MatMul", "Einsum") and any(len(dims(v) or ()) == 2 and constant_tensor(v) for v in floats):
            return False
        return all(value in reached or value in constants or constant_tensor(value) for value in floats)

    for node in nodes:
        # Spreading a constant to a computed shape gives no data.
        if node.op_type in _SPREADING and _is_float32(node.inputs[0]) and counts(node, ()):
            constants.update(node.outputs)
    return _reached(nodes, sources, _COUNTING, _READING_COUNTS, counts, counters)


def _reached(
    nodes: Sequence[ir.Node],
    sources: Collection[ir.Node],
    passing: Collection[str],
    ending: Collection[str],
    accepts: Callable[[ir.Node, Collection[ir.Value]], bool] = lambda node, reached: True,
    start: Collection[ir.Value] = (),
) -> set[ir.Node]:
    """The sources, and the nodes that their results reach by way of `passing` ops, up to and with the `ending` ones."""
    found = set(sources)

    def carries(node: ir.Node) -> bool:
        return node.op_type not in ending and any(map(_is_float32, node.outputs))

    def passes(node: ir.Node, reached: set[ir.Value]) -> bool:
        results = [value for _, body in scopes.bodies(node) for value in body.outputs]
        if results:
            follows = node.op_type == "If" and not reached.isdisjoint(results)
        else:
            follows = (node.op_type in passing or node.op_type in ending) and accepts(node, reached)
        found.update([node] if follows else [])
        return follows and carries(node)

    first = (value for node in sources if carries(node) for value in node.outputs if _is_float32(value))
    bodies = {body for node in nodes for _, body in scopes.bodies(node)}
    scopes.downstream((node for node in nodes if node.graph not in bodies), [*start, *first], passes)
    return found


def _sums_open_axis(node: ir.Node) -> bool:
    """Such a sum grows with the input, past any that was measured."""
    if node.op_type not in ("ReduceSum", "ReduceL1"):
        return False
    before, after = ([s for s in dims(v) or () if not isinstance(s, int)] for v in (node.inputs[0], node.outputs[0]))
    return len(after) < len(before)


def _casts_wide_integers(node: ir.Node) -> bool:
    dtype = node.inputs[0].dtype if node.op_type in CASTS and node.inputs[0] is not None else None
    return dtype is not None and dtype.is_integer() and dtype.bitwidth > 8


def _is_quantized(node: ir.Node) -> bool:
    """Runtimes recognize a quantized op by the DequantizeLinear nodes before it."""
    return any(source.op_type == "DequantizeLinear" for source in node.predecessors())


def _is_float32(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT
