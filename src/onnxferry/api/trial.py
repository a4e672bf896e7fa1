"""Runs a model before and after `adapt`, and compares the results."""

import itertools
import re
import sys
import tempfile
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.walk import in_order
from onnxferry.api.inputs import Arrays, arrays_from, feeds_for
from onnxferry.api.run import require_agreement
from onnxferry.errors import OnnxferryError, listed
from onnxferry.graph import scopes
from onnxferry.graph.arrays import Data, flatten, storable, unflatten
from onnxferry.graph.comparison import ATOL, Comparison, compare_results
from onnxferry.graph.constants import constant_array
from onnxferry.graph.feeds import checked_feeds
from onnxferry.graph.loading import label, load_model
from onnxferry.graph.saving import save_model
from onnxferry.ops.definition import Op
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.runtime.sessions import ort_session, reference_session
from onnxferry.targets import isolation
from onnxferry.targets.base import Failure
from onnxferry.targets.ort_cpu import without_noise

_RUNTIMES = {"ort": "ONNX Runtime", "reference": "onnx's reference evaluator"}
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# Five steps of an 8-bit number.
_COARSE_SHARE = 0.02
# In powers of two: how large a mask's value is at least, and how far it stands above the other values.
_MASK_BITS, _MASK_GAP = 14, 8
_Values = dict[str, Data]


class Unchecked(str):
    """Says that the results were not compared, and why."""


@dataclass(frozen=True)
class Trial:
    inputs: Arrays | None
    seed: int
    dims: Mapping[str, int] | None
    rtol: float | None
    atol: float | None
    #: Whether the inputs of one bool are false. They are made up true.
    flags_off: bool = False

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
        if random := next((node for node in scopes.nodes(adapted) if _is_random(node)), None):
            return _unchecked(f"{random.op_type} gives random numbers")
        kept = {name for name in feeds if name.rpartition("[")[0] not in split}
        whole: _Values = {name: [] for name in split} | unflatten(feeds, kept)
        with tempfile.TemporaryDirectory(prefix="onnxferry-", ignore_cleanup_errors=True) as folder:
            runner = _Runner(Path(folder), ops)
            before = runner.first([(model, runtime) for runtime in _RUNTIMES for model in originals], whole)
            if before.results is None:
                return _unchecked(f"the model as it came does not run on {self._which}. {before.cause}")
            runtimes = ["ort"] if must_run_on_ort else _RUNTIMES
            after = runner.first([(adapted, runtime) for runtime in runtimes], feeds)
            if after.results is None:
                # Made-up inputs may be out of range in a way that only the reference evaluator passes over.
                if before.runtime != "ort" and not (must_run_on_ort and self.inputs is not None):
                    return _unchecked(f"the result does not run on {self._which}. {after.cause}")
                cause = f"the result fails on {self._which}, and the model as it came does not. {after.cause}"
                raise OnnxferryError(f"{label(adapted)}: {cause}")
            differs = not self._compare(after, before, coarse).agrees
            if differs and before.runtime != after.runtime and not must_run_on_ort:
                # The two runtimes may disagree on a node that was not touched.
                again = runner.first([(adapted, before.runtime)], feeds)
                after = after if again.results is None else again
        verdict = self._verdict(label(adapted), before, after, coarse)
        if self.inputs is None and not self.flags_off and _flags(feeds):
            # The branches that a flag chooses between were both rewritten.
            other = replace(self, flags_off=True).run(
                originals, adapted, ops, split=split, coarse=coarse, must_run_on_ort=must_run_on_ort
            )
            return other if isinstance(other, Unchecked) else verdict
        return verdict

    @property
    def _which(self) -> str:
        made_up = f"inputs made up from seed {self.seed}" + " with every flag false" * self.flags_off
        return made_up if self.inputs is None else "the given inputs"

    def _feeds(self, adapted: ir.Model, split: Sequence[str]) -> _Values:
        if not isinstance(self.inputs, Mapping):
            feeds = feeds_for(adapted, self.inputs, self.seed, self.dims)
            if self.inputs is None:
                feeds |= {name: np.full_like(flag, not self.flags_off) for name, flag in _flags(feeds).items()}
            return feeds
        given = arrays_from(self.inputs, {value.name for value in adapted.graph.inputs})
        elements = flatten({name: data for name in split if (data := given.pop(name, None))})
        return feeds_for(adapted, {**given, **elements})

    def _compare(self, after: "_Run", before: "_Run", coarse: Collection[str]) -> Comparison:
        """By default the absolute tolerance follows each output's size, as rounding errors do."""
        got, expected, differences = flatten(after.results or {}), flatten(before.results or {}), []
        for name in {**expected, **got}:
            pair, atol = [{name: side[name]} if name in side else {} for side in (got, expected)], self.atol
            if atol is None and name in expected and (numbers := storable(expected[name])).dtype.kind in "fiu":
                rounds = name in coarse or name.partition("[")[0] in coarse
                atol = max(ATOL, _size_of(numbers) * (_COARSE_SHARE if rounds else ATOL))
                if rounds and numbers.itemsize == 1 and name in got and got[name].dtype == expected[name].dtype:
                    pair, atol = [{name: side[name].astype(float)} for side in (got, expected)], max(atol, 1)
            differences += compare_results(pair[0], pair[1], self.rtol, atol).differences
        return Comparison(differences)

    def _doubts(self, before: "_Run", comparison: Comparison) -> Iterator[str]:
        """The outputs that would have agreed whatever the rewrite did."""
        expected = flatten(before.results or {})
        for item in comparison.differences:
            if (numbers := storable(expected[item.name])).dtype.kind != "f" or not numbers.size:
                continue
            if np.isnan(numbers).all():
                yield f"{item.name} holds only NaN"
            elif self.atol is None and 0 < _size_of(numbers) * _COARSE_SHARE < item.largest <= ATOL:
                yield f"{item.name} differs, but its values are as small as the tolerance"

    def _verdict(self, name: str, before: "_Run", after: "_Run", coarse: Collection[str]) -> str:
        comparison = self._compare(after, before, coarse)
        first, second = _RUNTIMES[before.runtime], _RUNTIMES[after.runtime]
        where = first if first == second else f"{first} before, {second} after"
        try:
            require_agreement(f"those of {name} as it came ({self._which}; {where})", comparison)
        except OnnxferryError as error:
            advice = "Try real inputs with --inputs, or allow more with --rtol and --atol."
            raise OnnxferryError(f"{error}\n{advice}") from None
        if doubts := list(self._doubts(before, comparison)):
            return Unchecked(
                f"the comparison on {self._which} shows little: {listed(doubts, 3)}. Try other inputs with --inputs."
            )
        loose = f" Since the model rounds coarsely, {_COARSE_SHARE:.0%} of an output's largest value was allowed."
        loose *= bool(coarse) and self.atol is None and comparison.largest > ATOL
        return (
            f"The results match on {self._which} ({where}). The largest difference is {comparison.largest:.2g}." + loose
        )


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
        outcome: _Values | Failure = isolation.ask(
            "call", sys.path, str(self._folder), __name__, results_of.__name__, file, feeds, runtime, files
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


def _flags(feeds: _Values) -> dict[str, NDArray[Any]]:
    arrays = {name: data for name, data in feeds.items() if isinstance(data, np.ndarray)}
    return {name: array for name, array in arrays.items() if array.dtype == bool and array.size == 1}


def _size_of(numbers: NDArray[Any]) -> float:
    """The largest value, apart from those of a mask: beside -1e9, any error would pass for rounding."""
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)].astype(float))
    exponents = np.frexp(sizes)[1]
    for below, above in itertools.pairwise(np.unique(exponents)):
        if above >= _MASK_BITS and above - below >= _MASK_GAP:
            return float(sizes[exponents <= below].max())
    return float(sizes.max(initial=0))


