"""Reads which modules, or which LBANN layer, a node belonged to before it was exported."""

import re

import onnx_ir as ir

#: The marks on every node of an LBANN layer. They are metadata, but LBANN's own exporter wrote them as attributes.
LBANN_ATTRIBUTES = LBANN_KIND, LBANN_LAYOUT = "lbannOp", "lbannDataLayout"
_PYTORCHS_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"


def module_path(node: ir.Node) -> list[str] | None:
    """The attributes that lead to the node's module, such as encoder, layer, 3. None if the node does not tell."""
    if (stack := _module_stack(node)) is not None:
        return [part for name in stack[-1:] for part in name.split(".") if part]
    if (prefix := _module_prefix(node)) is None:
        return None
    parts, outer = [], ""
    for segment in filter(None, prefix.split("/")):
        # PyTorch's older exporter names the first block of `layer1` as layer1/layer1.0.
        own = segment.removeprefix(f"{outer}.") if outer else segment
        parts += own.split(".") if re.fullmatch(r"\w+(\.\w+)*", own) and prefix.startswith("/") else [own]
        outer = segment
    return parts


def _module_stack(node: ir.Node) -> list[str] | None:
    """The full names of the modules that called the node, outermost first, as PyTorch's newer exporter notes them."""
    names = _noted(node, "name_scopes")
    # The last is the op's.
    return names[:-1] if names and not _is_misleading(node) else None


def module_classes(node: ir.Node) -> dict[str, str]:
    """The class of each module that called the node, by its full name."""
    return dict(zip(_module_stack(node) or (), _noted(node, "class_hierarchy"), strict=False))


def _module_prefix(node: ir.Node) -> str | None:
    """Such as "/encoder/layer.3", from the node's name."""
    # A fused node has a new name, and the output of the last node that it replaced.
    names = (name for name in (node.name, *(value.name for value in node.outputs[:1])) if name and "/" in name)
    return None if _is_misleading(node) else next((name.rpartition("/")[0] for name in names), None)


def lbann_layer(node: ir.Node) -> tuple[str, str] | None:
    """The name and the type of its layer. The main node has that name, and the others add their op and a number."""
    marked = node.attributes.get(LBANN_KIND)
    kind = node.metadata_props.get(LBANN_KIND) or (marked and marked.value)
    if not isinstance(kind, str) or not (name := node.name):
        return None
    is_main = bool(node.outputs) and node.outputs[0].name == f"{name}_0"
    return name if is_main else re.sub(rf"\.{re.escape(node.op_type)}(\.\d+)?$", "", name), kind


def names_in_note(note: object) -> list[str]:
    """PyTorch's exporter notes a list of names as Python prints it."""
    return re.findall(r"'([^']*)'", str(note))


def _is_misleading(node: ir.Node) -> bool:
    # A quantizer names this op for the value that it reads.
    return node.op_type == "DynamicQuantizeLinear" or _PYTORCHS_NO_MODULE in _noted(node, "name_scopes")


def _noted(node: ir.Node, key: str) -> list[str]:
    return names_in_note(node.metadata_props.get(f"pkg.torch.onnx.{key}", ""))
