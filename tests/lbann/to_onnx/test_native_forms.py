"""Weights and permutations take the forms of a native export, and `to-lbann` still finds the layers."""

import itertools
import math

import numpy as np
import onnx_ir as ir
import onnxruntime.quantization
import pytest

import onnxferry
from tests.lbann.from_onnx.rules import kind_of, parse
from tests.lbann.from_onnx.test_originals import network_of
from tests.lbann.models import layer, normal, operator, run, sample_input, weights, write_model
from tests.lbann.to_onnx.test_metadata import OF_FIRST_RELEASE

FIXED = "optimizer { no_optimizer {} }"


def convert(folder, shape, *parts, **options):
    return onnxferry.from_lbann(write_model(folder, sample_input(), *parts), inputs={"x": shape}, **options)


def op_types(model):
    return [node.op_type for node in model.graph]


def returned(model, folder, x):
    """The layers that `to-lbann` writes, once they have shown that they compute the same."""
    onnxferry.to_lbann(model, folder / "back")
    back = onnxferry.from_lbann(folder / "back")
    before, after = (list(run(each, dict.fromkeys(["x_0", "image_0"], x)).values()) for each in (model, back))
    np.testing.assert_allclose(after, before, rtol=1e-5, atol=1e-6)
    return {each.name: each for each in parse(folder / "back").model.layer}


def projection(name, parent, size, extra=""):
    return layer(
        name, parent, f'weights: "w" channelwise_fully_connected {{ output_channel_dims: {size} bias {{}} {extra} }}'
    )


@pytest.mark.parametrize("transpose", [False, True])
def test_a_quantizer_finds_the_weights_of_a_channelwise_layer(transpose, tmp_path):
    matrix, x = normal(3, 5), normal(2, 4, 5)
    stored = weights("w", matrix.T if transpose else matrix)
    model = convert(tmp_path, [4, 5], projection("y", "x", 3, f"transpose {{ value: {transpose} }}"), stored)
    np.testing.assert_allclose(run(model, {"x_0": x})["y_0"], x @ matrix.T, rtol=1e-4)
    assert "MatMulInteger" in quantized(model, tmp_path)


def test_tied_weights_are_stored_once_and_return_tied(tmp_path):
    table, x = normal(7, 3), np.float32([[0, 6, 2]])
    parts = [
        layer("e", "x", 'weights: "w" embedding { num_embeddings: 7 embedding_dim: 3 }'),
        projection("y", "e", 7, "transpose { value: true }"),
        weights("w", table.T),
    ]
    model = convert(tmp_path, [3], *parts)
    np.testing.assert_allclose(run(model, {"x_0": x})["y_0"], table[x.astype(int)] @ table.T, rtol=1e-4)
    assert [value.const_value.size for value in model.graph.initializers.values()].count(21) == 1
    layers = returned(model, tmp_path, x)
    assert layers["e"].weights == layers["y"].weights == ["w"]
    assert layers["y"].channelwise_fully_connected.transpose.value


def quantized(model, folder):
    onnxferry.save(model, folder / "model.onnx")
    onnxruntime.quantization.quantize_dynamic(folder / "model.onnx", folder / "small.onnx")
    return op_types(ir.load(folder / "small.onnx"))


def test_a_quantizer_finds_weights_that_layers_share(tmp_path):
    matrix, x = normal(5, 5), normal(2, 4, 5)
    model = convert(tmp_path, [4, 5], projection("h", "x", 5), projection("y", "h", 5), weights("w", matrix))
    np.testing.assert_allclose(run(model, {"x_0": x})["y_0"], x @ matrix.T @ matrix.T, rtol=1e-4)
    assert (len(model.graph.initializers), quantized(model, tmp_path).count("MatMulInteger")) == (1, 2)
    layers = returned(model, tmp_path, x)
    assert layers["h"].weights == layers["y"].weights == ["w"]


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("rows", ["x", "fixed"])
def test_a_quantizer_finds_the_weights_layer_of_a_matmul(transpose, rows, tmp_path):
    matrix, x = normal(5, 3), normal(2, 4, 5)
    stored = matrix.T if transpose else matrix
    parts = [
        layer("fixed", "", "constant { value: 2 num_neurons: [4, 5] }"),
        layer("table", "", f'weights: "w" freeze: true weights_layer {{ dims: {list(stored.shape)} }}'),
        layer("y", f"{rows} table", f"matmul {{ transpose_b: {transpose} }}"),
        weights("w", stored.ravel()),
    ]
    model = convert(tmp_path, [4, 5], *parts, outputs=["y"])
    expected = (x if rows == "x" else np.full_like(x, 2)) @ matrix
    np.testing.assert_allclose(run(model, {"x_0": x})["y_0"], expected, rtol=1e-4, strict=True)
    assert "MatMulInteger" in quantized(model, tmp_path)
    if rows == "x":
        layers = returned(model, tmp_path, x)
        assert (layers["y"].matmul.transpose_b, layers["y"].parents[1]) == (transpose, "table")
        assert (layers["table"].weights, layers["table"].freeze) == (["w"], True)


