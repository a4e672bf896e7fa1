"""PyTorch's exports of code that calls int() on sizes. At other sizes the result is PyTorch's, or there is none."""

import io
import math

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import onnxferry
from tests.checks.support import branches, graph
from tests.onnx_models import normal

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS, TABLE, FILTERS = (torch.from_numpy(normal(*shape)) for shape in [(8, 8), (64, 8), (8, 8, 3)])


class Traced(torch.nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute = compute

    def forward(self, x):
        return self.compute(x, int(x.shape[0]), int(x.shape[1]))


def exported(compute, batch, length):
    options = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch", 1: "length"}}}
    torch.onnx.export(Traced(compute), (torch.ones(batch, length, 8),), file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def assert_as_pytorch(model, compute, batch, length):
    x = normal(batch, length, 8)
    expected = Traced(compute)(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(onnxferry.run(model, {"x": x})["y"], expected, rtol=1e-4, atol=1e-4, strict=True)


def after_heads(compute):
    return lambda x, b, t: compute(x.reshape(b, t, 2, 4).softmax(-1).reshape(b, t, 8), b, t)


def attention(x, b, t):
    q = (x @ WEIGHTS).view(b, t, 2, 4).transpose(1, 2)
    return ((q @ q.transpose(2, 3) / 2).softmax(-1) @ q).transpose(1, 2).reshape(b, t, 8)


SOUND = {
    "attention": attention,
    "gelu": after_heads(lambda x, b, t: functional.gelu(x)),
    "rms": after_heads(lambda x, b, t: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    "mean": lambda x, b, t: attention(x, b, t).sum(1) / x.size(1),
    "ends": after_heads(lambda x, b, t: x[:, 1:] * x[:, :1] + x[:, -1:]),
    "causal": after_heads(lambda x, b, t: functional.conv1d(functional.pad(x.transpose(1, 2), (2, 0)), FILTERS)),
    "rows": lambda x, b, t: (x.reshape(b * t, 8) @ WEIGHTS).reshape(b, t, 8),
    "open rows": lambda x, b, t: (x.reshape(-1, 8) @ WEIGHTS).reshape(b, t, 8),
    "only rows": lambda x, b, t: x.reshape(b * t, 8) @ WEIGHTS,
    "length first": after_heads(lambda x, b, t: x.transpose(0, 1).reshape(t, -1, 4)),
}
AMBIGUOUS = {
    "mean": lambda x, b, t: x.sum(1) / t,
    "mean of the batch": lambda x, b, t: x.sum(0) / b,
    "variance": lambda x, b, t: x.pow(2).sum(1) / (t - 1),
    "gram": lambda x, b, t: x.transpose(1, 2) @ x / (t * 8),
    "root": lambda x, b, t: x / math.sqrt(t),
    "logarithm": lambda x, b, t: x * (math.log(t) / 2),
    "slice": lambda x, b, t: x[:, : t // 2],
    "index": lambda x, b, t: x[:, t - 1],
    "top": lambda x, b, t: x.topk(t // 2, 1)[0],
    "repeat": lambda x, b, t: x.mean(1, keepdim=True).repeat(1, t, 1),
    "table": lambda x, b, t: x.mean(1, keepdim=True) + TABLE[:t],
    "pad": lambda x, b, t: functional.pad(x, (0, 0, 0, 32 - t)),
    "pool": lambda x, b, t: functional.avg_pool1d(x.transpose(1, 2), t),
    "resize": lambda x, b, t: functional.interpolate(x.transpose(1, 2), size=2 * t),
}


@pytest.mark.parametrize("traced", [(1, 5), (2, 4)])
@pytest.mark.parametrize("name", SOUND)
def test_sound_models_are_freed(name, traced):
    freed = onnxferry.adapt(exported(SOUND[name], *traced), "onnx", compare=False)
    assert_as_pytorch(freed, SOUND[name], 3, 7)


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_constant_that_may_follow_the_size_is_refused(name):
    with pytest.raises(onnxferry.UnsupportedError, match=r"(?s)--pin (length=5|batch=1).*traced-constant"):
        onnxferry.adapt(exported(after_heads(AMBIGUOUS[name]), 1, 5), "onnx")


def test_a_tanh_plus_one_is_not_taken_for_a_gelu():
    with pytest.raises(onnxferry.UnsupportedError, match="traced-constant"):
        onnxferry.adapt(exported(after_heads(lambda x, b, t: (x.tanh() + 1) / t), 3, 2), "onnx")


@pytest.mark.parametrize(
    ("compute", "length"),
    [
        (lambda x, b, t: functional.gelu(x), 2),
        (lambda x, b, t: functional.gelu(x, approximate="tanh"), 2),
        (lambda x, b, t: x * (x + 3).clamp(0, 6) / 6, 6),
    ],
)
def test_the_numbers_of_an_activation_are_not_taken_for_the_size(compute, length):
    freed = onnxferry.adapt(exported(after_heads(compute), 5, length), "onnx", compare=False)
    assert_as_pytorch(freed, after_heads(compute), 3, 7)


def test_a_pin_is_the_way_out_and_frees_the_other_size():
    compute = after_heads(AMBIGUOUS["mean"])
    assert_as_pytorch(onnxferry.adapt(exported(compute, 1, 5), "ort-cpu", pin={"length": 5}), compute, 3, 5)


def test_expected_outputs_of_another_size_are_compared():
    compute, x = after_heads(lambda x, b, t: x * 1.7**t), normal(1, 7, 8)
    expected = {"y": Traced(compute)(torch.from_numpy(x)).numpy()}
    with pytest.raises(onnxferry.MismatchError):
        onnxferry.adapt(exported(compute, 1, 5), "ort-cpu", inputs={"x": x}, expect=expected)


@pytest.mark.parametrize(
    ("compute", "traced", "other"),
    [
        (lambda x, b, t: x.transpose(0, 1).reshape(t, b * 2, 4), (1, 5), (3, 5)),
        (lambda x, b, t: x.reshape(b * 2, t, 4), (2, 4), (3, 4)),
        (lambda x, b, t: x.transpose(1, 2).reshape(b * 2, 4, t) + TABLE[:t, 0], (1, 5), (1, 10)),
    ],
)
def test_a_size_that_stays_traced_still_fails(compute, traced, other):
    result = onnxferry.adapt(exported(compute, *traced), "onnx")
    assert_as_pytorch(result, compute, *traced)
    with pytest.raises(onnxferry.RunError):
        onnxferry.run(result, {"x": normal(*other, 8)})


def in_branch(then):
    nodes = "a = Reshape(x, s)  " + branches(then, "q = Flatten(a)", "float[?, ?] p", "float[?, ?] q")
    held = "int64[3] s = {5, 2, 3}, int64[2] t = {5, -1}, float n = {5}"
    return graph(nodes, "bool c, float[T, 6] x", "float[?, ?] y", held)


def test_in_a_branch():
    x = normal(10, 6)
    freed = onnxferry.adapt(in_branch("p = Reshape(a, t)"), "ort-cpu")
    np.testing.assert_array_equal(onnxferry.run(freed, {"c": np.array(True), "x": x})["y"], x)
    with pytest.raises(onnxferry.UnsupportedError, match="choose/then_branch/scale"):
        onnxferry.adapt(in_branch("[scale] p = Div(x, n)"), "ort-cpu")
