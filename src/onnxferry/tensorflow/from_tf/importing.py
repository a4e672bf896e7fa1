"""Reads a SavedModel or a Keras file, has tf2onnx convert it, and runs it for comparison."""

import contextlib
import importlib.util
import io
import os
import re
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxferry.errors import OnnxferryError, did_you_mean, listed
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.editing import replace_node
from onnxferry.io.files import reading
from onnxferry.io.loading import load_model
from onnxferry.io.saving import tensor_slots
from onnxferry.runtime.remote import Side
from onnxferry.tensorflow.library import MissingExtraError, cause_of, tf, working
from onnxferry.tensorflow.saving import SIGNATURE, loadable
from onnxferry.tensorflow.sessions import signature_side

_OPSET = 17
# tf2onnx converts these ops only when it may use a domain, which it then also uses for ops that the standard has.
_DOMAINS = {
    "com.microsoft:1": {"MatrixInverse"},
    "ai.onnx.contrib:1": {
        *("StringSplit", "StringSplitV2", "StringToHashBucketFast", "StaticRegexReplace", "StringJoin", "ReduceJoin")
    },
}
# Past this size of the variables, tf2onnx must keep them outside its protobuf messages.
LARGE_BYTES = 2**30
# For large models tf2onnx calls a function by a name that NumPy 2 has dropped.
_TF2ONNX = "import numpy; numpy.product = numpy.prod; import tf2onnx.convert; tf2onnx.convert.main()"
_ZIPPED_MODEL = "__MODEL_PROTO.onnx"
_MAGIC = {b"PK\x03\x04": ".keras", b"\x89HDF": ".h5"}


class Source:
    """One signature of a SavedModel. A Keras file is first exported as one, into `scratch`."""

    def __init__(self, path: Path, signature: str | None, scratch: Path) -> None:
        if importlib.util.find_spec("tf2onnx") is None:
            raise MissingExtraError("tf2onnx")
        self._path, self._scratch = path, scratch
        with reading(path):
            folder = path.parent if path.name in ("saved_model.pb", "saved_model.pbtxt") and path.is_file() else path
            self.files = [file for file in folder.rglob("*") if file.is_file()] if folder.is_dir() else [path]
            self._folder = loadable(folder, scratch) if folder.is_dir() else _export_keras(path, scratch / "exported")
            self._loaded = self._load()
        names = sorted(self._loaded.signatures)
        self._signature = signature or (names[0] if len(names) == 1 else SIGNATURE)
        if not names:
            raise OnnxferryError(f"{path}: the model has no signature. Save it with `signatures=`.")
        if self._signature not in names:
            hint = did_you_mean(self._signature, names) or f" Choose one of {listed(names)} with --signature."
            raise OnnxferryError(f"{path}: the model has no signature {self._signature!r}.{hint}")

    def _load(self) -> Any:
        if not tf.saved_model.contains_saved_model(str(self._folder)):
            inner = sorted(file.parent for file in self._path.glob("*/saved_model.pb"))
            advice = f"Did you mean {inner[-1]}?" if inner else "Give a SavedModel's folder, or a Keras file."
            raise OnnxferryError(f"{self._path}: this folder holds no saved_model.pb. {advice}")
        if any(not file.stat().st_size for file in self._folder.glob("saved_model.pb")):
            raise OnnxferryError(f"{self._path}: its saved_model.pb is empty. Copy or export the model again.")
        try:
            with working():
                return tf.saved_model.load(str(self._folder))
        except (tf.errors.OpError, OSError, ValueError, RuntimeError, KeyError, IndexError, DecodeError) as error:
            raise OnnxferryError(f"{self._path}: TensorFlow cannot load it: {cause_of(error)}") from error

    def to_onnx(self) -> ir.Model:
        """What tf2onnx makes of it, with the weights in memory. Ops that it does not know keep their names."""
        function = self._loaded.signatures[self._signature]
        specs = tf.nest.flatten(function.structured_input_signature)
        if unranked := sorted(str(spec.name) for spec in specs if spec.shape.rank is None):
            # tf2onnx would take such an input for a scalar.
            raise OnnxferryError(
                f"{self._path}: ONNX needs the rank of each input, and the signature has none for {listed(unranked)}. "
                "Save it with a shape such as tf.TensorSpec([None, None])."
            )
        graph = function.graph.as_graph_def()
        ops = {node.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for node in nodes}
        domains = [domain for domain, needing in _DOMAINS.items() if ops & needing]
        large = sum(file.stat().st_size for file in self._folder.glob("variables/*")) > LARGE_BYTES
        out = self._scratch / "converted"
        arguments = [
            f"--saved-model={self._folder.absolute()}",
            f"--signature_def={self._signature}",
            f"--output={out}",
        ]
        arguments += [f"--opset={_OPSET}", *["--large_model"] * large]
        arguments += [f"--extra_opset={','.join(domains)}"] if domains else []
        # In a process of its own, tf2onnx can neither print nor change TensorFlow's settings here.
        done = subprocess.run(
            [sys.executable, "-P", "-c", _TF2ONNX, *arguments],
            env={**os.environ, "PYTHONHASHSEED": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            raise OnnxferryError(f"{self._path}: tf2onnx cannot convert it: {_complaint(done.stderr, done.returncode)}")
        model = load_model(_unzipped(out) if large else out)
        for slot in list(tensor_slots(model)):
            if isinstance(tensor := slot.tensor, ir.ExternalTensor):
                slot.put(ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name))
        _replace_erfc(model)
        # It holds the names of temporary files.
        model.meta.clear()
        return model

    def side(self) -> Side:
        return signature_side(self._folder, self._signature)


def _export_keras(path: Path, folder: Path) -> Path:
    if path.exists() and not path.is_file():
        raise OnnxferryError(f"{path}: this is not an ordinary file. Save the model to one first.")
    with path.open("rb") as file:
        head = file.read(4)
    if head not in _MAGIC:
        fault = (
            "this is neither a SavedModel's folder nor a Keras file (.keras or .h5)" if head else "the file is empty"
        )
        raise OnnxferryError(f"{path}: {fault}.")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    try:
        with working(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            import keras

            # Safe mode refuses layers that would run code from the file.
            keras.saving.load_model(path, compile=False, safe_mode=True).export(str(folder), verbose=False)
    except MemoryError:
        raise
    except Exception as error:
        raise OnnxferryError(
            f"{path}: Keras cannot load and export it: {cause_of(error)} "
            "If it has layers of your own, call `model.export(FOLDER)` where they are defined, and convert that folder."
        ) from error
    return folder


def _replace_erfc(model: ir.Model) -> None:
    """Keras's GELU is made of this op, which tf2onnx leaves as it is."""
    taken = scopes.taken_names(model)
    for node in [node for node in scopes.nodes(model) if (node.domain, node.op_type) == ("", "Erfc")]:
        b, (x,) = Builder(taken), node.inputs
        one = b.CastLike(b.Constant(value_float=1.0), x)
        replace_node(node, b, [b.Sub(one, b.Erf(x))])


def _unzipped(archive: Path) -> Path:
    folder = archive.with_name("unzipped")
    with zipfile.ZipFile(archive) as zipped:
        zipped.extractall(folder)
    archive.unlink()
    return folder / _ZIPPED_MODEL


def _complaint(log: str, status: int) -> str:
    """The nodes that tf2onnx failed on, and its last error."""
    nodes = re.findall(r"Failed to convert node '([^']*)'", log)
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", log, re.MULTILINE)
    cause = errors[-1][:400] if errors else f"it ended with status {status}"
    return f"at {listed(nodes)}: {cause}" if nodes else cause
