"""Puts the bodies of a model's own functions in place of their calls."""

import graphlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxferry.errors import InputError, UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import Copier
from onnxferry.graph.editing import detach, replace_node
from onnxferry.graph.labels import label
from onnxferry.graph.origins import enter_call, origin_path
from onnxferry.graph.paths import function_label
from onnxferry.graph.schemas import is_standard

# Each level of calls can multiply a model's size.
MOST_INLINED_NODES, MOST_REPEATED_BYTES, DEEPEST_CALL = 2_000_000, 2**30, 100


class _Expansion(NamedTuple):
    nodes: int
    #: The size of the tensors in those nodes.
    nbytes: int
    depth: int


def check_expansion(model: ir.Model) -> None:
    """Refuses a model whose functions expand past the limits. A call that closes a cycle counts as one node."""
    if not model.functions:
        return
    known: dict[ir.OperatorIdentifier, _Expansion] = {}

    def expand(graph: ir.Graph, level: int) -> _Expansion:
        nodes = nbytes = depth = 0
        for node in scopes.nodes(graph):
            if (key := node.op_identifier()) in model.functions and key not in known and level <= DEEPEST_CALL:
                known[key] = _Expansion(1, 0, 0)
                known[key] = expand(model.functions[key].graph, level + 1)
            if inner := known.get(key):
                nodes, nbytes, depth = nodes + max(inner.nodes, 1), nbytes + inner.nbytes, max(depth, inner.depth + 1)
            elif level:
                nodes, nbytes = nodes + 1, nbytes + _tensor_bytes([node])
        return _Expansion(nodes, nbytes, depth)

    whole = expand(model.graph, 0)
    if whole.depth > DEEPEST_CALL:
        cause = f"call each other more than {DEEPEST_CALL} deep"
    elif whole.nodes > MOST_INLINED_NODES:
        cause = f"expand to more than {MOST_INLINED_NODES:,} nodes"
    elif whole.nbytes - sum(_tensor_bytes(scopes.nodes(f)) for f in model.functions.values()) > MOST_REPEATED_BYTES:
        cause = f"repeat more than {MOST_REPEATED_BYTES:,} bytes of constants"
    else:
        return
    raise UnsupportedError(f"{label(model)}: its functions {cause}, which is the limit.")


def inline_functions(model: ir.Model, holding: Callable[[ir.Node], bool] | None = None) -> int:
    """Inlines and removes functions, and returns the number of calls replaced.

    With `holding`, only the functions that hold such a node, themselves or through the functions that they call.
    """
    check_expansion(model)
    chosen = _chosen(model, holding)
    pending = [node for node in scopes.nodes(model.graph) if node.op_identifier() in chosen] if chosen else []
    taken = scopes.taken_names(model) if pending else set()
    for call in pending:
        made = inline_call(model, call, chosen[call.op_identifier()], taken)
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
        if model.opset_imports.setdefault(domain, version) != version and any(
            node.domain == domain and not is_standard(node) and node.op_identifier() not in model.functions
            for node in scopes.nodes(b.nodes)
            if domain
        ):
            detach(b.nodes)
            raise InputError(
                f"the function {function.name} has version {version} of {domain}, and the model has "
                f"{model.opset_imports[domain]}. Its custom ops would change their meaning. Import one version in both."
            )
    if (version := function.opset_imports.get("", 0)) and version != model.opset_imports[""]:
        # `opsets.moving.move_opset` brings these nodes to the model's opset.
        for node in scopes.nodes(b.nodes):
            node.version = None if node.domain else node.version or version
    replace_node(call, b, outputs)
    return b.nodes


def call_misfit(call: ir.Node, function: ir.Function) -> str | None:
    if len(call.inputs) <= len(function.inputs) and len(call.outputs) <= len(function.outputs):
        return None
    return f"the function {function.name} has only {len(function.inputs)} inputs and {len(function.outputs)} outputs."


def copy_for_call(
    call: ir.Node,
    function: ir.Function,
    rename: Callable[[str], str] | None = None,
    *,
    arguments: Sequence[ir.Value | None] = (),
) -> tuple[list[ir.Node], list[ir.Value | None]]:
    """A copy of the function's nodes with the call's inputs and attributes, and their value for each of its outputs.

    `arguments` stand in for the call's inputs.
    """
    if cause := call_misfit(call, function):
        raise InputError(f"node {origin_path(call)!r}: {cause}")
    defaults = {name: default for name, default in function.attributes.items() if default.value is not None}
    inputs = [*(arguments or call.inputs), *[None] * (len(function.inputs) - len(call.inputs))]
    copier = Copier(dict(zip(function.inputs, inputs, strict=True)), rename, {**defaults, **call.attributes})
    nodes = copier.nodes(function)
    enter_call(copier.made, call)
    return nodes, [copier.value(value) for value in list(function.outputs)[: len(call.outputs)]]


def calls_between(model: ir.Model) -> dict[ir.OperatorIdentifier, dict[ir.OperatorIdentifier, ir.Node]]:
    """For each function, those that it calls, each with one of the calls."""
    return {
        key: {node.op_identifier(): node for node in scopes.nodes(function) if node.op_identifier() in model.functions}
        for key, function in model.functions.items()
    }


def _chosen(model: ir.Model, holding: Callable[[ir.Node], bool] | None) -> dict[ir.OperatorIdentifier, ir.Function]:
    functions, callees = model.functions, calls_between(model)
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        name = function_label(functions[error.args[1][0]])
        raise InputError(f"{label(model)}: the function {name} calls itself, which ONNX forbids.") from error
    chosen: dict[ir.OperatorIdentifier, ir.Function] = {}
    for key in order:
        own = (node for node in scopes.nodes(functions[key]) if node.op_identifier() not in functions)
        if holding is None or callees[key].keys() & chosen.keys() or any(map(holding, own)):
            chosen[key] = functions[key]
    return chosen


def _tensor_bytes(nodes: Iterable[ir.Node]) -> int:
    attributes = (item for node in nodes for item in node.attributes.values())
    tensors = (item.value for item in attributes if item.type == ir.AttributeType.TENSOR and not item.is_ref())
    # A damaged tensor may have no size in bytes, so each element counts as a float.
    return sum(4 * abs(tensor.size) for tensor in tensors)
