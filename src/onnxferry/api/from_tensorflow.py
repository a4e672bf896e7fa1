"""The public `from_tensorflow`."""

import logging
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.onnx_inference import infer_shapes, shapes_restored
from onnxferry.errors import OnnxferryError
from onnxferry.graph.data import Data
from onnxferry.graph.labels import set_label
from onnxferry.graph.randomness import random_outputs
from onnxferry.io.files import PathLike
from onnxferry.io.saving import note_sources
from onnxferry.ops.lowering import describe_refusals, lower_ops
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import Registry, load_registry
from onnxferry.proof.crosscheck import Crosscheck, run_onnx
from onnxferry.proof.inputs import Arrays
from onnxferry.proof.rounding import coarse_outputs

if TYPE_CHECKING:
    from onnxferry.tensorflow.from_tf.importing import Source

logger = logging.getLogger(__name__)


def from_tensorflow(
    model: PathLike,
    *,
    signature: str | None = None,
    ops: OpSource | Iterable[OpSource] = (),
    compare: bool = True,
    inputs: Arrays | None = None,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> ir.Model:
    """Converts a TensorFlow model to ONNX of standard ops, by way of tf2onnx. Write the result with `save`.

    Args:
        model: A SavedModel's folder, or a Keras file (.keras or .h5).
        signature: The SavedModel's signature to convert. By default its only one, or "serving_default".
        ops: Definitions of ops that tf2onnx leaves as they are, or Python files that hold them.
        compare: Run both models, and refuse if their results differ.
        inputs: The inputs for that, by name or as an .npz file. By default they are made up from `seed`.
        seed: For inputs that are made up.
        dims: The sizes of their named dimensions.
        rtol: The relative tolerance for floats. By default 1e-4, and wider for 16-bit floats.
        atol: The absolute tolerance. By default it follows each output's size, as for `adapt`.

    Raises:
        OnnxferryError: The model cannot be read or converted, or the results differ.
    """
    if not isinstance(model, str | os.PathLike):
        raise OnnxferryError(f"give the path of a SavedModel or a Keras file, not a {type(model).__name__}.")
    check = Crosscheck(inputs, seed, dims, rtol, atol) if compare else None
    converted, changes, verdict = read_tensorflow(Path(model), signature, ops, check)
    for line in [*changes, *filter(None, [verdict])]:
        logger.info(line)
    return converted


def read_tensorflow(
    path: Path, signature: str | None, ops: OpSource | Iterable[OpSource], check: Crosscheck | None
) -> tuple[ir.Model, list[str], str | None]:
    """What the command and the function share: the model, what was rewritten, and the comparison in words."""
    from onnxferry.tensorflow.from_tf.canonicalize import settle
    from onnxferry.tensorflow.from_tf.importing import Source

    registry = load_registry(ops)
    with tempfile.TemporaryDirectory(prefix="onnxferry-", ignore_cleanup_errors=True) as scratch:
        source = Source(path, signature, Path(scratch))
        model = source.to_onnx()
        set_label(model, str(path))
        note_sources(model, source.files)
        lowering = lower_ops(model, registry, early_ops=True)
        if lowering.refused:
            refusals = describe_refusals(model, lowering.refused)
            raise OnnxferryError(f"{refusals}\nAn op without a domain is one of TensorFlow's that tf2onnx lacks.")
        settle(model)
        with shapes_restored(model):
            infer_shapes(model)
        return model, lowering.changes(), None if check is None else _compare(source, model, registry, check)


def _compare(source: "Source", model: ir.Model, registry: Registry, check: Crosscheck) -> str | None:
    feeds = check.feeds(model)
    try:
        expected = source.run(feeds)
    except OnnxferryError as error:
        check.give_up(error)
        return None
    results, runtime = run_onnx(model, registry, feeds)
    _declare_ranks(model, expected)
    where = f"TensorFlow before, {runtime} after"
    verdict = check.require(results, expected, where, coarse_outputs(model), random_outputs(model.graph))
    if verdict and (second := check.second(feeds)):
        return _compare(source, model, registry, second) and verdict
    return verdict


def _declare_ranks(model: ir.Model, results: Mapping[str, Data]) -> None:
    """ONNX demands a rank of each output, which TensorFlow does not always know before a run."""
    for value in model.graph.outputs:
        if value.shape is None and isinstance(result := results.get(str(value.name)), np.ndarray):
            value.shape = ir.Shape([None] * result.ndim)
