"""The public `to_lbann`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from onnxferry.errors import UsageError
from onnxferry.graph.collector import collector_paused
from onnxferry.io.files import PathLike, check_output_folder
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.saving import sources_of
from onnxferry.io.sources import files_in
from onnxferry.lbann.from_onnx.convert import convert
from onnxferry.lbann.from_onnx.experiment import ExperimentPlan
from onnxferry.lbann.from_onnx.folder import MODEL_FILE, is_untouched_output, write_folder
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry


# Before Python 3.12, only the platform's own class of paths can be subclassed.
class ExperimentFile(type(Path())):  # type: ignore[misc]
    """The path of an `experiment.prototext` that `to_lbann` wrote."""

    #: Its inputs, outputs, layers and weights, which the command prints.
    experiment: ExperimentPlan


def to_lbann(
    model: ModelSource,
    folder: PathLike,
    *,
    device: Literal["cpu", "gpu"] | None = None,
    objective: Literal["classification", "regression"] | None = None,
    dims: Mapping[str, int] | None = None,
    ops: OpSource | Iterable[OpSource] = (),
) -> ExperimentFile:
    """Writes an LBANN experiment with the model's weights, and returns the path of its `experiment.prototext`.

    Warnings go to the `onnxferry` logger.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        folder: A new or empty folder, or an earlier output that is still as it was written.
        device: The build of LBANN to write for. By default, the result runs on both.
        objective: Adds targets and a loss, for fine-tuning.
        dims: The sizes of the inputs' named dimensions. Every one but the batch needs a size.
        ops: Further custom ops: definitions, or Python files that hold them.

    Raises:
        UnsupportedError: LBANN cannot express the model. The message lists every node that stands in the way.
    """
    if device not in (None, "cpu", "gpu"):
        raise UsageError(f'device must be "cpu" or "gpu", not {device!r}.')
    if objective not in (None, "classification", "regression"):
        raise UsageError(f'objective must be "classification" or "regression", not {objective!r}.')
    own = load_model(model)
    check_output_folder(Path(folder), is_untouched_output, [*sources_of(own), *files_in(ops)])
    with collector_paused():
        experiment = convert(own, load_registry(ops), device=device, task=objective, sizes=dims or {})
        write_folder(experiment, Path(folder))
    file = ExperimentFile(folder, MODEL_FILE)
    file.experiment = experiment
    return file
