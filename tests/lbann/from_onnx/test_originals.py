"""Models that came from LBANN go back."""

import re

import numpy as np
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry.lbann.model.in_place import as_run_in_place
from onnxferry.lbann.run import RunLocation, StatedFacts, open_run
from tests.arrays import assert_same_array
from tests.lbann.from_onnx.rules import RELEASES, check_rules, kind_of, parse
from tests.lbann.from_onnx.support import RETURNING, assert_close, run_onnx
from tests.lbann.models import layer, normal, operator, run, sample_input, weights, write_model
from tests.lbann.recordings import RECORDINGS
from tests.lbann.unrecorded import UNRECORDED, convert_unrecorded

# What LBANN's graph rules can call for, beside a model's own layers.
ADDED = {"identity", "dummy"}


def network_of(path):
    return open_run(RunLocation(path), StatedFacts(), with_weights=False).network


def layers_in(model):
    marks = {node.name: node.metadata_props for node in model.graph}
    return {
        name: (own["lbannOp"], own["lbannDataLayout"])
        for name, own in marks.items()
        if "lbannOp" in own
        and not name.endswith("(shared)")
        and not name.rstrip(".0123456789").rpartition(".")[2][:1].isupper()
    }


def assert_layers_returned(layers, folder):
    written = {name: (each.kind, each.data_layout) for name, each in network_of(folder).layers.items()}
    assert {name: written.get(name) for name in layers} == layers
    assert {kind for name, (kind, _) in written.items() if name not in layers} <= ADDED | {"input"}


def assert_outputs_intact(recording, folder):
    facts, inputs, expected = recording.facts, recording.arrays("inputs"), recording.arrays("expected")
    # The old input layer's second output is a layer of its own now.
    computed = run(onnxferry.from_lbann(folder), inputs | {f"{name}_0": array for name, array in inputs.items()})
    assert list(computed) == list(expected)
    for key, array in expected.items():
        tolerances = {"rtol": facts.get("rtol", 1e-4), "atol": facts.get("atol", 1e-5)}
        assert_same_array(computed[key], array, **tolerances, err_msg=key)


def converted(recording, **options):
    return onnxferry.from_lbann(**recording.arguments(), outputs=list(recording.arrays("expected")), **options)


@pytest.mark.parametrize("name", RETURNING)
def test_a_recorded_model_returns_to_its_layers_with_its_outputs_intact(name, tmp_path):
    recording = RECORDINGS[name]
    model = converted(recording)
    onnxferry.to_lbann(model, tmp_path, device="cpu")
    check_rules(tmp_path, "cpu", ["0.105"] if name.startswith("layer_norm") else RELEASES)
    assert_layers_returned(layers_in(model), tmp_path)
    assert_outputs_intact(recording, tmp_path)
    before, after = network_of(recording.model).layers, network_of(tmp_path).layers
    for each in layers_in(model):
        assert after[each].dtype == before[each].dtype
        assert after[each].weights[: len(before[each].weights)] == before[each].weights
        if before[each].hint is None and before[each].kind != "pooling":
            assert (after[each].params, after[each].frozen) == (before[each].params, before[each].frozen)


@pytest.mark.parametrize("name", [name for name in RETURNING if not name.startswith(("store", "resaved", "verify"))])
def test_the_two_attributes_alone_are_enough(name, tmp_path):
    recording = RECORDINGS[name]
    layers, model = layers_in(converted(recording)), converted(recording, lbann_attributes=True)
    for part in [model, *model.graph, *model.graph.inputs]:
        part.metadata_props.clear()
    onnxferry.to_lbann(model, tmp_path, compare=False)
    assert_outputs_intact(recording, tmp_path)
    # Nothing is left of their noise, their weights, their hint layer, or the field of the reader that they read.
    if name not in ("noise-training_only", "rowwise_weights_norms", "fully_connected-hint", "digits"):
        assert_layers_returned(layers, tmp_path)


@pytest.mark.parametrize("name", [name for name in RECORDINGS if name.startswith("v098") and name != "v098-zero"])
def test_a_model_of_an_old_release_keeps_its_outputs(name, tmp_path):
    recording = RECORDINGS[name]
    inputs = None
    if name == "v098-classifier":
        # The softmax of 0.98 has a floor that today's lacks on a CPU, which the loss shows for large logits.
        with pytest.raises(onnxferry.MismatchError, match="y_cross_entropy_0: inf"):
            onnxferry.to_lbann(converted(recording), tmp_path)
        inputs = recording.arrays("inputs")
    onnxferry.to_lbann(converted(recording), tmp_path, inputs=inputs)
    check_rules(tmp_path, None)
    assert_outputs_intact(recording, tmp_path)


