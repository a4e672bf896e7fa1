"""`to-lbann`, `to-torch` and `to-tf` train the same constants."""

import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry.tensorflow.library import tf
from tests.lbann.from_onnx.rules import parse
from tests.lbann.from_onnx.support import model_of
from tests.torch.support import written


def in_lbann(model, folder):
    onnxferry.to_lbann(model, folder, compare=False)
    return sum(not each.optimizer.HasField("no_optimizer") for each in parse(folder).model.weights)


def in_torch(model, folder):
    return sum(each.requires_grad for each in written(model, folder)[0].parameters())


def in_tensorflow(model, folder):
    onnxferry.to_tensorflow(model, folder, compare=False)
    return len(tf.saved_model.load(str(folder)).trainable_variables)


def chain(op, shape, names, as_nodes):
    """One node of the op for each name, which is that of its second operand."""
    values = ["x", *(f"h{place}" for place in range(1, len(names))), "y"]
    body = "; ".join(f"{values[place + 1]} = {op}({values[place]}, w{place})" for place in range(len(names)))
    model = model_of("[N,3,3] x", body, **{f"w{place}": shape or place + 2.0 for place in range(len(names))})
    for node, tensor, name in zip(model.graph.node, model.graph.initializer, names, strict=True):
        node.input[1] = tensor.name = name
    while as_nodes and model.graph.initializer:
        tensor = model.graph.initializer.pop()
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    return model


KERNELS = """mask_fcn1.w_0 mask_decoder.0.weight_v mask_net.fc.weight_orig freq_encoder.weight_ih_l0 cache.0.proj
    val_head.fc.weight"""
UNDOTTED_KERNELS = """model/mask_head/conv2d/Conv2D/ReadVariableOp:0 model/val_head/dense/MatMul/ReadVariableOp:0
    mask_fcn1_w mask_fcn2_w_0 p_freq_encoder_weight_hh_l0"""
TABLES = (
    "fc.mask fc.weight_mask rnn.weight_hh_l0_mask stft.forward_basis head.anchors.0 rotary.freqs_w model/mask/read:0"
)
FIXED_SCALARS = "norm.eps attn.sqrt_d model.layer.Mul.y pool.p attn.masked_bias fc.weight_scale"


@pytest.mark.parametrize("count_trained", [in_lbann, in_torch, in_tensorflow])
@pytest.mark.parametrize(
    ("op", "shape", "names", "as_nodes", "is_trained"),
    [
        pytest.param("Conv", (3, 3, 1), f"{KERNELS} {UNDOTTED_KERNELS}", False, True, id="kernels"),
        pytest.param("MatMul", (3, 3), f"{KERNELS} {UNDOTTED_KERNELS}", False, True, id="matrices"),
        pytest.param("MatMul", (3, 3), TABLES, False, False, id="tables"),
        pytest.param("Add", (), FIXED_SCALARS, False, False, id="fixed scalars"),
        pytest.param("Pow", (), "pool.p", False, False, id="exponent"),
        pytest.param("Mul", (), "attn.gamma logit_scale gate.w_0", False, True, id="learned scalars"),
        pytest.param("Mul", (3,), "norm.weight mask_net.norm.weight", True, True, id="parameters in nodes"),
        pytest.param("MatMul", (3, 3), TABLES, True, False, id="tables in nodes"),
        pytest.param("Mul", (3,), "/norm/Constant_output_0 val_3 offsets", True, False, id="plain nodes"),
    ],
)
def test_names_tell_what_is_trained(op, shape, names, as_nodes, is_trained, count_trained, tmp_path):
    names = names.split()
    assert count_trained(chain(op, shape, names, as_nodes), tmp_path / "out") == len(names) * is_trained


@pytest.mark.parametrize("count_trained", [in_lbann, in_torch, in_tensorflow])
@pytest.mark.parametrize(
    ("body", "trained"),
    [("a = MatMul(x, w); y = Add(a, k)", 1), ("a = Mul(k, w); y = Mul(x, a)", 1), ("a = Neg(k); y = Mul(x, a)", 0)],
)
def test_a_plain_constant_node_is_no_bias_and_freezes_no_weight(body, trained, count_trained, tmp_path):
    model = model_of("[N,3,3] x", f"k = Constant<value=float[3] {{1, 2, 3}}>(); {body}", w=(3, 3))
    assert count_trained(model, tmp_path / "out") == trained


