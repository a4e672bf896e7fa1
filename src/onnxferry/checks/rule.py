"""A rule is declared once. Its findings, `--explain`, its row in the docs and its repair all come from that."""

import enum
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxferry.analysis.types import dims
from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.findings import Severity
from onnxferry.checks.trial import TrialResult, TrialSettings, run_trial
from onnxferry.errors import one_line
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.paths import Thing
from onnxferry.rewrites.context import Rewrite
from onnxferry.rewrites.equivalents import has_equivalent
from onnxferry.rewrites.traced_sizes import Freeing, plan_freeing
from onnxferry.runtime.isolation import WorkerSession
from onnxferry.targets.base import Failure, Target

# Faults of names, of order and of stray attributes. They must not hide what else is wrong with the node.
_BESIDE_THE_OP = (
    "duplicate-name",
    "duplicate-node-name",
    "lbann-attribute",
    "outer-value-returned",
    "shadowed-name",
    "unknown-attribute",
    "unnamed-graph",
    "unsorted-nodes",
)


class Effect(enum.Enum):
    """What a fault does to a model. The values are for the docs."""

    BROKEN = "error"
    INVALID = "error; a warning if the target loads the model"
    TOLERATED = "warning; an error for `onnx`"
    REFUSED = "error for that target"
    SUSPECT = "warning"
    NOTE = "note"


@dataclass(frozen=True, kw_only=True, eq=False)
class Violation(Diagnostic):
    """A diagnostic of a rule, with what decides its severity and its repair.

    A rule gives the place, in the model or in its typed copy, and the message. `examine` then moves the place into
    the model, and takes from the rule its code and whatever else is left open.
    """

    effect: Effect | None = None
    rewrite: Rewrite | None = None
    #: False if the rule's rewrite does not reach this case.
    repairable: bool = True

    @property
    def breaks_standard(self) -> bool:
        return self.effect in (Effect.BROKEN, Effect.INVALID, Effect.TOLERATED)


@dataclass(frozen=True)
class Rule:
    code: str
    effect: Effect
    #: What to do by hand.
    fix: str
    rewrite: Rewrite | None
    #: Its first paragraph is the summary.
    doc: str
    find: Callable[["CheckContext"], Iterable[Violation]]

    @property
    def summary(self) -> str:
        return one_line(self.doc.split("\n\n")[0])

    @property
    def explanation(self) -> str:
        repair = [f"`onnxferry adapt` {repair_by(self.rewrite)}"] if self.rewrite else []
        paragraphs = [f"{self.code}: {self.summary}", *self.doc.split("\n\n")[1:]]
        paragraphs += [f"Severity: {self.effect.value}.", f"Fix: {self.fix}", *repair]
        return "\n\n".join(textwrap.fill(paragraph, 100, break_on_hyphens=False) for paragraph in paragraphs)


