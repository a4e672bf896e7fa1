"""Compares a conversion with the outputs that LBANN dumped, layer by layer."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry import progress
from onnxferry.comparison import absolute_errors, largest_finite
from onnxferry.errors import InputError, OnnxferryError, failing_to, listed
from onnxferry.lbann.model.layer_messages import BatchNormalization
from onnxferry.lbann.model.network import Layer, Tensor
from onnxferry.lbann.model.topology import needed_layers, values_read
from onnxferry.lbann.to_onnx.assemble import assemble
from onnxferry.lbann.to_onnx.convert import Converter
from onnxferry.lbann.to_onnx.translate import Translation
from onnxferry.lbann.verify.dumps import DumpedBatch, Dumps
from onnxferry.onnx_runtime import ORT
from onnxferry.proof.tolerance import why_it_shows_nothing

logger = logging.getLogger(__name__)

# A layer's largest error, as a share of its largest value.
TOLERANCE = 1e-4
HALF_PRECISION_TOLERANCE = 1e-2


@dataclass(frozen=True)
class LayerResult:
    layer: Layer
    tensor: Tensor
    tolerance: float
    # For each batch, the largest error of each sample.
    errors: list[NDArray[np.float64]]
    largest_value: float
    # Whether its first dump is constant or all NaN.
    shows_nothing: bool

    @property
    def largest_error(self) -> float:
        return max(float(errors.max()) for errors in self.errors)

    @property
    def relative_error(self) -> float:
        return self.largest_error / (self.largest_value or 1.0)

    @property
    def agrees(self) -> bool:
        return self.relative_error <= self.tolerance

    def of_first_rank(self, ranks: int) -> "LayerResult":
        """LBANN deals the samples of a batch to its ranks in turn."""
        return replace(self, errors=[errors[::ranks] for errors in self.errors])


@dataclass(frozen=True)
class Verification:
    dumps: str
    samples: int
    # In the order of execution.
    results: list[LayerResult]
    # What could not be compared, and why.
    gaps: list[str]
    # Why the conversion is refused, if it is.
    failure: str | None = None


def verify(converter: Converter, dumps: Dumps, tolerance: float | None = None) -> Verification:
    verification = _verification(converter, dumps, tolerance)
    for gap in verification.gaps:
        logger.warning(gap)
    first = next((result for result in verification.results if not result.agrees), None)
    return (
        verification if first is None else replace(verification, failure=_explain(first, converter, dumps, tolerance))
    )


def agrees_with(converter: Converter, dumps: Dumps, tolerance: float | None, *, every_output: bool = False) -> bool:
    try:
        results = _verification(converter, dumps, tolerance).results
    except OnnxferryError:
        return False
    is_covered = not every_output or {result.tensor for result in results}.issuperset(converter.outputs)
    return is_covered and all(result.agrees for result in results)


def _verification(converter: Converter, dumps: Dumps, tolerance: float | None) -> Verification:
    if converter.settings.mean_noise:
        # LBANN drew its noise, so only the layers around it can be proved.
        converter = Converter(converter.run, replace(converter.settings, mean_noise=False))
    results, gaps = _compare(converter, dumps, tolerance), []
    samples, compared = sum(map(len, results[0].errors)), {result.tensor for result in results}
    if unproven := [tensor for tensor in converter.outputs if tensor not in compared]:
        gaps.append(f"not verified, for lack of dumps of it or of what it needs: {listed(unproven)}.")
    if all(each.shows_nothing for each in results):
        gaps.append("every dump that was compared is constant or all NaN, which shows nothing.")
    if not all(each.agrees for each in results) and (by_rank := _by_rank(converter, dumps, tolerance, results)):
        results, ranks, partial = by_rank
        gaps.append(
            f"the dumps show {ranks} ranks that each kept their own batch statistics, and only rank 0's are saved. "
            f"So {listed(partial)} could not be compared on the samples of the other ranks, where LBANN's results "
            "differ from the model's."
        )
    return Verification(dumps.label, samples, results, gaps)


def _by_rank(
    converter: Converter, dumps: Dumps, tolerance: float | None, results: list[LayerResult]
) -> tuple[list[LayerResult], int, list[Tensor]] | None:
    """If each rank's own batch statistics explain every difference: the results without it, and what it touches."""
    first = next(result for result in results if not result.agrees)
    local = {layer for layer in converter.network.order if _has_local_statistics(layer)}
    if needed_layers(converter.network, [first.tensor]).isdisjoint(layer.name for layer in local):
        return None
    # With LBANN's own outputs of those layers fed in, all the others must agree on every sample.
    try:
        whole = {result.tensor: result for result in _compare(converter, dumps, tolerance, fed_layers=local)}
    except InputError:
        whole = {}
    if not all(result.agrees for result in whole.values()):
        return None
    partial = [result for result in results if result.tensor not in whole]
    counts = {launch.ranks for launch in converter.run.found.launches if launch.ranks}
    if not counts and all(result.layer in local for result in partial):
        counts = set(range(2, len(results[0].errors[0]) + 1))
    for ranks in sorted(counts):
        if all(result.of_first_rank(ranks).agrees for result in results):
            merged = [whole.get(result.tensor) or result.of_first_rank(ranks) for result in results]
            return merged, ranks, [result.tensor for result in partial]
    return None


