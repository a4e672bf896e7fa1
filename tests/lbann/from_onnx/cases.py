"""Small models that together use every op. Expected values come from ONNX Runtime on these models themselves."""

import numpy as np

from tests.lbann.from_onnx.support import model_of

VECTOR, IMAGE, SIGNAL, TOKENS = "[N,6] x", "[N,4,5,6] x", "[N,4,9] x", "[N,3,4] x"
PAIR, WHOLE = "[N,3,4] x; [N,1,4] z", "int64[N,6] x"
MASK = np.tril(np.ones((3, 4), bool))
CASES = {}
# Each with its mean and its standard deviation.
NOISE = {
    "RandomNormalLike<mean=2.0, scale=3.0>(x)": (2, 3),
    "RandomNormal<shape=[2,20000]>()": (0, 1),
    "RandomUniformLike<low=-1.0, high=5.0>(x)": (2, 3**0.5),
    "RandomUniform<shape=[2,20000]>()": (0.5, 12**-0.5),
}


def case(name, inputs, body, opset=21, **constants):
    assert name not in CASES
    CASES[name] = lambda: model_of(inputs, body, opset, **constants)


def each(op_types, inputs, body, opset=21, **constants):
    for op_type in op_types.split():
        case(f"{op_type} {len(CASES)}", inputs, body.replace("OP", op_type), opset, **constants)


each(
    "Abs Asinh Atan Ceil Cos Cosh Erf Exp Floor Identity Neg Reciprocal Relu Sign Sin Sinh Tan Tanh",
    VECTOR,
    "y = OP(x)",
)
each("Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Sigmoid Softplus Softsign", VECTOR, "y = OP(x)")
each("Shrink ThresholdedRelu", VECTOR, "y = OP(x)")
each("Acos Asin Atanh", VECTOR, "a = Tanh(x); y = OP(a)")
each("Acosh Log Sqrt", VECTOR, "a = Cosh(x); y = OP(a)")
each("LeakyRelu Elu", VECTOR, "y = OP<alpha=0.0>(x); y2 = OP<alpha=-0.5>(x); y3 = OP<alpha=2.0>(x)")
case("celu", VECTOR, "y = Celu<alpha=-0.5>(x); y2 = Celu<alpha=2.0>(x)")
case("gated far from zero", VECTOR, "a = Mul(x, k); b = Sigmoid(a); y = Mul(a, b)", k=1e5)
case("swish", VECTOR, "y = Swish<alpha=1.5>(x)", 24)
case("other activations", VECTOR, 'y = Selu<alpha=1.0, gamma=2.0>(x); y2 = Gelu<approximate="tanh">(x)')
case("slopes", IMAGE, "y = PRelu(x, s); y2 = PRelu(x, t)", s=(4, 1, 1), t=(1,))
case("halves", VECTOR, "a = Mul(x, k); b = Floor(a); c = Mul(b, h); y = Round(c)", k=4.0, h=0.5)
case(
    "tiny sigmoid",
    VECTOR,
    "a = Abs(x); b = Mul(a, k); c = Sub(b, m); d = Sigmoid(c); e = Neg(d); y = Sign(e)",
    k=0.1,
    m=3.0,
)
case("tiny softmax", VECTOR, "a = Mul(x, k); b = Softmax(a); y = Log(b)", k=18.0)

