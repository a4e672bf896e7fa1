"""Every command reads alike which values a node hands to its body."""

import numpy as np
import onnx
import pytest

import onnxferry
from tests.onnx_models import parse


@pytest.mark.parametrize("runtime", ["ort", "reference", "torch", "tensorflow"])
def test_an_old_body_may_list_its_weights_as_inputs(runtime):
    model = onnx.parser.parse_model("""<ir_version: 3, opset_import: ["": 9]>
    g (float[1] x, int64 n) => (float[1] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[1] s, float[1] w) => (bool d, float[1] t)
        <float[1] w = {2}> { d = Identity(c)  t = Mul(s, w) }>
    }""")
    onnx.checker.check_model(model, full_check=True)
    assert onnxferry.check(model, "onnx")
    assert onnxferry.run(model, {"x": [1.0], "n": 3}, runtime=runtime)["y"].tolist() == [8.0]


@pytest.mark.parametrize("setting", ["scan_input_directions = [1]", "scan_output_directions = [2]"])
def test_the_settings_of_a_scan_must_fit_its_values(setting):
    model = parse(f"""g (float[3] a, float[3] b) => (float[3] y) {{
        y = Scan(a, b) <num_scan_inputs = 2, {setting}, body = s (float p, float q) => (float r) {{ r = Add(p, q) }}>
    }}""")
    assert "loop-mismatch" in [finding.code for finding in onnxferry.check(model, "onnx").findings]
    for runtime in ("reference", "torch", "tensorflow"):
        with pytest.raises(onnxferry.OnnxferryError, match="directions do not fit"):
            onnxferry.run(model, dict.fromkeys("ab", np.ones(3, np.float32)), runtime=runtime)


def test_a_loop_may_leave_its_last_output_unnamed():
    model = parse("""g (float[1] x, int64 n) => (float[1] y) {
        y, z = Loop(n, "", x) <body = b (int64 i, bool c, float[1] s) => (bool d, float[1] t, float[1] u) {
            d = Identity(c)  t = Add(s, s)  u = Neg(s)
        }>
    }""")
    model.graph.node[0].output[1] = ""
    onnx.checker.check_model(model, full_check=True)
    assert onnxferry.run(model, {"x": [1.0], "n": 3}, runtime="reference")["y"].tolist() == [8.0]
