"""The public `from_lbann`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph.collector import collector_paused
from onnxferry.io.files import PathLike
from onnxferry.io.saving import note_sources
from onnxferry.lbann.run import RunLocation, StatedFacts, open_run
from onnxferry.lbann.to_onnx.convert import Conversion, Converter, Settings
from onnxferry.lbann.to_onnx.metadata import record_verification
from onnxferry.lbann.to_onnx.outline import ModelPart
from onnxferry.lbann.verify.compare import Verification
from onnxferry.lbann.verify.compare import verify as compare_with_dumps
from onnxferry.lbann.verify.dumps import find_dumps
from onnxferry.lbann.verify.shapes import DumpedShapes

logger = logging.getLogger(__name__)


@overload
def from_lbann(model: PathLike, *, list: Literal[True], **options: Any) -> Sequence[ModelPart]: ...
@overload
def from_lbann(model: PathLike, *, list: Literal[False] = False, **options: Any) -> ir.Model: ...
def from_lbann(
    model: PathLike,
    *,
    weights: PathLike | None = None,
    reader: PathLike | None = None,
    metadata: PathLike | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] = (),
    with_losses: bool = False,
    start: str | Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    list: bool = False,
    device: Literal["cpu", "gpu"] | None = None,
    lbann_version: str | None = None,
    no_inplace: bool = False,
    snapshot: str | int | None = None,
    trainer: str | None = None,
    model_name: str | None = None,
    no_weights: bool = False,
    initial_weights: bool = False,
    mean_noise: bool = False,
    fold_preprocessing: bool = False,
    lbann_attributes: bool = False,
    verify: PathLike | None = None,
    tolerance: float | None = None,
) -> ir.Model | Sequence[ModelPart]:
    """Converts an LBANN model to ONNX. Write the result with `save`.

    The weights are read when they are first needed, so their files must stay until the model is saved.
    Assumptions and warnings go to the `onnxferry` logger.

    Args:
        model: A model file, or the folder of a run.
        weights: The folder that dump_weights, save_model or a checkpoint wrote. A run's folder is searched by default.
        reader: A file with the data reader, which can tell input shapes and preprocessing.
        metadata: A file with the data set's metadata, from which JAG models take their sizes.
        inputs: The shape of one sample, without the batch, by input layer, tensor, or child that reads it.
        outputs: Layers or tensors to compute. By default, the model's predictions.
        with_losses: Also compute the layers of the objective function and the metrics.
        start: Layers or tensors whose values become inputs, as a generator's noise. The command's flag is `--from`.
        rename: New names for inputs and outputs, by their default names.
        list: Convert nothing, and return the model's parts and candidate outputs.
        device: What trained the model. By default what the file says, else "gpu".
        lbann_version: The release whose meanings apply, such as "0.102". By default the file's syntax tells.
        no_inplace: LBANN ran with `--no_inplace`, so no layer overwrote an input that another had yet to read.
        snapshot: The weights to take: an epoch, a hook or a label. By default, the latest trained ones.
        trainer: The trainer whose weights to take, if there are several.
        model_name: The model whose weights to take, if there are several.
        no_weights: Convert the structure alone, with the parameters as inputs.
        initial_weights: Accept values in the model file even though training would have changed them.
        mean_noise: Replace noise that stays random at inference by its mean.
        fold_preprocessing: Put the reader's scaling, normalization and layout into the graph.
        lbann_attributes: Also write lbannOp and lbannDataLayout as attributes. Save the result with `check=False`.
        verify: A folder that dump_outputs wrote. The conversion is refused unless it reproduces those values.
        tolerance: The error that `verify` allows, as a share of each layer's largest value.

    Raises:
        OnnxferryError: The model cannot be converted exactly. The message says where and why.
    """
    if device not in (None, "cpu", "gpu"):
        raise OnnxferryError(f'device must be "cpu" or "gpu", not {device!r}.')
    location = RunLocation(
        Path(model),
        weights=None if weights is None else Path(weights),
        reader=None if reader is None else Path(reader),
        metadata=None if metadata is None else Path(metadata),
        snapshot=None if snapshot is None else str(snapshot),
        trainer=trainer,
        model_name=model_name,
    )
    settings = Settings(
        inputs=inputs or {},
        outputs=[outputs] if isinstance(outputs, str) else outputs,
        with_losses=with_losses,
        start=[start] if isinstance(start, str) else start,
        rename=rename or {},
        no_weights=no_weights,
        initial_weights=initial_weights,
        mean_noise=mean_noise,
        fold_preprocessing=fold_preprocessing,
        lbann_attributes=lbann_attributes,
    )
    dumps = None if verify is None else Path(verify)
    stated = StatedFacts(device, lbann_version, no_inplace)
    if list:
        return open_converter(location, settings, stated, dumps).list_parts()
    conversion = convert_run(location, settings, stated, dumps, tolerance, _log_verification)
    logger.info(f"weights: {conversion.weights}")
    return conversion.model


def open_converter(location: RunLocation, settings: Settings, stated: StatedFacts, dumps: Path | None) -> Converter:
    if folder := dumps or (location.model if location.model.is_dir() else None):
        settings = replace(settings, dumped_shapes=DumpedShapes(folder, location.trainer, location.model_name))
    return Converter(open_run(location, stated, with_weights=not settings.no_weights), settings)


def convert_run(
    location: RunLocation,
    settings: Settings,
    stated: StatedFacts,
    dumps: Path | None,
    tolerance: float | None,
    report: Callable[[Verification], None],
) -> Conversion:
    """What the command and the function share. `report` gets the comparison with the dumps, passed or not."""
    if settings.no_weights and (location.weights or location.snapshot or dumps):
        raise OnnxferryError("--no-weights cannot be combined with --weights, --snapshot or --verify.")
    if tolerance is not None and not tolerance > 0:
        raise OnnxferryError(f"the tolerance must be above 0, not {tolerance}.")
    with collector_paused():
        converter = open_converter(location, settings, stated, dumps)
        conversion = converter.convert()
    if dumps is not None:
        snapshot = converter.run.snapshot
        trainer, model = location.trainer, location.model_name
        if not isinstance(snapshot, OnnxferryError):
            trainer, model = snapshot.trainer or trainer, snapshot.model or model
        found = find_dumps(dumps, trainer=trainer, model=model)
        note_sources(conversion.model, (file for batch in found.batches for file in batch.files.values()))
        verification = compare_with_dumps(converter, found, tolerance)
        report(verification)
        if verification.failure:
            raise OnnxferryError(verification.failure)
        errors = {str(result.tensor): result.relative_error for result in verification.results}
        record_verification(
            conversion.model, found.label, verification.samples, errors, verification.results[0].tolerance
        )
    return conversion


def _log_verification(verification: Verification) -> None:
    for result in verification.results:
        logger.info(f"{result.tensor}: relative error {result.relative_error:.2g}")
