"""The public `view`."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from onnxferry.api.check import check
from onnxferry.checks.sanitize_proto import mended, take_flaws
from onnxferry.debug.tracing import Trace
from onnxferry.debug.view.boxes import Finding
from onnxferry.debug.view.views import View
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.labels import label
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry

logger = logging.getLogger(__name__)

MOST_CHECKED_UNASKED = 2000
_LBANN_SUFFIXES = (".prototext", ".protobin", ".pbtext", ".pbtxt", ".txt")


def view(
    model: ModelSource,
    *,
    ops: OpSource | Iterable[OpSource] = (),
    findings: Iterable[Finding] = (),
    trace: Trace | None = None,
) -> View:
    """Draws a model, with its bodies and functions nested in place. The model need not be valid.

    The result shows itself in Jupyter. `save` writes it as a page or a picture, and `str` gives an indented tree.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model, which is left unchanged; or an LBANN model or run.
        ops: Further custom ops: definitions, or Python files that hold them.
        findings: What `check` found, to be marked on the nodes.
        trace: What `trace` recorded of this model, to step through.

    Raises:
        OnnxferryError: The file is not a model.
    """
    return draw(open_model(model), title_of(model), ops, findings, trace)


def draw(
    model: ir.Model, title: str, ops: OpSource | Iterable[OpSource], findings: Iterable[Finding], trace: Trace | None
) -> View:
    """What the command and the function share. It takes the model over."""
    if trace is not None and not trace.is_of(model):
        raise OnnxferryError(f"{label(model)}: the trace is of another model. Trace this one.")
    return View(model, load_registry(ops), title, list(findings), trace)


def findings_for(
    path: Path, opened: ir.Model, targets: Sequence[str], ops: OpSource | Iterable[OpSource]
) -> Sequence[Finding]:
    """With no targets, those of `check`'s default, where that is quick. A file is checked as it is, unmended."""
    is_file = label(opened) == str(path)
    if targets:
        return check(path if is_file else opened, targets, ops=ops).findings
    if is_file and sum(1 for _ in scopes.nodes(opened)) > MOST_CHECKED_UNASKED:
        logger.info("a model this large is not checked unasked. To mark its faults, add --target ort-cpu.")
        return ()
    return check(path, ops=ops).findings if is_file else ()


def title_of(model: ModelSource) -> str:
    return Path(model).absolute().name if isinstance(model, str | os.PathLike) else "model"


def open_model(
    model: ModelSource,
    weights: Path | None = None,
    reader: Path | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> ir.Model:
    """An LBANN model is converted, with its weights if they can be had."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path is None or not (weights or reader or shapes or is_lbann(path)):
        opened = load_model(model, need_data=False, mend=lambda proto: mended(proto, path))
        take_flaws(opened)
        return opened
    from onnxferry.api.from_lbann import from_lbann

    # Its remarks are about exact results, and about flags of another command.
    with _silenced("onnxferry.lbann", "onnxferry.api.from_lbann"):
        if weights or path.is_dir():
            try:
                return from_lbann(path, weights=weights, reader=reader, inputs=shapes)
            except OnnxferryError:
                if weights:
                    raise
        converted = from_lbann(path, reader=reader, inputs=shapes, no_weights=True)
    logger.info("drawn without its weights. For their statistics, name their folder with --weights.")
    return converted


def is_lbann(path: Path) -> bool:
    return path.suffix in _LBANN_SUFFIXES or os.path.isdir(path)  # noqa: PTH112  Path.is_dir raises for a long name.


@contextmanager
def _silenced(*names: str) -> Iterator[None]:
    levels = {each: each.level for each in map(logging.getLogger, names)}
    for each in levels:
        each.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for each, level in levels.items():
            each.setLevel(level)