_FORMS = "y = OP(x, z); y2 = OP(x, k); y3 = OP(k, x); y4 = OP(w, x); y5 = OP(x, x)"
each("Add Sub Mul Div Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual", PAIR, _FORMS, k=0.3, w=(3, 1))
each("Max Min Sum Mean", PAIR, "y = OP(k, k, x, z, x); y2 = OP(x)", k=0.3)
each("And Or Xor", "bool[N,3,4] x; bool[N,3,1] z", "a = OP(x, z); y = Not(a); y2 = OP(m, x)", m=MASK)
case(
    "powers",
    PAIR,
    "a = Cosh(x); y = Pow(a, z); y2 = Pow(x, two); y3 = Pow(x, three); y4 = Pow(two, x)",
    two=2.0,
    three=3.0,
)
case("remainders", WHOLE, "y = Mod(x, k); y2 = Mod(x, m); y3 = Mod<fmod=1>(x, k); y4 = Div(x, k)", k=3, m=-3)
case("bounds", VECTOR, "y = Clip(x, a, b); y2 = Clip(x, a); y3 = Clip(x, , b); y4 = Clip(x, b, a)", a=-0.5, b=0.25)
case("choices", PAIR, "c = Less(x, z); y = Where(c, x, z); y2 = Where(c, k, x); y3 = Where(m, x, k)", k=-np.inf, m=MASK)
case("not numbers", VECTOR, "a = Log(x); y = IsNaN(a); b = Relu(x); c = Log(b); y2 = IsInf<detect_positive=0>(c)")
case("text cast like a sample", VECTOR, 't = Constant<value=string {"1.5"}>(); k = CastLike(t, x); y = Mul(x, k)')
case("casts", VECTOR, "a = Mul(x, k); y = Cast<to=7>(a); y2 = Cast<to=9>(y); y3 = CastLike(y2, x)", k=3.0)
case("outer product", "[N,2,1,3,1] x; [N,1,4,1,2] z", "y = Mul(x, z)")

each("Softmax LogSoftmax", IMAGE, "y = OP(x); y2 = OP<axis=1>(x); y3 = OP<axis=2>(x)")
each("Softmax LogSoftmax", VECTOR, "y = OP(x)")
case("old softmax", TOKENS, "y = Softmax(x)", 11)
_REDUCTIONS = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp"
_AXES = "y = OP(x, a); y2 = OP<keepdims=0>(x, b); y3 = OP(x, c); y4 = OP(x, d)"
each(_REDUCTIONS, IMAGE, _AXES, a=[2], b=[1, -1], c=[2, 3], d=[1, 2, 3])
case("log of a sum", TOKENS, "a = Exp(x); y = ReduceLogSum<axes=[1]>(a)", 13)
case("whole mean", WHOLE, "y = ReduceMean(x, a)", a=[1])
each("ArgMax ArgMin", TOKENS, "a = Round(x); y = OP<axis=1>(a); y2 = OP<axis=2, keepdims=0, select_last_index=1>(a)")
case("running sums", TOKENS, "y = CumSum(x, a); y2 = CumSum<exclusive=1, reverse=1>(x, b)", a=1, b=-1)
case(
    "infinities in a mask",
    TOKENS,
    """a = Where(m, x, k); y = CumSum(a, last); y2 = ReduceLogSumExp(a, rows); y3 = ReduceMax(a, rows);
    b = Add(x, t); y4 = Softmax(b); y5 = LogSoftmax(b); y6 = IsInf<detect_negative=0>(a)""",
    m=MASK,
    k=-np.inf,
    t=np.where(MASK, 0, -np.inf),
    last=-1,
    rows=[1],
)
case(
    "row that is all masked",
    TOKENS,
    "a = Where(m, x, k); b = Softmax<axis=1>(a); c = IsNaN(b); y = Where(c, zero, b)",
    m=MASK,
    k=-np.inf,
    zero=0.0,
)
case(
    "large constants that round nothing",
    WHOLE,
    "y = Min(x, most); y2 = Less(x, odd); c = Less(x, one); y3 = Where(c, x, even)",
    most=2**63 - 1,
    odd=2**24 + 1,
    even=2**40,
    one=1,
)
case("small integers that fit", "bool[N,6] x", "a = Cast<to=2>(x); b = Add(a, a); y = Mul(b, b)")
case("float64 that only moves", VECTOR, "a = Cast<to=11>(x); b = Relu(a); c = Concat<axis=1>(a, b); y = Cast<to=1>(c)")

