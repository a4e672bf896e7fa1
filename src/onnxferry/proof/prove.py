"""The comparison of a model before and after, which ends every conversion."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxferry.errors import MismatchError, OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.randomness import draws
from onnxferry.io.files import replacing
from onnxferry.ops.plugins import OpSource
from onnxferry.proof.crosscheck import Crosscheck
from onnxferry.proof.expected import expected_outputs
from onnxferry.proof.inputs import feeds_for
from onnxferry.proof.result import ComparedOutput, Gap, Proof
from onnxferry.proof.rounding import coarse_outputs
from onnxferry.proof.sample_inputs import seeded_inputs
from onnxferry.proof.settings import Settings
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import RemoteSession, Side, Values, op_sources

logger = logging.getLogger(__name__)

#: Converts another ONNX model as the original was converted. It may write to the path, which does not exist yet.
PartConverter = Callable[[ir.Model, Path], Side]


def prove(
    before: Side,
    after: Side,
    settings: Settings,
    *,
    ops: OpSource | Iterable[OpSource] = (),
    convert: PartConverter | None = None,
    narrowed_to: ir.DataType | None = None,
) -> Proof:
    """Compares a conversion with its original, logs the verdict, and writes it as JSON if the settings ask for that.

    Args:
        before: The original.
        after: The result. At least one of the two is an ONNX model, for which inputs are made up.
        settings: The user's.
        ops: The user's custom ops.
        convert: For a result that is not ONNX. With it, nodes that the whole model does not show can be compared.
        narrowed_to: The narrowest type that the user has allowed the result to compute in. Its rounding is allowed.

    Raises:
        MismatchError: The results differ, or a required proof is incomplete. Its `result` is the `Proof`.
        OnnxferryError: The given inputs do not fit, or the original fails on them.
    """
    if not settings.compare:
        return skipped("the comparison was turned off.", settings)
    with isolation.time_limit(settings.timeout), ExitStack() as stack:
        proof = _compare(before, after, settings, op_sources(ops), stack)
    _write_json(proof, settings)
    if proof.differences:
        raise MismatchError(f"{proof}\nNothing was written.", proof)
    if not proof and settings.require_proof:
        raise MismatchError(f"{proof}\nNothing was written, since a proof is required.", proof)
    if proof:
        logger.info(str(proof), extra={"in_result": True})
    else:
        logger.warning(str(proof))
    return proof


def skipped(why: str, settings: Settings) -> Proof:
    """The proof of a conversion that needs no comparison."""
    proof = Proof(not_compared=(Gap("", why),))
    _write_json(proof, settings)
    return proof


def _write_json(proof: Proof, settings: Settings) -> None:
    if settings.proof_json is not None:
        with replacing(Path(settings.proof_json)) as (draft,):
            draft.write_text(proof.to_json(), encoding="utf-8")


def _compare(before: Side, after: Side, settings: Settings, ops: list[OpSource], stack: ExitStack) -> Proof:
    model = before.source if isinstance(before.source, ir.Model) else after.source
    assert isinstance(model, ir.Model)
    given = [feeds_for(model, inputs) for inputs in settings.input_sets]
    which = "the given inputs" if given else f"inputs made up from seed {settings.seed}"
    if random := next((node for node in scopes.nodes(model) if draws(node)), None):
        return Proof(not_compared=(Gap("", f"{random.op_type} gives random numbers."),))
    all_feeds = given or [seeded_inputs(model, settings.seed, settings.dims, settings.shape)]
    flags = [k for k, v in all_feeds[0].items() if isinstance(v, np.ndarray) and v.dtype == bool and v.size == 1]
    if flags and not given:
        all_feeds = [all_feeds[0] | {k: np.full_like(all_feeds[0][k], on) for k in flags} for on in (True, False)]
    sessions = [[stack.enter_context(RemoteSession(s, ops)) for s in side.with_fallbacks()] for side in (before, after)]
    check, coarse = Crosscheck(settings.rtol, settings.atol), coarse_outputs(model)
    largest: dict[str, float] = {}
    problems: list[str] = []
    gaps: list[Gap] = []
    for place, feeds in enumerate(all_feeds):
        try:
            expected, first = _run(sessions[0], feeds)
        except OnnxferryError as error:
            if given:
                raise
            return Proof(not_compared=(Gap("", f"the original fails on {which}. {error}"),))
        try:
            got, second = _run(sessions[1], feeds)
        except OnnxferryError as error:
            return Proof(first, after.runtime, which, differences=(f"the result fails: {error}",))
        # After no iterations, ONNX Runtime makes up the sizes of a stacked output that the body does not declare.
        expected |= {key: y for key, y in got.items() if _has_no_rows(y) and _has_no_rows(expected.get(key))}
        comparison = check.compare(got, expected, coarse)
        problems += comparison.problems
        gaps += [Gap("", doubt) for doubt in check.doubts(expected, comparison)]
        for item in comparison.differences:
            largest[item.name] = max(largest.get(item.name, 0), item.largest)
        if settings.expected_sets:
            wanted = expected_outputs(model, settings.expected_sets[place])
            problems += check.compare({name: got[name] for name in wanted if name in got}, wanted, coarse).problems
    outputs = tuple(ComparedOutput(name, len(all_feeds), size) for name, size in largest.items())
    return Proof(first, second, which, len(all_feeds), outputs, 0, tuple(gaps), tuple(problems))


def _has_no_rows(data: object) -> bool:
    return isinstance(data, np.ndarray) and data.shape[:1] == (0,)


def _run(sessions: list[RemoteSession], feeds: Values) -> tuple[Values, str]:
    for session in sessions[:-1]:
        try:
            return session(feeds), session.side.runtime
        except isolation.WorkerLostError:
            raise
        except OnnxferryError:
            continue
    return sessions[-1](feeds), sessions[-1].side.runtime
