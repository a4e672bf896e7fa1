import numpy as np
import onnx_ir as ir
import pytest

from onnxferry.ops.builtin.transformer.attention import ATTENTION
from onnxferry.ops.builtin.transformer.multi_head import MULTI_HEAD_ATTENTION
from onnxferry.ops.definition import FormError
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, on_ort, one_node, run_body, run_native, run_numpy

LOWEST = float(np.finfo(np.float32).min)


def draw_attributes(draw, heads):
    return {
        "num_heads": heads,
        "unidirectional": draw.one_of(0, 1),
        "scale": draw.maybe(0.3),
        # A float near the default of -10000 keeps three decimals of a score: a test of its own covers that.
        "mask_filter_value": draw.one_of(-3.0, -1e30, LOWEST),
    }


def draw_mask(draw, batch, length, total, *more):
    return draw.one_of(
        None,
        draw.ints(0, total, batch),
        draw.ints(0, total, 3 * batch + 2),
        draw.ints(-1, 2, batch, total),
        draw.ints(0, 1, batch, length, total),
        *more,
    )


def draw_bias(draw, batch, heads, length, total):
    return draw.maybe(draw.floats(draw.one_of(1, batch), draw.one_of(1, heads), length, total))


@pytest.mark.parametrize("seed", range(80))
def test_attention_matches_onnx_runtime(seed):
    draw = Draw(seed)
    batch, length, heads, head, features = (draw.size() for _ in range(5))
    past = draw.maybe(draw.floats(2, batch, heads, draw.size(0, 3), head))
    total = length + (0 if past is None else past.shape[3])
    sizes = [heads * head, heads * head, heads * (draw.size() if past is None else head)]
    attributes = draw_attributes(draw, heads) | {"qkv_hidden_sizes": None if sizes[1] == sizes[2] else sizes}
    mask = draw_mask(draw, batch, length, total, draw.ints(0, total, 2 * batch), draw.ints(0, 1, batch, 1))
    projection = [draw.floats(batch, length, features), draw.floats(features, sum(sizes)), draw.floats(sum(sizes))]
    inputs = [*projection, mask, past, draw_bias(draw, batch, heads, length, total) if past is None else None]
    constants = draw.one_of([], ["weights", "bias"])
    check(ATTENTION, inputs, attributes, outputs=1 if past is None else 2, constants=constants, **draw.form())


@pytest.mark.parametrize("seed", range(80))
def test_multi_head_attention_matches_onnx_runtime(seed):
    draw = Draw(seed)
    batch, length, new, heads, head = (draw.size() for _ in range(5))
    layout = draw.one_of("plain", "plain", "cached", "past", "buffer")
    value_head = draw.size() if layout == "plain" else head
    key, value = draw.floats(batch, new, heads * head), draw.floats(batch, new, heads * value_head)
    state, total = [], new
    if layout == "cached":
        key, value = draw.floats(2, batch, heads, new, head)
    elif layout != "plain":
        past = draw.size(0 if layout == "past" else 1, 3)
        total = past + new
        state = [*draw.floats(2, batch, heads, past if layout == "past" else total + draw.size(0, 2), head)]
        state += [np.int32([past])] if layout == "buffer" else []
    bias = draw.maybe(draw.floats(heads * (2 * head + value_head)))
    masks = [draw_mask(draw, batch, length, total), draw_bias(draw, batch, heads, length, total)]
    inputs = [draw.floats(batch, length, heads * head), key, value, bias, *masks, *state]
    outputs = 3 if state else draw.one_of(1, 3)
    attributes, form = draw_attributes(draw, heads), draw.form()
    form["shapes"] = draw.one_of(form["shapes"], form["shapes"], dict.fromkeys(["query", "key", "value"]))
    check(MULTI_HEAD_ATTENTION, inputs, attributes, outputs=outputs, **form)


