import math
import re
from statistics import NormalDist

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import onnxferry
from onnxferry import OnnxferryError
from tests.lbann.models import (
    apply_layer,
    convert_layer,
    layer,
    normal,
    operator,
    run,
    sample_input,
    weights,
    write_model,
)
from tests.lbann.recordings import RECORDINGS
from tests.lbann.unrecorded import IMAGE, TABLE, UNRECORDED, convert_unrecorded, pooling


@pytest.mark.parametrize("name", [name for name, case in UNRECORDED.items() if case.expected])
def test_matches_numpy(name, tmp_path):
    case = UNRECORDED[name]
    computed = apply_layer(tmp_path, case.body, *case.inputs, declared=case.declared, **case.options)
    expected = case.expected(*case.inputs)
    assert computed.shape == expected.shape
    np.testing.assert_allclose(computed, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "op_type"), [("uniform_hash", "UniformHash"), ("external", "External")])
def test_a_layer_without_onnx_form_becomes_a_custom_op(name, op_type, tmp_path, caplog):
    model = convert_unrecorded(tmp_path, UNRECORDED[name])
    onnxferry.save(model, tmp_path / "model.onnx")
    assert [(node.domain, node.op_type) for node in model.graph] == [("lbann", op_type)]
    assert f"lbann::{op_type}" in caplog.text


def test_cross_grid_sum_slice_gives_each_child_its_piece(tmp_path):
    layers = [layer("s", "a b", "cross_grid_sum_slice {}"), *(layer(name, "s", "identity {}") for name in "pq")]
    model = onnxferry.from_lbann(write_model(tmp_path, *map(sample_input, "ab"), *layers), inputs={"a": [4]})
    computed = run(model, {"a_0": np.float32([[1, 2, 3, 4]]), "b_0": np.float32([[10, 20, 30, 40]])})
    assert (computed["p_0"].tolist(), computed["q_0"].tolist()) == ([[11, 22]], [[33, 44]])


def test_operators_pair_entries_whatever_the_shapes(tmp_path):
    a, b = normal(2, 6, 1), normal(2, 2, 3)
    np.testing.assert_array_equal(apply_layer(tmp_path, operator("Add"), a, b), a + b.reshape(a.shape))


def test_a_hint_rearranges_an_operators_output(tmp_path):
    parts = [*map(sample_input, "ab"), layer("y", "a", f'hint_layer: "b" {operator("Abs")}')]
    model = onnxferry.from_lbann(write_model(tmp_path, *parts), inputs={"a": [6], "b": [2, 3]})
    np.testing.assert_array_equal(run(model, {"a_0": normal(2, 6)})["y_0"], np.abs(normal(2, 6)).reshape(2, 2, 3))
    assert next(node.op_type for node in model.graph if node.name == "y") == "Abs"


def test_round_is_exact_at_the_edges(tmp_path):
    x = np.float32([[0.49999997, 0.5, -0.5, 2.5, -3.5, 8388609, 8388607.5, np.inf]])
    assert apply_layer(tmp_path, operator("Round"), x).tolist() == [[0, 1, -1, 3, -4, 8388609, 8388608, np.inf]]


@pytest.mark.parametrize(("name", "function"), [("Expm1", np.expm1), ("Log1p", np.log1p)])
@pytest.mark.parametrize(("datatype", "rtol"), [("FLOAT", 1e-6), ("DOUBLE", 1e-14)])
def test_functions_keep_their_precision_near_zero(name, function, datatype, rtol, tmp_path):
    x = np.float32([[*np.geomspace(1e-30, 80, 200), *-np.geomspace(1e-30, 0.99, 200), 0, np.inf]])
    computed = apply_layer(tmp_path, f"datatype: {datatype} {operator(name)}", x)
    np.testing.assert_allclose(computed, function(x.astype(np.float64)), rtol=rtol)


@pytest.mark.parametrize(("datatype", "rtol"), [("FLOAT", 2e-6), ("DOUBLE", 1e-11)])
def test_erf_inv_holds_into_the_tails(datatype, rtol, tmp_path):
    x = np.float32([[*np.geomspace(1e-20, 0.5, 100), *(1 - np.geomspace(6e-8, 0.5, 300))]])
    y = apply_layer(tmp_path, f"datatype: {datatype} {operator('ErfInv')}", x).astype(np.float64)[0]
    # One Newton step with the standard library's erf measures the distance to the true root.
    miss = [math.erf(b) - a if a < 0.5 else (1 - a) - math.erfc(b) for a, b in zip(x[0].tolist(), y, strict=True)]
    assert np.max(np.abs(miss * np.exp(y * y) * math.sqrt(math.pi) / 2 / y)) < rtol
    assert apply_layer(tmp_path, operator("ErfInv"), np.float32([[1, -1, 3]])).tolist() == [[np.inf, -np.inf, np.inf]]


