"""Each converter of `from-tf` against TensorFlow, on edge values.

The functions are converted where they are traced: saving and loading each would take ten times as long.
"""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from onnxferry.ops.lowering import lower_ops
from onnxferry.ops.registry import load_registry
from onnxferry.tensorflow.from_tf.conversion import convert_function
from onnxferry.tensorflow.library import tf
from tests.tensorflow.from_tf_cases import CASES

REGISTRY = load_registry(())


def assert_equal_to_tensorflow(case, name, function, model):
    """In a session with the default optimizations, as users have."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for arrays in case.draws(name):
        expected = function(*map(tf.constant, arrays))
        feeds = {value.name: arrays[int(value.name[1:])] for value in session.get_inputs()}
        for key, got in zip(expected, session.run(list(expected), feeds), strict=True):
            wanted, where = np.asarray(expected[key]), f"{key}, for inputs of shapes {[x.shape for x in arrays]}"
            if expected[key].dtype == tf.string:
                wanted = np.vectorize(bytes.decode, [object])(wanted)
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), where
            if wanted.dtype.kind == "f":
                rtol = {2: 2e-3, 4: 2e-5, 8: 1e-11}[wanted.itemsize]
                np.testing.assert_allclose(got, wanted, rtol, case.atol, err_msg=where)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=where)


@pytest.mark.parametrize("name", CASES)
def test_a_function_gives_what_tensorflow_gives(name):
    function = CASES[name].traced(name)
    model, _ = convert_function(function, name, REGISTRY)
    assert not lower_ops(model, REGISTRY, early_ops=True).refused
    proto = ir.to_proto(model)
    onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    assert_equal_to_tensorflow(CASES[name], name, function, proto)
