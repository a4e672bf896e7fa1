"""Inputs with defaults, of which a conversion makes weights unless a caller gives them."""

import functools
from collections.abc import Callable, Collection

import onnx_ir as ir

from onnxferry.errors import InputError
from onnxferry.runtime.remote import Values
from onnxferry.runtime.sessions import Session


def converted_as_needed(model: ir.Model, convert: Callable[[frozenset[str]], Session]) -> Session:
    """Converts the model now, and again for each set of such inputs that a run gives."""
    defaulted = frozenset(str(value.name) for value in model.graph.inputs if value.is_initializer())
    session = functools.cache(convert)
    session(frozenset())
    return lambda feeds: session(defaulted.intersection(feeds))(feeds)


def refuse_weights(taken: Collection[str], feeds: Values) -> Values:
    """Refuses the inputs that a written file does not take."""
    if weights := feeds.keys() - taken:
        raise InputError(f"the input {min(weights)!r} has a default, which becomes a weight. Leave it out.")
    return feeds
