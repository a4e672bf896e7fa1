"""Turns a path, a ModelProto or an onnx-ir model into a model of our own, whose weights stay where they are."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxferry.collector import collector_paused
from onnxferry.errors import InputError, UnsupportedError, UsageError, root_cause
from onnxferry.graph import nchwc, scopes
from onnxferry.graph.copying import copy_model
from onnxferry.graph.functions import check_expansion
from onnxferry.graph.labels import label, set_label
from onnxferry.graph.origins import forget_origins
from onnxferry.graph.tensors import details, shared_copy
from onnxferry.io.files import PathLike, first_bytes, reading, refuse_archive
from onnxferry.io.lazy_proto import FIRST_BYTE, IN_MODEL_FILE, CutShortError, nests_too_deep, without_weights
from onnxferry.io.saving import note_sources, tensor_slots
from onnxferry.io.sparse_and_maps import with_stand_ins
from onnxferry.io.tensor_data import StoredTensor, data_problem
from onnxferry.io.text_formats import is_text_model, read_text_model
from onnxferry.logs import silenced

ModelSource = PathLike | onnx.ModelProto | ir.Model

_NOT_A_MODEL = "this is not an ONNX model: "
_HAD_TRAINING = "onnxferry.had_training_info"


def load_model(
    source: ModelSource,
    *,
    need_data: bool = True,
    sanitize: Callable[[onnx.ModelProto], onnx.ModelProto] = lambda proto: proto,
) -> ir.Model:
    """A model that the caller may change. Tensors in files become `StoredTensor`s, and are read when needed.

    Every command loads its model here, so the limits on sparse constants and on functions stand here.
    Without `need_data`, a model loads even if a tensor's data is missing or damaged: see `data_problem`.
    `sanitize` may give another message in place of the model's, before that is turned into a graph.
    """
    with collector_paused():
        if isinstance(source, ir.Model):
            model, path = copy_model(source), None
            forget_origins(model)
        elif isinstance(source, onnx.ModelProto):
            model, path = _deserialize(sanitize(source), "the model"), None
        elif isinstance(source, str | os.PathLike):
            path = Path(source)
            model = _deserialize(sanitize(read_proto(path)), str(path))
            set_label(model, str(path))
            note_sources(model, [path])
        else:
            raise UsageError(f"a model is a path, a ModelProto or an onnx_ir.Model, not {type(source).__name__}.")
        check_expansion(model)
        _locate_data(model, path, need_data)
        if isinstance(source, onnx.ModelProto):
            for slot in tensor_slots(model):
                slot.put(shared_copy(slot.tensor))
        if nchwc.NCHWC in model.opset_imports:
            # Damaged filters are reported where they are needed.
            with suppress(InputError):
                nchwc.note_block_size(scopes.nodes(model))
    return model


def lost_on_loading(model: ir.Model) -> list[str]:
    """A warning for each part of its source that a loaded model cannot hold."""
    lost = "the model's training_info is dropped. The result is for inference, and computes what the main graph did."
    return [lost] if model.meta.get(_HAD_TRAINING) else []


def read_proto(path: Path) -> onnx.ModelProto:
    """The file's message. A large tensor is marked as external data at `lazy_proto.IN_MODEL_FILE`."""
    with reading(path):
        if path.is_dir():
            raise InputError(f"{path}: this is a folder. Give an ONNX file, which `from-lbann` or `from-tf` can make.")
        head = first_bytes(path)
        with path.open("rb") as file:
            try:
                data = read_text_model(path) if is_text_model(path) else without_weights(file)
                proto = _parse(data, path)
            except (ValueError, DecodeError) as error:
                refuse_archive(path, _NOT_A_MODEL)
                if isinstance(error, CutShortError) and head.startswith(FIRST_BYTE):
                    raise InputError(f"{path}: the file is cut short. Copy or download it again.") from error
                raise InputError(f"{path}: this is not an ONNX model, or it is damaged.") from error
    if not proto.HasField("graph"):
        refuse_archive(path, _NOT_A_MODEL)
        raise InputError(f"{path}: this is not an ONNX model, or it is cut short: it holds no graph.")
    return proto


def _parse(data: bytes, path: Path) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if nests_too_deep(data):
            raise UnsupportedError(
                f"{path}: the model nests too deep. protobuf reads 100 levels, which is about 30 bodies inside each "
                "other. Export it with less nesting."
            ) from error
        raise


