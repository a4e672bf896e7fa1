"""Makes the declared types and shapes true."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.symbolic import Dim, Expr, evaluate
from onnxferry.analysis.types import Shape, TypeAndShape, declared_dims, dims, is_placeholder, join_shapes, type_string
from onnxferry.analysis.walk import analyse
from onnxferry.graph import scopes
from onnxferry.graph.control_flow import loop_heads
from onnxferry.graph.names import UniqueNames
from onnxferry.graph.origins import source_of, tracked_copy
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.sizes import InputSizes, Sizes
from onnxferry.rewrites.context import RewriteContext

_FLAGGED = "onnxferry.flagged_sizes"
# No two symbols get the same size, and the large ones outlast the strides of a network.
_SAMPLES = (3, 5, 7, 11, 13, 17, 19), (64, 96, 160, 128, 224, 192, 256)


class StaleSize(NamedTuple):
    value: ir.Value
    declared: Shape
    axis: int
    #: Continues "its axis 1".
    truth: str


def stale_sizes(analysed: AnalysedModel, samples: Iterable[Sizes] | None = None) -> list[StaleSize]:
    """The declared sizes that the analysis contradicts at some sizes of the inputs at which the model can run."""
    declared = analysed.analysis.declared
    values = [value for value in _held_to_declarations(analysed) if declared[value].shape != dims(value)]
    if not values:
        return []
    shapes = [
        {value: [evaluate(size, sizes) for size in dims(value) or ()] for value in _held_to_declarations(analysed)}
        for sizes in (_sample_sizes(analysed) if samples is None else samples)
        if not analysed.analysis.violations(sizes)
    ]
    return contradicted_sizes(analysed, shapes)


def contradicted_sizes(
    analysed: AnalysedModel, runs: Iterable[Mapping[ir.Value, Sequence[int | None]]]
) -> list[StaleSize]:
    """Each run has the real shapes of values, those of inputs first. A name stands for the first size that has it."""
    found: dict[tuple[ir.Value, int], StaleSize] = {}
    of_inputs = {size for value in analysed.inputs for size in dims(value) or ()}
    for shapes in runs:
        named: dict[Dim, int] = {}
        for value, real in shapes.items():
            declared, inferred = analysed.analysis.declared[value].shape or (), dims(value) or ()
            for axis, (size, actual) in enumerate(
                zip(declared, real, strict=True) if len(real) == len(declared) else ()
            ):
                # Each branch may mean another size by a name that no input has.
                is_local = value.graph is not analysed.model.graph and isinstance(size, Expr) and size not in of_inputs
                if size is None or actual is None or is_local:
                    continue
                meant = size if isinstance(size, int) else named.setdefault(size, actual)
                if meant != actual and not value.is_graph_input():
                    follows = inferred[axis] if len(inferred) == len(declared) else None
                    truth = f"is {follows}" if isinstance(follows, Expr) and follows.is_named else f"can be {actual}"
                    truth += "" if isinstance(size, int) or truth.startswith("is") else f" while {size} is {meant}"
                    found.setdefault((value, axis), StaleSize(value, declared, axis, truth))
    return list(found.values())


def _held_to_declarations(analysed: AnalysedModel) -> list[ir.Value]:
    """The inputs, and what nodes compute. In a branch that sizes choose, a size may follow from that choice."""
    choices = (node for node in analysed.nodes if node.op_type == "If" and analysed.from_data.isdisjoint(node.inputs))
    chosen = scopes.nodes_inside(choices)
    # Exporters give an empty constant for an output that a branch does not have.
    chosen |= {node for node in analysed.nodes if node.op_type == "Constant" and node.graph in analysed.owners}
    computed = (value for node in analysed.nodes if node not in chosen for value in node.outputs)
    declared = analysed.analysis.declared
    return [
        value
        for value in [*analysed.inputs, *computed]
        if isinstance(value.type, ir.TensorType) and value in declared and declared[value].shape
    ]


def _sample_sizes(analysed: AnalysedModel) -> list[Sizes]:
    space = InputSizes(analysed, {}, {})
    wanted = ({name: sample[place % len(sample)] for place, name in enumerate(space.free)} for sample in _SAMPLES)
    return [next(space.near(sizes)) for sizes in wanted]


def declare_outputs(context: RewriteContext) -> bool:
    """Declares an output's type and shape, as far as they follow."""
    outputs = context.model.graph.outputs
    before = [TypeAndShape.of(value) for value in outputs]
    # The analysis leaves what it finds on the model's outputs.
    with context.analysed():
        pass
    pairs = zip(outputs, before, strict=True)
    return context.note(
        "outputs declared", (f"{v.name} as {TypeAndShape.of(v)}" for v, old in pairs if TypeAndShape.of(v) != old)
    )


def has_declared_type(value: ir.Value, analysis: Analysis) -> bool:
    """For a value among the analysis's conflicts: whether only its shape is declared wrongly."""
    return type_string(analysis.declared[value].type) in (None, type_string(analysis.conflicts[value].type))


def is_in_signature(model: ir.Model, value: ir.Value) -> bool:
    return value.graph is model.graph and (value.is_graph_input() or value.is_graph_output())


