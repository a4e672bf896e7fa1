"""Holds a written experiment against LBANN's schema and graph rules, with none of onnxferry's own reader.

fields.tsv has the type of each field that concerns us, in both releases. Protobuf's own parser reads the file with it.
"""

import functools
import math
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory, text_format, wrappers_pb2

Field = descriptor_pb2.FieldDescriptorProto
RELEASES = ("0.104", "0.105")
GPU_ONLY = {"permute", "upsample", "multidim_reduction", "uniform_hash", "gru"}
CPU_ONLY = {"argmax", "argmin", "unpooling", "rotation", "cutout", "composite_image_transformation"}
COMMON = {
    "name",
    "parents",
    "children",
    "weights",
    "device_allocation",
    "datatype",
    "hint_layer",
    "data_layout",
    "freeze",
}


@functools.cache
def schema(release):
    rows = [line.split("\t") for line in Path(__file__).with_name("fields.tsv").read_text().splitlines()]
    declared = defaultdict(dict)
    for row in rows[1:]:
        if (kind := row[rows[0].index(release)]) != "-":
            declared[row[0]][row[1]] = kind
    pool = descriptor_pool.DescriptorPool()
    file = descriptor_pb2.FileDescriptorProto(name="lbann.proto", package="lbann_data", syntax="proto3")
    for module in (any_pb2, wrappers_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        file.dependency.append(module.DESCRIPTOR.name)
    enums = {name for name, fields in declared.items() if "enum value" in fields.values()}
    used = {kind.removeprefix("repeated ") for fields in declared.values() for kind in fields.values()}
    for name in sorted(declared.keys() | {kind for kind in used if kind[0].isupper() and not _is_google(kind)}):
        if name in enums:
            # In text, only the default's number matters.
            names = sorted(declared[name], key=lambda value: not value.startswith("DEFAULT"))
            values = [{"name": value, "number": number} for number, value in enumerate(names)]
            file.enum_type.add(name=name, value=values)
            continue
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(declared[name].items(), 1):
            if kind != "no fields":
                message.field.append(_field(field, number, kind, enums))
    pool.Add(file)
    return pool


def _is_google(kind):
    return kind == "Any" or re.fullmatch(r"(Bool|U?Int64|Double)Value", kind)


def _field(name, number, kind, enums):
    label = Field.LABEL_REPEATED if kind.startswith("repeated ") else Field.LABEL_OPTIONAL
    kind = kind.removeprefix("repeated ")
    if kind[0].islower():
        return Field(name=name, number=number, label=label, type=getattr(Field, f"TYPE_{kind.upper()}"))
    full = f".{'google.protobuf' if _is_google(kind) else 'lbann_data'}.{kind}"
    return Field(
        name=name,
        number=number,
        label=label,
        type=Field.TYPE_ENUM if kind in enums else Field.TYPE_MESSAGE,
        type_name=full,
    )


def parse(folder, release="0.105"):
    pool = schema(release)
    root = message_factory.GetMessageClass(pool.FindMessageTypeByName("lbann_data.LbannPB"))
    return text_format.Parse((folder / "experiment.prototext").read_text(), root(), descriptor_pool=pool)


def kind_of(layer):
    """The layer's type, or its operator's."""
    (kind,) = (field.name for field, _ in layer.ListFields() if field.name not in COMMON)
    if kind != "operator_layer":
        return kind
    (operator,) = layer.operator_layer.ops
    return operator.parameters.TypeName().removeprefix("lbann_data.")


def check_rules(folder, device, releases=RELEASES):
    for release in releases:
        experiment = parse(folder, release)
    assert experiment.HasField("optimizer")
    assert {reader.role for reader in experiment.data_reader.reader} == {"train", "test"}
    model, layers, readers = experiment.model, {}, defaultdict(list)
    assert model.disable_cuda == (device == "cpu")
    for layer in model.layer:
        assert re.fullmatch(r"\S+", layer.name)
        assert layer.name not in layers
        assert len(set(layer.parents)) == len(layer.parents), "LBANN drops a repeated parent"
        assert all(name in layers for name in [*layer.parents, *filter(None, [layer.hint_layer])])
        layers[layer.name] = layer
        for parent in layer.parents:
            readers[parent].append(layer.name)
        _check_device(layer, device)
    for layer in model.layer:
        if kind_of(layer) == "slice":
            assert sorted(layer.children) == sorted(readers[layer.name])
            assert len(layer.children) == len(layer.slice.slice_points) - 1
        assert kind_of(layer) != "sum" or len(layer.parents) > 1, "LBANN stops at a sum of one parent"
        assert kind_of(layer) not in ("dummy", "evaluation") or not readers[layer.name]
    assert {name for layer in model.layer for name in layer.weights} == {weights.name for weights in model.weights}
    for weights in model.weights:
        array = np.load(folder / weights.initializer.numpy_initializer.file)
        assert array.dtype in ("<f4", "<f8")
        assert array.flags.c_contiguous
        assert array.ndim
    return experiment


def _check_device(layer, device):
    kind = kind_of(layer)
    on_cpu, on_gpu = (
        device != "gpu" or layer.device_allocation == "cpu",
        device != "cpu" and not layer.device_allocation,
    )
    if kind.endswith("Operator"):
        (operator,) = layer.operator_layer.ops
        named = operator.DESCRIPTOR.fields_by_name["device_allocation"].enum_type.values_by_number
        assert (named[operator.device_allocation].name == "CPU") == (not on_gpu)
    grouped = layer.convolution.groups.value > 1 or math.prod(layer.convolution.dilation) > 1
    assert layer.deconvolution.groups.value <= 1
    assert math.prod(layer.deconvolution.dilation) == 1
    assert not (on_gpu and kind in CPU_ONLY)
    if on_cpu:
        assert kind not in GPU_ONLY
        assert not grouped
        assert layer.pooling.pool_mode != "average_no_pad"
        assert layer.softmax.softmax_mode != "channel"


def check_ranks(experiment, ranks):
    """`ranks` is the number of dims of each layer's output. Some layers take only a few."""
    limits = {"slice": 3, "concatenation": 3, "tessellate": 3, "matmul": 3, "gather": 2, "scatter": 2}
    for layer in experiment.model.layer:
        assert ranks.get(layer.name, 0) <= limits.get(kind_of(layer), 16), layer.name