@pytest.mark.parametrize("count_trained", [in_lbann, in_torch, in_tensorflow])
@pytest.mark.parametrize(
    ("body", "constants", "trained"),
    [
        ("y = MatMul(x, val_1)", {"val_1": (3, 3)}, 1),
        ("t = Transpose(val_1); y = MatMul(x, t)", {"val_1": (3, 3)}, 1),
        ("t = Transpose(basis); y = MatMul(x, t)", {"basis": (3, 3)}, 0),
        ("t = Neg(basis); y = MatMul(x, t)", {"basis": (3, 3)}, 0),
        ("m = MatMul(x, val_1); y = Add(m, val_2)", {"val_1": (3, 3), "val_2": (3,)}, 2),
        ("m = MatMul(x, x); y = Add(m, val_1)", {"val_1": (3,)}, 0),
        ("y = Conv(x, val_1, val_2)", {"val_1": (3, 3, 1), "val_2": (3,)}, 2),
        ("y = PRelu(x, val_1)", {"val_1": (3, 1)}, 1),
        ("y = LayerNormalization(x, val_1, val_2)", {"val_1": (3,), "val_2": (3,)}, 2),
        ("y = LayerNormalization(x, val_1, val_2)", {"val_1": np.ones(3), "val_2": np.zeros(3)}, 0),
        ("y = LayerNormalization(x, gamma, beta)", {"gamma": np.ones(3), "beta": np.zeros(3)}, 2),
        ("y = InstanceNormalization(x, val_1, val_2)", {"val_1": np.ones(3), "val_2": np.zeros(3)}, 0),
        ("m = MatMul(x, w); y = Add(m, eps)", {"w": (3, 3), "eps": np.array([1e-5])}, 1),
        ("m = MatMul(x, w); y = Add(m, val_1)", {"w": (3, 3), "val_1": np.array([0, -np.inf, 0])}, 1),
        ("m = MatMul(x, w); a = Add(m, val_1); y = Max(a, val_1)", {"w": (3, 3), "val_1": np.zeros(3)}, 2),
        ("c = Cast<to=1>(val_1); m = MatMul(x, c); y = Add(m, val_2)", {"val_1": (3, 3), "val_2": (3,)}, 2),
        ("y = Conv(x, val_1)", {"val_1": np.full((3, 3, 1), 1 / 3)}, 0),
        ("y = MatMul(x, val_1)", {"val_1": np.tril(np.ones((3, 3)))}, 0),
        ("e = Add(keep, val_1); y = Mul(x, e)", {"keep": np.array([1, 0, 1.0]), "val_1": np.array([1, 5, 9.0])}, 0),
        ("e = Exp(logit_scale); y = Mul(x, e)", {"logit_scale": 2.0}, 1),
    ],
)
def test_readers_tell_what_is_trained(body, constants, trained, count_trained, tmp_path):
    assert count_trained(model_of("[N,3,3] x", body, **constants), tmp_path / "out") == trained


@pytest.mark.parametrize(("scale", "bias", "trained"), [((3,), (3,), 1), (np.ones(3), np.zeros(3), 2)])
def test_lbanns_instance_normalizations_train_their_parameters_and_keep_them_tied(scale, bias, trained, tmp_path):
    body = "h = InstanceNormalization(x, gamma, beta); y = InstanceNormalization(h, gamma, beta)"
    assert in_lbann(model_of("[N,3,4] x", body, gamma=scale, beta=bias), tmp_path / "out") == trained


@pytest.mark.parametrize("count_trained", [in_lbann, in_torch, in_tensorflow])
@pytest.mark.parametrize(
    ("second", "bias", "marks", "trained"),
    [
        pytest.param(("fc2.weight", "fc2.bias"), (3,), {}, 4, id="merged under their names"),
        pytest.param(("fc2.weight", "fc2.bias"), np.zeros(3), {}, 4, id="merged, with zeros"),
        pytest.param(("onnx::Gemm_7", "onnx::Gemm_8"), (3,), {}, 2, id="tied through aliases"),
        pytest.param(("onnx::Gemm_7", "onnx::Gemm_8"), np.zeros(3), {}, 3, id="zeros through an alias"),
        pytest.param(("fc1.weight", "fc1.bias"), (3,), {}, 2, id="tied"),
        pytest.param(("fc1.weight", "fc1.bias"), np.zeros(3), {}, 3, id="merged zeros"),
        pytest.param(("fc2.weight", "fc2.bias"), np.zeros(3), {"lbannOp": "fully_connected"}, 2, id="shared in LBANN"),
    ],
)
def test_tied_weights_are_one_and_merged_parameters_several(second, bias, marks, trained, count_trained, tmp_path):
    body = "h = Gemm<transB=1>(x, w, b); r = Relu(h); y = Gemm<transB=1>(r, w, b)"
    model, first = model_of("[N,3] x", body, w=(3, 3), b=bias), ("fc1.weight", "fc1.bias")
    nodes = model.graph.node
    nodes[0].input[1:], nodes[-1].input[1:] = first, second
    for tensor, name, alias in zip(model.graph.initializer, first, second, strict=True):
        tensor.name = name
        if alias != name:
            nodes.insert(0, onnx.helper.make_node("Identity", [name], [alias]))
    for place, node in enumerate(nodes):
        node.name = f"n{place}"
        onnx.helper.set_metadata_props(node, marks)
    assert count_trained(model, tmp_path / "out") == trained


