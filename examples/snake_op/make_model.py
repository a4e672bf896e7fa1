"""Writes a model that applies com.example::Snake three times, in a loop. usage: make_model.py OUT.onnx"""

import sys

import onnx

MODEL = """
<ir_version: 8, opset_import: ["" : 17, "com.example" : 1]>
snake (float[batch, 2, time] audio) => (float[batch, 2, time] shaped)
<float[2] alpha = {0.5, 2}, int64 count = {3}>
{
    [repeat] shaped = Loop(count, , audio) <
        body = step (int64 index, bool going, float[batch, 2, time] x) => (bool still, float[batch, 2, time] y) {
            still = Identity(going)
            [snake] y = com.example.Snake(x, alpha)
        }
    >
}
"""

onnx.save(onnx.parser.parse_model(MODEL), sys.argv[1])
