"""Turns an ONNX model into one TensorFlow function, which the backend runs and a SavedModel holds."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxferry.errors import OnnxferryError, listed
from onnxferry.graph import scopes
from onnxferry.graph.collector import collector_paused
from onnxferry.graph.data import Data
from onnxferry.graph.labels import label
from onnxferry.graph.paths import Paths
from onnxferry.graph.randomness import random_outputs
from onnxferry.ops.definition import qualified
from onnxferry.ops.registry import Registry
from onnxferry.tensorflow.call import AbandonedError, Context
from onnxferry.tensorflow.containers import Item, Kind, kind_of
from onnxferry.tensorflow.library import TfTensor, cause_of, tf, working
from onnxferry.tensorflow.preparation import origin, prepare
from onnxferry.tensorflow.signature import Port, output_kind, ports
from onnxferry.tensorflow.tensors import Computed, Tensor, Weights
from onnxferry.tensorflow.tracing import Tracer
from onnxferry.tensorflow.types import UnsupportedError

#: A node of the model as it was given, or None for the model as a whole, and what there is to say of it.
Remark = tuple[ir.Node | None, str]


@dataclass
class Conversion:
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    #: Takes the inputs' tensors in order, and returns the outputs' by key.
    function: Any = None
    variables: list[Any] = field(default_factory=list)
    refusals: list[Remark] = field(default_factory=list)
    #: Where a type is computed in another.
    casts: list[Remark] = field(default_factory=list)
    #: The outputs that depend on random numbers.
    random_outputs: set[str] = field(default_factory=set)

    def run(self, feeds: Mapping[str, Data], function: Callable[..., Any] | None = None) -> dict[str, Data]:
        """Runs the function, or another with its signature, on inputs that `checked_feeds` has passed."""
        arrays = [array for port in self.inputs for array in port.encode(feeds.get(port.name))]
        try:
            with working():
                results = (function or self.function)(*map(tf.constant, arrays))
        except tf.errors.OpError as error:
            place = f" at {error.node_def.name}" if error.node_def is not None and error.node_def.name else ""
            raise OnnxferryError(f"TensorFlow cannot run the model{place}: {cause_of(error)}") from error
        return {port.name: port.decode([results[key].numpy() for key in port.keys]) for port in self.outputs}


def convert(
    model: ir.Model, registry: Registry, device: str = "cpu", *, casts: bool = True, overridden: Collection[str] = ()
) -> Conversion:
    """Converts a model, which it leaves unchanged, or refuses with all that stands in the way.

    An input with an initializer is a weight, unless it is among `overridden`.
    """
    if device not in ("cpu", "gpu"):
        raise OnnxferryError(f'there is no device {device!r}. Choose "cpu" or "gpu".')
    conversion = trace(model, registry, device, Weights(), overridden)
    forbidden = [] if casts else [(node, f"{text} Casts are forbidden.") for node, text in conversion.casts]
    if faults := conversion.refusals + forbidden:
        lines = [f"  {line}" for line in describe(model, faults, limit=50)]
        raise OnnxferryError("\n".join([f"{label(model)}: cannot be converted to TensorFlow:", *lines]))
    return conversion


def describe(model: ir.Model, remarks: Iterable[Remark], limit: int) -> list[str]:
    """A line for each op and remark, with the paths of up to `limit` nodes."""
    paths, groups = Paths(model), defaultdict[tuple[str | None, str], list[str]](list)
    for node, text in remarks:
        op = None if node is None else qualified(node.domain, node.op_type)
        groups[op, text] += [] if node is None else [paths.of(node)]
    return [f"{op} at {listed(places, limit)}: {text}" if op else text for (op, text), places in groups.items()]


def trace(
    given: ir.Model, registry: Registry, device: str, weights: Weights, overridden: Collection[str]
) -> Conversion:
    """Converts as much as it can. The function is of use only if there are no refusals."""
    with working(), collector_paused():
        prepared = prepare(given, registry)
        graph, conversion = prepared.model.graph, Conversion()
        weights.dry |= bool(prepared.refused)
        tracer = Tracer(prepared, Context(weights, device, prepared.opset))
        fed = [value for value in graph.inputs if not value.is_initializer() or value.name in overridden]
        kinds = {}
        for value in fed:
            try:
                kinds[value] = Kind.declared(value.type, value.shape)
            except UnsupportedError as error:
                conversion.refusals.append((None, f"input {value.name!r}: {error}"))
        conversion.inputs = ports([(str(value.name), kind) for value, kind in kinds.items()], inputs=True)

        def serve(*tensors: TfTensor) -> dict[str, TfTensor]:
            parts = iter(tensors)
            inputs = {value: port.receive(parts) for value, port in zip(kinds, conversion.inputs, strict=True)}
            try:
                return _send(conversion, graph.outputs, tracer.run(graph, dict.fromkeys(fed) | inputs))
            except AbandonedError:
                assert tracer.refused or conversion.refusals
            except UnsupportedError as error:
                conversion.refusals.append((None, str(error)))
            return {}

        specs = [spec for port in conversion.inputs for spec in port.specs()]
        conversion.function = tf.function(serve, autograph=False).get_concrete_function(*specs)
    conversion.variables = list(weights.variables.values())
    conversion.random_outputs = random_outputs(graph)
    conversion.refusals += _at_given_nodes(given, tracer.refused.items())
    casts = [
        (node, f"TensorFlow has no kernel for {old}, so it is computed in {new}.") for node, old, new in tracer.casts
    ]
    conversion.casts = _at_given_nodes(given, casts)
    for port in [*conversion.inputs, *conversion.outputs]:
        if port.kind.narrow and port.dtype == port.kind.dtype:
            text = f"TensorFlow cannot cast {port.kind.narrow.name.lower()}, so {port.name!r} is {port.dtype.name}."
            conversion.casts.append((None, text))
    return conversion


def _send(conversion: Conversion, values: Sequence[ir.Value], items: list[Item]) -> dict[str, TfTensor]:
    if not values:
        raise UnsupportedError("the model has no outputs.")
    outputs = {value: _as_inferred(item, value) for value, item in zip(values, items, strict=True)}
    conversion.outputs = ports([(str(v.name), output_kind(item, v)) for v, item in outputs.items()], inputs=False)
    pairs = zip(conversion.outputs, outputs.values(), strict=True)
    return {key: tensor for port, item in pairs for key, tensor in port.send(item).items()}


def _as_inferred(item: Item, value: ir.Value) -> Item:
    """Holds an output to its declared type, and gives it the sizes that onnx can infer and TensorFlow cannot."""
    if not isinstance(value.type, ir.TensorType) or not value.dtype:
        return item
    kind, made = Kind.declared(value.type, value.shape), kind_of(item)
    if not isinstance(item, Tensor) or (kind.dtype, kind.narrow) != (made.dtype, made.narrow):
        raise UnsupportedError(f"output {value.name!r} is declared as {kind}, but computed as {made}.")
    known = tf.TensorShape(made.shape)
    if not known.is_compatible_with(kind.shape) or known.merge_with(kind.shape) == known:
        return item
    return Computed(tf.ensure_shape(item.get(), kind.shape), narrow=item.narrow)


def _at_given_nodes(given: ir.Model, remarks: Iterable[tuple[ir.Node, str]]) -> list[Remark]:
    found: dict[Remark, None] = {}
    paths = None
    for node, text in remarks:
        paths = paths or Paths(given)
        source = None if (path := origin(node)) is None else paths.node(path)
        same = source is not None and source.op_type == node.op_type
        found[source, text if same else f"in the {node.op_type} that it is rewritten to, {text}"] = None
    order = {node: place for place, node in enumerate(scopes.nodes(given))} if found else {}
    return sorted(found, key=lambda remark: -1 if remark[0] is None else order[remark[0]])
