"""ONNX's text and JSON formats, which onnx itself parses and prints. A file's suffix tells its format."""

import logging
import warnings
from pathlib import Path

import onnx
import webencodings
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnxferry.errors import InputError, OutputError, UnsupportedError, one_line
from onnxferry.graph.scopes import nodes_in_proto, tensors_in_proto
from onnxferry.io.files import first_bytes, reading
from onnxferry.io.lazy_proto import FIRST_BYTE

logger = logging.getLogger(__name__)

# onnx's parser raises the last two for some numbers.
_PARSE_ERRORS = (
    onnx.parser.ParseError,
    text_format.ParseError,
    json_format.Error,
    ValueError,
    TypeError,
    RuntimeError,
    IndexError,
)
_ONNX_SYNTAX = "onnxtxt"


def format_for(path: Path) -> str | None:
    """The text format that a file of this name is written in. None for the binary one."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def is_text_model(path: Path) -> bool:
    """A binary model is read as such under any name."""
    return format_for(path) is not None and not first_bytes(path).startswith(FIRST_BYTE)


def read_text_model(path: Path) -> bytes:
    """The model in the binary format."""
    form = str(format_for(path))
    try:
        with reading(path):
            text, _ = webencodings.decode(path.read_bytes(), "utf-8", "strict")
        return _parsed(text, form).SerializeToString()
    except (RecursionError, DecodeError) as error:
        raise UnsupportedError(f"{path}: the model nests too deep to be read.") from error
    except _PARSE_ERRORS as error:
        raise InputError(f"{path}: this is not a model in ONNX's {form} format: {_cause(error)}") from error


def as_text(proto: onnx.ModelProto, path: Path) -> bytes:
    """The model in the format that `path` asks for."""
    form = str(format_for(path))
    text: bytes = onnx.serialization.registry.get(form).serialize_proto(proto)
    if form == _ONNX_SYNTAX:
        _check_round_trip(proto, text, path)
    return text


def _cause(error: Exception) -> str:
    """onnx's parser gives bytes, and quotes a whole line between the place and the cause."""
    first = error.args[0] if error.args else ""
    text = one_line(first.decode(errors="replace") if isinstance(first, bytes) else str(error))
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


def _parsed(text: str, form: str) -> onnx.ModelProto:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # onnx calls its own syntax experimental.
        return onnx.load_model_from_string(text, form)


def _check_round_trip(proto: onnx.ModelProto, text: bytes, path: Path) -> None:
    """onnx's own syntax lacks some types and fields, which its printer passes over."""
    try:
        again = _parsed(text.decode(), _ONNX_SYNTAX)
        is_whole = onnx.printer.to_text(again) == text.decode() and _tensor_data(again) == _tensor_data(proto)
    except (*_PARSE_ERRORS, DecodeError):
        is_whole = False
    if not is_whole:
        raise OutputError(f"{path}: ONNX's text syntax cannot hold this model exactly. Write .onnx, .txtpb or .json.")
    if any(node.metadata_props or node.doc_string for node in nodes_in_proto(proto)):
        logger.warning(f"{path}: ONNX's text syntax leaves out the nodes' metadata and descriptions.")


def _tensor_data(proto: onnx.ModelProto) -> list[object]:
    inside = (tensor for tensor in tensors_in_proto(proto) if tensor.data_location != tensor.EXTERNAL)
    arrays = map(onnx.numpy_helper.to_array, inside)
    return [array.tolist() if array.dtype == object else array.tobytes() for array in arrays]
