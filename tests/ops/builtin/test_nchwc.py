"""The NCHWc ops: against ONNX Runtime in this machine's block size, and against plain models in both."""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnxferry
from onnxferry.errors import UnsupportedError, UsageError
from onnxferry.graph import nchwc
from onnxferry.ops.builtin.nchwc import layers
from onnxferry.ops.definition import FormError
from onnxferry.ops.ort_kernels import own_block_size
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, lowered, on_ort, run_native, run_numpy

on_this_machine = pytest.mark.skipif(own_block_size() is None, reason="ONNX Runtime has no NCHWc ops here")


@on_this_machine
@pytest.mark.parametrize("seed", range(15))
def test_against_onnx_runtime(seed, monkeypatch):
    draw, block = Draw(seed), own_block_size()
    # A node alone does not tell its block size.
    monkeypatch.setattr(layers, "block_size", lambda node: block)

    def agree(op, inputs, attributes, **form):
        return check(op, inputs, attributes, atol=1e-4, **draw.form(), **form)

    def images(channels):
        return draw.floats(draw.size(1, 2), channels, draw.size(5, 8), draw.size(5, 8))

    x, last = images(4 * draw.size(1, 9)), draw.one_of(0, 1)
    (y,) = agree(layers.REORDER_INPUT, [np.moveaxis(x, 1, 3).copy() if last else x], {"channels_last": last})
    agree(layers.REORDER_OUTPUT, [y], {"channels": x.shape[1], "channels_last": draw.one_of(0, 1)})

    window = {"kernel_shape": draw.ints(2, 3, 2), "strides": draw.maybe(draw.ints(1, 2, 2))}
    spread = {"pads": draw.ints(0, 1, 4), "dilations": draw.maybe(draw.ints(1, 2, 2))}
    window |= draw.one_of(spread, spread, {"auto_pad": draw.one_of("VALID", "SAME_UPPER", "SAME_LOWER")})
    ceil = draw.one_of(0, 1) if "pads" in window else 0
    agree(layers.POOLS[0], [y], window | {"ceil_mode": ceil})
    agree(layers.POOLS[1], [y], window | {"ceil_mode": ceil, "count_include_pad": draw.one_of(0, 1 - ceil)})
    agree(draw.one_of(*layers.GLOBAL_POOLS), [y], {})
    linear = {
        "mode": "linear",
        "coordinate_transformation_mode": draw.one_of("asymmetric", "align_corners", "half_pixel"),
    }
    agree(layers.UPSAMPLE, [y], {"scales": [1, 1, *draw.ints(1, 3, 2)], **draw.one_of({}, linear, linear)})

    groups, depth = [(1, 3), (1, block), (1, 2 * block), (2, block), (2 * block, 1)][seed % 5]
    inputs = [images(groups * depth), draw.floats(2 * block, depth, *window["kernel_shape"])]
    attributes = window | {"group": groups}
    (y,) = agree(layers.CONV, inputs, attributes, constants=["W"])
    name, parameters = draw.one_of(("Relu", None), ("Clip", [0, 6]), ("HardSigmoid", [0.2, 0.5]), ("Tanh", None))
    inputs += [draw.maybe(draw.floats(2 * block)), draw.floats(*y.shape)]
    agree(layers.CONV, inputs, attributes | {"activation": name, "activation_params": parameters}, constants=["W"])


@on_this_machine
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", layers.POOLS, ids=str)
def test_a_stride_far_beyond_the_kernel(op, mode, monkeypatch):
    monkeypatch.setattr(layers, "block_size", lambda node: own_block_size())
    x = Draw(0).floats(1, own_block_size(), 12, 11)
    form = op, [x], {"kernel_shape": [2, 2], "strides": [6, 6], "auto_pad": mode}
    # ONNX Runtime's standard pools, of which the body is made, fail on this form.
    np.testing.assert_allclose(run_numpy(*form)[0], run_native(*form)[0], atol=1e-6)


