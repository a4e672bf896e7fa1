"""Converts a node once for each rank that an input may have, where only a run can tell which it is."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow import containers
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.containers import Item, ValueSpec, kind_of, shielded
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.tensors import Computed
from onnxferry.tensorflow.types import INVALID, UnknownRankError

HIGHEST_RANK = 6
_Convert = Callable[[Call], list[Item | None]]


def at_any_rank(convert: _Convert, call: Call) -> list[Item | None]:
    """`convert(call)`, or a choice among ranks if it needs one that is unknown."""
    try:
        return convert(call)
    except UnknownRankError as error:
        # What is learnt of a body's loops and faults holds for one rank alone.
        outputs = None if "body" in call.node.attributes else _by_rank(convert, call, error.place)
        if outputs is None:
            raise
        return outputs


def _by_rank(convert: _Convert, call: Call, place: int) -> list[Item | None] | None:
    """None if no rank fits."""
    x = call.tensor(place)

    def assuming(rank: int) -> list[Item | None]:
        ranked = Computed(tf.ensure_shape(shielded(x).get(), [None] * rank), narrow=x.narrow)
        inputs = [ranked if item is x else item and shielded(item) for item in call.inputs]
        return at_any_rank(convert, replace(call, inputs=inputs))

    found: dict[int, list[ValueSpec | None]] = {}
    for rank in range(HIGHEST_RANK + 1):
        with contextlib.suppress(UnsupportedError, *INVALID), tf.__internal__.FuncGraph("trial").as_default():
            found[rank] = [None if item is None else kind_of(item) for item in assuming(rank)]
    if len(found) <= 1:
        return assuming(*found) if found else None
    columns = [[kind for kind in column if kind] for column in zip(*found.values(), strict=True)]
    kinds = [functools.reduce(ValueSpec.joined, column) if column else None for column in columns]

    def branch(rank: int) -> list[TfTensor]:
        pairs = zip(assuming(rank), kinds, strict=True)
        return [part for item, kind in pairs if item and kind for part in containers.flatten(item, kind)]

    # Any other rank goes to the highest one's branch, which refuses it.
    chosen = tf.argmax(tf.cast(tf.equal(tf.rank(x.get()), [*found][::-1]), tf.int32), output_type=tf.int32)
    branches = [functools.partial(branch, rank) for rank in reversed(found)]
    parts = iter(tf.nest.flatten(tf.switch_case(chosen, branches)))
    return [kind and containers.unflatten(parts, kind) for kind in kinds]
