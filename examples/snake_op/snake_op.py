"""The Snake activation of audio models, as a custom op."""

import numpy as np

from onnxferry.ops import FLOATS, Attribute, Example, Input, Op, Output

X = np.float32([[[0, np.pi / 2], [np.pi / 4, -1]]])

SNAKE = Op(
    "com.example",
    "Snake",
    doc="Computes `X + sin(alpha * X) ** 2 / beta`, with `alpha` and `beta` for each channel.",
    inputs=[
        Input("X", "T", "[batch, channels, ...]."),
        Input("alpha", "T", "[channels]."),
        Input("beta", "T", "[channels]. By default alpha.", optional=True),
    ],
    outputs=[Output("Y", "T", "The shape of X.")],
    types={"T": FLOATS},
    attributes=[Attribute("log_scale", int, 0, "1 if alpha and beta are given as logarithms.")],
    examples=[
        Example([X, np.float32([1, 2])], outputs=[np.float32([[[0, 2.570796], [1.285398, -0.586589]]])]),
        Example([X, np.float32([0, 0.5]), np.float32([1, -1])], {"log_scale": 1}, name="logarithms"),
    ],
)


@SNAKE.shapes
def shapes(node, x, alpha, beta):
    return x


@SNAKE.kernel
def kernel(node, x, alpha, beta):
    beta = alpha if beta is None else beta
    if node["log_scale"]:
        alpha, beta = np.exp(alpha), np.exp(beta)
    by_channel = (-1, *[1] * (x.ndim - 2))
    return x + np.sin(alpha.reshape(by_channel) * x) ** 2 / beta.reshape(by_channel)


@SNAKE.body
def body(b, node, x, alpha, beta):
    def by_channel(value):
        return b.Reshape(b.Exp(value) if node["log_scale"] else value, [-1, *[1] * (b.rank(x) - 2)])

    alpha = by_channel(alpha)
    sine = b.Sin(b.Mul(alpha, x))
    return b.Add(x, b.Div(b.Mul(sine, sine), alpha if beta is None else by_channel(beta)))
