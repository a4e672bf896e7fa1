"""Rules on names, order and calls."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.errors import did_you_mean, listed
from onnxferry.graph import scopes
from onnxferry.graph.editing import late_reads
from onnxferry.graph.functions import calls_between
from onnxferry.graph.paths import function_label
from onnxferry.rewrites import repairs

_T = TypeVar("_T")
# Looking for a near name takes time in a large model.
_MOST_HINTS = 20


@rule(Effect.BROKEN, "Do as the message says.")
def unreadable(context: CheckContext) -> Iterator[Violation]:
    """The file is missing, damaged, or no ONNX model, or it is past a limit.

    Nothing else is checked. From Python this is a finding for a list of models, and an exception for a single one.
    """
    return iter(())


@rule(Effect.BROKEN, "Export the model again.")
def malformed(context: CheckContext) -> Iterator[Violation]:
    """A part of the file lacks a field that it must have, or has one twice.

    Such as an attribute without a type, or an input without a name. Checking goes on without that part.
    """
    return context.found_on_loading("malformed")


@rule(Effect.BROKEN, "Give each value a name of its own, and make each reader name the one that it means.")
def duplicate_name(context: CheckContext) -> Iterator[Violation]:
    """Two values in one graph, or two functions, have the same name.

    A name is defined once in ONNX, so nothing tells which of the two a reader means.
    """
    return context.found_on_loading("duplicate-name")


@rule(Effect.BROKEN, "Correct the name, or add the input, initializer or node that defines it.")
def undefined_value(context: CheckContext) -> Iterator[Violation]:
    """A node reads, or a graph returns, a name that nothing defines.

    A node sees its own graph and those around it. It cannot see into a body, nor out of a function.
    """
    model = context.checked.model
    reads = [
        (node, value) for node in context.checked.nodes for value in node.inputs if value and scopes.is_undefined(value)
    ]
    names = scopes.taken_names(model) - {value.name for _, value in reads} if 0 < len(reads) <= _MOST_HINTS else ()
    for node, value in reads:
        yield Violation(
            node, f"it reads {value.name!r}, which nothing in its scope defines.{did_you_mean(str(value.name), names)}"
        )
    for graph in [model.graph, *(function.graph for function in model.functions.values())]:
        for value in filter(scopes.is_undefined, graph.outputs):
            yield Violation(graph, f"nothing computes the output {value.name!r}.")
    for node, body, place, outer in repairs.undefined_results(model):
        if outer is None:
            yield Violation(node, f"nothing computes {body.outputs[place].name!r}, which its body returns.")


@rule(Effect.INVALID, "Return the value through an Identity node.", repairs.return_through_identity)
def outer_value_returned(context: CheckContext) -> Iterator[Violation]:
    """A body returns a value of an outer graph as it is.

    Each output of a body must be defined in that body.
    """
    for node, _, _, outer in repairs.undefined_results(context.checked.model):
        if outer is not None:
            yield Violation(node, f"its body returns the outer value {outer.name!r}, which no node in it gives.")


@rule(Effect.BROKEN, "Break the cycle. A value that depends on its own past belongs in a Loop.")
def cycle(context: CheckContext) -> Iterator[Violation]:
    """A node depends on its own output.

    No order of the nodes computes such a graph.
    """
    for graph in scopes.graphs(context.checked.model):
        if any(late_reads(graph)):
            order = {node: place for place, node in enumerate(graph)}
            sources = {node: [p for v in scopes.reads(node) if (p := v.producer()) in order] for node in graph}
            for ring in _cycles(sources):
                ring.sort(key=order.__getitem__)
                through = listed(context.checked.paths.of(node) for node in ring[1:])
                yield Violation(ring[0], f"it depends on its own output{f', through {through}' if through else ''}.")


@rule(Effect.TOLERATED, "List each node after those that it reads from.", repairs.sort)
def unsorted_nodes(context: CheckContext) -> Iterator[Violation]:
    """A node comes before a node that it reads from.

    ONNX Runtime sorts the main graph itself, but onnx's checker and many other tools stop here. In a body or a
    function it stops ONNX Runtime too, and is an error.
    """
    cyclic = {o.place.graph for o in context.violations if o.code == "cycle" and isinstance(o.place, ir.Node)}
    for graph in scopes.graphs(context.checked.model):
        if graph in cyclic:
            continue
        for node, value in late_reads(graph):
            effect = None if graph is context.checked.model.graph else Effect.INVALID
            yield Violation(node, f"it reads {value.name!r}, which a later node computes.", effect=effect)


@rule(Effect.TOLERATED, "Rename the inner value.", repairs.rename_shadows)
def shadowed_name(context: CheckContext) -> Iterator[Violation]:
    """A body defines a name that an outer graph has already defined.

    The standard forbids it, though onnx's checker misses it for a body's inputs. Runtimes differ in which of the two
    values they read.
    """
    yield from (
        Violation(fault.place, fault.message, effect=Effect.INVALID)
        for fault in context.found_on_loading("shadowed-name")
    )
    for owner, value, _ in repairs.shadows(context.checked.model):
        kind = "output" if value.producer() else "body's input" if value.is_graph_input() else "body's initializer"
        message = f"its {kind} {value.name!r} has the name of an outer value."
        yield Violation(value.producer() or owner, message, effect=None if value.is_graph_input() else Effect.INVALID)


@rule(Effect.SUSPECT, "Give each node a name of its own, or none.", repairs.rename_nodes)
def duplicate_node_name(context: CheckContext) -> Iterator[Violation]:
    """Two nodes in one graph have the same name.

    onnx's checker lets it pass. For ONNX Runtime it is an error.
    """
    effect = Effect.INVALID if context.target.needs_unique_node_names else None
    for node in repairs.nodes_named_twice(context.checked.model):
        yield Violation(node, f"an earlier node is named {node.name!r} too.", effect=effect)


@rule(Effect.TOLERATED, "Give the graph any name.", repairs.name_graphs)
def unnamed_graph(context: CheckContext) -> Iterator[Violation]:
    """The graph, or a body, has no name.

    Nothing uses the name, but the standard demands one.
    """
    for owner, _ in repairs.unnamed_graphs(context.checked.model):
        yield Violation(owner, "the graph has no name." if owner is None else "its body has no name.")


@rule(Effect.BROKEN, "Write the repetition as a Loop.")
def recursive_function(context: CheckContext) -> Iterator[Violation]:
    """A function calls itself, directly or through others.

    Runtimes put a function's body in place of each call, which would never end.
    """
    functions, calls = context.checked.model.functions, calls_between(context.checked.model)
    for ring in _cycles({key: list(called) for key, called in calls.items()}):
        call = next(node for key, node in calls[ring[0]].items() if key in ring)
        yield Violation(call, f"this call makes {function_label(functions[ring[0]])} call itself.")


def _cycles(sources: Mapping[_T, Sequence[_T]]) -> Iterator[list[_T]]:
    """Cycles that share no member."""
    left = dict(sources)
    while True:
        try:
            graphlib.TopologicalSorter(left).prepare()
        except graphlib.CycleError as error:
            ring = list(error.args[1][:-1])
            left.update(dict.fromkeys(ring, ()))
            yield ring
        else:
            return
