"""Writes examples in the layout of ONNX's backend tests, for other runtimes to test their kernels on."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnxferry.graph.tensors import tensor_of
from onnxferry.io.files import check_output_folder, replacing_folder
from onnxferry.io.saving import save_model
from onnxferry.ops.definition import Op
from onnxferry.ops.testing import ExampleResult, OpTest, declared_model


def check_folder(folder: Path) -> None:
    check_output_folder(folder, _never_replaced)


def export_cases(tests: Sequence[OpTest], folder: Path) -> None:
    """Writes a folder for each case, all of them or none."""
    with replacing_folder(folder, _never_replaced) as draft:
        for op, result in [(test.op, result) for test in tests for result in test.examples]:
            words = f"test {op.domain} {op.name} {f'v{op.version}' if op.version > 1 else ''} {result.example.name}"
            name = re.sub(r"\W+", "_", words, flags=re.ASCII)[:200]
            while (draft / name).exists():
                name += "_"
            _write_case(op, result, draft / name)


def _never_replaced(folder: Path) -> bool:
    """Exported cases look like any other backend tests."""
    return False


def _write_case(op: Op, result: ExampleResult, folder: Path) -> None:
    model, feeds = declared_model(op, result.example, result.results)
    data = folder / "test_data_set_0"
    data.mkdir(parents=True)
    save_model(model, folder / "model.onnx", check=False)
    (folder / "data.json").write_text(json.dumps({"rtol": result.example.rtol, "atol": result.example.atol}))
    for kind, arrays in (("input", feeds), ("output", result.results)):
        for place, (name, array) in enumerate(arrays.items()):
            tensor = ir.serde.serialize_tensor(tensor_of(array, name))
            (data / f"{kind}_{place}.pb").write_bytes(tensor.SerializeToString())
