"""The public `to_tflite`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxferry import progress
from onnxferry.api.arguments import names_in
from onnxferry.graph.copying import copy_model
from onnxferry.graph.labels import label
from onnxferry.io.files import PathLike, check_output, replacing
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.saving import sources_of
from onnxferry.io.sources import Arrays
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.prove import prove
from onnxferry.proof.result import Proof
from onnxferry.proof.settings import Settings
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.fixed_inputs import fix_inputs
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Side, op_sources


@dataclass(frozen=True)
class TfliteFile:
    """What `to_tflite` wrote."""

    path: Path
    #: For each tensor of the signature: its key, its type and shape, and a note of its ONNX name if that differs.
    inputs: list[tuple[str, str, str]]
    outputs: list[tuple[str, str, str]]
    #: How often each built-in op occurs, by names such as CONV_2D.
    operators: Mapping[str, int]
    proof: Proof


def to_tflite(
    model: ModelSource,
    out: PathLike,
    *,
    channels_last: str | Iterable[str] = (),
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
) -> TfliteFile:
    """Writes a model as a LiteRT file of built-in ops, and compares that, in LiteRT, with the model.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        out: The file to write.
        channels_last: The inputs and outputs whose channels come last in the file, as in NHWC.
        ops: Further custom ops: definitions, or Python files that hold them.
        compare: Run the model before and after, and compare the results.
        inputs: For that, the inputs by name or an .npz file, or a list of those. By default they are made up.
        expect: The right outputs for each set of inputs.
        shape: The whole shapes of inputs, in the model's own layout. They are fixed in the file.
        dims: For inputs that are made up, the sizes of named dimensions.
        seed: For inputs that are made up.
        rtol: The relative tolerance for floats. By default 1e-4.
        atol: The absolute tolerance. By default it is measured from the model.
        require_proof: Refuse unless all of the results could be compared.
        proof_json: A file for the `Proof`, which is written whatever its verdict.
        timeout: The seconds that a runtime may take to load a model, or to run it once.

    Raises:
        OnnxferryError: Nothing was written. The message lists all that cannot be converted, or what differs.
    """
    settings = Settings(compare, inputs, expect, shape, dims, seed, rtol, atol, require_proof, proof_json, timeout)
    path, ops = Path(out), op_sources(ops)
    moved = names_in(channels_last)
    check_output(path, settings.check_outputs(out, [model, *ops]))
    original, registry = load_model(model), load_registry(ops)
    check_output(path, sources_of(original))

    from onnxferry.tensorflow.to_tflite.conversion import convert, target

    if compare:
        isolation.start_early()
    if shape:
        original = copy_model(original)
        settings = fix_inputs(RewriteContext(original, registry, target()), settings, {}, {}, fold_defaults=False)

    def convert_again(part: ir.Model, scratch: Path) -> Side:
        return convert(part, registry).write(scratch)

    with progress.task(f"Converting {label(original)}", 3) as advance:
        conversion = convert(original, registry, moved)
        advance(1)
        with replacing(path) as (draft,):
            after = conversion.write(draft)
            advance(1)
            proof = prove(Side.onnx(original), after, settings, ops=ops, convert=convert_again)
    takes = [row for port in conversion.inputs for row in port.describe()]
    gives = [row for port in conversion.outputs for row in port.describe()]
    return TfliteFile(path, takes, gives, dict(conversion.operators), proof)
