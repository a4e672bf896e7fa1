"""Copies of a model that make other choices where ONNX leaves one open. They tell which outputs depend on it."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import copy_model
from onnxferry.graph.cutting import forget_computed_shapes
from onnxferry.graph.editing import hold_constants, put_after
from onnxferry.graph.op_families import CASTS
from onnxferry.proof.analysed import AnalysedModel, allow_additions

# What stands for a NaN, and, as far as its type holds it, for a whole number that overflows.
_CHOICES = ((1e4, 2**64), (-1e4, -(2**64)), (0.5, 1))


def other_choices(analysed: AnalysedModel, names: Collection[str]) -> Iterator[ir.Model]:
    """`names` are the values that hold a NaN, or a float that their cast to whole numbers cannot hold."""
    for number, whole in _CHOICES:
        model = allow_additions(copy_model(analysed.model))
        b = Builder(scopes.taken_names(model))
        for value in [value for value in scopes.values(model) if value.name in names]:
            for node, place in list(value.uses()):
                assert node.graph is not None
                result, wide = node.outputs[0], b.cast(value, ir.DataType.DOUBLE)
                if node.op_type in CASTS and (target := result.dtype) and target.is_integer():
                    low, high = int(target.min), int(target.max)
                    fits = b.And(b.Greater(wide, low - 1.0), b.Less(wide, high + 1.0))
                    chosen = np.array(min(max(whole, low), high), target.numpy())
                    put_after(result, b.Where(fits, result, chosen), b.nodes)
                else:
                    filled = b.Where(b.Equal(wide, wide), wide, number)
                    node.replace_input_with(place, b.cast(filled, value.dtype or ir.DataType.FLOAT))
                    node.graph.insert_before(node, b.nodes)
                b.nodes = []
        hold_constants(model.graph, b.constants)
        forget_computed_shapes(model.graph)
        yield model
