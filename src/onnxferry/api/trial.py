"""Runs a model before and after `adapt`, and compares the results."""

import functools
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxferry.api.inputs import Arrays, arrays_from, feeds_for
from onnxferry.api.run import require_agreement, run_model
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.arrays import Data, flatten, unflatten
from onnxferry.graph.comparison import compare_results
from onnxferry.graph.constants import constant_array
from onnxferry.graph.loading import label
from onnxferry.ops.registry import Registry
from onnxferry.targets import isolation
from onnxferry.targets.base import Failure
from onnxferry.targets.ort_cpu import without_noise

_RUNTIMES = {"ort": "ONNX Runtime", "reference": "onnx's reference evaluator"}
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_Values = dict[str, Data]


class Unchecked(str):
    """Says that the results were not compared, and why."""


def _unchecked(cause: object) -> Unchecked:
    return Unchecked(f"the results were not compared: {str(cause).rstrip('.')}.")


@dataclass(frozen=True)
class Trial:
    inputs: Arrays | None
    seed: int
    dims: Mapping[str, int] | None
    rtol: float | None
    atol: float | None

    def run(
        self, originals: Sequence[ir.Model], adapted: ir.Model, registry: Registry, *, must_run_on_ort: bool
    ) -> str:
        """Tells in a sentence that the results agree, or is `Unchecked`. Refuses if they differ.

        `originals` are the model as it came and, if that was needed, with only its form repaired.
        """
        try:
            feeds = self._feeds(adapted)
        except (OnnxferryError, MemoryError) as error:
            if self.inputs is not None or self.dims:
                raise
            return _unchecked(error)
        if random := next((node for node in scopes.nodes(originals[0]) if _is_random(node)), None):
            return _unchecked(f"{random.op_type} gives random numbers")
        _import_runtimes()
        outcome = isolation.apart(lambda: self._compare(originals, adapted, registry, feeds, must_run_on_ort))
        return _unchecked(f"the run {outcome.kind} ({outcome.message})") if isinstance(outcome, Failure) else outcome

    def _feeds(self, adapted: ir.Model) -> _Values:
        names = {value.name for value in adapted.graph.inputs}
        if not isinstance(self.inputs, Mapping):
            return feeds_for(adapted, self.inputs, self.seed, self.dims)
        given = arrays_from(self.inputs, names)
        split = {name: data for name, data in given.items() if name not in names and isinstance(data, list)}
        return feeds_for(adapted, {name: data for name, data in given.items() if name not in split} | flatten(split))

    def _compare(
        self,
        originals: Sequence[ir.Model],
        adapted: ir.Model,
        registry: Registry,
        feeds: _Values,
        must_run_on_ort: bool,
    ) -> str:
        inputs = originals[0].graph.inputs
        whole = unflatten(feeds, {value.name for value in inputs})
        whole.update({str(v.name): [] for v in inputs if isinstance(v.type, ir.SequenceType) and v.name not in whole})
        runs = [(model, runtime) for runtime in _RUNTIMES for model in originals]
        expected, before, causes = _first_results(runs, registry, whole)
        which = "the given inputs" if self.inputs is not None else f"inputs made up from seed {self.seed}"
        if expected is None:
            return _unchecked(f"the model as it came runs on neither runtime, on {which}. {causes[0]}")
        got, after, causes = _first_results([(adapted, runtime) for runtime in _RUNTIMES], registry, feeds)
        if got is None or (must_run_on_ort and causes):
            if before == "ort" or (must_run_on_ort and self.inputs is not None):
                raise OnnxferryError(
                    f"{label(adapted)}: the result fails on {which}, and the model as it came does not: {causes[0]}"
                )
            return _unchecked(f"the result fails on {which}, which only the reference evaluator took. {causes[0]}")
        comparison = compare_results(got, expected, self.rtol, self.atol)
        if not comparison.agrees and before != after and not must_run_on_ort:
            # The two runtimes may disagree on a node that was not touched.
            again, *_ = _first_results([(adapted, before)], registry, feeds)
            if again is not None:
                comparison, after = compare_results(again, expected, self.rtol, self.atol), before
        where = f"on {_RUNTIMES[before]}" + f" before and {_RUNTIMES[after]} after" * (before != after)
        try:
            require_agreement(f"those of {label(adapted)} as it came ({which}, {where})", comparison)
        except OnnxferryError as error:
            raise OnnxferryError(
                f"{error}\nTry real inputs with --inputs, or allow more with --rtol and --atol."
            ) from None
        return f"The results match on {which}, {where}. The largest difference is {comparison.largest:.2g}."


def _first_results(
    runs: Sequence[tuple[ir.Model, str]], registry: Registry, feeds: _Values
) -> tuple[_Values | None, str, list[str]]:
    """The results of the first run that gives any, its runtime, and why those before it failed."""
    causes = []
    for model, runtime in runs:
        try:
            return run_model(model, registry, feeds, runtime), runtime, causes
        except (OnnxferryError, MemoryError) as error:
            cause = without_noise(str(error).partition("\n")[0].removeprefix(f"{label(model)}: "))
            causes.append(textwrap.shorten(cause, 300, placeholder=" ...") or "There is not enough memory.")
    return None, "", causes


def _is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and any(node.inputs[2:]):
        training = constant_array(node.inputs[2], 1)
        return training is None or bool(training.any())
    return node.op_type in _RANDOM


@functools.cache
def _import_runtimes() -> None:
    """Once here, and not anew in each child."""
    import onnx.reference.ops  # noqa: F401
    import onnxruntime  # noqa: F401
