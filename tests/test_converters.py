"""What all converters out of ONNX must refuse alike. Those to PyTorch and LBANN need no framework for that."""

import pytest

import onnxferry
from tests.checks.support import graph

BACKWARDS = "int64[1] first = {-1}, int64[1] last = {9223372036854775807}, int64[1] axis = {1}"
#: By the words of the refusal: the node, its input and its constants.
REFUSED = {
    "alpha 0.5 is no int32": ("Gemm<alpha = 0.5>(x, w)", "int32[1, 2]", "int32[2, 1] w = {1, 3}"),
    "beta -1 is no uint32": ("Gemm<beta = -1.0>(x, w, x)", "uint32[1, 1]", "uint32[1, 1] w = {1}"),
    "alpha inf is no int64": ("Gemm<alpha = inf>(x, w)", "int64[1, 2]", "int64[2, 1] w = {1, 3}"),
    "interpolated integers": ('Resize<mode = "linear">(x, , s)', "int32[1, 4]", "float[2] s = {1, 2}"),
    "goes backwards to the largest": ("Slice(x, first, last, axis, first)", "float[1, 5]", BACKWARDS),
    "approximate is 'fast'": ('Gelu<approximate = "fast">(x)', "float[1, 5]", ""),
    "mode is 'crd'": ('DepthToSpace<blocksize = 2, mode = "crd">(x)', "float[1, 8, 1, 1]", ""),
    "auto_pad is 'SAME'": ('MaxPool<kernel_shape = [1], auto_pad = "SAME">(x)', "float[1, 1, 5]", ""),
    "VALID with ceil_mode": (
        'MaxPool<kernel_shape = [2], strides = [2], auto_pad = "VALID", ceil_mode = 1>(x)',
        "float[1, 1, 5]",
        "",
    ),
}


def assert_refused(cause, target):
    node, given, held = REFUSED[cause]
    report = onnxferry.check(graph(f"y = {node}", f"{given} x", "y", held, opset=20), target)
    assert any(cause in finding.message for finding in report.findings), report.findings


@pytest.mark.parametrize("target", ["torch", "lbann"])
@pytest.mark.parametrize("cause", REFUSED)
def test_a_node_without_one_meaning_is_refused(cause, target):
    assert_refused(cause, target)


@pytest.mark.parametrize("target", ["torch", "lbann"])
@pytest.mark.parametrize(
    "node", ['MaxPool<kernel_shape = [2, 2], auto_pad = "">(x)', 'Resize<mode = "linear", nearest_mode = "">(x, , s)']
)
def test_a_setting_that_an_exporter_left_empty_is_taken(node, target):
    model = graph(f"y = {node}", "float[1, 1, 4, 4] x", "y", "float[4] s = {1, 1, 2, 2}", opset=20)
    report = onnxferry.check(model, target)
    assert report, report.findings
