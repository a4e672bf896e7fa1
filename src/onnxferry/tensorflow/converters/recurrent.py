"""RNN, GRU and LSTM, each as a While over time."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxferry.graph.recurrent import read_directions
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import reshape, shaped, sizes, vector

_Activation = Callable[[TfTensor], TfTensor]
_ACTIVATIONS: dict[str, Callable[..., TfTensor]] = {
    "Relu": tf.nn.relu,
    "Tanh": tf.tanh,
    "Sigmoid": tf.sigmoid,
    "Softsign": tf.nn.softsign,
    "Softplus": tf.nn.softplus,
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "LeakyRelu": lambda x, alpha: tf.where(x < 0, alpha * x, x),
    "ThresholdedRelu": lambda x, alpha: tf.where(x > alpha, x, tf.zeros_like(x)),
    "ScaledTanh": lambda x, alpha, beta: alpha * tf.tanh(beta * x),
    "HardSigmoid": lambda x, alpha, beta: tf.clip_by_value(alpha * x + beta, 0, 1),
    "Elu": lambda x, alpha: tf.where(x < 0, alpha * tf.math.expm1(x), x),
}
#: Takes the input's share of the gates, and the states. Returns the next states.
_Cell = Callable[[TfTensor, Sequence[TfTensor]], list[TfTensor]]


class _Direction:
    """One direction's share of a node's weights and activations."""

    def __init__(self, n: Call, place: int, activations: Sequence[_Activation]) -> None:
        self.place, self.activations, self._limit = place, activations, n.attr("clip")
        self.recurrence = n.ranked(2, 3).get()[place]
        biases = tf.split(n[3][place], 2) if n.has(3) else [tf.zeros_like(self.recurrence[:, 0])] * 2
        self.input_bias, self.bias = biases

    def clipped(self, x: TfTensor) -> TfTensor:
        return x if self._limit is None else tf.clip_by_value(x, -self._limit, self._limit)

    def recur(self, state: TfTensor) -> TfTensor:
        return tf.matmul(state, self.recurrence, transpose_b=True) + self.bias


def _activation(name: str, parameters: Sequence[float]) -> _Activation:
    return lambda x: _ACTIVATIONS[name](x, *parameters)


def _layer(n: Call, state_inputs: Sequence[int], cell: Callable[[_Direction], _Cell]) -> tuple[Any, ...]:
    directions, batch_first = read_directions(n.node.op_type, n.attr), n.attr("layout")
    order = (1, 0, 2) if batch_first else None
    x, weights = n.ranked(0, 3).get(order), n.ranked(1, 3).get()
    (steps, batch, features), hidden = sizes(x), n.ranked(2, 3).sizes()[2]
    lengths = tf.cast(n[4], tf.int64)[:, None] if n.has(4) else None
    results = []
    for place, (reverse, activations) in enumerate(directions):
        part = _Direction(n, place, [_activation(*each) for each in activations])
        gates = tf.matmul(reshape(x, [steps * batch, features]), weights[place], transpose_b=True) + part.input_bias
        zeros = shaped(tf.zeros(vector([batch, hidden]), x.dtype), [batch, hidden])
        start = [n.ranked(source, 3).get(order)[place] if n.has(source) else zeros for source in state_inputs]
        rows, *states = _over_time(
            n, cell(part), reshape(gates, [steps, batch, sizes(weights)[1]]), start, lengths, reverse
        )
        results.append([reshape(rows, [steps, batch, hidden]), *(shaped(state, [batch, hidden]) for state in states)])
    rows, *states = zip(*results, strict=True)
    y = tf.stack(rows, 1)
    return tf.transpose(y, [2, 0, 1, 3]) if batch_first else y, *(
        tf.stack(state, int(bool(batch_first))) for state in states
    )


def _over_time(
    n: Call, cell: _Cell, gates: TfTensor, start: list[TfTensor], lengths: TfTensor, reverse: bool
) -> list[TfTensor]:
    """The output of each step, and the last states. Past a sample's length, its output is zero."""
    steps, zero, has_lists = tf.shape(gates)[0], tf.zeros([], gates.dtype), not n.profile.built_in_only

    def step(count: TfTensor, rows: Any, *states: TfTensor) -> list[Any]:
        time = steps - 1 - count if reverse else count
        new = cell(tf.gather(gates, time), states)
        row = new[0]
        if lengths is not None:
            live = tf.cast(time, tf.int64) < lengths
            row, new = tf.where(live, row, zero), [tf.where(live, *pair) for pair in zip(new, states, strict=True)]
        if has_lists:
            rows = tf.raw_ops.TensorListSetItem(input_handle=rows, index=time, item=row)
        else:
            rows = tf.raw_ops.InplaceUpdate(x=rows, i=time[None], v=row[None])
        return [count + 1, rows, *(shaped(state, each.shape) for state, each in zip(new, start, strict=True))]

    if has_lists:
        rows = tf.raw_ops.TensorListReserve(element_shape=-1, num_elements=steps, element_dtype=gates.dtype)
    else:
        shape = [sizes(gates)[0], *sizes(start[0])]
        rows = shaped(tf.zeros(vector(shape), gates.dtype), shape)
    _, stacked, *states = tf.while_loop(lambda count, *_: count < steps, step, [0, rows, *start])
    if has_lists:
        form = {"element_shape": tf.shape(start[0]), "element_dtype": gates.dtype}
        stacked = tf.raw_ops.TensorListStack(input_handle=stacked, **form)
    # ONNX Runtime gives a sample of no length zeros, not its initial state.
    return [stacked, *(state if lengths is None else tf.where(lengths > 0, state, zero) for state in states)]


@converter("RNN", precise=True)
def rnn(n: Call) -> tuple[Any, ...]:
    def cell(d: _Direction) -> _Cell:
        return lambda x, states: [d.activations[0](d.clipped(x + d.recur(states[0])))]

    return _layer(n, [5], cell)


@converter("GRU", precise=True)
def gru(n: Call) -> tuple[Any, ...]:
    def cell(d: _Direction) -> _Cell:
        (gate, candidate), weights, biases = d.activations, tf.split(d.recurrence, 3), tf.split(d.bias, 3)

        def step(x: TfTensor, states: Sequence[TfTensor]) -> list[TfTensor]:
            def recur(part: int, state: TfTensor) -> TfTensor:
                return tf.matmul(state, weights[part], transpose_b=True) + biases[part]

            (h,), shares = states, tf.split(x, 3, 1)
            update, reset = (gate(d.clipped(shares[part] + recur(part, h))) for part in (0, 1))
            past = reset * recur(2, h) if n.attr("linear_before_reset") else recur(2, reset * h)
            return [(1 - update) * candidate(d.clipped(shares[2] + past)) + update * h]

        return step

    return _layer(n, [5], cell)


@converter("LSTM", precise=True)
def lstm(n: Call) -> tuple[Any, ...]:
    def cell(d: _Direction) -> _Cell:
        gate, candidate, output = d.activations
        peepholes = tf.split(n[7][d.place], 3) if n.has(7) else None

        def step(x: TfTensor, states: Sequence[TfTensor]) -> list[TfTensor]:
            def opened(part: int, memory: TfTensor) -> TfTensor:
                return gate(d.clipped(sums[part] if peepholes is None else sums[part] + peepholes[part] * memory))

            h, c = states
            sums = tf.split(x + d.recur(h), 4, 1)
            admit = opened(0, c)
            c = (1 - admit if n.attr("input_forget") else opened(2, c)) * c + admit * candidate(d.clipped(sums[3]))
            return [opened(1, c) * output(c), c]

        return step

    return _layer(n, [5, 6], cell)
