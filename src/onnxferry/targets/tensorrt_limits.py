"""What TensorRT asks of a node beyond its op and types. A limit counts as kept where the model does not tell."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxferry.analysis.result import Analysis, dims
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.tensors import array_of

_Test = Callable[[ir.Node, Analysis], object]


@dataclass(frozen=True)
class Limit:
    #: Continues "TensorRT ...".
    text: str
    broken: _Test


LIMITS: dict[str, list[Limit]] = defaultdict(list)
#: Ops that the vendor's table has a remark on, which refuses no valid node that reaches the parser.
WITHOUT_LIMIT = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "RotaryEmbedding")
_REDUCED = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_REDUCTIONS = " ".join(f"Reduce{name}" for name in _REDUCED.split())
_RESIZE_COORDINATES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")


def _limit(op_types: str, text: str, broken: _Test) -> None:
    for op_type in op_types.split():
        LIMITS[op_type].append(Limit(text, broken))


def _get(node: ir.Node, name: str, default: Any = None) -> Any:
    attribute = node.attributes.get(name)
    return default if attribute is None or attribute.is_ref() else attribute.value


def _input(node: ir.Node, place: int) -> ir.Value | None:
    return node.inputs[place] if place < len(node.inputs) else None


def _sets(name: str, *allowed: Any) -> _Test:
    """The first of the allowed values is the default."""
    return lambda node, analysis: _get(node, name, allowed[0]) not in allowed


def _varies(*places: int) -> _Test:
    def varies(value: ir.Value | None, analysis: Analysis) -> bool:
        return not (value is None or value.is_initializer() or constant_tensor(value)) and analysis.array(value) is None

    return lambda node, analysis: any(varies(_input(node, place), analysis) for place in places)


def _rank_not(ranks: tuple[int, ...], *places: int) -> _Test:
    def test(node: ir.Node, analysis: Analysis) -> bool:
        return any(shape is not None and len(shape) not in ranks for shape in (dims(_input(node, p)) for p in places))

    return test


def _more_outputs(node: ir.Node, analysis: Analysis) -> bool:
    return any(value.name for value in node.outputs[1:])


def _unequal_halves(*names: str) -> _Test:
    def test(node: ir.Node, analysis: Analysis) -> bool:
        lists = [list(_get(node, name, ())) for name in names]
        return any(items[: len(items) // 2] != items[len(items) // 2 :] for items in lists)

    return test


def _has_zero_point(node: ir.Node, analysis: Analysis) -> bool:
    tensor = constant_tensor(_input(node, 2))
    return tensor is not None and bool(array_of(tensor).astype(float).any())


def _open_size(node: ir.Node, axes: slice) -> bool:
    return any(not isinstance(size, int) for size in (dims(node.inputs[0]) or ())[axes])


def _hardmax_axis_varies(node: ir.Node, analysis: Analysis) -> bool:
    axis = _get(node, "axis", -1)
    return _open_size(node, slice(axis, axis + 1 or None))


def _branches_differ_in_rank(node: ir.Node, analysis: Analysis) -> bool:
    if constant_tensor(node.inputs[0]) is not None:
        return False
    pairs = zip(_get(node, "then_branch").outputs, _get(node, "else_branch").outputs, strict=False)
    return any(a.shape is not None and b.shape is not None and len(a.shape) != len(b.shape) for a, b in pairs)


def _branches_share_a_name(node: ir.Node, analysis: Analysis) -> bool:
    then, otherwise = ({value.name for value in _get(node, name).outputs} for name in ("then_branch", "else_branch"))
    return bool(then & otherwise)


def _stacks_unknown_length(node: ir.Node, analysis: Analysis) -> bool:
    stacked = any(value.uses() or value.is_graph_output() for value in node.outputs[max(len(node.inputs) - 2, 0) :])
    return stacked and (not analysis.counts_trips(node) or (analysis.scalar(node.inputs[0]) or 0) >= 2**31 - 1)


def _resizes_some_axes(node: ir.Node, analysis: Analysis) -> bool:
    axes, shape = _get(node, "axes"), dims(node.inputs[0])
    return (
        axes is not None
        and shape is not None
        and list(axes) != list(range(len(shape)))
        and bool(_varies(2)(node, analysis))
    )


_limit("If", "needs both branches to give tensors of the same rank", _branches_differ_in_rank)
_limit("If", "needs the two branches to give their outputs different names", _branches_share_a_name)
_limit("Loop", "needs a trip count, and no early exit, to stack a Loop's outputs", _stacks_unknown_length)
_limit(
    "Loop",
    "needs each carried value to keep its shape",
    lambda node, analysis: analysis.reshaped.intersection(_get(node, "body").inputs),
)
_limit("BatchNormalization", "has no training mode", lambda n, f: _get(n, "training_mode") or _more_outputs(n, f))
_limit("Dropout", "needs training_mode to be a constant false", lambda n, f: _varies(2)(n, f) or f.scalar(_input(n, 2)))
_limit(
    "AveragePool MaxPool",
    "pools only in 2 or 3 dimensions",
    lambda n, f: len(_get(n, "kernel_shape", ())) not in (0, 2, 3),
)
_limit("AveragePool MaxPool LpPool", "has no dilated pooling", lambda n, f: set(_get(n, "dilations", ())) - {1})
_limit("LpPool LpNormalization", "has only the norms 1 and 2", _sets("p", 2, 1))
_limit("MaxPool LayerNormalization Attention", "gives only the op's first output", _more_outputs)
_limit("Attention", "needs 4 axes in Q, K, V and the mask", _rank_not((4,), 0, 1, 2, 3))
_limit("Attention", "takes no past keys and values, and no lengths", lambda node, analysis: any(node.inputs[4:]))
_limit(
    "Attention",
    "has no softcap or qk_matmul_output_mode",
    lambda n, f: _get(n, "softcap") or _get(n, "qk_matmul_output_mode"),
)
_limit(
    "Constant",
    "has no string constants",
    lambda node, analysis: {"value_string", "value_strings"} & set(node.attributes),
)
_limit("CumSum", "needs a constant axis", _varies(1))
_limit(f"Squeeze Unsqueeze {_REDUCTIONS}", "needs constant axes", _varies(1))
_limit("DeformConv", "has this op only in 1 or 2 dimensions", _rank_not((3, 4), 0))
_limit("DeformConv", "needs equal padding at both ends of an axis", _unequal_halves("pads"))
_limit("QuantizeLinear DequantizeLinear", "needs a zero point of 0", _has_zero_point)
_limit("Einsum", "takes no capital letters in an equation", lambda n, f: any(map(str.isupper, _get(n, "equation", ""))))
_limit("EyeLike", "needs an input of fixed shape", lambda node, analysis: _open_size(node, slice(None)))
_limit("GridSample", "needs an input of 4 axes", _rank_not((4,), 0))
_limit("Hardmax", "needs a fixed size along the axis", _hardmax_axis_varies)
_limit(
    "RNN GRU LSTM",
    "needs the same activations in both directions",
    lambda n, f: _get(n, "direction") == "bidirectional" and _unequal_halves("activations")(n, f),
)
_limit("LSTM", "has no input_forget", _sets("input_forget", 0))
_limit("LSTM", "has no batch-first layout", _sets("layout", 0))
_limit("OneHot", "needs a constant depth", _varies(1))
_limit(
    "Resize", "lacks this coordinate_transformation_mode", _sets("coordinate_transformation_mode", *_RESIZE_COORDINATES)
)
_limit("Resize", "has no antialiasing", _sets("antialias", 0))
_limit("Resize", "has no keep_aspect_ratio_policy", _sets("keep_aspect_ratio_policy", "stretch"))
_limit("Resize", "needs constant scales where axes are chosen", _resizes_some_axes)
_limit("STFT", "needs a constant step and window", _varies(1, 2))
_limit("STFT", "takes only a real signal", lambda node, analysis: (dims(node.inputs[0]) or ())[2:] == (2,))
_limit("ScatterND", "has no reduction for this op", _sets("reduction", "none"))
_limit("TensorScatter", "needs 4 axes", _rank_not((4,), 0, 1))
_limit("TensorScatter", "writes only along axis -2", _sets("axis", -2, 2))
_limit("TopK", "gives only sorted results", _sets("sorted", 1))
_limit(
    "TopK",
    "needs K below 3840",
    lambda node, analysis: (analysis.scalar(_input(node, 1)) or _get(node, "k", 0)) >= 3840,
)
