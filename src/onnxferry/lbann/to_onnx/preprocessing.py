"""Carries what LBANN's reader did to the samples into the model: as a description, or as nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.lbann.model.network import Tensor
from onnxferry.lbann.to_onnx.assemble import Assembly
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.translate import plain_input


def folded_input(c: LayerContext, tensor: Tensor) -> tuple[ir.Value, ir.Value]:
    """An input `<layer>_<k>_raw`, and the nodes that make of it what LBANN's input layer got."""
    if c.shapes.fields[tensor] != "samples":
        return plain_input(c, tensor)
    dims = c.shapes.of(tensor)
    preprocessing = c.shapes.source.preprocessing(dims)
    if preprocessing is None:
        c.refuse("nothing is known of its preprocessing. Give --reader, or leave out --fold-preprocessing.")

    def emit(op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        typed = [c.number(x) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x for x in operands]
        return c.op(op_type, *typed, **attributes)

    raw = c.shaped(ir.Value(name=f"{tensor}_raw", type=ir.TensorType(c.dtype)), preprocessing.raw_dims)
    prepared = preprocessing.fold(emit, raw)
    return c.shaped(c.Identity(raw) if prepared is raw else prepared, dims), raw


def record_preprocessing(c: LayerContext, assembly: Assembly, *, folded: bool) -> dict[str, list[str]]:
    """Stores in the model's metadata what each input must look like, and returns the same in words."""
    notes = {}
    for tensor, value in assembly.inputs.items():
        if value is assembly.batch_input:
            continue
        if c.shapes.fields.get(tensor) == "samples" and (known := c.shapes.source.preprocessing(c.shapes.of(tensor))):
            notes[str(value.name)] = known.describe(folded)
            assembly.model.metadata_props[f"lbann.preprocessing.{value.name}"] = known.to_json(folded)
    if assembly.batch_input is not None:
        notes[str(assembly.batch_input.name)] = ["Gives the batch size, and nothing else."]
    return notes
