"""If, Loop, Scan and SequenceMap, as TensorFlow's If and While."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.graph.control_flow import body_layout, loop_head_shapes, scan_axes
from onnxferry.tensorflow import containers
from onnxferry.tensorflow.call import AbandonedError, Call
from onnxferry.tensorflow.containers import Item, OptionalValue, SequenceValue, ValueSpec, kind_of
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import TfSize, asserted, larger, positive, product, reshape, shaped, size_of
from onnxferry.tensorflow.tensors import Computed, TensorOperand, static_shape


def _flattened(items: Sequence[Item], kinds: Sequence[ValueSpec]) -> list[TfTensor]:
    return [part for item, kind in zip(items, kinds, strict=True) for part in containers.flatten(item, kind)]


def _unflattened(parts: Sequence[TfTensor], kinds: Sequence[ValueSpec]) -> list[Item]:
    remaining = iter(parts)
    return [containers.unflatten(remaining, kind) for kind in kinds]


@converter("If")
def branch(n: Call) -> tuple[Item, ...]:
    bodies = n.attr("then_branch"), n.attr("else_branch")
    if (known := n.const(0)) is not None:
        return tuple(n.run(bodies[not known.item()], []))
    # One branch may give a value where the other gives an optional.
    optional = [
        any(isinstance(v.type, ir.OptionalType) for v in pair)
        for pair in zip(*(b.outputs for b in bodies), strict=True)
    ]
    found: list[list[ValueSpec]] = []

    def traced(body: ir.Graph) -> list[TfTensor]:
        try:
            items = n.run(body, [])
        except AbandonedError:
            if body is bodies[0]:
                with contextlib.suppress(AbandonedError):
                    n.run(bodies[1], [])
            raise
        kinds = [kind_of(item) for item in items]
        found.append(
            [replace(kind, optional=kind.optional or flag) for kind, flag in zip(kinds, optional, strict=True)]
        )
        found[0] = [first.joined(last) for first, last in zip(found[0], found[-1], strict=True)]
        return _flattened(items, found[-1])

    parts = tf.cond(tf.reshape(n[0], []), lambda: traced(bodies[0]), lambda: traced(bodies[1]))
    return tuple(_unflattened(parts, found[0]))


@dataclass(frozen=True)
class _Assumed:
    """What holds for a loop's values in every iteration."""

    carried: list[ValueSpec]
    #: Those of the values that each iteration adds to a list.
    collected: list[ValueSpec]


class _WidenedError(Exception):
    """A body gave values of other kinds than were assumed, and has to be traced again."""


#: Takes the iteration's number and the carried values. Returns the next ones, then the values to collect.
_BodyFunction = Callable[[TfTensor, list[Item]], list[Item]]


def _iterate(
    n: Call,
    going: Callable[[TfTensor, list[Item]], TfTensor],
    step: _BodyFunction,
    start: list[Item],
    outputs: Sequence[ir.Value],
) -> tuple[list[Item], list[SequenceValue], TfTensor]:
    """Runs a While whose static shapes are as exact as the body allows. `outputs` are the values to collect.

    Returns the carried values, the collected ones, and the number of iterations.
    What is learnt is kept, so that a loop within a loop does not start anew each time that the outer one is traced.
    """
    guesses = [
        ValueSpec.declared(v.type, None) if isinstance(v.type, ir.TensorType) else ValueSpec(tf.float32)
        for v in outputs
    ]
    earlier = n.profile.loops.get(n.node, _Assumed([kind_of(item) for item in start], guesses))
    assumed = replace(
        earlier, carried=[a.joined(kind_of(item)) for a, item in zip(earlier.carried, start, strict=True)]
    )
    lists, results = len(outputs), list[ValueSpec]()

    def condition(index: TfTensor, *parts: TfTensor) -> TfTensor:
        return going(index, _unflattened(parts[lists:], assumed.carried))

    def body(index: TfTensor, *parts: TfTensor) -> list[TfTensor]:
        nonlocal assumed
        items = step(index, _unflattened(parts[lists:], assumed.carried))
        results[:] = map(kind_of, items)
        carried, collected = (
            items[: len(start)],
            [item for item in items[len(start) :] if isinstance(item, TensorOperand)],
        )
        if len(collected) != lists or len(carried) != len(start):
            raise UnsupportedError("its body's outputs are not the carried values, followed by tensors.")
        wider = [old.joined(new) for old, new in zip(assumed.carried, results, strict=False)]
        stable = wider == assumed.carried and [t.dtype for t in collected] == [k.dtype for k in assumed.collected]
        n.profile.loops[n.node] = assumed = _Assumed(wider, results[len(start) :])
        if not stable:
            raise _WidenedError
        grown = [containers.append(handle, item.get()) for handle, item in zip(parts, collected, strict=False)]
        return [index + 1, *grown, *_flattened(carried, wider)]

    while True:
        empty = [containers.empty_list(kind.dtype) for kind in assumed.collected]
        shapes = [tf.TensorShape([])] * (1 + lists) + [shape for kind in assumed.carried for shape in kind.invariants()]
        try:
            count, *parts = tf.while_loop(
                condition,
                body,
                [tf.constant(0, tf.int64), *empty, *_flattened(start, assumed.carried)],
                shapes,
            )
            break
        except _WidenedError:
            continue
        except AbandonedError:
            # A branch that only later iterations take need not fit the first one's sizes.
            looser = [replace(kind, shape=kind.shape and (None,) * len(kind.shape)) for kind in assumed.carried]
            if looser == assumed.carried:
                # Nor the rank of an empty tensor that only stands in until the first iteration.
                blank = [isinstance(item, TensorOperand) and item.count == 0 for item in start]
                looser = [replace(kind, shape=None) if e else kind for kind, e in zip(looser, blank, strict=True)]
            if looser == assumed.carried:
                raise
            n.profile.loops[n.node] = assumed = replace(assumed, carried=looser)
    # A value that starts as an optional and that the body always gives is no longer one.
    final = zip(_unflattened(parts[lists:], assumed.carried), results, strict=False)
    carried = [item.value() if isinstance(item, OptionalValue) and not kind.optional else item for item, kind in final]
    return (
        carried,
        [SequenceValue(replace(kind, sequence=True), h) for kind, h in zip(assumed.collected, parts, strict=False)],
        count,
    )


