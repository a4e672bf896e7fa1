"""Repairs nodes that are written for another opset than the model's, or that lean on a form that a tool lacks."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis.forms import form_problems, unknown_attributes
from onnxferry.analysis.types import dims, fixed_sizes
from onnxferry.errors import listed
from onnxferry.graph import scopes
from onnxferry.graph.origins import origin_path
from onnxferry.graph.padding import node_windows
from onnxferry.graph.schemas import (
    attribute_type,
    default_attributes,
    known_opsets,
    opset_of,
    standard_schema,
    stated_attributes,
)
from onnxferry.graph.tensors import typed_attribute
from onnxferry.opsets import moving
from onnxferry.opsets.table import OLDEST_REACHED
from onnxferry.rewrites.context import RewriteContext

# The place of each convolution's weights.
_WEIGHTS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_AS_FLOATS = {ir.AttributeType.INT: ir.AttributeType.FLOAT, ir.AttributeType.INTS: ir.AttributeType.FLOATS}


def opset_of_form(node: ir.Node, opset: int | None) -> int | None:
    """The nearest other opset in which a standard node has the attributes and the inputs of its op."""
    if node.domain or opset is None or _fits(node, opset):
        return None
    schema = standard_schema(node.op_type, opset)
    if schema is None or schema.deprecated or _lacks_only_attributes(node, schema):
        return None
    reachable = (version for version in known_opsets("") or () if version < opset or opset >= OLDEST_REACHED)
    return min((v for v in reachable if _fits(node, v)), key=lambda version: abs(version - opset), default=None)


def rewrite_forms(context: RewriteContext) -> bool:
    """Rewrites a node that has the form of another opset for the model's."""
    inlined, model, opset = context.inline(), context.model, opset_of(context.model)
    versions = {n: v for n in scopes.nodes(model.graph) if context.is_marked(n) and (v := opset_of_form(n, opset))}
    if not versions or opset is None:
        return inlined
    for node, version in versions.items():
        node.version = version
    refused = moving.move_opset(model, opset, context.infer)
    # A node may have to wait for the types that follow from another one.
    if len(refused) >= len(versions):
        moving.require_moved(model, opset, refused)
    with context.analysed():
        others = (node for node in scopes.nodes(model.graph) if not node.domain and node not in versions)
        other = min(versions.values(), key=lambda version: abs(version - opset))
        both = (node for node in others if _fits(node, other) and _fits(node, opset))
        unsure = [origin_path(node) for node in both if not moving.means_the_same(node, other, opset)]
    if unsure:
        context.warnings.append(
            f"some nodes were written for opset {other}. If {listed(unsure, 4)} were too, they meant something else "
            f"than they do at the model's opset {opset}: then set its opset back, and use --opset {opset}."
        )
    done = (node for node in versions if node not in {item.place for item in refused})
    return context.note(f"nodes rewritten for opset {opset}", (f"{origin_path(n)} from {versions[n]}" for n in done))


def _lacks_only_attributes(node: ir.Node, schema: OpSchema) -> bool:
    """An early opset may have had a default for one, but nothing shows that the node is meant for that opset."""
    missing = [
        name for name, declared in schema.attributes.items() if declared.required and name not in node.attributes
    ]
    return bool(missing) and len([*form_problems(node, schema), *unknown_attributes(node, schema)]) == len(missing)


def _fits(node: ir.Node, opset: int) -> bool:
    schema = standard_schema(node.op_type, opset)
    if schema is None or schema.deprecated or any(unknown_attributes(node, schema)) or any(form_problems(node, schema)):
        return False
    # From opset 18 a Split into equal parts must count them, which its schema does not tell.
    is_uncounted = node.op_type == "Split" and not any(node.inputs[1:]) and "num_outputs" not in node.attributes
    # Nor that a Resize needs more than its second input, from opset 11 on.
    is_unscaled = node.op_type == "Resize" and len(node.inputs) == 2
    return not (is_uncounted and opset >= 18) and not (is_unscaled and opset >= 11)


def integer_attributes(node: ir.Node, opset: int | None) -> Iterator[ir.Attr]:
    """In place of each whole number that a node has for a float attribute, the float."""
    schema = standard_schema(node.op_type, opset or 0, node.domain)
    for name, given in node.attributes.items() if schema else ():
        wanted = attribute_type(schema.attributes[name]) if schema and name in schema.attributes else None
        if not given.is_ref() and wanted is not None and _AS_FLOATS.get(given.type) == wanted:
            yield typed_attribute(name, wanted, given.value)


def make_attributes_floats(context: RewriteContext) -> bool:
    """Writes the whole number as a float."""
    changed = []
    for node in filter(context.is_marked, scopes.nodes(context.model)):
        for attribute in list(integer_attributes(node, context.model.opset_imports.get(node.domain))):
            node.attributes.add(attribute)
            changed.append(f"{attribute.name} of {origin_path(node)}")
    return context.note("attributes written as floats", changed)


def write_out_defaults(model: ir.Model) -> list[ir.Node]:
    """Gives their defaults to the nodes that onnx infers by their function, since it overlooks them there."""
    changed = []
    for node in scopes.nodes(model):
        schema = standard_schema(node.op_type, model.opset_imports.get(node.domain, 0), node.domain)
        if schema is None or schema.has_type_and_shape_inference_function:
            continue
        for name, default in default_attributes(schema).items():
            if name not in node.attributes:
                node.attributes.add(default)
                changed.append(node)
    return changed


def state_defaults(context: RewriteContext) -> bool:
    """Writes out the defaults of the node's attributes."""
    return context.note(
        "default attributes written out", dict.fromkeys(map(origin_path, write_out_defaults(context.model)))
    )


def explicit_pads(node: ir.Node) -> list[int] | None:
    """For a typed convolution with dilations and SAME padding, the pads, if they are the same for every input."""
    attributes = node.attributes
    if node.domain or node.op_type not in _WEIGHTS or max(attributes.get_ints("dilations", ()), default=1) == 1:
        return None
    kernel, sizes = ((dims(node.inputs[place]) or ())[2:] for place in (_WEIGHTS[node.op_type], 0))
    given, fixed = stated_attributes(node), fixed_sizes(kernel)
    lengths = {len(each) for each in (sizes, given.get("strides", kernel), given["dilations"])}
    if not attributes.get_string("auto_pad", "").startswith("SAME") or not fixed or lengths != {len(fixed)}:
        return None
    windows = node_windows(given.get, [size if isinstance(size, int) else 1 for size in sizes], fixed)
    if any(window.stride > 1 and not isinstance(size, int) for window, size in zip(windows, sizes, strict=True)):
        return None
    return [*(window.before for window in windows), *(window.after for window in windows)]


def write_out_pads(context: RewriteContext) -> bool:
    """Writes the padding out as numbers."""
    inlined = context.inline()
    with context.analysed():
        # A run has shown only the first of those that differ in their sizes.
        found = {node: pads for node in scopes.nodes(context.model.graph) if (pads := explicit_pads(node))}
    for node, pads in found.items():
        del node.attributes["auto_pad"]
        node.attributes.add(ir.AttrInt64s("pads", pads))
    return context.note("SAME padding written out", map(origin_path, found)) or inlined
