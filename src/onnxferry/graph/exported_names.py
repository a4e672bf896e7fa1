"""Reads which modules a node belonged to before it was exported."""

import re

import onnx_ir as ir

_PYTORCHS_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"


def module_stack(node: ir.Node) -> list[str] | None:
    """The full names of the modules that called the node, outermost first, as PyTorch's newer exporter notes them."""
    names = _noted(node, "name_scopes")
    # The last is the op's.
    return names[:-1] if names and not _is_misleading(node) else None


def module_classes(node: ir.Node) -> dict[str, str]:
    """The class of each module in `module_stack`."""
    return dict(zip(module_stack(node) or (), _noted(node, "class_hierarchy"), strict=False))


def module_prefix(node: ir.Node) -> str | None:
    """Such as "/encoder/layer.3", from the node's name."""
    # A fused node has a new name, and the output of the last node that it replaced.
    names = (name for name in (node.name, *(value.name for value in node.outputs[:1])) if name and "/" in name)
    return None if _is_misleading(node) else next((name.rpartition("/")[0] for name in names), None)


def _is_misleading(node: ir.Node) -> bool:
    # A quantizer names this op for the value that it reads.
    return node.op_type == "DynamicQuantizeLinear" or _PYTORCHS_NO_MODULE in _noted(node, "name_scopes")


def _noted(node: ir.Node, key: str) -> list[str]:
    return re.findall(r"'([^']*)'", str(node.metadata_props.get(f"pkg.torch.onnx.{key}", "")))
