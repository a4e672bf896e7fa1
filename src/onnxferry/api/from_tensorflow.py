"""The public `from_tensorflow`."""

import functools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.walk import analysed
from onnxferry.api.converted import ConvertedModel, write
from onnxferry.errors import UnsupportedError, UsageError
from onnxferry.graph.labels import set_label
from onnxferry.io.files import PathLike, check_output, scratch_folder
from onnxferry.io.saving import note_sources
from onnxferry.io.sources import Arrays
from onnxferry.ops.lowering import describe_refusals, lower_ops
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.prove import prove
from onnxferry.proof.settings import Settings
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Side, Values, op_sources

logger = logging.getLogger(__name__)


def from_tensorflow(
    model: PathLike,
    *,
    out: PathLike | None = None,
    signature: str | None = None,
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
) -> ConvertedModel:
    """Converts a TensorFlow model to ONNX of standard ops.

    Args:
        model: A SavedModel's folder, a Keras file (.keras or .h5), or a .tflite file.
        out: The file to write. Without it, write the result with `save`.
        signature: The signature to convert. By default its only one, or "serving_default".
        ops: Definitions of TensorFlow's ops that have no converter, or Python files that hold them.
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

    Raises:
        OnnxferryError: The model cannot be read or converted, or the results differ.
    """
    if not isinstance(model, str | os.PathLike):
        raise UsageError(
            f"give the path of a SavedModel, a Keras file or a .tflite file, not a {type(model).__name__}."
        )
    settings = Settings(compare, inputs, expect, shape, dims, seed, rtol, atol, require_proof, proof_json, timeout)
    path, ops = Path(model), op_sources(ops)
    sources = settings.check_outputs(out, [model, *ops])
    if out is not None:
        check_output(Path(out), sources)

    from onnxferry.tensorflow.from_tf.canonicalize import canonicalize
    from onnxferry.tensorflow.from_tf.conversion import convert_function
    from onnxferry.tensorflow.from_tf.importing import Source

    if compare:
        isolation.start_early()
    registry = load_registry(ops)
    with scratch_folder() as scratch:
        source = Source(path, signature, Path(scratch))
        converted, states = convert_function(source.function, str(path), registry)
        set_label(converted, str(path))
        note_sources(converted, source.files)
        lowering = lower_ops(converted, registry, early_ops=True)
        if lowering.refused:
            raise UnsupportedError(describe_refusals(converted, lowering.refused))
        canonicalize(converted)
        # The analysis leaves what it finds on the outputs that declare no shape.
        with analysed(converted, trust_declarations=True):
            pass
        changes = [*lowering.changes(), *map(str, states)]
        for line in changes:
            logger.info(line, extra={"in_result": True})
        before = replace(source.side(states), usual_outputs=functools.partial(_as_outputs_of, converted))
        proof = prove(before, Side.onnx(converted), settings, ops=ops)
    return write(ConvertedModel(converted, changes, proof), out, sources)


def _as_outputs_of(model: ir.Model, results: Values) -> Values:
    """Gives TensorFlow's results the names that they have in the model."""
    from onnxferry.tensorflow.from_tf.conversion import names_of_outputs

    names = names_of_outputs(results, [str(value.name) for value in model.graph.inputs])
    results = {names[key]: result for key, result in results.items()}
    # ONNX demands a rank of each output, which TensorFlow does not always know before a run.
    for value in model.graph.outputs:
        if value.shape is None and isinstance(result := results.get(str(value.name)), np.ndarray):
            value.shape = ir.Shape([None] * result.ndim)
    return results
