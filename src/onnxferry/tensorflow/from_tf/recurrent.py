"""A loop that does just what Keras's LSTM does becomes ONNX's LSTM, which runtimes run many times faster."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.patterns import Found, PatternMatcher
from onnxferry.tensorflow.from_tf.builder import TfBuilder
from onnxferry.tensorflow.from_tf.values import Value

_CELL = ("Add", ("Mul", ("Sigmoid", "f"), "c"), ("Mul", ("Sigmoid", "i"), ("Tanh", "g")))
_HIDDEN = ("Mul", ("Sigmoid", "o"), ("Tanh", _CELL))
_PRODUCTS = ("Add", ("MatMul", ("Gather", "x", "time"), "w"), ("MatMul", "h", "r"))
_GOES_ON = ("And", ("Less", "first", "end"), ("Less", "second", "other_end"))
_FROM_OUTSIDE = ("x", "w", "r", "end", "other_end")
_FAR_FROM_OVERFLOW = 1e20


def as_lstm(
    b: TfBuilder, body: ir.Graph, start: ir.Value, initial: Sequence[ir.Value]
) -> tuple[ir.Value, Callable[[], list[Value]]] | None:
    """For a Loop that carries two counters and the two states, and collects only the first state.

    It gives whether a run's values suit ONNX Runtime's LSTM, which takes no empty input and drops a NaN, and what
    builds the Loop's outputs for such a run.
    """
    found = _parts_of_lstm(b, body, initial)
    if found is None:
        return None
    w, r, x = b.known(found["w"]), b.known(found["r"]), found["x"]
    if w is None or r is None or w.dtype != np.float32 or (w.ndim, r.ndim) != (2, 2) or r.shape[1] != 4 * len(r):
        return None
    bias = b.known(found["bias"]) if "bias" in found else np.zeros(r.shape[1], r.dtype)
    if bias is None or not bias.shape == w.shape[1:] == r.shape[1:] or x.shape is None or len(x.shape) != 3:
        return None
    if any(state.shape is None or b.shape(state) != [b.size(x, 1), len(r)] for state in initial[2:]):
        return None
    if not all(each.size and np.isfinite(each).all() for each in (w, r, bias)):
        return None
    total = b.Sum(*(b.ReduceL1(each, keepdims=0) for each in (x, *initial[2:])))
    suits = b.And(b.And(start, b.Greater(b.Size(x), 0)), b.Less(total, _FAR_FROM_OVERFLOW))
    # From the gates i, f, g, o to i, o, f, g.
    order = np.arange(4 * len(r)).reshape(4, -1)[[0, 3, 1, 2]].ravel()

    def reordered(weight: ir.Value) -> ir.Value:
        """Left for the runtime to fold, so that the file holds the weight once."""
        rows = b.node("Gather", [b.node("Transpose", [weight], {}).outputs[0], order], {}).outputs[0]
        return b.Unsqueeze(rows, axes=[0])

    def build() -> list[Value]:
        steps = b.Min(found["end"], found["other_end"])
        weights = [
            reordered(found["w"]),
            reordered(found["r"]),
            b.constant(np.append(bias[order], 0 * bias)[None]),
        ]
        states = [b.Unsqueeze(each, axes=[0]) for each in initial[2:]]
        y, *last = b.outputs("LSTM", 3, b.Slice(x, [0], b.vector(steps)), *weights, None, *states, hidden_size=len(r))
        rows = [b.Squeeze(y, axes=[1])] * (len(body.outputs) - 5)
        return [steps, steps, *(b.Squeeze(each, axes=[0]) for each in last), *rows]

    return suits, build


def _parts_of_lstm(b: TfBuilder, body: ir.Graph, initial: Sequence[ir.Value]) -> Found | None:
    int32 = functools.partial(_known_int32, b)
    if len(initial) != 4 or not all(int32(counter) == 0 for counter in initial[:2]):
        return None
    matcher = PatternMatcher(
        lambda node: node.op_type == "Identity", lambda node: not node.attributes.get_int("axis"), int32
    )
    given = dict(zip(("one", "other", "h", "c"), body.inputs[2:], strict=True))
    again, first, second, h, c, *rows = map(matcher.source, body.outputs)
    counted = [(("Add", "one", 1), first), (("Add", "other", 1), second), ("first", first), ("second", second)]
    ways = matcher.all_match([*counted, (_GOES_ON, again), (_CELL, c), (_HIDDEN, h)], given)
    split = ways[0]["i"].producer() if ways else None
    if split is None or list(split.outputs) != [ways[0][gate] for gate in "ifgo"] or set(rows) - {h}:
        return None
    if (split.op_type, len(split.inputs), split.attributes.get_int("axis")) != ("Split", 1, 1):
        return None
    found = next(matcher.matches([("Add", _PRODUCTS, "bias"), _PRODUCTS], split.inputs[0], ways[0]), None)
    if found is None or found["time"] not in body.inputs[2:4] or any(found[k].graph is body for k in _FROM_OUTSIDE):
        return None
    return found


def _known_int32(b: TfBuilder, value: ir.Value) -> Array | None:
    known = b.known(value)
    return known if known is not None and known.dtype == np.int32 and known.shape == () else None
