"""What TensorRT asks of a node beyond its op and types. A limit counts as kept where the model does not tell."""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import differ, dims, fixed_sizes
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_array, constant_tensor
from onnxferry.graph.cutting import upstream
from onnxferry.graph.op_attributes import resizes_by_sizes
from onnxferry.graph.op_families import QDQ, REDUCTIONS, SIZE_INPUTS
from onnxferry.graph.schemas import attribute_at, op_names

_Test = Callable[[ir.Node, Analysis], object]
_T = ir.DataType
MOST_AXES = 8
#: From this trip count on, TensorRT takes a Loop to have none.
ENDLESS = 2**31 - 1


class Breach(enum.Enum):
    """What TensorRT does with a node that breaks a limit."""

    REFUSED = enum.auto()
    #: It builds an engine that computes something else, so its own verdict does not help.
    MISCOMPUTED = enum.auto()
    REFUSED_BY_FULL = enum.auto()
    REFUSED_BY_RTX = enum.auto()


class Remedy(enum.Enum):
    OTHER_OPS = enum.auto()
    FOLD = enum.auto()
    RENAME = enum.auto()
    COMPLETE_LOOP = enum.auto()
    UNROLL = enum.auto()
    REQUANTIZE = enum.auto()
    WIDEN = enum.auto()
    COPY_WEIGHTS = enum.auto()


@dataclass(frozen=True)
class Limit:
    #: Continues "TensorRT ...".
    text: str
    broken: _Test
    breach: Breach
    remedy: Remedy


_LIMITS: dict[str, list[Limit]] = defaultdict(list)
_ANY_OP = "*"
_REDUCTIONS = " ".join(sorted(REDUCTIONS))
_RESIZE_COORDINATES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_QUANTIZING = " ".join(sorted(QDQ))
_QUANTIZED_TYPES = (_T.INT8, _T.INT4, _T.FLOAT8E4M3FN, _T.FLOAT4E2M1)
#: The inputs that decide the shape of an op's result.
_SIZE_INPUTS = SIZE_INPUTS | {"Slice": (1, 2, 4)}
_SIZE_ARITHMETIC = op_names("Add Cast Ceil Concat Div Floor Gather Identity Mul Reshape Slice Squeeze Sub Unsqueeze")


def broken_limits(node: ir.Node, analysis: Analysis) -> Iterator[Limit]:
    if node.domain:
        return
    for limit in [*_LIMITS[_ANY_OP], *_LIMITS.get(node.op_type, ())]:
        if limit.broken(node, analysis):
            yield limit


def layer_name(node: ir.Node) -> str:
    """What TensorRT calls a node that has outputs."""
    return node.name or f"node_of_{node.outputs[0].name}"


def quantized_value(node: ir.Node) -> ir.Value:
    """What a QuantizeLinear writes, or a DequantizeLinear reads."""
    value = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    assert value is not None
    return value


def interpolates_outer_axes(node: ir.Node) -> bool:
    """Whether a Resize scales other axes than the last 3 linearly, or than the last 2 cubically."""
    inner, before = {"linear": 3, "cubic": 2}.get(node.attributes.get_string("mode", "")), dims(node.inputs[0])
    if inner is None or not before:
        return False
    rank, scales = len(before), constant_array(node.inputs[2] if len(node.inputs) > 2 else None, len(before))
    if scales is not None and not resizes_by_sizes(node):
        pairs = zip(node.attributes.get_ints("axes", range(rank)), scales.ravel(), strict=False)
        return any(scale != 1 and axis % rank < rank - inner for axis, scale in pairs)
    sizes = zip(before[:-inner], dims(node.outputs[0]) or (), strict=False)
    return any(differ(old, new) for old, new in sizes)


def lacks_counter(loop: ir.Node) -> bool:
    """TensorRT gives the body its iteration number only if the Loop has a trip count."""
    counter, trips = _get(loop, "body").inputs[0], constant_array(_input(loop, 0), 1)
    is_endless = _input(loop, 0) is None or (trips is not None and trips.item() >= ENDLESS)
    return is_endless and scopes.is_used(counter)


