"""Moves a model to the opset that the user has chosen, or else to one that the standard and the target leave."""

import onnx_ir as ir

from onnxferry.analysis.forms import type_problem
from onnxferry.graph import scopes
from onnxferry.graph.origins import origin_path
from onnxferry.graph.schemas import STANDARD_OPS, known_opsets, opset_of, since_version, standard_schema
from onnxferry.opsets import moving
from onnxferry.opsets.table import RETIRED
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.equivalents import Replacer, has_equivalent
from onnxferry.rewrites.versions import lower_ir_version

# Unless the user asks for it, an op that the target lacks is no reason to go further down.
_OLDEST_SOUGHT = 21
# An op's function may use ops that are functions themselves.
_DEEPEST_FUNCTION = 8


def move_opset(context: RewriteContext) -> bool:
    """Moves the model to the nearest opset that serves, keeping each node's meaning."""
    model, modified = context.model, False
    for domain in list(model.opset_imports):
        moving.require_known_opset(model, domain)
        if domain and domain in context.target.opsets:
            modified |= _lower_import(context, domain, context.target.opsets[domain][-1])
    if (current := opset_of(model)) is None:
        return modified
    modified |= _replace_retired(context, current)
    opset = context.opset or _best_opset(context, current)
    if opset < current:
        _replace_obstacles(context, current, opset)
    if opset != current:
        context.move_nodes(opset)
        context.changes.append(f"opset {'raised' if opset > current else 'lowered'} from {current} to {opset}")
    if context.opset is not None and opset < current:
        lower_ir_version(context)
    return modified or opset != current


def upgrade_functions(context: RewriteContext) -> bool:
    """Raises the function's opset to the model's."""
    opset = opset_of(context.model) or 0
    older = [
        function.name for function in context.model.functions.values() if function.opset_imports.get("", opset) < opset
    ]
    if older:
        context.move_nodes(opset)
    return context.note(f"functions raised to opset {opset}", older)


def _lower_import(context: RewriteContext, domain: str, newest: int) -> bool:
    """The nodes of other domains are never rewritten, so this is done only if none of their ops has changed since."""
    model, version = context.model, context.model.opset_imports[domain]
    op_types = (node.op_type for node in scopes.nodes(model) if node.domain == domain)
    if version <= newest or any((since_version(op_type, version, domain) or 0) > newest for op_type in op_types):
        return False
    for imports in [model.opset_imports, *(function.opset_imports for function in model.functions.values())]:
        if domain in imports:
            imports[domain] = min(imports[domain], newest)
    context.changes.append(f"opset of {domain} lowered from {version} to {newest}")
    return True


def _replace_retired(context: RewriteContext, opset: int) -> bool:
    nodes = [
        node for node in scopes.nodes(context.model) if not node.domain and RETIRED.get(node.op_type, opset) < opset
    ]
    modified = context.note("ops that left the standard replaced by their successors", map(origin_path, nodes))
    for node in nodes:
        node.version = RETIRED[node.op_type]
    if nodes:
        context.move_nodes(opset)
    return modified


def _replace_obstacles(context: RewriteContext, current: int, opset: int) -> None:
    """Writes the nodes that have no equal in the older opset in other ops, as far as that goes."""

    def has_changed(node: ir.Node) -> bool:
        return not node.domain and (since_version(node.op_type, current) or 0) > opset

    context.inline(has_changed)
    for _ in range(_DEEPEST_FUNCTION):
        replacer = Replacer(context)
        stuck = {item.place for item in moving.obstacles(context.model, opset, context.infer)}
        with context.analysed():
            for node in [node for node in scopes.nodes(context.model.graph) if has_changed(node)]:
                # Its function is a way round a missing kernel too, and older opsets may not have that function.
                if node in stuck or not context.target.takes(node, opset):
                    replacer.replace(node, current)
        if not replacer.finish():
            return


def _best_opset(context: RewriteContext, current: int) -> int:
    """Of those at which the fewest kinds of node do not fit, the nearest."""
    known = known_opsets("") or range(0)
    taken = context.target.opsets.get("", known)
    candidates = [version for version in known if version in taken and version >= min(current, _OLDEST_SOUGHT)]

    def misfit(node: ir.Node, opset: int) -> bool:
        if node.op_type in RETIRED or (opset < current and has_equivalent(node, current)):
            return False
        schema = standard_schema(node.op_type, opset)
        if schema is None or schema.deprecated or not context.target.has_op("", node.op_type, opset):
            return True
        # Another form of the op has other inputs, whose types say nothing here.
        return len(node.inputs) <= schema.max_input and bool(
            type_problem(node, schema) or type_problem(node, schema, outputs=True)
        )

    with context.analysed() as analysis:
        nodes = [node for node in analysis.opsets if not node.domain and ("", node.op_type) in STANDARD_OPS]
        kinds = {(n.op_type, *(v and str(v.type) for v in [*n.inputs, *n.outputs])): n for n in nodes}.values()
        candidates.sort(key=lambda version: (abs(version - current), version))
        counts = {}
        for version in candidates:
            counts[version] = sum(misfit(node, version) for node in kinds)
            if not counts[version]:
                break
    return min(counts, key=counts.__getitem__, default=current)
