"""What ops demand of their inputs. Each key is an op's name and the place of an input."""

import math
from typing import TypeVar

import onnx_ir as ir

from onnxferry.analysis.symbolic import Dim
from onnxferry.analysis.types import dims
from onnxferry.graph.op_families import REDUCTIONS, SIZE_INPUTS

_T = TypeVar("_T")
_Use = tuple[str, int]


def _uses(text: str) -> list[_Use]:
    """From words such as `Pad:1`."""
    return [(op, int(place)) for op, _, place in (word.partition(":") for word in text.split())]


def _table(*rows: tuple[str, _T]) -> dict[_Use, _T]:
    return {use: entry for text, entry in rows for use in _uses(text)}


_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling")

#: Inputs that hold the shape of the output.
OUTPUT_SHAPES = frozenset(_uses("Reshape:1 Expand:1 ConstantOfShape:0 Resize:3 CenterCropPad:1 MaxUnpool:2"))
AXES = frozenset([*_uses("Squeeze:1 Unsqueeze:1 Slice:3 Pad:3"), *((op, 1) for op in REDUCTIONS)])
SCALES = frozenset(_uses("Resize:2 Upsample:1"))

#: Inputs that steer their op, with the lowest and the highest value that mostly fit.
SPANS = _table(
    ("Slice:1 Range:0 Pad:1 ConvTransposeWithDynamicPads:2", (0, 1)),
    ("Slice:2 OneHot:1 Col2Im:1 AffineGrid:1 CropAndResize:3", (2, 4)),
    ("Slice:4 Range:2 Tile:1 TopK:1 SplitToSequence:1 BitShift:1", (1, 2)),
    ("Range:1 HannWindow:0 HammingWindow:0 BlackmanWindow:0 STFT:1 STFT:3 DFT:1", (4, 8)),
    ("NonMaxSuppression:2 StringToHashBucket:1 StringToHashBucketFast:1", (3, 9)),
    ("Trilu:1", (-2, 2)),
    ("CumSum:1 CumProd:1 StringJoin:2 SequenceAt:1 SequenceErase:1 SequenceInsert:2", (0, 0)),
    ("DFT:2 BeamSearch:4", (1, 1)),
    ("BeamSearch:3", (2, 3)),
    (" ".join(f"{op}:0" for op in _SEARCHES), (1, 9)),
    (" ".join(f"{op}:1" for op in _SEARCHES), (12, 12)),
    (" ".join(f"{op}:2" for op in _SEARCHES), (1, 1)),
)

#: Inputs from which the size of an output, or the number of iterations, follows.
SIZES = OUTPUT_SHAPES.union(_uses("Loop:0 Split:1"), ((op, at) for op, places in SIZE_INPUTS.items() for at in places))

#: Inputs that are indices: the input that they choose from, and its axis. None is the node's attribute `axis`.
INDICES: dict[_Use, tuple[int, int | None]] = _table(
    ("Gather:1 GatherElements:1 Scatter:1 ScatterElements:1", (0, None)),
    ("GatherBlockQuantized:1 GatherND:1 ScatterND:1 RoiAlign:2 CropAndResize:2", (0, 0)),
    ("NegativeLogLikelihoodLoss:1 SoftmaxCrossEntropyLoss:1", (0, 1)),
    ("ArrayFeatureExtractor:1 MaxUnpool:1", (0, -1)),
    ("EmbedLayerNormalization:0 QEmbedLayerNormalization:0 RotaryEmbedding:1", (2, 0)),
    ("EmbedLayerNormalization:1 QEmbedLayerNormalization:1", (4, 0)),
    ("EmbedLayerNormalization:8", (3, 0)),
    ("RotaryEmbedding:3", (1, 0)),
    ("GroupQueryAttention:9", (7, 0)),
)

# Inputs that are lengths, with the input and the axis that they measure.
_LENGTHS = _table(
    ("LSTM:4 GRU:4 RNN:4 DynamicQuantizeLSTM:4", (0, 0)),
    ("Attention:6", (1, -2)),
)

#: The open interval within which a float must lie.
BOUNDS = _table(
    ("Sqrt:0 Log:0 Pow:0 ReduceLogSum:0 BatchNormalization:4 BeamSearch:5 BeamSearch:6", (0.0, math.inf)),
    ("QuantizeLinear:1 DequantizeLinear:1 NegativeLogLikelihoodLoss:2 SoftmaxCrossEntropyLoss:2", (0.0, math.inf)),
    ("QLinearConv:1 QLinearConv:4 QLinearConv:6 QLinearMatMul:1 QLinearMatMul:4 QLinearMatMul:6", (0.0, math.inf)),
    ("Bernoulli:0 Dropout:1 NonMaxSuppression:3 NonMaxSuppression:4 Resize:1", (0.0, 1.0)),
    ("CropAndResize:1", (-0.25, 1.25)),
    ("Acos:0 Asin:0 Atanh:0", (-1.0, 1.0)),
    ("Acosh:0", (1.0, math.inf)),
)
DIVISORS = frozenset(_uses("Div:1 Mod:1 Reciprocal:0"))

# Weights, with the axes that each sum runs over.
_WEIGHTS = _table(
    ("Conv:1 FusedConv:1 NhwcConv:1 DeformConv:1", slice(1, None)),
    ("MatMul:1 FusedMatMul:1", slice(-2, -1)),
    ("Gemm:1 FusedGemm:1 ConvTranspose:1", slice(0, 1)),
    ("LSTM:1 LSTM:2 GRU:1 GRU:2 RNN:1 RNN:2", slice(-1, None)),
)


def table_sizes(node: ir.Node, place: int) -> list[Dim]:
    """The sizes that the indices in this input must stay below. Empty if it holds no indices."""
    if (node.op_type, place) not in INDICES:
        return []
    source, axis = INDICES[node.op_type, place]
    if node.op_type in ("GatherND", "ScatterND"):
        first, depth = node.attributes.get_int("batch_dims", 0), (dims(node.inputs[place]) or (None,))[-1]
        last = first + depth if isinstance(depth, int) else None
        return list((dims(node.inputs[0]) or ())[first:last]) or [None]
    if node.op_type == "RotaryEmbedding" and bool(node.domain) != (place == 1):
        return []
    return [_size(node, source, node.attributes.get_int("axis", 0) if axis is None else axis)]


def length_limits(node: ir.Node, place: int) -> list[Dim]:
    """The sizes that the lengths in this input may reach. Empty if it holds no lengths."""
    use = node.op_type, place
    if use == ("ReverseSequence", 1):
        return [_size(node, 0, node.attributes.get_int("time_axis", 0))]
    if use in (("Attention", 3), ("QAttention", 5), ("MultiHeadAttention", 4)) and node.domain:
        return [_size(node, 0, 1)] if len(dims(node.inputs[place]) or ()) == 1 else []
    if use not in _LENGTHS or (node.op_type == "Attention" and node.domain):
        return []
    source, axis = _LENGTHS[use]
    return [_size(node, source, axis + node.attributes.get_int("layout", 0))]


def fan_in(node: ir.Node, place: int) -> int:
    """For a weight, the number of products in each sum. Else 1."""
    is_projection = (node.domain, node.op_type, place) == ("com.microsoft", "Attention", 1)
    axes = slice(0, 1) if is_projection else _WEIGHTS.get((node.op_type, place), slice(0, 0))
    return math.prod(size for size in (dims(node.inputs[place]) or ())[axes] if isinstance(size, int))


def _size(node: ir.Node, place: int, axis: int) -> Dim:
    shape = dims(node.inputs[place]) if place < len(node.inputs) else None
    return shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