case("flatten", IMAGE, "a = Flatten<axis=2>(x); b = Softmax(a); c = Unsqueeze(b, one); y = Squeeze(c, one)", one=[1])
case("transposes", IMAGE, "y = Transpose<perm=[0,2,1,3]>(x); y2 = Transpose<perm=[0,3,1,2]>(x)")
case(
    "inner transposes",
    "[N,2,3,2,5] x; [N,5,3,2,2] z",
    "y = Transpose<perm=[0,1,3,2,4]>(x); y2 = Transpose<perm=[0,1,3,2,4]>(z)",
)
case(
    "batch in the middle of an axis",
    TOKENS,
    """a = Transpose<perm=[1,0,2]>(x); b = Reshape(a, merged); c = Gemm(b, w, bias); d = Reshape(c, apart);
    e = Softmax<axis=0>(d); y = Transpose<perm=[1,0,2]>(e)""",
    merged=[-1, 2],
    apart=[3, -1, 10],
    w=(2, 5),
    bias=(5,),
)
case(
    "shape arithmetic",
    TOKENS,
    """s = Shape(x); n = Slice(s, zero, one); rest = Size(x); each = Div(rest, n); k = Mul(n, two);
    half = Div(each, two); t = Concat<axis=0>(k, half); a = Reshape(x, t); b = Softmax(a);
    c = Reshape(b, s); y = Slice(c, zero, n, zero)""",
    zero=[0],
    one=[1],
    two=[2],
)
case(
    "constants for each sample",
    TOKENS,
    """n = Shape<end=1>(x); s = Concat<axis=0>(n, rest); a = Expand(token, s); r = Concat<axis=0>(n, ones);
    b = Tile(token, r); c = ConstantOfShape<value=float[1] {2.5}>(s); y = Concat<axis=1>(a, x, b, c, x)""",
    token=(1, 1, 4),
    rest=[1, 4],
    ones=[2, 1],
)
case(
    "constants for a fixed batch",
    "[3,3,4] x",
    "a = Expand(t, s); b = Concat<axis=1>(a, x); y = Mul(b, a)",
    t=(1, 4),
    s=[3, 1, 4],
)
case("a batch of one", "[1,3,4] x", "a = Squeeze(x, z); b = Transpose(a); c = MatMul(a, b); y = ReduceSum(c, z)", z=[0])
case("repeats", "[N,2,1,3,2] x", "y = Tile(x, r); y2 = Expand(x, s)", r=[1, 2, 3, 1, 2], s=[1, 1, 4, 1, 1])
case(
    "pieces",
    IMAGE,
    "a, y, b = Split<axis=3>(x, s); y2 = Concat<axis=3>(b, a, b); c, y3 = Split<axis=2, num_outputs=2>(x)",
    s=[1, 2, 3],
)
case(
    "slices",
    IMAGE,
    "y = Slice(x, a, b, c, d); y2 = Slice(x, e, f, g)",
    a=[-1, 1],
    b=[-99, 99],
    c=[1, 3],
    d=[-1, 2],
    e=[1],
    f=[-1],
    g=[2],
)
case("gathers", IMAGE, "y = Gather<axis=2>(x, i); y2 = Gather<axis=1>(x, j)", i=[[0, -1], [2, 2]], j=1)
case(
    "coordinates",
    TOKENS,
    """a = Transpose<perm=[1,2,0]>(x); b = GatherND(a, i); y = Transpose(b); c = Neg(b); d = ScatterND(a, j, c);
    y2 = Transpose<perm=[2,0,1]>(d)""",
    i=[[0, -1], [2, 1]],
    j=[[1, 1], [-3, 2]],
)
case(
    "elements",
    "[N,5,6] x; int64[N,2,3] z",
    "y = GatherElements<axis=1>(x, z); y2 = GatherElements<axis=-1>(x, z)",
)
_NUMBERS = "s = Shape<end=1>(x); n = Squeeze(s); r = Range(zero, n, one); b = Reshape(r, column);"
_PAIRS = "t = Max(b, j); u = Shape(t); p = Expand(b, u); q = Expand(j, u); i = Concat<axis=2>(p, q); y = GatherND(x, i)"
_FLAT = "p = Mul(b, three); i = Add(p, j); f = Flatten<axis=2>(x); y = Gather(f, i)"
for _batch in "N13":
    for _name, _body, _places in (("pairs", _PAIRS, [[[2], [-3]]]), ("flat indices", _FLAT, [[[2], [0]]])):
        _constants = {"zero": 0, "one": 1, "three": 3, "column": [-1, 1, 1], "j": _places}
        case(f"own entries by {_name}, batch {_batch}", f"[{_batch},3,4] x", _NUMBERS + _body, **_constants)
