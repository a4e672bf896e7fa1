"""The public `from_lbann`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

import onnx_ir as ir

from onnxferry.api.arguments import names_in
from onnxferry.api.converted import ResultModel
from onnxferry.collector import collector_paused
from onnxferry.errors import InputError, MismatchError, UnsupportedError, UsageError, check_choice
from onnxferry.io.files import PathLike, check_output
from onnxferry.io.saving import note_sources, save_model
from onnxferry.lbann.doubts import refuse_changed_layers, settle_doubts, warn_of_overwriting
from onnxferry.lbann.evidence import ContradictionError, contradiction
from onnxferry.lbann.facts import LBANN_DEFAULT, RunFacts
from onnxferry.lbann.run import Run, RunLocation, StatedFacts, open_run
from onnxferry.lbann.to_onnx.convert import Conversion, ConversionSettings, Converter
from onnxferry.lbann.to_onnx.metadata import record_verification
from onnxferry.lbann.to_onnx.outline import ModelPart
from onnxferry.lbann.to_onnx.outputs import choose_outputs, choose_starts
from onnxferry.lbann.to_onnx.training import objective_of, plan_training
from onnxferry.lbann.verify.compare import Verification
from onnxferry.lbann.verify.compare import verify as compare_with_dumps
from onnxferry.lbann.verify.dumps import Dumps, find_dumps
from onnxferry.lbann.verify.shapes import DumpedShapes
from onnxferry.lbann.weights import Snapshot
from onnxferry.training import TrainingPlan


class LbannModel(ResultModel):
    """An `onnx_ir.Model` that was converted from LBANN.

    Attributes:
        facts: What is known of the run, by name. Each has a `value` and its `source`.
        weights: Where the weights came from.
        layer_count: How many layers it computes. `layers_left_out` counts the others.
        parameter_count: How many values its weights have.
        parameter_inputs: With `no_weights`, the names of the inputs that stand for weights.
        input_notes: By input, how to prepare the data.
        verification: With `verify`, the comparison with the dumps.
        written: The files that it was written to, if `out` was given.
    """

    def __init__(self, conversion: Conversion, facts: RunFacts, verification: Verification | None) -> None:
        super().__init__(conversion.model)
        self.facts, self.weights, self.verification = facts.described(), conversion.weights, verification
        self.layer_count, self.layers_left_out = conversion.layer_count, conversion.layers_left_out
        self.parameter_count, self.parameter_inputs = conversion.parameter_count, conversion.parameter_inputs
        self.input_notes, self._conversion = conversion.input_notes, conversion


@overload
def from_lbann(model: PathLike, *, list: Literal[True], **options: Any) -> Sequence[ModelPart]: ...
@overload
def from_lbann(model: PathLike, *, list: Literal[False] = False, **options: Any) -> LbannModel: ...
def from_lbann(  # type: ignore[misc]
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
    out: PathLike | None = None,
) -> LbannModel | Sequence[ModelPart]:
    """Converts an LBANN model to ONNX. Write the result with `out` or `save`.

    The weights are read when they are first needed, so their files must stay until the model is saved.
    Warnings go to the `onnxferry` logger.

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
        device: What trained the model. By default the run's files tell.
        lbann_version: The release whose meanings apply, such as "0.102". By default the run's files tell.
        no_inplace: LBANN ran with `--no_inplace`, so no layer overwrote an input that another had yet to read.
        snapshot: The weights to take: an epoch, a hook or a label. By default, the last that the run saved.
        trainer: The trainer whose weights to take, if there are several.
        model_name: The model whose weights to take, if there are several.
        no_weights: Convert the structure alone, with the parameters as inputs.
        initial_weights: Accept values in the model file even though training would have changed them.
        mean_noise: Replace noise that stays random at inference by its mean.
        fold_preprocessing: Put the reader's scaling, normalization and layout into the graph.
        lbann_attributes: Also write lbannOp and lbannDataLayout as attributes. Save the result with `check=False`.
        verify: A folder that dump_outputs wrote. The conversion is refused unless it reproduces those values.
        tolerance: The error that `verify` allows, as a share of each layer's largest value.
        out: A file to write the model to.

    Raises:
        MismatchError: The model does not reproduce the dumps of `verify`. Its `result` has each layer's error.
        OnnxferryError: The model cannot be converted exactly, or the run does not show a fact that changes its
            results. The message says where and why.
    """
    check_choice("device", device, (None, "cpu", "gpu"))
    if no_weights and (weights or snapshot is not None or verify):
        raise UsageError("--no-weights cannot be combined with --weights, --snapshot or --verify.")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise UsageError(f"the tolerance must be a number above 0, not {tolerance}.")
    if list and out is not None:
        raise UsageError("--list writes nothing, so it cannot be combined with -o.")
    if out is not None:
        check_output(Path(out), [Path(model)])
    location = RunLocation(
        Path(model),
        weights=None if weights is None else Path(weights),
        reader=None if reader is None else Path(reader),
        metadata=None if metadata is None else Path(metadata),
        snapshot=None if snapshot is None else str(snapshot),
        trainer=None if trainer is None else str(trainer),
        model_name=model_name,
    )
    settings = ConversionSettings(
        inputs=inputs or {},
        outputs=names_in(outputs),
        with_losses=with_losses,
        start=names_in(start),
        rename=rename or {},
        no_weights=no_weights,
        initial_weights=initial_weights,
        mean_noise=mean_noise,
        fold_preprocessing=fold_preprocessing,
        lbann_attributes=lbann_attributes,
    )
    dumps = None if verify is None else Path(verify)
    with collector_paused():
        run = open_run(location, StatedFacts(device, lbann_version, no_inplace), with_weights=not no_weights)
        converter = _converter(run, settings, dumps)
        if list:
            return converter.list_parts()
        found = None if dumps is None else find_dumps(dumps, *run.owner)
        converted = _convert(converter, found, tolerance, may_assume=no_weights)
        if out is not None:
            converted.written = save_model(converted, Path(out), check=not lbann_attributes)
    return converted


def convert_to_train(model: PathLike, **options: Any) -> tuple[ir.Model, TrainingPlan]:
    """For `to_torch`: what `from_lbann` gives with these keywords, and how LBANN trained it."""
    try:
        conversion, failure = from_lbann(model, **{**options, "with_losses": True})._conversion, None
    except (InputError, UnsupportedError) as error:
        # The predictions may not need what fails.
        conversion, failure = from_lbann(model, **options)._conversion, error
    network, outputs, start = conversion.run.network, options.get("outputs", ()), options.get("start", ())
    starts = choose_starts(network, names_in(start))
    names = names_in(outputs)
    predictions = choose_outputs(network, names, starts, with_losses=options.get("with_losses", False))
    converted, plan = plan_training(conversion, len(predictions))
    if failure is not None and plan.with_terms is None and objective_of(conversion.run).layer_term:
        plan.left_out.append(f"There is no training step, since the objective or a metric is not converted: {failure}")
    return converted, plan


def convert_to_draw(
    model: Path,
    *,
    weights: PathLike | None = None,
    reader: PathLike | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
    no_weights: bool = False,
) -> ir.Model:
    """For `view`. A drawing computes nothing, so unknown facts are assumed and weights may be NaN."""
    location = RunLocation(model, weights=Path(weights) if weights else None, reader=Path(reader) if reader else None)
    with collector_paused():
        try:
            run = open_run(location, StatedFacts(), with_weights=not no_weights)
        except ContradictionError:
            run = open_run(location, StatedFacts(), with_weights=not no_weights, with_evidence=False)
        if isinstance(run.snapshot, Snapshot):
            run = replace(run, snapshot=replace(run.snapshot, alternatives=None))
        converter = _converter(run, ConversionSettings(inputs=inputs or {}, no_weights=no_weights), None)
        return _convert(converter, None, None, may_assume=True)


def _converter(run: Run, settings: ConversionSettings, dumps: Path | None) -> Converter:
    if folder := dumps or (run.location.model if run.location.model.is_dir() else None):
        settings = replace(settings, dumped_shapes=DumpedShapes(folder, *run.owner))
    return Converter(run, settings)


def _convert(converter: Converter, dumps: Dumps | None, tolerance: float | None, *, may_assume: bool) -> LbannModel:
    converter = settle_doubts(converter, dumps, tolerance, may_assume=may_assume)
    data_type = converter.run.facts.data_type
    conversion = converter.convert()
    if data_type.source != LBANN_DEFAULT and data_type.value != converter.run.facts.data_type.value:
        built = f"{data_type.source} shows a build for {data_type.value.name}"
        stored = f"{conversion.weights} holds doubles"
        raise contradiction(built, stored, converter.run.found, "Remove what is of another run.")
    refuse_changed_layers(converter, dumps, tolerance, may_assume=may_assume)
    warn_of_overwriting(converter)
    if dumps is None:
        return LbannModel(conversion, converter.run.facts, None)
    note_sources(conversion.model, (file for batch in dumps.batches for file in batch.files.values()))
    verification = compare_with_dumps(converter, dumps, tolerance)
    if verification.failure:
        raise MismatchError(verification.failure, verification)
    errors = {str(result.tensor): result.relative_error for result in verification.results}
    allowed = verification.results[0].tolerance
    record_verification(conversion.model, dumps.label, verification.samples, errors, allowed, verification.gaps)
    return LbannModel(conversion, converter.run.facts, verification)