def _unchecked(cause: object) -> Unchecked:
    return Unchecked(f"the results were not compared: {str(cause).rstrip('.')}.")


def coarse_outputs(model: ir.Model) -> set[str]:
    """Those that follow from values that are quantized or computed in 16 bits. A last bit's difference grows there."""
    in_functions = any(_rounds(node) for function in model.functions.values() for node in scopes.nodes(function))
    reached: set[ir.Value] = set()
    for node in in_order(model.graph):
        if not reached.isdisjoint(scopes.reads(node)) or any(
            _rounds(each) or (in_functions and each.op_identifier() in model.functions) for each in scopes.nodes([node])
        ):
            reached.update(node.outputs)
    return {str(value.name) for value in model.graph.outputs if value in reached}


def _rounds(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return _number(node, "to") in _HALVES
    if re.match(r"(Dynamic)?Quantize|Q[A-Z]", node.op_type):
        return True
    if node.op_type == "MatMulNBits" and _number(node, "accuracy_level") > 1:
        return True
    return any(v and isinstance(v.type, ir.TensorType) and v.dtype in _HALVES for v in [*node.inputs, *node.outputs])


def _number(node: ir.Node, name: str) -> int:
    """The node may be faulty, or take the attribute from a function's caller."""
    value = node.attributes[name].value if name in node.attributes else None
    return value if isinstance(value, int) else 0


def _is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and any(node.inputs[2:]):
        training = constant_array(node.inputs[2], 1)
        return training is None or bool(training.any())
    return node.op_type in _RANDOM