@pytest.mark.parametrize(("options", "floored"), [({"device": "gpu"}, True), ({"device": "cpu"}, False)])
def test_softmax_has_a_floor_on_a_gpu(options, floored, tmp_path):
    smallest = apply_layer(tmp_path, "softmax {}", np.float32([[0, -60]]), **options)[0, 1]
    assert smallest == pytest.approx(1.0842e-19 if floored else math.exp(-60), rel=1e-4, abs=0)


class TestNoise:
    def draws(self, tmp_path, body, **options):
        path = write_model(tmp_path, sample_input(), layer("a", "", body), layer("b", "", body))
        computed = run(onnxferry.from_lbann(path, inputs={"x": [1]}, **options), {"x_0": normal(200, 1)})
        return computed["a_0"].ravel(), computed["b_0"].ravel()

    @pytest.mark.parametrize(
        ("body", "cdf"),
        [
            ("gaussian { mean: 3 stdev: 2 neuron_dims: 100 }", NormalDist(3, 2).cdf),
            ("gaussian { neuron_dims: 100 }", NormalDist().cdf),
            ("uniform { min: -1 max: 3 neuron_dims: 100 }", lambda x: (x + 1) / 4),
            ("uniform { neuron_dims: 100 }", lambda x: x),
        ],
    )
    def test_keeps_its_distribution(self, body, cdf, tmp_path, caplog):
        a, b = self.draws(tmp_path, body)
        # For 20,000 draws, chance passes either bound less than once in a billion runs.
        assert np.abs([cdf(x) for x in np.sort(a).tolist()] - np.arange(a.size) / a.size).max() < 0.025
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.05
        assert "--mean-noise" in caplog.text

    def test_a_flag_replaces_it_by_its_mean(self, tmp_path, caplog):
        assert set(self.draws(tmp_path, "gaussian { mean: 3 stdev: 2 neuron_dims: 2 }", mean_noise=True)[0]) == {3}
        assert set(self.draws(tmp_path, "uniform { min: -1 max: 2 neuron_dims: 2 }", mean_noise=True)[0]) == {0.5}
        assert "random" not in caplog.text

    def test_cutout_draws_one_centre_for_the_batch_anywhere_in_the_image(self, tmp_path):
        images, lengths = np.ones((2, 1, 3, 4), np.float32), np.float32([[1], [1]])
        evaluator = ReferenceEvaluator(ir.to_proto(convert_layer(tmp_path, "cutout {}", images, lengths)))
        results = np.array([evaluator.run(None, {"x0_0": images, "x1_0": lengths})[0] for _ in range(1200)])
        np.testing.assert_array_equal(results[:, 0], results[:, 1])
        # The square starts half a pixel before its centre, so the first row and column are hit twice as often.
        expected = np.outer([2 / 3, 1 / 3, 0], [2 / 4, 1 / 4, 1 / 4, 0])
        np.testing.assert_allclose(1 - results[:, 0, 0].mean(0), expected, atol=0.09)


class TestPrecision:
    @pytest.mark.parametrize(("datatype", "dtype", "rtol"), [("DOUBLE", "f8", 1e-14), ("FP16", "f2", 1e-2)])
    def test_layers_and_weights_keep_their_type(self, datatype, dtype, rtol, tmp_path):
        matrix, x = np.random.default_rng(0).uniform(1, 2, (2, 5)), np.abs(TABLE)
        body = f'datatype: {datatype} weights: "w" fully_connected {{ num_neurons: 2 }}'
        model = convert_layer(tmp_path, body, x, declared=weights("w", matrix, f"datatype: {datatype}"))
        y = run(model, {"x0_0": x})["y_0"]
        assert y.dtype == model.graph.initializers["y_p0"].dtype.numpy() == dtype
        np.testing.assert_allclose(y, x @ matrix.T, rtol=rtol)

    def test_weights_of_another_type_than_their_layer_are_cast(self, tmp_path):
        body = 'datatype: DOUBLE weights: "w" fully_connected { num_neurons: 1 }'
        y = apply_layer(tmp_path, body, np.ones((1, 1)), declared=weights("w", [0.1]))
        assert y.tolist() == [[float(np.float32(0.1))]]

    def test_a_missing_double_kernel_is_said(self, tmp_path, caplog):
        convert_layer(tmp_path, f"datatype: DOUBLE {operator('Acosh')}", IMAGE)
        assert "no double-precision Acosh" in caplog.text

    @pytest.mark.parametrize("datatype", ["DOUBLE", "FP16"])
    def test_every_recorded_model_is_valid_in_other_types(self, datatype, tmp_path):
        for name, recording in RECORDINGS.items():
            if not name.startswith(("store", "resaved", "v098-store")):
                text = re.sub(r"\blayer \{", f"layer {{ datatype: {datatype}", recording.model.read_text())
                (tmp_path / "model.prototext").write_text(text)
                model = onnxferry.from_lbann(
                    **recording.structure_arguments() | {"model": tmp_path / "model.prototext"}
                )
                onnxferry.save(model, tmp_path / "model.onnx")
                assert {value.dtype.name for value in model.graph.outputs} == {datatype.replace("FP", "FLOAT")}


