"""Reads the directions and the activations of an RNN, GRU or LSTM, and takes an LSTM's step in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxferry.data import Array
from onnxferry.errors import UnsupportedError, listed

USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each activation, with the defaults of its alpha and then its beta.
_DEFAULTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    "Affine": (1.0, 0.0),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (1.0, 1.0),
    "ThresholdedRelu": (1.0,),
}
_SPELLINGS = {name.lower(): name for name in _DEFAULTS}


class RecurrentDirection(NamedTuple):
    is_reversed: bool
    #: Each one's name as the standard spells it, and its parameters.
    activations: list[tuple[str, list[float]]]


def read_directions(op_type: str, attribute: Callable[[str], Any]) -> list[RecurrentDirection]:
    """`attribute` gives None for one that the node lacks."""
    if (flags := _IS_REVERSED.get(attribute("direction") or "forward")) is None:
        raise UnsupportedError(f"its direction is {attribute('direction')!r}, not one of {listed(_IS_REVERSED)}.")
    usual = USUAL_ACTIVATIONS[op_type] * len(flags)
    if len(names := attribute("activations") or usual) < len(usual):
        raise UnsupportedError(f"it needs {len(usual)} activations, not {len(names)}.")
    given = [iter(() if (found := attribute(f"activation_{name}")) is None else found) for name in ("alpha", "beta")]
    activations = []
    for name in names[: len(usual)]:
        if (known := _SPELLINGS.get(name.lower())) is None:
            raise UnsupportedError(f"there is no activation {name!r}.")
        # It takes the next of the alphas and of the betas only if it needs one.
        activations.append((known, [next(*pair) for pair in zip(given, _DEFAULTS[known], strict=False)]))
    each = len(usual) // len(flags)
    return [RecurrentDirection(flag, activations[at * each :][:each]) for at, flag in enumerate(flags)]


def clipped(x: Array, limit: float | None) -> Array:
    return x if limit is None else np.clip(x, -limit, limit)


def lstm_step(
    gates: Array,
    c: Array,
    peepholes: Array | None,
    f: Sequence[Callable[[Array], Array]],
    attribute: Callable[[str], Any],
) -> list[Array]:
    """The next hidden and cell state. `gates` has both products and both biases, and `f` the three activations."""
    (i, o, forget, candidate), limit = np.split(gates, 4, axis=1), attribute("clip")
    peep_i, peep_o, peep_f = (0, 0, 0) if peepholes is None else np.split(peepholes, 3)
    i = f[0](clipped(i + peep_i * c, limit))
    forget = 1 - i if attribute("input_forget") else f[0](clipped(forget + peep_f * c, limit))
    c = forget * c + i * f[1](clipped(candidate, limit))
    return [f[0](clipped(o + peep_o * c, limit)) * f[2](c), c]
