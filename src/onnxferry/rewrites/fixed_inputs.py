"""Fixes what the user gives for an input: its whole shape, or its value."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.folding import MOST_FOLDED_ELEMENTS
from onnxferry.analysis.symbolic import UNNAMED, evaluate
from onnxferry.analysis.types import TypeAndShape, declared_dims, describe_type, fixed_sizes, shape_text
from onnxferry.comparison import compare_arrays
from onnxferry.data import Array, Data
from onnxferry.errors import InputError, UnsupportedError, UsageError
from onnxferry.graph import editing
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.graph.tensors import array_of, tensor_of
from onnxferry.io.coercion import from_python, narrowed
from onnxferry.io.sources import Arrays
from onnxferry.io.values import read_values
from onnxferry.opsets.moving import raise_ir_version
from onnxferry.proof.settings import Settings
from onnxferry.proof.sizes import bound_symbols, input_named, named_dimensions
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.folding import declare_fixed_sizes
from onnxferry.rewrites.pins import pin_dimensions


def fix_inputs(
    context: RewriteContext, settings: Settings, pins: Mapping[str, int], values: Mapping[str, Any], fold_defaults: bool
) -> Settings:
    """Fixes the `pins` of dimensions, the shapes in `settings`, and these values, in the model's signature.

    Returns the settings for a model with that signature.
    """
    model, named = context.model, named_dimensions(context.model.graph.inputs)
    chosen = settings.with_sizes(pins).dims or {}
    implied: defaultdict[str, set[int]] = defaultdict(set)
    for name, shape in (settings.shape or {}).items():
        _fix_shape(_tensor_input(model, name, "--shape"), shape, "--shape", implied)
    context.note("shapes fixed", (f"{name} as {shape_text(shape)}" for name, shape in (settings.shape or {}).items()))
    for name, given in values.items():
        value = _tensor_input(model, name, "--set")
        array = _filled(value, _array(model, value, given), pins)
        _fix_shape(value, array.shape, "--set", implied)
        value.const_value = tensor_of(array, name)
        model.graph.register_initializer(value)
    for name, sizes in implied.items():
        if name in chosen and (others := sizes - {chosen[name]}):
            raise UsageError(f"{name!r} is {chosen[name]} by --pin or --dim, and {min(others)} by --shape or --set.")
    # A name that has got two sizes does not stand for one, so nothing follows for the other inputs.
    pin_dimensions(context, {name: min(sizes) for name, sizes in implied.items() if len(sizes) == 1} | dict(pins))
    constants = [v for v in model.graph.inputs if v.is_initializer() and (fold_defaults or v.name in values)]
    inputs = [_without(model, each, constants) for each in settings.input_sets] if constants else settings.inputs
    editing.fold_defaults(model.graph, constants)
    if context.note("inputs made constants", (value.name for value in constants)):
        raise_ir_version(model, FREE_INITIALIZERS)
    context.is_specialized = bool(pins or settings.shape or values)
    if context.is_specialized:
        declare_fixed_sizes(context)
    gone = set(named).difference(named_dimensions(model.graph.inputs))
    dims = {name: size for name, size in chosen.items() if name not in gone}
    return replace(settings, inputs=inputs, shape=None, dims=dims)


def _fix_shape(value: ir.Value, given: Sequence[int], flag: str, implied: Mapping[str, set[int]]) -> None:
    """Adds the sizes that this gives to named dimensions to `implied`."""
    for name, size in bound_symbols(value, given, flag):
        if not name.startswith(UNNAMED):
            implied[name].add(size)
    TypeAndShape(value.type, tuple(map(int, given))).apply(value)


def _filled(value: ir.Value, array: Array, pins: Mapping[str, int]) -> Array:
    """One number or text fills the input's shape."""
    if array.ndim or not (declared := declared_dims(value)):
        return array
    shape = fixed_sizes(tuple(evaluate(size, pins) for size in declared))
    if shape is None:
        raise InputError(
            f"--set: {value.name!r} is {describe_type(value)}. To fill it with one value, give its --shape."
        )
    if math.prod(shape) > MOST_FOLDED_ELEMENTS:
        raise UnsupportedError(f"--set: {value.name!r} would be a constant of over {MOST_FOLDED_ELEMENTS:,} elements.")
    return np.full(shape, array)


def _without(model: ir.Model, inputs: Arrays, constants: Sequence[ir.Value]) -> dict[str, Data]:
    """A set of inputs may still hold those that are constants now, if with the same values."""
    given = read_values(inputs, model)
    for value in constants:
        assert value.const_value is not None
        data = given.pop(str(value.name), None)
        if data is not None and compare_arrays("", np.asarray(data), array_of(value.const_value), 0.0, 0.0).problem:
            raise UsageError(f"--inputs has another value for {value.name!r} than the constant that it becomes.")
    return given


def _tensor_input(model: ir.Model, name: str, flag: str) -> ir.Value:
    value = input_named(model.graph.inputs, name, flag)
    if not isinstance(value.type, ir.TensorType) or not value.dtype:
        raise InputError(f"{flag}: {name!r} must be a tensor, and it is {describe_type(value)}.")
    return value


def _array(model: ir.Model, value: ir.Value, given: Any) -> Array:
    """From an array, from Python's numbers and lists, from their JSON, or from a file."""
    assert value.dtype is not None
    what = f"--set {value.name}"
    if isinstance(given, str):
        given = _parsed(given, value.dtype, what)
    if isinstance(given, os.PathLike):
        given = read_values({str(value.name): given}, model)[str(value.name)]
    if not isinstance(given, np.ndarray | np.generic):
        return np.asarray(from_python(given, value.type, what))
    array = np.asarray(narrowed(given, value.type, what))
    if array.dtype == value.dtype.numpy():
        return array
    return np.asarray(from_python(array.tolist(), value.type, what)).reshape(array.shape)


def _parsed(text: str, dtype: ir.DataType, what: str) -> Any:
    if dtype == ir.DataType.STRING and not text.startswith("["):
        return text
    for spelling in (text, text.lower(), f"[{text}]"):
        try:
            return json.loads(spelling)
        except (ValueError, RecursionError):
            continue
    try:
        return float(text)
    except ValueError:
        if os.path.lexists(text):
            return Path(text)
    raise InputError(f"{what}: {text!r:.60} is no number, true or false, no list of those, and no file.")