def correct_declarations(context: RewriteContext) -> bool:
    """Corrects or drops the declaration."""
    analysis, corrected = analyse(tracked_copy(context.model), context.registry), []
    for copy, found in analysis.conflicts.items():
        value = source_of(copy)
        if value is None or (is_in_signature(context.model, value) and not has_declared_type(copy, analysis)):
            continue
        needs_declaration = value.is_graph_input() or value.is_graph_output() or value.is_initializer()
        (found if needs_declaration and copy.producer() not in analysis.in_calls else TypeAndShape()).apply(value)
        corrected.append(value.name)
    return context.note("wrong declarations corrected", dict.fromkeys(corrected))


def correct_sizes(context: RewriteContext) -> bool:
    """Drops each declared size inside the model that does not follow from the inputs, and corrects the outputs."""
    analysed = AnalysedModel(context.model, context.registry)
    wrong_outputs = {(stale.value, stale.axis) for stale in stale_sizes(analysed)}
    copy, changed = tracked_copy(context.model), []
    analyse(copy, context.registry)
    outputs = dict(zip(context.model.graph.outputs, analysed.model.graph.outputs, strict=True))
    for own in scopes.values(copy):
        value = source_of(own)
        if value is None or value.shape is None or value.is_initializer() or value in context.model.graph.inputs:
            continue
        declared, found = declared_dims(value) or (), declared_dims(own)
        found = found if found is not None and len(found) == len(declared) else (None,) * len(declared)
        if value in outputs:
            is_read = bool(value.uses())
            pairs = enumerate(zip(declared, found, strict=True))
            sizes = tuple(
                new if (outputs[value], axis) in wrong_outputs or (is_read and old != new) else old
                for axis, (old, new) in pairs
            )
        else:
            sizes = join_shapes(declared, found) or ()
        if sizes != declared or any(is_placeholder(size) for size in value.shape):
            TypeAndShape(value.type, sizes).apply(value)
            changed.append(value.name)
    return context.note("declared sizes that do not follow from the inputs dropped or corrected", changed)


def flag_size(value: ir.Value, axis: int) -> None:
    """Notes for `rename_sizes` that a run has had this axis of an input differ from others of its name."""
    value.meta[_FLAGGED] = {*value.meta.get(_FLAGGED, ()), axis}


def rename_sizes(context: RewriteContext) -> bool:
    """Gives the axis a name of its own."""
    names = UniqueNames({str(size) for value in scopes.values(context.model) for size in value.shape or ()}, "_")
    renamed = []
    for value in context.model.graph.inputs:
        sizes: list[int | str | ir.SymbolicDim] = list(value.shape or ())
        for axis in sorted(value.meta.pop(_FLAGGED, ())):
            name = f"{value.name}_{axis if is_placeholder(value.shape[axis]) else sizes[axis]}"  # type: ignore[index]
            name = names.fresh(name)
            renamed.append(f"{sizes[axis]} of {value.name} to {name}")
            sizes[axis] = name
            value.shape = ir.Shape(sizes)
    # What was declared with the old name may have either size.
    return context.note("sizes that share a name renamed", renamed) and (correct_sizes(context) or True)


def with_negative_sizes(model: ir.Model) -> list[ir.Value]:
    values = (value for value in scopes.values(model) if not value.is_initializer())
    return [value for value in values if any(isinstance(size, int) and size < 0 for size in value.shape or ())]


def open_negative_sizes(context: RewriteContext) -> bool:
    """Leaves the size open."""
    values = with_negative_sizes(context.model)
    for value in values:
        value.shape = ir.Shape([None if isinstance(size, int) and size < 0 else size for size in value.shape or ()])
    return context.note("negative sizes left open", (value.name for value in values))


def shapeless_loop_inputs(model: ir.Model) -> list[tuple[ir.Node, ir.Value]]:
    """The counters and conditions that the bodies of Loops take without a shape."""
    loops = (node for node in scopes.nodes(model) if node.op_identifier()[:2] == ("", "Loop"))
    bodies = ((node, body) for node in loops for _, body in scopes.bodies(node))
    # A condition that the Loop is given has that one's shape.
    taken = ((node, body.inputs[: 1 if any(node.inputs[1:2]) else 2]) for node, body in bodies)
    return [(node, value) for node, values in taken for value in values if value.shape is None]


def declare_loop_inputs(context: RewriteContext) -> bool:
    """Declares them as scalars."""
    found = shapeless_loop_inputs(context.model)
    for _, value in found:
        assert value.graph is not None
        is_counter = value is value.graph.inputs[0]
        TypeAndShape(value.type or ir.TensorType(ir.DataType.INT64 if is_counter else ir.DataType.BOOL), ()).apply(
            value
        )
    return context.note("counters and conditions of Loops declared as scalars", (value.name for _, value in found))


def drop_declarations(context: RewriteContext) -> bool:
    """Drops the declared shapes inside the model, if they are the cause."""
    if modified := forget_inner(context.model):
        context.changes.append(
            "declared shapes inside the model dropped, since onnx finds that they contradict each other"
        )
    return modified


def forget_inner(model: ir.Model) -> bool:
    """Forgets the shapes of inner and of carried values. Returns whether the model had any."""
    kept = {*model.graph.inputs, *model.graph.outputs, *loop_heads(model)}
    inner = [v for v in scopes.values(model) if v not in kept and not v.is_initializer() and v.shape is not None]
    for value in inner:
        value.shape = None
    return bool(inner)
