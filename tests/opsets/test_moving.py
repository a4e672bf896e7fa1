"""ONNX Runtime runs old and new opsets alike, so it is the judge of each move."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import onnxferry
from onnxferry.opsets import table
from tests.onnx_models import normal, on_ort, parse

EMPTY = "e = Constant <value = float[0] {}> () "
FOR_NN = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'
FEEDS = {"x": 3 * normal(2, 4, 5, 6)}


def model_of(nodes, opset):
    return parse(f"g (float[2, 4, 5, 6] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}", opset)


def moved(model, opset):
    result = ir.to_proto(onnxferry.adapt(model, "onnx", opset=opset, compare=False))
    onnx.checker.check_model(result, full_check=True)
    assert [item.version for item in result.opset_import if not item.domain] == [opset]
    return result


def ints(name, *values):
    return constant(name, *values, kind="int64")


def constant(name, *values, kind="float"):
    return f"{name} = Constant <value = {kind}[{len(values)}] {{{', '.join(map(str, values))}}}> () "


@pytest.mark.parametrize("target", [12, 18, 28])
@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)"),
        (7, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]> (x)'),
        (9, constant("s", 1, 1, 3, 1.4) + "y = Upsample(x, s)"),
        (10, constant("s", 1, 1, 1.7, 2.5) + "y = Resize(x, s)"),
        (10, constant("s", 1, 1, 0.6, 0.7) + "y = Resize(x, s)"),
        (10, constant("s", 1, 1, 0.6, 1.7) + 'y = Resize <mode = "linear"> (x, s)'),
        (10, constant("s", 1, 1, 0.6, 1.7) + "y = Resize(x, s)"),
        (10, constant("s", 1, 1, 0.7, 2.5) + "t = Abs(s)  y = Resize(x, t)"),
        (11, EMPTY + constant("s", 1, 1, 1.5, 0.7) + f'y = Resize <{FOR_NN}, nearest_mode = "floor"> (x, e, s)'),
        (11, EMPTY + constant("s", 1, 1, 1.5, 2.5) + f"y = Resize <{FOR_NN}> (x, e, s)"),
        (8, "y = MeanVarianceNormalization <across_channels = 1> (x)"),
        (8, "y = MeanVarianceNormalization <normalize_variance = 0> (x)"),
        (9, "d, m = Dropout(x)  y = Add(d, m)"),
        (10, "d, m = Dropout(x)  f = Cast <to = 1> (m)  y = Add(d, f)"),
        (9, "y = Slice <starts = [1, -4], ends = [3, 99], axes = [1, 3]> (x)"),
        (9, "y, i = TopK <k = 2, axis = 2> (x)"),
        (9, "y = Dropout <ratio = 0.3> (x)"),
        (9, "i = ArgMax <axis = 1> (x)  u = ReduceMin <axes = [1]> (x)  y = Scatter <axis = 1> (x, i, u)"),
        (10, "y = Clip <min = -0.5> (x)"),
        (10, "y = Clip <min = -0.5, max = 2.0> (x)"),
        (10, "y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 1.5> (x)"),
        (10, 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect"> (x)'),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax <axis = -2> (x)"),
        (11, "y = Hardmax <axis = 2> (x)"),
        (11, "y = Softmax <axis = 3> (x)"),
        (11, "u = Unsqueeze <axes = [1]> (x)  y = Squeeze <axes = [1]> (u)"),
        (11, "y = ReduceSum <axes = [1, -1]> (x)"),
        (11, "y = ReduceSum(x)"),
        (11, "a, y = Split <axis = 1, split = [1, 3]> (x)"),
        (12, "a, y = Split <axis = 3> (x)"),
        (12, "y = ReduceL2 <axes = [2]> (x)"),
        (12, "y = ReduceMean(x)"),
    ],
)
def test_old_nodes_keep_their_meaning(opset, nodes, target):
    old = model_of(nodes, opset)
    new = moved(old, target)
    np.testing.assert_allclose(on_ort(new, FEEDS)[0], on_ort(old, FEEDS)[0], rtol=1e-6, atol=1e-6)


def test_group_normalization_spreads_its_scales():
    nodes = constant("s", 2, 3) + constant("b", 1, -1) + "y = GroupNormalization <num_groups = 2> (x, s, b)"
    model = moved(model_of(nodes, 18), 21)
    groups = FEEDS["x"].reshape(2, 2, -1)
    scaled = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = scaled * [[2], [3]] + [[1], [-1]]
    np.testing.assert_allclose(on_ort(model, FEEDS)[0].reshape(2, 2, -1), expected, atol=1e-4)


def test_bodies_and_functions_move_too():
    text = """
    g (bool c, float[2, 4, 5, 6] x) => (float[2, 4, 5, 6] y) {
        y = If(c) <then_branch = a () => (float[2, 4, 5, 6] t) { t = local.Soft <along = 2> (x) },
                   else_branch = b () => (float[2, 4, 5, 6] e) { e = Softmax(x) }>
    }
    <domain: "local", opset_import: ["": 11]>
    Soft <along> (p) => (q) { q = Softmax <axis: int = @along> (p) }
    """
    old = parse(text, 11, local=1)
    model = moved(old, 18)
    for condition in (True, False):
        feeds = {"c": np.array(condition), **FEEDS}
        np.testing.assert_allclose(on_ort(model, feeds)[0], on_ort(old, feeds)[0], rtol=1e-6)


@pytest.mark.parametrize("target", [11, 13, 17])
@pytest.mark.parametrize(
    "nodes",
    [
        ints("a", 1, -1) + "y = ReduceMean(x, a)",
        ints("a", 2) + "y = ReduceSum(x, a)",
        *(f"a = Abs(x)  y = Reduce{kind} <noop_with_empty_axes = 1> (a)" for kind in ("Sum", "Max", "Prod")),
        ints("a", 1) + "u = Unsqueeze(x, a)  y = Squeeze(u, a)",
        "y = Softmax <axis = 1> (x)",
        "y = LogSoftmax(x)",
        "a, y = Split <axis = 2, num_outputs = 2> (x)",
        "a, b, y = Split <axis = 3, num_outputs = 3> (x)",
        ints("p", 1, 0, 2, 3) + ints("a", -1, 1) + "y = Pad(x, p, , a)",
        constant("s", 1.5, 2) + "y = Resize <axes = [3, 2]> (x, , s)",
        ints("s", 7) + 'y = Resize <axes = [-2], mode = "linear"> (x, , , s)',
        ints("o", 1) + "s = Shape <start = -3> (x)  t = Concat <axis = 0> (s, o)  v = Transpose(x)"
        "w = ReduceMax <keepdims = 0> (v)  y = Expand(w, t)",
        ints("s", 8, 5, 3, 2) + "y = Reshape <allowzero = 1> (x, s)",
        "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)",
        "y = AveragePool <kernel_shape = [2, 2], dilations = [1, 1]> (x)",
        "d, m = Dropout(x)  f = Cast <to = 1> (m)  y = Add(d, f)",
        "c = Constant <value_float = 2.0> ()  y = Mul(x, c)",
        "y = Gelu(x)",
        "y = Trilu(x)",
        "k = Constant <value_int = -2> ()  y = Trilu <upper = 0> (x, k)",
        constant("s", 1, 2, 3, 4, 5, 6) + "y = RMSNormalization(x, s)",
        "y = Attention <is_causal = 1> (x, x, x)",
        "y = HardSwish(x)",
        constant("s", 1, 2, 3, 4, 5, 6) + "y = LayerNormalization(x, s)",
        constant("s", 1, 2, 3, 4) + "y = GroupNormalization <num_groups = 2> (x, s, s)",
        "s = Constant <value_float = 0.1> ()  q = QuantizeLinear <output_dtype = 3> (x, s)  y = DequantizeLinear(q, s)",
    ],
)
def test_new_nodes_keep_their_meaning(nodes, target):
    new = model_of(nodes, 23)
    np.testing.assert_allclose(on_ort(moved(new, target), FEEDS)[0], on_ort(new, FEEDS)[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("size", "shape"), [(6, [3, 2]), (6, [-1, 3]), (0, [0, 5]), (0, [5, 0]), (0, [0, 0])])
def test_a_zero_in_a_shape_stays_a_zero(size, shape):
    new = parse("g (float[N] x, int64[2] s) => (float[?, ?] y) { y = Reshape <allowzero = 1> (x, s) }", 14)
    x = normal(size)
    np.testing.assert_array_equal(on_ort(moved(new, 13), {"x": x, "s": np.array(shape)})[0], x.reshape(shape))


@pytest.mark.parametrize("size", [5, 6, 8])
def test_an_uneven_split_of_an_open_size(size):
    new = parse("g (float[N] x) => (float[?] a, float[?] b, float[?] c) { a, b, c = Split <num_outputs = 3> (x) }", 18)
    feeds = {"x": normal(size)}
    for got, expected in zip(on_ort(moved(new, 13), feeds), on_ort(new, feeds), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(("opset", "target", "width"), [(23, 24, 1), (23, 24, 3), (24, 23, 1), (24, 23, 2)])
def test_a_short_attention_mask_is_broadcast_before_24_and_padded_since(opset, target, width):
    inputs = "float[1, 1, 2, 4] q, float[1, 1, K, 4] k, float[2, W] m"
    model = moved(parse(f"g ({inputs}) => (float[1, 1, 2, 4] y) {{ y = Attention(q, k, k, m) }}", opset), target)
    q, k, m = normal(1, 1, 2, 4), normal(1, 1, 3, 4, seed=1), normal(2, width, seed=2)
    mask = m if opset == 23 else np.pad(m, [(0, 0), (0, 3 - width)], constant_values=-np.inf)
    weights = np.exp(q @ k.swapaxes(2, 3) / 2 + mask)
    (y,) = ReferenceEvaluator(model).run(None, {"q": q, "k": k, "m": m})
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ k, atol=1e-5)


def test_the_hamming_window_keeps_its_coefficients():
    model = moved(parse("g (int64 n) => (float[?] y) { y = HammingWindow(n) }", 17), 29)
    (y,) = ReferenceEvaluator(model).run(None, {"n": np.array(8)})
    np.testing.assert_allclose(y, 25 / 46 - 21 / 46 * np.cos(2 * np.pi * np.arange(8) / 8), atol=1e-6)


@pytest.mark.parametrize(("opset", "target", "infinity"), [(23, 24, np.nan), (24, 23, 240)])
def test_a_cast_to_an_8_bit_float_keeps_what_it_makes_of_infinity(opset, target, infinity):
    model = moved(
        parse("g (float[3] x) => (float[3] y) { e = Cast <to = 18> (x)  y = Cast <to = 1> (e) }", opset), target
    )
    (y,) = ReferenceEvaluator(model).run(None, {"x": np.array([2, 1e9, np.inf], np.float32)})
    np.testing.assert_array_equal(y, [2, 240, infinity])


def test_a_reduction_that_lost_its_integer_types_gets_casts():
    model = moved(parse("g (int32[2, 2] x) => (int32[1, 1] y) { y = ReduceLogSum(x) }", 18), 28)
    assert ReferenceEvaluator(model).run(None, {"x": np.full((2, 2), 30, np.int32)})[0] == int(np.log(120))


@pytest.mark.parametrize(
    ("opset", "target", "nodes", "cause"),
    [
        (11, 13, EMPTY + constant("s", 1, 1, 2, 2) + f'[bad] y = Resize <{FOR_NN}, mode = "linear"> (x, e, s)', "gone"),
        (9, 13, "i = Cast <to = 6> (x)  [bad] e = Erf(i)  y = Cast <to = 1> (e)", "is int32"),
        (19, 18, ints("p", *[1] * 8) + '[bad] y = Pad <mode = "wrap"> (x, p)', "wrap came with opset 19"),
        (
            18,
            17,
            "a = ArgMax(x)  b = ReduceMin(a)  " + ints("s", 1) + "c = Reshape(b, s)  [bad] y = ReduceMax(x, c)",
            "constant",
        ),
        (22, 21, "[bad] y = MaxPool <kernel_shape = [1, 1], strides = [3, 3], ceil_mode = 1> (x)", "in the padding"),
        (26, 25, ints("a", 1) + "s = Squeeze(a)  [bad] y = CumProd(x, s)", "not in that opset"),
    ],
)
def test_a_node_with_no_equal_is_refused_by_name(opset, target, nodes, cause):
    with pytest.raises(onnxferry.UnsupportedError, match=rf"\(1 node, at bad\): .*{cause}"):
        moved(model_of(nodes, opset), target)


def test_the_table_covers_every_version_that_onnx_has():
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
    first = {schema.name: schema.since_version for schema in sorted(schemas, key=lambda s: -s.since_version)}
    changed = {(schema.name, schema.since_version) for schema in schemas} - set(first.items())
    assert [change for change in sorted(changed) if not table.is_read(*change)] == []


@pytest.mark.parametrize(("opset", "target"), [(13, 14), (14, 13)])
def test_a_version_that_has_not_been_read_is_not_crossed(opset, target, monkeypatch):
    monkeypatch.setitem(table.SCHEMA_CHANGES, 14, "")
    with pytest.raises(onnxferry.UnsupportedError, match="changed in opset 14, which is newer than"):
        moved(model_of("y = Div(x, x)", opset), target)


def test_the_ir_version_follows_a_chosen_opset_down():
    assert moved(model_of("y = Relu(x)", 23), 13).ir_version == 7


@pytest.mark.parametrize(("target", "opset"), [("onnx", 10), ("onnx", 1000), ("tensorrt", 29)])
def test_an_opset_out_of_reach_is_a_usage_error(target, opset):
    with pytest.raises(onnxferry.UsageError, match=f"not {opset}"):
        onnxferry.adapt(model_of("y = Relu(x)", 17), target, opset=opset)
