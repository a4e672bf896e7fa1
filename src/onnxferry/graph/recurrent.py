"""Reads the directions and the activations of an RNN, GRU or LSTM."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