@pytest.mark.parametrize(
    ("body", "arrays", "cause"),
    [
        ("sum {}", [IMAGE, TABLE], r"parents of one shape, but 'x0' gives \[4, 7, 6\] and 'x1' gives \[5\]"),
        (operator("Add"), [TABLE], "needs 2 parents, but has 1"),
        ("reshape { dims: [5, -1] }", [IMAGE], r"fills the shape \[5, -1\]"),
        ("concatenation { axis: 1 }", [TABLE, TABLE], "have an axis 1"),
        ("slice { slice_points: [0, 9] }", [TABLE], "at least 9 entries"),
        ("weighted_sum { scaling_factors: 1 }", [TABLE, TABLE], "1 scaling factors for 2 parents"),
        (pooling("max", 9, 0, 1), [IMAGE], "would have the shape"),
        (pooling("max", 2, 0, 0), [IMAGE], "must be positive"),
        (pooling("min", 2, 0, 1), [IMAGE], "pool_mode must be"),
        ("convolution { num_dims: 1 out_channels: 2 kernel_size: 1 }", [IMAGE], "a channel dimension and 1 more"),
        ("convolution { num_dims: 2 out_channels: 2 conv_dims_i: 1 }", [IMAGE], "in one form"),
        ("deconvolution { num_dims: 2 out_channels: 2 kernel_size: 1 dilation: 2 }", [IMAGE], "groups or dilation"),
        ("channelwise_softmax { dim: 1 single_dim_mode: true }", [IMAGE], "no true softmax"),
        ("gather {}", [normal(3, 2, 2), TABLE], "needs an axis"),
        ("unpooling {}", [IMAGE], "needs a max pooling layer"),
        ("fully_connected {}", [TABLE], r"shape \[0\]"),
        ("fully_connected { num_neurons: 9999999999 }", [TABLE], "passes the limit"),
        ("fully_connected { num_neurons_is_num_labels: true }", [TABLE], "from the data reader"),
        (operator("Clamp", "min: 1"), [TABLE], "above max"),
    ],
)
def test_refusals_name_the_line_and_the_layer(body, arrays, cause, tmp_path):
    with pytest.raises(OnnxferryError, match=rf"model\.prototext:{len(arrays) + 2}: layer 'y' .*{cause}"):
        convert_layer(tmp_path, body, *arrays, no_weights=True)


def test_half_precision_scatter_runs(tmp_path):
    values, indices = np.array([[1, 2, 4]]), np.array([[2, 0, 2]])
    computed = apply_layer(tmp_path, "datatype: FP16 scatter { dims: 3 }", values, indices)
    assert computed.dtype == np.float16
    assert computed.tolist() == [[2, 0, 5]]


def test_double_precision_gru_warns_that_the_runtime_lacks_it(tmp_path, caplog):
    convert_layer(tmp_path, "datatype: DOUBLE gru { hidden_size: 2 }", normal(1, 3, 2), normal(1, 2), no_weights=True)
    assert "no double-precision GRU" in caplog.text


@pytest.mark.parametrize(("k", "expected"), [(0, [0, 0, 0, 0]), (2, [1, 0, 0, 1]), (3, [1, 1, 1, 1])])
def test_top_k_accuracy_takes_the_last_positive_label(k, expected, tmp_path):
    labels = np.array([[1, 0, 0], [0, 0, 0], [0.7, 0, 0.3], [0.1, 0.2, -1]])
    hits = apply_layer(tmp_path, f"top_k_categorical_accuracy {{ k: {k} }}", np.tile([3, 2, 1], (4, 1)), labels)
    assert hits.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("body", "parents", "release", "shape"),
    [
        ("sigmoid {}", "a", None, (1, 2, 3)),
        ("clamp { max: 1 }", "a", None, (1, 2, 3)),
        ("sort {}", "a", "0.105", (1, 2, 3)),
        ("relu {}", "a", "0.99", (1, 2, 3)),
        ("relu {}", "a", "0.100", (3, 2)),
        ("channelwise_scale_bias {}", "a", "0.105", (3, 2)),
        ("rotation {}", "a one", "0.105", (3, 2)),
        ("cutout {}", "a one", "0.105", (3, 2)),
    ],
)
def test_only_some_layers_take_a_hints_shape(body, parents, release, shape, tmp_path):
    parts = [*map(sample_input, ["a", "b", "one"]), layer("y", parents, f'hint_layer: "b" {body}')]
    inputs = {"a": [1, 2, 3], "b": [3, 2], "one": [1]}
    path = write_model(tmp_path, *parts)
    model = onnxferry.from_lbann(path, inputs=inputs, outputs=["y"], lbann_version=release, no_weights=True)
    feeds = {each.name: normal(*(n if isinstance(n, int) else 1 for n in each.shape)) for each in model.graph.inputs}
    assert run(model, feeds)["y_0"].shape == (1, *shape)