@pytest.mark.parametrize("outputs", [["y"], ["y", "gate"]])
def test_a_gelu_of_five_operators_is_fused_unless_a_step_is_an_output(outputs, tmp_path):
    parts = [
        layer("scaled", "x", operator("Scale", f"constant: {1 / math.sqrt(2)}")),
        layer("erf", "scaled", operator("Erf")),
        layer("shifted", "erf", operator("AddConstant", "constant: 1")),
        layer("gate", "shifted", operator("Scale", "constant: 0.5")),
        layer("y", "x gate", operator("Multiply")),
    ]
    model, x = convert(tmp_path, [6], *parts, outputs=outputs, no_inplace=True), normal(2, 6)
    gate = (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    for name, found in run(model, {"x_0": x}).items():
        np.testing.assert_allclose(found, {"y_0": x * gate, "gate_0": gate}[name], atol=1e-6)
    assert ("Gelu" in optimized(model, tmp_path)) == (outputs == ["y"])
    assert {"scaled", "erf", "shifted", "gate", "y"} <= returned(model, tmp_path, x).keys()


def permutation(name, parent, dims, axes):
    """As LBANN's Python front end writes it."""
    indices = np.arange(np.prod(dims)).reshape(dims).transpose(axes)
    return "".join(
        [
            layer(f"{name}_flat", parent, f"reshape {{ dims: {indices.size} }}"),
            layer(f"{name}_table", "", f'weights: "{name}_order" weights_layer {{ dims: {indices.size} }}'),
            layer(f"{name}_gather", f"{name}_flat {name}_table", "gather {}"),
            layer(name, f"{name}_gather", f"reshape {{ dims: {list(indices.shape)} }}"),
            weights(f"{name}_order", indices.ravel(), FIXED),
        ]
    )


@pytest.mark.parametrize("axes", list(itertools.permutations(range(4)))[1:], ids=str)
def test_a_gather_that_permutes_axes_is_a_transpose(axes, tmp_path):
    x = normal(2, 2, 3, 2, 4)
    model = convert(tmp_path, x.shape[1:], permutation("y", "x", x.shape[1:], axes))
    assert set(op_types(model)) <= {"Identity", "Reshape", "Transpose"}
    np.testing.assert_array_equal(run(model, {"x_0": x})["y_0"], x.transpose(0, *np.add(axes, 1)))


@pytest.mark.parametrize(
    ("indices", "declared"),
    [([0, 3, 1, 4, 2, 5], ""), ([0, 3, 1, 4, 5, 2], FIXED), ([0, 2, 4, 0, 2, 4], FIXED), ([0, 3, 1, 4, 2, 6], FIXED)],
)
def test_other_indices_and_trainable_ones_stay_a_gather(indices, declared, tmp_path):
    parts = [layer("table", "", 'weights: "w" weights_layer { dims: 6 }'), layer("y", "x table", "gather {}")]
    model, x = convert(tmp_path, [6], *parts, weights("w", indices, declared)), normal(2, 6)
    assert "Transpose" not in op_types(model)
    np.testing.assert_array_equal(run(model, {"x_0": x})["y_0"], np.pad(x, [(0, 0), (0, 1)])[:, indices])


class TestTwoPermutations:
    SCALE_AND_BIAS = normal(4, 2)
    PARTS = (
        permutation("turned", "x", (2, 3, 4), (2, 1, 0)),
        layer("scaled", "turned", 'weights: "w" channelwise_scale_bias {}'),
        permutation("y", "scaled", (4, 3, 2), (2, 1, 0)),
        weights("w", SCALE_AND_BIAS),
    )

    def test_no_reshape_stands_between_them(self, tmp_path):
        model, x = convert(tmp_path, [2, 3, 4], *self.PARTS), normal(5, 2, 3, 4)
        assert "Reshape" not in op_types(model)
        scale, bias = self.SCALE_AND_BIAS.T
        np.testing.assert_allclose(run(model, {"x_0": x})["y_0"], x * scale + bias, rtol=1e-5, atol=1e-6)

    def test_a_chosen_output_keeps_the_shape_that_it_has_in_lbann(self, tmp_path):
        model, x = convert(tmp_path, [2, 3, 4], *self.PARTS, outputs=["turned_gather", "y"]), normal(5, 2, 3, 4)
        np.testing.assert_array_equal(run(model, {"x_0": x})["turned_gather_0"], x.transpose(0, 3, 2, 1).reshape(5, 24))

    def test_every_layer_returns(self, tmp_path):
        returned(convert(tmp_path, [2, 3, 4], *self.PARTS), tmp_path, normal(5, 2, 3, 4))
        before, after = (network_of(path).layers for path in (tmp_path / "model.prototext", tmp_path / "back"))
        forms = [
            {name: (x.kind, x.params, x.parents, x.weights) for name, x in each.items()} for each in (before, after)
        ]
        assert forms[1] == forms[0]

    def test_an_edited_transpose_wins(self, tmp_path):
        model = convert(tmp_path, [2, 3, 2], permutation("y", "x", (2, 3, 2), (2, 1, 0)))
        (node,) = [node for node in model.graph if node.op_type == "Transpose"]
        node.attributes["perm"] = ir.AttrInt64s("perm", [0, 1, 2, 3])
        assert kind_of(returned(model, tmp_path, normal(5, 2, 3, 2))["y_gather"]) == "gather"


class TestConstantsOfEverySample:
    MASK = normal(3, 3)
    PARTS = (
        layer("table", "", 'weights: "w" weights_layer { dims: 9 }'),
        layer("mask", "table", "reshape { dims: [3, 3] }"),
        layer("masked", "x mask", "sum {}"),
        layer("two", "", "constant { value: 2 num_neurons: [3, 3] }"),
        layer("doubled", "mask two", "hadamard {}"),
        layer("y", "masked doubled", "matmul {}"),
        weights("w", MASK.ravel(), FIXED),
    )

    def test_they_do_not_depend_on_the_batch_size_and_still_return(self, tmp_path):
        model, x = convert(tmp_path, [3, 3], *self.PARTS), normal(4, 3, 3)
        assert "Shape" not in op_types(model)
        np.testing.assert_allclose(run(model, {"x_0": x})["y_0"], (x + self.MASK) @ (2 * self.MASK), rtol=1e-4)
        assert list(returned(model, tmp_path, x)) == ["x", "table", "mask", "masked", "two", "doubled", "y"]

    @pytest.mark.parametrize("output", ["table", "mask", "two", "doubled", "joined"])
    def test_an_output_or_a_reader_that_cannot_broadcast_gets_the_whole_batch(self, output, tmp_path):
        joined = layer("joined", "x two", "concatenation {}")
        model, x = convert(tmp_path, [3, 3], *self.PARTS, joined, outputs=[output, "y"]), normal(4, 3, 3)
        computed = run(model, {"x_0": x})
        assert len(computed[f"{output}_0"]) == 4
        np.testing.assert_allclose(computed["y_0"], (x + self.MASK) @ (2 * self.MASK), rtol=1e-4)


def test_the_layers_of_a_file_of_the_first_release_return(tmp_path):
    layers = returned(ir.load(OF_FIRST_RELEASE), tmp_path, normal(2, 1, 28, 28))
    assert {name: kind_of(each) for name, each in layers.items()} == {
        "image": "input",
        "rows": "reshape",
        "project": "channelwise_fully_connected",
        "flat": "reshape",
        "table": "weights_layer",
        "permuted": "gather",
        "columns": "reshape",
    }
    assert layers["project"].weights == ["w", "b"]


def optimized(model, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return op_types(ir.load(folder / "optimized.onnx"))


def test_the_gelu_layer_is_fused_and_returns(tmp_path):
    parts = [layer("a", "x", operator("Negative")), layer("b", "a", operator("Gelu"))]
    model = convert(tmp_path, [7], *parts, layer("y", "b", operator("Negative")))
    x = np.float32([[-1e30, -3, -1e-6, 0, 0.5, 4, 1e30]])
    wide = -x.astype(np.float64)
    expected = -wide / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)))
    assert optimized(model, tmp_path) == ["Neg", "FastGelu", "Neg"]
    found = onnxruntime.InferenceSession(tmp_path / "optimized.onnx").run(None, {"x_0": x})[0]
    # In single precision, 1 + tanh has an absolute error of 1e-7, as in LBANN.
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=3e-7)
    assert kind_of(returned(model, tmp_path, x)["b"]) == "GeluOperator"


