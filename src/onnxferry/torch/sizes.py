"""Arithmetic on sizes, as plain Python. A node whose inputs are all constants or sizes makes no tensor op."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxferry.analysis.folding import fold
from onnxferry.analysis.result import SMALL
from onnxferry.analysis.symbolic import Expr, lowest
from onnxferry.analysis.types import dims, fixed_sizes
from onnxferry.graph.op_families import MOVED_INPUTS
from onnxferry.graph.scopes import is_read_once
from onnxferry.torch.call import TorchCall, rearranged
from onnxferry.torch.dtypes import T
from onnxferry.torch.values import ConstantTensor, Held, Number, Numbers, Term, code_of
from onnxferry.training import ROLE

_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Abs": "abs({})".format,
    "Max": lambda *items: f"max({code_of(items)[1:-1]})" if len(items) > 1 else items[0],
    "Min": lambda *items: f"min({code_of(items)[1:-1]})" if len(items) > 1 else items[0],
    "Equal": "{} == {}".format,
    "Less": "{} < {}".format,
    "LessOrEqual": "{} <= {}".format,
    "Greater": "{} > {}".format,
    "GreaterOrEqual": "{} >= {}".format,
    "And": "{} and {}".format,
    "Or": "{} or {}".format,
    "Not": "not {}".format,
    "Where": "{1} if {0} else {2}".format,
}
_WHOLE = (T.INT64, T.INT32, T.BOOL)


def without_tensors(n: TorchCall) -> list[Held] | None:
    """The outputs of a node, if it takes no tensor op to compute them."""
    given = [held for held in n.held if held is not None]
    if n.node.domain or n.step.attributes or n.op_type != n.node.op_type or n.training:
        return None
    if any(isinstance(held, str) for held in given):
        return None
    if any(isinstance(held, ConstantTensor) and (held.role != "buffer" or held.size > SMALL) for held in given):
        return _rearranged_weight(n)
    if all(isinstance(held, ConstantTensor) for held in given):
        return _folded(n)
    if any(_items(n, place) is None for place in range(len(n.held)) if n.has(place)):
        return None
    return _moved(n) or _computed(n)


def shape_items(n: TorchCall, sizes: Number | list[Number]) -> Held:
    return _held(np.array(sizes, object), n.result_dtype())


def _held(items: NDArray[Any], dtype: T) -> Held:
    if any(isinstance(item, Term) for item in items.flat):
        return Numbers(items, dtype)
    return ConstantTensor.of_array(items.astype(dtype.numpy()))


def _items(n: TorchCall, place: int) -> NDArray[Any] | None:
    held = n.held[place]
    if isinstance(held, Numbers):
        return held.items
    array = n.array(place)
    if array is None or n.dtype(place) not in (*_WHOLE, T.FLOAT):
        return None
    return np.array(n.known(place), object).reshape(array.shape)


def _folded(n: TorchCall) -> list[Held] | None:
    analysis = n.translation.analysis
    known = [analysis.array(value) for value in n.node.outputs]
    arrays = [array for array in known if array is not None]
    if len(arrays) < len(known):
        arrays = fold(n.node, n.translation.opset, [n.array(place) for place in range(len(n.held))], SMALL) or []
    sources = [held.source for held in n.held if isinstance(held, ConstantTensor)]
    return [ConstantTensor.of_folded(*each, sources) for each in zip(n.node.outputs, arrays, strict=False)] or None


def _rearranged_weight(n: TorchCall) -> list[Held] | None:
    """A weight that is only ever read in another shape is stored in that shape."""
    weight, source, result = n.constant(0), n.inputs[0] if n.inputs else None, n.node.outputs[0]
    if weight is None or source is None or source.meta.get(ROLE, "buffer") != "buffer":
        return None
    shape, is_stored = fixed_sizes(dims(result)), source.const_value is not None or not source.producer().inputs  # type: ignore[union-attr]
    if shape is None or not is_stored or not is_read_once(source):
        return None
    if n.op_type == "Transpose":
        stored = rearranged(weight.stored, shape, functools.partial(np.transpose, axes=n.attr("perm")))
    elif n.op_type in ("Reshape", "Squeeze", "Unsqueeze"):
        stored = rearranged(weight.stored, shape, lambda array: array.reshape(shape))
    else:
        return None
    return [ConstantTensor(stored, weight.name, weight.role, weight.source)]


def _moved(n: TorchCall) -> list[Held] | None:
    """Folds the node on the elements' places, which tells where each one goes."""
    if n.op_type not in MOVED_INPUTS:
        return None
    moving, pool = range(len(n.held))[MOVED_INPUTS[n.op_type]], list[Number]()
    arrays: list[NDArray[Any] | None] = []
    for place in range(len(n.held)):
        if place in moving and (items := _items(n, place)) is not None:
            arrays.append(np.arange(len(pool), len(pool) + items.size).reshape(items.shape))
            pool += list(items.flat)
        elif isinstance(n.held[place], Numbers):
            return None
        else:
            arrays.append(n.array(place))
    places = fold(n.node, n.translation.opset, arrays, SMALL) or []
    return [_held(np.array(np.array(pool, object)[where], object), n.result_dtype()) for where in places] or None


