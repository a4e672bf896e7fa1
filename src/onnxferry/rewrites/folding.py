"""Folds what follows from fixed sizes and small constants, and declares the sizes that are now known."""

import onnx_ir as ir

from onnxferry.analysis.folding import fold
from onnxferry.analysis.result import SMALL, Analysis
from onnxferry.analysis.types import Shape, TypeAndShape, declared_dims, dims, shape_text
from onnxferry.data import Array
from onnxferry.errors import counted
from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.graph.editing import drop_unused
from onnxferry.graph.op_families import QDQ, SHAPE_READERS
from onnxferry.graph.origins import inherit_origin, merge_values
from onnxferry.graph.tensors import tensor_of
from onnxferry.opsets.moving import raise_ir_version
from onnxferry.rewrites.context import RewriteContext

# Runtimes recognize a quantized op by these nodes around it.
_NEVER_FOLDED = QDQ | {"Constant"}


def fold_constants(context: RewriteContext) -> bool:
    """Replaces shape arithmetic, and all else that is small and known, by its result."""
    modified, count = context.inline(lambda node: node.op_type in SHAPE_READERS), 0
    while True:
        with context.analysed() as analysis:
            known = _known_values(context.model, analysis)
            shapes = _computed_shapes(context.model)
        if not known:
            break
        raise_ir_version(context.model, FREE_INITIALIZERS)
        count += len({value.producer() for value in known})
        _replace(known)
    if count:
        context.changes.append(f"{counted(count, 'node')} folded into constants")
    return _declare(context, shapes) or modified or bool(count)


def declare_fixed_sizes(context: RewriteContext) -> None:
    """Puts the numbers that follow from the inputs into the shapes that are declared."""
    with context.analysed():
        shapes = _computed_shapes(context.model)
    _declare(context, shapes)


def _computed_shapes(model: ir.Model) -> dict[ir.Value, Shape | None]:
    return {value: dims(value) for value in scopes.defined(model.graph) if value.producer() is not None}


def _declare(context: RewriteContext, shapes: dict[ir.Value, Shape | None]) -> bool:
    outputs = []
    for value, found in shapes.items():
        declared = declared_dims(value)
        if found is not None and declared is not None and len(found) == len(declared):
            fixed = tuple(new if isinstance(new, int) else old for new, old in zip(found, declared, strict=True))
            if fixed != declared:
                TypeAndShape(value.type, fixed).apply(value)
                outputs += [f"{value.name} as {shape_text(fixed)}"] if value.is_graph_output() else []
    return context.note("sizes of outputs fixed", outputs)


def _known_values(model: ir.Model, analysis: Analysis) -> dict[ir.Value, Array]:
    """The results of the nodes that can go."""
    known: dict[ir.Value, Array] = {}
    for node in scopes.nodes(model.graph):
        opset, outputs = analysis.opsets.get(node), [value for value in node.outputs if value.name]
        if node.op_type in _NEVER_FOLDED or opset is None or node in analysis.problems or any(scopes.bodies(node)):
            continue
        results = [analysis.array(value) for value in outputs]
        if any(array is None for array in results):
            inputs = [known.get(value, analysis.array(value)) if value else None for value in node.inputs]
            if any(value is not None and array is None for value, array in zip(node.inputs, inputs, strict=True)):
                continue
            folded = dict(zip(node.outputs, fold(node, opset, inputs, SMALL) or (), strict=False))
            results = [folded.get(value) for value in outputs]
        if len(arrays := [array for array in results if array is not None]) == len(outputs):
            known.update(zip(outputs, arrays, strict=True))
    return known


def _replace(known: dict[ir.Value, Array]) -> None:
    # From the last, so that what only other folded nodes read needs no constant.
    for value, array in reversed(known.items()):
        node = value.producer()
        if node is None or (graph := node.graph) is None:
            continue
        if scopes.is_used(value):
            tensor = tensor_of(array.copy(), value.name)
            constant = ir.Value(name=value.name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape))
            merge_values(constant, value)
            if value.is_graph_output():
                made = ir.node("Constant", [], {"value": tensor}, outputs=[constant])
                made.name = node.name if len(node.outputs) == 1 else None
                inherit_origin([made], node)
                graph.insert_before(node, made)
            else:
                constant.const_value = tensor
                graph.register_initializer(constant)
            value.replace_all_uses_with(constant, replace_graph_outputs=True)
        drop_unused([value])
