"""Writes loops.onnx and loops.npz: a loop in a loop, with a fault to find.

Each inner iteration mixes the state and lowers a temperature, whose square root scales the result. Nothing keeps the
temperature above zero.
"""

import numpy as np
import onnx

MODEL = """
<ir_version: 9, opset_import: ["": 18]>
cooling (float[batch, 4] x, int64 rounds) => (float[batch, 4] y) <float start = {1.75}, int64 steps = {6}> {
    [outer] y, end = Loop (rounds, , x, start) <body = round (int64 i, bool go, float[batch, 4] a, float t)
            => (bool go, float[batch, 4] b, float u) {
        [inner] b, u = Loop (steps, , a, t) <body = step (int64 j, bool on, float[batch, 4] state, float heat)
                => (bool on, float[batch, 4] next, float cooled) <float drop = {0.1}> {
            [mix] mixed = MatMul (state, weight)
            [squash] bounded = Tanh (mixed)
            [cool] cooled = Sub (heat, drop)
            [root] spread = Sqrt (cooled)
            [scale] next = Mul (bounded, spread)
        }>
    }>
}"""

random = np.random.default_rng(0)
model = onnx.parser.parse_model(MODEL)
model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal((4, 4), np.float32), "weight"))
onnx.save(model, "loops.onnx")
np.savez("loops.npz", x=random.standard_normal((2, 4), np.float32), rounds=np.int64(4))
