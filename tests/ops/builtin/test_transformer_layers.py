import numpy as np
import pytest

from onnxferry.ops.builtin.transformer import gelu, layer_norms
from onnxferry.ops.builtin.transformer.embed import EMBED_LAYER_NORMALIZATION
from onnxferry.ops.builtin.transformer.moe import MOE
from onnxferry.ops.builtin.transformer.rotary import ROTARY_EMBEDDING
from onnxferry.ops.definition import FormError
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, lowered, run_body, run_native, run_numpy

EVERY_FLOAT = [np.float32, np.float16, np.float64]


@pytest.mark.parametrize("op", [gelu.GELU, gelu.BIAS_GELU, gelu.FAST_GELU, gelu.QUICK_GELU], ids=str)
@pytest.mark.parametrize("seed", range(10))
def test_gelu_family(op, seed):
    draw = Draw(seed, EVERY_FLOAT[:2])
    x = draw.floats(*[draw.size() for _ in range(draw.size(1, 3))]) * draw.dtype(draw.one_of(1, 5, 100))
    bias = draw.floats(x.shape[-1])
    inputs = {gelu.BIAS_GELU: [x, bias], gelu.FAST_GELU: [x, draw.maybe(bias)]}.get(op, [x])
    check(op, inputs, {"alpha": draw.one_of(None, 1.0, 0.3)} if op is gelu.QUICK_GELU else {}, **draw.form())


@pytest.mark.parametrize("seed", range(4))
def test_gemm_fast_gelu_gives_what_the_nodes_that_it_replaces_do(seed):
    draw = Draw(seed, EVERY_FLOAT[:2])
    x, weights, bias = draw.floats(2, 3, 4), draw.floats(4, 5), draw.maybe(draw.floats(5))
    expected = run_native(gelu.FAST_GELU, [x @ weights, bias])
    check(gelu.GEMM_FAST_GELU, [x, weights, bias], native=False, expected=expected, **draw.form())


@pytest.mark.parametrize("seed", range(6))
def test_bias_split_gelu_gates_the_first_half_with_the_second(seed):
    draw = Draw(seed, EVERY_FLOAT[:2])
    x, bias = draw.floats(2, 3, 8), draw.floats(8)
    total = x.astype(np.float32) + bias
    expected = total[..., :4] * run_native(gelu.GELU, [total[..., 4:]])[0]
    check(gelu.BIAS_SPLIT_GELU, [x, bias], native=False, expected=[expected.astype(x.dtype)], **draw.form())