case(
    "own entries by computed places",
    "[N,5,4] x; int64[N,1] z",
    _NUMBERS + "i = Concat<axis=1>(b, z); y = GatherND(x, i)",
    zero=0,
    one=1,
    column=[-1, 1],
)
case("elements of a fixed batch", "[2,3] x", "y = GatherElements<axis=1>(x, i)", i=[[2, -3], [2, -3]])
case(
    "one hot",
    "int64[N,2,3] x; [N] z",
    "y = OneHot(x, n, plain); y2 = OneHot<axis=2>(x, n, other); a = OneHot<axis=0>(z, n, plain); y3 = Transpose(a)",
    n=3,
    plain=[0, 1],
    other=[-0.5, 2.0],
)
case("old definitions", VECTOR, "y = Shrink(x); y2 = ThresholdedRelu(x); y3 = GreaterOrEqual(x, y)", 13)
case("embedding", WHOLE, "y = Gather(table, x); y2 = Gather(row, x)", table=(7, 3), row=(5,))
for _mode in ("constant", "reflect", "edge", "wrap"):
    case(f"pad {_mode}", IMAGE, f'y = Pad<mode="{_mode}">(x, p, v)', p=[0, 0, 2, 1, 0, 0, 0, 3], v=1.5)
case("pad and crop", IMAGE, "y = Pad(x, p, , a)", p=[1, -1, -2, 0], a=[1, 3])
case("triangles", TOKENS, "y = Trilu(x); y2 = Trilu<upper=0>(x, k)", k=-1)
case(
    "pixels",
    "[N,8,2,4] x",
    """y = DepthToSpace<blocksize=2>(x); y2 = DepthToSpace<blocksize=2, mode="CRD">(x);
    y3 = SpaceToDepth<blocksize=2>(x)""",
)
case(
    "known branch",
    VECTOR,
    """s = Shape<start=1>(x); c = Equal(s, six);
    y = If<then_branch=a () => (float[N,6] t) { t = Tanh(x) }, else_branch=b () => (float[N,6] e) { e = Neg(x) }>(c)""",
    six=[6],
)
case("constant", VECTOR, "k = Constant<value_floats=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]>(); s = Sqrt(k); y = Mul(x, s)")
case("dropout", VECTOR, "y = Dropout(x, r); y2 = Dropout(x)", r=0.25)

