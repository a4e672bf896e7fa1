"""Compares two sides draw by draw. Where they differ, it finds out whether the conversion is to blame."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from onnxferry.comparison import Comparison, compare_arrays, largest_finite, unpaired
from onnxferry.data import Array, covered_by, flatten, value_of_key
from onnxferry.errors import InputError, OnnxferryError, UsageError
from onnxferry.graph import scopes
from onnxferry.ops.ort_kernels import runs_custom_node
from onnxferry.ops.plugins import OpSource
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.rounding import NOISE, ROUNDED_ONCE, rounding_model, rounding_noise
from onnxferry.proof.runner import Runner
from onnxferry.proof.search import Draw
from onnxferry.proof.settings import Settings
from onnxferry.proof.survey import Sighting, survey_side
from onnxferry.proof.tolerance import Agreement, Allowance, Movement, judge, why_it_shows_nothing
from onnxferry.proof.undefined import other_choices
from onnxferry.runtime import isolation
from onnxferry.runtime.mixed import mixed_session
from onnxferry.runtime.remote import REFERENCE, Side, Values
from onnxferry.runtime.sessions import reference_session

# How many runs under other roundings there have been, each time that the difference is judged again.
_ROUNDING_RUNS = (1, 2, 4, 10, 24)
_ARITHMETIC = ROUNDED_ONCE | {"Constant"}
# For runs that only inquire, and for those on made-up inputs that may make a Loop endless.
INQUIRY_SECONDS = 30.0


@dataclass(frozen=True)
class Terms:
    """What all comparisons of one proof share."""

    settings: Settings
    ops: Sequence[OpSource]
    narrowed_to: ir.DataType | None = None
    largest_integer: int | None = None
    resolution: float = 0.0

    @property
    def inquiry_seconds(self) -> float:
        return min(self.settings.timeout, INQUIRY_SECONDS)


@dataclass
class Tally:
    """What the draws have shown of one output."""

    draws: int = 0
    largest: float = 0.0
    #: A few of the values that it held in those draws.
    samples: list[Array] = field(default_factory=list)
    is_unstable: bool = False
    #: How it differed, on each draw where rounding alone changes it as much.
    lost_in_rounding: list[str] = field(default_factory=list)

    @property
    def doubt(self) -> str | None:
        """Why its agreement shows nothing, if it does not."""
        if not self.draws:
            return "unstable under rounding" if self.is_unstable else "never compared"
        return why_it_shows_nothing(self.samples)


class Trial:
    """Two sides that should compute the same, open until the `with` ends.

    Args:
        analysed: The ONNX model of `before`, or of `after` if `before` has none.
        before: The original.
        after: The result.
        terms: The settings.
        left_out: The outputs that cannot be compared.
    """

    def __init__(
        self, analysed: AnalysedModel, before: Side, after: Side, terms: Terms, left_out: Collection[str] = ()
    ) -> None:
        self.analysed, self._terms, self.left_out, self._stack = analysed, terms, left_out, ExitStack()
        self.before, self.after = self._runner(before), self._runner(after)
        self._describes_after = not isinstance(before.source, ir.Model)
        self._own_inputs = (after if self._describes_after else before).own_inputs or dict
        self.outputs: defaultdict[str, Tally] = defaultdict(Tally)
        self.differences: list[str] = []
        #: The draws that count, and why each of the others does not.
        self.compared: list[Draw] = []
        self.excuses: list[str] = []
        self.is_measured = False
        #: How the result failed on a draw that did not count.
        self.last_failure = ""
        self._ordinary_sizes: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def compare(self, draw: Draw, expected: Values | None = None) -> None:
        """Runs the result on a draw. `expected` are outputs that the user gave, which it must match too."""
        try:
            self.after.open()
        except OnnxferryError as error:
            self.differences.append(f"the result does not load, and the original runs. {error}")
            return
        try:
            got = self.after(draw.feeds)
        except (InputError, UsageError):
            raise
        except OnnxferryError as error:
            if excuse := self._excuse(draw, None):
                self.excuses.append(excuse)
                self.last_failure = str(error)
            else:
                self.differences.append(f"the result fails on {draw}, and the original does not. {error}")
            return
        if expected is not None:
            self._against_expected(got, expected, draw)
        agreements = self.agreements(got, draw.results, draw)
        if problems := _problems(agreements):
            if excuse := self._excuse(draw, {key for key, each in agreements.items() if _is_wrong(each)}):
                self.excuses.append(excuse)
                return
            self.differences += [*problems, f"This was on {draw}."]
        self.compared.append(draw)
        self._count(agreements, flatten(draw.results), draw)

    def compare_without_original(self, feeds: Values, expected: Values | None, cause: OnnxferryError) -> None:
        """For given inputs on which the original fails. If the result fails too, the inputs are to blame."""
        try:
            self.after.open()
        except OnnxferryError:
            return
        try:
            got = self.after(feeds)
        except OnnxferryError as error:
            raise type(error)(f"the result fails on the given inputs, as the original does. {error}") from cause
        if expected is not None:
            self.compared.append(draw := Draw(feeds, expected))
            self._count(self._against_expected(got, expected, draw), flatten(expected), draw)
            # An output without expected values is listed as never compared.
            self.outputs.update({key: self.outputs[key] for key in flatten(got) if key not in self.left_out})

    def _against_expected(self, got: Values, expected: Values, draw: Draw) -> dict[str, Agreement]:
        """No fault of the original excuses a difference from what the user expects."""
        agreements = self.agreements(covered_by(expected, got), expected, draw, is_recorded=True)
        self.differences += [f"{problem} by --expect" for problem in _problems(agreements)]
        return agreements

    def compare_all(self, draws: Iterable[Draw]) -> None:
        """Up to the first on which the sides differ."""
        for draw in draws:
            self.compare(draw)
            if self.differences:
                return

    def survey(self, feeds: Values, captured: Collection[str] = (), *, for_undefined: bool = False) -> Sighting | None:
        """What happens inside `analysed`. None if that cannot be seen."""
        try:
            sighting: Sighting = self._surveyor.ask(self._own_inputs(feeds), list(captured), for_undefined)
        except OnnxferryError:
            return None
        return sighting

    def telling_outputs(self) -> set[str]:
        """The names of the model's outputs of which some tensor has shown something."""
        return {_output_of(key, self.analysed) for key in self.outputs if self.doubt(key) is None}

    def summary(self) -> dict[str, tuple[int, float, str | None]]:
        """For each output: on how many draws it agreed, its largest difference, and why that shows nothing."""
        keys = defaultdict(list)
        for key in self.outputs:
            keys[_output_of(key, self.analysed)].append(key)
        return {
            name: (
                max(self.outputs[key].draws for key in own),
                max(self.outputs[key].largest for key in own),
                self.doubt(own[0]) if all(map(self.doubt, own)) else None,
            )
            for name, own in keys.items()
        }

    def doubt(self, key: str) -> str | None:
        tally = self.outputs[key]
        return tally.doubt if not tally.draws or self.is_doubtful(key, tally.doubt) else None

    def is_doubtful(self, key: str, why: str | None) -> bool:
        """An output that follows from constants and shapes alone may well be constant or empty, but not NaN."""
        value = self.analysed.values.get(_output_of(key, self.analysed))
        return why == "all NaN" or value is None or value in self.analysed.from_data

    def _runner(self, side: Side) -> Runner:
        return Runner(side, self._terms.ops, self._stack)

    @functools.cached_property
    def _surveyor(self) -> Runner:
        return self._runner(survey_side(self.analysed))

    @functools.cached_property
    def _rounding(self) -> Runner | None:
        try:
            return self._runner(Side.onnx(rounding_model(self.analysed, self._terms.narrowed_to)))
        except OnnxferryError:
            return None

    @functools.cached_property
    def _unordered(self) -> set[str]:
        def is_unsorted(node: ir.Node) -> bool:
            return node.op_type == "TopK" and node.attributes.get_int("sorted", 1) == 0

        return scopes.outputs_following(self.analysed.model.graph, is_unsorted)

    def agreements(
        self, got: Values, expected: Values, draw: Draw, *, is_recorded: bool = False
    ) -> dict[str, Agreement]:
        """For each tensor. With `is_recorded`, neither side need be what the original gives here."""
        have, want = (flatten({k: v for k, v in side.items() if k not in self.left_out}) for side in (got, expected))
        agreements = {each.name: Agreement(each) for each in unpaired(have, want)}
        allowances = {key: replace(self._allowance(key, draw), is_recorded=is_recorded) for key in want if key in have}

        def judged(key: str, movement: Movement | None = None) -> Agreement:
            allowance = replace(allowances[key], movement=movement)
            agreement = judge(key, have[key], want[key], allowance)
            if agreement.difference.problem and _output_of(key, self.analysed) in self._unordered:
                return min(agreement, *_in_any_order(key, have[key], want[key], allowance), key=_is_wrong)
            return agreement

        agreements |= {key: judged(key) for key in allowances}
        is_stated = self._terms.settings.atol is not None and (draw.style is None or not draw.style.number)
        center = have if self._describes_after else flatten(draw.results)
        runs: list[Mapping[str, Array]] = []
        for count in _ROUNDING_RUNS:
            differing = [key for key in allowances if _is_wrong(agreements[key]) and key in center]
            if is_stated or not differing or not self._run_rounded(draw.feeds, runs, count):
                break
            center = dict(runs[0]) if is_recorded else center
            for key in filter(center.__contains__, differing):
                agreements[key] = judged(key, Movement(center[key], [run[key] for run in runs if key in run]))
        return agreements

    def _allowance(self, key: str, draw: Draw) -> Allowance:
        settings, is_extreme = self._terms.settings, draw.style is not None and draw.style.kind != "plain"
        # Plain arithmetic is as precise on tiny values as on others. Only there does a wrong epsilon show.
        is_arithmetic = all(node.op_type in _ARITHMETIC and not node.domain for node in self.analysed.nodes)
        return Allowance(
            settings.rtol,
            settings.atol,
            ordinary_size=self._ordinary_sizes.get(key, 0.0) if is_extreme and not is_arithmetic else 0.0,
            left_out="" if draw.style is None else "inf" if is_extreme else "nan",
            narrowed_to=self._terms.narrowed_to,
            resolution=self._terms.resolution,
        )

    def _run_rounded(self, feeds: Values, runs: list[Mapping[str, Array]], count: int) -> bool:
        if self._rounding is None:
            return False
        try:
            while len(runs) < count:
                runs.append(flatten(self._rounding(self._own_inputs(feeds) | {NOISE: rounding_noise(len(runs))})))
        except OnnxferryError:
            return False
        return True

    def _count(self, agreements: Mapping[str, Agreement], expected: Mapping[str, Array], draw: Draw) -> None:
        for key, agreement in agreements.items():
            tally = self.outputs[key]
            tally.is_unstable |= agreement.is_unstable
            if agreement.lost_in_rounding:
                tally.lost_in_rounding.append(f"{agreement.lost_in_rounding.problem}, on {draw}")
            if agreement.is_unstable or key not in expected:
                continue
            if tally.doubt is not None or sum(sample.size for sample in tally.samples) < 2:
                tally.samples.append(expected[key])
            tally.draws += 1
            self.is_measured |= agreement.is_measured
            if draw.style is None or draw.style.kind == "plain" or agreement.difference.problem:
                tally.largest = max(tally.largest, agreement.difference.largest)
                self._ordinary_sizes[key] = max(self._ordinary_sizes.get(key, 0.0), largest_finite(expected[key]))

    def _excuse(self, draw: Draw, differing: set[str] | None) -> str | None:
        """Why a draw on which the sides differ proves nothing against the conversion, if it does not.

        `differing` are the keys of the tensors that differ. None if the result has failed.
        """
        has_failed = differing is None
        uses_reference = self.before.side.runtime == REFERENCE
        with isolation.time_limit(self._terms.inquiry_seconds):
            if uses_reference and (fault := self._fault_of_reference(draw)):
                return fault
            if draw.style is None:
                return None
            if has_failed and ((uses_reference and draw.has_guesses) or self._has_odd_integers_for_users(draw)):
                return "NumPy passes over whole numbers that are out of range, and the result refuses them."
            sighting = self.survey(draw.feeds, for_undefined=True)
            undefined = sighting.undefined if sighting is not None and not self._describes_after else set()
            if undefined and self._depends_on(undefined, draw, differing):
                return "a NaN or an overflow arises within the original, and runtimes differ in what follows."
            if draw.style.number > 0 and not uses_reference and self._do_runtimes_differ(draw):
                return "ONNX Runtime and onnx's reference evaluator differ on the original."
        return None

    def _depends_on(self, undefined: set[str], draw: Draw, differing: set[str] | None) -> bool:
        """Whether the undefined values have a say in each tensor that differs. A Where may never choose them."""
        usual, moved = flatten(draw.results), set[str]()
        try:
            for model in other_choices(self.analysed, undefined):
                with ExitStack() as stack:
                    other = flatten(Runner(Side.onnx(model), self._terms.ops, stack)(self._own_inputs(draw.feeds)))
                moved |= {key for key in {*usual, *other} if not _are_same(usual.get(key), other.get(key))}
                if moved and moved >= (differing or set()):
                    return True
        except OnnxferryError:
            return True
        return False

    def _has_odd_integers_for_users(self, draw: Draw) -> bool:
        """A user's kernel may take a negative or a large number by accident."""
        is_odd = draw.style is not None and draw.style.kind not in ("plain", "tiny", "vanishing")
        has_integers = any(value.dtype and value.dtype.is_integer() for value in self.analysed.inputs)
        return is_odd and has_integers and any(map(self.analysed.is_users, self.analysed.nodes))

    def _fault_of_reference(self, draw: Draw) -> str | None:
        checked = replace(self.before.side, open=functools.partial(mixed_session, checked=True), fallback=None)
        try:
            self._runner(checked)(draw.feeds)
        except isolation.WorkerLostError:
            return None
        except OnnxferryError as error:
            return str(error)
        return None

    def _do_runtimes_differ(self, draw: Draw) -> bool:
        """Whether the evaluator gives for the original what the result gives. It is no judge of a runtime's own ops."""
        custom = (node for node in self.analysed.nodes if self.analysed.custom_op(node) is not None)
        if self._describes_after or any(map(runs_custom_node, custom)):
            return False
        try:
            second = self._runner(replace(self.before.side, open=reference_session, fallback=None))(draw.feeds)
            got = self.after(draw.feeds)
        except OnnxferryError:
            return False
        return not _problems(self.agreements(got, second, replace(draw, results=second)))


def _output_of(key: str, analysed: AnalysedModel) -> str:
    """The output that a tensor of `flatten` belongs to."""
    return value_of_key(key, analysed.values) or key


def _in_any_order(key: str, got: Array, expected: Array, allowance: Allowance) -> list[Agreement]:
    """The agreement when both are sorted, along each axis in turn."""
    unmeasured = replace(allowance, movement=None)
    axes = range(got.ndim if got.shape == expected.shape else 0)
    return [judge(key, np.sort(got, axis), np.sort(expected, axis), unmeasured) for axis in axes] or [
        judge(key, got, expected, unmeasured)
    ]


def _are_same(one: Array | None, other: Array | None) -> bool:
    return one is not None and other is not None and not compare_arrays("", one, other, 0.0, 0.0).problem


def _is_wrong(agreement: Agreement) -> bool:
    return agreement.difference.problem is not None


def _problems(agreements: Mapping[str, Agreement]) -> list[str]:
    return Comparison([each.difference for each in agreements.values()]).problems
