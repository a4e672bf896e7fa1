"""The public `to_lbann`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from onnxferry.collector import collector_paused
from onnxferry.errors import check_choice
from onnxferry.io.files import PathLike, check_output_folder, replacing_folder
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.saving import sources_of
from onnxferry.io.sources import Arrays
from onnxferry.lbann.from_onnx.convert import convert, warn
from onnxferry.lbann.from_onnx.experiment import ExperimentPlan
from onnxferry.lbann.from_onnx.folder import MODEL_FILE, is_untouched_output, write_folder
from onnxferry.lbann.from_onnx.precision import LEAST_LIMIT
from onnxferry.lbann.from_onnx.sessions import experiment_side, original_side, resolution_of
from onnxferry.lbann.from_onnx.support import LbannOptions
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.prove import prove
from onnxferry.proof.result import Proof
from onnxferry.proof.settings import Settings
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Side, op_sources


# Before Python 3.12, only the platform's own class of paths can be subclassed.
class ExperimentFile(type(Path())):  # type: ignore[misc]
    """The path of an `experiment.prototext` that `to_lbann` wrote."""

    #: Its inputs, outputs, layers and weights, which the command prints.
    experiment: ExperimentPlan
    #: Its comparison with the model.
    proof: Proof


def to_lbann(
    model: ModelSource,
    folder: PathLike,
    *,
    device: Literal["cpu", "gpu"] | None = None,
    objective: Literal["classification", "regression"] | None = None,
    dims: Mapping[str, int] | None = None,
    ops: OpSource | Iterable[OpSource] = (),
    shape: Mapping[str, Sequence[int]] | None = None,
    allow_lossy: bool = False,
    compare: bool = True,
    inputs: Arrays | Sequence[Arrays] | None = None,
    expect: Arrays | Sequence[Arrays] | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    require_proof: bool = False,
    proof_json: PathLike | None = None,
    timeout: float = isolation.DEFAULT_SECONDS,
) -> ExperimentFile:
    """Writes an LBANN experiment with the model's weights, and returns the path of its `experiment.prototext`.

    The experiment is converted back and compared with the model. Warnings go to the `onnxferry` logger.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        folder: A new or empty folder, or an earlier output that is still as it was written.
        device: The build of LBANN to write for. By default, the result runs on both.
        objective: Adds targets and a loss, for fine-tuning.
        dims: The sizes of the inputs' named dimensions. Every one but the batch needs a size.
        ops: Further custom ops: definitions, or Python files that hold them.
        shape: The whole shapes of inputs, with the batch, in place of `dims`.
        allow_lossy: Let LBANN's float32 round float64 values, and integers past 16,777,216.
        compare: Run the model and the experiment, and compare the results.
        inputs: For that, the inputs by name or an .npz file, or a list of those. By default they are made up.
        expect: The right outputs for each set of inputs.
        seed: For inputs that are made up.
        rtol: The relative tolerance for floats. By default 1e-4.
        atol: The absolute tolerance. By default it is measured from the model.
        require_proof: Refuse unless all of the results could be compared.
        proof_json: A file for the `Proof`, which is written whatever its verdict.
        timeout: The seconds that a runtime may take to load a model, or to run it once.

    Raises:
        UnsupportedError: LBANN cannot express the model. The message lists every node that stands in the way.
        MismatchError: The results differ, or a required proof is incomplete. Nothing was written.
    """
    check_choice("device", device, (None, "cpu", "gpu"))
    check_choice("objective", objective, (None, "classification", "regression"))
    # The sizes reach the proof as those of the model's inputs.
    settings = Settings(compare, inputs, expect, None, None, seed, rtol, atol, require_proof, proof_json, timeout)
    path, ops = Path(folder), op_sources(ops)
    sources = settings.check_outputs(folder, [model, *ops])
    original, registry = load_model(model), load_registry(ops)
    check_output_folder(path, lambda _: True, [*sources, *sources_of(original)])
    options = LbannOptions(device, objective, dims or {}, shape or {}, allow_lossy)
    with collector_paused():
        translated, experiment = convert(original, registry, options)

    def convert_part(part: ir.Model, scratch: Path) -> Side:
        converted = convert(part, registry, replace(options, objective=None, dims={}, shape={}))
        scratch.mkdir()
        write_folder(converted[1], scratch)
        return experiment_side(*converted, scratch)

    with replacing_folder(path, lambda earlier: is_untouched_output(earlier, experiment)) as draft:
        with collector_paused():
            write_folder(experiment, draft)
        proof = prove(
            original_side(original, translated) if compare else Side.onnx(original),
            experiment_side(translated, experiment, draft),
            settings,
            ops=ops,
            convert=convert_part,
            narrowed_to=ir.DataType.FLOAT if translated.losses else None,
            largest_integer=LEAST_LIMIT - 1,
            resolution=resolution_of(experiment),
        )
    warn(translated, experiment)
    file = ExperimentFile(folder, MODEL_FILE)
    file.experiment, file.proof = experiment, proof
    return file
