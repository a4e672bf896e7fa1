"""The targets that need a GPU or a converter. No GPU is at hand, so their runtimes are mocks."""

from unittest.mock import Mock

import onnxruntime
import pytest

import onnxferry
from onnxferry.ops import ort_kernels
from onnxferry.ops.tables import table
from onnxferry.runtime import isolation
from onnxferry.targets import ort_cuda
from tests.checks.support import adapted, found, graph, op_types, with_weights
from tests.onnx_models import normal
from tools import refresh_targets


def test_cuda_has_kernels_that_the_cpu_lacks():
    model = with_weights(
        graph("[n] y = Conv(x, w)", "double[1, 1, 4, 4] x", "double[1, 1, 3, 3] y"), w=normal(1, 1, 2, 2).astype("f8")
    )
    report = onnxferry.check(model, ["ort-cpu", "ort-cuda"])
    assert [verdict.takes for verdict in report.verdicts] == [False, True]
    assert "not run on a GPU" in report.verdicts[1].basis
    assert found(graph("[n] y = Where(x, x, x)", "bool[2] x", "bool[2] y"), "ort-cuda") == [("no-kernel", "error", "n")]


def test_an_installed_cuda_provider_is_asked(monkeypatch, request):
    asked, real = [], isolation.call

    def call(function, *arguments):
        asked.extend(each for each in arguments if str(each).endswith("ExecutionProvider"))
        return real(function, *("CPUExecutionProvider" if each == ort_cuda.CUDA else each for each in arguments))

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [ort_cuda.CUDA])
    monkeypatch.setattr(isolation, "call", call)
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


def test_the_refresh_script_joins_the_kernels_of_the_cuda_provider():
    def kernel(versions, kind, provider=ort_cuda.CUDA, domain=""):
        types = {"T": [kind]}
        return Mock(provider=provider, domain=domain, op_name="Foo", version_range=versions, type_constraints=types)

    kernels = [
        *(kernel(versions, f"tensor({name})") for versions in [(7, 12), (13, 13)] for name in ("float", "int8")),
        kernel((14, 2**31 - 1), "seq(tensor(bool))"),
        kernel((1, 6), "tensor(float)", provider="CPUExecutionProvider"),
        kernel((1, 6), "tensor(float)", domain="com.ms.internal.nhwc"),
    ]
    joined = [[7, 13, {"T": "float int8"}], [14, 14, {"T": "seq(bool)"}]]
    assert refresh_targets.ort_data(kernels, ort_cuda.CUDA, "1.0") == {"version": "1.0", "ops": {"Foo": joined}}


def test_a_gpu_wheel_that_crashes_when_it_lists_its_kernels_is_not_asked(monkeypatch, tmp_path, request):
    (tmp_path / "onnxruntime.py").write_text("import os; os._exit(139)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [ort_cuda.CUDA])
    monkeypatch.delattr(onnxruntime.capi._pybind_state, "get_all_opkernel_def")
    for cached in ort_kernels.lists_kernels, ort_kernels.installed_kernels:
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    (kernel,) = ort_kernels.installed_kernels(ort_kernels.CPU).of("", "Conv", 17)
    assert kernel.types == {"T": {"tensor(float)"}}


def test_a_cuda_kernel_without_type_constraints_is_no_fallback():
    model = graph("y = NonMaxSuppression(b, s)", "float[1, 4, 4] b, float[1, 1, 4] s", "int64[?, 3] y")
    assert found(model, "ort-cuda") == []


@pytest.mark.parametrize("target", ["ort-cpu", "ort-cuda", "tensorrt"])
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
