import numpy as np

import onnxferry
from onnxferry.ops import Input, Op, Output
from tests.onnx_models import parse


def op(kernel, body, *types, result="float", name="F"):
    """`lab.F`, whose inputs have these types."""
    inputs = [Input(f"x{place}", kind) for place, kind in enumerate(types or ["float"])]
    made = Op("lab", name, doc="For a test.", inputs=inputs, outputs=[Output("y", result)])
    if kernel:
        made.kernel(lambda node, *arrays: kernel(*arrays))
    made.body(lambda b, node, *values: body(b, *values))
    return made


def tanh(body=lambda b, x: b.Tanh(x)):
    return op(np.tanh, body)


def model(text, opset=18):
    return parse(f"g {text}", opset, lab=1, com_microsoft=1)


def proof_of(text, ops=(), **settings):
    """What adapt finds, whether it refuses the result or not."""
    try:
        return onnxferry.adapt(model(text), "onnx", ops=ops, **settings).proof
    except onnxferry.MismatchError as error:
        return error.result
