"""Writes a `forward` as a person would: short expressions joined, and few names, which are used again."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator

import numpy as np
import onnx_ir as ir

from onnxferry.graph.tensors import FLOAT_TYPES
from onnxferry.torch.dtypes import torch_name
from onnxferry.torch.names import RESERVED, snake_case, unique
from onnxferry.torch.program import (
    DEVICE,
    PLACEHOLDER,
    StateEntry,
    Statement,
    TorchLayer,
    Variable,
    Weight,
    mentions,
    walk,
)
from onnxferry.torch.writing.tree import Function, Module, Tree

LINE_LENGTH = 100
_INDENT = "    "
# Two expressions are not joined if they would have more characters than this, or more calls of layers.
_WIDEST, _MOST_LAYERS = 62, 2
_SETTING = re.compile(rf"\b(?:{DEVICE}|DTYPE_\w+)\b")
# The names for a tensor that plays no known part: the main path, and a branch off it.
_GENERIC = re.compile(r"x\d*|out")
# By op, a word for its result.
_RESULTS = {
    **dict.fromkeys(("max_pool", "average_pool", "global_average_pool", "global_max_pool"), "pooled"),
    **dict.fromkeys(("layer_normalization", "rmsnormalization", "group_normalization"), "normalized"),
    "sigmoid": "gate",
    "softmax": "probabilities",
    "reduce_mean": "mean",
    "reduce_sum": "total",
    "sub": "difference",
    "part": "part",
    "state": "state",
    "item": "item",
    "result": "result",
}
#: Gives the lines of a method's docstring, from its name and those of its arguments.
Describe = Callable[[str, list[str]], list[str]]


def settle_devices(tree: Tree) -> None:
    """Has each method take its device and its float types from an argument or from a weight."""
    dtypes: set[ir.DataType | None] = {stored.dtype for _, stored in tree.root.state()}
    dtypes |= {ir.DataType.FLOAT, *(tree.program.variables[name].dtype for name in tree.program.inputs)}
    for module, function in [(owner, each) for owner in tree.root.walk() for each in owner.methods.values()]:
        names = {}
        for setting in sorted({found for s in walk(function.body) for found in _SETTING.findall(s.code)}):
            dtype = next((dtype for dtype in FLOAT_TYPES if setting == f"DTYPE_{torch_name(dtype)}"), None)
            if dtype is not None and dtype not in dtypes:
                # A model that only passes through this type means to round.
                names[setting] = f"torch.{torch_name(dtype)}"
                continue
            word = "device" if dtype is None else "dtype"
            names[setting] = tree.program.add_variable(Variable(name=word, annotation=f"torch.{word}"))
            function.body.insert(
                0, Statement("assign", [names[setting]], f"{_example(tree, module, function, dtype)}.{word}")
            )
        for statement in walk(function.body):
            statement.code = _SETTING.sub(lambda found, names=names: names[found[0]], statement.code)  # type: ignore[misc]


def _example(tree: Tree, module: Module, function: Function, dtype: ir.DataType | None) -> str:
    """The code of a tensor that moves with the model, and has this type if one is given."""
    for name in function.parameters:
        variable = tree.program.variables.get(name)
        if variable and variable.dtype and (variable.dtype == dtype if dtype else variable.shape != "[]"):
            return name
    for inner in module.walk():
        if isinstance(inner.member, Weight):
            tensors = {"": inner.member.stored}
        else:
            tensors = {f".{name}": stored for name, stored in inner.member.tensors.items()} if inner.member else {}
        for suffix, stored in tensors.items():
            if dtype in (None, stored.dtype):
                return tree.placeholder(inner) + suffix
    kind = dtype or ir.DataType.FLOAT
    empty = StateEntry(kind, (0,), lambda: np.zeros(0, kind.numpy()))
    return tree.placeholder(module.add("type_and_device", Weight((), empty, "buffer")))


def join_expressions(tree: Tree, module: Module, function: Function) -> None:
    """Puts the code of a variable that is read once in the place where it is read, while lines stay short."""
    uses, variables = Counter(mentions(function.body)), tree.program.variables

    def likely_name(found: re.Match[str]) -> str:
        if found[0] in variables:
            return variables[found[0]].name or "xx"
        return module.code_for(tree.modules[found[0]]) if module.holds(tree.modules[found[0]]) else "weight"

    def has_side_effects(code: str) -> bool:
        """A layer that is called twice updates its running statistics in the order of the calls."""
        layers = [tree.modules[name].member for name in re.findall(r"\b(m\d+)\(", code) if uses[name] > 1]
        return any(isinstance(layer, TorchLayer) and "running_mean" in layer.tensors for layer in layers)

    def fits(code: str, depth: int) -> bool:
        if len(re.findall(r"\bm\d+\(", code)) > _MOST_LAYERS or len(code) > 4 * _WIDEST:
            return False
        return len(ast.unparse(ast.parse(PLACEHOLDER.sub(likely_name, code)))) + len(_INDENT) * depth <= _WIDEST

    def join(block: list[Statement], depth: int) -> None:
        candidates: dict[str, Statement] = {}
        joined = set()
        for statement in block:
            for inner in statement.blocks:
                join(inner, depth + (statement.kind != "group"))
            if statement.kind == "if" and [len(inner) for inner in statement.blocks] == [1, 1]:
                (first,), (second,) = statement.blocks
                if fits(code := f"({first.code}) if {statement.code} else ({second.code})", depth - 3):
                    statement.kind, statement.code, statement.blocks = "assign", code, []
            # A condition of `while` is evaluated more than once, and several results read best by name.
            if statement.kind == "while" or (statement.kind == "return" and "," in statement.code):
                continue
            for name in PLACEHOLDER.findall(statement.code):
                if source := candidates.get(name):
                    code = re.sub(rf"\b{name}\b", f"({source.code})", statement.code)
                    if statement.code == name or fits(code, depth):
                        statement.code = code
                        joined.add(source)
            is_plain = statement.kind == "assign" and not statement.is_pinned and not statement.unpacks
            if is_plain and [uses[name] for name in statement.targets] == [1] and not has_side_effects(statement.code):
                candidates[statement.targets[0]] = statement
        block[:] = [statement for statement in block if statement not in joined]

    join(function.body, 0)


def _unnumbered(name: str) -> str:
    """One class serves all layers, so a layer's number has no place in it."""
    return re.sub(r"_\d+(?=_|$)", "", name).replace("past_key_values_", "past_")


