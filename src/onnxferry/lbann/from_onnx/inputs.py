"""Finds the batch in a model's inputs, and makes the layers that read them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxferry.analysis.symbolic import Expr, Size
from onnxferry.analysis.types import declared_dims, shape_text
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.net import InexpressibleError, Net, Sample, plain_name
from onnxferry.lbann.from_onnx.values import BATCH, Batch, BatchedDims, Flow, NodeInput, Unknown, sample_dims
from onnxferry.lbann.model.limits import MAX_SAMPLE_ENTRIES
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.to_onnx import marks
from onnxferry.proof.sizes import chosen_sizes


@dataclass
class ModelInputs:
    batch_size: Size = BATCH
    values: dict[ir.Value, NodeInput] = field(default_factory=dict)
    # The dims of each field that the data reader must deliver.
    fields: dict[str, Dims] = field(default_factory=dict)
    # Whether the inputs lie one after another in the samples.
    packed: bool = False
    # The size behind each name in the inputs' shapes.
    sizes: dict[str, Size] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def read_inputs(
    net: Net, model: ir.Model, sizes: Mapping[str, int], whole: Mapping[str, Sequence[int]], *, keep_fields: bool
) -> ModelInputs:
    """With `keep_fields`, a model that came from LBANN reads the labels or responses that it read there."""
    fed = list(model.graph.inputs)
    sizes = chosen_sizes(fed, sizes, whole, least=1)
    inputs, room = ModelInputs(), MAX_SAMPLE_ENTRIES
    shapes: dict[ir.Value, tuple[BatchedDims, Batch | None]] = {}
    for value in fed:
        try:
            shape, axis = _shape(value, sizes, whole.get(str(value.name)))
            inputs.sizes.update((str(name), size) for name, size in zip(value.shape or (), shape, strict=False))
            entries = math.prod(size for at, size in enumerate(shape) if at != axis and isinstance(size, int))
            if entries > room:
                raise InexpressibleError(
                    f"with its shape {shape_text(shape)}, one sample has more than LBANN's limit of "
                    f"{MAX_SAMPLE_ENTRIES:,} entries."
                )
            room -= entries
            if not shapes:
                inputs.batch_size = shape[axis] if shape else 1
            shapes[value] = shape, _batch(shape, axis, inputs.batch_size, next(iter(shapes), value))
        except InexpressibleError as error:
            inputs.problems.append(f"input {value.name!r}: {error}")
            inputs.values[value] = Unknown()
    if not fed:
        inputs.problems.append("the model has no inputs.")
    dims = {
        value: tuple(
            1 if isinstance(size, Expr) or (batch and axis == batch.axis) else size for axis, size in enumerate(shape)
        )
        for value, (shape, batch) in shapes.items()
    }
    own = {value: sample_dims(dims[value], shapes[value][1]) for value in shapes}
    from_lbann = any(marks.KIND in node.metadata_props for node in model.graph)
    for value, sample in _layers(net, inputs, own, keep_fields).items():
        name = str(value.name)
        sample.step.name = plain_name(name) or "input"
        if from_lbann and name.isprintable() and " " not in name:
            sample.step.name = name.removesuffix("_0") or name
        sample.step.named = True
        assert value.dtype is not None
        inputs.values[value] = Flow(sample.view(*dims[value]), shapes[value][0], value.dtype, shapes[value][1])
    return inputs


def _shape(value: ir.Value, sizes: Mapping[str, int], whole: Sequence[int] | None) -> tuple[BatchedDims, int]:
    """The shape, and the axis of the batch: the one that is named so, or else the first."""
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    if dtype is None or not (dtype.is_floating_point() or dtype.is_integer() or dtype == ir.DataType.BOOL):
        raise InexpressibleError("LBANN reads tensors of real numbers alone.")
    names = [str(size) if isinstance(size, Expr) else "" for size in declared_dims(value) or ()]
    axis = next((axis for axis, name in enumerate(names) if "batch" in name.lower()), 0)
    if whole is not None:
        return tuple(map(int, whole)), axis
    give_shape = f"Add --shape {value.name}=D1,D2,..."
    if value.shape is None:
        raise InexpressibleError(f"it declares no shape, and LBANN's shapes are fixed. {give_shape}")
    declared = [size if isinstance(size, int) else sizes.get(size.value or "", -1) for size in value.shape]
    if dynamic := [place for place, size in enumerate(declared) if size < 0 and place != axis]:
        flags = " ".join(f"--dim {names[place]}=N" for place in dynamic)
        advice = f"Add {flags}." if all(names[place] for place in dynamic) else give_shape
        raise InexpressibleError(
            f"its shape {value.shape} is dynamic beyond the batch, and LBANN's are fixed. {advice}"
        )
    if 0 in declared:
        raise InexpressibleError("LBANN has no empty tensors.")
    return tuple(BATCH if size < 0 else size for size in declared), axis


def _batch(shape: BatchedDims, axis: int, batch_size: Size, first: ir.Value) -> Batch | None:
    if batch_size == 1 and BATCH not in shape:
        return None
    if shape[axis : axis + 1] != (batch_size,):
        raise InexpressibleError(
            f"it lacks the batch of {first.name!r}, and LBANN reads every input once for each sample. "
            "Make it a constant, or export the model with a batch of 1."
        )
    return Batch(axis)


def _layers(net: Net, inputs: ModelInputs, dims: dict[ir.Value, Dims], keep_fields: bool) -> dict[ir.Value, Sample]:
    if not dims:
        return {}
    fields = {value: value.metadata_props.get(marks.DATA_FIELD, "") for value in dims}
    if len(dims) == 1:
        fields = dict.fromkeys(dims, "samples")
    inputs.fields = {fields[value]: own for value, own in dims.items()}
    targets = inputs.fields.keys() - {"samples"}
    if (
        "samples" in inputs.fields
        and (not targets or (keep_fields and targets in ({"labels"}, {"responses"})))
        and all(inputs.fields[fields[value]] == own for value, own in dims.items())
        and all(len(inputs.fields[target]) == 1 for target in targets)
    ):
        return {value: net.add("input", [], own, data_field=fields[value]) for value, own in dims.items()}
    # A reader has one field for samples, so several inputs travel side by side, as is usual in LBANN.
    points = [0, *itertools.accumulate(map(math.prod, dims.values()))]
    inputs.fields, inputs.packed, net.prefix = {"samples": (points[-1],)}, True, "samples"
    whole = net.add("input", [], (points[-1],), data_field="samples")
    whole.step.name = "samples"
    pieces = zip(dims.items(), moves.split(net, whole, 0, points), strict=True)
    return {value: net.add("reshape", [piece], own, dims=own) for (value, own), piece in pieces}
