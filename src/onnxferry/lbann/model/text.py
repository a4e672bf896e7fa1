"""Reads protobuf's text format straight into typed messages.

protobuf's own Python parser needs one exact schema, and is ten times too slow for models with embedded weights.
"""

import re
from typing import Any, NoReturn, TypeVar

import numpy as np

from onnxferry import progress
from onnxferry.errors import InputError, did_you_mean
from onnxferry.lbann.model import binary, literals
from onnxferry.lbann.model.limits import MAX_LAYERS, MAX_NESTING
from onnxferry.lbann.model.literals import DECIMAL, GAP, SCALAR
from onnxferry.lbann.model.schema import (
    WRAPPERS,
    Cardinality,
    Field,
    Ignored,
    Message,
    NumberArray,
    Packed,
    Place,
    message_field,
)

M = TypeVar("M", bound=Message)

_SEPARATOR = rf"(?:{GAP}[,;])?"
_NAME = r"[A-Za-z_]\w*+|\[[\w\s./%~!$&()*+,;=-]++\]"
# One match is a whole scalar field, the head of a message or list, or the end of a message.
_ENTRY = re.compile(
    rf"{GAP}(?:({_NAME}){GAP}(?::{GAP}({SCALAR}){_SEPARATOR}|(?::{GAP})?([{{<\[]))|([}}>]|\Z))", re.ASCII
)
_ITEM = re.compile(rf"{GAP}(?:({SCALAR})|([{{<]))", re.ASCII)
_AFTER_ITEM = re.compile(rf"{GAP}([,\]])", re.ASCII)
_EMPTY_LIST = re.compile(rf"{GAP}\]", re.ASCII)
_NEXT_SEPARATOR = re.compile(rf"{GAP}[,;]", re.ASCII)
_GAP = re.compile(GAP, re.ASCII)
_BULK_ITEMS = re.compile(rf"(?:\s*+{DECIMAL}\s*+,){{1,65536}}+", re.ASCII)
# The rest of a block up to four deep, with no strings or comments that could hide a bracket.
_PLAIN_BLOCK = re.compile(r"(?:[^{}<>\"'#]{1,400}+|\{" * 4 + r"\}" + r"){0,20}+\}" * 4)
_PLAIN_NAME = re.compile(r'"[\w.-]++"', re.ASCII)
_REMEMBERED_LENGTH = 1000
_CLOSERS = {"{": "}", "<": ">"}
_PROGRESS_STEP = 1 << 20


def parse_text(text: str, root: type[M], file: str) -> M:
    with progress.task(f"Reading {file}", len(text)) as advance:
        return _Parser(text, file, advance).message(root, "")


