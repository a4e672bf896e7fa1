"""Gives the random nodes of two models the same noise, so that the models can be compared."""

import functools

import numpy as np
import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.editing import replace_node
from onnxferry.graph.op_attributes import noise_shift_and_scale
from onnxferry.graph.randomness import is_random
from onnxferry.graph.schemas import attribute_value, standard_schema
from onnxferry.proof.analysed import OPSET_OF_ADDITIONS, AnalysedModel, allow_additions

_FLOAT = ir.DataType.FLOAT
_MARK = "onnxferry.noise"
# A prime, so that the noise repeats along no axis.
_TABLE_SIZE, _STEP_BETWEEN_NODES = 4099, 1009


def random_nodes(analysed: AnalysedModel) -> list[ir.Node]:
    return list(filter(_takes_noise, analysed.nodes))


def _takes_noise(node: ir.Node) -> bool:
    """What a Multinomial makes of its noise is up to the runtime."""
    return not node.domain and is_random(node) and node.op_type != "Multinomial"


def is_noise(node: ir.Node) -> bool:
    """Whether `with_shared_noise` has made the node."""
    return _MARK in node.meta


def with_shared_noise(analysed: AnalysedModel) -> ir.Model:
    """A copy in which the random nodes read a table. Where each starts in it follows from their order."""
    model = allow_additions(analysed.runnable_copy())
    taken = scopes.taken_names(model)
    nodes = list(filter(_takes_noise, scopes.nodes(model)))
    for number, node in enumerate(nodes):
        b = Builder(taken)
        b.prefix = f"noise{number}."
        replace_node(node, b, _outputs(b, node, number)[: len(node.outputs)])
        for made in b.nodes:
            made.meta[_MARK] = True
    return model


def read_around(b: Builder, table: ir.Value, start: int, count: ir.Value, shape: ir.Value) -> ir.Value:
    """`count` numbers in this shape, from a vector that begins again at its end."""
    assert table.shape is not None
    (size,) = table.shape.numpy()
    end = b.Add(count, [start % size])
    repeated = b.Tile(table, b.Add(b.Div(end, size), 1))
    return b.Reshape(b.Slice(repeated, [start % size], end), shape)


def _outputs(b: Builder, node: ir.Node, number: int) -> list[ir.Value]:
    attributes, dtype = node.attributes, node.outputs[0].dtype or _FLOAT
    like = node.inputs[0] if node.inputs else None
    shape = b.constant(attributes.get_ints("shape") or [], ir.DataType.INT64) if like is None else b.Shape(like)
    count = b.ReduceProd(shape, keepdims=0) if like is None else b.Size(like)
    noise = read_around(b, b.constant(_table("Normal" in node.op_type)), number * _STEP_BETWEEN_NODES, count, shape)
    if node.op_type.startswith("Random") and (schema := standard_schema(node.op_type, OPSET_OF_ADDITIONS)):
        shift, scale = noise_shift_and_scale(node.op_type, functools.partial(attribute_value, node, schema))
        return [b.cast(b.Add(b.Mul(noise, scale), shift), dtype)]
    assert like is not None
    if node.op_type == "Bernoulli":
        return [b.cast(b.Less(noise, b.cast(like, _FLOAT)), dtype)]
    ratio, training = [*node.inputs[1:], None, None][:2]
    assert training is not None
    dropped = b.Mul(b.cast(training, _FLOAT), 0.5 if ratio is None else b.cast(ratio, _FLOAT))
    kept = b.Not(b.Less(noise, dropped))
    return [b.Mul(like, b.cast(b.Div(b.cast(kept, _FLOAT), b.Sub(1.0, dropped)), dtype)), kept]


@functools.cache
def _table(is_normal: bool) -> np.ndarray[tuple[int], np.dtype[np.float32]]:
    random = np.random.default_rng(0)
    # Every float type holds these uniform numbers exactly, so a cast moves none of them across a threshold.
    numbers = random.standard_normal(_TABLE_SIZE) if is_normal else (random.integers(0, 128, _TABLE_SIZE) + 0.5) / 128
    return numbers.astype(np.float32)
