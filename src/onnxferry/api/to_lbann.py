"""The public `to_lbann`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from onnxferry.errors import OnnxferryError
from onnxferry.graph.collector import collector_paused
from onnxferry.io.files import PathLike, check_output_folder
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.saving import sources_of
from onnxferry.lbann.from_onnx.convert import convert
from onnxferry.lbann.from_onnx.experiment import Experiment
from onnxferry.lbann.from_onnx.folder import MODEL_FILE, is_untouched_output, write_folder
from onnxferry.lbann.from_onnx.objective import Task
from onnxferry.lbann.model.network import Device
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry


def to_lbann(
    model: ModelSource,
    folder: PathLike,
    *,
    device: Literal["cpu", "gpu"] | None = None,
    objective: Literal["classification", "regression"] | None = None,
    dims: Mapping[str, int] | None = None,
    ops: OpSource | Iterable[OpSource] = (),
) -> Path:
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
        OnnxferryError: LBANN cannot express the model. The message lists every node that stands in the way.
    """
    write_experiment(model, Path(folder), device, objective, dims or {}, ops)
    return Path(folder, MODEL_FILE)


def write_experiment(
    model: ModelSource,
    folder: Path,
    device: Device | None,
    objective: Task | None,
    dims: Mapping[str, int],
    ops: OpSource | Iterable[OpSource],
) -> Experiment:
    """What the command and the function share."""
    if device not in (None, "cpu", "gpu"):
        raise OnnxferryError(f'device must be "cpu" or "gpu", not {device!r}.')
    if objective not in (None, "classification", "regression"):
        raise OnnxferryError(f'objective must be "classification" or "regression", not {objective!r}.')
    own = load_model(model)
    check_output_folder(folder, is_untouched_output, sources_of(own))
    with collector_paused():
        experiment = convert(own, load_registry(ops), device=device, task=objective, sizes=dims)
        write_folder(experiment, folder)
    return experiment
