"""Rewrites a model's nodes for an older opset, only where they keep their meaning there.

A change of inputs, attributes or types shows in the schemas. A change of meaning shows only in the standard's prose,
so those are listed here, and a version whose prose has not been read is never crossed.
"""

from collections import defaultdict
from collections.abc import Callable

import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis.forms import type_problem
from onnxferry.analysis.result import Analysis, dims
from onnxferry.errors import OnnxferryError, listed
from onnxferry.graph import scopes
from onnxferry.graph.labels import label
from onnxferry.graph.paths import Paths
from onnxferry.graph.schemas import standard_schema
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.equivalents import Replacer
from onnxferry.rewrites.formulas import tanh_gelu

#: `_CHANGES` covers the versions after the first of these, up to the second.
OLDEST_REACHED, _NEWEST_READ = 21, 29
# An op's function may use ops that are functions themselves.
_DEEPEST = 8
_FNUZ = (ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2FNUZ)


def _shifts_too_far(node: ir.Node, facts: Analysis) -> bool:
    shifts, dtype = facts.array(node.inputs[1]), node.outputs[0].dtype
    return shifts is None or dtype is None or bool((shifts >= dtype.bitwidth).any())


def _always(node: ir.Node, facts: Analysis) -> bool:
    return True


#: For an op and a version: whether the node uses what changed then.
_CHANGES: dict[tuple[str, int], Callable[[ir.Node, Analysis], object]] = {
    ("AveragePool", 22): lambda node, _: node.attributes.get_int("ceil_mode", 0),
    ("MaxPool", 22): lambda node, _: node.attributes.get_int("ceil_mode", 0),
    ("Attention", 24): _always,
    ("Cast", 24): lambda node, _: node.outputs[0].dtype in _FNUZ,
    ("CastLike", 24): lambda node, _: node.outputs[0].dtype in _FNUZ,
    ("BitShift", 28): _shifts_too_far,
    ("Mod", 28): lambda node, _: (
        not node.attributes.get_int("fmod", 0) and not (node.outputs[0].dtype or ir.DataType.FLOAT).is_integer()
    ),
    ("Gemm", 29): lambda node, _: (
        len(dims(node.inputs[0]) or ()) != 2 or (any(node.inputs[2:]) and not node.attributes.get_float("beta", 1.0))
    ),
    ("HammingWindow", 29): _always,
    ("LinearAttention", 29): _always,
    ("MeanVarianceNormalization", 29): _always,
    ("ScatterElements", 29): lambda node, _: node.attributes.get_string("reduction") == "mean",
    ("ScatterND", 29): lambda node, _: node.attributes.get_string("reduction") == "mean",
}


def lower_opset(job: RewriteContext, current: int, opset: int) -> None:
    """Leaves the imports to the caller. A node that has no equal in the older opset is expanded, or refused."""

    def changed(node: ir.Node) -> bool:
        schema = None if node.domain else standard_schema(node.op_type, current)
        return schema is not None and schema.since_version > opset

    job.inline(changed)
    replacer = Replacer(job)
    for depth in range(_DEEPEST + 1):
        with job.analysed() as facts:
            nodes = [node for node in scopes.nodes(job.model.graph) if changed(node)]
            obstacles = {node: cause for node in nodes if (cause := _obstacle(node, facts, current, opset))}
            # Its function is a way round a missing kernel too, and older opsets may not have that function.
            wanted = [node for node in nodes if node in obstacles or not job.target.takes(node, opset)]
            if depth == _DEEPEST or not [node for node in wanted if replacer.replace(node, current)]:
                break
    if obstacles:
        paths, groups = Paths(job.model), defaultdict(list)
        for node, cause in obstacles.items():
            groups[node.op_type, cause].append(paths.of(node))
        lines = [f"  {op_type} (at {listed(places, 3)}): {cause}" for (op_type, cause), places in groups.items()]
        head = f"{label(job.model)}: {job.target.title} needs opset {opset}, but the model cannot leave {current}:"
        raise OnnxferryError("\n".join([head, *lines]))
    if job.target.has_rough_gelu and current not in job.target.opsets[""]:
        _spell_out_gelu(job, replacer)
    replacer.report()
    for node in nodes:
        old = standard_schema(node.op_type, opset)
        assert old is not None
        for name in set(node.attributes) - set(old.attributes):
            del node.attributes[name]
        node.resize_inputs(min(len(node.inputs), old.max_input))
        node.version = None


def _spell_out_gelu(job: RewriteContext, replacer: Replacer) -> None:
    """The model has never run on this target, so nobody has accepted that kernel's error, and we do not bring it in."""
    nodes = [node for node in scopes.nodes(job.model.graph) if node.op_identifier()[:2] == ("", "Gelu")]
    if nodes := [node for node in nodes if node.attributes.get_string("approximate") == "tanh"]:
        with job.analysed():
            for node in nodes:
                replacer.apply(node, tanh_gelu)


def _obstacle(node: ir.Node, facts: Analysis, current: int, opset: int) -> str | None:
    new, old = standard_schema(node.op_type, current), standard_schema(node.op_type, opset)
    if new is None or old is None:
        return f"the op is not in opset {opset}, and has no equal there."
    if new.since_version > _NEWEST_READ:
        return f"the op changed in opset {new.since_version}, which is newer than this version of onnxferry."
    for version in range(opset + 1, current + 1):
        if (uses_change := _CHANGES.get((node.op_type, version))) and uses_change(node, facts):
            return f"its meaning for this node changed in opset {version}."
    if any(node.inputs[old.max_input :]) or len(node.outputs) > old.max_output:
        return f"it has inputs or outputs that opset {opset} lacks."
    for name, declared in new.attributes.items():
        default, given = _default(declared), node.attributes.get(name)
        if name not in old.attributes and given is not None and given.value != default:
            return f"opset {opset} lacks its attribute {name}."
        if name in old.attributes and given is None and default != _default(old.attributes[name]):
            return f"its attribute {name} has another default in opset {opset}."
    problem = type_problem(node, old) or type_problem(node, old, outputs=True)
    return problem and problem.message.replace("this opset", f"opset {opset}")


def _default(attribute: OpSchema.Attribute) -> object:
    return ir.serde.deserialize_attribute(attribute.default_value).value if attribute.default_value.type else None