class _Parser:
    def __init__(self, text: str, file: str, advance: progress.Advance) -> None:
        self._text, self._file, self._advance = text, file, advance
        self._position = self._reported = 0
        self._line, self._line_position = 1, 0
        self._open: list[Message] = []
        self._blocks: dict[tuple[type[Message], str], Any] = {}
        # A fault inside a layer waits until the layer's name has been read.
        self._fault: tuple[int, str] | None = None

    def message(self, kind: type[M], closer: str) -> M:
        message = kind.__new__(kind)
        values = message.__dict__
        values["place"] = self._place()
        self._open.append(message)
        if len(self._open) > MAX_NESTING:
            self._fail(self._position, f"messages are nested deeper than the limit of {MAX_NESTING}.")
        text, fields = self._text, kind.FIELDS
        lists: dict[str, list[Any]] = {}
        while True:
            entry = _ENTRY.match(text, self._position) or self._syntax_error("a field such as `name: value`")
            name, scalar, opener, end = entry.groups()
            self._position = entry.end()
            if name is None:
                break
            field = fields.get(name) or self._undeclared(message, name, entry.start(1))
            if scalar is not None:
                if (
                    field is not None
                    and field.item is str
                    and _PLAIN_NAME.fullmatch(scalar)
                    and field.name not in values
                ):
                    # The commonest entry by far, which needs no decoding and no splitting.
                    if field.cardinality is Cardinality.ONE:
                        values[field.name] = scalar[1:-1]
                        continue
                    if field.spaced:
                        lists.setdefault(field.name, []).append(scalar[1:-1])
                        continue
                if field is not None:
                    self._scalar(message, lists, field, scalar, entry.start(2))
                    if field.cardinality is Cardinality.BULK:
                        self._bulk_fields(lists, field)
                continue
            if opener == "[":
                self._list(message, lists, field)
            else:
                self._nested(message, lists, field, opener)
            if separator := _NEXT_SEPARATOR.match(text, self._position):
                self._position = separator.end()
        if end != closer:
            self._unbalanced(message, end)
        self._finish(message, lists)
        return message

    def _finish(self, message: Message, lists: dict[str, list[Any]]) -> None:
        for name, items in lists.items():
            bulk = message.FIELDS[name].cardinality is Cardinality.BULK
            message.__dict__[name] = np.hstack(items) if bulk else tuple(items)
        if isinstance(message, Packed) and message.content is None:
            try:
                binary.unpack(message)
            except binary.WireError as error:
                self._refuse(self._position, str(error))
        if self._fault and message.NOUN:
            self._fail(*self._fault)
        self._open.pop()

    def _undeclared(self, message: Message, name: str, position: int) -> Field | None:
        if isinstance(message, Packed) and name[0] == "[":
            try:
                if kind := binary.content_type(message, "".join(name[1:-1].split())):
                    return message_field("content", kind, None)
            except binary.WireError as error:
                self._refuse(position, str(error))
        elif message.LENIENT:
            if name not in message.skipped and len(message.skipped) < 1000:
                message.skipped |= {name}
        else:
            what = "layer type or field" if message.NOUN == "layer" else "field"
            self._refuse(position, f"unknown {what} {name!r}.{did_you_mean(name, message.FIELDS)}")
        return None

    def _scalar(self, message: Message, lists: dict[str, list[Any]], field: Field, token: str, position: int) -> None:
        convert = literals.CONVERTERS.get(field.item)
        try:
            if convert is None:
                raise ValueError("a block in { }")
            if field.cardinality is Cardinality.ONE or field.cardinality is Cardinality.WRAPPED:
                self._set(message, field, convert(token), position)
                return
            items = lists.setdefault(field.name, [])
            if field.spaced:
                names = literals.to_str(token).split()
                items += names
                if len(names) > 1:
                    message.quoted |= {field.name}
            elif field.item in (int, float) and literals.is_string(token):
                items += _spaced_numbers(field, literals.to_str(token))
                message.quoted |= {field.name}
            else:
                items.append(convert(token))
        except ValueError as error:
            self._refuse(position, f"{field.name} must be {error}, not {_shortened(token)}.")

    def _nested(self, message: Message, lists: dict[str, list[Any]], field: Field | None, opener: str) -> None:
        start, closer = self._position, _CLOSERS[opener]
        if field is None:
            self.message(Ignored, closer)
        elif field.cardinality is Cardinality.WRAPPED:
            self._set(message, field, self.message(WRAPPERS[field.item], closer).value, start)  # type: ignore[attr-defined]
        elif not issubclass(field.item, Message):
            self._refuse(start, f"{field.name} takes a value, not a block.")
            self.message(Ignored, closer)
        elif field.cardinality is Cardinality.ONE:
            self._set(message, field, self._remembered(field.item, closer), start)
        else:
            items = lists.setdefault(field.name, [])
            items.append(self.message(field.item, closer))
            if len(items) > MAX_LAYERS:
                self._fail(start, binary.too_many(field))

    def _remembered(self, kind: type[M], closer: str) -> M:
        """Large models repeat the same few blocks of parameters, which are then parsed once."""
        block = _PLAIN_BLOCK.match(self._text, self._position) if self._open[-1].NOUN and closer == "}" else None
        if block is None or block.end() - block.start() > _REMEMBERED_LENGTH:
            return self.message(kind, closer)
        key = kind, block[0]
        if key in self._blocks:
            self._position = block.end()
        else:
            self._blocks[key] = self.message(kind, closer)
        return self._blocks[key]  # type: ignore[no-any-return]

    def _list(self, message: Message, lists: dict[str, list[Any]], field: Field | None) -> None:
        if field is not None and field.cardinality in (Cardinality.ONE, Cardinality.WRAPPED):
            self._refuse(self._position, f"{field.name} takes one value, not a list.")
            field = None
        if empty := _EMPTY_LIST.match(self._text, self._position):
            self._position = empty.end()
            return
        while True:
            if field is not None and field.cardinality is Cardinality.BULK:
                self._bulk(lists, field, _BULK_ITEMS, ",")
            item = _ITEM.match(self._text, self._position) or self._syntax_error("a value")
            self._position = item.end()
            if item[2]:
                self._nested(message, lists, field, item[2])
            elif field is not None:
                self._scalar(message, lists, field, item[1], item.start(1))
            after = _AFTER_ITEM.match(self._text, self._position) or self._syntax_error("`,` or `]`")
            self._position = after.end()
            if after[1] == "]":
                return

    def _bulk_fields(self, lists: dict[str, list[Any]], field: Field) -> None:
        run = re.compile(rf"(?:\s*+{field.name}:\s*+{DECIMAL}(?=\s++[^\s,;#])){{1,65536}}+", re.ASCII)
        self._bulk(lists, field, run, f"{field.name}:")

    def _bulk(self, lists: dict[str, list[Any]], field: Field, run: re.Pattern[str], between: str) -> None:
        """Reads plainly written numbers many at a time; whatever else follows takes the ordinary way."""
        while match := run.match(self._text, self._position):
            lists.setdefault(field.name, []).append(np.array(match[0].replace(between, " ").split(), np.float64))
            self._position = match.end()
            self._report()

    def _set(self, message: Message, field: Field, value: object, position: int) -> None:
        earlier = message.__dict__.get(field.name)
        # Old example files repeat settings such as num_epochs, where the last can safely win.
        harmless = field.item is Ignored or (message.LENIENT and not isinstance(value, Message))
        if earlier and earlier != value and not harmless:
            self._refuse(position, f"{field.name} is given twice. Remove one.")
        message.__dict__[field.name] = value

    def _place(self) -> Place:
        self._line += self._text.count("\n", self._line_position, self._position)
        self._line_position = self._position
        if self._position - self._reported > _PROGRESS_STEP:
            self._report()
        return Place(self._file, self._line)

    def _report(self) -> None:
        self._advance(self._position - self._reported)
        self._reported = self._position

    def _unbalanced(self, message: Message, found: str) -> NoReturn:
        if not found:
            cause = f"the file ends inside the block that opens on line {message.place.line}. Is it cut short?"
        elif len(self._open) == 1:
            cause = f"syntax error: this `{found}` closes nothing."
        else:
            cause = f"syntax error: `{found}` does not match the bracket on line {message.place.line}."
        self._fail(*self._fault or (self._position, cause))

    def _syntax_error(self, expected: str) -> NoReturn:
        position = _GAP.match(self._text, self._position).end()  # type: ignore[union-attr]
        found = self._text[position : position + 200].partition("\n")[0].strip()
        found = _shortened(found) if found else "the end of the file"
        self._fail(*self._fault or (position, f"syntax error: expected {expected}, found {found}."))

    def _refuse(self, position: int, cause: str) -> None:
        if not any(message.NOUN for message in self._open):
            self._fail(position, cause)
        self._fault = self._fault or (position, cause)

    def _fail(self, position: int, cause: str) -> NoReturn:
        place = Place(self._file, self._text.count("\n", 0, position) + 1)
        owners = (f"{m.NOUN} {m.__dict__['name']!r}: " for m in reversed(self._open) if m.NOUN and m.has("name"))
        raise InputError(f"{place}: {next(owners, '')}{cause}")


def _spaced_numbers(field: Field, text: str) -> list[int] | list[float] | list[NumberArray]:
    if field.item is int:
        return literals.spaced_ints(text)
    numbers = literals.spaced_floats(text)
    return [numbers] if field.cardinality is Cardinality.BULK else [float(number) for number in numbers]


def _shortened(token: str) -> str:
    shown = "".join(character if character.isprintable() else "?" for character in token[:60])
    return f"`{shown}{'...' if len(token) > 60 else ''}`"
