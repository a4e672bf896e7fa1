"""Chooses the opset that the standard and the target leave, and moves the model to it."""

import functools

import onnx
import onnx_ir as ir

from onnxferry.analysis.forms import type_problem
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.schemas import STANDARD_OPS, opset_of, standard_schema
from onnxferry.opsets.raising import raise_opset, upgrade_node
from onnxferry.opsets.upgrades import UpgradeError
from onnxferry.rewrites.context import RewriteContext, name_of
from onnxferry.rewrites.downgrades import OLDEST_REACHED, lower_opset
from onnxferry.rewrites.equivalents import has_equivalent

# Ops that left the standard, each with its last opset. Raising the opset gives them their successors.
_RETIRED = {"Upsample": 9, "Scatter": 10}


@functools.cache
def known_opsets(domain: str) -> range | None:
    """The versions that onnx has of one of the standard's domains."""
    limits = onnx.defs.C.schema_version_map().get(domain)
    return range(limits[0], limits[1] + 1) if limits and any(domain == each for each, _ in STANDARD_OPS) else None


def move_opset(job: RewriteContext) -> None:
    """Moves the model to the nearest opset that serves, keeping each node's meaning."""
    model = job.model
    for domain, version in list(model.opset_imports.items()):
        if (known := known_opsets(domain)) is not None and version > known[-1]:
            job.warnings.append(
                f"onnx does not know opset {version} yet, so the nodes are read as of opset {known[-1]}."
            )
            _restamp(job, domain, known[-1])
        if (
            domain
            and domain in job.target.opsets
            and model.opset_imports[domain] > (newest := job.target.opsets[domain][-1])
        ):
            schemas = [standard_schema(n.op_type, version, domain) for n in scopes.nodes(model) if n.domain == domain]
            if all(schema is None or schema.since_version <= newest for schema in schemas):
                _restamp(job, domain, newest)
    if (current := opset_of(model)) is None:
        return
    _replace_retired(job, current)
    if (best := _best_opset(job, current)) > current:
        raise_opset(model, best)
        job.changes.append(f"opset raised from {current} to {best}")
    elif best < current:
        lower_opset(job, current, best)
        _restamp(job, "", best)


def upgrade_functions(job: RewriteContext) -> None:
    """Raises the function's opset to the model's."""
    opset, taken, raised = opset_of(job.model) or 0, scopes.taken_names(job.model), []
    for function in job.model.functions.values():
        own, nodes = function.opset_imports.get("", opset), [node for node in scopes.nodes(function) if not node.domain]
        if own < opset and not any(
            item.is_ref() for node in nodes if job.is_marked(node) for item in node.attributes.values()
        ):
            _upgrade(nodes, own, opset, taken)
            function.opset_imports[""] = opset
            raised.append(function.name)
    job.note(f"functions raised to opset {opset}", raised)


def _restamp(job: RewriteContext, domain: str, version: int) -> None:
    job.changes.append(
        f"opset{f' of {domain}' * bool(domain)} lowered from {job.model.opset_imports[domain]} to {version}"
    )
    for imports in [job.model.opset_imports, *(function.opset_imports for function in job.model.functions.values())]:
        if domain in imports:
            imports[domain] = min(imports[domain], version)


def _replace_retired(job: RewriteContext, opset: int) -> None:
    nodes = [node for node in scopes.nodes(job.model) if not node.domain and _RETIRED.get(node.op_type, opset) < opset]
    taken = scopes.taken_names(job.model)
    job.note("ops that left the standard replaced by their successors", map(name_of, nodes))
    for node in nodes:
        _upgrade([node], _RETIRED[node.op_type], opset, taken)


def _upgrade(nodes: list[ir.Node], current: int, opset: int, taken: set[str]) -> None:
    for node in nodes:
        try:
            if standard_schema(node.op_type, current) is not None:
                upgrade_node(node, current, opset, taken)
        except UpgradeError as error:
            raise OnnxferryError(f"{name_of(node)} cannot move from opset {current} to {opset}: {error}") from error


def _best_opset(job: RewriteContext, current: int) -> int:
    """Of those at which the fewest kinds of node do not fit, the nearest."""
    known = known_opsets("") or range(0)
    taken = job.target.opsets.get("", known)
    candidates = [version for version in known if version in taken and version >= min(current, OLDEST_REACHED)]

    def misfit(node: ir.Node, opset: int) -> bool:
        if node.op_type in _RETIRED or (opset < current and has_equivalent(node, current)):
            return False
        schema = standard_schema(node.op_type, opset)
        if schema is None or schema.deprecated or not job.target.has_op("", node.op_type, opset):
            return True
        # Another form of the op has other inputs, whose types say nothing here.
        return len(node.inputs) <= schema.max_input and bool(
            type_problem(node, schema) or type_problem(node, schema, outputs=True)
        )

    with job.analysed() as facts:
        nodes = [node for node in facts.opsets if not node.domain and ("", node.op_type) in STANDARD_OPS]
        kinds = {(n.op_type, *(v and str(v.type) for v in [*n.inputs, *n.outputs])): n for n in nodes}.values()
        candidates.sort(key=lambda version: (abs(version - current), version))
        counts = {}
        for version in candidates:
            counts[version] = sum(misfit(node, version) for node in kinds)
            if not counts[version]:
                break
    return min(counts, key=counts.__getitem__, default=current)
