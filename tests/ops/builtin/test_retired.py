"""The experimental ops of early ONNX. ONNX Runtime has kernels for most, up to opset 9."""

import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry.ops.builtin import retired
from onnxferry.ops.definition import FormError
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, lowered, run_native


def agree(op, inputs, attributes, draw):
    check(op, inputs, attributes, native=False, expected=run_native(op, inputs, attributes, opset=9), **draw.form())


@pytest.mark.parametrize("seed", range(12))
def test_against_onnx_runtime(seed):
    draw = Draw(seed)
    x = 3 * draw.floats(draw.size(), draw.size(), draw.size(5, 7), draw.size(5, 7))
    for op in retired.ELEMENTWISE:
        agree(op, [x], {name: float(draw.floats()) for name in op.attributes}, draw)
    agree(retired.IMAGE_SCALER, [x], {"scale": draw.maybe(0.3), "bias": draw.floats(x.shape[1])}, draw)
    agree(retired.CROP, [x], {"border": draw.ints(0, 2, 4), "scale": draw.maybe(draw.ints(1, 3, 2))}, draw)
    kind = draw.one_of(np.int32, np.int64)
    cuts = [draw.ints(-6, 2, 2, dtype=kind), draw.ints(-1, 9, 2, dtype=kind), draw.maybe(np.array([3, 1], kind))]
    agree(retired.DYNAMIC_SLICE, [x, *cuts], {}, draw)


@pytest.mark.parametrize(
    ("inputs", "attributes", "shape"),
    [
        ([], {}, ()),
        ([], {"shape": [2, 3]}, (2, 3)),
        ([np.int32([3, 2])], {}, (2,)),
        ([np.int32([3, 2])], {"input_as_shape": 1}, (3, 2)),
        ([np.zeros((1, 2), np.float32)], {"extra_shape": [3]}, (1, 2, 3)),
    ],
)
def test_fills(inputs, attributes, shape):
    for dtype, number in ((np.float32, None), (np.int64, 7), (bool, 9)):
        expected = [np.full(shape, 2.5).astype(dtype)]
        check(
            retired.CONSTANT_FILL, inputs, attributes | {"value": 2.5, "dtype": number}, native=False, expected=expected
        )
    values = np.arange(np.prod(shape), dtype=np.float32)
    expected = [values.reshape(shape)]
    check(retired.GIVEN_TENSOR_FILL, inputs, attributes | {"values": values}, native=False, expected=expected)


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [(retired.IMAGE_SCALER, "bias", [1]), (retired.CROP, "border", [1, 1]), (retired.CONSTANT_FILL, "shape", [2])],
    ids=str,
)
def test_refusals(op, name, value):
    with pytest.raises(FormError, match=f"attribute {name}="):
        lowered(op, op.examples[0].inputs, {name: value})


def test_an_old_model_becomes_standard():
    model = onnx.parser.parse_model(
        """<ir_version: 3, opset_import: ["" : 7]> g (float[1,2,2,3] x) => (float[1,2,2,2] y) {
            a = ImageScaler <scale = 2.0, bias = [1.0, -1.0]> (x)
            y = Crop <border = [1, 0, 0, 0]> (a)
        }"""
    )
    adapted, x = onnxferry.adapt(model, "onnx", compare=False), np.ones((1, 2, 2, 3), np.float32)
    assert [node.op_type for node in adapted.graph] == ["Mul", "Add", "Slice"]
    assert onnxferry.run(adapted, inputs={"x": x})["y"].ravel().tolist() == [3] * 4 + [1] * 4
