"""The one table of what each version of each standard op changed, for raising and for lowering.

A version is either in `CHANGES`, with rules that keep a node's meaning, or in `SCHEMA_CHANGES`. A version that is in
neither has not been read, and no node is moved across it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from onnxferry.opsets.edit import Edit

#: Ops that left the standard, each with its last opset. Raising the opset gives them their successors.
RETIRED = {"Upsample": 9, "Scatter": 10}

#: No model is lowered past this opset: before it no axis could be negative, and most bounds were attributes.
OLDEST_REACHED = 11

EditFunction = Callable[[Edit], None]


@dataclass
class Change:
    """`up` rewrites a node of the version before for this one, and `down` the reverse. None leaves it as it is."""

    up: EditFunction | None = None
    down: EditFunction | None = None


#: By op and version. The modules `changes_*` fill it.
CHANGES: dict[tuple[str, int], Change] = {}

#: By version, the ops whose schemas tell the whole change: other types, new optional inputs or outputs, or new
#: attributes whose defaults keep the old meaning.
SCHEMA_CHANGES = {
    3: "GRU",
    6: (
        "Abs Add BatchNormalization Ceil Div Dropout Elu Exp Floor Gemm HardSigmoid InstanceNormalization LeakyRelu "
        "Log Max Mean Min Mul Neg PRelu Reciprocal Relu Sigmoid Sqrt Sub Sum Tanh"
    ),
    7: "AveragePool",
    8: "Max MaxPool Mean Min Sum",
    9: "Cast Constant Flatten Gemm Greater Less MatMul PRelu",
    10: "AveragePool MaxPool",
    11: (
        "ArgMax ArgMin AveragePool Compress Concat Constant Conv ConvTranspose DepthToSpace Equal Flatten Gather Gemm "
        "Hardmax If LogSoftmax Loop LpPool MaxPool MaxUnpool NonMaxSuppression OneHot ReduceL1 ReduceL2 ReduceLogSum "
        "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Scan Slice Softmax Split "
        "Squeeze TopK Unsqueeze"
    ),
    12: "ArgMax ArgMin Clip GatherND Max MaxPool Min Pow ReduceMax ReduceMin",
    13: (
        "Abs Add ArgMax ArgMin Cast Ceil Clip Concat Constant DepthToSpace Div Dropout Equal Erf Exp Expand Flatten "
        "Floor Gather GatherElements GatherND Gemm Greater Identity If IsNaN LRN Less Log Loop MatMul Max Mean "
        "MeanVarianceNormalization Min Mod Mul Neg NegativeLogLikelihoodLoss NonZero Pad Pow Reciprocal ReduceL1 "
        "ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare Relu Reshape "
        "ScatterElements ScatterND Shape Sigmoid Sign Size Slice SoftmaxCrossEntropyLoss SpaceToDepth Sqrt Sub Sum "
        "Tanh Tile Transpose"
    ),
    14: "Add CumSum Div GRU Identity LSTM Mul RNN Relu Sub",
    15: "BatchNormalization Pow",
    16: "GreaterOrEqual Identity If LeakyRelu LessOrEqual Loop PRelu Scan ScatterElements ScatterND Where",
    18: "OptionalGetElement OptionalHasElement",
    19: "Constant DequantizeLinear Equal Identity If Loop Reshape Scan Shape Size",
    20: "ConstantOfShape IsInf IsNaN ReduceMax ReduceMin",
    21: (
        "Cast CastLike Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad QLinearMatMul Reshape "
        "Scan Shape Size Squeeze Transpose Unsqueeze"
    ),
    22: (
        "Acos Acosh Asin Asinh Atan Atanh Bernoulli Conv ConvTranspose Cos Cosh DeformConv Det Dropout Elu EyeLike "
        "GRU GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LSTM "
        "LpNormalization LpPool MaxRoiPool MaxUnpool Mish Multinomial NegativeLogLikelihoodLoss RNN RandomNormal "
        "RandomNormalLike RandomUniform RandomUniformLike RoiAlign Round Selu Sin Sinh Softplus Softsign Tan "
        "ThresholdedRelu"
    ),
    23: (
        "Cast CastLike Constant ConstantOfShape Flatten Identity If Loop Pad Reshape Scan Shape Size Squeeze "
        "Transpose Unsqueeze"
    ),
    24: (
        "Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad QuantizeLinear Reshape Scan Shape "
        "Size SplitToSequence Squeeze TopK Transpose Unsqueeze"
    ),
    25: (
        "Attention Cast CastLike Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad "
        "QuantizeLinear Reshape Scan Shape Size Squeeze Transpose Unsqueeze"
    ),
    28: (
        "Cast Celu Compress DepthToSpace DequantizeLinear Einsum OneHot Optional OptionalGetElement "
        "OptionalHasElement QuantizeLinear ReverseSequence SpaceToDepth Unique"
    ),
    29: "CausalConvWithState GatherND",
}


def up(version: int, op_types: str) -> Callable[[EditFunction], EditFunction]:
    return _declare("up", version, op_types)


def down(version: int, op_types: str) -> Callable[[EditFunction], EditFunction]:
    return _declare("down", version, op_types)


def is_read(op_type: str, version: int) -> bool:
    return (op_type, version) in CHANGES or op_type in SCHEMA_CHANGES.get(version, "").split()


def _declare(direction: Literal["up", "down"], version: int, op_types: str) -> Callable[[EditFunction], EditFunction]:
    def register(rule: EditFunction) -> EditFunction:
        for op_type in op_types.split():
            setattr(CHANGES.setdefault((op_type, version), Change()), direction, rule)
        return rule

    return register
