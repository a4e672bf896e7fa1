import numpy as np
import pytest

import onnxferry
from tests.onnx_models import normal, on_ort, parse


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_softmaxes_span_all_axes_from_theirs_on(op):
    model, feeds = parse(f"g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ y = {op}(x) }}", 11), {"x": normal(2, 3, 4)}
    np.testing.assert_allclose(onnxferry.run(model, feeds, runtime="reference")["y"], on_ort(model, feeds)[0], 1e-5)
