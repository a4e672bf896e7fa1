"""Ops of the standard that have a trait in common. A pass adds those that have it only for its own purpose."""

import onnx_ir as ir

from onnxferry.graph.schemas import op_names

#: They keep the elements of their first input in their order.
RESHAPING = op_names("Flatten Identity Reshape Squeeze Unsqueeze")
#: Each element of their results is one of their first input, at a place that no element of that input decides.
REARRANGING = RESHAPING | op_names(
    "Compress DepthToSpace Expand Gather GatherElements GatherND ReverseSequence Slice SpaceToDepth Split Tile "
    "Transpose"
)
#: The same with the inputs that hold the elements, and with the ops that take them from several.
MOVED_INPUTS = {**dict.fromkeys(REARRANGING, slice(1)), "Concat": slice(None), "Where": slice(1, 3)}
#: Each element of their first result is one of an input, a constant or a body's result, or is 0, 1 or -1.
SELECTING = frozenset(MOVED_INPUTS) | op_names(
    "CenterCropPad Clip ConstantOfShape EyeLike If Loop Max MaxPool Min OneHot Pad ReduceMax ReduceMin Relu Scan Sign "
    "TopK Trilu Unique"
)
#: They put the elements of one input into another, or combine the two by their `reduction`.
SCATTERING = op_names("Scatter ScatterElements ScatterND TensorScatter")
#: On whole numbers these give whole numbers, which wrap when they are cast back.
WRAPPING = op_names(
    "Abs Add CumProd CumSum Einsum MatMul Mul Neg PRelu ReduceL1 ReduceProd ReduceSum ReduceSumSquare ScatterElements "
    "ScatterND Sub"
)
_ORDERING = op_names("Abs Clip Max MaxPool Min PRelu ReduceL1 ReduceMax ReduceMin Relu Sign TopK Unique")
_BITWISE = op_names("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Equal NonZero")
CASTS = op_names("Cast CastLike")
QDQ = op_names("QuantizeLinear DequantizeLinear")
#: They read or write integers that stand for other numbers.
QUANTIZED = QDQ | op_names("ConvInteger DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul")
REDUCTIONS = op_names(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
#: The reductions whose whole results can leave their type.
TOTALS = REDUCTIONS & WRAPPING
COMPARISONS = op_names("Equal Greater GreaterOrEqual Less LessOrEqual")
#: They read a tensor's shape and none of its elements.
SHAPE_READERS = op_names("Shape Size")
#: They round nothing: given exact numbers, each result is exact in the type that it has. A cast may still narrow.
EXACT = (SELECTING | CASTS | COMPARISONS | SHAPE_READERS) | op_names(
    "Abs ArgMax ArgMin Ceil ConcatFromSequence Constant Floor GlobalMaxPool Hardmax IsInf IsNaN MaxUnpool Neg NonZero "
    "Optional OptionalGetElement Round SequenceAt SequenceConstruct SequenceInsert SplitToSequence"
)
#: The places of the inputs whose elements are, or decide, the sizes of the result.
SIZE_INPUTS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    **dict.fromkeys(["Expand", "OneHot", "Pad", "Reshape", "Tile", "Upsample"], (1,)),
}

_SIGN_BLIND = (SELECTING | SCATTERING | WRAPPING | _BITWISE) - _ORDERING


def is_sign_blind(node: ir.Node) -> bool:
    """Whether the node gives the same bits for uint64 as for int64. Casts between the two keep the bits."""
    return node.op_type in _SIGN_BLIND and node.attributes.get_string("reduction") not in ("max", "min", "mean")
