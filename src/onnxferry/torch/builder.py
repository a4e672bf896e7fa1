"""Adds statements, layers and weights to a program."""

import contextlib
import re
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from onnxferry.analysis.symbolic import Dim, Expr
from onnxferry.analysis.types import Shape, innermost, size_text
from onnxferry.analysis.weights import is_dotted
from onnxferry.errors import UnsupportedError
from onnxferry.graph.tensors import FLOAT_TYPES
from onnxferry.torch.dtypes import T, torch_name
from onnxferry.torch.names import Path, attribute, path_of, snake_case
from onnxferry.torch.program import DEVICE, PLACEHOLDER, Program, Statement, Variable, Weight
from onnxferry.torch.values import ConstantTensor, Held, Number, Numbers, Term, code_of

#: Python compiles no more than 20 loops within each other, and no more than 100 levels of indentation.
DEEPEST_LOOP, DEEPEST_BLOCK = 18, 90
_MOST_LITERAL_ELEMENTS, _LONGEST_SIZE_NOTE = 4, 26


class ProgramBuilder:
    def __init__(self, named_shapes: Mapping[ir.Value, Shape | None], named_sizes: Mapping[ir.Value, Any]) -> None:
        self.program = Program()
        #: Shapes and contents in the model's own names for sizes. They serve only for names and comments.
        self.named_shapes, self.named_sizes = named_shapes, named_sizes
        #: What to call those values that play a known part.
        self.roles: Mapping[ir.Value, str] = {}
        self.block = self.program.body
        #: The module that the next statement belongs to.
        self.scope: Path = ()
        #: The layers by their constructors and tensors, so that nodes which share weights share a layer.
        self.layers: dict[Hashable, str] = {}
        self._sizes: ChainMap[tuple[Path, Hashable], Term] = ChainMap()
        self._loops = 0

    def variable(self, value: ir.Value | None = None, hint: str = "value", annotation: str = "Tensor") -> str:
        """A new variable, which is to hold this value of the graph."""
        name = self.program.add_variable(Variable(hint, annotation=annotation))
        if value is not None:
            self.describe(name, value)
        return name

    def describe(self, name: str, value: ir.Value) -> None:
        variable = self.program.variables[name]
        variable.annotation, variable.role = annotation(value.type), self.roles.get(value, variable.role)
        if isinstance(value.type, ir.TensorType):
            variable.dtype, variable.shape = value.dtype, shape_note(self.named_shapes.get(value))

    def let(self, code: str, hint: str = "value", annotation: str = "Tensor") -> str:
        """A variable that holds the result of the code."""
        if PLACEHOLDER.fullmatch(code):
            return code
        name = self.program.add_variable(Variable(hint, annotation=annotation))
        self.block.append(Statement("assign", [name], code, self.scope))
        return name

    def number(self, code: str, size: Dim = None, named: Dim = None, annotation: str = "int") -> Number:
        """A variable for a Python number, or one that this module already has for the same size or code."""
        if isinstance(size, int):
            return size
        key = self.scope, code if size is None else size
        if key not in self._sizes:
            self._sizes[key] = Term(name := self.let(code, "size" if annotation == "int" else "number", annotation))
            if isinstance(named, Expr) and named.is_named:
                self.program.variables[name].name = _size_name(named)
        return self._sizes[key]

    @contextlib.contextmanager
    def nested(self, *, is_loop: bool = False) -> Iterator[list[Statement]]:
        """Statements go to a new block."""
        if len(self._sizes.maps) > DEEPEST_BLOCK or self._loops + is_loop > DEEPEST_LOOP:
            raise UnsupportedError(f"Python cannot nest more than {DEEPEST_LOOP} loops or {DEEPEST_BLOCK} bodies.")
        outer = self.block, self.scope, self._sizes, self._loops
        self.block, self._sizes, self._loops = [], self._sizes.new_child(), self._loops + is_loop
        try:
            yield self.block
        finally:
            self.block, self.scope, self._sizes, self._loops = outer

    def pin(self, kind: Any, targets: list[str], code: str, *blocks: list[Statement]) -> None:
        """Adds a statement of the control flow."""
        self.block.append(Statement(kind, targets, code, self.scope, list(blocks), is_pinned=True))

    def tensor(self, held: Held) -> str:
        """The code of a tensor with this value."""
        if isinstance(held, str):
            return held
        if isinstance(held, Numbers):
            return self._literal_tensor(held.items, held.dtype)
        if not held.code:
            torch_name(held.stored.dtype)
            if held.role == "buffer" and 0 < held.size <= _MOST_LITERAL_ELEMENTS and not is_dotted(held.name):
                return self._literal_tensor(held.stored.read(), held.stored.dtype)
            held.code = self.program.add_member(Weight(self._weight_path(held), held.stored, held.role))
        return held.code

    def _literal_tensor(self, items: Any, dtype: ir.DataType) -> str:
        options = "" if dtype in (T.INT64, T.BOOL) and items.size else f"dtype={dtype_code(dtype)}, "
        if items.size == 0:
            return f"torch.empty({code_of(items.shape)}, {options}device={DEVICE})"
        return f"torch.tensor({code_of(items)}, {options}device={DEVICE})"

    def _weight_path(self, constant: ConstantTensor) -> Path:
        if not is_dotted(constant.name):
            own = re.sub(r"^onnx::|(_output_\d+|:\d+)$", "", constant.name).rpartition("/")[2]
            if not own or re.fullmatch(r"(?i)(val|const|constant|const_fold_opt)?[_.\d]*|[A-Z][A-Za-z]+_\d+", own):
                own = "constant" if constant.role == "buffer" else "weight"
            return (*self.scope, attribute(own))
        parts = re.sub(r"\.(\d+)$", r"_\1", constant.name).split(".")
        path = path_of(parts)
        # A name that disagrees with the nodes' names would put the tensor out of this module's reach.
        return path if not self.scope or path[:1] == self.scope[:1] else (*self.scope, path[-1])


