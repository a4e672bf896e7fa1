"""Runs a .tflite file on LiteRT."""

import functools
import importlib
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from onnxferry.data import Data
from onnxferry.errors import MissingExtraError, RunError
from onnxferry.graph.tensors import decoded
from onnxferry.ops.registry import Registry
from onnxferry.runtime.remote import Side, Values
from onnxferry.runtime.sessions import Session
from onnxferry.tensorflow.library import cause_of

_RENAMED = {
    **dict.fromkeys(["AddV2", "BiasAdd"], "ADD"),
    **dict.fromkeys(["RealDiv", "TruncateDiv"], "DIV"),
    **{kind: f"REDUCE_{kind.upper()}" for kind in ("All", "Any", "Max", "Min", "Prod")},
    "PadV2": "PADV2",
    "Rint": "ROUND",
    "Sigmoid": "LOGISTIC",
    "TopKV2": "TOPK_V2",
}


def builtin_name(op_type: str) -> str:
    """LiteRT's name for an op of TensorFlow that it has too, such as FLOOR_MOD for FloorMod."""
    return _RENAMED.get(op_type) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", op_type).upper()


def litert_module(name: str) -> Any:
    """A module of LiteRT's package."""
    try:
        return importlib.import_module(f"ai_edge_litert.{name}")
    except ImportError as error:
        raise MissingExtraError("ai-edge-litert") from error


def litert_side(path: Path, signature: str) -> Side:
    """A signature of the file. In a file without any, the inputs and outputs have the names of their tensors."""
    return Side("LiteRT", path, functools.partial(_open, signature))


def _open(signature: str, path: Path, registry: Registry) -> nullcontext[Session]:
    return nullcontext(litert_session(path.read_bytes(), signature))


def litert_session(content: bytes, signature: str) -> Session:
    try:
        interpreter = litert_module("interpreter").Interpreter(model_content=content)
    except (RuntimeError, ValueError) as error:
        raise RunError(f"LiteRT cannot load the model: {cause_of(error)}") from error

    def run(feeds: Mapping[str, Data]) -> Values:
        try:
            if interpreter.get_signature_list():
                results = interpreter.get_signature_runner(signature)(**feeds)
            else:
                results = _run_by_tensor_names(interpreter, feeds)
        except (RuntimeError, ValueError) as error:
            raise RunError(f"LiteRT cannot run the model: {cause_of(error)}") from error
        return {name: decoded(np.asarray(y)) for name, y in results.items()}

    return run


def _run_by_tensor_names(interpreter: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
    def indices(details: list[dict[str, Any]]) -> dict[str, int]:
        return {each["name"] or f"tensor_{each['index']}": each["index"] for each in details}

    inputs = indices(interpreter.get_input_details())
    for name, index in inputs.items():
        interpreter.resize_tensor_input(index, feeds[name].shape)
    interpreter.allocate_tensors()
    for name, index in inputs.items():
        interpreter.set_tensor(index, feeds[name])
    interpreter.invoke()
    return {name: interpreter.get_tensor(index) for name, index in indices(interpreter.get_output_details()).items()}
