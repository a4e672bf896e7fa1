"""Measures a model in float16 without hardware for it.

On a CPU, ONNX Runtime computes most float16 nodes in float32 and does not round between them, which hides overflow. So
a float32 copy rounds what each node reads and writes, and an input switches that on node by node.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array, flatten
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import copy_model
from onnxferry.graph.cutting import forget_computed_shapes
from onnxferry.graph.editing import hold_constants, put_after
from onnxferry.graph.origins import source_of
from onnxferry.graph.randomness import random_outputs
from onnxferry.ops.registry import Registry
from onnxferry.proof.analysed import OPSET_OF_ADDITIONS, AnalysedModel, allow_additions
from onnxferry.proof.draws import made_up_draws, sampler_for, seconds_for_made_up
from onnxferry.proof.inputs import given_inputs
from onnxferry.proof.noise import random_nodes, with_shared_noise
from onnxferry.proof.relative_error import by_worst_element, relative_error
from onnxferry.proof.runner import Runner
from onnxferry.proof.survey import Sighting, survey_side
from onnxferry.proof.trial import Terms
from onnxferry.rewrites.type_plans import Plan
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Side, Values


class OutputDeviation(NamedTuple):
    """The largest error, as a share of the largest value in that part of the output."""

    share: float
    output: str


class HalfSimulation:
    """Of an analysed model without functions. `plans` has the float32 values that each node would have in float16."""

    def __init__(
        self, model: ir.Model, plans: Mapping[ir.Node, Plan], registry: Registry, terms: Terms, stack: ExitStack
    ) -> None:
        self._terms, self._stack, self._nodes = terms, stack, list(plans)
        copy, taken = copy_model(model), scopes.taken_names(model)
        b, copies = Builder(taken), dict(zip(scopes.nodes(model), scopes.nodes(copy), strict=True))
        self._analysed = AnalysedModel(model, registry)
        self._names = {source_of(value): name for name, value in self._analysed.values.items()}
        self._switches = b.fresh_name("in_float16")
        _add_rounding(copy, b, self._switches, {copies[node]: plan for node, plan in plans.items()})
        self._unsteady = random_outputs(copy.graph)
        if self._unsteady and random_nodes(noisy := AnalysedModel(copy, registry)):
            copy = with_shared_noise(noisy)
            self._unsteady = random_outputs(copy.graph)
        self._rounded = Runner(Side.onnx(copy), terms.ops, stack)
        self._largest: dict[str, float] = {}
        self._computed: set[str] = set()
        self._cases: list[tuple[Values, dict[str, Array]]] = []
        #: How many sets of inputs were given, and how many were made up.
        self.given = self.made_up = 0

    def observe(self) -> None:
        """Runs the model on the given inputs. Made-up ones stand in for those, or reach the nodes that they do not."""
        settings, surveyor = self._terms.settings, Runner(survey_side(self._analysed), self._terms.ops, self._stack)

        def look(feeds: Values, is_needed: bool) -> bool:
            sighting: Sighting = surveyor.ask(feeds, [], True)
            if is_needed or not self._computed >= sighting.shown.keys():
                self._cases.append((feeds, self._run(feeds, ())))
            elif self.given:
                return False
            self._computed.update(sighting.shown)
            self._largest |= {name: max(size, self._largest.get(name, 0)) for name, size in sighting.largest.items()}
            return True

        for inputs in settings.input_sets:
            self.given += look(given_inputs(self._analysed.model, inputs), True)
        if self.given and all(map(self.has_run, self._nodes)):
            return
        try:
            for feeds in self._made_up_inputs():
                self.made_up += look(feeds, not self._cases)
                if self.given and all(map(self.has_run, self._nodes)):
                    return
        except OnnxferryError:
            if not self._cases:
                raise

    def has_run(self, node: ir.Node) -> bool:
        return any(self._names.get(value) in self._computed for value in node.outputs)

    def largest(self, value: ir.Value) -> float:
        """The largest finite magnitude that a computed value or an input has held."""
        return self._largest.get(self._names.get(value, ""), 0.0)

    def error(self, halved: Collection[ir.Node]) -> OutputDeviation:
        """With these nodes in float16. It is infinite if the model then fails, or gives another shape."""
        errors = [OutputDeviation(0.0, "")]
        for feeds, expected in self._cases:
            try:
                # A rounded condition may never end its Loop.
                with isolation.time_limit(seconds_for_made_up(self._analysed, self._terms.settings.timeout)):
                    got = self._run(feeds, halved)
            except OnnxferryError:
                return OutputDeviation(math.inf, "")
            for name, array in expected.items():
                errors.append(OutputDeviation(relative_error(got.get(name), array, by_worst_element), name))
        return max(errors)

    def _made_up_inputs(self) -> Iterator[Values]:
        plain = Runner(Side.onnx(self._analysed.runnable_copy()), self._terms.ops, self._stack)
        return (
            draw.feeds for draw in made_up_draws(plain, *sampler_for(self._analysed, None, self._terms), self._terms)
        )

    def _run(self, feeds: Values, halved: Collection[ir.Node]) -> dict[str, Array]:
        results = self._rounded(feeds | {self._switches: np.array([node in halved for node in self._nodes])})
        return flatten({name: data for name, data in results.items() if name not in self._unsteady})


def _add_rounding(model: ir.Model, b: Builder, name: str, plans: Mapping[ir.Node, Plan]) -> None:
    switches = ir.Value(name=name, type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([len(plans)]))
    model.graph.inputs.append(switches)

    def rounded(value: ir.Value | None, switch: ir.Value) -> ir.Value:
        return b.Where(switch, b.Cast(b.Cast(value, to=ir.DataType.FLOAT16), to=ir.DataType.FLOAT), value)

    def taken_nodes() -> Sequence[ir.Node]:
        nodes, b.nodes = b.nodes, []
        for each in nodes:
            each.version = OPSET_OF_ADDITIONS
        return nodes

    for number, (node, plan) in enumerate(plans.items()):
        assert node.graph is not None
        switch = b.Gather(switches, np.int64(number))
        # Rounding the rows that a Gather picks is much less work than rounding its table.
        for slot in (slot for slot in plan if not slot.writes and node.op_type != "Gather"):
            node.replace_input_with(slot.place, rounded(node.inputs[slot.place], switch))
        node.graph.insert_before(node, taken_nodes())
        for value in (node.outputs[slot.place] for slot in plan if slot.writes):
            put_after(value, rounded(value, switch), taken_nodes())
    hold_constants(model.graph, b.constants)
    forget_computed_shapes(scopes.nodes(model))
    allow_additions(model)
