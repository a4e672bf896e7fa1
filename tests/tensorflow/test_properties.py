"""Seeded forms of each op, against ONNX Runtime. ONNXFERRY_DRAWS=200 looks much harder."""

import os
import zlib

import numpy as np
import pytest

from onnxferry import OnnxferryError
from onnxferry.comparison import compare_results
from tests.onnx_models import Case
from tests.tensorflow.draws import DRAWS, Dice
from tests.tensorflow.support import DEVICES, assert_agree, converted, on_ort, parse

COUNT = int(os.environ.get("ONNXFERRY_DRAWS", "10"))


def problems_of(case, d):
    """What goes wrong with the case in a drawn setting. None if ONNX Runtime cannot be the judge."""
    rank = np.ndim(case.inputs[0])
    ranked = not case.any_rank or d.number(0, 3) > 0
    order = d.maybe(d.random.permutation(rank).tolist()) if ranked and rank > 1 else None
    constants = d.pick((), range(1, len(case.inputs)), range(1, len(case.inputs)))
    form, device = (
        {"constants": constants, "dynamic": d.pick(False, True), "order": order, "ranked": ranked},
        d.pick(*DEVICES),
    )
    model, feeds = case.model(**form)
    try:
        expected = on_ort(model, feeds)
    except Exception:
        return None
    try:
        problems = compare_results(converted(model, device).run(feeds), expected).problems
    except OnnxferryError as error:
        problems = [str(error)]
    inputs = [a if np.size(a) < 9 else f"{a.dtype}{a.shape}" for a in case.inputs]
    return [f"{case.op} {case.attributes} of {inputs} on {device} with {form}: {problem}" for problem in problems[:1]]


CORNERS = {
    "NaN is the largest": Case(
        "TopK", [np.float32([1, np.nan, 3, -np.inf, np.inf, -0.0, 0]), np.array([6])], outputs=2
    ),
    "NaN is the last": Case("TopK", [np.float32([1, np.nan, 3, -np.inf]), np.array([3])], {"largest": 0}, 2),
    "six axes broadcast": Case("Sub", [Dice(0).floats(2, 1, 2, 1, 2, 1), Dice(1).floats(2, 1, 2, 1, 2)]),
    "six axes expand": Case("Expand", [Dice(0).floats(2, 1, 2, 1, 2, 1), np.full(6, 2)]),
    "a product of nothing": Case("Gemm", [np.ones((2, 0), "f"), np.ones((0, 3), "f"), np.ones(3, "f")]),
    "a product of no rows": Case("Gemm", [np.ones((0, 2), "f"), np.ones((2, 3), "f"), np.ones(3, "f")]),
    "a letter of size 1": Case(
        "Einsum", [Dice(0).floats(4, 2, 3), Dice(1).floats(1, 3, 1)], {"equation": "b...j,bjk->b...k"}
    ),
    "a row that is masked": Case("Softmax", [np.float32([[-np.inf, -np.inf], [0, -np.inf]])]),
    "integers shrink by a fraction": Case("Shrink", [np.int32([-4, -1, 0, 1, 5])], {"bias": 0.5, "lambd": 0.5}),
    "a long integer product": Case("MatMulInteger", [np.full((2, 999), 255, "u1"), np.full((999, 3), 253, "u1")]),
    "a deep integer convolution": Case(
        "ConvInteger", [np.full((1, 99, 4, 4), 255, "u1"), np.full((2, 99, 3, 3), 253, "u1")]
    ),
    **{
        f"{op} of an empty batch over {axes} axes": Case(op, [np.ones((0, 2, *[5] * axes), "f"), *rest], form)
        for axes in (1, 2, 3)
        for op, rest, form in [
            ("Conv", [np.ones((3, 2, *[2] * axes), "f"), np.ones(3, "f")], {}),
            ("MaxPool", [], {"kernel_shape": [2] * axes}),
            ("AveragePool", [], {"kernel_shape": [2] * axes}),
        ]
    },
    "numbers in strings": Case("Cast", [np.array(["1e3", "-INF", "NaN", "3.14"], object)], {"to": 1}),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CORNERS)
def test_corners_match_onnx_runtime(name, dynamic):
    assert_agree(*CORNERS[name].model(dynamic=dynamic))


@pytest.mark.parametrize(("op", "groups", "shape"), [("Conv", 2, (0, 2, 4, 4)), ("ConvTranspose", 1, (0, 1, 6, 6))])
def test_layers_follow_each_other_on_an_empty_batch(op, groups, shape):
    text = f"""g (float[n, 2, 5, 5] x, float[2, 1, 2, 2] w) => (z) {{
        y = {op}<group={groups}>(x, w)  r = Relu(y)  z = Add(r, y)
    }}"""
    feeds = {"x": np.ones((0, 2, 5, 5), "f"), "w": np.ones((2, 1, 2, 2), "f")}
    assert converted(parse(text)).run(feeds)["z"].shape == shape


@pytest.mark.parametrize("name", DRAWS)
def test_drawn_forms_match_onnx_runtime(name):
    dice = [Dice(zlib.crc32(name.encode()), seed) for seed in range(COUNT)]
    judged = [found for d in dice if (found := problems_of(DRAWS[name](d), d)) is not None]
    assert not (problems := [problem for found in judged for problem in found]), "\n".join(problems)
    assert len(judged) >= COUNT * 0.7