@pytest.fixture
def small(tmp_path):
    """A model whose nodes the tests edit."""
    path = write_model(
        tmp_path,
        sample_input(),
        layer(
            "fc/1", "x", 'weights: "w" data_layout: "model_parallel" freeze: true fully_connected { num_neurons: 3 }'
        ),
        layer("act", "fc/1", 'data_layout: "model_parallel" leaky_relu { negative_slope: 0.2 }'),
        layer("drop", "act", "dropout { keep_prob: 0.8 }"),
        layer("again", "drop", 'weights: "w" fully_connected { num_neurons: 3 }'),
        layer("scaled", "again", operator("Scale", "constant: 2")),
        layer("prob", "scaled", "softmax {}"),
        weights("w", normal(3, 3), "optimizer { no_optimizer {} }"),
    )
    return onnxferry.from_lbann(path, inputs={"x": [3]})


def node_of(model, name):
    return next(node for node in model.graph if node.name == name)


def returned(model, folder, **options):
    """The layers by name, once they have shown that they compute what the nodes do."""
    onnxferry.to_lbann(model, folder / "out", compare=False, **options)
    x = normal(4, *model.graph.inputs[0].shape[1:])
    assert_close(run_onnx(onnxferry.from_lbann(folder / "out"), [x]), run_onnx(model, [x]))
    return {each.name: each for each in parse(folder / "out").model.layer}


def test_what_only_training_sees_returns_too(small, tmp_path):
    layers = returned(small, tmp_path)
    assert list(layers) == ["x", "fc/1", "act", "drop", "again", "scaled", "prob"]
    assert (layers["fc/1"].freeze, layers["fc/1"].data_layout, layers["drop"].dropout.keep_prob) == (
        True,
        "model_parallel",
        0.8,
    )
    assert layers["fc/1"].weights == layers["again"].weights == ["w"]
    assert parse(tmp_path / "out").model.weights[0].optimizer.HasField("no_optimizer")


def test_an_edited_attribute_wins(small, tmp_path):
    node_of(small, "act").attributes["alpha"] = ir.AttrFloat32("alpha", 0.5)
    assert returned(small, tmp_path)["act"].leaky_relu.negative_slope == 0.5


def test_an_edited_op_wins_and_keeps_the_name_and_layout(small, tmp_path):
    node_of(small, "act").op_type = "Elu"
    edited = returned(small, tmp_path)["act"]
    assert (kind_of(edited), edited.data_layout) == ("elu", "model_parallel")


def test_an_edited_constant_wins(small, tmp_path):
    node_of(small, "scaled").inputs[1].const_value = ir.tensor(np.float32(-3))
    assert kind_of(returned(small, tmp_path)["scaled"]) == "ScaleOperator"


def test_weights_that_were_untied_stay_apart(small, tmp_path):
    own = ir.Value(name="own", const_value=ir.tensor(normal(3, 3, seed=1), name="own"))
    small.graph.register_initializer(own)
    node_of(small, "again").replace_input_with(1, own)
    layers = returned(small, tmp_path)
    assert layers["fc/1"].weights != layers["again"].weights


def test_a_node_put_into_the_middle_of_a_layer_wins(small, tmp_path):
    last = node_of(small, "prob.Clip")
    added = ir.node("Sqrt", [last.inputs[0]], name="added", outputs=[ir.Value(name="root")])
    small.graph.insert_before(last, added)
    last.replace_input_with(0, added.outputs[0])
    assert kind_of(returned(small, tmp_path)["added"]) == "SqrtOperator"


@pytest.mark.parametrize("key", ["lbannOp", "lbannDataLayout", "lbannParameters", "lbannSettings"])
@pytest.mark.parametrize("text", ["external", "{{{", 'datatype: NONE hint_layer: "nobody"', "num_neurons: 7", "slice"])
def test_damaged_marks_change_no_result(key, text, small, tmp_path):
    for node in small.graph:
        node.metadata_props[key] = text
    assert "prob" in returned(small, tmp_path)


def test_no_model_makes_lbann_load_a_library(tmp_path):
    path = write_model(tmp_path, sample_input(), layer("y", "x", 'external { filename: "lib.so" layer_name: "f" }'))
    with pytest.raises(onnxferry.OnnxferryError, match=r"lbann::External \(1 node, at y\): the op has no definition"):
        onnxferry.to_lbann(onnxferry.from_lbann(path, inputs={"x": [3]}), tmp_path / "out")


