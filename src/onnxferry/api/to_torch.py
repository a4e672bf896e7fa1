"""The public `to_torch`."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from onnxferry import progress
from onnxferry.errors import UsageError, listed
from onnxferry.graph.labels import label
from onnxferry.io.files import PathLike, check_output_folder, replacing_folder
from onnxferry.io.formats import is_lbann
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.saving import sources_of
from onnxferry.io.sources import Arrays
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.prove import prove
from onnxferry.proof.result import Proof
from onnxferry.proof.settings import Settings
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Side, op_sources
from onnxferry.torch.folder import TRAINING_FILE, convert, is_earlier_output, require_torch, write_folder
from onnxferry.torch.sessions import written_side
from onnxferry.training import TrainingPlan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TorchFolder:
    """What `to_torch` wrote."""

    folder: Path
    #: In the order of `forward`: each ONNX name, with its type and shape.
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]
    proof: Proof
    #: The tensors that `train_step` takes. None if no training step was written.
    training_inputs: list[str] | None = None
    #: What LBANN's training had that has no counterpart.
    left_out: Sequence[str] = ()


def to_torch(
    model: ModelSource,
    folder: PathLike,
    *,
    ops: OpSource | Iterable[OpSource] = (),
    compare: bool = True,
    inputs: Arrays | Sequence[Arrays] | None = None,
    expect: Arrays | Sequence[Arrays] | None = None,
    shape: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    require_proof: bool = False,
    proof_json: PathLike | None = None,
    timeout: float = isolation.DEFAULT_SECONDS,
    weights: PathLike | None = None,
    snapshot: str | int | None = None,
    trainer: str | None = None,
    model_name: str | None = None,
    initial_weights: bool = False,
    reader: PathLike | None = None,
    metadata: PathLike | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    fold_preprocessing: bool = False,
    outputs: Sequence[str] = (),
    with_losses: bool = False,
    start: str | Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    device: Literal["cpu", "gpu"] | None = None,
    lbann_version: str | None = None,
    no_inplace: bool = False,
    mean_noise: bool = False,
    verify: PathLike | None = None,
    tolerance: float | None = None,
) -> TorchFolder:
    """Writes a model as PyTorch source and weights, and compares what was written with the model.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model, which is left unchanged. Or an LBANN run, or its model file.
        folder: The folder to write. One that exists must be empty, or an earlier output that nobody has edited.
        ops: Further custom ops: definitions, or Python files that hold them.
        compare: Run the model before and after, and compare the results.
        inputs: For that, the inputs by name or an .npz file, or a list of those. By default they are made up.
        expect: The right outputs for each set of inputs.
        shape: The whole shapes of inputs.
        dims: The sizes of their named dimensions.
        seed: For inputs that are made up.
        rtol: The relative tolerance for floats. By default 1e-4.
        atol: The absolute tolerance. By default it is measured from the model.
        require_proof: Refuse unless all of the results could be compared.
        proof_json: A file for the `Proof`, which is written whatever its verdict.
        timeout: The seconds that a runtime may take to load a model, or to run it once.
        weights: The folder of LBANN's weights. This and the rest are for LBANN, and mean what they do in `from_lbann`.
        snapshot: The weights to take.
        trainer: The trainer whose weights to take.
        model_name: The model whose weights to take.
        initial_weights: Accept values in the model file even though training would have changed them.
        reader: A file with the data reader.
        metadata: A file with the data set's metadata.
        input_shapes: The shape of one sample, by input. `from_lbann` calls it `inputs`, and the flag is `--input`.
        fold_preprocessing: Put the reader's scaling, normalization and layout into the model.
        outputs: Layers or tensors to compute.
        with_losses: Also return the layers of the objective function and the metrics.
        start: Layers or tensors whose values become inputs.
        rename: New names for inputs and outputs.
        device: What trained the model.
        lbann_version: The release whose meanings apply.
        no_inplace: LBANN ran with `--no_inplace`.
        mean_noise: In eval mode, replace noise by its mean.
        verify: A folder that dump_outputs wrote, whose values must be reproduced.
        tolerance: The error that `verify` allows.

    Raises:
        OnnxferryError: Nothing was written. The message lists all that cannot be converted, or what differs.
    """
    settings = Settings(compare, inputs, expect, shape, dims, seed, rtol, atol, require_proof, proof_json, timeout)
    path, ops = Path(folder), op_sources(ops)
    check_output_folder(path, is_earlier_output, settings.check_outputs(folder, [model, *ops]))
    require_torch()
    of_run = {
        "weights": weights,
        "snapshot": snapshot,
        "trainer": trainer,
        "model_name": model_name,
        "initial_weights": initial_weights,
        "reader": reader,
        "metadata": metadata,
        "inputs": input_shapes,
        "fold_preprocessing": fold_preprocessing,
        "outputs": outputs,
        "with_losses": with_losses,
        "start": start,
        "rename": rename,
        "device": device,
        "lbann_version": lbann_version,
        "no_inplace": no_inplace,
        "mean_noise": mean_noise,
        "verify": verify,
        "tolerance": tolerance,
    }
    (original, plan), registry = _read(model, of_run), load_registry(ops)
    check_output_folder(path, is_earlier_output, sources_of(original))

    def convert_again(part: ir.Model, scratch: Path) -> Side:
        converted = convert(part, registry)
        write_folder(converted, scratch)
        return written_side(converted.forward, scratch)

    with progress.task(f"Converting {label(original)}", 3) as advance:
        source = convert(original, registry, plan=plan)
        advance(1)
        with replacing_folder(path, is_earlier_output) as draft:
            write_folder(source, draft)
            advance(1)
            after = written_side(source.forward, draft)
            proof = prove(Side.onnx(original), after, settings, ops=ops, convert=convert_again)
            if compare and source.objective is not None and plan.with_terms is not None:
                # The given inputs lack what only the objective takes, such as labels.
                own = Settings(seed=seed, rtol=rtol, atol=atol, timeout=timeout)
                prove(Side.onnx(plan.with_terms), written_side(source.forward, draft, source.objective), own, ops=ops)
    for line in source.left_out:
        logger.warning(f"not as in LBANN: {line}")
    trains_on = list(source.objective.inputs) if source.objective and TRAINING_FILE in source.files else None
    takes, gives = list(source.forward.inputs.items()), list(source.forward.outputs.items())
    return TorchFolder(path, takes, gives, proof, trains_on, source.left_out)


def _read(model: ModelSource, of_run: Mapping[str, Any]) -> tuple[ir.Model, TrainingPlan]:
    """`of_run` has keywords of `from_lbann`."""
    given = {name: value for name, value in of_run.items() if value or (value == 0 and value is not False)}
    if isinstance(model, str | os.PathLike) and is_lbann(Path(model)):
        from onnxferry.api.from_lbann import convert_to_train

        return convert_to_train(model, **given)
    if given:
        flags = {"inputs": "input", "outputs": "output", "start": "from"}
        named = listed(f"--{flags.get(name, name.replace('_', '-'))}" for name in given)
        raise UsageError(f"only an LBANN run takes {named}, and this is an ONNX model.")
    return load_model(model), TrainingPlan()
