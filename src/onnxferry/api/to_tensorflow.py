"""The public `to_tensorflow`."""

import gc
import logging
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnxferry import progress
from onnxferry.api.arguments import names_in
from onnxferry.errors import MismatchError, listed
from onnxferry.graph.copying import copy_model
from onnxferry.graph.diagnostics import format_diagnostics
from onnxferry.graph.editing import drop_defaults
from onnxferry.graph.labels import label
from onnxferry.io.files import PathLike, check_output_folder, replacing_folder
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.saving import sources_of
from onnxferry.io.sources import Arrays
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.inputs import given_inputs
from onnxferry.proof.prove import prove
from onnxferry.proof.result import Proof
from onnxferry.proof.settings import Settings
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Side, op_sources

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedModel:
    """What `to_tensorflow` wrote."""

    folder: Path
    #: For each tensor of the signature: its key, its type and shape, and a note of its ONNX name if that differs.
    inputs: list[tuple[str, str, str]]
    outputs: list[tuple[str, str, str]]
    proof: Proof
    #: The ONNX names of the inputs with defaults, which only the signature `all_inputs` takes.
    optional_inputs: Sequence[str] = ()


def to_tensorflow(
    model: ModelSource,
    folder: PathLike,
    *,
    device: str = "cpu",
    ops: OpSource | Iterable[OpSource] = (),
    casts: bool = True,
    channels_last: str | Iterable[str] = (),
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
) -> SavedModel:
    """Writes a model as a SavedModel of native TensorFlow ops, and compares that with the model.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        folder: The folder to write. One that exists must be empty, or an earlier output.
        device: "cpu" for channels-last inside, or "gpu" for channels-first.
        ops: Further custom ops: definitions, or Python files that hold them.
        casts: Allow a type for which TensorFlow has no kernel to be computed in a wider one.
        channels_last: The inputs and outputs whose channels come last in the signature, as in NHWC.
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
    moved = names_in(channels_last)
    sources = settings.check_outputs(folder, [model, *ops])
    # TensorFlow Serving wants a folder for the model, and in it a numbered one for each version.
    missing = [parent for parent in path.parents if not os.path.lexists(parent)] if path.name.isdecimal() else []
    check_output_folder(place := missing[-1] if missing else path, lambda _: True, sources)
    original, registry = load_model(model), load_registry(ops)

    from onnxferry.tensorflow.conversion import TfConversion, convert
    from onnxferry.tensorflow.saving import (
        FULL_SIGNATURE,
        is_earlier_output,
        is_pattern,
        sees_gpu,
        write_saved_model,
    )
    from onnxferry.tensorflow.sessions import saved_side
    from onnxferry.tensorflow.signature import SIGNATURE

    check_output_folder(place, is_earlier_output, sources_of(original))
    if compare:
        isolation.start_early()
    lacks_gpu = compare and device == "gpu" and not sees_gpu()

    def convert_again(part: ir.Model, scratch: Path) -> Side:
        converted = convert(part, registry, "cpu" if lacks_gpu else device)
        write_saved_model(converted, scratch)
        return saved_side(converted, scratch)

    def write(conversion: TfConversion, draft: Path) -> None:
        write_saved_model(conversion, draft)
        # The comparison loads the weights again.
        for each in filter(None, (conversion, conversion.with_defaults)):
            each.function, each.variables = None, []
        gc.collect()

    def compared(before: ir.Model, after: TfConversion, signature: str, settings: Settings) -> Proof:
        side = saved_side(after, draft, before if lacks_gpu else None, signature)
        return prove(Side.onnx(before), side, settings, ops=ops, convert=convert_again)

    with progress.task(f"Converting {label(original)}", 3) as advance:
        conversion = convert(original, registry, device, casts=casts, channels_last=moved, optional=True)
        defaults, doubt = conversion.defaults, "the model converts only with that."
        advance(1)
        with replacing_folder(place, is_earlier_output) as outer:
            write(conversion, draft := outer / path.relative_to(place))
            advance(1)
            if compare and conversion.with_defaults is not None:
                given = [given_inputs(original, each, shape) for each in settings.input_sets]
                is_overridden = any(not defaults.keys().isdisjoint(each) for each in given)
                filled: list[Arrays] = [{**defaults, **each} for each in given]
                full = replace(settings, inputs=filled, require_proof=True, proof_json=None)
                # The proof makes up values only for the inputs that must be given.
                drop_defaults((required := copy_model(original)).graph, defaults)
                try:
                    compared(required, conversion.with_defaults, FULL_SIGNATURE, full)
                except MismatchError as error:
                    if is_overridden:
                        raise
                    doubt = f"with other values, {error.result}"
                    shutil.rmtree(draft / "variables")
                    write(conversion := convert(original, registry, device, channels_last=moved), draft)
                if is_overridden:
                    others = [{name: each[name] for name in each.keys() - defaults.keys()} for each in given]
                    settings = replace(settings, inputs=others, expect=None)
            proof = compared(original, conversion, SIGNATURE, settings)
    for line in format_diagnostics(conversion.casts, most_paths=8):
        logger.warning(line)
    if unfit := [f"{p.name} ({p.dtype.name})" for p in (*conversion.inputs, *conversion.outputs) if not p.fits_json]:
        logger.warning(f"TensorFlow Serving's REST interface cannot carry {listed(unfit)}. Use gRPC.")
    if defaults and conversion.with_defaults is None:
        logger.warning(f"the default of {listed(defaults)} is fixed, and there is no {FULL_SIGNATURE}: {doubt}")
    if is_pattern(path):
        logger.warning(f"TensorFlow cannot load a model whose path holds [ or \\. Rename or move {path} first.")
    takes = [row for port in conversion.inputs for row in port.describe()]
    gives = [row for port in conversion.outputs for row in port.describe()]
    return SavedModel(path, takes, gives, proof, list(defaults) if conversion.with_defaults else [])