@dataclass(eq=False)
class CheckContext:
    """One model before one target. Each rule sees what those before it found."""

    checked: CheckedModel
    target: Target
    #: None if the model is not to be run.
    settings: TrialSettings | None
    #: Has the model open for the trial, if the target can run it.
    session: WorkerSession | None = None
    #: Waits until the runtime has loaded the model or failed. None if no runtime was given the whole model.
    wait_for_load: Callable[[], Failure | None] | None = None
    violations: list[Violation] = field(default_factory=list)
    #: For each violation, the place that its rule named, which may be in the typed copy.
    found_at: dict[Violation, Thing | None] = field(default_factory=dict)

    @functools.cached_property
    def failure(self) -> Failure | None:
        return None if self.wait_for_load is None else self.wait_for_load()

    @functools.cached_property
    def trial(self) -> TrialResult:
        """Empty unless the runtime has loaded the model, and the rules before have found no error."""
        if self.session is None or self.settings is None or not self.loaded or self.errors():
            return TrialResult()
        return run_trial(self.checked.model, self.checked.prepared, self.target, self.session, self.settings)

    @functools.cached_property
    def has_open_sizes(self) -> bool:
        """Whether an input has a symbolic size, in a model that is sound enough to follow it."""
        shapes = (dims(value) or () for value in self.checked.model.graph.inputs)
        is_sound = not any(error.breaks_standard for error in self.errors())
        return is_sound and any(not isinstance(size, int) for shape in shapes for size in shape)

    @functools.cached_property
    def freeing(self) -> Freeing:
        if not self.has_open_sizes:
            return Freeing()
        return plan_freeing(self.checked.prepared.model, self.checked.prepared.analysis, self.checked.registry())

    @functools.cached_property
    def refusals(self) -> list[Diagnostic] | Exception:
        """What the target's converter refuses. On an invalid model it may fail in any way."""
        try:
            return self.target.refusals(self.checked.model, self.checked.registry())
        except Exception as error:
            return error

    @property
    def loaded(self) -> bool:
        """Whether the target's runtime or converter was given the whole model, and took it."""
        if self.target.converts:
            return not self.checked.load_faults and not self.checked.broken_tensors and self.refusals == []
        return self.wait_for_load is not None and self.failure is None

    def severity(self, violation: Violation) -> Severity:
        if violation.effect is Effect.NOTE:
            return "note"
        is_tolerated = (
            violation.effect is Effect.SUSPECT
            or (violation.effect is Effect.INVALID and self.loaded)
            or (violation.effect is Effect.TOLERATED and not self.target.strict)
        )
        return "warning" if is_tolerated else "error"

    def found_on_loading(self, code: str) -> Iterator[Violation]:
        faults = (fault for fault in self.checked.load_faults if fault.code == code)
        return (Violation(first_reader(fault.place), fault.message) for fault in faults)

    def errors(self) -> list[Violation]:
        return [violation for violation in self.violations if self.severity(violation) == "error"]

    def faulty_places(self) -> set[Thing | None]:
        """Those with an error that leaves nothing more to be said about their op and types."""
        return {self.found_at[error] for error in self.errors() if error.code not in _BESIDE_THE_OP}

    def has_equivalent(self, node: ir.Node | None) -> bool:
        return node is not None and has_equivalent(node, self.checked.model.opset_imports.get(node.domain, 1))

    def valid_nodes(self, *, with_faulty: bool = False) -> Iterator[tuple[ir.Node, int]]:
        """The typed nodes that call no function and have no error yet, each with the opset to ask the target about."""
        analysis, functions = self.checked.analysis, self.checked.model.functions
        faulty = set() if with_faulty else self.faulty_places()
        for node, opset in analysis.opsets.items():
            is_valid = node not in faulty and self.checked.original(node) not in faulty
            if is_valid and node.op_identifier() not in functions and (opset is not None or node.domain):
                version = opset or self.checked.registry().implied_version(node.domain, [node]) or 1
                yield node, self.target.nearest_opset(node.domain, version)


def first_reader(place: Thing | None) -> Thing | None:
    """Where a fault of a weight is reported. Any other place stays."""
    return next((use.node for use in place.uses()), place) if isinstance(place, ir.Value) else place


def repair_by(rewrite: Rewrite) -> str:
    """What a rewrite does, as the first line of its docstring tells. It continues "adapt"."""
    line = (inspect.getdoc(rewrite) or "").partition("\n")[0]
    return line[:1].lower() + line[1:]


RULES: dict[str, Rule] = {}
_Find = Callable[[CheckContext], Iterable[Violation]]


def rule(effect: Effect, fix: str, rewrite: Rewrite | None = None) -> Callable[[_Find], _Find]:
    """Declares a rule. Its code is the function's name with hyphens, and its docstring explains it."""

    def register(find: _Find) -> _Find:
        code = find.__name__.replace("_", "-")
        RULES[code] = Rule(code, effect, fix, rewrite, inspect.getdoc(find) or "", find)
        return find

    return register
