"""Makes the declared types and shapes true."""

import onnx_ir as ir

from onnxferry.analysis.result import TypeAndShape, type_string
from onnxferry.graph import scopes
from onnxferry.rewrites.context import RewriteContext


def declare_outputs(job: RewriteContext) -> bool:
    """Declares an output's type and shape, as far as they follow."""
    outputs = job.model.graph.outputs
    before = [TypeAndShape.of(value) for value in outputs]
    # The analysis leaves what it finds on the model's outputs.
    with job.analysed():
        pass
    pairs = zip(outputs, before, strict=True)
    return job.note(
        "outputs declared", (f"{v.name} as {TypeAndShape.of(v)}" for v, old in pairs if TypeAndShape.of(v) != old)
    )


def correct_declarations(job: RewriteContext) -> bool:
    """Corrects or drops the declaration."""
    with job.analysed() as facts:
        pass
    corrected = []
    for value, found in facts.conflicts.items():
        producer, same_type = (
            value.producer(),
            type_string(facts.declared[value].type) in (None, type_string(found.type)),
        )
        if producer is not None and producer in facts.origins:
            TypeAndShape().apply(facts.original(producer).outputs[value.index() or 0])
        elif not (value.is_graph_input() or value.is_graph_output() or value.is_initializer()):
            TypeAndShape().apply(value)
        elif same_type or value.graph is not job.model.graph or not (value.is_graph_input() or value.is_graph_output()):
            found.apply(value)
        else:
            continue
        corrected.append(value.name)
    return job.note("wrong declarations corrected", dict.fromkeys(corrected))


def drop_declarations(job: RewriteContext) -> bool:
    """Drops the declared shapes inside the model, if they are the cause."""
    if modified := forget_inner(job.model):
        job.changes.append("declared shapes inside the model dropped, since onnx finds that they contradict each other")
    return modified


def forget_inner(model: ir.Model) -> bool:
    """Forgets all shapes but those of weights and of the model's inputs and outputs. Returns whether it had any."""
    public = {*model.graph.inputs, *model.graph.outputs}
    inner = [v for v in scopes.values(model) if v not in public and not v.is_initializer() and v.shape is not None]
    for value in inner:
        value.shape = None
    return bool(inner)