class Method:
    """The lines of a module's method."""

    def __init__(self, tree: Tree, module: Module, name: str, reserved: Container[str], shapes: dict[str, str]) -> None:
        self._tree, self._module, self._name, self._function = tree, module, name, module.methods[name]
        self._variables, self._reserved, self._shapes = tree.program.variables, reserved, shapes
        self._read = Counter(mentions(self._function.body))
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        self._last_shape = ""

    def __contains__(self, name: object) -> bool:
        """Whether a name is not to be had."""
        return name in self._taken or name in RESERVED or name in self._reserved

    def lines(self, describe: Describe | None) -> list[str]:
        parameters = [self._parameter(name) for name in self._function.parameters]
        results = [self._annotation(name) for name in self._function.results]
        returns = results[0] if len(results) == 1 else f"tuple[{', '.join(results) or '()'}]"
        if len(results) > 3 and set(results) == {"Tensor"}:
            returns = "tuple[Tensor, ...]"
        head = f"{_INDENT}def {self._name}({', '.join(['self', *parameters])}) -> {returns}:"
        docstring = describe(self._name, [self._names[name] for name in self._function.parameters]) if describe else []
        body = self._block(self._function.body, 2, self._function.parameters)
        return [head, *(_INDENT * 2 + line if line else "" for line in docstring), *body]

    def _name_of(self, placeholder: str) -> str:
        if placeholder in self._names:
            return self._names[placeholder]
        return self._module.code_for(self._tree.modules[placeholder])

    def _annotation(self, name: str) -> str:
        if name in self._variables:
            return self._variables[name].annotation
        return "Tensor" if isinstance(self._tree.modules[name].member, Weight) else "nn.Module"

    def _parameter(self, name: str) -> str:
        if (variable := self._variables.get(name)) is None:
            wanted = snake_case(self._tree.modules[name].name, "layer")
        elif self._module.parent is None:
            wanted = variable.name
        elif variable.dtype in FLOAT_TYPES and not self._names:
            wanted = "x"
        else:
            wanted = _unnumbered(variable.name or variable.role or variable.given_name)
            if not wanted or _GENERIC.fullmatch(wanted) or wanted in _RESULTS.values():
                codes = (statement.code for statement in walk(self._function.body))
                is_added = any(re.search(rf"\+ {name}\b(?![.\[])|\b{name} \+", code) for code in codes)
                wanted = "residual" if is_added and variable.dtype in FLOAT_TYPES else self._free_name(variable)
        return f"{self._give(name, wanted)}: {self._annotation(name)}"

    def _give(self, placeholder: str, wanted: str) -> str:
        wanted = snake_case(wanted)
        name = unique(f"{wanted}_" if wanted in RESERVED or wanted in self._reserved else wanted, self)
        self._names[placeholder], self._variables.get(placeholder, Variable()).given_name = name, name
        self._taken.add(name)
        return name

    def _free_name(self, variable: Variable) -> str:
        if variable.annotation != "Tensor":
            return variable.hint
        if variable.dtype is not None and variable.dtype not in FLOAT_TYPES:
            return (
                "mask" if variable.dtype == ir.DataType.BOOL else "indices" if variable.dtype.bitwidth > 16 else "codes"
            )
        return unique("x", self, separator="")

    def _wanted_name(self, target: str, statement: Statement, freed: list[str]) -> str:
        variable = self._variables[target]
        if own := variable.name or variable.role:
            return own if self._module.parent is None else _unnumbered(own)
        if variable.annotation != "Tensor":
            return variable.hint
        tensors = {name for name in statement.reads() if name in self._variables and self._variables[name].dtype}
        called = [self._tree.modules[name] for name in re.findall(r"\b(m\d+)\(", statement.code)]
        names = [self._names[name] for name in freed if name in tensors and self._names[name] not in self]
        if len(called) == len(statement.targets) == 1 and called[0].name.endswith("_embeddings"):
            return called[0].name
        if names and len(tensors) == 1 and not called and len(statement.targets) == 1:
            source = self._variables[tensors.pop()]
            if source.dtype not in FLOAT_TYPES and (source.name or source.dtype == variable.dtype):
                return names[0]
        if variable.dtype is not None and variable.dtype not in FLOAT_TYPES:
            return self._free_name(variable)
        return self._next(target, names)

    def _next(self, target: str, freed: list[str]) -> str:
        """The name for floats that play no known part."""
        variable = self._variables[target]
        if variable.hint == "part":
            return variable.hint
        if "x" not in self:
            return "x"
        if variable.hint in _RESULTS:
            return _RESULTS[variable.hint]
        if numbered := [name for name in freed if re.fullmatch(r"x\d+", name)]:
            return numbered[0]
        return "out" if "out" not in self and self._read[target] == 1 else self._free_name(variable)

    def _block(self, block: list[Statement], depth: int, given: list[str]) -> Iterator[str]:
        """A name is free again after its last use, if it was given in this block."""
        own = {*given, *(name for s in block if not s.is_pinned for name in s.targets)}
        last_reader = {name: statement for statement in block for name in statement.reads() if name in own}
        for statement in block:
            freed = [name for name in dict.fromkeys(statement.reads()) if last_reader.get(name) is statement]
            code = self._expression(statement.code)
            if not statement.blocks:
                self._taken.difference_update(self._names[name] for name in freed)
            elif statement.kind == "group" and statement.blocks[0][0].code in freed:
                # The loop goes on with the variable that it starts from.
                start = statement.blocks[0][0]
                if list(mentions([statement])).count(start.code) == 1 and len(start.targets) == 1:
                    self._names[start.targets[0]] = self._names[start.code]
                    freed.remove(start.code)
            for target in statement.targets:
                if target not in self._names and (target in self._read or not statement.unpacks):
                    is_unread_counter = statement.kind == "for" and target not in self._read
                    if not is_unread_counter:
                        self._give(target, self._wanted_name(target, statement, freed))
            yield from self._statement(statement, code, depth)
            if statement.blocks:
                self._taken.difference_update(self._names[name] for name in freed)

    def _statement(self, statement: Statement, code: str, depth: int) -> Iterator[str]:
        indent = _INDENT * depth
        targets = ", ".join(self._names[name] if name in self._read else "_" for name in statement.targets)
        if statement.kind == "group":
            yield from self._block(statement.blocks[0], depth, [])
        elif statement.blocks:
            yield indent + (f"for {targets} in {code}:" if statement.kind == "for" else f"{statement.kind} {code}:")
            for place, block in enumerate(statement.blocks):
                lines = list(self._block(block, depth + 1, [])) or [f"{indent}{_INDENT}pass"]
                yield from [f"{indent}else:", *lines] if place else lines
        elif statement.kind != "assign":
            yield f"{indent}{statement.kind} {code}".rstrip()
        elif not statement.targets:
            yield indent + code
        elif targets != code:
            line = (
                f"{indent}({targets},) = {code}"
                if statement.unpacks and "," not in targets
                else f"{indent}{targets} = {code}"
            )
            yield self._commented(line, statement)

    def _expression(self, code: str) -> str:
        if not code:
            return ""
        tree = ast.parse(PLACEHOLDER.sub(lambda found: self._name_of(found[0]), code), mode="eval").body
        text = ast.unparse(tree)
        return text[1:-1] if isinstance(tree, ast.Tuple) and len(tree.elts) > 1 else text

    def _commented(self, line: str, statement: Statement) -> str:
        """With the shape, if that is news and there is room."""
        shape = self._shapes.get(statement.targets[0], "") if len(statement.targets) == 1 else ""
        is_news, self._last_shape = shape != self._last_shape, shape or self._last_shape
        tells_something = shape.count("?") * 2 < shape.count(",") + 1 and shape not in ("", "[]")
        return (
            f"{line}  # {shape}" if is_news and tells_something and len(line) + len(shape) + 4 <= LINE_LENGTH else line
        )
