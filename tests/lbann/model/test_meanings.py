"""Graph rules, and meanings that differ between releases."""

import csv
import re

import numpy as np
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.lbann.model import experiment_messages
from onnxferry.lbann.model.experiment_messages import Experiment
from onnxferry.lbann.model.interpret import interpret
from onnxferry.lbann.model.layer_messages import LayerMessage
from onnxferry.lbann.model.operator_messages import OperatorParameters
from onnxferry.lbann.model.releases import release_span, span_of
from onnxferry.lbann.model.schema import Ignored, Message
from onnxferry.lbann.model.text import parse_text
from tests.lbann.models import layer, operator, run, sample_input, write_model
from tests.lbann.recordings import ROOT


def layers(text, release=None):
    experiment = parse_text(f"model {{ {text} }}", Experiment, "file")
    return interpret(experiment, release_span(release) if release else span_of(experiment)).layers


def test_own_edges_come_first_then_those_that_others_declare():
    found = layers(
        """layer { name: "late" parents: "s" relu {} } layer { name: "s" children: "first" slice {} }
        layer { name: "first" children: "z" relu {} } layer { name: "z" parents: "late late" sum {} }
        layer { relu {} }"""
    )
    assert [str(tensor) for name in ("first", "late") for tensor in found[name].inputs] == ["s_0", "s_1"]
    assert found["z"].parents == ["late", "first"]
    assert "layer4" in found


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("a", "b", "relu {}") + layer("b", "a", "relu {}"), "file:1: layer 'a'.*cycle a, b"),
        (layer("a", "a", "relu {}"), "its own parent"),
        (layer("image", "", "input {}") + layer("a", "imag", "relu {}"), "file:2.*'imag' does not exist.*'image'"),
        (layer("a", "", "input {}") * 2, "file:2.*same name"),
        (layer("a", "", ""), "no type"),
        (layer("a", "", "relu {} elu {}"), "two types"),
        (layer("a b", "", "relu {}"), "white space"),
        (layer("a", "", "target {}"), "explicit loss layer"),
        (layer("a", "", 'weights: "w" relu {}'), "'w' are not declared"),
        (layer("a", "", "operator_layer {}"), "exactly one operator"),
        (layer("a", "", "dummy {}") + layer("b", "a", "relu {}"), "no output"),
        (layer("a", "", "datatype: COMPLEX_FLOAT relu {}"), "not FLOAT, DOUBLE or FP16"),
        (layer("a", "", "relu {}") + "layers { name: 'b' }", "unknown field 'layers'"),
    ],
)
def test_broken_graphs_are_refused(text, message):
    with pytest.raises(OnnxferryError, match=message):
        layers(text)


def test_has_bias_defaults_by_the_layers_own_dialect():
    old, new = "convolution { num_output_channels: 1 }", "convolution { out_channels: 1 }"
    found = layers(layer("old", "", old) + layer("new", "", new) + layer("off", "", new[:-1] + "has_bias {} }"))
    assert [found[name].params.has_bias for name in ("old", "new", "off")] == [False, True, False]


@pytest.mark.parametrize(
    ("marker", "release", "unbiased", "assumed"),
    [
        (layer("m", "", "add {}"), None, True, False),
        (layer("m", "", "reshape { dims: 1 }"), None, False, False),
        (layer("m", "", 'input { data_field: "samples" }'), None, False, True),
        ("", None, True, True),
        ("", "0.103", False, False),
    ],
)
def test_the_variance_follows_the_markers(marker, release, unbiased, assumed):
    norm = layers(marker + layer("n", "", "layer_norm {}"), release)["n"]
    assert (norm.params.unbiased, norm.doubt is not None) == (unbiased, assumed)


@pytest.mark.parametrize(
    ("marker", "release", "second", "assumed"),
    [("mini_batch_size: 1", None, "x_1", False), ("", None, "x_1", True), ("", "0.102", "x_0", False)],
)
def test_a_bare_input_follows_the_markers(marker, release, second, assumed):
    text = f'{marker} layer {{ name: "x" input {{}} }}' + layer("a", "x", "relu {}") + layer("b", "x", "relu {}")
    found = layers(text, release)
    assert (str(found["b"].inputs[0]), found["x"].doubt is not None) == (second, assumed)


@pytest.mark.parametrize(("marker", "epsilon"), [("procs_per_model: 0", 0), ("procs_per_trainer: 0", 1e-5), ("", 1e-5)])
def test_batch_normalization_had_no_default_epsilon_before_0_98(marker, epsilon):
    assert layers(f"{marker} {layer('b', '', 'batch_normalization {}')}")["b"].params.epsilon == epsilon


@pytest.mark.parametrize(
    ("marker", "release", "dtype", "assumed"),
    [("", None, "f8", True), ("", "0.104", "f2", False), ("amp {}", None, "f8", False)],
)
def test_numbered_data_types_follow_the_release(marker, release, dtype, assumed):
    found = layers(marker + layer("a", "", "datatype: 2 relu {}"), release)["a"]
    assert (found.dtype, found.doubt is not None) == (dtype, assumed)


def test_an_unknown_meaning_is_refused_only_if_its_layer_is_used(tmp_path):
    path = write_model(tmp_path, sample_input(), layer("n", "x", "instance_norm {}"), layer("r", "x", "elu {}"))
    onnxferry.from_lbann(path, inputs={"x": [2, 2]}, outputs=["r"])
    with pytest.raises(OnnxferryError, match=r"layer 'n'.*divides by n - 1.*--lbann-version"):
        onnxferry.from_lbann(path, inputs={"x": [2, 2]})


