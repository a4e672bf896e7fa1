import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry.lbann.from_onnx.registry import converters
from tests.lbann.from_onnx.cases import CASES, NOISE
from tests.lbann.from_onnx.rules import kind_of
from tests.lbann.from_onnx.support import EXPORTS, assert_close, check_conversion, model_of, run_onnx
from tests.lbann.models import normal

WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "LRN")


@pytest.mark.parametrize("name", CASES)
def test_computes_what_the_onnx_model_computes(name, tmp_path):
    model = CASES[name]()
    depends_on_device = any(node.op_type in WINDOWED for node in model.graph.node)
    for device in (None, "cpu", "gpu") if depends_on_device else (None,):
        check_conversion(model, tmp_path / "out", device)


@pytest.mark.parametrize("name", EXPORTS)
def test_converts_what_pytorch_exports(name, tmp_path):
    for device in (None, "gpu"):
        check_conversion(onnx.load(EXPORTS[name]), tmp_path / "out", device)


def test_every_op_has_a_case():
    used = {node.op_type for make in CASES.values() for node in make().graph.node}
    assert {name for _, name in converters()} - used == {body.partition("<")[0] for body in NOISE}
    assert len(converters()) >= 60


@pytest.mark.parametrize("body", NOISE)
def test_noise_keeps_its_distribution(body, tmp_path):
    mean, deviation = NOISE[body]
    onnxferry.to_lbann(model_of("[2,20000] x", f"a = {body}; y = Add(x, a)"), tmp_path)
    (drawn,) = run_onnx(onnxferry.from_lbann(tmp_path), [np.zeros((2, 20000), np.float32)])
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, deviation), abs=0.05 * deviation)


def test_an_even_window_of_neighbours_leans_as_the_standard_says(tmp_path):
    onnxferry.to_lbann(model_of("[N,3,2,2] x", "y = LRN<size=2, alpha=1.0, beta=1.0>(x)"), tmp_path, device="cpu")
    x = normal(2, 3, 2, 2)
    squares = np.pad(x**2, [(0, 0), (0, 1), (0, 0), (0, 0)])
    assert_close(run_onnx(onnxferry.from_lbann(tmp_path), [x]), [x / (1 + (squares[:, :-1] + squares[:, 1:]) / 2)])


def kinds(experiment):
    return [kind_of(layer) for layer in experiment.model.layer]


def test_a_plain_network_becomes_plain_layers(tmp_path):
    body = "a = Conv(x, k); b = Relu(a); c = Flatten(b); d = MatMul(c, w); e = Add(d, v); y = Softmax(e)"
    experiment = check_conversion(model_of("[N,1,4,4] x", body, k=(2, 1, 3, 3), w=(8, 3), v=(3,)), tmp_path)
    assert kinds(experiment) == ["input", "convolution", "relu", "fully_connected", "softmax", "identity"]
    assert [layer.name for layer in experiment.model.layer] == ["x", "conv0", "relu1", "matmul3", "softmax5", "y"]
    assert [weights.name for weights in experiment.model.weights] == ["k", "w", "v"]


def test_a_gpu_gets_its_own_grouped_convolution(tmp_path):
    assert kinds(check_conversion(CASES["conv depthwise"](), tmp_path, "gpu")).count("convolution") == 2


def test_tied_weights_stay_tied_but_equal_biases_do_not(tmp_path):
    model = model_of("[N,3] x", "a = Gemm<transB=1>(x, w, b); y = Gemm(a, w, b)", w=(3, 3), b=np.zeros(3))
    first, second = (layer.weights for layer in check_conversion(model, tmp_path).model.layer if layer.weights)
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_only_parameters_are_trained(tmp_path):
    body = "a = Mul(x, gain); b = Add(a, mask); c = Transpose<perm=[0,2,1]>(b); y = BatchNormalization(c, s, t, m, v)"
    statistics = {"s": (3,), "t": (3,), "m": (3,), "v": np.array([1.0, 2, 3])}
    model = model_of("[N,3,3] x", body, gain=(3,), mask=np.triu(np.full((3, 3), -9.0), 1), **statistics)
    weights = check_conversion(model, tmp_path).model.weights
    assert {each.name for each in weights if not each.optimizer.HasField("no_optimizer")} == {"gain", "s", "t"}