def _stacked(n: Call, rows: SequenceValue, count: TfTensor, value: ir.Value) -> TfTensor:
    kind = rows.kind
    if n.profile.built_in_only:
        if kind.shape is None or kind.shape.count(None) > 1:
            raise UnsupportedError(f"LiteRT needs all sizes of {value.name!r} but one. Give the inputs' --shape.")
        joined = containers.concat_list(rows.handle(), kind.dtype, ())
        rest = tf.size(joined, tf.int64) // larger(count * product(size or 1 for size in kind.shape), 1)
        return reshape(joined, [count, *(rest if size is None else size for size in kind.shape)])
    declared = static_shape(n.analysis.likely_shape(value))
    return containers.stack_list(rows.handle(), kind.dtype, kind.shape, declared)


@converter("Loop")
def loop(n: Call) -> tuple[Item, ...]:
    body, trips = n.attr("body"), n.scalar(0)
    start = [n.item(place) for place in range(2, len(n.inputs))]
    collected = list(body.outputs)[body_layout(n.node).first_stacked :]
    index_shape, flag_shape = map(list, loop_head_shapes(n.node))

    def flag(item: Item) -> TfTensor:
        if not isinstance(item, TensorOperand):
            raise UnsupportedError("its condition is not a tensor.")
        return tf.reshape(item.get(), [])

    # As in ONNX Runtime, the body's condition counts even where the node gives none.
    def going(index: TfTensor, items: list[Item]) -> TfTensor:
        return flag(items[0]) if trips is None else flag(items[0]) & (index < trips)

    def step(index: TfTensor, items: list[Item]) -> list[Item]:
        heads = Computed(tf.reshape(index, index_shape)), Computed(tf.reshape(flag(items[0]), flag_shape))
        condition, *rest = n.run(body, [*heads, *items[1:]])
        return [Computed(flag(condition)), *rest]

    first = Computed(flag(n.item(1)) if n.has(1) else tf.constant(True))
    (_, *carried), lists, count = _iterate(n, going, step, [first, *start], collected)
    pairs = zip(lists, collected, strict=True)
    return *carried, *(Computed(_stacked(n, rows, count, value), narrow=rows.kind.narrow) for rows, value in pairs)


def _common_length(lengths: Sequence[TfSize], what: str) -> TfSize:
    if len(lengths) == 1:
        return lengths[0]
    equal = tf.reduce_all([tf.cast(length, tf.int64) == tf.cast(lengths[0], tf.int64) for length in lengths[1:]])
    return asserted(tf.cast(lengths[0], tf.int64), equal, f"the {what} differ in length")


@converter("Scan", note="From opset 9.")
def scan(n: Call) -> tuple[Item, ...]:
    body, states = n.attr("body"), body_layout(n.node).carried
    collected = list(body.outputs)[states:]
    scanned = []
    for place, (axis, is_reversed) in enumerate(scan_axes(n.node, "input"), states):
        x = n.ranked(place) if axis else n.tensor(place)
        axis = axis and positive(axis, x.rank)
        held = x.get([axis, *(other for other in range(x.rank) if other != axis)] if axis else None)
        scanned.append((tf.reverse(held, [0]) if is_reversed else held, x.narrow))
    lengths = [size_of(held, 0) for held, _ in scanned]
    length = _common_length(lengths, "inputs of a Scan")

    def step(index: TfTensor, items: list[Item]) -> list[Item]:
        return n.run(body, [*items, *(Computed(tf.gather(held, index), narrow=narrow) for held, narrow in scanned)])

    start = [n.item(place) for place in range(states)]
    results, lists, count = _iterate(n, lambda index, _: index < length, step, start, collected)
    for place, (axis, is_reversed) in enumerate(scan_axes(n.node, "output")):
        rows = lists[place]
        y = _stacked(n, rows, count, collected[place])
        y = tf.reverse(y, [0]) if is_reversed else y
        if y.shape.rank is not None:
            y = shaped(y, [lengths[0], *y.shape[1:]])
        elif axis:
            raise UnsupportedError(f"the rank of scan output {place} is unknown.")
        axis = axis and positive(axis, y.shape.rank)
        order = [axis, *(other for other in range(y.shape.rank) if other != axis)] if axis else None
        results.append(Computed(y, order, narrow=rows.kind.narrow))
    return tuple(results)


@converter("SequenceMap")
def sequence_map(n: Call) -> tuple[Item, ...]:
    body = n.attr("body")
    inputs = [n.sequence(0), *(n.item(place) for place in range(1, len(n.inputs)))]
    handles = {place: item.handle() for place, item in enumerate(inputs) if isinstance(item, SequenceValue)}
    length = _common_length(
        [containers.list_length(handle) for handle in handles.values()], "sequences of a SequenceMap"
    )

    def step(index: TfTensor, _: list[Item]) -> list[Item]:
        given = list(inputs)
        for place, handle in handles.items():
            kind = kind_of(inputs[place])
            given[place] = kind.tensor(containers.element_at(handle, index, kind.dtype))
        return n.run(body, given)

    return tuple(_iterate(n, lambda index, _: index < length, step, [], list(body.outputs))[1])