case(
    "dense",
    VECTOR,
    "y = Gemm<transB=1>(x, w, b); y2 = Gemm<alpha=2.0, beta=0.5>(y, w, c); y3 = Gemm(y, w)",
    w=(3, 6),
    b=(3,),
    c=(1, 6),
)
case("dense on columns", VECTOR, "a = Gemm<transB=1>(w, x, b); y = Transpose(a)", w=(3, 6), b=(3, 1))
case(
    "bias of a shared product",
    TOKENS,
    "a = MatMul(x, w); y = Add(b, a); y2 = Neg(a); c = MatMul(x, w); y3 = Add(c, b)",
    w=(4, 2),
    b=(2,),
)
case(
    "products",
    IMAGE,
    "y = MatMul(w, x); y2 = MatMul(x, v); y3 = MatMul(x, s); y4 = MatMul(u, x)",
    w=(2, 5),
    v=(6,),
    s=(4, 6, 2),
    u=(5,),
)
case("broadcast stacks", "[N,2,1,3,4] x; [N,1,3,4,2] z", "y = MatMul(x, z)")
case("single neuron", TOKENS, "a = MatMul(x, w); y = Add(a, b)", w=(4, 1), b=(1,))
case(
    "einsum",
    "[N,2,3,4] x; [N,5,2,4] z",
    """y = Einsum<equation="bhqd,bkhd->bhqk">(x, z); y2 = Einsum<equation="...ij->...j">(x);
    y3 = Einsum<equation="bhqd,eh">(x, w); y4 = Einsum<equation="bhqd,bkhd->bk">(x, z)""",
    w=(3, 2),
)
case("attention", "[N,2,3,4] x; [N,2,3,4] z", "y = Attention<is_causal=1>(x, z, z)", 23)
case("empty piece", "[N,2,4] x", "a, b = Split<axis=2>(x, s); y = Concat<axis=2>(b, a)", s=[4, 0])
case("rotary", "[1,2,3,4] x", "y = RotaryEmbedding(x, c, s)", 23, c=(1, 3, 2), s=(1, 3, 2))

for _name, _attributes, _kernel in (
    ("plain", "<pads=[1,0,1,0], strides=[2,1]>", (3, 4, 3, 2)),
    ("uneven", "<pads=[0,2,1,0]>", (3, 4, 3, 2)),
    ("upper", '<auto_pad="SAME_UPPER", strides=[2,2]>', (3, 4, 2, 3)),
    ("lower", '<auto_pad="SAME_LOWER">', (3, 4, 2, 4)),
    ("dilated", "<dilations=[2,1], pads=[1,1,1,1]>", (3, 4, 2, 3)),
    ("grouped", "<group=2, pads=[1,0,0,2], strides=[1,2], dilations=[1,2]>", (6, 2, 3, 2)),
    ("depthwise", "<group=4, pads=[1,1,1,1]>", (4, 1, 3, 3)),
):
    case(
        f"conv {_name}",
        IMAGE,
        f"y = Conv{_attributes}(x, w, b); y2 = Conv{_attributes}(x, w)",
        w=_kernel,
        b=_kernel[:1],
    )
for _name, _attributes, _groups in (
    ("plain", "<strides=[2,3], pads=[1,0,1,0], output_padding=[1,2]>", 1),
    ("uneven", "<pads=[0,1,2,0]>", 1),
    ("upper", '<auto_pad="SAME_UPPER", strides=[2,2]>', 1),
    ("lower", '<auto_pad="SAME_LOWER", strides=[2,2]>', 1),
    ("shaped", "<output_shape=[10,12], strides=[2,2]>", 1),
    ("grouped", "<group=2, strides=[2,1], dilations=[1,2], pads=[1,1,1,1], output_padding=[1,0]>", 2),
):
    case(f"transposed {_name}", IMAGE, f"y = ConvTranspose{_attributes}(x, w, b)", w=(4, 2, 3, 2), b=(2 * _groups,))
case("signal", SIGNAL, "a = Conv<strides=[2], pads=[1,1]>(x, w); y = ConvTranspose<strides=[2]>(a, w)", w=(3, 4, 3))
case("frames", "[N,3,2,4,4] x", "a = Reshape(x, s); y = Conv(a, w)", s=[-1, 2, 4, 4], w=(3, 2, 2, 2))
_POOLS = """y = OP<kernel_shape=[3,2], pads=[1,1,1,1], strides=[2,1]>(x);
    y2 = OP<kernel_shape=[2,3], pads=[0,2,1,0]>(x);
    y3 = OP<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(x);
    y4 = OP<kernel_shape=[2,2], dilations=[2,3], pads=[1,0,1,1]>(x);
    y5 = OP<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"""
