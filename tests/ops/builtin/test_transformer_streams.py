"""Hyper-connections, Engram and the router of experts, against ONNX Runtime."""

import numpy as np
import pytest

from onnxferry.ops.builtin.transformer import engram, hyper_connections
from onnxferry.ops.builtin.transformer.router import GROUP_ROUTER
from onnxferry.ops.definition import FormError
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, run_body, run_numpy

FLOATS = (np.float32, np.float32, np.float16)


@pytest.mark.parametrize("seed", range(16))
def test_hyper_connections(seed):
    draw = Draw(seed, FLOATS)
    outer, count, hidden = draw.one_of((), (3,), (2, 3), (2, 0)), draw.size(1, 3), draw.size()
    flat, gate_type, form = seed % 2, draw.one_of(np.float32, np.float16), draw.form()
    x, attributes = (
        draw.floats(*outer, *([count * hidden] if flat else [count, hidden])),
        {"num_branches": flat * count},
    )
    gates = [draw.floats(*outer, *shape).astype(gate_type) for shape in [(count,), (count, 1), (count, hidden)]]
    scale = draw.floats(*draw.one_of([hidden], [count, hidden], [count * hidden])).astype(gate_type)
    norm = [x * draw.dtype(draw.one_of(0, 1, 1, 300)), draw.maybe(scale, 0.8)]
    check(hyper_connections.BRANCHWISE_RMS_NORM, norm, attributes | {"epsilon": draw.maybe(0.1)}, **form)
    pre = [x, draw.one_of(*gates, gates[2].reshape(x.shape))]
    check(hyper_connections.PRE_MIX, pre, attributes | {"reduction_scale": draw.maybe(0.25)}, **form)
    mix = draw.maybe(draw.floats(*outer, count, count).astype(gate_type))
    check(hyper_connections.POST_MIX, [x, draw.floats(*outer, hidden), draw.one_of(*gates), mix], attributes, **form)


@pytest.mark.parametrize("seed", range(8))
def test_scaled_silu(seed):
    draw = Draw(seed, FLOATS)
    x = np.append(draw.floats(9), draw.dtype([0, 30, -30, 6e4, -6e4, np.inf, -np.inf, np.nan]))
    scale = draw.maybe(np.array(-0.7, draw.one_of(np.float32, np.float16)))
    check(hyper_connections.SCALED_SILU, [x, scale], {"alpha": draw.one_of(None, 0.3, 2.0)}, **draw.form())


@pytest.mark.parametrize("seed", range(8))
def test_engram_gate(seed):
    draw = Draw(seed, FLOATS)
    length, count, hidden = draw.size(0, 3), draw.size(1, 3), draw.size(1, 5)
    key, query = draw.floats(2, 3, length, count, hidden)
    # A score of zero, and one below the least.
    key[0], key[1] = 0, key[1] * draw.dtype(1e-9)
    inputs = [key, query, draw.floats(3, length, hidden), *draw.floats(2 + seed % 2, count, hidden)]
    check(engram.ENGRAM_GATE, inputs, {"epsilon": draw.maybe(0.1)}, outputs=1 + seed % 2, **draw.form())


def test_the_norm_of_a_nearly_closed_engram_gate():
    ones = np.ones((1, 1, 1, 4), np.float32)
    inputs = [ones, -ones, ones[0] * 1e4, ones[0, 0] * 12, ones[0, 0] * 12, ones[0, 0]]
    check(engram.ENGRAM_GATE, inputs, outputs=2)


@pytest.mark.parametrize("seed", range(30))
def test_ngram_hashes(seed):
    draw = Draw(seed)
    dtype, order, heads = draw.one_of(np.int32, np.int64), draw.size(2, 4), draw.size(1, 2)
    length, limits, count = draw.one_of(0, 1, 2, 9, 9), np.iinfo(dtype), (order - 1) * heads
    inputs = [
        draw.ints(-1, 4, 3, length, dtype=dtype),
        draw.ints(limits.min, limits.max, order + draw.size(0, 1), dtype=dtype),
        draw.ints(1, draw.one_of(1000, limits.max), count, dtype=dtype),
        draw.maybe(draw.ints(0, 4, 3, order - 1, dtype=dtype)),
        draw.maybe(draw.ints(0, 1000, count, dtype=dtype)),
        draw.maybe(np.array(2, dtype), 0.7),
        draw.maybe(draw.ints(0, 4, 3, length) // 4),
    ]
    attributes = {"max_ngram_size": order, "n_head_per_ngram": heads, "pad_id": 3, "reset_on_eos": draw.maybe(1, 0.7)}
    # Integers of 64 bits do not survive the comparison as floats.
    expected = check(engram.NGRAM_HASH, inputs, attributes, outputs=2, **draw.form())
    for run in (run_body, run_numpy):
        np.testing.assert_array_equal(run(engram.NGRAM_HASH, inputs, attributes)[0], expected[0])


@pytest.mark.parametrize("seed", range(24))
def test_router(seed):
    draw = Draw(seed, FLOATS)
    groups, size = draw.size(), draw.size(1, 5)
    logits, bias = draw.floats(*draw.one_of([5], [2, 3], [0]), groups * size), np.float32(draw.floats(groups * size))
    if seed % 3 == 0:
        # Ties, and experts that the bias rules out.
        logits, bias = np.sign(logits) * np.inf, np.where(bias < -0.5, -np.inf, 0).astype(np.float32)
    attributes = {"top_k": draw.size(1, groups * size), "n_group": groups, "topk_group": draw.size(1, groups)}
    attributes |= {"group_topk": draw.maybe(draw.size()), "router_sentinel": draw.maybe(-np.inf)}
    check(GROUP_ROUTER, [logits, bias], attributes, outputs=1, **draw.form())


@pytest.mark.parametrize("seed", range(6))
def test_router_with_all_scores(seed):
    draw = Draw(seed, FLOATS)
    inputs = [draw.floats(3, 256 if seed % 2 else 6) * draw.dtype(1 if seed % 2 else 20), np.float32(draw.floats(6))]
    inputs += [draw.floats(6, 256)] if seed % 2 else []
    form = draw.form() | {"rtol": 1e-4, "atol": 1e-30 if seed % 2 == 0 else 1e-5}
    check(GROUP_ROUTER, inputs, {"top_k": 2}, outputs=[False, True, True], **form)


@pytest.mark.parametrize("run", [run_body, run_numpy])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        (GROUP_ROUTER, {"n_group": 2}),
        (GROUP_ROUTER, {"top_k": 0}),
        (engram.NGRAM_HASH, {"max_ngram_size": 1}),
        (hyper_connections.PRE_MIX, {"num_branches": -1}),
    ],
)
def test_refusals_name_the_attribute(run, op, attributes):
    (example,) = op.examples
    with pytest.raises(FormError, match=f"attribute {next(iter(attributes))}"):
        run(op, example.inputs, example.attributes | attributes, outputs=1)