def test_a_gelu_layer_of_the_first_release_returns(tmp_path):
    layers = returned(ir.load(OF_FIRST_RELEASE.with_name("gelu.onnx")), tmp_path, normal(2, 7))
    assert [kind_of(each) for each in layers.values()] == ["input", "GeluOperator"]


def reshape(name, parent, *dims):
    return layer(name, parent, f"reshape {{ dims: {list(dims)} }}")


class TestMergedAxes:
    """Attention over 2 x 3 sequences, whose axes LBANN must merge for each product."""

    MATRIX, X = normal(5, 5), normal(7, 2, 3, 4, 5)
    PARTS = (
        reshape("rows", "x", 24, 5),
        projection("projected", "rows", 5),
        reshape("query", "projected", 2, 3, 4, 5),
        layer("scaled", "query", operator("Scale", "constant: 0.5")),
        reshape("queries", "scaled", 6, 4, 5),
        permutation("keys", "x", (6, 4, 5), (0, 2, 1)),
        layer("products", "queries keys", "matmul {}"),
        reshape("scores", "products", 2, 3, 4, 4),
        layer("shifted", "scores", operator("AddConstant", "constant: 1")),
        reshape("lines", "shifted", 24, 4),
        layer("shares", "lines", "channelwise_softmax {}"),
        reshape("attention", "shares", 2, 3, 4, 4),
        reshape("stack", "attention", 6, 4, 4),
        reshape("values", "x", 6, 4, 5),
        layer("mixed", "values stack", "matmul { transpose_a: true transpose_b: true }"),
        reshape("y", "mixed", 6, 20),
        weights("w", MATRIX),
    )

    def expected(self):
        projected = self.X @ self.MATRIX.T
        products = projected / 2 @ self.X.swapaxes(-1, -2)
        shares = np.exp(products) / np.exp(products).sum(-1, keepdims=True)
        return {
            "rows": self.X.reshape(7, 24, 5),
            "projected": projected.reshape(7, 24, 5),
            "query": projected,
            "keys": self.X.swapaxes(-1, -2).reshape(7, 6, 5, 4),
            "products": products.reshape(7, 6, 4, 4),
            "shares": shares.reshape(7, 24, 4),
            "attention": shares,
            "y": (shares @ self.X).swapaxes(-1, -2).reshape(7, 6, 20),
        }

    def test_only_the_last_reshape_is_left(self, tmp_path):
        model = convert(tmp_path, [2, 3, 4, 5], *self.PARTS, no_inplace=True)
        assert [node.name for node in model.graph if node.op_type == "Reshape"] == ["y"]
        assert "MatMulInteger" in quantized(model, tmp_path)

    @pytest.mark.parametrize("output", ["y", "rows", "projected", "query", "keys", "products", "shares", "attention"])
    def test_outputs_have_lbanns_shapes_and_every_layer_returns(self, output, tmp_path):
        outputs = list(dict.fromkeys([output, "y"]))
        model = convert(tmp_path, [2, 3, 4, 5], *self.PARTS, outputs=outputs, no_inplace=True)
        for name, found in run(model, {"x_0": self.X}).items():
            np.testing.assert_allclose(found, self.expected()[name[:-2]], rtol=1e-4, atol=1e-5, strict=True)
        onnxferry.to_lbann(model, tmp_path / "back")
        before, after = (network_of(path).layers for path in (tmp_path / "model.prototext", tmp_path / "back"))
        assert {name: (after[name].kind, after[name].params) for name in before} == {
            name: (x.kind, x.params) for name, x in before.items()
        }
        assert {after[name].kind for name in after.keys() - before.keys()} <= {"identity"}

    def test_operands_that_were_merged_from_other_axes_stay_merged(self, tmp_path):
        parts = [reshape("a", "x", 6, 4, 5), reshape("turned", "x", 3, 2, 4, 5), reshape("b", "turned", 6, 4, 5)]
        parts += [layer("product", "a b", "matmul { transpose_b: true }"), reshape("y", "product", 2, 3, 4, 4)]
        model = convert(tmp_path, [2, 3, 4, 5], *parts, outputs=["y", "turned"])
        found = run(model, {"x_0": self.X})["y_0"]
        np.testing.assert_allclose(found, self.X @ self.X.swapaxes(-1, -2), rtol=1e-4, atol=1e-5)

    def test_an_edited_axis_wins(self, tmp_path):
        model = convert(tmp_path, [2, 3, 4, 5], *self.PARTS, no_inplace=True)
        (node,) = [node for node in model.graph if node.op_type == "Softmax"]
        node.attributes["axis"] = ir.AttrInt64("axis", 2)
        returned(model, tmp_path, self.X)
