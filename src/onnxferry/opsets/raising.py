"""Moves a model to a newer opset, in place, at every depth and in functions.

onnx's version converter needs the weights in one protobuf message and loses a model's functions, so each change of
an op's meaning or signature is undone by a rule in `upgrades`. A node that no rule makes valid is refused.
"""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from onnxferry.analysis.onnx_inference import infer_shapes, shapes_restored
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.diagnostics import Diagnostic, format_refusal
from onnxferry.graph.functions import inline_functions
from onnxferry.graph.origins import inherit_origin, mark_rewritten
from onnxferry.graph.paths import Paths
from onnxferry.graph.schemas import opset_of, standard_schema
from onnxferry.opsets.upgrades import NEED_TYPES, RULES, Upgrade, UpgradeError

# Before this IR version each initializer had to be an input too.
_FREE_INITIALIZERS = 4
#: Writes types and shapes onto a model.
Infer = Callable[[ir.Model], None]


def raise_opset(
    model: ir.Model, opset: int, refused: list[Diagnostic] | None = None, infer: Infer = infer_shapes
) -> bool:
    """Brings the model to at least this opset, and to the IR version that goes with it. Returns whether it moved.

    Given `refused`, a node that cannot move is noted there with the reason, and left invalid.
    """
    if opset > onnx.defs.onnx_opset_version():
        raise OnnxferryError(f"the installed onnx knows opsets up to {onnx.defs.onnx_opset_version()}, not {opset}.")
    current = opset_of(model)
    if current is not None and current >= opset:
        return False
    if current is not None:
        _upgrade_nodes(model, current, opset, refused, infer)
    model.opset_imports[""] = opset
    for function in model.functions.values():
        if function.opset_imports.get("", opset) < opset:
            function.opset_imports[""] = opset
    raise_ir_version(model, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], True))
    return True


def raise_ir_version(model: ir.Model, version: int) -> None:
    if model.ir_version < _FREE_INITIALIZERS <= version:
        # Left among the inputs, the weights would stop being constants.
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, version)


def _upgrade_nodes(model: ir.Model, current: int, opset: int, refused: list[Diagnostic] | None, infer: Infer) -> None:
    def changes(node: ir.Node) -> bool:
        return not node.domain and any(current < version <= opset for version in RULES.get(node.op_type, ()))

    def needs_caller(node: ir.Node) -> bool:
        return changes(node) and (node.op_type in NEED_TYPES or any(a.is_ref() for a in node.attributes.values()))

    inline_functions(model, needs_caller)
    with shapes_restored(model):
        if any(node.op_type in NEED_TYPES and changes(node) for node in scopes.nodes(model)):
            infer(model)
        taken, faults = scopes.taken_names(model), []
        for node in list(scopes.nodes(model)):
            if not node.domain and standard_schema(node.op_type, current) is not None:
                try:
                    upgrade_node(node, current, opset, taken)
                except UpgradeError as error:
                    faults.append(Diagnostic(node, f"it cannot be upgraded from opset {current}: {error}"))
    if refused is not None:
        refused += faults
    elif faults:
        raise OnnxferryError(format_refusal(f"the model cannot move to opset {opset}:", faults, Paths(model)))


def upgrade_node(node: ir.Node, current: int, opset: int, taken: set[str]) -> None:
    """Rewrites a node that is written for one opset for a newer one. Raises UpgradeError if it has no equal there."""
    old = standard_schema(node.op_type, current)
    known = set(old.attributes if old else ())
    node.version = None
    for version in range(current + 1, opset + 1):
        if rule := RULES.get(node.op_type, {}).get(version):
            rule(Upgrade(node, b := Builder(taken), opset))
            mark_rewritten(node)
            inherit_origin(b.nodes, node)
        if version == 6:
            node.attributes.pop("consumed_inputs", None)
    new = standard_schema(node.op_type, opset)
    if new is None or (new.deprecated and not (old and old.deprecated)):
        raise UpgradeError("the op is gone from that opset.")
    if new is not old and (gone := sorted(known & set(node.attributes) - set(new.attributes))):
        raise UpgradeError(f"attribute {gone[0]} is gone from that opset.")
