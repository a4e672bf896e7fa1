"""The public `extract`."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence

from onnxferry.api.targets import runtime_named
from onnxferry.api.trace import checked_iteration
from onnxferry.debug.cutting import find_cut
from onnxferry.debug.extraction import Part, Seen, make_part
from onnxferry.debug.flat import Flat
from onnxferry.debug.replaying import Replayer, run_bounded, warn_of_chance
from onnxferry.debug.watching import MAX_ITERATIONS
from onnxferry.errors import OnnxferryError
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.inputs import Arrays, feeds_for

# A run that only has to show some ranks is not worth waiting for.
_SAMPLE_ITERATIONS = 10_000


def extract(
    model: ModelSource,
    path: str = "",
    *,
    start: Sequence[str] = (),
    end: Sequence[str] = (),
    inputs: Arrays | None = None,
    iteration: Sequence[int] | None = None,
    runtime: str = "ort",
    ops: OpSource | Iterable[OpSource] = (),
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Part:
    """Makes a model of a body, a function, a node, or the part between values. Write it with `save`.

    What the part captures from outer scopes becomes its inputs, and the initializers that it reads come along.
    With `inputs` or `iteration`, the result also has the inputs that the part had then, for `run` to replay it.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        path: A body, function or node, at any depth. By default the main graph.
        start: Values that are to be inputs, by their paths or their names within `path`.
        end: Values that are to be the outputs. By default those of `path`.
        inputs: The whole model's inputs by name, or an .npz file. By default they are made up from `seed`.
        iteration: An index from 0 for each loop around the part, the outermost first. By default its first run.
        runtime: What runs the whole model: "ort", "reference" or "tensorflow".
        ops: Further custom ops: definitions, or Python files that hold them.
        seed: For inputs that are made up.
        dims: The sizes of their named dimensions.
        max_iterations: Give up when the model's Loop nodes have run this many iterations in all.

    Raises:
        OnnxferryError: There is no such part, or it does not run in that iteration.
    """
    own, registry, runner = load_model(model), load_registry(ops), runtime_named(runtime)
    flat = Flat(own)
    cut = find_cut(flat, path, *([names] if isinstance(names, str) else names for names in (start, end)))
    replayed = None
    if inputs is not None or iteration is not None:
        replayer = Replayer(flat, cut, None if iteration is None else checked_iteration(iteration), max_iterations)
        replayed = replayer.inputs(runner, registry, feeds_for(own, inputs, seed, dims))
        warn_of_chance(flat, cut)

    @functools.cache
    def sample() -> Seen:
        sampler = Replayer(flat, cut, None, _SAMPLE_ITERATIONS)
        with contextlib.suppress(OnnxferryError):
            sampler.inputs(runner, registry, feeds_for(own, inputs, seed, dims))
        return sampler.latest

    limit = _SAMPLE_ITERATIONS if replayed is None else max_iterations
    return make_part(flat, cut, registry, replayed, sample, functools.partial(run_bounded, runner, registry, limit))
