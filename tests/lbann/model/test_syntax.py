"""Reading model files, in any legal syntax and encoding."""

import codecs
import contextlib
import random

import numpy as np
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.lbann.model import files
from onnxferry.lbann.model.experiment_messages import Experiment
from onnxferry.lbann.model.files import read_experiment
from onnxferry.lbann.model.folder import read_run
from onnxferry.lbann.model.text import parse_text
from tests.lbann.models import operator
from tests.lbann.recordings import DIGITS, RECORDINGS

PLAIN = 'name: "né" parents: "a" parents: "b" freeze: true constant { value: -0.5 num_neurons: 16 num_neurons: 8 }'


def parse_layer(text):
    return parse_text(f"model {{ layer {{ {text} }} }}", Experiment, "file").model.layer[0]


def values(text):
    weights = parse_text(f"model {{ weights {{ value_initializer {{ {text} }} }} }}", Experiment, "file").model.weights
    return weights[0].value_initializer.values.tolist()


def test_plain_syntax():
    layer = parse_layer(PLAIN)
    assert (layer.name, layer.parents, layer.freeze) == ("né", ("a", "b"), True)
    assert (layer.constant.value, layer.constant.num_neurons) == (-0.5, (16, 8))


@pytest.mark.parametrize(
    "text",
    [
        "name: 'n\\303\\251'; parents: ['a', \"b\"], freeze: t constant: < value: -5e-1f, num_neurons: [0x10, 010] >;",
        'name: "n" # }\n "\\u00e9" parents: "a b" freeze: 1 constant { value: - .5 num_neurons: "16  8" }',
        'name\n:\n"n\\xc3\\xA9"parents:"a"parents:[]parents:["b"]freeze:True '
        "constant{value:-0.50 num_neurons:16,num_neurons:8}",
    ],
)
def test_other_spellings_read_the_same(text):
    assert parse_layer(text) == parse_layer(PLAIN)


def test_an_operator_reads_the_same_expanded_or_as_bytes():
    raw = 'type_url: "type.googleapis.com/lbann_data.ScaleOperator" value: "\\t\\000\\000\\000\\000\\000\\000\\004@"'
    for text in (operator("Scale", "constant: 2.5"), f"operator_layer {{ ops: [{{ parameters {{ {raw} }} }}] }}"):
        packed = parse_layer(text).operator_layer.ops[0].parameters
        assert (packed.type_name, packed.content.constant) == ("ScaleOperator", 2.5)


@pytest.mark.parametrize(
    "text",
    [
        "values: 1 values: -2.5 values: 3e2 values: inf values: 5",
        "values: 1\nvalues: -2.5 ;\nvalues: 3e2f # values: 9\nvalues: inf,\nvalues: 5\n",
        "values: [1, -2.5, 3e+2, Infinity, 5]",
        'values: "1 -2.5 +3e2" values: [inf] values: 5',
    ],
)
def test_bulk_values_in_every_form(text):
    assert values(text) == [1, -2.5, 300, np.inf, 5]


def test_bulk_values_across_chunks():
    numbers = np.random.default_rng(0).normal(size=70_000).tolist()
    assert values(" ".join(f"values: {number}" for number in numbers)) == values(f"values: {numbers}") == numbers


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"# note\n{text}".replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: f"# café \x01\n{text}".encode("latin-1"),
        lambda text: " ".join(text.split()).encode(),
    ],
)
def test_resaved_files_read_like_clean_ones(resave, tmp_path):
    (tmp_path / "model.prototext").write_bytes(resave((DIGITS / "experiment.prototext").read_text()))
    assert read_experiment(tmp_path / "model.prototext") == read_experiment(DIGITS / "experiment.prototext")


