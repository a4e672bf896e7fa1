"""The converted graph's names, inputs and outputs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry import OnnxferryError
from tests.lbann.models import layer, normal, operator, run, sample_input, term, write_model
from tests.lbann.recordings import DIGITS

OLD_CLASSIFIER = """
  objective_function { layer_term { layer: "loss" } }
  layer { name: "data" children: "image label" input { io_buffer: "partitioned" } }
  layer { name: "image" split {} }
  layer { name: "label" split {} }
  layer { name: "pool5" parents: "image" pooling { num_dims: 2 pool_dims_i: 3 pool_strides_i: 2 pool_mode: "max" } }
  layer { name: "fc6" parents: "pool5" data_layout: "model_parallel"
          fully_connected { num_neurons: 4096 has_bias: true } }
  layer { name: "loss" parents: "fc6 label" cross_entropy {} }
"""
FC = "fully_connected { num_neurons: 4 }"


def structure(tmp_path, *parts, inputs=None, **options):
    inputs = {"x": [4]} if inputs is None else inputs
    return onnxferry.from_lbann(write_model(tmp_path, *parts), inputs=inputs, no_weights=True, **options)


def names(values):
    return [value.name for value in values]


def test_alexnets_fc6(tmp_path):
    graph = ir.to_proto(structure(tmp_path, OLD_CLASSIFIER, inputs={"data": [256, 13, 13]})).graph
    (fc6,) = [node for node in graph.node if node.name == "fc6"]
    (reshape,) = [node for node in graph.node if node.output == fc6.input[:1]]
    assert (fc6.op_type, fc6.input[1:], fc6.output) == ("Gemm", ["fc6_p0", "fc6_p1"], ["fc6_0"])
    assert {each.name: each.i for each in fc6.attribute} == {"transB": 1}
    assert (reshape.op_type, reshape.input[0]) == ("Reshape", "pool5_0")
    for node in (fc6, reshape):
        marks = {entry.key: entry.value for entry in node.metadata_props}
        record = {"lbannParameters": "num_neurons: 4096 has_bias: true"} if node is fc6 else {}
        assert marks == {"lbannOp": "fully_connected", "lbannDataLayout": "model_parallel", **record}
    shapes = {each.name: [d.dim_param or d.dim_value for d in each.type.tensor_type.shape.dim] for each in graph.input}
    assert shapes == {"data_0": ["batch", 256, 13, 13], "fc6_p0": [4096, 9216], "fc6_p1": [4096]}


def test_marks_as_attributes_are_written_with_a_warning(tmp_path, ferry):
    outcome = ferry("from-lbann", DIGITS, "--lbann-attributes", "-o", tmp_path / "out.onnx")
    (node,) = [node for node in onnx.load(tmp_path / "out.onnx").graph.node if node.name == "relu1"]
    assert {each.name: each.s for each in node.attribute} == {"lbannOp": b"relu", "lbannDataLayout": b"data_parallel"}
    assert "warning:" in outcome.err


class TestInputs:
    @pytest.mark.parametrize("name", ["data_1", "label"])
    def test_the_old_second_output_goes_by_tensor_or_child(self, name, tmp_path):
        model = structure(tmp_path, OLD_CLASSIFIER, inputs={"image": [1, 3, 3], name: [4096]}, with_losses=True)
        assert names(model.graph.inputs)[:2] == ["data_0", "data_1"]
        assert names(model.graph.outputs) == ["fc6_0", "loss_0"]

    @pytest.mark.parametrize(("inputs", "flag"), [({}, "data"), ({"data": [1, 3, 3]}, "data_1")])
    def test_a_missing_shape_shows_the_flag(self, inputs, flag, tmp_path):
        sized_by_labels = OLD_CLASSIFIER.replace('data_layout: "model_parallel"', 'hint_layer: "label"')
        with pytest.raises(OnnxferryError, match=f"layer 'data'.*--input {flag}=D1"):
            structure(tmp_path, sized_by_labels, inputs=inputs, with_losses=True)

    @pytest.mark.parametrize(
        ("inputs", "cause"),
        [({"fc6": [3]}, "not an input"), ({"data": [0]}, "positive"), ({"data": [2], "image": [3]}, "two shapes")],
    )
    def test_bad_shapes_are_refused(self, inputs, cause, tmp_path):
        with pytest.raises(OnnxferryError, match=cause):
            structure(tmp_path, OLD_CLASSIFIER, inputs=inputs)

    def test_without_any_input_the_batch_size_is_one(self, tmp_path):
        model = structure(tmp_path, layer("ones", "", "constant { value: 1 num_neurons: 2 }"), inputs={})
        assert run(model, {"batch_size": np.array([3])})["ones_0"].tolist() == [[1, 1]] * 3

    def test_folded_preprocessing_takes_raw_pixels(self):
        model = onnxferry.from_lbann(DIGITS, fold_preprocessing=True)
        pixels = np.round(np.load(DIGITS / "inputs.npz")["image_0"] * 255)
        expected = np.load(DIGITS / "expected.npz")["probabilities_0"]
        np.testing.assert_allclose(run(model, {"image_0_raw": pixels})["probabilities_0"], expected, atol=1e-5)
        assert '"folded": true' in model.metadata_props["lbann.preprocessing.image_0_raw"]

    def test_a_folded_input_is_renamed_by_its_layer(self):
        model = onnxferry.from_lbann(DIGITS, fold_preprocessing=True, rename={"image": "pixels"})
        assert [value.name for value in model.graph.inputs] == ["pixels"]
        assert '"folded": true' in model.metadata_props["lbann.preprocessing.pixels"]

    def test_folding_needs_a_reader(self, tmp_path):
        with pytest.raises(OnnxferryError, match="nothing is known of its preprocessing"):
            structure(tmp_path, sample_input(), layer("y", "x", FC), fold_preprocessing=True)

    def test_jag_layers_take_their_sizes_from_the_metadata(self, tmp_path):
        (tmp_path / "meta.prototext").write_text(
            """data_set_metadata { schema { image_width: 4 image_height: 2 image_num_channels: 1 jag_image_keys: ["a"]
            jag_scalar_keys: ["s", "t"] jag_input_keys: ["i", "j", "k"]
            independent: [{ pieces: [JAG_Image, JAG_Scalar] }, { pieces: [JAG_Input] }] } }"""
        )
        sized = 'get_slice_points_from_reader: "independent"'
        parts = [
            sample_input(),
            layer("cut", "x", f"slice {{ {sized} }}"),
            layer("observed", "cut", "identity {}"),
            layer("fc", "cut", f"fully_connected {{ {sized} get_num_neurons_of_slice_from_reader: [1, 2] }}"),
        ]
        model = structure(tmp_path, *parts, inputs={"x": [13]}, metadata=tmp_path / "meta.prototext")
        assert [value.shape[1] for value in model.graph.outputs] == [10, 13]
        with pytest.raises(OnnxferryError, match=r"layer 'cut'.*--metadata"):
            structure(tmp_path, *parts, inputs={"x": [13]})


class TestOutputs:
    def test_digits_gives_probabilities_from_images_alone(self):
        graph = onnxferry.from_lbann(DIGITS).graph
        assert (names(graph.inputs), names(graph.outputs)) == (["image_0"], ["probabilities_0"])

    def test_a_vae_gives_its_logits_and_its_reconstruction(self, tmp_path):
        parts = [
            layer("logits", "x", FC),
            layer("reconstruction", "logits", operator("Sigmoid")),
            layer("entropy", "logits x", operator("SigmoidBinaryCrossEntropy")),
            layer("total", "entropy", "l1_norm {}"),
            layer("error", "reconstruction x", "mean_squared_error {}"),
            layer("sink", "error", "dummy {}"),
        ]
        model = structure(tmp_path, term("total"), sample_input(), *parts)
        assert names(model.graph.outputs) == ["logits_0", "reconstruction_0"]

    def test_without_predictions_they_are_the_terms(self, tmp_path):
        model = structure(tmp_path, term("norm"), sample_input(), layer("norm", "x", "l2_norm2 {}"))
        assert names(model.graph.outputs) == ["norm_0"]

    def test_a_layer_gives_all_its_outputs_and_a_tensor_one(self, tmp_path):
        parts = [layer("s", "x", "slice { slice_points: [0, 1, 4] }"), layer("a", "s", FC), layer("b", "s", FC)]
        assert names(structure(tmp_path, sample_input(), *parts, outputs=["s"]).graph.outputs) == ["s_0", "s_1"]
        assert names(structure(tmp_path, sample_input(), *parts, outputs=["s_1"]).graph.outputs) == ["s_1"]
        with pytest.raises(OnnxferryError, match="'s_2', which is neither"):
            structure(tmp_path, sample_input(), *parts, outputs=["s_2"])

    def test_a_hint_lends_its_shape_but_not_its_weights(self, tmp_path):
        parts = [sample_input(), layer("fc", "x", FC), layer("y", "", 'hint_layer: "fc" constant { value: 2 }')]
        model = onnxferry.from_lbann(write_model(tmp_path, *parts), inputs={"x": [3]}, outputs=["y"])
        assert run(model, {"x_0": normal(1, 3)})["y_0"].tolist() == [[2] * 4]

    def test_a_mismatch_in_a_loss_is_refused_unless_outputs_are_chosen(self, tmp_path):
        parts = [term("loss"), sample_input(), layer("y", "x", FC), layer("loss", "y x", "mean_squared_error {}")]
        with pytest.raises(OnnxferryError, match=r"layer 'loss'.*shape mismatch.*--output y"):
            structure(tmp_path, *parts, inputs={"x": [5]})
        assert names(structure(tmp_path, *parts, inputs={"x": [5]}, outputs=["y"]).graph.outputs) == ["y_0"]


def test_layer_names_cannot_collide_with_helper_names(tmp_path):
    names_in_use = ["a", "a.Exp", "a_0", "constant", "batch_size"]
    layers = [
        layer(name, parent, operator("Sigmoid"))
        for name, parent in zip(names_in_use, ["x", *names_in_use], strict=False)
    ]
    model = structure(tmp_path, sample_input(), *layers)
    expected = x = normal(2, 4)
    for _ in layers:
        expected = 1 / (1 + np.exp(-expected))
    np.testing.assert_allclose(run(model, {"x_0": x})["batch_size_0"], expected, rtol=1e-6)


def test_a_deep_model_in_reverse_order_needs_no_recursion(tmp_path):
    layers = [layer(f"l{index + 1}", f"l{index}", "identity {}") for index in range(3000)]
    model = structure(tmp_path, *reversed(layers), sample_input("l0"), inputs={"l0": [1]})
    assert names(model.graph) == [f"l{index + 1}" for index in range(3000)]
