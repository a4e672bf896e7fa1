"""The public `to_tensorflow`."""

import gc
import logging
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnxferry import progress
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.copying import copy_model
from onnxferry.graph.data import Data
from onnxferry.graph.diagnostics import format_diagnostics
from onnxferry.graph.labels import label
from onnxferry.io.files import PathLike, check_output_folder, replacing_folder
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.saving import save_model, sources_of
from onnxferry.ops.lowering import lower_ops
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import Registry, load_registry
from onnxferry.proof.crosscheck import Crosscheck, run_onnx
from onnxferry.proof.inputs import Arrays
from onnxferry.proof.rounding import coarse_outputs
from onnxferry.proof.trial import results_in_worker
from onnxferry.runtime import isolation
from onnxferry.targets.base import Failure

if TYPE_CHECKING:
    from onnxferry.tensorflow.conversion import Conversion

logger = logging.getLogger(__name__)

#: How long a model with a Loop may run on made-up inputs.
LOOP_SECONDS = 30.0


def to_tensorflow(
    model: ModelSource,
    folder: PathLike,
    *,
    device: str = "cpu",
    ops: OpSource | Iterable[OpSource] = (),
    casts: bool = True,
    compare: bool = True,
    inputs: Arrays | None = None,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Writes a model as a SavedModel of native TensorFlow ops, and compares that with the model.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        folder: The folder to write. One that exists must be empty, or an earlier output.
        device: "cpu" for channels-last inside, or "gpu" for channels-first. Inputs and outputs keep their layouts.
        ops: Further custom ops: definitions, or Python files that hold them.
        casts: Allow a type for which TensorFlow has no kernel to be computed in a wider one.
        compare: Run both models, and refuse if their results differ.
        inputs: The inputs for that, by name or as an .npz file. By default they are made up from `seed`.
        seed: For inputs that are made up.
        dims: The sizes of their named dimensions.
        rtol: The relative tolerance for floats. By default 1e-4, and wider for 16-bit floats.
        atol: The absolute tolerance. By default it follows each output's size, as for `adapt`.

    Raises:
        OnnxferryError: Nothing was written. The message lists all that cannot be converted, or what differs.
    """
    check = Crosscheck(inputs, seed, dims, rtol, atol) if compare else None
    _, verdict = write_tensorflow(model, Path(folder), device, ops, casts, check)
    if verdict:
        logger.info(verdict)


def write_tensorflow(
    source: ModelSource,
    path: Path,
    device: str,
    ops: OpSource | Iterable[OpSource],
    casts: bool,
    check: Crosscheck | None,
) -> tuple["Conversion", str | None]:
    """What the command and the function share. Returns the signature's description, and the comparison in words."""
    model, registry = load_model(source), load_registry(ops)

    from onnxferry.tensorflow.conversion import convert
    from onnxferry.tensorflow.saving import is_earlier_output, is_pattern, write_saved_model

    check_output_folder(path, is_earlier_output, sources_of(model))
    with progress.task(f"Converting {label(model)}", 3) as advance:
        conversion = convert(model, registry, device, casts=casts)
        feeds = check.feeds(model) if check else {}
        if defaults := [name for name in feeds if name in model.graph.initializers]:
            raise OnnxferryError(f"the input {defaults[0]!r} has a default, which becomes a weight. Leave it out.")
        advance(1)
        with replacing_folder(path, is_earlier_output) as draft:
            write_saved_model(conversion, draft)
            # The comparison loads the weights again.
            conversion.function, conversion.variables = None, []
            gc.collect()
            advance(1)
            verdict = _compare(model, registry, conversion, draft, device, feeds, check) if check else None
    for line in format_diagnostics(conversion.casts, most_paths=8):
        logger.warning(line)
    if is_pattern(path):
        logger.warning(f"TensorFlow cannot load a model whose path holds [ or \\. Rename or move {path} first.")
    return conversion, verdict


def _compare(
    model: ir.Model,
    registry: Registry,
    conversion: "Conversion",
    folder: Path,
    device: str,
    feeds: dict[str, Data],
    check: Crosscheck,
) -> str | None:
    from onnxferry.tensorflow.conversion import convert
    from onnxferry.tensorflow.saving import load_function, sees_gpu

    loops = any(node.op_type == "Loop" for node in scopes.nodes(model))
    try:
        if loops and check.inputs is None:
            _require_an_end(model, registry, feeds)
        expected, runtime = run_onnx(model, registry, feeds)
    except OnnxferryError as error:
        check.give_up(error)
        return None
    saved = load_function(conversion, folder)
    try:
        results = conversion.run(feeds, saved)
    except OnnxferryError:
        if device == "cpu" or sees_gpu():
            raise
        results = convert(model, registry).run(feeds)
        logger.warning("the saved model needs a GPU, and there is none. Its channels-last form was compared instead.")
    if loops:
        # After no iterations, ONNX Runtime makes up the sizes of a stacked output that the body does not declare.
        expected |= {
            name: got for name, got in results.items() if _has_no_rows(got) and _has_no_rows(expected.get(name))
        }
    where = f"{runtime} before, TensorFlow after"
    verdict = check.require(results, expected, where, coarse_outputs(model), conversion.random_outputs)
    if verdict and (second := check.second(feeds)):
        return _compare(model, registry, conversion, folder, device, second.feeds(model), second) and verdict
    return verdict


def _require_an_end(model: ir.Model, registry: Registry, feeds: dict[str, Data]) -> None:
    """Made-up inputs can make a Loop endless, so the model is first tried in a process that can be stopped."""
    # That process knows nothing of the caller's ops.
    lower_ops(own := copy_model(model), registry, early_ops=True)
    with tempfile.TemporaryDirectory(prefix="onnxferry-", ignore_cleanup_errors=True) as folder:
        file = save_model(own, Path(folder, "model.onnx"), check=False)[0]
        with isolation.time_limit(LOOP_SECONDS):
            outcome = results_in_worker(file, feeds, "ort", [], Path(folder))
    if isinstance(outcome, Failure) and outcome.kind != "refused":
        raise OnnxferryError(f"ONNX Runtime {outcome.kind}: {outcome.message}.")


def _has_no_rows(data: Data) -> bool:
    return isinstance(data, np.ndarray) and data.shape[:1] == (0,)
