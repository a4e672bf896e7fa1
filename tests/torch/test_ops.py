"""Seeded forms of each op, against ONNX Runtime. ONNXFERRY_DRAWS=200 looks much harder."""

import os
import zlib

import numpy as np
import pytest

from onnxferry import RunError, UnsupportedError
from onnxferry.comparison import compare_results
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.torch.sessions import runtime
from tests.onnx_models import Case, on_ort
from tests.tensorflow.draws import DRAWS, Dice

COUNT = int(os.environ.get("ONNXFERRY_DRAWS", "20"))
REGISTRY = load_registry()


def attention(d):
    heads, group, width, queries, keys = d.numbers(5, 1, 3)
    inputs = [
        d.floats(2, count, length, 2 * width) for count, length in ((heads * group, queries), *[(heads, keys)] * 2)
    ]
    form = {"scale": d.maybe(0.3)}
    if d.pick(False, True):
        inputs = [x.transpose(0, 2, 1, 3).reshape(2, x.shape[2], -1) for x in inputs]
        form |= {"q_num_heads": heads * group, "kv_num_heads": heads}
    mask = d.pick(None, d.floats(queries, keys), d.floats(2, 1, queries, keys) > 0)
    return Case("Attention", [*inputs, mask], form | {"is_causal": d.pick(0, 1)}, opset=d.pick(23, 24))


def rotary_embedding(d):
    x, width = d.floats(2, 3, 4, 8), d.pick(0, 4)
    form = {"interleaved": d.pick(0, 1), "rotary_embedding_dim": width, "num_heads": 3}
    tables = [d.floats(9, (width or 8) // 2) for _ in "cs"]
    return Case("RotaryEmbedding", [d.pick(x, x.reshape(2, 4, 24)), *tables, d.ints((2, 4), 0, 8)], form, opset=23)


def plain_recurrent(d):
    """The forms that become layers of torch.nn."""
    op, direction = d.pick("RNN", "GRU", "LSTM"), d.pick("forward", "bidirectional")
    rows, count = 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op], 1 + (direction != "forward")
    states = d.pick([], [d.floats(count, 2, 3) for _ in range(1 + (op == "LSTM"))])
    weights = [d.floats(count, rows, 5), d.floats(count, rows, 3), d.maybe(d.floats(count, 2 * rows))]
    form = {"direction": direction, "hidden_size": 3, "linear_before_reset": 1 if op == "GRU" else None}
    return Case(op, [d.floats(4, 2, 5), *weights, None, *states], form, 2 + (op == "LSTM"))


def plain_resize(d):
    """The forms that may become F.interpolate."""
    x = d.floats(2, 2, *d.numbers(d.number(1, 3), 1, 6))
    mapping = d.pick("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
    form = {"mode": d.pick("nearest", "linear", "cubic" if x.ndim == 4 else "linear")}
    form |= {"coordinate_transformation_mode": mapping, "nearest_mode": d.pick("floor", "round_prefer_floor")}
    scales, sizes = np.float32([1, 1, *d.numbers(x.ndim - 2, 1, 4)]), np.array([2, 2, *d.numbers(x.ndim - 2, 1, 9)])
    return Case("Resize", d.pick([x, None, scales], [x, None, None, sizes]), form)


ALL_DRAWS = {name: draw for name, draw in DRAWS.items() if name != "tables"}
ALL_DRAWS |= {draw.__name__: draw for draw in (attention, rotary_embedding, plain_recurrent, plain_resize)}


def problems_of(case, d):
    """What goes wrong with the case in a drawn setting. None if it is refused, or if there is no judge."""
    others = [place for place in range(1, len(case.inputs)) if case.inputs[place] is not None]
    form = {"constants": d.pick((), others, others), "dynamic": d.pick(False, True)}
    model, feeds = case.model(**form)
    try:
        expected = dict(zip((output.name for output in model.graph.output), on_ort(model, feeds), strict=True))
    except Exception:
        return None
    try:
        with runtime(load_model(model), REGISTRY) as session:
            problems = compare_results(session(feeds), expected).problems
    except UnsupportedError:
        return None
    except RunError as error:
        problems = [str(error)]
    inputs = [a if np.size(a) < 9 else f"{a.dtype}{a.shape}" for a in case.inputs]
    return [f"{case.op} {case.attributes} of {inputs} with {form}: {problem}" for problem in problems[:1]]


@pytest.mark.parametrize("name", ALL_DRAWS)
def test_drawn_forms_match_onnx_runtime(name):
    dice = [Dice(zlib.crc32(name.encode()), seed) for seed in range(COUNT)]
    judged = [found for d in dice if (found := problems_of(ALL_DRAWS[name](d), d)) is not None]
    assert not (problems := [problem for found in judged for problem in found]), "\n".join(problems)
    assert len(judged) >= COUNT * 0.6
