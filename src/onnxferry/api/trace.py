"""The public `trace`."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.api.targets import runtime_named
from onnxferry.debug.flat import Flat, Iteration
from onnxferry.debug.recording import Settings
from onnxferry.debug.tracing import Trace, TracedModel, record
from onnxferry.debug.watching import MAX_ITERATIONS
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.data import Data
from onnxferry.graph.labels import label
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.inputs import Arrays, feeds_for
from onnxferry.runtime.feeds import checked_feeds


def trace(
    model: ModelSource,
    inputs: Arrays | None = None,
    *,
    runtime: str = "ort",
    ops: OpSource | Iterable[OpSource] = (),
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    values: Sequence[str] = (),
    iteration: Sequence[int] = (),
    stop_at_nan: bool = False,
    allow_infinity: bool = False,
    compare: str | None = None,
    compare_model: ModelSource | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Trace:
    """Runs a model and records every value in every iteration, at any depth.

    A run that ends early is no error: the trace has all that happened until then, and its `stop` says why.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        inputs: The inputs by name, or an .npz file. By default they are made up from `seed`.
        runtime: "ort", "reference" or "tensorflow".
        ops: Further custom ops: definitions, or Python files that hold them.
        seed: For inputs that are made up.
        dims: The sizes of their named dimensions.
        values: The paths of values to keep whole. A node stands for its outputs, and a body for all its values.
        iteration: Record only this iteration: an index from 0 for each loop, the outermost first, or the first few.
        stop_at_nan: Stop at the first NaN or infinity.
        allow_infinity: With `stop_at_nan`, go on past infinities, such as those of an attention mask.
        compare: Another runtime. Stop at the first value that differs there.
        compare_model: Another model, such as the adapted one. Stop at the first value of the same name that differs.
        rtol: The relative tolerance for floats. By default 1e-4, and wider for 16-bit floats.
        atol: The absolute tolerance. By default 1e-5, and wider for 16-bit floats.
        max_iterations: Stop when the model's Loop nodes have run this many iterations in all.

    Raises:
        OnnxferryError: The model, the inputs or a path is refused.
    """
    own, registry = load_model(model), load_registry(ops)
    flat = Flat(own)
    paths = [values] if isinstance(values, str) else values
    chosen = {place: value for path in paths for place, value in flat.chosen(path).items()}
    settings = Settings(chosen, checked_iteration(iteration), stop_at_nan, allow_infinity, max_iterations)
    depth = max(len(flat.loops(graph)) for graph in scopes.graphs(flat.model))
    if len(settings.iteration) > depth:
        raise OnnxferryError(f"the iteration has {len(settings.iteration)} indices, but loops nest only {depth} deep.")
    subject = TracedModel(flat, runtime_named(runtime), feeds_for(own, inputs, seed, dims))
    other = None
    if compare_model is not None:
        second = load_model(compare_model)
        name = (label(second) if label(second) != "the model" else "the other model") + f" on {compare}" * bool(compare)
        other = TracedModel(Flat(second), runtime_named(compare or runtime), _refitted(second, subject.feeds), name)
    elif compare is not None:
        other = subject._replace(runtime=runtime_named(compare), name=f"the {compare} runtime")
    return record(subject, registry, settings, other, rtol, atol)


def checked_iteration(iteration: Sequence[int] | int) -> Iteration:
    indices = tuple(iteration) if isinstance(iteration, Iterable) else (iteration,)
    if not all(isinstance(index, int | np.integer) and index >= 0 for index in indices):
        raise OnnxferryError(f"an iteration is an index from 0 for each loop, such as (2, 5), not {iteration!r}.")
    return tuple(map(int, indices))


def _refitted(model: ir.Model, feeds: Mapping[str, Data]) -> dict[str, Data]:
    """The same inputs for a rewritten model, whose types may be narrower."""
    types = {value.name: value.dtype for value in model.graph.inputs if isinstance(value.type, ir.TensorType)}
    given = {
        name: data.astype(dtype.numpy()) if isinstance(data, np.ndarray) and (dtype := types.get(name)) else data
        for name, data in feeds.items()
    }
    try:
        return checked_feeds(model, given)
    except OnnxferryError as error:
        raise OnnxferryError(f"{label(model)}, to compare with: {error}") from error
