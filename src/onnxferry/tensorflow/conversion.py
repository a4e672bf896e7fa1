"""Turns an ONNX model into one TensorFlow function, which the backend runs and a SavedModel holds."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from onnxferry.analysis.result import SMALL
from onnxferry.analysis.sharing import part_aliases, part_uniform_weights
from onnxferry.analysis.types import dims
from onnxferry.collector import collector_paused
from onnxferry.data import Array, Data
from onnxferry.errors import InputError, RunError, UnsupportedError, check_choice, did_you_mean, listed
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.graph.diagnostics import Diagnostic, format_refusal, root_causes
from onnxferry.graph.labels import label
from onnxferry.graph.randomness import random_outputs
from onnxferry.graph.tensors import array_of
from onnxferry.ops.registry import Registry
from onnxferry.tensorflow.call import AbandonedError
from onnxferry.tensorflow.containers import Item, ValueSpec, kind_of
from onnxferry.tensorflow.library import TfTensor, cause_of, tf, working
from onnxferry.tensorflow.preparation import prepare_for_tensorflow
from onnxferry.tensorflow.profile import TfProfile
from onnxferry.tensorflow.signature import Port, output_kind, ports
from onnxferry.tensorflow.tensors import Computed, Labelled, TensorOperand
from onnxferry.tensorflow.tracing import Tracer


@dataclass
class TfConversion:
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    #: Takes the inputs' tensors in order, and returns the outputs' by key.
    function: Any = None
    variables: list[Any] = field(default_factory=list)
    refusals: list[Diagnostic] = field(default_factory=list)
    #: Where a type is computed in another.
    casts: list[Diagnostic] = field(default_factory=list)
    #: The outputs that depend on random numbers.
    random_outputs: set[str] = field(default_factory=set)
    #: The same model with the inputs that have small defaults, and those defaults by name.
    with_defaults: "TfConversion | None" = None
    defaults: dict[str, Array] = field(default_factory=dict)
    #: Turns faults of the nodes that were traced into faults of the model's own nodes.
    in_original: Callable[[Iterable[Diagnostic]], list[Diagnostic]] = list

    def run(self, feeds: Mapping[str, Data], function: Callable[..., Any] | None = None) -> dict[str, Data]:
        """Runs the function, or another with its signature, on inputs that `checked_feeds` has passed."""
        arrays = [array for port in self.inputs for array in port.encode(feeds.get(port.name))]
        try:
            with working():
                results = (function or self.function)(*map(tf.constant, arrays))
        except tf.errors.OpError as error:
            place = f" at {error.node_def.name}" if error.node_def is not None and error.node_def.name else ""
            raise RunError(f"TensorFlow cannot run the model{place}: {cause_of(error)}") from error
        return {port.name: port.decode([results[key].numpy() for key in port.keys]) for port in self.outputs}


def convert(
    model: ir.Model,
    registry: Registry,
    device: str = "cpu",
    *,
    casts: bool = True,
    overridden: Collection[str] = (),
    channels_last: Collection[str] = (),
    optional: bool = False,
) -> TfConversion:
    """Converts a model, which it leaves unchanged, or refuses with all that stands in the way.

    An input with an initializer is a weight, unless it is among `overridden`. With `optional`, a second function
    takes the small ones too, if the model converts without knowing them.
    """
    check_choice("device", device, ("cpu", "gpu"))
    profile = TfProfile(device=device)
    conversion = trace(model, registry, profile, overridden, channels_last)
    forbidden = (
        [] if casts else [replace(cast, message=f"{cast.message} Casts are forbidden.") for cast in conversion.casts]
    )
    if faults := conversion.refusals + forbidden:
        heading = f"{label(model)}: cannot be converted to TensorFlow:"
        raise UnsupportedError(format_refusal(heading, faults, most_paths=50))
    if optional and model.ir_version >= FREE_INITIALIZERS:
        given = {str(value.name): value.const_value for value in model.graph.inputs if value.is_initializer()}
        conversion.defaults = {name: array_of(x) for name, x in given.items() if x is not None and x.size <= SMALL}
    if (
        conversion.defaults
        and not (second := trace(model, registry, profile, conversion.defaults, channels_last)).refusals
    ):
        conversion.with_defaults, conversion.variables = second, second.variables
    return conversion


def trace(
    given: ir.Model,
    registry: Registry,
    profile: TfProfile,
    overridden: Collection[str] = (),
    channels_last: Collection[str] = (),
) -> TfConversion:
    """Converts as much as it can. The function is of use only if there are no refusals."""
    with working(), collector_paused():
        prepared = prepare_for_tensorflow(given, registry, overridden)
        graph, conversion = prepared.model.graph, TfConversion(in_original=prepared.in_original)
        # This matters only to training. It would make a LiteRT file larger.
        if not profile.weights.dry and not profile.built_in_only:
            part_aliases(prepared.model)
            part_uniform_weights(prepared.model)
        profile.weights.dry |= bool(prepared.live_refusals)
        tracer = Tracer(prepared, profile)
        fed = list(graph.inputs)
        names = [str(value.name) for value in (*fed, *graph.outputs)]
        if unknown := [name for name in channels_last if name not in names]:
            hint = did_you_mean(str(unknown[0]), names) or f" It has {listed(names)}."
            raise InputError(f"--channels-last: {label(given)} has no input or output {unknown[0]!r}.{hint}")
        kinds = {}
        for value in fed:
            try:
                kinds[value] = ValueSpec.declared(value.type, dims(value))
            except UnsupportedError as error:
                conversion.refusals.append(Diagnostic(None, f"input {value.name!r}: {error}"))
        conversion.inputs = ports(
            [(str(value.name), kind) for value, kind in kinds.items()], channels_last, inputs=True
        )

        def serve(*tensors: TfTensor) -> dict[str, TfTensor]:
            parts = iter(tensors)
            inputs = {value: port.receive(parts) for value, port in zip(kinds, conversion.inputs, strict=True)}
            try:
                return _send(conversion, graph.outputs, tracer.run(graph, dict.fromkeys(fed) | inputs), channels_last)
            except AbandonedError:
                assert prepared.refused or tracer.refused or conversion.refusals
            except UnsupportedError as error:
                conversion.refusals.append(Diagnostic(None, str(error)))
            return {}

        specs = [spec for port in conversion.inputs for spec in port.specs()]
        conversion.function = tf.function(serve, autograph=False).get_concrete_function(*specs)
    conversion.variables = list(profile.weights.variables.values())
    conversion.random_outputs = random_outputs(graph)
    conversion.refusals += prepared.in_original(root_causes(list((prepared.live_refusals | tracer.refused).values())))
    conversion.casts = prepared.in_original(
        Diagnostic(node, f"TensorFlow has no kernel for {old}, so it is computed in {new}.")
        for node, old, new in tracer.casts
    )
    for port in [*conversion.inputs, *conversion.outputs]:
        if port.kind.narrow and port.dtype == port.kind.dtype:
            text = f"TensorFlow cannot cast {port.kind.narrow.name.lower()}, so {port.name!r} is {port.dtype.name}."
            conversion.casts.append(Diagnostic(None, text))
    return conversion


def _send(
    conversion: TfConversion, values: Sequence[ir.Value], items: list[Item], channels_last: Collection[str]
) -> dict[str, TfTensor]:
    if not values:
        raise UnsupportedError("the model has no outputs.")
    outputs = {value: _as_inferred(item, value) for value, item in zip(values, items, strict=True)}
    conversion.outputs = ports(
        [(str(v.name), output_kind(item, v)) for v, item in outputs.items()], channels_last, inputs=False
    )
    conversion.outputs = [
        replace(port, labels=item.labels) if isinstance(item, Labelled) else port
        for port, item in zip(conversion.outputs, outputs.values(), strict=True)
    ]
    pairs = zip(conversion.outputs, outputs.values(), strict=True)
    return {key: tensor for port, item in pairs for key, tensor in port.send(item).items()}


def _as_inferred(item: Item, value: ir.Value) -> Item:
    """Checks an output's declared type, and gives it the sizes that onnx can infer and TensorFlow cannot."""
    if not isinstance(value.type, ir.TensorType) or not value.dtype:
        return item
    kind, made = ValueSpec.declared(value.type, dims(value)), kind_of(item)
    if not isinstance(item, TensorOperand) or (kind.dtype, kind.narrow) != (made.dtype, made.narrow):
        raise UnsupportedError(f"output {value.name!r} is declared as {kind}, but computed as {made}.")
    known = tf.TensorShape(made.shape)
    if not known.is_compatible_with(kind.shape) or known.merge_with(kind.shape) == known:
        return item
    shape = kind.shape if kind.shape is None or item.order is None else [kind.shape[axis] for axis in item.order]
    return Computed(tf.ensure_shape(item.get(item.order), shape), item.order, narrow=item.narrow)
