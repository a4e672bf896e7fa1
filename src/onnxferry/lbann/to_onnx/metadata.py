"""Writes into a converted model where it came from and how to feed it. No folder of this machine goes in."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxferry.errors import encodable, listed
from onnxferry.graph.constants import constant_array
from onnxferry.io import lbann_metadata
from onnxferry.io.files import checksum
from onnxferry.lbann.facts import RunFacts
from onnxferry.lbann.model.network import Tensor
from onnxferry.lbann.model.writing import inline_text
from onnxferry.lbann.to_onnx import marks
from onnxferry.lbann.to_onnx.assemble import Assembly
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.layers.noise import NOISE


def record_provenance(
    c: LayerContext, assembly: Assembly, outputs: Sequence[Tensor], facts: RunFacts, weights: str, *, folded: bool
) -> None:
    """`weights` says where they came from, and `folded` whether the graph does the preprocessing."""
    model, described = assembly.model, facts.described()
    inputs = {str(value.name): _described_input(c, tensor, value) for tensor, value in assembly.inputs.items()}
    if (batch := assembly.batch_input) is not None:
        note = (
            "The number of samples to compute." if batch is c.batch_size else "Gives the batch size, and nothing else."
        )
        inputs.setdefault(str(batch.name), {})["notes"] = [note]
    record = {
        "version": 1,
        "model_file": {"name": described["model_file"].value, "sha256": checksum(facts.model_file.value)},
        "weights": weights,
        "facts": {name: {"value": fact.value, "source": fact.source} for name, fact in described.items()},
        "verification": None,
        "inputs": inputs,
        "outputs": {str(value.name): {"tensor": str(t)} for t, value in zip(outputs, model.graph.outputs, strict=True)},
    }
    model.metadata_props.update({marks.DEVICE: c.device, lbann_metadata.WEIGHTS: weights})
    for tensor, value in assembly.inputs.items():
        if value is not batch and (text := _preprocessing(c, tensor, folded)):
            model.metadata_props[f"{lbann_metadata.PREPROCESSING_PREFIX}{value.name}"] = text
    _store(model, record)


def _preprocessing(c: LayerContext, tensor: Tensor, folded: bool) -> str | None:
    """What `to-lbann` noted in the model file holds until a reader prepares the data in a way of its own."""
    stated = lbann_metadata.stated_record(c.network.stated_preprocessing, tensor.layer)
    known = c.shapes.source.preprocessing(c.shapes.of(tensor)) if c.shapes.fields.get(tensor) == "samples" else None
    return stated if known is None or (stated and not known.steps) else known.to_json(folded)


def record_verification(
    model: ir.Model, dumps: str, samples: int, errors: Mapping[str, float], tolerance: float, gaps: Sequence[str]
) -> None:
    """Adds a comparison that passed. `errors` has the relative error of each tensor that was compared."""
    record = json.loads(model.metadata_props[lbann_metadata.PROVENANCE])
    record["verification"] = {
        "dumps": encodable(dumps),
        "samples": samples,
        "tensors_compared": len(errors),
        "largest_relative_error": float(f"{max(errors.values(), default=0):.2g}"),
        "tolerance": tolerance,
        "outputs_not_compared": [name for name, each in record["outputs"].items() if each["tensor"] not in errors],
        "gaps": list(gaps),
    }
    _store(model, record)


def _store(model: ir.Model, record: dict[str, Any]) -> None:
    model.metadata_props[lbann_metadata.PROVENANCE] = json.dumps(record)
    file, facts = record["model_file"], record["facts"]
    ran = ", ".join(f"{name} {facts[name]['value']} ({facts[name]['source']})" for name in ("release", "device"))
    lines = [
        f"Converted from the LBANN model {file['name']} (SHA-256 {file['sha256'][:12]}...); {ran}.",
        f"Weights: {record['weights']}.",
        _verification_in_words(record["verification"]),
    ]
    instructions = lbann_metadata.feeding_instructions(model.metadata_props)
    model.doc_string = "\n".join([*lines, *(f"Input {name}: {' '.join(said)}" for name, said in instructions.items())])


def _verification_in_words(result: dict[str, Any] | None) -> str:
    if result is None:
        return "Not compared with LBANN's outputs."
    missing = f" Not compared: {listed(result['outputs_not_compared'])}." if result["outputs_not_compared"] else ""
    return (
        f"Agrees with LBANN's dumps on {result['samples']} samples, with a relative error of at most "
        f"{result['largest_relative_error']:g}.{missing}"
    )


def _described_input(c: LayerContext, tensor: Tensor, value: ir.Value) -> dict[str, Any]:
    layer, notes = c.network.layers[tensor.layer], []
    described: dict[str, Any] = {"tensor": str(tensor)}
    if tensor in c.shapes.fields:
        described["data_field"] = encodable(c.shapes.fields[tensor])
        described["shape_source"] = c.shapes.with_source(tensor).source
    elif layer.kind in NOISE:
        notes.append(f"The noise that LBANN drew with `{layer.kind} {{ {inline_text(layer.params)} }}`.")
    elif layer.name not in c.network.stated_inputs:
        notes.append(f"The output of layer {layer.name!r} ({layer.kind}).")
    if inferred := c.shapes.inferred.get(tensor):
        described["shape_source"] = inferred.source
        notes.append(f"Its shape was inferred from {inferred.source}.")
    if unread := _unread_ranges(value):
        ranges = listed(f"{start}:{stop}" for start, stop in unread)
        notes.append(f"The entries {ranges} of each sample are not read, so they may hold anything.")
    return described | {"notes": notes}


def _unread_ranges(value: ir.Value) -> list[tuple[int, int]]:
    """The parts of an input vector that no slice takes, such as a label that is packed with the features."""
    if value.shape is None or len(value.shape) != 2 or not isinstance(size := value.shape[1], int):
        return []
    copies, taken = [value], []
    for copy in copies:
        if copy.is_graph_output():
            return []
        for node in copy.consumers():
            if node.op_type == "Identity":
                copies += node.outputs
            elif node.op_type == "Slice" and len(bounds := _whole_numbers(node.inputs[1:3])) == 2:
                taken.append((bounds[0], bounds[1]))
            elif node.op_type != "Shape":
                return []
    unread, position = [], 0
    for start, stop in [*sorted(taken), (size, size)]:
        if start > position:
            unread.append((position, start))
        position = max(position, stop)
    return unread


def _whole_numbers(values: Sequence[ir.Value | None]) -> list[int]:
    return [int(array.item()) for value in values if (array := constant_array(value, 1)) is not None]
