"""Imports the domains that a model lacks, where their nodes leave no doubt of the version."""

import onnx_ir as ir

from onnxferry.errors import InputError
from onnxferry.graph import scopes
from onnxferry.graph.labels import label
from onnxferry.ops.registry import Registry


def add_implied_imports(model: ir.Model, registry: Registry) -> list[tuple[str, int | None]]:
    """Returns each domain that the model or a function lacked, with its version, or None if that stays open."""
    found = []
    for owner in [model.graph, *(function.graph for function in model.functions.values())]:
        lacking = [node for node in scopes.nodes(owner) if node.domain not in owner.opset_imports]
        for domain in dict.fromkeys(node.domain for node in lacking):
            version = model.opset_imports.get(domain) or registry.implied_version(domain, lacking)
            if version is not None:
                owner.opset_imports[domain] = version
            found.append((domain, version))
    return found


def require_imports(model: ir.Model, registry: Registry) -> None:
    """The same, and refuses a version that stays open."""
    for domain, version in add_implied_imports(model, registry):
        if version is None:
            name = domain or "the standard's ops"
            raise InputError(
                f"{label(model)}: no opset is imported for {name}, and its versions differ. Add it to opset_import."
            )
