"""Layers that draw random numbers. Some do so in training alone."""

import onnx_ir as ir

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.model.schema import Empty, Message
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.registry import converts

NOISE = frozenset({"gaussian", "uniform", "bernoulli"})
_STAYS_RANDOM = "From 0.100 on, random at inference, unless `training_only` or `--mean-noise`. Before, the mean."


def distribution(params: Message) -> tuple[float, ...]:
    """The mean and the deviation, the bounds, or the probability. LBANN takes two zeros for 0 and 1."""
    if isinstance(params, messages.Bernoulli):
        return (params.prob,)
    assert isinstance(params, messages.Gaussian | messages.Uniform)
    pair = (
        (params.mean, abs(params.stdev)) if isinstance(params, messages.Gaussian) else sorted((params.min, params.max))
    )
    return tuple(pair) if any(pair) else (0.0, 1.0)


@converts("gaussian", parents=0, hint="size", note=_STAYS_RANDOM)
def gaussian(c: LayerContext, params: messages.Gaussian) -> ir.Value:
    mean, deviation = distribution(params)
    dims = c.output_dims(params.neuron_dims)
    if params.training_only or not deviation or not _stays_random(c):
        return c.for_each_sample(mean, dims)
    return c.shaped(_draw(c, "RandomNormalLike", dims, mean=mean, scale=deviation), dims)


@converts("uniform", parents=0, hint="size", note=_STAYS_RANDOM)
def uniform(c: LayerContext, params: messages.Uniform) -> ir.Value:
    low, high = distribution(params)
    dims = c.output_dims(params.neuron_dims)
    if params.training_only or low == high or not _stays_random(c):
        return c.for_each_sample((low + high) / 2, dims)
    return c.shaped(_draw(c, "RandomUniformLike", dims, low=low, high=high), dims)


@converts("bernoulli", parents=0, hint="size", note="Zeros at inference.")
def bernoulli(c: LayerContext, params: messages.Bernoulli) -> ir.Value:
    return c.for_each_sample(0.0, c.output_dims(params.neuron_dims))


@converts("categorical_random", hint="shape", compared=False, note="At inference, marks the most likely entry.")
def categorical_random(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    hot = c.as_number(c.Equal(c.main("ArgMax", c.flat(x), axis=1), c.positions(c.size(x))))
    return c.reshape(c.shaped(hot, [c.size(x)]), c.dims(x))


@converts("discrete_random", hint="size", compared=False, note="At inference, the most likely value.")
def discrete_random(c: LayerContext, params: messages.DiscreteRandom, x: ir.Value) -> ir.Value:
    c.expect(c.size(x) == len(params.values), f"a probability for each of its {len(params.values)} values")
    dims = c.output_dims(params.dims or c.dims(x))
    value = c.Gather(c.number(params.values), c.main("ArgMax", c.flat(x), axis=1))
    return c.shaped(c.Expand(c.Reshape(value, [0, *[1] * len(dims)]), [1, *dims]), dims)


@converts(
    "cutout",
    parents=2,
    hint="shape",
    note="One random centre for the whole batch; the image's centre with `--mean-noise`.",
)
def cutout(c: LayerContext, params: Empty, image: ir.Value, length: ir.Value) -> ir.Value:
    c.expect(len(c.dims(image)) == 3 and c.size(length) == 1, "an image [C, H, W] and one length")
    _, height, width = c.dims(image)
    length, is_random = c.reshape(length, [1, 1, 1]), _stays_random(c)
    covered = []
    for size, shape in ((height, [height, 1]), (width, [width])):
        share = c.RandomUniformLike(c.constant(0, ir.DataType.FLOAT)) if is_random else c.number(0.5)
        centre = c.Floor(c.Mul(c.as_number(share), float(size)))
        start = c.Max(c.Floor(c.Sub(centre, c.Div(length, 2.0))), 0.0)
        # LBANN never covers the last row or column.
        end = c.Min(c.Floor(c.Add(start, length)), float(size - 1))
        at = c.Reshape(c.as_number(c.positions(size)), shape)
        covered.append(c.And(c.GreaterOrEqual(at, start), c.Less(at, end)))
    return c.Where(c.And(*covered), 0.0, image)


def _stays_random(c: LayerContext) -> bool:
    if not c.mean_noise:
        c.random.append(c.layer)
        c.remark("random at inference, as in LBANN. --mean-noise replaces the noise by its mean")
    return not c.mean_noise


def _draw(c: LayerContext, op_type: str, dims: Dims, **attributes: float) -> ir.Value:
    # Runtimes draw no half-precision numbers.
    like = c.for_each_sample(c.constant(0, ir.DataType.FLOAT) if c.dtype == ir.DataType.FLOAT16 else 0.0, dims)
    return c.as_number(c.main(op_type, like, **attributes))
