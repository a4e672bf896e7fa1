"""Which nodes a rewrite has changed. The two models are compared, so that a change that nobody noted is found too."""

from collections.abc import Hashable
from typing import Any, Literal

import onnx_ir as ir

from onnxferry.analysis.types import contradict, dims
from onnxferry.graph import scopes
from onnxferry.graph.constants import fixed_tensor
from onnxferry.graph.schemas import attribute_key, standard_schema
from onnxferry.proof.analysed import AnalysedModel

# The constants of these ops tell what size a tensor has, not what is done to it.
_SHAPING = ("Reshape", "Expand", "ConstantOfShape")
_LARGEST_SETTING = 8


def changed_nodes(before: AnalysedModel, after: AnalysedModel) -> list[ir.Node]:
    """The nodes of `before` that have no equal in `after` with outputs of the same names. Bodies do not count."""
    changed = []
    for node in before.nodes:
        output = next((value for value in node.outputs if value.name), None)
        if output is None or fixed_tensor(before.model, output) is not None:
            continue
        counterpart = after.values.get(str(output.name))
        other = None if counterpart is None else counterpart.producer()
        if other is None or not _are_equal(before, node, after, other):
            changed.append(node)
    return changed


def counterpart(value: ir.Value, other: AnalysedModel) -> ir.Value | None:
    """The value of the other model that should hold the same, if in another element type."""
    found = other.values.get(str(value.name))
    if found is None or value.type is None or type(found.type) is not type(value.type):
        return None
    if not isinstance(value.type, ir.TensorType) and found.type != value.type:
        return None
    return None if contradict(dims(value), dims(found)) else found


def form_of(analysed: AnalysedModel, node: ir.Node, detail: Literal["settings", "numbers", "shapes"]) -> Hashable:
    """Nodes of one form have the same op, attributes, types and ranks, and the same of what `detail` names.

    "settings" are the small constants that steer the op. "numbers" adds the other small constants and the fixed sizes.
    "shapes" are all sizes, symbolic ones too, and the integer constants that may hold sizes or indices.
    """

    def operand(value: ir.Value | None) -> Hashable:
        if value is None:
            return None
        sizes: Any = dims(value)
        if detail == "shapes":
            setting = analysed.constant(value) if value.dtype and value.dtype.is_integer() else None
        else:
            sizes = sizes and tuple(size if detail == "numbers" and isinstance(size, int) else None for size in sizes)
            setting = None if node.op_type in _SHAPING else analysed.constant(value, _LARGEST_SETTING)
        if detail == "settings" and setting is not None and (setting.dtype.kind not in "iu" or setting.itemsize == 1):
            setting = None
        return str(value.type), sizes, value in analysed.variable, None if setting is None else setting.tobytes()

    attributes = tuple(sorted((name, _contents(attribute)) for name, attribute in node.attributes.items()))
    bodies, outputs = node if any(scopes.bodies(node)) else None, tuple(bool(value.name) for value in node.outputs)
    return node.domain, node.op_type, attributes, tuple(map(operand, node.inputs)), outputs, bodies


def _are_equal(before: AnalysedModel, node: ir.Node, after: AnalysedModel, other: ir.Node) -> bool:
    if _outline(before, node) != _outline(after, other):
        return False
    pairs = zip(_operands(node), _operands(other), strict=True)
    return all(
        _same_tensor(fixed_tensor(before.model, ours), fixed_tensor(after.model, theirs))
        for ours, theirs in pairs
        if ours is not None and theirs is not None
    )


def _operands(node: ir.Node) -> list[ir.Value | None]:
    return [
        *node.inputs,
        *(value for _, body in sorted(scopes.bodies(node)) for value in [*body.inputs, *body.outputs]),
    ]


def _outline(analysed: AnalysedModel, node: ir.Node) -> object:
    schema = standard_schema(node.op_type, analysed.model.opset_imports.get(node.domain, 0), node.domain)
    attributes = {name: _contents(attribute) for name, attribute in node.attributes.items()}
    values = [(value.name, value.type) if value else None for value in [*_operands(node), *node.outputs]]
    return node.domain, node.op_type, schema and schema.since_version, attributes, values, len(node.inputs)


def _contents(attribute: ir.Attr) -> Hashable:
    """The nodes of a body are compared by themselves."""
    return None if attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS) else attribute_key(attribute)


def _same_tensor(ours: ir.TensorProtocol | None, theirs: ir.TensorProtocol | None) -> bool:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return ours is theirs
    places = [(tensor.path, tensor.offset) for tensor in (ours, theirs) if isinstance(tensor, ir.ExternalTensor)]
    if len(places) == 2 and places[0] == places[1]:
        return True
    if ours.dtype == ir.DataType.STRING:
        return bool((ours.numpy() == theirs.numpy()).all())
    return bool(ours.tobytes() == theirs.tobytes())
