import ml_dtypes
import numpy as np
import pytest

import onnxferry
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.runtime.mixed import mixed_session
from tests.arrays import assert_same_array
from tests.onnx_models import normal, on_ort, parse
from tests.tensorflow.draws import DRAWS, Dice


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_softmaxes_span_all_axes_from_theirs_on(op):
    model, feeds = parse(f"g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ y = {op}(x) }}", 11), {"x": normal(2, 3, 4)}
    np.testing.assert_allclose(onnxferry.run(model, feeds, runtime="reference")["y"], on_ort(model, feeds)[0], 1e-5)


@pytest.mark.parametrize("family", ["conv_transpose", "pool", "recurrent", "slices"])
def test_the_ops_that_it_gets_wrong_are_corrected(family):
    compared = 0
    for seed in range(15):
        model, feeds = DRAWS[family](Dice(seed)).model()
        try:
            expected = on_ort(model, feeds)
        except Exception:
            continue
        compared += 1
        for got, want in zip(onnxferry.run(model, feeds, runtime="reference").values(), expected, strict=True):
            assert_same_array(got, want, 1e-3, 1e-4)
    assert compared > 7


def test_an_old_batch_normalization_uses_the_statistics_that_it_is_given():
    text = "g (float[2, 3] x, float[3] s, float[3] b, float[3] m, float[3] v) => (float[2, 3] y) {"
    model = parse(f"{text} y = BatchNormalization(x, s, b, m, v) }}", 11)
    feeds = {"x": normal(2, 3), **{name: np.exp(normal(3, seed=seed)) for seed, name in enumerate("sbmv")}}
    x, s, b, m, v = feeds.values()
    got = onnxferry.run(model, feeds, runtime="reference")["y"]
    np.testing.assert_allclose(got, (x - m) / np.sqrt(v + 1e-5) * s + b, 1e-5, 1e-6)


def test_it_stands_in_for_a_kernel_that_refuses_its_type_only_in_a_run():
    model = parse(
        """g (bfloat16[3] x, bfloat16[2] u) => (bfloat16[3] y) <int64[2] i = {1, 1}> {
            y = ScatterElements<reduction = "add">(x, i, u)
        }""",
        18,
    )
    feeds = {"x": np.array([1, 2, 3], ml_dtypes.bfloat16), "u": np.array([10, 20], ml_dtypes.bfloat16)}
    with pytest.raises(onnxferry.RunError, match="cannot run"):
        onnxferry.run(model, feeds)
    for checked in (False, True):
        with mixed_session(load_model(model), load_registry(), checked=checked) as session:
            assert session(feeds)["y"].tolist() == [1, 32, 3]