def _limit(
    op_types: str, text: str, broken: _Test, breach: Breach = Breach.REFUSED, remedy: Remedy = Remedy.OTHER_OPS
) -> None:
    for op_type in op_types.split():
        _LIMITS[op_type].append(Limit(text, broken, breach, remedy))


def _get(node: ir.Node, name: str, default: Any = None) -> Any:
    """For an attribute whose default is the same in all opsets."""
    return attribute_at(node, None, name, default)


def _input(node: ir.Node, place: int) -> ir.Value | None:
    return node.inputs[place] if place < len(node.inputs) else None


def _rank(value: ir.Value | None) -> int:
    """0 if it is unknown."""
    return len(dims(value) or ())


def _sets(name: str, *allowed: Any) -> _Test:
    """The first of the allowed values is the default."""
    return lambda node, analysis: _get(node, name, allowed[0]) not in allowed


def _is_literal(value: ir.Value | None) -> bool:
    """Whether the parser has it as a constant. It looks through Identity and Cast, and folds nothing else."""
    while value is not None and (producer := value.producer()) and producer.op_type in ("Identity", "Cast"):
        value = producer.inputs[0]
    return value is None or value.is_initializer() or constant_tensor(value) is not None


def _computed(*places: int) -> _Test:
    return lambda node, analysis: not all(_is_literal(_input(node, place)) for place in places)


def _varies(place: int) -> _Test:
    return lambda node, analysis: _computed(place)(node, analysis) and analysis.array(node.inputs[place]) is None


def _rank_not(ranks: tuple[int, ...], *places: int) -> _Test:
    def test(node: ir.Node, analysis: Analysis) -> bool:
        return any(shape is not None and len(shape) not in ranks for shape in (dims(_input(node, p)) for p in places))

    return test


def _more_outputs(node: ir.Node, analysis: Analysis) -> bool:
    return any(value.name for value in node.outputs[1:])


