"""Reads protobuf's binary format into typed messages. protobuf splits the bytes into fields; the schema names them."""

import io
from typing import Any, TypeVar

import numpy as np
from google.protobuf import empty_pb2, unknown_fields
from google.protobuf.message import DecodeError

from onnxferry.errors import InputError, did_you_mean
from onnxferry.io.lazy_proto import read_varint
from onnxferry.lbann.model.limits import MAX_LAYERS
from onnxferry.lbann.model.schema import WRAPPERS, Cardinality, Field, Message, Packed, Place

M = TypeVar("M", bound=Message)

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_NUMBERED: dict[type[Message], dict[int, Field]] = {}


class WireError(Exception):
    """The bytes are not the message that they should be."""


def parse_binary(data: bytes, root: type[M], file: str) -> M:
    try:
        return _message(data, root, Place(file))
    except WireError as error:
        raise InputError(f"{file}: {error}") from error


def unpack(packed: Packed) -> None:
    """Fills in the content of an Any that was given as a type URL and bytes."""
    if kind := content_type(packed, packed.type_name or packed.type_url):
        packed.content = _message(packed.value, kind, packed.place)


def content_type(packed: Packed, url: str) -> type[Message] | None:
    """Notes on an Any the type that the URL names. Only a lenient one may have an unknown type."""
    name = packed.type_name = url.rpartition("/")[2].removeprefix("lbann_data.")
    if name not in packed.TYPES and not packed.LENIENT:
        raise WireError(f"unknown operator {name!r}.{did_you_mean(name, packed.TYPES)}")
    return packed.TYPES.get(name)


def too_many(field: Field) -> str:
    return f"there are more {field.name} entries than the limit of {MAX_LAYERS:,}."


def _message(data: bytes, kind: type[M], place: Place) -> M:
    message = kind(place=place)
    fields = _by_number(kind)
    try:
        # In order of number, which puts a name before any fault.
        for number, entries in sorted(_split(data).items()):
            field = fields.get(number)
            if field is not None:
                setattr(message, field.name, _value(field, entries, place))
            elif kind.LENIENT:
                message.skipped |= {str(number)}
            else:
                raise WireError(f"field number {number} is unknown to LBANN 0.104 and 0.105.")
        if isinstance(message, Packed):
            unpack(message)
    except WireError as error:
        if kind.NOUN and message.has("name"):
            raise WireError(f"{kind.NOUN} {vars(message)['name']!r}: {error}") from error
        raise
    return message


def _by_number(kind: type[Message]) -> dict[int, Field]:
    if kind not in _NUMBERED:
        _NUMBERED[kind] = {field.number: field for field in kind.FIELDS.values() if field.number is not None}
    return _NUMBERED[kind]


def _split(data: bytes) -> dict[int, list[tuple[int, Any]]]:
    entries: dict[int, list[tuple[int, Any]]] = {}
    if data:
        try:
            holder = empty_pb2.Empty.FromString(data)
            for entry in unknown_fields.UnknownFieldSet(holder):  # type: ignore[attr-defined]
                entries.setdefault(entry.field_number, []).append((entry.wire_type, entry.data))
        except (DecodeError, ValueError) as error:
            raise WireError("the binary data is damaged or cut short.") from error
    return entries


def _value(field: Field, entries: list[tuple[int, Any]], place: Place) -> object:
    if field.cardinality is Cardinality.WRAPPED:
        return _message(b"".join(_chunks(field, entries)), WRAPPERS[field.item], place).value  # type: ignore[attr-defined]
    if issubclass(field.item, Message):
        if field.cardinality is Cardinality.ONE:
            # protobuf merges the pieces of a message that comes more than once.
            return _message(b"".join(_chunks(field, entries)), field.item, place)
        if len(entries) > MAX_LAYERS:
            raise WireError(too_many(field))
        return tuple(_message(chunk, field.item, place) for chunk in _chunks(field, entries))
    items: list[Any]
    if field.item is float:
        with np.errstate(invalid="ignore"):
            numbers = np.concatenate([_floats(field, *entry) for entry in entries]).astype(np.float64)
        if field.cardinality is Cardinality.BULK:
            return numbers
        items = numbers.tolist()
    elif field.item is bytes:
        items = _chunks(field, entries)
    elif field.item is str:
        items = [chunk.decode("utf-8", "surrogateescape") for chunk in _chunks(field, entries)]
        items = [name for item in items for name in item.split()] if field.spaced else items
    else:
        convert: Any = field.item
        items = [convert(number) for entry in entries for number in _integers(field, *entry)]
    if field.cardinality is Cardinality.REPEATED:
        return tuple(items)
    if not items:
        raise _wrong_type(field)
    return items[-1]


def _chunks(field: Field, entries: list[tuple[int, Any]]) -> list[bytes]:
    if any(wire_type != _DELIMITED for wire_type, _ in entries):
        raise _wrong_type(field)
    return [data for _, data in entries]


def _floats(field: Field, wire_type: int, data: Any) -> np.ndarray:
    width, fixed = (4, _FIXED32) if field.single_precision else (8, _FIXED64)
    if wire_type == fixed:
        data = data.to_bytes(width, "little")
    elif wire_type != _DELIMITED or field.cardinality is Cardinality.ONE or len(data) % width:
        raise _wrong_type(field)
    return np.frombuffer(data, f"<f{width}")


def _integers(field: Field, wire_type: int, data: Any) -> list[int]:
    if wire_type == _VARINT:
        numbers = [data]
    elif wire_type == _DELIMITED and field.cardinality is Cardinality.REPEATED:
        numbers, packed = [], io.BytesIO(data)
        try:
            while packed.tell() < len(data):
                numbers.append(read_varint(packed))
        except ValueError as error:
            raise _wrong_type(field) from error
    else:
        raise _wrong_type(field)
    return [(number + 2**63) % 2**64 - 2**63 for number in numbers]


def _wrong_type(field: Field) -> WireError:
    return WireError(f"{field.name} does not have the type that LBANN 0.104 and 0.105 give it.")
