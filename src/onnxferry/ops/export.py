"""Writes examples in the layout of ONNX's backend tests, for other runtimes to test their kernels on."""

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.files import reading
from onnxferry.graph.saving import save_model
from onnxferry.graph.tensors import tensor_of
from onnxferry.ops.definition import Op
from onnxferry.ops.testing import Verdict, declared_model


def check_folder(folder: Path) -> None:
    with reading(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise OnnxferryError(f"{folder}: it exists and is not an empty folder. Choose another.")


def export_cases(cases: Sequence[tuple[Op, Verdict]], folder: Path) -> None:
    """Writes a folder for each case, all of them or none."""
    check_folder(folder)
    try:
        with tempfile.TemporaryDirectory(prefix=".onnxferry-", dir=folder.resolve().parent) as scratch:
            (draft := Path(scratch, "cases")).mkdir()
            for op, verdict in cases:
                words = f"test {op.domain} {op.name} {f'v{op.version}' * (op.version > 1)} {verdict.example.name}"
                name = re.sub(r"\W+", "_", words, flags=re.ASCII)[:200]
                while (draft / name).exists():
                    name += "_"
                _write_case(op, verdict, draft / name)
            draft.replace(folder.resolve())
    except OSError as error:
        raise OnnxferryError(f"{folder}: cannot be written: {str(error.strerror).lower()}.") from error


def _write_case(op: Op, verdict: Verdict, folder: Path) -> None:
    model, feeds = declared_model(op, verdict.example, verdict.results)
    data = folder / "test_data_set_0"
    data.mkdir(parents=True)
    save_model(model, folder / "model.onnx", check=False)
    (folder / "data.json").write_text(json.dumps({"rtol": verdict.example.rtol, "atol": verdict.example.atol}))
    for kind, arrays in (("input", feeds), ("output", verdict.results)):
        for place, (name, array) in enumerate(arrays.items()):
            tensor = ir.serde.serialize_tensor(tensor_of(array, name))
            (data / f"{kind}_{place}.pb").write_bytes(tensor.SerializeToString())
