"""The public `trace`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from onnxferry.api.arguments import check_other_runtime, names_in
from onnxferry.api.targets import runtime_named
from onnxferry.data import Data
from onnxferry.debug.flat import Flat, checked_ranges
from onnxferry.debug.trace.command_line import command_line
from onnxferry.debug.trace.record import TracedModel, record, refitted_feeds
from onnxferry.debug.trace.recorder import TraceSettings
from onnxferry.debug.trace.result import Trace
from onnxferry.debug.watcher import MAX_ITERATIONS
from onnxferry.errors import UsageError
from onnxferry.graph.labels import label
from onnxferry.graph.nchwc import refuse_untold
from onnxferry.io.arrays import write_arrays
from onnxferry.io.files import PathLike, check_output
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.sources import Arrays, files_in
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.inputs import feeds_for, other_inputs
from onnxferry.proof.settings import Settings
from onnxferry.proof.trial import Terms
from onnxferry.runtime.remote import Side, op_sources


def trace(
    model: ModelSource,
    inputs: Arrays | None = None,
    *,
    runtime: str = "ort",
    ops: OpSource | Iterable[OpSource] = (),
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    shape: Mapping[str, Sequence[int]] | None = None,
    values: Sequence[str] = (),
    iteration: Sequence[int | range] = (),
    stop_at_nan: bool = False,
    allow_infinity: bool = False,
    compare: str | None = None,
    compare_model: ModelSource | None = None,
    profile: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    max_iterations: int = MAX_ITERATIONS,
    out: PathLike | None = None,
) -> Trace:
    """Runs a model and records every value in every iteration, at any depth.

    A run that ends early is no error: the trace has all that happened until then, and its `stop` says why.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        inputs: Arrays by name, or files of them. By default they are made up from `seed`.
        runtime: "ort", "reference", "tensorflow", "tflite" or "torch".
        ops: Further custom ops: definitions, or Python files that hold them.
        seed: For inputs that are made up.
        dims: The sizes of their named dimensions.
        shape: The whole shapes of inputs.
        values: The paths of values to keep whole. A node stands for its outputs, and a body for all its values.
        iteration: Record only this iteration: an index from 0 for each loop, the outermost first, or the first few.
            A `range` may stand for an index.
        stop_at_nan: Stop at the first NaN or infinity.
        allow_infinity: With `stop_at_nan`, go on past infinities, such as those of an attention mask.
        compare: Another runtime. Stop at the first value that differs there.
        compare_model: Another model, such as the adapted one. Stop at the first value of the same name that differs.
        profile: With either, do not stop, but rank the nodes by the error that each adds itself.
        rtol: The relative tolerance for floats. By default 1e-4, and wider for 16-bit floats.
        atol: The absolute tolerance. By default 1e-5, and wider for 16-bit floats.
        max_iterations: Stop when the model's Loop nodes have run this many iterations in all.
        out: A file for the trace's `arrays()`. It is not written if there are none.

    Raises:
        OnnxferryError: The model, the inputs or a path is refused.
    """
    if profile and compare is None and compare_model is None:
        raise UsageError("--profile needs something to compare with: --compare or --compare-model.")
    if profile and (stop_at_nan or (rtol, atol) != (None, None)):
        raise UsageError("--profile stops at nothing, so --rtol, --atol and --stop-at-nan have no meaning with it.")
    if compare_model is None:
        check_other_runtime(compare, runtime)
    ops = op_sources(ops)
    sources = files_in(model, inputs, compare_model, ops)
    if out is not None:
        check_output(Path(out), sources)
    own, registry = refuse_untold(load_model(model)), load_registry(ops)
    flat = Flat(own)
    paths = names_in(values)
    chosen = {place: value for path in paths for place, value in flat.chosen(path).items()}
    arguments = command_line(
        model,
        inputs,
        ops,
        compare_model,
        runtime=None if runtime == "ort" else runtime,
        seed=seed or None,
        dim=dims,
        shape=shape,
        stop_at_nan=stop_at_nan,
        allow_infinity=allow_infinity,
        compare=compare,
        profile=profile,
        rtol=rtol,
        atol=atol,
        max_iterations=None if max_iterations == MAX_ITERATIONS else max_iterations,
    )
    ranges = checked_ranges(iteration)
    settings = TraceSettings(chosen, ranges, stop_at_nan, allow_infinity, max_iterations, arguments, profile)
    second = None if compare_model is None else Flat(refuse_untold(load_model(compare_model)))

    def record_on(feeds: Mapping[str, Data]) -> Trace:
        first, other = TracedModel(flat, runtime_named(runtime), feeds), None
        if second is not None:
            name = label(second.given) if files_in(compare_model) else "the other model"
            name = f"{name} on {compare}" if compare else name
            other = TracedModel(second, runtime_named(compare or runtime), refitted_feeds(second.given, feeds), name)
        elif compare is not None:
            other = first._replace(runtime=runtime_named(compare), name=f"the {compare} runtime")
        return record(first, registry, settings, other, Terms(Settings(rtol=rtol, atol=atol), ops))

    traced = record_on(feeds := feeds_for(own, inputs, seed, dims, shape, registry))
    may_be_the_inputs = inputs is None and traced.stop is not None and traced.stop.reason == "failure"
    side = Side(runtime, own, runtime_named(runtime))
    if may_be_the_inputs and (others := other_inputs(side, feeds, ops, seed, dims, shape)):
        traced = record_on(others)
    if out is not None and (arrays := traced.arrays()):
        write_arrays(Path(out), arrays, [*sources, *traced.sources])
    return traced
