"""The public `to_torch`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxferry import progress
from onnxferry.graph.labels import label
from onnxferry.io.files import PathLike, check_output_folder, replacing_folder
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.saving import sources_of
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.prove import prove
from onnxferry.proof.result import Proof
from onnxferry.proof.settings import Arrays, Settings
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Side, op_sources
from onnxferry.torch.folder import convert, is_earlier_output, require_torch, write_folder
from onnxferry.torch.sessions import written_side


@dataclass(frozen=True)
class TorchFolder:
    """What `to_torch` wrote."""

    folder: Path
    #: In the order of `forward`: each ONNX name, with its type and shape.
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]
    proof: Proof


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
) -> TorchFolder:
    """Writes a model as PyTorch source and weights, and compares what was written with the model.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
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

    Raises:
        OnnxferryError: Nothing was written. The message lists all that cannot be converted, or what differs.
    """
    settings = Settings(compare, inputs, expect, shape, dims, seed, rtol, atol, require_proof, proof_json, timeout)
    path, ops = Path(folder), op_sources(ops)
    check_output_folder(path, is_earlier_output, settings.check_outputs(folder, [model, *ops]))
    require_torch()
    original, registry = load_model(model), load_registry(ops)
    check_output_folder(path, is_earlier_output, sources_of(original))

    def convert_again(part: ir.Model, scratch: Path) -> Side:
        converted = convert(part, registry)
        write_folder(converted, scratch)
        return written_side(converted, scratch)

    with progress.task(f"Converting {label(original)}", 3) as advance:
        conversion = convert(original, registry)
        advance(1)
        with replacing_folder(path, is_earlier_output) as draft:
            write_folder(conversion, draft)
            advance(1)
            after = written_side(conversion, draft)
            proof = prove(Side.onnx(original), after, settings, ops=ops, convert=convert_again)
    return TorchFolder(path, conversion.inputs, conversion.outputs, proof)
