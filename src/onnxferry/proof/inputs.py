"""The inputs on which a command runs a model."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.comparison import compare_results
from onnxferry.errors import InputError, OnnxferryError, UsageError
from onnxferry.io.sources import Arrays, files_in
from onnxferry.io.values import describe_sources, read_values
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import Registry, load_registry
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.sample_inputs import Sampler, Style
from onnxferry.proof.search import Draw, Run, first_draw
from onnxferry.proof.sizes import bound_symbols, input_named
from onnxferry.runtime.feeds import checked_feeds
from onnxferry.runtime.remote import RemoteSession, Side, Values

Shapes = Mapping[str, Sequence[int]]


def feeds_for(
    model: ir.Model,
    inputs: Arrays | None,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    shape: Shapes | None = None,
    registry: Registry | None = None,
) -> Values:
    """The given inputs, validated against the model, or else made-up ones that no run has tried."""
    if inputs is not None:
        return given_inputs(model, inputs, shape, dims)
    sampler = Sampler(AnalysedModel(model, registry or load_registry()), seed, dims, shape)
    return sampler.feeds(next(sampler.sizes.near(sampler.sizes.by_axis())), Style())


def working_inputs(
    model: ir.Model,
    registry: Registry,
    run: Run,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    shape: Shapes | None = None,
) -> Draw:
    """Made-up inputs on which `run` succeeds, with its results. They are those of `feeds_for` if it takes those.

    Raises:
        RunError: None were found.
    """
    return first_draw(Sampler(AnalysedModel(model, registry), seed, dims, shape), run)


def other_inputs(
    side: Side,
    failed: Values,
    ops: Sequence[OpSource],
    seed: int,
    dims: Mapping[str, int] | None,
    shape: Shapes | None,
) -> Values | None:
    """Those of `working_inputs`, for a model that has failed on made-up ones. None if there are none, or the same."""
    assert isinstance(side.source, ir.Model)
    try:
        with RemoteSession(side, ops) as session:
            session.open()
            feeds = working_inputs(side.source, load_registry(ops), session, seed, dims, shape).feeds
    except OnnxferryError:
        return None
    return None if compare_results(feeds, failed, 0, 0).agrees else feeds


def given_inputs(
    model: ir.Model, inputs: Arrays, shape: Shapes | None = None, dims: Mapping[str, int] | None = None
) -> Values:
    given = read_values(inputs, model)
    try:
        feeds = checked_feeds(model, given)
    except OnnxferryError as error:
        if not files_in(inputs):
            raise
        raise InputError(f"{describe_sources(inputs)}: {error}") from error
    for name, sizes in (shape or {}).items():
        input_named(model.graph.inputs, name, "--shape")
        if isinstance(array := feeds.get(name), np.ndarray) and array.shape != tuple(sizes):
            raise UsageError(f"--shape gives {name!r} the shape {list(sizes)}, but --inputs has {list(array.shape)}.")
    for value in model.graph.inputs if dims else ():
        if dims and isinstance(array := feeds.get(str(value.name)), np.ndarray):
            for name, size in bound_symbols(value, array.shape, "--inputs"):
                if dims.get(name, size) != size:
                    raise UsageError(f"--dim or --pin gives {name!r} the size {dims[name]}, but --inputs has {size}.")
    return feeds
