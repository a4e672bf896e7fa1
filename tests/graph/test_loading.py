import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.io.loading import load_model
from onnxferry.io.tensor_data import StoredTensor
from tests.onnx_models import CASES, cases, normal, on_ort, parse, saved

WEIGHT = normal(40, 40)


def weighted():
    model = parse("g (float[1, 40] x) => (float[1, 40] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return model


def with_external_data(folder, location="weights"):
    model = weighted()
    (folder / "weights").write_bytes(WEIGHT.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("case", cases("control", "custom", "plain", "sequence"), ids=lambda case: case.name)
def test_loading_and_saving_keeps_nodes_and_weights(case, tmp_path):
    onnxferry.save(load_model(case / "model.onnx"), tmp_path / "copy.onnx", check=False)
    before, after = (onnx.load(path).graph for path in (case / "model.onnx", tmp_path / "copy.onnx"))
    assert [(n.op_type, n.input, n.output) for n in after.node] == [(n.op_type, n.input, n.output) for n in before.node]
    stored = [{t.name: numpy_helper.to_array(t).tobytes() for t in graph.initializer} for graph in (before, after)]
    assert stored[0] == stored[1]


def test_large_weights_stay_in_the_model_file(tmp_path):
    tensor = load_model(saved(weighted(), tmp_path / "model.onnx")).graph.initializers["w"].const_value
    assert isinstance(tensor, StoredTensor)
    np.testing.assert_array_equal(tensor.numpy(), WEIGHT)


@pytest.mark.parametrize("make", [weighted, lambda: ir.from_proto(weighted())])
def test_the_callers_model_is_left_unchanged(make):
    given = make()
    own = load_model(given)
    own.graph.initializers["w"].name = own.graph[0].op_type = "changed"
    assert (given if isinstance(given, onnx.ModelProto) else ir.to_proto(given)) == (
        weighted() if isinstance(given, onnx.ModelProto) else ir.to_proto(make())
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(40), "not an ONNX model"),
        (weighted().SerializeToString()[:3000], "cut short"),
    ],
    ids=["empty", "lfs", "html", "zip", "cut"],
)
def test_other_files_get_one_line(content, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(OnnxferryError, match=rf"^[^\n]*model\.onnx: [^\n]*{cause}[^\n]*$"):
        onnxferry.run(tmp_path / "model.onnx")


def test_damaged_files_load_or_are_refused(tmp_path):
    draw, path, refused = random.Random(0), tmp_path / "model.onnx", 0
    wholes = [(CASES / name / "model.onnx").read_bytes() for name in ("control/tf_nested_while", "custom/fused_conv")]
    for _ in range(400):
        data = bytearray(draw.choice([*wholes, weighted().SerializeToString()]))
        for _ in range(draw.randint(1, 4)):
            data[draw.randrange(min(len(data), draw.choice([200, 10**6])))] = draw.randrange(256)
        path.write_bytes(data)
        try:
            load_model(path)
        except OnnxferryError:
            refused += 1
    assert 0 < refused < 400


def test_external_data_is_read(tmp_path):
    x = normal(1, 40)
    np.testing.assert_allclose(onnxferry.run(with_external_data(tmp_path), {"x": x})["y"], x @ WEIGHT, atol=1e-5)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(way, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (secret := tmp_path / "secret").write_bytes(WEIGHT.tobytes())
    (folder / "link").symlink_to(secret)
    with pytest.raises(OnnxferryError, match="outside the model's folder"):
        onnxferry.run(with_external_data(folder, {"parent": "../secret", "absolute": str(secret), "link": "link"}[way]))


def test_short_or_missing_external_data_is_refused(tmp_path):
    path = with_external_data(tmp_path)
    (tmp_path / "weights").write_bytes(bytes(10))
    with pytest.raises(OnnxferryError, match="cut short: it has 10 bytes"):
        onnxferry.run(path)
    (tmp_path / "weights").unlink()
    with pytest.raises(OnnxferryError, match="'w' is missing"):
        onnxferry.run(path)


def test_a_sparse_initializer_keeps_its_values():
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values, places = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert onnxferry.run(model, {"x": np.zeros((2, 3), np.float32)})["y"].tolist() == [[0, 5, 0], [0, 0, 7]]


def test_a_map_keeps_its_type(tmp_path):
    text = "g (float[N, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 9]> (x) }"
    model, feeds = parse(text, ai_onnx_ml=1), {"x": np.float32([[1, 2]])}
    onnxferry.save(model, tmp_path / "copy.onnx", check=False)
    assert onnx.load(tmp_path / "copy.onnx").graph.output[0].type == model.graph.output[0].type
    assert onnxferry.run(model, feeds)["y"] == on_ort(model, feeds)[0] == [{4: 1, 9: 2}]