def _has_local_statistics(layer: Layer) -> bool:
    params = layer.params
    if not isinstance(params, BatchNormalization):
        return False
    return not (params.global_stats or params.stats_aggregation == "global" or params.statistics_group_size < 0)


def _explain(first: LayerResult, converter: Converter, dumps: Dumps, tolerance: float | None) -> str:
    for flag, (fact, rival) in converter.run.rivals("a flag").items():
        matters = fact is converter.run.facts.device or converter.network is not converter.run.network
        if matters and agrees_with(Converter(rival, converter.settings), dumps, tolerance):
            advice = f"With {flag}, every layer agrees."
            break
    else:
        advice = (
            "Check that the weights are the ones that LBANN had when it wrote the dumps (--snapshot), and the release "
            "(--lbann-version). If a GPU computed with fewer digits, raise --tolerance."
        )
        if digits := dumps.batches[0].digits(*first.tensor):
            advice += f" Text dumps keep {digits} digits, which can tip a layer that rounds or compares: dump as npy."
    return (
        f"{first.layer}: the first layer that differs from LBANN's dump, by up to {first.largest_error:.3g} "
        f"where values reach {first.largest_value:.3g}. {advice}"
    )


def _compare(
    converter: Converter, dumps: Dumps, tolerance: float | None, fed_layers: Collection[Layer] = ()
) -> list[LayerResult]:
    dumped = {Tensor(*key) for key in set.intersection(*(set(batch.files) for batch in dumps.batches))}
    translation = converter.translate(converter.needed | {t.layer for t in converter.shapes.fields})
    fed, compared = _plan(translation, converter.needed, dumped, fed_layers)
    if not compared:
        raise InputError(
            f"{dumps.label}: nothing can be compared. The dumps hold {listed(sorted({t.layer for t in dumped}))}, "
            "and need an input and a later layer of the converted model. For losses, add --with-losses."
        )
    # An input that is not dumped must not be kept for the batch size.
    translation.inputs = {tensor: value for tensor, value in translation.inputs.items() if tensor in dumped}
    c = translation.context
    assembly = assemble(translation, compared, converter.weights, {tensor: c.values[tensor] for tensor in fed})
    errors: dict[Tensor, list[NDArray[np.float64]]] = {tensor: [] for tensor in compared}
    largest, blank = dict.fromkeys(compared, 0.0), dict[Tensor, bool]()
    from onnxferry.runtime import ort  # It loads the op library, which converting does not need.

    with ort.session(assembly.model) as session, progress.task("Verifying", len(dumps.batches)) as advance:
        for batch in dumps.batches:
            count = len(batch.read(*compared[0]))
            feeds = {str(c.batch_size.name): np.array([count])} if assembly.batch_input is c.batch_size else {}
            for tensor, value in assembly.inputs.items():
                array, dtype = _read(translation, batch, tensor, count), value.dtype or ir.DataType.FLOAT
                feeds[str(value.name)] = array.reshape(count, *c.dims(c.values[tensor])).astype(dtype.numpy())
            with failing_to(ORT, "run"):
                computed = session(feeds)
            for tensor, array in zip(compared, computed, strict=True):
                expected = _read(translation, batch, tensor, count).astype(np.float64)
                errors[tensor].append(absolute_errors(array.reshape(expected.shape), expected).max(axis=1, initial=0))
                largest[tensor] = max(largest[tensor], largest_finite(expected))
                if tensor not in blank:
                    blank[tensor] = why_it_shows_nothing([expected]) is not None
            advance(1)
    is_half = any(value.dtype == ir.DataType.FLOAT16 for value in c.values.values())
    tolerance = tolerance or (HALF_PRECISION_TOLERANCE if is_half else TOLERANCE)
    return [LayerResult(c.network.layers[x.layer], x, tolerance, errors[x], largest[x], blank[x]) for x in compared]


def _plan(
    translation: Translation, needed: set[str], dumped: set[Tensor], fed_layers: Collection[Layer]
) -> tuple[list[Tensor], list[Tensor]]:
    """The dumps that are fed in, because they cannot be computed, and those that are compared."""
    c = translation.context
    opaque = {*fed_layers, *c.random, *(layer for node, layer in translation.layer_of.items() if node.domain)}
    known: set[Tensor] = set()
    fed, compared = [], []
    for layer in c.network.order:
        if layer.name not in needed:
            continue
        sources = values_read(layer, c.network.layers)
        computable = layer.kind != "input" and layer not in opaque and known.issuperset(sources)
        for tensor in layer.outputs():
            if tensor in translation.failures or not (computable or tensor in dumped):
                continue
            known.add(tensor)
            if not computable and layer.kind != "input":
                fed.append(tensor)
            elif computable and tensor in dumped:
                compared.append(tensor)
    return fed, compared


def _read(translation: Translation, batch: DumpedBatch, tensor: Tensor, count: int) -> NDArray[Any]:
    c = translation.context
    array, dims = batch.read(*tensor), c.dims(c.values[tensor])
    if array.shape != (count, math.prod(dims)) or not count:
        raise c.network.layers[tensor.layer].error(
            f"{batch.files[tensor]} holds {array.shape[0]} samples of {array.shape[1]} entries, where {count} of "
            f"the shape {list(dims)} are expected. Check that the dumps are of this model, and the input's shape."
        )
    return array