def test_fields_that_cannot_affect_inference_are_skipped():
    text = """optimizer { future < a: [1, -inf, {b: "}"}] [an.extension]: X > } trainer { novel: 1 }
        model { callback { unheard_of { x: 1 } } summarizer {} layer { name: "a" relu {} } }"""
    assert parse_text(text, Experiment, "file").model.layer[0].name == "a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'layer {\nrelo {}\nname: "a" }',
            r"file:2: layer 'a': unknown layer type or field 'relo'. Did you mean 'relu'",
        ),
        ('layer { name: "a"\nelu {\nalfa: 1 } }', r"file:3: layer 'a': unknown field 'alfa'"),
        ('layer { name: "a"\nelu { alpha: "x" } }', r"file:2: layer 'a': alpha must be a number"),
        ('layer { name: "a" one_hot { size: 1.5 } }', r"size must be a whole number"),
        ('layer { name: "a" elu { alpha: 1 alpha: 2 } }', r"alpha is given twice"),
        ('layer { name: "a" elu { alpha: [1] } }', r"takes one value"),
        ('layer { name: "a" relu: 1 }', r"must be a block"),
        (f'layer {{ name: "a" {operator("Mean")} }}', r"layer 'a': unknown operator 'MeanOperator'"),
        ('layer { name: "a"\nparents "b" }', r"file:2: layer 'a': syntax error"),
        ('layer { name: "a\n}', r"file:1: syntax error"),
        ('layer { name: "a" relu {', r"layer 'a': the file ends inside"),
        ("}", r"closes nothing"),
        ("a {" * 200, r"nested deeper than the limit"),
    ],
)
def test_faults_name_the_line_and_the_layer(text, message):
    with pytest.raises(OnnxferryError, match=message):
        parse_text(f"model {{ {text} }}", Experiment, "file")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no model with layers"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x1f\x8b\x08", "compressed"),
        ("model {}".encode("utf-16-le"), "save it as UTF-8"),
        (RECORDINGS["store-protobin"].model.read_bytes()[:-3], "cut short"),
    ],
)
def test_files_that_are_no_model(content, message, tmp_path):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(OnnxferryError, match=message):
        onnxferry.from_lbann(tmp_path / "model")


def test_a_file_past_the_size_limit_is_not_read(monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    with pytest.raises(OnnxferryError, match="larger than the limit"):
        read_experiment(DIGITS / "experiment.prototext")


class TestFolders:
    MODEL, READER = 'model { layer { name: "%s" input {} } }', 'data_reader { reader { name: "mnist" } }'

    def folder(self, tmp_path, **contents):
        for name, text in contents.items():
            (tmp_path / f"{name}.prototext").write_text(text)
        return tmp_path

    def test_split_files_are_joined(self, tmp_path):
        found = read_run(self.folder(tmp_path, net=self.MODEL % "a", data=self.READER, sgd="optimizer {}"))
        assert (found.model_file.name, found.experiment.data_reader.reader[0].name) == ("net.prototext", "mnist")

    def test_the_copy_that_lbann_saved_is_preferred(self, tmp_path):
        saved = f"# Experiment was run with lbann version: 0.101.0\n{self.MODEL % 'a'}"
        assert read_run(self.folder(tmp_path, a=self.MODEL % "a", model=saved)).experiment.stated_release == "0.101"

    def test_different_models_are_listed(self, tmp_path):
        with pytest.raises(OnnxferryError, match=r"several models here: a\.prototext, b\.prototext"):
            read_run(self.folder(tmp_path, a=self.MODEL % "a", b=self.MODEL % "b"))

    def test_an_empty_folder_is_refused(self, tmp_path):
        with pytest.raises(OnnxferryError, match="no model file"):
            read_run(tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_mutated_files_convert_or_are_refused(seed, tmp_path):
    """Any other exception, or a model that fails onnx's check, is a fault of ours."""
    draw = random.Random(seed)
    words = [
        b"0",
        b"-1",
        b"3",
        b"99999999999",
        b"1e400",
        b"nan",
        b'""',
        b'"x"',
        b"{",
        b"}",
        b"[",
        b"\\",
        b"\xff",
        b"true",
    ]
    converted = 0
    for recording in [RECORDINGS["store-protobin"]] * 20 + draw.sample(list(RECORDINGS.values()), 80):
        data = recording.model.read_bytes()
        if recording.model.suffix == ".protobin":
            at = draw.randrange(len(data))
            data = data[:at] + draw.randbytes(1) + data[at + draw.choice([0, 1, 1, 1]) :]
        else:
            tokens = data.split()
            spots = [at + 1 for at, token in enumerate(tokens) if token.endswith(b":") and b"layer" in tokens[:at]]
            tokens[draw.choice(spots if draw.random() < 0.8 else range(len(tokens)))] = draw.choice(words)
            data = b" ".join(tokens)
        (path := tmp_path / recording.model.name).write_bytes(data)
        model = None
        with contextlib.suppress(OnnxferryError):
            model = onnxferry.from_lbann(path, inputs=recording.facts.get("input_shapes"), no_weights=True)
        if model is not None:
            onnxferry.save(model, tmp_path / "out.onnx")
            converted += 1
    assert 0 < converted < 100
