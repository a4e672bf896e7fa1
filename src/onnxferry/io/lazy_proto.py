"""Reads a model file without its weights, by walking protobuf's wire format."""

import os
from typing import Any, BinaryIO

import onnx
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from onnxferry.graph.tensors import LARGE_TENSOR_BYTES

#: A model's first field is its IR version.
FIRST_BYTE = b"\x08"
#: The location given to a tensor whose data was left in the model file. No real file has this name.
IN_MODEL_FILE = "\0"
# The fields of each message that can lead to a tensor.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
    "tensor": {9: "raw_data"},
}
_VARINT, _LENGTH = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# protobuf's own limit.
_DEEPEST = 100


class CutShortError(ValueError):
    """A field runs past the end of what holds it."""


def without_weights(file: BinaryIO) -> bytes:
    """The model's bytes, each large tensor's data replaced by its place in the file. ValueError if it is no model."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return _message(file, size, "model", 0)


def nests_too_deep(data: bytes, message: Any = onnx.ModelProto.DESCRIPTOR, depth: int = 0) -> bool:
    """Whether protobuf's limit on nesting is why it refuses these bytes. Its error does not tell that by its type."""
    if depth > _DEEPEST:
        return True
    try:
        fields: Any = UnknownFieldSet(Empty.FromString(data))
    except DecodeError:
        return False
    for field in fields:
        known = message.fields_by_number.get(field.field_number)
        inner = known.message_type if known is not None and field.wire_type == _LENGTH else None
        if inner is not None and nests_too_deep(field.data, inner, depth + 1):
            return True
    return False


def _message(file: BinaryIO, end: int, kind: str, depth: int) -> bytes:
    parts: list[bytes] = []
    copied = position = file.tell()
    while position < end:
        field, wire = divmod(read_varint(file), 8)
        if not field or (wire not in (_VARINT, _LENGTH) and wire not in _FIXED_SIZES):
            raise ValueError("not protobuf")
        number = _FIXED_SIZES[wire] if wire in _FIXED_SIZES else read_varint(file)
        length, start = 0 if wire == _VARINT else number, file.tell()
        if start + length > end:
            raise CutShortError
        inner = _FIELDS[kind].get(field)
        if inner and length >= LARGE_TENSOR_BYTES and depth < _DEEPEST:
            file.seek(copied)
            parts.append(file.read(position - copied))
            file.seek(start)
            if inner == "raw_data":
                parts.append(_reference(start, length))
            else:
                content = _message(file, start + length, inner, depth + 1)
                parts += [field_header(field, len(content)), content]
            copied = start + length
        position = file.seek(start + length)
    file.seek(copied)
    parts.append(file.read(end - copied))
    if kind == "tensor" and len(parts) > 1:
        # The last value of a field wins, and the file may state the default location after the data.
        parts.append(onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL).SerializeToString())
    return b"".join(parts)


def _reference(offset: int, length: int) -> bytes:
    tensor = onnx.TensorProto()
    for key, value in (("location", IN_MODEL_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise CutShortError
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("not protobuf")


def field_header(field: int, length: int) -> bytes:
    """The tag and length that come before a message or bytes field."""
    header = []
    for number in (field << 3 | 2, length):
        while number >= 0x80:
            header.append(number & 0x7F | 0x80)
            number >>= 7
        header.append(number)
    return bytes(header)
