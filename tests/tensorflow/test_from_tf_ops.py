"""Each converter of `from-tf` against TensorFlow, on edge values.

The functions are converted where they are traced: saving and loading each would take ten times as long.
"""

import onnx
import onnx_ir as ir
import pytest

from onnxferry.ops.lowering import lower_ops
from onnxferry.ops.registry import load_registry
from onnxferry.tensorflow.from_tf.conversion import convert_function
from tests.tensorflow.from_tf_cases import CASES, assert_equal_to_tensorflow

REGISTRY = load_registry(())


@pytest.mark.parametrize("name", CASES)
def test_a_function_gives_what_tensorflow_gives(name):
    function = CASES[name].traced(name)
    model, _ = convert_function(function, name, REGISTRY)
    assert not lower_ops(model, REGISTRY, early_ops=True).refused
    proto = ir.to_proto(model)
    onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    assert_equal_to_tensorflow(CASES[name], name, function, proto)
