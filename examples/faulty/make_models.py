"""Writes two small models for the manuals of check and adapt: faulty.onnx, and lists.onnx."""

import onnx

FAULTY = """
<ir_version: 10, opset_import: ["": 21]>
faulty (double[batch, 1, 4, 4] image, bool flag) => (double[] y) <double[1, 1, 2, 2] w = {1, 2, 3, 4}> {
    [conv] features = Conv(image, w)
    [choose] y = If(flag) <
        then_branch = on () => (double[?, 1, 3, 3] a) { [relu] a = Relu<lbannOp = "relu">(features) },
        else_branch = off () => (double[?, 1, 3, 3] b) { [negate] b = Neg(features) }>
}"""
LISTS = """
<ir_version: 10, opset_import: ["": 21]>
lists (seq(float[?, 3]) items) => (float[?, 3] y) {
    [join] rows = ConcatFromSequence<axis = 0>(items)
    [tanh] y = Tanh(rows)
}"""

for name, text in {"faulty.onnx": FAULTY, "lists.onnx": LISTS}.items():
    onnx.save(onnx.parser.parse_model(text), name)
