"""The ops of models with a recurrent state, against ONNX Runtime."""

import numpy as np
import pytest

from onnxferry.ops.builtin.transformer import recurrent
from onnxferry.ops.builtin.transformer.delta_net import GATED_DELTA_NET
from onnxferry.ops.builtin.transformer.rotary import M_ROTARY_EMBEDDING
from onnxferry.ops.definition import FormError
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, lowered


@pytest.mark.parametrize("seed", range(8))
def test_causal_convolution(seed):
    draw = Draw(seed)
    taps, dilation = draw.size(2, 4), draw.size(1, 2)
    past = draw.maybe(draw.floats(2, 3, (taps - 1) * dilation))
    inputs = [draw.floats(2, 3, draw.size()), draw.floats(3, 1, taps), draw.maybe(draw.floats(3)), past]
    attributes = {"dilation": dilation, "activation": draw.one_of("none", "silu", "swish")}
    check(recurrent.CAUSAL_CONV, inputs, attributes, constants=["weight"], **draw.form())


@pytest.mark.parametrize("channels", [[6], [2, 3]])
@pytest.mark.parametrize("has_past", [False, True])
def test_causal_convolution_with_its_channels_last(channels, has_past):
    draw = Draw([len(channels), has_past])
    past = draw.floats(2, 4, *channels) if has_past else None
    inputs = [draw.floats(2, 3, *channels), draw.floats(6, 1, 3), draw.floats(6), past]
    check(recurrent.CAUSAL_CONV, inputs, {"channels_last": 1, "dilation": 2}, constants=["weight"], **draw.form())


@pytest.mark.parametrize("seed", range(20))
def test_linear_attention(seed):
    draw = Draw(seed)
    queries, keys, heads = [(2, 2, 2), (4, 2, 2), (2, 4, 4), (2, 2, 4), (4, 2, 4)][seed % 5]
    rule, tokens = ["linear", "gated", "delta", "gated_delta"][seed % 4], (2, draw.size())
    inputs = [draw.floats(*tokens, width) / 2 for width in (queries * 3, keys * 3, heads * 5)]
    inputs.append(draw.maybe(draw.floats(2, heads, 3, 5)))
    inputs.append(-abs(draw.floats(*tokens, heads * draw.one_of(1, 3))) if "gated" in rule else None)
    inputs.append(draw.floats(*tokens, draw.one_of(1, heads)) if "delta" in rule else None)
    attributes = {"q_num_heads": queries, "kv_num_heads": heads, "update_rule": rule, "scale": draw.maybe(0.3)}
    check(recurrent.LINEAR_ATTENTION, inputs, attributes, **draw.form())


@pytest.mark.parametrize("seed", range(36))
def test_gated_delta_net(seed):
    draw = Draw(seed, (np.float32, np.float32, np.float16))
    layout, rule = ["ragged", "even", "batched"][seed % 3], ["linear", "gated", "delta", "gated_delta"][seed % 4]
    length, keys, size, width = draw.size(), draw.size(1, 2), draw.size(1, 3), draw.size(1, 3)
    heads, tokens = keys * draw.size(1, 2), (3, length) if layout == "batched" else (3 * length,)
    qkv = [*draw.floats(2, *tokens, keys, size) / 2, draw.floats(*tokens, heads, width)]
    # A token so small that the norm's epsilon shows.
    qkv[0][0] *= draw.dtype(1e-3)
    state = np.float32(draw.floats(3, heads, width, size))
    if draw.maybe(True, 0.3):
        qkv = [np.concatenate([part.reshape(*tokens, -1) for part in qkv], -1), None, None]
    elif layout != "even":
        state = draw.maybe(state)
    bounds = np.int32([0, *np.sort(draw.ints(0, 3 * length, 2)), 3 * length]) if layout == "ragged" else None
    gate_type, decays = draw.one_of(np.float32, draw.dtype), draw.one_of([heads], [heads, size])
    decay = -abs(draw.floats(*tokens, *decays)).astype(gate_type) if "gated" in rule else None
    beta = draw.random.random((*tokens, heads)).astype(gate_type) if "delta" in rule else None
    gate, gating = draw.one_of("none", "softplus", "qwen", "sigmoid", "kda"), [None, None]
    if gate != "none":
        bias = [heads] if decay is None else draw.one_of([heads], decays, [np.prod(decays)])
        gating = [np.float32(draw.floats(heads)), np.float32(draw.floats(*bias)) * draw.one_of(1, 1, 100)]
    capacity = draw.one_of(0, 2, 8)
    capture = [draw.ints(-1, 9, 3), draw.maybe(draw.ints(0, 2, 1))] if capacity else []
    attributes = {"update_rule": rule, "gate_activation": gate, "gate_lower_bound": draw.maybe(-2.0)}
    attributes |= {"beta_activation": draw.maybe("sigmoid"), "qk_l2_norm": draw.maybe(1), "scale": draw.maybe(0.3)}
    inputs = [*qkv, bounds, decay, beta, state, *gating, *capture]
    attributes["state_update_capacity"] = capacity
    check(GATED_DELTA_NET, inputs, attributes, outputs=3 if capacity else draw.size(1, 3), **draw.form())


@pytest.mark.parametrize(
    "attributes",
    [{"update_rule": "gated"}, {"gate_activation": "relu"}, {"beta_activation": "relu"}, {"state_update_capacity": 2}],
)
def test_gated_delta_net_refuses_attributes_that_do_not_fit(attributes):
    (example,) = GATED_DELTA_NET.examples
    with pytest.raises(FormError, match=f"attribute {next(iter(attributes))}"):
        lowered(GATED_DELTA_NET, example.inputs, example.attributes | attributes)


@pytest.mark.parametrize("seed", range(6))
def test_gates(seed):
    draw = Draw(seed, (np.float32, np.float16))
    x, y, form = draw.floats(2, 3, 8), draw.floats(2, 3, 8), draw.form()
    check(recurrent.LINEAR_ATTENTION_GATE, [x, *np.float32(draw.floats(2, 8)), y], outputs=draw.size(1, 2), **form)
    attributes = {"activation": draw.one_of("silu", "swish", "sigmoid"), "epsilon": draw.maybe(0.1)}
    check(recurrent.GATED_RMS_NORM, [x, draw.floats(draw.one_of(4, 8)), y], attributes, **form)
    check(recurrent.GATED_ADD, [x, y, draw.floats(2, 3, 1)], **form)


@pytest.mark.parametrize("seed", range(12))
def test_rotary_embedding_with_three_positions(seed):
    draw = Draw(seed)
    sections, head = draw.one_of([2, 2, 2], [3, 2, 1], [1, 4, 1], [6, 0, 0]), draw.one_of(12, 16)
    x = draw.one_of(draw.floats(2, 3, 2 * head), draw.floats(2, 2, 3, head))
    attributes = {"mrope_section": sections, "mrope_layout": seed % 2, "interleaved": draw.one_of(0, 1)}
    attributes |= {"scale": draw.maybe(0.5), "num_heads": 2, "rotary_embedding_dim": None if head == 12 else 12}
    inputs = [x, draw.ints(0, 8, 3, 2, 3, dtype=np.int64), *draw.floats(2, 9, 6)]
    check(M_ROTARY_EMBEDDING, inputs, attributes, **draw.form())


@pytest.mark.parametrize("op", [recurrent.CAUSAL_CONV, recurrent.LINEAR_ATTENTION], ids=str)
def test_a_window_of_states_is_refused(op):
    (example,) = op.examples
    with pytest.raises(FormError, match="state_window"):
        lowered(op, example.inputs, {**example.attributes, "state_window": 2})