class TestInPlace:
    """What LBANN itself computes here is in the recordings `split`, `leaky_relu`, `matmul` and others."""

    def second_reader(self, tmp_path, first=None, *more, **options):
        parts = [sample_input(), layer("a", "x", first or operator("Negative")), layer("b", "x", "elu {}"), *more]
        options = {"device": "cpu", "lbann_version": "0.105"} | options
        model = onnxferry.from_lbann(write_model(tmp_path, *parts), inputs={"x": [1]}, outputs=["b"], **options)
        return "overwritten" if run(model, {"x_0": np.float32([[2]])})["b_0"] < 0 else "intact"

    def test_is_repeated_and_said(self, tmp_path, caplog):
        assert self.second_reader(tmp_path) == "overwritten"
        assert "layer 'a' runs in place and overwrites 'x' before 'b' reads it" in caplog.text

    @pytest.mark.parametrize("options", [{"no_inplace": True}, {"lbann_version": "0.103"}, {"device": "gpu"}])
    def test_needs_the_release_and_one_memory(self, options, tmp_path, caplog):
        assert self.second_reader(tmp_path, **options) == "intact"
        assert "in place" not in caplog.text

    @pytest.mark.parametrize(("unknown", "flag"), [("lbann_version", "--lbann-version"), ("device", "--device")])
    def test_is_not_guessed(self, unknown, flag, tmp_path):
        with pytest.raises(OnnxferryError, match=f"layer 'b'.*layer 'a' runs in place.*{flag}"):
            self.second_reader(tmp_path, **{unknown: None})

    def test_the_children_of_a_split_that_copies_share_the_copy(self, tmp_path):
        bodies = [("s", "x", "split {}"), ("a", "s", operator("Negative")), ("b", "s", "elu {}")]
        parts = [layer(name, parent, f'data_layout: "model_parallel" {body}') for name, parent, body in bodies]
        path = write_model(tmp_path, sample_input(), *parts)
        model = onnxferry.from_lbann(path, inputs={"x": [1]}, outputs=["b"], lbann_version="0.105")
        assert run(model, {"x_0": np.float32([[-2]])})["b_0"] == 2

    def test_the_launchers_script_can_switch_it_off(self, tmp_path):
        (tmp_path / "batch.sh").write_text("export LBANN_NO_INPLACE=1\n")
        assert self.second_reader(tmp_path) == "intact"

    def test_a_following_identity_or_another_layout_prevents_it(self, tmp_path):
        assert self.second_reader(tmp_path, None, layer("c", "a", "identity {}")) == "intact"
        assert self.second_reader(tmp_path, f'data_layout: "model_parallel" {operator("Negative")}') == "intact"

    @pytest.mark.parametrize(("release", "expected"), [("0.104", 2), ("0.105", -2)])
    def test_up_to_0_104_a_fan_out_copies_other_types(self, release, expected, tmp_path):
        bodies = [("p", "x", "elu {}"), ("a", "p", operator("Negative")), ("b", "p", "identity {}")]
        parts = [layer(name, parent, f"datatype: DOUBLE {body}") for name, parent, body in bodies]
        parts[-1] += layer("c", "b", "datatype: DOUBLE sum {}")
        path = write_model(tmp_path, sample_input(), *parts)
        model = onnxferry.from_lbann(path, inputs={"x": [1]}, outputs=["c"], device="cpu", lbann_version=release)
        assert run(model, {"x_0": np.float32([[2]])})["c_0"] == expected

    def test_a_partly_overwritten_input_is_refused(self, tmp_path):
        parallel = 'data_layout: "model_parallel"'
        parts = [
            layer("p", "x", f"{parallel} elu {{}}"),
            layer("s", "p", f"{parallel} slice {{ slice_points: [0, 1] }}"),
            layer("r", "s", f"{parallel} relu {{}}"),
            layer("late", "p", f"{parallel} elu {{}}"),
        ]
        with pytest.raises(OnnxferryError, match=r"layer 'late'.*in place on a piece of 'p'"):
            onnxferry.from_lbann(
                write_model(tmp_path, sample_input(), *parts), inputs={"x": [2]}, lbann_version="0.105"
            )


FIELDS = ROOT.parent / "shared/lbann/fields.tsv"


@pytest.mark.skipif(not FIELDS.exists(), reason="the table of LBANN's fields is not beside the checkout")
def test_the_schema_has_every_field_of_every_release_with_its_number():
    table = {}
    with FIELDS.open() as file:
        for message, field_name, *cells in csv.reader(file, delimiter="\t"):
            table.setdefault(message, {})[field_name] = cells
    pending = [("Layer", LayerMessage), ("Weights", experiment_messages.WeightsMessage)]
    pending += OperatorParameters.TYPES.items()
    checked = 0
    for name, declared in pending:
        for field_name, cells in table.get(name, {}).items():
            field = declared.FIELDS.get(field_name)
            assert field is not None or declared.LENIENT, f"{name}.{field_name}"
            if field is None:
                continue
            numbers = {int(cell.split(":")[0]) for cell in cells[-2:] if cell != "-"}
            assert not numbers or numbers == {field.number}, f"{name}.{field_name}"
            checked += 1
            # The table's Cutout is the image transform of that name.
            if (
                issubclass(field.item, Message)
                and field.item is not Ignored
                and field_name not in ("cutout", "parameters")
            ):
                pending.append((re.split("[: ]", max(cells))[-1], field.item))
    assert checked > len(table["Layer"]) + len(table["Weights"])
