"""The trial: runs a model as a user would, at several sizes, and works out the cause of each failure."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxferry import ort_messages
from onnxferry.analysis.symbolic import evaluate
from onnxferry.analysis.types import dims
from onnxferry.checks import blame
from onnxferry.checks.observed_sizes import (
    clashing_axes,
    differing_output,
    is_doubtful_in_bodies,
    observed_stale_sizes,
    with_one_axis_longer,
)
from onnxferry.checks.runs import Attempt, Locator, RecordedSession, bare_copy
from onnxferry.errors import OnnxferryError, RunError
from onnxferry.ops.ort_kernels import needs_bound_buffers
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.draws import seconds_for_made_up
from onnxferry.proof.inputs import given_inputs
from onnxferry.proof.sample_inputs import Sampler, Style
from onnxferry.proof.search import RECIPES, Draw, describe_feeds, first_draw, further_draws
from onnxferry.proof.settings import Settings
from onnxferry.proof.sizes import Sizes
from onnxferry.rewrites.declarations import StaleSize, stale_sizes
from onnxferry.runtime import isolation
from onnxferry.runtime.isolation import WorkerSession
from onnxferry.runtime.remote import Values
from onnxferry.targets.base import Target

# After its first draw: other sizes, all sizes 1 with the other branches, and other sizes again.
_RECIPES = [replace(recipe, kind="plain") for recipe in RECIPES[:3]]
# Once the runs have taken this long, nothing optional is tried.
_ENOUGH_SECONDS = 30.0
# In elements, for inputs that are made up and for what follows from them.
_LARGEST_INPUT, _LARGEST_VALUE = 2**26, 2**30


@dataclass(frozen=True)
class TrialSettings:
    """The user's settings, with their sets of inputs read."""

    options: Settings
    given: Sequence[Values]

    @staticmethod
    def of(model: ir.Model, settings: Settings) -> "TrialSettings":
        given = [given_inputs(model, each, settings.shape, settings.dims) for each in settings.input_sets]
        return TrialSettings(settings, given)


@dataclass(frozen=True)
class FailedRun:
    """A run that failed, with the node of the analysed model at which it did, if that is known."""

    node: ir.Node | None
    attempt: Attempt

    def __str__(self) -> str:
        return f"on {describe_feeds(self.attempt.feeds)}: {self.attempt.cause}"


@dataclass
class TrialResult:
    """All that a trial has seen. The rules in `rules/trial.py` put it into words."""

    #: On how many sets of inputs the model has run.
    runs: int = 0
    #: Why it has not run on made-up inputs, where that is not known to be its own fault.
    not_run: tuple[ir.Node | None, str] | None = None
    #: Nodes that fail whatever they are given.
    always: list[FailedRun] = field(default_factory=list)
    on_given: list[FailedRun] = field(default_factory=list)
    #: Failures that go with the optimizer off, and those that go without the declared sizes.
    of_optimizer: list[FailedRun] = field(default_factory=list)
    of_declarations: list[FailedRun] = field(default_factory=list)
    #: Symbols that work at one size only, with that size, the others that were tried, and a failure.
    fixed: list[tuple[str, int, list[int], FailedRun]] = field(default_factory=list)
    stale: list[StaleSize] = field(default_factory=list)
    #: How an output differs from that of the model without its declared sizes.
    wrong_result: str | None = None
    #: Axes of inputs that share a name with an earlier one, on what inputs they differ, and how that run fails.
    clashes: list[tuple[ir.Value, int, Attempt]] = field(default_factory=list)


def run_trial(
    model: ir.Model, analysed: AnalysedModel, target: Target, session: WorkerSession, settings: TrialSettings
) -> TrialResult:
    """`session` has the model open with default options, and `analysed` is a copy of it."""
    if bound := next(filter(needs_bound_buffers, analysed.nodes), None):
        return TrialResult(not_run=(bound, "its kernel needs each past and its present bound to one buffer."))
    with ExitStack() as stack:
        trial = _TrialRunner(model, analysed, target, settings, stack, session)
        try:
            trial.run()
        except OnnxferryError as error:
            if not trial.result.runs:
                trial.result.not_run = None, f"{str(error).rstrip('.')}."
        return trial.result


