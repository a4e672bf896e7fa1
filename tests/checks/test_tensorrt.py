"""TensorRT's table and rules, and NVIDIA's builder where a test asks for it."""

import pytest

import onnxferry
from onnxferry.errors import UsageError
from tests.checks.support import adapted, branches, found, graph, loop, op_types, with_weights
from tests.onnx_models import normal

COUNT, GO = "int64 n, float[2, 3] x", "bool go = {1}"
IMAGE = "float[1, 1, 4, 4] x", "float[?, ?, ?, ?] y"


def errors(model, target="tensorrt"):
    return [finding for finding in onnxferry.check(model, target).findings if finding.severity == "error"]


@pytest.mark.parametrize("opset", range(9, 25))
def test_tensorrt_takes_each_opset_from_9_to_24(opset):
    assert found(graph("a = Softmax(x)  y = Add(a, x)", opset=opset), "tensorrt") == []


@pytest.mark.parametrize(
    ("model", "code", "cause"),
    [
        (graph("y = HammingWindow(n)", "int64 n", "float[?] y", opset=29), "restriction", "as opset 24 has it"),
        (graph("y = Relu(x)", "float[2, 3] x, int16[2] unread"), "restriction", "int16"),
        (graph("y = trt.TRT_Unheard(x)", trt=1), "undefined-op", "TRT_Unheard"),
        (graph('y = Resize(x, "", s)', f"{IMAGE[0]}, float[4] s", IMAGE[1]), "restriction", "float input"),
        (
            graph(
                "y = Reshape(x, s)",
                outputs="float[?, ?, ?, ?, ?, ?, ?, ?, ?] y",
                held="int64[9] s = {1, 1, 1, 1, 1, 1, 1, 2, 3}",
            ),
            "restriction",
            "8 axes",
        ),
        (graph("y = Add(x, x)", "uint8[2] x", "uint8[2] y"), "no-kernel", "Add for uint8"),
        (graph("y = Relu(x)", "int32[2] x", "int32[2] y"), "no-kernel", "Relu for int32"),
        (graph("y = Det(x)", "float[2, 2] x", "float y", opset=13), "unsupported-op", "lacks Det"),
        (
            graph(
                "y, h = ai.onnx.preview.training.Adagrad(r, n, x, x, x)",
                f"float r, {COUNT}",
                ai_onnx_preview_training=1,
            ),
            "unsupported-op",
            "the training op",
        ),
        (graph("y = Dropout(x, r, c)", "float[2, 3] x, float r, bool c", opset=12), "restriction", "training_mode"),
        (graph("y = SequenceEmpty()  z = Neg(x)", outputs="float[2, 3] z"), "sequence", "SequenceEmpty"),
        (
            graph(
                branches("p = Flatten<axis = 0>(x)", "q = Size(x)", "p", "q").replace(
                    "Size(x)", "ReduceSum<keepdims = 0>(x)"
                )
                + " z = Size(y)",
                "bool c, float[2, 3] x",
                "int64 z",
            ),
            "restriction",
            "same rank",
        ),
        (
            graph(branches("p = Neg(x)", "p = Abs(x)", "p", "p"), "bool c, float[2, 3] x"),
            "restriction",
            "different names",
        ),
        (
            graph(
                loop("t = Concat<axis = 0>(s, x)", "float[?, 3] s", "float[?, 3] t").replace('""', "go"),
                COUNT,
                "float[?, 3] y",
                GO,
            ),
            "restriction",
            "keep its shape",
        ),
        (
            graph(
                loop("t = Neg(s) u = Abs(s)", given="t, u", results="z, y", going="Less(i, n)").replace('""', "go"),
                COUNT,
                "float[?, 2, 3] y",
                GO,
            ),
            "restriction",
            "no early exit",
        ),
        (graph("y = MaxPool<kernel_shape = [2, 2], dilations = [2, 1]>(x)", *IMAGE), "restriction", "dilated"),
        (graph("y, i = MaxPool<kernel_shape = [2, 2]>(x)", *IMAGE), "restriction", "first output"),
        (
            graph("y = QuantizeLinear(x, s, z)", outputs="int8[2, 3] y", held="float s = {1}, int8 z = {3}"),
            "restriction",
            "zero point",
        ),
        (graph("y, i = TopK(x, k)", "float[5000] x", "float[?] y", "int64[1] k = {3841}"), "restriction", "3840"),
    ],
)
def test_tensorrt_refuses(model, code, cause):
    (finding,) = errors(model)
    assert finding.code == code
    assert cause in finding.message


@pytest.mark.parametrize("opset", [8, 25])
def test_another_opset_is_only_a_warning_if_each_node_means_the_same(opset):
    assert found(graph("y = Relu(x)", opset=opset), "tensorrt") == [("opset-version", "warning", "")]


def test_full_tensorrt_overrules_the_table(fake_tensorrt):
    report = onnxferry.check(graph("y = Det(x)", "float[2, 2] x", "float y"), "tensorrt")
    assert report.findings == []
    assert report.verdicts[0].basis == "the builder of TensorRT 99.1, asked"
    (finding,) = errors(graph("a = Neg(x)  [n] y = Atanh(a)"))
    assert (finding.code, finding.node, finding.message) == ("runtime-refuses", "n", "TensorRT refuses it: no importer")


def test_the_verdict_says_who_answered(builder, monkeypatch):
    (verdict,) = onnxferry.check(graph("y = Relu(x)", "float[N, 3] x", "float[N, 3] y"), "tensorrt").verdicts
    assert verdict.takes
    assert verdict.basis.startswith("the builder of TensorRT for RTX 1.")
    monkeypatch.setenv("ONNXFERRY_TENSORRT", "tables")
    with pytest.raises(UsageError, match="ONNXFERRY_TENSORRT"):
        onnxferry.check(graph("y = Relu(x)"), "tensorrt")


@pytest.mark.parametrize("name", ["", "[bad]"])
def test_the_parsers_message_comes_at_the_node_inside_a_branch(builder, name):
    model = graph(
        branches(f"a = Neg(x)  {name} p = Conv(a, w)", first="p", second="q"),
        "bool c, float[1, C, 3] x, float[1, C, 1] w",
        "float[?, ?, ?] y",
    )
    (finding,) = errors(model)
    assert (finding.code, finding.op) == ("runtime-refuses", "Conv")


def test_what_the_builder_takes_and_computes_wrongly_is_an_error(builder):
    model = graph("[n] y = GRU<hidden_size = 5, layout = 1>(x, w, r)", "float[2, 3, 4] x", "float[2, 3, 1, 5] y")
    assert found(with_weights(model, w=normal(1, 15, 4), r=normal(1, 15, 5)), "tensorrt") == [
        ("restriction", "error", "n")
    ]


def test_a_custom_op_is_not_taken_for_the_standards_op_of_its_name(builder):
    (finding,) = errors(graph("y = com.example.Relu(x)", com_example=1))
    assert "ignores the domain" in finding.message


def test_tensorrt_for_rtx_does_not_speak_for_what_only_full_tensorrt_has(builder):
    model = graph("[n] y = NonZero(x)", outputs="int64[2, ?] y")
    assert found(model, "tensorrt") == [("not-built", "warning", "n")]
    assert found(model, "tensorrt-rtx") == [("unsupported-op", "error", "n")]


def test_an_op_that_only_tensorrt_for_rtx_has_is_rewritten_for_full_tensorrt(builder, tmp_path):
    model = graph("y = Swish(x)", opset=24)
    assert found(model, "tensorrt-rtx") == []
    assert "Swish" not in op_types(adapted(model, "tensorrt", tmp_path).graph)
