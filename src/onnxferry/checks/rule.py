"""A rule is declared once. Its findings, `--explain`, its row in the docs and its repair all come from that."""

import enum
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.findings import Severity
from onnxferry.graph.paths import Thing
from onnxferry.rewrites.context import Rewrite
from onnxferry.rewrites.equivalents import has_equivalent
from onnxferry.targets.base import Failure, Target


class Effect(enum.Enum):
    """What a fault does to a model. The values are for the docs."""

    BROKEN = "error"
    INVALID = "error; a warning if the target loads the model"
    TOLERATED = "warning; an error for `onnx`"
    REFUSED = "error for that target"
    SUSPECT = "warning"
    NOTE = "note"

    def severity(self, target: Target, loaded: bool) -> Severity:
        if self is Effect.NOTE:
            return "note"
        mild = {Effect.SUSPECT: True, Effect.INVALID: loaded, Effect.TOLERATED: not target.strict}
        return "warning" if mild.get(self) else "error"

    @property
    def breaks_standard(self) -> bool:
        return self in (Effect.BROKEN, Effect.INVALID, Effect.TOLERATED)


@dataclass(frozen=True)
class Fault:
    """One place that breaks a rule."""

    #: In the model or in its typed copy. None for the model as a whole.
    place: Thing | None
    message: str
    #: These two replace the rule's own.
    effect: Effect | None = None
    fix: str | None = None
    #: False if the rule's rewrite does not reach this case.
    repairable: bool = True
    #: Another rewrite than the rule's.
    rewrite: Rewrite | None = None


@dataclass(frozen=True)
class Rule:
    code: str
    effect: Effect
    #: What to do by hand.
    fix: str
    rewrite: Rewrite | None
    #: Its first paragraph is the summary.
    doc: str
    find: Callable[["CheckContext"], Iterable[Fault]]

    @property
    def summary(self) -> str:
        return " ".join(self.doc.split("\n\n")[0].split())

    @property
    def explanation(self) -> str:
        repair = [f"`onnxferry adapt` {repair_by(self.rewrite)}"] if self.rewrite else []
        paragraphs = [f"{self.code}: {self.summary}", *self.doc.split("\n\n")[1:]]
        paragraphs += [f"Severity: {self.effect.value}.", f"Fix: {self.fix}", *repair]
        return "\n\n".join(textwrap.fill(paragraph, 100, break_on_hyphens=False) for paragraph in paragraphs)


@dataclass(frozen=True, eq=False)
class Objection:
    rule: Rule
    fault: Fault
    #: In the model as it was given.
    place: Thing | None

    @property
    def effect(self) -> Effect:
        return self.fault.effect or self.rule.effect

    @property
    def rewrite(self) -> Rewrite | None:
        return self.fault.rewrite or (self.rule.rewrite if self.fault.repairable else None)


@dataclass(eq=False)
class CheckContext:
    """One model before one target. Each rule sees what those before it found."""

    subject: CheckedModel
    target: Target
    #: Waits for the runtime's verdict. None if no runtime was given the whole model.
    verdict: Callable[[], Failure | None] | None
    objections: list[Objection] = field(default_factory=list)

    @functools.cached_property
    def failure(self) -> Failure | None:
        return None if self.verdict is None else self.verdict()

    @property
    def loaded(self) -> bool:
        return self.verdict is not None and self.failure is None

    def severity(self, objection: Objection) -> Severity:
        return objection.effect.severity(self.target, self.loaded)

    def errors(self) -> list[Objection]:
        return [objection for objection in self.objections if self.severity(objection) == "error"]

    def has_equivalent(self, node: ir.Node | None) -> bool:
        return node is not None and has_equivalent(node, self.subject.model.opset_imports.get(node.domain, 1))

    def sound_nodes(self) -> Iterator[tuple[ir.Node, int]]:
        """The typed nodes that call no function and have no error yet, each with the opset to ask the target about."""
        facts, functions = self.subject.facts, self.subject.model.functions
        # A stray attribute leaves the rest of the node to be judged.
        faulty = {o.fault.place for o in self.errors() if o.rule.code not in ("lbann-attribute", "unknown-attribute")}
        for node, opset in facts.opsets.items():
            sound = node not in faulty and self.subject.original(node) not in faulty
            if sound and node.op_identifier() not in functions and (opset is not None or node.domain):
                yield node, self.target.nearest_opset(node.domain, opset or 1)


def repair_by(rewrite: Rewrite) -> str:
    """What a rewrite does, as the first line of its docstring tells. It continues "adapt"."""
    line = (inspect.getdoc(rewrite) or "").partition("\n")[0]
    return line[:1].lower() + line[1:]


RULES: dict[str, Rule] = {}
_Find = Callable[[CheckContext], Iterable[Fault]]


def rule(effect: Effect, fix: str, rewrite: Rewrite | None = None) -> Callable[[_Find], _Find]:
    """Declares a rule. Its code is the function's name with hyphens, and its docstring explains it."""

    def register(find: _Find) -> _Find:
        code = find.__name__.replace("_", "-")
        RULES[code] = Rule(code, effect, fix, rewrite, inspect.getdoc(find) or "", find)
        return find

    return register
