"""The comparison of a model before and after, which ends every conversion."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import onnx_ir as ir

from onnxferry.errors import MismatchError
from onnxferry.io.files import replacing
from onnxferry.ops.plugins import OpSource
from onnxferry.proof.procedure import Procedure
from onnxferry.proof.result import Gap, Proof
from onnxferry.proof.settings import Settings
from onnxferry.proof.trial import Terms
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Side, op_sources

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
    largest_integer: int | None = None,
    resolution: float = 0.0,
) -> Proof:
    """Compares a conversion with its original, logs the verdict, and writes it as JSON if the settings ask for that.

    Args:
        before: The original.
        after: The result. At least one of the two is an ONNX model, for which inputs are made up.
        settings: The user's.
        ops: The user's custom ops.
        convert: For a result that is not ONNX. With it, nodes that the whole model does not show can be compared.
        narrowed_to: The narrowest type that the user has allowed the result to compute in. Its rounding is allowed.
        largest_integer: For a result that cannot read every integer: the largest that made-up inputs may hold.
        resolution: For a result whose runtime keeps values away from zero: by how much.

    Raises:
        MismatchError: The results differ, or a required proof is incomplete. Its `result` is the `Proof`.
        OnnxferryError: The given inputs do not fit, or the original fails on them.
    """
    if not settings.compare:
        return skipped(settings)
    terms = Terms(settings, op_sources(ops), narrowed_to, largest_integer, resolution)
    with isolation.time_limit(settings.timeout), ExitStack() as stack:
        proof = Procedure(before, after, terms, convert, stack).run()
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


def skipped(settings: Settings) -> Proof:
    """The proof of a conversion that needs no comparison."""
    why = "nothing had to change." if settings.compare else "the comparison was turned off."
    proof = Proof(not_compared=(Gap("", why),))
    _write_json(proof, settings)
    return proof


def _write_json(proof: Proof, settings: Settings) -> None:
    if settings.proof_json is not None:
        with replacing(Path(settings.proof_json)) as (draft,):
            draft.write_text(proof.to_json(), encoding="utf-8")
