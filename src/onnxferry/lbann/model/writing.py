"""Writes messages in protobuf's text syntax, with the fields that 0.104 and 0.105 read."""

from collections.abc import Iterator
from typing import Any

from onnxferry.lbann.model.schema import Cardinality, Choice, Field, Message, Packed

# Control characters, and the surrogates that stand for bytes which were not UTF-8.
_ESCAPES = {code: f"\\{code & 0xFF:03o}" for code in [*range(32), *range(0xDC80, 0xDD00)]}
_ESCAPES |= {ord("\\"): "\\\\", ord('"'): '\\"'}


def inline_text(message: Message) -> str:
    """The fields on one line. Those at their defaults are left out."""
    return " ".join(_entries(message))


def block_text(name: str, message: Message, indent: str = "") -> str:
    """The message as a field of this name, with a line for each of its own fields."""
    return "".join([f"{indent}{name} {{\n", *(f"{indent}  {entry}\n" for entry in _entries(message)), f"{indent}}}\n"])


def _entries(message: Message) -> Iterator[str]:
    if isinstance(message, Packed) and message.content is not None:
        yield f"[type.googleapis.com/lbann_data.{message.type_name}] {_braced(message.content)}"
        return
    for name, value in message.given().items():
        field = message.FIELDS[name]
        if field.number is not None and value is not None:
            yield from _field_entries(field, value)


def _field_entries(field: Field, value: Any) -> Iterator[str]:
    if issubclass(field.item, Message):
        items = value if field.cardinality is Cardinality.REPEATED else [value]
        yield from (f"{field.name} {_braced(item)}" for item in items)
    elif field.cardinality is Cardinality.WRAPPED:
        yield f"{field.name} {{ value: {_literal(field, value)} }}"
    elif field.cardinality is Cardinality.ONE:
        if value:
            yield f"{field.name}: {_literal(field, value)}"
    elif len(value) == 1:
        yield f"{field.name}: {_literal(field, value[0])}"
    elif len(value):
        yield f"{field.name}: [{', '.join(_literal(field, item) for item in value)}]"


def _braced(message: Message) -> str:
    text = inline_text(message)
    return f"{{ {text} }}" if text else "{}"


def _literal(field: Field, value: Any) -> str:
    if field.item is bool:
        return "true" if value else "false"
    if field.item is Choice:
        return str(value)
    if field.item is str:
        return '"' + value.translate(_ESCAPES) + '"'  # type: ignore[no-any-return]
    return repr(field.item(value))