each("MaxPool AveragePool LpPool", IMAGE, _POOLS, 22)
case("counted padding", IMAGE, _POOLS.replace("OP<", "AveragePool<count_include_pad=1, "), 22)
case("old ceiling", IMAGE, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", 13)
case("pooled relu", SIGNAL, "a = Relu(x); y = MaxPool<kernel_shape=[3], pads=[1,1]>(a)")
each("GlobalAveragePool GlobalMaxPool", IMAGE, "y = OP(x)")

for _mode in ("nearest", "linear", "cubic"):
    for _way in ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"):
        _resize = f'Resize<mode="{_mode}", coordinate_transformation_mode="{_way}">'
        case(f"resize {_mode} {_way}", IMAGE, f"y = {_resize}(x, , s)", s=np.array([1, 1, 1.7, 0.6]))
case(
    "resize to sizes",
    IMAGE,
    """y = Resize<mode="linear", antialias=1, axes=[2,3]>(x, , , s);
    y2 = Resize<nearest_mode="ceil", axes=[2,3]>(x, , , s)""",
    s=[3, 11],
)
case("upsample", IMAGE, "y = Upsample(x, s)", 9, s=np.array([1.0, 1, 2, 3]))

_STATISTICS = {"s": (4,), "b": (4,), "m": (4,), "v": np.array([0.5, 1, 2, 1e-4])}
case(
    "batch norm",
    IMAGE,
    "y = BatchNormalization(x, s, b, m, v); y2 = BatchNormalization<epsilon=0.0>(x, s, b, m, v)",
    **_STATISTICS,
)
case(
    "batch norm of tokens", TOKENS, "a = Reshape(x, r); y = BatchNormalization(a, s, b, m, v)", r=[-1, 4], **_STATISTICS
)
case("instance norm", IMAGE, "y = InstanceNormalization<epsilon=0.1>(x, s, b)", s=(4,), b=(4,))
case(
    "layer norm",
    TOKENS,
    "y = LayerNormalization(x, s, b); y2 = LayerNormalization<axis=1>(x, w)",
    s=(4,),
    b=(4,),
    w=(3, 4),
)
case("layer norm far from zero", "[N,3,16] x", "a = Add(x, k); y = LayerNormalization(a, s)", k=30.0, s=np.ones(16))
case("group norm", IMAGE, "y = GroupNormalization<num_groups=2>(x, s, b)", s=(4,), b=(4,))
case("rms norm", TOKENS, "y = RMSNormalization(x, s)", 23, s=(4,))
case("mean and variance", IMAGE, "y = MeanVarianceNormalization<axes=[2,3]>(x)")
case("unit norm", TOKENS, "a = Relu(x); y = LpNormalization<axis=1>(a); y2 = LpNormalization<p=1>(x)")
case("neighbours", IMAGE, "y = LRN<size=3, alpha=0.5, beta=0.6, bias=2.0>(x)")

case("custom op", TOKENS, "y = com.microsoft.BiasGelu(x, b)", b=(4,))
case(
    "siblings of a layer in place",
    VECTOR,
    "a = Tanh(x); b = Relu(a); c = Neg(a); d = Softmax(a); e = Sum(b, c, d); y = Mul(e, a)",
)
case("children of a relu", VECTOR, "a = Relu(x); b = Mul(a, k); c = Softmax(a); d = Neg(a); y = Sum(b, c, d, a)", k=0.5)
case("sum of one", VECTOR, "h = Tanh(x); s = Sum(h); y = Add(s, h)")
case(
    "siblings through a view",
    TOKENS,
    "a = Tanh(x); b = Flatten(a); c = Softmax(b); d = Reshape(c, s); y = Mul(d, a)",
    s=[0, 3, 4],
)
