import numpy as np
import onnx_ir as ir
import pytest

from onnxferry.ops.builtin.transformer.group_query import GROUP_QUERY_ATTENTION as GQA
from onnxferry.ops.definition import FormError
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, run_body, run_native, run_numpy

HEADS = {"num_heads": 2, "kv_num_heads": 1}


def ordered(**named):
    inputs = [named.pop(parameter.name, None) for parameter in GQA.inputs]
    assert not named
    while inputs[-1] is None:
        inputs.pop()
    return inputs


def draw_case(draw, phase):
    batch = 1 if phase == "chunk" else draw.size(1, 3)
    length = 1 if phase == "step" else draw.size(1, 5)
    kv_heads, head = draw.size(1, 2), draw.one_of(16, 32)
    heads = kv_heads * draw.size(1, 3)
    total = length + (0 if phase == "prompt" else draw.size())
    last = draw.ints(0 if phase == "prompt" else length - 1, total - 1, batch)
    last[0] = total - 1
    inputs = {"seqlens_k": last, "total_sequence_length": np.array(total, np.int32)}
    if draw.maybe(True):
        inputs["query"] = draw.floats(batch, length, (heads + 2 * kv_heads) * head)
    else:
        inputs["query"] = draw.floats(batch, length, heads * head)
        inputs["key"], inputs["value"] = draw.floats(2, batch, length, kv_heads * head)
    if phase != "prompt" or draw.maybe(True):
        capacity = draw.one_of(total - length, total, total + 2)
        inputs["past_key"], inputs["past_value"] = draw.floats(2, batch, kv_heads, capacity, head)
    attributes = {"num_heads": heads, "kv_num_heads": kv_heads, "scale": draw.maybe(0.1)}
    attributes |= draw.one_of({}, {"causal": 0}, {"local_window_size": draw.size()})
    attributes |= {"softcap": draw.maybe(1.5, 0.25), "smooth_softmax": draw.maybe(1, 0.15)}
    if draw.maybe(True):
        angles = draw.floats(12, draw.one_of(8, head // 2))
        inputs["cos_cache"], inputs["sin_cache"] = np.cos(angles), np.sin(angles)
        inputs["position_ids"] = draw.maybe(draw.ints(0, 6, batch, length, dtype=np.int64))
        attributes |= {"do_rotary": 1, "rotary_interleaved": draw.one_of(0, 1)}
    inputs["attention_bias"] = draw.maybe(draw.floats(draw.one_of(1, batch), draw.one_of(1, heads), length, total))
    inputs["head_sink"] = draw.maybe(draw.floats(heads), 0.15)
    return inputs, attributes


@pytest.mark.parametrize("phase", ["prompt", "step", "chunk"])
@pytest.mark.parametrize("seed", range(40))
def test_matches_onnx_runtime(seed, phase):
    draw = Draw([seed, len(phase)], [np.float32, np.float32, np.float16])
    inputs, attributes = draw_case(draw, phase)
    attributes["qk_output"] = draw.one_of(0, 0, 0, 1, 2)
    check(GQA, ordered(**inputs), attributes, outputs=4 if attributes["qk_output"] else 3, **draw.form())


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("seed", range(20))
def test_a_quantized_cache_matches_onnx_runtime(seed, bits):
    draw = Draw([seed, bits])
    inputs, attributes = draw_case(draw, draw.one_of("prompt", "step", "chunk"))
    batch, count = len(inputs["query"]), attributes["kv_num_heads"]
    head = inputs["query"].shape[2] // (attributes["num_heads"] + (0 if "key" in inputs else 2 * count))
    outer = [batch, count, inputs["past_key"].shape[2] if "past_key" in inputs else 0]
    stored = draw.ints(0, 255, 2, *outer, head * bits // 8, dtype=np.uint8)
    inputs["past_key"], inputs["past_value"] = stored.view(np.int8) if bits == 8 else stored
    mode, shape = draw.one_of(("PER_TENSOR", [1]), ("PER_CHANNEL", [1, count, 1, head]))
    inputs["k_scale"], inputs["v_scale"] = (draw.random.uniform(2, 6, [2, *shape]) / 2**bits).astype(np.float32)
    if mode == "PER_CHANNEL":
        inputs["k_scale"][..., 0] = 0
    attributes |= {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}
    check(GQA, ordered(**inputs), attributes, outputs=3, **draw.form())


def test_a_float8_cache_is_refused():
    inputs = [*GQA.examples[1].inputs, None, None, None, *np.ones((2, 1), np.float32)]
    inputs[3:5] = [past.astype(ir.DataType.FLOAT8E4M3FN.numpy()) for past in inputs[3:5]]
    attributes = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    with pytest.raises(FormError, match="past_key"):
        run_body(GQA, inputs, HEADS | attributes)


@pytest.mark.parametrize("seed", range(10))
def test_keys_of_length_zero_leave_the_cache_as_it_is(seed):
    draw = Draw(seed)
    length, total = draw.size(1, 3), draw.size(3, 4)
    new, pasts = np.zeros((1, 0, 16), np.float32), draw.floats(2, 1, 1, draw.size(total, 5), 16)
    inputs = [draw.floats(1, length, 32), new, new, *pasts, np.int32([total - 1]), np.array(total, np.int32)]
    attributes = HEADS | {"do_rotary": 1, "rotary_interleaved": seed % 2}
    check(GQA, [*inputs, *draw.floats(2, 6, 8)], attributes, outputs=3, **draw.form())


@pytest.mark.parametrize("seed", range(12))
def test_padded_chunks_match_where_results_are_specified(seed):
    draw = Draw(seed)
    added = draw.ints(0, 3, 2)
    lengths = draw.ints(1, 3, 2) + added
    named = {"query": draw.floats(2, 3, 64), "query_seqlens": added, "seqlens_k": lengths - 1}
    named["past_key"], named["past_value"] = draw.floats(2, 2, 1, 6, 16)
    named["cos_cache"], named["sin_cache"] = draw.floats(2, 6, 8)
    named["position_ids"] = draw.maybe(draw.ints(0, 5, 2, 3, dtype=np.int64))
    inputs = ordered(**named, total_sequence_length=np.array(6, np.int32))
    attributes = HEADS | {"do_rotary": 1, "local_window_size": draw.maybe(2)}
    wanted = run_native(GQA, inputs, attributes, outputs=3)
    got = check(GQA, inputs, attributes, outputs=3, native=False, **draw.form())
    for row in range(2):
        np.testing.assert_allclose(got[0][row, : added[row]], wanted[0][row, : added[row]], 1e-4, 1e-5)
        for have, want in zip(got[1:], wanted[1:], strict=True):
            np.testing.assert_allclose(have[row, :, : lengths[row]], want[row, :, : lengths[row]], 1e-4, 1e-5)


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("hidden", [-1e9, np.finfo(np.float32).min, -np.inf])
def test_left_padding_that_the_bias_hides(hidden, softcap):
    bias = np.zeros((1, 1, 4, 4), np.float32)
    bias[..., :2] = hidden
    lengths = {"seqlens_k": np.int32([3]), "total_sequence_length": np.array(4, np.int32)}
    inputs = ordered(query=Draw(0).floats(1, 4, 32), attention_bias=bias, **lengths)
    check(GQA, inputs, HEADS | {"softcap": softcap}, outputs=3)


def test_norm_weights_act_as_rms_norms_before_the_op():
    draw = Draw(0)
    query, key, value = draw.floats(1, 3, 32), draw.floats(1, 3, 16), draw.floats(1, 3, 16)
    weights = draw.floats(2, 16)
    rest = {"value": value, "seqlens_k": np.int32([2]), "total_sequence_length": np.array(3, np.int32)}
    rest["cos_cache"], rest["sin_cache"] = draw.floats(2, 3, 8) / 2

    def normalized(x, weight, epsilon):
        split = x.reshape(-1, 16)
        return (split / np.sqrt((split**2).mean(1, keepdims=True) + epsilon) * weight).reshape(x.shape)

    attributes = HEADS | {"do_rotary": 1}
    before = ordered(query=normalized(query, weights[0], 0.5), key=normalized(key, weights[1], 0.25), **rest)
    expected = run_native(GQA, before, attributes, outputs=3)
    inputs = ordered(query=query, key=key, q_norm_weight=weights[0], k_norm_weight=weights[1], **rest)
    attributes |= {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    check(GQA, inputs, attributes, outputs=3, native=False, expected=expected)


@pytest.mark.parametrize("run", [run_body, run_numpy])
@pytest.mark.parametrize(
    "attributes",
    [
        {"k_quant_type": "PER_TENSOR"},
        {"sliding_window_cache": 1},
        {"kv_num_heads": 3},
        {"local_window_size": 0},
        {"do_rotary": 1},
    ],
)
def test_refusals_name_the_attribute(run, attributes):
    with pytest.raises(FormError, match=f"attribute {next(iter(attributes))}"):
        run(GQA, GQA.examples[0].inputs, HEADS | attributes)


@pytest.mark.parametrize("phase", ["prompt", "step", "chunk"])
@pytest.mark.parametrize("seed", range(20))
def test_a_sliding_cache_matches_onnx_runtime(seed, phase):
    draw = Draw([seed, len(phase), 1])
    inputs, attributes = draw_case(draw, phase)
    window, (batch, _, width), count = draw.size(1, 3), inputs["query"].shape, attributes["kv_num_heads"]
    capacity, head = (
        window + draw.size(0, 2),
        width // (attributes["num_heads"] + (0 if "key" in inputs else 2 * count)),
    )
    inputs["past_key"], inputs["past_value"] = draw.floats(2, batch, count, capacity, head)
    if phase == "prompt":
        # With this cache ONNX Runtime takes no padded prompt.
        inputs["seqlens_k"][:] = inputs["seqlens_k"][0]
    attributes |= {"causal": 1, "local_window_size": window, "sliding_window_cache": 1}
    got = check(GQA, ordered(**inputs), attributes, outputs=3, native=False, **draw.form())
    expected = run_native(GQA, ordered(**inputs), attributes, outputs=3)
    for row, tokens in enumerate(inputs["seqlens_k"] + 1):
        np.testing.assert_allclose(got[0][row, :tokens], expected[0][row, :tokens], 1e-4, 1e-5)
        while tokens > capacity:
            tokens -= capacity - window + 1
        for have, want in zip(got[1:], expected[1:], strict=True):
            assert have.shape == want.shape
            np.testing.assert_allclose(have[row, :, :tokens], want[row, :, :tokens], 1e-4, 1e-5)


@pytest.mark.parametrize("run", [run_body, run_numpy])
def test_a_sliding_cache_that_is_shorter_than_its_window_fails(run):
    with pytest.raises(Exception, match=r"shorter than the window|out of data bounds"):
        run(GQA, GQA.examples[1].inputs, HEADS | {"local_window_size": 5, "sliding_window_cache": 1})
