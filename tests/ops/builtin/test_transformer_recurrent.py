"""The ops of models with a recurrent state, against ONNX Runtime."""

import numpy as np
import pytest

from onnxferry.ops.builtin.transformer import recurrent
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
