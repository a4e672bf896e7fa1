"""A model as the proof looks at it: without functions, with its types and shapes, and with what depends on data."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.result import Analysis
from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS, fixed_tensor
from onnxferry.graph.copying import copy_model
from onnxferry.graph.cutting import forget_computed_shapes
from onnxferry.graph.op_families import SHAPE_READERS
from onnxferry.graph.origins import origin_path
from onnxferry.graph.reachability import reached
from onnxferry.graph.schemas import qualified
from onnxferry.graph.tensors import array_of
from onnxferry.ops.definition import Op
from onnxferry.ops.registry import BUILT_IN, Registry
from onnxferry.opsets.moving import raise_ir_version, raise_opset
from onnxferry.prepare import prepare
from onnxferry.runtime.feeds import fed_inputs

#: Nodes that are added to a copy, to measure it, are written for this opset or a later one.
OPSET_OF_ADDITIONS = 11


class AnalysedModel:
    """A sorted copy in which no two `values` share a name. With its `analysis`, the model is such a copy already."""

    def __init__(self, model: ir.Model, registry: Registry, analysis: Analysis | None = None) -> None:
        if analysis is None:
            prepared = prepare(model, registry, accepts=lambda node: True)
            _make_names_unique(prepared.model)
            model, analysis = prepared.model, prepared.analysis
        self.model, self.registry, self.analysis = model, registry, analysis
        self.nodes = list(scopes.nodes(self.model))
        self.inputs = fed_inputs(self.model)
        values, bound = list(scopes.values(self.model)), scopes.bound_by_name(self.nodes)
        counts = Counter(value.name for value in values) if bound else Counter()
        #: Without those that a custom op needs under a name that another value has too.
        self.values = {str(value.name): value for value in values if value not in bound or counts[value.name] == 1}
        #: The node that holds each body.
        self.owners = {body: node for node in self.nodes for _, body in scopes.bodies(node)}

    @functools.cached_property
    def places(self) -> dict[ir.Node, int]:
        """Where each node stands in `nodes`."""
        return {node: place for place, node in enumerate(self.nodes)}

    @functools.cached_property
    def from_data(self) -> set[ir.Value]:
        """The values that depend on the elements of the inputs, and not on their shapes alone."""
        following = scopes.downstream(
            self.model.graph, self._sources, lambda node, _: node.op_type not in SHAPE_READERS
        )
        return {value for value in following if not is_always_empty(value)}

    @functools.cached_property
    def variable(self) -> set[ir.Value]:
        """The values that depend on the inputs in any way."""
        return scopes.downstream(self.model.graph, self._sources)

    def deciding(self, values: Iterable[ir.Value], is_left_out: Callable[[ir.Value], bool]) -> set[ir.Value]:
        """These values, and those whose elements have a say in them, into bodies and out of them."""

        def sources(value: ir.Value) -> list[ir.Value]:
            producer = value.producer()
            if producer is None and value.graph is not None:
                producer = self.owners.get(value.graph)
            if producer is None or producer.op_type in SHAPE_READERS:
                return []
            read = [*producer.inputs, *(output for _, body in scopes.bodies(producer) for output in body.outputs)]
            return [each for each in read if each is not None and not is_left_out(each)]

        return reached((value for value in values if not is_left_out(value)), sources)

    def constant(self, value: ir.Value | None, largest: int = 256) -> NDArray[np.generic] | None:
        """The contents of a value that is the same in every run, if it has at most `largest` elements."""
        if value is None:
            return None
        if (array := self.analysis.array(value)) is not None:
            return array if array.size <= largest else None
        tensor = fixed_tensor(self.model, value)
        return None if tensor is None or tensor.size > largest else array_of(tensor)

    def custom_op(self, node: ir.Node) -> Op | None:
        return self.registry.find(self.model, node)

    def is_users(self, node: ir.Node) -> bool:
        """Whether the node's op is a custom one that is not built in."""
        op = self.custom_op(node)
        return op is not None and not self.registry.origin(op).startswith(BUILT_IN)

    def runnable_copy(self) -> ir.Model:
        """Without the inferred shapes, on which a runtime would rely."""
        copy = copy_model(self.model)
        forget_computed_shapes(copy.graph)
        return copy

    @property
    def _sources(self) -> list[ir.Value]:
        return [*self.inputs, *(value for body in self.owners for value in body.inputs)]


def allow_additions(model: ir.Model) -> ir.Model:
    """Raises a copy so far that it may get such nodes, with constants that are no inputs."""
    raise_opset(model, OPSET_OF_ADDITIONS)
    raise_ir_version(model, FREE_INITIALIZERS)
    return model


def describe_node(node: ir.Node) -> str:
    return f"{qualified(node.domain, node.op_type)} at {origin_path(node)}"


def is_always_empty(value: ir.Value) -> bool:
    return value.shape is not None and 0 in value.shape.dims


def is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def _make_names_unique(model: ir.Model) -> None:
    """Sibling bodies may use the same names. Those get their body's place, which a rewrite mostly keeps."""
    counts = Counter(value.name for value in scopes.values(model))
    for node in scopes.nodes(model):
        for label, body in scopes.bodies(node):
            kept = scopes.bound_by_name([node])
            owner = next((value.name for value in node.outputs if value.name), node.op_type)
            for value in scopes.defined(body):
                if counts[value.name] > 1 and value not in kept:
                    value.name = f"{owner}/{label}/{value.name}"
