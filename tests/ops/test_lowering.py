import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.analysis.walk import analyse
from onnxferry.graph import scopes
from onnxferry.io.loading import load_model
from onnxferry.ops import Attribute, Input, Op, Output
from onnxferry.ops.lowering import describe_refusals, lower_ops
from onnxferry.ops.registry import load_registry
from onnxferry.ops.samples import example_model
from tests.onnx_models import cases, normal, on_ort, parse

SCALE = Op(
    "acme",
    "Scale",
    doc="Scales.",
    inputs=[Input("X", "float")],
    outputs=[Output("Y", "float")],
    attributes=[Attribute("by", float, 2.0), Attribute("mode", str, "plain")],
    aliases=["other::Times"],
)


@SCALE.body
def scale(b, node, x):
    if node["mode"] not in ("plain", "mish"):
        node.refuse("mode", "it is not covered")
    return b.Mul(b.Mish(x) if node["mode"] == "mish" else x, node["by"])


EVERYWHERE = """
g (int64 n, float[3] x) => (float[3] y) {
    a = acme.Scale(x)
    b = local.Block <factor = 3.0> (a)
    y = Loop(n, , b) <body = step (int64 i, bool c, float[3] v) => (bool d, float[3] w) {
        d = Identity(c)
        u = other.Times <by = 0.5> (v)
        w = local.Block <factor = -1.0> (u)
    }>
}
<domain: "local", opset_import: ["": 17, "acme": 1]>
Block <factor> (p) => (q) { q = acme.Scale <by: float = @factor> (p) }
"""


def lowered(model, **options):
    own = load_model(model)
    if refused := lower_ops(own, load_registry(SCALE), early_ops=True, **options).refused:
        raise OnnxferryError(describe_refusals(own, refused))
    proto = ir.to_proto(own)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def domains(proto):
    return {node.domain for node in scopes.nodes(ir.from_proto(proto).graph)}


@pytest.mark.parametrize("as_functions", [False, True])
def test_ops_are_replaced_at_every_depth_and_in_functions(as_functions):
    proto = lowered(parse(EVERYWHERE, acme=1, other=1, local=1), as_functions=as_functions)
    assert domains(proto) == ({"", "acme", "other"} if as_functions else {""})
    (y,) = on_ort(proto, {"n": np.array(3), "x": np.float32([1, 2, 4])})
    assert y.tolist() == [-0.75, -1.5, -3]


@pytest.mark.parametrize(
    ("opset", "mode", "expected"), [(17, "plain", 17), (11, "plain", 11), (9, "plain", 11), (14, "mish", 18)]
)
def test_the_opset_rises_only_if_it_must(opset, mode, expected):
    proto = lowered(parse(f'g (float[3] x) => (float[3] y) {{ y = acme.Scale <mode = "{mode}"> (x) }}', opset, acme=1))
    assert [(item.domain, item.version) for item in proto.opset_import] == [("", expected)]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ('acme.Scale <mode = "odd"> (x)', "attribute mode='odd': it is not covered"),
        ("acme.Scale <bye = 1.0> (x)", "no attribute 'bye'.*Did you mean 'by'"),
        ("acme.Scale <by = 1> (x)", "of type INT, not FLOAT"),
        ("acme.Scale(x, x)", "has 2 inputs"),
    ],
)
def test_a_refused_form_names_the_node_and_the_attribute(node, cause):
    with pytest.raises(OnnxferryError, match=f"at culprit.*{cause}"):
        lowered(parse(f"g (float[3] x) => (float[3] y) {{ [culprit] y = {node} }}", acme=1))


def test_unknown_ops_are_reported_at_once_and_nothing_is_written(ferry, tmp_path):
    text = """g (bool c, float[3] x) => (float[3] y) {
        [first] a = acme.Foo(x)
        [choose] y = If(c) <then_branch = t () => (float[3] p) { [second] p = acme.Foo(a) },
                            else_branch = e () => (float[3] q) { [third] q = acme.Bar(a) }>
    }"""
    onnx.save(parse(text, acme=1), tmp_path / "model.onnx")
    outcome = ferry("adapt", tmp_path / "model.onnx", "--target", "onnx", "-o", tmp_path / "out.onnx")
    assert outcome.status == 1
    assert "acme::Foo (2 nodes, at first, choose/then_branch/second)" in outcome.err
    assert "acme::Bar (1 node, at choose/else_branch/third)" in outcome.err
    assert "onnxferry ops new" in outcome.err
    assert not (tmp_path / "out.onnx").exists()


def test_shape_inference_goes_on_past_an_op():
    model = load_model(parse("g (float[N, 3] x) => (y) { a = acme.Scale(x)  y = Transpose(a) }", acme=1))
    analyse(model, load_registry(SCALE))
    assert (model.graph.outputs[0].dtype, model.graph.outputs[0].shape) == (ir.DataType.FLOAT, [3, "N"])
    assert not onnx.defs.has("Scale", "acme")


def test_the_version_of_the_domain_picks_the_definition():
    newer = Op("acme", "Scale", version=3, doc="Negates.", inputs=SCALE.inputs, outputs=SCALE.outputs)
    newer.body(lambda b, node, x: b.Neg(x))
    x = normal(3)
    for version, expected in ((2, 2 * x), (3, -x), (4, -x)):
        model = parse("g (float[3] x) => (float[3] y) { y = acme.Scale(x) }", acme=version)
        np.testing.assert_array_equal(onnxferry.run(model, {"x": x}, ops=[SCALE, newer])["y"], expected)


