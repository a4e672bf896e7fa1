"""RNN, GRU and LSTM in NumPy. The reference evaluator's own pass over most of their attributes, and over lengths."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from onnxferry.data import Array
from onnxferry.graph.recurrent import clipped, lstm_step, read_directions
from onnxferry.ops.builtin.fused.activations import activation_function

_Activation = Callable[[Array], Array]


class _Recurrent(OpRun):
    op_domain = ""

    def step(self, x: Array, state: list[Array], weights: list[Any], f: list[_Activation], **_: Any) -> list[Array]:
        """The next state. `x` is the input times W with its bias; `weights` are R, its bias, and the peepholes."""
        raise NotImplementedError

    def _run(self, x: Array, w: Array, r: Array, *optional: Any, **attributes: Any) -> tuple[Array, ...]:
        bias, lengths, first_h, first_c, peepholes = [*optional, *[None] * 5][:5]
        dtype, batch_first = x.dtype, bool(attributes.get("layout"))
        x, w, r = (array.astype(np.float64) for array in (x.swapaxes(0, 1) if batch_first else x, w, r))
        (steps, batch, _), directions, hidden = x.shape, len(w), r.shape[-1]
        bias = np.zeros((directions, 2 * w.shape[1])) if bias is None else bias.astype(np.float64)
        lengths = np.full(batch, steps) if lengths is None else lengths
        if lengths.size and not 0 <= lengths.min() <= lengths.max() <= steps:
            raise ValueError(f"sequence_lens must be from 0 to {steps}")
        states = [
            np.zeros((directions, batch, hidden))
            if first is None
            else first.swapaxes(0, int(batch_first)).astype(float)
            for first in (first_h, first_c)[: 2 if isinstance(self, LSTM) else 1]
        ]
        y = np.zeros((steps, directions, batch, hidden))
        for d, (is_reversed, activations) in enumerate(read_directions(self.onnx_node.op_type, attributes.get)):
            functions = [activation_function(*each) for each in activations]
            input_bias, state_bias = np.split(bias[d], 2)
            weights = [r[d], state_bias, None if peepholes is None else peepholes[d].astype(np.float64)]
            state = [each[d] for each in states]
            for t in range(steps)[:: -1 if is_reversed else 1]:
                new = self.step(x[t] @ w[d].T + input_bias, state, weights, functions, **attributes)
                is_within = (t < lengths)[:, None]
                state = [np.where(is_within, after, before) for after, before in zip(new, state, strict=True)]
                y[t, d] = np.where(is_within, new[0], 0)
            for whole, last in zip(states, state, strict=True):
                whole[d] = np.where(lengths[:, None] > 0, last, 0)
        results = (
            [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)] if batch_first else [y, *states]
        )
        return tuple(result.astype(dtype) for result in results[: len(self.onnx_node.output)])


class RNN(_Recurrent):
    def step(self, x: Array, state: list[Array], weights: list[Any], f: list[_Activation], **a: Any) -> list[Array]:
        return [f[0](clipped(x + state[0] @ weights[0].T + weights[1], a.get("clip")))]


class GRU(_Recurrent):
    def step(self, x: Array, state: list[Array], weights: list[Any], f: list[_Activation], **a: Any) -> list[Array]:
        (h,), r, bias = state, np.split(weights[0], 3), np.split(weights[1], 3)
        given = np.split(x, 3, axis=1)
        update, reset = (f[0](clipped(given[gate] + h @ r[gate].T + bias[gate], a.get("clip"))) for gate in (0, 1))
        kept = reset * (h @ r[2].T + bias[2]) if a.get("linear_before_reset") else (reset * h) @ r[2].T + bias[2]
        return [(1 - update) * f[1](clipped(given[2] + kept, a.get("clip"))) + update * h]


class LSTM(_Recurrent):
    def step(self, x: Array, state: list[Array], weights: list[Any], f: list[_Activation], **a: Any) -> list[Array]:
        return lstm_step(x + state[0] @ weights[0].T + weights[1], state[1], weights[2], f, a.get)
