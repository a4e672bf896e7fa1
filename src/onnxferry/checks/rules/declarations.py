"""Rules on the types and shapes that a model declares."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxferry.analysis.result import TypeAndShape, type_string
from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.rewrites import declarations


@rule(Effect.TOLERATED, "Declare it. A size may be a name, or be left open.", declarations.declare_outputs)
def missing_shape(context: CheckContext) -> Iterator[Violation]:
    """An input or output of the model has no shape, or no type.

    The standard demands at least the type and the number of axes. ONNX Runtime needs only an input's type.
    """
    graph = context.checked.model.graph
    for value in dict.fromkeys([*graph.inputs, *graph.outputs]):
        declared, is_input = TypeAndShape.of(value), value.is_graph_input()
        what = f"the {'input' if is_input else 'output'} {value.name!r}"
        if declared.type is None:
            yield Violation(
                value, f"{what} has no type.", effect=Effect.INVALID if is_input else None, repairable=not is_input
            )
        elif isinstance(declared.type, ir.TensorType) and declared.shape is None:
            yield Violation(value, f"{what} has no shape.", repairable=not is_input)


@rule(Effect.TOLERATED, "Correct the declaration, or remove it from value_info.", declarations.correct_declarations)
def wrong_declaration(context: CheckContext) -> Iterator[Violation]:
    """A value is declared with another type or shape than it has.

    Declarations go stale when a script edits the nodes. ONNX Runtime passes over most wrong shapes, but refuses a
    wrong type. The type of one of the model's own inputs or outputs is never changed for you.
    """
    analysis = context.checked.analysis
    for value, found in analysis.conflicts.items():
        declared = analysis.declared[value]
        same_type = type_string(declared.type) in (None, type_string(found.type))
        own = context.checked.original(value)
        public = (
            isinstance(own, ir.Value)
            and own.graph is context.checked.model.graph
            and (own.is_graph_input() or own.is_graph_output())
        )
        effect = None if same_type and value.producer() else Effect.INVALID
        message = f"{value.name!r} is declared {declared}, but it is {found}."
        if value.producer() not in analysis.dead or not same_type:
            yield Violation(value.producer() or value, message, effect=effect, repairable=same_type or not public)
