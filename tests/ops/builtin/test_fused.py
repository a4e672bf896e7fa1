import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnxferry.ops.builtin.fused.conv import FUSED_CONV, NHWC_CONV
from onnxferry.ops.builtin.fused.diffusion import BIAS_ADD, GROUP_NORM, SKIP_GROUP_NORM
from onnxferry.ops.builtin.fused.matmul import FUSED_GEMM, FUSED_MATMUL
from onnxferry.ops.definition import FormError
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, run_body, run_native, run_numpy

GEMM_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"], ()),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}
CONV_ACTIVATIONS = {
    **dict.fromkeys([None, "Relu", "Tanh", "Sigmoid", "HardSwish"]),
    "LeakyRelu": [0.2],
    "Clip": [-0.5, 1.0],
    "HardSigmoid": [0.3, 0.4],
}


@pytest.mark.parametrize("seed", range(40))
def test_fused_matmul(seed):
    draw = Draw(seed, [np.float32, np.float64, np.float16])
    rows, inner, columns = (draw.size(2, 5) for _ in range(3))
    batch = [draw.size() for _ in range(draw.size(0, 2))]
    attributes, inputs = {"alpha": draw.one_of(None, 0.35, -1.5)}, []
    for name, matrix in [("A", [rows, inner]), ("B", [inner, columns])]:
        swapped, moved = draw.one_of(0, 1), draw.one_of(0, 1) if batch else 0
        first, second = matrix[::-1] if swapped else matrix
        inputs.append(draw.floats(*([first, *batch, second] if moved else [*batch, first, second])))
        attributes |= {f"trans{name}": swapped, f"transBatch{name}": moved}
    check(FUSED_MATMUL, inputs, attributes, **draw.form())


@pytest.mark.parametrize(("left", "right"), [([3], [2, 3]), ([3], [3]), ([2, 1, 3, 4], [5, 2, 3])])
def test_transpose_matmul_takes_vectors_and_broadcasts(left, right):
    draw, name = Draw(0), ("com.microsoft", "TransposeMatMul")
    check(FUSED_MATMUL, [draw.floats(*left), draw.floats(*right)], {"transA": 1, "transB": 1}, name=name)


@pytest.mark.parametrize("run", [run_body, run_numpy])
def test_the_form_that_onnx_runtime_multiplies_wrongly_is_refused(run):
    with pytest.raises(FormError, match="transA"):
        run(FUSED_MATMUL, [Draw(0).floats(3, 2), Draw(1).floats(3)], {"transA": 1})


def test_fused_matmul_transposes_an_operand_of_unknown_rank():
    check(FUSED_MATMUL, [*Draw(0).floats(2, 2, 3, 4)], {"transB": 1}, shapes={"A": None, "B": None})


def test_a_float16_product_that_only_fits_once_scaled():
    x, expected = np.full((1, 4), 256, np.float16), np.float16([[32768]])
    check(FUSED_MATMUL, [x, x], {"transB": 1, "alpha": 0.125}, native=False, expected=[expected])


@pytest.mark.parametrize("activation", GEMM_ACTIVATIONS)
@pytest.mark.parametrize("seed", range(3))
def test_fused_gemm(seed, activation):
    draw = Draw([seed, *activation.encode()])
    attributes = {"activation": activation, "transA": draw.one_of(0, 1), "transB": draw.one_of(0, 1)}
    attributes |= {"alpha": draw.maybe(0.5), "beta": draw.one_of(None, 0.0, 2.0)}
    attributes |= {f"activation_{name}": draw.random.uniform(0.2, 1.5) for name in GEMM_ACTIVATIONS[activation]}
    left, right = draw.floats(3, 4), draw.floats(4, 5)
    offset = draw.maybe(draw.floats(*draw.one_of([], [5], [3, 1], [3, 5])))
    inputs = [left.T if attributes["transA"] else left, right.T if attributes["transB"] else right, offset]
    check(FUSED_GEMM, inputs, attributes, **draw.form())


def draw_conv(draw):
    axes, groups, channels = draw.size(1, 3), draw.size(1, 2), draw.size(1, 2)
    window = [draw.size(1, 3) for _ in range(axes)]
    attributes = {"group": groups, "kernel_shape": draw.maybe(window), "strides": draw.maybe(draw.ints(1, 2, axes))}
    attributes |= draw.one_of(
        {"pads": draw.ints(0, 2, 2 * axes), "dilations": draw.maybe(draw.ints(1, 2, axes)), "auto_pad": "NOTSET"},
        {"auto_pad": draw.one_of(None, "VALID", "SAME_UPPER", "SAME_LOWER")},
    )
    x = draw.floats(draw.size(1, 2), groups * channels, *draw.ints(5, 7, axes))
    weights = draw.floats(groups * draw.size(1, 2), channels, *window)
    return [x, weights, draw.maybe(draw.floats(len(weights)))], attributes


