"""Recurrent layers in forms that PyTorch's own do not have. The gates are in ONNX's order."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def rnn_cell(
    x: Tensor, states: list[Tensor], weights: list[Tensor], acts: list[Callable[..., Tensor]], variant: bool
) -> list[Tensor]:
    return [acts[0](x + F.linear(states[0], weights[0], weights[1]))]


def gru_cell(
    x: Tensor, states: list[Tensor], weights: list[Tensor], acts: list[Callable[..., Tensor]], variant: bool
) -> list[Tensor]:
    """The variant applies the reset gate after the product, as nn.GRU does."""
    (h,), shares, matrices, biases = states, x.chunk(3, 1), weights[0].chunk(3), weights[1].chunk(3)
    update, reset = (acts[0](shares[k] + F.linear(h, matrices[k], biases[k])) for k in (0, 1))
    past = F.linear(h if variant else reset * h, matrices[2], biases[2])
    return [(1 - update) * acts[1](shares[2] + (reset * past if variant else past)) + update * h]


def lstm_cell(
    x: Tensor, states: list[Tensor], weights: list[Tensor], acts: list[Callable[..., Tensor]], variant: bool
) -> list[Tensor]:
    """The variant couples the forget gate to the input gate."""
    (h, c), peepholes = states, weights[2].chunk(3)
    admit, show, keep, new = (x + F.linear(h, weights[0], weights[1])).chunk(4, 1)
    admit = acts[0](admit + peepholes[0] * c)
    keep = 1 - admit if variant else acts[0](keep + peepholes[2] * c)
    c = keep * c + admit * acts[1](new)
    return [acts[0](show + peepholes[1] * c) * acts[2](c), c]


def clipped(activation: Callable[..., Tensor], limit: float | None) -> Callable[..., Tensor]:
    return activation if limit is None else lambda x: activation(x.clamp(-limit, limit))


def recur(
    cell: Callable[..., list[Tensor]],
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    lengths: Tensor | None,
    initial: list[Tensor | None],
    activations: list[Callable[..., Tensor]],
    clip: float | None,
    variant: bool,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """Returns [time, direction, batch, hidden], which is 0 past a length, and the last states."""
    w, r, biases, peepholes = weights
    (directions, rows, hidden), results = r.shape, []
    biases = x.new_zeros(directions, 2 * rows) if biases is None else biases
    peepholes = x.new_zeros(directions, 3 * hidden) if peepholes is None else peepholes
    zeros, count = x.new_zeros(x.shape[1], hidden), len(activations) // directions
    for d in range(directions):
        own = activations[d * count : (d + 1) * count]
        acts = [*(clipped(activation, clip) for activation in own[:2]), *own[2:]]
        inputs = F.linear(x, w[d], biases[d, :rows])
        states, outputs = [zeros if state is None else state[d] for state in initial], [zeros] * len(x)
        for time in reversed(range(len(x))) if reverse or d else range(len(x)):
            new = cell(inputs[time], states, [r[d], biases[d, rows:], peepholes[d]], acts, variant)
            outputs[time] = new[0]
            if lengths is not None:
                is_live = (time < lengths)[:, None]
                outputs[time] = torch.where(is_live, new[0], 0)
                new = [torch.where(is_live, a, b) for a, b in zip(new, states, strict=True)]
            states = new
        if lengths is not None:
            states = [torch.where(lengths[:, None] > 0, state, 0) for state in states]
        results.append([torch.stack(outputs), *states])
    sequences, *last = zip(*results, strict=True)
    return torch.stack(sequences, 1), *(torch.stack(states) for states in last)
