"""The folder of constants, held against ONNX Runtime and against known values."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxferry.analysis.folding import fold
from tests.onnx_models import on_ort


def folded(op_type, *inputs, opset=18, limit=4096, outputs=1, **attributes):
    node = ir.node(op_type, [], attributes, outputs=[ir.Value(name=f"y{place}") for place in range(outputs)])
    return fold(node, opset, inputs, limit)


def ints(*numbers):
    return np.array(numbers, np.int64)


X = np.arange(-5, 7, dtype=np.float32).reshape(3, 4) / 3


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Div", [ints(7, -7, 7, -7, 2**62 + 1), ints(2, 2, -2, -2, 1)], {}),
        ("Div", [X, X.T[:, :1].T.copy()], {}),
        ("Mul", [np.int32([2**30]), np.int32([6])], {}),
        ("Max", [X, np.float32([np.nan, 0, 1, -1])], {}),
        ("Cast", [X * 2], {"to": 6}),
        ("Cast", [ints(2**40 + 3, -1)], {"to": 6}),
        ("Cast", [X], {"to": 9}),
        ("Slice", [X, ints(-9), ints(-(2**63)), ints(1), ints(-1)], {}),
        ("Slice", [X, ints(1, -3), ints(9, -1), ints(0, -1), ints(1, 2)], {}),
        ("Gather", [X, np.array(-1)], {"axis": 1}),
        ("Range", [np.array(7), np.array(-2), np.array(-3)], {}),
        ("Range", [np.float32(0), np.float32(2), np.float32(0.1)], {}),
        ("ReduceProd", [ints(2, 3, 4)], {}),
        ("ReduceSum", [ints(2, 3, 4).reshape(1, 3), ints(0)], {}),
        ("Expand", [X[:, :1].copy(), ints(2, 1, 4)], {}),
        ("Where", [X > 0, X, np.float32([9])], {}),
        ("NonZero", [X], {}),
        ("LpNormalization", [X], {"p": 1}),
        ("LRN", [X.reshape(1, 3, 2, 2)], {"size": 3, "alpha": 0.5}),
    ],
)
def test_it_gives_what_onnx_runtime_gives(op_type, inputs, attributes):
    feeds = {f"x{place}": np.asarray(array) for place, array in enumerate(inputs)}
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    node = onnx.helper.make_node(op_type, list(feeds), ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name="y")])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)
    (result,) = folded(op_type, *feeds.values(), **attributes)
    np.testing.assert_array_equal(result, on_ort(model, feeds)[0], strict=True)


def test_it_folds_types_that_numpy_lacks():
    (packed,) = folded("QuantizeLinear", np.float32([-9, 1, 3]), np.float32([0.5]), opset=21, output_dtype=22)
    assert (packed.dtype, packed.astype(int).tolist()) == (ml_dtypes.int4, [-8, 2, 6])
    assert folded("DequantizeLinear", packed, np.float32([0.5]), opset=21)[0].tolist() == [-4, 1, 3]


def test_it_leaves_what_is_large_random_or_fails():
    assert folded("ConstantOfShape", ints(2**20, 2**20)) is None
    assert folded("Tile", X, ints(100, 100)) is None
    assert folded("RandomUniformLike", X) is None
    assert folded("Dropout", X, np.array(0.5, np.float32), np.array(True)) is None
    assert folded("Div", ints(1), ints(0)) is None
    assert folded("Gather", X, ints(3)) is None