@pytest.mark.parametrize("simplified", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_skip_layer_norms(seed, simplified):
    draw = Draw(seed, EVERY_FLOAT[:2])
    shape = [draw.size() for _ in range(draw.size(1, 2))] + [draw.size(5, 9)]
    skip = draw.one_of(shape, [1, *shape[1:]], shape[1:]) if len(shape) == 3 else shape
    vectors = [draw.floats(shape[-1]), *(draw.maybe(draw.floats(shape[-1])) for _ in range(2 - simplified))]
    op = layer_norms.SKIP_SIMPLIFIED_LAYER_NORMALIZATION if simplified else layer_norms.SKIP_LAYER_NORMALIZATION
    outputs = draw.one_of(1, 4, [True, False, False, True])
    inputs = [draw.floats(*shape), draw.floats(*skip), *vectors]
    check(op, inputs, {"epsilon": draw.maybe(0.1)}, outputs=outputs, **draw.form())


@pytest.mark.parametrize("seed", range(24))
def test_simplified_layer_norm(seed):
    draw = Draw(seed, EVERY_FLOAT)
    shape = [draw.size(2, 4) for _ in range(draw.size())]
    axis = draw.size(-len(shape), len(shape) - 1)
    inputs, attributes = [draw.floats(*shape), draw.floats(*shape[axis:])], {"axis": axis, "epsilon": draw.maybe(0.1)}
    check(layer_norms.SIMPLIFIED_LAYER_NORMALIZATION, inputs, attributes, outputs=draw.size(1, 2), **draw.form())


def test_norms_of_float16_do_not_overflow():
    x, scale = np.float16([[3e4, -3e4, 1e4, 0]]), np.ones(4, np.float16)
    check(layer_norms.SIMPLIFIED_LAYER_NORMALIZATION, [x, scale], rtol=2e-3, shapes={"X": None})
    check(layer_norms.SKIP_LAYER_NORMALIZATION, [x, x / 2, scale], rtol=2e-3, shapes={"input": None})


@pytest.mark.parametrize("seed", range(24))
def test_embed_layer_norm(seed):
    draw = Draw(seed, EVERY_FLOAT[:2])
    batch, length, hidden = draw.size(), draw.size(), draw.size(4, 8)
    segment_ids, segments = draw.maybe((draw.ints(0, 1, batch, length), draw.floats(2, hidden))) or (None, None)
    inputs = [draw.ints(0, 6, batch, length), segment_ids, draw.floats(7, hidden), draw.floats(5, hidden), segments]
    inputs += [*draw.floats(2, hidden), draw.maybe(draw.ints(0, 2, batch, length))]
    inputs += [draw.maybe(draw.ints(0, 4, draw.one_of(1, batch), length))]
    weights = [parameter.name for parameter in EMBED_LAYER_NORMALIZATION.inputs if parameter.type == "T"]
    form = {"outputs": draw.size(2, 3), "constants": weights}
    check(EMBED_LAYER_NORMALIZATION, inputs, {"epsilon": draw.maybe(0.1)}, **form, **draw.form())


def test_the_embedding_kernel_refuses_an_id_outside_its_table():
    ids, *rest = EMBED_LAYER_NORMALIZATION.examples[0].inputs
    with pytest.raises(FormError, match="input_ids"):
        run_numpy(EMBED_LAYER_NORMALIZATION, [ids - 1, *rest])


@pytest.mark.parametrize("seed", range(48))
def test_rotary_embedding(seed):
    draw = Draw(seed, EVERY_FLOAT[:2])
    batch, length, heads, pairs = (draw.size() for _ in range(4))
    head = 2 * pairs + draw.one_of(0, 0, 2, 4)
    attributes = {"interleaved": draw.one_of(0, 1), "num_heads": draw.maybe(heads)}
    if head > 2 * pairs:
        attributes |= {"num_heads": heads, "rotary_embedding_dim": 2 * pairs}
    x = draw.floats(*draw.one_of([batch, length, heads * head], [batch, heads, length, head]))
    positions = draw.ints(0, 4, *draw.one_of([1], [batch, length]), dtype=np.int64)
    angles, form = draw.floats(8, pairs), draw.form()
    form["shapes"] = draw.one_of(form["shapes"], form["shapes"], {"position_ids": None}, {"input": None})
    check(ROTARY_EMBEDDING, [x, positions, np.cos(angles), np.sin(angles)], attributes, **form)


@pytest.mark.parametrize(("shape", "heads"), [((2, 0, 16), 0), ((0, 3, 16), 2)])
def test_rotary_embedding_of_no_tokens(shape, heads):
    inputs = [np.zeros(shape, np.float32), np.zeros(shape[:2], np.int64), *Draw(0).floats(2, 9, 4)]
    check(ROTARY_EMBEDDING, inputs, {"num_heads": heads}, shapes="symbolic")


@pytest.mark.parametrize("run", [run_body, run_numpy])
def test_a_rotary_head_of_odd_size_is_refused(run):
    with pytest.raises(FormError, match="pairs"):
        run(ROTARY_EMBEDDING, [Draw(0).floats(2, 3, 18), np.array([1]), *Draw(0).floats(2, 9, 4)], {"num_heads": 2})


def test_a_rotary_cache_that_is_too_narrow_is_refused():
    draw = Draw(0)
    inputs = [draw.floats(1, 1, 8), np.int64([1]), *draw.floats(2, 3, 1)]
    with pytest.raises(FormError, match="rotary_embedding_dim"):
        run_body(ROTARY_EMBEDDING, inputs, {"num_heads": 1, "rotary_embedding_dim": 4})


def draw_experts(draw, swiglu):
    experts, hidden, inner = draw.size(2, 4), draw.size(), draw.size()
    x = draw.floats(*draw.one_of([6], [2, 3]), hidden)
    # Whole numbers as logits make ties.
    logits = draw.one_of(draw.floats(6, experts), draw.floats(6, experts).round())
    first = [draw.floats(experts, inner * (1 + swiglu), hidden), draw.maybe(draw.floats(experts, inner * (1 + swiglu)))]
    return [x, logits, *first, draw.floats(experts, hidden, inner), draw.maybe(draw.floats(experts, hidden))]


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity", "swiglu"])
@pytest.mark.parametrize("seed", range(8))
def test_mixture_of_experts(seed, activation):
    draw = Draw([seed, len(activation)])
    attributes = {"k": draw.size(1, 2), "activation_type": activation, "normalize_routing_weights": draw.one_of(0, 1)}
    if activation == "swiglu":
        attributes |= {"swiglu_fusion": 1, "swiglu_limit": draw.maybe(0.7)}
        attributes |= {"activation_alpha": draw.maybe(1.7), "activation_beta": draw.maybe(1.0)}
    check(MOE, draw_experts(draw, activation == "swiglu"), attributes, **draw.form())


def test_swiglu_in_halves_gives_what_alternating_rows_do():
    inputs, attributes = draw_experts(Draw(1), swiglu=True), {"activation_type": "swiglu", "k": 2}
    expected = run_native(MOE, inputs, attributes | {"swiglu_fusion": 1})
    inputs[2:4] = [None if x is None else np.concatenate([x[:, 0::2], x[:, 1::2]], 1) for x in inputs[2:4]]
    check(MOE, inputs, attributes | {"swiglu_fusion": 2}, native=False, expected=expected)


@pytest.mark.parametrize("attributes", [{"use_sparse_mixer": 1}, {"activation_type": "geglu"}])
def test_uncovered_mixtures_are_refused(attributes):
    with pytest.raises(FormError, match=next(iter(attributes))):
        run_body(MOE, MOE.examples[0].inputs, attributes)


@pytest.mark.parametrize("op", [gelu.FAST_GELU, layer_norms.SKIP_LAYER_NORMALIZATION, ROTARY_EMBEDDING, MOE], ids=str)
def test_bodies_leave_the_oldest_opset_as_it_is(op):
    example = op.examples[-1]
    assert lowered(op, example.inputs, example.attributes, opset=13)[0].opset_imports[""] == 13


@pytest.mark.parametrize("seed", range(8))
def test_rotary_embedding_with_caches_as_wide_as_half_a_head(seed):
    draw = Draw(seed)
    x = draw.one_of(draw.floats(2, 3, 20), draw.floats(2, 2, 3, 10))
    inputs = [x, draw.ints(0, 6, 2, 3, dtype=np.int64), draw.floats(7, 5), draw.floats(7, 5)]
    attributes = {"num_heads": 2, "rotary_embedding_dim": 2 * draw.size(1, 4), "interleaved": draw.one_of(0, 1)}
    check(ROTARY_EMBEDDING, inputs, attributes, **draw.form())
