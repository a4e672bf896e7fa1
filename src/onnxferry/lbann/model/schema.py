"""Declares LBANN's protobuf messages as Python classes, for all releases at once.

One class takes every spelling that a field has had: a list may be repeated or one space-separated string, and a
wrapped number may be bare. Field numbers are those of 0.104 and 0.105, the only releases with binary model files.
"""

import enum
import inspect
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

# A list of numbers that may hold millions, so it is read in bulk.
NumberArray = NDArray[np.float64]


class Choice(str):
    """An enum's value as the file gives it: its name, or its number in digits."""


class Cardinality(enum.Enum):
    ONE = enum.auto()
    WRAPPED = enum.auto()
    REPEATED = enum.auto()
    BULK = enum.auto()


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    item: type
    cardinality: Cardinality
    number: int | None
    single_precision: bool = False
    # Each string of the list may hold several names with spaces between.
    spaced: bool = False


@dataclass(frozen=True)
class _Wire:
    number: int | None
    single_precision: bool
    spaced: bool


def wire(number: int | None = None, *, single_precision: bool = False, spaced: bool = False) -> Any:
    """Declares a field. One without a number exists in text files alone."""
    return _Wire(number, single_precision, spaced)


@dataclass(frozen=True, slots=True)
class Place:
    """Where something stands in a model file. A binary file has no lines."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class Message:
    """A parsed message. An absent field reads as protobuf's default; an absent wrapper or message as None.

    Annotate a field as `T`, `T | None` (a wrapper or a message), `tuple[T, ...]` or `NumberArray`. A `lenient` message
    skips the fields that it does not declare, and any other refuses them.
    """

    FIELDS: ClassVar[dict[str, Field]] = {}
    LENIENT: ClassVar[bool] = False
    # What errors call a message that has a name, such as "layer".
    NOUN: ClassVar[str | None] = None

    place: Place = Place("")
    # The undeclared fields that a lenient message held: names from a text file, numbers in digits from a binary one.
    skipped: frozenset[str] = frozenset()
    # The lists that were given as space-separated strings.
    quoted: frozenset[str] = frozenset()

    def __init_subclass__(cls, *, lenient: bool = False) -> None:
        cls.LENIENT = lenient
        cls.FIELDS = dict(cls.FIELDS)
        annotations = inspect.get_annotations(cls, eval_str=True)
        for name, declared in list(vars(cls).items()):
            if isinstance(declared, _Wire):
                cls.FIELDS[name] = _field(name, annotations[name], declared)
                setattr(cls, name, _default(cls.FIELDS[name]))

    def __init__(self, **values: Any) -> None:
        self.__dict__.update(values)

    def has(self, name: str) -> bool:
        """Whether the file gave this field, declared or not."""
        return name in self.__dict__ or name in self.skipped

    def given(self) -> dict[str, Any]:
        """The declared fields that the file gave."""
        return {name: value for name, value in self.__dict__.items() if name in self.FIELDS}

    def replace(self, **values: Any) -> Self:
        return type(self)(**{**self.__dict__, **values})

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        names = self.given().keys() | other.given().keys()
        pairs: list[tuple[Any, Any]] = [(getattr(self, name, None), getattr(other, name, None)) for name in names]
        return all(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b for a, b in pairs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


def _field(name: str, annotation: Any, declared: _Wire) -> Field:
    item, cardinality = annotation, Cardinality.ONE
    if annotation == NumberArray:
        item, cardinality = float, Cardinality.BULK
    elif typing.get_origin(annotation) is tuple:
        item, cardinality = typing.get_args(annotation)[0], Cardinality.REPEATED
    elif isinstance(annotation, types.UnionType):
        item = typing.get_args(annotation)[0]
        cardinality = Cardinality.ONE if issubclass(item, Message) else Cardinality.WRAPPED
    return Field(name, item, cardinality, declared.number, declared.single_precision, declared.spaced)


def _default(field: Field) -> object:
    if field.cardinality is Cardinality.BULK:
        return np.empty(0)
    if field.cardinality is Cardinality.REPEATED:
        return ()
    if field.cardinality is Cardinality.WRAPPED or issubclass(field.item, Message):
        return None
    return field.item()


class Empty(Message):
    """A message without fields."""


class Ignored(Message, lenient=True):
    """A message whose content cannot affect inference."""


class Packed(Message):
    """protobuf's Any. Readers unpack it, whichever way it was written, into `type_name` and `content`.

    A lenient one has no content if its type is unknown.
    """

    # The messages that it may hold, by their names in LBANN's schema.
    TYPES: ClassVar[Mapping[str, type[Message]]] = {}

    type_url: str = wire(1)
    value: bytes = wire(2)

    type_name: str = ""
    content: Message | None = None


def message_field(name: str, item: type[Message], number: int | None) -> Field:
    """A field for a table of alternatives, too many to declare one by one."""
    return Field(name, item, Cardinality.ONE, number)


class _BoolValue(Message):
    value: bool = wire(1)


class _IntValue(Message):
    value: int = wire(1)


class _DoubleValue(Message):
    value: float = wire(1)


WRAPPERS: dict[type, type[Message]] = {bool: _BoolValue, int: _IntValue, float: _DoubleValue}