def test_a_table_of_positions_is_not_trained(tmp_path):
    model = model_of("[N,3,3] x", "a = Add(x, pe); y = Mul(a, gain)", pe=(3, 3), gain=(3,))
    weights = check_conversion(model, tmp_path).model.weights
    assert {each.name for each in weights if not each.optimizer.HasField("no_optimizer")} == {"gain"}


@pytest.mark.parametrize("kind", ["PARAMETER", "BUFFER"])
@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Sub(x, w)", (3,)),
        ("y = Mul(x, w)", ()),
        ("t = Transpose(w); y = Mul(x, t)", (3, 3)),
        ("y = MatMul(x, w)", (3, 2)),
        ("y = Conv(x, w)", (2, 3, 1)),
        ("k = Constant<value=float[3,1] {1, 2, 3}>(); a = MatMul(x, k); y = Add(a, w)", (1,)),
    ],
)
def test_what_is_trained_is_what_pytorchs_exporter_noted(body, shape, kind, tmp_path):
    model = model_of("[N,3,3] x", body, w=np.asarray(normal(*shape, 1)[..., 0]))
    model.ir_version = 10
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, shape))
    model.graph.value_info[-1].metadata_props.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value=kind)
    weights = check_conversion(model, tmp_path).model.weights
    trained = {each.name for each in weights if not each.optimizer.HasField("no_optimizer")}
    assert ("w" in trained) == (kind == "PARAMETER")


def test_a_batch_that_comes_second_is_found_by_its_name(tmp_path, caplog):
    model = model_of("[3,batch,4] x", "y = Softmax<axis=0>(x)")
    onnxferry.to_lbann(model, tmp_path)
    x = normal(3, 2, 4)
    (expected,) = run_onnx(model, [x])
    assert_close(run_onnx(onnxferry.from_lbann(tmp_path), [x.swapaxes(0, 1).copy()]), [expected.swapaxes(0, 1)])
    assert "'x' is [3, batch, 4]. In LBANN the batch comes first, then [3, 4]" in caplog.text


def test_dims_fix_a_dynamic_shape(tmp_path):
    check_conversion(model_of("[N,length,2] x", "y = Softmax<axis=1>(x)"), tmp_path, dims={"length": 5})


def test_one_of_several_inputs_may_be_an_output(tmp_path):
    model = model_of("[N,3] x; [N,3] z", "y = Add(x, z)")
    model.graph.output.append(model.graph.input[0])
    check_conversion(model, tmp_path)


def test_a_constant_is_folded_as_onnx_runtime_computes_it(tmp_path):
    """onnx's reference evaluator takes the statistics of this old BatchNormalization from its input."""
    body = "n = BatchNormalization(p, s, b, m, v); y = Add(x, n)"
    constants = {"p": (1, 3, 4, 4), "s": (3,), "b": (3,), "m": (3,), "v": [1.9, 1.4, 0.3]}
    check_conversion(model_of("[N,3,4,4] x", body, opset=11, **constants), tmp_path)


def test_no_fixed_size_is_taken_for_the_batch(tmp_path):
    experiment = check_conversion(model_of("[N,1000003] x", "y = Relu(x)"), tmp_path)
    assert "relu" in kinds(experiment)


@pytest.mark.parametrize("body", ["y = Add(x, c)", "y = Concat<axis=1>(x, c)", "y = Reshape(x, s)"])
def test_a_node_that_fits_one_batch_size_alone_is_refused(body, tmp_path):
    with pytest.raises(onnxferry.OnnxferryError, match="batch"):
        onnxferry.to_lbann(model_of("[N,4] x", body, c=(3, 4), s=[3, 4]), tmp_path / "out")
