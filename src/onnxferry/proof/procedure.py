"""The steps of a proof: the whole models, then inner values that no output shows, then nodes on their own."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxferry.errors import OnnxferryError, counted, listed, one_line
from onnxferry.graph import scopes
from onnxferry.graph.diagnostics import Diagnostic, grouped
from onnxferry.graph.randomness import random_outputs
from onnxferry.io.files import scratch_folder
from onnxferry.ops.ort_kernels import runs_custom_node
from onnxferry.ops.registry import load_registry
from onnxferry.proof import variants
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.changes import changed_nodes, counterpart
from onnxferry.proof.coverage import Coverage
from onnxferry.proof.draws import made_up_draws, sampler_for
from onnxferry.proof.expected import expected_outputs
from onnxferry.proof.inputs import given_inputs
from onnxferry.proof.node_trials import NodeTrials, retyped
from onnxferry.proof.noise import is_noise, random_nodes, with_shared_noise
from onnxferry.proof.result import ComparedOutput, Gap, Proof
from onnxferry.proof.search import Draw
from onnxferry.proof.survey import Shown
from onnxferry.proof.trial import Terms, Trial
from onnxferry.runtime.remote import Side

_DRAWS_IF_UNSTABLE = 3


class Procedure:
    """One proof. The result is a rewrite of the original, or is made by `convert`, or neither can be looked into."""

    def __init__(
        self,
        before: Side,
        after: Side,
        terms: Terms,
        convert: Callable[[ir.Model, Path], Side] | None,
        stack: ExitStack,
    ) -> None:
        self._terms, self._stack, self._registry = terms, stack, load_registry(terms.ops)
        self._gaps: list[Gap] = []
        self._notes: list[str] = []
        self._differences: list[str] = []
        self._nodes = 0
        self._before, self._after = variants.comparable(before, after, self._notes)
        original = self._analyse(self._before)
        result = self._analyse(self._after) if original is None or convert is None else None
        self._analysed = original or result
        self._result = result if original is not None else None
        self._converter = convert if original is not None else None
        self._conversions = itertools.count()

    def run(self) -> Proof:
        if self._analysed is None:
            return Proof(not_compared=(Gap("", "neither model can be analysed."),))
        settings, as_written = self._terms.settings, (self._analysed, self._before, self._after)
        self._share_noise()
        whole = self._trial(self._analysed, self._before, self._after)
        self._gaps += [Gap(name, "it depends on random numbers.") for name in sorted(whole.left_out)]
        sampler, recipes = sampler_for(self._analysed, self._result, self._terms)
        if settings.input_sets:
            self._compare_given(whole)
        else:
            try:
                draws = made_up_draws(whole.before, sampler, recipes, self._terms)
                first = next(draws)
            except OnnxferryError as error:
                cause = f"the original does not run on made-up inputs. {one_line(error)}"
                self._gaps.append(Gap("", cause))
            else:
                # To measure an unstable model is dear, so a few draws settle that.
                def is_open(_: Draw) -> bool:
                    return len(whole.compared) < _DRAWS_IF_UNSTABLE or not self._unstable_differences(whole)

                whole.compare_all(itertools.takewhile(is_open, itertools.chain([first], draws)))
        self._differences += whole.differences or self._unstable_differences(whole)
        if self._after is not as_written[2] and not self._differences:
            self._compare_as_written(whole, *as_written)
        is_explained = False
        if whole.compared and not self._differences:
            is_explained = self._look_inside(whole, sampler.sizes.fixed)
        return self._proof(whole, is_explained)

    def _unstable_differences(self, whole: Trial) -> list[str]:
        """The outputs that differed on most draws, though rounding may be to blame. A user would get those numbers."""
        lost = [
            f"{key}: {tally.lost_in_rounding[0]}"
            for key, tally in whole.outputs.items()
            if 2 * len(tally.lost_in_rounding) > len(whole.compared)
        ]
        if not lost or self._terms.narrowed_to is not None:
            return []
        return [
            *lost,
            "Rounding alone changes the original that much, so a right conversion cannot be told from a wrong one. "
            "Try --inputs with real data. --no-compare writes the result unproven.",
        ]

    def _analyse(self, side: Side) -> AnalysedModel | None:
        """Of several forms of a faulty model, the last is the most repaired."""
        for each in reversed(side.with_fallbacks() if isinstance(side.source, ir.Model) else []):
            try:
                return AnalysedModel(each.source, self._registry) if isinstance(each.source, ir.Model) else None
            except OnnxferryError:
                continue
        return None

    @functools.cached_property
    def _scratch(self) -> str:
        return self._stack.enter_context(scratch_folder())

    def _convert(self, model: ir.Model) -> Side:
        assert self._converter is not None
        return self._converter(model, Path(self._scratch, str(next(self._conversions))))

    def _trial(self, analysed: AnalysedModel, before: Side, after: Side) -> Trial:
        return self._stack.enter_context(
            Trial(analysed, before, after, self._terms, random_outputs(analysed.model.graph))
        )

    def _share_noise(self) -> None:
        """Where that fails, what depends on random numbers is left out."""
        assert self._analysed is not None
        if not (count := len(random_nodes(self._analysed))):
            return
        try:
            noisy = with_shared_noise(self._analysed)
            if self._converter is not None:
                self._after = self._convert(noisy)
            elif self._result is not None and len(random_nodes(self._result)) == count:
                rewritten = with_shared_noise(self._result)
                self._result = AnalysedModel(rewritten, self._registry)
                self._after = self._after.with_models(lambda _: rewritten)
            else:
                return
        except OnnxferryError:
            return
        self._analysed, self._before = AnalysedModel(noisy, self._registry), self._before.with_models(lambda _: noisy)
        self._notes.append(f"Both sides got the same noise at {counted(count, 'random node')}.")

    def _compare_given(self, whole: Trial) -> None:
        settings, model = self._terms.settings, whole.analysed.model
        for inputs, expect in itertools.zip_longest(settings.input_sets, settings.expected_sets):
            feeds = given_inputs(model, inputs, settings.shape, settings.dims)
            expected = None if expect is None else expected_outputs(model, expect)
            try:
                results = whole.before(feeds)
            except OnnxferryError as error:
                if expected is None and self._result is None:
                    raise
                # A rewrite may have repaired the model.
                whole.compare_without_original(feeds, expected, error)
                if expected is None:
                    self._gaps.append(Gap("", f"the original does not run. {one_line(error)}"))
            else:
                whole.compare(Draw(feeds, results), expected)
        if settings.expected_sets and whole.compared and not whole.differences:
            self._notes.append("The expected outputs agree too.")

    def _compare_as_written(self, whole: Trial, analysed: AnalysedModel, before: Side, after: Side) -> None:
        """With its own noise, the result must still run, and agree in what does not depend on that noise."""
        with Trial(analysed, before, after, self._terms, random_outputs(analysed.model.graph)) as trial:
            trial.compare_all(whole.compared[:1])
        self._differences += trial.differences

    def _look_inside(self, whole: Trial, fixed: dict[str, int]) -> bool:
        """Compares the changes that the outputs did not show. Returns whether that leaves none out."""
        analysed, can_cut = whole.analysed, self._result is not None or self._converter is not None
        if self._result is not None:
            variants.forget_adapted_ends(self._result, self._after)
        changed = analysed.nodes if self._result is None else changed_nodes(analysed, self._result)
        changed = [node for node in changed if not is_noise(node)]
        coverage = self._coverage(whole, changed)
        changed = [node for node in changed if node in coverage.live]
        if not can_cut:
            general = self._compare_without_fast_paths(whole)
            never = [node for node in changed if not coverage.has_run(node) and node.graph in analysed.owners]
            never = [node for node in never if node not in general]
            self._add_gaps(dict.fromkeys(never, "it never ran."))
            return False
        gaps = len(self._gaps)
        has_only_body = "the op has a body and no kernel, so that both sides run the same body. Give it a kernel."
        self._add_gaps({node: has_only_body for node in changed if self._has_only_body(analysed, node)})
        self._compare_inner_values(whole, coverage, set(changed))
        if not self._differences:
            convert = None if self._converter is None else self._convert
            comparable = [node for node in changed if not self._has_only_body(analysed, node)]
            results = NodeTrials(whole, self._result, convert, self._terms, fixed).run(comparable, coverage)
            self._nodes, self._differences = results.compared, results.differences
            self._add_gaps({node: f"no output showed it, and {why}" for node, why in results.missed.items()})
        return len(self._gaps) == gaps

    def _compare_without_fast_paths(self, whole: Trial) -> set[ir.Node]:
        """Returns the nodes that have run only now."""
        choices = [node for node in whole.analysed.nodes if variants.FAST_PATH in node.meta]
        if not choices:
            return set()
        model = variants.without_fast_paths(whole.analysed)
        analysed, after = AnalysedModel(model, self._registry), self._after.with_models(lambda _: model)
        with Trial(analysed, self._before, after, self._terms, whole.left_out) as trial:
            trial.compare_all(whole.compared)
        self._differences += trial.differences
        return {inner for node in choices for inner in scopes.nodes(node.attributes["else_branch"].as_graph())}

    def _coverage(self, whole: Trial, changed: list[ir.Node]) -> Coverage:
        analysed, shown, truths = whole.analysed, dict[str, Shown](), set[tuple[str, bool]]()
        coverage = Coverage(analysed, shown, whole.telling_outputs(), truths)
        for draw in whole.compared:
            if all(coverage.is_exercised(node) for node in changed if node in coverage.live):
                break
            sighting = whole.survey(draw.feeds)
            if sighting is None or not sighting.is_complete:
                # The main graph has run to its end all the same.
                seen = sighting.shown if sighting else {}
                shown |= {
                    str(v.name): Shown.VARIED for n in analysed.model.graph for v in n.outputs if v.name not in seen
                }
            for name, state in sighting.shown.items() if sighting else ():
                shown[name] = max(state, shown.get(name, state))
            truths.update(sighting.truths if sighting else ())
            coverage = Coverage(analysed, shown, whole.telling_outputs(), truths)
            if sighting is None:
                break
        return coverage

    def _compare_inner_values(self, whole: Trial, coverage: Coverage, changed: set[ir.Node]) -> None:
        """Makes outputs of the values before an ArgMax, say, on both sides."""
        analysed, result = whole.analysed, self._result
        hidden = coverage.hidden_values(changed, lambda value: result is None or bool(counterpart(value, result)))
        if not (names := [str(value.name) for value in hidden]):
            return
        try:
            model = variants.with_outputs(analysed, names)
            inner = AnalysedModel(model, self._registry)
            if result is None:
                after = self._convert(model)
            else:
                rewritten = variants.with_outputs(result, names)
                after = retyped(self._after.with_models(lambda _: rewritten), inner, result)
            before = self._before.with_models(lambda _: model).adapted(self._before.own_inputs, None)
            with Trial(inner, before, after, self._terms, random_outputs(model.graph)) as trial:
                trial.after.open()
                trial.compare_all(replace(draw, results=trial.before(draw.feeds)) for draw in whole.compared)
        except OnnxferryError:
            return
        if trial.differences:
            self._differences += ["within the model, where no output shows it:", *trial.differences]
        coverage.add(telling := trial.telling_outputs())
        if telling:
            self._notes.append(f"{counted(len(telling), 'inner value')} that no output shows agreed too.")

    def _has_only_body(self, analysed: AnalysedModel, node: ir.Node) -> bool:
        op = analysed.custom_op(node)
        return op is not None and op.kernel_function is None and not runs_custom_node(node)

    def _add_gaps(self, nodes: Mapping[ir.Node, str]) -> None:
        groups = grouped(Diagnostic(node, why) for node, why in nodes.items())
        self._gaps += [Gap(f"{op} at {listed(paths, 3)}", why) for (op, why, _, _), paths in groups.items()]

    def _proof(self, whole: Trial, is_explained: bool) -> Proof:
        """`is_explained` if every change behind an output that shows nothing was compared in another way."""
        outputs = []
        for name, (draws, largest, doubt) in whole.summary().items():
            outputs.append(ComparedOutput(name, 0 if doubt else draws, largest))
            if doubt in ("empty", "constant") and is_explained:
                self._notes.append(f"{name} was {doubt} on every draw, so what computes it was compared instead.")
            elif doubt and not self._differences:
                self._gaps.append(Gap(name, f"it is {doubt} on these inputs, which shows nothing."))
        for excuse, count in Counter(whole.excuses).items():
            text = f"{counted(count, 'draw')} did not count: {excuse}"
            if len(whole.compared) >= len(whole.excuses):
                self._notes.append(text)
            else:
                self._gaps.append(Gap("", f"{text} {whole.last_failure}".strip()))
        for key, tally in whole.outputs.items():
            if tally.draws and tally.lost_in_rounding:
                lost = counted(len(tally.lost_in_rounding), "draw")
                self._notes.append(f"{lost} did not count for {key}: rounding alone changes it altogether there.")
        if whole.is_measured:
            self._notes.append("What rounding alone does to the original was measured, and allowed.")
        settings = self._terms.settings
        inputs = "the given inputs" if settings.input_sets else f"inputs made up from seed {settings.seed}"
        return Proof(
            whole.before.side.runtime,
            whole.after.side.runtime,
            inputs,
            len(whole.compared),
            tuple(outputs),
            self._nodes,
            tuple(self._gaps),
            tuple(self._differences),
            tuple(self._notes),
        )
