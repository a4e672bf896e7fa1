"""One class for all modules that are alike. What differs between them becomes the arguments of its constructor."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from onnxferry.torch.dtypes import torch_name
from onnxferry.torch.names import RESERVED, camel_case, snake_case, unique
from onnxferry.torch.program import PLACEHOLDER, Argument, TorchLayer, Weight, walk
from onnxferry.torch.values import code_of
from onnxferry.torch.writing.methods import Describe, Method, join_expressions
from onnxferry.torch.writing.tree import Module, Tree

ROOT_CLASS = "Model"
_MOST_POSITIONAL = 3
# For a class that the model has no name for: what is in its code, and a word for such a block.
_KINDS = {
    r"arange\(": "Grid",
    r"_pool\dd\(": "Pool",
    r"\.chunk\(|\.split\(": "Split",
    r"v\d+ \+ v\d+\n(F\.relu.*\n)?v\d+$": "Residual",
}


@dataclass(eq=False)
class _Class:
    instances: list[Module]
    name: str = ""
    #: For each argument of each member, in order: its code, which may be the name of a parameter.
    arguments: list[Argument] = field(default_factory=list)
    #: The parameters, each with its code for each instance.
    parameters: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The defaults of the parameters that have one.
    defaults: dict[str, str] = field(default_factory=dict)

    def signature(self) -> str:
        parts = ["self"]
        for name, codes in self.parameters.items():
            kinds = " | ".join(dict.fromkeys(map(_type_of, codes)))
            parts.append(f"{name}: {kinds} = {self.defaults[name]}" if name in self.defaults else f"{name}: {kinds}")
        return ", ".join(parts)


class Classes:
    def __init__(self, tree: Tree, reserved: Collection[str]) -> None:
        self._tree, self._reserved = tree, {*reserved, ROOT_CLASS}
        self._class_of: dict[Module, tuple[_Class, int]] = {}
        self._classes: list[_Class] = []
        by_height = defaultdict(list)
        for module in tree.root.walk():
            if module.member is None and not module.is_container:
                by_height[_height(module)].append(module)
        for height in sorted(by_height):
            alike = defaultdict(list)
            for module in by_height[height]:
                alike[self._members_form(module), self._forward_form(module)[0]].append(module)
            for instances in alike.values():
                self._add(instances)

    def sources(self, docstring: Describe) -> list[str]:
        """Each class after those that it uses. `docstring` is for the root's `forward`."""
        # Callers come first, so that a method's parameters can be named after what it is given.
        return [self._source(made, docstring) for made in reversed(self._classes)][::-1]

    def _members_form(self, module: Module) -> Hashable:
        return tuple((name, self._form(child)) for name, child in module.children.items())

    def _form(self, module: Module) -> Hashable:
        """All that decides how a module is built, but for the values of its arguments."""
        if isinstance(module.member, Weight):
            return module.member.role, module.member.stored.dtype, len(module.member.stored.shape)
        if isinstance(module.member, TorchLayer):
            return module.member.constructor, module.member.adjustments, tuple(a.name for a in module.member.arguments)
        return (module.is_sequential, self._members_form(module)) if module.is_container else self._class_of[module][0]

    def _forward_form(self, module: Module) -> tuple[Hashable, list[str]]:
        """The method with its variables numbered in order, and those variables."""
        if module.parent is None or (function := module.methods.get("forward")) is None:
            return None, []
        numbers = {name: f"#{place}" for place, name in enumerate(function.parameters)}

        def plain(name: str) -> str:
            if name in self._tree.modules and name not in numbers:
                return module.code_for(self._tree.modules[name])
            return numbers.setdefault(name, f"#{len(numbers)}")

        form = tuple(
            (
                s.kind,
                s.unpacks,
                *map(len, s.blocks),
                PLACEHOLDER.sub(lambda m: plain(m[0]), s.code),
                *map(plain, s.targets),
            )
            for s in walk(function.body)
        )
        return (len(function.parameters), form), list(numbers)

    def _arguments(self, module: Module) -> list[Argument]:
        """Those that build a module. A container has those of all its children."""
        if isinstance(module.member, Weight):
            return [Argument("size", str(size)) for size in module.member.stored.shape]
        if isinstance(module.member, TorchLayer):
            return module.member.arguments
        if module.is_container:
            return [argument for child in module.children.values() for argument in self._arguments(child)]
        made, place = self._class_of[module]
        return [
            Argument(name, codes[place], made.defaults.get(name, None if number < _MOST_POSITIONAL else ""))
            for number, (name, codes) in enumerate(made.parameters.items())
        ]

    def _add(self, instances: list[Module]) -> None:
        made, names = _Class(instances), dict[tuple[str, ...], str]()
        rows = [[a for child in module.children.values() for a in self._arguments(child)] for module in instances]
        owners = [name for name, child in instances[0].children.items() for _ in self._arguments(child)]
        for owner, column in zip(owners, zip(*rows, strict=True), strict=True):
            codes, first = tuple(argument.code for argument in column), column[0]
            if len(set(codes)) > 1 and codes not in names:
                wanted = snake_case(f"{owner}_{first.name}") if first.name in made.parameters else first.name
                made.parameters[name := unique(wanted, made.parameters)] = codes
                names[codes] = name
                if first.default in codes:
                    made.defaults[name] = str(first.default)
            made.arguments.append(first._replace(code=names.get(codes, codes[0])))
        made.parameters = dict(sorted(made.parameters.items(), key=lambda item: item[0] in made.defaults))
        made.name = self._name(instances)
        self._reserved.add(made.name)
        self._classes.append(made)
        self._class_of.update((module, (made, place)) for place, module in enumerate(instances))

    def _name(self, instances: Sequence[Module]) -> str:
        first = instances[0]
        if first.parent is None:
            return ROOT_CLASS
        words = [re.sub(r"[_\d]+$", "", word) for word in first.path if not word.isdigit()]
        own = {re.sub(r"[_\d]+$", "", module.name) for module in instances}
        if exported := self._tree.program.class_names.get(first.path):
            choices = [exported]
        elif len(own) == 1 and len(words[-1]) > 2 and words[-1] not in ("model", "self"):
            last = words[-1].removesuffix("s") if first.name.isdigit() else words[-1]
            choices = [camel_case(last), camel_case("_".join([*words[-2:-1], last]))]
        elif words[-1] == "self" and len(words) > 1:
            choices = [camel_case(f"self_{words[-2]}")]
        else:
            choices = []
        choices += _descriptions(first) if not exported and choices[:1] in ([], ["Block"]) else []
        taken = self._reserved | RESERVED
        return next((name for name in choices if name not in taken), unique(choices[0], taken, separator=""))

    def _source(self, made: _Class, docstring: Describe) -> str:
        module, arguments = made.instances[0], iter(made.arguments)
        parts = []
        if module.children:
            lines = [f"    def __init__({made.signature()}) -> None:", "        super().__init__()"]
            for name, child in module.children.items():
                lines.append(f"        {self._assignment(name, child, arguments)}")
            for child in module.children.values():
                lines += (f"        {line}" for line in _adjustments(module, child))
            parts.append("\n".join(lines))
        for name, function in module.methods.items():
            variables = self._tree.program.variables
            # A shape is noted only if it holds for every instance.
            columns = zip(*(self._forward_form(instance)[1] for instance in made.instances), strict=True)
            notes = {column[0]: {variables[name].shape for name in column if name in variables} for column in columns}
            shapes = {name: found.pop() for name, found in notes.items() if len(found) == 1}
            shapes = shapes if module.parent else {name: variable.shape for name, variable in variables.items()}
            join_expressions(self._tree, module, function)
            method = Method(self._tree, module, name, self._reserved, shapes)
            parts.append("\n".join(method.lines(docstring if module.parent is None else None)))
        return f"class {made.name}(nn.Module):\n" + "\n\n".join(parts)

    def _assignment(self, name: str, module: Module, arguments: Iterator[Argument]) -> str:
        if not isinstance(weight := module.member, Weight):
            return f"self.{name} = {self._construction(module, arguments)}"
        sizes = ", ".join(next(arguments).code for _ in weight.stored.shape) or code_of(())
        dtype = torch_name(weight.stored.dtype)
        zeros = f"torch.zeros({sizes})" if dtype == "float32" else f"torch.zeros({sizes}, dtype=torch.{dtype})"
        if weight.role == "buffer":
            return f'self.register_buffer("{name}", {zeros})'
        return f"self.{name} = nn.Parameter({zeros}{', requires_grad=False' if weight.role == 'frozen' else ''})"

    def _construction(self, module: Module, arguments: Iterator[Argument]) -> str:
        if not module.is_container:
            given = [next(arguments) for _ in self._arguments(module)]
            codes = [code if default is None else f"{name}={code}" for name, code, default in given if code != default]
            name = (
                module.member.constructor if isinstance(module.member, TorchLayer) else self._class_of[module][0].name
            )
            return f"{name}({', '.join(codes)})"
        items = {name: self._construction(child, arguments) for name, child in module.children.items()}
        if not module.is_list:
            return "nn.ModuleDict({" + ", ".join(f'"{name}": {code}' for name, code in items.items()) + "})"
        if len(items) > 1 and len(set(items.values())) == 1:
            repeated = f"{items['0']} for _ in range({len(items)})"
            return f"nn.Sequential(*[{repeated}])" if module.is_sequential else f"nn.ModuleList({repeated})"
        codes = list(items.values())
        return f"nn.Sequential({', '.join(codes)})" if module.is_sequential else f"nn.ModuleList([{', '.join(codes)}])"


