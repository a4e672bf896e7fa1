"""The modules of a model, nested as its names are."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from onnxferry.torch.names import Path, snake_case, unique
from onnxferry.torch.program import Program, StateEntry, Statement, TorchLayer, Weight, mentions


@dataclass
class Function:
    parameters: list[str]
    results: list[str]
    #: It ends with the "return".
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    """A module, or a tensor of one. With neither a member nor a method, it only holds its children."""

    name: str = ""
    parent: "Module | None" = None
    member: TorchLayer | Weight | None = None
    children: dict[str, "Module"] = field(default_factory=dict)
    #: By name. Only the root has others than `forward`.
    methods: dict[str, Function] = field(default_factory=dict)
    #: Its children are called one after the other.
    is_sequential: bool = False

    @property
    def path(self) -> Path:
        return (*self.parent.path, self.name) if self.parent else ()

    @property
    def is_container(self) -> bool:
        """Whether one of PyTorch's containers can stand for it."""
        holds_tensors = any(isinstance(child.member, Weight) for child in self.children.values())
        return self.member is None and not self.methods and not holds_tensors

    @property
    def is_numbered(self) -> bool:
        return self.is_container and bool(self.children) and all(name.isdigit() for name in self.children)

    @property
    def is_list(self) -> bool:
        return self.is_numbered and all(str(place) in self.children for place in range(len(self.children)))

    def child(self, name: str) -> "Module":
        if name not in self.children:
            self.children[name] = Module(name, self)
        return self.children[name]

    def add(self, name: str, member: TorchLayer | Weight) -> "Module":
        module = self.child(
            unique(f"layer_{name}" if name.isdigit() and name in self.children else name, self.children)
        )
        module.member = member
        return module

    def holds(self, other: "Module") -> bool:
        return other.parent is not None and (other.parent is self or self.holds(other.parent))

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def code_for(self, other: "Module") -> str:
        """How this module's code reaches one below it."""
        if other is self:
            return "self"
        assert other.parent is not None
        step = f"[{other.name}]" if other.parent.is_list else f"[{other.name!r}]" if other.name.isdigit() else None
        return self.code_for(other.parent) + (step or f".{other.name}")

    def state(self) -> Iterator[tuple[str, StateEntry]]:
        """The entries of the state dict."""
        for module in self.walk():
            if isinstance(module.member, Weight):
                yield ".".join(module.path), module.member.stored
            elif module.member is not None:
                yield from ((".".join([*module.path, name]), stored) for name, stored in module.member.tensors.items())


class Tree:
    """Places each member that the program uses. Names that clash get a number."""

    def __init__(self, program: Program) -> None:
        self.program, self.root = program, Module()
        #: By placeholder.
        self.modules: dict[str, Module] = {}
        self._count = len(program.members)
        members = {name: program.members[name] for name in mentions(program.body) if name in program.members}
        layers = [member.path for member in members.values() if isinstance(member, TorchLayer)]
        inner = {path[:length] for path in layers for length in range(len(path))}
        paths = {}
        for name, member in members.items():
            is_inner = isinstance(member, TorchLayer) and member.path in inner
            kind = snake_case(member.constructor.removeprefix("nn.")) if isinstance(member, TorchLayer) else ""
            paths[name] = (*member.path, kind) if is_inner else member.path
        leaves = {path for name, path in paths.items() if isinstance(members[name], TorchLayer)}
        for name, path in paths.items():
            # Nothing can be put inside one of PyTorch's layers, so it goes beside it.
            depth = next((length for length in range(1, len(path)) if path[:length] in leaves), len(path))
            parent = self.root
            for part in path[: depth - 1]:
                taken = part in parent.children and parent.children[part].member is not None
                parent = parent.child(unique(f"group_{part}", parent.children) if taken else part)
            own = "_".join(path[depth - 1 :])
            self.modules[name] = parent.add(own if own.isdigit() or own[0].isalpha() else f"layer_{own}", members[name])

    def placeholder(self, module: Module) -> str:
        self._count += 1
        self.modules[name := f"m{self._count}"] = module
        return name

    def finish(self) -> None:
        """Orders the lists, and gives a name to each numbered child that is in none."""
        for module in list(self.root.walk()):
            if module.is_numbered:
                module.children = dict(sorted(module.children.items(), key=lambda item: int(item[0])))
                continue
            for child in [child for child in module.children.values() if child.name.isdigit()]:
                del module.children[child.name]
                child.name = unique(f"layer_{child.name}", module.children)
                module.children[child.name] = child
