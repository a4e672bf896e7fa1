"""Writes a model: checked first, whole or not at all, with its tensors streamed so that memory stays small."""

import io
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxferry import progress
from onnxferry.collector import collector_paused
from onnxferry.errors import InputError, OutputError, UnsupportedError, one_line, root_cause
from onnxferry.graph import scopes
from onnxferry.graph.schemas import ONNX_ERRORS
from onnxferry.graph.tensors import LARGE_TENSOR_BYTES, details
from onnxferry.io.files import check_output, reading, replacing
from onnxferry.io.lazy_proto import field_header
from onnxferry.io.sparse_and_maps import restore_maps
from onnxferry.io.tensor_data import StoredTensor
from onnxferry.io.text_formats import as_text, format_for

# A model that would pass this size gets its weights in a second file. protobuf stops at 2 GiB.
SINGLE_FILE_BYTES = 2**31 - 2**24
# Lets a runtime map a big tensor straight from the file, on Windows too.
_ALIGNMENT, _ALIGNED_FROM_BYTES = 2**16, 2**20
# onnx's checker does not look for a file whose name starts with this.
_PLACEHOLDER = "#"
_GRAPH_FIELD, _INITIALIZER_FIELD, _RAW_DATA_FIELD = 7, 5, 9
_SOURCES = "onnxferry.sources"


def note_sources(model: ir.Model, files: Iterable[Path]) -> None:
    """Records the files that a model was made from, so that saving it never replaces one."""
    model.meta[_SOURCES] = [*sources_of(model), *(file.absolute() for file in files)]


def sources_of(model: ir.Model) -> list[Path]:
    """The files that `note_sources` recorded."""
    return list(model.meta.get(_SOURCES, ()))


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """The model without the data of its large tensors. onnx's checker and shape inference take it, at any size."""
    with collector_paused(), _large_tensors_set_aside(model):
        return _serialized(model)


def serialized_if_small(model: ir.Model) -> bytes | None:
    """None if the model has a tensor that is to be streamed."""
    with collector_paused(), _large_tensors_set_aside(model) as tensors:
        proto = None if tensors else _serialized(model)
    return proto.SerializeToString() if proto is not None and proto.ByteSize() <= SINGLE_FILE_BYTES else None


def save_model(model: ir.Model, path: Path, *, check: bool = True, external_data: bool | None = None) -> list[Path]:
    """Writes the model in the format of the path's suffix, and returns the files written.

    `external_data` None decides by size.
    """
    with collector_paused(), _large_tensors_set_aside(model) as tensors:
        proto = _serialized(model)
    stubs = [(stub, tensors[int(_entry(stub, "offset"))]) for stub in _stubs(proto)] if tensors else []
    sources = [*sources_of(model), *(Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor))]
    check_output(path, sources)
    if proto.ByteSize() > SINGLE_FILE_BYTES:
        raise UnsupportedError(f"{path}: even without its weights the model passes protobuf's limit of 2 GiB.")
    if check and (cause := full_check(proto)):
        raise InputError(f"{path}: not written, because the model fails onnx's full check: {cause[:600]}")
    total = sum(tensor.nbytes for _, tensor in stubs)
    if external_data is None:
        external_data = proto.ByteSize() + total > SINGLE_FILE_BYTES
    elif not external_data and proto.ByteSize() + total > SINGLE_FILE_BYTES:
        raise UnsupportedError(f"{path}: the model passes protobuf's limit of 2 GiB, so it needs external data.")
    paths = [path, path.with_name(f"{path.name}.data")] if external_data and stubs else [path]
    if len(paths) > 1:
        _check_data_file(paths[1], path, sources)
    with replacing(*paths) as drafts, progress.task(f"Writing {path.name}", total) as advance:
        if len(paths) == 1:
            with _OutputFile(drafts[0], advance) as file:
                _write_single_file(file, proto, stubs)
        else:
            with _OutputFile(drafts[1], advance) as file:
                _write_external_data(file, paths[1].name, stubs)
            drafts[0].write_bytes(proto.SerializeToString())
        if format_for(path) is not None:
            drafts[0].write_bytes(as_text(onnx.ModelProto.FromString(drafts[0].read_bytes()), path))
    return paths


def _check_data_file(data: Path, path: Path, sources: Iterable[Path]) -> None:
    """The user named only the model's file, so a data file is replaced only along with a model that refers to it."""
    check_output(data, sources)
    if data.exists() and not _mentions(path, os.fsencode(data.name)):
        raise OutputError(
            f"{data}: the weights would replace this file, which does not belong to an earlier {path.name}. "
            "Move it away, or choose another name for the model."
        )


def _mentions(path: Path, text: bytes) -> bool:
    with reading(path):
        if not path.exists() or not path.stat().st_size:
            return False
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(text) >= 0


def _serialized(model: ir.Model) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise InputError(f"the model is damaged, as by a name that is not UTF-8: {root_cause(error)}") from error
    restore_maps(proto)
    return proto


