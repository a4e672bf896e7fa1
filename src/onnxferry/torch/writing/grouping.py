"""Divides a flat program into the `forward` methods of modules.

The statements of a scope become a method if they can run in one go. Otherwise they stay in the method around them,
which reaches the scope's layers by their paths.
"""

import heapq
import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from onnxferry.torch.names import Path
from onnxferry.torch.program import Statement, Variable, mentions
from onnxferry.torch.writing.tree import Function, Module, Tree

_MOST_PARAMETERS, _MOST_RESULTS = 12, 8
# A scope with fewer tensor statements than this is not worth a class.
_FEWEST_WITH_WEIGHTS, _FEWEST_WITHOUT = 2, 8
_CALL = re.compile(r"(m\d+)\(([vm]\d+(?:, [vm]\d+)*)\)")


@dataclass(eq=False)
class _Unit:
    """One statement, or with a path the statements of a module."""

    statements: list[Statement]
    path: Path | None = None
    waits_for: set[Statement] = field(default_factory=set)


def group(tree: Tree) -> None:
    """Moves statements out of the root's methods, into the `forward` of each module that is to have one."""
    for function in tree.root.methods.values():
        function.body = _Grouping(tree, function.body).arrange(function.body, tree.root)
    tree.finish()


class _Grouping:
    def __init__(self, tree: Tree, body: list[Statement]) -> None:
        self._tree, self._variables = tree, tree.program.variables
        self._inputs = {name: place for place, name in enumerate(tree.program.inputs)}
        self._uses = Counter(mentions(body))

    def arrange(self, block: list[Statement], owner: Module) -> list[Statement]:
        """The block as code of this module, with a call for each module below it."""
        free = list(itertools.takewhile(lambda statement: not statement.is_pinned, block))
        arranged = self._with_calls(free, owner.path) + block[len(free) :]
        # Bodies come last, since a module that has a method by now cannot get another.
        for statement in arranged:
            statement.blocks = [self.arrange(inner, owner) for inner in statement.blocks]
        while (shorter := self._chained(arranged, owner)) is not None:
            arranged = shorter
        return arranged

    def _with_calls(self, statements: list[Statement], path: Path) -> list[Statement]:
        arranged = []
        for unit in self._in_order(statements, path):
            if unit.path is None:
                arranged += unit.statements
            elif (module := self._module_at(unit.path)) is not None and module.is_numbered:
                arranged += self._with_calls(unit.statements, unit.path)
            else:
                arranged.append(self._call(unit.statements, unit.path))
        return arranged

    def _module_at(self, path: Path) -> Module | None:
        """The module, or the layer that is in its way."""
        module: Module | None = self._tree.root
        for name in path:
            if module is not None and module.member is None:
                module = module.children.get(name)
        return module

    def _units(self, statements: list[Statement], path: Path) -> list[_Unit]:
        units, inner = [], defaultdict(list)
        for statement in statements:
            if len(statement.scope) > len(path) and statement.scope[: len(path)] == path:
                inner[statement.scope[: len(path) + 1]].append(statement)
            else:
                units.append(_Unit([statement]))
        for scope, own in inner.items():
            units += [_Unit(own, scope)] if self._stays_together(own, scope) else self._units(own, scope)
        return units

    def _stays_together(self, statements: list[Statement], path: Path) -> bool:
        """Whether the statements deserve a method, or may be a chain."""
        module = self._module_at(path)
        if module is not None and (module.member is not None or module.methods):
            return False
        if module is not None and module.is_numbered:
            return len(self._interface(statements, module)[1]) == 1
        work = [s for s in statements if not all(self._variables[target].is_number for target in s.targets)]
        if len(work) < (_FEWEST_WITHOUT if module is None else _FEWEST_WITH_WEIGHTS):
            return False
        below = {statement.scope[len(path) : len(path) + 1] for statement in statements}
        if len(below) == 1 and (only := below.pop()):
            child = module.children.get(only[0]) if module else None
            if child is None or not child.is_numbered:
                return False
        parameters, results = self._interface(statements, module)
        return len(parameters) <= _MOST_PARAMETERS and len(results) <= _MOST_RESULTS

    def _interface(self, statements: list[Statement], module: Module | None) -> tuple[list[str], list[str]]:
        """What the statements take from outside the module, and what others take from them."""
        targets, inside = [name for s in statements for name in s.targets], Counter(mentions(statements))
        outside = dict.fromkeys(name for statement in statements for name in statement.reads())
        for name in targets:
            outside.pop(name, None)
        members = [name for name in outside if name in self._tree.modules]
        foreign = [name for name in members if module is None or not module.holds(self._tree.modules[name])]
        variables = sorted((name for name in outside if name in self._variables), key=self._place_in_signature)
        results = [name for name in targets if self._uses[name] > inside[name]]
        # What is computed last is the main result.
        return variables + foreign, results[-1:] + results[:-1]

    def _place_in_signature(self, name: str) -> tuple[bool, int]:
        """Computed tensors come as they are needed, then the model's inputs in its order, and then numbers."""
        return self._variables[name].is_number, self._inputs.get(name, -1)

    def _in_order(self, statements: list[Statement], path: Path) -> list[_Unit]:
        """Sorts the units, and breaks up those that would have to be entered twice."""
        places = {statement: place for place, statement in enumerate(statements)}
        producers = {name: statement for statement in statements for name in statement.targets}
        unit_of: dict[Statement, _Unit] = {}
        waiting: defaultdict[Statement, list[_Unit]] = defaultdict(list)
        done: set[Statement] = set()
        ready: list[int] = []
        order = []

        def enter(units: list[_Unit]) -> None:
            for unit in units:
                unit_of.update(dict.fromkeys(unit.statements, unit))
                needed = {producers[name] for s in unit.statements for name in s.reads() if name in producers}
                unit.waits_for = {s for s in needed if s not in done and unit_of.get(s) is not unit}
                for statement in unit.waits_for:
                    waiting[statement].append(unit)
                if not unit.waits_for:
                    heapq.heappush(ready, places[unit.statements[0]])

        enter(self._units(statements, path))
        for first in statements:
            while first not in done:
                if not ready:
                    stuck = unit_of[first]
                    assert stuck.path is not None, "the statements were in order"
                    enter(self._units(stuck.statements, stuck.path))
                    continue
                order.append(unit := unit_of[statements[heapq.heappop(ready)]])
                done.update(unit.statements)
                for statement in unit.statements:
                    for other in waiting.pop(statement, []):
                        other.waits_for.remove(statement)
                        if not other.waits_for and unit_of[other.statements[0]] is other:
                            heapq.heappush(ready, places[other.statements[0]])
        return order

    def _call(self, statements: list[Statement], path: Path) -> Statement:
        module = self._tree.root
        for name in path:
            module = module.child(name)
        parameters, results = self._interface(statements, module)
        returning = Statement("return", [], ", ".join(results), is_pinned=True)
        module.methods["forward"] = function = Function(parameters, results)
        function.body = self.arrange([*statements, returning], module)
        return Statement("assign", results, f"{self._tree.placeholder(module)}({', '.join(parameters)})", path[:-1])

    def _chained(self, block: list[Statement], owner: Module) -> list[Statement] | None:
        """The block with `nn.Sequential`s and loops for lists whose elements feed each other, if it has any."""
        result, place = [], 0
        while place < len(block):
            call = _CALL.fullmatch(block[place].code)
            chain = self._tree.modules[call[1]].parent if call and self._tree.modules[call[1]].name == "0" else None
            if chain is not None and chain.is_list and len(chain.children) > 1 and owner.holds(chain):
                calls = block[place : place + len(chain.children)]
                if (joined := self._joined(calls, chain, block)) is not None:
                    result.append(joined)
                    place += len(calls)
                    continue
            result.append(block[place])
            place += 1
        return result if len(result) < len(block) else None

    def _joined(self, calls: list[Statement], chain: Module, block: list[Statement]) -> Statement | None:
        matches = [match for s in calls if s.kind == "assign" and (match := _CALL.fullmatch(s.code))]
        if [self._tree.modules[match[1]] for match in matches] != [
            chain.children[str(n)] for n in range(len(chain.children))
        ]:
            return None
        if any(len(s.targets) != 1 or s.unpacks or s.is_pinned for s in calls):
            return None
        arguments, uses = [match[2].split(", ") for match in matches], Counter(mentions(block))
        first, *others = arguments[0]
        for earlier, given in zip(calls, arguments[1:], strict=False):
            if given != [earlier.targets[0], *others] or uses[earlier.targets[0]] > 1:
                return None
        name, (result,) = self._tree.placeholder(chain), calls[-1].targets
        if not others:
            chain.is_sequential = True
            return Statement("assign", [result], f"{name}({first})")
        layer = self._tree.program.add_variable(Variable(name="layer", annotation="nn.Module"))
        step = Statement("assign", [result], f"{layer}({', '.join([result, *others])})", is_pinned=True)
        start = Statement("assign", [result], first, is_pinned=True)
        loop = Statement("for", [layer], name, blocks=[[step]], is_pinned=True)
        return Statement("group", [result], "", blocks=[[start, loop]])