def _computed(n: TorchCall) -> list[Held] | None:
    dtype, inputs = n.result_dtype(), [_items(n, place) for place in range(len(n.held))]
    if n.op_type == "ReduceProd" and dtype in _WHOLE and inputs[0] is not None and inputs[0].ndim == 1:
        if (shape := fixed_sizes(dims(n.node.outputs[0]))) is None or math.prod(shape) != 1:
            return None
        return [_held(np.full(shape, math.prod(inputs[0].flat), object), dtype)]
    formula = _formula(n)
    operands = np.broadcast_arrays(*(items for items in inputs if items is not None)) if formula else []
    if formula is None or operands[0].size > SMALL:
        return None
    contents = n.translation.analysis.contents.get(n.node.outputs[0])
    annotation = "bool" if dtype == T.BOOL else "int" if dtype in _WHOLE else "float"
    results = np.empty(operands[0].shape, object)
    for index in np.ndindex(results.shape):
        known = None if contents is None else contents[index]
        if known is not None and not isinstance(known, Expr):
            results[index] = np.asarray(known, dtype.numpy()).item()
        elif isinstance(result := formula(*(items[index] for items in operands)), str | Term):
            size, named = (known, n.b.named_sizes.get(n.node.outputs[0])) if annotation == "int" else (None, None)
            results[index] = n.b.number(str(result), size, None if named is None else named[index], annotation)
        else:
            results[index] = result
    return [_held(results, dtype)]


def _formula(n: TorchCall) -> Callable[..., Any] | None:
    """Floats are left to tensors, since Python would round them otherwise."""
    if any(n.dtype(place) not in _WHOLE for place in range(len(n.held)) if n.has(place)):
        return None
    if n.op_type == "Cast":
        return _cast(n.dtype(0), n.result_dtype())
    if n.op_type == "Div":
        return "{} // {}".format if _never_negative(n) else "truncated_quotient({}, {})".format
    if n.op_type == "Mod":
        return "{} % {}".format if not n.attr("fmod") or _never_negative(n) else None
    return _FORMULAS.get(n.op_type)


def _cast(source: T, to: T) -> Callable[[Number], Any] | None:
    if to not in (*_WHOLE, T.FLOAT, T.DOUBLE):
        return None
    word = "bool" if to == T.BOOL else "float" if to not in _WHOLE else "int" if source == T.BOOL else ""

    def cast(item: Number) -> Any:
        if not isinstance(item, Term):
            return np.asarray(item).astype(to.numpy()).item()
        return f"{word}({item})" if word else item

    return cast


def _never_negative(n: TorchCall) -> bool:
    known = map(n.elements, range(len(n.inputs)))
    return all(items is not None and all(x is not None and lowest(x) >= 0 for x in items.flat) for items in known)
