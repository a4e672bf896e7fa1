"""Turns an ONNX model into a LiteRT file, or tells all that stands in the way."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxferry.collector import collector_paused
from onnxferry.errors import UnsupportedError
from onnxferry.graph.diagnostics import Diagnostic, format_refusal
from onnxferry.graph.labels import label
from onnxferry.ops.registry import Registry
from onnxferry.runtime.defaults import converted_as_needed, refuse_weights
from onnxferry.runtime.remote import Side, Values
from onnxferry.runtime.sessions import Session
from onnxferry.targets.base import Target
from onnxferry.targets.converted import Converted
from onnxferry.tensorflow.conversion import trace
from onnxferry.tensorflow.library import working
from onnxferry.tensorflow.litert import litert_session, litert_side
from onnxferry.tensorflow.profile import LiteRtProfile
from onnxferry.tensorflow.signature import SIGNATURE, Port
from onnxferry.tensorflow.to_tflite.flatbuffer import serialize
from onnxferry.tensorflow.to_tflite.fusions import fuse
from onnxferry.tensorflow.to_tflite.graph import LiteSubgraph, LiteTensor
from onnxferry.tensorflow.to_tflite.kernels import STORABLE, cast, copied
from onnxferry.tensorflow.to_tflite.walking import REFUSED, GraphWalker, held_dtype, subgraph


@dataclass
class LiteConversion:
    inputs: list[Port]
    outputs: list[Port]
    refusals: list[Diagnostic]
    graph: LiteSubgraph | None = None
    #: How often each built-in op occurs.
    operators: Counter[str] = field(default_factory=Counter)

    def content(self) -> bytes:
        assert self.graph is not None
        inputs = {port.keys[0]: x for port, x in zip(self.inputs, self.graph.inputs, strict=True)}
        outputs = {port.keys[0]: x for port, x in zip(self.outputs, self.graph.outputs, strict=True)}
        for key, x in (*inputs.items(), *outputs.items()):
            x.name = key
        try:
            with collector_paused():
                return serialize(self.graph, inputs, outputs)
        except UnsupportedError as error:
            raise UnsupportedError(f"the model cannot be written for LiteRT: {error}") from error

    def own_inputs(self, feeds: Values) -> Values:
        refuse_weights([port.name for port in self.inputs], feeds)
        return {port.keys[0]: port.encode(feeds[port.name])[0] for port in self.inputs}

    def usual_outputs(self, results: Values) -> Values:
        return {port.name: port.decode([results[port.keys[0]]]) for port in self.outputs}

    def write(self, path: Path) -> Side:
        """Writes the file, lets go of the weights, and returns the file as a side of the proof."""
        path.write_bytes(self.content())
        self.graph = None
        return litert_side(path, SIGNATURE).adapted(self.own_inputs, self.usual_outputs)


def convert(
    model: ir.Model, registry: Registry, channels_last: Collection[str] = (), overridden: Collection[str] = ()
) -> LiteConversion:
    """Converts a model, which it leaves unchanged, or refuses with all that stands in the way."""
    conversion = _lowered(model, registry, channels_last, overridden)
    if conversion.refusals:
        heading = f"{label(model)}: cannot be converted to LiteRT's built-in ops:"
        raise UnsupportedError(format_refusal(heading, conversion.refusals, most_paths=50))
    assert conversion.graph is not None
    with collector_paused():
        for graph in list(conversion.graph.nested()):
            fuse(graph)
            conversion.operators.update(operator.name for operator in graph.operators())
    return conversion


def _lowered(
    model: ir.Model, registry: Registry, channels_last: Collection[str] = (), overridden: Collection[str] = ()
) -> LiteConversion:
    profile = LiteRtProfile()
    traced = trace(model, registry, profile, overridden, channels_last)
    conversion = LiteConversion(traced.inputs, traced.outputs, traced.refusals)
    unfit = [Diagnostic(None, fault) for port in [*traced.inputs, *traced.outputs] if (fault := _port_fault(port))]
    conversion.refusals += unfit
    if unfit or not traced.outputs:
        return conversion
    function, inputs = traced.function, [_tensor_for(port) for port in traced.inputs]
    pairs = zip(function.graph.inputs, inputs, strict=True)
    returned = dict(zip(sorted(function.structured_outputs), function.graph.outputs, strict=True))
    with working(), collector_paused():
        arguments = [(x, cast(given, held_dtype(x.dtype))) for x, given in pairs]
        results = GraphWalker(profile).walk(function.graph, arguments, [returned[p.keys[0]] for p in traced.outputs])
    typed = [
        y if y.made_by(REFUSED) else cast(y, port.dtype.as_numpy_dtype)
        for y, port in zip(results, traced.outputs, strict=True)
    ]
    # LiteRT's Python runner fails on an empty output, unless a reshape has given it memory.
    conversion.graph = subgraph(inputs, [y if y.count or y.made_by("RESHAPE") else copied(y) for y in typed])
    refused = [op.options for graph in conversion.graph.nested() for op in graph.operators() if op.name == REFUSED]
    causes = {fault["node"]: fault["cause"] for fault in reversed(refused) if fault["cause"]}
    conversion.refusals += traced.in_original(Diagnostic(node, cause) for node, cause in causes.items())
    return conversion


def _tensor_for(port: Port) -> LiteTensor:
    return LiteTensor(np.dtype(port.dtype.as_numpy_dtype), tuple(port.specs()[0].shape.as_list()))


def _port_fault(port: Port) -> str | None:
    if port.kind.sequence or port.kind.optional or port.dtype.name not in STORABLE:
        kind = "an optional" if port.kind.optional else port.kind
        return f"{port.name!r} is {kind}, which LiteRT's built-in ops do not take."
    if port.kind.shape is None:
        return f"LiteRT needs the rank of {port.name!r}. Declare it, or give the inputs' shapes with --shape."
    return None


def unsupported(model: ir.Model, registry: Registry) -> list[Diagnostic]:
    """All that `to-tflite` refuses."""
    return _lowered(model, registry).refusals


def target() -> Target:
    return Converted("tflite", "the LiteRT converter", unsupported, has_sequences=False)


@contextmanager
def runtime(model: ir.Model, registry: Registry) -> Iterator[Session]:
    """Converts the model in memory."""

    def opened(overridden: frozenset[str]) -> Session:
        conversion = convert(model, registry, overridden=overridden)
        session = litert_session(conversion.content(), SIGNATURE)
        conversion.graph = None
        return lambda feeds: conversion.usual_outputs(session(conversion.own_inputs(dict(feeds))))

    yield converted_as_needed(model, opened)