@pytest.mark.parametrize("activation", CONV_ACTIVATIONS)
@pytest.mark.parametrize("seed", range(5))
def test_fused_conv(seed, activation):
    draw = Draw([seed, *str(activation).encode()])
    inputs, attributes = draw_conv(draw)
    attributes |= {"activation": activation, "activation_params": CONV_ACTIVATIONS[activation]}
    residual = draw.maybe(draw.floats(*run_native(FUSED_CONV, inputs, attributes)[0].shape))
    check(FUSED_CONV, [*inputs, residual], attributes, **draw.form())


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_fused_conv_with_a_stride_beyond_its_kernel(mode):
    draw = Draw(0)
    inputs = [draw.floats(1, 2, 12, 11), draw.floats(3, 2, 1, 2)]
    check(FUSED_CONV, inputs, {"activation": "Tanh", "auto_pad": mode, "strides": [6, 6]})


@pytest.mark.parametrize("seed", range(12))
def test_nhwc_conv_is_conv_with_the_channels_last(seed):
    draw = Draw(seed)
    (x, weights, bias), attributes = draw_conv(draw)
    expected = np.moveaxis(run_native(FUSED_CONV, [x, weights, bias], attributes)[0], 1, -1)
    inputs = [np.moveaxis(x, 1, -1), np.moveaxis(weights, 1, -1), bias]
    check(NHWC_CONV, inputs, attributes, native=False, expected=[expected], **draw.form())


def standard_group_norm(x, gamma, beta, groups):
    node = onnx.helper.make_node("GroupNormalization", ["x", "gamma", "beta"], ["y"], num_groups=groups, epsilon=0.01)
    values = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in [*node.input, "y"]]
    graph = onnx.helper.make_graph([node], "norm", values[:3], values[3:])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
    return ReferenceEvaluator(model).run(None, {"x": x, "gamma": gamma, "beta": beta})[0]


@pytest.mark.parametrize("seed", range(32))
def test_group_norms_match_the_standard_op(seed):
    draw = Draw(seed, [np.float32, np.float16])
    groups, last, silu = draw.size(1, 3), draw.one_of(0, 1), draw.one_of(0, 1)
    channels = groups * draw.size(1, 3)
    x = draw.floats(2, channels, draw.size(2, 3), draw.size(2, 3))
    gamma, beta = draw.floats(2, channels).astype(np.float32)
    skip = draw.one_of(None, draw.floats(*x.shape), draw.floats(2, channels, 1, 1))
    bias = None if skip is None else draw.maybe(draw.floats(channels))
    total = x.astype(np.float32) + (0 if skip is None else skip) + (0 if bias is None else bias[:, None, None])
    normal = standard_group_norm(total, gamma, beta, groups)

    def arranged(array):
        return (np.moveaxis(array, 1, -1) if last else array).astype(x.dtype)

    op, inputs = GROUP_NORM, [arranged(x), gamma, beta]
    expected = [arranged(normal / (1 + np.exp(-normal)) if silu else normal)]
    if skip is not None:
        flat = skip.shape[2] == 1 and draw.maybe(True)
        op, inputs = SKIP_GROUP_NORM, [*inputs, skip[..., 0, 0] if flat else arranged(skip), bias]
        expected.append(arranged(total))
    attributes = {"groups": groups, "activation": silu, "channels_last": last, "epsilon": 0.01}
    check(op, inputs, attributes, native=False, expected=expected, outputs=len(expected), **draw.form())


def test_bias_add():
    inputs = [np.float32([[[1, 2]]]), np.float32([10, 20]), np.float32([[[100, 200]]])]
    check(BIAS_ADD, inputs, native=False, expected=[np.float32([[[111, 222]]])])


@pytest.mark.parametrize("run", [run_body, run_numpy])
@pytest.mark.parametrize(
    ("op", "attributes", "named"),
    [
        (FUSED_GEMM, {"activation": "Mish"}, "activation='Mish'"),
        (FUSED_GEMM, {"activation": "Elu"}, "activation_alpha"),
        (FUSED_CONV, {"activation": "Clip", "pads": [1] * 4}, "activation_params"),
        (FUSED_MATMUL, {"transBatchB": 1}, "transBatchB"),
        (GROUP_NORM, {"groups": 3, "activation": 0}, "groups"),
    ],
)
def test_refusals_name_the_attribute(run, op, attributes, named):
    with pytest.raises(FormError, match=named):
        run(op, op.examples[0].inputs, attributes)
