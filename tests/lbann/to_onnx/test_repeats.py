"""Shape inference skips layers that repeat an earlier one. It must still catch a fault of any converter."""

from dataclasses import replace

import onnx
import pytest

from onnxferry.lbann.to_onnx import repeats
from onnxferry.lbann.to_onnx.layers import CONVERTERS
from tests.lbann.models import layer, operator, sample_input, write_model


@pytest.fixture
def convert(ferry, tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "MANY_REPEATS", 1)
    bodies = [operator("Sigmoid"), operator("Cos")] * 3
    bodies += ['reshape { dims: "2 3" }', *[operator("Cos")] * 2, *[f"datatype: FP16 {operator('Cos')}"] * 3]
    names = ["x", *(f"l{index}" for index in range(len(bodies)))]
    path = write_model(tmp_path, sample_input(), *map(layer, names[1:], names, bodies))
    return lambda: ferry("from-lbann", path, "--input", "x=6", "-o", tmp_path / "out.onnx")


def test_the_whole_passes_though_fewer_nodes_were_inferred(convert, tmp_path, monkeypatch):
    check, sizes = onnx.checker.check_model, {}

    def counting(proto, full_check):
        sizes[full_check] = len(proto.graph.node)
        check(proto, full_check)

    monkeypatch.setattr(onnx.checker, "check_model", counting)
    assert convert().status == 0
    assert sizes[True] < sizes[False] == len(onnx.load(tmp_path / "out.onnx").graph.node)
    check(tmp_path / "out.onnx", full_check=True)


@pytest.mark.parametrize(
    "goes_wrong",
    [
        lambda c, x: c.dims(x) == (6,),
        lambda c, x: c.dims(x) == (2, 3) and c.dtype.name == "FLOAT",
        lambda c, x: c.dtype.name == "FLOAT16" and c.layer.name != "l9",
    ],
    ids=["first", "other shape", "other operand type"],
)
def test_a_fault_in_one_form_is_caught(goes_wrong, convert, monkeypatch):
    def faulty(c, params, x):
        return c.Concat(x, x, axis=1) if goes_wrong(c, x) else c.Cos(x)

    monkeypatch.setitem(CONVERTERS, "cos", replace(CONVERTERS["cos"], convert=faulty))
    assert "fails onnx's full check" in convert().err
