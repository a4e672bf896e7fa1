"""The targets that need a GPU or a converter. No GPU is at hand, so their runtimes are mocks."""

import onnxruntime
import pytest

import onnxferry
from onnxferry.runtime import isolation
from onnxferry.targets import ort_cuda
from onnxferry.targets.tables import table
from onnxferry.targets.tensorrt_limits import LIMITS, WITHOUT_LIMIT
from tests.checks.support import adapted, branches, found, graph, loop, op_types, with_weights
from tests.onnx_models import normal
from tools import refresh_targets

COUNT = "int64 n, float[2, 3] x"
IMAGE = "float[1, 1, 4, 4] x", "float[?, ?, ?, ?] y"


@pytest.mark.parametrize("opset", range(9, 25))
def test_tensorrt_takes_each_opset_from_9_to_24(opset):
    assert found(graph("a = Softmax(x)  y = Add(a, x)", opset=opset), "tensorrt") == []


@pytest.mark.parametrize(
    ("model", "code", "cause"),
    [
        (graph("y = Relu(x)", opset=8), "opset-version", "takes 9 to 24"),
        (graph("y = Add(x, x)", "uint8[2] x", "uint8[2] y"), "no-kernel", "Add for uint8"),
        (graph("y = Clip(x)", "int64[2] x", "int64[2] y", opset=12), "no-kernel", "Clip for int64"),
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
            graph(loop("t = Concat<axis = 0>(s, x)", "float[?, 3] s", "float[?, 3] t"), COUNT, "float[?, 3] y"),
            "restriction",
            "keep its shape",
        ),
        (
            graph(
                loop("t = Neg(s) u = Abs(s)", given="t, u", results="z, y", going="Less(i, n)"),
                COUNT,
                "float[?, 2, 3] y",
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
        (graph("y, i = TopK(x, k)", "float[5000] x", "float[?] y", "int64[1] k = {4000}"), "restriction", "3840"),
    ],
)
def test_tensorrt_refuses(model, code, cause):
    (finding,) = onnxferry.check(model, "tensorrt").findings
    assert (finding.code, finding.severity) == (code, "error")
    assert cause in finding.message


def test_each_restriction_in_the_table_has_been_read():
    assert set(table("tensorrt")["restricted"]) <= {*LIMITS, *WITHOUT_LIMIT}


def test_an_installed_tensorrt_overrules_the_table(fake_tensorrt):
    report = onnxferry.check(graph("y = Det(x)", "float[2, 2] x", "float y"), "tensorrt")
    assert report.findings == []
    assert "the parser of TensorRT 99.1, asked" in report.verdicts[0].basis
    (finding,) = onnxferry.check(graph("a = Neg(x)  [n] y = Atanh(a)"), "tensorrt").findings
    assert (finding.code, finding.node) == ("runtime-refuses", "n")
    assert "no importer for Atanh" in finding.message


def test_cuda_has_kernels_that_the_cpu_lacks():
    model = with_weights(
        graph("[n] y = Conv(x, w)", "double[1, 1, 4, 4] x", "double[1, 1, 3, 3] y"), w=normal(1, 1, 2, 2).astype("f8")
    )
    report = onnxferry.check(model, ["ort-cpu", "ort-cuda"])
    assert [verdict.takes for verdict in report.verdicts] == [False, True]
    assert "not run on a GPU" in report.verdicts[1].basis
    assert found(graph("[n] y = Where(x, x, x)", "bool[2] x", "bool[2] y"), "ort-cuda") == [("no-kernel", "error", "n")]


def test_an_installed_cuda_provider_is_asked(monkeypatch, request):
    asked, real = [], isolation.ask

    def ask(function, *arguments):
        asked.extend(each for each in arguments if str(each).endswith("ExecutionProvider"))
        return real(function, *("CPUExecutionProvider" if each == ort_cuda.CUDA else each for each in arguments))

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [ort_cuda.CUDA])
    monkeypatch.setattr(isolation, "ask", ask)
    ort_cuda.cuda_starts.cache_clear()
    request.addfinalizer(ort_cuda.cuda_starts.cache_clear)
    (verdict,) = onnxferry.check(graph("y = Relu(x)"), "ort-cuda").verdicts
    assert verdict.takes
    assert verdict.basis.endswith("asked with its CUDA provider")
    assert asked.count(ort_cuda.CUDA) == 2


def test_a_converter_speaks_for_its_target(fake_converter, tmp_path):
    model = graph("[erf] a = Erf(x)  [bad] y = Add(a, n)", "float[2, 3] x, int64 n")
    assert found(model, "lbann") == [("unconverted", "error", "erf"), ("type-mismatch", "error", "bad")]
    assert found(graph("y = Sum(x, a, b)", "float[2, 3] x, float a, float b"), "lbann") == [
        ("unconverted", "error", "")
    ]
    model = graph(
        "s = SequenceConstruct(x, x)  a = SequenceAt(s, n)  y = com.microsoft.Gelu(a)",
        held="int64 n = {1}",
        com_microsoft=1,
    )
    assert op_types(adapted(model, "lbann", tmp_path).graph) == ["Identity", "Gelu"]


def test_the_refresh_script_reads_the_vendors_formats():
    cuda = """## Operators implemented by CUDAExecutionProvider
|**Operator Domain:** *ai.onnx*||||
|Foo|*in* X:**T**|14+|**T** = tensor(float), seq(tensor(bool))<br/> **I** = tensor(int64)|
|||13|**T** = tensor(float)|
|||[7, 12]|**T** = tensor(float)|
|**Operator Domain:** *com.ms.internal.nhwc*||||
|Foo|*in* X:**T**|1+|**T** = tensor(float)|
## Operators implemented by DmlExecutionProvider
|**Operator Domain:** *ai.onnx*||||
|Bar|*in* X:**T**|1+|**T** = tensor(float)|"""
    kernels = [[7, 13, {"T": "float"}], [14, 14, {"T": "float seq(bool)", "I": "int64"}]]
    assert refresh_targets.cuda_data(cuda, "1.0") == {"version": "1.0", "ops": {"Foo": kernels}}
    trt = "TensorRT 3.2 supports opset 9 to opset 12.\n| Foo | Y | FP32, BOOL, | only on Mondays\n| Bar | N |"
    data = {"version": "3.2", "opsets": [9, 12], "restricted": ["Foo"], "ops": {"Foo": "bool float"}}
    assert refresh_targets.tensorrt_data(trt) == (data, {"Foo": "only on Mondays"})


@pytest.mark.parametrize("target", ["ort-cuda", "tensorrt"])
def test_the_data_is_as_the_script_writes_it(target):
    assert refresh_targets.as_text(table(target)) == (refresh_targets.DATA / f"{target}.json").read_text()


def test_what_a_converter_takes_is_no_error_for_its_target():
    """onnx's inference demands a signal of rank 3, which neither ONNX Runtime nor the converter does."""
    model = graph(
        "y = STFT(x, step, window)", "float[2, 40] x, float[20] window", "float[2, 5, 11, 2] y", held="int64 step = {5}"
    )
    assert found(model, "tensorflow") == [("invalid-node", "warning", "STFT#0")]
    assert found(model, "onnx") == [("invalid-node", "error", "STFT#0")]


def test_a_fault_of_names_hides_no_other_at_its_node():
    model = graph("[n] a = Neg(x)  [n] b = com.example.Odd(a)  [n] y = Conv(b, nowhere)", com_example=1)
    assert ("undefined-op", "error") in [(code, severity) for code, severity, _ in found(model, "ort-cpu")]