@pytest.mark.parametrize("trained_on", ["cpu", "gpu"])
@pytest.mark.parametrize("device", [None, "cpu", "gpu"])
def test_a_change_of_device_keeps_the_meaning(trained_on, device, tmp_path):
    path = write_model(
        tmp_path,
        sample_input(),
        layer("pool", "x", 'pooling { pool_mode: "max" num_dims: 2 pool_dims_i: 2 pool_pads_i: 1 pool_strides_i: 1 }'),
        layer("lrn", "pool", "local_response_normalization { window_width: 3 lrn_alpha: 0.5 lrn_beta: 1 lrn_k: 1 }"),
    )
    layers = returned(onnxferry.from_lbann(path, inputs={"x": [3, 2, 2]}, device=trained_on), tmp_path, device=device)
    assert (kind_of(layers["pool"]), kind_of(layers["lrn"])) == ("pooling", "local_response_normalization")


def test_a_model_that_ran_without_in_place_layers_is_kept_from_their_fault(tmp_path):
    parts = [layer("a", "x", operator("Tanh")), layer("c", "a", operator("Cos")), layer("b", "a", "relu {}")]
    path = write_model(
        tmp_path, sample_input(), *parts, layer("d", "a", operator("Negative")), layer("y", "b c d a", "sum {}")
    )
    returned(onnxferry.from_lbann(path, inputs={"x": [3]}, no_inplace=True), tmp_path, device="cpu")
    network = network_of(tmp_path / "out")
    assert as_run_in_place(network, "cpu") is network


def test_an_edited_padding_embedding_is_not_cleared(tmp_path):
    body = 'weights: "w" embedding { num_embeddings: 2 embedding_dim: 3 padding_idx { value: 0 } }'
    path = write_model(tmp_path, sample_input(), layer("y", "x", body), weights("w", normal(3, 2)))
    model = onnxferry.from_lbann(path, inputs={"x": [8]})
    assert returned(model, tmp_path)["y"].embedding.HasField("padding_idx")
    model.graph.initializers["y_p0"].const_value = ir.tensor(normal(2, 3))
    assert not returned(model, tmp_path)["y"].embedding.HasField("padding_idx")


def test_labels_are_read_as_labels_again(tmp_path):
    labels = 'layer { name: "truth" input { data_field: "labels" } }'
    path = write_model(tmp_path, sample_input(), labels, layer("y", "x truth", "mean_squared_error {}"))
    onnxferry.to_lbann(onnxferry.from_lbann(path, inputs={"x": [3], "truth": [3]}), tmp_path / "out")
    experiment = parse(tmp_path / "out")
    assert [each.input.data_field for each in experiment.model.layer[:2]] == ["samples", "labels"]
    assert experiment.data_reader.reader[0].num_labels == 3


@pytest.mark.parametrize(
    "name", [name for name in UNRECORDED if not name.startswith(("external", "cross_grid", "dist"))]
)
def test_layers_that_need_a_gpu_return_to_one_and_never_to_a_cpu(name, tmp_path):
    model = convert_unrecorded(tmp_path, UNRECORDED[name])
    onnxferry.to_lbann(model, tmp_path / "gpu", device="gpu")
    check_rules(tmp_path / "gpu", "gpu", ["0.105"])
    # No release of today divides by n - 1, a layer that gives zeros has lost its parent, and cutout its noise.
    if not re.search("n - 1|single entries|frozen|cutout", name):
        assert network_of(tmp_path / "gpu").layers["y"].kind == layers_in(model)["y"][0]
    if layers_in(model)["y"][0] in ("gru", "uniform_hash"):
        with pytest.raises(onnxferry.OnnxferryError, match="cannot express"):
            onnxferry.to_lbann(model, tmp_path / "cpu", device="cpu")
    else:
        onnxferry.to_lbann(model, tmp_path / "cpu", device="cpu", compare=False)
        check_rules(tmp_path / "cpu", "cpu", ["0.105"])
        arrays = [np.abs(normal(2, *value.shape[1:])) for value in model.graph.inputs]
        assert_close(run_onnx(onnxferry.from_lbann(tmp_path / "cpu"), arrays), run_onnx(model, arrays))


def test_weights_that_are_saved_have_no_folder_in_their_names(small, tmp_path):
    node_of(small, "fc/1").metadata_props["lbannSettings"] = 'weights: "../w"'
    node_of(small, "again").metadata_props["lbannSettings"] = 'weights: ".._w"'
    onnxferry.to_lbann(small, tmp_path / "out", objective="classification")
    assert [each.name for each in parse(tmp_path / "out").model.weights] == [".._w", ".._w.2"]
