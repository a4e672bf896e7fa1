"""The public `extract`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from onnxferry.api.arguments import names_in
from onnxferry.api.targets import runtime_named
from onnxferry.debug.extract.cut import find_cut
from onnxferry.debug.extract.files import check_part_files, save_part
from onnxferry.debug.extract.part import Part, make_part
from onnxferry.debug.extract.replay import SAMPLE_ITERATIONS, Replayer, run_bounded, sample_values, warn_if_random
from onnxferry.debug.flat import Flat, checked_iteration
from onnxferry.debug.watcher import MAX_ITERATIONS
from onnxferry.errors import RunError
from onnxferry.graph.nchwc import refuse_untold
from onnxferry.io.files import PathLike
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.sources import Arrays, files_in
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.inputs import feeds_for, other_inputs
from onnxferry.runtime.remote import Side, op_sources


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
    shape: Mapping[str, Sequence[int]] | None = None,
    max_iterations: int = MAX_ITERATIONS,
    out: PathLike | None = None,
) -> Part:
    """Makes a model of a body, a function, a node, or the part between values.

    What the part captures from outer scopes becomes its inputs, and the initializers that it reads come along.
    With `inputs` or `iteration`, the result also has the inputs that the part had then, for `run` to replay it.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        path: A body, function or node, at any depth. By default the main graph.
        start: Values that are to be inputs, by their paths or their names within `path`.
        end: Values that are to be the outputs. By default those of `path`.
        inputs: The whole model's inputs by name, or files of them. By default they are made up from `seed`.
        iteration: An index from 0 for each loop around the part, the outermost first. By default its first run.
        runtime: What runs the whole model: "ort", "reference", "tensorflow", "tflite" or "torch".
        ops: Further custom ops: definitions, or Python files that hold them.
        seed: For inputs that are made up.
        dims: The sizes of their named dimensions.
        shape: The whole shapes of inputs.
        max_iterations: Give up when the model's Loop nodes have run this many iterations in all.
        out: The file to write. The part's inputs, if it has them, go beside it: OUT.onnx gets OUT.inputs.npz.

    Raises:
        OnnxferryError: There is no such part, or it does not run in that iteration.
    """
    ops = op_sources(ops)
    sources, replays = files_in(model, inputs, ops), inputs is not None or iteration is not None
    if out is not None:
        check_part_files(Path(out), sources, with_inputs=replays)
    own, registry, runner = load_model(model), load_registry(ops), runtime_named(runtime)
    flat = Flat(own)
    cut = find_cut(flat, path, names_in(start), names_in(end))
    feeds = functools.cache(lambda: feeds_for(own, inputs, seed, dims, shape, registry))
    replayed = None
    if replays:
        refuse_untold(own)
        when = None if iteration is None else checked_iteration(iteration)
        try:
            replayed = Replayer(flat, cut, when, max_iterations).inputs(runner, registry, feeds())
        except RunError:
            side = Side(runtime, own, runner)
            if inputs is not None or not (others := other_inputs(side, feeds(), ops, seed, dims, shape)):
                raise
            replayed = Replayer(flat, cut, when, max_iterations).inputs(runner, registry, others)
        warn_if_random(flat, cut)
    sample = functools.cache(lambda: sample_values(flat, cut, runner, registry, feeds))
    limit = max_iterations if replays else SAMPLE_ITERATIONS
    part = make_part(flat, cut, registry, replayed, sample, functools.partial(run_bounded, runner, registry, limit))
    return part if out is None else save_part(part, Path(out), sources)