def test_an_average_that_the_standard_cannot_give_is_refused():
    op, attributes = layers.POOLS[1], {"kernel_shape": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    with pytest.raises(FormError, match="ceil_mode"):
        lowered(op, op.examples[0].inputs, attributes)


def model_of(nodes, weights, channels):
    """From x to y."""
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", channels, 4, 4])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * 4)
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(w, name) for name, w in weights.items()])
    imports = [helper.make_opsetid("", 17), helper.make_opsetid(nchwc.NCHWC, 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=8)


def convolution(channels, filters, block):
    """A pointwise Conv as a machine with this block size saves it, an input, and the right output."""
    draw = Draw(0)
    x, w = draw.floats(2, channels, 4, 4), draw.floats(filters, channels)
    depth = channels if channels < block else channels + -channels % block
    stored = np.zeros((filters + -filters % block, depth, 1, 1), np.float32)
    for (row, column), weight in np.ndenumerate(w):
        stored.flat[(row // block * depth + column) * block + row % block] = weight
    steps = [
        ("Conv", ["x" if channels < block else "a", "w"], "b", {}),
        ("ReorderOutput", ["b"], "y", {"channels": filters}),
    ]
    steps = [("ReorderInput", ["x"], "a", {})] * (channels >= block) + steps
    nodes = [helper.make_node(op, inputs, [output], domain=nchwc.NCHWC, **more) for op, inputs, output, more in steps]
    return model_of(nodes, {"w": stored}, channels), x, np.einsum("oi,nihw->nohw", w, x)


def result_of(model, x):
    assert {node.domain for node in model.graph} == {""}
    return on_ort(model, {"x": x})[0]


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize(("channels", "filters"), [(3, 8), (8, 16), (3, 28), (24, 32), (28, 32)])
def test_the_file_tells_the_block_size(channels, filters, block):
    model, x, expected = convolution(channels, filters, block)
    np.testing.assert_allclose(result_of(onnxferry.adapt(model, "onnx", compare=False), x), expected, atol=1e-5)


@pytest.mark.parametrize("block", [8, 16])
def test_a_file_that_does_not_tell_is_refused_until_the_user_does(block):
    model, x, expected = convolution(32, 32, block)
    with pytest.raises(UnsupportedError, match="--nchwc-block"):
        onnxferry.adapt(model, "onnx", compare=False)
    adapted = onnxferry.adapt(model, "onnx", nchwc_block=block, compare=False)
    np.testing.assert_allclose(result_of(adapted, x), expected, atol=1e-5)
    with pytest.raises(UsageError, match="do not fit"):
        onnxferry.adapt(convolution(3, 8, block)[0], "onnx", nchwc_block=24 - block)


def test_a_file_that_does_not_tell_is_not_run_on_a_guess():
    model, x, _ = convolution(32, 32, 8)
    for command in (onnxferry.run, onnxferry.trace, onnxferry.view, functools.partial(onnxferry.extract, end="y")):
        with pytest.raises(UnsupportedError, match="--nchwc-block"):
            command(model, inputs={"x": x})


@on_this_machine
def test_a_file_from_another_processor_is_not_left_to_onnx_runtime():
    model, x, expected = convolution(3, 28, 24 - own_block_size())
    np.testing.assert_allclose(onnxferry.run(model, inputs={"x": x})["y"], expected, atol=1e-5)
    np.testing.assert_allclose(onnxferry.trace(model, {"x": x}).outputs["y"], expected, atol=1e-5)
    adapted = onnxferry.adapt(model, "ort-cpu", compare=False)
    np.testing.assert_allclose(result_of(adapted, x), expected, atol=1e-5)


@on_this_machine
def test_what_onnx_runtime_saves_comes_back_without_reordering(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]> g () => () {
        a = Conv <pads = [1, 1, 1, 1]> (x, w0)
        s = Sigmoid(a)
        b = Mul(a, s)
        p = GlobalAveragePool(b)
        c = Add(b, p)
        d = Concat <axis = 1> (c, a)
        y = Conv(d, w1)
    }"""
    draw = Draw(0)
    weights = {"w0": draw.floats(16, 3, 3, 3), "w1": draw.floats(12, 32, 1, 1)}
    model, x = model_of(onnx.parser.parse_model(text).graph.node, weights, 3), draw.floats(2, 3, 4, 4)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    adapted = onnxferry.adapt(tmp_path / "saved.onnx", "onnx", compare=False)
    assert any("nchwc::Conv" in change for change in adapted.changes)
    assert "Transpose" not in {node.op_type for node in adapted.graph}
    np.testing.assert_allclose(result_of(adapted, x), on_ort(ir.from_proto(model), {"x": x})[0], atol=1e-3)


@pytest.mark.parametrize("line", ["c = Softmax <axis = 1> (b)", "c = Add(b, k)", "c = Concat <axis = 2> (b, b)"])
def test_a_node_that_sees_the_layout_gets_the_blocked_order(line):
    model, x, plain = convolution(3, 8, 8)
    (node,) = onnx.parser.parse_graph(f"g () => () {{ {line} }}").node
    model.graph.node.insert(1, node)
    model.graph.node[2].input[0] = "c"
    k = np.float32([1, 2, 3, 4])
    model.graph.initializer.append(numpy_helper.from_array(k, "k"))
    b = np.moveaxis(plain, 1, 3).reshape(plain.shape)
    c = {"Softmax": np.exp(b) / np.exp(b).sum(1, keepdims=True), "Add": b + k, "Concat": np.tile(b, (2, 1))}[
        node.op_type
    ]
    expected = np.moveaxis(c.reshape(2, -1, 4, 8), 3, 1)
    np.testing.assert_allclose(result_of(onnxferry.adapt(model, "onnx", compare=False), x), expected, atol=1e-5)
