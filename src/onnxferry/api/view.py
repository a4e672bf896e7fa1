"""The public `view`."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxferry.api import trace as tracing
from onnxferry.api.check import check
from onnxferry.checks.findings import Finding
from onnxferry.checks.sanitize_proto import load_sanitized
from onnxferry.debug.trace.command_line import command_line
from onnxferry.debug.trace.result import Trace
from onnxferry.debug.view.views import View, is_page
from onnxferry.debug.watcher import MAX_ITERATIONS
from onnxferry.errors import InputError, OnnxferryError, UnsupportedError, UsageError
from onnxferry.graph import scopes
from onnxferry.graph.labels import label
from onnxferry.io.files import PathLike, check_output
from onnxferry.io.formats import is_lbann
from onnxferry.io.loading import ModelSource
from onnxferry.io.sources import Arrays, files_in
from onnxferry.logs import silenced
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry

logger = logging.getLogger(__name__)

#: A model of more nodes is checked only if a target is named.
MOST_NODES_CHECKED = 2000


def view(
    model: ModelSource,
    *,
    ops: OpSource | Iterable[OpSource] = (),
    findings: Iterable[Finding] | None = None,
    target: str | Iterable[str] = (),
    trace: Trace | bool | None = None,
    inputs: Arrays | None = None,
    runtime: str = "ort",
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    shape: Mapping[str, Sequence[int]] | None = None,
    iteration: Sequence[int | range] = (),
    stop_at_nan: bool = False,
    allow_infinity: bool = False,
    compare: str | None = None,
    compare_model: ModelSource | None = None,
    profile: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    max_iterations: int = MAX_ITERATIONS,
    weights: PathLike | None = None,
    reader: PathLike | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    out: PathLike | None = None,
) -> View:
    """Draws a model, with its bodies and functions nested in place. The model need not be valid.

    The result shows itself in Jupyter. `save` writes it as a page or a picture, and `str` gives an indented tree.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model, which is left unchanged; or an LBANN model or run.
        ops: Further custom ops: definitions, or Python files that hold them.
        findings: What `check` found, to be marked on the nodes. By default an ONNX file is checked for "ort-cpu".
        target: One or more targets to check the model for.
        trace: What `trace` recorded of this model, to step through; or True, to record it now. Each argument from
            `inputs` to `max_iterations` is passed to `trace`, and implies True.
        inputs: As for `trace`.
        runtime: As for `trace`.
        seed: As for `trace`.
        dims: As for `trace`.
        shape: As for `trace`.
        iteration: As for `trace`.
        stop_at_nan: As for `trace`.
        allow_infinity: As for `trace`.
        compare: As for `trace`.
        compare_model: As for `trace`.
        profile: As for `trace`.
        rtol: As for `trace`.
        atol: As for `trace`.
        max_iterations: As for `trace`.
        weights: The weights of an LBANN model, for their statistics.
        reader: Its data reader, which can tell shapes.
        input_shapes: The shape of one sample, for each of its input layers.
        out: An .html or .svg file to write.

    Raises:
        OnnxferryError: The file is not a model.
    """
    settings = _not_default(
        inputs=inputs,
        runtime=runtime,
        seed=seed,
        dims=dims,
        shape=shape,
        iteration=iteration,
        stop_at_nan=stop_at_nan,
        allow_infinity=allow_infinity,
        compare=compare,
        compare_model=compare_model,
        profile=profile,
        rtol=rtol,
        atol=atol,
        max_iterations=max_iterations,
    )
    must_trace = trace is True or bool(settings)
    if must_trace and (isinstance(trace, Trace) or trace is False):
        raise UsageError(f"{next(iter(settings))} is for a new trace, so it cannot be combined with `trace`.")
    if out is not None:
        if not is_page(Path(out)) and must_trace:
            raise UsageError(f"{out}: a picture cannot show a trace. Name an .html file.")
        check_output(Path(out), files_in(model, inputs, compare_model, ops, reader))
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path is not None and (weights or reader or input_shapes or is_lbann(path)):
        if must_trace:
            raise UnsupportedError(f"{path}: to trace an LBANN model, convert it with `onnxferry from-lbann` first.")
        opened, file = _converted(path, weights, reader, input_shapes), None
    else:
        opened, file = load_sanitized(model)[0], path
    # Tracing and checking start from the original, since the model to draw may have been sanitized.
    recorded = tracing.trace(model, ops=ops, **settings) if must_trace else trace if isinstance(trace, Trace) else None
    if recorded is not None and not recorded.is_of(opened):
        raise InputError(f"{label(opened)}: the trace is of another model. Trace this one.")
    marks = list(findings or ())
    if target:
        marks += check(model if path == file else opened, target, ops=ops, run=False).findings
    elif findings is None and file is not None:
        marks += _default_findings(file, opened, ops)
    title = path.absolute().name if path else "model"
    arguments = command_line(model, None, ops, None) if path == file else ()
    named = files_in(model, inputs, compare_model, ops, reader, weights)
    drawn = View(opened, load_registry(ops), title, marks, recorded, arguments, named)
    if out is not None:
        drawn.save(out)
    return drawn


def _not_default(**given: Any) -> dict[str, Any]:
    defaults = view.__kwdefaults__ or {}
    return {
        name: value
        for name, value in given.items()
        if type(value) is not type(defaults[name]) or value != defaults[name]
    }


def _default_findings(file: Path, model: ir.Model, ops: OpSource | Iterable[OpSource]) -> list[Finding]:
    """Nobody asked for them, so they must neither delay the drawing much nor prevent it."""
    if sum(1 for _ in scopes.nodes(model)) > MOST_NODES_CHECKED:
        logger.info("a model this large is not checked by default. To mark its faults, add --target ort-cpu.")
        return []
    try:
        return check(file, ops=ops, run=False).findings
    except OnnxferryError as error:
        logger.warning(f"its faults are not marked, since it cannot be checked: {error}")
        return []


def _converted(
    path: Path, weights: PathLike | None, reader: PathLike | None, shapes: Mapping[str, Sequence[int]] | None
) -> ir.Model:
    """An LBANN model as ONNX, with its weights if they can be had."""
    from onnxferry.api.from_lbann import convert_to_draw

    # Its warnings are about exact results, and about flags of another command.
    with silenced("onnxferry.lbann"):
        if weights or path.is_dir():
            try:
                return convert_to_draw(path, weights=weights, reader=reader, inputs=shapes)
            except OnnxferryError:
                if weights:
                    raise
        converted = convert_to_draw(path, reader=reader, inputs=shapes, no_weights=True)
    logger.info("drawn without its weights. For their statistics, name their folder with --weights.")
    return converted