def _unequal_halves(name: str) -> _Test:
    def test(node: ir.Node, analysis: Analysis) -> bool:
        items = list(_get(node, name, ()))
        return items[: len(items) // 2] != items[len(items) // 2 :]

    return test


def _open_size(node: ir.Node, axes: slice) -> bool:
    return any(not isinstance(size, int) for size in (dims(node.inputs[0]) or ())[axes])


def _hardmax_axis_varies(node: ir.Node, analysis: Analysis) -> bool:
    axis = attribute_at(node, analysis.opsets.get(node), "axis", -1)
    return _open_size(node, slice(axis, axis + 1 or None))


def _sized_by_float_input(node: ir.Node, analysis: Analysis) -> bool:
    def is_no_size_arithmetic(value: ir.Value) -> bool:
        return _rank(value) > 1 or ((source := value.producer()) is not None and source.op_type not in _SIZE_ARITHMETIC)

    _, border = upstream(filter(None, (_input(node, p) for p in _SIZE_INPUTS[node.op_type])), is_no_size_arithmetic)
    inputs = (value for value in border if value.is_graph_input() and not value.is_initializer() and _rank(value) <= 1)
    # The inputs of a body have no place in the engine's signature.
    return any(
        v.dtype and v.dtype.is_floating_point() and analysis.conditional.isdisjoint(v.consumers()) for v in inputs
    )


def _branches_differ_in_rank(node: ir.Node, analysis: Analysis) -> bool:
    if constant_tensor(node.inputs[0]) is not None:
        return False
    pairs = zip(_get(node, "then_branch").outputs, _get(node, "else_branch").outputs, strict=False)
    return any(a.shape is not None and b.shape is not None and len(a.shape) != len(b.shape) for a, b in pairs)


def _shares_weights(node: ir.Node, analysis: Analysis) -> bool:
    weights = _input(node, 0)
    if weights is None or constant_tensor(weights) is None or weights.graph in (None, node.graph):
        return False
    return any(reader.graph is not node.graph for reader in weights.consumers())


def _branches_share_a_name(node: ir.Node, analysis: Analysis) -> bool:
    then, otherwise = ({value.name for value in _get(node, name).outputs} for name in ("then_branch", "else_branch"))
    return bool(then & otherwise)


def _stacks_unknown_length(node: ir.Node, analysis: Analysis) -> bool:
    stacked = any(map(scopes.is_used, node.outputs[max(len(node.inputs) - 2, 0) :]))
    return stacked and (not analysis.counts_trips(node) or (analysis.scalar(node.inputs[0]) or 0) >= ENDLESS)


def _resizes_some_axes(node: ir.Node, analysis: Analysis) -> bool:
    axes, rank = _get(node, "axes"), _rank(node.inputs[0])
    return axes is not None and rank > 0 and list(axes) != list(range(rank)) and bool(_computed(2)(node, analysis))


def _rounds_old_half_pixels(node: ir.Node, analysis: Analysis) -> bool:
    is_old = _get(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn"
    return is_old and bool(_sets("nearest_mode", "round_prefer_floor")(node, analysis))


def _lacks_attention_kernel(node: ir.Node, analysis: Analysis) -> bool:
    query, value = dims(node.inputs[0]), dims(_input(node, 2))
    if not query or not value or node.outputs[0].dtype is None:
        return False
    if len(query) == 3:
        # TensorRT writes the plainest form out by itself.
        is_grouped = _get(node, "q_num_heads") != _get(node, "kv_num_heads")
        return bool(is_grouped or _input(node, 3) or _get(node, "is_causal") or differ(query[-1], value[-1]))
    is_odd = isinstance(query[-1], int) and query[-1] not in range(16, 257, 8)
    return node.outputs[0].dtype not in (_T.FLOAT16, _T.BFLOAT16) or is_odd or differ(query[-1], value[-1])


def _broadcasts_rotation(node: ir.Node, analysis: Analysis) -> bool:
    x, cosines = dims(node.inputs[0]), dims(_input(node, 1))
    return _input(node, 3) is None and bool(x and cosines and cosines[0] == 1 and x[0] != 1)


def _has_zero_point(node: ir.Node, analysis: Analysis) -> bool:
    dtype = quantized_value(node).dtype
    if (zero := _input(node, 2)) is None or dtype is None or not dtype.is_integer():
        return False
    array = constant_array(zero)
    return not _is_literal(zero) or (array is not None and bool(array.astype(np.int64).any()))


def _has_bad_scale(node: ir.Node, analysis: Analysis) -> bool:
    scales = None if quantized_value(node).dtype == _T.INT4 else constant_array(_input(node, 1))
    return scales is not None and not (scales.astype(np.float32) > 0).all()


def _has_odd_nibbles(node: ir.Node, analysis: Analysis) -> bool:
    value = quantized_value(node)
    return value.dtype in (_T.INT4, _T.FLOAT4E2M1) and math.prod(fixed_sizes(dims(value)) or (0,)) % 2 == 1


def _makes_inner_narrow_integer(node: ir.Node, analysis: Analysis) -> bool:
    result = node.outputs[0]
    is_final = result.is_graph_output() and node not in analysis.conditional
    return result.dtype in (_T.UINT8, _T.INT16, _T.UINT16) and not is_final and not _is_literal(node.inputs[0])


_limit(_ANY_OP, f"has tensors of at most {MOST_AXES} axes", lambda n, a: any(_rank(v) > MOST_AXES for v in n.outputs))
_limit(" ".join(_SIZE_INPUTS), "takes no size from a float input of the model", _sized_by_float_input)
_limit("Cast CastLike", "has no such type inside a model", _makes_inner_narrow_integer, remedy=Remedy.WIDEN)

_limit("If", "needs both branches to give tensors of the same rank", _branches_differ_in_rank)
_limit(
    "If",
    "needs the two branches to give their outputs different names",
    _branches_share_a_name,
    Breach.REFUSED_BY_FULL,
    Remedy.RENAME,
)
_limit(
    "Loop",
    "needs a trip count, and no early exit, to stack a Loop's outputs",
    _stacks_unknown_length,
    Breach.MISCOMPUTED,
)
_limit(
    "Loop",
    "needs each carried value to keep its shape",
    lambda node, analysis: analysis.reshaped.intersection(_get(node, "body").inputs),
    remedy=Remedy.UNROLL,
)
_limit(
    "Loop",
    "gives the body no iteration number without a trip count",
    lambda n, a: lacks_counter(n),
    remedy=Remedy.COMPLETE_LOOP,
)
_limit(
    "Loop",
    "gives the body no condition unless the Loop has one",
    lambda node, analysis: _input(node, 1) is None and scopes.is_used(_get(node, "body").inputs[1]),
    remedy=Remedy.COMPLETE_LOOP,
)
_limit(
    "Loop",
    "ignores the condition that the body gives, unless the Loop has one",
    lambda node, analysis: _input(node, 1) is None and not analysis.counts_trips(node),
    Breach.MISCOMPUTED,
    Remedy.COMPLETE_LOOP,
)

_limit(
    _QUANTIZING,
    "quantizes only to int8, int4, float8e4m3fn and float4e2m1",
    lambda node, analysis: quantized_value(node).dtype not in (None, *_QUANTIZED_TYPES),
    # Where a model means uint8, the parser may put int8 in its place.
    Breach.MISCOMPUTED,
    Remedy.REQUANTIZE,
)
_limit(_QUANTIZING, "needs a constant zero point of 0", _has_zero_point, remedy=Remedy.REQUANTIZE)
_limit(_QUANTIZING, "needs every scale to be positive", _has_bad_scale, remedy=Remedy.REQUANTIZE)
_limit(_QUANTIZING, "needs an even number of 4-bit elements", _has_odd_nibbles, remedy=Remedy.REQUANTIZE)
_limit("DequantizeLinear", "needs each graph to have its own weights", _shares_weights, remedy=Remedy.COPY_WEIGHTS)

_limit(_REDUCTIONS, "needs constant axes", _computed(1), remedy=Remedy.FOLD)
_limit("Squeeze Unsqueeze", "needs constant axes", _varies(1), remedy=Remedy.FOLD)
_limit("OneHot", "needs a constant depth", _computed(1), Breach.REFUSED_BY_FULL, Remedy.FOLD)
_limit("STFT", "needs a constant step and window", _computed(1, 2), remedy=Remedy.FOLD)
_limit("Dropout", "needs training_mode to be a constant", _computed(2), remedy=Remedy.FOLD)
_limit("Resize", "needs constant scales where axes are chosen", _resizes_some_axes, remedy=Remedy.FOLD)

_limit("RNN GRU LSTM", "ignores layout=1, and runs along the batch", _sets("layout", 0), Breach.MISCOMPUTED)
_limit(
    "RNN GRU LSTM",
    "needs the same activations in both directions",
    lambda n, a: _get(n, "direction") == "bidirectional" and _unequal_halves("activations")(n, a),
)
_limit("LSTM", "has no input_forget", _sets("input_forget", 0))

_limit("Attention", "needs a mask of 4 axes", _rank_not((4,), 3))
_limit("Attention", "takes no past keys and values, and no lengths", lambda node, analysis: any(node.inputs[4:]))
_limit("Attention", "takes a mask or is_causal, not both", lambda n, a: _input(n, 3) and _get(n, "is_causal"))
_limit(
    "Attention",
    "has no softcap, softmax_precision or qk_matmul_output_mode",
    lambda n, a: _get(n, "softcap") or _get(n, "softmax_precision") or _get(n, "qk_matmul_output_mode"),
)
_limit("Attention", "has kernels only for 4 axes, 16-bit floats, and head sizes 16 to 256", _lacks_attention_kernel)
_limit("RotaryEmbedding", "needs the caches to have the input's batch size", _broadcasts_rotation)
_limit("TensorScatter", "needs 4 axes", _rank_not((4,), 0, 1))
_limit("TensorScatter", "writes only along axis -2", _sets("axis", -2, 2))
_limit("TensorScatter", "has no circular mode", _sets("mode", "linear"))

_limit(
    "Resize", "lacks this coordinate_transformation_mode", _sets("coordinate_transformation_mode", *_RESIZE_COORDINATES)
)
_limit("Resize", "has tf_half_pixel_for_nn only with round_prefer_floor", _rounds_old_half_pixels)
_limit("Resize", "has no antialiasing", _sets("antialias", 0))
_limit("Resize", "has no keep_aspect_ratio_policy", _sets("keep_aspect_ratio_policy", "stretch"))
_limit(
    "Resize", "scales only the last 3 axes linearly, and the last 2 cubically", lambda n, a: interpolates_outer_axes(n)
)
_limit("GridSample", "needs an input of 4 axes", _rank_not((4,), 0), Breach.REFUSED_BY_FULL)
_limit("GridSample", "needs an input of 4 or 5 axes", _rank_not((4, 5), 0), Breach.REFUSED_BY_RTX)

_limit("Conv ConvTranspose AveragePool MaxPool LpPool", "has at most 3 spatial axes", _rank_not((3, 4, 5), 0))
_limit("AveragePool MaxPool LpPool", "has no dilated pooling", lambda n, a: set(_get(n, "dilations", ())) - {1})
_limit("LRN", "needs an odd size of at most 15", lambda node, analysis: _get(node, "size") not in range(1, 16, 2))
_limit("LpPool LpNormalization", "has only the norms 1 and 2", _sets("p", 2, 1))
_limit("DeformConv", "has this op only in 1 or 2 dimensions", _rank_not((3, 4), 0))
_limit("DeformConv", "needs equal padding at both ends of an axis", _unequal_halves("pads"))

_limit("BatchNormalization", "has no training mode", lambda n, a: _get(n, "training_mode") or _more_outputs(n, a))
_limit("Dropout", "has no training mode", lambda node, analysis: analysis.scalar(_input(node, 2)))
_limit("MaxPool LayerNormalization Attention", "gives only the op's first output", _more_outputs)
_limit(
    "Constant",
    "has no sparse or string constants",
    lambda node, analysis: {"sparse_value", "value_string", "value_strings"} & set(node.attributes),
)
_limit("Einsum", "takes no capital letters in an equation", lambda n, a: any(map(str.isupper, _get(n, "equation", ""))))
_limit("EyeLike", "needs an input of fixed shape", lambda node, analysis: _open_size(node, slice(None)))
_limit("Hardmax", "needs a fixed size along the axis", _hardmax_axis_varies)
_limit(
    "MatMul",
    "does not multiply a vector by a stack of matrices",
    lambda node, analysis: _rank(node.inputs[0]) == 1 and _rank(node.inputs[1]) > 2,
)
_limit("STFT", "takes only a real signal", lambda node, analysis: (dims(node.inputs[0]) or ())[2:] == (2,))
_limit("ScatterND", "has no reduction for this op", _sets("reduction", "none"))
_limit("ScatterElements", "has no reduction for this op", _sets("reduction", "none"), Breach.REFUSED_BY_RTX)
_limit(
    "Mod",
    "needs fmod=1 for floats",
    lambda n, a: not _get(n, "fmod") and n.outputs[0].dtype is not None and n.outputs[0].dtype.is_floating_point(),
)
_limit("TopK", "needs K of at most 3840", lambda n, a: (a.scalar(_input(n, 1)) or _get(n, "k", 0)) > 3840)