@pytest.mark.parametrize("count_trained", [in_lbann, in_torch, in_tensorflow])
@pytest.mark.parametrize(("second", "trained"), [("fc1", 2), ("fc2", 3)])
def test_a_layer_that_is_called_twice_keeps_its_zeros_tied(second, trained, count_trained, tmp_path):
    model = model_of("[N,3] x", "h = Gemm<transB=1>(x, w, b); y = Gemm<transB=1>(h, w, b)", w=(3, 3), b=np.zeros(3))
    for node, layer in zip(model.graph.node, ("fc1", second), strict=True):
        notes = {"name_scopes": ["", layer, "linear"], "class_hierarchy": ["Net", "torch.nn.Linear", "aten.linear"]}
        onnx.helper.set_metadata_props(node, {f"pkg.torch.onnx.{key}": str(names) for key, names in notes.items()})
    assert count_trained(model, tmp_path / "out") == trained


@pytest.mark.parametrize(
    "body",
    [
        "b = Constant<value = float[3] {0, 0, 0}>(); h = Gemm(x, v, b); y = Gemm(h, w, b)",
        "s = Constant<value_ints = [3]>(); b = ConstantOfShape(s); h = Gemm(x, v, b); y = Gemm(h, w, b)",
    ],
)
def test_lbanns_layers_each_get_their_own_bias_of_zeros_however_it_is_made(body, tmp_path):
    assert in_lbann(model_of("[N,3] x", body, v=(3, 3), w=(3, 3)), tmp_path / "out") == 4


def test_lbanns_normalizations_each_get_their_own_running_statistics(tmp_path):
    body = "h = BatchNormalization(x, s, b, m, v); y = BatchNormalization(h, s, b, m, v)"
    model = model_of("[N,3,2,2] x", body)
    for name, number in zip("sbmv", (1, 0, 0, 1), strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(3, number, np.float32), name))
    onnxferry.to_lbann(model, tmp_path / "out", compare=False)
    assert len(parse(tmp_path / "out").model.weights) == 8


@pytest.mark.parametrize("count_trained", [in_lbann, in_torch, in_tensorflow])
@pytest.mark.parametrize(
    ("body", "as_node"),
    [
        ("h = Gemm(x, v, b); y = Gemm(h, w, b)", True),
        ("m = MatMul(x, v); h = Add(m, b); k = MatMul(h, w); y = Add(k, b)", False),
    ],
)
def test_a_bias_of_zeros_is_parted_alike(body, as_node, count_trained, tmp_path):
    model = model_of("[N,3] x", body.replace(", b)", ", val_1)"), v=(3, 3), w=(3, 3))
    zeros = onnx.numpy_helper.from_array(np.zeros(3, np.float32), "val_1")
    if as_node:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["val_1"], value=zeros))
    else:
        model.graph.initializer.append(zeros)
    assert count_trained(model, tmp_path / "out") == 4


@pytest.mark.parametrize("count_trained", [in_lbann, in_torch, in_tensorflow])
@pytest.mark.parametrize(("kind", "trained"), [("PARAMETER", 2), ("BUFFER", 0)])
def test_a_batch_normalization_is_trained_as_the_exporter_noted(kind, trained, count_trained, tmp_path):
    constants = {name: np.array([1.0, 2, 3]) + place for place, name in enumerate("sbmv")}
    model = model_of("[N,3,2,2] x", "y = BatchNormalization(x, s, b, m, v)", **constants)
    for tensor, noted in zip(model.graph.initializer, (kind, kind, "BUFFER", "BUFFER"), strict=True):
        value = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        value.metadata_props.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value=noted)
        model.graph.value_info.append(value)
    assert count_trained(model, tmp_path / "out") == trained


def test_a_norm_without_a_bias_is_pytorchs_layer_without_one(tmp_path):
    model = model_of("[N,3] x", "y = LayerNormalization(x, gamma, val_1)", gamma=(3,), val_1=np.zeros(3))
    (layer,) = written(model, tmp_path / "out")[0].children()
    assert (type(layer).__name__, layer.bias) == ("LayerNorm", None)


def test_a_mask_of_zeros_is_stored_once(tmp_path):
    model = model_of("[N,8,8] x", "m = MatMul(x, x); h = Add(m, val_1); k = MatMul(h, h); y = Add(k, val_1)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((1, 8, 8), np.float32), "val_1"))
    assert len(written(model, tmp_path / "out")[0].state_dict()) == 1
