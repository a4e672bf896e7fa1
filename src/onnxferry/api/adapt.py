"""The public `adapt`: check, rewrite what was found, check again, and compare."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx
import onnx_ir as ir

from onnxferry.api.converted import ConvertedModel, write
from onnxferry.api.targets import target_named
from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.repair import reach_target
from onnxferry.checks.trial import TrialSettings
from onnxferry.data import flatten
from onnxferry.errors import UsageError, check_choice
from onnxferry.graph import nchwc, scopes
from onnxferry.graph.origins import forget_origins, track_origins, tracked_copy
from onnxferry.io.files import PathLike, check_output
from onnxferry.io.loading import ModelSource, lost_on_loading
from onnxferry.io.sources import Arrays
from onnxferry.io.values import read_values
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.opsets.table import OLDEST_REACHED
from onnxferry.proof.prove import prove, skipped
from onnxferry.proof.settings import Settings
from onnxferry.proof.trial import Terms
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.fixed_inputs import fix_inputs
from onnxferry.rewrites.half import convert_to_float16
from onnxferry.rewrites.operand_types import cast_outputs
from onnxferry.rewrites.pins import sort_pins, split_sequences
from onnxferry.rewrites.repairs import drop_placements
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Side, Values, op_sources

logger = logging.getLogger(__name__)


def adapt(
    model: ModelSource,
    target: str,
    *,
    out: PathLike | None = None,
    ops: OpSource | Iterable[OpSource] = (),
    as_functions: bool = False,
    nchwc_block: int | None = None,
    opset: int | None = None,
    precision: Literal["float16"] | None = None,
    allow_lossy: bool = False,
    pin: Mapping[str, int] | None = None,
    set: Mapping[str, Any] | None = None,
    fold_defaults: bool = False,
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
    """Rewrites a model as far as it must for the standard and the target to take it, and compares the two.

    The changes and the verdict are logged as information. Lost precision and an incomplete proof are warnings.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        target: "onnx", "ort-cpu", "ort-cuda", "tensorrt", "tensorrt-rtx", "tensorflow", "tflite", "torch" or "lbann".
        out: The file to write. Without it, write the result with `save`.
        ops: Further custom ops: definitions, or Python files that hold them.
        as_functions: Keep custom ops, and put their definitions into the model as functions.
        nchwc_block: 8 or 16: the block size of the machine that saved NCHWc ops, if the file does not tell it.
        opset: The opset of the result, from 11 on. By default the nearest that serves.
        precision: "float16", but for the nodes that are measured to need float32. It implies `allow_lossy`.
        allow_lossy: Compute a node in a narrower type if the target has no exact form of it, and do not refuse.
        pin: Sizes to fix in the result: those of named dimensions, and the lengths of sequence inputs.
        set: Inputs that become constants: arrays, numbers, lists, or as text their JSON or the name of a file.
        fold_defaults: Make a constant of every input that has an initializer.
        compare: Run the model before and after, and compare the results. Without it, the model is never run.
        inputs: For that, the inputs by name or an .npz file, or a list of those. By default they are made up.
        expect: The right outputs for each set of inputs.
        shape: The whole shapes of inputs, which are fixed in the result.
        dims: The sizes of named dimensions, for inputs that are made up.
        seed: For inputs that are made up.
        rtol: The relative tolerance for floats. By default 1e-4. With `precision`, also the error that may remain.
        atol: The absolute tolerance. By default it is measured from the model.
        require_proof: Refuse unless all of the results could be compared.
        proof_json: A file for the `Proof`, which is written whatever its verdict.
        timeout: The seconds that a runtime may take to load a model, or to run it once.

    Raises:
        UnsupportedError: The target cannot be reached. The message says what remains.
        MismatchError: The results differ.
    """
    settings = Settings(compare, inputs, expect, shape, dims, seed, rtol, atol, require_proof, proof_json, timeout)
    if opset is not None and opset not in range(OLDEST_REACHED, (newest := onnx.defs.onnx_opset_version()) + 1):
        raise UsageError(f"the opset must be a whole number from {OLDEST_REACHED} to {newest}, not {opset!r}.")
    check_choice("precision", precision, (None, "float16"))
    if precision and as_functions:
        raise UsageError("--precision gives each node its own type, which the functions of --as-functions cannot have.")
    ops, values = op_sources(ops), set or {}
    sources = settings.check_outputs(
        out, [model, *ops, *(v for v in values.values() if isinstance(v, str | os.PathLike))]
    )
    if out is not None:
        check_output(Path(out), sources)
    if compare:
        isolation.start_early()
    chosen, registry = target_named(target), load_registry(ops)
    if opset is not None and opset not in (taken := chosen.opsets.get("", [opset])):
        raise UsageError(f"{chosen.title} takes opsets {taken[0]} to {taken[-1]}, not {opset}.")
    checked = CheckedModel.read(model, lambda: registry)
    context = RewriteContext(checked.model, registry, chosen, as_functions, opset, allow_lossy or bool(precision))
    context.warnings += lost_on_loading(context.model)
    drop_placements(context, model if isinstance(model, ir.Model) else context.model)
    sizes, lengths = sort_pins(context.model, pin or {})
    if nchwc_block is not None:
        nchwc.note_block_size(scopes.nodes(context.model), nchwc_block)
    # The original gets the same signature, so that the two are compared on the inputs that the result takes.
    settings = fix_inputs(context, settings, sizes, values, fold_defaults)
    originals = [tracked_copy(context.model)] if compare else []
    track_origins(context.model)
    measured_on = settings
    if lengths and (precision or compare):
        given = [_split_sequences(list(lengths), read_values(each, context.model)) for each in settings.input_sets]
        measured_on = dataclasses.replace(settings, inputs=given, dims=None)
    split_sequences(context, lengths)
    split_inputs = functools.partial(_split_sequences, list(lengths)) if lengths else None
    with isolation.time_limit(timeout):
        if context.changes:
            checked = CheckedModel(context.model, checked.registry, checked.load_faults)
        trial = TrialSettings.of(context.model, measured_on) if compare and chosen.can_run else None
        reach_target(context, checked, trial, originals)
        if precision:
            convert_to_float16(context, Terms(measured_on, ops, ir.DataType.FLOAT16))
            reach_target(context, CheckedModel(context.model, checked.registry), trial, originals)
    accepted = f"It is valid ONNX, and {chosen.name} takes it ({chosen.basis})."
    for line in [*context.changes, accepted]:
        logger.info(line, extra={"in_result": True})
    for warning in dict.fromkeys(context.warnings):
        logger.warning(warning)
    if compare and (context.changes or settings.input_sets or require_proof):
        after = Side.onnx(context.model, only_ort=chosen.name == "ort-cpu", own_inputs=split_inputs)
        if context.has_corrected_casts:
            cast_outputs(originals[0])
        if not settings.input_sets:
            # At other sizes the original fails, or mixes up its axes.
            settings = dataclasses.replace(settings, dims={**(settings.dims or {}), **context.traced_sizes})
        proof = prove(
            Side.onnx(*originals), after, settings.with_sizes(lengths), ops=ops, narrowed_to=context.narrowed_to
        )
    else:
        proof = skipped(settings)
    forget_origins(context.model)
    return write(ConvertedModel(context.model, context.changes, proof, accepted), out, sources)


def _split_sequences(names: Sequence[str], feeds: Values) -> Values:
    """A sequence input whose length was pinned has become tensors, named as in an .npz file."""
    kept = {name: data for name, data in feeds.items() if name not in names}
    return kept | flatten({name: feeds[name] for name in names if feeds.get(name)})
