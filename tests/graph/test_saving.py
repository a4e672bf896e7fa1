import errno
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.io import saving

LARGE = np.arange(3000, dtype=np.float32)


def model_with_tensors_everywhere(scale=1):
    def tensor(name, offset):
        return onnx.numpy_helper.from_array(LARGE * scale + offset, name)

    def value(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, LARGE.shape)

    constant = onnx.helper.make_node("Constant", [], ["c"], value=tensor("", 1))
    total = onnx.helper.make_node("Sum", ["c", "inner", "outer"], ["t"])
    branch = onnx.helper.make_graph([constant, total], "branch", [], [value("t")], [tensor("inner", 2)])
    choice = onnx.helper.make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)
    flag = onnx.numpy_helper.from_array(np.array(True), "flag")
    graph = onnx.helper.make_graph([choice], "main", [], [value("y")], [flag, tensor("outer", 3)])
    return ir.from_proto(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=10))


def result(path):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(onnx.load(path)).run(None, {})[0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("external", [False, True])
def test_tensors_at_any_depth_are_written_and_the_model_is_unchanged(external, tmp_path):
    model = model_with_tensors_everywhere()
    before = ir.to_proto(model)
    onnxferry.save(model, tmp_path / "m.onnx", external_data=external)
    np.testing.assert_array_equal(result(tmp_path / "m.onnx"), LARGE * 3 + 6)
    assert set(contents(tmp_path)) == ({"m.onnx", "m.onnx.data"} if external else {"m.onnx"})
    assert ir.to_proto(model) == before


def test_a_model_past_the_limit_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SINGLE_FILE_BYTES", 20_000)
    onnxferry.save(model_with_tensors_everywhere(), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < 2000
    with pytest.raises(OnnxferryError, match="needs external data"):
        onnxferry.save(model_with_tensors_everywhere(), tmp_path / "m.onnx", external_data=False)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_while_writing_leaves_the_earlier_output(fault, external, tmp_path):
    onnxferry.save(model_with_tensors_everywhere(), tmp_path / "m.onnx", external_data=True)
    earlier, model = contents(tmp_path), model_with_tensors_everywhere(scale=2)

    def fail():
        raise fault

    model.graph.initializers["outer"].const_value = ir.LazyTensor(fail, ir.DataType.FLOAT, ir.Shape(LARGE.shape))
    with pytest.raises(OnnxferryError if isinstance(fault, OSError) else KeyboardInterrupt):
        onnxferry.save(model, tmp_path / "m.onnx", external_data=external)
    assert contents(tmp_path) == earlier


@pytest.mark.parametrize("failing_move", range(4))
def test_a_failure_while_moving_files_into_place_is_undone(failing_move, tmp_path, monkeypatch):
    onnxferry.save(model_with_tensors_everywhere(), tmp_path / "m.onnx", external_data=True)
    earlier, moves, replace = contents(tmp_path), iter(range(99)), Path.replace

    def unreliable(source, target):
        if next(moves) == failing_move:
            raise OSError(errno.EIO, "Input/output error")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(OnnxferryError, match="Nothing was changed"):
        onnxferry.save(model_with_tensors_everywhere(scale=2), tmp_path / "m.onnx", external_data=True)
    assert contents(tmp_path) == earlier


def test_an_invalid_model_is_not_written(tmp_path):
    model = model_with_tensors_everywhere()
    model.graph.outputs[0].shape = ir.Shape([7])
    with pytest.raises(OnnxferryError, match="fails onnx's full check"):
        onnxferry.save(model, tmp_path / "m.onnx")
    assert not contents(tmp_path)
