"""Sets the IR version and the imports."""

import onnx
import onnx_ir as ir

from onnxferry.analysis.types import innermost, type_name
from onnxferry.errors import UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.editing import drop_imports
from onnxferry.graph.labels import label
from onnxferry.graph.schemas import STANDARD_OPS, least_ir_version, versions_of
from onnxferry.ops.local_functions import WITH_FUNCTIONS, WITH_OVERLOADS
from onnxferry.opsets.moving import raise_ir_version
from onnxferry.rewrites.context import RewriteContext

# The last element type that each IR version added. Types are numbered in the order in which they came.
_LAST_TYPES = {3: 15, 4: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26}


def oldest_ir_version(model: ir.Model) -> int:
    """Opsets came with version 3, and initializers that are not inputs with 4."""
    if model.ir_version >= 4:
        return 4
    weights = (value for graph in scopes.graphs(model) for value in graph.initializers.values())
    return 4 if any(not value.is_graph_input() for value in weights) else 3 if model.opset_imports else 1


def lower_ir_version(model: ir.Model) -> None:
    """To the oldest that its opsets, functions and types allow, since a runtime that needs an old opset is old."""
    needed = [least_ir_version(model.opset_imports), oldest_ir_version(model)]
    needed += [WITH_OVERLOADS if function.overload else WITH_FUNCTIONS for function in model.functions.values()]
    needed += map(_version_for_type, scopes.values(model))
    model.ir_version = min(model.ir_version, max(needed))


def _version_for_type(value: ir.Value) -> int:
    number = kind.dtype if isinstance(kind := innermost(value.type), ir.TensorType) else 0
    return next((version for version, last in _LAST_TYPES.items() if number <= last), onnx.IR_VERSION)


def set_ir_version(context: RewriteContext) -> bool:
    """Sets the IR version, unless the model has a type that it lacks."""
    model, before = context.model, context.model.ir_version
    newest = min(onnx.IR_VERSION, context.target.ir_versions[-1])
    if before > newest:
        for value in scopes.values(model) if newest < onnx.IR_VERSION else ():
            if _version_for_type(value) > newest:
                cause = f"{value.name!r} is of type {type_name(value.dtype)}, which IR version {newest} lacks"
                raise UnsupportedError(f"{label(model)}: {cause}.")
        model.ir_version = newest
    elif before < 1:
        model.ir_version = min(newest, max(4, least_ir_version(model.opset_imports)))
    else:
        raise_ir_version(model, oldest_ir_version(model))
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
    model, added = context.model, []
    for owner in [model.graph, *(function.graph for function in model.functions.values())]:
        nodes = list(scopes.nodes(owner))
        for domain in dict.fromkeys(node.domain for node in nodes if node.domain not in owner.opset_imports):
            version = model.opset_imports.get(domain) or _only_version(
                context, domain, [n for n in nodes if n.domain == domain]
            )
            if version is not None:
                owner.opset_imports[domain] = version
                added.append(f"{domain or 'the standard'} {version}")
    return context.note("imported", dict.fromkeys(added))


def _only_version(context: RewriteContext, domain: str, nodes: list[ir.Node]) -> int | None:
    """The oldest version that has all the ops. None if one of them has had several meanings."""
    meanings = []
    for node in nodes:
        if (domain, node.op_type) in STANDARD_OPS:
            meanings.append(set(versions_of(node.op_type, domain)))
        else:
            meanings.append({op.version for op in context.registry if (domain, node.op_type) in op.names} or {1})
    return max(min(versions) for versions in meanings) if domain and all(len(v) == 1 for v in meanings) else None
