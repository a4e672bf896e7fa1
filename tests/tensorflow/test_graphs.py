"""Several nodes together: layouts, shapes, and TensorFlow's optimizer."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxferry.comparison import compare_results
from tests.tensorflow.draws import Dice
from tests.tensorflow.support import DEVICES, assert_agree, converted, on_ort, op_types, parse
from tests.test_converters import REFUSED, assert_refused

COUNT = int(os.environ.get("ONNXFERRY_DRAWS", "16"))
POOL = "MaxPool<kernel_shape=[2, 2]>"
ODD = np.float32([np.nan, np.inf, -np.inf, -3, -1, 0, 0.3, 21, 1e8, 30])


class Chain:
    """Random layers on images of 4 by 4 by 4, in the patterns that TensorFlow fuses."""

    def __init__(self, d):
        self.d, self.nodes, self.weights, self.values = d, [], [], ["x"]

    def weight(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def add(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def floats(self, *shape):
        return self.weight(self.d.floats(*shape) / 3)

    def other(self):
        d = self.d
        if d.number(0, 2):
            return self.floats(*d.pick([], [4], [1, 4], [4, 1, 1], [1, 4, 1, 1], [1, 1, 1, 4], [4, 4, 4]))
        earlier = d.pick(*self.values)
        return d.pick(lambda: earlier, lambda: self.add("GlobalAveragePool", earlier))()

    def grow(self):
        d, x, window = self.d, self.values[-1], {"kernel_shape": [3, 3], "pads": [1] * 4}
        groups, axis = d.pick(1, 1, 2, 4), d.number(1, 3)
        layers = [
            *[
                lambda: self.add(
                    "Conv", x, self.floats(4, 4 // groups, 3, 3), d.pick("", self.floats(4)), group=groups, **window
                )
            ]
            * 3,
            lambda: self.add(
                "Conv", self.add("Pad", x, self.weight([0, 0, 2, 0, 0, 0, 0, 2])), self.floats(4, 4, 3, 3)
            ),
            *[lambda: self.add(d.pick("Add", "Add", "Mul", "Sub", "Max"), *d.random.permutation([x, self.other()]))]
            * 4,
            *[lambda: self.add(d.pick("Relu", "Relu", "LeakyRelu", "Elu", "Tanh", "Sigmoid", "Gelu", "Mish", "Neg"), x)]
            * 2,
            lambda: self.add(d.pick("MaxPool", "AveragePool"), x, **window),
            lambda: self.add("MatMul", x, d.pick(self.floats(4, 4), *self.values)),
            lambda: self.add("Transpose", x, perm=[0, *d.random.permutation([1, 2, 3]).tolist()]),
            lambda: self.add("BatchNormalization", x, *(self.floats(4) for _ in "sbm"), self.weight(np.ones(4, "f"))),
            lambda: self.add("InstanceNormalization", x, self.floats(4), self.floats(4), epsilon=0.3),
            lambda: self.add("LayerNormalization", x, self.floats(4), self.floats(4), epsilon=0.3),
            lambda: self.add("Softmax", x, axis=axis),
            lambda: self.add("Sub", x, self.add("ReduceMax", x, self.weight([axis]))),
            lambda: self.add(
                "Slice", self.add("Concat", x, d.pick(*self.values), axis=axis), *map(self.weight, ([2], [6], [axis]))
            ),
        ]
        self.values.append(d.pick(*layers)())

    def model(self, shape):
        d = self.d
        for _ in range(10):
            self.grow()
        rows = self.add("Reshape", self.values[-1], self.weight([-1, 4]))
        turned = d.number(0, 1)
        rows = self.add("Transpose", rows) if turned else rows
        bias = self.floats(*d.pick([3], [1, 3], [1], [1, 1]))
        y = self.add(d.pick("Relu", "Tanh", "Identity"), self.add("Gemm", rows, self.floats(4, 3), bias, transA=turned))
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
        graph = helper.make_graph(self.nodes, "chain", [x], [onnx.ValueInfoProto(name=y)], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_networks_match_onnx_runtime(seed):
    d = Dice(seed)
    batch = d.pick(1, 2, "n")
    feeds = [{"x": d.floats(size, 4, 4, 4)} for size in ([1, 3] if batch == "n" else [batch])]
    assert_agree(Chain(d).model([batch, 4, 4, 4]), *feeds, device=d.pick(*DEVICES), atol=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        "c = Constant<value_float=1.0>() t = Less(x, c) y = Not(t)",
        "c = Constant<value_float=0.0>() y = Mul(x, c)",
        "s = Shape(x) c = ConstantOfShape(s) y = Mul(x, c)",
        "c = Constant<value_float=1e8>() t = Add(x, c) y = Sub(t, c)",
        "c = Constant<value_float=1e8>() d = Constant<value_float=-1e8>() t = Add(x, c) y = Add(t, d)",
        "c = Constant<value_float=1e25>() d = Constant<value_float=1e20>() t = Mul(x, c) y = Mul(t, d)",
        "c = Constant<value_float=7.0>() y = Div(x, c)",
        "c = Constant<value_float=1.0>() b = Constant<value_float=1e-9>() "
        "t = Mul(x, b) u = Add(t, c) v = Log(u) y = Sign(v)",
        "y = Sub(x, x)",
        "s = Constant<value_ints=[3]>() e = Constant<value_ints=[6]>() t = Slice(x, s, e) u = Relu(t) y = ArgMax(u)",
        "s = Constant<value_ints=[7]>() e = Constant<value_ints=[10]>() t = Slice(x, s, e) u = Sign(t) y = ArgMax(u)",
        "s = Constant<value_ints=[3]>() e = Constant<value_ints=[3]>() t = Slice(x, s, e) u = Exp(t) y = ReduceMax(u)",
    ],
)
def test_the_optimizer_changes_no_result(body):
    model = parse(f"g (float[10] x) => (y) {{ {body} }}")
    assert compare_results(converted(model).run({"x": ODD}), on_ort(model, {"x": ODD}), 0, 0).problems == []


@pytest.mark.parametrize("body", ["s = Mul(x, x) r = Sqrt(s) y = Div(x, r)", "y = Reciprocal(x)"])
def test_quotients_are_exact(body):
    assert_agree(parse(f"g (float[n] x) => (y) {{ {body} }}"), {"x": np.arange(200, dtype="f")}, rtol=0, atol=0)


@pytest.mark.parametrize("op", ["Neg", "Relu", "Exp"])
def test_the_optimizer_moves_no_pool_wrongly(op):
    model = parse(f"g (float[n, 4, 4, 1] x) => (y) {{ t = Transpose<perm=[0, 3, 1, 2]>(x) u = {op}(t) y = {POOL}(u) }}")
    assert_agree(model, {"x": Dice(0).floats(2, 4, 4, 1)})


@pytest.mark.parametrize("scaled", ["p = MatMul(a, b) q = Mul(p, s)", "p = Mul(a, s) q = MatMul(p, b)"])
@pytest.mark.parametrize("batch", ["1", "n"])
def test_a_mask_may_be_larger_than_the_scaled_product(scaled, batch):
    model = parse(f"""g (float[{batch}, 2, 3, 4] a, float[{batch}, 2, 4, 3] b, float[2, 1, 3, 3] m) => (y)
        <float s = {{0.5}}> {{ {scaled} y = Add(q, m) }}""")
    d = Dice(0)
    assert_agree(model, {"a": d.floats(1, 2, 3, 4), "b": d.floats(1, 2, 4, 3), "m": d.floats(2, 1, 3, 3)})


def test_a_product_may_turn_out_to_be_of_nothing():
    model = parse("g (float[2, k] a, float[k, 3] b, float[3] c) => (y) { y = Gemm(a, b, c) }")
    assert_agree(model, {"a": np.ones((2, 0), "f"), "b": np.ones((0, 3), "f"), "c": np.float32([1, 2, 3])})


RESIDUAL = """
g (float[n, 3, 8, 8] x, float[3, 3, 3, 3] w, float[3] c, float[3, 5] m) => (float[n, 5] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w, c)
    b = BatchNormalization(a, c, c, c, c)
    r = Relu(b)
    p = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(r)
    d = Conv<pads=[1, 1, 1, 1]>(p, w)
    s = Add(d, x)
    q = GlobalAveragePool(s)
    f = Flatten(q)
    y = Gemm(f, m)
}"""


@pytest.mark.parametrize(("device", "transposes", "layout"), [("cpu", 1, b"NHWC"), ("gpu", 0, b"NCHW")])
def test_transposes_cancel(device, transposes, layout):
    model, d = parse(RESIDUAL), Dice(0)
    for info in model.graph.input[1:]:
        shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        model.graph.initializer.append(numpy_helper.from_array(np.abs(d.floats(*shape)), info.name))
    conversion = assert_agree(model, *[{"x": d.floats(2, 3, 8, 8)}] * (device in DEVICES), device=device)
    assert op_types(conversion).count("Transpose") == transposes
    convolutions = [op for op in conversion.function.graph.get_operations() if op.type == "Conv2D"]
    assert [op.get_attr("data_format") for op in convolutions] == [layout] * 2


def test_one_new_token_does_not_transpose_the_cache():
    model = parse("""g (float[2, 4, past, 8] cache, float[2, 1, 4, 8] new) => (y)
        { heads = Transpose<perm=[0, 2, 1, 3]>(new)  y = Concat<axis=2>(cache, heads) }""")
    d = Dice(0)
    conversion = assert_agree(model, {"cache": d.floats(2, 4, 5, 8), "new": d.floats(2, 1, 4, 8)})
    assert "Transpose" not in op_types(conversion)


def test_means_over_a_large_image_keep_their_digits():
    model = parse("""g (float[1, h, w, 3] x) => (pooled, mean, normal)
        <int64[2] axes = {2, 3}, float[3] one = {1, 1, 1}> {
        t = Transpose<perm=[0, 3, 1, 2]>(x)
        pooled = GlobalAveragePool(t)
        mean = ReduceMean(t, axes)
        normal = InstanceNormalization(t, one, one)
    }""")
    x = np.float32(np.random.default_rng(0).choice([1.1, 2.3], (1, 1024, 1024, 3), p=[0.9, 0.1]))
    results, exact = converted(model).run({"x": x}), x.transpose(0, 3, 1, 2).astype("d")
    mean, variance = exact.mean((2, 3), keepdims=True), exact.var((2, 3), keepdims=True)
    np.testing.assert_allclose([results["pooled"], results["mean"]], [mean, mean], 1e-4)
    np.testing.assert_allclose(results["normal"], (exact - mean) / np.sqrt(variance + 1e-5) + 1, 1e-4)


def test_an_empty_batch():
    model = parse(f"""g (float[n, 1, 3, 3] x) => (y) <float[2, 1, 1, 1] w = {{1, 2}}, float[2] b = {{3, 4}}> {{
        c = Conv(x, w, b)
        p = {POOL}(c)
        t = ConvTranspose(p, w)
        y = Softmax<axis=1>(t)
    }}""")
    assert converted(model).run({"x": np.zeros((0, 1, 3, 3), "f")})["y"].shape == (0, 1, 2, 2)


def test_known_sizes_pass_through_shape_arithmetic():
    model = parse("""g (float[n, 6] x) => (y) {
        s = Shape(x)
        first = Constant<value_ints=[0]>()
        second = Constant<value_ints=[1]>()
        two = Constant<value_ints=[2]>()
        batch = Gather(s, first)
        width = Gather(s, second)
        half = Div(width, two)
        target = Concat<axis=0>(batch, half, two)
        y = Reshape(x, target)
    }""")
    conversion = assert_agree(model, {"x": Dice(0).floats(4, 6)})
    assert conversion.outputs[0].kind.shape == (None, 3, 2)


def test_a_stale_declared_shape_is_not_believed():
    model = parse(
        "g (float[n, 2] x) => (float[1, 2] y, int64[2] s) <float[1, 2] t> { t = Neg(x) y = Abs(t) s = Shape(t) }"
    )
    results = converted(model).run({"x": np.ones((3, 2), "f")})
    assert (results["y"].shape, results["s"].tolist()) == ((3, 2), [3, 2])


@pytest.mark.parametrize("cause", REFUSED)
def test_a_node_without_one_meaning_is_refused(cause):
    assert_refused(cause, "tensorflow")


def test_a_gemm_scales_large_integers_exactly():
    model = parse("g (int64[1, 1] a, int64[1, 1] b) => (y) { y = Gemm<alpha = 3.0, beta = -2.0>(a, b, b) }")
    feeds = {"a": np.array([[2**55 + 1]]), "b": np.array([[5]])}
    assert converted(model).run(feeds)["y"].tolist() == [[15 * (2**55 + 1) - 10]]


def test_a_constant_may_hold_any_text():
    assert_agree(
        parse('g (string[1] x) => (y) { s = Constant<value_strings = ["é"]>() y = Concat<axis = 0>(x, s) }'),
        {"x": np.array(["a"], object)},
    )


def test_a_loops_counter_has_the_shape_that_its_body_declares():
    body = "b (int64[1] i, bool c) => (bool d, int64[1] row) { d = Identity(c) row = Identity(i) }"
    assert_agree(
        parse(f"g (int64 n, bool go) => (y) {{ y = Loop<body = {body}>(n, go) }}"),
        {"n": np.array(3), "go": np.array(True)},
    )
