"""The public `run`."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from onnxferry.api.arguments import check_other_runtime
from onnxferry.api.targets import runtime_named
from onnxferry.data import Data
from onnxferry.errors import listed
from onnxferry.graph.nchwc import refuse_untold
from onnxferry.io.arrays import check_room_for, write_arrays
from onnxferry.io.files import PathLike, check_output
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.io.saving import sources_of
from onnxferry.io.sources import Arrays, files_in
from onnxferry.io.values import describe_sources
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.expected import compare_runs, expected_outputs, results_to_compare
from onnxferry.proof.inputs import given_inputs, working_inputs
from onnxferry.proof.search import Draw
from onnxferry.proof.settings import Settings
from onnxferry.proof.trial import Terms
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import RemoteSession, Side, Values, op_sources

logger = logging.getLogger(__name__)


class Outputs(dict[str, Data]):
    """What `run` gives: a dict of the model's outputs by name.

    Attributes:
        inputs: What the model ran on, by name.
        matches: The largest difference from each thing that the outputs were compared with, and matched.
    """

    def __init__(self, outputs: Mapping[str, Data], inputs: Mapping[str, Data]) -> None:
        super().__init__(outputs)
        self.inputs = dict(inputs)
        self.matches: dict[str, float] = {}


def run(
    model: ModelSource,
    inputs: Arrays | None = None,
    *,
    runtime: str = "ort",
    ops: OpSource | Iterable[OpSource] = (),
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    shape: Mapping[str, Sequence[int]] | None = None,
    expect: Arrays | None = None,
    compare: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    out: PathLike | None = None,
) -> Outputs:
    """Runs a model, custom ops included, and returns its outputs by name.

    A tensor is a NumPy array, a sequence is a list, and an absent optional is None.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        inputs: Arrays by name, or files of them. By default they are made up from `seed`.
        runtime: "ort", "reference", "tensorflow", "tflite" or "torch".
        ops: Further custom ops: definitions, or Python files that hold them.
        seed: For inputs that are made up.
        dims: The sizes of their named dimensions.
        shape: The whole shapes of inputs.
        expect: The outputs that the results must match, in any form that `inputs` may have.
        compare: Another runtime, whose results they must match.
        rtol: The relative tolerance for floats. By default 1e-4, and wider for 16-bit floats.
        atol: The absolute tolerance. By default it is measured from the model.
        out: An .npz, .npy, .pb or .json file for the outputs. It is written even if they differ.

    Raises:
        MismatchError: The results differ. Its `result` has them.
        OnnxferryError: The model or the inputs are refused, or the run fails.
    """
    check_other_runtime(compare, runtime)
    ops = op_sources(ops)
    sources = files_in(model, inputs, expect, ops)
    if out is not None:
        check_output(Path(out), sources)
    isolation.start_early()
    own = refuse_untold(load_model(model))
    sides = {name: Side(name, own, runtime_named(name)) for name in (runtime, compare) if name is not None}
    if out is not None and len(own.graph.outputs) > 1:
        check_room_for(Path(out), dict.fromkeys(value.name for value in own.graph.outputs))
    feeds = None if inputs is None else given_inputs(own, inputs, shape, dims)
    expected = None if expect is None else expected_outputs(own, expect)
    with isolation.time_limit(math.inf), RemoteSession(sides[runtime], ops) as session:
        session.open()
        if feeds is None:
            draw = working_inputs(own, load_registry(ops), session, seed, dims, shape)
        else:
            draw = Draw(feeds, session(feeds))
    outputs, feeds = Outputs(draw.results, draw.feeds), draw.feeds
    if out is not None:
        write_arrays(Path(out), outputs, [*sources, *sources_of(own)])

    terms = Terms(Settings(rtol=rtol, atol=atol), ops)

    def require_match(source: str, got: Values, wanted: Values, *, is_given: bool) -> None:
        comparison = compare_runs(own, feeds, got, wanted, terms, is_given=is_given)
        comparison.require_agreement(source, outputs)
        if doubts := [f"{key} is {why}" for key, why in comparison.doubts.items()]:
            logger.warning(f"nothing differs from {source}, but that shows little: {listed(doubts, 4)}.")
        else:
            outputs.matches[source] = comparison.largest

    if expected is not None:
        require_match(
            describe_sources(expect, "output"), results_to_compare(expected, outputs), expected, is_given=True
        )
    if compare is not None:
        with isolation.time_limit(math.inf), RemoteSession(sides[compare], ops) as session:
            other = session(feeds)
        require_match(f"the {compare} runtime", dict(outputs), other, is_given=False)
    return outputs