class _TrialRunner:
    def __init__(
        self,
        model: ir.Model,
        analysed: AnalysedModel,
        target: Target,
        settings: TrialSettings,
        stack: ExitStack,
        session: WorkerSession,
    ) -> None:
        self._model, self._analysed, self._target = model, analysed, target
        self._settings, self._stack = settings, stack
        self._sampler = Sampler(analysed, settings.options.seed, settings.options.dims, settings.options.shape)
        self._session, self._locator = session, Locator(analysed, target)
        self.result = TrialResult()

    def run(self) -> None:
        self._default.open()
        for feeds in self._settings.given:
            self._try_given(feeds)
        with isolation.time_limit(seconds_for_made_up(self._analysed, self._settings.options.timeout)):
            try:
                self._try_made_up()
            finally:
                self.result.runs = sum(attempt.failure is None for attempt in self._default.attempts)
            self._check_declared_sizes()

    @functools.cached_property
    def _default(self) -> RecordedSession:
        return RecordedSession(self._model, self._target, self._stack, optimize=True, session=self._session)

    @functools.cached_property
    def _bare(self) -> RecordedSession:
        """The nodes alone: without declared sizes, and without the optimizer."""
        return self._opened(bare_copy(self._analysed), optimize=False)

    @functools.cached_property
    def _undeclared(self) -> RecordedSession:
        return self._opened(bare_copy(self._analysed), optimize=True)

    def _opened(self, model: ir.Model, *, optimize: bool) -> RecordedSession:
        session = RecordedSession(model, self._target, self._stack, optimize=optimize)
        session.open()
        return session

    @property
    def _has_time(self) -> bool:
        return self._default.seconds < _ENOUGH_SECONDS

    def _try_given(self, feeds: Values) -> None:
        attempt = self._default.attempt(feeds)
        if attempt.failure is None:
            self.result.clashes += [(*axis, attempt) for axis in clashing_axes(self._model, feeds)]
        elif attempt.failure.kind == "hung":
            self.result.on_given.append(FailedRun(None, attempt))
        elif failed := self._failure_of_nodes(attempt):
            if failed.node is not None:
                self.result.on_given.append(failed)
            else:
                # No node is the cause, so the inputs or outputs could not be passed from Python.
                self.result.not_run = None, f"it fails {failed}"

    def _try_made_up(self) -> None:
        start = len(self._default.attempts)
        self._require_modest_sizes()
        try:
            first = first_draw(self._sampler, self._default)
        except OnnxferryError:
            if len(self._default.attempts) == start:
                raise
            self._explain_no_run(self._default.attempts[start:])
            return
        draws = [
            first,
            *further_draws(self._sampler, first, _RECIPES if self._has_time else _RECIPES[:1], self._default),
        ]
        self._find_fixed_sizes(draws)
        failures = [attempt for attempt in self._default.attempts[start:] if attempt.failure is not None]
        # The runtime's words tell the failures apart, and one of each kind is enough.
        for attempt in {attempt.cause: attempt for attempt in reversed(failures)}.values():
            if self._has_time and attempt.failure is not None and attempt.failure.kind == "refused":
                failed = self._failure_of_nodes(attempt)
                if failed and failed.node is not None and failed.node in self._analysed.analysis.conditional:
                    self._blame(failed, further=[each.feeds for each in failures])
        self._try_axes_of_one_name(first.feeds)

    def _require_modest_sizes(self) -> None:
        """A lack of memory here would say nothing of the model."""
        sizes = next(self._sampler.sizes.near(self._sampler.sizes.by_axis()))
        for value in (value for value in self._analysed.values.values() if value in self._analysed.variable):
            count = math.prod(evaluate(size, sizes) or 1 for size in dims(value) or ())
            if count > (_LARGEST_INPUT if value in self._analysed.inputs else _LARGEST_VALUE):
                raise RunError(f"{value.name!r} would have {count:,} elements.")

    def _failure_of_nodes(self, attempt: Attempt) -> FailedRun | None:
        """Where the nodes alone fail on these inputs. If they do not, the other cause is noted."""
        bare = self._bare.attempt(attempt.feeds)
        if bare.failure is not None:
            return FailedRun(self._locator.node_of(bare), bare)
        undeclared = self._undeclared.attempt(attempt.feeds)
        if undeclared.failure is not None:
            self.result.of_optimizer.append(FailedRun(self._locator.node_of(undeclared), undeclared))
        elif axes := clashing_axes(self._model, attempt.feeds):
            self.result.clashes += [(*axis, attempt) for axis in axes]
        else:
            self.result.of_declarations.append(FailedRun(None, attempt))
        return None

    def _explain_no_run(self, attempts: Sequence[Attempt]) -> None:
        if (last := attempts[-1]).failure is not None and last.failure.kind == "hung":
            self.result.not_run = None, f"it does not finish {FailedRun(None, last)}"
            return
        self._bare.attempts.clear()
        try:
            works = first_draw(self._sampler, self._bare)
        except OnnxferryError:
            failures = [FailedRun(self._locator.node_of(attempt), attempt) for attempt in self._bare.attempts]
            furthest = max(failures, key=lambda failed: self._analysed.places[failed.node] if failed.node else -1)
            if not self._blame(furthest, further=[]):
                self.result.not_run = furthest.node, f"it fails {furthest}"
        else:
            if (attempt := self._default.attempt(works.feeds)).failure is not None:
                self._failure_of_nodes(attempt)

    def _blame(self, failed: FailedRun, further: Sequence[Values]) -> bool:
        """Notes the node as one that always fails, if other inputs bear that out. Returns whether they do."""
        node = failed.node
        if node is None or (guessed := blame.guessed_sizes(self._sampler, node)) is None:
            return False
        if any(other.node is node for other in self.result.always):
            return True
        start = self._sampler.sizes.by_axis() | blame.sizes_in(self._sampler, failed.attempt.feeds)
        probes = [self._bare.attempt(feeds) for feeds in further]
        for sizes in blame.probing_sizes(self._sampler, node, guessed, start):
            probes.append(self._bare.attempt(self._with_sizes(failed.attempt.feeds, sizes)))
            if (failure := probes[-1].failure) is not None and failure.kind == "hung":
                return False
        # A run that succeeds has passed the node, unless a branch took it round.
        if node not in self._analysed.analysis.conditional:
            later = set(self._analysed.nodes[self._analysed.places[node] + 1 :])
            if any(attempt.failure is None for attempt in self._default.attempts):
                return False
            probes += [self._bare.attempt(feeds) for feeds in blame.with_plain_values(failed.attempt.feeds)]
            if any(probe.failure is None or self._locator.node_of(probe) in later for probe in probes):
                return False
        there = [attempt for attempt in self._bare.attempts if self._locator.node_of(attempt) is node]
        if blame.fails_at_any_size(self._sampler, node, guessed, there):
            self.result.always += [FailedRun(other, failed.attempt) for other in blame.alike(self._analysed, node)]
            return True
        return False

    def _with_sizes(self, feeds: Values, sizes: Sizes) -> Values:
        """Inputs that keep their shapes keep their values too, so that the same branches are taken."""
        made = self._sampler.feeds(next(self._sampler.sizes.near(sizes)), Style())
        same = {name for name, data in made.items() if getattr(data, "shape", 0) == getattr(feeds[name], "shape", 0)}
        return made | {name: feeds[name] for name in same}

    def _find_fixed_sizes(self, draws: Sequence[Draw]) -> None:
        first = draws[0]
        assert first.sizes is not None
        assert first.style is not None
        seen = [blame.sizes_in(self._sampler, draw.feeds) for draw in draws]
        stuck = [name for name in seen[0] if name in self._sampler.sizes.free and len({s[name] for s in seen}) == 1]
        for name in stuck:
            size, failures = first.sizes[name], dict[int, Attempt]()
            for sizes in self._other_sizes(first.sizes, name, stuck):
                if (
                    not self._has_time
                    or (attempt := self._default.attempt(self._sampler.feeds(sizes, first.style))).failure is None
                ):
                    break
                failures.setdefault(sizes[name], attempt)
                if attempt.failure.kind != "refused":
                    break
            else:
                if failed := self._failure_of_nodes(next(iter(failures.values()))):
                    self.result.fixed.append((name, size, sorted(failures), failed))

    def _other_sizes(self, working: Sizes, name: str, stuck: Sequence[str]) -> Iterator[Sizes]:
        """The symbol changes alone, with those tied to it, with those of its size, and with the others at 1."""
        size, tried, space = working[name], [], self._sampler.sizes
        ones = {other: 1 for other in space.free if other not in stuck}
        alike = [other for other in stuck if working[other] == size]
        for other in dict.fromkeys([size + 1, 2 * size, 3 * size, size + 32, max(size // 2, 1), 1]):
            alone = working | {name: other}
            tied, small = (next(space.near(wanted)) for wanted in (alone, alone | ones))
            for sizes in (alone, tied, working | dict.fromkeys(alike, other), small):
                if sizes[name] != size and sizes not in tried:
                    tried.append(sizes)
                    yield sizes

    def _try_axes_of_one_name(self, feeds: Values) -> None:
        """Nothing enforces the names, so the nodes may well be meant for sizes that differ."""
        for longer in with_one_axis_longer(self._model, feeds):
            if not self._has_time or (failure := (attempt := self._default.attempt(longer)).failure) is None:
                continue
            # Nearly always a node refuses such inputs, and only the runtime's words spare a load to learn that.
            if failure.kind == "refused" and not ort_messages.says_operands_misfit(failure.message):
                self._failure_of_nodes(attempt)

    def _check_declared_sizes(self) -> None:
        worked = [attempt.feeds for attempt in self._default.attempts if attempt.failure is None]
        inputs = [*worked, *(failed.attempt.feeds for failed in self.result.of_declarations)]
        inputs = [feeds for feeds in inputs if not clashing_axes(self._model, feeds)]
        with suppress(OnnxferryError):
            self.result.stale = stale_sizes(self._analysed, [blame.sizes_in(self._sampler, feeds) for feeds in inputs])
            self.result.stale += observed_stale_sizes(self._analysed, inputs[:4], self._opened)
            for feeds in worked[:4] if self.result.stale or is_doubtful_in_bodies(self._analysed) else ():
                if cause := differing_output(self._analysed, self._default(feeds), self._undeclared(feeds)):
                    self.result.wrong_result = f"on {describe_feeds(feeds)}, {cause}"
                    return