def _size_name(size: Expr) -> str:
    """A feature map's height is a `height` too, and `past_length + length` is a `total_length`."""
    shortest = min(sorted(size.symbols), key=len)
    if len(size.symbols) == 1:
        return snake_case(shortest, "size")
    is_sum = str(size).count("+") == len(size.symbols) - 1 and all(name.endswith(shortest) for name in size.symbols)
    return snake_case(f"total_{shortest}") if is_sum else ""


def dtype_code(dtype: ir.DataType) -> str:
    """A float follows the model, so that `.double()` reaches every tensor."""
    return f"DTYPE_{torch_name(dtype)}" if dtype in FLOAT_TYPES and dtype != T.DOUBLE else f"torch.{torch_name(dtype)}"


def annotation(kind: Any) -> str:
    if isinstance(kind, ir.SequenceType):
        return f"list[{annotation(kind.elem_type)}]"
    return f"{annotation(kind.elem_type)} | None" if isinstance(kind, ir.OptionalType) else "Tensor"


def check_type(value: ir.Value) -> None:
    """Refuses a value that PyTorch cannot hold."""
    kind = innermost(value.type)
    if kind is not None and not isinstance(kind, ir.TensorType):
        raise UnsupportedError("maps and sparse tensors are not converted.")
    if kind is not None and kind.dtype:
        torch_name(kind.dtype)


def shape_note(shape: Shape | None) -> str:
    """Such as `[batch, 64, ?]`. It holds nothing that could end a comment or a docstring."""
    if shape is None:
        return ""
    texts = map(size_text, shape)
    plain = [re.sub(r"[^A-Za-z0-9_ +*/(),?-]", "_", text) if len(text) <= _LONGEST_SIZE_NOTE else "?" for text in texts]
    return f"[{', '.join(plain)}]"
