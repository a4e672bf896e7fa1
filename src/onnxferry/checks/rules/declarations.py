"""Rules on the types and shapes that a model declares."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxferry.analysis.types import TypeAndShape
from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.errors import listed
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.rewrites import declarations, operand_types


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
        declared, same_type = analysis.declared[value], declarations.has_declared_type(value, analysis)
        own = context.checked.original(value)
        public = isinstance(own, ir.Value) and declarations.is_in_signature(context.checked.model, own)
        effect = None if same_type and value.producer() else Effect.INVALID
        message = f"{value.name!r} is declared {declared}, but it is {found}."
        if operand_types.is_stale_cast(value, analysis):
            cause = f"{message} The nodes around it go with the declaration, so the Cast was overlooked."
            fix = "Set the Cast's attribute `to` to the declared type."
            yield Violation(value.producer(), cause, fix=fix, effect=effect, rewrite=operand_types.correct_casts)
        elif value.producer() not in analysis.dead or not same_type:
            yield Violation(value.producer() or value, message, effect=effect, repairable=same_type or not public)


@rule(Effect.SUSPECT, "Give the axis a name, or leave its size open.", declarations.open_negative_sizes)
def negative_size(context: CheckContext) -> Iterator[Violation]:
    """A size is declared as -1, as Paddle's exporter and some scripts write a dynamic one.

    ONNX Runtime takes it for any size. onnx's inference computes with it, and where its full check then fails, this is
    an error for `onnx`.
    """
    if values := declarations.with_negative_sizes(context.checked.model):
        effect = Effect.TOLERATED if context.checked.checker_error else None
        names = listed((repr(value.name) for value in values), 4)
        yield Violation(values[0], f"a negative size is declared for {names}.", effect=effect)


@rule(Effect.REFUSED, "Declare it as a scalar.", declarations.declare_loop_inputs)
def loop_input_shape(context: CheckContext) -> Iterator[Violation]:
    """The body of a Loop takes its counter or its condition without a shape.

    The standard allows that. ONNX Runtime loads the model, and fails when the Loop starts.
    """
    for node, value in declarations.shapeless_loop_inputs(context.checked.model) if context.target.can_run else ():
        yield Violation(node, f"its body takes {value.name!r} without a shape, which {context.target.title} needs.")


@rule(Effect.SUSPECT, "Unless callers replace them, make them constants with `onnxferry adapt --fold-defaults`.")
def weights_as_inputs(context: CheckContext) -> Iterator[Violation]:
    """Weights are also listed as inputs of the model.

    They are then defaults that a caller may replace, so ONNX Runtime warns of each, and neither folds nor packs them.
    A single number is taken to be meant as a default.
    """
    model = context.checked.model
    weights = [value for value in model.graph.inputs if value.const_value is not None and value.const_value.size > 1]
    if weights and model.ir_version >= FREE_INITIALIZERS:
        names = listed((repr(value.name) for value in weights), 4)
        yield Violation(None, f"weights are listed as inputs too, so no runtime takes them for constants: {names}.")