def _deserialize(proto: onnx.ModelProto, name: str) -> ir.Model:
    try:
        # onnx-ir logs the faults that it tolerates. Commands report those in their own words.
        with silenced("onnx_ir.serde"):
            model = ir.serde.deserialize_model(with_stand_ins(proto))
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error}") from error
    except (ir.serde.SerdeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{name}: the graph is malformed: {root_cause(error)}") from error
    _decode_names(model)
    if proto.training_info:
        model.meta[_HAD_TRAINING] = True
    for imports in [model.opset_imports, *(function.opset_imports for function in model.functions.values())]:
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
    return model


def _decode_names(model: ir.Model) -> None:
    """protobuf hands over a name that is not UTF-8 as bytes. It becomes text, with those bytes escaped."""

    def decode(holder: object, *fields: str) -> None:
        for field in fields:
            if isinstance(name := getattr(holder, field), bytes):
                setattr(holder, field, name.decode(errors="backslashreplace"))

    for graph in scopes.graphs(model):
        decode(graph, "name")
        for value in [*graph.inputs, *graph.initializers.values(), *graph.outputs]:
            decode(value, "name")
        for node in filter(_has_bytes, graph):
            decode(node, "name", "op_type", "domain")
            for value in filter(None, (*node.inputs, *node.outputs)):
                decode(value, "name")
            for name in [name for name in node.attributes if isinstance(name, bytes)]:
                decode(attribute := node.attributes.pop(name), "name")
                node.attributes.add(attribute)


def _has_bytes(node: ir.Node) -> bool:
    names = [value.name for value in (*node.inputs, *node.outputs) if value is not None]
    return bytes in map(type, (node.name, node.op_type, node.domain, *node.attributes, *names))


def _locate_data(model: ir.Model, path: Path | None, need_data: bool) -> None:
    files: dict[tuple[str, str], Path] = {}
    for slot in list(tensor_slots(model)):
        tensor = slot.tensor
        if not isinstance(tensor, ir.ExternalTensor):
            if need_data and (problem := data_problem(tensor)):
                raise InputError(f"{label(model)}: {problem}. Export the model again.")
            continue
        if not isinstance(tensor, StoredTensor):
            key = os.fspath(tensor.base_dir), os.fspath(tensor.location)
            if key not in files:
                files[key] = _data_file(tensor, path, label(model))
            file = files[key]
            if min(tensor.offset or 0, tensor.length or 0, *tensor.shape.numpy()) < 0:
                raise InputError(f"{label(model)}: tensor {tensor.name!r} has a negative size or offset.")
            # ONNX Runtime reads a length of 0 as none.
            place = file.name, tensor.offset, tensor.length or None
            tensor = StoredTensor(*place, tensor.dtype, shape=tensor.shape, base_dir=file.parent, **details(tensor))
            slot.put(tensor)
        with reading(Path(tensor.path)):
            if need_data and (problem := tensor.problem()):
                raise InputError(f"{label(model)}: {problem}. Put the model's whole data beside it.")
    note_sources(model, files.values())


def _data_file(tensor: ir.ExternalTensor, path: Path | None, name: str) -> Path:
    location = os.fspath(tensor.location)
    if path is not None and location == IN_MODEL_FILE:
        return path.resolve()
    if path is None and not tensor.base_dir:
        raise InputError(
            f"{name}: the data of tensor {tensor.name!r} is in the file {location!r}, in an unknown folder. "
            "Give the model's path instead."
        )
    folder = Path(tensor.base_dir) if path is None else path.parent
    if (file := file_within(folder, location, path)) is not None:
        return file
    raise InputError(
        f"{name}: tensor {tensor.name!r} takes its data from {location!r}, outside the model's folder. "
        "That is refused, since it would let a model read any file."
    )


def file_within(folder: Path, location: str, path: Path | None) -> Path | None:
    """The file that external data names. None if it is outside the folder of the model, whose file is `path`."""
    if "\0" in location or Path(location).is_absolute() or os.path.normpath(location).startswith(os.pardir + os.sep):
        return None
    # A download cache keeps a model and its data as links into one folder.
    homes = [folder.resolve(), *([] if path is None else [path.resolve().parent])]
    file = Path(os.path.realpath(folder / location))
    return file if any(file.is_relative_to(home) for home in homes) else None
