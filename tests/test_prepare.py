"""The front end, and the origins that it and `adapt`'s rewrites keep."""

import numpy as np
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry.graph import scopes
from onnxferry.graph.origins import origin_of
from onnxferry.graph.schemas import is_standard
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.prepare import prepare
from tests.onnx_models import cases, normal, on_ort, parse

CALLED_TWICE = """
g (float[2, 3, 4] x) => (float[2, 3, 4] y) { [one] a = local.F(x)  [two] y = local.F(a) }
<domain: "local", opset_import: ["": 11, "com.microsoft": 1]>
F (p) => (q) { [soft] s = Softmax(p)  [fused] g = com.microsoft.Gelu(s)  [plain] q = Neg(g) }
"""


def origins(prepared):
    return {str(prepared.origin(node)) for node in prepared.model.graph}


def test_origins_survive_inlining_raising_and_lowering():
    model = load_model(parse(CALLED_TWICE, 11, local=1, com_microsoft=1))
    before = ir.to_proto(model)
    prepared = prepare(model, load_registry(), least_opset=18)
    inner = ["soft", "fused", "plain"]
    assert origins(prepared) == {f"{call} > local::F/{n}" for call in ("one", "two") for n in inner}
    assert ir.to_proto(model) == before
    feeds = {"x": normal(2, 3, 4)}
    np.testing.assert_allclose(on_ort(ir.to_proto(prepared.model), feeds)[0], on_ort(before, feeds)[0], atol=1e-6)


def test_a_standard_op_that_is_not_accepted_is_expanded():
    model = load_model(parse("g (float[3] x) => (float[3] y) { [mish] a = Mish(x)  [sine] y = Sin(a) }", 22))
    prepared = prepare(model, load_registry(), accepts=lambda n: is_standard(n) and n.op_type not in ("Mish", "Sin"))
    assert [node.op_type for node in prepared.model.graph] == ["Softplus", "Tanh", "Mul", "Sin"]
    assert origins(prepared) == {"mish", "sine"}


def test_a_function_of_another_opset_keeps_its_meaning():
    text = """g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = local.F(x) }
    <domain: "local", opset_import: ["": 11]> F (p) => (q) { q = Softmax <axis = 1> (p) }"""
    x = normal(2, 3, 4)
    (y,) = on_ort(ir.to_proto(prepare(load_model(parse(text, 17, local=1)), load_registry()).model), {"x": x})
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), rtol=1e-5)


def test_refusals_are_grouped_by_op_and_cause_and_names_stay_text(tmp_path):
    model = parse("g (float[3] x) => (float[3] y) { [a] t = my.Odd(x)  [b] y = my.Odd(t) }", my=1)
    for node in model.graph.node:
        node.op_type = "Odd\n\x1b[2Jerror"
    with pytest.raises(onnxferry.OnnxferryError) as refusal:
        onnxferry.run(model, runtime="reference")
    _, line = str(refusal.value).splitlines()
    assert line.isprintable()
    assert "error (2 nodes, at a, b): the op has no definition." in line


@pytest.mark.parametrize("case", cases("sequence", "faulty"), ids=lambda case: case.name)
@pytest.mark.parametrize("target", ["tensorrt", "ort-cpu"])
def test_every_node_that_adapt_makes_has_an_origin(case, target, monkeypatch):
    monkeypatch.setattr("onnxferry.api.adapt.forget_origins", lambda model: None)
    try:
        adapted = onnxferry.adapt(case / "model.onnx", target, compare=False)
    except (onnxferry.UnsupportedError, onnxferry.InputError):
        pytest.skip("the target is out of reach")
    assert [node.name for node in scopes.nodes(adapted) if origin_of(node) is None] == []
