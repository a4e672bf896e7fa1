"""Puts what LBANN's reader did to the samples into the graph."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.lbann.model.network import Tensor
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
