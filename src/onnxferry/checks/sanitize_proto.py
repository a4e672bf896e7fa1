"""Finds the faults that a graph cannot hold, such as a name defined twice, and repairs them so that checking goes on.

Each fault is noted in the metadata of the node or graph that has it, from where `_take_faults` collects it.
"""

import functools
import os
from collections import ChainMap, Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.names import UniqueNames
from onnxferry.graph.scopes import bodies_in, nodes_in_proto, with_nested_protos
from onnxferry.io.lazy_proto import IN_MODEL_FILE
from onnxferry.io.loading import ModelSource, file_within, load_model
from onnxferry.io.tensor_data import TYPE_NUMBERS, header_problem

_KEY = "onnxferry.fault."
# The fields that hold an attribute's value, in the order of their types' numbers.
_VALUE_FIELDS = "f i s t g floats ints strings tensors graphs sparse_tensor sparse_tensors tp type_protos"
_FIELD_TYPES = {name: number for number, name in enumerate(_VALUE_FIELDS.split(), 1)}
_Faults = Iterator[tuple[Any, str, str]]


def load_sanitized(source: ModelSource) -> tuple[ir.Model, list[Diagnostic]]:
    """Loads a model whatever its faults, and lists those that had to be repaired for that."""
    file = Path(source) if isinstance(source, str | os.PathLike) else None
    model = load_model(source, need_data=False, sanitize=lambda proto: _sanitized(proto, file))
    return model, _take_faults(model)


def _sanitized(proto: onnx.ModelProto, path: Path | None) -> onnx.ModelProto:
    """The model itself if it has no such fault, else a repaired copy."""
    if next(_Sanitizer(proto, path).model(), None) is None:
        return proto
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for number, (holder, code, message) in enumerate(_Sanitizer(copy, path).model()):
        holder.metadata_props.add(key=f"{_KEY}{number}", value=f"{code} {message}")
    return copy


def _take_faults(model: ir.Model) -> list[Diagnostic]:
    holders: list[tuple[Any, Any]] = [(node, node) for node in scopes.nodes(model)]
    for graph in scopes.graphs(model):
        holders.append((graph, None if graph is model.graph else graph))
        holders += [
            (value.const_value, value) for value in graph.initializers.values() if value.const_value is not None
        ]
    faults = []
    for holder, place in holders:
        for key in [key for key in holder.metadata_props if key.startswith(_KEY)]:
            code, _, message = holder.metadata_props.pop(key).partition(" ")
            if isinstance(place, ir.Value):
                place.metadata_props.pop(key, None)
            faults.append(Diagnostic(place, message, code))
    return faults


