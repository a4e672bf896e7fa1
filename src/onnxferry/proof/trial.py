"""Runs a model before and after `adapt`, and compares the results."""

import sys
import tempfile
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.data import Data, flatten, unflatten
from onnxferry.graph.labels import label
from onnxferry.graph.randomness import draws
from onnxferry.io.loading import load_model
from onnxferry.io.saving import save_model
from onnxferry.ops.definition import Op
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.crosscheck import Crosscheck, Unchecked
from onnxferry.proof.inputs import arrays_from, feeds_for
from onnxferry.runtime import isolation
from onnxferry.runtime.feeds import checked_feeds
from onnxferry.runtime.sessions import ort_session, reference_session
from onnxferry.targets.base import Failure
from onnxferry.targets.ort_cpu import without_noise

_RUNTIMES = {"ort": "ONNX Runtime", "reference": "onnx's reference evaluator"}
_Values = dict[str, Data]


@dataclass(frozen=True)
class Trial(Crosscheck):
    """The models may be faulty, so each runs in a process of its own, on whichever runtime takes it."""

    def run(
        self,
        originals: Sequence[Path | ir.Model],
        adapted: ir.Model,
        ops: Sequence[OpSource],
        *,
        split: Sequence[str],
        coarse: Collection[str],
        must_run_on_ort: bool,
    ) -> str:
        """Tells in a sentence that the results agree, or is `Unchecked`. Refuses if they differ.

        Args:
            originals: The model as it came and, if that was needed, with only its form repaired.
            adapted: The result.
            ops: The user's custom ops.
            split: The sequence inputs that are tensors now.
            coarse: The `coarse_outputs` of the model as it came.
            must_run_on_ort: Whether only ONNX Runtime's results count for the adapted model.
        """
        try:
            feeds = self._feeds(adapted, split)
        except (OnnxferryError, MemoryError, ValueError) as error:
            if self.inputs is not None or self.dims:
                raise
            return _unchecked(error)
        if random := next((node for node in scopes.nodes(adapted) if draws(node)), None):
            return _unchecked(f"{random.op_type} gives random numbers")
        kept = {name for name in feeds if name.rpartition("[")[0] not in split}
        whole: _Values = {name: [] for name in split} | unflatten(feeds, kept)
        with tempfile.TemporaryDirectory(prefix="onnxferry-", ignore_cleanup_errors=True) as folder:
            runner = _Runner(Path(folder), ops)
            before = runner.first([(model, runtime) for runtime in _RUNTIMES for model in originals], whole)
            if before.results is None:
                return _unchecked(f"the model as it came does not run on {self.which}. {before.cause}")
            runtimes = ["ort"] if must_run_on_ort else _RUNTIMES
            after = runner.first([(adapted, runtime) for runtime in runtimes], feeds)
            if after.results is None:
                # Made-up inputs may be out of range in a way that only the reference evaluator passes over.
                if before.runtime != "ort" and not (must_run_on_ort and self.inputs is not None):
                    return _unchecked(f"the result does not run on {self.which}. {after.cause}")
                cause = f"the result fails on {self.which}, and the model as it came does not. {after.cause}"
                raise OnnxferryError(f"{label(adapted)}: {cause}")
            differs = not self.compare(after.results, before.results, coarse).agrees
            if differs and before.runtime != after.runtime and not must_run_on_ort:
                # The two runtimes may disagree on a node that was not touched.
                again = runner.first([(adapted, before.runtime)], feeds)
                after = after if again.results is None else again
        first, second = _RUNTIMES[before.runtime], _RUNTIMES[after.runtime]
        where = first if first == second else f"{first} before, {second} after"
        verdict = self.verdict(after.results or {}, before.results, f"{label(adapted)} as it came", where, coarse)
        if flipped := self.second(feeds):
            other = flipped.run(originals, adapted, ops, split=split, coarse=coarse, must_run_on_ort=must_run_on_ort)
            return other if isinstance(other, Unchecked) else verdict
        return verdict

    def _feeds(self, adapted: ir.Model, split: Sequence[str]) -> _Values:
        if not isinstance(self.inputs, Mapping):
            return self.feeds(adapted)
        given = arrays_from(self.inputs, {value.name for value in adapted.graph.inputs})
        elements = flatten({name: data for name in split if (data := given.pop(name, None))})
        return feeds_for(adapted, {**given, **elements})


@dataclass(frozen=True)
class _Run:
    results: _Values | None
    runtime: str = ""
    #: If there are no results: why the first attempt failed.
    cause: str = ""


class _Runner:
    """Runs models in the worker, since made-up inputs can make a Loop endless or a kernel crash."""

    def __init__(self, folder: Path, ops: Sequence[OpSource]) -> None:
        self._folder, self._ops = folder, ops
        self._files: dict[ir.Model, Path] = {}

    def first(self, attempts: Sequence[tuple[Path | ir.Model, str]], feeds: _Values) -> _Run:
        causes = []
        for model, runtime in attempts:
            outcome = self._run(model, runtime, feeds)
            if not isinstance(outcome, Failure):
                return _Run(outcome, runtime)
            cause = without_noise(outcome.message.partition(" `onnxferry check`")[0].rpartition(".onnx: ")[2])
            causes.append(cause if outcome.kind == "refused" else f"{_RUNTIMES[runtime]} {outcome.kind}: {cause}")
            if outcome.kind == "hung":
                break
        return _Run(None, cause=textwrap.shorten(causes[0], 300, placeholder=" ..."))

    def _run(self, model: Path | ir.Model, runtime: str, feeds: _Values) -> _Values | Failure:
        files = [str(Path(source).absolute()) for source in self._ops if not isinstance(source, Op)]
        try:
            if len(files) < len(self._ops):
                # An op that is passed as an object exists only in this process.
                return results_of(model, feeds, runtime, self._ops)
            if isinstance(model, ir.Model) and model not in self._files:
                self._files[model] = save_model(model, self._folder / f"{len(self._files)}.onnx", check=False)[0]
        except OnnxferryError as error:
            return Failure("refused", " ".join(str(error).split()))
        file = self._files[model] if isinstance(model, ir.Model) else model.absolute()
        return results_in_worker(file, feeds, runtime, files, self._folder)


def results_in_worker(file: Path, feeds: _Values, runtime: str, ops: Sequence[str], scratch: Path) -> _Values | Failure:
    """`results_of`, in the process that can be stopped."""
    outcome: _Values | Failure = isolation.ask(
        "call", sys.path, str(scratch), __name__, results_of.__name__, file, feeds, runtime, ops
    )
    return outcome


def results_of(source: Path | ir.Model, feeds: _Values, runtime: str, ops: Sequence[OpSource]) -> _Values:
    """A custom op runs on a kernel wherever it has one, since its body is what is on trial."""
    model, registry = load_model(source), load_registry(ops)
    opened = (
        ort_session(model, registry, kernels_first=True) if runtime == "ort" else reference_session(model, registry)
    )
    with opened as session:
        return session(checked_feeds(model, feeds))


def _unchecked(cause: object) -> Unchecked:
    return Unchecked(f"the results were not compared: {str(cause).rstrip('.')}.")
