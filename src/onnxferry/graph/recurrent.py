"""Reads the activations of an RNN, GRU or LSTM."""

from collections.abc import Iterable, Iterator

# The defaults of alpha and then beta, for the activations that take them.
_DEFAULTS = {
    "affine": (1.0, 0.0),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1.0, 1.0),
    "thresholdedrelu": (1.0,),
}


def with_parameters(
    names: Iterable[str], alphas: Iterable[float] | None, betas: Iterable[float] | None
) -> Iterator[tuple[str, list[float]]]:
    """Each activation takes the next of the alphas and of the betas only if it needs one."""
    given = [iter(() if numbers is None else numbers) for numbers in (alphas, betas)]
    for name in names:
        defaults = _DEFAULTS.get(name.lower(), ())
        yield name, [next(source, default) for source, default in zip(given, defaults, strict=False)]
