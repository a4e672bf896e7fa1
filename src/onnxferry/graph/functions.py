"""Puts the bodies of a model's own functions in place of their calls."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxferry.errors import InputError, UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import Copier
from onnxferry.graph.editing import replace_node
from onnxferry.graph.origins import enter_call
from onnxferry.graph.paths import function_label

# Each level of calls can multiply a model's size.
MOST_INLINED_NODES = 2_000_000


def inline_functions(
    model: ir.Model,
    holding: Callable[[ir.Node], bool] | None = None,
    inlined: Callable[[ir.Node, Sequence[ir.Node]], None] | None = None,
) -> int:
    """Inlines and removes functions, and returns the number of calls replaced.

    With `holding`, only the functions that hold such a node, themselves or through the functions that they call.
    `inlined` is told of each call and the nodes that took its place, outer calls first.
    """
    sizes: dict[ir.OperatorIdentifier, int | None] = {}
    for function in model.functions.values():
        _measure(model, function, holding, sizes, ())
    chosen = {key: model.functions[key] for key, size in sizes.items() if size is not None}
    pending = [node for node in scopes.nodes(model.graph) if node.op_identifier() in chosen] if chosen else []
    if sum(sizes[node.op_identifier()] or 0 for node in pending) > MOST_INLINED_NODES:
        raise UnsupportedError(f"the model's functions expand to more than {MOST_INLINED_NODES:,} nodes.")
    taken = scopes.taken_names(model) if pending else set()
    for call in pending:
        made = inline_call(model, call, chosen[call.op_identifier()], taken)
        if inlined is not None:
            inlined(call, made)
        pending += [node for node in scopes.nodes(made) if node.op_identifier() in chosen]
    for key in chosen:
        del model.functions[key]
    return len(pending)


def inline_call(model: ir.Model, call: ir.Node, function: ir.Function, taken: set[str]) -> Sequence[ir.Node]:
    """Replaces one call by a copy of the function's nodes, which it returns. `taken` is `scopes.taken_names`."""
    b = Builder(taken)
    b.prefix = f"{call.name or call.op_type}."
    b.nodes, outputs = copy_for_call(call, function, lambda name: b.fresh_name(b.prefix + name))
    for domain, version in function.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    if (version := function.opset_imports.get("", 0)) and version != model.opset_imports[""]:
        # `opsets.moving.move_opset` brings these nodes to the model's opset.
        for node in scopes.nodes(b.nodes):
            node.version = None if node.domain else node.version or version
    replace_node(call, b, outputs)
    return b.nodes


def copy_for_call(
    call: ir.Node, function: ir.Function, rename: Callable[[str], str] | None = None
) -> tuple[list[ir.Node], list[ir.Value | None]]:
    """A copy of the function's nodes with the call's inputs and attributes, and their value for each of its outputs."""
    if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
        raise InputError(f"node {call.name!r} has more inputs or outputs than {function_label(function)}.")
    defaults = {name: default for name, default in function.attributes.items() if default.value is not None}
    inputs = [*call.inputs, *[None] * (len(function.inputs) - len(call.inputs))]
    copier = Copier(dict(zip(function.inputs, inputs, strict=True)), rename, {**defaults, **call.attributes})
    nodes = copier.nodes(function)
    enter_call(copier.made, call)
    return nodes, [copier.value(value) for value in list(function.outputs)[: len(call.outputs)]]


def _measure(
    model: ir.Model,
    function: ir.Function,
    holding: Callable[[ir.Node], bool] | None,
    sizes: dict[ir.OperatorIdentifier, int | None],
    callers: tuple[ir.Function, ...],
) -> int | None:
    """How many nodes the function expands to, or None if it is to stay."""
    if function in callers:
        raise InputError(f"the function {function_label(function)} calls itself, which ONNX forbids.")
    if function.identifier() not in sizes:
        size, chosen = 0, holding is None
        for node in scopes.nodes(function):
            callee = model.functions.get(node.op_identifier())
            inner = None if callee is None else _measure(model, callee, holding, sizes, (*callers, function))
            size += inner or 1
            chosen = chosen or inner is not None or (callee is None and holding is not None and holding(node))
        sizes[function.identifier()] = size if chosen else None
    return sizes[function.identifier()]
