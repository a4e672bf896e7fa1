"""A model as a flat list of Python statements, before it is divided into classes.

Code is text. In it `v12` stands for a variable and `m12` for a layer, a tensor or a module; they get their names last.
`DEVICE` and `DTYPE_float32` stand for what the model was moved to. Each variable is assigned once, but for those that
carry values out of an `if` or around a loop.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.torch.names import Path
from onnxferry.training import WeightRole

PLACEHOLDER = re.compile(r"\b[vm]\d+\b")
DEVICE = "DEVICE"


@dataclass
class Variable:
    #: A word for what it holds, in case it needs a name of its own.
    hint: str = "value"
    #: Its name in the model, if it is an input or an output, or the name of its size.
    name: str = ""
    #: What a programmer would call it, if it plays a part that has a name.
    role: str = ""
    #: The element type, if it is a tensor.
    dtype: ir.DataType | None = None
    annotation: str = "Tensor"
    #: The shape, for a comment.
    shape: str = ""
    #: What the first method that has it calls it.
    given_name: str = ""

    @property
    def is_number(self) -> bool:
        return self.annotation in ("int", "float", "bool")


@dataclass(eq=False)
class Statement:
    """`targets = code`, or a statement with blocks, of which `code` is the condition or what is iterated over.

    A "group" only holds a loop together with what comes before and after it. The `targets` of an "if" or a "group" are
    the variables that it leaves behind.
    """

    kind: Literal["assign", "if", "for", "while", "group", "break", "return"]
    targets: list[str]
    code: str
    scope: Path = ()
    blocks: list[list["Statement"]] = field(default_factory=list)
    #: It is part of the control flow, so it stays where it is.
    is_pinned: bool = False
    #: The code gives a tuple, even if there is only one target.
    unpacks: bool = False

    def reads(self) -> list[str]:
        """The placeholders from outside the statement that it uses, in order."""
        if not self.blocks:
            return PLACEHOLDER.findall(self.code)
        inner = list(walk([self]))
        own = {target for statement in inner for target in statement.targets}
        return [name for statement in inner for name in PLACEHOLDER.findall(statement.code) if name not in own]


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)


def mentions(block: Iterable[Statement]) -> Iterator[str]:
    """Each use of a placeholder, at any depth."""
    return (name for statement in walk(block) for name in PLACEHOLDER.findall(statement.code))


def remove_unused(block: list[Statement], needed: set[str]) -> None:
    """Adds to `needed` what the remaining statements read."""
    kept = []
    for statement in reversed(block):
        if statement.is_pinned or not needed.isdisjoint(statement.targets):
            for inner in statement.blocks:
                remove_unused(inner, needed)
            needed.update(PLACEHOLDER.findall(statement.code))
            kept.append(statement)
    block[:] = reversed(kept)


class StateEntry(NamedTuple):
    """A tensor of the weights file. It is read only when it is written."""

    dtype: ir.DataType
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


class Argument(NamedTuple):
    """An argument of a constructor. It is left out if it equals its default, and is positional if it has none."""

    name: str
    code: str
    default: str | None = None


@dataclass
class TorchLayer:
    """An instance of a class of `torch.nn`, or of a helper class."""

    #: Where the model's names would put it.
    path: Path
    constructor: str
    arguments: list[Argument]
    #: Its entries in the state dict.
    tensors: dict[str, StateEntry] = field(default_factory=dict)
    #: What follows its name in statements after the constructor, such as `weight.requires_grad_(False)`.
    adjustments: tuple[str, ...] = ()


@dataclass
class Weight:
    """A parameter or a buffer that belongs to no layer."""

    path: Path
    stored: StateEntry
    role: WeightRole


@dataclass
class Program:
    inputs: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    #: It ends with the "return".
    body: list[Statement] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    members: dict[str, TorchLayer | Weight] = field(default_factory=dict)
    #: The names that the exporter noted for the modules' classes.
    class_names: dict[Path, str] = field(default_factory=dict)

    def add_variable(self, variable: Variable) -> str:
        self.variables[name := f"v{len(self.variables)}"] = variable
        return name

    def add_member(self, member: TorchLayer | Weight) -> str:
        self.members[name := f"m{len(self.members)}"] = member
        return name