class _Sanitizer:
    """Each fault is repaired only after it has been yielded, so looking for the first one changes nothing."""

    def __init__(self, proto: onnx.ModelProto, path: Path | None) -> None:
        self._path, self._proto = path, proto
        self._inside: dict[str, bool] = {IN_MODEL_FILE: True}

    def model(self) -> _Faults:
        proto = self._proto
        yield from self._graph(proto.graph, proto.graph, ChainMap())
        counts = Counter((function.domain, function.name, function.overload) for function in proto.functions)
        for (domain, name, _), count in counts.items():
            if count > 1:
                yield proto.graph, "duplicate-name", f"the function {domain}::{name} is defined {count} times."
        for function in proto.functions:
            yield from self._nodes(function.node, ChainMap({name: name for name in function.input}))

    def _graph(self, graph: onnx.GraphProto, holder: Any, outer: ChainMap[str, str]) -> _Faults:
        named: dict[str, Any] = {"input": graph.input, "initializer": graph.initializer}
        for kind, items in named.items():
            seen: set[str] = set()
            for item in items:
                if not item.name:
                    yield holder, "malformed", f"an {kind} has no name."
                elif item.name in seen:
                    yield holder, "duplicate-name", f"two {kind}s are named {item.name!r}."
                if not item.name or item.name in seen:
                    item.name = self._fresh(item.name)
                seen.add(item.name)
        for tensor in graph.initializer:
            yield from self._tensor(tensor, tensor)
        infos: list[onnx.ValueInfoProto] = [*graph.input, *graph.output, *graph.value_info]
        for info in infos:
            if (number := info.type.tensor_type.elem_type) not in onnx.TensorProto.DataType.values():
                yield holder, "malformed", f"{info.name!r} has the type number {number}, which onnx does not know."
                info.ClearField("type")
        scope = outer.new_child({item.name: item.name for items in named.values() for item in items})
        yield from self._nodes(graph.node, scope)
        for info in graph.output:
            if scope.get(info.name, info.name) != info.name:
                info.name = scope[info.name]

    def _nodes(self, nodes: Any, scope: ChainMap[str, str]) -> _Faults:
        own: dict[str, str] = scope.maps[0]  # type: ignore[assignment]
        for count, node in enumerate(nodes, 1):
            for place, name in enumerate(node.input):
                if scope.get(name, name) != name:
                    node.input[place] = scope[name]
            yield from self._attributes(node, scope)
            for place, name in enumerate(node.output):
                if name in own:
                    yield node, "duplicate-name", f"its output {name!r} is already defined in this graph."
                    node.output[place] = self._fresh(name)
                elif name and name in scope and scope[name] in _read_by(nodes[:count]):
                    yield node, "shadowed-name", f"its output {name!r} hides an outer value that the body reads too."
                    node.output[place] = self._fresh(name)
                if name:
                    own[name] = node.output[place]

    def _attributes(self, node: onnx.NodeProto, scope: ChainMap[str, str]) -> _Faults:
        seen = set()
        for attribute in list(node.attribute):
            if attribute.name in seen or not attribute.name or not attribute.type:
                cause = "is given twice" if attribute.name in seen else "has no name or no type"
                yield node, "malformed", f"its attribute {attribute.name!r} {cause}."
                node.attribute.remove(attribute)
                continue
            seen.add(attribute.name)
            for field, _ in attribute.ListFields():
                if _FIELD_TYPES.get(field.name, attribute.type) != attribute.type:
                    yield (
                        node,
                        "malformed",
                        f"its attribute {attribute.name!r} holds a value of another type than it states.",
                    )
                    attribute.ClearField(field.name)
            if attribute.HasField("t"):
                yield from self._tensor(attribute.t, node)
            for graph in bodies_in(attribute):
                yield from self._graph(graph, node, scope)

    def _tensor(self, tensor: onnx.TensorProto, holder: Any) -> _Faults:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "") if tensor.data_location == onnx.TensorProto.EXTERNAL else IN_MODEL_FILE
        if location not in self._inside:
            self._inside[location] = self._path is None or bool(file_within(self._path.parent, location, self._path))
        if problem := header_problem(tensor.name, tensor.data_type, tensor.dims):
            yield holder, "tensor-data", f"{problem}."
        elif not all(entries.get(key, "0").isdecimal() for key in ("offset", "length")):
            yield holder, "external-data", f"the offset or length of tensor {tensor.name!r} is not a count of bytes."
        elif not self._inside[location]:
            yield (
                holder,
                "outside-data",
                f"tensor {tensor.name!r} takes its data from {location!r}, outside the model's folder.",
            )
        else:
            return
        tensor.data_type = tensor.data_type if tensor.data_type in TYPE_NUMBERS else onnx.TensorProto.FLOAT
        tensor.dims[:] = map(abs, tensor.dims)
        for field in ("external_data", "data_location", "raw_data"):
            tensor.ClearField(field)

    @functools.cached_property
    def _names(self) -> UniqueNames:
        return UniqueNames({name for node in nodes_in_proto(self._proto) for name in (*node.input, *node.output)})

    def _fresh(self, name: str) -> str:
        return self._names.fresh(f"{name}.renamed")


def _read_by(nodes: Any) -> Iterator[str]:
    return (name for node in with_nested_protos(nodes) for name in node.input)
