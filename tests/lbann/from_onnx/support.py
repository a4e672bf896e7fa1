"""Builds small ONNX models, and runs what they convert to."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

import onnxferry
from tests.lbann.from_onnx.rules import check_ranks, check_rules
from tests.lbann.models import normal
from tests.lbann.recordings import RECORDINGS

DATA = Path(__file__).resolve().parents[2] / "data"
EXPORTS = {path.stem: path for path in sorted(DATA.glob("pytorch/*.onnx"))}
EXPORTS |= {path.parent.name: path for path in sorted(DATA.glob("onnx/plain/*/model.onnx"))}
# The recordings of 0.105 whose outputs are not random.
RETURNING = [name for name, each in RECORDINGS.items() if each.facts["lbann"] == "0.105" and name != "cutout"]


def model_of(inputs, body, opset=21, **constants):
    """A model in ONNX's text syntax, whose outputs are `y`, `y2`, ... An input is a float unless it has a type.

    A constant that is a tuple is that shape of random floats, and a list is of int64.
    """
    outputs = sorted(set(re.findall(r"\by\d?\b", body)))
    typed = re.sub(r"(^|; )\[", r"\1float[", inputs).replace(";", ",")
    text = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> g ({typed}) => ({", ".join(outputs)})'
    model = onnx.parser.parse_model(f"{text} {{ {body.replace(';', ' ')} }}")
    for seed, (name, value) in enumerate(constants.items()):
        array = normal(*value, seed=seed) if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for place, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type.lower()}{place}"
    return model


def feeds_of(model, count=5):
    feeds = {}
    for seed, value in enumerate(model.graph.input):
        tensor = value.type.tensor_type
        array = normal(*(dim.dim_value or count for dim in tensor.shape.dim), seed=seed + 100)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feeds[value.name] = (
            array > 0 if dtype.kind == "b" else (array * 2).clip(-4, 4) if dtype.kind == "i" else array
        ).astype(dtype)
    return feeds


def run_onnx(model, arrays):
    """The outputs in order, for inputs in order, with no fusions."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {value.name: array for value, array in zip(session.get_inputs(), arrays, strict=True)})


def assert_close(computed, expected):
    for have, want in zip(computed, expected, strict=True):
        np.testing.assert_allclose(have.reshape(want.shape), want, rtol=1e-4, atol=1e-5)


def as_samples(feeds):
    return [array.astype(np.float32).reshape(len(array), *array.shape[1:] or [1]) for array in feeds.values()]


def check_conversion(model, folder, device=None, **options):
    """Converts the model, holds the result to LBANN's rules, and compares what `from-lbann` makes of it."""
    feeds = feeds_of(model)
    expected = run_onnx(model, feeds.values())
    # The proof's draws are dear, and this function compares too. One device's shows that it refuses nothing sound.
    onnxferry.to_lbann(model, folder, device=device, compare=device is None, **options)
    experiment = check_rules(folder, device)
    # Without a device, the result has to mean the same on both. On a CPU, layers that run in place would show.
    for meant in [device] if device else ["cpu", "gpu"]:
        back = onnxferry.from_lbann(folder, device=meant, initial_weights="objective" in options)
        assert_close(run_onnx(back, feeds.values()), expected)
    values = [value for node in back.graph for value in node.outputs if value.shape is not None]
    check_ranks(experiment, {value.name.rpartition("_")[0]: len(value.shape) - 1 for value in values})
    return experiment