@pytest.mark.parametrize("as_functions", [False, True])
@pytest.mark.parametrize("case", cases("custom"), ids=lambda case: case.name)
def test_recorded_models_keep_their_results_and_their_size(case, as_functions, tmp_path):
    out, facts = tmp_path / "out.onnx", json.loads((case / "case.json").read_text())
    onnxferry.save(onnxferry.adapt(case / "model.onnx", "onnx", as_functions=as_functions), out)
    proto, expected = onnx.load(out), np.load(case / "expected.npz")
    assert as_functions or domains(proto) == {""}
    weights = [sum(t.ByteSize() for t in model.graph.initializer) for model in (proto, onnx.load(case / "model.onnx"))]
    assert weights[0] < 1.2 * weights[1] + 2000
    for output, got in zip(proto.graph.output, on_ort(out, dict(np.load(case / "inputs.npz"))), strict=True):
        np.testing.assert_allclose(got, expected[output.name], facts.get("rtol", 1e-4), facts.get("atol", 1e-5))


@pytest.mark.parametrize("after", ["Relu", "com.microsoft.Gelu"])
def test_a_layer_norm_from_before_opset_17_becomes_the_standard_one(after):
    text = f"""g (float[2, 3] x, float[3] s) => (float[2, 3] y) {{
        n = LayerNormalization <epsilon = 0.1> (x, s, s)  a = {after}(n)  y = Softmax(a)
    }}"""
    model, feeds = parse(text, 12, com_microsoft=1), {"x": normal(2, 3), "s": normal(3, seed=1)}
    (expected,) = on_ort(model, feeds)
    np.testing.assert_allclose(on_ort(lowered(model), feeds)[0], expected, 1e-5)
    for runtime in ("ort", "reference"):
        np.testing.assert_allclose(onnxferry.run(model, feeds, runtime=runtime)["y"], expected, 1e-5)


def test_the_ir_version_catches_up_with_the_opset():
    text = """g (float[2] x) => (float[2] y) <float s = {0.5}> {
        w = com.microsoft.DequantizeLinear(q, s)  y = Mul(x, w)
    }"""
    model = parse(text, 21, com_microsoft=1)
    model.graph.initializer.append(onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [2], [-6, 4]))
    model.ir_version = 7
    assert on_ort(lowered(model), {"x": np.float32([1, 2])})[0].tolist() == [-3, 4]


@pytest.mark.parametrize("opset", [11, 12])
@pytest.mark.parametrize("op", [op for op in load_registry() if op.body_function], ids=str)
def test_bodies_keep_their_results_in_models_of_old_opsets(op, opset):
    for example in op.examples:
        results = []
        for version in (opset, 13):
            model, feeds = example_model(op, example, version)
            results.append(on_ort(lowered(model), feeds))
        for got, expected in zip(*results, strict=True):
            np.testing.assert_array_equal(got, expected)


def test_a_wrongly_declared_constant_does_not_stand_in_the_way():
    text = """g (float[4] x) => (float[2, 2] y) <int64 shape> {
        shape = Constant <value = int64[2] {2, 2}> ()  r = Reshape(x, shape)  y = acme.Scale(r)
    }"""
    assert on_ort(lowered(parse(text, acme=1)), {"x": np.float32([1, 2, 3, 4])})[0].tolist() == [[2, 4], [6, 8]]


def test_a_cast_that_does_not_suit_its_old_opset_is_refused():
    model = parse("g (int64[3] x) => (float[3] y) { a = Cast <to = 1> (x)  y = acme.Scale(a) }", 5, acme=1)
    with pytest.raises(OnnxferryError, match="is of type INT, not STRING"):
        lowered(model)


def test_the_nodes_after_a_refused_one_are_not_blamed():
    text = "g (float[3] x) => (float[3] y) { a = acme.Scale <bye = 1.0> (x)  y = com.microsoft.Gelu(a) }"
    with pytest.raises(OnnxferryError, match="at 1 node:\n  acme::Scale"):
        lowered(parse(text, acme=1, com_microsoft=1))


def test_the_library_is_not_imported_for_a_model_without_custom_ops():
    program = """if True:
        import sys, onnx, onnxferry
        text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
        onnxferry.adapt(onnx.parser.parse_model(text), "onnx", compare=False)
        print([name for name in sys.modules if name.startswith("onnxferry.ops.builtin.transformer")])
    """
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_body_may_give_attributes_as_python_numbers_and_numpy_types():
    half = Op("acme", "Half", doc="Halves.", inputs=[Input("X", "float")], outputs=[Output("Y", "float")])

    @half.body
    def body(b, node, x):
        ones = b.ConstantOfShape(b.Shape(x), value=[1.0])
        same = b.BitCast(b.BitCast(x, to=np.int32), to=np.float32)
        return b.Mul(b.Mul(same, ones), b.Constant(value=0.5))

    model = onnx.parser.parse_model("""<ir_version: 13, opset_import: ["": 26, "acme": 1]>
    g (float[2] x) => (float[2] y) { y = acme.Half(x) }""")
    assert onnxferry.run(model, {"x": [3.0, -1.0]}, ops=[half])["y"].tolist() == [1.5, -0.5]