class _OutputFile(io.BufferedRandom):
    """An empty draft. A tensor that takes long to write reports its progress through `advance`."""

    def __init__(self, path: Path, advance: progress.Advance) -> None:
        # After a truncation, ext4 would write all data to the disk when the file is closed.
        super().__init__(io.FileIO(path, "r+"), buffer_size=1 << 18)
        self._show = advance
        self._reported: list[int] = []

    def advance(self, amount: int) -> None:
        self._reported.append(amount)
        self._show(amount)

    def write_tensor(self, tensor: Any) -> None:
        start = self.tell()
        self._reported.clear()
        tensor.tofile(self)
        if self.tell() - start != tensor.nbytes:
            raise InputError(
                f"tensor {tensor.name!r} holds {self.tell() - start} bytes, but its shape needs {tensor.nbytes}."
            )
        self._show(tensor.nbytes - sum(self._reported))


@dataclass
class TensorSlot:
    """A place in the model that holds a tensor."""

    tensor: ir.TensorProtocol
    holder: ir.Value | ir.Node
    attribute: ir.Attr | None = None

    def put(self, tensor: ir.TensorProtocol) -> None:
        if isinstance(self.holder, ir.Value):
            self.holder.const_value = tensor
        elif self.attribute is not None:
            name = self.attribute.name
            self.holder.attributes[name] = self.attribute if tensor is self.tensor else ir.AttrTensor(name, tensor)


def tensor_slots(model: ir.Model) -> Iterator[TensorSlot]:
    for graph in scopes.graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield TensorSlot(value.const_value, value)
        for node in graph:
            for attribute in node.attributes.data.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield TensorSlot(attribute.value, node, attribute)


@contextmanager
def _large_tensors_set_aside(model: ir.Model) -> Iterator[list[ir.TensorProtocol]]:
    """Puts a stub in each large tensor's place, whose offset is the tensor's index in the list that is yielded."""
    slots = [slot for slot in tensor_slots(model) if slot.tensor.dtype != ir.DataType.STRING]
    tensors: list[ir.TensorProtocol] = []
    try:
        for slot in slots:
            tensor = slot.tensor
            if tensor.nbytes >= LARGE_TENSOR_BYTES or (isinstance(tensor, StoredTensor) and tensor.problem()):
                described = {"shape": ir.Shape(tensor.shape.numpy()), **details(tensor)}
                slot.put(ir.ExternalTensor(_PLACEHOLDER, len(tensors), None, tensor.dtype, **described))
                tensors.append(tensor)
            elif isinstance(tensor, ir.ExternalTensor):
                slot.put(ir.Tensor(tensor.numpy().copy(), tensor.dtype, **details(tensor)))
            elif isinstance(tensor, ir.LazyTensor):
                # Read here, since the serializer would bury a refusal under errors of its own.
                slot.put(ir.Tensor(tensor.numpy(), tensor.dtype, **details(tensor)))
        yield tensors
    finally:
        for slot in slots:
            slot.put(slot.tensor)


def _stubs(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for tensor in scopes.tensors_in_proto(proto) if _entry(tensor, "location") == _PLACEHOLDER)


def _entry(tensor: onnx.TensorProto, key: str) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == key), "")


def full_check(model: ir.Model | onnx.ModelProto, *, custom_domains: bool = False) -> str | None:
    """What onnx's full check says against a model of any size, if anything."""
    try:
        proto = skeleton(model) if isinstance(model, ir.Model) else model
        onnx.checker.check_model(proto, full_check=True, check_custom_domain=custom_domains)
    except ONNX_ERRORS as error:
        return one_line(error) or type(error).__name__
    return None


def _write_external_data(file: _OutputFile, location: str, stubs: list[tuple[onnx.TensorProto, Any]]) -> None:
    for stub, tensor in stubs:
        if tensor.nbytes >= _ALIGNED_FROM_BYTES:
            file.write(bytes(-file.tell() % _ALIGNMENT))
        del stub.external_data[:]
        for key, value in (("location", location), ("offset", file.tell()), ("length", tensor.nbytes)):
            stub.external_data.add(key=key, value=str(value))
        file.write_tensor(tensor)


def _write_single_file(file: _OutputFile, proto: onnx.ModelProto, stubs: list[tuple[onnx.TensorProto, Any]]) -> None:
    """Writes the graph's initializers last and by hand, so that their data never has to be in memory."""
    initializers = proto.graph.initializer
    top_level = sum(_entry(tensor, "location") == _PLACEHOLDER for tensor in initializers)
    streamed = {stub.name: tensor for stub, tensor in stubs[:top_level]}
    for index, (stub, tensor) in enumerate(stubs):
        stub.ClearField("external_data")
        stub.ClearField("data_location")
        if index >= top_level:
            stub.raw_data = tensor.tobytes()
    records = []
    for initializer in initializers:
        tensor = streamed.get(initializer.name)
        size = 0 if tensor is None else tensor.nbytes
        head = initializer.SerializeToString() + (b"" if tensor is None else field_header(_RAW_DATA_FIELD, size))
        records.append((field_header(_INITIALIZER_FIELD, len(head) + size) + head, tensor, size))
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    file.write(proto.SerializeToString())
    file.write(field_header(_GRAPH_FIELD, len(graph) + sum(len(head) + size for head, _, size in records)))
    file.write(graph)
    for head, tensor, _ in records:
        file.write(head)
        if tensor is not None:
            file.write_tensor(tensor)
