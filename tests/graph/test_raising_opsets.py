"""ONNX Runtime still runs the old opsets, so it is the judge of each upgrade."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxferry import OnnxferryError
from onnxferry.io.loading import load_model
from onnxferry.opsets.raising import raise_opset
from tests.onnx_models import normal, on_ort, parse

FEEDS = {"x": 3 * normal(2, 4, 5, 6)}


def model_of(nodes, opset):
    return parse(f"g (float[2, 4, 5, 6] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}", opset)


def constant(name, *values, kind="float"):
    return f"{name} = Constant <value = {kind}[{len(values)}] {{{', '.join(map(str, values))}}}> () "


@pytest.mark.parametrize("target", [13, 18, 23])
@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)"),
        (7, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]> (x)'),
        (9, constant("s", 1, 1, 3, 1.4) + "y = Upsample(x, s)"),
        (10, constant("s", 1, 1, 1.7, 2.5) + "y = Resize(x, s)"),
        (10, constant("s", 1, 1, 0.6, 0.7) + "y = Resize(x, s)"),
        (10, constant("s", 1, 1, 0.6, 1.7) + 'y = Resize <mode = "linear"> (x, s)'),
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
    model = load_model(old)
    assert raise_opset(model, target)
    new = ir.to_proto(model)
    onnx.checker.check_model(new, full_check=True)
    np.testing.assert_allclose(on_ort(new, FEEDS)[0], on_ort(old, FEEDS)[0], rtol=1e-6, atol=1e-6)


def test_group_normalization_spreads_its_scales():
    nodes = constant("s", 2, 3) + constant("b", 1, -1) + "y = GroupNormalization <num_groups = 2> (x, s, b)"
    model = load_model(model_of(nodes, 18))
    raise_opset(model, 21)
    groups = FEEDS["x"].reshape(2, 2, -1)
    scaled = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = scaled * [[2], [3]] + [[1], [-1]]
    np.testing.assert_allclose(on_ort(ir.to_proto(model), FEEDS)[0].reshape(2, 2, -1), expected, atol=1e-4)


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
    model = load_model(old)
    raise_opset(model, 18)
    for condition in (True, False):
        feeds = {"c": np.array(condition), **FEEDS}
        np.testing.assert_allclose(on_ort(ir.to_proto(model), feeds)[0], on_ort(old, feeds)[0], rtol=1e-6)


def test_a_node_with_no_equal_is_refused():
    model = load_model(model_of(constant("s", 1, 1, 0.6, 2) + "[mixed] y = Resize(x, s)", 10))
    with pytest.raises(OnnxferryError, match=r"Resize \(1 node, at mixed\): .* nearest resizing needs"):
        raise_opset(model, 13)
