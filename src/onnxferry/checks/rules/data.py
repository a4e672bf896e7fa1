"""Rules on the data of weights. Each finding is at the first node that reads the tensor."""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from onnxferry.checks.rule import CheckContext, Effect, Violation, first_reader, rule
from onnxferry.errors import listed
from onnxferry.graph.scopes import tensors_in_proto
from onnxferry.io.loading import read_proto
from onnxferry.io.saving import sources_of
from onnxferry.io.tensor_data import StoredTensor
from onnxferry.rewrites import repairs


@rule(Effect.BROKEN, "Move the data into the model's folder, and save the model so that it names it there.")
def outside_data(context: CheckContext) -> Iterator[Violation]:
    """A tensor's external data lies outside the model's folder.

    That would let a model read any file, so the data is never opened and no runtime is given the model.
    """
    return context.found_on_loading("outside-data")


@rule(Effect.BROKEN, "Put the model's whole data beside it. If it was downloaded, download it again.")
def external_data(context: CheckContext) -> Iterator[Violation]:
    """The file that holds a tensor's data is missing or too short, or the target cannot follow the reference to it.

    A large model keeps its weights in files beside it, which are easily left behind or cut off. ONNX Runtime
    refuses a reference with a key that it does not know, such as `basepath`, and `adapt` repairs that.
    """
    yield from context.found_on_loading("external-data")
    yield from _broken(context, external=True)
    yield from _unknown_keys(context)


@rule(Effect.BROKEN, "Export the model again.")
def tensor_data(context: CheckContext) -> Iterator[Violation]:
    """A tensor in the model's file holds more or less data than its shape and type need.

    It happens when a script changes a tensor's type or shape and not its bytes.
    """
    yield from context.found_on_loading("tensor-data")
    yield from _broken(context, external=False)


@rule(Effect.SUSPECT, "Export the model from a checkpoint that is sound.")
def nan_weights(context: CheckContext) -> Iterator[Violation]:
    """A weight holds NaN.

    Every runtime takes it, and the results are NaN too. It usually comes from training that diverged, or from a cast
    to a narrower type. A Constant node of a single NaN is taken to be meant.
    """
    for slot in context.checked.nan_tensors:
        if isinstance(slot.holder, ir.Value):
            yield Violation(first_reader(slot.holder), f"the weight {slot.holder.name!r} holds NaN.")
        # NaN ends each set of a TreeEnsemble.
        elif slot.tensor.size > 1 and slot.holder.op_type != "TreeEnsemble":
            yield Violation(slot.holder, "its tensor holds NaN.")


def _broken(context: CheckContext, external: bool) -> Iterator[Violation]:
    emptied = {fault.place for fault in context.checked.load_faults if fault.code.endswith("-data")}
    own = context.checked.file and context.checked.file.resolve()
    for slot, problem in context.checked.broken_tensors:
        beside = isinstance(slot.tensor, StoredTensor) and Path(slot.tensor.path) != own
        if slot.holder not in emptied and beside == external:
            yield Violation(first_reader(slot.holder), f"{problem}.")


def _unknown_keys(context: CheckContext) -> Iterator[Violation]:
    """A loaded model has dropped them, so the file is read again."""
    if (
        context.checked.file is None
        or len(set(sources_of(context.checked.model))) < 2
        or not context.target.can_load
        or context.loaded
    ):
        return
    keys = {
        entry.key for tensor in tensors_in_proto(read_proto(context.checked.file)) for entry in tensor.external_data
    }
    if unknown := sorted(key for key in keys if not re.fullmatch(context.target.external_data_keys, key, re.DOTALL)):
        yield Violation(
            None,
            f"{context.target.title} refuses external data that has the key {listed(map(repr, unknown))}.",
            fix="Remove that key from each tensor's external_data.",
            effect=Effect.REFUSED,
            rewrite=repairs.drop_data_keys,
        )
