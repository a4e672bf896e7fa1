"""Compares changed nodes on their own, with inputs made for them."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.symbolic import Dim
from onnxferry.data import flatten
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.proof.analysed import AnalysedModel, describe_node
from onnxferry.proof.changes import counterpart, form_of
from onnxferry.proof.coverage import Coverage
from onnxferry.proof.draws import made_up_draws, sampler_for
from onnxferry.proof.parts import ModelCut, matching_cuts, node_cut, used_outputs
from onnxferry.proof.sample_inputs import Kind, Sampler, Style
from onnxferry.proof.search import RECIPES, Draw
from onnxferry.proof.trial import Terms, Trial
from onnxferry.runtime import isolation
from onnxferry.runtime.feeds import in_types_of
from onnxferry.runtime.remote import Side, Values

# How many nodes are compared because the outputs did not show them, and how many more for good measure.
_MOST_NEEDED, _MOST_FURTHER = 200, 24
# Nodes that were rewritten just as another that is compared only fill the number up to this.
_MOST_WITH_REPEATS, _MOST_LOOKED_AT = 4, 1000
_MOST_FURTHER_BYTES = 2**24
_MOST_SAMPLES, _MOST_CAPTURED_BYTES = 48, 2**28
_MOST_THRESHOLDS = 8
# Tiny, and yet well above what the tolerance allows an element near zero.
_NEAR_ZERO = 3e-4
_TRIVIAL = ("Constant", "Identity")


@dataclass
class NodeResults:
    compared: int = 0
    differences: list[str] = field(default_factory=list)
    #: The nodes that the outputs did not show and that could not be compared either, each with the cause.
    missed: dict[ir.Node, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _NodePlan:
    node: ir.Node
    ours: ModelCut
    #: None if the result is made by converting `ours`.
    theirs: ModelCut | None
    is_needed: bool


class NodeTrials:
    """For the nodes that a comparison of the whole models has not exercised, and for a sample of the others.

    Args:
        whole: That comparison.
        result: The result, if it is a rewrite of the original.
        convert: Else, what converts a part of the original.
        terms: The settings.
        fixed: The sizes that the user has fixed.
    """

    def __init__(
        self,
        whole: Trial,
        result: AnalysedModel | None,
        convert: Callable[[ir.Model], Side] | None,
        terms: Terms,
        fixed: dict[str, int],
    ) -> None:
        self._whole, self._analysed, self._result = whole, whole.analysed, result
        self._convert, self._terms, self._fixed = convert, terms, fixed
        self._results = NodeResults()

    def run(self, changed: Sequence[ir.Node], coverage: Coverage) -> NodeResults:
        plans = self._plans([node for node in changed if node in coverage.live and used_outputs(node)], coverage)
        samples = self._samples({str(value.name) for plan in plans for value in plan.ours.inputs})
        for plan in plans:
            why = self._compare(plan, samples)
            if self._results.differences:
                break
            self._results.compared += why is None
            if why is not None and plan.is_needed:
                self._results.missed[plan.node] = why
        return self._results

    def _plans(self, nodes: list[ir.Node], coverage: Coverage) -> list[_NodePlan]:
        analysed = self._analysed
        # A user's body may be wrong for any one size or constant.
        forms = {node: form_of(analysed, node, "numbers" if analysed.is_users(node) else "settings") for node in nodes}
        needed = [node for node in nodes if not coverage.is_exercised(node)]
        if self._result is None:
            # A converter treats all nodes of one form alike.
            shown = {forms[node] for node in nodes if coverage.is_exercised(node)}
            needed = [node for node in needed if forms[node] not in shown and node.op_type not in _TRIVIAL]
        if self._result is None or len(needed) > _MOST_NEEDED:
            needed = _one_of_each(needed, forms)
        self._results.missed |= dict.fromkeys(needed[_MOST_NEEDED:], "there are too many such nodes to compare each.")
        plans: list[_NodePlan] = []
        covered: set[ir.Node] = set()

        def add(plan: _NodePlan) -> None:
            plans.append(plan)
            covered.update(plan.ours.nodes)

        # From the last, since a cut may have to take in the nodes before its own.
        for node in reversed(needed[:_MOST_NEEDED]):
            if node not in covered and (plan := self._plan(node, is_needed=True)) is not None:
                add(plan)
            if node not in covered and self._is_still_there(node):
                self._results.missed[node] = "the result has no part that corresponds to it."
        room, count = _MOST_FURTHER_BYTES, len(plans) + _MOST_FURTHER
        for plan, is_repeat in self._further_plans(self._further(nodes, coverage), forms):
            is_users = analysed.is_users(plan.node) and not is_repeat and len(plans) < _MOST_NEEDED
            fits = plan.ours.weight_bytes <= room and len(plans) < (_MOST_WITH_REPEATS if is_repeat else count)
            if plan.node not in covered and (fits or is_users):
                add(plan)
                room -= 0 if is_users else plan.ours.weight_bytes
        return plans

    def _plan(self, node: ir.Node, *, is_needed: bool = False) -> _NodePlan | None:
        if self._result is None:
            return _NodePlan(node, node_cut(self._analysed, node), None, is_needed)
        cuts = matching_cuts(self._analysed, self._result, node)
        return cuts and _NodePlan(node, *cuts, is_needed)

    def _further_plans(self, further: list[ir.Node], forms: dict[ir.Node, Hashable]) -> list[tuple[_NodePlan, bool]]:
        """One node of each form, then one of each other way of rewriting it, the rarest first, then the repeats."""
        first = _one_of_each(further, forms)
        ways: dict[Hashable, list[_NodePlan]] = {}
        for node in first if self._result is None else list(dict.fromkeys([*first, *further]))[:_MOST_LOOKED_AT]:
            if (plan := self._plan(node)) is not None:
                theirs = plan.theirs
                made = theirs and tuple(form_of(theirs.analysed, each, "numbers") for each in theirs.nodes)
                ways.setdefault((forms[node], made), []).append(plan)
        counts, leading = Counter(forms[node] for node in further), set(first)
        groups = sorted(ways.values(), key=lambda same: len(same) / counts[forms[same[0].node]])
        groups.sort(key=lambda same: same[0].node not in leading)
        return [(plans[0], False) for plans in groups] + [(plan, True) for plans in groups for plan in plans[1:]]

    def _further(self, nodes: list[ir.Node], coverage: Coverage) -> list[ir.Node]:
        """Those worth comparing though the outputs showed them or their like, those that changed most first."""
        custom = [node for node in nodes if self._analysed.custom_op(node) is not None]
        if self._result is None:
            unseen = [node for node in nodes if not coverage.is_exercised(node) and node.op_type not in _TRIVIAL]
            return [
                *custom,
                *[node for node in unseen if node.outputs[0] in self._analysed.from_data][:_MOST_WITH_REPEATS],
            ]
        others = [node for node in nodes if not self._analysed.from_data.isdisjoint(node.outputs)]
        return list(dict.fromkeys([*custom, *sorted(others, key=self._keeps_its_op)]))

    def _keeps_its_op(self, node: ir.Node) -> bool:
        assert self._result is not None
        other = counterpart(used_outputs(node)[0], self._result)
        return other is not None and (producer := other.producer()) is not None and producer.op_type == node.op_type

    def _is_still_there(self, node: ir.Node) -> bool:
        """Whether anything stands for it: constants are folded, and a branch that cannot be taken is dropped."""
        if self._analysed.from_data.isdisjoint(node.outputs):
            return False
        if self._result is None or node.graph is None or (owner := self._analysed.owners.get(node.graph)) is None:
            return True
        others = (self._result.values.get(str(value.name)) for value in owner.outputs)
        producers = (other.producer() for other in others if other is not None)
        return any(producer and any(scopes.bodies(producer)) for producer in producers) and self._is_still_there(owner)

    def _samples(self, names: set[str]) -> list[tuple[Draw, Values]]:
        """What those values held in the runs of the whole model."""
        samples, room = [], _MOST_CAPTURED_BYTES
        for draw in self._whole.compared[:_MOST_SAMPLES] if names else ():
            if room > 0 and (sighting := self._whole.survey(draw.feeds, names)) is not None:
                samples.append((draw, sighting.captured))
                room -= sum(array.nbytes for array in flatten(sighting.captured).values())
        return samples

    def _compare(self, plan: _NodePlan, samples: list[tuple[Draw, Values]]) -> str | None:
        """Returns why it could not."""
        names = [str(value.name) for value in plan.ours.inputs]
        seen = [(draw, {n: held[n] for n in names}) for draw, held in samples if held.keys() >= set(names)]
        shapes = plan.ours.input_shapes(self._fixed, seen[0][1] if seen else {})
        seen = [(draw, held) for draw, held in seen if all(array.size for array in flatten(held).values())]
        try:
            trial, result = self._trial(plan, shapes)
        except OnnxferryError as error:
            return f"it cannot be converted on its own. {_first_line(error)}"
        why = "on its own it shows nothing either."
        with trial:
            try:
                trial.before.open()
                trial.after.open()
                sampler, recipes = sampler_for(trial.analysed, result, self._terms, with_sizes=False)
                trial.compare_all(_varied(trial, sampler, seen, self._terms))
                needs_more = self._analysed.is_users(plan.node) or plan.ours.counters
                if not trial.differences and (needs_more or not _shows_something(trial)):
                    trial.compare_all(made_up_draws(trial.before, sampler, recipes, self._terms))
            except OnnxferryError as error:
                why = f"it does not run on its own. {_first_line(error)}"
        if trial.differences:
            self._results.differences += [f"{describe_node(plan.node)}, compared in isolation:", *trial.differences]
        return None if _shows_something(trial) else why

    def _trial(self, plan: _NodePlan, shapes: dict[str, Sequence[Dim] | None]) -> tuple[Trial, AnalysedModel | None]:
        model = plan.ours.model(shapes)
        part = AnalysedModel(model, self._analysed.registry)
        if plan.theirs is None:
            assert self._convert is not None
            return Trial(part, Side.onnx(model), self._convert(model), self._terms), None
        rewritten = plan.theirs.model(shapes)
        result = AnalysedModel(rewritten, self._analysed.registry)
        return Trial(part, Side.onnx(model), retyped(Side.onnx(rewritten), part, result), self._terms), result


def retyped(side: Side, original: AnalysedModel, result: AnalysedModel) -> Side:
    """For inner values of a rewritten model, which may have kept their names and changed their element types."""

    def cast(model: AnalysedModel, values: Values) -> Values:
        return in_types_of(model.values, {name: data for name, data in values.items() if name in model.values})

    own_inputs = side.own_inputs or functools.partial(cast, result)
    return side.adapted(own_inputs, functools.partial(cast, original))


def _varied(trial: Trial, sampler: Sampler, seen: list[tuple[Draw, Values]], terms: Terms) -> Iterator[Draw]:
    """The inputs that the part had in the whole model, and then other values in their shapes."""
    if not seen:
        return
    kinds: list[Kind] = [*dict.fromkeys(recipe.kind for recipe in RECIPES), "vanishing"]
    kinds = list(itertools.islice(itertools.cycle(kinds), max(len(kinds), len(seen))))
    kinds += ["borderline"] * min(len(sampler.thresholds), _MOST_THRESHOLDS)
    styles = [Style(kind, number) for number, kind in enumerate(kinds if sampler.analysed.inputs else (), 1)]
    variations = (
        (style, {name: sampler.like(name, data, style) for name, data in held.items()})
        for style, (_, held) in zip(styles, itertools.cycle(seen), strict=False)
    )
    aimed = _near_zero(trial, sampler, seen[0][1], Style("wide", len(styles) + 1), terms)
    for style, feeds in itertools.chain([(seen[0][0].style or Style(), seen[0][1])], variations, aimed):
        try:
            with isolation.time_limit(terms.inquiry_seconds):
                results = trial.before(feeds)
        except isolation.WorkerLostError:
            return
        except OnnxferryError:
            continue
        yield Draw(feeds, results, style)


def _near_zero(
    trial: Trial, sampler: Sampler, start: Values, style: Style, terms: Terms
) -> Iterator[tuple[Style, Values]]:
    """Inputs between two sets, at which an element of the result all but cancels. Tiny inputs give just the bias."""
    if not all(isinstance(data, np.ndarray) and data.dtype in (np.float32, np.float64) for data in start.values()):
        return
    end = {name: sampler.like(name, data, style) for name, data in start.items()}
    try:
        with isolation.time_limit(terms.inquiry_seconds):
            results = [next(iter(flatten(trial.before(feeds)).values()), None) for feeds in (start, end)]
    except OnnxferryError:
        return
    first, last = results
    if first is None or last is None or first.dtype.kind != "f" or first.shape != last.shape:
        return
    first, last = first.astype(float) - _NEAR_ZERO, last.astype(float) - _NEAR_ZERO
    for place in np.flatnonzero((np.sign(first) == -np.sign(last)) & np.isfinite(first) & np.isfinite(last))[:1]:
        share = float(first.flat[place] / (first.flat[place] - last.flat[place]))
        starts, ends = flatten(start), flatten(end)
        yield style, {name: np.asarray(a * (1 - share) + ends[name] * share, a.dtype) for name, a in starts.items()}


def _first_line(error: OnnxferryError) -> str:
    return " ".join(str(error).splitlines()[:2])


def _shows_something(trial: Trial) -> bool:
    """A node may well give a constant, as IsNaN does."""
    return any(trial.doubt(key) in (None, "constant") for key in list(trial.outputs))


def _one_of_each(nodes: Sequence[ir.Node], forms: dict[ir.Node, Hashable]) -> list[ir.Node]:
    first: dict[Hashable, ir.Node] = {}
    for node in nodes:
        first.setdefault(forms[node], node)
    return list(first.values())
