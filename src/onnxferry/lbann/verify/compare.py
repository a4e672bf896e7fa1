"""Holds a conversion against the outputs that LBANN dumped, layer by layer."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry import progress
from onnxferry.errors import OnnxferryError, listed
from onnxferry.lbann.facts import Fact
from onnxferry.lbann.model.network import Layer, Tensor
from onnxferry.lbann.to_onnx.assemble import assemble
from onnxferry.lbann.to_onnx.convert import Converter
from onnxferry.lbann.to_onnx.translate import Translation
from onnxferry.lbann.verify.dumps import DumpedBatch, Dumps
from onnxferry.runtime import ort

logger = logging.getLogger(__name__)

# A layer's largest error, as a share of its largest value.
TOLERANCE = 1e-4
HALF_PRECISION_TOLERANCE = 1e-2


@dataclass
class LayerResult:
    layer: Layer
    tensor: Tensor
    tolerance: float
    largest_error: float = 0.0
    largest_value: float = 0.0

    @property
    def relative_error(self) -> float:
        return self.largest_error / (self.largest_value or 1.0)

    @property
    def agrees(self) -> bool:
        return self.relative_error <= self.tolerance

    def add(self, computed: NDArray[Any], dumped: NDArray[Any]) -> None:
        computed, dumped = computed.reshape(dumped.shape).astype(np.float64), dumped.astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            error = np.nan_to_num(np.abs(computed - dumped), nan=np.inf, posinf=np.inf)
        error[(computed == dumped) | (np.isnan(computed) & np.isnan(dumped))] = 0
        self.largest_error = max(self.largest_error, float(error.max(initial=0)))
        self.largest_value = max(self.largest_value, float(np.abs(dumped[np.isfinite(dumped)]).max(initial=0)))


@dataclass(frozen=True)
class Verification:
    dumps: str
    samples: int
    # In the order of execution.
    results: list[LayerResult]
    # Why the conversion is refused, if it is.
    failure: str | None


def verify(converter: Converter, dumps: Dumps, tolerance: float | None = None) -> Verification:
    if converter.settings.mean_noise:
        # LBANN drew its noise, so only the layers around it can be proved.
        converter = Converter(converter.run, replace(converter.settings, mean_noise=False))
    results, samples = _compare(converter, dumps, tolerance)
    compared = {result.tensor for result in results}
    if unproven := [tensor for tensor in converter.outputs if tensor not in compared]:
        logger.warning(f"not verified, for lack of dumps of it or of what it needs: {listed(unproven)}.")
    first = next((result for result in results if not result.agrees), None)
    failure = None if first is None else _explain(first, converter, dumps, tolerance)
    return Verification(dumps.label, samples, results, failure)


def _explain(first: LayerResult, converter: Converter, dumps: Dumps, tolerance: float | None) -> str:
    other = "cpu" if converter.device == "gpu" else "gpu"
    remedies = {
        f"With --device {other}": Converter(converter.run.with_facts(device=Fact(other, "")), converter.settings)
    }
    if converter.network is not converter.run.network:
        remedies["With --no-inplace"] = Converter(
            converter.run.with_facts(in_place=Fact(False, "")), converter.settings
        )
    digits = dumps.batches[0].digits(*first.tensor)
    rounding = f" Text dumps keep {digits} digits, which can tip a layer that rounds or compares: dump as npy."
    rounding = rounding if digits else ""
    advice = next(
        (f"{remedy}, every layer agrees." for remedy, varied in remedies.items() if _agrees(varied, dumps, tolerance)),
        "Check that the weights are the ones that LBANN had when it wrote the dumps (--snapshot), and the release "
        "(--lbann-version). If a GPU computed with fewer digits, raise --tolerance." + rounding,
    )
    return (
        f"{first.layer}: the first layer that differs from LBANN's dump, by up to {first.largest_error:.3g} "
        f"where values reach {first.largest_value:.3g}. {advice}"
    )


def _agrees(converter: Converter, dumps: Dumps, tolerance: float | None) -> bool:
    try:
        return all(result.agrees for result in _compare(converter, dumps, tolerance)[0])
    except OnnxferryError:
        return False


def _compare(converter: Converter, dumps: Dumps, tolerance: float | None) -> tuple[list[LayerResult], int]:
    dumped = {Tensor(*key) for key in set.intersection(*(set(batch.files) for batch in dumps.batches))}
    translation = converter.translate(converter.needed | {t.layer for t in converter.shapes.fields})
    fed, compared = _plan(translation, converter.needed, dumped)
    if not compared:
        raise OnnxferryError(
            f"{dumps.label}: nothing can be compared. The dumps hold {listed(sorted({t.layer for t in dumped}))}, "
            "and need an input and a later layer of the converted model. For losses, add --with-losses."
        )
    # An input that is not dumped must not be kept for the batch size.
    translation.inputs = {tensor: value for tensor, value in translation.inputs.items() if tensor in dumped}
    c = translation.context
    assembly = assemble(translation, compared, converter.weights, {tensor: c.values[tensor] for tensor in fed})
    layers = c.network.layers
    is_half = any(c.values[tensor].dtype == ir.DataType.FLOAT16 for tensor in c.values)
    tolerance = tolerance or (HALF_PRECISION_TOLERANCE if is_half else TOLERANCE)
    results = [LayerResult(layers[tensor.layer], tensor, tolerance) for tensor in compared]
    samples = 0
    with ort.session(assembly.model) as session, progress.task("Verifying", len(dumps.batches)) as advance:
        for batch in dumps.batches:
            count = len(batch.read(*compared[0]))
            feeds = {str(c.batch_size.name): np.array([count])} if assembly.batch_input is c.batch_size else {}
            for tensor, value in assembly.inputs.items():
                array, dtype = _read(translation, batch, tensor, count), value.dtype or ir.DataType.FLOAT
                feeds[str(value.name)] = array.reshape(count, *c.dims(c.values[tensor])).astype(dtype.numpy())
            with ort.ort_errors("run the converted model"):
                computed = session.run(None, feeds)
            for result, array in zip(results, computed, strict=True):
                result.add(array, _read(translation, batch, result.tensor, count))
            samples += count
            advance(1)
    return results, samples


def _plan(translation: Translation, needed: set[str], dumped: set[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The dumps that are fed in, because they cannot be computed, and those that are compared."""
    c = translation.context
    opaque = {*c.random, *(layer for node, layer in translation.layer_of.items() if node.domain)}
    known: set[Tensor] = set()
    fed, compared = [], []
    for layer in c.network.order:
        if layer.name not in needed:
            continue
        sources = [*layer.inputs, *filter(None, layer.overwritten.values())]
        if layer.kind == "unpooling" and layer.hint:
            sources = [*sources, *c.network.layers[layer.hint].inputs]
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
