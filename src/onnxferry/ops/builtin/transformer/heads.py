"""Moves between (batch, sequence, hidden) and (batch, heads, sequence, head), and scales queries."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT
from onnxferry.ops.definition import Attribute, DeclaredDim, FormError, Node

SCALE = Attribute("scale", float, 0.0, "Multiplies the scores. 0 stands for `1 / sqrt(head)`.")


def head_size(hidden: DeclaredDim, heads: int) -> int | None:
    """The size of one head, if `hidden` is a number."""
    if heads < 1:
        raise FormError(f"attribute num_heads: there must be at least one head, not {heads}.")
    if not isinstance(hidden, int):
        return None
    if hidden % heads:
        raise FormError(f"attribute num_heads: a hidden size of {hidden} does not divide into {heads} heads.")
    return hidden // heads


def split_heads(b: Body, x: ir.Value, heads: int) -> ir.Value:
    size = head_size(b.size(x, -1), heads) or b.Div(b.dim(x, -1), [heads])
    return b.Transpose(b.Reshape(x, b.ints(0, 0, heads, size)), perm=[0, 2, 1, 3])


def merge_heads(b: Body, x: ir.Value, heads: int) -> ir.Value:
    size = b.size(x, -1)
    hidden = heads * size if size else b.Mul(b.dim(x, -1), heads)
    return b.Reshape(b.Transpose(x, perm=[0, 2, 1, 3]), b.ints(0, 0, hidden))


def sequence_first(b: Body, x: ir.Value) -> ir.Value:
    """For an unknown rank: (batch, sequence, 1, hidden) from three axes, (batch, sequence, heads, head) from four."""
    return b.Transpose(b.Reshape(x, b.ints(0, -1, b.dim(x, -2), b.dim(x, -1))), perm=[0, 2, 1, 3])


def scaled_scores(b: Body, node: Node, query: ir.Value, key: ir.Value) -> ir.Value:
    """The scaled product of each query with each key. The queries are scaled, since the scores are more."""
    size = b.size(query, -1)
    if node["scale"] or size:
        query = b.Mul(query, node["scale"] or 1 / math.sqrt(size or 1))
    else:
        query = b.Div(query, b.Sqrt(b.cast(b.dim(query, -1), FLOAT)))
    return b.MatMul(query, b.Transpose(key, perm=[0, 1, 3, 2]))


def split_heads_array(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, head_size(x.shape[2], heads) or 0).swapaxes(1, 2)


def merge_heads_array(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def scaled_scores_array(node: Node, query: Array, key: Array) -> Array:
    return np.asarray(query @ key.swapaxes(-1, -2) * (node["scale"] or 1 / math.sqrt(query.shape[-1])))
