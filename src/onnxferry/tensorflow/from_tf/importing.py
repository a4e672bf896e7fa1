"""Reads a SavedModel, a Keras file or a .tflite file, as a TensorFlow function."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from onnxferry.errors import InputError, did_you_mean, listed
from onnxferry.io.files import first_bytes, reading
from onnxferry.runtime.remote import Side
from onnxferry.tensorflow.from_tf.conversion import State
from onnxferry.tensorflow.from_tf.sessions import signature_side
from onnxferry.tensorflow.library import cause_of, tf, working
from onnxferry.tensorflow.litert import litert_side
from onnxferry.tensorflow.saving import loadable
from onnxferry.tensorflow.signature import SIGNATURE

# A .keras file is a zip archive, and an .h5 file is HDF5. A .tflite file has its mark after four other bytes.
_KERAS_MARKS, _TFLITE_MARK = (b"PK\x03\x04", b"\x89HDF"), b"TFL3"


class Source:
    """One signature of a model. A Keras file is first exported as a SavedModel, into `scratch`."""

    def __init__(self, path: Path, signature: str | None, scratch: Path) -> None:
        self._path = path
        with reading(path):
            folder = path.parent if path.name in ("saved_model.pb", "saved_model.pbtxt") and path.is_file() else path
            self.files = [file for file in folder.rglob("*") if file.is_file()] if folder.is_dir() else [path]
            self._is_tflite = not folder.is_dir() and _file_format(path) == "tflite"
            if self._is_tflite:
                from onnxferry.tensorflow.from_tf.tflite.reading import LiteFile

                self._loaded: Any = LiteFile(path)
            else:
                self._folder = (
                    loadable(folder, scratch) if folder.is_dir() else _export_keras(path, scratch / "exported")
                )
                self._loaded = self._load()
        self._signature = self._choose(signature, self._loaded.signatures)
        with working():
            #: A concrete function that returns a dict.
            self.function = (
                self._loaded.function(self._signature) if self._is_tflite else self._loaded.signatures[self._signature]
            )

    def _choose(self, wanted: str | None, signatures: Iterable[str]) -> str:
        names = sorted(signatures)
        if not names:
            raise InputError(f"{self._path}: the model has no signature. Save it with `signatures=`.")
        signature = wanted or (names[0] if len(names) == 1 else SIGNATURE)
        if signature not in names:
            hint = did_you_mean(signature, names) or f" Choose one of {listed(names)} with --signature."
            raise InputError(f"{self._path}: the model has no signature {signature!r}.{hint}")
        return signature

    def _load(self) -> Any:
        if not tf.saved_model.contains_saved_model(str(self._folder)):
            inner = sorted(file.parent for file in self._path.glob("*/saved_model.pb"))
            advice = f"Did you mean {inner[-1]}?" if inner else "Give a SavedModel's folder, or a Keras file."
            raise InputError(f"{self._path}: this folder holds no saved_model.pb. {advice}")
        if any(not file.stat().st_size for file in self._folder.glob("saved_model.pb")):
            raise InputError(f"{self._path}: its saved_model.pb is empty. Copy or export the model again.")
        try:
            with working():
                return tf.saved_model.load(str(self._folder))
        except (tf.errors.OpError, OSError, ValueError, RuntimeError, KeyError, IndexError, DecodeError) as error:
            raise InputError(f"{self._path}: TensorFlow cannot load it: {cause_of(error)}") from error

    def side(self, states: Sequence[State]) -> Side:
        """What the conversion is compared with."""
        if self._is_tflite:
            return litert_side(self._path, self._signature)
        return signature_side(self._folder, self._signature, states)


def _file_format(path: Path) -> str:
    head = first_bytes(path)
    if head[4:8] == _TFLITE_MARK:
        return "tflite"
    if head.startswith(_KERAS_MARKS):
        return "keras"
    raise InputError(
        f"{path}: this is neither a SavedModel's folder nor a Keras file (.keras or .h5) nor a .tflite file."
    )


def _export_keras(path: Path, folder: Path) -> Path:
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    # Keras goes by the suffix, in lower case.
    readable = path if path.suffix == path.suffix.lower() else folder.with_suffix(path.suffix.lower())
    if readable != path:
        readable.symlink_to(path.resolve())
    try:
        with working(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            import keras

            # Safe mode refuses layers that would run code from the file.
            keras.saving.load_model(readable, compile=False, safe_mode=True).export(str(folder), verbose=False)
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{path}: Keras cannot load and export it: {cause_of(error)} "
            "If it has layers of your own, call `model.export(FOLDER)` where they are defined, and convert that folder."
        ) from error
    return folder
