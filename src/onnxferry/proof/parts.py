"""Cuts the nodes that compute some values out of a model, as a model that can be run and converted on its own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.symbolic import Dim, evaluate
from onnxferry.analysis.types import dims
from onnxferry.graph import scopes
from onnxferry.graph.constants import stored_tensor
from onnxferry.graph.cutting import forget_computed_shapes, submodel, upstream
from onnxferry.graph.labels import label, set_label
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.changes import counterpart

# How often a cut moves back by a node, in search of values that both models have.
_MOST_STEPS_BACK = 12


@dataclass(frozen=True)
class ModelCut:
    analysed: AnalysedModel
    #: In the order of the model.
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    weights: list[ir.Value]
    outputs: list[ir.Value]
    #: The inputs that count a Loop's iterations, and that only the other model reads.
    counters: tuple[ir.Value, ...] = ()

    @property
    def weight_bytes(self) -> int:
        tensors = map(stored_tensor, self.weights)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None and tensor.dtype != ir.DataType.STRING)

    def model(self, shapes: Mapping[str, Sequence[Dim] | None]) -> ir.Model:
        """`shapes` are those of its inputs."""
        weights = {value: stored_tensor(value) for value in self.weights}
        model = submodel(self.analysed.model, self.nodes, self.inputs, weights, self.outputs)
        forget_computed_shapes(model.graph)
        for value in model.graph.inputs:
            shape = shapes[str(value.name)]
            value.shape = None if shape is None else ir.Shape([_declared(size) for size in shape])
        set_label(model, label(self.analysed.model))
        return model

    def input_shapes(self, fixed: Mapping[str, int], samples: Mapping[str, object]) -> dict[str, Sequence[Dim] | None]:
        """As the analysis has them, given the sizes that are fixed. A rank that it lacks is that of the sample."""
        shapes: dict[str, Sequence[Dim] | None] = {}
        for value in self.inputs:
            shape, sample = dims(value), samples.get(str(value.name))
            if shape is None and isinstance(sample, np.ndarray):
                shape = (None,) * sample.ndim
            known = [(evaluate(size, fixed), size) for size in shape or ()]
            shapes[str(value.name)] = None if shape is None else [size if n is None else n for n, size in known]
        return shapes


def cut(analysed: AnalysedModel, outputs: Sequence[ir.Value], is_input: Callable[[ir.Value], bool]) -> ModelCut:
    """Goes back from the outputs, up to values that are to be inputs, and to those that no node computes."""

    def is_weight(value: ir.Value) -> bool:
        return value not in outputs and stored_tensor(value) is not None

    nodes, border = upstream(outputs, lambda value: is_weight(value) or (value not in outputs and is_input(value)))
    inputs = [value for value in border if not is_weight(value) and value.producer() not in nodes]
    weights = list(filter(is_weight, border))
    return ModelCut(analysed, sorted(nodes, key=analysed.places.__getitem__), inputs, weights, list(outputs))


def node_cut(analysed: AnalysedModel, node: ir.Node) -> ModelCut:
    """One node, with those that compute its constants and the shapes that it reads."""
    return cut(analysed, used_outputs(node), analysed.from_data.__contains__)


def matching_cuts(before: AnalysedModel, after: AnalysedModel, node: ir.Node) -> tuple[ModelCut, ModelCut] | None:
    """The smallest cuts around a node of `before` that compute the same values from the same values in both models."""
    pairs = [(value, other) for value in used_outputs(node) if (other := counterpart(value, after)) is not None]
    pairs = [(value, other) for value, other in pairs if other.producer() is not None]
    if not pairs:
        return None
    passed: set[str | None] = set()

    def is_input(value: ir.Value) -> bool:
        ours = before.values.get(str(value.name))
        if ours is None or value.name in passed or (theirs := counterpart(ours, after)) is None:
            return False
        if ours in before.inputs and theirs in after.inputs:
            return True
        return ours in before.from_data and theirs in after.from_data

    for _ in range(_MOST_STEPS_BACK):
        ours = cut(before, [value for value, _ in pairs], is_input)
        theirs = cut(after, [other for _, other in pairs], is_input)
        if not all(map(is_input, [*ours.inputs, *theirs.inputs])):
            return None
        further = [before.values[str(value.name)] for value in theirs.inputs]
        further = [value for value in further if value not in ours.inputs]
        if not further:
            return ours, theirs
        if all(_is_counter(before, value) for value in further):
            return replace(ours, inputs=[*ours.inputs, *further], counters=tuple(further)), theirs
        # The rewrite reads something else. Whichever of the two comes later is computed from the other, or should be.
        if (latest := _latest(before, [*ours.inputs, *further])) is None:
            return None
        passed.add(latest.name)
    return None


def used_outputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name and scopes.is_used(value)]


def _is_counter(analysed: AnalysedModel, value: ir.Value) -> bool:
    body = value.graph
    return body in analysed.owners and analysed.owners[body].op_type == "Loop" and value is body.inputs[0]


def _latest(analysed: AnalysedModel, values: Collection[ir.Value]) -> ir.Value | None:
    computed = {value: analysed.places[node] for value in values if (node := value.producer()) is not None}
    return max(computed, key=computed.__getitem__, default=None)


def _declared(size: Dim) -> int | str | None:
    """Sizes of one name stay equal, also those that the model has no name for."""
    return size if size is None or isinstance(size, int) else str(size).replace("?", "size ")
