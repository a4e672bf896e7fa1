"""Sets the IR version and the imports."""

import onnx

from onnxferry.analysis.types import type_name
from onnxferry.errors import UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.editing import drop_imports
from onnxferry.graph.ir_versions import needed_ir_version, version_for_form, version_for_type
from onnxferry.graph.labels import label
from onnxferry.ops.imports import add_implied_imports
from onnxferry.opsets.moving import raise_ir_version
from onnxferry.rewrites.context import RewriteContext


def lower_ir_version(context: RewriteContext) -> None:
    """As far as it goes, since a runtime that needs an old opset is old."""
    model = context.model
    if (needed := needed_ir_version(model)) < model.ir_version:
        context.changes.append(f"IR version lowered from {model.ir_version} to {needed}")
        model.ir_version = needed


def set_ir_version(context: RewriteContext) -> bool:
    """Sets the IR version, unless the model has a type that it lacks."""
    model, before = context.model, context.model.ir_version
    newest = min(onnx.IR_VERSION, context.target.ir_versions[-1])
    if before > newest:
        for value in scopes.values(model) if newest < onnx.IR_VERSION else ():
            if version_for_type(value) > newest:
                cause = f"{value.name!r} is of type {type_name(value.dtype)}, which IR version {newest} lacks"
                raise UnsupportedError(f"{label(model)}: {cause}.")
        model.ir_version = newest
    elif before < 1:
        model.ir_version = min(newest, max(4, needed_ir_version(model)))
    else:
        raise_ir_version(model, version_for_form(model))
    if model.ir_version != before:
        context.changes.append(
            f"IR version {'lowered' if before > newest else 'raised'} from {before} to {model.ir_version}"
        )
    return model.ir_version != before


def drop_unused_imports(context: RewriteContext) -> bool:
    """Drops the imports that no node uses."""
    return context.note("unused imports dropped", drop_imports(context.model, context.model.opset_imports))


def import_domains(context: RewriteContext) -> bool:
    """Imports the domain."""
    found = add_implied_imports(context.model, context.registry)
    return context.note("imported", dict.fromkeys(f"{name or 'the standard'} {at}" for name, at in found if at))
