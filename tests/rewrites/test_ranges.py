"""`adapt` and `to-lbann` call a conversion exact by these bounds, so each is held against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from onnxferry.analysis.walk import analyse
from onnxferry.rewrites.ranges import Ranges

# Each reads `a`, `b` and `c`, which are int32 of [3, 4]. `d` is `b` without zeros.
CONSTANTS = """int64[1] zero = {0}, int64[1] one = {1}, int64[2] pair = {2, 0}, int64[2,1] rows = {2, 0},
    int64[4] pads = {1, 0, 0, 1}, int64[2] wide = {5, 7}, int64[4] image = {1, 1, 3, 4}, int64 axis = {1},
    int64 at = {0}, int32 step = {2}, int32 seven = {7}, int32[1] five = {5}, int32 three = {3}, int32 nought = {0}"""
SCALARS = "p = ReduceMax<keepdims=0>(b) q = ReduceMin<keepdims=0>(c) "
BODIES = [
    *(f"y = {op}(a, b)" for op in ("Add", "Sub", "Mul", "Max", "Min", "Concat<axis=0>")),
    *(f"y = {op}(a, d)" for op in ("Div", "Mod", "Mod<fmod=1>")),
    *(f"y = {op}(a)" for op in ("Neg", "Abs", "Sign", "Relu", "Cast<to=7>", "Transpose", "NonZero", "Shape", "Size")),
    *(f"y = {op}<axis={axis}>(a)" for op in ("ArgMax", "ArgMin") for axis in (0, -1)),
    *(
        f"y = Reduce{kind}(a{axes})"
        for kind in ("Sum", "Mean", "L1", "L2", "SumSquare", "Max", "Min")
        for axes in ("", ", zero", ", one")
    ),
    "y = ReduceProd(a, zero)",
    "y = ReduceProd<keepdims=0>(a, one)",
    "y = ReduceSum<noop_with_empty_axes=1>(a)",
    "y = CumSum(a, axis)",
    "y = CumSum<reverse=1, exclusive=1>(a, at)",
    "y = Pow(a, three)",
    "e = Clip(b, nought, three) y = Pow(a, e)",
    "e = Min(b, three) y = Pow(step, e)",
    "t = Transpose(b) y = MatMul(a, t)",
    'y = Einsum<equation="ij,ij,ij->">(a, b, c)',
    'y = Einsum<equation="ij,kj->ik">(a, b)',
    SCALARS + "y = Clip(a, p, q)",
    SCALARS + "y = Clip(a, p)",
    SCALARS + 'y = Clip(a, "", q)',
    SCALARS + "y = Range(p, q, step)",
    "m = Less(a, b) y = Where(m, b, c)",
    "y = Gather(a, pair)",
    "y = Pad(a, pads)",
    "y = Pad(a, pads, seven)",
    "w = Cast<to=7>(a) y = Trilu(w)",
    "u = Gather(b, pair) y = ScatterND(a, rows, u)",
    "v = Cast<to=7>(a) i = Cast<to=7>(b) y = OneHot(i, axis, wide)",
    "y, i = TopK(a, one)",
    "v, y = TopK(a, one)",
    "w = Cast<to=7>(a) v, i, j, y = Unique(w)",
    "s = Shape(a) y = ConstantOfShape<value=int32[1] {-9}>(s)",
    'y = Resize(a, "", "", wide)',
    "n = Cast<to=3>(a) r = Reshape(n, image) y = MaxPool<kernel_shape=[2,2]>(r)",
    "n = Cast<to=3>(a) r = Reshape(n, image) y = MaxPool<kernel_shape=[2,1], dilations=[4,1], pads=[1,0,1,0]>(r)",
]
GEMMS = [("transB=1", ""), ("transA=1, alpha=-2.0", ""), ("transB=1, alpha=3.0, beta=-4.0", ", five")]
WITHOUT_BOUNDS = [
    "n = Cast<to=3>(a) r = Reshape(n, image) v, y = MaxPool<kernel_shape=[2,2]>(r)",
    'u = Gather(b, pair) y = ScatterND<reduction="add">(a, rows, u)',
    'y = Resize<mode="linear">(a, "", "", wide)',
    "e = Slice(a, zero, zero) y = ReduceMax(e)",
    "e = Sign(a) f = Min(e, nought) y = Pow(e, f)",
    "y = Gemm<transB=1, alpha=0.5>(a, b)",
    "f = Cast<to=1>(a) y = Cast<to=6>(f)",
    "e = Mul(seven, seven) y = Pow(step, e)",
]


def model_of(body, limits):
    """The limits of `a`, `b` and `c` are those of a Clip on each input."""
    constants = "".join(f", int32 {x}0 = {{{low}}}, int32 {x}1 = {{{high}}}" for x, (low, high) in limits.items())
    clips = "".join(f"{x} = Clip({x}_in, {x}0, {x}1) " for x in limits)
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 19]>
        g (int32[3,4] a_in, int32[3,4] b_in, int32[3,4] c_in) => () <{CONSTANTS}{constants}>
        {{ {clips} is_zero = Equal(b, nought) d = Where(is_zero, step, b) {body} }}"""
    )
    model.graph.output.add(name="y")
    return model


def bounds_of(model):
    model = ir.from_proto(model)
    analysis = analyse(model)
    assert not analysis.problems
    return Ranges(analysis).proven(model.graph.outputs[0])


def assert_bounded(body, computed_by=None):
    random, options = np.random.default_rng(0), onnxruntime.SessionOptions()
    options.log_severity_level = 3
    signs = [(-9, -2), (-5, 8), (3, 9)]
    for first, second in itertools.product(signs, repeat=2):
        limits = {"a": first, "b": second, "c": signs[random.integers(3)]}
        bounds = bounds_of(model_of(body, limits))
        assert bounds is not None
        session = onnxruntime.InferenceSession(model_of(computed_by or body, limits).SerializeToString(), options)
        # Sums and products are at their largest where all elements are at one end.
        ends = [[np.full((3, 4), end) for end in each] for each in itertools.product((-99, 99), repeat=3)]
        for arrays in [*ends, *random.integers(-12, 12, (8, 3, 3, 4))]:
            (y,) = session.run(
                None, {f"{x}_in": array.astype(np.int32) for x, array in zip("abc", arrays, strict=True)}
            )
            assert ((bounds.low <= y) & (y <= bounds.high)).all(), (limits, bounds, y)


@pytest.mark.parametrize("body", BODIES)
def test_what_onnx_runtime_computes_is_within_the_bounds(body):
    assert_bounded(body)


@pytest.mark.parametrize(("attributes", "addend"), GEMMS)
def test_so_is_a_gemm_which_it_computes_only_in_floats(attributes, addend):
    floats = "f = Cast<to=1>(a) g = Cast<to=1>(b) five_f = Cast<to=1>(five) "
    assert_bounded(
        f"y = Gemm<{attributes}>(a, b{addend})", f"{floats} y = Gemm<{attributes}>(f, g{addend and ', five_f'})"
    )


@pytest.mark.parametrize("body", WITHOUT_BOUNDS)
def test_what_may_be_anything_or_may_wrap_has_no_bounds(body):
    assert bounds_of(model_of(body, dict.fromkeys("abc", (-5, 8)))) is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [("y = ReduceSum(a, zero)", (-15, 24)), ("y = CumSum(a, axis)", (-20, 32)), ("y = ArgMax(a)", (0, 2))],
)
def test_only_the_elements_along_the_axis_count(body, expected):
    assert bounds_of(model_of(body, dict.fromkeys("abc", (-5, 8)))) == expected