def _descriptions(module: Module) -> list[str]:
    """Names for a class by what it does."""
    code = "\n".join(statement.code for method in module.methods.values() for statement in walk(method.body))
    layers = [child.member.constructor for child in module.children.values() if isinstance(child.member, TorchLayer)]
    if not 0 < len(layers) == len(module.children) <= 2:
        return [next((word for sign, word in _KINDS.items() if re.search(sign, code)), "") + "Block"]
    name = "".join(re.sub(r"^nn\.|^Lbann|\dd$", "", layer) for layer in layers)
    return [name + word.title() for word in re.findall(r"F\.([a-z]+lu)_?\(", code)[:1]] + [f"{name}Block"]


def _type_of(code: str) -> str:
    if code.startswith("torch."):
        return "float" if code.startswith(("torch.inf", "torch.nan", "torch.finfo")) else "torch.dtype"
    kind = "float" if "torch." in code else type(ast.literal_eval(code)).__name__
    return {"tuple": "tuple[int, ...]", "NoneType": "None"}.get(kind, kind)


def _height(module: Module) -> int:
    return 1 + max(map(_height, module.children.values()), default=0)


def _adjustments(owner: Module, module: Module) -> Iterator[str]:
    if isinstance(module.member, TorchLayer):
        yield from (f"{owner.code_for(module)}.{line}" for line in module.member.adjustments)
    elif module.is_container:
        for child in module.children.values():
            yield from _adjustments(owner, child)