@pytest.mark.parametrize("packed", [2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_packed_inputs_give_what_separate_ones_do(seed, packed):
    draw = Draw(seed)
    qkv, rest = draw.floats(2, 4, 2, 3, 5), [draw.maybe(draw.floats(30)), draw.ints(1, 4, 2)]
    separate = [qkv[:, :, :, place].reshape(2, 4, 10) for place in range(3)]
    expected = run_native(MULTI_HEAD_ATTENTION, separate + rest, {"num_heads": 2})
    inputs = [qkv, None, None] if packed == 3 else [separate[0], qkv[:, :, :, 1:], None]
    check(MULTI_HEAD_ATTENTION, inputs + rest, {"num_heads": 2}, native=False, expected=expected, **draw.form())


def test_masked_scores_hold_the_filter_value_and_the_future_is_lowest():
    zeros = np.zeros((1, 2, 1), np.float32)
    inputs, attributes = [zeros, zeros, zeros, None, np.int32([[0, 1]])], {"num_heads": 1, "unidirectional": 1}
    for run in (run_body, run_numpy):
        scores = run(MULTI_HEAD_ATTENTION, inputs, attributes, outputs=4)[3]
        assert scores.tolist() == [[[[-10000, LOWEST], [-10000, 0]]]]


@pytest.mark.parametrize(("filter_value", "first"), [(None, 0.7310586), (LOWEST, 0.5)])
def test_a_fully_masked_row_still_attends(filter_value, first):
    inputs = [np.float32([[[1]]]), np.float32([[[1], [0]]]), np.float32([[[1], [0]]]), None, np.int32([[0, 0]])]
    attributes = {"num_heads": 1, "mask_filter_value": filter_value}
    check(MULTI_HEAD_ATTENTION, inputs, attributes, expected=[np.float32([[[first]]])])


def test_float16_survives_the_lowest_float_as_filter_value():
    draw = Draw(0, [np.float16])
    inputs = [draw.floats(2, 3, 4), draw.floats(4, 12) / 2, draw.floats(12), np.int32([0, 2])]
    (output,) = check(ATTENTION, inputs, {"num_heads": 2, "mask_filter_value": LOWEST}, **draw.form())
    assert np.isfinite(output).all()


def test_attention_needs_neither_bias_nor_the_rank_of_its_input():
    draw = Draw(0)
    check(ATTENTION, [draw.floats(2, 3, 4), draw.floats(4, 12)], {"num_heads": 2}, shapes={"input": None})


@pytest.mark.parametrize("run", [run_body, run_numpy])
@pytest.mark.parametrize(
    ("rest", "attributes", "named"),
    [
        ([], {"do_rotary": 1}, "do_rotary"),
        ([], {"num_heads": 3}, "num_heads"),
        ([], {"qkv_hidden_sizes": [2, 4, 6]}, "qkv_hidden_sizes"),
        ([np.ones((1, 1, 3, 3), np.int32)], {}, "mask_index"),
        ([None, np.ones((2, 1, 2, 5, 2), np.float32)], {"past_present_share_buffer": 1}, "past_present_share_buffer"),
    ],
)
def test_attention_refuses_what_it_does_not_cover(run, rest, attributes, named):
    draw = Draw(0)
    with pytest.raises(FormError, match=named):
        run(ATTENTION, [draw.floats(1, 3, 4), draw.floats(4, 12), None, *rest], {"num_heads": 2} | attributes)


@pytest.mark.parametrize("seed", range(12))
def test_beam_search(seed):
    draw = Draw(seed)
    beams, length, filled = draw.size(1, 3), draw.one_of(1, 1, 2), draw.size(1, 4)
    mask = draw.maybe(np.int32(np.arange(filled + length) >= draw.ints(0, 1, 2 * beams, 1)))
    inputs = [*draw.floats(3, 2 * beams, length, 8), draw.maybe(draw.floats(24)), mask, None]
    inputs += [*draw.floats(2, 2 * beams, 2, 6, 4), np.int32([filled]), draw.ints(0, beams - 1, 2, beams, 6)]
    check(MULTI_HEAD_ATTENTION, inputs, {"num_heads": 2, "unidirectional": draw.one_of(0, 1)}, outputs=3)


def check_with_scores(inputs, attributes, outputs, **form):
    """ONNX Runtime does not infer the type of the output qk."""
    model, feeds = one_node(MULTI_HEAD_ATTENTION, inputs, attributes, outputs=outputs)
    model.graph.outputs[-1].dtype = ir.DataType.FLOAT
    expected = on_ort(model, feeds)
    check(MULTI_HEAD_ATTENTION, inputs, attributes, native=False, expected=expected, outputs=outputs, **form)


@pytest.mark.parametrize("seed", range(12))
def test_cross_attention_as_the_whisper_exporter_writes_it(seed):
    """It gives every node the inputs of a beam search, also those that have no past."""
    draw = Draw(seed)
    beams, cached = draw.size(1, 3), seed % 3
    new = draw.floats(2, 2 * beams, 2, 5, 4) if cached else draw.floats(2, 2 * beams, 5, 8)
    inputs = [draw.floats(2 * beams, draw.one_of(1, 1, 3), 8), *new, draw.floats(24), *[None] * 4]
    inputs += [draw.ints(0, 3, 1), draw.ints(0, beams - 1, 2, beams, 6)]
    check_with_scores(inputs, {"num_heads": 2}, [True, not cached, not cached, True], **draw.form())


def beam_step(draw, bias_rows):
    inputs = [*draw.floats(3, 4, 1, 8), None, draw.maybe(draw.ints(0, 1, 4, 3)), draw.floats(bias_rows, 2, 1, 3)]
    return [*inputs, *draw.floats(2, 4, 2, 6, 4), np.int32([2]), draw.ints(0, 1, 2, 2, 6)]


@pytest.mark.parametrize("seed", range(4))
def test_beam_search_with_a_shared_bias_and_its_scores(seed):
    shapes = dict.fromkeys(["past_key", "past_value"], [None] * 4)
    check_with_scores(beam_step(Draw(seed), 1), {"num_heads": 2}, 4, shapes=shapes)


@pytest.mark.parametrize("run", [run_body, run_numpy])
def test_beam_search_with_a_bias_for_each_row_is_refused(run):
    with pytest.raises(FormError, match="attention_bias"):
        run(MULTI_HEAD_ATTENTION, beam_step(Draw(0), 4), {"num_heads": 2}, outputs=3)


@pytest.mark.parametrize("shape", [(2, 0, 8), (0, 3, 8)])
def test_attention_on_no_tokens(shape):
    draw = Draw(0)
    check(ATTENTION, [draw.floats(*shape), draw.floats(8, 24), draw.floats(24)], {"num_heads": 2}, shapes="symbolic")
