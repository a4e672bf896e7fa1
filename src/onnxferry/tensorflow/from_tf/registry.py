"""The table of converters, by the name of TensorFlow's op."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])


@dataclass(frozen=True)
class TfOpConverter:
    """`function` takes the builder, then the op's inputs, then by keyword the attributes that it honours.

    An op that sets any other attribute is refused. Results are cast to the types that the op declares.
    """

    function: Callable[..., Any]
    attributes: tuple[str, ...]
    #: It works element by element, and so in any order of the axes.
    pointwise: bool = False
    #: It gets small integers and bfloat16 in a wider type, for which runtimes have kernels.
    widens: bool = False
    #: It is linear, so that it can be applied to each part of a complex tensor.
    linear: bool = False


CONVERTERS: dict[str, TfOpConverter] = {}
#: For ops with a complex input that are not linear.
COMPLEX_CONVERTERS: dict[str, TfOpConverter] = {}


def converts(
    op_types: str, *, pointwise: bool = False, widens: bool = False, linear: bool = False, on_complex: bool = False
) -> Callable[[_Decorated], _Decorated]:
    """Registers a function for these ops, which are separated by spaces."""

    def register(function: _Decorated) -> _Decorated:
        parameters = inspect.signature(function).parameters.values()
        attributes = tuple(parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)
        table = COMPLEX_CONVERTERS if on_complex else CONVERTERS
        table.update(dict.fromkeys(op_types.split(), TfOpConverter(function, attributes, pointwise, widens, linear)))
        return function

    return register


def pointwise(op_types: str, *, linear: bool = False) -> Callable[[_Decorated], _Decorated]:
    """Registers arithmetic that works element by element."""
    return converts(op_types, pointwise=True, widens=True, linear=linear)
